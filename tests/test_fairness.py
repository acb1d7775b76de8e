"""One sandbox at every cap, with the default settings, and its neighbour."""

import re
import time
from pathlib import Path

from support import sandboxed
from support.system import sh, wait_for

ALLOW = ["--allow-domain", "*.api.test", "--allow-domain", "api.test", "--allow-domain", "mock.test"]
STALLED = 200


def take_everything(stalled):
    import contextlib
    import socket
    import threading
    import time

    def flood():
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            for n in range(2_000_000):
                udp.sendto(
                    bytes.fromhex("000101000001000000000000") + b"\7%07d\3api\4test\0\0\1\0\1" % n,
                    ("192.0.2.1", 53),
                )

    address, held = socket.gethostbyname("mock.test"), []
    for _ in range(stalled):
        held.append(socket.create_connection((address, 80)))
        held[-1].sendall(b"GET / HTTP/1.1\r\nHost: mock.test\r\n\r\n")
        held[-1].recv(1 << 20, socket.MSG_WAITALL)
    with contextlib.suppress(ConnectionError):
        while len(held) < 9999:
            held.append(socket.create_connection((address, 80)))
    print("held", len(held))
    for connection in held[stalled:]:
        with contextlib.suppress(OSError):
            connection.sendall(b"GET / HTTP/1.1\r\nA: " + b"a" * 60000)
    # Last, or its entries would push the others out of the log.
    threading.Thread(target=flood, daemon=True).start()
    print("at every cap")
    time.sleep(120)


def browse(count):
    import time
    import urllib.request

    seconds = []
    for n in range(count):
        began = time.monotonic()
        assert urllib.request.urlopen(f"http://n{n}.api.test", timeout=5).read().startswith(b"hello")
        seconds.append(time.monotonic() - began)
    return sorted(seconds)


def test_the_neighbours_requests_succeed_and_egressd_stays_small(new_agent, debian, outside):
    def stream(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        for _ in range(100):
            connection.sendall(block)

    block, agent = bytes(1 << 20), new_agent().start()
    outside.dns.zone |= {f"n{n}.api.test": outside.dns.zone["api.test"] for n in range(100)}
    # The flood's names are for a zone whose servers never answer, so that they pile up.
    outside.dns.ignores = re.compile(r"\d+\.api\.test")
    try:
        with outside.mock(80, stream):
            noisy = sandboxed.start(agent, debian, ALLOW, take_everything, STALLED)
            wait_for(
                lambda: "at every cap" in agent.cli("logs", noisy).stdout,
                90,
                lambda: agent.cli("logs", noisy),
            )
            queued = sum(
                map(
                    int,
                    re.findall(
                        r"[(,][rw](\d+)",
                        sh(f"ss -tmnH dport 80; nsenter --net={agent.state_dir}/network/gateway ss -tmnH"),
                    ),
                )
            )
            began = time.time()
            seconds = sandboxed.call(agent, debian, ALLOW, browse, 100)
            peak = int(
                re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent.egressd_pid()}/status").read_text())[1]
            )
            log = agent.egress_log(noisy, "--denied")
            held = int(agent.cli("logs", noisy).stdout.split()[1])
            assert agent.capability("STRICT_EGRESS_ENFORCEMENT")["state"] == "AVAILABLE"
            agent.cli("stop", "-t", "0", noisy)
    finally:
        outside.dns.ignores = None
    print(f"the neighbour's median was {seconds[50]:.3f} s, and its slowest {seconds[-1]:.3f} s")
    print(f"egressd's peak was {peak >> 10} MiB, and the kernel held {queued >> 20} MiB")
    assert 4000 < held <= 4096 and seconds[-1] < 2 and peak < 128 << 10 and queued < 600 << 20
    assert {"TOO_MANY_CONNECTIONS", "TOO_MANY_QUERIES", "TOO_MUCH_BUFFERED"} <= {
        entry["code"] for entry in log
    }
    assert any(entry["seconds"] > began for entry in log)
