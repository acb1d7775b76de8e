"""Execution leases. A real step of the kernel's clock is in test_vm.py."""

import signal
import time

from support import registries
from support.agent import runsc_wrapper
from support.cluster import REGISTRY, diagnostic, refusal
from support.control_plane import ACTIVE
from support.system import processes_mentioning, wait_for

EXPIRED = "EXECUTION_LEASE_EXPIRED"


def sandbox_of(agent, allocation):
    return next(one["id"] for one in agent.ps("--all") if one["allocationId"] == allocation)


def test_a_lease_that_is_left_out_runs_to_its_end_and_that_is_for_good(cluster, busybox):
    plane, agent, lifecycle = cluster.join()
    local = agent.detach(busybox, "sleep 600")
    plane.leases = {"renewed": 3, "late": 3, local: 1}
    for name in "renewed", "late":
        lifecycle.create(name, ttl=3)
    began = time.monotonic()
    lifecycle.create("omitted", ttl=5)
    assert diagnostic(plane.await_ending("omitted")) == EXPIRED and 5 <= time.monotonic() - began < 7

    del plane.leases["late"]
    assert diagnostic(plane.await_ending("late", 6)) == EXPIRED
    plane.leases["late"] = 600
    lifecycle.create("late", ttl=600)
    plane.next()
    assert {one["allocationId"] for one in agent.ps()} == {"renewed", local}


def test_a_lease_ends_on_time_with_the_agent_down_and_a_restart_does_not_stretch_one(cluster):
    plane, agent, lifecycle = cluster.join()
    lifecycle.create("warm-up", "true")
    began = time.monotonic()
    lifecycle.create("short", ttl=4)
    lifecycle.create("long", ttl=12)
    short = sandbox_of(agent, "short")
    agent.stop(signal.SIGKILL)
    wait_for(lambda: not processes_mentioning(short))
    assert 4 <= time.monotonic() - began < 6
    plane.leases["short"] = 600
    agent.start()
    assert diagnostic(plane.await_ending("short")) == EXPIRED and lifecycle.get("long").state == ACTIVE
    assert diagnostic(plane.await_ending("long")) == EXPIRED and 12 <= time.monotonic() - began < 15


def test_renewal_resumes_before_the_self_tests_finish(cluster, tmp_path):
    runsc = runsc_wrapper(
        tmp_path / "runsc", f"[[ $* == *--bundle* ]] && rm {tmp_path}/slow 2>/dev/null && sleep 9"
    )
    plane, agent, lifecycle = cluster.join(f'runsc = "{runsc}"')
    plane.leases["a"] = 4
    lifecycle.create("a", ttl=4)
    (tmp_path / "slow").touch()
    plane.next()
    agent.stop(signal.SIGKILL)
    assert agent.start().status()["readyAfterSeconds"] > 8 and lifecycle.get("a").state == ACTIVE


def test_a_lease_is_renewed_while_its_image_is_pulled(cluster):
    plane, agent, lifecycle = cluster.join()

    def slowly(request):
        time.sleep(4 if "/manifests/" in request.path else 0)
        registries.relay(request, REGISTRY)

    plane.leases["renewed"] = 600
    with registries.web_server("127.0.0.1:5011", slowly):
        lifecycle.create("renewed", ttl=2, image="127.0.0.1:5011/busybox")
        assert "nothing was started" in refusal(
            lifecycle.create, "lapsed", ttl=2, image="127.0.0.1:5011/busybox"
        )
    assert [one["allocationId"] for one in agent.ps("--all")] == ["renewed"]
