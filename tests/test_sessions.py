"""Commands and file calls under strain: volume, slow and vanishing clients, and a sandbox that fights back."""

import hashlib
import io
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from axern.node.sandbox.v1 import node_pb2 as node
from axern.node.sandbox.v1.node_pb2_grpc import NodeSandboxStub
from axern_sdk import AllocationClient, AxernClient, Sandbox, errors

from support.images import directory, entry, hardlink, layer, symlink
from support.system import sh, wait_for
from support.tiers import slow


@pytest.fixture
def client(agent):
    return AxernClient(f"unix:{agent.socket}")


@pytest.fixture
def sandbox(client, busybox):
    with Sandbox(client=client, image=busybox, limit_ephemeral_storage="1Gi") as started:
        yield started


@pytest.mark.parametrize("mebibytes", [128, slow(1024)])
def test_much_output_to_a_slow_reader_arrives_whole_with_the_agents_memory_flat(agent, sandbox, mebibytes):
    block = os.urandom(1 << 20)
    sandbox.write_bytes("/block", block)
    expected, found, before, sizes = hashlib.sha256(), hashlib.sha256(), agent.memory("RssAnon"), []
    for _ in range(mebibytes):
        expected.update(block)
    length = 0
    for event in sandbox.exec_stream(f"cat $(yes /block | head -{mebibytes})"):
        found.update(event.data)
        if (length := length + len(event.data)) // (mebibytes << 17) >= len(sizes):
            time.sleep(1)
            sizes.append(agent.memory("RssAnon"))
            assert sandbox.exec("echo not held up").stdout == b"not held up\n"
    print(
        f"the agent's memory was {before >> 10} KiB, and at most {max(sizes) >> 10} KiB while the reader paused"
    )
    assert (length, found.digest(), event.exit_code) == (mebibytes << 20, expected.digest(), 0)
    assert max(sizes) < before + (6 << 20)


@pytest.mark.slow
def test_ten_thousand_files_each_way_with_the_agents_memory_flat(agent, sandbox, tmp_path):
    for n in range(10_000):
        path = tmp_path / "up" / str(n % 100) / str(n)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(n * 2))
    before, sizes, began = agent.memory("RssAnon"), [], time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        for call, *paths in [
            (sandbox.upload_dir, tmp_path / "up", "/tree"),
            (sandbox.download_dir, "/tree", tmp_path / "down"),
        ]:
            transfer = pool.submit(call, *paths, timeout_seconds=300)
            while not transfer.done():
                sizes.append(agent.memory("RssAnon"))
                time.sleep(0.1)
            transfer.result()
            print(f"{call.__name__} was done after {time.monotonic() - began:.1f} s")
    print(f"the agent's memory was {before >> 10} KiB, and at most {max(sizes) >> 10} KiB meanwhile")
    sh(f"diff -r {tmp_path}/up {tmp_path}/down")
    assert max(sizes) < before + (12 << 20)


@pytest.mark.alone
def test_fifty_commands_at_once(agent, sandbox):
    descriptors = agent.descriptors()
    meet = "touch /here/$0; until [ -e /go ]; do sleep 1; done; cat; echo $0"
    sandbox.mkdir("/here")
    with ThreadPoolExecutor(50) as pool:
        commands = [
            pool.submit(sandbox.exec, ["sh", "-c", meet, str(n)], input=f"in{n} ", text=True)
            for n in range(50)
        ]
        try:
            wait_for(lambda: len(sandbox.list_dir("/here")) == 50, 60)
        finally:
            # Without it, the pool would wait for ever.
            sandbox.touch("/go", timeout_seconds=120)
    assert [command.result().stdout for command in commands] == [f"in{n} {n}\n" for n in range(50)]
    wait_for(
        lambda: agent.descriptors() <= descriptors + 6 and len(sandbox.exec(["ps"]).stdout.splitlines()) == 5
    )


def test_input_that_nobody_reads_holds_up_no_other_call(agent, sandbox):
    before, stalled = agent.memory("RssAnon"), [sandbox.process(["sleep", "600"]) for _ in range(4)]
    for process in stalled:
        for _ in range(400):
            process.write(bytes(1 << 17))
    time.sleep(1)
    sandbox.write_bytes("/a", bytes(1 << 20), timeout_seconds=10)
    assert agent.memory("RssAnon") < before + (24 << 20)


@pytest.mark.parametrize("who", ["client", "agent"])
def test_whoever_goes_away_leaves_no_process_behind(agent, sandbox, who):
    stubborn = "trap '' TERM HUP; (setsid sleep 601 &); sleep 601 & sleep 601"
    program = f"""
import axern_sdk, sys
client = axern_sdk.AllocationClient(client=axern_sdk.AxernClient("unix:{agent.socket}"), allocation_id="{sandbox.run_id}")
client.exec({stubborn!r})
"""

    def sleepers():
        return agent.cli("exec", sandbox.run_id, "ps", "-o", "args").stdout.splitlines().count("sleep 601")

    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: sleepers() == 3)
        if who == "agent":
            agent.stop(signal.SIGKILL)
            agent.start()
        process.kill()
    wait_for(lambda: sleepers() == 0, 5)
    assert agent.cli("exec", sandbox.run_id, "true").returncode == 0


