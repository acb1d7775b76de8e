"""What the agent costs when it is idle, and with many sandboxes."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import NAME, Agent, Lab, Row, to_first_output, wait_for
from starts import HELLO, typical_start

CROWD = 199
IDLE_SECONDS = 60
# The most that the agent keeps for long.
RECORDS = 1000
SMALL = ("--ephemeral-storage", "16Mi", "--allow-domain", NAME)


def own_processes(agent: Agent) -> list[Path]:
    """The agent, egressd and the shims."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "exe").readlink() == agent.binary:
                found.append(process)
    return found


def mebibytes(agent: Agent, field: str = "Pss") -> float:
    lines = [line for one in own_processes(agent) for line in (one / "smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def cpu_seconds(agent: Agent) -> float:
    """With that of the programs that they have run."""
    fields = [(one / "stat").read_text().rsplit(")", 1)[1].split() for one in own_processes(agent)]
    return sum(int(ticks) for one in fields for ticks in one[11:15]) / os.sysconf("SC_CLK_TCK")


def idle(lab: Lab) -> Iterator[Row]:
    with lab.agent() as agent:
        agent.cli("run", *SMALL, lab.image, "true")
        time.sleep(15)
        before = cpu_seconds(agent)
        time.sleep(IDLE_SECONDS)
        share, memory = 100 * (cpu_seconds(agent) - before) / IDLE_SECONDS, mebibytes(agent)
        anonymous = mebibytes(agent, "Pss_Anon")
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(lambda _: agent.cli("run", *SMALL, lab.image, "true"), range(RECORDS - 1)))
        time.sleep(15)
        with_records = mebibytes(agent)
    yield Row(
        f"Agent and egressd, idle, with probes running: PSS, {anonymous:.1f} MiB of it anonymous",
        memory,
        "MiB",
        24,
    )
    yield Row("The same: CPU, with the programs that they run", share, "% of a core", 1)
    work = f"Their PSS with the records of {RECORDS:,} ended sandboxes"
    yield Row(work, with_records, "MiB", None, "of one", memory)


def signal_tree(pid: int, number: signal.Signals) -> None:
    """A sentry's stubs would spin if it alone were stopped."""
    with contextlib.suppress(OSError):
        os.kill(pid, number)
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                signal_tree(int(child), number)


def start_or_give_up(command: list[str]) -> float:
    """Infinite if it takes too long, or is refused because the proofs have lapsed for want of CPU."""
    try:
        return to_first_output(["timeout", "--signal=KILL", "30", *command])
    except RuntimeError:
        return math.inf


def crowd(lab: Lab) -> Iterator[Row]:
    """An idle gVisor may poll, so the crowd is measured both running and with its sentries paused."""
    with lab.agent('sandbox.default_memory_request = "32Mi"\nsandbox.max_output = "1Mi"') as agent:
        command = [str(word) for word in agent.command("run", *SMALL, lab.image, *HELLO)]
        first, alone, sentries = typical_start(command), mebibytes(agent), []
        for _ in range(CROWD):
            sandbox = agent.cli("run", "-d", *SMALL, lab.image, "sleep", "3600")
            sentries.append(int((agent.state / f"sandboxes/{sandbox}/sandbox.pid").read_text()))
            signal_tree(sentries[-1], signal.SIGSTOP)
        paused, each = typical_start(command), (mebibytes(agent) - alone) / CROWD
        yield Row("Our PSS for each further sandbox, shim included", each, "MiB", 1.5)
        work = "Starting the 200th live sandbox"
        yield Row(f"{work}, with the others' gVisor paused", paused, "ms", 1.3, "the first", first)
        for sentry in sentries:
            signal_tree(sentry, signal.SIGCONT)
        running = start_or_give_up(command)
        for sentry in sentries:
            signal_tree(sentry, signal.SIGKILL)
        yield Row("The same, with the others running", running, "ms", 1.3, "the first", first)
        wait_for(lambda: agent.cli("ps", "--json") == "[]", 600)
