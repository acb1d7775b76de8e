"""`check`, `drain`, `teardown`, `support-bundle` and the monitoring port."""

import json
import signal
import socket
import subprocess
import tarfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agent import BINARY, runsc_wrapper
from support.receiver import Receiver
from support.system import assert_returns_to, footprint, frozen, processes_mentioning, sh, wait_for
from vm import REPO

GHOST = "0123456789ab"
NO_MEMORY = 'required_capabilities = ["STRICT_EGRESS_ENFORCEMENT", "RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT"]'


def check(agent, *flags):
    done = agent.cli("check", "--json", *flags)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["consistent"]), done.stderr
    return report["discrepancies"]


def kinds(found):
    return sorted((one["problem"], one["kind"]) for one in found)


def link_of(agent, sandbox):
    """Its end in the gateway, where the probes' links come and go too."""
    [own] = json.loads(sh(f"nsenter --net={agent.state_dir}/sandboxes/{sandbox}/netns ip -j link show eth0"))
    links = json.loads(sh(f"{agent.in_gateway} ip -j link show"))
    [name] = [link["ifname"] for link in links if link["ifindex"] == own["link_index"]]
    return name


def test_check_finds_and_removes_each_kind_of_stray_and_nothing_else(
    new_agent, own_cgroup, busybox, tmp_path
):
    agent = new_agent(f'cgroup = "{own_cgroup}"').start()
    sandbox = agent.detach(busybox, "trap 'wget -qO- api.test; exit' TERM; sleep 600 & wait")
    assert agent.cli("check").stdout == "The records and the kernel agree.\n"
    [groups] = own_cgroup.glob("holdfast-*/sandboxes")
    sandboxes = agent.state_dir / "sandboxes"
    sh(f"""
        cd {sandboxes}
        mkdir theirs {groups}/theirs; mount -t tmpfs tmpfs theirs; touch theirs/file
        truncate -s 1M {tmp_path}/theirs.img; losetup -f {tmp_path}/theirs.img
        ip link add theirs type bridge; {agent.in_gateway} ip link add theirs type bridge; nft add table inet theirs
    """)
    try:
        before = agent.footprint()
        sh(f"""
            cd {sandboxes}
            mkdir -p {GHOST}/rootfs {groups}/{GHOST}; mount -t tmpfs tmpfs {GHOST}/rootfs
            truncate -s 1M {GHOST}/writable.ext4; losetup -f {GHOST}/writable.ext4
            {agent.in_gateway} ip link add p0badf00d type bridge
            {agent.in_gateway} ip neighbour add 10.231.3.3 lladdr 02:00:00:00:00:01 dev br0 nud permanent
        """)
        stray = subprocess.Popen(
            ["sh", "-c", "read _", f"--root={sandboxes}/{GHOST}/runsc"], stdin=subprocess.PIPE
        )
        expected = [
            ("STRAY", kind)
            for kind in ("address", "cgroup", "directory", "link", "loop-device", "mount", "processes")
        ]
        assert kinds(check(agent)) == expected and stray.poll() is None
        assert "To mend: sudo holdfast check --repair" in agent.cli("check").stdout
        repaired = check(agent, "--repair")
        assert kinds(repaired) == expected and all(one["repaired"] for one in repaired)
        assert stray.wait(5) == -signal.SIGKILL and check(agent) == []
        wait_for(lambda: agent.footprint() == before, 10, lambda: f"{agent.footprint()}\n{before}")
        assert (sandboxes / "theirs/file").exists() and sh(f"losetup -j {tmp_path}/theirs.img")

        sh(f"cd {sandboxes}; mkdir -p {GHOST}/theirs; mount --bind theirs {GHOST}/theirs")
        [refused] = check(agent, "--repair")
        sh(f"umount {sandboxes}/{GHOST}/theirs")
        assert "not the agent's is mounted in it" in refused["error"] and (sandboxes / "theirs/file").exists()
    finally:
        sh(f"umount {sandboxes}/theirs; losetup -d $(losetup -nO NAME -j {tmp_path}/theirs.img)")
        sh("ip link delete theirs; nft delete table inet theirs")
    agent.cli("stop", sandbox)
    assert agent.cli("logs", sandbox).stdout == "hello api.test/\n"


