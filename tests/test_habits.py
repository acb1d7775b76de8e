"""What someone who knows Docker types."""

import json
import time

import pytest

from support.agent import holdfast
from support.system import wait_for


def ids(agent, *arguments):
    done = agent.cli("ps", "-q", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_name_works_wherever_an_id_does_and_is_held_by_one_sandbox(agent, busybox, tmp_path):
    sandbox = agent.detach(busybox, "echo up; sleep 600", "--name", "job-1.a")
    for arguments in [
        ["exec", "job-1.a", "true"],
        ["cp", "job-1.a:/etc/hostname", tmp_path],
        ["logs", "job-1.a"],
        ["egress", "log", "job-1.a"],
        ["stats", "--no-stream", "job-1.a"],
        ["extend", "--timeout", "1h", "job-1.a"],
    ]:
        assert agent.cli(*arguments).returncode == 0, arguments
    assert "is running" in agent.cli("rm", "job-1.a").stderr
    assert agent.cli("stop", "job-1.a").stdout == f"{sandbox}\n"
    done = agent.run(busybox, "true", "--name", "job-1.a")
    assert done.returncode == 125 and f"the sandbox {sandbox} has the name job-1.a" in done.stderr
    assert agent.cli("rm", "job-1.a").stdout == f"{sandbox}\n" and sandbox not in ids(agent, "-a")

    racers = [agent.popen("run", "-d", "--name", "job-1.a", busybox, "sleep", "600") for _ in range(4)]
    assert sorted(racer.communicate() and racer.returncode for racer in racers) == [0, 125, 125, 125]
    assert (
        agent.cli("rm", "-f", "job-1.a").returncode == 0 and agent.cli("inspect", "job-1.a").returncode == 1
    )
    for name in "a:b", "a/b", "", "\x1b[2J", "0123456789ab", "n" * 129:
        assert "the name" in agent.run(busybox, "true", f"--name={name}").stderr


def test_ps_shows_names_and_labels_and_filters_as_docker_does(agent, busybox):
    first = agent.detach(
        busybox, "sleep 600", "--name", "web-1", "-l", "team=a", "--label", "x=\x1b[2J=1", "-u", "7"
    )
    second = agent.detach(busybox, "exit 7", "--name", "web-10", "--label", "team=b", "--label", "bare")
    assert agent.cli("wait", second).stdout == "7\n"
    assert agent.sandbox(first)["labels"] == {"team": "a", "x": "\x1b[2J=1"}
    heading, row = agent.cli("ps", "-f", "name=web").stdout.splitlines()
    assert heading.split()[-2:] == ["NAME", "LABELS"] and row.split()[-2:] == [
        "web-1",
        r"team=a,x=\u{1b}[2J=1",
    ]
    for filters, expected in [
        (["label=team"], [second, first]),
        (["label=team=a"], [first]),
        (["label=team=a", "label=bare"], []),
        (["name=web-1"], [second, first]),
        (["name=^web-1$"], [first]),
        (["name=^web-1$", "name=10"], [second, first]),
        (["name=web", "status=running"], [first]),
        (["exited=7", f"ancestor={busybox}", "reason=exited"], [second]),
        ([f"id={first[:8]}"], [first]),
    ]:
        assert ids(agent, "-a", *(f"--filter={one}" for one in filters)) == expected, filters
    assert second in ids(agent, "-f", "status=exited") and second not in ids(agent)
    assert 'did you mean "label"' in agent.cli("ps", "-f", "lable=a").stderr
    assert agent.inspect(first)["options"] == {"keep-entrypoint": "true", "name": "web-1", "user": "7"}


def test_rm_removes_the_record_whoever_is_watching(agent, busybox):
    before = set(ids(agent, "-a"))
    for _ in range(2):
        done = agent.run(busybox, "echo out; exit 3", "--rm", "--name", "once")
        assert (done.returncode, done.stdout, set(ids(agent, "-a"))) == (3, "out\n", before)
    agent.cli("stop", agent.detach(busybox, "sleep 600", "--rm", "--name", "once"))
    assert set(ids(agent, "-a")) == before
    sandbox = agent.detach(busybox, "sleep 1; exit 4", "--rm")
    assert agent.cli("wait", sandbox).stdout == "4\n"
    wait_for(lambda: not (agent.state_dir / "sandboxes" / sandbox).exists())
    with agent.popen("run", "--rm", busybox, "sh", "-c", "seq 40000; exit 5") as slow_reader:
        time.sleep(6)
        assert (slow_reader.stdout.read().split()[-1], slow_reader.wait(30)) == ("40000", 5)


def test_kill_tail_and_a_detached_command(agent, busybox):
    sandbox = agent.detach(busybox, "trap 'echo signalled' USR1; seq 5; while :; do sleep 0.1; done")
    agent.wait_for_output(sandbox, "5")
    assert [agent.cli("logs", "--tail", n, sandbox).stdout for n in ("2", "0", "all")] == [
        "4\n5\n",
        "",
        "1\n2\n3\n4\n5\n",
    ]
    done = agent.cli("exec", "-d", sandbox, "sh", "-c", "sleep 1; seq 99999; touch /done; sleep 600")
    assert (done.returncode, done.stdout) == (0, "") and agent.cli(
        "exec", "-d", sandbox, "absent"
    ).returncode == 127
    wait_for(lambda: agent.cli("exec", sandbox, "test", "-e", "/done").returncode == 0)
    with agent.popen("logs", "-f", "-n", "1", sandbox) as logs:
        assert logs.stdout.readline() == "5\n"
        assert agent.cli("kill", "-s", "USR1", sandbox).stdout == f"{sandbox}\n"
        assert logs.stdout.readline() == "signalled\n"
        assert agent.cli("kill", sandbox).returncode == 0 and logs.wait(30) == 0
    done = agent.cli("wait", "absent", sandbox)
    assert (done.returncode, done.stdout) == (1, "137\n") and "no sandbox" in done.stderr


def test_the_flags_that_shape_a_container(agent, busybox, tmp_path):
    (tmp_path / "env").write_bytes(
        '\ufeff# note\r\nA="é" \r\nB=file\r\n\r\nHOLDFAST_SOCKET\r\nUNSET\r\n'.encode("utf-16-le")
    )
    script = """echo "$A|$B|${UNSET-unset}|$HOLDFAST_SOCKET"; hostname; echo $HOSTNAME; hostname -i
        grep db /etc/hosts; ip -o link | wc -l"""
    flags = [
        "--env-file",
        tmp_path / "env",
        "-e",
        "B=flag",
        "--hostname",
        "box",
        "--add-host",
        "db.test:192.0.2.7",
    ]
    found = agent.output(busybox, script, *flags, "--network", "none").splitlines()
    assert found == [f'"é" |flag|unset|{agent.socket}', "box", "box", "127.0.0.1", "192.0.2.7 db.test", "1"]
    assert agent.output(busybox, "echo $HOSTNAME", "-e", "HOSTNAME=own", "--network=bridge") == "own\n"
    assert (
        agent.cli("run", busybox, "echo", "--timeout", "5", "--name", "x").stdout == "--timeout 5 --name x\n"
    )
    assert agent.cli("pull", busybox).stdout.startswith("sha256:")
    assert json.loads(agent.cli("inspect", "absent").stdout) == []
    for words, *flags in [
        ("cannot be combined", "--network=none", "--allow-domain=a.test"),
        ("NAME:ADDRESS", "--add-host=db"),
        ("host name", "--hostname=a\nb"),
        ("--cpu: a limit cannot be zero", "--cpus=0"),
        ("cannot read", f"--env-file={tmp_path}/absent"),
        ("over the limit", "--env-file=/dev/zero"),
    ]:
        done = agent.run(busybox, "true", *flags)
        assert done.returncode == 125 and words in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("run -v /a:/b image", "--mount PATH=host:DIR"),
        ("run --volume=/a:/b image", "--mount PATH=host:DIR"),
        ("run -itP image", "holdfast port-forward"),
        ("run --privileged image", "no more privileges"),
        ("run --security-opt no-new-privileges image", "is the default"),
        ("run -h box image false", "--hostname"),
        ("run --init false image", "--init=false"),
        ("kill -9 box", "--signal"),
        ("ps -f name=a|b", "repeat the filter"),
        ("save box", "snapshots export"),
        ("run --network host image", "--allow-domain"),
        ("run --mount type=bind,src=/a,dst=/b image", "PATH=host:DIR"),
        ("run --memory-swap 1g image", "--memory is the one limit"),
        ("ps --format x", "--json"),
        ("rmi image", "holdfast images"),
        ("run --nmae x image", "--name"),
        ("stast", "stats"),
    ],
)
def test_what_holdfast_lacks_has_advice(typed, advice):
    done = holdfast(*typed.split())
    assert done.returncode != 0 and advice in done.stderr and "--host-network" not in done.stderr, done.stderr


def test_no_hint_names_a_hidden_command_or_a_flag_that_weakens_a_sandbox():
    unfit = ["shim", "egressd", "kvm-probe", "hold-cgroup", "withdraw", "write-man-pages"]
    unfit += ["--host-network", "--allow-new-privileges"]
    typos = [word[:-1] for word in unfit] + [
        "--host",
        "--networks",
        "--no-new-privileges",
        "--allow-privileged",
    ]
    for typo in typos:
        for words in [typo], [typo, "run"], ["run", typo, "image"] * typo.startswith("-"), ["help", typo]:
            said = holdfast(*words).stderr
            assert [word for word in unfit if word in said] == [], said
