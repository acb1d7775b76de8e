"""A name's other ports, private addresses, the search list, the node's ports, a proxy, and the rate of connections."""

import contextlib
import subprocess
import threading
from pathlib import Path

import pytest

from support import registries, sandboxed
from support.agent import Agent
from support.outside import MOCK, NODE, PRIVATE, RESOLVER, SPARE, WEB, Server, Web
from support.system import sh, wait_for
from vm import ASSETS

NODE_PORT, OTHER_PORT = 18080, 18081
POSTGRES = "/usr/lib/postgresql/15/bin"


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside):
    shared = Agent(tmp_path_factory.mktemp("agent"), f"network.node_ports = [{NODE_PORT}]")
    yield shared.start()
    shared.close()


@pytest.fixture
def services(tmp_path, outside):
    """sshd and PostgreSQL on the test host. Yields an image with their clients, and the key to log in with."""
    root = tmp_path / "root"
    sh(
        f"cp -a {ASSETS}/services/root {root}; chown -R 0:0 {root}; chmod 1777 {root}/tmp; mkdir -p {root}/run/sshd"
    )
    script = f"""
        mount --rbind /dev {root}/dev; exec chroot {root} /bin/sh -ec '
        ssh-keygen -q -t ed25519 -N "" -f /key
        /usr/sbin/sshd -f /dev/null -h /key -o AuthorizedKeysFile=/key.pub -o StrictModes=no
        exec busybox su postgres -c "{POSTGRES}/initdb --no-sync --no-locale -A trust /tmp/db
            echo host all all all trust >>/tmp/db/pg_hba.conf; exec {POSTGRES}/postgres -D /tmp/db -h 0.0.0.0 -k /tmp"'
    """
    command = [
        "nsenter",
        f"--net={outside.NAMESPACE}",
        "unshare",
        "--mount",
        "--ipc",
        "--pid",
        "--kill-child",
        "sh",
        "-ec",
        script,
    ]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as servers:
        try:
            wait_for(
                lambda: "ready to accept" in (tmp_path / "log").read_text(), 90, (tmp_path / "log").read_text
            )
            yield f"rootfs:{ASSETS}/services/root", root / "key"
        finally:
            servers.kill()


def test_real_ssh_and_psql_by_name_across_a_change_of_the_address(agent, outside, services):
    image, key = services
    flags = ["--allow-domain", "db.test:22", "--allow-domain", "db.test:5432", "--allow-domain", "api.test"]
    sandbox = agent.detach(image, "busybox sleep 600", *flags, "--secret-file", f"{key}:/key")
    ssh = "ssh -q -i /key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null root@{} 'set -- $SSH_CONNECTION; echo $3'"
    psql = POSTGRES + "/psql -h {} -U postgres -Atc 'select inet_server_addr()'"

    def answers(host):
        return [
            agent.cli("exec", sandbox, "sh", "-c", client.format(host)).stdout.strip()
            for client in (ssh, psql)
        ]

    outside.dns.zone["db.test"] = [f"1 A {MOCK}"]
    assert answers("db.test") == [MOCK, MOCK]
    session = [f"{POSTGRES}/psql", "-h", "db.test", "-U", "postgres", "-At"]
    with agent.popen("exec", "-i", sandbox, *session, stdin=subprocess.PIPE) as kept_open:

        def ask():
            print("select inet_server_addr();", file=kept_open.stdin, flush=True)
            return kept_open.stdout.readline().strip()

        assert ask() == MOCK
        outside.arrivals()
        assert answers(SPARE) == answers("api.test") == ["", ""]
        assert [packet for packet in outside.arrivals() if packet.destination in (SPARE, WEB)] == []
        outside.dns.zone["db.test"] = [f"1 A {SPARE}"]
        wait_for(lambda: answers("db.test") == [SPARE, SPARE])
        assert ask() == MOCK
    assert agent.cli("exec", sandbox, "busybox", "wget", "-qO-", "http://db.test").returncode == 1
    agent.ok("kill", sandbox)
    log = {
        (entry["name"], entry["port"], entry["rule"] or entry["code"]) for entry in agent.egress_log(sandbox)
    }
    assert {("db.test", 22, "db.test:22"), ("api.test", 5432, "NO_RULE"), (None, 22, "NO_RULE")} <= log
    assert '"api.test:5432", # new' in agent.ok("egress", "suggest", sandbox)


