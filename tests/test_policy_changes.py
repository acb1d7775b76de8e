"""`egress set`: a running sandbox's policy is replaced, under traffic and through crashes."""

import fcntl
import math
import os
import queue
import random
import re
import signal
import sys
import termios
import threading
import time

import grpc
import pytest

from support import sandboxed
from support.agent import Agent
from support.outside import MOCK, SPARE, WEB, WEB6
from support.system import frozen, processes_mentioning, wait_for

# Each way out, with the flags that allow it alone. All but the last three keep one connection open.
WAYS = {
    "http": ["--allow-domain", "api.test"],
    "named": ["--allow-domain", "db.test:7100"],
    "upload": ["--allow-request", "PUT mock.test/upload"],
    "tcp": ["--allow-cidr", f"{MOCK},tcp,7101"],
    "udp": ["--allow-cidr", f"{WEB},udp,7000"],
    "fresh": ["--allow-domain", "other.test"],
    "dns": ["--allow-domain", "*.wild.test"],
}
THROUGH_EGRESSD = {"http", "named", "upload"}
KEPT_OPEN = THROUGH_EGRESSD | {"tcp"}
FETCH = "curl -fsS -m 5 http://{}/"


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside):
    shared = Agent(tmp_path_factory.mktemp("agent"), "network.inspect_requests = true")
    with outside.ipv6():
        yield shared.start()
        shared.close()


def can_fetch(agent, sandbox, name):
    return agent.cli("exec", sandbox, "sh", "-c", FETCH.format(name)).returncode == 0


def test_the_network_is_open_for_an_install_and_then_closed_and_opened_again(agent, debian, outside):
    baseline, sandbox = agent.footprint()["gateway"], agent.detach(debian, "sleep 600")
    for flags, reachable in [
        (["--allow-domain", "api.test"], ["api.test"]),
        (["--deny-all"], []),
        (["--deny-dns", "api.test"], ["other.test"]),
        (["--unrestricted"], ["api.test", "other.test"]),
    ]:
        assert agent.ok("egress", "set", sandbox, *flags) == sandbox
        outside.arrivals()
        assert [name for name in ("api.test", "other.test") if can_fetch(agent, sandbox, name)] == reachable
        hosts = re.findall(rb"Host: (\S+)", b"".join(packet.payload for packet in outside.arrivals()))
        assert sorted(host.decode() for host in hosts) == reachable
    changes = [entry["rule"] for entry in agent.egress_log(sandbox) if entry["protocol"] == "policy"]
    assert changes == [
        "change 1, to strict: api.test",
        "change 2, to deny-all",
        "change 3, to dns_deny: api.test",
        "change 4, to unrestricted",
    ]
    assert agent.ok("check")
    agent.ok("kill", sandbox)
    assert agent.footprint()["gateway"] == baseline


def read_to_the_end(host):
    import socket

    with socket.create_connection((host, 7102), 30) as connection:
        print(connection.recv(99).decode(), flush=True)
        try:
            while connection.recv(99):
                pass
        except OSError as error:
            return type(error).__name__


@pytest.mark.parametrize("flags", [["--deny-all"], WAYS["http"]], ids=["deny-all", "strict"])
@pytest.mark.parametrize("host", [MOCK, WEB6], ids=["IPv4", "IPv6"])
def test_a_program_that_only_reads_is_reset_and_its_server_hears_nothing(agent, debian, outside, flags, host):
    is_changed, unacknowledged = threading.Event(), queue.Queue()

    def speak(connection):
        connection.sendall(b"before")
        is_changed.wait(60)
        connection.sendall(b"after")
        time.sleep(3)
        unacknowledged.put(int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder))

    with outside.mock(7102, speak, host):
        sandbox = sandboxed.start(agent, debian, [], read_to_the_end, host)
        agent.wait_for_output(sandbox, "before")
        agent.ok("egress", "set", sandbox, *flags)
        is_changed.set()
        assert sandboxed.result(agent, sandbox) == "ConnectionResetError"
        assert unacknowledged.get(timeout=30) == len(b"after")
    wait_for(lambda: ("deny", 7102) in [(one["verdict"], one["port"]) for one in agent.egress_log(sandbox)])


