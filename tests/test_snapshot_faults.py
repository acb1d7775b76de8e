"""Snapshots when the agent dies or the disk fills in the middle of one."""

import contextlib
import os
import random
import signal
import time

import pytest

from support.agent import RUNSC, runsc_wrapper
from support.snapshots import COUNTER, ENABLED, assert_counts_on, assert_only_named_stay, count, once_tested
from support.system import assert_returns_to, footprint, frozen, processes_mentioning, sh, wait_for
from support.tiers import slow

FILL = "head -c 12000000 /dev/urandom >/data; for n in $(seq 300); do echo $n >/tmp/$n; done; md5sum /data"
COMMANDS = ["commit", "checkpoint", "fork"]


def begin(agent, command, source):
    return agent.popen(
        *(["fork", "-n", "2", "snapshot:sound"] if command == "fork" else [command, source, "new"])
    )


def assert_whole_or_absent(agent, source, digest):
    """Returns whether the snapshot `new` was there."""
    found = [one for one in agent.snapshots() if one["name"] == "new"]
    for one in found:
        copy = agent.ok("run", "-d", "snapshot:new")
        assert agent.shell(copy, "md5sum /data") == digest and not one["damage"]
        agent.ok("snapshots", "rm", "new")
    wait_for(lambda: all(one["state"] != "STARTING" for one in agent.ps()))
    for copy in [one["id"] for one in agent.ps("--all") if one["id"] != source]:
        if agent.sandbox(copy)["state"] == "ACTIVE":
            assert_counts_on(agent, copy)
        agent.ok("rm", "-f", copy)
    assert_counts_on(agent, source)
    return bool(found)


def assert_nothing_leaks(agent, source, baseline):
    agent.ok("rm", "-f", source)
    agent.ok("snapshots", "rm", "sound")
    assert_only_named_stay(once_tested(agent))
    assert agent.cli("check").returncode == 0
    assert agent.stop() == 0
    assert_returns_to(baseline, agent.state_dir)
    assert sh(f"cd {agent.state_dir}; find sandboxes scratch snapshots -mindepth 1") == "snapshots/names\n"


def prepared(agent, image):
    source = agent.start().detach(image, COUNTER, "--deny-all")
    digest = agent.shell(source, FILL)
    count(agent, source)
    agent.ok("checkpoint", source, "sound")
    return source, digest


@pytest.mark.parametrize(("seed", "rounds"), [(0, 2), slow(1, 15)])
def test_the_agent_is_killed_at_seeded_moments(new_agent, busybox, seed, rounds):
    agent, dice = new_agent(ENABLED), random.Random(seed)
    baseline = footprint(agent.state_dir)
    source, digest = prepared(agent, busybox)
    for command in COMMANDS:
        began = time.monotonic()
        with begin(agent, command, source) as client:
            assert client.wait(120) == 0, client.stderr.read()
        took = time.monotonic() - began
        assert assert_whole_or_absent(agent, source, digest) == (command != "fork")
        for part in range(rounds):
            with begin(once_tested(agent), command, source):
                time.sleep(took * (part + dice.random()) / rounds)
                agent.stop(signal.SIGKILL)
            # It goes on with no agent.
            counter = agent.state_dir / f"sandboxes/{source}/rootfs/count"
            before = counter.read_text()
            wait_for(lambda counter=counter, before=before: counter.read_text() != before)
            assert_whole_or_absent(agent.start(), source, digest)
    assert_nothing_leaks(agent, source, baseline)


def test_a_sandbox_goes_on_even_if_what_held_it_still_is_killed_too(new_agent, busybox, tmp_path):
    hang = f'case " $* " in *" checkpoint "*) if test -e {tmp_path}/hang; then touch {tmp_path}/hung; exec sleep 60; fi;; esac'
    agent = new_agent(ENABLED + f'runsc = "{runsc_wrapper(tmp_path / "runsc", hang)}"')
    source, digest = prepared(agent, busybox)
    (tmp_path / "hang").touch()
    with begin(agent, "checkpoint", source):
        wait_for((tmp_path / "hung").exists)
        [holder] = [pid for pid, words in processes_mentioning(source).items() if "hold-still" in words]
        os.kill(holder, signal.SIGKILL)
        agent.stop(signal.SIGKILL)
    (tmp_path / "hang").unlink()
    assert not assert_whole_or_absent(agent.start(), source, digest)


