"""Who may use the services and what they may ask for; the calls that the SDK has no method for; grpcurl."""

import json
import shutil
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest
from axern.control.admin.v1 import node_pb2 as admin
from axern.control.common.v1 import common_pb2 as common
from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.run.v1 import run_pb2 as runs
from axern_sdk import AxernClient, Sandbox

from support import registries
from support.contract import assert_valid
from support.images import entry, layer, oci_image
from support.outside import NODE
from support.sdk import ENDPOINT, agent_with_tls
from support.system import sh, wait_for
from vm import ASSETS

LIST = "/axern.control.run.v1.RunControl/ListRuns"


@pytest.fixture(scope="module")
def node(tmp_path_factory, outside):
    home = tmp_path_factory.mktemp("access")
    (home / "shared/inner").mkdir(parents=True)
    agent = agent_with_tls(
        home, f'sandbox.allow_host_mounts = ["{home}/shared"]\nrequired_capabilities = ["NETWORK_BRIDGE"]'
    )
    agent.home = home
    yield agent.start()
    agent.close()


@pytest.fixture
def client(node):
    return AxernClient(f"unix:{node.socket}")


def answer(channel, method=LIST):
    with channel:
        try:
            channel.unary_unary(method)(b"", timeout=5)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


def over_tls(node, *files):
    key_and_certificate = [Path(file).read_bytes() for file in reversed(files)]
    return grpc.secure_channel(
        ENDPOINT,
        grpc.ssl_channel_credentials((node.home / "client/ca.pem").read_bytes(), *key_and_certificate),
    )


def test_only_a_certificate_from_its_own_authority_gets_anything(node, authority, tmp_path):
    def context(name, *flags, config=node.config):
        assert node.cli("context", "--config", config, *flags, tmp_path / name).returncode == 0
        return tmp_path / name / "client.pem", tmp_path / name / "client.key"

    (tmp_path / "other.toml").write_text(f'api.tls_dir = "{tmp_path}/other-node"')
    expired, second = context("expired", "--valid-for", "0s"), context("second")
    time.sleep(1.1)
    assert answer(over_tls(node, *second)) == "OK"
    strangers = [
        grpc.insecure_channel(ENDPOINT),
        over_tls(node),
        over_tls(node, *authority.issue("stranger", "DNS:holdfast")),
        over_tls(node, *context("of-another-node", config=tmp_path / "other.toml")),
        over_tls(node, *expired),
        over_tls(node, node.home / "tls/server.pem", node.home / "tls/server.key"),
    ]
    assert [answer(channel) for channel in strangers] == ["UNAVAILABLE"] * 6
    status = "/holdfast.agent.v1.Agent/GetStatus"
    assert (answer(over_tls(node, *second), status), answer(node.channel(), status)) == (
        "UNIMPLEMENTED",
        "OK",
    )
    assert {
        path.stat().st_mode & 0o077
        for home in (tmp_path / "second", node.home / "tls")
        for path in [home, *home.iterdir()]
    } == {0}
    assert (
        "exists; name a new directory"
        in node.cli("context", "--config", node.config, tmp_path / "second").stderr
    )

    strict = ssl.create_default_context(cafile=tmp_path / "second/ca.pem")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    with (
        strict.wrap_socket(
            socket.create_connection(("127.0.0.1", 25000)), server_hostname="localhost"
        ) as anonymous,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
    ):
        anonymous.recv(1)


def test_clients_that_never_shake_hands_hold_nobody_up(node):
    silent = [socket.create_connection(("127.0.0.1", 25000), 15) for _ in range(200)]
    assert answer(AxernClient.from_context(node.context)._channel) == "OK"
    assert [connection.recv(1) for connection in silent] == [b""] * 200


def test_a_local_user_who_is_not_root_gets_nothing_even_if_the_socket_is_opened_up(node, tmp_path):
    program = f"""
import grpc, os, sys
channel = grpc.insecure_channel("unix:/run/opened.sock")
os.setuid(int(sys.argv[1]))
try:
    channel.unary_unary("{LIST}")(b"", timeout=5)
    print("OK")
except grpc.RpcError as error:
    print(error.code().name)
"""
    sh(f"touch /run/opened.sock; mount --bind {node.socket} /run/opened.sock")
    try:
        for mode in (0o600, 0o666):
            node.socket.chmod(mode)
            answers = [
                subprocess.run([sys.executable, "-c", program, uid], capture_output=True, text=True).stdout
                for uid in ("0", "65534")
            ]
            assert answers == ["OK\n", "UNAVAILABLE\n"]
    finally:
        node.socket.chmod(0o600)
        sh("umount /run/opened.sock")


