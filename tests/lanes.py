"""Runs every file of tests, several side by side, and sums up. tests/run starts this.

Usage: lanes.py WORK-DIRECTORY PYTEST-COMMAND...

Each file has a process and namespaces of its own, so none can see what another left behind.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

IS_FIRST_TIER = os.environ["TEST_SLOW"] == "skip"
LANES = int(os.environ["TEST_LANES"] or 2 * len(os.sched_getaffinity(0)))
LEFT_OUT = os.environ["TEST_WITHOUT"].split()
# The venv has the first version, which is dialect A. These stand for B and C.
FURTHER_SDKS = ["0.9.1", "0.12.1"] if IS_FIRST_TIER else Path("sdks.txt").read_text().split()[1:]
# The longest go first, so that the lanes end together. The files that are not named follow.
LONGEST = """
    kubelet arm64 cloud_init loader package vm real_work owners device_plugin
    policy_changes requests commits snapshot_faults forks faults firewalls sdk sdk_snapshots
    named_ports ports secrets outbox load warm_pool patience identity dialects sessions
    kubernetes registries crashes copies sandboxes containers lifetimes enforcement operations self_tests
    allocations dns egress clients leases downloads uplink seeing like_docker habits runsc reporting isolation
    shared_layers layers images access fleet status explaining fairness
"""


@dataclass
class Job:
    name: str
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    is_alone: bool = False


class Run:
    """One job, started."""

    def __init__(self, job: Job, home: Path, pytest: list[str]) -> None:
        self.job, self.began = job, time.monotonic()
        self.log, self.report = home.with_suffix(".log"), home.with_suffix(".xml")
        with self.log.open("w") as log:
            # Where the kernel shares the CPU by session, a busy job then cannot starve one that asserts on time.
            self.process = subprocess.Popen(
                [*pytest, f"--basetemp={home}", f"--junit-xml={self.report}", *job.arguments],
                env=os.environ | job.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def outcomes(self) -> list[tuple[str, str]]:
        """For each test, whether it passed, failed or was not run, and a line about it."""
        found = []
        for case in ElementTree.parse(self.report).iter("testcase") if self.report.exists() else ():
            name, skipped = f"{self.job.name}: {case.get('name')}", case.find("skipped")
            if case.find("failure") is not None or case.find("error") is not None:
                found.append(("failed", name))
            elif skipped is not None:
                found.append(("not run", f"{name} ({skipped.get('message')})"))
            else:
                found.append(("passed", name))
        if self.process.returncode != 0 and "failed" not in dict(found):
            found.append(("failed", f"{self.job.name}: pytest ended with code {self.process.returncode}"))
        return found


def plan() -> list[Job]:
    jobs = {}
    for file in Path().glob("test_*.py"):
        name = file.stem.removeprefix("test_")
        if name in LEFT_OUT:
            continue
        jobs[name] = Job(file.name, [file.name])
        if "@pytest.mark.alone" in file.read_text():
            jobs[name].arguments += ["-m", "not alone"]
            jobs[f"{name}-alone"] = Job(f"{file.name}, alone", [file.name, "-m", "alone"], is_alone=True)
    for version in FURTHER_SDKS:
        path = {"PYTHONPATH": f"{os.environ['HOLDFAST_ASSETS']}/sdks/{version}"}
        jobs[f"sdk-{version}"] = Job(
            f"the SDK {version}",
            ["test_sdk.py", "test_sdk_snapshots.py", "-k", "not example and not pip"],
            path,
        )
    ranks = {name: rank for rank, name in enumerate(LONGEST.split())}
    order = sorted(
        jobs, key=lambda name: (jobs[name].is_alone, ranks.get(name.split("-")[0], len(ranks)), name)
    )
    return [jobs[name] for name in order]


def counted(outcomes: list[tuple[str, str]]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in outcomes).items())


def run_all(work: Path, pytest: list[str]) -> list[tuple[str, str]]:
    waiting, outcomes = plan(), []
    running: list[Run] = []
    try:
        while waiting or running:
            while waiting and len(running) < (1 if waiting[0].is_alone else LANES):
                running.append(Run(waiting.pop(0), work / str(len(waiting)), pytest))
            time.sleep(0.2)
            for run in [run for run in running if run.process.poll() is not None]:
                running.remove(run)
                outcomes += (own := run.outcomes())
                if run.process.returncode != 0:
                    print(run.log.read_text(errors="replace"))
                print(f"{run.job.name:<26}{time.monotonic() - run.began:5.0f} s  {counted(own)}", flush=True)
    finally:
        # At SIGINT, pytest still runs the fixtures' clean-up.
        for run in running:
            with contextlib.suppress(ProcessLookupError):
                run.process.send_signal(signal.SIGINT)
        for run in running:
            run.process.wait()
    return outcomes


def main() -> int:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    began = time.monotonic()
    try:
        outcomes = run_all(Path(sys.argv[1]), sys.argv[2:])
    except KeyboardInterrupt:
        return 130
    print()
    for wanted in "not run", "failed":
        for line in sorted(line for kind, line in outcomes if kind == wanted):
            print(wanted.upper(), line)
    for name in LEFT_OUT:
        print(f"NOT RUN test_{name}.py (TEST_WITHOUT)")
    if IS_FIRST_TIER:
        print(
            "NOT RUN the optimised binary, Debian's runsc, and the other versions of the SDK (make test-all)"
        )
    print(f"{counted(outcomes)} in {time.monotonic() - began:.0f} s")
    return int("failed" in dict(outcomes))


if __name__ == "__main__":
    sys.exit(main())
