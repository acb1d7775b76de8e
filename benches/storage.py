"""Importing an image, and a sandbox's own files."""

import contextlib
import os
import random
import re
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bare import Runsc
from lab import Agent, Command, Lab, Row, in_turns, milliseconds, run, sh

MIB = 1 << 20


def fill(root: Path, sizes: list[int]) -> None:
    """Files that compress to about 40%, as programs do, a hundred to a directory."""
    chance = random.Random(str(root.name))
    words = [chance.randbytes(24) for _ in range(512)]
    pool = b"".join(chance.choice(words) + chance.randbytes(9) for _ in range(1 << 20))
    for number, size in enumerate(sizes):
        file, start = root / f"{root.name}/d{number // 100}/f{number}", chance.randrange(len(pool) - size)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pool[start : start + size])


def large_image(lab: Lab, name: str) -> str:
    """1 GiB in 4 layers and 17,440 files."""
    layers = [lab.home / f"layer{number}" for number in range(4)]
    for layer in layers:
        fill(layer, [16 * MIB] * 8 + [MIB // 4] * 256 + [MIB // 64] * 4096)
    image = lab.pack(name, *layers)
    for layer in layers:
        shutil.rmtree(layer)
    return image


def peaks(pid: int, parents_command: bytes = b"") -> int:
    """The most KiB that it and each of its living descendants have had resident, added up."""
    process, total = Path(f"/proc/{pid}"), 0
    with contextlib.suppress(OSError):
        # Until its exec, a child shows its parent's memory.
        if (command := (process / "cmdline").read_bytes()) != parents_command:
            total = sum(map(int, re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())))
        for children in process.glob("task/*/children"):
            with contextlib.suppress(OSError):
                total += sum(peaks(int(child), command) for child in children.read_text().split())
    return total


def memory_of_a_pull(agent: Agent, image: str) -> float:
    """In MiB, with that of the programs that the agent runs. The image is removed afterwards."""
    most = 0
    with ThreadPoolExecutor(1) as pool:
        pull = pool.submit(agent.cli, "images", "pull", image)
        while not pull.done():
            most = max(most, peaks(agent.pid))
            time.sleep(0.01)
        pull.result()
    agent.cli("images", "rm", image)
    return most / 1024


def imports(lab: Lab) -> Iterator[Row]:
    image, copy, bundle = large_image(lab, "large"), lab.home / "copy", lab.home / "bundle"
    with lab.agent() as agent:

        def ours() -> float:
            os.sync()
            took = milliseconds(lambda: agent.cli("images", "pull", image))
            agent.cli("images", "rm", image)
            return took / 1000

        def theirs() -> float:
            os.sync()
            script = (
                f"skopeo --insecure-policy copy {image} oci:{copy}:x; umoci unpack --image {copy}:x {bundle}"
            )
            took = milliseconds(lambda: sh(script))
            sh(f"rm -r {copy} {bundle}")
            return took / 1000

        found = in_turns(3, {"ours": ours, "theirs": theirs})
        peak = memory_of_a_pull(agent, image)
    work = "Import of a 1 GiB image: 4 gzip layers, 17,440 files"
    yield Row(work, found["ours"], "s", 0.7, "`skopeo copy` and `umoci unpack`", found["theirs"])
    yield Row("The same: peak resident memory of the agent and its programs", peak, "MiB", 100)


def files(lab: Lab) -> Iterator[Row]:
    tree, rootfs = lab.home / "tree", lab.home / "with-archive"
    fill(tree, [4096] * 20_000)
    sh(f"cp -a {lab.rootfs} {rootfs}; tar -cf {rootfs}/tree.tar -C {tree} .; rm -r {tree}")
    image = lab.pack("with-archive", rootfs)
    script = (
        "mkdir /work; cd /work; time sh -c 'tar -xf /tree.tar && find . -type f | xargs cat | wc -c' 2>&1"
    )

    def seconds(command: Command) -> float:
        found = re.match(r"81920000\nreal\s+(\d+)m ([\d.]+)s", run(command))
        if found is None:
            raise RuntimeError(f"{command} did not read the whole tree")
        return 60 * int(found[1]) + float(found[2])

    with lab.agent() as agent:
        ours = agent.command("run", "--ephemeral-storage=1Gi", image, "sh", "-c", script)
        theirs = Runsc(lab, rootfs).run("sh", "-c", script)
        found = in_turns(3, {"ours": lambda: seconds(ours), "theirs": lambda: seconds(theirs)})
    work = "Unpacking and reading 20,000 files in a sandbox"
    yield Row(work, found["ours"], "s", 1.25, "runsc with its default overlay", found["theirs"])
