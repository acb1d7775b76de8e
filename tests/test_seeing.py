"""What a sandbox uses, why it ended, and what it left."""

import json
import signal
import time
from contextlib import closing

import grpc
import pytest
from axern_sdk import AllocationClient, AxernClient, Sandbox, errors

from support import images, registries
from support.system import HAS_CGROUP_V2, sh, wait_for

MIB = 1 << 20


def sample(agent, *arguments):
    return json.loads(agent.cli("stats", "--no-stream", "--json", *arguments).stdout)


def test_stats_follow_what_a_sandbox_does_and_the_totals_stay(agent, debian, outside):
    sandbox = agent.detach(debian, "sleep 600", "--name", "measured", "--allow-domain", "api.test")
    [before] = sample(agent, "measured")
    agent.shell(
        sandbox,
        """head -c 20M /dev/urandom >/big; mkdir /many; cd /many; seq 300 | xargs touch
        head -c 40M /dev/urandom >/dev/shm/held; head -c 3M /big | curl -sf -o /dev/null -X PUT --data-binary @- api.test
        python3 -c 'sum(range(150_000_000))'""",
    )
    [after] = sample(agent, "measured")
    grown = {
        name: after[name] - value
        for name, value in before.items()
        if name.endswith(("Bytes", "Seconds", "files")) and value is not None
    }
    assert 20 * MIB <= grown["storageBytes"] < 22 * MIB and 302 <= grown["files"] < 330, grown
    assert 3 * MIB < grown["sentBytes"] < 4 * MIB and 0 < grown["receivedBytes"] < MIB, grown
    assert grown["cpuSeconds"] > 0.7, grown
    assert after["memoryBytes"] > before["memoryBytes"] > MIB and after["storageLimitBytes"] == 256 * MIB

    assert agent.cli("exec", "-d", sandbox, "sh", "-c", "while :; do :; done").returncode == 0
    [busy] = sample(agent, "measured")
    assert 5 < busy["cpuPercent"] < 200
    heading, row = agent.cli("stats", "--no-stream", sandbox).stdout.splitlines()
    assert heading.split()[:4] == ["ID", "NAME", "STATE", "CPU"] and " MiB / 256 MiB" in row
    agent.cli("kill", sandbox)
    agent.stop(signal.SIGKILL)
    totals = agent.start().inspect(sandbox)["usage"]
    assert totals["cpuSeconds"] >= busy["cpuSeconds"] if HAS_CGROUP_V2 else totals["cpuSeconds"] is None
    assert totals["memoryBytes"] is None
    assert (totals["files"], totals["sentBytes"] >= after["sentBytes"]) == (after["files"], True)
    assert sample(agent, sandbox)[0].items() >= totals.items()
    assert sample(agent) == []


def test_the_total_has_the_workloads_cpu_time_however_it_ends(new_agent, own_cgroup, busybox):
    agent = new_agent(f'cgroup = "{own_cgroup}"').start()
    script = "trap 'exit 0' TERM; while :; do :; done"
    for command in "stop", "kill":
        sandbox = agent.detach(busybox, script)
        wait_for(lambda one=sandbox: agent.inspect(one)["usage"]["cpuSeconds"] > 1.5, 60)
        live = agent.inspect(sandbox)["usage"]["cpuSeconds"]
        assert agent.cli(command, sandbox).returncode == 0
        agent.cli("wait", sandbox)
        ended = agent.inspect(sandbox)
        assert (ended["exitCode"], ended["usage"]["cpuSeconds"] >= live) == (
            0 if command == "stop" else 137,
            True,
        )


