"""The local socket, through the published SDK's own stubs."""

import grpc
import pytest
from axern.control.common.v1 import common_pb2 as common
from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.environment.v1.environment_pb2_grpc import EnvironmentControlStub
from axern.control.run.v1 import run_pb2 as runs
from axern.control.run.v1.run_pb2_grpc import RunControlStub
from axern.node.sandbox.v1 import node_pb2 as node
from axern.node.sandbox.v1.node_pb2_grpc import NodeSandboxStub


@pytest.fixture
def channel(agent):
    with agent.channel() as opened:
        yield opened


@pytest.fixture
def create(channel, busybox):
    stub = EnvironmentControlStub(channel)
    environment = stub.CreateEnvironment(
        environments.CreateEnvironmentRequest(spec={"image": {"ref": busybox}})
    ).environment

    def create_run(labels=None, **config):
        request = runs.CreateRunRequest(environment_id=environment.id, config=config, labels=labels)
        return RunControlStub(channel).CreateRun(request, timeout=30).run

    yield create_run
    stub.DeleteEnvironment(environments.DeleteEnvironmentRequest(environment_id=environment.id))
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stub.GetEnvironment(environments.GetEnvironmentRequest(environment_id=environment.id))


def test_a_run_from_creation_to_cancellation(channel, create):
    stub = RunControlStub(channel)
    run = create(argv=["sh", "-c", "echo out; sleep 0.2; echo err >&2; sleep 600"])
    versions = stub.WatchRun(runs.WatchRunRequest(run_id=run.id), timeout=30)
    running = next(message.run for message in versions if message.run.status == runs.RUN_STATUS_RUNNING)
    assert running.allocation_id and running.version > 1 and running.node_id == "n1"

    def read(**request):
        return NodeSandboxStub(channel).ReadOutput(
            node.ReadOutputRequest(allocation_id=run.id, **request), timeout=30
        )

    followed = read(follow=True)
    first, second = next(followed), next(followed)
    assert [(first.stream, first.data), (second.stream, second.data)] == [(1, b"out\n"), (2, b"err\n")]
    assert [message.data for message in read(cursor=first.next_cursor)] == [b"err\n"]

    assert stub.CancelRun(runs.CancelRunRequest(run_id=run.id)).run.status == runs.RUN_STATUS_CANCELLED
    assert [message.terminal for message in followed] == [True]
    assert list(versions)[-1].run.diagnostic_code == common.WORKLOAD_DIAGNOSTIC_CODE_OPERATOR_FORCE_TERMINATED


def test_listing_filters_and_pages(channel, create):
    made = [create(argv=["true"], labels={"batch": batch}).id for batch in "abaa"]
    listed, cursor = [], ""
    for _ in range(2):
        request = runs.ListRunsRequest(filter={"labels": {"batch": "a"}, "page_size": 2, "cursor": cursor})
        page = RunControlStub(channel).ListRuns(request)
        listed, cursor = listed + [run.id for run in page.runs], page.next_cursor
    assert (sorted(listed), cursor) == (sorted(made[:1] + made[2:]), "")


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({"network": {"egress_policy": {"strict": {"allowed_domains": ["a b.test"]}}}}, "INVALID_ARGUMENT"),
        ({"network": {"egress_policy": {"strict": {"allowed_domains": [""]}}}}, "INVALID_ARGUMENT"),
        ({"network": {"egress_policy": {"dns_deny": {}}}}, "INVALID_ARGUMENT"),
        ({"resources": {"limits": {"memory_bytes": -1}}}, "INVALID_ARGUMENT"),
        ({"resources": {"requests": {"memory_bytes": 2**63 - 1}}}, "RESOURCE_EXHAUSTED"),
        (
            {"extension_capability_requirements": [{"capability": {"name": "example.com/x"}}]},
            "FAILED_PRECONDITION",
        ),
        ({"network": {"mode": common.NETWORK_MODE_HOST}}, "PERMISSION_DENIED"),
        ({"secret_env": [{"name": "A"}]}, "INVALID_ARGUMENT"),
        ({"secret_env": [{"name": "A", "secret_id": "sec-1", "key": "a"}]}, "NOT_FOUND"),
    ],
)
def test_the_agent_validates_for_itself_and_a_refusal_leaves_no_run(agent, create, config, code):
    before = len(agent.ps("--all"))
    with pytest.raises(grpc.RpcError) as refusal:
        create(argv=["true"], **config)
    assert refusal.value.code().name == code and len(agent.ps("--all")) == before