def test_exec_in_one_reply_is_bounded(agent, sandbox):
    def run(script, **spec):
        request = node.ExecRequest(allocation_id=sandbox.run_id, spec={"argv": ["sh", "-c", script], **spec})
        return NodeSandboxStub(channel).Exec(request, timeout=30)

    with agent.channel() as channel:
        done = run("cat; head -c 3000000 /dev/zero; echo err >&2; exit 4")
        assert (
            done.exit_code,
            len(done.stdout),
            done.stdout_truncated,
            done.stderr,
            done.stderr_truncated,
        ) == (4, 1 << 20, True, b"err\n", False)
        assert run("yes", timeout_seconds=1).exit_code == 124
    sandbox.exec("truncate -s 100G /huge")
    with pytest.raises(errors.SandboxRpcError, match="over the limit of 64 MiB"):
        sandbox.read_bytes("/huge")


def test_no_path_is_resolved_on_the_host(sandbox, client, tmp_path):
    (tmp_path / "host").write_text("the host's")
    sandbox.exec(f"mkdir -p {tmp_path}; ln -s {tmp_path}/host /link; ln -s {tmp_path} /dir")
    with pytest.raises(errors.SandboxNotFoundError):
        sandbox.read_text(f"/../..{tmp_path}/host")
    sandbox.write_text("/link", "the sandbox's"), sandbox.write_text("/dir/new", "")
    assert sandbox.read_text(f"{tmp_path}/host") == "the sandbox's"

    files = AllocationClient(client=client, allocation_id=sandbox.run_id)
    for words, *entries in [
        ("leads outside", entry("../escape")),
        ("leads outside", entry("/absolute")),
        ("leads outside", hardlink("a", "../etc/hosts")),
        ("symbolic link", symlink("a", "/")),
        ("not a file or a directory", entry("a", type=tarfile.CHRTYPE)),
        ("is in the way", directory("d"), entry("etc/hosts/through")),
    ]:
        with pytest.raises(errors.SandboxRpcError, match=words):
            files.upload_archive("/", lambda entries=entries: [layer(*entries).blob])
    sandbox.exec(f"mkdir /into; ln -s {tmp_path} /into/out")
    with pytest.raises(errors.SandboxRpcError, match="is in the way"):
        files.upload_archive("/into", lambda: [layer(entry("out/through")).blob])
    for junk in (b"\x1b[2J" * 999, layer(entry("cut", bytes(9999))).blob[:2000]):
        with pytest.raises(errors.SandboxRpcError, match="not a readable tar"):
            files.upload_archive("/", lambda junk=junk: [junk])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"host": "the host's"}
    one = io.BytesIO()
    files.download_archive("/link", one.write)
    with tarfile.open(fileobj=io.BytesIO(one.getvalue())) as archive:
        assert archive.extractfile("link").read() == b"the sandbox's"


def test_a_helper_that_is_stopped_or_killed_harms_only_its_own_call(agent, sandbox):
    began = time.monotonic()
    assert sandbox.exec("sleep 0.5; kill -STOP $PPID; sleep 600", timeout_seconds=2).exit_code == 124
    assert time.monotonic() - began < 10
    with pytest.raises(grpc.RpcError, match="helper was killed"):
        sandbox.exec("sleep 0.2; kill -9 $PPID; sleep 1")
    assert sandbox.exec("echo still here").stdout == b"still here\n"


@pytest.mark.parametrize(
    ("trap", "code"),
    [
        # The helper looks the user up between reading the request and reporting the start.
        ("rm -f /etc/passwd; mkfifo /etc/passwd; echo set; exec 3>/etc/passwd", 137),
        ("sleep 2; kill -STOP -1; echo set; sleep 2", 125),
    ],
    ids=["it may have run", "the helper never read it"],
)
def test_a_command_whose_sandbox_ends_before_its_start_is_reported(agent, busybox, trap, code):
    sandbox = agent.detach(busybox, f"until [ -e /go ]; do sleep 0.1; done; {trap}; echo sprung; sleep 600")
    assert agent.cli("exec", sandbox, "touch", "/go").returncode == 0
    agent.wait_for_output(sandbox, "set")
    with ThreadPoolExecutor(1) as pool:
        command = pool.submit(agent.cli, "exec", sandbox, "true")
        agent.wait_for_output(sandbox, "sprung")
        agent.cli("stop", "-t", "0", sandbox)
    assert command.result().returncode == code and "not running" in command.result().stderr
    assert ("cut short" in command.result().stderr) == (code == 137)
    assert agent.cli("exec", sandbox, "true").returncode == 125


def frame(kind, *parts):
    body = bytes([kind]) + b"".join(parts)
    return len(body).to_bytes(4, "little") + body


def counted(data):
    return len(data).to_bytes(4, "little") + data


