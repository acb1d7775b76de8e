"""The agent's own trouble costs no sandbox: slow shims, no descriptors, bursts of creates and huge images."""

import contextlib
import os
import socket
import subprocess
import time
from collections import Counter

import pytest

from support.agent import IS_DEBIANS_RUNSC, capabilities, runsc_wrapper
from support.images import blob_path, digest, entry, layer, oci_image
from support.load import (
    Callers,
    descriptor_limit,
    family_memory,
    holds_for,
    out_of_descriptors,
    received,
    sampling,
    watching,
)
from support.system import frozen, processes_mentioning, sh, wait_for

STRICT = ["--allow-domain", "api.test"]
# So that every one of the 256 slots can be filled.
SMALL = """
sandbox.default_memory_request = "1Mi"
sandbox.default_ephemeral_storage = "8Mi"
sandbox.max_output = "1Mi"
"""
PROOF_SECONDS = 15
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


@pytest.fixture
def new_node(new_agent):
    """Makes started agents. They are drained at the end, or a create that still waits could outlast the clean-up."""
    made = []

    def make(config=""):
        made.append(new_agent(SMALL + config))
        return made[-1].start()

    yield make
    for agent in made:
        if agent.process.poll() is not None:
            agent.start()
        wait_for(lambda agent=agent: agent.cli("drain", "--stop").returncode == 0, 300)
        # An agent that had no descriptors may have recorded an ending without bringing it about.
        agent.cli("check", "--repair")
        agent.close()
        if left := processes_mentioning(agent.state_dir):
            agent.cli("teardown", "--config", agent.config)
        assert not left


@pytest.fixture
def node(new_node):
    return new_node()


def one_of_each(agent, image):
    """The strict one is first."""
    return [agent.detach(image, "sleep 600", *flags) for flags in (STRICT, [], ["--deny-all"])]


def processes_of(agent, sandbox):
    """Asks the kernel, since the agent may be in no state to answer."""
    return processes_mentioning(agent.state_dir / "sandboxes" / sandbox)


def shim_of(agent, sandbox):
    [shim] = [pid for pid, arguments in processes_of(agent, sandbox).items() if arguments[1] == "shim"]
    return shim


def live_for(seconds, agent, sandboxes):
    return holds_for(lambda: all(processes_of(agent, sandbox) for sandbox in sandboxes), seconds)


def unended(agent):
    return {one["id"] for one in agent.ps()}


def available(agent):
    return {name for name, one in capabilities(agent.status()).items() if one["state"] == "AVAILABLE"}


def transitions(agent):
    return [(one["capability"], one["reasonCode"], one["seen"]) for one in agent.status()["transitions"]]


def assert_running(agent, sandboxes):
    """Each is on record as running, and takes a command."""
    # The pause lets a kill that is under way show.
    commands = [agent.popen("exec", sandbox, "sh", "-c", "sleep 0.5; echo ran") for sandbox in sandboxes]
    printed = [command.communicate(timeout=60) for command in commands]
    records = [one for one in agent.ps("--all") if one["id"] in sandboxes]
    stopped = [(one["diagnostic"], one["message"]) for one in records if one["state"] != "ACTIVE"]
    assert not stopped
    assert printed == [("ran\n", "")] * len(sandboxes)


def assert_reaches_out(agent, sandbox):
    done = agent.cli("exec", sandbox, "wget", "-qO-", "api.test")
    assert done.stdout == "hello api.test/\n", done.stderr


def assert_each_has_a_caller(agent, known):
    """A run whose caller has gone takes a moment to stop."""
    wait_for(
        lambda: unended(agent) <= known, 10, lambda: f"{len(unended(agent) - known)} runs have no caller"
    )


def test_a_shim_that_is_frozen_across_a_restart_keeps_its_sandbox(node, busybox):
    sandbox = node.detach(busybox, "sleep 600", *STRICT)
    with frozen(shim_of(node, sandbox)):
        node.stop()
        thaw = time.monotonic() + 14
        node.start()
        assert holds_for(lambda: node.sandbox(sandbox)["state"] == "ACTIVE", thaw - time.monotonic())
    assert_running(node, [sandbox])
    assert_reaches_out(node, sandbox)


@pytest.mark.parametrize(
    ("is_restarted", "grace"),
    [(True, 0), pytest.param(False, 1, marks=pytest.mark.slow)],
    ids=["after a restart", "with a grace period"],
)
def test_a_sandbox_whose_shim_is_frozen_can_be_stopped(node, busybox, is_restarted, grace):
    sandbox = node.detach(busybox, "sleep 600", *STRICT)
    with frozen(shim_of(node, sandbox)):
        if is_restarted:
            node.stop()
            node.start()
        done = node.cli("stop", "-t", grace, sandbox)
        assert done.returncode == 0, done.stderr
        assert processes_of(node, sandbox) == {}
    ended = node.sandbox(sandbox)
    assert (ended["state"], ended["diagnostic"]) == ("STOPPED", "OPERATOR_FORCE_TERMINATED")
    assert node.cli("check").returncode == 0


