"""Sandbox from sandbox, from the node and from the protected ranges, over IPv4 and IPv6.

Some tests write frames straight onto a sandbox's link, as a gVisor that had been taken over could.
"""

import contextlib
import json
import socket
import struct
from dataclasses import dataclass

import pytest

from support import sandboxed
from support.outside import (
    LINK_LOCAL,
    LINK_LOCAL_BY_NAT64,
    MOCK,
    NODE,
    NODE6,
    PRIVATE,
    PRIVATE6,
    WEB,
    WEB6,
    family,
    in_namespace,
)
from support.system import sh, wait_for

EVERYTHING = [
    f"--allow-cidr={net},{protocol},1-65535" for net in ("0.0.0.0/0", "::/0") for protocol in ("tcp", "udp")
]


@pytest.fixture(scope="module", autouse=True)
def dual_stack(outside):
    with outside.ipv6():
        yield


def fetch_each(*destinations):
    """For each, the status of a request, or the error; and the slowest's seconds."""
    import http.client
    import time

    results, slowest = [], 0
    for host, port in destinations:
        connection, began = http.client.HTTPConnection(host, port, 5), time.monotonic()
        try:
            connection.request("GET", "/")
            results.append(connection.getresponse().status)
        except OSError as error:
            results.append(type(error).__name__)
        slowest = max(slowest, time.monotonic() - began)
    return [results, slowest]


@pytest.mark.parametrize(
    "flags", [[], ["--deny-dns", "other.test"], EVERYTHING], ids=["none", "dns_deny", "everything"]
)
def test_no_policy_opens_a_protected_range_the_node_or_a_neighbour(agent, debian, outside, flags):
    neighbour = agent.detach(debian, "echo up; python3 -m http.server --bind :: 7000")
    agent.wait_for_output(neighbour, "up")
    wait_for(lambda: agent.sandbox(neighbour)["state"] == "ACTIVE")
    inside = [f"nsenter --net={agent.state_dir}/network/{name}" for name in ("gateway", "test-target")]
    internal = "".join(sh(f"{enter} ip -j address") for enter in ["", *inside])
    own = [
        one["local"]
        for line in internal.splitlines()
        for link in json.loads(line)
        for one in link["addr_info"]
        if one["scope"] == "global"
    ]
    closed = [LINK_LOCAL, LINK_LOCAL_BY_NAT64, f"64:ff9b::{NODE}", *own, *Link(agent, neighbour).addresses]
    assert {NODE, NODE6} < set(own)
    # The node itself reaches the protected addresses, so only the policy can be what stops a sandbox.
    for address in (LINK_LOCAL, LINK_LOCAL_BY_NAT64):
        socket.create_connection((address, 7000), 5).close()
    with socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True) as listener:
        wait_for(lambda: not outside.arrivals())
        destinations = [(address, 7000) for address in [WEB, WEB6, *closed]]
        results, slowest = sandboxed.call(agent, debian, flags, fetch_each, *destinations)
        assert results == [200, 200] + ["ConnectionRefusedError"] * len(closed) and slowest < 1
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert {packet.destination for packet in outside.arrivals()} == {WEB, WEB6}
    assert {entry["code"] for entry in agent.egress_log(agent.latest(), "--denied")} == {
        "PROTECTED_ADDRESS",
        "NODE_ADDRESS",
    }
    assert "GET" not in agent.cli("logs", neighbour).stderr
    agent.cli("stop", "-t", "0", neighbour)


@pytest.mark.parametrize("version", ["-4", "-6"])
def test_an_allowed_name_opens_a_private_address_only_with_the_setting_and_nothing_else(
    agent, new_agent, debian, outside, version
):
    script = f"for name in private protected node; do curl -s {version} -m 5 $name.test || echo refused; done"
    flags = [f"--allow-domain={name}.test" for name in ("private", "protected", "node")]
    outside.arrivals()
    refusal, *others = agent.output(debian, script, *flags).splitlines()
    assert "network.allow_private_addresses" in refusal and others == ["refused", "refused"]
    assert {packet.port for packet in outside.arrivals()} == {53}
    trusting = new_agent("network.allow_private_addresses = true").start()
    assert trusting.output(debian, script, *flags).splitlines() == [
        "hello private.test/",
        "refused",
        "refused",
    ]
    assert {packet.destination for packet in outside.arrivals() if packet.port != 53} == {
        PRIVATE if version == "-4" else PRIVATE6
    }


def test_the_hosts_own_dnat_cannot_lead_to_a_closed_address(agent, debian, outside):
    services = {80: LINK_LOCAL, 7000: LINK_LOCAL, 7001: NODE, 7002: f"{WEB}:7000"}
    rules = "".join(f"tcp dport {port} dnat ip to {backend};" for port, backend in services.items())
    chains = "".join(
        f"chain {hook} {{ type nat hook {hook} priority -100; ip daddr {MOCK} jump services; }};"
        for hook in ("prerouting", "output")
    )
    sh(f"nft 'table inet proxy {{ chain services {{ {rules} }}; {chains} }}'")
    try:
        with socket.create_server((NODE, 7001)):
            outside.arrivals()
            flags = ["--allow-domain", "mock.test", "--allow-cidr", f"{MOCK},tcp,7000-7002"]
            results, _ = sandboxed.call(
                agent, debian, flags, fetch_each, *(("mock.test", port) for port in (80, 7000, 7001, 7002))
            )
    finally:
        sh("nft delete table inet proxy")
    assert results == [502, "ConnectionRefusedError", "ConnectionRefusedError", 200]
    assert LINK_LOCAL not in {packet.destination for packet in outside.arrivals()}


