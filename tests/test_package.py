"""The .deb's whole life under systemd, in an emulated guest."""

import json

import pytest

from support import images
from support.agent import BINARY, capabilities
from support.contract import assert_valid_status
from support.guest import (
    BUSYBOX,
    OUTSIDE,
    assert_alive_and_limited,
    assert_traffic_flows,
    await_late_self_tests,
    document,
    output,
    pid_of,
    start_sandbox,
)
from support.system import sh
from vm import REPO, Vm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

LEFTOVERS = """
find /sys/fs/cgroup -name 'holdfast-??????' -o -regex '.*/sandboxes/[0-9a-f]*'
grep holdfast /proc/mounts || :
losetup
nft list tables
pgrep -a 'holdfast|exe' || pgrep -af '^runsc' || :
ip -o link | grep -E ' (veth)?hf' || :
"""


@pytest.fixture
def vm(busybox_layer):
    with Vm(BINARY, may_reboot=True) as guest:
        images.oci_image(guest.share / "busybox", [busybox_layer])
        for version in ("1", "2"):
            sh(
                f"mv $(VERSION={version} {REPO}/scripts/build-deb {guest.binary} {guest.share}) {guest.share}/{version}.deb"
            )
        output(guest, f"rm /usr/local/bin/holdfast\n{OUTSIDE}")
        yield guest


def await_successor(vm, pid):
    state = "systemctl show --value -p MainPID -p ActiveState holdfast | xargs"
    output(vm, f"until now=$({state}); [[ $now == [1-9]*' active' && $now != '{pid} '* ]]; do sleep 2; done")


def step_install_and_start(vm):
    output(vm, "dpkg -i /share/1.deb")
    assert vm.run("systemctl is-enabled holdfast; systemctl is-active holdfast").stdout.split() == [
        "enabled",
        "inactive",
    ]
    assert vm.run("systemd-analyze verify --man=no /usr/lib/systemd/system/holdfast*").stderr == ""
    assert output(vm, "lsmod | grep -E '^(erofs|overlay|bridge|nf_tables) ' || :") == ""
    output(vm, """sed -i 's/^#upstream_dns.*/upstream_dns = ["198.51.100.10"]/' /etc/holdfast/config.toml""")
    output(vm, "systemctl start holdfast")
    await_late_self_tests(vm)
    output(vm, "holdfast status")
    sandbox = start_sandbox(vm)
    assert assert_alive_and_limited(vm) == sandbox
    assert (
        output(vm, "busybox wget -qO- 127.0.0.1:9477/ready; holdfast check")
        == "ok\nThe records and the kernel agree.\n"
    )
    assert output(vm, "systemctl show --value -p StatusText holdfast") == "Ready. Sandboxes: 1\n"
    entry = json.loads(output(vm, f"journalctl -o json HOLDFAST_SANDBOX={sandbox}"))
    assert (entry["MESSAGE"], entry["PRIORITY"]) == (f"sandbox {sandbox} is running {BUSYBOX}", "6")


def step_egressd_is_confined_in_its_own_unit_and_comes_back(vm):
    before = pid_of(vm, "holdfast-egressd")
    facts = dict(line.split(":\t") for line in output(vm, f"grep ':\t' /proc/{before}/status").splitlines())
    assert (facts["Uid"].split(), int(facts["CapPrm"], 16), facts["Seccomp"]) == (["60900"] * 4, 0, "2")
    for unit in ("holdfast-egressd", "holdfast-cgroup"):
        verdict = output(vm, f"systemd-analyze security {unit} | tail -1")
        assert " OK " in verdict or " SAFE " in verdict, verdict
    output(vm, f"kill -9 {before}")
    assert_alive_and_limited(vm)
    assert pid_of(vm, "holdfast-egressd") not in (0, before)


def step_daemon_reload_and_restart(vm):
    """Field case 23."""
    others = [pid_of(vm, unit) for unit in ("holdfast-cgroup", "holdfast-egressd")]
    output(vm, "systemctl daemon-reload; systemctl daemon-reexec")
    assert_alive_and_limited(vm)
    output(vm, "systemctl stop holdfast")
    assert_traffic_flows(vm)
    output(vm, "systemctl restart holdfast")
    assert_alive_and_limited(vm)
    assert [pid_of(vm, unit) for unit in ("holdfast-cgroup", "holdfast-egressd")] == others


def step_an_agent_that_is_killed_or_hangs_is_replaced(vm, signal, result):
    pid = pid_of(vm, "holdfast")
    output(vm, f"kill -{signal} {pid}")
    await_successor(vm, pid)
    assert f"Failed with result '{result}'" in output(vm, "journalctl -u holdfast")
    assert_alive_and_limited(vm)