def test_check_puts_back_what_is_missing_or_says_that_it_cannot(new_agent, busybox):
    agent = new_agent().start()
    sandbox = agent.detach(busybox, "trap 'wget -qO- api.test; exit' TERM; sleep 600 & wait")
    link = link_of(agent, sandbox)
    [table] = [line.split()[-1] for line in sh("nft list tables").splitlines() if "holdfast" in line]
    rules = sh(f"nft list table inet {table}")
    sh(f"{agent.in_gateway} ip link set {link} nomaster; nft flush chain inet {table} egressd")
    found = check(agent, "--repair")
    assert [(one["problem"], one["name"], one["sandbox"]) for one in found] == [
        ("ALTERED", link, sandbox),
        ("ALTERED", f"table inet {table}", None),
    ]
    assert check(agent) == [] and sh(f"nft list table inet {table}") == rules
    agent.cli("stop", sandbox)
    assert agent.cli("logs", sandbox).stdout == "hello api.test/\n"

    sandbox = agent.detach(busybox, "sleep 600")
    sh(f"{agent.in_gateway} ip link delete {link_of(agent, sandbox)}")
    [lost] = check(agent, "--repair")
    assert (lost["problem"], lost["repaired"]) == ("MISSING", False) and f"holdfast stop {sandbox}" in lost[
        "error"
    ]
    agent.cli("stop", "-t", "0", sandbox)
    assert check(agent) == []
    agent.stop()
    assert agent.cli("check").returncode == 3


def test_a_repair_harms_no_sandbox_that_is_coming_or_going(new_agent, busybox):
    agent = new_agent().start()
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(agent.output, busybox, f"sleep 0.{n % 9}; echo ran") for n in range(30)]
        while not runs[-1].done():
            assert check(agent, "--repair") == []
    assert {run.result() for run in runs} == {"ran\n"}


def test_what_a_killed_probe_left_is_reclaimed(new_agent):
    agent = new_agent().start()
    before = agent.footprint()
    with subprocess.Popen([BINARY, "probe", "--config", agent.config]) as probe:
        wait_for(lambda: list(agent.state_dir.glob("probe-*/sandboxes/*/sandbox.pid")))
        with frozen(probe.pid):
            assert check(agent) == []
            probe.kill()
    assert [(one["kind"], one["repaired"]) for one in check(agent, "--repair")] == [("probe", True)]
    wait_for(lambda: agent.footprint() == before, 10, lambda: f"{agent.footprint()}\n{before}")


def test_drain_holds_across_a_restart_until_resume(new_agent, busybox):
    with Receiver() as receiver:
        agent = new_agent(f'{NO_MEMORY}\ncontrol_plane.endpoint = "http://127.0.0.1:{receiver.port}"').start()
        stays, _ = agent.detach(busybox, "sleep 600"), agent.detach(busybox, "sleep 4")
        assert receiver.reports[-1].summary.state == 1 and agent.get("/ready") == (200, "ok\n")
        done = agent.cli("drain")
        assert done.returncode == 0 and "2 sandboxes are still running" in done.stdout
        wait_for(lambda: receiver.reports[-1].summary.state == 2, 1)
        agent.stop(signal.SIGKILL)
        refused = agent.start().run(busybox, "true")
        assert refused.returncode == 125 and "draining" in refused.stderr
        assert (agent.get("/ready"), agent.get("/health")) == ((503, "draining\n"), (200, "ok\n"))
        shown = agent.cli("status")
        assert shown.returncode == 0 and "holdfast resume" in shown.stdout and agent.status()["draining"]

        assert agent.cli("drain", "--wait", "5s").returncode == 1 and [one["id"] for one in agent.ps()] == [
            stays
        ]
        assert agent.cli("drain", "--stop").stdout.splitlines() == [
            stays,
            "The node is drained, until `holdfast resume`.",
        ]
        assert (
            agent.cli("drain", "--wait", "1h", timeout=10).returncode == agent.cli("resume").returncode == 0
        )
        wait_for(lambda: receiver.reports[-1].summary.state == 1, 1)
        agent.stop()
        assert agent.start().output(busybox, "echo ran") == "ran\n"


def test_teardown_leaves_nothing_and_says_how_each_ended(new_agent, busybox):
    agent = new_agent()
    before = footprint(agent.state_dir)
    running, ended = agent.start().detach(busybox, "sleep 600"), agent.detach(busybox, "sleep 6; exit 4")
    assert "another agent is using" in agent.cli("teardown", "--config", agent.config).stderr
    agent.stop(signal.SIGKILL)
    wait_for(lambda: not processes_mentioning(ended))
    assert agent.cli("teardown", "--config", agent.config).stdout.endswith("Sandboxes killed: 1\n")
    assert_returns_to(before, agent.state_dir)
    agent.start()
    assert (agent.sandbox(running)["diagnostic"], agent.sandbox(ended)["exitCode"]) == (
        "OPERATOR_FORCE_TERMINATED",
        4,
    )


