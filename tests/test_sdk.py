"""axern-sdk, unmodified: sync and async, over the socket and over mutual TLS. tests/run picks its version."""

import functools
import hashlib
import os
import subprocess
import sys
import time

import axern_sdk
import grpc
import pytest
from axern.control.run.v1 import run_pb2 as runs
from axern_sdk import CIDRRule, NetworkPolicy, PortRange, errors

from support import images, registries
from support.images import entry, layer, oci_image
from support.outside import WEB
from support.sdk import ENDPOINT, NEWEST, Sdk, agent_with_tls, dialect_of, path_of
from support.system import HAS_CGROUP_V2, frozen, sh, wait_for
from support.tiers import slow
from vm import REPO

DIALECT = dialect_of(axern_sdk.__version__)
REGISTRY = "127.0.0.1:5000"
BUSYBOX, SHELL_LESS, DEBIAN = (f"{REGISTRY}/{name}" for name in ("busybox", "shell-less", "debian"))


@pytest.fixture(scope="module")
def node(tmp_path_factory, outside, busybox_layer, debian):
    home = tmp_path_factory.mktemp("sdk")
    accounts = layer(entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n"))
    sleep = layer(entry("sleep", images.BUSYBOX.read_bytes(), mode=0o755))
    setting = 'api.dialect = "B"' if DIALECT == "B" else ""
    agent = agent_with_tls(home, f'extensions."example.com/gpu" = "a100"\n{setting}')
    with registries.registry(home, REGISTRY):
        for image, name in [
            (
                oci_image(home / "a", [busybox_layer, accounts], Env=["FROM=image"], WorkingDir="/work"),
                BUSYBOX,
            ),
            (oci_image(home / "b", [sleep], User="1000:100"), SHELL_LESS),
            (debian, DEBIAN),
        ]:
            registries.copy(image.removeprefix("oci:"), f"docker://{name}")
        agent.start().output(debian, "true")
        yield agent
        agent.close()


# For the later dialects, the first tier has each half of the SDK and each listener once.
CROSSED = [way if DIALECT == "A" else slow(way) for way in ("async socket", "sync mTLS")]


@pytest.fixture(params=["sync socket", *CROSSED, "async mTLS"])
def sdk(request, node):
    opened = Sdk(node, "async" in request.param, "mTLS" in request.param)
    yield opened
    opened.close()
    assert node.ps() == []


def code_of(call, *arguments, **options):
    with pytest.raises((grpc.RpcError, errors.SandboxRpcError)) as refusal:
        call(*arguments, **options)
    error = refusal.value
    return (
        (error.code().name, error.details())
        if isinstance(error, grpc.RpcError)
        else (error.code, error.details)
    )


def read_until(events, text):
    seen = b""
    while text not in seen:
        seen += next(events).data
    return seen


def test_a_sandboxs_life_and_output(sdk, node):
    sandbox = sdk.sandbox(
        BUSYBOX,
        argv=["sh", "-c", "echo $A; sleep 0.2; echo err >&2; sleep 600"],
        env={"A": "out"},
        labels={"a": "b"},
    )
    run, environment = sandbox.run_id, sandbox.environment_id
    assert (sandbox.allocation_id, sandbox.metadata.labels["a"]) == (run, "b")
    assert DIALECT != "A" or sandbox.node_id == "n1"
    status = sandbox.capability_status()
    assert status.ready and set(status.capabilities) == {"process", "pty", "file", "archive"}
    assert (status.provider_summary.available, status.provider_summary.unavailable) == (2, 1)
    followed = sdk.client.read_run_output(run, follow=True)
    first, second = next(followed), next(followed)
    assert [(one.stream, one.data) for one in (first, second)] == [(1, b"out\n"), (2, b"err\n")]
    assert [one.data for one in sdk.client.read_run_output(run, cursor=first.next_cursor)] == [b"err\n"]
    other = sdk.sandbox(environment_id=environment)
    assert other.exec("hostname", text=True).stdout == f"{other.run_id}\n"

    version = next(sdk.client.watch_run(run)).version
    sandbox.close()
    assert [one.terminal for one in followed] == [True]
    assert [one.status for one in sdk.client.watch_run(run, after_version=version)] == [
        runs.RUN_STATUS_CANCELLED
    ]
    assert code_of(sdk.client.create_run, environment_id=environment)[0] == "NOT_FOUND"


@pytest.mark.on_debians_runsc
def test_commands(sdk):
    sandbox = sdk.sandbox(BUSYBOX, env={"A": "run", "B": "run"})
    done = sandbox.exec("echo $FROM $A $B $PWD $HOME; echo err >&2; exit 3", env={"B": "exec"}, text=True)
    assert (done.exit_code, done.stdout, done.stderr) == (3, "image run exec /work /root\n", "err\n")
    assert (
        sandbox.exec("echo $(id -u) $PWD $HOME >/dev/stdout", user="app", cwd="/tmp").stdout
        == b"1000 /tmp /home/app\n"
    )
    data = os.urandom(9 << 20)
    assert b"".join(one.data for one in sandbox.exec_stream(["cat"], input=data)) == data
    # From 0.8.0 on, the SDK itself keeps only the first MiB.
    kept = sandbox.exec(["cat"], input=data)
    assert (kept.stdout, kept.stdout_truncated) == (
        (data, False) if DIALECT == "A" else (data[: 1 << 20], True)
    )
    assert sandbox.exec(["true"], input=data).exit_code == 0
    assert sandbox.exec("kill -SEGV $$").exit_code == 139
    with pytest.raises(errors.SandboxExecError):
        sandbox.exec(["false"], check=True)

    began = time.monotonic()
    *output, last = sandbox.exec_stream(
        "echo early; setsid sleep 601 & trap '' TERM; sleep 601", timeout_seconds=1
    )
    assert ([one.data for one in output], last.exit_code, last.message) == (
        [b"early\n"],
        124,
        "it timed out after 1 s",
    )
    assert time.monotonic() - began < 4 and b"601" not in sandbox.exec(["ps"]).stdout

    assert sandbox.exec("(while echo tick; do echo >>/ticks; sleep 0.05; done) & echo started").exit_code == 0
    wait_for(lambda: sandbox.exists("/ticks") and len(sandbox.read_bytes("/ticks")) > 10)


def test_a_process_takes_input_and_signals(sdk):
    sandbox = sdk.sandbox(BUSYBOX)
    await_signal = "trap 'echo caught; a=1' USR1; echo up; until [ $a ]; do sleep 0.1; done"
    process = sandbox.process(f"{await_signal}; read a; echo got $a; cat; exit 5")
    events = process.events()
    read_until(events, b"up\n")
    process.signal("SIGUSR1")
    read_until(events, b"caught\n")
    process.write("line\n")
    read_until(events, b"got line\n")
    process.close_stdin()
    assert list(events)[-1].exit_code == process.wait().exit_code == 5
    for end, code in [("terminate", 143), ("kill", 137)]:
        process = sandbox.process(["sleep", "600"])
        process.write(bytes(500_000))
        getattr(process, end)()
        assert process.wait().exit_code == code


@pytest.mark.on_debians_runsc
def test_a_terminal(sdk):
    sandbox = sdk.sandbox(BUSYBOX)
    process = sandbox.process(["sh"], tty=True, initial_cols=100, initial_rows=30, user="app")
    events = process.events()
    process.write("stty size; echo $TERM-$((1+1)) >/dev/stderr\n")
    assert b"30 100" in read_until(events, b"xterm-2\r\n")
    process.write("sh -c 'trap \"stty size; exit\" WINCH; echo w$((1+2)); while :; do sleep 0.1; done'\n")
    read_until(events, b"w3")
    process.resize(120, 40)
    read_until(events, b"40 120")
    process.write("sh -c 'echo s$((2+2)); exec sleep 600'\n")
    read_until(events, b"s4")
    process.write("\x03")
    time.sleep(0.3)
    process.write("exit $?\n")
    assert list(events)[-1].exit_code == 130
    assert sandbox.exec("test -t 0 && wc -c", tty=True, input="abc").stdout.endswith(b"3\r\n")


def test_files_in_an_image_with_no_shell(sdk, tmp_path):
    sandbox = sdk.sandbox(SHELL_LESS, argv=["/sleep", "600"], cwd="/home")
    data = os.urandom(3 << 20)
    sandbox.write_bytes("/d/e/data", data)
    sandbox.write_text("/d/text", "long and old"), sandbox.write_file("/d/text", "né")
    assert (
        sandbox.read_bytes("/d/e/data"),
        sandbox.read_text("/d/text"),
        sandbox.read_file("../d/text"),
    ) == (data, "né", "né")
    (
        sandbox.mkdir("/d/x/y"),
        sandbox.mkdir("/d/x/y"),
        sandbox.touch("/d/empty", mtime_ns=1_700_000_000_123_456_789),
    )
    sandbox.chmod("/d/e", 0o750, recursive=True)
    found = sandbox.stat("/d/empty")
    assert (found.path, found.kind.name, found.size, found.mode, found.mtime_ns) == (
        "/d/empty",
        "FILE",
        0,
        0o644,
        1_700_000_000_123_456_789,
    )
    (
        sandbox.copy("/d/e", "/d/copy", recursive=True),
        sandbox.move("/d/text", "/dev/shm/text"),
        sandbox.move("/d/copy", "/d/moved"),
    )
    listed = [(one.path, one.kind.name) for one in sandbox.list_dir("/d")]
    assert listed == [
        ("/d/e", "DIRECTORY"),
        ("/d/empty", "FILE"),
        ("/d/moved", "DIRECTORY"),
        ("/d/x", "DIRECTORY"),
    ]
    assert (
        sandbox.stat("/d/moved/data").mode,
        sandbox.read_bytes("/d/moved/data"),
        sandbox.read_text("/dev/shm/text"),
    ) == (0o750, data, "né")
    (
        sandbox.remove("/d/moved", recursive=True),
        sandbox.remove("/d/empty"),
        sandbox.remove("/d/absent", force=True),
    )
    assert [sandbox.exists(path) for path in ("/d/x/y", "/d/moved", "/d/empty", "/d/e/data/below")] == [
        True,
        False,
        False,
        False,
    ]

    sh(
        f"cd {tmp_path}; mkdir -p up/empty up/{'long' * 40}; echo a >up/{'long' * 40}/a;"
        "install -m 755 /bin/true up/tool; ln up/tool up/twin"
    )
    sandbox.upload_dir(tmp_path / "up", "/new/tree"), sandbox.upload_file(tmp_path / "up/tool", "/new/one")
    sandbox.download_dir("/new/tree", tmp_path / "down"), sandbox.download_file("/new/one", tmp_path / "one")
    sh(f"cd {tmp_path}; diff -r up down; cmp one up/tool; test -x down/twin")
    sandbox.copy("/sleep", "/touch")
    assert sandbox.exec(["/touch", "/new/tree/empty/mine", "/new/one", "/d/e/data"]).exit_code == 0


@pytest.mark.on_debians_runsc
def test_the_three_kinds_of_policy(sdk, outside):
    def reaches(policy):
        sandbox = sdk.sandbox(BUSYBOX, network_policy=policy)
        outside.arrivals()
        urls = ["api.test/one", "other.test/two", f"{WEB}:7000/three"]
        reached = [url for url in urls if sandbox.exec(["wget", "-qO-", url]).exit_code == 0]
        arrived = b"".join(packet.payload for packet in outside.arrivals())
        assert reached == [url for url in urls if f"GET /{url.split('/')[1]}".encode() in arrived]
        return [url.split("/")[1] for url in reached]

    assert reaches(None) == ["one", "two", "three"]
    assert reaches(NetworkPolicy.allow_domains("api.test")) == ["one"]
    assert reaches(NetworkPolicy.strict(cidr_rules=[CIDRRule(WEB, "tcp", (PortRange(7000),))])) == ["three"]
    assert reaches(NetworkPolicy.deny_dns("other.test")) == ["one", "three"]
    assert reaches(NetworkPolicy.deny_all()) == []


def test_limits_and_requirements(sdk):
    """A memory limit at work is in test_vm.py."""
    sandbox = sdk.sandbox(
        BUSYBOX, limit_ephemeral_storage="8Mi", extension_capabilities={"example.com/gpu": "a100"}
    )
    sandbox.write_bytes("/fits", bytes(5 << 20))
    assert code_of(sandbox.write_bytes, "/more", bytes(5 << 20)) == (
        "RESOURCE_EXHAUSTED",
        'cannot write "/more": No space left on device. '
        "If that is in the sandbox's root, raise --ephemeral-storage, which is limits.ephemeral_storage_bytes in the API",
    )
    assert b"No space left" in sandbox.exec("cat /fits >/tmp/again").stderr
    assert code_of(sdk.sandbox, BUSYBOX, request_memory="900Ti")[0] == "RESOURCE_EXHAUSTED"
    assert (
        code_of(sdk.sandbox, BUSYBOX, extension_capabilities={"example.com/gpu": "h100"})[0]
        == "FAILED_PRECONDITION"
    )
    if HAS_CGROUP_V2:
        assert (
            sdk.sandbox(BUSYBOX, limit_memory="128Mi")
            .exec("dd if=/dev/zero of=/dev/null bs=400M count=1")
            .exit_code
            == 137
        )
    else:
        assert "RUNSC_MEMORY_HARD_LIMIT" in code_of(sdk.sandbox, BUSYBOX, limit_memory="128Mi")[1]
    environment = sdk.client.create_environment(image_ref=BUSYBOX, rootfs_readonly=True)
    read_only = sdk.sandbox(environment_id=environment.id, cwd="/")
    read_only.write_text("/tmp/a", "a")
    assert code_of(read_only.write_text, "/a", "a") == (
        "FAILED_PRECONDITION",
        'cannot open "/a": Read-only file system',
    )
    sdk.client.delete_environment(environment.id)


def test_errors_become_the_sdks_own(sdk, node, tmp_path, busybox):
    sandbox = sdk.sandbox(BUSYBOX)
    sandbox.exec("mkdir /full /links; touch /full/a; mkfifo /fifo; ln -s /full /links/to")
    (tmp_path / "to").mkdir(), (tmp_path / "to/a").touch()
    for kind, call, *arguments in [
        (errors.SandboxNotFoundError, sandbox.read_bytes, "/absent"),
        (errors.SandboxNotFoundError, sandbox.stat, "/absent"),
        (errors.SandboxNotFoundError, sandbox.remove, "/absent"),
        (errors.SandboxNotFoundError, sandbox.download_dir, "/absent", tmp_path / "down"),
        (errors.SandboxNotFoundError, sandbox.exec, ["absent"]),
        (errors.SandboxPermissionError, sandbox.exec, ["/full/a"]),
        (errors.SandboxPreconditionError, sandbox.read_bytes, "/full"),
        (errors.SandboxPreconditionError, sandbox.read_bytes, "/fifo"),
        (errors.SandboxPreconditionError, sandbox.list_dir, "/full/a"),
        (errors.SandboxPreconditionError, sandbox.remove, "/full"),
        (errors.SandboxPreconditionError, sandbox.copy, "/full", "/again"),
        (errors.SandboxPreconditionError, sandbox.download_dir, "/links", tmp_path / "down"),
    ]:
        with pytest.raises(kind):
            call(*arguments)
    for code, call, arguments, options in [
        ("ALREADY_EXISTS", sandbox.mkdir, ["/full"], {"parents": False}),
        ("ALREADY_EXISTS", sandbox.move, ["/fifo", "/full/a"], {"overwrite": False}),
        ("ALREADY_EXISTS", sandbox.upload_dir, [tmp_path / "to", "/full"], {"overwrite": False}),
        ("NOT_FOUND", sandbox.write_text, ["/no/dir", ""], {"create_parents": False}),
        ("NOT_FOUND", sandbox.touch, ["/absent"], {"create": False}),
        ("NOT_FOUND", sandbox.exec, ["true"], {"user": "nobody-here"}),
        ("FAILED_PRECONDITION", sandbox.exec, ["true"], {"cwd": "/absent"}),
        ("INVALID_ARGUMENT", sandbox.copy, ["/full", "/links/to/inside"], {"recursive": True}),
        ("INVALID_ARGUMENT", sandbox.remove, ["/tmp/.."], {"recursive": True}),
        ("INVALID_ARGUMENT", sandbox.stat, ["/a\0b"], {}),
    ]:
        assert code_of(call, *arguments, **options)[0] == code, (call, arguments)
    with frozen(node.process.pid), pytest.raises(errors.SandboxTimeoutError):
        sandbox.stat("/", timeout_seconds=0.2)
    assert sandbox.exists("/")

    code, details = code_of(sandbox.computer_use_screenshot)
    assert code == "UNIMPLEMENTED" and "no computer use" in details
    assert code_of(sdk.sandbox, BUSYBOX, registry_credential_id="a")[0] == "NOT_FOUND"
    assert code_of(sdk.sandbox, f"{REGISTRY}/absent")[0] == "FAILED_PRECONDITION"
    if sdk.is_remote:
        assert (
            code_of(sdk.sandbox, busybox)[0]
            == code_of(sdk.sandbox, "rootfs:/absent")[0]
            == "PERMISSION_DENIED"
        )
    else:
        assert sdk.sandbox(busybox).exists("/bin/sh")

    process = sandbox.process(["sleep", "600"])
    node.cli("stop", "-t", "0", sandbox.run_id)
    assert process.wait().exit_code == 137 and "OPERATOR_FORCE_TERMINATED" in process.wait().message
    with pytest.raises(errors.SandboxPreconditionError, match="not running"):
        sandbox.exists("/")


def test_what_later_versions_add_is_served_or_refused_by_name(sdk, node):
    environment = sdk.client.create_environment(image_ref=BUSYBOX)
    create = functools.partial(sdk.client.create_run, environment_id=environment.id)
    assert sdk.sandbox(environment_id=environment.id).exists("/bin/sh")
    if axern_sdk.__version__ not in ("0.7.0", "0.8.0"):
        mounted = sdk.sandbox(BUSYBOX, image_mounts=[axern_sdk.ImageMount(SHELL_LESS, "/tools")])
        assert mounted.exec(["/tools/sleep", "0"]).exit_code == 0
        secret = axern_sdk.SecretEnvVar("KEY", "sec-1", "key")
        assert code_of(create, secret_env=[secret])[0] == "NOT_FOUND"
    sdk.client.delete_environment(environment.id)


def example(node, name, *arguments, is_remote=False):
    files = {"CA_CERT": "ca.pem", "CERT": "client.pem", "KEY": "client.key"}
    remote = {f"AXERN_TLS_{key}": node.context.replace("config.json", file) for key, file in files.items()}
    env = remote | {"AXERN_ENDPOINT": ENDPOINT} if is_remote else {"AXERN_ENDPOINT": f"unix:{node.socket}"}
    return subprocess.run(
        [sys.executable, REPO / "examples" / name, *arguments],
        env=env | path_of(NEWEST),
        capture_output=True,
        text=True,
    )


def test_the_example_of_untrusted_code(node, outside):
    outside.arrivals()
    done = example(node, "untrusted_code.py", DEBIAN, "api.test", "other.test")
    assert done.returncode == 0 and done.stdout.startswith(
        "api.test answered 200\nother.test is out of reach"
    ), done.stderr
    arrived = b"".join(packet.payload for packet in outside.arrivals())
    assert b"Host: api.test" in arrived and b"other" not in arrived


@pytest.mark.parametrize("passes", [True, False])
def test_the_example_of_a_repository(node, tmp_path, passes):
    (tmp_path / "repository").mkdir()
    word = hashlib.sha256(os.urandom(9)).hexdigest()
    (tmp_path / "repository/test_it.py").write_text(f"""
import os, unittest
class It(unittest.TestCase):
    def test_it(self):
        open(os.environ["RESULTS"] + "/word", "w").write("{word}")
        self.assertTrue({passes})
""")
    done = example(
        node, "test_a_repository.py", DEBIAN, tmp_path / "repository", tmp_path / "results", is_remote=passes
    )
    assert done.returncode == (not passes) and (tmp_path / "results/word").read_text() == word, done.stderr
    assert ("OK" if passes else "FAILED") in (tmp_path / "results/tests.log").read_text()
