"""Port 80 under a strict policy, byte by byte, against servers that each test scripts."""

import queue
import socket
import struct
import time

import h2.connection
import h2.events
import pytest

from support import sandboxed
from support.outside import MOCK, SPARE
from support.sandboxed import exchange
from support.system import sh, wait_for

ALLOW = ["--allow-domain", "mock.test"]
OK = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def head(*lines, start="GET / HTTP/1.1", host="mock.test"):
    return "\r\n".join([start, *([f"Host: {host}"] if host else []), *lines, "", ""])


def exchanges(conversations):
    return [exchange("mock.test", 80, *pieces, finish=True) for pieces in conversations]


@pytest.fixture
def converse(agent, debian, outside):
    """Plays each conversation in turn. A server's part is what it sends after each of the client's pieces."""

    def run(*conversations):
        received, scripts = queue.Queue(), iter(conversations)

        def serve(connection):
            data = b""
            for piece, reply in next(scripts):
                wanted = len(data) + len(piece)
                while len(data) < wanted and (more := connection.recv(1 << 16)):
                    data += more
                if len(data) >= wanted:
                    connection.sendall(reply.encode("latin-1"))
            received.put((data + connection.makefile("rb").read()).decode("latin-1"))

        with outside.mock(80, serve):
            pieces = [[piece for piece, _ in conversation] for conversation in conversations]
            answers = sandboxed.call(agent, debian, ALLOW, exchanges, pieces, helpers=[exchange])
            return [(received.get(timeout=5), answer) for answer in answers]

    return run


def test_what_a_client_and_a_server_may_say_passes_unchanged(converse):
    put, chunked = "PUT / HTTP/1.1", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    conversations = [
        [(head(start="GET http://mock.test/x HTTP/1.0", host=None), "HTTP/1.0 200 OK\r\n\r\nuntil the end")],
        [
            (head(start="OPTIONS * HTTP/1.1", host="MOCK.test.:80"), OK),
            (head(start="PURGE /\xc3\xbc HTTP/1.1"), OK),
        ],
        [(head(*["A: \xff"] * 2000, "Cookie: " + "c" * 40000), OK)],
        [(head() * 30, OK * 30)],
        [
            (head(start="HEAD / HTTP/1.1"), OK[:-2]),
            (head(), "HTTP/1.1 304 x\r\nContent-Length: 9\r\n\r\n"),
            (head(), OK),
        ],
        [
            (head("Expect: 100-continue", "Content-Length: 3", start=put), "HTTP/1.1 100 Continue\r\n\r\n"),
            ("abc", OK),
        ],
        [
            (head(), "HTTP/1.1 103 Early Hints\r\n\r\n" + chunked + "2\r\nok\r\n0\r\nA: b\r\n\r\n"),
            (head(), OK),
        ],
        [
            (head("Transfer-Encoding: gzip, chunked", start=put) + "2;a=b\r\nx", chunked + "1\r\ny"),
            ("x\r\n0\r\nA: b\r\n\r\n", "\r\n0\r\n\r\n"),
        ],
        [(head("Content-Length: 29", start=put) + "GET / HTTP/1.1\r\nHost: a\r\n\r\nxx", OK)],
        [
            (head("Upgrade: websocket", "Connection: upgrade"), "HTTP/1.1 101 x\r\n\r\nserver first"),
            ("\x81\x00", "\x82\x00"),
        ],
        [
            (head(), "HTTP/1.1 200 OK\nContent-Length : 2\n\nok"),
            (head(), chunked + "2\nok\n0\n\n"),
            (head(), OK),
        ],
        [(head(), f"HTTP/1.1 200 OK\r\nA: {'a' * 70000}\r\nContent-Length: 0\r\n\r\n"), (head(), OK)],
    ]
    for conversation, passed in zip(conversations, converse(*conversations), strict=True):
        assert passed == tuple("".join(side) for side in zip(*conversation, strict=True))


def test_a_later_request_for_another_host_never_reaches_the_server(converse):
    other = head(host="unlisted.test")
    (
        in_turn,
        before_another,
        after_a_body,
        after_a_declined_upgrade,
        after_an_unframed_reply,
        after_an_unasked_101,
    ) = converse(
        [(head(), OK), (other, "")],
        [(head(), OK), (other + head(), "")],
        [(head("Transfer-Encoding: chunked") + "0\r\n\r\n", OK), ("\r\n" + other, "")],
        [(head("Upgrade: websocket"), OK), (other, "")],
        [(head(), "HTTP/1.1 200 OK\r\n\r\n"), (other, "")],
        [(head(), "HTTP/1.1 101 x\r\n\r\n"), (other, "")],
    )
    for received, answer in (in_turn, before_another, after_a_body, after_a_declined_upgrade):
        assert received.count("Host:") == 1 and answer.startswith(OK + "HTTP/1.1 403 Forbidden")
        assert "a request for unlisted.test" in answer and "no domain rule allows this name" in answer
    assert after_an_unframed_reply[0] == after_an_unasked_101[0] == head()


