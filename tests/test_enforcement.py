"""A running sandbox that loses a limit is stopped. The cgroup's cases are in test_vm.py."""

import os
import signal
import socket
import time

from support.outside import in_namespace
from support.system import assert_returns_to, footprint, frozen, processes_mentioning, sh, wait_for

LOST = "CAPABILITY_ENFORCEMENT_LOST"
POLICIES = {
    "strict": ["--allow-domain", "api.test"],
    "dns_deny": ["--deny-dns", "other.test"],
    "unrestricted": [],
    "deny-all": ["--deny-all"],
}


def conditions(agent, sandbox):
    return {one["capability"]: one["state"] for one in agent.sandbox(sandbox)["conditions"]}


def one_of_each(agent, busybox):
    return {name: agent.detach(busybox, "sleep 600", *flags) for name, flags in POLICIES.items()}


def assert_that_only_those_with_rules_stop(agent, sandboxes, seconds, words):
    began = time.monotonic()
    wait_for(
        lambda: (
            not processes_mentioning(sandboxes["strict"]) and not processes_mentioning(sandboxes["dns_deny"])
        )
    )
    assert time.monotonic() - began < seconds
    for name, capability in [("strict", "STRICT_EGRESS_ENFORCEMENT"), ("dns_deny", "DNS_POLICY_ENFORCEMENT")]:
        wait_for(lambda name=name: agent.sandbox(sandboxes[name])["state"] == "STOPPED")
        ended = agent.sandbox(sandboxes[name])
        assert (ended["exitCode"], ended["diagnostic"]) == (137, LOST) and words in ended["message"]
        assert conditions(agent, sandboxes[name])[capability] == "FAILED"
    assert {one["id"] for one in agent.ps()} == {sandboxes["unrestricted"], sandboxes["deny-all"]}


def test_the_gateways_rules_removed(new_agent, busybox):
    agent = new_agent().start()
    sandboxes = one_of_each(agent, busybox)
    assert set(conditions(agent, sandboxes["strict"]).values()) == {"HEALTHY"}
    sh(f"nsenter --net={agent.state_dir}/network/gateway nft flush ruleset")
    assert_that_only_those_with_rules_stop(agent, sandboxes, 5, "the gateway's rules were changed")
    for state in ("DEGRADED", "HEALTHY"):
        wait_for(lambda state=state: conditions(agent, sandboxes["unrestricted"])["NETWORK_BRIDGE"] == state)
    assert list(conditions(agent, sandboxes["deny-all"])) == ["RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT"]

    transitions = agent.status()["transitions"]
    assert [one["reasonCode"] for one in transitions if one["capability"] == "NETWORK_BRIDGE"] == [
        "AVAILABLE",
        "RECOVERY_PENDING",
        "PROBE_FAILED",
    ]
    assert {one["sandbox"] for one in transitions} == {None, sandboxes["strict"], sandboxes["dns_deny"]}
    assert "NETWORK_BRIDGE AVAILABLE" in agent.cli("status").stdout.partition("Recently")[2]


def test_a_rule_added_in_the_gateway_counts_too_and_is_removed(new_agent, busybox):
    agent = new_agent().start()
    in_gateway = f"nsenter --net={agent.state_dir}/network/gateway nft"
    with agent.popen("run", *POLICIES["strict"], busybox, "sh", "-c", "echo up; sleep 600") as run:
        assert run.stdout.readline() == "up\n"
        sh(f"{in_gateway} add table inet foreign")
        assert run.wait(10) == 137 and LOST in run.stderr.read()
    wait_for(lambda: "foreign" not in sh(f"{in_gateway} list tables"))


def test_an_egressd_that_dies_or_hangs_is_replaced_and_one_that_stays_dead_is_a_loss(new_agent, busybox):
    agent = new_agent().start()
    sandboxes = one_of_each(agent, busybox)
    for how in (signal.SIGKILL, signal.SIGSTOP):
        pid = agent.egressd_pid()
        os.kill(pid, how)
        wait_for(
            lambda pid=pid: set(processes_mentioning(agent.state_dir / "network/egressd.sock")) - {pid}, 10
        )
        time.sleep(3)
        assert len(agent.ps()) == 4

    # With its port taken, no other egressd can start.
    pid = agent.egressd_pid()
    with frozen(agent.process.pid):
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: "tcp" not in sh(f"nsenter --net={agent.state_dir}/network/gateway ss -Hltu"))
        squatter = in_namespace(
            agent.state_dir / "network/gateway", lambda: socket.create_server(("", 15080))
        )
    with squatter:
        assert_that_only_those_with_rules_stop(agent, sandboxes, 10, "egressd cannot be started")
    agent.wait_for_reason("STRICT_EGRESS_ENFORCEMENT", "AVAILABLE", seconds=60)


def test_a_filestore_that_is_mounted_over(new_agent, busybox):
    agent = new_agent()
    before = footprint(agent.state_dir)
    sandbox = agent.start().detach(busybox, "sleep 600", "--deny-all")
    sh(f"mount -t tmpfs tmpfs {agent.state_dir}/sandboxes")
    try:
        wait_for(lambda: not processes_mentioning(sandbox), 5)
        wait_for(lambda: agent.sandbox(sandbox)["diagnostic"] == LOST)
        assert "no longer mounted" in agent.sandbox(sandbox)["message"]
        assert "could not be cleaned up yet" in agent.cli("status").stdout
    finally:
        sh(f"umount {agent.state_dir}/sandboxes")
    wait_for(lambda: "could not be cleaned up yet" not in agent.cli("status").stdout)
    agent.close()
    assert_returns_to(before, agent.state_dir)
