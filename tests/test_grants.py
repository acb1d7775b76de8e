"""The gateway's way into an allocation."""

import io
import queue
import signal
import tarfile
import threading
import time

import pytest
from axern.node.sandbox.v1 import node_pb2 as pb
from axern.node.sandbox.v1.node_pb2_grpc import NodeSandboxStub

from support.cluster import refusal
from support.spiffe import CONTROLD, GATEWAYD, NODE
from support.system import wait_for

ACCEPTED = ("x-axern-allocation-access-accepted", "1")


def carrying(token):
    return {"metadata": [("x-axern-allocation-access-token", token)], "timeout": 30}


def touch(stub, allocation, token, name="intruded"):
    request = pb.ExecRequest(allocation_id=allocation, spec={"argv": ["touch", f"/tmp/{name}"]})
    return stub.Exec.with_call(request, **carrying(token) if token else {})


@pytest.fixture
def gateway(cluster):
    _, _, lifecycle = cluster.join()
    for name in "a", "ab":
        lifecycle.create(name, "mkdir -p /tmp; echo up; sleep 600")
        cluster.agent.wait_for_output(name, "up")
    with cluster.channel(GATEWAYD) as channel:
        yield NodeSandboxStub(channel)


def test_only_a_current_grant_for_that_allocation_lets_the_gateway_in(cluster, gateway):
    plane, agent = cluster.plane, cluster.agent
    good, revoked, brief = plane.grant("a"), plane.grant("a"), plane.grant("a", seconds=3)
    for token in good, revoked, brief:
        assert ACCEPTED in touch(gateway, "a", token, "allowed")[1].initial_metadata()
    plane.grant("a", revoked, revoked=True)
    reader, [own_id] = (
        plane.grant("a", purpose=2),
        [one["id"] for one in agent.ps() if one["allocationId"] == "a"],
    )
    for allocation, token, start in [
        ("a", None, "UNAUTHENTICATED: the call must carry"),
        ("a", "guessed", "UNAUTHENTICATED"),
        ("a", plane.grant("a", seconds=-1), "UNAUTHENTICATED"),
        ("a", brief, "UNAUTHENTICATED"),
        ("a", revoked, "UNAUTHENTICATED: the grant has been revoked"),
        ("ab", good, "PERMISSION_DENIED: the grant is not for"),
        (own_id, plane.grant(own_id), "NOT_FOUND"),
        ("a", reader, "PERMISSION_DENIED: the grant's purpose"),
        ("a", plane.grant("a", purpose=9), "PERMISSION_DENIED: the grant's purpose"),
    ]:
        assert refusal(touch, gateway, allocation, token).startswith(start), start
    for name in CONTROLD, NODE:
        with cluster.channel(name) as channel:
            assert refusal(touch, NodeSandboxStub(channel), "a", good).startswith(
                "PERMISSION_DENIED: here only"
            )
    assert [agent.cli("exec", name, "ls", "/tmp").stdout for name in ("a", "ab")] == ["allowed\n", ""]
    assert (
        next(gateway.ReadOutput(pb.ReadOutputRequest(allocation_id="a"), **carrying(reader))).data == b"up\n"
    )
    assert refusal(
        gateway.ReadFile, pb.ReadFileRequest(allocation_id="a", path="/x"), **carrying(good)
    ).startswith("NOT_FOUND")

    threading.Timer(0.5, plane.grant, ["a", "early"]).start()
    touch(gateway, "a", "early", "allowed")
    agent.stop(signal.SIGKILL)
    agent.start()
    with cluster.channel(GATEWAYD) as channel:
        touch(NodeSandboxStub(channel), "a", good, "allowed")
        assert "revoked" in refusal(touch, NodeSandboxStub(channel), "a", revoked)


def test_every_call_is_held_to_the_grants_allocation(cluster, gateway):
    token, answers = cluster.plane.grant("a"), {}
    for method in pb.DESCRIPTOR.services_by_name["NodeSandbox"].methods:
        request = getattr(pb, method.input_type.name)()
        target = request.open if method.client_streaming else request
        target.allocation_id = "ab"
        for field in {"path", "src_path", "dst_path"} & set(target.DESCRIPTOR.fields_by_name):
            setattr(target, field, "/tmp/x")
        if "spec" in target.DESCRIPTOR.fields_by_name:
            target.spec.argv.append("true")

        def call(method=method, request=request):
            reply = getattr(gateway, method.name)(
                iter([request]) if method.client_streaming else request, **carrying(token)
            )
            return list(reply) if method.server_streaming else reply

        answers[method.name] = refusal(call).partition(":")[0]
    served = {name: code for name, code in answers.items() if code != "UNIMPLEMENTED"}
    assert len(served) == 17 and set(served.values()) == {"PERMISSION_DENIED"}, answers


def test_the_header_comes_before_a_streams_data_is_sent(cluster, gateway):
    requests, token = queue.Queue(), cluster.plane.grant("a")
    requests.put(pb.UploadArchiveRequest(open={"allocation_id": "a", "path": "/tmp"}))
    upload = gateway.UploadArchive.future(iter(requests.get, None), **carrying(token))
    assert ACCEPTED in upload.initial_metadata() and not upload.done()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("uploaded"))
    requests.put(pb.UploadArchiveRequest(chunk=archive.getvalue()))
    requests.put(None)
    upload.result()
    assert cluster.agent.cli("exec", "a", "ls", "/tmp").stdout == "uploaded\n"


@pytest.mark.parametrize("how", ["revoked", "cancelled"])
def test_a_command_ends_with_its_grant_or_its_call_even_if_nobody_reads(cluster, gateway, how):
    requests, token = queue.Queue(), cluster.plane.grant("a")
    requests.put(pb.ProcessRequest(open={"allocation_id": "a", "spec": {"argv": ["yes", "flood"]}}))
    stream = gateway.Process(iter(requests.get, None), **carrying(token))

    def is_running():
        return "flood" in cluster.agent.cli("exec", "a", "ps").stdout

    wait_for(is_running)
    time.sleep(1)
    cluster.plane.grant("a", token, revoked=True) if how == "revoked" else stream.cancel()
    wait_for(lambda: not is_running(), 5)
    assert how in refusal(list, stream).lower()
    requests.put(None)
