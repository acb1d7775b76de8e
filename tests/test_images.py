"""Every form of image, and what must not get past the checks."""

import json
import os
import pty
import select
import tarfile
import uuid

import pytest

from support import images, registries
from support.images import directory, entry, hardlink, layer, oci_image, symlink
from support.registries import copy
from support.system import sh

REGISTRY = "127.0.0.1:5000"


@pytest.fixture
def fresh(tmp_path, busybox_layer):
    """An image that no agent has cached: its layout, its own layer, and what it prints."""
    word = uuid.uuid4().hex
    own = layer(entry("word", word.encode()), compression="gzip")
    oci_image(tmp_path / "layout", [busybox_layer, own], Cmd=["cat", "/word"])
    return tmp_path / "layout", own, word


@pytest.fixture
def registry(tmp_path):
    with registries.registry(tmp_path, REGISTRY) as server:
        yield server


def assert_refused(agent, image, *words):
    def cache():
        return sorted(path.name for path in (agent.state_dir / "images").iterdir() if path.suffix != ".mnt")

    before, sandboxes = cache(), agent.ps("--all")
    done = agent.cli("run", image, "--", "true")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (125, "", 1)
    assert all(str(word) in done.stderr for word in words), done.stderr
    assert (cache(), len(agent.ps("--all"))) == (before, len(sandboxes))
    assert not list((agent.state_dir / "scratch").glob(".tmp*"))


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "form", ["oci-archive:{}", "docker-archive:{}", "docker-archive:{}:example.com/app:1"]
)
def test_archives_made_by_skopeo(agent, fresh, tmp_path, form):
    layout, _, word = fresh
    assert agent.cli("run", copy(layout, form.format(tmp_path / "image.tar"))).stdout == word


def test_a_compressed_archive_by_a_relative_path(agent, fresh, tmp_path):
    layout, _, word = fresh
    copy(layout, f"docker-archive:{tmp_path}/image.tar")
    sh(f"gzip {tmp_path}/image.tar")
    assert agent.cli("run", "docker-archive:image.tar.gz", cwd=tmp_path).stdout == word


def test_a_directory_is_packed_again_when_it_changes(agent, tmp_path):
    sh(f"cd {tmp_path}; mkdir bin; cp {images.BUSYBOX} bin/cat")
    for word in ("one", "two"):
        (tmp_path / "word").write_text(word)
        assert agent.cli("run", f"rootfs:{tmp_path}", "cat", "/word").stdout == word


@pytest.mark.parametrize("manifest_format", ["oci", "v2s2"])
def test_a_registry_by_tag_and_by_digest_and_the_cache_when_it_is_down(
    agent, fresh, registry, tmp_path, manifest_format
):
    layout, _, word = fresh
    name = f"{REGISTRY}/team/{manifest_format}"
    copy(layout, f"docker://{name}:1", "--format", manifest_format, "--digestfile", f"{tmp_path}/digest")
    references = [f"{name}:1", f"{name}@{(tmp_path / 'digest').read_text()}"]
    assert [agent.cli("run", reference).stdout for reference in references] == [word, word]
    assert_refused(agent, f"{name}:2", "manifest unknown")
    assert_refused(agent, f"{name}@sha256:{'0' * 64}", "manifest unknown")
    registry.kill()
    registry.wait()
    assert [agent.cli("run", reference).stdout for reference in references] == [word, word]
    assert_refused(agent, f"{name}:2", "cannot reach the registry")


def test_a_registry_that_serves_a_wrong_blob(agent, fresh, registry, tmp_path):
    layout, own, _ = fresh
    copy(layout, f"docker://{REGISTRY}/app:bad")
    damage(next((tmp_path / "store").glob(f"**/blobs/sha256/*/{images.digest(own.blob)[7:]}/data")))
    assert_refused(agent, f"{REGISTRY}/app:bad", "layer 2 of 2", images.digest(own.blob))


@pytest.mark.parametrize("part", ["manifest", "configuration", "layer 2 of 2"])
def test_every_blob_is_checked_against_its_digest(agent, fresh, part):
    layout, own, word = fresh
    manifest = json.loads((layout / "index.json").read_text())["manifests"][0]["digest"]
    config = json.loads(images.blob_path(layout, manifest).read_text())["config"]["digest"]
    digest = {"manifest": manifest, "configuration": config}.get(part, images.digest(own.blob))
    damage(images.blob_path(layout, digest))
    assert_refused(agent, f"oci:{layout}", layout, part, f"expected {digest}")
    damage(images.blob_path(layout, digest))
    assert agent.cli("run", f"oci:{layout}").stdout == word


def test_a_layer_must_be_the_one_that_the_configuration_lists(agent, tmp_path, busybox_layer):
    impostor = layer(entry("impostor"))
    impostor.diff_id = busybox_layer.diff_id
    assert_refused(agent, oci_image(tmp_path, [impostor], Cmd=["x"]), "after decompression", impostor.diff_id)


def test_a_cached_image_is_not_read_again(agent, fresh):
    layout, own, word = fresh
    assert agent.cli("run", f"oci:{layout}").stdout == word
    images.blob_path(layout, images.digest(own.blob)).unlink()
    assert agent.cli("run", f"oci:{layout}").stdout == word
    assert "erofs" in sh(f"findmnt -n -o FSTYPE -T {next((agent.state_dir / 'images').glob('*.mnt'))}")


