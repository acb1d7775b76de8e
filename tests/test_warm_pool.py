"""The warm pool. That a claim is held to its memory limit is in test_vm.py."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import images
from support.agent import holdfast, runsc_wrapper
from support.cluster import IMAGE, diagnostic
from support.outside import WEB
from support.snapshots import COUNTER, ENABLED, assert_counts_on, count, once_tested
from support.system import assert_returns_to, footprint, processes_mentioning, sh, wait_for

STRICT = ["--allow-domain", "api.test"]
MIB = 1 << 20


def settings(image, size=1, more=""):
    return f'sandbox.default_ephemeral_storage = "16Mi"\nwarm_pool = {{ size = {size}, image = "{image}" }}\n{more}\n'


def pool(agent):
    return agent.status()["warmPool"]


def misses(agent):
    return {reason: count for reason, count in pool(agent)["misses"].items() if count}


def spares(agent):
    records = [json.loads(path.read_text()) for path in agent.state_dir.glob("sandboxes/*/record.json")]
    return {record["id"] for record in records if record["is_spare"]}


def filled(agent):
    """The spares' ids, once all have booted."""
    wait_for(lambda: (now := pool(agent))["ready"] == now["size"], 60, lambda: agent.cli("status").stdout)
    return spares(agent)


def assert_gone(ids):
    wait_for(lambda: not any(processes_mentioning(one) for one in ids), 10)


@pytest.fixture
def warm(new_agent, busybox):
    def start(size=1, more=""):
        agent = new_agent(settings(busybox, size, more)).start()
        return agent, filled(agent)

    return start


def test_it_is_off_by_default(agent):
    assert pool(agent) is None and "holdfast_warm_pool_ready" not in agent.metrics()


def test_a_claim_gets_its_own_command_environment_and_limit_and_no_spare_serves_twice(warm, busybox):
    agent, used = warm()[0], []
    for word in "one", "two", "three":
        [spare] = filled(agent)
        script = "hostname; echo $WORD $(id -u) $PWD; ls /tmp; touch /tmp/mark; dd if=/dev/zero of=large bs=1M count=20"
        done = agent.run(busybox, script, "-e", f"WORD={word}", "-u", "7", "-w", "/tmp", *STRICT)
        assert done.stdout == f"{spare}\n{word} 7 /tmp\n" and "No space left" in done.stderr
        used.append(spare)
    assert len(set(used)) == 3 and {one["id"] for one in agent.ps("--all")} == set(used)
    assert pool(agent)["claims"] == agent.metrics()["holdfast_warm_pool_claims_total"] == 3


def test_requests_that_come_together_never_share_a_spare(warm, busybox):
    agent, ready = warm(2)
    with ThreadPoolExecutor() as threads:
        names = list(threads.map(lambda _: agent.output(busybox, "hostname", *STRICT).strip(), range(5)))
    assert len(set(names)) == 5 and ready <= set(names)


@pytest.mark.parametrize(
    ("policy", "allowed"),
    [
        (STRICT, {"api.test"}),
        (
            ["--allow-domain", "other.test", "--allow-cidr", f"{WEB}/32,tcp,7000"],
            {"other.test", f"{WEB}:7000"},
        ),
        (["--allow-cidr", f"{WEB}/32,tcp,7000"], {f"{WEB}:7000"}),
        (["--deny-dns", "other.test"], {"api.test", f"{WEB}:7000"}),
        ([], {"api.test", "other.test", f"{WEB}:7000"}),
    ],
)
def test_a_claim_is_under_its_own_policy(warm, busybox, outside, policy, allowed):
    (agent, [spare]), hosts = warm(), ["api.test", "other.test", f"{WEB}:7000"]
    outside.arrivals()
    printed = agent.output(busybox, f"for to in {' '.join(hosts)}; do wget -qO- $to/; done; :", *policy)
    arrived = b"".join(packet.payload for packet in outside.arrivals())
    assert agent.latest() == spare
    assert {host for host in hosts if f"hello {host}/" in printed} == allowed
    assert {host for host in hosts if f"Host: {host}".encode() in arrived} == allowed
    assert any(one["name"] == "other.test" for one in agent.egress_log(spare))


def test_other_work_starts_cold_and_a_refusal_costs_no_spare(warm, busybox, debian):
    agent, ready = warm()
    for image, flags in [
        (debian, []),
        (busybox, ["--ephemeral-storage", "32Mi"]),
        (busybox, ["--deny-all"]),
        (busybox, ["--read-only"]),
        (busybox, ["--mount", f"/m={busybox}"]),
    ]:
        assert agent.output(image, "cat /etc/hostname", *flags).strip() not in ready
    assert agent.run(busybox, "true", "--cpu", "4096").returncode == 125
    assert spares(agent) == ready and pool(agent)["claims"] == 0
    assert misses(agent) == {"IMAGE": 1, "STORAGE_LIMIT": 2, "NETWORK": 1, "MOUNTS": 1}
    assert agent.metrics()["holdfast_warm_pool_misses_total STORAGE_LIMIT"] == 2
    assert "2 for STORAGE_LIMIT" in " ".join(agent.cli("status").stdout.split())


