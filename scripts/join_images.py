#!/usr/bin/env python3
"""Joins images of different platforms into one multi-architecture image, and prints its reference.

Usage: join_images.py oci:DIRECTORY:TAG IMAGE...

Each IMAGE has the form of the first argument, as scripts/build-image prints it.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
TAG = "org.opencontainers.image.ref.name"

Descriptor = dict[str, Any]


class Image:
    """A tag in an OCI layout."""

    def __init__(self, reference: str) -> None:
        directory, _, self.tag = reference.removeprefix("oci:").rpartition(":")
        if not (reference.startswith("oci:") and directory and self.tag):
            raise ValueError(f"{reference} is not of the form oci:DIRECTORY:TAG")
        self.reference, self.layout = reference, Path(directory)

    def blob(self, descriptor: Descriptor) -> Path:
        return self.layout.joinpath("blobs", *descriptor["digest"].split(":"))

    def read(self, descriptor: Descriptor) -> Any:
        return json.loads(self.blob(descriptor).read_bytes())

    def entries(self) -> dict[str, Descriptor]:
        index = self.layout / "index.json"
        listed = json.loads(index.read_bytes())["manifests"] if index.exists() else None
        return {entry.get("annotations", {}).get(TAG, entry["digest"]): entry for entry in listed or []}

    def describe(self) -> Descriptor:
        """Its entry in an index, with its platform."""
        entry = self.entries().get(self.tag)
        if entry is None or entry["mediaType"] != MANIFEST:
            raise ValueError(f"{self.reference} names no image of one platform")
        config = self.read(self.read(entry)["config"])
        platform = {key: config[key] for key in ("os", "architecture", "variant") if key in config}
        return {"mediaType": MANIFEST, "digest": entry["digest"], "size": entry["size"], "platform": platform}


def index_of(entries: list[Descriptor]) -> bytes:
    return json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).encode()


def join(joined: Image, parts: list[Image]) -> None:
    platforms: dict[str, tuple[Image, Descriptor]] = {}
    for part in parts:
        entry = part.describe()
        name = "/".join(entry["platform"].values())
        if name in platforms:
            raise ValueError(f"{platforms[name][0].reference} and {part.reference} are both for {name}")
        platforms[name] = part, entry

    (joined.layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    for part, entry in platforms.values():
        manifest = part.read(entry)
        if not part.layout.samefile(joined.layout):
            for blob in entry, manifest["config"], *manifest["layers"]:
                shutil.copyfile(part.blob(blob), joined.blob(blob))

    # Sorted, so that the digest does not depend on which machine built it.
    index = index_of([platforms[name][1] for name in sorted(platforms)])
    digest = f"sha256:{hashlib.sha256(index).hexdigest()}"
    own = {"mediaType": INDEX, "digest": digest, "size": len(index), "annotations": {TAG: joined.tag}}
    joined.blob(own).write_bytes(index)
    (joined.layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (joined.layout / "index.json").write_bytes(index_of([*(joined.entries() | {joined.tag: own}).values()]))


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        joined, *parts = map(Image, sys.argv[1:])
        join(joined, parts)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(joined.reference)


if __name__ == "__main__":
    main()
