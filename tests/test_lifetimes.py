"""Timeouts, idle timeouts, and their extension."""

import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
from axern_sdk import AxernClient, Sandbox

from support.sdk import NEWEST, path_of
from support.system import processes_mentioning, wait_for

# It makes a sandbox with an idle timeout, and then either runs commands or sits in one.
CLIENT = """
import sys, time
from axern_sdk import AxernClient, Sandbox
client, labels = AxernClient(sys.argv[1]), {"holdfast/idle-timeout": "4s"}
with Sandbox(client=client, image=sys.argv[2], labels=labels) as sandbox:
    print(sandbox.run_id, flush=True)
    while True:
        sandbox.exec(sys.argv[3])
        time.sleep(0.5)
"""


def ending(agent, sandbox):
    assert agent.cli("wait", sandbox).stdout == "137\n"
    found = agent.sandbox(sandbox)
    return found["reason"], found["diagnostic"]


def test_a_timeout_ends_a_run_with_124_and_spares_one_that_is_done_in_time(agent, busybox):
    assert agent.output(busybox, "echo done", "--timeout", "1m") == "done\n"
    began = time.monotonic()
    done = agent.run(busybox, "trap '' TERM; echo begun; sleep 600", "--timeout", "2")
    assert (done.returncode, done.stdout) == (124, "begun\n") and 2 <= time.monotonic() - began < 20
    assert "TIMEOUT" in done.stderr and "it reached its timeout of 2s" in done.stderr
    assert ending(agent, agent.latest()) == ("TIMEOUT", "EXECUTION_LEASE_EXPIRED")


def test_a_timeout_holds_while_the_agent_is_down_and_an_idle_timeout_waits_for_it(new_agent, busybox):
    def is_alive(sandbox):
        return bool(processes_mentioning(agent.state_dir / "sandboxes" / sandbox))

    agent = new_agent().start()
    idle = agent.detach(busybox, "sleep 600", "--idle-timeout", "6s")
    extended = agent.detach(busybox, "sleep 600", "--timeout", "5s")
    assert agent.cli("extend", "--timeout", "10m", extended).stdout == f"{extended}\n"
    timed = agent.detach(busybox, "sleep 600", "--timeout", "7s")
    agent.shell(idle, "true")
    agent.stop(signal.SIGKILL)
    assert is_alive(timed)
    wait_for(lambda: not is_alive(timed), 20)
    seen_ended = time.time()
    assert is_alive(extended) and is_alive(idle)

    agent.start()
    agent.cli("wait", timed)
    assert 0 <= seen_ended - datetime.fromisoformat(agent.inspect(timed)["endedAt"]).timestamp() < 5
    assert ending(agent, timed)[0] == "TIMEOUT" and ending(agent, idle)[0] == "IDLE_TIMEOUT"
    assert 500 < agent.inspect(extended)["secondsLeft"] < 600
    done = agent.cli("extend", "--timeout", "1m", timed)
    assert done.returncode == 1 and "has ended" in done.stderr
    agent.cli("extend", "--timeout", "1s", extended)
    assert ending(agent, extended)[0] == "TIMEOUT"


def test_a_killed_clients_sandbox_goes_and_a_busy_ones_stays(agent, busybox):
    def client(command):
        arguments = [sys.executable, "-c", CLIENT, f"unix:{agent.socket}", busybox, command]
        process = subprocess.Popen(arguments, env=path_of(NEWEST), stdout=subprocess.PIPE, text=True)
        return process, process.stdout.readline().strip()

    clients = [client(command) for command in ("true", "sleep 600", "true", "sleep 600")]
    try:
        time.sleep(1)
        killed_at = time.monotonic()
        for process, _ in clients[:2]:
            process.kill()
        assert [ending(agent, sandbox)[0] for _, sandbox in clients[:2]] == ["IDLE_TIMEOUT"] * 2
        assert 3 <= time.monotonic() - killed_at < 20
        time.sleep(3)
        assert [agent.sandbox(sandbox)["state"] for _, sandbox in clients[2:]] == ["ACTIVE"] * 2
    finally:
        for process, _ in clients:
            process.kill()
            process.communicate()


def test_the_environment_of_a_sandbox_that_timed_out_goes_later(new_agent, busybox):
    agent = new_agent().start()
    client = AxernClient(f"unix:{agent.socket}")
    left, running, unlimited = (
        Sandbox(client=client, image=busybox, labels=labels).start()
        for labels in ({"holdfast/idle-timeout": "1h"}, {"holdfast/idle-timeout": "1h"}, {})
    )
    agent.cli("extend", "--idle-timeout", "1s", left.run_id)
    agent.cli("kill", unlimited.run_id)
    assert ending(agent, left.run_id)[0] == "IDLE_TIMEOUT" and len(agent.images()[0]["environments"]) == 3
    agent.stop()
    [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    agent.variables = {"LD_PRELOAD": str(library), "FAKETIME": "+11m", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    agent.start()
    kept = {running.environment_id, unlimited.environment_id}
    wait_for(lambda: set(agent.images()[0]["environments"]) == kept)


def test_reading_the_output_is_a_use_and_looking_on_is_not(agent, busybox):
    assert agent.output(busybox, "sleep 4; echo done", "--idle-timeout", "2s") == "done\n"
    sandbox = agent.detach(busybox, "while :; do echo busy; sleep 0.2; done", "--idle-timeout", "1h")
    assert agent.cli("extend", "--idle-timeout", "2s", sandbox).returncode == 0
    with agent.popen("stats", sandbox) as stats:
        wait_for(lambda: agent.inspect(sandbox)["reason"] == "IDLE_TIMEOUT", 20)
        assert stats.wait(20) == 0
    assert "it had no call for its idle timeout of 2s" in agent.cli("exec", sandbox, "true").stderr


def test_the_nodes_defaults_and_ceilings_hold_for_warm_sandboxes_too(new_agent, agent, busybox):
    def limits(agent, *flags):
        found = agent.inspect(agent.detach(busybox, "sleep 600", *flags))
        return found["timeoutSeconds"], found["idleTimeoutSeconds"]

    assert limits(agent) == (None, None)
    settings = '[sandbox]\ndefault_timeout = "1s"\nmax_timeout = "1h"\nmax_idle_timeout = "10m"\n'
    agent = new_agent(f'{settings}[warm_pool]\nsize = 1\nimage = "{busybox}"').start()
    wait_for(lambda: agent.status()["warmPool"]["ready"])
    time.sleep(1.5)
    assert agent.run(busybox, "sleep 600").returncode == 124 and agent.status()["warmPool"]["claims"] == 1
    assert limits(agent, "--timeout", "1h", "--name", "long") == (3600, 600)
    for arguments, setting in [
        (["run", "--timeout", "2h", busybox, "true"], "max_timeout"),
        (["run", "--timeout", "0", busybox, "true"], "max_timeout"),
        (["run", "--idle-timeout", "11m", busybox, "true"], "max_idle_timeout"),
        (["extend", "--timeout", "1h", "long"], "max_timeout"),
        (["extend", "--idle-timeout", "0", "long"], "max_idle_timeout"),
    ]:
        done = agent.cli(*arguments)
        assert done.returncode != 0 and f"which is sandbox.{setting}" in done.stderr, done.stderr


@pytest.mark.parametrize("time", ["soon", "5ms", "-1", "1e99"])
def test_a_bad_time_is_refused(agent, busybox, time):
    done = agent.run(busybox, "true", f"--timeout={time}")
    assert done.returncode == 125 and "--timeout" in done.stderr and "must be" in done.stderr