def test_a_bad_chunk_is_refused_at_its_first_bad_byte(converse):
    start = head("Transfer-Encoding: chunked", start="PUT / HTTP/1.1") + "1\r\na\r\n0"
    [(received, answer)] = converse([(start + "\n\n" + head(host="unlisted.test"), "")])
    assert received == start and "403 Forbidden" in answer and "chunked body" in answer


def test_an_ambiguous_request_gets_a_403_and_no_connection(agent, debian, outside):
    refused = {
        head("Host: unlisted.test"): "more than one Host",
        head(start="GET http://unlisted.test/ HTTP/1.1"): "different hosts",
        head(start="GET / HTTP/1.0", host=None): "names no host",
        head(host=MOCK): f"a request for {MOCK}",
        head(host="[2001:db8::10]:80"): "names no host",
        head(start="CONNECT mock.test:443 HTTP/1.1"): "a request for mock.test",
        head("Content-Length: 1", "Transfer-Encoding: chunked"): "Content-Length",
        head("Content-Length: 1", "Content-Length: 2"): "not one number",
        head("A: b", " Host: unlisted.test"): "RFC 9112",
        head("A: b\nB: c"): "CRLF",
        head("A: " + "a" * 66000): "limit of 64 KiB",
        "SSH-2.0-OpenSSH\r\n": "not HTTP",
    }
    outside.arrivals()
    answers = sandboxed.call(
        agent, debian, ALLOW, exchanges, [[request] for request in refused], helpers=[exchange]
    )
    for answer, words in zip(answers, refused.values(), strict=True):
        assert answer.startswith("HTTP/1.1 403 Forbidden") and words in answer
    assert {packet.port for packet in outside.arrivals()} == {53}


def test_each_request_of_cleartext_http2_is_checked(agent, debian, outside):
    client, pieces, received = h2.connection.H2Connection(), [], queue.Queue()
    client.initiate_connection()
    for stream, host in [(1, "mock.test"), (3, "mock.test"), (5, "unlisted.test")]:
        fields = {":method": "GET", ":scheme": "http", ":path": "/", ":authority": host}
        client.send_headers(stream, list(fields.items()), end_stream=True)
        pieces.append(client.data_to_send().decode("latin-1"))
    with outside.mock(80, lambda connection: received.put(connection.makefile("rb").read())):
        [answer] = sandboxed.call(agent, debian, ALLOW, exchanges, [pieces], helpers=[exchange])
        assert received.get(timeout=5).decode("latin-1") == "".join(pieces[:2])
    events = {type(event): event for event in client.receive_data(answer.encode("latin-1"))}
    response, body = events[h2.events.ResponseReceived], events[h2.events.DataReceived]
    assert (response.stream_id, response.headers) == (
        5,
        [(b":status", b"403")],
    ) and b"unlisted.test" in body.data


def upload_or_download(request, size):
    import socket

    with socket.create_connection(("mock.test", 80), 20) as connection:
        data = b""
        try:
            connection.sendall(request.encode() + bytes(size))
            while more := connection.recv(1 << 16):
                data += more
        except ConnectionResetError:
            return [data.decode(), "reset"]
        return [data.decode(), "closed"]


def test_an_early_answer_gets_through_and_a_reset_stays_a_reset(agent, debian, outside):
    def serve(connection):
        request = connection.recv(100)
        connection.sendall(
            b"HTTP/1.1 413 Too Large\r\n\r\n"
            if request.startswith(b"PUT")
            else b"HTTP/1.1 200 OK\r\n\r\nhalf"
        )
        time.sleep(0.3)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    with outside.mock(80, serve):
        assert sandboxed.call(agent, debian, ALLOW, upload_or_download, head(), 0) == [
            "HTTP/1.1 200 OK\r\n\r\nhalf",
            "reset",
        ]
        done = agent.run(
            debian, "head -c 50M /dev/zero >/f; curl -s -H Expect: -w '%{http_code}' -T /f mock.test", *ALLOW
        )
        assert done.stdout == "413"


@pytest.mark.parametrize("dead", [MOCK, "198.51.100.99"], ids=["refuses", "is silent"])
def test_a_names_other_address_is_tried_when_one(agent, debian, outside, dead):
    outside.dns.zone["two.test"] = [f"60 A {dead}", f"60 A {SPARE}"]
    script = f"curl -sS -m 5 --resolve two.test:80:{dead} two.test"
    assert "cannot connect to it" in agent.output(
        debian, script.replace("-m 5", "-m 20"), "--allow-domain", "two.test"
    )
    with outside.mock(80, lambda connection: connection.recv(999) and connection.sendall(OK.encode()), SPARE):
        assert agent.output(debian, script, "--allow-domain", "two.test") == "ok"
    assert [
        entry["address"] for entry in agent.egress_log(agent.latest()) if entry["protocol"] == "http"
    ] == [dead, SPARE]


