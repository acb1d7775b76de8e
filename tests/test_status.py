"""`status` and `probe` on this machine."""

import hashlib
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from support.agent import BINARY, RUNSC, capabilities, holdfast
from support.contract import assert_valid_status
from support.system import HAS_CGROUP_V2, assert_returns_to, footprint, frozen, sh, wait_for

MEMORY = {"CGROUP_V2_MEMORY_CONTROLLER", "RUNSC_MEMORY_ENFORCEMENT_SELF_TEST", "RUNSC_MEMORY_HARD_LIMIT"}
NESTED = "holdfast.example/nested-virtualization=true"
needs_cgroup_v1 = pytest.mark.skipif(
    HAS_CGROUP_V2, reason="this host has cgroup v2; test_vm.py covers hosts without"
)


def unavailable(status):
    return {name for name, one in capabilities(status).items() if one["state"] != "AVAILABLE"} - {NESTED}


def test_the_node_proves_what_this_machine_has(agent):
    status = agent.status()
    assert_valid_status(status)
    assert (status["nodeId"], status["ready"], status["controlPlane"]) == ("n1", True, None)
    assert unavailable(status) == {"NETWORK_BPFNET"} | (set() if HAS_CGROUP_V2 else MEMORY)
    assert capabilities(status)["NETWORK_BPFNET"]["reasonCode"] == "DISABLED"
    assert status["runsc"]["binaryDigest"] == "sha256:" + hashlib.sha256(Path(RUNSC).read_bytes()).hexdigest()
    assert agent.ps("--all") == [] and not any((agent.state_dir / "sandboxes").iterdir())


@pytest.mark.alone
def test_it_is_ready_within_five_seconds(agent):
    assert agent.status()["readyAfterSeconds"] < 5


@needs_cgroup_v1
def test_without_cgroup_v2_the_cause_is_told_once_with_its_consequences_and_the_mend(agent):
    done = agent.cli("status")
    assert done.returncode == 1
    root, first, second, cause, mend = done.stdout.splitlines()[2:7]
    assert "CGROUP_V2_MEMORY_CONTROLLER" in root and "UNAVAILABLE" in root
    assert "└ RUNSC_MEMORY_HARD_LIMIT" in first and "└ RUNSC_MEMORY_ENFORCEMENT_SELF_TEST" in second
    assert "cgroup v1" in cause and done.stdout.count("cgroup v1") == 1
    assert "systemd.unified_cgroup_hierarchy=1" in mend
    assert "uncapped" in done.stdout


@needs_cgroup_v1
@pytest.mark.parametrize(
    ("flag", "value", "missing"),
    [
        ("--memory", "128Mi", "RUNSC_MEMORY_HARD_LIMIT"),
        ("--cpu", "1", "cpu controller"),
        ("--pids-limit", "64", "pids controller"),
    ],
)
def test_without_cgroup_v2_a_limit_is_refused_and_nothing_changes(agent, busybox, flag, value, missing):
    done = agent.run(busybox, "echo ran", flag, value)
    assert (done.returncode, done.stdout) == (125, "")
    assert missing in done.stderr and "To mend" in done.stderr
    assert agent.ps("--all") == [] and not any((agent.state_dir / "images").iterdir())


def test_colour_is_for_terminals_only(agent):
    def on_a_terminal(**variables):
        master, slave = pty.openpty()
        env = os.environ | agent.env | {"TERM": "xterm", "NO_COLOR": ""} | variables
        subprocess.run([BINARY, "status"], stdout=slave, env=env, timeout=30)
        text = os.read(master, 1 << 16)
        os.close(master), os.close(slave)
        return text

    assert b"\x1b[32m" in on_a_terminal()
    assert b"\x1b" not in on_a_terminal(NO_COLOR="1")
    assert "\x1b" not in agent.cli("status").stdout


def test_watch_prints_a_document_on_each_line(agent):
    with agent.popen("status", "--watch", "--json") as watcher:
        documents = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        watcher.terminate()
    assert documents[0]["snapshot"]["collectedAt"] != documents[1]["snapshot"]["collectedAt"]


def test_required_capabilities_govern_the_exit_code_and_extensions_govern_admission(new_agent, busybox):
    agent = new_agent(
        'required_capabilities = ["network_bridge"]\n[extensions]\n"Example.com/gpu" = "a100"'
    ).start()
    assert agent.cli("status").returncode == 0
    assert_valid_status(agent.status())
    assert agent.output(busybox, "echo ran", "--require", "example.com/gpu=a100") == "ran\n"
    refused = agent.run(busybox, "echo ran", "--require", "example.com/gpu=A100")
    assert refused.returncode == 125 and "example.com/gpu=A100" in refused.stderr


def test_no_agent_is_told_from_an_agent_that_does_not_answer(new_agent):
    agent = new_agent()

    def complaint():
        done = agent.cli("status")
        assert (done.returncode, done.stdout) == (3, "")
        return done.stderr

    assert "not running" in complaint() and "systemctl start holdfast" in complaint()
    with frozen(agent.start().process.pid):
        assert "not reachable" in complaint()
    agent.stop(signal.SIGKILL)
    assert "not running" in complaint() and "did not shut down cleanly" in complaint()


def test_only_root_gets_an_answer(new_agent):
    agent = new_agent()
    agent.socket = Path("/run/shared.sock")
    agent.env = {"HOLDFAST_SOCKET": str(agent.socket)}
    sh(f"install {BINARY} /run/holdfast-copy")
    assert agent.start().status()["ready"]
    for mode in (0o600, 0o666):
        agent.socket.chmod(mode)
        done = subprocess.run(
            ["/run/holdfast-copy", "status"], env=agent.env, user=65534, capture_output=True, text=True
        )
        assert (
            (done.returncode, done.stdout) == (3, "")
            and "not reachable" in done.stderr
            and "sudo" in done.stderr
        )


def test_probe_finds_the_same_beside_a_live_agent_and_leaves_nothing(agent, tmp_path):
    state_dir = tmp_path / "not/yet/there"
    before = footprint(state_dir)
    done = holdfast("probe", "--json", env={"HOLDFAST_STATE_DIR": str(state_dir)})
    assert_valid_status(json.loads(done.stdout))
    assert unavailable(json.loads(done.stdout)) == unavailable(agent.status())
    assert done.returncode == agent.cli("status").returncode
    assert_returns_to(before, state_dir)
    assert not any(tmp_path.iterdir())


def test_an_interrupted_probe_leaves_nothing(tmp_path):
    before = footprint(tmp_path)
    with subprocess.Popen([BINARY, "probe"], env=os.environ | {"HOLDFAST_STATE_DIR": str(tmp_path)}) as probe:
        wait_for(lambda: list(tmp_path.glob("probe-*/sandboxes/*")))
        probe.send_signal(signal.SIGINT)
    assert probe.returncode == 130
    assert_returns_to(before, tmp_path)
    assert not any(tmp_path.iterdir())


def test_settings_that_will_not_do_what_was_meant_get_warnings(new_agent, tmp_path):
    sh(f"mount -t tmpfs -o size=1G tmpfs {tmp_path}")
    try:
        agent = new_agent(
            'sandbox.default_ephemeral_storage = "10Ti"', state_dir=tmp_path, HOLDFAST_LOGLEVEL="debug"
        )
        warnings = " ".join(agent.start().status()["warnings"])
        agent.close()
    finally:
        sh(f"umount --lazy {tmp_path}")
    for words in (
        "on tmpfs",
        "sandbox.default_ephemeral_storage is more",
        "did you mean HOLDFAST_LOG_LEVEL?",
    ):
        assert words in warnings
