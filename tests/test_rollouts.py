"""Short sandboxes, one after another: a client hears of the end before the clean-up, and loses nothing by that."""

import contextlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support.reflection import Reflected
from support.system import wait_for

SMALL = ["--ephemeral-storage", "12Mi", "--allow-domain", "api.test"]


def wrap(home, program, first):
    """A PATH on which `program` runs the script `first` before it does its work."""
    wrapper = home / program
    wrapper.write_text(f'#!/bin/sh\n{first}\nexec {shutil.which(program)} "$@"\n')
    wrapper.chmod(0o755)
    return f"{home}:{os.environ['PATH']}"


def test_the_end_is_told_before_the_clean_up_and_what_needs_the_room_waits_for_it(
    new_agent, busybox, tmp_path
):
    gate, waiting = tmp_path / "gate", tmp_path / "waiting"
    path = wrap(tmp_path, "nft", f"while test $1 = -f -a -e {gate}; do touch {waiting}; sleep 0.05; done")
    agent = new_agent("capacity.max_sandboxes = 3", PATH=path).start()
    other = agent.detach(busybox, "sleep 600", *SMALL)
    script = "nslookup other.test >/dev/null; echo up; read code; exit $code"
    with contextlib.ExitStack() as stack:

        def client(*arguments):
            return stack.enter_context(agent.popen(*arguments, stdin=subprocess.PIPE))

        kept = client("run", "-i", "--name=kept", *SMALL, busybox, "sh", "-c", script)
        removed = client("run", "-i", "--name=removed", "--rm", *SMALL, busybox, "sh", "-c", script)
        assert [kept.stdout.readline(), removed.stdout.readline()] == ["up\n"] * 2
        homes = [agent.state_dir / "sandboxes" / one["id"] for one in agent.ps() if one["id"] != other]
        # No rules can be removed while a change of another sandbox's is under way.
        gate.touch()
        stack.callback(gate.unlink, missing_ok=True)
        change = client("egress", "set", other, "--allow-domain", "dual.test")
        wait_for(waiting.exists)

        for run, code in [(kept, 3), (removed, 4)]:
            run.communicate(f"{code}\n", timeout=10)
            assert run.returncode == code
        assert [(home / "writable.ext4").exists() for home in homes] == [True, True]
        assert agent.inspect("kept")["exitCode"] == 3 and "no sandbox" in agent.refusal("inspect", "removed")
        assert agent.status()["capacity"]["committed"]["ephemeralStorageBytes"] == 12 << 20
        assert "other.test" in agent.ok("egress", "log", "kept")
        assert "not enough" in agent.refusal("run", "--ephemeral-storage", "900Ti", busybox, "true")

        third = client("run", "--deny-all", busybox, "echo", "admitted")
        with contextlib.suppress(subprocess.TimeoutExpired):
            third.wait(1)
        assert third.returncode is None and len(agent.ps("--all")) == 2
        gate.unlink()
        assert (third.communicate(timeout=30)[0], change.wait(30)) == ("admitted\n", 0)
    wait_for(lambda: sorted(home.exists() for home in homes) == [False, True])
    assert agent.cli("check").returncode == 0 and not any((home / "writable.ext4").exists() for home in homes)


def test_as_many_clients_as_slots_are_never_refused_and_no_tool_is_run_for_each(new_agent, busybox, tmp_path):
    calls = tmp_path / "calls"
    wrap(tmp_path, "nft", f"test $1 = -f && echo nft >>{calls}")
    agent = new_agent(
        "capacity.max_sandboxes = 3", PATH=wrap(tmp_path, "mkfs.ext4", f'echo "$@" >>{calls}')
    ).start()
    agent.output(busybox, "echo first >/file", *SMALL)
    assert agent.latest() in calls.read_text()
    before = calls.read_text()

    def rollout(number):
        return agent.output(
            busybox,
            f"test ! -e /file && echo {number} >/file && wget -qO /dev/null api.test && cat /file",
            *SMALL,
        )

    with ThreadPoolExecutor(3) as clients:
        assert list(map(int, clients.map(rollout, range(18)))) == list(range(18))
    # The image is free as soon as its last run has ended.
    agent.ok("images", "rm", busybox)
    since = calls.read_text().removeprefix(before)
    assert "nft" not in since and not any(one["id"] in since for one in agent.ps("--all"))


def test_a_root_that_is_cut_to_fit_the_disk_is_no_smaller_for_the_one_before(new_agent, busybox, small_disk):
    settings = 'sandbox.max_output = "1Mi"\ncapacity.storage_reserve = "16Mi"'
    agent = new_agent(settings, state_dir=small_disk / "state").start()
    client, runs = Reflected(agent.channel()), []
    environment = client.one(
        "EnvironmentControl/CreateEnvironment", spec={"image": {"ref": busybox}}
    ).environment.id
    resources = {
        "limits": {"ephemeral_storage_bytes": 1 << 30},
        "requests": {"ephemeral_storage_bytes": 8 << 20},
    }
    config = {"argv": ["stat", "-fc", "%b", "/"], "resources": resources}
    for _ in range(5):
        runs.append(client.one("RunControl/CreateRun", environment_id=environment, config=config).run.id)
        agent.ok("wait", runs[-1])
    sizes = [int(agent.ok("logs", run)) for run in runs]
    assert 0.9 * max(sizes) < min(sizes) < (128 << 20) // 4096


def test_read_only_roots_start_side_by_side(agent, busybox):
    with ThreadPoolExecutor(4) as clients:
        outputs = clients.map(
            lambda _: agent.output(busybox, "touch /file || echo refused", "--read-only"), range(40)
        )
        assert set(outputs) == {"refused\n"}
