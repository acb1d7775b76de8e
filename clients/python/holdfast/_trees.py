"""Directories as tar streams, with their links."""

import io
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from axern.node.sandbox.v1 import node_pb2, node_pb2_grpc
from axern_sdk import AxernClient

from ._wire import sdk_errors

# With these, the archive calls carry symbolic links, hard links and FIFOs.
EXACT = (("holdfast-keep-links", "1"), ("holdfast-exact-copy", "1"))
CHUNK_BYTES = 256 << 10


def upload(client: AxernClient, sandbox: str, local: Path, remote: str) -> None:
    def pack(pipe: int) -> None:
        with (
            open(pipe, "wb") as sink,
            tarfile.open(fileobj=sink, mode="w|", format=tarfile.GNU_FORMAT) as tar,
        ):
            tar.add(
                local.resolve(),
                ".",
                filter=lambda member: None if member.ischr() or member.isblk() else member,
            )

    def requests(source: io.BufferedReader) -> Iterator[Any]:
        yield node_pb2.UploadArchiveRequest(
            open={"allocation_id": sandbox, "path": remote, "overwrite": True}
        )
        while chunk := source.read(CHUNK_BYTES):
            yield node_pb2.UploadArchiveRequest(chunk=chunk)

    readable, writable = os.pipe()
    with ThreadPoolExecutor(1) as thread:
        packing = thread.submit(pack, writable)
        try:
            with open(readable, "rb") as source, sdk_errors("upload tree"):
                node_pb2_grpc.NodeSandboxStub(client._channel).UploadArchive(requests(source), metadata=EXACT)
        finally:
            # The agent can only say that the stream was cut short, and this says why.
            if not isinstance(packing.exception(), BrokenPipeError):
                packing.result()


class Chunks(io.RawIOBase):
    def __init__(self, replies: Iterator[Any]) -> None:
        self.replies, self.rest = replies, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        while not self.rest and (reply := next(self.replies, None)):
            self.rest = memoryview(reply.chunk)
        length = min(len(buffer), len(self.rest))
        buffer[:length], self.rest = self.rest[:length], self.rest[length:]
        return length


def download(client: AxernClient, sandbox: str, remote: str, local: Path) -> None:
    """The tree is untrusted. Its links may point anywhere, so they are made last, and nothing is written through one."""
    if local.exists() and any(local.iterdir()):
        raise FileExistsError(f"{local} is not empty")
    request, links = node_pb2.DownloadArchiveRequest(allocation_id=sandbox, path=remote), []
    replies = node_pb2_grpc.NodeSandboxStub(client._channel).DownloadArchive(request, metadata=EXACT)
    with sdk_errors("download tree"), tarfile.open(fileobj=Chunks(replies), mode="r|") as tar:
        local.mkdir(parents=True, exist_ok=True)
        for member in tar:
            if member.issym():
                links.append(member)
            elif not member.isfifo():
                tar.extract(member, local, filter="data")
        # A failure between two entries would pass for the end.
        for _ in replies:
            pass
    for link in links:
        path = local.resolve() / link.name
        if path.parent.resolve() != path.parent:
            raise tarfile.ExtractError(f"the link {link.name!r} is below another")
        path.symlink_to(link.linkname)