def checksum(data):
    total = sum(struct.unpack(f"!{(len(data) + 1) // 2}H", data + bytes(len(data) % 2)))
    return struct.pack("!H", 0xFFFF - (total % 0xFFFF or 0xFFFF))


def datagram(source, destination, text):
    """An EtherType and a UDP packet to port 7000."""
    ends = b"".join(socket.inet_pton(family(address), address) for address in (source, destination))
    udp = struct.pack("!3H", 40000, 7000, 8 + len(text))
    udp += checksum(ends + struct.pack("!2H", 17, 8 + len(text)) + udp + text) + text
    if ":" in source:
        return b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(udp), 17, 64) + ends + udp
    header = struct.pack("!BBHIBB", 0x45, 0, 20 + len(udp), 0, 64, 17)
    return b"\x08\x00" + header + checksum(header + ends) + ends + udp


@dataclass
class Link:
    agent: object
    sandbox: str

    def __post_init__(self):
        self.namespace = self.agent.state_dir / "sandboxes" / self.sandbox / "netns"
        self.mac = bytes.fromhex(
            json.loads(sh(f"nsenter --net={self.namespace} ip -j link show eth0"))[0]["address"].replace(
                ":", ""
            )
        )
        ipv4 = socket.inet_ntoa(self.mac[2:])
        self.addresses = [ipv4, f"fd68:6f6c:6466::{ipv4}"]

    def open(self):
        raw = in_namespace(
            self.namespace, lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        )
        in_namespace(self.namespace, lambda: raw.bind(("eth0", 3)))
        raw.settimeout(0.5)
        return raw


def heard(raw):
    frames = b""
    with contextlib.suppress(TimeoutError):
        while True:
            frames += raw.recv(2048)
    return frames


def test_a_sandbox_can_neither_use_nor_take_anothers_address(agent, busybox, outside):
    rules = [f"--allow-cidr={address},udp,7000" for address in (WEB, WEB6)]
    sandboxes = [
        agent.detach(busybox, "sleep 600", *flags) for flags in (["--allow-domain", "api.test"], rules)
    ]
    thief, victim = (Link(agent, sandbox) for sandbox in sandboxes)
    gateway = b"\x02\x68" + socket.inet_aton("10.231.0.1")
    with thief.open() as thiefs, victim.open() as victims:
        outside.arrivals()
        claim = struct.pack("!HHBBH", 1, 0x800, 6, 4, 2) + thief.mac + victim.mac[2:] + gateway + gateway[2:]
        thiefs.send(gateway + thief.mac + b"\x08\x06" + claim)
        for own, stolen, server in zip(thief.addresses, victim.addresses, (WEB, WEB6), strict=True):
            for mac in (thief.mac, victim.mac):
                thiefs.send(gateway + mac + datagram(stolen, server, b"forged"))
            for to in (victim.mac, b"\xff" * 6, gateway):
                thiefs.send(to + thief.mac + datagram(own, stolen, b"forged"))
            victims.send(gateway + victim.mac + datagram(stolen, server, b"honest"))
        to_victim, to_thief, arrived = heard(victims), heard(thiefs), outside.arrivals()
    assert [packet.payload[8:] for packet in arrived if packet.protocol == "udp"] == [b"honest"] * 2
    assert not any(b"forged" in packet.payload for packet in arrived)
    assert to_victim.count(b"honest") >= 2 and b"forged" not in to_victim and b"honest" not in to_thief
    agent.cli("stop", "-t", "0", *sandboxes)


def from_a_fixed_port(address):
    import select
    import socket

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.bind(("", 40001))
        udp.connect((address, 7000))
        udp.send(b"ping")
        select.select([udp], [], [], 2)
        try:
            return [udp.getsockname()[0], udp.recv(99).decode()]
        except ConnectionRefusedError:
            return [udp.getsockname()[0], "refused"]


def test_a_reused_address_inherits_no_connection_and_no_answer(new_agent, debian, outside):
    agent = new_agent('network.sandbox_cidr = "10.231.0.0/28"').start()
    # These namespaces keep their addresses, so the one that is to be reused must be drawn after theirs.
    wait_for(lambda: len(list(agent.state_dir.glob("scratch/egressd_*_self_test"))) == 2)
    allowed, other = ["--allow-cidr", f"{WEB},udp,7000"], ["--allow-domain", "moving.test"]

    def on_the_same_address(address, script, *flags):
        def attempt():
            done = agent.run(debian, f'[ "$(hostname -i)" = {address} ] || exit 9; {script}', *flags)
            return done if done.returncode != 9 else None

        return wait_for(attempt, 60).stdout

    def ping(address, *flags):
        command = sandboxed.program(from_a_fixed_port, WEB)
        return json.loads(
            on_the_same_address(address, 'python3 -c "$CODE"', "-e", f"CODE={command[-1]}", *flags)
        )[1]

    address, echo = sandboxed.call(agent, debian, allowed, from_a_fixed_port, WEB)
    outside.arrivals()
    assert (echo, ping(address, *other), outside.arrivals()) == ("ping", "refused", [])
    assert ping(address, *allowed) == "ping"

    outside.dns.zone["moving.test"] = [f"600 A {WEB}"]
    assert "hello" in on_the_same_address(address, "curl -s moving.test", *other)
    outside.dns.zone["moving.test"] = [f"600 A {MOCK}"]
    assert "WRONG_ADDRESS" in on_the_same_address(
        address, f"curl -s --resolve moving.test:80:{WEB} moving.test", *other
    )
