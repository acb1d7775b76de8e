"""scripts/install-runsc, which `make deps`, `make image` and the user data call, against a local server."""

import hashlib
import io
import os
import subprocess
import tarfile
import time

import pytest

from support.agent import BINARY
from support.registries import reply, web_server
from support.system import sh
from vm import ASSETS, REPO

SERVER, NOBODY = "127.0.0.1:8081", "http://ada:s3cret@127.0.0.1:9/release"


def tarball(version, sidecars):
    files = {"runsc": f"#!/bin/sh\necho runsc version {version}\n", "containerd-shim-runsc-v1": ""}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, text in (files | {f"gvisor-bin/{name}": version for name in sidecars}).items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.uid = len(text), 0o700, 1234
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.fixture
def publish():
    """As gVisor's bucket has it. Returns the tarball's digest."""
    files = {}

    def put(content, digest=None):
        digest = digest or hashlib.sha512(content).hexdigest()
        files["/release/gvisor.tar.bz2"] = content
        files["/release/gvisor.tar.bz2.sha512"] = f"{digest}  gvisor.tar.bz2\n".encode()
        return digest

    def answer(request):
        reply(request, 200 if request.path in files else 404, files.get(request.path, b""))

    with web_server(SERVER, answer):
        yield put


@pytest.fixture
def run(tmp_path):
    """No mirror of Debian's can be reached from here, so mmdebstrap gives what it gave for the tests' assets."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/mmdebstrap").write_text(
        f'#!/bin/bash\ninstall -D {ASSETS}/runsc-debian/runsc "${{@: -1}}/usr/bin/runsc"\n'
    )
    (tmp_path / "tools/mmdebstrap").chmod(0o755)

    def script(*command, **variables):
        env = os.environ | {
            "PATH": f"{tmp_path}/tools:/usr/sbin:/usr/bin",
            "RUNSC_SOURCE": f"http://{SERVER}/release/",
        }
        return subprocess.run(command, env=env | variables, capture_output=True, text=True, umask=0o077)

    return script


@pytest.fixture
def install(run, tmp_path):
    return lambda **variables: run(REPO / "scripts/install-runsc", tmp_path / "bin", **variables)


def listing(directory):
    return sh(f"cd {directory}; find . -mindepth 1 -printf '%P %m %U\\n' | sort").splitlines()


def test_a_release_comes_with_its_sidecars_and_replaces_those_of_the_last(install, publish, tmp_path):
    publish(tarball("release-1", ["gvisor_sentry", "dropped"]))
    assert "runsc version release-1" in install().stderr
    digest = publish(tarball("release-2", ["gvisor_sentry"]))
    assert "runsc version release-2" in install(RUNSC_SHA512=digest.upper()).stderr
    assert listing(tmp_path / "bin") == ["gvisor-bin 755 0", "gvisor-bin/gvisor_sentry 755 0", "runsc 755 0"]
    assert (tmp_path / "bin/gvisor-bin/gvisor_sentry").read_text() == "release-2"

    kept = install(RUNSC_SOURCE=NOBODY)
    assert kept.returncode == 0 and "stays as it is" in kept.stderr
    assert sh(f"{tmp_path}/bin/runsc") == "runsc version release-2\n"


def test_what_is_not_verified_is_not_installed_and_nothing_is_taken_in_its_place(install, publish, tmp_path):
    good = tarball("release-1", [])
    for digest, variables, words in [
        ("0" * 128, {}, "does not have the expected SHA-512"),
        ("<html>", {}, "is not a SHA-512"),
        (None, {"RUNSC_SHA512": "1" * 128}, "does not have the expected SHA-512"),
        (None, {"RUNSC_SHA512": "1" * 128, "RUNSC_SOURCE": NOBODY}, "cannot download"),
        (None, {"RUNSC_SOURCE": "example.com/release"}, "must be a URL"),
        (None, {"RUNSC_SOURCE": f"http://ada:s3cret@{SERVER}/relaese"}, "check RUNSC_SOURCE"),
        (None, {"RUNSC_SOURCE": f"file://{tmp_path}/nothing"}, "check RUNSC_SOURCE"),
    ]:
        publish(good, digest)
        done = install(**variables)
        assert done.returncode == 1 and words in done.stderr and "s3cret" not in done.stderr, done.stderr
        assert not (tmp_path / "bin").exists()


def test_out_of_reach_it_takes_debians_build_at_once_and_says_so(install, tmp_path):
    began = time.monotonic()
    done = install(RUNSC_SOURCE=NOBODY)
    assert done.returncode == 0 and time.monotonic() - began < 5, done.stderr
    assert (
        "cannot reach http://127.0.0.1:9/release" in done.stderr and "taking Debian 13's runsc" in done.stderr
    )
    assert listing(tmp_path / "bin") == ["runsc 755 0"] and "20240729" in sh(
        f"{tmp_path}/bin/runsc --version"
    )


def test_make_deps_takes_the_release(run, publish):
    publish(tarball("release-1", ["gvisor_sentry"]))
    deps = f"mount -t tmpfs tmpfs /usr/local/bin; make -C {REPO} deps; cat /usr/local/bin/gvisor-bin/*"
    done = run("unshare", "--mount", "sh", "-ec", deps)
    assert done.returncode == 0 and done.stdout.endswith("release-1"), done.stderr


def test_the_image_takes_the_release(run, publish, tmp_path):
    publish(tarball("release-1", ["gvisor_sentry"]))
    done = run(REPO / "scripts/build-image", BINARY, tmp_path)
    assert done.returncode == 0, done.stderr
    sh(f"umoci unpack --image {done.stdout.strip().removeprefix('oci:')} {tmp_path}/image")
    [release] = (tmp_path / "image/rootfs/opt/holdfast/releases").iterdir()
    assert (release / "libexec/holdfast/gvisor-bin/gvisor_sentry").read_text() == "release-1"
    assert "runsc\trelease-1" in (release / "share/packages").read_text()
