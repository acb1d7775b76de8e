"""The other programs on a node: another version of nft, a network plug-in, an old mkfs.erofs."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from support.images import entry, layer, oci_image
from support.outside import WEB
from support.system import assert_returns_to, footprint, sh, wait_for
from vm import ASSETS

OLD, NEW = "bookworm", "trixie"
EROFS = "ROOTFS_LOWER_EROFS"


def nft_of(suite, home):
    """Debian 12 has nft 1.0.6, and Debian 13 has 1.1.3."""
    root, wrapper = ASSETS / "nft" / suite, home / suite / "nft"
    loader = next(root.glob("**/*-linux-gnu/ld-linux*"))
    libraries = ":".join(map(str, root.glob("**/lib/*-linux-gnu")))
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f'#!/bin/sh\nexec {loader} --library-path {libraries} {root}/usr/sbin/nft "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def with_first(program):
    return f"{program.parent}:{os.environ['PATH']}"


def assert_policy_holds(agent, busybox, outside):
    outside.arrivals()
    script = f"wget -qO- api.test/one; wget -qO- {WEB}:7000/two; wget -qO- {WEB}:7001/three"
    done = agent.run(busybox, script, "--allow-domain=api.test", f"--allow-cidr={WEB},tcp,7000")
    arrived = b"".join(packet.payload for packet in outside.arrivals())
    assert re.findall(rb"GET /(\w+)", arrived) == [b"one", b"two"] and done.stdout.count("hello") == 2, (
        done.stderr
    )


def test_the_sets_that_a_new_nft_makes_for_us_do_not_crash_an_old_one(new_agent, tmp_path, busybox, outside):
    agent = new_agent(PATH=with_first(nft_of(NEW, tmp_path))).start()
    assert_policy_holds(agent, busybox, outside)
    old = nft_of(OLD, tmp_path)
    assert "set protected_ip " in sh(
        f"{old} list ruleset; {old} add table ip theirs; {old} delete table ip theirs"
    )


def test_our_old_nft_works_beside_sets_that_crash_it(new_agent, tmp_path, busybox, outside):
    old, new = nft_of(OLD, tmp_path), nft_of(NEW, tmp_path)
    agent = new_agent(PATH=with_first(old))
    baseline = footprint(agent.state_dir)
    agent.start()
    [table] = re.findall(r"holdfast_\w+", sh(f"{new} list tables"))
    loaded_directly = sh(f"{new} list table inet {table}")
    sh(f"{new} 'table ip theirs {{ set addresses {{ type ipv4_addr; elements = {{ 192.0.2.1 }}; }}; }}'")
    try:
        assert subprocess.run([old, "list", "ruleset"], capture_output=True).returncode == -signal.SIGSEGV
        sh(f"{new} delete table inet {table}")
        agent.stop(signal.SIGKILL)
        assert agent.start().capability("NETWORK_BRIDGE")["state"] == "AVAILABLE", agent.log.read_text()
        assert sh(f"{new} list table inet {table}") == loaded_directly
        assert_policy_holds(agent, busybox, outside)
        sh("ip link add later type bridge")
        wait_for(lambda: '"later" . "later"' in sh(f"{new} list table inet {table}"))
        assert agent.cli("check").returncode == 0
        agent.close()
        assert sh(f"{new} list tables") == "table ip theirs\n" and "192.0.2.1" in sh(f"{new} list ruleset")
    finally:
        sh(f"{new} delete table ip theirs; ip link delete later || :")
    assert_returns_to(baseline, agent.state_dir)


def addresses_that_calico_would_consider():
    """Its first-found detection takes the first global address on a link that it does not know by name."""
    links = [link for link in json.loads(sh("ip -j address")) if not re.match("lo|veth", link["ifname"])]
    found = [ipaddress.ip_address(one["local"]) for link in links for one in link["addr_info"]]
    return [address for address in found if not address.is_link_local]


def test_no_address_of_ours_can_be_taken_for_the_nodes(new_agent, busybox, outside):
    with outside.ipv6():
        before = addresses_that_calico_would_consider()
        agent = new_agent().start()
        assert "IPv6" in agent.capability("EGRESSD_STRICT_EGRESS_SELF_TEST")["seen"]
        assert before and addresses_that_calico_would_consider() == before
        assert_policy_holds(agent, busybox, outside)
        agent.close()


def test_the_first_releases_links_are_taken_over_under_a_running_sandbox(new_agent, busybox, outside):
    agent = new_agent()
    baseline, before = footprint(agent.state_dir), addresses_that_calico_would_consider()
    sandbox = agent.start().detach(busybox, "sleep 600", f"--allow-cidr={WEB},tcp,7000")
    agent.stop(signal.SIGKILL)
    [name], network = re.findall(r" (hf\w{6})g@", sh("ip link")), agent.state_dir / "network"
    sh(f"""
        ip link delete veth{name}t; umount {network}/test-target; rm {network}/test-target
        touch {network}/target; unshare --net={network}/target true
        ip link add {name}t up type veth peer eth0 netns {network}/target; ip address add 198.18.0.5/30 dev {name}t
        ip route flush dev {name}g; ip neighbour flush dev {name}g nud all; ip address add 198.18.0.1/30 dev {name}g
        {agent.in_gateway} ip neighbour flush dev eth0 nud all
    """)
    fetch = ["exec", sandbox, "wget", "-qO-", f"{WEB}:7000"]
    assert agent.start().cli(*fetch).stdout.startswith("hello")
    assert addresses_that_calico_would_consider() == before and agent.cli("check").returncode == 0
    assert_policy_holds(agent, busybox, outside)
    agent.close()
    assert_returns_to(baseline, agent.state_dir)


@pytest.mark.parametrize("keeps_times", [True, False])
def test_an_images_times_are_kept_whatever_mkfs_erofs_does(new_agent, tmp_path, busybox_layer, keeps_times):
    """Up to version 1.4, it gives every file the time of the build."""
    (tmp_path / "mkfs.erofs").write_text(
        f'#!/bin/sh\nexec {shutil.which("mkfs.erofs")} {"" if keeps_times else "--ignore-mtime"} "$@"\n'
    )
    (tmp_path / "mkfs.erofs").chmod(0o755)
    agent = new_agent(PATH=with_first(tmp_path / "mkfs.erofs")).start()
    image = oci_image(tmp_path / "image", [busybox_layer, layer(entry("dated", b"", mtime=1234567890))])
    assert agent.output(image, "stat -c %Y /dated") == "1234567890\n"
    found = agent.capability(EROFS)
    assert (found["state"] == "AVAILABLE", found["required"]) == (keeps_times, False)
    assert keeps_times or ("does not keep files' times" in found["seen"] and "1.5 or later" in found["mend"])
