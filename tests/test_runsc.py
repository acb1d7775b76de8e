"""Builds of runsc differ. What one leaves behind is cleaned up, and a workaround is only for one that needs it."""

import datetime
import json
import signal
from contextlib import closing
from pathlib import Path

import pytest
from axern_sdk import AxernClient, Sandbox

from support.agent import IS_DEBIANS_RUNSC, runsc_wrapper
from support.system import assert_returns_to, footprint, sh, wait_for

pytestmark = pytest.mark.on_debians_runsc
STORAGE = "RUNSC_EPHEMERAL_ENFORCEMENT_SELF_TEST"
IN_A_BOOT = "[[ $* =~ --bundle\\ ([^ ]+) ]] && cd ${BASH_REMATCH[1]} &&"


def problems(agent, *flags):
    found = json.loads(agent.cli("check", "--json", *flags).stdout)["discrepancies"]
    return {(one["problem"], one["kind"], one["sandbox"]): one for one in found}


@pytest.fixture
def untidy_runsc(tmp_path):
    """It mounts a namespace as gVisor does by default, and more. Its files in `theirs` must survive."""
    sh(f"cd {tmp_path}; mkdir -p theirs/inner; mount --bind theirs theirs; mount --make-shared theirs")
    sh(f"cd {tmp_path}; mount -t tmpfs tmpfs theirs/inner; touch theirs/file theirs/inner/file")
    body = f"""
        set -- "${{@/--gofer-network-namespace=new/--gofer-network-namespace=null}}"
        {IN_A_BOOT} mkdir -p runsc/a/b other/covered && for point in runsc/a/b other/covered; do
            mount --rbind {tmp_path}/theirs $point
        done && mount -t tmpfs tmpfs other
    """
    yield runsc_wrapper(tmp_path / "runsc", body)
    sh(f"cd {tmp_path}; test -e theirs/file -a -e theirs/inner/file; umount --recursive theirs")


def test_whatever_runsc_mounts_in_a_sandboxs_directory_goes_with_it(untidy_runsc, new_agent, busybox):
    agent = new_agent(f'runsc = "{untidy_runsc}"')
    baseline = footprint(agent.state_dir)
    agent.start()
    assert agent.output(busybox, "touch /written && echo ran", "--deny-all") == "ran\n"
    sandbox = agent.detach(busybox, "sleep 600", "--deny-all")
    mounts = "".join(footprint(agent.state_dir)["mounts"])
    assert f"{sandbox}/other" in mounts and (IS_DEBIANS_RUNSC or f"{sandbox}/runsc/null-netns" in mounts)
    assert problems(agent) == {}
    agent.stop(signal.SIGKILL)
    assert "Sandboxes killed: 1" in agent.cli("teardown", "--config", agent.config).stdout
    assert_returns_to(baseline, agent.state_dir)


def test_a_boot_that_mistakes_its_namespace_is_repeated_with_the_sysctls_hidden(
    untidy_runsc, new_agent, tmp_path, busybox
):
    """Debian's build has this fault only on newer kernels, so a wrapper gives it to any build on any kernel."""
    body = f"""
        if [[ $* == *--network=sandbox*--bundle* && -e /proc/sys/net/core ]]; then
            {untidy_runsc} --version "$@" >/dev/null
            echo >>{tmp_path}/mistakes
            echo cannot run with network enabled in root network namespace >&2
            exit 128
        fi
    """
    agent = new_agent(f'runsc = "{runsc_wrapper(tmp_path / "mistaken", body)}"')
    baseline = footprint(agent.state_dir)
    status = agent.start().status()
    assert status["runsc"]["namespaceWorkaround"]
    mistakes = (tmp_path / "mistakes").read_text()
    assert agent.output(busybox, "wget -qO- api.test", "--allow-domain", "api.test") == "hello api.test/\n"
    assert (tmp_path / "mistakes").read_text() == mistakes
    agent.close()
    assert_returns_to(baseline, agent.state_dir)


def test_a_node_that_an_earlier_agent_left_stuck_heals(new_agent, busybox):
    """That agent ended sandboxes, self-tests among them, and could not remove runsc's mount."""
    agent = new_agent("capacity.max_sandboxes = 1").start()
    sandbox = agent.detach(busybox, "sleep 600")
    home, ghost = agent.state_dir / "sandboxes" / sandbox, agent.state_dir / "sandboxes/0123456789ab"
    sh(f"touch {home}/blocker; chattr +i {home}/blocker")
    agent.cli("stop", "-t", "0", sandbox)
    agent.stop(signal.SIGKILL)
    sh(f"chattr -i {home}/blocker")
    for pin in (home / "runsc/null-netns", ghost / "runsc/null-netns"):
        sh(f"install -D /dev/null {pin}; unshare --net={pin} true")
    agent.start()
    wait_for(lambda: agent.status()["capacity"]["committed"]["ephemeralStorageBytes"] == 0)
    assert all(one["repaired"] for one in problems(agent, "--repair").values()) and problems(agent) == {}
    assert "null-netns" not in Path("/proc/self/mounts").read_text()
    assert agent.output(busybox, "echo ran") == "ran\n"


