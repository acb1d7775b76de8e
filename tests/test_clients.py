"""Ordinary clients, unconfigured, through a strict policy. Both names lead to the same server."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support import sandboxed, sites
from support.names import encode_name
from support.outside import MOCK

ALLOW = ["--allow-domain", "mock.test", "--ephemeral-storage", "512Mi"]
WEBSOCKET = """
import asyncio, sys, websockets
async def main():
    async with websockets.connect(sys.argv[1]) as socket:
        for word in ("one", "two"):
            await socket.send(word)
            print(await socket.recv(), end=" ")
asyncio.run(main())
"""
APT = 'echo "deb [trusted=yes] {}://$HOST/debian ./" >/etc/apt/sources.list; apt-get -qq update --error-on=any -o Acquire::Retries=0'
UV = "uv -q --no-cache pip install --system-certs --python python3 --target /lib2 --index-url https://$HOST/simple greeting"
CLIENTS = {
    "curl, HTTP/1.1": ("curl -fsS http://$HOST/hello", "HTTP/1.1"),
    "curl, HTTP/1.0": ("curl -fsS --http1.0 http://$HOST/hello", "HTTP/1.0"),
    "curl, HTTP/1.1 with TLS": ("curl -fsS --http1.1 https://$HOST/hello", "HTTP/1.1"),
    "curl, HTTP/2 with TLS": ("curl -fsS --http2 https://$HOST/hello", "HTTP/2"),
    "curl, TLS 1.2": ("curl -fsS --tls-max 1.2 https://$HOST/hello", "hello"),
    "curl, an offer of HTTP/2": ("curl -fsS --http2 http://$HOST/hello", "HTTP/1.1"),
    "curl, HTTP/2 without TLS": (
        "head -c 3000000 /dev/zero | curl -fsS --http2-prior-knowledge --data-binary @- http://$HOST/hello",
        "HTTP/2, with 3000000 bytes",
    ),
    "pip": (
        "pip -q install --retries 0 --target /lib2 --index-url https://$HOST/simple greeting && python3 /lib2/greeting.py",
        "hello from the wheel",
    ),
    "git": ("git clone -q https://$HOST/repo.git && cat repo/greeting", "hello from git"),
    "git without TLS": ("git clone -q http://$HOST/repo.git && cat repo/greeting", "hello from git"),
    "apt": (APT.format("http") + " && apt-cache show greeting", "hello from apt"),
    "apt with TLS": (APT.format("https") + " && apt-cache show greeting", "hello from apt"),
    "node": (
        "node -e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)' https://$HOST/hello",
        "hello over",
    ),
    "websocket": ('python3 -c "$WEBSOCKET" ws://$HOST/', "echo one echo two"),
    "websocket with TLS": ('python3 -c "$WEBSOCKET" wss://$HOST/', "echo one echo two"),
    "musl": (f"UV_HTTP_RETRIES=0 {UV} && python3 /lib2/greeting.py", "hello from the wheel"),
    "musl with a search list": (
        f"printf 'search corp.test\\noptions ndots:5\\n' >>/etc/resolv.conf; UV_HTTP_RETRIES=0 {UV} && python3 /lib2/greeting.py",
        "hello from the wheel",
    ),
}


def try_both_names(command, ca):
    import os
    import subprocess
    import time

    bundle = "/etc/ssl/certs/ca-certificates.crt"
    with open(bundle, "w") as file:
        file.write(ca)
    trust = dict.fromkeys(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"], bundle)
    results = {}
    for host in ("mock.test", "unlisted.test"):
        os.mkdir(f"/tmp/{host}")
        options = {
            "cwd": f"/tmp/{host}",
            "env": os.environ | trust | {"HOST": host},
            "capture_output": True,
            "text": True,
        }
        done = subprocess.run(f"rm -rf /lib2; {command}", shell=True, **options)
        results[host] = [done.returncode, done.stdout + done.stderr, time.time()]
    return results


class TestAgainstRealServers:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def servers(outside, tmp_path_factory):
        with sites.serving(outside, tmp_path_factory.mktemp("sites")):
            yield

    @pytest.mark.parametrize("client", CLIENTS)
    def test_it_works_with_an_allowed_name_and_fails_within_a_second_with_another(
        self, agent, clients, outside, client
    ):
        command, words = CLIENTS[client]
        outside.arrivals()
        sandbox = sandboxed.start(
            agent, clients, [*ALLOW, "-e", f"WEBSOCKET={WEBSOCKET}"], try_both_names, command, outside.ca
        )
        results = sandboxed.result(agent, sandbox)
        code, output, _ = results["mock.test"]
        assert code == 0 and words in output, output
        code, output, ended = results["unlisted.test"]
        assert code != 0 and words not in output
        # From its first attempt on, since pip and node take their own time to start.
        first = next(entry for entry in agent.egress_log(sandbox) if "unlisted.test" in entry["name"])
        assert first["verdict"] == "deny" and ended - first["seconds"] < 1
        for packet in outside.arrivals():
            assert not any(word in packet.payload for word in (b"unlisted", encode_name("corp.test")))


def call_twice(authorities):
    import grpc

    results = []
    for authority in authorities:
        with grpc.insecure_channel(
            "mock.test:80", options=[("grpc.default_authority", authority)]
        ) as channel:
            # This waits for the server's settings, before any request has named a host.
            grpc.channel_ready_future(channel).result(10)
            try:
                results += [
                    len(channel.unary_unary("/test/Echo")(bytes(size), timeout=10)) for size in (5, 1 << 20)
                ]
            except grpc.RpcError as error:
                results.append(error.details())
    return results


def test_grpc_without_tls(agent, clients, outside):
    seen = []
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: seen.append(len(request)) or request)
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("test", {"Echo": echo})])
        outside.inside(lambda: server.add_insecure_port(f"{MOCK}:80"))
        server.start()
        stack.callback(lambda: server.stop(0).wait())
        *sizes, refusal = sandboxed.call(agent, clients, ALLOW, call_twice, ["mock.test", "unlisted.test"])
    assert sizes == seen == [5, 1 << 20] and "403" in json.dumps(refusal)
