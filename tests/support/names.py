"""A name server whose zone a test can change, and which records every question."""

import contextlib
import socket
import socketserver
import threading

import dns.exception
import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype
import dns.rrset


def encode_name(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


class NameServer:
    """`zone` maps a name to its records, each a TTL, a type and data, such as "60 A 192.0.2.1"."""

    def __init__(self, address, zone):
        self.zone, self.asked = zone, []
        # A test may set these. A failure is "silent" or a code such as "SERVFAIL"; `ignores` is a pattern.
        self.failure, self.knows_edns, self.ignores = None, True, None
        reply = self.reply

        class Datagram(socketserver.BaseRequestHandler):
            def handle(self):
                if answer := reply(dns.message.from_wire(self.request[0]), "udp"):
                    self.request[1].sendto(answer, self.client_address)

        class Stream(socketserver.BaseRequestHandler):
            def handle(self):
                if answer := reply(dns.query.receive_tcp(self.request)[0], "tcp"):
                    dns.query.send_tcp(self.request, answer)

        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        options = {"address_family": family, "allow_reuse_address": True, "daemon_threads": True}
        self._servers = [
            type("Server", (kind,), options)((address, 53), handler)
            for kind, handler in [
                (socketserver.UDPServer, Datagram),
                (socketserver.ThreadingTCPServer, Stream),
            ]
        ]
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def reply(self, query, transport):
        [question] = query.question
        name, kind = question.name.to_text(True), dns.rdatatype.to_text(question.rdtype)
        self.asked.append((name, kind, transport))
        if self.failure == "silent" or (self.ignores and self.ignores.fullmatch(name)):
            return None
        response = dns.message.make_response(query, recursion_available=True)
        if failure := self.failure or (query.edns >= 0 and not self.knows_edns and "FORMERR"):
            response.set_rcode(dns.rcode.from_text(failure))
            return response.to_wire()
        self._answer(response, name, kind)
        limit = 65535 if transport == "tcp" else max(query.payload, 512)
        with contextlib.suppress(dns.exception.TooBig):
            return response.to_wire(max_size=limit)
        response.answer, response.flags = [], response.flags | dns.flags.TC
        return response.to_wire()

    def _answer(self, response, name, wanted):
        records = [record.split(" ", 2) for record in self.zone.get(name, [])]
        for ttl, kind, data in records:
            if kind in (wanted, "CNAME"):
                response.answer.append(dns.rrset.from_text(f"{name}.", int(ttl), "IN", kind, data))
            if kind == "CNAME":
                return self._answer(response, data.rstrip("."), wanted)
        if not any(kind == wanted for _, kind, _ in records):
            response.set_rcode(dns.rcode.NOERROR if records else dns.rcode.NXDOMAIN)
            response.authority.append(dns.rrset.from_text("test.", 60, "IN", "SOA", "test. test. 1 1 1 1 60"))
        return None
