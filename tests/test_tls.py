"""Port 443 under a strict policy, and the protocols that are not inspected."""

import queue

import pytest

from support import sandboxed
from support.outside import MOCK, WEB
from support.sandboxed import exchange

ALLOW = ["--allow-domain", "mock.test", "--allow-domain", "api.test"]
ACCESS_DENIED = "\x15\x03\x03\x00\x02\x02\x31"
KEY_SHARE, ECH = (51, bytes(1700)), (0xFE0D, bytes(250))


def vector(width, content):
    return len(content).to_bytes(width, "big") + content


def sni(name):
    return 0, vector(2, b"\0" + vector(2, name.encode()))


def hello(*extensions, record_bytes=16384):
    listed = b"".join(kind.to_bytes(2, "big") + vector(2, data) for kind, data in extensions)
    message = b"\1" + vector(3, b"\3\3" + bytes(33) + vector(2, b"\0\x2f") + b"\1\0" + vector(2, listed))
    fragments = [message[at : at + record_bytes] for at in range(0, len(message), record_bytes)]
    return b"".join(b"\x16\3\1" + vector(2, fragment) for fragment in fragments).decode("latin-1")


def send_each(conversations):
    return [exchange("mock.test", 443, *pieces, finish=True) for pieces in conversations]


@pytest.fixture
def mirror(outside):
    """A server that sends back all that it got, and keeps a copy."""
    received = queue.Queue()

    def serve(connection):
        received.put(data := connection.makefile("rb").read())
        connection.sendall(data)

    with outside.mock(443, serve):
        yield received


def test_a_hello_in_any_segments_and_records_passes_byte_for_byte(agent, debian, mirror):
    large = hello(KEY_SHARE, sni("mock.test"))
    conversations = [
        [large[:1400], large[1400:]],
        [large[:1], large[1:4], large[4:-1], large[-1:] + "early data"],
        [hello(KEY_SHARE, sni("mock.test"), record_bytes=1000)],
        [hello(KEY_SHARE, sni("MOCK.test"), record_bytes=1)],
        [hello((21, bytes(60000)), sni("mock.test"))],
        [hello(ECH, sni("mock.test"))],
    ]
    answers = sandboxed.call(agent, debian, ALLOW, send_each, conversations, helpers=[exchange])
    assert answers == ["".join(pieces) for pieces in conversations]


def shake_hands(ca):
    import socket
    import ssl
    import time

    context = ssl.create_default_context(cadata=ca)
    context.set_alpn_protocols(["p" * 200] * 7 + ["http/1.1"])
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls, sizes = context.wrap_bio(incoming, outgoing, server_hostname="api.test"), []
    with socket.create_connection(("api.test", 443), 10) as connection:
        while True:
            try:
                tls.do_handshake()
                return [tls.version(), sizes[0]]
            except ssl.SSLWantReadError:
                if record := outgoing.read():
                    sizes.append(len(record))
                    for half in (record[5:900], record[900:]) if len(sizes) == 1 else ():
                        connection.sendall(record[:3] + len(half).to_bytes(2, "big") + half)
                        time.sleep(0.2)
                incoming.write(connection.recv(1 << 16))


def test_a_real_handshake_completes_with_its_hello_in_two_records(agent, debian, outside):
    version, size = sandboxed.call(agent, debian, ALLOW, shake_hands, outside.ca)
    assert version == "TLSv1.3" and size > 1600


def test_a_hello_for_another_name_or_none_gets_an_alert_and_no_connection(agent, debian, outside, mirror):
    refused = {
        hello(KEY_SHARE, sni("unlisted.test"), record_bytes=7): "NAME_NOT_ALLOWED",
        hello(sni("api.test")): "WRONG_ADDRESS",
        hello(KEY_SHARE): "NO_NAME",
        hello(sni(MOCK)): "NO_NAME",
        hello(sni("mock.test"), sni("unlisted.test")): "MALFORMED",
        hello((21, bytes(12000)), sni("mock.test"), record_bytes=1)[:66000]: "MALFORMED",
        "GET / HTTP/1.1\r\n": "MALFORMED",
    }
    for one, code in refused.items():
        outside.arrivals()
        assert sandboxed.call(agent, debian, ALLOW, send_each, [[one]], helpers=[exchange]) == [ACCESS_DENIED]
        assert [entry["code"] for entry in agent.egress_log(agent.latest(), "--denied")] == [code]
        assert {packet.port for packet in outside.arrivals()} == {53}


def test_a_node_can_refuse_encrypted_hellos(new_agent, debian, mirror):
    agent, plain = new_agent("network.refuse_encrypted_hello = true").start(), hello(sni("mock.test"))
    answers = sandboxed.call(
        agent, debian, ALLOW, send_each, [[hello(ECH, sni("mock.test"))], [plain]], helpers=[exchange]
    )
    assert answers == [ACCESS_DENIED, plain] and mirror.qsize() == 1
    assert [entry["code"] for entry in agent.egress_log("--denied")] == ["ENCRYPTED_HELLO"]


def try_quic(address):
    import select
    import socket
    import time

    slowest = 0
    for _ in range(50):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            udp.connect((address, 443))
            began = time.monotonic()
            udp.send(b"\xc0" + bytes(1199))
            select.select([udp], [], [], 5)
            assert udp.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 111
            slowest = max(slowest, time.monotonic() - began)
    return slowest


def test_quic_is_rejected_at_once_every_time(agent, debian, outside):
    outside.arrivals()
    assert sandboxed.call(agent, debian, ALLOW, try_quic, WEB) < 1
    assert outside.arrivals() == []
    assert {entry["code"] for entry in agent.egress_log(agent.latest())} == {"QUIC"}


@pytest.mark.parametrize("port", [22, 80, 443])
def test_a_server_that_speaks_first_is_heard_through_a_cidr_rule(agent, debian, outside, port):
    with outside.mock(port, lambda connection: connection.sendall(b"SSH-2.0-mock\r\n")):
        flags = [*ALLOW, "--allow-cidr", f"{MOCK},tcp,{port}"]
        assert sandboxed.call(agent, debian, flags, exchange, MOCK, port) == "SSH-2.0-mock\r\n"
