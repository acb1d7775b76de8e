"""runsc with nothing around it, and under containerd."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab import PEERS, Command, Lab, peer, run, serving, sh, succeeds, to_first_output, wait_for

NETNS = "/run/netns/bare"


class Runsc:
    """With its defaults, but for cgroups: the host's may be v1, which is left alone."""

    def __init__(self, lab: Lab, rootfs: Path) -> None:
        self._home, self._rootfs = lab.home / "bare", rootfs
        self._home.mkdir(exist_ok=True)
        self._runsc: list[str | Path] = ["runsc", f"--root={self._home}/state", "--ignore-cgroups"]

    def _bundle(self, arguments: Sequence[str], netns: str | None = None) -> Command:
        network = {"type": "network"} | ({"path": netns} if netns else {})
        spec = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self._rootfs)},
            "process": {"args": arguments, "cwd": "/", "env": ["PATH=/bin"], "user": {"uid": 0, "gid": 0}},
            "linux": {"namespaces": [network, *({"type": kind} for kind in ("pid", "ipc", "uts", "mount"))]},
        }
        (self._home / "config.json").write_text(json.dumps(spec))
        return ["--bundle", self._home, "bare"]

    def run(self, *arguments: str, netns: str | None = None) -> Command:
        network = "sandbox" if netns else "none"
        return [*self._runsc, f"--network={network}", "run", *self._bundle(arguments, netns)]

    def start_with_a_network(self, *arguments: str) -> float:
        """Milliseconds to the first output. The bundle and the namespace are made beforehand."""
        sh("""
            ip netns add bare
            ip link add bare up type veth peer eth0 netns bare
            ip -n bare address add 192.0.2.2/24 dev eth0
            ip -n bare link set eth0 up
            ip -n bare link set lo up
            ip -n bare route add default via 192.0.2.1
        """)
        create = [*self._runsc, "create", *self._bundle(arguments, NETNS)]
        # Debian's builds take any namespace with this directory for the host's. The shell waits with it hidden.
        hidden = 'mount -t tmpfs none /proc/sys/net; echo; read; exec "$@"'
        start = ["unshare", "--mount", "bash", "-c", hidden, "start", *self._runsc, "start", "bare"]
        with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as starter:
            assert starter.stdin is not None and starter.stdout is not None
            starter.stdout.readline()
            began = time.perf_counter()
            with subprocess.Popen(create, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as creator:
                assert creator.stdout is not None
                creator.wait()
                starter.stdin.close()
                line = creator.stdout.readline()
                took = 1000 * (time.perf_counter() - began)
        run([*self._runsc, "delete", "--force", "bare"])
        sh("ip link delete bare; ip netns delete bare")
        if line != b"hello\n":
            raise RuntimeError(f"runsc printed {line!r}")
        return took

    def checkpoint(self, *arguments: str) -> None:
        """Of a program that has printed its "hello"."""
        flags = ["--compression=none", f"--image-path={self._home}/checkpoint"]
        to_first_output(
            self.run(*arguments), lambda: run([*self._runsc, "--network=none", "checkpoint", *flags, "bare"])
        )
        run([*self._runsc, "delete", "--force", "bare"])

    def restore(self) -> float:
        """Milliseconds to the first output, with no network."""
        flags: Command = [f"--image-path={self._home}/checkpoint", "--bundle", self._home, "bare"]
        took = to_first_output(
            [*self._runsc, "--network=none", "restore", *flags],
            lambda: run([*self._runsc, "kill", "bare", "KILL"]),
        )
        run([*self._runsc, "delete", "--force", "bare"])
        return took

    @contextlib.contextmanager
    def running(self) -> Iterator[Command]:
        """Yields the start of a command that runs a program in it."""
        with serving(self.run("sleep", "3600"), self._home / "log") as process:
            prefix: Command = [*self._runsc, "exec", "bare"]
            wait_for(lambda: succeeds([*prefix, "true"]))
            try:
                yield prefix
            finally:
                run([*self._runsc, "kill", "bare", "KILL"])
                process.wait(60)


class Containerd:
    def __init__(self, lab: Lab) -> None:
        self._home, self._rootfs, self._names = lab.home / "containerd", lab.rootfs, itertools.count()
        self._home.mkdir()
        self._wrapper = self._home / "runsc"
        self._wrapper.write_text(
            f'#!/bin/sh\nexec {shutil.which("runsc")} --ignore-cgroups --network=none "$@"\n'
        )
        self._wrapper.chmod(0o755)
        self._ctr = [*peer("ctr"), f"--address={self._home}/sock"]

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        config = self._home / "config.toml"
        config.write_text(f"""
            version = 2
            root = "{self._home}/root"
            state = "{self._home}/state"
            disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
            grpc.address = "{self._home}/sock"
        """)
        path = f"PATH={PEERS}/usr/bin:{os.environ['PATH']}"
        with serving(["env", path, *peer("containerd"), "--config", config], self._home / "log"):
            wait_for(lambda: succeeds([*self._ctr, "version"]))
            yield

    def start(self, *arguments: str) -> float:
        """With no network, and a root that is unpacked already."""
        flags: Command = ["--rm", "--cgroup=", f"--runc-binary={self._wrapper}", "--rootfs", self._rootfs]
        return to_first_output([*self._ctr, "run", *flags, f"c{next(self._names)}", *arguments])
