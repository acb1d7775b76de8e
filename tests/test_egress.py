"""Egress policies, from a Debian sandbox. Each denial is checked against the test host's own record."""

import hashlib
import json
import socket
from pathlib import Path

import pytest

from support.names import encode_name
from support.outside import NODE, PRIVATE, RESOLVER, WEB, Outside, in_namespace
from support.system import sh

STRICT = ["--allow-domain", "api.test", "--allow-cidr", f"{WEB}/32,tcp,7000"]
EXCHANGE = """
import socket, sys
with socket.create_connection((sys.argv[1], 80), 5) as connection:
    connection.sendall(sys.argv[2].encode())
    print(connection.makefile().read())
"""
DATAGRAM = """
import socket, sys
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
    udp.settimeout(5)
    udp.connect((sys.argv[1], int(sys.argv[2])))
    udp.send(bytes.fromhex(sys.argv[3]))
    try:
        print(udp.recv(2048).hex())
    except ConnectionRefusedError:
        print("refused")
"""


@pytest.fixture
def curl(agent, debian, outside):
    """Runs curl in a sandbox. Returns its exit code, its output, its own timing and what arrived."""

    def run(flags, arguments):
        outside.arrivals()
        script = f'echo "$CA" >/ca; curl -sS --fail-with-body -m 10 --cacert /ca -w "\\n%{{time_total}}" {arguments}'
        done = agent.run(debian, script, "-e", f"CA={outside.ca}", *flags)
        body, _, seconds = done.stdout.rpartition("\n")
        return done.returncode, body + done.stderr, float(seconds), outside.arrivals()

    return run


@pytest.fixture
def python(agent, debian, outside):
    def run(flags, program, *arguments):
        outside.arrivals()
        done = agent.cli("run", *flags, debian, "--", "python3", "-c", program, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), outside.arrivals()

    return run


def besides_lookups_of(name, packets):
    return [packet for packet in packets if not (packet.port == 53 and encode_name(name) in packet.payload)]


@pytest.mark.parametrize(
    ("url", "port"), [("http://api.test", 80), ("https://api.test", 443), (f"http://{WEB}:7000", 7000)]
)
def test_what_is_allowed_arrives(curl, url, port):
    code, output, _, arrived = curl(STRICT, f"{url}/page")
    assert (code, output) == (0, f"hello {url.split('//')[1]}/page\n")
    assert {(packet.source, packet.port) for packet in besides_lookups_of("api.test", arrived)} == {
        (NODE, port)
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("http://other.test", "Could not resolve host"),
        ("http://myapi.test", "Could not resolve host"),
        (f"--resolve other.test:80:{WEB} http://other.test", "a request for other.test"),
        (f"--resolve other.test:443:{WEB} https://other.test", "access denied"),
        ("-H 'Host: other.test' http://api.test", "a request for other.test"),
        (f"http://{WEB}", "403"),
        (f"-k https://{WEB}", "access denied"),
        (f"--resolve api.test:80:{RESOLVER} http://api.test", "does not resolve to this address"),
        ("http://api.test:7001", "Couldn't connect"),
        (f"http://{RESOLVER}:7000", "Couldn't connect"),
        ("-p -x http://api.test:80 http://other.test", "403"),
    ],
)
def test_what_is_denied_fails_at_once_and_nothing_arrives(curl, arguments, words):
    code, output, seconds, arrived = curl(STRICT, arguments)
    assert code != 0 and words in output and seconds < 1
    assert besides_lookups_of("api.test", arrived) == []


def test_a_wildcard_covers_what_is_below_and_an_alias_needs_no_rule_for_its_target(curl):
    flags = ["--allow-domain", " *.API.test", "--allow-domain", "alias.test"]
    codes = {
        name: curl(flags, f"https://{name}")[0]
        for name in ("x.api.test", "api.test", "alias.test", "edge.cdn.test")
    }
    assert codes == {"x.api.test": 0, "api.test": 6, "alias.test": 0, "edge.cdn.test": 6}


def test_every_request_on_a_connection_is_checked(python):
    requests = "".join(
        f"GET /{n} HTTP/1.1\r\nHost: {host}.test\r\n\r\n" for n, host in enumerate(["api", "api", "other"])
    )
    output, arrived = python(STRICT, EXCHANGE, "api.test", requests)
    assert output.index("hello api.test/0") < output.index("hello api.test/1") < output.index("403 Forbidden")
    assert not any(b"other.test" in packet.payload for packet in arrived)


@pytest.mark.parametrize(
    "how", ["-T /body http://api.test", "-T - http://api.test </body", "-T /body https://api.test"]
)
def test_large_bodies_arrive_whole(agent, debian, outside, how):
    script = f'echo "$CA" >/ca; seq 1000000 >/body; curl -sS -m 30 --cacert /ca {how}'
    expected = hashlib.sha256(sh("seq 1000000").encode()).hexdigest()
    assert agent.output(debian, script, "-e", f"CA={outside.ca}", *STRICT).strip() == expected


def test_udp_passes_only_by_a_rule_for_udp(python):
    flags = [*STRICT, "--allow-cidr", f"{WEB},udp,7001"]
    assert python(flags, DATAGRAM, WEB, "7001", "c0ffee")[0] == "c0ffee"
    for port in ("7000", "443"):
        assert python(flags, DATAGRAM, WEB, port, "c0ffee") == ("refused", [])


