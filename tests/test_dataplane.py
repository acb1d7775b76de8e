"""The pure verdict, as `egress check` gives it, against what real packets do. HOLDFAST_SEEDS runs more seeds."""

import ipaddress
import json
import os
import random

import pytest

from support import sandboxed
from support.agent import holdfast
from support.outside import ADDRESSES, NODE, NODE6, RESOLVER, SERVED
from support.system import sh
from support.tiers import slow

NAMES = [
    "api.test",
    "x.api.test",
    "myapi.test",
    "other.test",
    "dual.test",
    "six.test",
    "private.test",
    "protected.test",
    "node.test",
]
DOMAIN_RULES = [*NAMES, "*.api.test", "*.test", "*.x.api.test"]
SERVICES = [("tcp", 80), ("tcp", 443), ("tcp", 7000), ("tcp", 7001), ("udp", 7000), ("udp", 7001)]
PORTS = ["80", "443", "7000", "7001", "6999-7000", "7001-7002", "81-442", "1-65535", "444-6999"]


@pytest.fixture(scope="module", autouse=True)
def dual_stack(outside):
    with outside.ipv6():
        yield


def cidr_rule(rng):
    """Near a served address: over it, or just beside it. Some of these no policy may hold."""
    address = ipaddress.ip_address(rng.choice([*SERVED, NODE, NODE6])) + rng.choice([0, 0, 0, 1])
    net = ipaddress.ip_network(
        (address, max(0, address.max_prefixlen - rng.choice([0, 0, 1, 3, 8, 24, 128]))), strict=False
    )
    return f"--allow-cidr={net},{rng.choice(['tcp', 'tcp', 'udp'])},{','.join(rng.sample(PORTS, rng.randint(1, 2)))}"


def policy(rng, seed):
    names = rng.sample(DOMAIN_RULES, rng.randint(1, 4))
    if seed % 8 >= 6:
        return [f"--deny-dns={name}" for name in names] if seed % 8 == 6 else []
    rules = [
        rule
        for rule in (cidr_rule(rng) for _ in range(rng.randint(1, 8)))
        if holdfast("egress", "check", rule, "a.test").returncode != 2
    ]
    return rules + [f"--allow-domain={name}" for name in names if seed % 8 or not rules]


def destination(rng):
    name = rng.choice([None, rng.choice(NAMES), rng.choice(NAMES)])
    return (
        name,
        rng.choice(ADDRESSES[name] if name else [*SERVED, NODE, NODE6]),
        *rng.choice(SERVICES + SERVICES[:2]),
    )


def reach_each(destinations):
    import select
    import socket
    import ssl

    context = ssl._create_unverified_context()

    def reach(name, address, protocol, port):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        if name:
            socket.getaddrinfo(name, port, family)
        with socket.socket(
            family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
        ) as connection:
            connection.settimeout(5)
            connection.connect((address, port))
            with (
                context.wrap_socket(connection, server_hostname=name) if port == 443 else connection as stream
            ):
                host = name or (f"[{address}]" if ":" in address else address)
                stream.send(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
                assert protocol == "tcp" or select.select([stream], [], [], 5)[0]
                return stream.recv(99).startswith((b"HTTP/1.1 200", b"GET"))

    def attempt(one):
        try:
            return reach(*one)
        except (ConnectionRefusedError, socket.gaierror, ssl.SSLError):
            return False

    return [attempt(one) for one in destinations]


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, int(os.environ["HOLDFAST_SEEDS"])))])
def test_they_agree(agent, debian, outside, seed):
    rng = random.Random(seed)
    flags, destinations = policy(rng, seed), list(dict.fromkeys(destination(rng) for _ in range(80)))
    verdicts = []
    for name, address, protocol, port in destinations:
        target = (
            [f"{protocol}://{name}:{port}", "--address", address]
            if name
            else [f"{protocol}://[{address}]:{port}"]
        )
        verdicts.append(json.loads(holdfast("egress", "check", "--json", *flags, *target).stdout))
    expected = {
        one: verdict["verdict"] == "allow" for one, verdict in zip(destinations, verdicts, strict=True)
    }

    outside.arrivals()
    reached = sandboxed.call(agent, debian, flags, reach_each, destinations)
    assert dict(zip(destinations, reached, strict=True)) == expected, flags
    arrived = {(packet.destination, packet.protocol, packet.port) for packet in outside.arrivals()}
    assert arrived - {(RESOLVER, "udp", 53)} == {one[1:] for one, allowed in expected.items() if allowed}, (
        flags
    )
    logged = {entry["code"] for entry in agent.egress_log(agent.latest())}
    assert logged - {None} == {verdict["code"] for verdict in verdicts} - {None}, flags


def test_the_rules_that_go_by_netlink_are_those_that_nft_loads(new_agent, busybox):
    agent = new_agent(
        "network.node_ports = [8000, 8001, 9000]\nnetwork.max_new_connections_per_second = 77"
    ).start()
    edges = ["--allow-cidr=0.0.0.0/0,udp,1,3-9,65535", "--allow-cidr=2001:db8::/33,tcp,65000-65535"]
    named = [
        "--allow-domain=api.test",
        "--allow-domain=other.test:81",
        "--allow-node-port=8000",
        "--allow-node-port=9000",
    ]
    ports = ",".join(map(str, range(2, 514, 2)))
    largest = [f"--allow-cidr=198.18.{number}.0/24,tcp,{ports}" for number in range(256)]
    for flags in [edges, named, largest, *(policy(random.Random(seed), seed) for seed in range(8))]:
        agent.detach(busybox, "sleep 600", "--ephemeral-storage=4Mi", *flags)
    links = [json.loads(path.read_text())["port"] for path in agent.state_dir.glob("sandboxes/*/record.json")]
    chains = {f"p{link['serial']:08x}": link["serial"] for link in links if link and link["sandbox"]}

    def loaded():
        listing = json.loads(sh(f"{agent.in_gateway} nft --json list ruleset"))["nftables"]
        rules = [one["rule"] for one in listing if "rule" in one]
        sets = [one.get("set") or one["map"] for one in listing if one.keys() & {"set", "map"}]
        elements = [
            f"{one['name']} {element}"
            for one in sets
            if "rate" not in one["name"]
            for element in one.get("elem", [])
        ]
        return {
            chain: (
                [rule["expr"] for rule in rules if rule["chain"] == chain],
                sorted(one for one in elements if chain in one or str(serial) in one),
            )
            for chain, serial in chains.items()
        }

    by_netlink = loaded()
    assert len(by_netlink) == 11 and all(
        len(rules) > 8 and len(elements) == 6 for rules, elements in by_netlink.values()
    )
    # A new agent loads all of them afresh, as one script.
    agent.stop()
    agent.start()
    assert loaded() == by_netlink
