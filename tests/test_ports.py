"""Into a sandbox with `port-forward` and `run -p`, and out of it through the SDK's tunnels. All are deny-all."""

import contextlib
import hashlib
import http.client
import itertools
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from axern.control.tunnel.v1 import tunnel_pb2 as tunnels
from axern.tunnel.v1 import tunnel_pb2 as frames
from axern.tunnel.v1 import tunnel_pb2_grpc as relay
from axern_sdk import NetworkPolicy
from wsproto import ConnectionType, WSConnection, events

from support import registries, sandboxed
from support.outside import NODE
from support.sdk import NEWEST, VERSIONS, Sdk, agent_with_tls, environment_of, in_sdk, own_package
from support.system import wait_for

UPSTREAM = "127.0.0.1:18500"


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside, busybox):
    shared = agent_with_tls(tmp_path_factory.mktemp("agent"), f'templates.small.image = "{busybox}"')
    yield shared.start()
    shared.close()


def development_server():
    """Pages and a WebSocket on 3000, on IPv6's loopback only, as Node's often are; and on 3001, the digest of all that is sent."""
    import asyncio
    import hashlib
    import http

    import websockets

    async def page(path, _):
        return None if path == "/reload" else (http.HTTPStatus.OK, [], b"x" * int(path[1:]))

    async def echo(socket):
        async for message in socket:
            await socket.send(f"echo {message}")

    async def digest(reader, writer):
        writer.write(hashlib.sha256(await reader.read()).hexdigest().encode())
        writer.close()

    async def main():
        await websockets.serve(echo, "::1", 3000, process_request=page)
        await asyncio.start_server(digest, "127.0.0.1", 3001)
        print("ready", flush=True)
        await asyncio.sleep(600)

    asyncio.run(main())


def serving(agent, clients, *flags):
    sandbox = sandboxed.start(agent, clients, ["--deny-all", *flags], development_server)
    agent.wait_for_output(sandbox, "ready")
    return sandbox


def get(port, size=5, host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        connection.request("GET", f"/{size}")
        return len(connection.getresponse().read())


def talk_over_a_websocket(port):
    client, said = WSConnection(ConnectionType.CLIENT), []
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        for event in (
            events.Request(host="localhost", target="/reload"),
            events.Message("one"),
            events.Message("two"),
        ):
            connection.sendall(client.send(event))
            while not (replies := list(client.events())):
                client.receive_data(connection.recv(4096) or None)
            said += [reply.data for reply in replies if isinstance(reply, events.Message)]
    return said


def check_both_servers(pages, digests):
    assert talk_over_a_websocket(pages) == ["echo one", "echo two"]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda size: get(pages, size), sizes := [20 << 20, *range(1, 24)])) == sizes
    with socket.create_connection(("127.0.0.1", digests), 30) as connection:
        connection.sendall(sent := os.urandom(5 << 20))
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile().read() == hashlib.sha256(sent).hexdigest()


def test_port_forward_reaches_a_development_server_on_loopback_only(agent, clients):
    sandbox = serving(agent, clients)
    with contextlib.ExitStack() as stack:
        forwarder = stack.enter_context(
            agent.popen("port-forward", sandbox, "18300:3000", ":3001", f"{NODE}:18302:3000", "18303:9")
        )
        stack.callback(forwarder.kill)
        lines = [forwarder.stdout.readline().split() for _ in range(4)]
        assert lines[0] == ["127.0.0.1:18300", "->", "3000"]
        check_both_servers(18300, int(lines[1][0].split(":")[1]))
        assert get(18302, host=NODE) == 5
        with pytest.raises(ConnectionRefusedError):
            get(18300, host=NODE)
        with pytest.raises(ConnectionResetError):
            get(18303)
        assert "cannot connect to port 9" in forwarder.stderr.readline()
        assert "cannot listen on 127.0.0.1:18300" in agent.refusal("port-forward", sandbox, "18300:3000")
        # The server, the helper, and the one session that is kept ready.
        wait_for(lambda: len(agent.shell(sandbox, "ps -eo args").splitlines()) <= 7)
        agent.ok("kill", sandbox)
        assert forwarder.wait(30) == 0
    assert "has ended" in agent.refusal("port-forward", sandbox, "18300:3000")


def test_a_published_port_outlives_the_agent_and_ends_with_its_sandbox(agent, clients, busybox):
    sandbox = serving(agent, clients, "-p", "18310:3000", "-p", ":3001")
    chosen = int(agent.inspect(sandbox)["options"]["publish"].split(":")[-2])
    check_both_servers(18310, chosen)
    count = len(agent.ps("--all"))
    assert "cannot listen on 127.0.0.1:18310" in agent.refusal("run", "-p", "18310:1", busybox, "true")
    assert len(agent.ps("--all")) == count
    with pytest.raises(ConnectionRefusedError):
        get(18310, host=NODE)
    agent.stop(signal.SIGKILL)
    agent.start()
    check_both_servers(18310, chosen)
    agent.ok("kill", sandbox)
    agent.ok("run", "--deny-all", "-p", "18310:1", busybox, "true")