def test_layers_of_each_compression_with_whiteouts_links_and_owners(agent, tmp_path, busybox_layer):
    lower = [
        entry(name, b"old")
        for name in ("d/gone", "d/kept", "d/opaque/old", "d/becomes-dir", "d/becomes-file/x")
    ]
    upper = [
        entry("d/.wh.gone"),
        entry("d/opaque/new"),
        entry("d/opaque/.wh..wh..opq"),
        directory("d/becomes-dir", mode=0o710, mtime=1000),
        entry("d/becomes-dir/child"),
        entry("d/becomes-file", uid=7, gid=8, mode=0o4750, mtime=2000),
        hardlink("d/link", "d/kept"),
    ]
    image = oci_image(tmp_path, [busybox_layer, layer(*lower), layer(*upper, compression="zstd")])
    listing = "cd /d; echo $(find . -type f | sort); stat -c '%a %u:%g %Y' becomes-dir becomes-file; cat link"
    assert agent.output(image, listing).splitlines() == [
        "./becomes-dir/child ./becomes-file ./kept ./link ./opaque/new",
        "710 0:0 1000",
        "4750 7:8 2000",
        "old",
    ]


def test_no_entry_link_or_whiteout_reaches_outside_the_image(agent, tmp_path, busybox_layer):
    host = tmp_path / "host"
    host.mkdir()
    for name in ("victim", "resolv.conf"):
        (host / name).write_text("untouched")
    entries = [
        entry(f"../../../../../../../..{host}/dotdot", b"1"),
        symlink("out", host),
        entry("out/through-link", b"2"),
        entry("out/.wh.victim"),
        symlink("file", host / "victim"),
        entry("file", b"3"),
        symlink("etc", host),
        symlink("tmp", host),
    ]
    image = oci_image(tmp_path / "a", [busybox_layer, layer(*entries)])
    assert agent.output(image, f"cat {host}/dotdot {host}/through-link /file") == "123"
    assert_refused(
        agent, oci_image(tmp_path / "b", [layer(hardlink("stolen", host / "victim"))]), "cannot link"
    )
    assert_refused(agent, oci_image(tmp_path / "c", [layer(entry(".wh..."))]), "not a valid whiteout")
    assert {path.name: path.read_text() for path in host.iterdir()} == dict.fromkeys(
        ["victim", "resolv.conf"], "untouched"
    )


def test_an_index_gives_this_machines_image_and_a_tag_chooses_among_several(agent, tmp_path, busybox_layer):
    def built_for(architecture):
        manifest = images.add_manifest(tmp_path, [busybox_layer], architecture, Cmd=["echo", architecture])
        return manifest | {"platform": {"os": "linux", "architecture": architecture}}

    index = {"schemaVersion": 2, "manifests": [built_for("s390x"), built_for(images.ARCHITECTURE)]}
    both = images.add_blob(tmp_path, "application/vnd.oci.image.index.v1+json", index)
    image = images.write_index(tmp_path, both=both, foreign=built_for("s390x"))
    assert agent.cli("run", f"{image}:both").stdout.strip() == images.ARCHITECTURE
    assert_refused(agent, f"{image}:foreign", "linux/s390x")
    assert_refused(agent, image, 'no tag "latest"', "both, foreign")


def test_what_is_not_an_image_is_named(agent, tmp_path):
    (tmp_path / "junk").write_bytes(b"\x1b[2J" * 1000)
    os.mkfifo(tmp_path / "pipe")
    unknown = layer(entry("x"))
    unknown.media_type = "application/vnd.example.layer+rot13"
    huge_header = layer(entry("x", pax_headers={"comment": "x" * (2 << 20)}, type=tarfile.REGTYPE))
    for image, words in [
        (f"oci:{tmp_path}/absent", "no such file"),
        (f"oci:{tmp_path}", "not an OCI image layout"),
        (f"oci-archive:{tmp_path}/junk", "not a readable tar archive"),
        (f"docker-archive:{tmp_path}/pipe", "not a regular file"),
        (f"rootfs:{tmp_path}/junk", "not a directory"),
        ("rootfs:/", "state directory"),
        ("example.com/app@sha256:abc", "64 lower-case"),
        ("Not An Image", "oci:DIR"),
        (oci_image(tmp_path / "a", [unknown]), "rot13"),
        (oci_image(tmp_path / "b", [layer(entry("x"))] * 257), "the limit is 256"),
        (oci_image(tmp_path / "c", [huge_header]), "larger than 1 MiB"),
    ]:
        assert_refused(agent, image, image, words)


def test_the_limits_on_size_and_entries(new_agent, tmp_path, busybox):
    agent = new_agent('[images]\nmax_unpacked_size = "8Mi"\nmax_entries = 500').start()
    assert agent.output(busybox, "echo ran") == "ran\n"
    assert_refused(
        agent,
        oci_image(tmp_path / "a", [layer(entry("x", bytes(9 << 20)), compression="gzip")]),
        "images.max_unpacked_size",
    )
    assert_refused(
        agent, oci_image(tmp_path / "b", [layer(*(entry(str(n)) for n in range(501)))]), "images.max_entries"
    )


def test_a_large_image_is_streamed_and_shows_progress_on_a_terminal(new_agent, tmp_path, busybox_layer):
    agent = new_agent().start()
    image = oci_image(tmp_path, [busybox_layer, layer(entry("large", bytes(400 << 20)))])
    (master, slave), shown = pty.openpty(), b""
    with agent.popen("run", image, "stat", "-c", "%s", "/large", stderr=slave) as run:
        # A long import would fill a terminal that nobody reads, and then wait.
        while (is_readable := select.select([master], [], [], 0.1)[0]) or run.poll() is None:
            shown += os.read(master, 1 << 16) if is_readable else b""
        assert run.stdout.read() == f"{400 << 20}\n"
    assert b"layer 2 of 2" in shown
    os.close(master), os.close(slave)
    assert agent.memory("VmHWM") < 100 << 20
