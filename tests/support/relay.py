"""Lets a guest that has no network reach servers on the test's loopback, over a virtio-serial port.

A frame is a connection's number, a port and a length, and then that many bytes. One with a port opens
the connection, and an empty one with none closes it.
"""

import contextlib
import shutil
import socket
import struct
import threading
from pathlib import Path

from .guest import output

HEADER = struct.Struct("!IHH")
START = """
modprobe virtio_console
timeout 60 sh -c 'until [ -e /dev/vport*p1 ]; do sleep 0.5; done'
systemd-run -q --unit=relay perl /share/relay.pl /dev/vport*p1 {ports}
timeout 60 sh -c 'until ss -ltn | grep -q "127.0.0.1:{last} "; do sleep 0.5; done'
"""


class Relay:
    """Give `devices` to the guest. Each of `ports` is then the same on its loopback as on the test's."""

    def __init__(self, *ports):
        self._ports, self._sending = ports, threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(60)
        self._line, self._connections = None, {}
        self.devices = [
            *("-chardev", f"socket,id=relay,host=127.0.0.1,port={self._listener.getsockname()[1]}"),
            *("-device", "virtio-serial-pci"),
            *("-device", "virtserialport,chardev=relay,nr=1"),
        ]

    def start_in(self, vm):
        """Once for each boot."""
        if self._line is None:
            with self._listener:
                self._line, _ = self._listener.accept()
            threading.Thread(target=self._from_the_guest, daemon=True).start()
        for number in list(self._connections):
            self._close(number)
        shutil.copy(Path(__file__).with_suffix(".pl"), vm.share)
        output(vm, START.format(ports=" ".join(map(str, self._ports)), last=self._ports[-1]))

    def _send(self, number, data):
        with self._sending, contextlib.suppress(OSError):
            self._line.sendall(HEADER.pack(number, 0, len(data)) + data)

    def _close(self, number):
        with contextlib.suppress(KeyError, OSError):
            self._connections.pop(number).shutdown(socket.SHUT_RDWR)

    def _open(self, number, port):
        assert port in self._ports, port
        try:
            self._connections[number] = connection = socket.create_connection(("127.0.0.1", port))
        except OSError:
            self._send(number, b"")
        else:
            threading.Thread(target=self._to_the_guest, args=(number, connection), daemon=True).start()

    def _from_the_guest(self):
        with contextlib.suppress(ConnectionError), self._line, self._line.makefile("rb") as line:
            while len(header := line.read(HEADER.size)) == HEADER.size:
                number, port, length = HEADER.unpack(header)
                data = line.read(length)
                if port:
                    self._open(number, port)
                elif not data:
                    self._close(number)
                else:
                    with contextlib.suppress(KeyError, OSError):
                        self._connections[number].sendall(data)
        for number in list(self._connections):
            self._close(number)

    def _to_the_guest(self, number, connection):
        with connection:
            with contextlib.suppress(OSError):
                while data := connection.recv(16384):
                    self._send(number, data)
            # After a reboot, the number may be another connection's.
            if self._connections.get(number) is connection:
                self._send(number, b"")
