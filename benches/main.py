"""Prints the table of docs/performance.md. benches/run gives it namespaces of its own."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from footprint import crowd, idle
from installs import installs
from lab import Lab, Row, sh
from layers import layers
from neighbours import neighbours
from network import build_outside, network
from runs import rollouts
from snapshots import snapshots
from starts import commands, starts
from storage import files, imports

GROUPS: list[Callable[[Lab], Iterator[Row]]] = [
    starts,
    rollouts,
    commands,
    snapshots,
    network,
    imports,
    layers,
    files,
    installs,
    neighbours,
    idle,
    crowd,
]


def processor_ticks() -> tuple[int, int]:
    """All, and those that a hypervisor gave to other machines."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks), ticks[-1]


def main(binary: str, home: str, *chosen: str) -> None:
    if any(link["addr_info"] for link in json.loads(sh("ip -j address"))):
        sys.exit("the benchmarks change the network and the mounts; start them with `make bench`")
    groups = {group.__name__: group for group in GROUPS}
    if unknown := set(chosen) - set(groups):
        sys.exit(f"there is no group {unknown.pop()}; the groups are: {' '.join(groups)}")
    build_outside()
    lab = Lab(Path(binary), Path(home))
    processor = sh("grep -m1 'model name' /proc/cpuinfo || uname -m").split(":")[-1].strip()
    runsc = sh("runsc --version").splitlines()[0]
    print(f"{os.cpu_count()} CPUs ({processor}), Linux {os.uname().release}, {runsc}\n")
    print("| Work | holdfast | Against | Ratio | Aim | |\n|---|---|---|---|---|---|", flush=True)
    stolen = []
    try:
        for name in chosen or groups:
            before = processor_ticks()
            for row in groups[name](lab):
                print(row.markdown(), flush=True)
            elapsed, taken = (now - then for now, then in zip(processor_ticks(), before, strict=True))
            stolen.append(f"{name} {taken / elapsed:.0%}")
    except Exception:
        for log in lab.home.glob("*.log"):
            print(f"--- the end of {log.name}\n{log.read_text(errors='replace')[-600:]}", file=sys.stderr)
        raise
    print(f"\nProcessor time that the hypervisor took: {', '.join(stolen)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
