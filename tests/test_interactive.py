"""`exec`, `run -it`, `cp` and secrets, as someone at a terminal uses them."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import time
import uuid
from pathlib import Path

import pytest

from support.system import sh, wait_for


@pytest.fixture
def sandbox(agent, busybox):
    started = agent.detach(busybox, "sleep 600")
    yield started
    agent.cli("stop", "-t", "0", started)


class Terminal:
    def __init__(self, agent, *arguments):
        self.master, self.slave = os.openpty()
        self.resize(30, 100)
        self.modes = termios.tcgetattr(self.slave)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        self.process = agent.popen(
            *arguments,
            **streams,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys, expected):
        os.write(self.master, keys.encode())
        seen = b""
        while expected.encode() not in seen:
            assert select.select([self.master], [], [], 15)[0], seen
            seen += os.read(self.master, 4096)


@pytest.mark.parametrize("command", ["exec", "run"])
def test_a_shell_on_a_terminal(agent, sandbox, busybox, command):
    terminal = Terminal(agent, command, "-it", sandbox if command == "exec" else busybox, "sh")
    terminal.type("", "# ")
    terminal.type("stty size\r", "30 100\r\n")
    terminal.resize(40, 120)
    time.sleep(0.5)
    terminal.type("stty size\r", "40 120\r\n")
    terminal.type("sh -c 'echo s$((2+2)); exec sleep 600'\r", "s4")
    terminal.type("\x03", "# ")
    terminal.type("echo code $?\r", "code 130")
    terminal.type("exit 7\r", "")
    assert terminal.process.wait(20) == 7 and termios.tcgetattr(terminal.slave) == terminal.modes


@pytest.mark.parametrize("command", ["exec", "run"])
def test_input_through_a_pipe(agent, sandbox, busybox, command):
    where, data = sandbox if command == "exec" else busybox, os.urandom(20 << 20)
    assert agent.cli(command, "-i", where, "cat", input=data, stdin=None, text=False).stdout == data
    assert agent.cli(command, where, "cat", input="ignored", stdin=None).stdout == ""
    assert agent.cli(command, "-t", where, "sh", "-c", "test -t 1 && stty size").stdout.split() == [
        "24",
        "80",
    ]
    refused = agent.cli(command, "-it", where, "cat")
    assert refused.returncode == 125 and "not a terminal" in refused.stderr
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        assert agent.cli(command, "-i", where, "head", "-1", stdin=endless.stdout).stdout == "y\n"


def test_execs_flags_and_exit_codes(agent, sandbox):
    done = agent.cli(
        "exec",
        "-e",
        "A=1",
        "-w",
        "/tmp",
        "-u",
        "7",
        sandbox[:6],
        "--",
        "sh",
        "-c",
        "echo $A $PWD $(id -u); echo e >&2; exit 9",
    )
    assert (done.returncode, done.stdout, done.stderr) == (9, "1 /tmp 7\n", "e\n")
    attempts = [
        [sandbox, "absent"],
        [sandbox, "/etc/hosts"],
        ["ffff", "true"],
        [sandbox],
        ["--timeout", "1", sandbox, "sleep", "9"],
    ]
    assert [agent.cli("exec", *words).returncode for words in attempts] == [127, 126, 125, 125, 124]


@pytest.mark.parametrize("user", ["0", "7"])
def test_a_missing_interpreter_is_told_from_a_missing_program(agent, sandbox, user):
    scripts = "echo '#!/absent' >orphan; printf '#!/bin/sh\\necho ran' >sound; chmod +x orphan sound"
    assert agent.cli("exec", "-w", "/bin", sandbox, "sh", "-c", scripts).returncode == 0
    for form in ("{}", "/bin/{}", "./{}"):
        sound, orphan, absent = (
            agent.cli("exec", "-u", user, "-w", "/bin", sandbox, form.format(name))
            for name in ("sound", "orphan", "absent")
        )
        assert (sound.returncode, sound.stdout) == (0, "ran\n")
        assert orphan.returncode == 127 and "interpreter" in orphan.stderr
        assert absent.returncode == 127 and "no such program" in absent.stderr


def test_ctrl_c_and_a_closed_pipe(agent, sandbox):
    def is_clean():
        return "601" not in agent.cli("exec", sandbox, "ps").stdout

    with agent.popen("exec", sandbox, "sh", "-c", "echo up; sleep 601") as command:
        command.stdout.readline()
        command.send_signal(signal.SIGINT)
        assert command.wait(10) == 130
    with agent.popen(
        "exec", sandbox, "sh", "-c", "trap 'echo caught' INT; echo up; while :; do sleep 601; done"
    ) as command:
        command.stdout.readline()
        time.sleep(0.2)
        command.send_signal(signal.SIGINT)
        assert command.stdout.readline() == "caught\n"
        command.send_signal(signal.SIGINT)
        assert command.wait(10) == 130
    with agent.popen("exec", sandbox, "yes", "601") as command:
        command.stdout.readline()
        command.stdout.close()
        assert (command.wait(10), command.stderr.read()) == (141, "")
    wait_for(is_clean, 5)
    with agent.popen("logs", "-f", sandbox) as logs:
        time.sleep(0.3)
        logs.send_signal(signal.SIGINT)
    assert agent.sandbox(sandbox)["state"] == "ACTIVE"


def test_cp_follows_dockers_rules_both_ways(agent, sandbox, tmp_path):
    sh(
        f"cd {tmp_path}; mkdir -p tree/sub out; echo a >tree/sub/a; install -m 750 /bin/true tree/tool;"
        "ln -s sub/a tree/link; echo f >a:b"
    )

    def cp(*paths, **options):
        done = agent.cli("cp", *paths, cwd=tmp_path, **options)
        assert (done.returncode, len(done.stderr)) == (0, 0), done.stderr
        return done.stdout

    agent.cli("exec", sandbox, "mkdir", "/in")
    for source, destination in [
        ("tree", "/in/new"),
        ("tree", "/in"),
        ("tree/sub/.", "/in"),
        ("./a:b", "/in/named"),
        ("./a:b", "in/"),
    ]:
        cp(source, f"{sandbox}:{destination}")
    listing = agent.cli(
        "exec", "-w", "/in", sandbox, "sh", "-c", "ls; cat new/link a named; stat -c %a tree/tool"
    ).stdout
    assert listing.split() == ["a", "a:b", "named", "new", "tree", "a", "a", "f", "750"]

    for source, destination in [
        ("/in/new", "back"),
        ("/in/tree", "out"),
        ("/in/new/sub/.", "out"),
        ("/in/named", "one"),
        ("/in/named", "out"),
    ]:
        cp(f"{sandbox}:{source}", destination)
    sh(
        f"cd {tmp_path}; diff -r --no-dereference tree back; diff -r tree out/tree; cmp one a:b;"
        "cmp out/named a:b; cmp out/a tree/sub/a; test -x back/tool"
    )
    cp("-", f"{sandbox}:/in/piped", input=cp(f"{sandbox}:/in/new", "-", text=False), stdin=None, text=False)
    assert agent.cli("exec", sandbox, "readlink", "/in/piped/new/link").stdout == "sub/a\n"

    for words, *paths in [
        ("exactly one", "a", "b"),
        ("cannot read absent", "absent", f"{sandbox}:/"),
        ("No such file", f"{sandbox}:/absent", "x"),
        ("no directory", "./a:b", f"{sandbox}:/absent/"),
        ("no sandbox", "tree", "ffff:/"),
    ]:
        done = agent.cli("cp", *paths, cwd=tmp_path)
        assert done.returncode == 1 and words in done.stderr, done.stderr
    assert not (tmp_path / "x").exists()


def test_what_is_copied_out_cannot_reach_beyond_its_directory(agent, sandbox, tmp_path):
    (tmp_path / "victim").mkdir()
    (tmp_path / "victim/file").write_text("untouched")
    links = f"ln -s {tmp_path}/victim /first/dir; ln -s {tmp_path}/victim/file /first/file"
    agent.cli(
        "exec",
        sandbox,
        "sh",
        "-c",
        f"mkdir -p /first /second /third/dir; {links}; echo x | tee /second/file /third/dir/file; chmod 6777 /second/file",
    )
    codes = [
        agent.cli("cp", f"{sandbox}:/{name}/.", tmp_path / "out").returncode
        for name in ("first", "second", "third")
    ]
    assert codes == [0, 0, 1] and (tmp_path / "victim/file").read_text() == "untouched"
    assert (tmp_path / "out/file").lstat().st_mode == 0o100777


def test_a_secret_reaches_the_sandbox_and_no_database_log_process_list_or_disk(new_agent, busybox, tmp_path):
    agent, (variable, from_file, content, plain) = (
        new_agent('log_level = "trace"').start(),
        (uuid.uuid4().hex for _ in range(4)),
    )
    (tmp_path / "token").write_text(from_file + "\r\n")
    (tmp_path / "key").write_bytes(content.encode() + b"\0\xff")
    flags = [
        "--secret-env",
        "A",
        "--secret-env",
        f"B=@{tmp_path}/token",
        "--secret-file",
        tmp_path / "key",
        "--secret-file",
        f"{tmp_path}/key:/etc/app/key",
    ]
    agent.env["A"] = variable
    sandboxes = [
        agent.detach(busybox, "sleep 600", *flags, "-e", f"C={plain}", *more)
        for more in (["-u", "7"], ["--read-only"])
    ]
    del agent.env["A"]
    agent.stop(signal.SIGKILL)
    agent.start()
    for sandbox in sandboxes:
        seen = agent.cli(
            "exec",
            sandbox,
            "sh",
            "-c",
            "echo $A $B; cat /run/secrets/key /etc/app/key; stat -Lc %a /etc/app/key; sync",
            text=False,
        ).stdout
        assert seen == f"{variable} {from_file}\n".encode() + (content.encode() + b"\0\xff") * 2 + b"400\n"
    assert "Permission denied" in agent.cli("exec", "-u", "8", sandboxes[0], "cat", "/run/secrets/key").stderr

    def holders(text):
        lists = " ".join(
            map(str, [*Path("/proc").glob("[0-9]*/cmdline"), *Path("/proc").glob("[0-9]*/environ")])
        )
        (tmp_path / "pattern").write_text(text)
        found = sh(
            f"sync; grep -rlsaF -f {tmp_path}/pattern -D skip {agent.state_dir} {agent.log} {lists} || :"
        ).split()
        return found + ["ps"] * (text in agent.cli("ps", "--json").stdout)

    assert holders(plain) and [holders(secret) for secret in (variable, from_file, content)] == [[], [], []]
    for flag, words in [
        (f"A={variable}", "is no secret"),
        ("UNSET", "is not set here"),
        (f"A=@{tmp_path}/key", "not UTF-8"),
    ]:
        refused = agent.run(busybox, "true", "--secret-env", flag)
        assert refused.returncode == 125 and words in refused.stderr and variable not in refused.stderr