def step_a_stepped_clock(vm):
    """Field case 33."""
    for step, words in [("-49 hours", "back by 2days 1h"), ("+49 hours", "forward by 2days 1h")]:
        output(vm, f"holdfast run {BUSYBOX} true; date -s '{step}'; sleep 7")
        status = document(vm, "status")
        assert_valid_status(status)
        assert status["healthy"] and f"the clock was stepped {words}" in " ".join(status["warnings"]), status
        assert capabilities(status)["NETWORK_BRIDGE"]["ageSeconds"] < 15
    assert len(document(vm, "ps --all")) == 3
    assert_alive_and_limited(vm)


def step_upgrade_and_needrestart(vm):
    agent, holder = pid_of(vm, "holdfast"), pid_of(vm, "holdfast-cgroup")
    output(vm, "dpkg -i /share/2.deb")
    restarted, deferred = output(vm, "needrestart -l -r a 2>&1").split("Service restarts being deferred:")
    assert "holdfast-cgroup.service" in deferred and "holdfast-" not in restarted
    assert pid_of(vm, "holdfast") not in (0, agent) and pid_of(vm, "holdfast-cgroup") == holder
    assert_alive_and_limited(vm)
    [mend] = [
        one.split("sudo ")[1] for one in document(vm, "status")["warnings"] if "egressd is from before" in one
    ]
    output(vm, mend)
    sandbox = assert_alive_and_limited(vm)
    assert "egressd is from before" not in vm.run("holdfast status").stdout
    output(vm, "timeout 90 sh -c 'until holdfast status; do sleep 3; done'")
    output(vm, f"holdfast status; holdfast check; holdfast stop -t 90 {sandbox}")
    assert [one["diagnostic"] for one in document(vm, "ps --all") if one["id"] == sandbox] == [
        "MEMORY_LIMIT_EXCEEDED"
    ]


def step_a_power_cut_and_a_boot_with_no_erofs(vm):
    sandbox = start_sandbox(vm)
    assert_traffic_flows(vm)
    output(vm, "mkdir -p /etc/modprobe.d; echo 'blacklist erofs' >/etc/modprobe.d/erofs.conf; sync")
    vm.reset()
    # The guest has no udev, so the target would wait 90 s for the console's device.
    output(vm, "systemctl mask --runtime serial-getty@ttyS0.service")
    output(vm, f"{OUTSIDE}\nsystemctl start multi-user.target")
    await_late_self_tests(vm)
    output(vm, "holdfast status; holdfast check")
    [lost] = [one for one in document(vm, "ps --all") if one["id"] == sandbox]
    assert (lost["state"], lost["exitCode"], lost["message"]) == (
        "STOPPED",
        None,
        "it was lost when the node rebooted",
    )
    assert output(vm, f"holdfast logs {sandbox}").startswith("allowed\n")
    assert output(vm, f"ls /var/lib/holdfast/sandboxes/{sandbox}").split() == [
        "egress",
        "output",
        "record.json",
    ]
    assert document(vm, "status")["capacity"]["committed"]["memoryBytes"] == 0
    status = document(vm, "status")
    erofs = capabilities(status)["ROOTFS_LOWER_EROFS"]
    assert status["healthy"] and (erofs["state"], erofs["seen"]) == (
        "UNAVAILABLE",
        "the kernel has no erofs filesystem",
    )
    assert "apt-get install linux-modules-extra-" in erofs["mend"]
    assert (
        output(vm, f"busybox wget -qO- 127.0.0.1:9477/health; holdfast run {BUSYBOX} echo ran") == "ok\nran\n"
    )


def step_purge(vm):
    start_sandbox(vm)
    assert "Sandboxes killed: 1" in output(vm, "dpkg --purge holdfast")
    files = "find /etc /usr /var/lib /run -xdev -name '*holdfast*'; systemctl list-units --all --no-legend 'holdfast*'"
    assert output(vm, f"sleep 2{LEFTOVERS}{files}") == ""


def test_its_life_from_installation_to_purge(vm):
    step_install_and_start(vm)
    step_egressd_is_confined_in_its_own_unit_and_comes_back(vm)
    step_daemon_reload_and_restart(vm)
    step_an_agent_that_is_killed_or_hangs_is_replaced(vm, "KILL", "signal")
    step_an_agent_that_is_killed_or_hangs_is_replaced(vm, "STOP", "watchdog")
    step_a_stepped_clock(vm)
    step_upgrade_and_needrestart(vm)
    step_a_power_cut_and_a_boot_with_no_erofs(vm)
    step_purge(vm)