def test_the_listener_needs_its_files_and_an_authority_of_its_own(new_agent, node, tmp_path):
    def complaint(config):
        agent = new_agent(f'api.listen = "127.0.0.1:25001"\n{config}')
        done = agent.cli("serve", "--config", agent.config)
        assert done.returncode == 1 and not agent.state_dir.exists()
        return done.stderr

    assert "which `holdfast context` makes" in complaint(f'api.tls_dir = "{tmp_path}"')
    shared = f'api.tls_dir = "{node.home}/tls"\ncontrol_plane.ca_file = "{node.home}/client/ca.pem"'
    assert "has the control plane's authority" in complaint(shared)
    shutil.copytree(node.home / "tls", tmp_path / "tls")
    shutil.copy(node.home / "client/client.key", tmp_path / "tls/server.key")
    assert "do not work together" in complaint(f'api.tls_dir = "{tmp_path}/tls"')


@pytest.mark.from_conda_forge("grpcurl")
def test_grpcurl_lists_describes_and_calls(node, busybox):
    program = ASSETS / "grpcurl/bin/grpcurl"
    home, sandbox = node.home / "client", node.detach(busybox, "sleep 600")
    local = f"-plaintext unix://{node.socket}"
    remote = f"-cacert {home}/ca.pem -cert {home}/client.pem -key {home}/client.key {ENDPOINT}"
    for place in (local, remote):
        services = sh(f"{program} {place} list").split()
        assert len(services) == 11 + 2 * (place == local) and all(
            "rpc " in sh(f"{program} {place} describe {name}") for name in services
        )
        assert json.loads(sh(f"{program} {place} grpc.health.v1.Health/Check")) == {"status": "SERVING"}
        request = json.dumps({"allocation_id": sandbox, "spec": {"argv": ["echo", "hi"]}})
        assert json.loads(sh(f"{program} -d '{request}' {place} axern.node.sandbox.v1.NodeSandbox/Exec")) == {
            "stdout": "aGkK"
        }


def test_health_follows_the_required_capabilities(new_agent):
    agent = new_agent('required_capabilities = ["NETWORK_BPFNET"]').start()
    with agent.channel() as channel:
        check, name = channel.unary_unary("/grpc.health.v1.Health/Check"), LIST.split("/")[1].encode()
        assert (check(b""), check(bytes([10, len(name)]) + name)) == (b"\x08\x02", b"\x08\x01")


def test_node_admin(node, client, busybox):
    [own] = client.node_admin.ListAdminNodes(admin.ListAdminNodesRequest()).nodes
    assert (own.node_id, own.axnoded_ready, own.lifecycle_status) == (
        "n1",
        True,
        admin.ADMIN_NODE_LIFECYCLE_STATUS_ACTIVE,
    )
    assert not client.node_admin.ListAdminNodes(admin.ListAdminNodesRequest(lifecycle_status=2)).nodes
    assert_valid(
        client.node_admin.GetNodeCapabilitySnapshot(
            admin.GetNodeCapabilitySnapshotRequest(node_id="n1")
        ).snapshot,
        time.time_ns(),
    )
    sandbox = node.detach(busybox, "sleep 600", "--allow-domain", "api.test")
    found = client.node_admin.GetAllocationCapabilityDiagnostics(
        admin.GetAllocationCapabilityDiagnosticsRequest(allocation_id=sandbox)
    )
    assert {one.key.platform: one.loss_policy for one in found.requirements} == {1: 2, 6: 3, 7: 1, 13: 3}
    assert {one.key.platform: one.state for one in found.condition_set.conditions} == {1: 1, 6: 1, 13: 1}
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        client.node_admin.GetNodeCapabilitySnapshot(admin.GetNodeCapabilitySnapshotRequest(node_id="n2"))
    with pytest.raises(grpc.RpcError, match="holdfast is one node"):
        client.node_admin.RetireAdminNode(admin.RetireAdminNodeRequest(node_id="n1"))


def test_environments_by_filter_and_page(client, busybox):
    made = [
        client.create_environment(image_ref=busybox, namespace=space, labels={"k": label}).id
        for space, label in ["ax", "ay", "bx", "ax", "ax"]
    ]

    def listed(**filter):
        page = client.environments.ListEnvironments(environments.ListEnvironmentsRequest(filter=filter))
        return [one.id for one in page.environments], page.next_cursor

    wanted = {"namespace": "a", "labels": {"k": "x"}, "page_size": 2}
    first, cursor = listed(**wanted)
    client.delete_environment(first[1])
    assert (first, listed(**wanted, cursor=cursor)) == ([made[4], made[3]], ([made[0]], ""))
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        listed(cursor="junk")


