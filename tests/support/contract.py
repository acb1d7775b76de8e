"""The contract's rules for what a node reports, checked on the published SDK's own messages."""

import re

from axern.control.capability.v1 import capability_pb2 as pb
from google.protobuf import json_format

SECOND = 10**9
# Number: provider, evidence, whether it expires, what it needs.
CATALOGUE = {
    1: ("NETWORK_HEALTH", None, True, []),
    2: ("NETWORK_HEALTH", None, True, []),
    3: ("HOST_CGROUP", "boot", False, []),
    4: ("DERIVED", None, False, [3, 8]),
    5: ("FILESTORE", "mount", True, []),
    6: ("DERIVED", None, False, [5, 9]),
    7: ("FILESTORE", "mount", True, []),
    8: ("RUNSC_SELF_TEST", "runtime", False, []),
    9: ("RUNSC_SELF_TEST", "runtime", False, []),
    10: ("NETWORK_HEALTH", None, True, []),
    11: ("NETWORK_HEALTH", None, True, []),
    12: ("DERIVED", None, False, [10]),
    13: ("DERIVED", None, False, [10, 11]),
}
EXTENSION = ("CONFIG", None, False, [])
EVIDENCE_FORMATS = {
    "boot_id": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "mount_identity": r"[A-Za-z0-9][A-Za-z0-9._:/+=,@-]{0,511}",
    "runtime_binary_digest": r"sha256:[0-9a-f]{64}",
    "runtime_config_digest": r"sha256:[0-9a-f]{64}",
}

LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
EXTENSION_NAME = rf"(?=[^/]{{1,253}}/){LABEL}(\.{LABEL})*/[A-Za-z0-9]([\w.-]{{0,61}}[A-Za-z0-9])?"


def name_of(observation):
    key = observation.key
    return key.extension.name or pb.PlatformCapability.Name(key.platform).removeprefix("PLATFORM_CAPABILITY_")


def available(snapshot):
    return {name_of(one) for one in snapshot.observations if one.state == pb.CAPABILITY_STATE_AVAILABLE}


def assert_valid(snapshot, received_ns):
    names = [name_of(observation) for observation in snapshot.observations]
    assert len(set(names)) == len(names) <= 128
    by_number = {one.key.platform: one for one in snapshot.observations if one.key.HasField("platform")}
    assert by_number.keys() == CATALOGUE.keys()
    assert snapshot.collected_at.ToNanoseconds() <= received_ns + 60 * SECOND

    extensions = [one.key.extension for one in snapshot.observations if not one.key.HasField("platform")]
    assert len(extensions) <= 64
    for one in extensions:
        assert re.fullmatch(EXTENSION_NAME, one.name) and not re.search(
            r"(^|\.)axern\.(io|dev)/", one.name
        ), one
        assert len(one.value.encode()) <= 256 and "\0" not in one.value, one

    for one in snapshot.observations:
        provider, evidence, expires, needs = CATALOGUE.get(one.key.platform, EXTENSION)
        is_available = one.state == pb.CAPABILITY_STATE_AVAILABLE
        assert one.provider == pb.CapabilityProvider.Value(f"CAPABILITY_PROVIDER_{provider}"), one
        assert one.state and one.reason_code, one
        assert is_available == (one.reason_code == pb.CAPABILITY_REASON_CODE_AVAILABLE), one
        assert 0 < len(one.reason.encode()) <= 1024, one
        assert 0 < one.observed_at.ToNanoseconds() <= snapshot.collected_at.ToNanoseconds(), one
        assert (
            one.HasField("evidence") == bool(evidence) and one.evidence.WhichOneof("identity") == evidence
        ), one
        if evidence:
            identity = getattr(one.evidence, evidence)
            for field in identity.DESCRIPTOR.fields_by_name:
                assert re.fullmatch(EVIDENCE_FORMATS[field], getattr(identity, field)), one
        assert one.HasField("valid_until") == (is_available and expires), one
        if one.HasField("valid_until"):
            assert (
                received_ns < one.valid_until.ToNanoseconds() <= one.observed_at.ToNanoseconds() + 15 * SECOND
            ), one
        assert not is_available or all(by_number[need].state == one.state for need in needs), one


def assert_valid_status(status):
    """For a snapshot from `status --json`, perhaps made on another machine's clock."""
    snapshot = json_format.ParseDict(status["snapshot"], pb.CapabilitySnapshot())
    assert_valid(snapshot, snapshot.collected_at.ToNanoseconds())
    assert available(snapshot) == {
        one["name"].split("=")[0] for one in status["capabilities"] if one["state"] == "AVAILABLE"
    }


def assert_valid_summary(summary, received_ns):
    assert_valid(summary.snapshot, received_ns)
    budget, slots, agent = summary.budget, summary.pools.slots, summary.components.agent
    assert summary.state and agent.state and budget.identity
    assert summary.snapshot.collected_at.ToNanoseconds() <= summary.collected_at.ToNanoseconds()
    assert -60 * SECOND <= received_ns - budget.sampled_at.ToNanoseconds() < 15 * SECOND
    ceiling = min(budget.source, budget.limit) if budget.limit_is_finite else budget.source
    assert summary.allocatable.memory_bytes == ceiling - budget.reserve
    assert (budget.mode, budget.reserve > 0) in [(1, True), (2, False)]
    assert slots.using + slots.idle == slots.capacity
    assert agent.count == len(set(agent.running)) and set(agent.running) <= set(agent.active)


def assert_valid_observation(observation, received_ns):
    assert observation.id and observation.state in (2, 3, 4), observation
    assert 0 < observation.observed_at.ToNanoseconds() <= received_ns + 60 * SECOND, observation
    assert observation.ready == (observation.state == 3), observation
    assert observation.state == 4 or not (observation.HasField("exit_code") or observation.diagnostic), (
        observation
    )


def assert_valid_conditions(conditions, received_ns):
    assert 0 < conditions.observed_at.ToNanoseconds() <= received_ns + 60 * SECOND, conditions
    keys = [one.key.platform for one in conditions.conditions]
    assert len(set(keys)) == len(keys) and set(keys) <= {1, 2, 4, 6, 7, 12, 13}, conditions
    for one in conditions.conditions:
        assert one.state and one.reason_code and len(one.message.encode()) <= 1024, one
        is_healthy = one.state == pb.CAPABILITY_CONDITION_STATE_HEALTHY
        assert is_healthy == (one.reason_code == pb.CAPABILITY_REASON_CODE_AVAILABLE), one


def states_of(conditions):
    state = pb.CapabilityConditionState.Name
    return {name_of(one): state(one.state).rpartition("_")[2] for one in conditions.conditions}


class Order:
    """Sequences only go up, and an instance that has been replaced never comes back."""

    def __init__(self):
        self.instances, self.sequence = [], 0

    def follow(self, summary):
        if summary.instance not in self.instances:
            self.instances, self.sequence = [*self.instances, summary.instance], 0
        assert (
            summary.instance and summary.instance == self.instances[-1] and summary.sequence > self.sequence
        )
        self.sequence = summary.sequence
