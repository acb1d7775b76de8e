"""Each probe and self-test can fail. The tests break the real thing; the agent has no switch for it.

The memory self-test's turn is in test_vm.py.
"""

import json
import os
import shutil
import signal
import tempfile

import pytest

from support.agent import IS_DEBIANS_RUNSC, RUNSC, capabilities, holdfast, runsc_wrapper
from support.contract import assert_valid_status
from support.system import processes_mentioning, sh, wait_for

STORAGE, DNS, STRICT = (
    "RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT",
    "DNS_POLICY_ENFORCEMENT",
    "STRICT_EGRESS_ENFORCEMENT",
)
NESTED = "holdfast.example/nested-virtualization=true"


@pytest.fixture
def probe(tmp_path):
    def run(**variables):
        env = {"HOLDFAST_STATE_DIR": tmp_path / "state"} | variables
        done = holdfast("probe", "--json", env={name: str(value) for name, value in env.items()})
        assert done.stdout, done.stderr
        assert_valid_status(json.loads(done.stdout))
        return capabilities(json.loads(done.stdout))

    return run


def nft_wrapper(home, edit):
    """A PATH on which nft loads its rules through the sed script `edit`."""
    wrapper = home / "nft"
    wrapper.write_text(f"#!/bin/sh\nsed -E '{edit}' | {shutil.which('nft')} \"$@\"\n")
    wrapper.chmod(0o755)
    return f"{home}:{os.environ['PATH']}"


def assert_withheld(found, name, words):
    assert found[name]["state"] == "UNAVAILABLE" and words in found[name]["seen"] and found[name]["mend"], (
        found[name]
    )


@pytest.mark.on_debians_runsc
def test_a_runsc_that_keeps_writes_in_memory_loses_the_storage_limit(new_agent, tmp_path, busybox):
    wrapper = runsc_wrapper(tmp_path / "runsc", 'set -- "${@/--overlay2=none/--overlay2=root:memory}"')
    agent = new_agent(f'runsc = "{wrapper}"').start()
    assert_withheld(capabilities(agent.status()), STORAGE, "wrote 8 MiB to / under a limit of 4 MiB")
    refused = agent.run(busybox, "echo ran")
    assert (refused.returncode, refused.stdout) == (125, "") and STORAGE in refused.stderr
    assert agent.output(busybox, "echo ran", "--read-only") == "ran\n"


@pytest.mark.on_debians_runsc
def test_a_tmp_outside_the_limit_loses_it_too(probe, tmp_path):
    mount = '{"destination":"/tmp","type":"tmpfs","source":"tmpfs"},'
    edit = f"""[[ $* =~ --bundle\\ ([^ ]+) ]] && sed -i 's|"mounts":\\[|&{mount}|' ${{BASH_REMATCH[1]}}/config.json"""
    assert_withheld(
        probe(HOLDFAST_RUNSC=runsc_wrapper(tmp_path / "runsc", edit)), STORAGE, "/tmp do not count"
    )


def test_a_gateway_that_lets_dns_past_loses_both_policies(probe, tmp_path):
    found = probe(
        PATH=nft_wrapper(tmp_path, r"s/chain inspect \{/& ip daddr != 10.231.0.1 udp dport 53 goto allow;/")
    )
    assert_withheld(found, DNS, "a denied lookup sent to another server reached the test target")
    assert (found[STRICT]["state"], found["NETWORK_BRIDGE"]["state"]) == ("UNAVAILABLE", "AVAILABLE")


@pytest.mark.parametrize(
    ("edit", "leak"),
    [
        (r"s/chain inspect \{/& tcp dport 80 goto allow;/", "HTTP to an unlisted name reached"),
        (
            r"s/chain denied \{/& tcp dport != 80 goto allow;/",
            "TCP to an unlisted port reached",
        ),
        (r"s/chain inspect \{/& tcp dport 80 goto refuse;/", "HTTP to an allowed name was refused"),
    ],
)
def test_a_gateway_that_passes_too_much_or_too_little_loses_strict_egress(probe, tmp_path, edit, leak):
    found = probe(PATH=nft_wrapper(tmp_path, edit))
    assert_withheld(found, STRICT, leak)
    assert found[DNS]["state"] == "AVAILABLE"


@pytest.mark.on_debians_runsc
def test_a_runsc_that_uses_the_hosts_network_loses_strict_egress(probe, tmp_path):
    escape = """[[ $* =~ --bundle\\ ([^ ]+) ]] && sed -i -E 's|,?\\{"type":"network"[^}]*\\},?||' ${BASH_REMATCH[1]}/config.json"""
    wrapper = runsc_wrapper(tmp_path / "runsc", escape + '\nset -- "${@/--network=sandbox/--network=host}"')
    found = probe(HOLDFAST_RUNSC=wrapper)
    assert (found[DNS]["state"], found[STRICT]["state"], found[STORAGE]["state"]) == (
        "UNAVAILABLE",
        "UNAVAILABLE",
        "AVAILABLE",
    )


