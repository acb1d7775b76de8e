"""A port of this machine that leads to a port of a sandbox."""

import contextlib
import logging
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from typing import Any

import grpc
from axern_sdk import AxernClient

from ._wire import CLASSES, PACKAGE

PIECE_BYTES = 64 << 10


def carry(client: AxernClient, run_id: str, port: int, connection: socket.socket) -> None:
    request, reply = CLASSES["ForwardPortRequest"], CLASSES["ForwardPortResponse"]

    def requests() -> Iterator[Any]:
        yield request(id=run_id, port=port)
        with contextlib.suppress(OSError):
            while data := connection.recv(PIECE_BYTES):
                yield request(data=data)

    stub = client._channel.stream_stream(
        f"/{PACKAGE}.Sandboxes/ForwardPort", request.SerializeToString, reply.FromString
    )
    replies = stub(requests())
    try:
        for piece in replies:
            if piece.data:
                connection.sendall(piece.data)
            else:
                connection.shutdown(socket.SHUT_WR)
    except grpc.RpcError:
        logging.getLogger("holdfast").info("a connection to port %d failed: %s", port, replies.details())
        # A reset, so that the failure does not pass for an orderly end.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    except OSError:
        replies.cancel()
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RD)
    connection.close()


@contextlib.contextmanager
def forwarding(client: AxernClient, run_id: str, port: int, local: tuple[str, int]) -> Iterator[int]:
    connections: set[socket.socket] = set()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = allow_reuse_address = True
        request_queue_size = socket.SOMAXCONN
        address_family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections.add(self.request)
            try:
                carry(client, run_id, port, self.request)
            finally:
                connections.discard(self.request)

    with Server(local, Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            for connection in list(connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