def test_metrics_follow_the_node_and_no_user_adds_a_series(new_agent, tmp_path, busybox):
    runsc = runsc_wrapper(tmp_path / "runsc", "")
    agent = new_agent(f'{NO_MEMORY}\nrunsc = "{runsc}"\nextensions."example.com/odd" = \'a"b\\c\'').start()
    before = agent.metrics()
    agent.detach(busybox, "sleep 600")
    agent.run(busybox, "exit 3"), agent.run(busybox, "true", "--require", f"example.com/{uuid.uuid4()}=1")
    agent.run("oci:/dev", "true")
    after = agent.metrics()
    # A call's series begins with its first use, and test_seeing.py shows that its labels are fixed words.
    assert all(name.startswith("holdfast_api_calls_total") for name in after.keys() ^ before.keys())
    assert {
        name: after[name] - before[name]
        for name in before
        if "_total" in name
        and not any(word in name for word in ("cpu", "api_calls", "network_bytes"))
        and after[name] != before[name]
    } == {
        "holdfast_sandboxes_ended_total PROCESS_EXITED": 1,
        "holdfast_end_reasons_total EXITED": 1,
        "holdfast_refusals_total capability": 1,
        "holdfast_image_imports_total ready": 2,
        "holdfast_image_imports_total failed": 1,
    }
    assert (
        after["holdfast_sandboxes ACTIVE"],
        after["holdfast_sandbox_start_seconds_count"],
        after["holdfast_healthy"],
    ) == (1, 2, 1)
    assert after['holdfast_capability_available example.com/odd=a"b\\c false'] == 1
    manual = (REPO / "docs/monitoring.md").read_text()
    families = {
        name.split()[0].removesuffix("_bucket").removesuffix("_count").removesuffix("_sum") for name in after
    }
    assert [name for name in families if f"`{name}`" not in manual] == []

    runsc.unlink()
    wait_for(lambda: agent.get("/health")[0] == agent.get("/ready")[0] == 503, 5)
    assert "STRICT_EGRESS_ENFORCEMENT" in agent.get("/health")[1] and agent.get("/other")[0] == 404
    assert agent.metrics()["holdfast_capability_available STRICT_EGRESS_ENFORCEMENT true"] == 0


def test_a_taken_port_is_a_warning_and_idle_clients_are_dropped(new_agent):
    agent = new_agent()
    with socket.create_server(("127.0.0.1", agent.port)):
        assert f"cannot listen on 127.0.0.1:{agent.port}" in agent.start().cli("status").stdout
    wait_for(lambda: "cannot listen" not in agent.cli("status").stdout, 10)
    assert sh(f"ss -Hltn sport = {agent.port}").split()[3] == f"127.0.0.1:{agent.port}"
    before, began = agent.descriptors(), time.monotonic()
    idle = [socket.create_connection(("127.0.0.1", agent.port)) for _ in range(100)]
    time.sleep(1)
    assert agent.descriptors() < before + 80
    assert agent.get("/metrics")[0] == 200 and time.monotonic() - began < 15
    for connection in idle:
        connection.close()
    refused = new_agent('metrics.listen = "everywhere"', HOLDFAST_METRICS_LISTEN="")
    assert "must be a port" in refused.cli("serve", "--config", refused.config).stderr


@pytest.mark.parametrize("is_up", [True, False])
def test_a_support_bundle_tells_much_and_no_secret(new_agent, busybox, tmp_path, is_up):
    secret = uuid.uuid4().hex
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {"example.com": {"password": secret}}}))
    config = f'images.auth_file = "{tmp_path}/auth.json"  # {secret}'
    agent = new_agent(config, HTTPS_PROXY=f"http://u:{secret}@127.0.0.1:9").start()
    flags = ["-e", f"KEY={secret}", "--allow-domain", "api.test"]
    sandbox = agent.detach(busybox, f"wget {secret}.test; echo {secret}; sleep 600", *flags)
    agent.wait_for_output(sandbox, secret)
    assert secret in agent.cli("run", busybox, f'curl -H "x" {secret}').stderr
    if not is_up:
        agent.stop()
    done = agent.cli("support-bundle", "--config", agent.config, cwd=tmp_path)
    bundle = tmp_path / done.stdout.strip()
    with tarfile.open(bundle) as archive:
        parts = {one.name.split("/")[1]: archive.extractfile(one).read().decode() for one in archive}
    assert [
        name for name, text in parts.items() if secret in text
    ] == [] and secret not in agent.log.read_text()
    assert bundle.stat().st_mode & 0o777 == 0o600
    assert (
        sandbox in parts["mounts.txt"]
        and "chain judge" in parts["gateway.txt"]
        and "auth.json" in parts["config.txt"]
    )
    if is_up:
        assert json.loads(parts["status.json"])["ready"] and json.loads(parts["check.json"])["consistent"]
        assert [one["diagnostic"] for one in json.loads(parts["sandboxes.json"])] == [
            "RUNTIME_START_ERROR",
            None,
        ]
    else:
        assert "the agent is not running" in parts["status.json"]
    assert "File exists" in agent.cli("support-bundle", "-o", bundle).stderr
