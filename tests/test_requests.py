"""Request rules and injected headers, with ordinary clients and against the server's own record."""

import contextlib
import functools
import secrets
import signal
import ssl
import time

import pytest
from axern_sdk import AxernClient, NetworkPolicy

from support import sandboxed, sites
from support.outside import SPARE
from support.pki import Authority
from support.sdk import Sdk, agent_with_tls, environment_of, own_package
from support.system import sh, wait_for

KEY = f"sk{secrets.token_hex(12)}"
READ_ONLY = ["--allow-request", "GET mock.test/*", "--allow-request", "POST mock.test/*/git-upload-pack"]
STATUS = "curl -sS -m 10 -o /dev/null -w '%{http_code}'"
WEBSOCKET = """python3 -c '
import asyncio, websockets
async def main():
    async with websockets.connect("wss://mock.test/") as socket:
        await socket.send("one")
        print(await socket.recv())
asyncio.run(main())'"""
STREAM = "curl -fsSN {} https://mock.test/events | (read -r one; curl -s https://mock.test/go-on; read -r two; echo $one $two)"
CLIENTS = {
    "curl, HTTP/1.1": ("curl -fsS --http1.1 https://mock.test/hello", "HTTP/1.1"),
    "curl, HTTP/1.0": ("curl -fsS --http1.0 --no-alpn https://mock.test/hello", "hello"),
    "curl, HTTP/2": ("curl -fsS --http2 https://mock.test/hello", "HTTP/2"),
    "curl, TLS 1.2": ("curl -fsS --tls-max 1.2 https://mock.test/hello", "hello"),
    "curl, with a header of its own": ("curl -fsS -H 'Authorization: none' https://mock.test/hello", "hello"),
    "curl, the system's store": ("env -i curl -fsS https://mock.test/hello", "hello"),
    "an upload in HTTP/1.1": (
        "head -c 9000000 /dev/zero | curl -fsS --http1.1 -T - https://mock.test/hello",
        "9000000",
    ),
    "an upload in HTTP/2": (
        "head -c 9000000 /dev/zero | curl -fsS --http2 -T - https://mock.test/hello",
        "9000000",
    ),
    "a streamed reply in HTTP/1.1": (STREAM.format("--http1.1"), "first second"),
    "a streamed reply in HTTP/2": (STREAM.format("--http2"), "first second"),
    "Python, strictly": (
        """python3 -c '
import ssl, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen("https://mock.test/hello", context=context).read())'""",
        "hello",
    ),
    "WebSocket": (WEBSOCKET, "echo one"),
    "Node": (
        "node -e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)' https://mock.test/hello",
        "hello",
    ),
    "pip": (
        "pip -q install --target /a --index-url https://mock.test/simple greeting; python3 /a/greeting.py",
        "the wheel",
    ),
    "uv": (
        "uv -q --no-cache pip install --python python3 --target /b --index-url https://mock.test/simple greeting;"
        "python3 /b/greeting.py",
        "the wheel",
    ),
    "git": ("git clone -q https://mock.test/repo.git /c; cat /c/greeting", "hello from git"),
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside, authority):
    config = f'network.inspect_requests = true\nnetwork.extra_ca_file = "{authority.certificate}"\nsnapshots.enabled = true'
    home = tmp_path_factory.mktemp("agent")
    shared = agent_with_tls(home, f'{config}\nsecrets.key_file = "{home}/key"')
    yield shared.start()
    shared.close()