def test_check_and_status_name_a_clean_up_that_fails(new_agent, busybox):
    agent = new_agent().start()
    sandbox = agent.detach(busybox, "sleep 600", "--read-only")
    home, remains = agent.state_dir / "sandboxes" / sandbox, ("STRAY", "remains", sandbox)
    sh(f"mount -t tmpfs tmpfs {home}")
    try:
        assert ("ALTERED", "mount", sandbox) in problems(agent)
        agent.cli("stop", "-t", "0", sandbox)
        assert f"something is mounted over {home}" in problems(agent, "--repair")[remains]["error"]
        assert f"could not be cleaned up yet: something is mounted over {home}" in str(
            agent.status()["warnings"]
        )
    finally:
        sh(f"umount {home}")
    problems(agent, "--repair")
    assert problems(agent) == {} and "cleaned up" not in str(agent.status()["warnings"])


def test_the_end_of_retention_removes_no_file_of_a_mount(new_agent, busybox, tmp_path):
    agent = new_agent().start()
    for _ in range(3):
        agent.output(busybox, "true")
    first, covered, last = sorted(sandbox["id"] for sandbox in agent.ps("--all"))
    home = agent.state_dir / "sandboxes" / covered
    agent.stop()
    (tmp_path / "theirs").write_text("precious")
    agent.config.write_text(agent.config.read_text() + 'retention.time = "1s"\n')
    sh(f"mount --bind {tmp_path} {home}")
    try:
        agent.start()
        wait_for(lambda: not any(home.with_name(other).exists() for other in (first, last)))
        assert (tmp_path / "theirs").read_text() == "precious"
        wait_for(lambda: f"something is mounted over {home}" in agent.log.read_text())
    finally:
        sh(f"umount {home}")
    wait_for(lambda: agent.ps("--all") == [] and not home.exists())


def test_a_self_test_that_cannot_clean_up_gives_that_cause_and_no_other_advice(new_agent, tmp_path):
    runsc = runsc_wrapper(tmp_path / "runsc", f"{IN_A_BOOT} touch stubborn && chattr +i stubborn")
    agent = new_agent(f'runsc = "{runsc}"').start()
    try:
        found = agent.capability(STORAGE)
        assert found["reasonCode"] == "PROBE_ERROR" and "/stubborn: Operation not permitted" in found["seen"]
        assert "holdfast check --repair" in found["mend"] and "space" not in found["mend"]
        assert "remains" in {kind for _, kind, _ in problems(agent)}
    finally:
        runsc_wrapper(runsc, "")
        release = f"chattr -i {agent.state_dir}/sandboxes/*/stubborn 2>/dev/null || :"
        wait_for(lambda: sh(release) or not problems(agent, "--repair"), 60)
    agent.wait_for_reason(STORAGE, "AVAILABLE")


def test_a_self_test_that_fails_before_runsc_does_not_blame_it(new_agent, tmp_path):
    (tmp_path / "mkfs.ext4").symlink_to("/bin/false")
    found = new_agent(PATH=f"{tmp_path}:{sh('echo -n $PATH')}").start().capability(STORAGE)
    assert "mkfs.ext4 failed" in found["seen"] and found["mend"] and "runsc" not in found["mend"]


def test_status_warns_of_a_runsc_that_is_over_a_year_old(new_agent, tmp_path):
    def warnings_after(days):
        version = f"release-{datetime.date.today() - datetime.timedelta(days):%Y%m%d}.0"
        runsc_wrapper(runsc, f"[[ $1 == --version ]] && exec echo runsc version {version}")
        wait_for(lambda: (agent.status()["runsc"] or {}).get("version") == version)
        return [one for one in agent.status()["warnings"] if f"runsc {version} is over a year old" in one]

    runsc = runsc_wrapper(tmp_path / "runsc", "")
    agent = new_agent(f'runsc = "{runsc}"').start()
    assert ("over a year old" in agent.cli("status").stdout) == IS_DEBIANS_RUNSC
    assert [len(warnings_after(days)) for days in (360, 370)] == [0, 1]


def test_only_debians_build_has_its_sysctls_hidden_and_a_resize_is_signalled_once(agent, debian):
    debian.share_with(agent.state_dir)
    count = """
import os, signal, sys, time
signal.set_wakeup_fd((pipe := os.pipe2(os.O_NONBLOCK))[1])
signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"resized\\n"))
print("ready", flush=True)
sys.stdin.readline()
print("signals:", len(os.read(pipe[0], 100)), "in all")
"""
    with (
        closing(AxernClient(f"unix:{agent.socket}")) as client,
        Sandbox(client=client, image=str(debian)) as sandbox,
    ):
        process = sandbox.process(["python3", "-c", count], tty=True, initial_cols=80, initial_rows=24)
        events, seen = process.events(), b""
        while b"ready\r\n" not in seen:
            seen += next(events).data
        for resizes in range(1, 11):
            process.resize(80 + resizes, 24)
            while seen.count(b"resized\r\n") < resizes:
                seen += next(events).data
        process.write("\n")
        seen += b"".join(event.data for event in events)
    assert b"signals: 10 in all" in seen
    assert IS_DEBIANS_RUNSC or not agent.status()["runsc"]["namespaceWorkaround"]
