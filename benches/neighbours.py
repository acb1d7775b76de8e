"""A sandbox beside busy ones. CPU limits need cgroup v2, so this runs in the tests' guest, under the shipped units."""

import statistics
from collections.abc import Iterator

from lab import Lab, Row, in_turns, sh
from vm import REPO, Vm

RUN = "holdfast run -d --ephemeral-storage 64Mi"
IMAGE = "oci:/share/busybox.oci:latest"
SPIN = "while :; do :; done"
WRITE = "while :; do dd if=/dev/zero of=/file bs=64k count=256 conv=fsync 2>/dev/null; done"
# Their limits add up to the guest's one CPU.
BUSY, CPU = [SPIN, SPIN, WRITE, WRITE], 0.25
COMMANDS = 7


def output(vm: Vm, script: str) -> str:
    done = vm.run(f"set -e\n{script}")
    if done.returncode != 0:
        raise RuntimeError(f"in the guest, {script} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def start_sandboxes(vm: Vm, lab: Lab) -> None:
    sh(
        f"cp -r {lab.home}/busybox.oci {vm.share}; make -C {REPO} install BINARY={lab.binary} DESTDIR={vm.share}/staged"
    )
    output(
        vm,
        f"""
        cp -r /share/staged/usr/local/lib /usr/local/; systemctl daemon-reload
        systemctl set-environment HOLDFAST_SNAPSHOTS_ENABLED=false; systemctl restart holdfast
        while holdfast status --json | grep -q 'not tested yet'; do sleep 1; done
        {RUN} --name neighbour --cpu 1 {IMAGE} sleep infinity
        """,
    )
    for number, work in enumerate(BUSY):
        output(
            vm,
            f"{RUN} --name busy{number} --cpu {CPU} {IMAGE} sh -c '({work}) & echo $! >/pid; sleep infinity'",
        )


def command_time(vm: Vm, signal: str) -> float:
    """The median, in milliseconds of the guest's clock, once the others' loops have had that signal."""
    script = f"""
        for number in {{0..{len(BUSY) - 1}}}; do holdfast exec busy$number sh -c 'kill -{signal} $(cat /pid)'; done
        sleep 2
        for _ in {{1..{COMMANDS}}}; do
            began=$EPOCHREALTIME; holdfast exec neighbour true; echo $began $EPOCHREALTIME; sleep 0.05
        done
    """
    spans = (map(float, line.split()) for line in output(vm, script).splitlines())
    return 1000 * statistics.median(ended - began for began, ended in spans)


def neighbours(lab: Lab) -> Iterator[Row]:
    with Vm(lab.binary) as vm:
        start_sandboxes(vm, lab)
        found = in_turns(
            3, {"busy": lambda: command_time(vm, "CONT"), "quiet": lambda: command_time(vm, "STOP")}
        )
    work = "`true` in a sandbox, beside two that spin and two that write, in the emulated guest"
    yield Row(work, found["busy"], "ms", 3, "while they rest", found["quiet"])