def test_what_cannot_be_changed_says_why_and_changes_nothing(agent, debian):
    closed, strict = (agent.detach(debian, "sleep 600", *flags) for flags in (["--deny-all"], WAYS["http"]))
    for arguments, cause in [
        ([closed, *WAYS["http"]], "none.invalid"),
        ([strict], "give the new policy"),
        ([strict, "--unrestricted", "--deny-all"], "cannot be combined"),
        ([strict, "--allow-node-port", "22"], "network.node_ports"),
        ([strict, "--inject-header", "api.test:x-key"], "has no value"),
        (["nobody", "--deny-all"], "nobody"),
    ]:
        assert cause in agent.refusal("egress", "set", *arguments)
    assert can_fetch(agent, strict, "api.test") and agent.ok("egress", "set", closed, "--deny-all")
    with pytest.raises(grpc.RpcError, match="there is no policy"):
        agent.channel().unary_unary("/holdfast.agent.v1.Sandboxes/SetEgressPolicy")(
            b"\n\x0c" + strict.encode()
        )
    agent.ok("kill", closed, strict)
    assert "has ended" in agent.refusal("egress", "set", strict, "--deny-all")


def test_a_sandbox_that_is_paused_or_whose_shim_hangs_can_still_be_closed(agent, debian):
    sandbox = agent.detach(debian, "sleep 600", *WAYS["upload"], *WAYS["http"])
    agent.ok("pause", sandbox)
    assert "paused" in agent.cli("egress", "set", sandbox, *WAYS["upload"]).stderr
    agent.ok("unpause", sandbox)
    assert not can_fetch(agent, sandbox, "api.test")
    [shim] = (
        pid for pid, words in processes_mentioning(f"sandboxes/{sandbox}").items() if words[1] == "shim"
    )
    with frozen(shim):
        began = time.monotonic()
        agent.ok("egress", "set", sandbox, *WAYS["fresh"])
        assert time.monotonic() - began < 5
    assert can_fetch(agent, sandbox, "other.test")
    agent.ok("kill", sandbox)


def test_a_change_needs_the_capabilities_that_a_start_would(new_agent, debian):
    agent = new_agent().start()
    sandbox = agent.detach(debian, "sleep 600", *WAYS["http"])
    for command in (["egress", "set", sandbox, *WAYS["upload"]], ["run", *WAYS["upload"], debian, "true"]):
        assert "network.inspect_requests is false" in agent.refusal(*command)
    assert can_fetch(agent, sandbox, "api.test")


def keep_sending(mock, web):
    """Each way sends <WAY-N> all the time, where N counts its connections."""
    import contextlib
    import itertools
    import socket
    import threading
    import time

    def request(host):
        return lambda tag: b"GET /%b HTTP/1.1\r\nHost: %b\r\n\r\n" % (tag, host)

    def stream(way, to, frame=bytes, opening=b"", count=10**6):
        for n in itertools.count():
            with contextlib.suppress(OSError), socket.create_connection(to, 2) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(opening)
                for _ in range(count):
                    connection.sendall(frame(b"<%b-%d>" % (way, n)))
                    time.sleep(0.02)
                    connection.settimeout(0)
                    with contextlib.suppress(BlockingIOError):
                        if (reply := connection.recv(65536)) == b"" or b" 403 " in reply:
                            break
            time.sleep(0.03)

    def datagrams(to, packet):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            for n in itertools.count():
                with contextlib.suppress(OSError):
                    udp.sendto(packet(n), to)
                time.sleep(0.02)

    upload = b"PUT /upload HTTP/1.1\r\nHost: mock.test\r\nContent-Length: 99999999\r\n\r\n"
    query = bytes.fromhex("000101000001000000000000") + b"\x0cdns-%08d\4wild\4test\0\0\1\0\1"
    for work in [
        (stream, b"http", ("api.test", 80), request(b"api.test")),
        (stream, b"named", ("db.test", 7100)),
        (stream, b"upload", ("mock.test", 80), bytes, upload),
        (stream, b"tcp", (mock, 7101)),
        (stream, b"fresh", ("other.test", 80), request(b"other.test"), b"", 1),
        (datagrams, (web, 7000), lambda _: b"<udp-0>"),
        (datagrams, (web, 53), lambda n: query % n),
    ]:
        threading.Thread(target=work[0], args=work[1:]).start()


def swallow(connection):
    while connection.recv(65536):
        pass


