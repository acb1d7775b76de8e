"""The world outside the node: one test host in a namespace, with DNS, HTTP, HTTPS and echo servers.

It records every IP packet that reaches it, which is what the tests of denials ask.
"""

import contextlib
import ctypes
import hashlib
import http.server
import socket
import socketserver
import ssl
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .names import NameServer
from .system import sh, wait_for

NODE, WEB, RESOLVER, PRIVATE = "198.51.100.1", "198.51.100.10", "198.51.100.53", "10.99.0.10"
NODE6, WEB6, PRIVATE6 = "2001:db8::1", "2001:db8::10", "fd99::10"
# For servers that a test starts itself.
MOCK, SPARE = "198.51.100.30", "198.51.100.31"
# In protected ranges, and held by the test host. Neither is any cloud's metadata address.
LINK_LOCAL, LINK_LOCAL_BY_NAT64 = "169.254.77.7", "64:ff9b::a9fe:4d07"
SERVED = [WEB, RESOLVER, PRIVATE, LINK_LOCAL, WEB6, PRIVATE6, LINK_LOCAL_BY_NAT64]
ECHO_PORTS = (7000, 7001)
ADDRESSES = {
    **{name: [WEB] for name in ("api.test", "x.api.test", "myapi.test", "other.test", "edge.cdn.test")},
    "private.test": [PRIVATE, PRIVATE6],
    "protected.test": [LINK_LOCAL, LINK_LOCAL_BY_NAT64],
    "node.test": [NODE, NODE6],
    "dual.test": [WEB, WEB6],
    "six.test": [WEB6],
    "mock.test": [MOCK],
    "unlisted.test": [MOCK],
}
ALIASES = {"alias.test": "middle.cdn.test", "middle.cdn.test": "edge.cdn.test", "nickname.test": "api.test"}
CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Packet:
    source: str
    destination: str
    port: int
    payload: bytes
    protocol: str


def family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def in_namespace(path, work):
    """Calls `work` on a thread in another network namespace; its sockets stay there."""

    def enter():
        with open(path) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(enter).result()


def read_packet(packet):
    """None for IPv6's own housekeeping on the link."""
    if packet[0] >> 4 == 4:
        kind, number, start, addresses = (
            socket.AF_INET,
            packet[9],
            (packet[0] & 15) * 4,
            (packet[12:16], packet[16:20]),
        )
    else:
        kind, number, start, addresses = socket.AF_INET6, packet[6], 40, (packet[8:24], packet[24:40])
        if packet[24] == 0xFF or (number == 58 and 133 <= packet[40] <= 137):
            return None
    protocol = {6: "tcp", 17: "udp"}.get(number, "other")
    port = int.from_bytes(packet[start + 2 : start + 4], "big") if number in (6, 17) else 0
    return Packet(*(socket.inet_ntop(kind, address) for address in addresses), port, packet[start:], protocol)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(f"hello {self.headers['Host']}{self.path}\n")

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        while self.headers["Transfer-Encoding"]:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:size]
            if size == 0:
                break
        self.reply(hashlib.sha256(body).hexdigest() + "\n")

    def log_message(self, *_):
        pass


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, address, port, handler):
        self.address_family = family(address)
        super().__init__((address, port), handler)

    def handle_error(self, *_):
        """Clients that hang up are part of the tests."""


class Outside:
    NAMESPACE = "/run/netns/outside"

    def __init__(self, authority):
        sh(f"""
            ip netns add outside
            ip link add uplink type veth peer eth0 netns outside
            sysctl -qw net.ipv6.conf.uplink.accept_dad=0
            ip netns exec outside sysctl -qw net.ipv6.conf.eth0.accept_dad=0
            ip address add {NODE}/24 dev uplink
            ip link set uplink up
            for address in {{{WEB},{RESOLVER},{MOCK},{SPARE}}}/24 {WEB6}/64 {PRIVATE} {PRIVATE6} {LINK_LOCAL} {LINK_LOCAL_BY_NAT64}; do
                ip -n outside address add $address dev eth0 $([[ $address == *:* ]] && echo nodad)
            done
            ip -n outside link set eth0 up
            ip route add {PRIVATE} via {WEB}
            ip route add {LINK_LOCAL} via {WEB}
        """)
        self.ca = authority.certificate.read_text()
        self.certificate = authority.issue("web", ",".join(f"DNS:{name}" for name in [*ADDRESSES, *ALIASES]))
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(*self.certificate)
        self._packets = []
        self.inside(self._listen)

    def inside(self, work):
        return in_namespace(self.NAMESPACE, work)

    def _listen(self):
        zone = {name: [f"60 CNAME {target}."] for name, target in ALIASES.items()}
        for name, addresses in ADDRESSES.items():
            zone[name] = [f"60 {'AAAA' if ':' in address else 'A'} {address}" for address in addresses]
        self.dns = NameServer(RESOLVER, zone)
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3))  # ETH_P_ALL
        tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
        tap.setsockopt(263, 23, 1)  # PACKET_IGNORE_OUTGOING
        work = [lambda: self._record(tap)]
        for address in SERVED:
            secure = Server(address, 443, Web)
            secure.socket = self.tls.wrap_socket(
                secure.socket, server_side=True, do_handshake_on_connect=False
            )
            servers = [secure, *(Server(address, port, Web) for port in (80, *ECHO_PORTS))]
            work += [lambda server=server: server.serve_forever(3600) for server in servers]
            for port in ECHO_PORTS:
                udp = socket.socket(family(address), socket.SOCK_DGRAM)
                udp.bind((address, port))
                work.append(lambda udp=udp: self._echo(udp))
        for job in work:
            threading.Thread(target=job, daemon=True).start()

    def _echo(self, udp):
        while True:
            udp.sendto(*udp.recvfrom(65536))

    def _record(self, tap):
        while True:
            data, (_, kind, *_) = tap.recvfrom(2048)
            if kind in (0x0800, 0x86DD) and (packet := read_packet(data)):
                self._packets.append(packet)

    def arrivals(self):
        """The packets since the last call. A marker sent now shows that the record is up to date."""
        marker = uuid.uuid4().bytes
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(marker, (WEB, 9))
        wait_for(lambda: any(marker in packet.payload for packet in reversed(self._packets)))
        packets, self._packets = self._packets, []
        return [packet for packet in packets if marker not in packet.payload]

    @contextlib.contextmanager
    def mock(self, port, serve, address=MOCK):
        """Calls `serve` with each connection to mock.test, on a thread of its own."""
        server = self.inside(lambda: Server(address, port, lambda connection, *_: serve(connection)))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()

    @contextlib.contextmanager
    def ipv6(self):
        """Gives the node IPv6, with routes to the test host's addresses."""
        sh(f"ip address add {NODE6}/64 dev uplink nodad")
        sh(f"for address in {PRIVATE6} {LINK_LOCAL_BY_NAT64}; do ip route add $address via {WEB6}; done")
        try:
            yield
        finally:
            sh(
                f"ip route delete {PRIVATE6}; ip route delete {LINK_LOCAL_BY_NAT64}; ip address delete {NODE6}/64 dev uplink"
            )
