"""`run`, `ps`, `logs` and `stop`, admission, and sandboxes without their agent."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.images import entry, layer, oci_image
from support.system import assert_returns_to, footprint, processes_mentioning, sh, wait_for

FORKS = """
import os, time
try:
    for count in range(5000):
        if os.fork() == 0:
            time.sleep(60)
except BlockingIOError:
    print(count)
"""


def ending(agent, sandbox_id):
    wait_for(lambda: agent.sandbox(sandbox_id)["state"] == "STOPPED")
    sandbox = agent.sandbox(sandbox_id)
    return sandbox["exitCode"], sandbox["diagnostic"]


def test_the_workload_runs_in_gvisor_and_its_streams_and_code_come_back(agent, debian):
    done = agent.run(debian, "dmesg | head -1; echo $0 >/dev/stderr; exit 7")
    assert (done.returncode, done.stderr) == (7, "sh\n") and "gVisor" in done.stdout
    assert agent.run(debian, "kill -SEGV $$").returncode == 128 + signal.SIGSEGV


def test_binary_output_arrives_whole(agent, debian):
    done = agent.cli(
        "run",
        debian,
        "python3",
        "-c",
        "import sys; sys.stdout.buffer.write(bytes(range(256)) * 40000)",
        text=False,
    )
    assert done.stdout == bytes(range(256)) * 40000


def test_one_large_write_is_not_cut_short_and_a_background_writer_does_not_hold_the_end_up(agent, debian):
    script = "sleep 600 & python3 -c 'import os; os.write(2, b\"%d\" % os.write(1, bytes(5000000)))'"
    done = agent.run(debian, script)
    assert (done.returncode, len(done.stdout), done.stderr) == (0, 5000000, "5000000")


def test_the_images_defaults_and_the_flags_that_replace_them(agent, tmp_path, busybox_layer):
    accounts = layer(
        entry("etc/passwd", b"app:x:1000:100::/home/app:/bin/sh\n"), entry("etc/group", b"staff:x:50:app\n")
    )
    script = "echo $0 $(id -u) $(id -G) $PWD $HOME $A $B >/dev/stdout"
    config = {
        "Entrypoint": ["sh", "-c", script],
        "Cmd": ["cmd"],
        "User": "app",
        "WorkingDir": "/srv",
        "Env": ["A=1", "B=2"],
    }
    image = oci_image(tmp_path, [busybox_layer, accounts], **config)
    assert agent.cli("run", image).stdout == "cmd 1000 100 50 /srv /home/app 1 2\n"
    assert (
        agent.cli("run", "-u", "7:8", "-w", "/new", "-e", "B=x=y", image, "--", "--arg").stdout
        == "--arg 7 8 /new / 1 x=y\n"
    )
    assert agent.cli("run", "--entrypoint", "echo", image, "plain").stdout == "plain\n"


@pytest.mark.parametrize(
    ("flags", "command", "words"),
    [
        ([], ["absent"], "no such program"),
        (["-d"], ["absent"], "no such program"),
        (["-u", "nobody-here"], ["true"], "no user"),
        ([], ["/etc/hosts"], "Permission denied"),
        ([], [], "there is no command"),
    ],
)
def test_a_workload_that_cannot_start_gives_125(agent, busybox, flags, command, words):
    done = agent.cli("run", *flags, busybox, *command)
    assert (done.returncode, done.stdout) == (125, "") and words in done.stderr


def test_detach_list_follow_and_stop(agent, busybox):
    sandbox = agent.detach(busybox, "trap 'echo bye; exit 3' TERM; echo hi; sleep 600 & wait")
    assert agent.sandbox(sandbox)["state"] == "ACTIVE" and sandbox in agent.cli("ps").stdout
    with agent.popen("logs", "-f", sandbox[:8]) as follower:
        assert follower.stdout.readline() == "hi\n"
        assert agent.cli("stop", sandbox[:8]).stdout == f"{sandbox}\n"
        assert follower.stdout.read() == "bye\n"
    assert ending(agent, sandbox) == (3, "OPERATOR_FORCE_TERMINATED")
    assert sandbox not in agent.cli("ps").stdout and agent.cli("logs", sandbox).stdout == "hi\nbye\n"
    assert agent.cli("stop", sandbox).returncode == 0
    unknown = agent.cli("stop", "zzz")
    assert unknown.returncode == 1 and 'no sandbox "zzz"' in unknown.stderr


def test_a_workload_that_ignores_sigterm_is_killed_and_run_says_so(agent, busybox):
    with agent.popen("run", busybox, "sh", "-c", "trap '' TERM; hostname; sleep 600") as run:
        agent.cli("stop", "-t", "1", run.stdout.readline().strip())
        assert run.wait(30) == 137 and "OPERATOR_FORCE_TERMINATED" in run.stderr.read()


def test_a_grace_period_goes_on_across_a_restart_and_still_ends(new_agent, busybox):
    agent = new_agent().start()
    saves = "trap 'echo saving; until test -e /go; do sleep 0.1; done; echo saved; exit 0' TERM"
    patient, deaf = (
        agent.detach(busybox, f"{trap}; echo up; while :; do sleep 0.1; done")
        for trap in (saves, "trap 'echo saving' TERM")
    )

    def both_printed(text):
        return all(agent.cli("logs", one).stdout == text for one in (patient, deaf))

    wait_for(lambda: both_printed("up\n"))
    began = time.monotonic()
    with agent.popen("stop", "-t", "300", patient), agent.popen("stop", "-t", "8", deaf):
        wait_for(lambda: both_printed("up\nsaving\n"))
        agent.stop(signal.SIGKILL)
    agent.start()
    agent.cli("exec", patient, "touch", "/go")
    wait_for(lambda: agent.sandbox(deaf)["state"] == "STOPPED", 30)
    assert time.monotonic() - began > 8 and ending(agent, deaf) == (137, "OPERATOR_FORCE_TERMINATED")
    wait_for(lambda: agent.ps() == [])
    assert ending(agent, patient) == (0, "OPERATOR_FORCE_TERMINATED")
    assert agent.cli("logs", patient).stdout == "up\nsaving\nsaved\n"


def test_ctrl_c_goes_to_the_workload_and_a_second_one_kills_it(agent, busybox):
    with agent.popen(
        "run", busybox, "sh", "-c", "trap 'echo caught' INT; echo up; while :; do sleep 0.1; done"
    ) as run:
        assert run.stdout.readline() == "up\n"
        run.send_signal(signal.SIGINT)
        assert run.stdout.readline() == "caught\n"
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 137


def test_one_signal_sent_to_both_the_process_and_its_group_leaves_time_to_finish(agent, busybox):
    script = "trap 'sleep 1; echo done; exit 3' TERM; echo up; sleep 100 & wait"
    with agent.popen("run", busybox, "sh", "-c", script, start_new_session=True) as run:
        assert run.stdout.readline() == "up\n"
        run.terminate()
        time.sleep(0.01)
        os.killpg(run.pid, signal.SIGTERM)
        assert (run.wait(30), run.stdout.read()) == (3, "done\n")


def test_an_attached_run_waits_for_a_slow_reader_and_can_still_be_stopped(new_agent, busybox):
    agent = new_agent('sandbox.max_output = "1Mi"').start()
    with agent.popen("run", busybox, "seq", "3000000") as run:
        wait_for(lambda: [one["state"] for one in agent.ps()] == ["ACTIVE"])
        time.sleep(2)
        assert agent.ps()[0]["state"] == "ACTIVE"
        assert (run.stdout.read() == sh("seq 3000000"), run.wait(30), run.stderr.read()) == (True, 0, "")
    with agent.popen("run", busybox, "yes") as run:
        run.stdout.readline()
        time.sleep(1)
        assert agent.cli("stop", "-t", "0", agent.latest(), timeout=10).returncode == 0
        assert (run.communicate(timeout=30)[1].count("output was cut"), run.returncode) == (0, 137)


def test_a_limit_behind_the_command_is_refused_unless_it_is_marked_as_the_commands(agent, busybox):
    for flag in ("--deny-all", "--memory=1Gi"):
        stray = agent.cli("run", busybox, "echo", flag)
        assert (stray.returncode, stray.stdout) == (125, "") and "comes after the command" in stray.stderr
        assert agent.cli("run", "--rm", busybox, "--", "echo", flag).stdout == f"{flag}\n"


def test_a_closed_pipe_ends_the_sandbox(agent, busybox):
    with agent.popen("run", busybox, "sh", "-c", "while hostname; do sleep 0.05; done") as run:
        sandbox = run.stdout.readline().strip()
        run.stdout.close()
        assert (run.wait(30), run.stderr.read()) == (141, "")
    assert agent.sandbox(sandbox)["state"] == "STOPPED"


def test_text_from_users_stays_text(agent, busybox):
    assert agent.cli("run", busybox, "\x1b[2J$(id)\n").stderr.count("\n") == 1
    assert "\x1b" not in agent.cli("ps", "--all").stdout + agent.log.read_text()


def test_a_killed_shim_takes_its_sandbox_along(agent, busybox):
    sandbox = agent.detach(busybox, "sleep 600")
    [shim] = [pid for pid, arguments in processes_mentioning(sandbox).items() if arguments[1] == "shim"]
    os.kill(shim, signal.SIGKILL)
    assert ending(agent, sandbox) == (None, "PROCESS_EXITED") and processes_mentioning(sandbox) == {}


def test_the_default_limit_on_processes(new_agent, debian):
    agent = new_agent("[sandbox]\ndefault_pids_limit = 40").start()
    assert 30 <= int(agent.cli("run", debian, "python3", "-c", FORKS).stdout) < 40


def test_output_is_bounded_and_marked_and_ended_sandboxes_are_forgotten(new_agent, busybox):
    agent = new_agent('[sandbox]\nmax_output = "1Mi"\n[retention]\ntime = "5s"').start()
    sandbox = agent.detach(busybox, "seq 1000000")
    assert ending(agent, sandbox) == (0, None)
    logs = agent.cli("logs", sandbox)
    assert (
        logs.stdout.startswith("1\n2\n")
        and logs.stdout.endswith("\n1000000\n")
        and len(logs.stdout) <= 1 << 20
    )
    assert logs.stderr.count("output was cut") == 1
    wait_for(lambda: agent.ps("--all") == [])
    assert not any((agent.state_dir / "sandboxes").iterdir())


def test_capacity_is_never_exceeded_and_a_refusal_names_what_is_short(new_agent, busybox):
    total = int(sh("grep MemTotal /proc/meminfo").split()[1]) << 10
    agent = new_agent(f"[sandbox]\ndefault_memory_request = {total * 2 // 7}").start()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: agent.run(busybox, "sleep 600", "-d"), range(6)))
    assert sorted(done.returncode for done in results) == [0, 0, 0, 125, 125, 125]
    assert all("not enough memory" in done.stderr for done in results if done.returncode)
    assert len(agent.ps("--all")) == len(list((agent.state_dir / "sandboxes").iterdir())) == 3
    agent.cli("stop", "-t", "0", agent.ps()[0]["id"])
    assert "not enough ephemeral storage" in agent.run(busybox, "true", "--ephemeral-storage", "1Pi").stderr
    assert agent.output(busybox, "echo ran") == "ran\n"


@pytest.mark.alone
def test_many_at_once_and_then_the_host_is_as_it_was(new_agent, busybox, tmp_path):
    agent = new_agent(state_dir=tmp_path / ("a long, odd: path " * 8).strip())
    before = footprint(tmp_path)
    agent.start()
    with ThreadPoolExecutor(12) as pool:
        outputs = pool.map(
            lambda n: agent.output(busybox, f"wget -qO- api.test/{n}", "--allow-domain", "api.test"),
            range(24),
        )
        assert list(outputs) == [f"hello api.test/{n}\n" for n in range(24)]
    agent.close()
    assert_returns_to(before, tmp_path)
    assert not agent.socket.exists() and not [name for name in os.listdir("/run") if name.startswith("runsc")]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_sandboxes_and_their_policies_outlive_the_agent(new_agent, outside, busybox, how):
    agent = new_agent()
    before = footprint(agent.state_dir)
    agent.start()
    loop = "for i in $(seq 900); do wget -qO- api.test/; wget -qO- api.test:7001/; sleep 0.1; done"
    stays = agent.detach(busybox, loop, "--allow-domain", "api.test")
    ends = agent.detach(busybox, "sleep 2; echo meanwhile; exit 9")
    agent.stop(how)
    outside.arrivals()
    wait_for(lambda: not processes_mentioning(ends))
    time.sleep(0.5)
    assert {packet.port for packet in outside.arrivals()} == {80}

    agent.start()
    assert ending(agent, ends) == (9, "PROCESS_EXITED") and agent.cli("logs", ends).stdout == "meanwhile\n"
    assert agent.sandbox(stays)["state"] == "ACTIVE"
    outside.arrivals()
    time.sleep(1)
    assert {packet.port for packet in outside.arrivals()} == {80}
    agent.close()
    assert_returns_to(before, agent.state_dir)


@pytest.mark.parametrize("reached", ["writable.ext4", "netns", "sandbox.pid"])
def test_an_agent_killed_in_the_middle_of_a_start_leaves_nothing_behind(new_agent, busybox, reached):
    agent = new_agent()
    before = footprint(agent.state_dir)
    agent.start().output(busybox, "true")
    agent.catch_up()
    with agent.popen("run", busybox, "sleep", "600"):
        deadline = time.monotonic() + 30
        while not list(agent.state_dir.glob(f"sandboxes/*/{reached}")) and time.monotonic() < deadline:
            pass
        agent.stop(signal.SIGKILL)
    assert len(agent.start().ps("--all")) == 2
    agent.close()
    assert_returns_to(before, agent.state_dir)


def test_a_second_agent_on_the_same_state_gives_up(agent):
    done = agent.cli("serve", "--config", agent.config)
    assert done.returncode == 1 and f"another agent is using {agent.state_dir}" in done.stderr
    assert agent.status()["ready"]
