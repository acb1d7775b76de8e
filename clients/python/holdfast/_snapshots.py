"""The snapshots of a node."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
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


def name_of(snapshot: Snapshot | str) -> str:
    return snapshot.name if isinstance(snapshot, Snapshot) else snapshot.removeprefix(PREFIX)


def snapshots(client: AxernClient) -> list[Snapshot]:
    """The newest first."""
    return [read(Snapshot, one) for one in stream(client, "ListSnapshots")]


def remove_snapshot(client: AxernClient, snapshot: Snapshot | str) -> None:
    """Sandboxes and snapshots that were made from it go on working."""
    call(client, "RemoveSnapshot", name=name_of(snapshot))


def export_snapshot(
    client: AxernClient, snapshot: Snapshot | str, destination: BinaryIO | str | os.PathLike[str]
) -> None:
    """Writes its files as an OCI image, in a tar stream. A file at a path stays as it is unless that succeeds."""
    chunks = (one.chunk for one in stream(client, "ExportSnapshot", name=name_of(snapshot)))
    if not isinstance(destination, str | os.PathLike):
        return destination.writelines(chunks)
    with tempfile.TemporaryDirectory(dir=Path(destination).parent) as aside:
        with Path(aside, "draft").open("wb") as draft:
            draft.writelines(chunks)
        os.replace(draft.name, destination)


def push_snapshot(
    client: AxernClient, snapshot: Snapshot | str, reference: str, *, docker_config: bytes = b""
) -> str:
    """Returns the manifest's digest. Over TLS, the login must be in `docker_config`, a Docker config.json."""
    fields = {"name": name_of(snapshot), "reference": reference, "docker_config": docker_config}
    return str(call(client, "PushSnapshot", **fields).digest)
