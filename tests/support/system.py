"""Small helpers for commands, waiting, and what the kernel holds."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

HAS_CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()


def sh(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{script}\n{done.stderr}"
    return done.stdout


def wait_for(condition, seconds=30, describe=lambda: ""):
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"still not so after {seconds} s\n{describe()}"
        # A condition that starts a program is asked less often, or the waiting lanes would take the cores.
        time.sleep(min(max(0.05, 5 * (now - asked)), 0.3))


@contextlib.contextmanager
def frozen(pid):
    """A signal is only a request, so the block begins once every thread has stopped."""

    def has_stopped():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return all("\nState:\tT" in one.read_text() for one in Path(f"/proc/{pid}").glob("task/*/status"))

    handle = os.pidfd_open(pid)
    signal.pidfd_send_signal(handle, signal.SIGSTOP)
    try:
        wait_for(has_stopped)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGCONT)
        os.close(handle)


def processes_mentioning(path):
    """Command lines by process id."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            arguments = (entry / "cmdline").read_bytes().decode(errors="replace").split("\0")
        except OSError:
            continue
        if any(str(path) in argument for argument in arguments) and int(entry.name) != os.getpid():
            found[int(entry.name)] = arguments
    return found


def footprint(state_dir):
    """All that an agent with this state directory could leave on the host."""
    loops = []
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            loops.append(path.read_text())
    return {
        "mounts": [
            line for line in Path("/proc/self/mounts").read_text().splitlines() if str(state_dir) in line
        ],
        "loop devices": [file for file in loops if str(state_dir) in file],
        "processes": list(processes_mentioning(state_dir).values()),
        "links": sorted(link["ifname"] for link in json.loads(sh("ip -j link"))),
        "tables": sorted(sh("nft list tables").splitlines()),
        "forwarding": sh(
            "grep -r . /proc/sys/net/ipv[46]/conf/*/forwarding /proc/sys/net/ipv6/conf/*/accept_ra"
        ),
        "cgroups": sorted(path.name for path in Path("/sys/fs/cgroup").glob("holdfast-*")),
    }


def assert_returns_to(baseline, state_dir):
    """The kernel frees loop devices and namespaces a moment after their last use."""

    def is_back():
        # Cgroups have no namespace here, so those of a suite that runs beside this one may have gone.
        now = footprint(state_dir)
        return now == baseline | {"cgroups": [name for name in baseline["cgroups"] if name in now["cgroups"]]}

    wait_for(is_back, 10, lambda: f"{footprint(state_dir)}\nwas\n{baseline}")
