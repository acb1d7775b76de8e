"""pip and npm in a sandbox, against runsc with its own overlay. Both reach the same nginx by TLS."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from bare import NETNS, Runsc
from lab import ASSETS, NAME, SERVER, Lab, Row, in_turns, run, sh
from network import servers

NPM_FILES = 10_000
DISTRIBUTIONS = "pytest requests hypercorn jinja2 dnspython"
# With the tests' own image and indexes.
PUBLISH = f"""
import sys
from pathlib import Path
from support import images, indexes

home = Path(sys.argv[1])
images.oci_image(home / "clients.oci", [images.clients_layer()])
for name in "{DISTRIBUTIONS}".split():
    indexes.repack(name, home / "wheels")
indexes.publish_wheels(home / "www/simple", home / "wheels")
indexes.publish_npm(home / "www/npm", "https://{NAME}/npm", home / "project", {NPM_FILES})
"""
# Each is the install, which is timed, and a check of what it has installed.
WORK = {
    "`pip install` of pytest, requests and three more, with all that they need": (
        f"pip install --break-system-packages --disable-pip-version-check --cert authority"
        f" --index-url https://{NAME}/simple {DISTRIBUTIONS}",
        "python3 -c 'import pytest, requests, hypercorn, jinja2'",
    ),
    f"`npm ci` of {NPM_FILES:,} files": (
        f"npm ci --no-audit --no-update-notifier --cafile authority --registry https://{NAME}/npm/",
        f"test $(find node_modules/* -type f | wc -l) = {NPM_FILES}",
    ),
}


def publish(lab: Lab) -> tuple[str, Path]:
    """Returns the image, and the same as a directory."""
    (lab.home / "wheels").mkdir()
    run([sys.executable, "-c", PUBLISH, lab.home])
    sh(f"""
        cd {lab.home}; cp authority project; tar -cf www/project.tar project
        mkdir clients; tar -xf {ASSETS}/clients/layer.tar.zst -C clients
        cp hosts clients/etc/hosts; sync
    """)
    return f"oci:{lab.home}/clients.oci:latest", lab.home / "clients"


def run_bare(runsc: Runsc, *arguments: str) -> str:
    """Its link leads straight to the server. runsc takes the addresses off it, so each run has a new one."""
    sh(f"""
        ip netns add bare
        ip -n outside link add bare up type veth peer eth0 netns bare
        ip -n outside address add 192.0.2.1/24 dev bare
        ip -n bare address add 192.0.2.2/24 dev eth0
        ip -n bare link set eth0 up
        ip -n bare route add {SERVER} via 192.0.2.1
    """)
    try:
        return run(runsc.run(*arguments, netns=NETNS))
    finally:
        sh("ip -n outside link delete bare; ip netns delete bare")


def seconds(in_a_sandbox: Callable[..., str], install: str, check: str) -> float:
    script = f"""
        export HOME=/root PATH=/usr/bin TIMEFORMAT=%R; cd; curl -fsS {NAME}/project.tar | tar -x; cd project
        {{ time {install} >&3 2>&3; }} 3>&2 2>&1
        {check}
    """
    return float(in_a_sandbox("bash", "-ec", script))


def installs(lab: Lab) -> Iterator[Row]:
    with servers(lab), lab.agent() as agent:
        image, rootfs = publish(lab)
        sides: Mapping[str, Callable[..., str]] = {
            "ours": functools.partial(
                agent.cli, "run", "--ephemeral-storage=1Gi", "--allow-domain", NAME, image
            ),
            "theirs": functools.partial(run_bare, Runsc(lab, rootfs)),
        }
        for work, steps in WORK.items():
            found = in_turns(
                5, {side: functools.partial(seconds, how, *steps) for side, how in sides.items()}
            )
            yield Row(work, found["ours"], "s", 1.15, "runsc with its default overlay", found["theirs"])
