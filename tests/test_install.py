"""What `make install` puts where, and that what an earlier release stored still opens."""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from unittest.mock import ANY

from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.environment.v1.environment_pb2_grpc import EnvironmentControlStub

from support.agent import BINARY, holdfast
from support.snapshots import once_tested
from support.system import sh
from vm import REPO


def test_each_command_has_a_man_page_and_completions_and_a_configuration_is_kept(tmp_path):
    install = f"make -C {REPO} install BINARY={BINARY} DESTDIR={tmp_path} PREFIX=/opt/hf"
    sh(install)
    root, config = tmp_path / "opt/hf", tmp_path / "etc/holdfast/config.toml"
    assert config.read_text() == (REPO / "packaging/config.toml").read_text()
    config.write_text("mine")
    sh(install)
    assert config.read_text() == "mine"
    assert set(re.findall("ExecStart=(\\S+)", sh(f"cat {root}/lib/systemd/system/*"))) == {
        "/opt/hf/bin/holdfast"
    }

    commands = set(re.findall(r"^  ([a-z-]+) ", holdfast("--help").stdout, re.MULTILINE)) - {"help", "-h,"}
    assert {"run", "check", "support-bundle"} <= commands
    for page in ["holdfast", "holdfast-images-rm", *(f"holdfast-{command}" for command in commands)]:
        assert "SYNOPSIS" in sh(f"groff -man -Tutf8 -P-cbou {root}/share/man/man8/{page}.8"), page

    def completed(*words):
        script = f"source {root}/share/bash-completion/completions/holdfast; COMP_WORDS=(holdfast {' '.join(words)})"
        call = f"COMP_CWORD={len(words)}; _holdfast holdfast {words[-1]} holdfast; echo ${{COMPREPLY[@]}}"
        return set(sh(f"{script}; {call}").split())

    assert {word for word in completed("''") if not word.startswith("-")} == commands
    assert completed("check", "--r") == {"--repair"}
    assert all(list(root.glob(f"share/{shell}/*/*holdfast*")) for shell in ("zsh", "fish"))


def test_a_purge_leaves_nothing_of_the_state_directory(new_agent, busybox, tmp_path):
    agent = new_agent("snapshots.enabled = true", state_dir=tmp_path / "var/lib/holdfast").start()
    agent.ok("checkpoint", agent.detach(busybox, "sleep 600"), "kept")
    agent.close()
    sh(f"DPKG_ROOT={tmp_path} sh {REPO}/packaging/deb/postrm purge")
    assert not agent.state_dir.exists()


def format_of(agent):
    with closing(sqlite3.connect(agent.state_dir / "holdfast.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_a_state_directory_of_format_2_opens_with_its_snapshots(new_agent):
    """Its image has only text files, so the guest helper's own steps read them. The checkpoint is there without its files."""
    agent = new_agent("snapshots.enabled = true")
    with tarfile.open(REPO / "tests/golden/format-2.tar.gz") as archive:
        archive.extractall(agent.state_dir, filter="data")
    printed = json.loads((REPO / "tests/golden/format-2.json").read_text())

    checkpoint, *commits = agent.start().snapshots()
    assert commits == [row | {"owner": None} for row in printed[1:]] and format_of(agent) == 2
    assert checkpoint | {"damage": None, "notRestorable": None, "sizeBytes": ANY} == printed[0] | {
        "owner": None
    }
    steps = ["read /base", "read /first", "read /second", "read /deleted"]
    found = agent.ok("run", "snapshot:second", "/.holdfast/init", "exercise", *steps).splitlines()
    assert found == [f"reply {text.hex()}" for text in (b"base", b"one", b"two")] + ["absent"]


def test_a_state_directory_of_format_1_opens_whole_and_is_migrated_at_the_first_snapshot(new_agent, busybox):
    """As the first release left it, less its images, beside what that release's commands printed."""
    agent = new_agent('retention.time = "3650d"\nsnapshots.enabled = true')
    with tarfile.open(REPO / "tests/golden/format-1.tar.gz") as archive:
        archive.extractall(agent.state_dir, filter="data")
    printed = json.loads((REPO / "tests/golden/format-1.json").read_text())
    agent.start()
    added = {"owner": None, "name": None, "reason": None, "labels": ANY, "paused": False}
    assert agent.ps("--all") == [row | added | {"allocationId": row["id"]} for row in printed["ps"]]
    for sandbox, expected in printed["sandboxes"].items():
        expected["egress"] = [entry | {"request": None} for entry in expected["egress"]]
        assert {"logs": agent.cli("logs", sandbox).stdout, "egress": agent.egress_log(sandbox)} == expected
    with agent.channel() as channel:
        request = environments.GetEnvironmentRequest(environment_id=printed["environment"])
        assert EnvironmentControlStub(channel).GetEnvironment(request).environment.labels == {"team": "a"}
    assert agent.cli("check").returncode == 0 and "makes no sense" not in agent.log.read_text()

    before, sandbox = agent.ps("--all"), agent.detach(busybox, "sleep 600")
    assert agent.ok("pause", sandbox) and format_of(once_tested(agent)) == 1
    agent.ok("commit", sandbox, "first")
    agent.stop()
    assert format_of(agent.start()) == 2 and agent.ps("--all")[1:] == before
