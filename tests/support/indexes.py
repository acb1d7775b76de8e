"""Indexes of packages for pip, npm and apt, and a server at mock.test that records each request for them."""

import base64
import contextlib
import hashlib
import http.server
import importlib.metadata
import json
import re
import shutil
import zipfile
from dataclasses import dataclass

from packaging.requirements import Requirement

from . import images
from .system import sh

FILES_IN_A_PACKAGE = 100


@dataclass(frozen=True)
class Request:
    host: str
    path: str
    status: int


@contextlib.contextmanager
def serving(outside, root):
    """Serves the files under `root`, with and without TLS. Yields the requests, in a list that grows."""
    requests = []

    class Files(http.server.SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_request(self, code, *_):
            requests.append(Request(self.headers["Host"], self.path, int(code)))

        def log_message(self, *_):
            pass

    def plain(connection):
        Files(connection, None, None, directory=root)

    def secure(connection):
        with outside.tls.wrap_socket(connection, server_side=True) as wrapped:
            plain(wrapped)

    with outside.mock(80, plain), outside.mock(443, secure):
        yield requests


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def repack(name, wheels):
    """Makes wheels again of a pure distribution that the tests have installed, and of all that it requires."""
    installed = importlib.metadata.distribution(name)
    stem = f"{re.sub(r'[-.]', '_', name.lower())}-{installed.version}"
    with zipfile.ZipFile(wheels / f"{stem}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.writestr(str(file), file.read_binary())
    for requirement in map(Requirement, installed.requires or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            repack(requirement.name, wheels)


def publish_wheels(index, wheels):
    """A simple index, whose links have the digests that pip verifies."""
    for wheel in wheels.glob("*.whl"):
        project = index / wheel.name.split("-")[0].replace("_", "-")
        link = f"{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
        write_files(project, {"index.html": f'<!DOCTYPE html><a href="{link}">{wheel.name}</a>'})
        shutil.copy(wheel, project)


def npm_package(number, dependencies):
    """Its files by name. It exports the number of modules in it and in the packages that it requires."""
    name = f"part-{number}"
    modules = {
        f"lib/{n // 20}/{n}.js": f"// Module {n} of {name}.\n" * 40 + "module.exports = 1;\n"
        for n in range(FILES_IN_A_PACKAGE - 2)
    }
    required = [f"./{module}" for module in modules] + list(dependencies)
    return modules | {
        "package.json": json.dumps({"name": name, "version": "1.0.0", "dependencies": dependencies}),
        "index.js": f"module.exports = {json.dumps(required)}.reduce((sum, one) => sum + require(one), 0);\n",
    }


def publish_npm(registry, url, project, files):
    """Publishes packages of that many files in all, and writes a project that is locked to them.

    They form a tree, in which part-0 requires part-1 to part-10, and so on.
    Returns the SHA-256 of each file, by its path in node_modules.
    """
    count = files // FILES_IN_A_PACKAGE
    manifest = {"name": "project", "version": "1.0.0", "dependencies": {"part-0": "1.0.0"}}
    locked, digests = {"": manifest}, {}
    for number in range(count):
        name = f"part-{number}"
        dependencies = {f"part-{n}": "1.0.0" for n in range(count)[10 * number + 1 : 10 * number + 11]}
        content = {path: text.encode() for path, text in npm_package(number, dependencies).items()}
        digests |= {f"{name}/{path}": hashlib.sha256(data).hexdigest() for path, data in content.items()}
        entries = [images.entry(f"package/{path}", data) for path, data in content.items()]
        tarball, path = images.layer(*entries, compression="gzip").blob, f"{name}/-/{name}-1.0.0.tgz"
        (registry / path).parent.mkdir(parents=True)
        (registry / path).write_bytes(tarball)
        locked[f"node_modules/{name}"] = {
            "version": "1.0.0",
            "resolved": f"{url}/{path}",
            "integrity": "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode(),
            "dependencies": dependencies,
        }
    lock = {"name": "project", "version": "1.0.0", "lockfileVersion": 3, "packages": locked}
    write_files(project, {"package.json": json.dumps(manifest), "package-lock.json": json.dumps(lock)})
    return digests


def publish_debs(repository, trees, packages):
    """A flat, unsigned repository. `packages` maps a name to its further control fields and its scripts."""
    repository.mkdir()
    stanzas = []
    for name, (fields, scripts) in packages.items():
        control = f"Package: {name}\nVersion: 1.0\nArchitecture: all\nMaintainer: Tests <tests@mock.test>\n"
        control += f"{fields}Description: a package for the tests\n"
        deb = repository / f"{name}_1.0_all.deb"
        write_files(trees / name, {path: f"#!/bin/sh -e\n{body}\n" for path, body in scripts.items()})
        sh(f"chmod -R 755 {trees / name}")
        write_files(trees / name, {"DEBIAN/control": control})
        sh(f"dpkg-deb --root-owner-group -Zgzip --build {trees / name} {deb}")
        digest = hashlib.sha256(deb.read_bytes()).hexdigest()
        stanzas.append(f"{control}Filename: {deb.name}\nSize: {deb.stat().st_size}\nSHA256: {digest}\n")
    listing = "\n".join(stanzas)
    listed = f"{hashlib.sha256(listing.encode()).hexdigest()} {len(listing)} Packages"
    release = f"Date: Wed, 01 Jan 2025 00:00:00 UTC\nSHA256:\n {listed}\n"
    write_files(repository, {"Packages": listing, "Release": release})