@pytest.mark.parametrize(
    ("script", "what"),
    [
        ("cat /dev/zero >/big", "bytes"),
        ("dd if=/dev/zero of=/big bs=1M", "bytes"),
        ("cat /dev/zero >/big; sleep 5; rm /big; exit 1", "bytes"),
        ("mkdir /d; cd /d; seq 2000 | xargs touch 2>/dev/null", "files"),
    ],
    ids=["of bytes", "in large blocks", "and then cleaned up", "of files"],
)
def test_a_failure_with_a_full_root_says_so_with_the_flag(agent, busybox, script, what):
    done = agent.run(busybox, script, "--ephemeral-storage", "4Mi")
    assert done.returncode not in (0, 125) and "STORAGE_FULL" in done.stderr, done.stderr
    assert "its root of 4 MiB was full" in done.stderr and "raise --ephemeral-storage" in done.stderr
    found = agent.inspect(agent.latest())
    assert (found["reason"], found["diagnostic"], found["usage"]["ranOutOf"]) == (
        "STORAGE_FULL",
        "PROCESS_EXITED",
        what,
    )


def test_a_full_root_is_blamed_only_where_it_may_be_the_cause(agent, busybox, tmp_path):
    assert agent.run(busybox, "exit 1", "--ephemeral-storage", "4Mi").stderr == ""
    assert agent.run(busybox, "cat /dev/zero >/big 2>&-; true", "--ephemeral-storage", "4Mi").stderr == ""
    sandbox = agent.detach(busybox, "sleep 600", "--ephemeral-storage", "4Mi")
    assert agent.cli("exec", sandbox, "false").stderr == ""
    for size in "16Mi", "64Mi":
        assert (
            "STORAGE_FULL"
            in agent.run(busybox, "dd if=/dev/zero of=/big bs=8M", "--ephemeral-storage", size).stderr
        )
    sh(f"head -c 8M /dev/urandom >{tmp_path}/big")
    for arguments in (
        ["cp", tmp_path / "big", f"{sandbox}:/"],
        ["exec", sandbox, "sh", "-c", "cat /dev/zero >>/big"],
    ):
        assert "raise --ephemeral-storage" in agent.cli(*arguments).stderr
    agent.ok("rm", "-f", sandbox)


def test_a_clients_close_is_told_from_an_operators_stop(agent, busybox):
    with (
        closing(AxernClient(f"unix:{agent.socket}")) as client,
        Sandbox(client=client, image=busybox) as sandbox,
    ):
        closed = sandbox.run_id
    stopped = agent.detach(busybox, "sleep 600")
    agent.cli("stop", stopped)
    assert [(one["reason"], one["message"]) for one in map(agent.sandbox, [closed, stopped])] == [
        ("CLOSED_BY_CLIENT", "its client closed it"),
        ("STOPPED_BY_OPERATOR", "it was stopped on request"),
    ]
    table = {line.split()[0]: line.split()[3] for line in agent.cli("ps", "-a").stdout.splitlines()}
    assert (table[closed], table[stopped]) == ("CLOSED_BY_CLIENT", "OPERATOR_FORCE_TERMINATED")
    assert agent.metrics()["holdfast_end_reasons_total CLOSED_BY_CLIENT"] == 1