def test_dns_deny_follows_aliases_and_blocks_nothing_else(curl):
    flags = ["--deny-dns", "*.cdn.test"]
    assert [
        curl(flags, url)[0] for url in ("http://alias.test", "https://other.test", f"http://{WEB}:7001")
    ] == [6, 0, 0]


def test_deny_all_has_no_link_and_no_policy_is_unrestricted(curl):
    assert curl([], f"http://other.test:7001 http://{PRIVATE}")[0] == 0
    for url in ("http://api.test", f"http://{WEB}:7001"):
        code, _, seconds, arrived = curl(["--deny-all"], url)
        assert code != 0 and seconds < 1 and arrived == []


def test_a_cidr_rule_opens_an_allowed_names_private_address(curl):
    flags = ["--allow-domain", "private.test", "--allow-cidr", f"{PRIVATE},tcp,80"]
    assert [curl(flags, f"{scheme}://private.test")[0] for scheme in ("http", "https")] == [0, 35]


def test_the_node_does_not_become_a_router_for_others(agent, outside):
    sh(f"""
        ip netns add behind
        ip link add lan type veth peer eth0 netns behind
        ip address add 203.0.113.1/24 dev lan
        ip -n behind address add 203.0.113.2/24 dev eth0
        ip link set lan up
        ip -n behind link set eth0 up
        ip -n outside route add 203.0.113.0/24 via {NODE}
    """)

    def udp():
        return socket.socket(socket.AF_INET, socket.SOCK_DGRAM)

    try:
        with (
            in_namespace("/run/netns/behind", udp) as listener,
            in_namespace(Outside.NAMESPACE, udp) as stranger,
            udp() as node,
        ):
            listener.bind(("", 7000))
            listener.settimeout(5)
            stranger.sendto(b"from the stranger", ("203.0.113.2", 7000))
            node.sendto(b"from the node", ("203.0.113.2", 7000))
            assert listener.recv(100) == b"from the node"
            listener.settimeout(0.5)
            with pytest.raises(TimeoutError):
                listener.recv(100)
    finally:
        sh("ip link delete lan; ip netns delete behind")


@pytest.mark.parametrize(
    "text",
    [
        f'\ufeff[strict]\r\nallowed_domains = [" API.Test "]\r\nallowed_cidrs = ["{WEB}/32, TCP, 7000"]\r\n',
        json.dumps(
            {
                "strict": {
                    "allowedDomains": ["api.test"],
                    "allowedCidrs": [{"cidr": WEB, "protocol": "tcp", "ports": [7000]}],
                }
            }
        ),
    ],
    ids=["toml", "json"],
)
def test_a_policy_file_does_what_the_flags_do(curl, tmp_path, text):
    (tmp_path / "policy").write_bytes(text.encode())
    urls = ("https://api.test", f"http://{WEB}:7000", f"http://{WEB}:7001")
    assert [curl(["--policy", tmp_path / "policy"], url)[0] for url in urls] == [0, 0, 7]


@pytest.mark.skipif(not Path("/proc/sys/net/bridge").exists(), reason="br_netfilter is not loaded")
def test_frames_that_cross_one_of_the_nodes_own_bridges_are_left_alone(new_agent):
    sh("""
        sysctl -qw net.bridge.bridge-nf-call-iptables=1
        ip link add guests up type bridge
        ip address add 203.0.113.1/24 dev guests
        for n in 2 3; do
            ip netns add guest$n
            ip link add guest$n up master guests type veth peer eth0 netns guest$n
            ip -n guest$n address add 203.0.113.$n/24 dev eth0
            ip -n guest$n link set eth0 up
        done
    """)
    try:
        new_agent().start()
        assert sh("sysctl -n net.ipv4.conf.guests.forwarding") == "1\n"
        with in_namespace("/run/netns/guest2", lambda: socket.create_server(("", 7000))):
            in_namespace(
                "/run/netns/guest3", lambda: socket.create_connection(("203.0.113.2", 7000), 5)
            ).close()
    finally:
        sh("ip link delete guests; for n in 2 3; do ip link delete guest$n; ip netns delete guest$n; done")


def test_a_sandbox_has_a_cap_on_open_connections_and_gets_closed_ones_back(new_agent, debian):
    program = f"""if True:
        import socket, time
        for _ in range(2):
            held = []
            try:
                while len(held) < 200:
                    held.append(socket.create_connection(("{WEB}", 7000), 5))
            except ConnectionRefusedError:
                print(len(held))
            for connection in held:
                connection.close()
            time.sleep(1)
    """
    done = new_agent("[network]\nmax_connections = 64").start().cli("run", debian, "python3", "-c", program)
    assert [50 < int(count) <= 64 for count in done.stdout.split()] == [True, True], done.stdout + done.stderr


def test_an_empty_or_omitted_list_denies_all_and_an_empty_name_is_an_error(agent, curl, debian, tmp_path):
    policy = tmp_path / "policy"
    for text in ("[strict]", "[strict]\nallowed_domains = []", '{"strict": {}}'):
        policy.write_text(text)
        code, _, seconds, arrived = curl(["--policy", policy], f"http://api.test http://{WEB}")
        assert code != 0 and seconds < 1 and arrived == []
    policy.write_text('[strict]\nallowed_domains = [""]')
    refused = agent.run(debian, "true", "--policy", policy)
    assert refused.returncode == 125 and "it is empty" in refused.stderr