def test_a_remote_client_forwards_a_port_and_cannot_take_one_of_the_nodes(agent, clients):
    holdfast, environment = own_package(), environment_of(agent, clients)
    with contextlib.closing(Sdk(agent, False, True)) as sdk:
        options = {
            "client": sdk.client,
            "environment_id": environment,
            "network_policy": NetworkPolicy.deny_all(),
        }
        with holdfast.Sandbox(
            argv=sandboxed.program(development_server), labels={"holdfast/publish": "18320:3000"}, **options
        ) as sandbox:
            agent.wait_for_output(sandbox.run_id, "ready")
            with sandbox.forward_port(3000) as pages, sandbox.forward_port(3001) as digests:
                check_both_servers(pages, digests)
            with sandbox.forward_port(9) as closed, pytest.raises(ConnectionResetError):
                get(closed)
            assert get(18320) == 5
        for ports in ("0.0.0.0:18321:1", "22:22"):
            with pytest.raises(Exception, match="only on the node's loopback"):
                holdfast.Sandbox(labels={"holdfast/publish": ports}, **options).start()


@pytest.fixture(scope="module")
def upstream():
    def answer(request):
        request.send_response(200)
        request.send_header("Content-Length", size := int(request.path[1:]) << 20)
        request.end_headers()
        request.wfile.write(bytes(size))

    with registries.web_server(UPSTREAM, answer):
        yield UPSTREAM


@pytest.mark.parametrize(
    ("version", "is_remote"), [*itertools.product([VERSIONS[0], NEWEST], [False, True]), ("0.9.1", False)]
)
def test_a_sandbox_reaches_its_clients_upstream(agent, new_agent, busybox, upstream, version, is_remote):
    # A plain client of dialect B shows no sign of it, so the node has to assume it.
    if version == "0.9.1":
        agent = new_agent(f'templates.small.image = "{busybox}"\napi.dialect = "B"').start()
    endpoint = agent.context if is_remote else f"unix:{agent.socket}"
    *fetched, [session] = in_sdk(version, endpoint, "through_a_tunnel", "template:small", upstream)
    assert [sorted(map(int, sizes.split())) for sizes in fetched] == [[1 << 20, 2 << 20, 3 << 20]] * 2
    assert session["status"] == "TUNNEL_SESSION_STATUS_REVOKED" and int(session["bytes_in"]) > 6 << 20
    assert session["bound_addr"] == f"127.0.0.1:{session['remote_port']}"
    assert ("node_id" in session) == (version == VERSIONS[0])


def test_a_tunnel_outlives_the_agent_and_takes_only_its_own_token(agent, busybox, upstream):
    def refused(call, request):
        with pytest.raises(grpc.RpcError) as refusal:
            call(request)
        return refusal.value.code().name

    def open_with(token):
        opening = frames.PeerOpen(session_id=session, peer_kind=tunnels.TUNNEL_PEER_KIND_CLIENT, token=token)
        return list(
            relay.TunnelRelayStub(agent.channel()).ConnectPeer(iter([frames.TunnelFrame(peer_open=opening)]))
        )

    with contextlib.closing(Sdk(agent, False, False)) as sdk:
        sandbox = sdk.sandbox(
            busybox, upstream=upstream, remote_port=8000, network_policy=NetworkPolicy.deny_all()
        )
        control, session, fetch = (
            sdk.client.tunnels,
            sandbox.tunnel_session_id,
            "wget -qO- http://127.0.0.1:8000/1 | wc -c",
        )
        create = tunnels.CreateTunnelSessionRequest
        assert refused(open_with, "wrong") == "PERMISSION_DENIED"
        assert (
            refused(control.RenewTunnelSession, tunnels.RenewTunnelSessionRequest(session_id=session))
            == "PERMISSION_DENIED"
        )
        assert (
            refused(control.CreateTunnelSession, create(allocation_id=sandbox.run_id, remote_port=8000))
            == "ALREADY_EXISTS"
        )
        assert (
            refused(control.CreateTunnelSession, create(allocation_id=sandbox.run_id, remote_port=0))
            == "INVALID_ARGUMENT"
        )
        assert refused(control.CreateTunnelSession, create(allocation_id="nobody")) == "NOT_FOUND"
        second = control.CreateTunnelSession(create(allocation_id=sandbox.run_id, ttl={"seconds": 1}))
        assert second.session.expires_at.seconds - second.session.created_at.seconds in (60, 61)
        assert agent.places_with(second.client_token) == []
        renewal = tunnels.RenewTunnelSessionRequest(
            session_id=second.session.session_id, client_token=second.client_token
        )
        assert (
            control.RenewTunnelSession(renewal).session.expires_at.seconds
            > second.session.expires_at.seconds + 1700
        )

        agent.stop(signal.SIGKILL)
        agent.start()
        wait_for(lambda: agent.shell(sandbox.run_id, fetch).strip() == str(1 << 20), 60)
        control.RevokeTunnelSession(
            tunnels.RevokeTunnelSessionRequest(session_id=session), wait_for_ready=True
        )
        wait_for(lambda: "refused" in agent.cli("exec", sandbox.run_id, "sh", "-c", fetch).stderr)
        agent.ok("kill", sandbox.run_id)
        inspected = control.InspectTunnelSession(
            tunnels.InspectTunnelSessionRequest(session_id=renewal.session_id)
        )
        assert inspected.events[0].reason_code == tunnels.TUNNEL_SESSION_EVENT_REASON_CODE_ALLOCATION_ENDED
        assert refused(control.RenewTunnelSession, renewal) == "FAILED_PRECONDITION"