@pytest.mark.on_debians_runsc
def test_kept_files_can_be_read_and_are_charged_until_they_are_removed(new_agent, busybox, tmp_path):
    def charged():
        return agent.status()["capacity"]["committed"]

    agent = new_agent().start()
    agent.run(busybox, "true")
    nothing, idle = charged(), agent.footprint()
    (tmp_path / "host").write_text("the node's")
    work = f"""mkdir /out; seq 99999 >/out/result; ln /out/result /out/same; ln -s {tmp_path}/host /out/link
        mv /bin /moved; export PATH=/moved; chown 7 /moved/busybox; rm /moved/ls; rm /.holdfast/init
        echo evil >/.holdfast/init; exit 3"""
    flags = ["--keep-files", "--name", "failed", "--ephemeral-storage", "32Mi"]
    assert agent.run(busybox, work, *flags).returncode == 3
    agent.stop()
    agent.start()
    assert charged() == nothing | {"ephemeralStorageBytes": 32 * MIB} and agent.inspect("failed")["hasFiles"]

    assert agent.cli("cp", "failed:/", tmp_path / "root").returncode == 0
    sh(f"""cd {tmp_path}/root; seq 99999 | cmp - out/result; test out/result -ef out/same; cmp moved/busybox {images.BUSYBOX}
        test ! -e bin -a ! -L moved/ls -a -L moved/cat""")
    done = agent.cli("cp", "-L", "failed:/out/link", tmp_path / "followed")
    assert done.returncode == 1 and "No such file" in done.stderr
    assert "can only be read" in agent.cli("cp", tmp_path / "host", "failed:/").stderr
    assert "is not running" in agent.cli("exec", "failed", "/moved/true").stderr
    with closing(AxernClient(f"unix:{agent.socket}")) as client:
        files = AllocationClient(client=client, allocation_id="failed")
        assert files.read_file("/out/result").endswith(b"99999\n")
        with pytest.raises(errors.SandboxRpcError, match="can only be read"):
            files.remove("/out/result")
    assert "  1 kept  " in agent.ok("images")
    assert "kept files" in agent.cli("images", "rm", busybox).stderr and agent.cli("check").returncode == 0
    wait_for(lambda: agent.footprint() == idle, 10, lambda: f"{agent.footprint()}\n{idle}")

    assert agent.cli("rm", "failed").returncode == 0
    assert charged() == nothing and list(agent.state_dir.glob("sandboxes/*/writable.ext4")) == []
    assert "--keep-files" in agent.cli("cp", f"{agent.latest()}:/etc", tmp_path).stderr


def test_kept_files_go_with_the_end_of_retention(new_agent, busybox):
    agent = new_agent('retention.time = "1s"').start()
    sandbox = agent.detach(busybox, "sleep 600", "--keep-files")
    agent.cli("kill", sandbox)
    wait_for(lambda: not (agent.state_dir / "sandboxes" / sandbox).exists())
    wait_for(lambda: agent.status()["capacity"]["committed"]["ephemeralStorageBytes"] == 0)


def test_an_import_in_progress_is_shown(agent):
    def stall(request):
        time.sleep(5)
        registries.reply(request, 404)

    address = "127.0.0.1:5099"
    image = f"{address}/slow:1"
    with registries.web_server(address, stall), agent.popen("pull", image) as pull:
        [found] = wait_for(lambda: [one for one in agent.status()["imports"] if one["step"]])
        assert (found["image"], found["step"]) == (image, "reading the manifest")
        assert f"importing: reading the manifest  {image}" in agent.cli("images").stdout
        assert f"{image}: reading the manifest" in agent.cli("status").stdout
        pull.kill()
    wait_for(lambda: agent.status()["imports"] == [])


def test_metrics_count_verdicts_bytes_and_calls_on_any_address(new_agent, busybox, outside):
    agent = new_agent('metrics.listen = "0.0.0.0:19999"').start()
    agent.port = 19999
    agent.output(
        busybox, "wget -qO- api.test; nslookup -type=a other.test; true", "--allow-domain", "api.test"
    )
    agent.cli("logs", "absent")
    with pytest.raises(grpc.RpcError):
        agent.channel().unary_unary("/made.Up/Secret")(b"")
    found = agent.metrics()
    assert (
        found["holdfast_egress_verdicts_total allowed"] >= 2
        and found["holdfast_egress_verdicts_total denied"] >= 1
    )
    used = agent.inspect(agent.latest())["usage"]
    assert found["holdfast_network_bytes_total received"] >= used["receivedBytes"] > 0
    calls = ["CreateSandbox Ok", "ReadOutput NotFound", "other Unimplemented"]
    assert [found[f"holdfast_api_calls_total {call}"] for call in calls] == [1, 1, 1]
    assert "holdfast_ready 1" in sh("curl -sf 127.0.0.2:19999/metrics")