def described(name, kind=1, size=0):
    return frame(14, counted(name), bytes([kind]), size.to_bytes(8, "little"), bytes(12), counted(b""))


@pytest.mark.parametrize(
    "lies",
    [
        [b"\xff\xff\xff\x7f"],
        [described(b"../../escape"), frame(15)],
        [described(b"/etc/absolute"), frame(15)],
        [described(b"a", size=1), frame(10, counted(b"more than it said")), frame(15)],
        [described(b"a", size=9), frame(15)],
    ],
    ids=["a huge frame", "a name that goes up", "an absolute name", "too much data", "too little"],
)
def test_a_helper_that_lies_gets_no_archive_through(agent, client, busybox, tmp_path, lies):
    """The test stands in for the shim, and so is handed the session's sockets as the helper would be."""
    with (
        Sandbox(client=client, image=busybox) as sandbox,
        socket.socket(socket.AF_UNIX) as shim,
        ThreadPoolExecutor(1) as pool,
    ):
        # This waits until the agent has made its own connection to the shim, and opens no session.
        agent.ok("extend", "--timeout", "1h", sandbox.run_id)
        real = agent.state_dir / "sandboxes" / sandbox.run_id / "shim.sock"
        real.rename(real.with_name("aside"))
        shim.bind(str(tmp_path / "s"))
        real.symlink_to(tmp_path / "s")
        shim.listen()
        download = pool.submit(sandbox.download_dir, "/", tmp_path / "down")
        with shim.accept()[0] as asked:
            _, fds, *_ = socket.recv_fds(asked, 1, 2)
            asked.recv(999)
            asked.sendall(b'{"Ok": {"shim_pid": 0, "hid_sysctls": false, "started": true}}\n')
        real.with_name("aside").rename(real)
        os.write(fds[0], described(b".", kind=2) + b"".join(lies))
        with pytest.raises(errors.SandboxConnectionError):
            download.result(20)
        os.close(fds[0]), os.close(fds[1])
        assert not (tmp_path / "down").exists() and sandbox.exists("/bin")


def test_commands_count_against_the_limit_on_processes(new_agent, busybox):
    agent = new_agent("sandbox.default_pids_limit = 32").start()
    with Sandbox(client=AxernClient(f"unix:{agent.socket}"), image=busybox) as sandbox:
        running = []
        with pytest.raises(errors.SandboxRpcError, match="RESOURCE_EXHAUSTED"):
            for _ in range(32):
                running.append(sandbox.process(["sleep", "600"]))
        assert running
        for process in running:
            process.kill()
            process.wait()
        assert sandbox.exec(["true"]).exit_code == 0


def test_a_call_works_after_the_process_that_waited_for_it_was_killed(agent, busybox):
    sandbox = agent.detach(
        busybox, "until [ -e /go ]; do sleep 1; done; sleep 1; kill -9 -1 && echo killed; sleep 600"
    )
    assert agent.cli("exec", sandbox, "touch", "/go").returncode == 0
    agent.wait_for_output(sandbox, "killed")
    assert agent.cli("exec", sandbox, "echo", "again").stdout == "again\n"
    agent.cli("stop", "-t", "0", sandbox)


def test_a_program_is_found_as_a_shell_would_find_it(agent, busybox):
    layout = """
        mkdir -p /a /b/tool /c /d; echo 'echo wrong' >/a/tool; echo 'echo "$0" $PWD' >/c/tool; chmod +x /c/tool
        printf '#!/bin/sh\\necho "$0" $PWD' >/d/tool; chmod +x /d/tool; echo ready; sleep 600
    """
    sandbox = agent.detach(busybox, layout)
    agent.wait_for_output(sandbox, "ready")
    for path, found in [("/a:/b:/c", "/c/tool"), ("/nowhere:/d:/c", "/d/tool")]:
        assert agent.cli("exec", "-w", "/b", "-e", f"PATH={path}", sandbox, "tool").stdout == f"{found} /b\n"
    agent.cli("stop", "-t", "0", sandbox)


@pytest.mark.parametrize(("limit", "waiting"), [(128, "4\n"), (127, "")])
def test_threads_wait_for_the_next_call_only_where_they_are_not_missed(new_agent, busybox, limit, waiting):
    agent = new_agent(f"sandbox.default_pids_limit = {limit}").start()
    count = "for p in $(ps | awk '/exe sessio[n]/ { print $1 }'); do ls /proc/$p/task | wc -l; done"
    sandbox = agent.detach(
        busybox, f"until [ -e /go ]; do sleep 1; done; sleep 2; {count}; echo end; sleep 600"
    )
    assert agent.cli("exec", sandbox, "touch", "/go").returncode == 0
    agent.wait_for_output(sandbox, "end")
    assert agent.cli("logs", sandbox).stdout == f"{waiting}end\n"
    as_another = agent.cli(
        "exec", "-i", "-u", "7", sandbox, "sh", "-c", "id -u; cat", stdin=None, input="typed"
    )
    assert as_another.stdout == "7\ntyped"
