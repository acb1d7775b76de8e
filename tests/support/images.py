"""Building images in each of the forms that holdfast reads."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from vm import ASSETS

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
BUSYBOX = ASSETS / "busybox/busybox"
LAYER = "application/vnd.oci.image.layer.v1.tar"


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


@dataclass
class Layer:
    blob: bytes
    diff_id: str
    media_type: str = LAYER


def entry(name, data=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def directory(name, mode=0o755, **attributes):
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hardlink(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def layer(*entries, compression=None):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    plain = stream.getvalue()
    if compression == "gzip":
        return Layer(gzip.compress(plain, 1), digest(plain), LAYER + "+gzip")
    if compression == "zstd":
        packed = subprocess.run(["zstd"], input=plain, capture_output=True, check=True).stdout
        return Layer(packed, digest(plain), LAYER + "+zstd")
    return Layer(plain, digest(plain))


def apart(*entries):
    """A layer with so much padding that the agent stores it apart from the next."""
    plain = layer(*entries).blob + bytes(1 << 20)
    return Layer(plain, digest(plain))


def busybox_layer():
    applets = subprocess.run([BUSYBOX, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = [symlink(f"bin/{applet}", "busybox") for applet in applets if applet != "busybox"]
    return layer(entry("bin/busybox", BUSYBOX.read_bytes(), mode=0o755), *links, compression="gzip")


def debian_layer():
    diff_id = "sha256:" + (ASSETS / "debian/diff-id").read_text().strip()
    return Layer((ASSETS / "debian/layer.tar.gz").read_bytes(), diff_id, LAYER + "+gzip")


def clients_layer():
    diff_id = "sha256:" + (ASSETS / "clients/diff-id").read_text().strip()
    return Layer((ASSETS / "clients/layer.tar.zst").read_bytes(), diff_id, LAYER + "+zstd")


def blob_path(layout, blob_digest):
    return layout / "blobs/sha256" / blob_digest.removeprefix("sha256:")


def add_blob(layout, media_type, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    path = blob_path(layout, digest(data))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return {"mediaType": media_type, "digest": digest(data), "size": len(data)}


def add_manifest(layout, layers, architecture=ARCHITECTURE, **config):
    rootfs = {"type": "layers", "diff_ids": [one.diff_id for one in layers]}
    document = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob(layout, "application/vnd.oci.image.config.v1+json", document),
        "layers": [add_blob(layout, one.media_type, one.blob) for one in layers],
    }
    return add_blob(layout, manifest["mediaType"], manifest)


def write_index(layout, **tagged):
    manifests = [
        top | {"annotations": {"org.opencontainers.image.ref.name": tag}} for tag, top in tagged.items()
    ]
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{layout}"


def oci_image(layout, layers, **config):
    return write_index(layout, latest=add_manifest(layout, layers, **config))


class Shared(str):
    """A large image that the first agent to run it imports, and later ones in any lane find in their caches."""

    def __new__(cls, layout, layers, **config):
        manifest = add_manifest(layout, layers, **config)
        image = super().__new__(cls, write_index(layout, latest=manifest))
        config_digest = json.loads(blob_path(layout, manifest["digest"]).read_text())["config"]["digest"]
        image.packed = Path(os.environ["TEST_IMAGES"]) / f"{config_digest.removeprefix('sha256:')}.erofs"
        return image

    def share_with(self, state_dir):
        """Its one stored layer is the whole image, so the others get that as a flat entry."""
        cached = state_dir / "images" / self.packed.name
        with contextlib.suppress(OSError):
            if (stack := cached.with_suffix(".erofs-stack")).exists():
                [key] = json.loads(stack.read_text())
                os.link(cached.with_name(f"{key}.layer") / "erofs", self.packed)
            else:
                os.link(self.packed, cached)
