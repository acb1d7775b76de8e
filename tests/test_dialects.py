"""Every published version of the SDK, side by side on one node. test_sdk.py has the whole of each dialect."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.run.v1 import run_pb2 as runs
from axern_sdk import AxernClient

from support.cluster import IMAGE, LIFECYCLE, creation
from support.sdk import NEWEST, VERSIONS, agent_with_tls, dialect_of, in_sdk, try_in_sdk
from support.system import sh, wait_for
from vm import ASSETS

FIRST, MIDDLE = "0.7.0", "0.9.1"
CREATE_RUN = "/axern.control.run.v1.RunControl/CreateRun"
CREATE_ENVIRONMENT = "/axern.control.environment.v1.EnvironmentControl/CreateEnvironment"


def socket_of(agent):
    return f"unix:{agent.socket}"


def assert_whole(run, version):
    """The fields that the dialects number differently."""
    assert run["environment_spec"]["image"]["ref"] == IMAGE and "rootfs_snapshot" not in run
    assert run["resolved_environment_spec"]["image_descriptor"]["digest"].startswith("sha256:")
    assert run.get("node_id") == ("n1" if version == FIRST else None)
    assert ("output_expires_at" in run) == (
        run["status"] not in ("RUN_STATUS_STARTING", "RUN_STATUS_RUNNING")
    )


@pytest.mark.parametrize("setting", ["", 'api.dialect = "0.9"'], ids=["with no setting", "with dialect B"])
def test_each_version_works_beside_the_others_on_both_listeners(tmp_path, outside, cluster_registry, setting):
    served = [version for version in VERSIONS if dialect_of(version) in ("BC" if setting else "AC")]
    # Those of dialect C need no setting, so the newest stands for them all where there is one.
    versions = [one for one in served if not setting or dialect_of(one) == "B" or one == NEWEST]
    agent = agent_with_tls(tmp_path, setting).start()
    try:
        calls = [
            (version, endpoint) for version in versions for endpoint in (socket_of(agent), agent.context)
        ]
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(lambda call: in_sdk(*call, "sessions", IMAGE), calls)
        for (version, _), (loaded, ended) in zip(calls, results, strict=True):
            assert loaded == version and [run["status"] for run in ended] == ["RUN_STATUS_CANCELLED"] * 2
            for run in ended:
                assert_whole(run, version)
        assert agent.output(IMAGE, "echo the command line too") == "the command line too\n"
        assert agent.ps() == [] and len(agent.ps("--all")) == 2 * len(calls) + 1
        assert in_sdk(NEWEST, socket_of(agent), "list_all", IMAGE)[0] == []
    finally:
        agent.close()


def test_with_no_sign_a_thing_is_answered_as_it_was_made_even_after_a_restart(new_agent, cluster_registry):
    agent = new_agent().start()
    endpoint = socket_of(agent)
    made = {version: in_sdk(version, endpoint, "make_environment", IMAGE) for version in (FIRST, NEWEST)}
    started = {version: in_sdk(version, endpoint, "start_run", IMAGE) for version in (FIRST, NEWEST)}
    agent.stop(signal.SIGKILL)
    agent.start()
    for version, environment in made.items():
        assert environment["spec"]["image"] == {"ref": IMAGE, "rootfs_readonly": True}
        assert in_sdk(version, endpoint, "use_environment", environment["id"]) == "ran\n"
        assert_whole(in_sdk(version, endpoint, "get_run", started[version]["id"]), version)
    for version in made:
        listed, listed_runs = in_sdk(version, endpoint, "list_all", IMAGE)
        assert [one["spec"]["image"]["ref"] for one in listed] == [IMAGE] * 4 and len(listed_runs) == 4
        for run in listed_runs:
            assert_whole(run, version)
    assert len(agent.ps()) == 2


def test_the_setting_serves_a_client_that_gives_no_sign_what_the_command_line_made(
    new_agent, cluster_registry
):
    agent = new_agent(HOLDFAST_API_DIALECT="c").start()
    sandbox = agent.detach(IMAGE, "sleep 600")
    _, [run] = in_sdk(NEWEST, socket_of(agent), "list_all")
    assert run["id"] == sandbox
    assert_whole(run, NEWEST)
    assert in_sdk(FIRST, socket_of(agent), "sessions", IMAGE)[1][0]["node_id"] == "n1"


def test_a_client_that_cannot_read_its_reply_leaves_no_sandbox_and_status_says_what_to_set(
    new_agent, cluster_registry
):
    agent = new_agent().start()
    endpoint = socket_of(agent)
    # This one reads its reply, deletes its environment, hangs up and never asks again, all on purpose.
    with closing(AxernClient(endpoint)) as client:
        environment = client.create_environment(image_ref=IMAGE)
        kept = client.create_run(environment_id=environment.id, argv=["sleep", "600"]).id
        client.delete_environment(environment.id)
    assert try_in_sdk(MIDDLE, endpoint, "sessions", IMAGE).returncode == 1
    made_by_the_first = in_sdk(FIRST, endpoint, "make_environment", IMAGE)["id"]
    assert try_in_sdk(NEWEST, endpoint, "use_environment", made_by_the_first).returncode == 1
    assert len(agent.ps("--all")) == 3
    wait_for(lambda: [one["id"] for one in agent.ps()] == [kept])
    [warning] = [one for one in agent.status()["warnings"] if "api.dialect" in one]
    assert warning.startswith("2 runs were cancelled") and "axern-sdk 0.8 and 0.9 need" in warning


def test_a_client_that_names_its_version_needs_no_setting_on_either_listener(
    tmp_path, outside, cluster_registry
):
    agent = agent_with_tls(tmp_path).start()
    try:
        for endpoint in (socket_of(agent), agent.context):
            assert in_sdk(MIDDLE, endpoint, "named_session", IMAGE) == "ran\n"
        assert agent.ps() == []
    finally:
        agent.close()


def field(number, content):
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content


def test_a_create_request_with_an_unknown_field_is_refused_and_makes_nothing(agent, cluster_registry):
    with agent.channel() as channel:

        def refusal(path, request):
            with pytest.raises(grpc.RpcError) as refused:
                channel.unary_unary(path)(request)
            return refused.value.code().name, refused.value.details()

        source = environments.CreateEnvironmentRequest(spec={"image": {"ref": IMAGE}}).SerializeToString()
        reply = channel.unary_unary(CREATE_ENVIRONMENT)(source)
        environment = environments.CreateEnvironmentResponse.FromString(reply).environment
        run = runs.CreateRunRequest(
            environment_id=environment.id, config={"argv": ["true"]}
        ).SerializeToString()
        allocation = creation("a1", "true").SerializeToString()
        a_new_limit = field(4, field(2, b"\x20\x01"))
        for path, request, words in [
            (CREATE_ENVIRONMENT, source + field(1, field(5, b"")), "field 5 of EnvironmentSpec is unknown"),
            (CREATE_RUN, run + field(3, field(13, b"")), "field 13 of ExecutionConfig is unknown"),
            (CREATE_RUN, run + field(3, a_new_limit), "field 4 of ResourceQuantity is unknown"),
            (CREATE_RUN, run + b"\xff", "is not a CreateRunRequest"),
            (
                f"{LIFECYCLE}/CreateAllocation",
                allocation + field(9, b""),
                "field 9 of CreateAllocationRequest",
            ),
        ]:
            code, details = refusal(path, request)
            assert code == "INVALID_ARGUMENT" and words in details, details
        assert refusal(CREATE_ENVIRONMENT, source + field(1, field(3, b"1.0")))[0] == "NOT_FOUND"
        assert refusal(CREATE_RUN, run + bytes(5 << 20))[0] == "OUT_OF_RANGE"
        assert agent.ps("--all") == []
        made = runs.CreateRunResponse.FromString(channel.unary_unary(CREATE_RUN)(run)).run
    assert [one["id"] for one in agent.ps("--all")] == [made.id]


@pytest.mark.from_conda_forge("grpcurl")
@pytest.mark.parametrize("dialect", ["A", "C"])
def test_a_client_of_reflection_is_answered_in_the_dialect_that_it_was_told(
    new_agent, cluster_registry, dialect
):
    agent = new_agent(f'api.dialect = "{dialect}"').start()
    for version in (FIRST, NEWEST):
        in_sdk(version, socket_of(agent), "start_run", IMAGE)
    grpcurl = f"{ASSETS}/grpcurl/bin/grpcurl -plaintext unix://{agent.socket}"
    listed = json.loads(sh(f"{grpcurl} axern.control.run.v1.RunControl/ListRuns"))["runs"]
    assert [(run["environmentSpec"]["image"]["ref"], "nodeId" in run) for run in listed] == [
        (IMAGE, dialect == "A")
    ] * 2