def test_a_fork_that_loses_its_agent_says_so_and_its_label_finds_the_copies(new_agent, busybox, tmp_path):
    hold_one = f'if [[ " $* " == *" restore "* ]] && rm {tmp_path}/hold 2>/dev/null; then sleep 60; fi'
    agent = new_agent(ENABLED + f'runsc = "{runsc_wrapper(tmp_path / "runsc", hold_one)}"')
    source, _ = prepared(agent, busybox)
    (tmp_path / "hold").touch()
    with agent.popen("fork", "-n", "2", "--label", "batch=1", source) as client:
        wait_for(lambda: [one["state"] for one in agent.ps()].count("ACTIVE") == 2)
        agent.stop(signal.SIGKILL)
        assert "If some copies had started" in client.stderr.read()
    copies = agent.start().ok("ps", "-aq", "--filter", "label=batch=1").split()
    assert len(copies) == 2
    agent.ok("rm", "-f", *copies)
    assert [one["id"] for one in agent.ps("--all")] == [source]


@pytest.mark.on_debians_runsc
def test_a_pause_or_its_end_is_seen_through_however_long_gvisor_takes(new_agent, busybox):
    """runsc notes either only after gVisor has answered. Cut off, it leaves gVisor still for good, or to die of a second resume."""

    def with_word(sandbox, word):
        return [pid for pid, words in processes_mentioning(sandbox).items() if word in words]

    agent = new_agent(ENABLED).start()
    writing, stalled, orphaned = sandboxes = [agent.detach(busybox, COUNTER, "--deny-all") for _ in range(3)]
    count(agent, writing)
    agent.ok("pause", stalled, orphaned)
    with contextlib.ExitStack() as stalls:
        disk = agent.state_dir / f"sandboxes/{writing}/writable"
        sh(f"fsfreeze --freeze {disk}; sleep 1")
        stalls.callback(sh, f"fsfreeze --unfreeze {disk}")
        for sandbox in stalled, orphaned:
            stalls.enter_context(frozen(*with_word(sandbox, "runsc-sandbox")))
        clients = [agent.popen("pause", writing), *(agent.popen("unpause", one) for one in sandboxes[1:])]
        wait_for(lambda: with_word(orphaned, "resume"))
        time.sleep(3)
        os.kill(*with_word(orphaned, "hold-still"), signal.SIGKILL)
        # Longer than the agent gives an ordinary program.
        time.sleep(20)
    said = [client.communicate(timeout=60)[1] for client in clients]
    assert said[:2] == ["", ""] and "has ended" in said[2]
    agent.ok("unpause", writing)
    wait_for(lambda: not list(agent.state_dir.glob("sandboxes/*/still")))
    for sandbox in sandboxes:
        agent.ok("commit", sandbox, f"of-{sandbox}")
        assert_counts_on(agent, sandbox)


# The step of runsc before which the disk fills. After `resume`, the snapshot has yet to be sealed and named.
@pytest.mark.parametrize("command", COMMANDS)
def test_the_disk_fills_in_the_middle(new_agent, busybox, small_disk, tmp_path, command):
    steps = {
        "commit": ["pause", "resume"],
        "checkpoint": ["checkpoint", "resume"],
        "fork": ["create", "restore"],
    }[command]
    fill = f"""
        if step=$(cat {tmp_path}/step 2>/dev/null) && [[ " $* " == *" $step "* ]] && rm {tmp_path}/step; then
            if [[ $step == pause ]]; then {RUNSC} "$@" || exit; fi
            cat /dev/zero >{small_disk}/filler 2>/dev/null
            # ext4 keeps some blocks back from one large write.
            while head -c 4096 /dev/zero >>{small_disk}/filler; do sync {small_disk}/filler; done 2>/dev/null
            if [[ $step == pause ]]; then exit; fi
        fi
    """
    config = (
        ENABLED.replace("32Mi", "24Mi")
        + f'runsc = "{runsc_wrapper(tmp_path / "runsc", fill)}"\nsandbox.max_output = "1Mi"'
    )
    agent = new_agent(config, state_dir=small_disk / "state")
    baseline = footprint(agent.state_dir)
    source, digest = prepared(agent, busybox)
    for step in steps:
        (tmp_path / "step").write_text(step)
        with begin(agent, command, source) as client:
            has_failed, said = client.wait(120) != 0, client.stderr.read()
        assert not (tmp_path / "step").exists() and (has_failed or step not in ("pause", "checkpoint")), said
        (small_disk / "filler").unlink()
        wait_for(lambda: agent.run(busybox, "true", "--rm").returncode == 0, 60)
        assert assert_whole_or_absent(agent, source, digest) == (command != "fork" and not has_failed)
        # The source can be paused again, whatever became of runsc's own files.
        agent.ok("commit", source, "new")
        assert assert_whole_or_absent(agent, source, digest)
    assert_nothing_leaks(agent, source, baseline)