def test_spares_are_charged_and_hidden_and_give_way(warm, busybox):
    agent, ready = warm(2, "capacity.max_sandboxes = 2")
    assert agent.status()["capacity"]["committed"]["ephemeralStorageBytes"] == 32 * MIB
    assert agent.ps("--all") == [] and agent.cli("exec", min(ready), "true").returncode == 125
    assert agent.cli("check").returncode == 0 and "2 of 2 ready" in agent.cli("status").stdout
    assert "warm_pool.image" in agent.cli("images", "rm", busybox).stderr
    assert "  2 warm  " in agent.ok("images")

    cold = [agent.detach(busybox, "sleep 600", "--deny-all") for _ in range(2)]
    assert_gone(ready)
    assert "max_sandboxes" in wait_for(lambda: pool(agent)["problem"])
    assert agent.run(busybox, "true").returncode == 125
    agent.cli("stop", "-t", "0", *cold)
    assert len(filled(agent)) == 2 and wait_for(lambda: pool(agent)["problem"] is None)


def test_one_that_gives_way_while_it_boots_is_no_failure_and_an_empty_pool_is_the_cause_of_its_misses(
    new_agent, busybox, busybox_layer, tmp_path
):
    own = images.oci_image(tmp_path / "own", [busybox_layer], Cmd=["true"])
    gate, booting = tmp_path / "gate", tmp_path / "booting"
    runsc = runsc_wrapper(tmp_path / "runsc", f"if rm {gate} 2>/dev/null; then touch {booting}; sleep 60; fi")
    more = f'runsc = "{runsc}"\ncapacity.max_sandboxes = 3\ntemplates.own = {{ image = "{own}", warm = 1 }}'
    agent = new_agent(settings(busybox, more=more))
    filled(agent.start())
    gate.touch()
    agent.ok("run", "-d", "template:own", "sleep", "600")
    wait_for(booting.exists)
    agent.ok("run", "-d", "template:own", "sleep", "600")
    assert misses(agent) == {"NONE_READY": 1}
    assert "max_sandboxes" in wait_for(lambda: pool(agent)["problem"])
    assert "did not boot" not in agent.log.read_text()


def test_a_change_of_the_gateways_rules_empties_it(warm, busybox):
    agent, before = warm(2)
    sh(f"{agent.in_gateway} nft add table ip foreign")
    # At once, before any probe has noticed.
    assert agent.run(busybox, "hostname", *STRICT).stdout.strip() not in before
    assert_gone(before)
    assert not filled(agent) & before


def test_a_new_runsc_empties_it(warm, busybox, tmp_path):
    agent, before = warm(2, f'runsc = "{runsc_wrapper(tmp_path / "runsc", "")}"')
    runsc_wrapper(tmp_path / "runsc", ": another")
    assert_gone(before)
    after = filled(agent)
    assert not after & before and agent.output(busybox, "hostname").strip() in after


def test_a_spare_that_has_died_or_lost_its_root_is_not_used(warm, busybox):
    agent, [first] = warm()
    os.kill(int((agent.state_dir / f"sandboxes/{first}/sandbox.pid").read_text()), signal.SIGKILL)
    wait_for(lambda: first not in spares(agent))
    [second] = filled(agent)
    sh(f"umount --lazy {agent.state_dir}/sandboxes/{second}/rootfs")
    assert agent.output(busybox, "hostname").strip() not in {first, second}
    assert_gone([second])


def test_a_drain_empties_it_until_the_node_resumes(warm):
    agent, before = warm()
    assert agent.cli("drain").returncode == 0
    assert_gone(before)
    assert "drain" in wait_for(lambda: pool(agent)["problem"])
    agent.cli("resume")
    # Sooner than it tries again by itself.
    wait_for(lambda: spares(agent), 3)
    assert filled(agent) != before and agent.metrics()["holdfast_warm_pool_size"] == 1


def test_a_claim_outlives_a_crash_and_spares_outlive_no_agent(new_agent, busybox):
    agent = new_agent(settings(busybox, 2))
    baseline = footprint(agent.state_dir)
    ready = filled(agent.start())
    claimed = agent.detach(busybox, "sleep 600", *STRICT)
    wait_for(lambda: len(spares(agent) - ready) == 1)
    orphans = filled(agent)
    agent.stop(signal.SIGKILL)
    agent.start()
    assert_gone(orphans)
    assert claimed in ready and agent.cli("exec", claimed, "wget", "-qO-", "api.test").returncode == 0
    filled(agent)
    agent.close()
    assert_returns_to(baseline, agent.state_dir)


def test_an_allocation_in_a_spare_has_a_lease_that_ends_with_the_agent_down(cluster):
    plane, agent, lifecycle = cluster.join(settings(IMAGE))
    [spare] = filled(agent)
    began = time.monotonic()
    lifecycle.create("a", ttl=4)
    assert [(one["id"], one["allocationId"]) for one in agent.ps()] == [(spare, "a")]
    agent.stop(signal.SIGKILL)
    assert_gone([spare])
    assert time.monotonic() - began >= 4
    agent.start()
    assert diagnostic(plane.await_ending("a")) == "EXECUTION_LEASE_EXPIRED"