def test_a_shim_goes_on_accepting_after_an_accept_has_failed(node, busybox):
    sandbox = node.detach(busybox, "sleep 600")
    with out_of_descriptors(shim_of(node, sandbox)), contextlib.ExitStack() as connections:
        # An accept that is already waiting has its descriptor, so it is the next that fails.
        for _ in range(2):
            connection = connections.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect_ex(str(node.state_dir / "sandboxes" / sandbox / "shim.sock"))
        assert live_for(1, node, [sandbox])
    assert_running(node, [sandbox])


def is_open(connection):
    """Reads past the agent's settings."""
    try:
        return all(connection.recv(65536, socket.MSG_DONTWAIT) for _ in range(100))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False


def test_idle_connections_are_capped_and_cost_no_sandbox(node, busybox):
    sandboxes, limit = one_of_each(node, busybox), 256
    with contextlib.ExitStack() as stack:
        # The oldest connection is not an idle one: its call is under way.
        session = stack.enter_context(
            node.popen("exec", "-i", sandboxes[0], "sh", "-c", "echo up; cat", stdin=subprocess.PIPE)
        )
        assert session.stdout.readline() == "up\n"
        stack.enter_context(descriptor_limit(node.process.pid, limit))
        idle = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(limit + 20)]
        for n, connection in enumerate(idle):
            connection.connect(str(node.socket))
            with contextlib.suppress(ConnectionError):
                connection.sendall(HTTP2_PREFACE if n % 2 else b"")
        live_for(12, node, sandboxes)
        kept, status = sum(map(is_open, idle)), node.cli("status", "--json")
        print(f"{kept} of {len(idle)} idle connections were kept; status said {status.stderr!r}")
        echoed = session.communicate("still here\n", timeout=60)
    assert_running(node, sandboxes)
    assert kept <= limit // 4
    assert status.stdout and not status.stderr
    assert echoed == ("still here\n", "")
    assert_reaches_out(node, sandboxes[0])


def test_an_agent_with_no_descriptors_stops_nothing_admits_nothing_and_recovers(node, busybox):
    sandboxes, proven = one_of_each(node, busybox), available(node)
    with Callers(node, busybox, connections=1) as callers, out_of_descriptors(node.process.pid):
        live_for(12, node, sandboxes)
        [call] = callers.create(1, deadline=10)
        print(f"the create got {call.code}: {call.message}")
    wait_for(lambda: available(node) >= proven, 2 * PROOF_SECONDS, lambda: node.cli("status").stdout)
    assert_running(node, sandboxes)
    assert call.code == "UNAVAILABLE" and "descriptors" in call.message, call.message
    assert unended(node) == set(sandboxes)
    assert_reaches_out(node, sandboxes[0])
    assert node.output(busybox, "wget -qO- api.test", *STRICT) == "hello api.test/\n"


@pytest.mark.alone
def test_creates_that_pass_their_deadline_leave_no_sandbox(node, busybox):
    with Callers(node, busybox) as callers:
        booting = received(callers.create(24))
        assert len(booting) == 24 and node.status()["sandboxes"]["starting"]
        hasty = callers.create(80, deadline=1)
        codes = Counter(call.code for call in hasty)
        print("with a deadline of 1 s:", dict(codes))
        # By the time that this one is admitted, those before it have had their turn.
        known = booting | received(hasty) | received(callers.create(1))
        assert codes.keys() <= {"OK", "DEADLINE_EXCEEDED"} and len(known) == 24 + codes["OK"] + 1
        assert_each_has_a_caller(node, known)
        assert unended(node) == known
        assert node.cli("stop", "-t", "0", *known).returncode == 0
        assert unended(node) == set()


