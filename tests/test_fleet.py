"""Profiles and capacity groups, clones, and the files in deploy/."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.agent import BINARY, holdfast
from support.control_plane import ENDPOINT, ENROLMENT
from support.receiver import Receiver
from support.spiffe import CLUSTER
from support.system import sh, wait_for
from support.user_data import USER_DATA, files_of
from vm import ASSETS, REPO

GIB = 1 << 30


def own_profile():
    return json.loads(holdfast("profile", "--json").stdout)


def group(name="general", **changes):
    """As an instance type would state this machine."""
    own = own_profile()
    stated = own | {"memoryBytes": int(own["memoryBytes"] * 1.04)}
    return {"groupId": name, "minSize": 0, "maxSize": 3, "profile": stated | changes}


@pytest.fixture
def check(tmp_path):
    def run(document, *flags):
        (tmp_path / "group.json").write_text(json.dumps(document))
        return holdfast(
            "profile", "--check", tmp_path / "group.json", *flags, env={"HOLDFAST_KVM_DEVICE": "/dev/null"}
        )

    return run


def labels(report):
    return {pair.key: pair.value for pair in report.summary.labels}


def shortfalls(done):
    return [line.split()[1] for line in done.stdout.splitlines() if line.startswith("✗")]


def test_the_profile_is_this_machines_with_gpus_by_their_pci_ids(tmp_path):
    cards = [("10de", "20b0", "030200")] * 2 + [("10de", "1af1", "068000"), ("1234", "1111", "030000")]
    for slot, values in enumerate([*cards, ("10de", "ffff", "030000")]):
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "device", "class"), values, strict=True):
            (tmp_path / str(slot) / name).write_text(f"0x{value}\n")
    sh(f"mount --bind {tmp_path} /sys/bus/pci/devices")
    try:
        found = json.loads(
            holdfast("profile", "--json", env={"HOLDFAST_STATE_DIR": f"{tmp_path}/not/yet"}).stdout
        )
    finally:
        sh("umount /sys/bus/pci/devices")
    assert found == {
        "cpu": f"{os.cpu_count()}.0",
        "memoryBytes": int(sh("grep MemTotal /proc/meminfo").split()[1]) << 10,
        "ephemeralStorageBytes": shutil.disk_usage(tmp_path).total,
        "architecture": "x86_64",
        "gpu": {"type": "nvidia-a100", "count": 2},
    }


def test_each_shortfall_is_a_point(check):
    fitting = check(group())
    assert (fitting.returncode, shortfalls(fitting)) == (0, []) and "fits the group general" in fitting.stdout
    huge = {
        "cpu": "4096.0",
        "memoryBytes": GIB << 20,
        "ephemeralStorageBytes": GIB << 30,
        "architecture": "arm64",
    }
    done = check(group(**huge, gpu={"type": "nvidia-h100", "count": 99}) | {"nestedVirtualization": True})
    assert (done.returncode, shortfalls(done)) == (1, [*huge, "gpu", "nestedVirtualization"])
    assert "/dev/null is unusable" in done.stdout


def test_a_cluster_is_checked_by_any_group_or_a_chosen_one(check):
    cluster = {"id": "compute", "capacityGroups": [group("huge", cpu="4096.0"), group()]}
    answer = json.loads(check(cluster, "--json").stdout)
    assert answer["fits"] and [one["groupId"] for one in answer["groups"]] == ["general", "huge"]
    assert check(cluster, "--group", "huge").returncode == 1
    assert shortfalls(check(cluster | {"containerCidr": "10.0.0.0/8"}, "--group", "general")) == [
        "containerCidr"
    ]
    for document, flags, words in [
        (cluster, ["--group", "genral"], 'did you mean "general"'),
        (group(cpu="many"), [], "profile.cpu"),
        (own_profile(), [], "expected a CapacityGroup"),
        (cluster | {"capacityGroups": []}, [], "has no capacity group"),
    ]:
        done = check(document, *flags)
        assert done.returncode == 2 and words in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (
            {"groupId": "a", "gpu": {"type": "nvidia-a100", "count": 8}},
            "gpu: this belongs in a group's profile",
        ),
        ({"groupId": "a", "profile": {"nested_virtualization": True}}, "this belongs beside groupId"),
        ({"capacityGroups": [{"groupId": "a"}], "nestedVirtualization": True}, "this belongs beside groupId"),
        ({"capacityGroups": [{"groupId": "a", "containerCidr": "10.0.0.0/8"}]}, "this belongs at the top"),
        ({"capacityGroups": [{"groupId": "a"}, {"groupId": "A"}]}, 'two groups "a"'),
    ],
)
def test_a_demand_that_would_go_unchecked_is_an_error(check, document, said):
    done = check(document)
    assert done.returncode == 2 and said in done.stderr


def test_the_configurations_group_is_the_one_that_is_checked(check, tmp_path):
    (tmp_path / "config.toml").write_text('capacity_group = {file = "/group.json", id = "big"}')
    flags = ("--config", tmp_path / "config.toml")
    assert shortfalls(check({"capacityGroups": [group(), group("big", cpu="999")]}, *flags)) == ["cpu"]
    assert check(group(), *flags).returncode == 0


def test_the_manuals_cluster_can_be_checked(check):
    example = (REPO / "docs/fleets.md").read_text().split("```json")[1].split("```")[0]
    assert {"gpu", "nestedVirtualization"} <= set(shortfalls(check(json.loads(example))))


def test_a_mismatch_shows_in_status_and_in_the_reports_labels(new_agent, tmp_path):
    file = tmp_path / "cluster.json"
    with Receiver() as receiver:
        link = f'control_plane.endpoint = "http://127.0.0.1:{receiver.port}"'
        agent = new_agent(f'labels.zone = "a"\ncapacity_group.file = "{file}"\n{link}')
        refused = agent.cli("serve", "--config", agent.config)
        assert (
            refused.returncode == 1
            and "capacity_group.file" in refused.stderr
            and not agent.state_dir.exists()
        )
        file.write_text(
            json.dumps({"capacityGroups": [group(cpu="4096.0")], "containerCidr": "10.231.0.0/16"})
        )
        agent.start()
        assert labels(receiver.next()) == {
            "zone": "a",
            "holdfast.example/capacity-group": "general",
            "holdfast.example/capacity-group-fit": "false",
            "holdfast.example/capacity-group-mismatch": "cpu,containerCidr",
        }
        screen = agent.cli("status").stdout
        assert "wants cpu 4096" in screen and "network.sandbox_cidr is 10.231.0.0/22" in screen
        agent.stop()
        file.write_text(json.dumps(group()))
        assert agent.start().status()["labels"]["holdfast.example/capacity-group-fit"] == "true"


@pytest.mark.parametrize("is_from_before_fingerprints", [False, True])
def test_a_clone_does_not_inherit_the_identity(cluster, is_from_before_fingerprints):
    instance = Path("/run/cloud-init/.instance-id")
    instance.parent.mkdir(exist_ok=True)
    instance.write_text("i-original\n")
    plane, agent, _ = cluster.join()
    own = agent.state_dir / "identity/node.pem"
    agent.stop()
    if is_from_before_fingerprints:
        sh(f"sed -i 1d {own}")
        agent.start()
        plane.next()
        agent.stop()
    instance.write_text("i-clone\n")
    key, reports = own.read_text(), len(plane.reports)
    agent.start()
    screen = cluster.await_words("has been used; put a new one there")
    assert "is UNENROLLED" in screen and "another instance-id, as after cloning a disk" in screen
    assert (len(plane.reports), len(plane.calls["EnrollNode"]), own.read_text()) == (reports, 1, key)
    cluster.token_file.write_text(plane.new_token())
    plane.next()
    assert not set(key.split("-----")[2].split()[1:]) & set(own.read_text().split())


def test_the_user_data_passes_cloud_inits_schema_and_shellcheck(tmp_path):
    def schema(file):
        command = [sys.executable, ASSETS / "cloud-init/cloud-init", "schema", "--config-file", file]
        return subprocess.run(command, capture_output=True, text=True)

    done = schema(USER_DATA)
    assert done.returncode == 0 and "Valid" in done.stdout, done.stderr
    (tmp_path / "broken").write_text(USER_DATA.read_text().replace("permissions:", "mode:"))
    assert schema(tmp_path / "broken").returncode == 1
    scripts = [
        one["content"] for one in yaml.safe_load(USER_DATA.read_text())["write_files"] if "permissions" in one
    ]
    for script in scripts:
        assert (
            subprocess.run(["shellcheck", "--exclude=SC1091", "-"], input=script, text=True).returncode == 0
        )
    assert len(scripts) == 2


def join_as(home, architecture, machine, digest_of=None):
    """Runs the user data's script, with programs that pose as that machine's. Returns it, and what it fetched."""
    digest = hashlib.sha256(f"holdfast_0.1.0_{digest_of or architecture}.deb\n".encode()).hexdigest()
    files = files_of(USER_DATA.read_text())
    # Only this architecture's part is filled in.
    sources = re.sub(rf"({architecture}.deb\s+package_sha256=)", rf"\g<1>{digest}", files["sources"])
    join = files["holdfast-join"].replace("/etc/holdfast", str(home))
    join = join.replace("/usr/share/holdfast/install-runsc", f"{REPO}/scripts/install-runsc {home}/installed")
    programs = {
        "holdfast-join": join,
        "dpkg": f"echo {architecture}",
        "uname": f"echo {machine}",
        "curl": f"""
            while (($# > 1)); do [[ $1 == --output ]] && file=$2; shift; done
            echo "$1" >>{home}/fetched
            case $1 in *.deb) basename "$1" ;; *.sha512) sha512sum {home}/release ;; *) cat {home}/release ;; esac >"$file"
        """,
    } | dict.fromkeys(("apt-get", "fetch-token", "systemctl", "holdfast", "runsc"), "")
    for name, script in programs.items():
        (home / name).write_text(f"#!/bin/bash\n{script}")
        (home / name).chmod(0o755)
    (home / "sources").write_text(sources)
    sh(f"cd {home}; tar -cf release runsc; : >fetched")
    done = subprocess.run(
        [home / "holdfast-join"],
        env={"PATH": f"{home}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    return done, (home / "fetched").read_text().split()


@pytest.mark.parametrize(("architecture", "machine"), [("amd64", "x86_64"), ("arm64", "aarch64")])
def test_the_user_data_takes_the_package_and_the_gvisor_of_its_machine(tmp_path, architecture, machine):
    done, [package, _, release] = join_as(tmp_path, architecture, machine)
    assert done.returncode == 0 and (tmp_path / "installed/runsc").exists(), done.stderr
    assert package.endswith(f"_{architecture}.deb") and release.endswith(f"/{machine}/gvisor.tar.bz2")


def test_the_user_data_stops_at_a_package_that_it_cannot_verify(tmp_path):
    done, fetched = join_as(tmp_path, "arm64", "aarch64", digest_of="amd64")
    assert (done.returncode, len(fetched)) == (1, 1) and "did NOT match" in done.stderr
    done, fetched = join_as(tmp_path, "riscv64", "riscv64")
    assert (done.returncode, fetched) == (1, []) and "package_sha256 for riscv64" in done.stderr


def test_the_user_datas_configuration_enrols(cluster, new_agent, tmp_path):
    files = files_of(USER_DATA.read_text())
    (tmp_path / "capacity-group.json").write_text(files["capacity-group.json"])
    config = (
        files["config.toml"]
        .replace("/etc/holdfast", str(tmp_path))
        .replace("control.example.com:24000", ENDPOINT)
    )
    cluster.plane.start()
    cluster.agent = new_agent(
        config,
        HOLDFAST_CONTROL_PLANE_CLUSTER=CLUSTER,
        HOLDFAST_CONTROL_PLANE_ENROLLMENT_ENDPOINT=f"https://{ENROLMENT}",
    ).start()
    wait_for(lambda: cluster.link()["connected"], describe=cluster.agent.log.read_text)
    assert labels(cluster.plane.next())["holdfast.example/capacity-group"] == "sandboxes"


def refusal_of_the_loader(**variables):
    """As a container with a runtime's defaults: root, without the rights, and with its own PID 1."""
    confined = [
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
        "setpriv",
        "--bounding-set=-all",
        "--inh-caps=-all",
    ]
    done = subprocess.run(
        [*confined, BINARY, "loader"],
        env={"PATH": os.environ["PATH"]} | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode != 0, done.stderr
    return done.stderr


def test_a_loader_without_rights_gives_the_advice_that_fits_its_launcher():
    pod = {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}
    said = refusal_of_the_loader(ALIEN_DEPLOYMENT_TYPE="kubernetes", **pod)
    assert "ignores a Daemon's `runtime`" in said and "runtime." not in said and "hostPID" not in said
    assert (REPO / re.search(r"Helm chart (\S+)", said)[1] / "Chart.yaml").exists()
    said = refusal_of_the_loader(**pod)
    assert "In the pod's spec, set securityContext.privileged: true and hostPID: true\n" in said
    assert "Daemon" not in said
    said = refusal_of_the_loader(ALIEN_DEPLOYMENT_TYPE="aws")
    assert 'In the Daemon, set runtime.privileged to true and runtime.pidNamespace to "host"' in said


@pytest.mark.parametrize(
    ("value", "is_valid"), [("true", True), ("False", True), ("", True), ("please", False)]
)
def test_the_loaders_switch_for_removal_is_true_or_false(value, is_valid):
    said = refusal_of_the_loader(HOLDFAST_LOADER_REMOVE=value)
    assert ("lacks rights" if is_valid else "HOLDFAST_LOADER_REMOVE must be true or false") in said
