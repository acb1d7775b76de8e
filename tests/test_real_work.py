"""What people do in a sandbox, from start to end, with the test host's indexes behind a strict policy.

mock.test and unlisted.test lead to the same server, and the policy allows only the first.
"""

from xml.etree import ElementTree

import pytest

from support import indexes
from support.agent import IS_DEBIANS_RUNSC
from support.outside import MOCK, RESOLVER
from support.tiers import slow

pytestmark = pytest.mark.on_debians_runsc

ALLOW = ["--allow-domain", "mock.test", "--ephemeral-storage", "1Gi"]
CA = "/home/dev/ca.pem"
REPOSITORY = {
    "pyproject.toml": """
[build-system]
requires = ["setuptools", "wheel"]
build-backend = "setuptools.build_meta"

[project]
name = "releases"
version = "1.0"
dependencies = ["packaging"]
optional-dependencies.test = ["pytest"]
scripts.newest = "releases:main"
""",
    "src/releases/__init__.py": """
import sys
from packaging.version import Version

def newest(versions):
    return max(versions, key=Version)

def main():
    print(newest(sys.argv[1:]))
""",
    "tests/test_releases.py": """
import subprocess, sys
import pytest
from releases import newest

@pytest.mark.parametrize("older", ["1.9", "1.10rc1", "1.10.dev3"])
def test_order(older):
    assert newest([older, "1.10"]) == "1.10"

def test_command():
    assert subprocess.check_output([f"{sys.prefix}/bin/newest", "2.0", "10.0"]) == b"10.0\\n"

def test_candidates_are_left_out():
    assert newest(["1.0", "2.0rc1"]) == "1.0"

@pytest.mark.skip
def test_epochs():
    pass
""",
}
DEBS = {
    "greeter": (
        "Depends: greeter-words\n",
        {
            "usr/bin/greeter": 'echo "$(greeter-words), $(id -un)"',
            "DEBIAN/postinst": "useradd --system greeter; install -d -o greeter /var/lib/greeter",
        },
    ),
    "greeter-words": ("", {"usr/bin/greeter-words": "echo hello from apt"}),
}