@pytest.fixture(scope="module")
def site(outside, tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    with sites.serving(outside, root) as requests:
        yield root, requests


@pytest.fixture
def requests(site):
    site[1].clear()
    return site[1]


@pytest.fixture(scope="module")
def inject(tmp_path_factory):
    file = tmp_path_factory.mktemp("key") / "key.txt"
    file.write_text(f"\ufeff{KEY}\r\n")
    return lambda name="mock.test": ["--inject-header", f"{name}:Authorization=Bearer @{file}"]


@pytest.fixture(scope="module")
def keyed(agent, clients, inject):
    sandbox = agent.detach(clients, "sleep 3000", *inject(), "--ephemeral-storage", "512Mi")
    yield sandbox
    agent.ok("kill", sandbox)


def keys(requests):
    return [request.values("authorization") for request in requests]


def has_the_key(agent, sandbox, requests, key=f"Bearer {KEY}"):
    requests.clear()
    return agent.cli("exec", sandbox, "curl", "-fsS", "https://mock.test/hello").returncode == 0 and keys(
        requests
    ) == [[key]]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_unmodified_client_uses_a_key_that_it_does_not_have(agent, keyed, requests, client):
    command, words = CLIENTS[client]
    assert words in agent.shell(keyed, command)
    assert requests and keys(requests) == [[f"Bearer {KEY}"]] * len(requests)
    assert all(entry["rule"] for entry in agent.egress_log(keyed) if entry["request"] and not entry["code"])


def test_the_capability_is_earned(agent):
    proof = agent.wait_for_reason("holdfast.example/request-inspection=true", "AVAILABLE")
    assert "own host" in str(proof)


def test_the_key_reaches_its_own_host_and_nothing_else(agent, debian, outside, inject, requests, tmp_path):
    heard, stranger = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    stranger.load_cert_chain(*Authority(tmp_path / "stranger").issue("forged", "DNS:forged.test"))

    def record(connection):
        context = stranger if b"forged.test" in connection.recv(4096, 2) else outside.tls
        with context.wrap_socket(connection, server_side=True) as secure:
            heard.append(secure.recv(4096))

    outside.dns.zone |= {name: [f"60 A {SPARE}"] for name in ("forged.test", "misnamed.test")}
    flags = [*inject(), *inject("forged.test"), *inject("misnamed.test"), "--allow-domain", "mock.test"]
    flags += [
        "--allow-domain",
        "unlisted.test",
        "--allow-request",
        "GET other.test",
        "-e",
        f"CA={outside.ca}",
    ]
    sandbox = agent.detach(debian, 'echo "$CA" >/ca; sleep 600', *flags)
    outside.arrivals()
    with outside.mock(443, record, SPARE):
        for arguments, status, arrived in [
            ("https://mock.test/hello", "200", [True]),
            ("http://mock.test/hello", "200", [False]),
            # Only the real server's authority is trusted here, so this name is not decrypted.
            ("--cacert /ca --capath /none https://unlisted.test/hello", "200", [False]),
            ("-L 'https://mock.test/redirect?https://unlisted.test/hello'", "200", [True, False]),
            ("-L 'https://mock.test/redirect?http://mock.test/hello'", "200", [True, False]),
            ("--http1.1 -H 'Host: unlisted.test' https://mock.test/hello", "403", []),
            ("--http2 -H 'Host: unlisted.test' https://mock.test/hello", "403", []),
            ("--http1.1 -H 'Host: mock.test:8443' https://mock.test/hello", "403", []),
            ("--http1.1 --request-target https://unlisted.test/hello https://mock.test", "403", []),
            ("-H 'Host: mock.test' https://unlisted.test/hello", "200", [False]),
            ("-X TRACE https://mock.test/hello", "403", []),
            ("https://forged.test/", "502", []),
            ("https://misnamed.test/", "502", []),
        ]:
            requests.clear()
            assert agent.shell(sandbox, f"{STATUS} {arguments}") == status, arguments
            assert [KEY in str(request) for request in requests] == arrived, arguments
    assert heard == [] and not any(KEY.encode() in packet.payload for packet in outside.arrivals())
    agent.ok("kill", sandbox)
    assert {"WRONG_HOST", "SERVER_NOT_VERIFIED"} <= {entry["code"] for entry in agent.egress_log(sandbox)}


def test_the_authority_is_one_sandboxs_and_for_its_names_only(
    agent, debian, keyed, inject, tmp_path, requests
):
    other = agent.detach(debian, "sleep 600", *inject(), "--read-only", "--user", "1234", "--init=false")
    own = "sed -n '/own authority/,$p' $SSL_CERT_FILE"
    (tmp_path / "ca.pem").write_text(authority := agent.shell(keyed, own))
    text = " ".join(sh(f"openssl x509 -noout -text -in {tmp_path}/ca.pem").split())
    assert "Name Constraints: critical Permitted: DNS:mock.test Excluded: IP:0.0.0.0/0.0.0.0" in text
    assert has_the_key(agent, other, requests)
    foreign = agent.cli(
        "exec",
        "-e",
        f"CA={authority}",
        other,
        "sh",
        "-c",
        'echo "$CA" >/tmp/ca; curl --cacert /tmp/ca https://mock.test',
    )
    assert foreign.returncode == 60
    agent.ok("kill", other)


def test_the_key_is_kept_nowhere_and_outlives_the_agent_and_egressd(
    agent, debian, inject, requests, tmp_path
):
    sandbox = agent.detach(debian, "sleep 600", *inject(), "--ephemeral-storage", "16Mi")
    assert has_the_key(agent, sandbox, requests)
    agent.ok("checkpoint", sandbox, "keyed")
    [copy] = agent.ok("fork", sandbox).split()
    assert has_the_key(agent, copy, requests)
    assert "--inject-header mock.test:authorization=@FILE" in agent.refusal("fork", "snapshot:keyed")
    assert has_the_key(agent, restored := agent.ok("fork", *inject(), "snapshot:keyed"), requests)

    agent.stop(signal.SIGKILL)
    agent.start()
    assert has_the_key(agent, sandbox, requests)
    agent.wait_for_reason("holdfast.example/request-inspection=true", "AVAILABLE")
    agent.kill_egressd()
    wait_for(lambda: has_the_key(agent, sandbox, requests))
    agent.ok("support-bundle", "--config", agent.config, "-o", tmp_path / "bundle.tar.gz")
    sh(f"cd {tmp_path}; tar -xf bundle.tar.gz")
    shown = [
        agent.ok(*command)
        for command in (["inspect", sandbox], ["egress", "log"], ["egress", "suggest", sandbox])
    ]
    (tmp_path / "shown").write_text(str(shown))
    inside = agent.shell(
        sandbox, "cat /proc/[0-9]*/environ /dev/holdfast* /etc/ssl/certs/* 2>/dev/null || :; env"
    )
    assert KEY not in inside and "PRIVATE KEY" not in inside and agent.places_with(KEY, tmp_path) == []
    assert agent.places_with(sandbox) != []
    agent.ok("kill", sandbox, copy, restored)
    agent.ok("snapshots", "rm", "keyed")


def test_a_header_is_added_replaced_kept_and_taken_away_while_it_runs(
    agent, debian, inject, requests, tmp_path
):
    sandbox, file = agent.detach(debian, "sleep 600"), tmp_path / "policy.toml"
    agent.ok("egress", "set", sandbox, *inject())
    assert has_the_key(agent, sandbox, requests)
    file.write_text('[strict]\ninjected_headers = ["mock.test:Authorization=@next"]')
    (tmp_path / "next").write_text("second\n")
    agent.shell(sandbox, "cp $SSL_CERT_FILE /first")
    agent.ok("egress", "set", sandbox, "--policy", file)
    assert has_the_key(agent, sandbox, requests, "second")
    file.write_text(agent.ok("egress", "suggest", sandbox) + '\nallowed_requests = ["GET api.test"]')
    agent.ok("egress", "set", sandbox, "--policy", file)
    assert has_the_key(agent, sandbox, requests, "second")
    assert (
        agent.shell(sandbox, f"{STATUS} https://api.test; {STATUS} --cacert /first https://mock.test/hello")
        == "200200"
    )
    agent.ok("egress", "set", sandbox, "--allow-request", "GET mock.test")
    requests.clear()
    assert agent.shell(sandbox, f"{STATUS} https://mock.test/hello") == "200" and keys(requests) == [[]]
    assert "has no value" in agent.refusal("egress", "set", sandbox, "--policy", file)
    agent.ok("kill", sandbox)


def hold_a_websocket():
    import asyncio

    import websockets

    async def main():
        async with websockets.connect("wss://mock.test/ws") as socket:
            while True:
                await socket.send("on")
                print(await socket.recv(), flush=True)
                await asyncio.sleep(0.1)

    asyncio.run(main())


def test_a_websocket_is_cut_when_its_rule_goes_and_not_before(agent, clients, outside, requests):
    sandbox = sandboxed.start(agent, clients, READ_ONLY, hold_a_websocket)
    agent.wait_for_output(sandbox, "echo on")
    agent.ok("egress", "set", sandbox, "--allow-request", "GET mock.test/ws")
    heard = len(agent.ok("logs", sandbox))
    wait_for(lambda: len(agent.ok("logs", sandbox)) > heard + 20)
    agent.ok("egress", "set", sandbox, "--allow-request", "GET mock.test/other")
    outside.arrivals()
    assert agent.cli("wait", sandbox).stdout == "1\n" and len(requests) == 1
    assert [packet for packet in outside.arrivals() if len(packet.payload) > 40] == []


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_git_clones_and_its_push_is_refused_by_the_rules(agent, clients, site, requests, scheme):
    script = f"git clone -q {scheme}://mock.test/repo.git /repo; cd /repo; cat greeting; git push origin HEAD:{scheme}"
    done = agent.run(clients, script, *READ_ONLY)
    assert (done.returncode, done.stdout) == (128, "hello from git\n") and "403" in done.stderr
    assert "the rules for this name are: GET mock.test/*, POST mock.test/*/git-upload-pack" in done.stderr
    assert "receive" not in str(requests) and sh(f"git -C {site[0]}/repo.git branch --list {scheme}") == ""
    [denied] = agent.egress_log("--denied", agent.latest())
    assert (denied["request"], denied["code"]) == ("GET /repo.git/info/refs", "REQUEST_NOT_ALLOWED")
    agent.output(clients, script, *READ_ONLY, "--allow-request", "POST mock.test/repo.git/git-receive-pack")
    assert sh(f"git -C {site[0]}/repo.git branch --list {scheme}").strip() == scheme


def test_a_path_gets_the_verdict_of_its_plain_form_or_is_refused_as_check_says(agent, debian, requests):
    flags = [
        "--allow-domain",
        "*.test",
        "--allow-request",
        "GET mock.test/simple/",
        "--allow-request",
        "PUT mock.test/hello",
    ]
    sandbox = agent.detach(debian, "sleep 600", *flags)
    for method, path, forwarded in [
        ("GET", "/simple/greeting/", "/simple/greeting/"),
        ("GET", "/%73imple/gr%65eting/?a=/../b", "/simple/greeting/"),
        ("GET", "/simple/@scope%2Fname", "/simple/@scope%2Fname"),
        ("PUT", "/h%65llo", "/hello"),
        ("PUT", "/simple/x", None),
        *(
            ("GET", path, None)
            for path in [
                "/hello",
                "/%68ello",
                "/simple/../hello",
                "/simple/%2e%2e/hello",
                "/simple/..%2fhello",
                "/simple/..;/hello",
                "/simple/%252e%252e/hello",
                "/simple%2fx",
                "//simple/x",
            ]
        ),
    ]:
        for url, version in [
            ("https://mock.test", "--http2"),
            ("https://mock.test", "--http1.1"),
            ("http://mock.test", ""),
        ]:
            requests.clear()
            status = agent.shell(sandbox, f"{STATUS} {version} -X {method} --path-as-is '{url}{path}'")
            assert ([request.path for request in requests], status == "403") == (
                [forwarded] if forwarded else [],
                not forwarded,
            ), path
        assert agent.cli("egress", "check", *flags, "-X", method, f"https://mock.test{path}").returncode == (
            not forwarded
        )
    requests.clear()
    for arguments in [
        "-H 'X-HTTP-Method-Override: DELETE' https://mock.test/simple/",
        "--http2-prior-knowledge http://mock.test/hello",
        "--http1.1 -X POST --data-binary @/usr/bin/curl -H Expect: https://mock.test/hello",
    ]:
        assert agent.shell(sandbox, f"{STATUS} {arguments}") == "403"
    # On a connection that was opened for another name at the same address.
    heads = [f"GET /hello HTTP/1.1\r\nHost: {host}\r\n\r\n" for host in ("unlisted.test", "mock.test")]
    reply = agent.ok("exec", sandbox, *sandboxed.program(sandboxed.exchange, "unlisted.test", 80, *heads))
    assert "NOT_INSPECTED" in reply and [request.values("host") for request in requests] == [
        ["unlisted.test"]
    ]
    assert '"PUT mock.test/simple/x", # new: denied' in agent.ok("egress", "suggest", sandbox)
    agent.ok("kill", sandbox)


def test_a_server_that_closes_is_dialled_again_and_its_unframed_reply_is_whole(agent, debian, outside):
    def answer(connection):
        with outside.tls.wrap_socket(connection, server_side=True) as secure:
            framing = b"Content-Length: 3\r\n" * (b"/framed" in secure.recv(4096))
            secure.sendall(b"HTTP/1.1 200 OK\r\n%b\r\nabc" % framing)

    outside.dns.zone["myapi.test"] = [f"60 A {SPARE}"]
    with outside.mock(443, answer, SPARE):
        script = (
            "curl -fsS --rate 5/s https://myapi.test/framed https://myapi.test/framed https://myapi.test/"
        )
        assert agent.output(debian, script, "--allow-request", "GET myapi.test") == "abc" * 3


def test_python_sets_the_rules_from_afar_and_no_client_sees_them_without_a_mark(agent, debian, requests):
    holdfast, environment = own_package(), environment_of(agent, debian)
    with contextlib.closing(Sdk(agent, False, True)) as sdk:
        egress = holdfast.Egress(
            domains=["*.test", "db.example.com:5432"],
            requests=["GET mock.test/hello"],
            headers={"mock.test:Authorization": "by value"},
        )
        with holdfast.Sandbox(client=sdk.client, environment_id=environment, egress=egress) as sandbox:
            assert has_the_key(agent, sandbox.run_id, requests, "by value")
            run = next(sdk.client.watch_run(sandbox.run_id))
            assert list(run.config.network.egress_policy.strict.allowed_domains) == []
            assert {key: value for key, value in run.labels.items() if key.startswith("holdfast/")} == {
                "holdfast/partial-policy": "true",
                "holdfast/allow-domain": "*.test; db.example.com:5432",
                "holdfast/allow-request": "GET mock.test/hello",
                "holdfast/inject-header": "mock.test:authorization",
            }
            secret = holdfast.create_secret(sdk.client, {"key": KEY})
            with sandbox.fork(
                egress=holdfast.Egress(headers={"mock.test:Authorization": secret.value("key", "Bearer")})
            ) as [copy]:
                assert has_the_key(agent, copy.run_id, requests)
            sandbox.set_egress(holdfast.Egress(domains=["api.test"]))
            run = next(sdk.client.watch_run(sandbox.run_id))
            assert list(run.config.network.egress_policy.strict.allowed_domains) == ["api.test"]
            assert not any(key.startswith("holdfast/") for key in run.labels)
            sandbox.set_egress("unrestricted")
            assert sandbox.exec("curl -fsS http://other.test").exit_code == 0
        assert holdfast.secrets(sdk.client) == [secret]
        holdfast.remove_secret(sdk.client, secret)


def test_pythons_mistakes_are_named_and_send_nothing():
    holdfast, closed = own_package(), NetworkPolicy.deny_all()
    sandbox = functools.partial(holdfast.Sandbox, client=AxernClient("unix:/nowhere"), image="any")
    for mistake, cause in [
        (lambda: holdfast.Egress(requests=["GET a.test; * b.test"]).labels(), "several rules"),
        (lambda: holdfast.Egress(cidrs=["192.0.2.0/24,tcp,80"]), "CIDRRule"),
        (lambda: holdfast.Egress(headers=["a.test:x"]), "is a dict"),
        (lambda: holdfast.Egress(headers={"a.test:x": "Bearer @key.txt"}), "sent as it is"),
        (lambda: holdfast.Egress(headers={"a.test:x": "secret:sec-1/key"}), "sent as it is"),
        (lambda: holdfast.Egress(headers={"a.test:x": holdfast.Secret("sec-1", "", ())}), "secret.value"),
        (lambda: sandbox(egress=closed), "egress takes"),
        (lambda: sandbox(network_policy=holdfast.Egress()), "egress takes"),
        (lambda: sandbox(egress=holdfast.Egress(), network_policy=closed), "not both"),
        (lambda: sandbox().set_egress("deny-all"), "deny_all"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            mistake()


def test_a_rule_that_does_less_than_it_seems_to_gets_a_warning(agent, busybox):
    for flags, warning in [
        (["--allow-request", "GET mock.test", "--allow-domain", "mock.test:8443"], "8443 is not inspected"),
        (["--allow-domain", "host.holdfast.internal:8000"], "use --allow-node-port"),
    ]:
        done = agent.cli("run", *flags, busybox, "true")
        assert done.returncode == 0 and warning in done.stderr, done.stderr


def hoard():
    """Stalls downloads in both versions of HTTP on every connection that it gets, and then asks for more without a pause."""
    import socket
    import ssl
    import time

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    def connect(version):
        return contexts[version].wrap_socket(
            socket.create_connection(("mock.test", 443)), server_hostname="mock.test"
        )

    contexts, held = {version: ssl.create_default_context() for version in ("h2", "http/1.1")}, []
    for version, context in contexts.items():
        context.set_alpn_protocols([version])
    path = b"/repo.git-ballast"
    block = b"\x82\x87\x04%c%b\x01\x09mock.test" % (len(path), path)
    streams = (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + frame(4, 0, 0, b"")
        + b"".join(frame(1, 5, n, block) for n in (1, 3, 5, 7))
    )
    for _ in range(20000):
        try:
            held.append(connect("h2" if len(held) % 2 else "http/1.1"))
            held[-1].sendall(
                b"GET %b HTTP/1.1\r\nHost: mock.test\r\n\r\n" % path if len(held) % 2 else streams
            )
        except OSError:
            print("held", len(held), flush=True)
            time.sleep(0.002)


def browse(count):
    import ssl
    import time
    import urllib.request

    seconds, context = [], ssl.create_default_context()
    for _ in range(count):
        began = time.monotonic()
        assert (
            urllib.request.urlopen("https://api.test", timeout=5, context=context).read().startswith(b"hello")
        )
        seconds.append(time.monotonic() - began)
    return sorted(seconds)


def test_one_sandbox_at_its_caps_starves_no_neighbour_and_egressd_stays_small(agent, debian, site):
    (site[0] / "repo.git-ballast").write_bytes(bytes(8 << 20))
    noisy = sandboxed.start(agent, debian, READ_ONLY, hoard)
    wait_for(lambda: "held" in agent.ok("logs", noisy), 120)
    time.sleep(2)
    seconds = sandboxed.call(agent, debian, ["--allow-request", "GET api.test"], browse, 100)
    peak, held = agent.memory("VmHWM", agent.egressd_pid()), int(agent.ok("logs", noisy).split()[1])
    denied = {(entry["code"], entry["request"] is None) for entry in agent.egress_log("--denied", noisy)}
    agent.ok("kill", noisy)
    print(
        f"the neighbour's median was {seconds[50]:.3f} s and its slowest {seconds[-1]:.3f} s; egressd's peak was {peak >> 20} MiB"
    )
    assert held == 128 and denied == {("TOO_MUCH_DECRYPTED", True), ("TOO_MUCH_DECRYPTED", False)}
    assert seconds[-1] < 2 and peak < 256 << 20
