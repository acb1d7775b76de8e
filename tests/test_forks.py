"""`holdfast checkpoint`, `fork`, `pause` and `unpause`. That a copy is held to its memory limit is in test_vm.py."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agent import IS_DEBIANS_RUNSC, Agent, runsc_wrapper
from support.contract import assert_valid_status
from support.outside import WEB
from support.snapshots import (
    COUNTER,
    ENABLED,
    FILES,
    MEMORY,
    assert_counts_on,
    assert_only_named_stay,
    count,
    once_tested,
)
from support.system import sh, wait_for
from support.tiers import slow

pytestmark = pytest.mark.on_debians_runsc

# It sends its name to both ports all the time, so a copy does so as soon as it runs.
SERVER = f"""
import hashlib, os, socket, threading, time
held = os.urandom(1 << 20) * 200
def serve(listener):
    while True:
        with listener.accept()[0] as client:
            client.sendall(hashlib.md5(held[::4096]).hexdigest().encode())
threading.Thread(target=serve, args=[socket.create_server(("", 8000))]).start()
print("ready", flush=True)
while True:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as out:
        for port in 7000, 7001:
            try:
                out.sendto(open("/etc/hostname", "rb").read(), ("{WEB}", port))
            except OSError:
                pass
    time.sleep(0.5)