@pytest.mark.alone
@pytest.mark.skipif(
    IS_DEBIANS_RUNSC and len(os.sched_getaffinity(0)) < 8,
    reason="on Debian's runsc, 100 idle sandboxes take all of two cores",
)
@pytest.mark.parametrize("count", [700, pytest.param(100, marks=pytest.mark.slow)])
def test_a_burst_of_creates_lapses_no_proof_and_holds_nothing_up(node, busybox, count):
    sandboxes, before = one_of_each(node, busybox), transitions(node)
    room = node.status()["capacity"]["slots"] - len(sandboxes)
    with Callers(node, busybox) as callers, watching(node) as seen:
        # The boots go on for long enough that a proof which is not renewed must lapse.
        end = time.monotonic() + PROOF_SECONDS + 1
        calls = callers.create(count)
        admitted = received(calls)
        live_for(end - time.monotonic(), node, sandboxes)
        if count <= room:
            wait_for(lambda: not node.status()["sandboxes"]["starting"], 180)
        survivors, cancelled = unended(node), node.cli("stop", "-t", "0", *admitted)
    refused = [call for call in calls if call.code != "OK"]
    by_the_queue = [call.seconds for call in refused if "queue" in call.message]
    print(
        f"{len(admitted)} admitted and {len(refused)} refused, {len(by_the_queue)} of them by the queue;",
        f"the first refusal took {min((call.seconds for call in refused), default=0):.2f} s",
        f"and the slowest call {max(call.seconds for call in calls):.2f} s; {seen}",
    )
    assert seen["lapsed"] == [] and transitions(node) == before
    # The lanes that this fills hold up to 150 between them, of which 64 are audits that wait for the gateway.
    # A thread for each request or each sandbox would be 250 more.
    assert seen["threads"] < 170
    assert seen["slowest status"] < 1 and seen["status errors"] == []
    assert admitted and bool(refused) == (count > room)
    for call in refused:
        assert call.code == "RESOURCE_EXHAUSTED", call.message
        assert "queue" in call.message or "slots" in call.message
    assert max(by_the_queue, default=0) < 3
    assert survivors == admitted | set(sandboxes)
    assert cancelled.returncode == 0, cancelled.stderr
    assert unended(node) == set(sandboxes)
    assert_running(node, sandboxes)
    assert_reaches_out(node, sandboxes[0])


@pytest.mark.alone
def test_a_real_loss_stops_a_sandbox_in_time_during_a_burst(node, busybox):
    strict, *others = one_of_each(node, busybox)
    with Callers(node, busybox) as callers:
        calls = callers.create(700)
        wait_for(lambda: sum(call.future.done() for call in calls) >= 24, 60)
        sh(f"{node.in_gateway} nft flush ruleset")
        began = time.monotonic()
        wait_for(lambda: not processes_of(node, strict), 60)
        took = time.monotonic() - began
    print(f"it was stopped after {took:.2f} s")
    assert took < 5
    node.cli("drain")
    wait_for(lambda: node.sandbox(strict)["state"] == "STOPPED", 60)
    assert node.sandbox(strict)["diagnostic"] == "CAPABILITY_ENFORCEMENT_LOST"
    assert_running(node, others)


@pytest.mark.alone
def test_sigterm_during_a_burst_closes_admission_first(new_node, tmp_path, busybox):
    record = tmp_path / "boots"
    runsc = runsc_wrapper(tmp_path / "runsc", f'[[ $* == *--bundle* ]] && echo "${{@: -1}}" >>{record}')
    node = new_node(f'runsc = "{runsc}"')

    def boots():
        return len(set(record.read_text().split()))

    sandbox = node.detach(busybox, "sleep 600", *STRICT)
    with Callers(node, busybox) as callers:
        quiet, calls = boots(), callers.create(700)
        wait_for(lambda: sum(call.future.done() for call in calls) >= 24 and boots() > quiet, 60)
        before, began = boots(), time.monotonic()
        code = node.stop()
        took, further = time.monotonic() - began, boots() - before
    print(
        f"it exited after {took:.2f} s; {before - quiet} boots began before the signal, and {further} after"
    )
    assert took < 5 and further <= 8 and code == 0

    node.start()
    wait_for(lambda: not node.status()["sandboxes"]["starting"], 20, lambda: node.status()["sandboxes"])
    assert_running(node, [sandbox])
    assert_reaches_out(node, sandbox)
    wait_for(lambda: node.cli("check").returncode == 0, 20, lambda: node.cli("check").stdout)


@pytest.mark.parametrize("count", [45_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_an_image_of_very_many_files_is_imported_in_bounded_memory(node, tmp_path, busybox_layer, count):
    files = (entry(f"many/{n // 100}/{n % 100:02}", b"%d" % (n % 10)) for n in range(count))
    many = layer(*files, compression="gzip")
    image = oci_image(tmp_path, [busybox_layer, many])
    began = time.monotonic()
    with sampling(lambda: family_memory(node.process.pid)) as resident:
        pulled = node.cli("images", "pull", image, timeout=600)
    print(f"{count} files took {time.monotonic() - began:.1f} s and {max(resident) >> 20} MiB")
    assert pulled.returncode == 0, pulled.stderr
    assert max(resident) < 256 << 20

    # With its layer gone, only the cache has the files.
    blob_path(tmp_path, digest(many.blob)).unlink()
    read = f"ls /many | wc -l; cat /many/0/* /many/{count // 100 - 1}/*"
    assert node.output(image, read) == f"{count // 100}\n" + "0123456789" * 20
    assert [one["format"] for one in node.images()] == ["directory"]
