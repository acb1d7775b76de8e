"""Starting from a commit, restoring a checkpoint, and what forks cost on the disk."""

import json
import time
from collections.abc import Iterator

from bare import Runsc
from lab import STRICT, Lab, Row, in_turns, sh, to_first_output, wait_for
from starts import GREETER, HELLO, SETTLING_SECONDS

SET_UP = "mkdir /work; cd /work; head -c 40960000 /dev/urandom | split -a 3 -b 20480; rm /bin/vi"
# dd keeps its 200 MB, since nobody reads on.
HOLDER = f"dd if=/dev/urandom bs=200000000 count=1 iflag=fullblock | {{ read -n 1 byte; {GREETER}; }}"
FORKS = 20


def settled(took: float) -> float:
    time.sleep(SETTLING_SECONDS)
    return took


def snapshots(lab: Lab) -> Iterator[Row]:
    runsc = Runsc(lab, lab.rootfs)
    with lab.agent('sandbox.default_memory_request = "64Mi"') as agent:

        def start(image: str) -> float:
            return settled(to_first_output(agent.command("run", *STRICT, image, *HELLO)))

        agent.cli("run", "--keep-files", "--name", "setup", lab.image, "sh", "-c", SET_UP)
        commit = agent.cli("commit", "setup", "files")
        found = in_turns(21, {"commit": lambda: start(commit), "image": lambda: start(lab.image)})
        yield Row(
            "`run` to first output, from a commit of 2,000 files",
            found["commit"],
            "ms",
            1.1,
            "from its base image",
            found["image"],
        )

        source = agent.cli("run", "-d", "--deny-all", lab.image, "sh", "-c", HOLDER)
        wait_for(lambda: "hello" in agent.cli("logs", "--tail", "1", source))
        checkpoint = agent.cli("checkpoint", "--stop", source, "memory")
        runsc.checkpoint("sh", "-c", HOLDER)
        found = in_turns(
            21,
            {
                "ours": lambda: settled(to_first_output(agent.command("run", checkpoint), agent.stop_all)),
                "bare": lambda: settled(runsc.restore()),
            },
        )
        yield Row(
            "A restore of 200 MB to first output, with no network",
            found["ours"],
            "ms",
            1.2,
            "`runsc restore`",
            found["bare"],
        )

        def on_the_disk() -> int:
            return int(sh(f"du -sxB1 --exclude=writable.ext4 {agent.state}").split()[0])

        before, size = on_the_disk(), json.loads(agent.cli("snapshots", "--json"))[0]["sizeBytes"]
        agent.cli("fork", "-n", str(FORKS), checkpoint)
        added = on_the_disk() - before
        agent.stop_all()
        agent.cli("snapshots", "rm", "files", "memory")
        agent.cli("rm", "setup")
    yield Row(
        f"What {FORKS} forks of it add to the disk, without their own roots",
        100 * added / size,
        "% of the snapshot",
        5,
    )