def test_a_watch_and_a_sandbox_resume_across_a_restart(node, client, busybox):
    with Sandbox(client=client, image=busybox) as sandbox:
        sandbox.write_text("/kept", "kept")
        watch = client.watch_run(sandbox.run_id, timeout=60)
        assert next(watch).status == runs.RUN_STATUS_RUNNING
        node.stop()
        node.start()
        assert node.cli("exec", sandbox.run_id, "cat", "/kept").stdout == "kept"
        node.cli("stop", "-t", "0", sandbox.run_id)
        assert list(watch)[-1].status == runs.RUN_STATUS_CANCELLED


def test_a_pull_goes_on_past_the_sdks_deadline(node, client, tmp_path, busybox_layer):
    image = oci_image(tmp_path / "layout", [busybox_layer, layer(entry("slow"))])

    def slowly(request):
        time.sleep(0.7)
        registries.relay(request, "127.0.0.1:5000")

    with registries.registry(tmp_path, "127.0.0.1:5000"), registries.web_server("127.0.0.1:5001", slowly):
        registries.copy(image.removeprefix("oci:"), "docker://127.0.0.1:5000/slow")
        with pytest.raises(grpc.RpcError):
            client.create_environment(image_ref="127.0.0.1:5001/slow", timeout=1)
        wait_for(lambda: ["127.0.0.1:5001/slow:latest"] in [one["names"] for one in node.images()])


def test_image_mounts_are_read_only_and_hold_their_image(node, client, busybox, tmp_path):
    tools = oci_image(tmp_path, [layer(entry("tool", b"#!/bin/sh\necho tool\n", mode=0o755))])
    environment = client.create_environment(image_ref=busybox, rootfs_readonly=True)
    config = {"argv": ["sleep", "600"], "image_mounts": [{"image": tools, "target": "/opt/tools"}]}
    request = runs.CreateRunRequest(environment_id=environment.id, config=config)
    run = client.runs.CreateRun(request).run
    done = node.cli("exec", run.id, "sh", "-c", "echo >/opt/tools/tool; /opt/tools/tool")
    assert done.stdout == "tool\n" and "Read-only" in done.stderr and run.config.image_mounts[0].readonly
    assert (
        f"{run.id} runs on it" in node.cli("images", "rm", tools).stderr and node.cli("check").returncode == 0
    )
    with pytest.raises(grpc.RpcError, match="local socket only"):
        AxernClient.from_context(node.context).runs.CreateRun(request)
    request.config.image_mounts[0].target = "/proc/x"
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        client.runs.CreateRun(request)


def test_host_mounts_only_where_the_configuration_allows(node, agent, busybox):
    shared = node.home / "shared"
    (shared / "inner/data").write_text("data")
    (shared / "out").symlink_to(node.home / "tls")
    done = node.run(
        busybox, "cat /m/inner/data; cat /m/out/ca.key; echo x >/m/inner/data", "--mount", f"/m=host:{shared}"
    )
    assert (
        done.stdout == "data" and "Read-only" in done.stderr and (shared / "inner/data").read_text() == "data"
    )
    for who, path in [(node, shared / "out"), (node, shared / ".."), (node, "/absent"), (agent, shared)]:
        refused = who.run(busybox, "true", "--mount", f"/m=host:{path}")
        assert refused.returncode == 125 and "sandbox.allow_host_mounts" in refused.stderr


def test_host_networking_only_where_the_configuration_allows(node, new_agent, client, busybox):
    allowing, asked = new_agent("sandbox.allow_host_network = true").start(), []

    def serve(request):
        asked.append(request.path)
        registries.reply(request, 200, b"the node's own")

    with registries.web_server(f"{NODE}:8080", serve):
        assert (
            allowing.output(busybox, f"wget -qO- {NODE}:8080/host api.test", "--host-network")
            == "the node's ownhello api.test/\n"
        )
        assert allowing.run(busybox, f"wget -qO- {NODE}:8080/bridge").returncode == 1
        assert (
            "sandbox.allow_host_network"
            in node.run(busybox, f"wget {NODE}:8080/refused", "--host-network").stderr
        )
    assert (
        asked == ["/host"]
        and "no egress policy can hold"
        in allowing.run(busybox, "true", "--host-network", "--deny-all").stderr
    )
    request = runs.CreateRunRequest(
        environment_id=client.create_environment(image_ref=busybox).id,
        config={"argv": ["true"], "network": {"mode": common.NETWORK_MODE_HOST}},
    )
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        AxernClient.from_context(node.context).runs.CreateRun(request)