def fetch(agent, image, flags, *urls):
    script = "".join(f"curl -fs -m 5 -o /dev/null {url} && echo yes || echo no\n" for url in urls)
    return [word == "yes" for word in agent.output(image, script, *flags).split()]


def test_a_private_address_is_for_its_own_name(agent, debian, outside):
    outside.dns.zone["secret.test"] = [f"60 A {PRIVATE}"]
    flags = [
        "--allow-domain",
        "*.test",
        "--allow-domain",
        "private.test:7000",
        "--allow-domain",
        "secret.test:7001",
    ]
    flags += ["--allow-private", "private.test"]
    urls = [
        "http://private.test",
        "http://private.test:7000",
        "http://secret.test",
        "http://secret.test:7001",
    ]
    outside.arrivals()
    assert fetch(agent, debian, flags, *urls) == [True, True, False, False]
    assert not any(b"secret.test" in packet.payload or packet.port == 7001 for packet in outside.arrivals())
    assert [agent.cli("egress", "check", *flags, "--address", PRIVATE, url).returncode for url in urls] == [
        0,
        0,
        1,
        1,
    ]
    assert "no rule allows that name" in agent.refusal("run", "--allow-private", "a.test", debian, "true")


def test_a_names_port_opens_neither_the_node_nor_a_protected_address(agent, debian, outside):
    flags = [
        "--allow-domain",
        f"*.test:{OTHER_PORT}",
        "--allow-domain",
        "*.test:7000",
        "--allow-private",
        "*.test",
    ]
    urls = [
        f"http://node.test:{OTHER_PORT}",
        "http://protected.test:7000",
        "http://other.test:7000",
        "http://api.test:7000",
    ]
    outside.dns.zone["other.test"] = [f"60 A {SPARE}"]
    rule = f"ip daddr {SPARE} tcp dport 7000 dnat to {NODE}:{OTHER_PORT}"
    sh(f"nft 'table ip detour {{ chain c {{ type nat hook output priority -100; {rule}; }}; }}'")
    try:
        with on_the_node(OTHER_PORT) as callers:
            assert fetch(agent, debian, flags, *urls) == [False, False, False, True] and callers == []
    finally:
        sh("nft delete table ip detour")
        outside.dns.zone["other.test"] = outside.dns.zone["api.test"]


@contextlib.contextmanager
def on_the_node(port):
    """Yields the local addresses at which it has been called."""
    called = []

    def handle(connection, *rest):
        called.append(connection.getsockname()[0])
        Web(connection, *rest)

    with Server("0.0.0.0", port, handle) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield called
        finally:
            server.shutdown()


def test_only_a_port_that_both_the_node_and_the_policy_list_is_open(agent, debian):
    urls = [
        f"http://{host}:{port}"
        for port in (NODE_PORT, OTHER_PORT)
        for host in ("host.holdfast.internal", NODE)
    ]
    flags = ["--allow-node-port", NODE_PORT]
    with on_the_node(NODE_PORT) as called, on_the_node(OTHER_PORT) as other:
        assert fetch(agent, debian, flags, *urls) == [True, True, False, False]
        assert fetch(agent, debian, [], *urls) == [False] * 4
        assert (called, other) == (["127.0.0.1", NODE], [])
    assert f"allowed_node_ports = [\n  {NODE_PORT}, # new" in agent.ok("egress", "suggest", agent.latest())
    assert [
        agent.cli("egress", "check", "--config", agent.config, *flags, url).returncode for url in urls
    ] == [0, 0, 1, 1]
    assert "network.node_ports does not list it" in agent.refusal(
        "run", "--allow-node-port", OTHER_PORT, debian, "true"
    )
    assert "--allow-node-port" in agent.run(debian, "true", "--allow-cidr", f"{NODE},tcp,{NODE_PORT}").stderr