@pytest.mark.skipif(IS_DEBIANS_RUNSC, reason="Debian's build is one program")
def test_a_runsc_that_was_copied_without_its_sidecars_is_told_so(probe):
    with tempfile.TemporaryDirectory(prefix="holdfast-tests.", dir="/var/tmp") as alone:
        os.chmod(alone, 0o755)
        found = probe(HOLDFAST_RUNSC=shutil.copy(RUNSC, alone))
    assert_withheld(found, STORAGE, f"{alone}/gvisor-bin/")
    assert "gvisor-bin/ of the same release beside runsc" in found[STORAGE]["mend"]


def test_without_runsc_nothing_is_admitted(new_agent, busybox):
    agent = new_agent('runsc = "/nowhere/runsc"').start()
    assert_valid_status(agent.status())
    for name in (STORAGE, DNS, STRICT):
        assert_withheld(capabilities(agent.status()), name, "/nowhere/runsc is not installed")
    assert agent.cli("status").stdout.count("is not installed") == 1
    refused = agent.run(busybox, "true", "--read-only", "--deny-all")
    assert refused.returncode == 125 and "/nowhere/runsc is not installed" in refused.stderr


def test_a_state_directory_on_overlayfs_is_no_upper(probe, tmp_path):
    sh(f"cd {tmp_path}; mkdir l u w m; mount -t overlay overlay -o lowerdir=l,upperdir=u,workdir=w m")
    try:
        found = probe(HOLDFAST_STATE_DIR=tmp_path / "m")
    finally:
        sh(f"umount {tmp_path}/m")
    assert_withheld(found, "FILESTORE_OVERLAYFS_UPPER", "(overlay)")
    assert found[STORAGE]["cause"] == "FILESTORE_OVERLAYFS_UPPER"


def test_without_erofs_images_are_plain_directories(new_agent, tmp_path, busybox):
    (tmp_path / "mkfs.erofs").symlink_to("/bin/false")
    agent = new_agent(PATH=f"{tmp_path}:{os.environ['PATH']}").start()
    assert_withheld(capabilities(agent.status()), "ROOTFS_LOWER_EROFS", "mkfs.erofs failed")
    assert agent.output(busybox, "rm /bin/ls; echo ran") == "ran\n"
    [tree] = (agent.state_dir / "images").glob("*.layer/tree")
    assert agent.output(f"rootfs:{tree}", "ls /bin/ls") == "/bin/ls\n"


def test_each_kind_of_bad_kvm_device_has_its_own_reason(probe, tmp_path):
    sh(
        f"cd {tmp_path}; touch plain; mkdir nodev; mount -t tmpfs -o nodev tmpfs nodev; mknod nodev/kvm c 10 232"
    )
    try:
        for device, words in [
            (tmp_path / "absent", "is missing"),
            (tmp_path / "nodev/kvm", "opening it is forbidden"),
            (tmp_path / "plain", "it is not a device"),
            ("/dev/null", "cannot create a VM"),
        ]:
            assert_withheld(probe(HOLDFAST_KVM_DEVICE=device), NESTED, words)
    finally:
        sh(f"umount {tmp_path}/nodev")


def test_a_replaced_runsc_has_to_earn_its_proofs(new_agent, tmp_path, busybox):
    agent = new_agent(f'runsc = "{runsc_wrapper(tmp_path / "runsc", "")}"').start()
    running, before = agent.detach(busybox, "sleep 600"), agent.status()["runsc"]
    runsc_wrapper(tmp_path / "runsc", 'set -- "${@/--overlay2=none/--overlay2=root:memory}"')
    assert agent.run(busybox, "true").returncode == 125
    assert agent.status()["runsc"]["binaryDigest"] != before["binaryDigest"]
    agent.wait_for_reason("RUNSC_EPHEMERAL_ENFORCEMENT_SELF_TEST", "PROBE_FAILED")
    runsc_wrapper(tmp_path / "runsc", "")
    for name in (STORAGE, STRICT):
        agent.wait_for_reason(name, "AVAILABLE")
    assert agent.sandbox(running)["state"] == "ACTIVE"


def test_egressd_has_no_privileges_and_gets_its_policies_back(new_agent, outside, busybox):
    agent = new_agent().start()
    loop = "for i in $(seq 600); do wget -qO- api.test/; wget -qO- --header 'Host: other.test' api.test/; sleep 0.1; done"
    sandbox = agent.detach(busybox, loop, "--allow-domain", "api.test")
    agent.wait_for_output(sandbox, "hello")
    pid = agent.egressd_pid()
    for line in sh(f"grep -hE '^(Uid|Cap|NoNewPrivs)' /proc/{pid}/task/*/status").splitlines():
        name, *values = line.split()
        assert set(values) == {{"Uid:": "60900", "NoNewPrivs:": "1"}.get(name, "0" * 16)}
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: pid not in processes_mentioning(agent.state_dir))
    outside.arrivals()
    served = agent.cli("logs", sandbox).stdout.count("hello")
    wait_for(lambda: agent.cli("logs", sandbox).stdout.count("hello") > served + 2)
    assert not any(b"other.test" in packet.payload for packet in outside.arrivals())
