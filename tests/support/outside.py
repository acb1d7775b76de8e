"""The world outside the node: one test host in a namespace, with DNS, HTTP, HTTPS and echo servers.

It records every IP packet that reaches it, which is what the tests of denials ask.
"""

import ctypes
import hashlib
import http.server
import socket
import socketserver
import ssl
import struct
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .system import sh, wait_for

NODE, WEB, RESOLVER, PRIVATE = "198.51.100.1", "198.51.100.10", "198.51.100.53", "10.99.0.10"
ECHO_PORTS = (7000, 7001)
ADDRESSES = {"private.test": PRIVATE, "node.test": NODE, "edge.cdn.test": WEB}
ADDRESSES |= dict.fromkeys(["api.test", "x.api.test", "myapi.test", "other.test"], WEB)
ALIASES = {"alias.test": "edge.cdn.test"}
CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Packet:
    source: str
    destination: str
    port: int
    payload: bytes


def in_namespace(path, work):
    """Calls `work` on a thread in another network namespace; its sockets stay there."""

    def enter():
        with open(path) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(enter).result()


def encode_name(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


class Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        query, listener = self.request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        name, wants_address, records = ".".join(labels), query[at + 1 : at + 3] == b"\0\1", []

        def record(kind, data):
            return encode_name(name) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data

        if name in ALIASES:
            records.append(record(5, encode_name(ALIASES[name])))
            name = ALIASES[name]
        if name in ADDRESSES and wants_address:
            records.append(record(1, socket.inet_aton(ADDRESSES[name])))
        header = query[:2] + struct.pack(
            "!5H", 0x8180 if name in ADDRESSES else 0x8183, 1, len(records), 0, 0
        )
        listener.sendto(header + query[12 : at + 5] + b"".join(records), self.client_address)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.headers["Upgrade"] == "echo":
            self.send_response(101)
            self.end_headers()
            self.wfile.write(self.rfile.readline())
            self.close_connection = True
        else:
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
    daemon_threads = True
    request_queue_size = 128


class Echo(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(self.packet)


class Outside:
    NAMESPACE = "/run/netns/outside"

    def __init__(self, authority):
        sh(f"""
            ip netns add outside
            ip link add uplink type veth peer eth0 netns outside
            ip address add {NODE}/24 dev uplink
            ip link set uplink up
            for address in {WEB}/24 {RESOLVER}/24 {PRIVATE}/32; do ip -n outside address add $address dev eth0; done
            ip -n outside link set eth0 up
            ip route add {PRIVATE} via {WEB}
        """)
        self.ca = authority.certificate.read_text()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(
            *authority.issue("web", ",".join(f"DNS:{name}" for name in [*ADDRESSES, *ALIASES]))
        )
        self._packets = []
        in_namespace(self.NAMESPACE, self._listen)

    def _listen(self):
        secure = Server(("", 443), Web)
        secure.socket = self._tls.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
        servers = [secure, Server(("", 80), Web), socketserver.UDPServer((RESOLVER, 53), Resolver)]
        for port in ECHO_PORTS:
            servers += [Server(("", port), Web), socketserver.UDPServer((WEB, port), Echo)]
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800))
        tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
        for work in [lambda: self._record(tap), *(server.serve_forever for server in servers)]:
            threading.Thread(target=work, daemon=True).start()

    def _record(self, tap):
        while packet := tap.recv(2048):
            header = (packet[0] & 15) * 4
            port = int.from_bytes(packet[header + 2 : header + 4], "big") if packet[9] in (6, 17) else 0
            source, destination = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
            self._packets.append(Packet(source, destination, port, packet[header:]))

    def arrivals(self):
        """The packets since the last call. A marker sent now shows that the record is up to date."""
        marker = uuid.uuid4().bytes
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(marker, (WEB, 9))
        wait_for(lambda: any(marker in packet.payload for packet in self._packets[-50:]))
        packets, self._packets = self._packets, []
        return [packet for packet in packets if marker not in packet.payload]
