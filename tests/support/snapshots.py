"""What the tests of snapshots share."""

from .system import wait_for

ENABLED = 'snapshots.enabled = true\nsandbox.default_ephemeral_storage = "32Mi"\nsandbox.default_memory_request = "16Mi"\n'
FILES, MEMORY = "holdfast.example/rootfs-snapshot=true", "holdfast.example/checkpoint=true"
# It counts in a variable of its shell, so only its memory can say where it was.
COUNTER = "n=0; while :; do n=$((n + 1)); echo $n >/count.new; mv /count.new /count; sleep 0.1; done"


def once_tested(agent):
    agent.wait_for_reason(MEMORY, "AVAILABLE", "PROBE_FAILED")
    return agent


def count(agent, sandbox):
    return int(agent.shell(sandbox, "until test -e /count; do sleep 0.1; done; cat /count"))


def assert_counts_on(agent, sandbox):
    before = count(agent, sandbox)
    wait_for(lambda: count(agent, sandbox) > before)


def stored(agent):
    """The ids of the snapshots that are on the disk."""
    return {path.name for path in agent.state_dir.glob("snapshots/*")} - {"names"}


def assert_only_named_stay(agent):
    wait_for(
        lambda: stored(agent) == {one["id"] for one in agent.snapshots()}, describe=lambda: str(stored(agent))
    )