"""
ASK = """
exec 3<>/dev/tcp/$(tail -1 /etc/hosts | cut -d" " -f1)/8000; cat <&3; echo
tail -1 /etc/hosts
head -c 24M /dev/zero 2>/dev/null >/fill && echo roomy || echo full; rm /fill
"""


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside):
    shared = Agent(tmp_path_factory.mktemp("agent"), ENABLED)
    yield once_tested(shared.start())
    shared.close()


@pytest.fixture(autouse=True)
def tidy(request):
    yield
    if "agent" in request.fixturenames:
        agent = request.getfixturevalue("agent")
        if ids := [one["id"] for one in agent.ps("--all")]:
            agent.ok("rm", "-f", *ids)


def test_both_are_proven_and_neither_is_required(agent):
    status = agent.status()
    assert_valid_status(status)
    assert agent.capability(FILES)["seen"].startswith("two copies of a commit")
    assert agent.capability(MEMORY)["seen"].startswith("two copies went on from its memory")
    assert not agent.capability(MEMORY)["required"] and status["transitions"] == []
    assert_only_named_stay(agent)


@pytest.mark.alone
@pytest.mark.parametrize("copies", [4, slow(20)])
def test_a_server_is_forked_and_each_copy_has_its_own_address_policy_and_limit(
    agent, debian, outside, copies
):
    def allow(port):
        return ["--allow-cidr", f"{WEB}/32,udp,{port}"]

    def ask(sandbox):
        return agent.ok("exec", sandbox, "bash", "-c", ASK).splitlines()

    source = agent.ok("run", "-d", *allow(7000), debian, "python3", "-c", SERVER)
    agent.wait_for_output(source, "ready")
    outside.arrivals()
    heirs = agent.ok("fork", "-n", copies // 2, source).split()
    others = agent.ok("fork", "-n", copies // 2, *allow(7001), "--ephemeral-storage", "16Mi", source).split()
    answer = ask(source)[0]
    assert len(answer) == 32
    addresses = {one: agent.inspect(one)["address"] for one in [source, *heirs, *others]}
    assert len(set(addresses.values())) == copies + 1
    with ThreadPoolExecutor(4) as pool:
        for one, found in zip(addresses, pool.map(ask, addresses), strict=True):
            assert found == [answer, f"{addresses[one]} {one}", "full" if one in others else "roomy"]

    arrived = set()
    expected = {(one, 7001 if one in others else 7000) for one in addresses}

    def have_all_arrived():
        arrived.update(
            (one.payload[-13:].decode().strip(), one.port)
            for one in outside.arrivals()
            if one.port in (7000, 7001)
        )
        return arrived >= expected

    wait_for(have_all_arrived, describe=lambda: str(arrived))
    # A copy may have read its source's name before the checkpoint, and sent it afterwards.
    assert arrived - {(source, 7001)} == expected


def test_a_checkpoint_outlives_its_source_and_the_agent(new_agent, busybox):
    agent = new_agent(ENABLED).start()
    source = agent.detach(busybox, COUNTER, "--deny-all", "--timeout", "1h")
    agent.ok("exec", "-d", source, "sh", "-c", "while :; do echo detached; sleep 1; done")
    agent.shell(source, "rm /bin/vi; sleep 600 &")
    wait_for(lambda: count(agent, source) > 20)
    agent.ok("checkpoint", "--stop", source, "warm")
    assert agent.sandbox(source)["reason"] == "CHECKPOINTED"
    agent.ok("rm", source)
    # Nothing of the kernel's is left after this, as after a reboot.
    agent.stop()
    agent.start()

    first, second = (
        agent.ok("fork", "snapshot:warm", "--name", "first"),
        agent.ok("run", "-d", "snapshot:warm"),
    )
    for copy in first, second:
        assert count(agent, copy) > 20
        assert_counts_on(agent, copy)
        assert (
            agent.shell(copy, "ls /bin/vi /mine 2>/dev/null || :; touch /mine; ps | grep -c 'sleep 60[0]'")
            == "1\n"
        )
        details = agent.inspect(copy)
        assert (details["address"], details["timeoutSeconds"]) == (None, 3600)
    grandchild = agent.ok("fork", "first", "--network", "bridge")
    assert agent.shell(grandchild, "ls /mine; wget -qO- api.test >/dev/null") == "/mine\n"
    assert (
        agent.output("snapshot:warm", "ls /bin/vi 2>/dev/null || pidof sleep || echo files only")
        == "files only\n"
    )
    for flags, links in [([], "lo\n"), (["--network", "bridge"], "eth0\nlo\n")]:
        assert agent.output("snapshot:warm", "ip -o link | cut -d: -f2 | tr -d ' ' | sort", *flags) == links
    assert "Did you mean snapshot:warm?" in agent.refusal("fork", "warm")
    assert "holdfast snapshots" in agent.refusal("rm", "snapshot:warm") and "warm" in agent.ok(
        "snapshots", "ls"
    )
    assert "variables of its checkpoint" in agent.refusal("run", "-e", "A=b", "snapshot:warm")

    agent.stop(signal.SIGKILL)
    assert_counts_on(agent.start(), grandchild)
    agent.ok("kill", "--signal", "TERM", grandchild)
    assert agent.ok("wait", grandchild) == "143" and agent.cli("check").returncode == 0


@pytest.mark.parametrize(
    "flags",
    [["--init=false"], ["--read-only", "-w", "/tmp"], ["-it"], ["--mount", "/m=IMAGE"]],
    ids=lambda flags: flags[0],
)
def test_a_copy_keeps_what_was_fixed_at_its_sources_boot(agent, busybox, flags):
    script = "n=0; while :; do n=$((n + 1)); echo line $n; sleep 0.1; done"
    source = agent.detach(busybox, script, *[flag.replace("IMAGE", busybox) for flag in flags])
    agent.wait_for_output(source, "line 3")
    look = "cat /proc/1/comm; touch /x 2>&1 || :; ls /m 2>&1 || :; pwd"
    copy = agent.ok("fork", source)
    assert agent.shell(copy, look) == agent.shell(source, look)
    agent.wait_for_output(copy, "line")
    assert int(agent.ok("logs", copy).split()[1]) > 3


def test_a_sandbox_with_connections_is_forked_and_none_of_them_hangs(agent, busybox):
    def answers(sandbox):
        return int(agent.shell(sandbox, "wc -l </answers"))

    def has_lost_it(sandbox):
        return agent.cli("exec", sandbox, "test", "-e", "/lost").returncode == 0

    request = r"printf 'GET / HTTP/1.1\r\nHost: a\r\n\r\n'"
    script = f"while {request}; do sleep 0.1; done | nc {WEB} 80 >>/answers; touch /lost; sleep 600"
    source = agent.detach(busybox, f"touch /answers; {script}")
    # nc closes first, so its side stays in TIME_WAIT.
    once = f"{request} | nc {WEB} 80 | tail -1"
    assert agent.shell(source, once) == "hello a/\n"
    wait_for(lambda: answers(source) > 0)
    copy = agent.ok("fork", source)
    wait_for(lambda: has_lost_it(copy))
    if IS_DEBIANS_RUNSC:
        wait_for(lambda: has_lost_it(source))
    else:
        before = answers(source)
        wait_for(lambda: answers(source) > before + 50)
    assert agent.shell(source, once) == agent.shell(copy, once) == "hello a/\n"


def test_a_refused_checkpoint_leaves_the_sandbox_running(agent, busybox, tmp_path):
    (tmp_path / "token").write_text("s3cret")
    source = agent.detach(busybox, COUNTER, "--secret-env", f"TOKEN=@{tmp_path}/token")
    assert "--allow-secrets" in agent.refusal("checkpoint", source, "no")
    with agent.popen("exec", source, "sh", "-c", "echo begun; sleep 600") as command:
        assert command.stdout.readline() == "begun\n"
        assert "under way" in agent.refusal("checkpoint", "--stop", "--allow-secrets", source, "no")
        agent.ok("commit", source, "files")
        command.kill()
    assert_counts_on(agent, source)
    copy = agent.ok("fork", "--allow-secrets", source)
    assert "--allow-secrets" in agent.refusal("fork", copy)
    assert "one name" in agent.refusal("fork", "-n", "2", "--name", "x", "--allow-secrets", source)
    assert "not enough" in agent.refusal(
        "fork", "-n", "3", "--ephemeral-storage", "900Ti", "--allow-secrets", source
    )
    assert {one["id"] for one in agent.ps()} == {source, copy}
    agent.ok("snapshots", "rm", "files")


def test_a_fork_that_does_not_fit_leaves_no_copy(new_agent, busybox):
    agent = new_agent(ENABLED + "capacity.max_sandboxes = 3").start()
    source = agent.detach(busybox, COUNTER)
    assert "sandbox slots" in agent.refusal("fork", "-n", "3", source)
    wait_for(lambda: [one["id"] for one in agent.ps("--all")] == [source])
    assert_only_named_stay(agent)
    assert len(agent.ok("fork", "-n", "2", source).split()) == 2


def test_a_paused_sandbox_runs_nothing_until_it_is_let_go(new_agent, busybox):
    agent = new_agent(ENABLED).start()
    sandbox = agent.detach(
        busybox, "trap 'exit 7' TERM; while :; do echo tick; sleep 0.05; done", "--name", "box"
    )
    agent.shell(sandbox, "true")
    assert agent.ok("pause", "box", "box").split() == [sandbox] * 2
    assert "PAUSED" in agent.ok("ps") and [one["id"] for one in agent.ps("-f", "status=paused")] == [sandbox]
    assert "PAUSED" in agent.ok("stats", "--no-stream") and "source's" in agent.ok("fork", "--help")
    assert "holdfast unpause" in agent.refusal("exec", sandbox, "true")
    before = agent.ok("logs", sandbox)
    agent.stop(signal.SIGKILL)
    agent.start().ok("commit", sandbox, "files")
    copy = agent.ok("fork", sandbox)
    agent.wait_for_output(copy, "tick\n" * 10)
    assert agent.inspect(sandbox)["paused"] and agent.ok("logs", sandbox) == before

    agent.ok("unpause", sandbox)
    wait_for(lambda: agent.ok("logs", sandbox) != before)
    agent.ok("pause", sandbox)
    began = time.monotonic()
    agent.ok("stop", "-t", "60", sandbox)
    assert agent.sandbox(sandbox)["exitCode"] == 7 and time.monotonic() - began < 50
    assert "has ended" in agent.refusal("unpause", sandbox)


def test_a_damaged_snapshot_is_refused_by_name_and_others_still_work(new_agent, busybox):
    agent = new_agent(ENABLED).start()
    source = agent.detach(busybox, COUNTER)
    for name in "layer", "memory", "document", "cut", "sound":
        agent.ok("checkpoint", source, name)
    child = agent.detach("snapshot:layer", "sleep 600")
    agent.ok("commit", child, "child")
    agent.ok("rm", "-f", source, child)
    names = agent.state_dir / "snapshots/names"
    largest = max((names / "memory/memory").iterdir(), key=lambda path: path.stat().st_size)
    for file in names / "layer/layer.ext4", largest:
        sh(f"printf damage | dd of={file} bs=1 seek=70000 conv=notrunc status=none")
    sh(f"truncate -s 1000 {names}/cut/layer.ext4; echo '{{' >{names}/document/snapshot.json")
    agent.stop()
    agent.start()

    for name in "layer", "child", "document", "cut":
        assert f"the snapshot {name} is damaged" in agent.refusal("run", f"snapshot:{name}", "true")
    assert "the snapshot memory is damaged" in agent.refusal("fork", "snapshot:memory")
    agent.output("snapshot:memory", "test -e /count")
    assert_counts_on(agent, agent.ok("fork", "snapshot:sound"))
    states = {one["name"]: (bool(one["damage"]), bool(one["notRestorable"])) for one in agent.snapshots()}
    assert (states["sound"], states["memory"]) == ((False, False), (False, True))
    assert all(states[name][0] for name in ("layer", "child", "document", "cut"))
    agent.ok("snapshots", "rm", "layer", "child", "document", "cut", "memory")
    assert_only_named_stay(agent)


def test_another_runsc_gets_the_files_of_a_checkpoint_and_not_its_memory(new_agent, busybox, tmp_path):
    runsc = runsc_wrapper(tmp_path / "runsc", "")
    agent = new_agent(ENABLED + f'runsc = "{runsc}"').start()
    source = agent.detach(busybox, COUNTER)
    count(agent, source)
    agent.ok("checkpoint", source, "warm")
    runsc_wrapper(runsc, ": another build")
    assert_valid_status(agent.status())
    assert "the snapshot warm cannot be restored: it was made by another runsc" in agent.refusal(
        "fork", "snapshot:warm"
    )
    assert "another runsc" in agent.snapshots()[0]["notRestorable"] and "files only" in agent.ok("snapshots")
    assert "another runsc" in agent.refusal("checkpoint", source, "again")
    agent.output("snapshot:warm", "test -e /count")
    assert_counts_on(agent, source)


# Each is a runsc that gets one thing wrong, with the capability that it must cost.
WRONG = {
    "cannot": (
        MEMORY,
        'case " $* " in *" checkpoint "*) echo "no such command" >&2; exit 2;; esac',
        "no such command",
    ),
    "never pauses": (FILES, 'case " $* " in *" pause "*) echo "not now" >&2; exit 1;; esac', "cannot pause"),
    "brings a file back": (
        MEMORY,
        'case " $* " in *" restore "*) root=${1#--root=}; echo x >${root%/runsc}/rootfs/deleted;; esac',
        "a deleted file came back",
    ),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_self_test_fails_on_a_runsc_that_gets_it_wrong(new_agent, busybox, tmp_path, fault):
    lost, body, seen = WRONG[fault]
    agent = new_agent(ENABLED + f'runsc = "{runsc_wrapper(tmp_path / "runsc", body)}"').start()
    assert seen in agent.wait_for_reason(lost, "PROBE_FAILED")["seen"]
    assert_valid_status(agent.status())
    source = agent.detach(busybox, COUNTER)
    refusal = agent.refusal("checkpoint" if lost == MEMORY else "commit", source, "no")
    assert f"needs {lost}" in refusal and seen in refusal
    if lost == MEMORY:
        agent.ok("commit", source, "files")
    assert_counts_on(agent, source)


def test_an_image_can_be_removed_as_soon_as_the_last_copy_on_it_has_been(new_agent, busybox):
    agent = once_tested(new_agent(ENABLED).start())
    source = agent.detach(busybox, "sleep 600")
    copy = agent.ok("fork", source)
    agent.ok("rm", "-f", source)
    assert "runs on it" in agent.refusal("images", "rm", busybox)
    agent.ok("rm", "-f", copy)
    agent.ok("images", "rm", busybox)
    assert agent.images() == []
