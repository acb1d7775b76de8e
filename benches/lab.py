"""What every benchmark works with: programs, the agent, images, and taking turns."""

import contextlib
import json
import math
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ASSETS = Path(os.environ["HOLDFAST_ASSETS"])
PEERS = ASSETS / "peers"
NAME, SERVER = "api.test", "198.51.100.10"
STRICT = ("--ephemeral-storage", "256Mi", "--allow-domain", NAME)
Command = Sequence[str | Path]


@dataclass
class Row:
    work: str
    ours: float
    unit: str
    # The most that is wanted or, with `more_is_better`, the least: a ratio if there is a peer.
    # A row with none only compares.
    reach: float | None
    peer: str = ""
    theirs: float = 0
    more_is_better: bool = False

    def markdown(self) -> str:
        def shown(value: float) -> str:
            if math.isinf(value):
                return "it did not start"
            return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

        figure = self.ours / self.theirs if self.peer else self.ours
        if self.reach is None:
            return f"| {self.work} | {shown(self.ours)} | {self.peer}: {shown(self.theirs)} | {figure:.2f}× | | |"
        is_met = figure >= self.reach if self.more_is_better else figure <= self.reach
        bound = ("≥ " if self.more_is_better else "≤ ") + (
            f"{self.reach:g}×" if self.peer else shown(self.reach)
        )
        ratio = "" if math.isinf(figure) else f"{figure:.2f}×"
        against = [f"{self.peer}: {shown(self.theirs)}", ratio] if self.peer else ["", ""]
        return (
            "| "
            + " | ".join([self.work, shown(self.ours), *against, bound, "met" if is_met else "**short**"])
            + " |"
        )


def sh(script: str) -> str:
    return run(["bash", "-ec", script])


def run(command: Command) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)
    if done.returncode != 0:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def peer(program: str) -> list[str | Path]:
    """Debian's packages are unpacked and not installed, since their servers would start."""
    [libraries] = PEERS.glob("usr/lib/*-linux-gnu")
    return ["env", f"LD_LIBRARY_PATH={libraries}", next(PEERS.glob(f"usr/*bin/{program}"))]


def wait_for(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false after {seconds} s")
        time.sleep(0.05)


def succeeds(command: Command) -> bool:
    return subprocess.run(command, capture_output=True, timeout=60).returncode == 0


@contextlib.contextmanager
def serving(command: Command, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    with log.open("ab") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def to_first_output(command: Command, stop: Callable[[], object] | None = None) -> float:
    """Milliseconds until `command` prints its "hello". It is then left to finish, unless there is a way to `stop` it."""
    began = time.perf_counter()
    complaints = subprocess.DEVNULL if stop else None
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=complaints
    ) as process:
        assert process.stdout is not None
        line = process.stdout.readline()
        took = 1000 * (time.perf_counter() - began)
        if stop:
            stop()
        process.stdout.read()
    if line != b"hello\n" or (process.returncode != 0 and not stop):
        raise RuntimeError(f"{command} printed {line!r}, and exited with {process.returncode}")
    return took


def in_turns(rounds: int, contestants: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of each, after a round that is not counted. Each round starts with another."""
    names = list(contestants)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name].append(contestants[name]())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


@dataclass
class Agent:
    binary: Path
    state: Path
    pid: int

    def command(self, *arguments: str | Path) -> list[str | Path]:
        return [self.binary, *arguments]

    def cli(self, *arguments: str | Path) -> str:
        return run(self.command(*arguments)).strip()

    def status(self) -> Any:
        return json.loads(subprocess.run(self.command("status", "--json"), capture_output=True).stdout)

    def stop_all(self) -> None:
        if running := [one["id"] for one in json.loads(self.cli("ps", "--json"))]:
            self.cli("stop", "-t", "0", *running)


@dataclass
class Lab:
    binary: Path
    home: Path

    def __post_init__(self) -> None:
        self.socket = self.home / "agent.sock"
        os.environ["HOLDFAST_SOCKET"] = str(self.socket)
        self.rootfs = self.home / "busybox"
        sh(f"""
            install -D {ASSETS}/busybox/busybox {self.rootfs}/bin/busybox
            mkdir {self.rootfs}/{{tmp,proc,sys,dev,etc}}
            chroot {self.rootfs} /bin/busybox --install -s /bin
        """)
        self.image = self.pack("busybox", self.rootfs)

    def pack(self, name: str, *layers: Path) -> str:
        """An OCI image with a gzip layer for each directory."""
        layout = self.home / f"{name}.oci"
        sh(f"umoci init --layout {layout}; umoci new --image {layout}:latest")
        for layer in layers:
            run(["umoci", "insert", "--image", f"{layout}:latest", layer, "/"])
        return f"oci:{layout}:latest"

    @contextlib.contextmanager
    def agent(self, settings: str = "") -> Iterator[Agent]:
        config, state = self.home / "config.toml", self.home / "state"
        config.write_text(f'state_dir = "{state}"\nnetwork.upstream_dns = "{SERVER}"\n{settings}\n')
        with serving([self.binary, "serve", "--config", config], self.home / "agent.log") as process:
            agent = Agent(self.binary, state, process.pid)
            wait_for(lambda: (now := agent.status())["ready"] and "not tested yet" not in json.dumps(now))
            try:
                yield agent
            finally:
                # Their records would count in the memory of the next agent.
                if left := agent.cli("ps", "-aq").split():
                    agent.cli("rm", "-f", *left)
