"""Starting sandboxes, and commands in them."""

import statistics
import time
from collections.abc import Iterator

import grpc
from axern.node.sandbox.v1 import node_pb2

from bare import Containerd, Runsc
from lab import NAME, STRICT, Lab, Row, in_turns, milliseconds, run, to_first_output, wait_for

HELLO = ("/bin/echo", "hello")
# It says hello every 5 ms, and starts no process for that.
GREETER = "mkfifo /tmp/pause; while :; do echo hello; read -t 0.005 <>/tmp/pause; done"
# For the kernel to finish freeing the last contestant's namespaces.
SETTLING_SECONDS = 0.3


def starts(lab: Lab) -> Iterator[Row]:
    runsc, containerd = Runsc(lab, lab.rootfs), Containerd(lab)
    pools = f"""
        warm_pool = {{ image = "{lab.image}", size = 1, ephemeral_storage = "255Mi" }}
        templates.copy = {{ image = "snapshot:greeter", warm = 1, warm_for_restore = true }}
    """
    with lab.agent(pools) as agent, containerd.serving():
        source = agent.cli("run", "-d", *STRICT, lab.image, "sh", "-c", GREETER)
        wait_for(lambda: "hello" in agent.cli("logs", "--tail", "1", source))
        agent.cli("checkpoint", "--stop", source, "greeter")

        def ours(storage: str) -> float:
            flags = ("--ephemeral-storage", storage, "--allow-domain", NAME)
            return to_first_output(agent.command("run", *flags, lab.image, *HELLO))

        def restored(*flags: str) -> float:
            return to_first_output(agent.command("run", *flags, "template:copy"), agent.stop_all)

        def settled(took: float) -> float:
            wait_for(lambda: agent.status()["warmPool"]["ready"] == 2)
            time.sleep(SETTLING_SECONDS)
            return took

        settled(0)
        found = in_turns(
            21,
            {
                "cold": lambda: settled(ours("256Mi")),
                "warm": lambda: settled(ours("255Mi")),
                "warm restore": lambda: settled(restored()),
                "cold restore": lambda: settled(restored("--ephemeral-storage", "255Mi")),
                "bare": lambda: settled(runsc.start_with_a_network(*HELLO)),
                "containerd": lambda: settled(containerd.start(*HELLO)),
            },
        )
        agent.cli("snapshots", "rm", "greeter")
    work, bare = "`run` to first output: cached image, storage limit, strict policy", found["bare"]
    yield Row(work, found["cold"], "ms", 1.05, "runsc, with a ready bundle and network", bare)
    yield Row(
        "The same", found["cold"], "ms", 1, "containerd and runsc, with no network", found["containerd"]
    )
    yield Row("The same, from the pool of an image", found["warm"], "ms", 0.1, "runsc, as above", bare)
    work = "The same, from the pool of a checkpoint"
    yield Row(work, found["warm restore"], "ms", 0.1, "runsc, as above", bare)
    yield Row(work, found["warm restore"], "ms", 1, "the same restore with no pool", found["cold restore"])


def commands(lab: Lab) -> Iterator[Row]:
    with (
        lab.agent() as agent,
        Runsc(lab, lab.rootfs).running() as runsc_exec,
        grpc.insecure_channel(f"unix:{lab.socket}") as channel,
    ):
        sandbox = agent.cli("run", "-d", *STRICT, lab.image, "sleep", "3600")
        request = node_pb2.ExecRequest(allocation_id=sandbox, spec=node_pb2.ExecSpec(argv=["true"]))
        call = channel.unary_unary("/axern.node.sandbox.v1.NodeSandbox/Exec")

        def through_the_api() -> None:
            if node_pb2.ExecResponse.FromString(call(request.SerializeToString())).exit_code != 0:
                raise RuntimeError("`true` failed")

        def alone(took: float) -> float:
            time.sleep(0.05)
            return took

        found = in_turns(
            51,
            {
                "api": lambda: alone(milliseconds(through_the_api)),
                "cli": lambda: alone(milliseconds(lambda: agent.cli("exec", sandbox, "true"))),
                "runsc": lambda: alone(milliseconds(lambda: run([*runsc_exec, "true"]))),
            },
        )
    yield Row(
        "`true` in a running sandbox, through the API",
        found["api"],
        "ms",
        0.3,
        "`runsc exec`",
        found["runsc"],
    )
    yield Row("The same, through the CLI", found["cli"], "ms", 0.5, "`runsc exec`", found["runsc"])


def typical_start(command: list[str]) -> float:
    def once() -> float:
        time.sleep(SETTLING_SECONDS)
        return to_first_output(command)

    return statistics.median(once() for _ in range(15))
