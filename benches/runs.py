"""Many short sandboxes: the whole of one run, and runs a second."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from bare import Runsc
from lab import STRICT, Command, Lab, Row, in_turns, milliseconds, run, wait_for
from starts import SETTLING_SECONDS

SUSTAINED_SECONDS = 60


def a_second(at_once: int, command: Callable[[], Command], is_clean: Callable[[], object]) -> float:
    """The time runs until the last one has been cleaned up."""
    began = time.perf_counter()

    def client(_: int) -> int:
        finished = 0
        while time.perf_counter() < began + SUSTAINED_SECONDS:
            run(command())
            finished += 1
        return finished

    with ThreadPoolExecutor(at_once) as clients:
        finished = sum(clients.map(client, range(at_once)))
    wait_for(is_clean)
    return finished / (time.perf_counter() - began)


def rollouts(lab: Lab) -> Iterator[Row]:
    with lab.agent() as agent:
        *bare, name = Runsc(lab, lab.rootfs).run("/bin/true")
        numbers = itertools.count()

        def ours() -> Command:
            return agent.command("run", *STRICT, lab.image, "/bin/true")

        def theirs() -> Command:
            return [*bare, f"{name}{next(numbers)}"]

        def is_clean() -> bool:
            return not any(agent.state.glob("sandboxes/*/config.json"))

        def whole(command: Callable[[], Command]) -> float:
            wait_for(is_clean)
            time.sleep(SETTLING_SECONDS)
            return milliseconds(lambda: run(command()))

        found = in_turns(21, {"ours": lambda: whole(ours), "theirs": lambda: whole(theirs)})
        work = "A whole `run true`, strict policy, to the client's exit"
        yield Row(work, found["ours"], "ms", 1.15, "`runsc run`, with no network", found["theirs"])
        for at_once, order in [(4, [ours, theirs]), (16, [theirs, ours])]:
            rates = {one: a_second(at_once, one, is_clean) for one in order}
            work = f"Such runs, {at_once} at a time for a minute, clean-up included"
            yield Row(work, rates[ours], "a second", 0.8, "the same", rates[theirs], more_is_better=True)
