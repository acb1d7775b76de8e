"""Reports of allocations, through everything that can come between a node and its control plane."""

import itertools
import signal
import socket
import time
from pathlib import Path

import pytest
from grpc import StatusCode as Code

from support.cluster import diagnostic, refusal
from support.control_plane import ACTIVE, STARTING, STOPPED
from support.system import wait_for

LIFECYCLE = "BatchReportAllocationLifecycle"
WHOLE = [STARTING, ACTIVE, STOPPED]


def run_to_their_ends(lifecycle, names):
    for code, name in enumerate(names):
        lifecycle.create(name, f"exit {code}")
        wait_for(lambda name=name: lifecycle.get(name).state == STOPPED)


def assert_all_arrive_in_order(cluster, names):
    plane = cluster.plane
    assert [plane.await_ending(name).exit_code for name in names] == list(range(len(names)))
    first_seen = dict.fromkeys((one.id, one.state) for one in plane.observations if one.id in names)
    assert list(first_seen) == list(itertools.product(names, WHOLE))
    assert all(plane.conditions[name] for name in names)
    wait_for(lambda: cluster.link()["unsentReports"] == 0)


def test_an_outage_with_a_crash_and_a_ruined_database_in_it(cluster):
    plane, agent, lifecycle = cluster.join('retention.time = "1s"', HOLDFAST_CONTROL_PLANE_MAX_UNREPORTED=4)
    plane.stop()
    run_to_their_ends(lifecycle, "ab")
    lifecycle.delete("a", output_expires_ns=1)
    agent.stop(signal.SIGKILL)
    for path in agent.state_dir.glob("holdfast.db*"):
        path.write_bytes(b"noise" * 4096)
    agent.start()
    for code, name in enumerate("cd", 2):
        lifecycle.create(name, f"exit {code}")
        wait_for(lambda name=name: lifecycle.get(name).state == STOPPED)
    assert "control_plane.max_unreported" in refusal(lifecycle.create, "e")
    time.sleep(6)
    assert (
        "16 waiting to be sent" in agent.cli("status").stdout
        and agent.metrics()["holdfast_unsent_reports"] == 16
    )
    plane.start()
    assert_all_arrive_in_order(cluster, "abcd")
    wait_for(lambda: not agent.ps("--all"))
    lifecycle.create("e")


@pytest.mark.parametrize("where", ["before the handshake", "in the call"])
def test_a_control_plane_that_accepts_and_never_answers(cluster, where):
    plane, _, lifecycle = cluster.join()

    def hang(_, context):
        wait_for(lambda: not context.is_active())
        context.abort(Code.CANCELLED, "")

    plane.stop()
    if where == "in the call":
        plane.before = dict.fromkeys(["ReportNode", LIFECYCLE], hang)
        plane.start()
    with socket.create_server(("127.0.0.1", 0 if plane.before else 24000)):
        run_to_their_ends(lifecycle, "ab")
        lifecycle.create("leased", ttl=2)
        cluster.await_words("no answer within 4 s")
        assert plane.observations == []
    plane.before.clear() if plane.before else plane.start()
    assert_all_arrive_in_order(cluster, "ab")
    assert diagnostic(plane.await_ending("leased")) == "EXECUTION_LEASE_EXPIRED"


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_crash_in_the_middle_of_a_batch(cluster, moment):
    """The agent dies just before the control plane takes a batch, or before it hears that it has."""
    plane, agent, lifecycle = cluster.join()
    plane.stop()
    run_to_their_ends(lifecycle, "abc")

    def crash(request, context):
        if any((one.id, one.state) == ("b", STOPPED) for one in request.items):
            getattr(plane, moment).clear()
            agent.stop(signal.SIGKILL)
            context.abort(Code.UNAVAILABLE, "")

    getattr(plane, moment)[LIFECYCLE] = crash
    plane.start()
    wait_for(lambda: agent.process.poll())
    agent.start()
    assert_all_arrive_in_order(cluster, "abc")
    endings = [one.id for one in plane.observations if one.state == STOPPED]
    assert endings == list("abbc" if moment == "after" else "abc")


@pytest.mark.parametrize("step", ["+3600", "-3600"])
def test_a_node_whose_clock_is_an_hour_off(cluster, tmp_path, step):
    """Its summaries are refused, so its leases end. So are reports from the future, until its clock is mended."""
    [library], offset = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), tmp_path / "offset"

    def set_clock(to):
        (tmp_path / "draft").write_text(to)
        (tmp_path / "draft").rename(offset)

    set_clock("+0")
    faked = {
        "FAKETIME_TIMESTAMP_FILE": offset,
        "FAKETIME_NO_CACHE": 1,
        "FAKETIME_DONT_FAKE_MONOTONIC": 1,
        "NO_FAKE_STAT": 1,
    }
    plane, agent, lifecycle = cluster.join(LD_PRELOAD=library, **faked)
    plane.leases["leased"] = 6
    lifecycle.create("leased", ttl=6)
    plane.next()
    set_clock(step)
    began = time.monotonic()
    wait_for(lambda: lifecycle.get("leased").state == STOPPED)
    assert 3.5 < time.monotonic() - began < 8
    run_to_their_ends(lifecycle, "ab")
    cluster.await_words("the clock was stepped")
    assert "InvalidArgument" in cluster.link()["error"] and plane.violations
    set_clock("+0")
    plane.next()
    for name in "a", "b", "leased":
        plane.await_ending(name)
        assert plane.states(name) == WHOLE and plane.conditions[name]
    assert (
        diagnostic(plane.ending("leased")) == "EXECUTION_LEASE_EXPIRED"
        and cluster.link()["rejectedReports"] == 0
    )
    sequences = [request.summary.sequence for _, request in plane.calls["ReportNode"]]
    assert sequences == sorted(set(sequences))
    plane.violations.clear()


def test_a_report_that_is_rejected_for_good_blocks_no_other(cluster):
    plane, agent, lifecycle = cluster.join()
    plane.stop()
    run_to_their_ends(lifecycle, "abc")

    def reject(request, context):
        if any((one.id, one.state) == ("b", ACTIVE) or one.id == "a" for one in request.items):
            context.abort(Code.NOT_FOUND, "never \x1b[2J heard of it")

    plane.before[LIFECYCLE] = reject
    plane.start()
    wait_for(lambda: cluster.link()["unsentReports"] == 0)
    assert [plane.states(name) for name in "abc"] == [[], [STARTING, STOPPED], WHOLE]
    assert "4 rejected for good" in agent.cli("status").stdout
    assert agent.metrics()["holdfast_rejected_reports_total"] == 4
    assert (
        "giving up a report of allocation a" in agent.log.read_text() and "\x1b" not in agent.log.read_text()
    )


def test_attempts_back_off_with_jitter_to_ten_seconds_at_most(cluster):
    plane, _, lifecycle = cluster.join()
    plane.before[LIFECYCLE] = lambda _, context: context.abort(Code.INTERNAL, "the database is down")
    run_to_their_ends(lifecycle, "a")
    cluster.await_words("cannot deliver reports of allocations: it answered Internal")
    wait_for(lambda: len(plane.calls[LIFECYCLE]) >= 8, 40)
    plane.before.clear()
    assert_all_arrive_in_order(cluster, "a")
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(plane.calls[LIFECYCLE][:9])]
    shares = [gap / min(10, 0.25 * 2**attempt) for attempt, gap in enumerate(gaps)]
    assert min(shares) >= 0.49 and max(gaps) < 10.5 and min(shares[2:]) < 0.97, gaps