def test_a_short_name_is_found_if_the_policy_allows_the_whole_one(new_agent, debian, outside):
    outside.dns.zone |= {f"{name}.corp.test": [f"60 A {WEB}"] for name in ("wiki", "payroll")}
    flags = ["--allow-domain", "wiki.corp.test", "--allow-domain", "wiki.corp.test:7000"]
    resolv_conf = Path("/etc/resolv.conf")
    resolv_conf.write_text(
        f"search old.test\nnameserver {RESOLVER}\nsearch\tnone.test Corp.test. a/b # and.test\n"
    )
    try:
        agent = new_agent().start()
        outside.dns.asked.clear()
        urls = [
            "http://wiki",
            "http://wiki:7000",
            "http://payroll",
            "-H Host:payroll http://wiki",
            "http://api.test",
        ]
        assert fetch(agent, debian, flags, *urls) == [True, True, False, False, False]
        assert {name for name, *_ in outside.dns.asked} == {"wiki.corp.test"}
        suggestion = agent.ok("egress", "suggest", agent.latest())
        assert '"api.test",' in suggestion and "api.test.corp.test" not in suggestion
        assert agent.output(debian, "grep search /etc/resolv.conf") == "search none.test corp.test\n"
    finally:
        resolv_conf.write_text(f"nameserver {RESOLVER}\n")


@pytest.mark.parametrize("by_name", [False, True])
def test_allowed_names_go_through_the_proxy_with_the_same_checks(
    new_agent, debian, outside, authority, tmp_path, by_name
):
    config = f"""[network]
        upstream_proxy = "http://user:p%61ss@localhost:8888"
        upstream_proxy_by_name = {str(by_name).lower()}
        inspect_requests = true
        egressd_uid = 60901
        extra_ca_file = "{authority.certificate}"
    """
    agent = new_agent(config).start()
    flags = [
        flag
        for name in ("api.test", "api.test:7000", "private.test", "node.test")
        for flag in ("--allow-domain", name)
    ]
    flags += ["--allow-request", "GET x.api.test"]
    allowed = ["http://api.test", "https://api.test", "http://api.test:7000", "https://x.api.test"]
    denied = [
        "http://other.test",
        "-H Host:other.test http://api.test",
        "http://private.test",
        "http://node.test",
    ]
    # The proxy is now the only way out for egressd.
    sh(
        f"nft 'table ip wall {{ chain c {{ type filter hook output priority 0; skuid 60901 ip daddr {WEB} reject; }}; }}'"
    )
    try:
        with registries.proxy(tmp_path, "user", "pass"):
            assert fetch(agent, debian, flags, *allowed, *denied) == [True] * 4 + [False] * 4
        asked = [
            line.split()[-2]
            for line in (tmp_path / "proxy.log").read_text().splitlines()
            if ": CONNECT " in line
        ]
        hosts = ["api.test"] * 3 + ["x.api.test"] if by_name else [WEB] * 4
        assert asked == [f"{host}:{port}" for host, port in zip(hosts, (80, 443, 7000, 443), strict=True)]
        with registries.proxy(tmp_path, "user", "other"):
            assert "network.upstream_proxy: it answers CONNECT with 40" in agent.output(
                debian, "curl -s http://api.test", *flags
            )
    finally:
        sh("nft delete table ip wall")
    agent.ok("support-bundle", "--config", agent.config, "-o", tmp_path / "bundle.tar.gz")
    bundle = sh(f"tar -xOf {tmp_path}/bundle.tar.gz")
    assert "http://localhost:8888" in bundle and "user:p" not in bundle


def connect_often(address, count):
    import contextlib
    import socket
    import time

    began, made = time.monotonic(), 0
    for _ in range(count):
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((address, 7000), 5):
            made += 1
    seconds = time.monotonic() - began
    time.sleep(0.2)
    socket.create_connection((address, 7000), 5).close()
    return made, seconds


def test_the_rate_of_new_connections_is_capped_only_where_that_is_set(agent, new_agent, debian, outside):
    flags = ["--allow-cidr", f"{WEB},tcp,7000"]
    assert sandboxed.call(agent, debian, flags, connect_often, WEB, 300)[0] == 300
    capped = new_agent("network.max_new_connections_per_second = 20").start()
    outside.arrivals()
    made, seconds = sandboxed.call(capped, debian, flags, connect_often, WEB, 300)
    arrived = {packet.payload[:2] for packet in outside.arrivals() if packet.port == 7000}
    assert 20 <= made <= 41 + 20 * seconds and made < 300 and len(arrived) <= made + 1
    assert {entry["code"] for entry in capped.egress_log("--denied")} == {"TOO_MANY_NEW_CONNECTIONS"}
