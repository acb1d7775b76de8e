"""Images that share a base, and images of very many files."""

import io
import json
import os
import re
import shutil
import statistics
import tarfile
import time
from collections.abc import Iterator

from lab import ASSETS, Agent, Lab, Row, milliseconds, run, serving, sh, succeeds, wait_for
from storage import MIB, fill, large_image, memory_of_a_pull

REGISTRY = "127.0.0.1:5000"
IMAGES = 20
FILES = 200_000


def push_tasks(lab: Lab) -> list[str]:
    """Each has the same 1 GiB, and a layer of its own with 10 MiB in 200 files."""
    base, names = large_image(lab, "base").removeprefix("oci:"), []
    for number in range(IMAGES):
        own, tagged = lab.home / f"task{number}", base.replace(":latest", f":{number}")
        fill(own, [MIB] * 7 + [MIB // 64] * 193)
        run(["umoci", "insert", "--image", base, "--tag", str(number), own, "/"])
        names.append(f"{REGISTRY}/tasks:{number}")
        sh(f"skopeo --insecure-policy copy --dest-tls-verify=false oci:{tagged} docker://{names[-1]}")
        shutil.rmtree(own)
    shutil.rmtree(base.removesuffix(":latest"))
    return names


def shared_base(lab: Lab) -> Iterator[Row]:
    config, log, store = lab.home / "registry.yml", lab.home / "registry.log", lab.home / "store"
    storage = {"filesystem": {"rootdirectory": str(store)}}
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": REGISTRY}}))

    def totals(agent: Agent) -> tuple[float, float]:
        """The MiB that the registry's access log says it has sent, and those that the cache takes."""
        # The registry logs a reply after it has sent it.
        time.sleep(0.3)
        sent = re.findall(r'"GET /v2/\S* HTTP/1.1" \d+ (\d+)', log.read_text())
        return sum(map(int, sent)) / MIB, int(sh(f"du -sxB1 {agent.state}/images").split()[0]) / MIB

    def cost(agent: Agent, name: str) -> tuple[float, float, float]:
        os.sync()
        sent, disk = totals(agent)
        took = milliseconds(lambda: agent.cli("images", "pull", name)) / 1000
        sent_now, disk_now = totals(agent)
        return sent_now - sent, disk_now - disk, took

    with serving([ASSETS / "registry/docker-registry", "serve", config], log):
        wait_for(lambda: succeeds(["bash", "-c", f": </dev/tcp/{REGISTRY.replace(':', '/')}"]))
        names = push_tasks(lab)
        with lab.agent() as agent:
            first, *later = (cost(agent, name) for name in names)
            agent.cli("images", "rm", *names)
    shutil.rmtree(store)
    sent, disk, times = zip(*later, strict=True)
    work = f"The 2nd to the {IMAGES}th image on a 1 GiB base, each with 10 MiB of its own: most bytes fetched"
    yield Row(work, max(sent), "MiB", 0.1, "the first", first[0])
    yield Row("The same: most disk", max(disk), "MiB", 0.1, "the first", first[1])
    work = f"The same: longest time, with a median of {statistics.median(times):.2f} s"
    yield Row(work, max(times), "s", 0.1, "the first", first[2])


def many_files(lab: Lab, layers: int) -> str:
    image, archive = lab.pack(f"many{layers}"), lab.home / "many.tar"
    for top in range(layers):
        with tarfile.open(archive, "w") as tar:
            for number in range(top, FILES, layers):
                entry = tarfile.TarInfo(f"{top}/d{number // (100 * layers)}/f{number}")
                entry.size = 100
                tar.addfile(entry, io.BytesIO(b"%100d" % number))
        run(["umoci", "raw", "add-layer", "--image", image.removeprefix("oci:"), archive])
    archive.unlink()
    return image


def layers(lab: Lab) -> Iterator[Row]:
    yield from shared_base(lab)
    # One layer of them all is kept as a directory, and each of nine is packed.
    for count, shape in [(1, "one layer"), (9, "nine layers")]:
        image = many_files(lab, count)
        with lab.agent() as agent:
            peak = memory_of_a_pull(agent, image)
        work = f"Import of {FILES:,} files in {shape}: peak resident memory of the agent and its programs"
        yield Row(work, peak, "MiB", 256)