class Workspace:
    """A sandbox of the user dev, who works in it one command at a time."""

    def __init__(self, agent, image, *flags):
        self.agent = agent
        self.id = agent.detach(image, "exec sleep infinity", *ALLOW, "-u", "dev", "-w", "/home/dev", *flags)

    def copy(self, source, destination):
        done = self.agent.cli("cp", source, destination)
        assert done.returncode == 0, done.stderr

    def receive(self, files):
        """Puts the contents of a directory into dev's home."""
        self.copy(f"{files}/.", f"{self.id}:/home/dev")

    def run(self, script):
        return self.agent.cli("exec", self.id, "sh", "-ec", script, timeout=600)

    def output(self, script):
        done = self.run(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture
def workspace(agent, clients):
    made = []

    def make(*flags):
        made.append(Workspace(agent, clients, *flags))
        return made[-1]

    yield make
    for one in made:
        agent.cli("stop", "-t", "0", one.id)


@pytest.fixture
def requests(outside, tmp_path):
    """What the test host has been asked for, of the files in `tmp_path`."""
    outside.arrivals()
    with indexes.serving(outside, tmp_path) as record:
        yield record


def served(requests, suffix):
    return sorted(one.path for one in requests if one.status == 200 and one.path.endswith(suffix))


def assert_only_the_allowed_name_was_reached(sandbox, outside, requests):
    log = sandbox.agent.egress_log(sandbox.id)
    assert {entry["verdict"] for entry in log if entry["name"] == "unlisted.test"} == {"deny"}
    assert {one.host for one in requests} == {"mock.test"}
    packets = outside.arrivals()
    assert {packet.destination for packet in packets} - {RESOLVER} == {MOCK}
    assert any(b"mock.test" in packet.payload for packet in packets)
    assert not any(b"unlisted" in packet.payload for packet in packets)


def test_a_python_repository_is_installed_and_its_tests_are_run(workspace, outside, requests, tmp_path):
    sandbox, wheels = workspace("-e", f"PIP_CERT={CA}"), tmp_path / "wheels"
    # Debian has wheels of the build's own requirements.
    sandbox.copy(f"{sandbox.id}:/usr/share/python-wheels", wheels)
    indexes.repack("pytest", wheels)
    indexes.publish_wheels(tmp_path / "simple", wheels)
    indexes.write_files(tmp_path / "home", {"ca.pem": outside.ca})
    indexes.write_files(tmp_path / "home/releases", REPOSITORY)
    sandbox.receive(tmp_path / "home")
    sandbox.output("python3 -m venv venv")

    install = "venv/bin/pip install --disable-pip-version-check --retries 0 --index-url https://{}/simple './releases[test]'"
    refused = sandbox.run(install.format("unlisted.test"))
    assert refused.returncode == 1 and "No matching distribution found for setuptools" in refused.stderr
    assert requests == []

    assert "Successfully built releases" in sandbox.output(install.format("mock.test"))
    fetched = {path.split("/")[2] for path in served(requests, ".whl")}
    assert fetched == {"setuptools", "wheel", "packaging", "pytest", "iniconfig", "pluggy", "pygments"}

    tested = sandbox.run("cd releases; ../venv/bin/pytest --junit-xml=/tmp/report.xml")
    assert tested.returncode == 1 and "1 failed, 4 passed, 1 skipped" in tested.stdout, tested.stdout
    sandbox.copy(f"{sandbox.id}:/tmp/report.xml", tmp_path)
    [failed] = ElementTree.parse(tmp_path / "report.xml").findall(".//testcase[failure]")
    assert failed.get("name") == "test_candidates_are_left_out"
    assert "'2.0rc1' == '1.0'" in failed.find("failure").get("message")
    assert_only_the_allowed_name_was_reached(sandbox, outside, requests)


@pytest.mark.parametrize("files", [5_000, slow(50_000)])
def test_npm_ci_installs_every_file_of_a_locked_project(workspace, outside, requests, tmp_path, files):
    sandbox, home = workspace("-e", f"NODE_EXTRA_CA_CERTS={CA}"), tmp_path / "home"
    digests = indexes.publish_npm(tmp_path / "npm", "https://mock.test/npm", home / "project", files)
    settings = "registry=https://mock.test/npm/\naudit=false\nupdate-notifier=false\nfetch-retries=0\n"
    indexes.write_files(home, {"ca.pem": outside.ca, ".npmrc": settings})
    sandbox.receive(home)

    refused = sandbox.run("cp -r project other; cd other; sed -i s/mock.test/unlisted.test/g *.json; npm ci")
    assert refused.returncode == 1 and "request to https://unlisted.test/" in refused.stderr, refused.stderr
    assert requests == []

    packages = files // indexes.FILES_IN_A_PACKAGE
    assert f"added {packages} packages" in sandbox.output("cd project; npm ci")
    assert served(requests, ".tgz") == sorted(f"/npm/part-{n}/-/part-{n}-1.0.0.tgz" for n in range(packages))

    listing = sandbox.output("cd project/node_modules; find * -type f -exec sha256sum {} +").splitlines()
    assert len(listing) == files
    assert {path: digest for digest, path in map(str.split, listing)} == digests
    # part-1 requires ten packages, each of which requires ten more if there are that many.
    below = 1 + 10 + len(range(packages)[111:211])
    modules = sandbox.output("cd project; node -p 'require(\"part-1\")'")
    assert int(modules) == below * (indexes.FILES_IN_A_PACKAGE - 2)
    assert_only_the_allowed_name_was_reached(sandbox, outside, requests)


def test_sudo_fails_in_a_sandbox_that_may_not_gain_privileges(workspace):
    sandbox = workspace()
    assert sandbox.output("id -u") == "1500\n"
    refused = sandbox.run("sudo -n id -u")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "no new privileges" in refused.stderr, refused.stderr


def test_a_user_installs_with_sudo_and_apt_where_runsc_can_allow_new_privileges(
    agent, clients, workspace, outside, requests, tmp_path
):
    if IS_DEBIANS_RUNSC:
        refused = agent.run(clients, "sudo -n id -u", *ALLOW, "-u", "dev", "--allow-new-privileges")
        assert (refused.returncode, refused.stdout) == (125, "")
        assert "--allow-new-privileges" in refused.stderr and "runsc" in refused.stderr, refused.stderr
        return

    indexes.publish_debs(tmp_path / "debian", tmp_path / "trees", DEBS)
    sandbox = workspace("--allow-new-privileges")
    assert sandbox.output("id -u; sudo -n id -u") == "1500\n0\n"

    update = """
        echo 'deb [trusted=yes] http://{}/debian ./' | sudo -n tee /etc/apt/sources.list
        sudo -n apt-get update --error-on=any -o Acquire::Retries=0
    """
    refused = sandbox.run(update.format("unlisted.test"))
    assert refused.returncode == 100 and "Failed to fetch http://unlisted.test/" in refused.stderr
    assert requests == []

    sandbox.output(update.format("mock.test"))
    refused = sandbox.run("apt-get install -y greeter")
    assert refused.returncode == 100 and "are you root?" in refused.stderr, refused.stderr
    sandbox.output("sudo -n apt-get install -y greeter")
    assert served(requests, ".deb") == sorted(f"/debian/{name}_1.0_all.deb" for name in DEBS)
    assert sandbox.output("greeter") == "hello from apt, dev\n"
    assert sandbox.output("stat -c %U /usr/bin/greeter /var/lib/greeter") == "root\ngreeter\n"
    assert_only_the_allowed_name_was_reached(sandbox, outside, requests)
