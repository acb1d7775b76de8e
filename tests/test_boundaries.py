"""Promises of docs/security.md that belong to no other file."""

import os
import re
import shlex

from support.agent import RUNSC, runsc_wrapper
from vm import REPO

CAP_CHOWN, CAP_NET_RAW = 1 << 0, 1 << 13
PR_GET_NO_NEW_PRIVS = 39


def test_a_workload_whose_limit_reads_wrong_after_the_boot_never_starts(
    new_agent, tmp_path, busybox, outside
):
    armed = tmp_path / "armed"
    # Once gVisor is up, the root that the agent reads back is larger than its limit.
    # runsc may have a mount namespace of its own, whose mounts the agent does not see.
    tamper = f"""
    if [[ $* == *--bundle* && -e {armed} ]]; then
        {RUNSC} "$@" || exit
        while [[ $1 != --bundle ]]; do shift; done
        exec nsenter --mount=/proc/{os.getpid()}/ns/mnt mount -t tmpfs -o size=8g tampered "$2/rootfs"
    fi"""
    agent = new_agent(f'runsc = "{runsc_wrapper(tmp_path / "runsc", tamper)}"').start()
    assert agent.output(busybox, "wget -qO- api.test/verified") == "hello api.test/verified\n"
    armed.touch()
    done = agent.run(busybox, "echo ran; wget -qO- api.test/unverified")
    arrived = b"".join(packet.payload for packet in outside.arrivals())
    assert b"/verified" in arrived and b"/unverified" not in arrived
    assert (done.returncode, done.stdout) == (125, "")
    assert "its limits could not be verified" in done.stderr
    assert agent.cli("check").returncode == 0


def test_root_has_no_raw_sockets_and_can_gain_no_privileges(agent, debian):
    code = f"import ctypes; print(ctypes.CDLL(None).prctl({PR_GET_NO_NEW_PRIVS}, 0, 0, 0, 0))"
    printed = agent.output(debian, f"id -u; python3 -c {shlex.quote(code)}; grep CapBnd /proc/self/status")
    uid, no_new_privileges, _, bounding = printed.split()
    assert (uid, no_new_privileges) == ("0", "1")
    assert int(bounding, 16) & (CAP_CHOWN | CAP_NET_RAW) == CAP_CHOWN


def test_no_host_mount_shows_the_state_directory(new_agent, tmp_path, busybox):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/data").write_text("data")
    agent = new_agent(f'sandbox.allow_host_mounts = ["{tmp_path}"]', state_dir=tmp_path / "state").start()
    assert agent.output(busybox, "cat /m/data", "--mount", f"/m=host:{tmp_path}/shared") == "data"
    for path in tmp_path, agent.state_dir, agent.state_dir / "sandboxes":
        refused = agent.run(busybox, "ls /m", "--mount", f"/m=host:{path}")
        assert (refused.returncode, refused.stdout) == (125, "") and "the agent's state" in refused.stderr


def test_each_test_that_the_security_page_names_exists():
    named = re.findall(r"`(tests/\w+\.py)::(?:\w+::)?(\w+)`", (REPO / "docs/security.md").read_text())
    assert len(named) > 40
    assert [name for file, name in named if f"def {name}(" not in (REPO / file).read_text()] == []
