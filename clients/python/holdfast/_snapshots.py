"""The snapshots of a node."""

from dataclasses import dataclass
from typing import BinaryIO

from axern_sdk import AxernClient

from ._wire import call, read, stream

PREFIX = "snapshot:"


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    has_memory: bool = False
    size_bytes: int = 0
    created_unix_millis: int = 0
    parent: str = ""
    damage: str | None = None
    not_restorable: str | None = None

    @property
    def image(self) -> str:
        """What to give wherever an image is asked for."""
        return PREFIX + self.name


def snapshots(client: AxernClient) -> list[Snapshot]:
    """The newest first."""
    return [read(Snapshot, one) for one in stream(client, "ListSnapshots")]


def remove_snapshot(client: AxernClient, name: str) -> None:
    """Sandboxes and snapshots that were made from it go on working."""
    call(client, "RemoveSnapshot", name=name.removeprefix(PREFIX))


def export_snapshot(client: AxernClient, name: str, destination: BinaryIO) -> None:
    """Writes its files as an OCI image, in a tar stream."""
    destination.writelines(
        one.chunk for one in stream(client, "ExportSnapshot", name=name.removeprefix(PREFIX))
    )


def push_snapshot(client: AxernClient, name: str, reference: str, *, docker_config: bytes = b"") -> str:
    """Returns the manifest's digest. Over TLS, the login must be in `docker_config`, a Docker config.json."""
    fields = {"name": name.removeprefix(PREFIX), "reference": reference, "docker_config": docker_config}
    return str(call(client, "PushSnapshot", **fields).digest)