class Watcher:
    def __init__(self, outside):
        self.outside = outside

    def heard(self):
        """For each way that has sent since the last call, the numbers of its connections."""
        # A late reply to a lookup that was cut comes back to its server, quoted in the node's ICMP error.
        sent = [packet.payload for packet in self.outside.arrivals() if packet.protocol in ("tcp", "udp")]
        found, payloads = {}, b"".join(sent)
        for way, number in re.findall(rb"[<\x0c]([a-z]{3,6})-(\d+)[>\4]", payloads):
            found.setdefault(way.decode(), set()).add(int(number))
        return found

    def confirm(self, allowed, context):
        """From now until each allowed way has been heard, no other is. Returns their latest connections."""
        self.heard()
        latest, deadline = {}, time.monotonic() + 20
        while True:
            time.sleep(0.06)
            latest |= {way: max(numbers) for way, numbers in self.heard().items()}
            assert latest.keys() <= allowed and time.monotonic() < deadline, (context, latest)
            if latest.keys() == allowed:
                return latest


def test_200_seeded_changes_let_nothing_denied_out_and_cut_nothing_allowed(agent, debian, outside, request):
    chance, watcher = random.Random(int(os.environ["HOLDFAST_CRASH_SEED"])), Watcher(outside)
    outside.dns.zone["db.test"] = [f"60 A {SPARE}"]
    victims = dict(zip(chance.sample(range(200), 12), ["agent", "egressd"] * 6, strict=True))
    with outside.mock(7100, swallow, SPARE), outside.mock(7101, swallow), outside.mock(80, swallow):
        sandbox = sandboxed.start(agent, debian, [], keep_sending, MOCK, WEB)
        request.addfinalizer(lambda: agent.cli("kill", sandbox))
        before, was_open, interrupted = set(WAYS), True, -math.inf
        connections = watcher.confirm(before, "the start")
        for step in range(200):
            kind = chance.choices(["strict", "--deny-all", "--unrestricted"], [8, 1, 1])[0]
            allowed = {
                way
                for way in WAYS
                if kind == "--unrestricted" or (kind == "strict" and chance.random() < 0.6)
            }
            flags = (
                [flag for way in sorted(allowed) for flag in WAYS[way]]
                if kind == "strict" and allowed
                else []
            )
            command = ["egress", "set", sandbox, *(flags or ["--unrestricted" if allowed else "--deny-all"])]
            context = (step, victims.get(step), command)
            if step in victims:
                interrupt(agent, watcher, command, victims[step], chance.uniform(0.01, 0.12), before, allowed)
                interrupted = time.monotonic()
            # A self-test that met the fault withdraws its proof, perhaps only some changes later.
            while (done := agent.cli(*command)).returncode != 0:
                assert time.monotonic() - interrupted < 60, done.stderr
                assert step in victims or "which this node does not have" in done.stderr, done.stderr
                time.sleep(0.2)
            now = watcher.confirm(allowed, context)
            # One that was opened with no policy has never shown its name, so only a CIDR rule keeps it.
            may_be_cut = THROUGH_EGRESSD if victims.get(step) == "egressd" or was_open else set()
            kept = KEPT_OPEN & before & allowed - may_be_cut
            assert {way: now[way] for way in kept} == {way: connections[way] for way in kept}, context
            before, was_open, connections = allowed, kind == "--unrestricted", now
    agent.ok("kill", sandbox)


def interrupt(agent, watcher, command, victim, delay, before, after):
    pid = agent.process.pid if victim == "agent" else agent.egressd_pid()
    with agent.popen(*command) as change:
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
    at_most = after if change.returncode == 0 else before | after
    watcher.heard()
    time.sleep(0.2)
    if victim == "agent":
        agent.process.wait()
        agent.start()
    assert watcher.heard().keys() <= at_most, (victim, command)
    if victim == "agent":
        recorded = agent.ok("egress", "suggest", command[2])
        rules = {
            way
            for way, (_, rule) in WAYS.items()
            if re.search(rf'"{re.escape(rule).replace(",", ".*,", 1)}",\n', recorded)
        }
        is_open = "egressPolicy" not in agent.inspect(command[2])["config"]["network"]
        assert (in_force := set(WAYS) if is_open else rules) in (
            [after] if change.returncode == 0 else [before, after]
        )
        watcher.confirm(in_force, "after a restart")