def test_an_image_that_cannot_be_had_is_named_and_holds_up_no_work(new_agent, busybox):
    agent = new_agent(settings("oci:/nowhere")).start()
    assert "/nowhere" in wait_for(lambda: pool(agent)["problem"])
    assert agent.output(busybox, "echo cold") == "cold\n" and misses(agent) == {"NONE_READY": 1}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "also set warm_pool.image"),
        ({"HOLDFAST_WARM_POOL_IMAGE": "Not An Image"}, "WARM_POOL_IMAGE: invalid"),
    ],
)
def test_a_bad_setting_is_refused_at_start_up(tmp_path, variables, words):
    env = {"HOLDFAST_STATE_DIR": str(tmp_path / "state"), "HOLDFAST_WARM_POOL_SIZE": "1"} | variables
    done = holdfast("serve", env=env)
    assert done.returncode == 1 and words in done.stderr and not (tmp_path / "state").exists()


def test_each_template_has_its_own_pools_and_a_change_to_one_leaves_the_others(new_agent, busybox):
    def by_pool():
        found = {}
        for path in agent.state_dir.glob("sandboxes/*/record.json"):
            if (record := json.loads(path.read_text()))["is_spare"]:
                found[record["environment"]["template"], record["port"] is None] = record["id"]
        return found

    def set_up(text):
        sandbox = agent.detach(busybox, "sleep 600", "--ephemeral-storage", "4Mi")
        agent.shell(sandbox, f"echo {text} >/file")
        agent.ok("commit", "--force", sandbox, "ready")

    templates = f"""snapshots.enabled = true
        templates.plain = {{ image = "{busybox}", ephemeral_storage = "8Mi", warm = 1, warm_deny_all = 1 }}
        templates.ready = {{ image = "snapshot:ready", warm_deny_all = 1 }}"""
    agent = new_agent(settings(busybox, more=templates)).start()
    wait_for(
        lambda: pool(agent)["ready"] == 3 and "there is no snapshot" in (pool(agent)["problem"] or ""), 60
    )
    set_up("first")
    filled(agent)
    before = by_pool()
    assert set(before) == {(None, False), ("plain", False), ("plain", True), ("ready", True)}
    assert "plain, deny-all: 1 of 1 ready" in agent.cli("status").stdout

    set_up("second")
    wait_for(lambda: by_pool().get(("ready", True), before["ready", True]) != before["ready", True])
    filled(agent)
    after = by_pool()
    assert {key for key in before if before[key] == after[key]} == set(before) - {("ready", True)}
    script = (
        "hostname; cat /file 2>/dev/null; wget -qO /dev/null api.test 2>/dev/null && echo out || echo shut"
    )
    assert agent.output("template:ready", script, "--deny-all").split() == [
        after["ready", True],
        "second",
        "shut",
    ]
    assert agent.output("template:plain", script, "--deny-all").split() == [after["plain", True], "shut"]
    assert agent.output("template:plain", script, *STRICT).split() == [after["plain", False], "out"]
    assert agent.output(busybox, script).split() == [after[None, False], "out"]
    assert 'did you mean "plain"' in agent.refusal("run", "template:plian", "true")


def test_a_pool_for_restores_runs_nothing_until_a_claim_and_then_goes_on_from_the_checkpoint(
    new_agent, busybox, outside
):
    template = (
        'templates.copy = { image = "snapshot:saved", warm = 1, warm_deny_all = 1, warm_for_restore = true }'
    )
    agent = once_tested(new_agent(ENABLED + template).start())
    source = agent.detach(busybox, COUNTER, "--shm-size", "3Mi", *STRICT)
    wait_for(lambda: count(agent, source) > 5)
    agent.ok("commit", source, "saved")
    wait_for(lambda: "it has files only" in (pool(agent)["problem"] or ""), 30)
    agent.ok("checkpoint", "--force", "--stop", source, "saved")
    ready = filled(agent)
    assert "copy, deny-all, for restores: 1 of 1 ready" in agent.cli("status").stdout
    assert "the warm pool of templates.copy needs it" in agent.refusal("images", "rm", busybox)

    def counts():
        return {int((agent.state_dir / f"sandboxes/{one}/rootfs/count").read_text()) for one in ready}

    [saved] = counts()
    time.sleep(1)
    assert counts() == {saved}
    copies = [agent.ok("run", "-d", "template:copy"), agent.ok("run", "-d", "--deny-all", "snapshot:saved")]
    assert set(copies) == ready
    outside.arrivals()
    for copy, reached in zip(copies, ["api.test\n", ""], strict=True):
        assert count(agent, copy) >= saved
        assert_counts_on(agent, copy)
        script = "for name in api.test other.test; do wget -qO /dev/null $name 2>/dev/null && echo $name || :; done"
        assert agent.shell(copy, script) == reached
    assert {packet.destination for packet in outside.arrivals() if packet.protocol == "tcp"} == {WEB}

    ready = filled(agent)
    assert agent.output("template:copy", "hostname").strip() not in ready
