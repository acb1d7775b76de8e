"""Large responses, which egressd passes on through pipes."""

import hashlib
import random
import re
import socket
import time

import pytest

from support import sandboxed
from support.system import sh, wait_for

ALLOW = ["--allow-domain", "mock.test"]
MIB = 1 << 20


def content(seed):
    return random.Random(seed).randbytes(8 * MIB)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def requested(connection):
    return connection.recv(4096).split()[1].decode().removeprefix("/")


def download(paths, abandoned=()):
    """Side by side. Of those that are abandoned, a part is read, and the rest is left to pile up."""
    import hashlib
    import http.client
    import time
    from concurrent.futures import ThreadPoolExecutor

    def fetch(path):
        connection = http.client.HTTPConnection("mock.test", timeout=30)
        connection.request("GET", f"/{path}")
        with connection.getresponse() as response:
            if path in abandoned:
                response.read(1 << 20)
                return time.sleep(0.1)
            return hashlib.sha256(response.read()).hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(fetch, paths))


def test_each_arrives_whole_beside_others_that_are_cut_short_and_no_pipe_is_lost(agent, debian, outside):
    def serve(connection):
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + content(requested(connection)))

    paths, before = [str(n) for n in range(32)], agent.descriptors(agent.egressd_pid())
    with outside.mock(80, serve):
        found = sandboxed.call(agent, debian, ALLOW, download, paths, paths[::2])
    assert found[1::2] == [digest(content(path)) for path in paths[1::2]]
    wait_for(lambda: agent.descriptors(agent.egressd_pid()) <= before + 10)


@pytest.mark.parametrize("is_last", [False, True])
def test_an_urgent_byte_passes_in_its_place(agent, debian, outside, is_last):
    rest = b"" if is_last else content("after")

    def serve(connection):
        requested(connection)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + content("before"))
        time.sleep(0.5)
        connection.send(b"!", socket.MSG_OOB)
        connection.sendall(rest)

    with outside.mock(80, serve):
        assert sandboxed.call(agent, debian, ALLOW, download, ["x"]) == [
            digest(content("before") + b"!" + rest)
        ]


def ask_twice():
    import http.client

    connection, answers = http.client.HTTPConnection("mock.test", timeout=30), []
    for host in "mock.test", "other.test":
        connection.request("GET", "/", headers={"Host": host})
        response = connection.getresponse()
        answers.append([response.status, len(response.read())])
    return answers


def test_the_request_after_a_large_response_is_still_checked(agent, debian, outside):
    arrived = []

    def serve(connection):
        while request := connection.recv(4096):
            arrived.append(request)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (8 * MIB) + content(0))

    with outside.mock(80, serve):
        first, second = sandboxed.call(agent, debian, ALLOW, ask_twice)
    assert first == [200, 8 * MIB] and second[0] == 403 and len(arrived) == 1


def test_what_goes_to_a_sandbox_is_not_paced_whatever_the_hosts_default(agent):
    listeners = sh(f"nsenter --net={agent.state_dir}/network/gateway ss -HOlti").splitlines()
    assert [" reno " in line for line in listeners] == [True] * 3


def test_a_download_from_a_near_server_gets_a_buffer_of_a_fixed_size(agent, debian, outside):
    buffers = []

    def serve(connection):
        requested(connection)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + content(0))
        buffers.extend(re.findall(r"\brb(\d+)", sh(f"ss -Htnm sport = :{connection.getpeername()[1]}")))

    # On a busy machine, a handshake can seem to come from afar.
    with outside.mock(80, serve):
        done = agent.run(debian, "for n in $(seq 12); do curl -s mock.test | wc -c; done", *ALLOW)
    assert done.stdout.split() == [str(8 * MIB)] * 12
    may_be_set = int(sh("sysctl -n net.core.rmem_max")) >= 3 * MIB
    assert len(buffers) == 12 and (str(768 << 10) in buffers) == may_be_set, buffers