def test_either_direction_keeps_a_connection_from_falling_idle(new_agent, debian, outside):
    def serve(connection):
        if b"/down" in connection.recv(999):
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for _ in range(8):
                time.sleep(0.5)
                connection.sendall(b"x")
        elif connection.makefile("rb").read(8) == b"x" * 8:
            connection.sendall(OK.encode())

    agent = new_agent('network.idle_timeout = "2s"').start()
    slow_upload = [head("Content-Length: 8", start="PUT / HTTP/1.1"), *"x" * 8]
    with outside.mock(80, serve):
        sandboxes = [
            sandboxed.start(agent, debian, ALLOW, upload_or_download, head(start="GET /down HTTP/1.1"), 0),
            sandboxed.start(agent, debian, ALLOW, trickle, slow_upload, helpers=[exchange]),
            sandboxed.start(agent, debian, ALLOW, upload_or_download, head(), 0),
        ]
        down, up, idle = (sandboxed.result(agent, sandbox) for sandbox in sandboxes)
    assert (down, up, idle) == (["HTTP/1.1 200 OK\r\n\r\nxxxxxxxx", "closed"], OK, ["", "reset"])


def trickle(pieces):
    return exchange("mock.test", 80, *pieces, pause=0.5)


def fastest_of_twenty(conversations):
    """Seconds for each conversation, on new connections whose small writes wait for acknowledgements."""
    import socket
    import time

    def seconds(pieces):
        with socket.create_connection(("mock.test", 80), 20) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
            began, answer = time.monotonic(), b""
            for piece in pieces:
                connection.sendall(piece.encode())
            while not answer.endswith(b"ok"):
                answer += connection.recv(999)
            return time.monotonic() - began

    return [min(seconds(pieces) for _ in range(20)) for pieces in conversations]


def test_a_message_in_two_writes_waits_for_no_delayed_acknowledgement(agent, debian, outside):
    def serve(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
        request = b""
        while not request.endswith(b"body" if request.startswith(b"PUT") else b"\r\n\r\n"):
            request += connection.recv(999)
        cut = int(request.split()[1][1:] or len(OK))
        connection.sendall(OK[:cut].encode())
        connection.sendall(OK[cut:].encode())
        connection.recv(1)

    conversations = [
        [head()[:9], head()[9:]],
        [head("Content-Length: 4", start="PUT / HTTP/1.1"), "body"],
        [head(start="GET /9 HTTP/1.1")],
        [head(start="GET /-2 HTTP/1.1")],
    ]
    with outside.mock(80, serve):
        times = sandboxed.call(agent, debian, ALLOW, fastest_of_twenty, conversations)
    # The kernel delays one by at least 40 ms.
    assert max(times) < 0.03, times


def resets():
    """How many connections egressd has closed with bytes unread."""
    return sh("nstat --ignore --noupdate --zeros TcpExtTCPAbortOnClose").split()[2]


def one_by_one(requests):
    return [exchange("mock.test", 80, request) for request in requests]


def test_a_reply_that_comes_with_the_servers_end_arrives_whole_and_the_server_gets_no_reset(
    agent, debian, outside
):
    replies, ends = [OK, OK + "and more", OK + "x" * 5000, OK[:-1]], queue.Queue()

    def serve(connection):
        reply = replies[int(connection.recv(999).split()[1][1:])]
        connection.sendall(reply.encode(), socket.MSG_MORE)
        connection.shutdown(socket.SHUT_WR)
        ends.put(connection.recv(1))

    requests = [head(start=f"GET /{n} HTTP/1.1") for n in range(len(replies))]
    with outside.mock(80, serve):
        before = resets()
        assert sandboxed.call(agent, debian, ALLOW, one_by_one, requests, helpers=[exchange]) == replies
        assert [ends.get(timeout=5) for _ in replies] == [b""] * len(replies)
        assert resets() == before


def test_a_connection_that_waits_for_its_first_reply_is_kept_alive(agent, debian, outside):
    def serve(connection):
        connection.recv(999)
        wait_for(lambda: "timer:(keepalive" in sh(f"ss -Htno state established dst {MOCK}:80"))
        connection.sendall(OK.encode())

    with outside.mock(80, serve):
        assert sandboxed.call(agent, debian, ALLOW, one_by_one, [head()], helpers=[exchange]) == [OK]
