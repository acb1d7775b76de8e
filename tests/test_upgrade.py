"""The binary under test takes over the sandboxes of the first release's agent, as in an upgrade."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import grpc
import pytest
from axern.control.run.v1.run_pb2 import ListRunsRequest
from axern_sdk import AxernClient

from support.outside import RESOLVER, WEB
from support.sdk import ENDPOINT
from support.system import assert_returns_to, footprint, wait_for
from vm import ASSETS

pytestmark = pytest.mark.slow
RELEASED = ASSETS / "released/holdfast"
STRICT = ["--allow-domain", "api.test"]
DENIED = ["other.test/denied", f"{WEB}/denied", f"{WEB}:7001/denied"]
STAYS = "trap 'echo goodbye; exit 9' TERM; echo kept >/file; echo before; sleep 600 & wait"


@pytest.fixture
def debians_runsc():
    """The first release works with no other. runsc starts itself again as a user who must be able to reach it."""
    with tempfile.TemporaryDirectory(dir="/run") as home:
        shutil.copytree(ASSETS / "runsc-debian", home, dirs_exist_ok=True)
        Path(home).chmod(0o755)
        yield Path(home) / "runsc"


def test_the_first_releases_sandboxes_go_on(
    debians_runsc, new_agent, monkeypatch, outside, busybox, tmp_path
):
    assert RELEASED.exists(), f"there is no {RELEASED}; scripts/build-released builds it"
    agent = new_agent(HOLDFAST_SNAPSHOTS_ENABLED="true", HOLDFAST_NETWORK_INSPECT_REQUESTS="true")
    untouched = footprint(agent.state_dir)
    with monkeypatch.context() as patch:
        patch.setattr("support.agent.BINARY", RELEASED)
        patch.setitem(agent.variables, "HOLDFAST_RUNSC", str(debians_runsc))
        agent.start()
        assert RELEASED.samefile(f"/proc/{agent.process.pid}/exe")
        stays = agent.detach(busybox, STAYS, *STRICT)
        ended = agent.detach(busybox, "echo out; echo err >&2; exit 3", *STRICT)
        agent.wait_for_output(stays, "before")
        wait_for(lambda: agent.sandbox(ended)["state"] == "STOPPED")
    # The new command line is installed before the agent is restarted.
    assert [one["id"] for one in agent.ps()] == [stays]
    assert agent.output(busybox, "echo between") == "between\n"
    assert "older than this command" in agent.cli("inspect", stays).stderr
    assert agent.stop() == 0
    agent.start()

    def ending(sandbox):
        found = agent.sandbox(sandbox)
        return found["state"], found["exitCode"], found["diagnostic"]

    def logs(sandbox):
        done = agent.cli("logs", sandbox)
        return done.stdout, done.stderr

    def fetch(url):
        return agent.cli("exec", stays, "wget", "-qO-", url)

    assert (ending(stays), ending(ended)) == (("ACTIVE", None, None), ("STOPPED", 3, "PROCESS_EXITED"))
    assert (logs(stays), logs(ended)) == (("before\n", ""), ("out\n", "err\n"))
    done = agent.cli("exec", stays, "sh", "-c", "cat /file; exit 4")
    assert (done.returncode, done.stdout) == (4, "kept\n"), done.stderr
    missing = agent.cli("exec", stays, "/absent")
    assert missing.returncode == 127 and "/absent" in missing.stderr

    assert agent.cli("cp", f"{stays}:/file", tmp_path).returncode == 0
    assert agent.cli("cp", tmp_path / "file", f"{stays}:/copy").returncode == 0
    assert agent.shell(stays, "cat /copy") == "kept\n" and agent.inspect(stays)["usage"]["files"] > 0
    assert agent.cli("extend", "--idle-timeout", "1h", stays).returncode == 0
    for lacking in ["extend", "--timeout", "1h", stays], ["exec", "-d", stays, "true"]:
        assert "an older holdfast" in agent.cli(*lacking).stderr

    assert "an older holdfast" in agent.refusal("checkpoint", stays, "memory")
    assert agent.output(agent.ok("commit", stays, "files"), "cat /copy") == "kept\n"

    outside.arrivals()
    allowed = fetch("api.test/allowed")
    assert allowed.stdout == "hello api.test/allowed\n", allowed
    for refused in map(fetch, DENIED):
        assert refused.returncode == 1 and refused.stderr.startswith("wget: "), refused
    packets = outside.arrivals()
    assert {(one.destination, one.port) for one in packets} <= {(WEB, 80), (RESOLVER, 53)}
    assert any(b"/allowed" in one.payload for one in packets)
    assert not [one for one in packets if b"denied" in one.payload or b"\x05other" in one.payload]

    assert agent.output(busybox, "wget -qO- api.test", *STRICT) == "hello api.test/\n"

    # Its egressd stays until the operator replaces it, and only then can a policy change.
    for lacking in (
        ["egress", "set", stays, "--deny-all"],
        ["run", "--allow-domain", "a.test:22", busybox, "true"],
    ):
        assert f"kill -9 {agent.egressd_pid()}" in agent.refusal(*lacking)
    agent.kill_egressd()
    wait_for(lambda: agent.cli("egress", "set", stays, "--allow-domain", "other.test").returncode == 0)
    assert [fetch(name).returncode for name in ("api.test", "other.test")] == [1, 0]
    agent.wait_for_reason("holdfast.example/request-inspection=true", "AVAILABLE")
    assert "an older holdfast" in agent.refusal("egress", "set", stays, "--allow-request", "GET api.test")
    assert agent.cli("check").returncode == 0, agent.cli("check").stdout
    assert agent.cli("stop", stays).returncode == 0
    assert ending(stays) == ("STOPPED", 9, "OPERATOR_FORCE_TERMINATED")
    assert logs(stays) == ("before\ngoodbye\n", "")
    agent.close()
    assert_returns_to(untouched, agent.state_dir)


def test_the_first_releases_certificates_keep_their_rights_and_it_refuses_a_confined_one(
    debians_runsc, new_agent, monkeypatch, busybox, tmp_path
):
    agent = new_agent(f'api.listen = "{ENDPOINT}"\napi.tls_dir = "{tmp_path}/tls"')

    def seen_by(name):
        with contextlib.closing(AxernClient.from_context(str(tmp_path / name / "config.json"))) as client:
            try:
                return len(client.runs.ListRuns(ListRunsRequest(), timeout=10).runs)
            except grpc.RpcError as error:
                return error.code().name

    with monkeypatch.context() as patch:
        patch.setattr("support.agent.BINARY", RELEASED)
        patch.setitem(agent.variables, "HOLDFAST_RUNSC", str(debians_runsc))
        agent.ok("context", "--config", agent.config, tmp_path / "old")
        agent.start().output(busybox, "true")
    agent.ok("context", "--config", agent.config, "--owner", "new", tmp_path / "new")
    assert (seen_by("old"), seen_by("new")) == (1, "UNAVAILABLE")
    agent.stop()
    agent.start()
    assert (seen_by("old"), seen_by("new")) == (1, 0)
    agent.ok("context", "--config", agent.config, "--revoke", tmp_path / "old")
    assert (seen_by("old"), seen_by("new")) == ("UNAUTHENTICATED", 0)
