"""The multi-architecture image, and the cross-built package and image in an emulated arm64 guest."""

import json
import shlex
import subprocess

import pytest

from support import images
from support.agent import BINARY, RUNSC, capabilities
from support.guest import (
    BUSYBOX,
    OUTSIDE,
    assert_alive_and_limited,
    await_proven,
    document,
    output,
    start_sandbox,
)
from support.system import sh
from test_loader import BARE_HOST, Loader
from vm import ASSETS, REPO, Vm

pytestmark = pytest.mark.timeout(3600)

ARM_BINARY = BINARY.parent.parent / "cross/aarch64-unknown-linux-gnu/debug/holdfast"
ARM_RUNSC = ASSETS / "runsc-debian-arm64/runsc"
FOREIGN = {"amd64": "arm64", "arm64": "amd64"}[images.ARCHITECTURE]
JOIN = REPO / "scripts/join_images.py"
NESTED = "holdfast.example/nested-virtualization=true"


def attempt(script):
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=120)


def platforms_of(image):
    index = json.loads(sh(f"skopeo inspect --raw {image}"))
    return [f"{entry['platform']['os']}/{entry['platform']['architecture']}" for entry in index["manifests"]]


def marked_image(layout, base, architecture):
    layers = [base, images.layer(images.entry("built-for", architecture.encode()))]
    return images.oci_image(layout, layers, architecture=architecture) + ":latest"


def test_each_client_takes_its_own_platform_from_a_joined_image(agent, busybox_layer, tmp_path):
    parts = {name: marked_image(tmp_path / name, busybox_layer, name) for name in ("arm64", "amd64")}
    joined, again = f"oci:{tmp_path}/both:1", f"oci:{tmp_path}/both:2"
    assert sh(f"{JOIN} {joined} {parts['arm64']} {parts['amd64']}") == f"{joined}\n"
    sh(f"{JOIN} {again} {parts['amd64']} {parts['arm64']}")
    assert sh(f"skopeo inspect --raw {joined}") == sh(f"skopeo inspect --raw {again}")
    assert platforms_of(joined) == ["linux/amd64", "linux/arm64"]
    for name in parts:
        sh(f"skopeo --insecure-policy --override-arch {name} copy {joined} oci:{tmp_path}/taken:{name}")
        sh(f"umoci unpack --image {tmp_path}/taken:{name} {tmp_path}/unpacked-{name}")
        assert (tmp_path / f"unpacked-{name}/rootfs/built-for").read_text() == name
    assert agent.cli("run", joined, "cat", "/built-for").stdout == images.ARCHITECTURE


def test_images_that_cannot_be_joined_are_refused(busybox_layer, tmp_path):
    one, other = (marked_image(tmp_path / name, busybox_layer, "arm64") for name in ("one", "other"))
    for second, words in [
        (other, "are both for linux/arm64"),
        (f"oci:{tmp_path}/one:missing", "names no image"),
        ("registry.test/holdfast:1", "is not of the form"),
    ]:
        done = attempt(f"{JOIN} oci:{tmp_path}/both:1 {one} {second}")
        assert done.returncode == 1 and words in done.stderr, done.stderr
        assert not (tmp_path / "both").exists()


def test_a_program_of_the_other_architecture_is_neither_installed_nor_packed(tmp_path):
    program = bytearray(images.BUSYBOX.read_bytes()[:64])
    program[18] = {"amd64": 62, "arm64": 183}[FOREIGN]
    (tmp_path / "runsc").write_bytes(program)
    sh(f"""cd {tmp_path}; chmod +x runsc
        tar -cjf gvisor.tar.bz2 runsc; sha512sum gvisor.tar.bz2 >gvisor.tar.bz2.sha512""")
    get_runsc = f"RUNSC_SOURCE=file://{tmp_path} {REPO}/scripts/install-runsc {tmp_path}/out"
    for command in (
        get_runsc,
        f"RUNSC={tmp_path}/runsc {REPO}/scripts/build-image {BINARY} {tmp_path}/out",
        f"PREFIX={tmp_path}/out {REPO}/scripts/install {tmp_path}/runsc",
    ):
        done = attempt(command)
        assert done.returncode == 1 and f"is built for {FOREIGN}, and not for" in done.stderr, done.stderr
        assert not (tmp_path / "out").exists()
    sh(f"RUNSC_ARCHITECTURE={FOREIGN} {get_runsc}")
    assert (tmp_path / "out/runsc").read_bytes() == program


def boot(**options):
    assert ARM_BINARY.exists() and ARM_RUNSC.exists(), "run `make arm64-assets`"
    return Vm(ARM_BINARY, guest="vm-arm64", runsc=ARM_RUNSC, **options)


def add_busybox(vm):
    """An index, from which the agent has to take the second entry."""
    links = [
        images.symlink(f"bin/{name}", "busybox")
        for name in output(vm, "busybox --list").split()
        if name != "busybox"
    ]
    program = images.entry("bin/busybox", (ASSETS / "vm-arm64/busybox").read_bytes(), mode=0o755)
    bases = {"amd64": images.busybox_layer(), "arm64": images.layer(program, *links)}
    parts = [marked_image(vm.share / f"busybox-{name}", base, name) for name, base in bases.items()]
    sh(f"{JOIN} oci:{vm.share}/busybox:latest {' '.join(parts)}")


def start_test_host(vm):
    output(
        vm, f"{OUTSIDE}timeout 60 sh -c 'until ip netns exec outside ss -lun | grep -q :53; do sleep 1; done'"
    )


def assert_everything_is_proven(vm):
    # Some are tested after the node is ready.
    await_proven(vm, capabilities(document(vm, "status")).keys() - {"NETWORK_BPFNET"}, 600)
    found = capabilities(document(vm, "status"))
    assert [name for name, one in found.items() if one["state"] != "AVAILABLE"] == ["NETWORK_BPFNET"], found


@pytest.fixture(scope="class")
def node():
    """A guest whose agent is from the package."""
    with boot() as vm:
        package = sh(f"{REPO}/scripts/build-deb {vm.binary} {vm.share}").strip()
        assert package.endswith("_arm64.deb")
        add_busybox(vm)
        start_test_host(vm)
        output(
            vm,
            """rm /usr/local/bin/holdfast; dpkg -i /share/holdfast_*_arm64.deb
            echo HOLDFAST_NETWORK_UPSTREAM_DNS=198.51.100.10 >/etc/default/holdfast
            systemctl start holdfast""",
        )
        assert_everything_is_proven(vm)
        yield vm


@pytest.mark.slow
class TestThePackage:
    def test_it_is_whole_and_names_its_libraries(self, node):
        shown = output(node, "dpkg-query --show --showformat '${Architecture} ${Depends}' holdfast")
        assert shown.startswith("arm64 libc6 (>= ") and "libgcc-s1" in shown and "cross" not in shown
        assert "_holdfast()" in output(node, "cat /usr/share/bash-completion/completions/holdfast")

    def test_a_vcpu_runs_and_the_profile_says_arm64(self, node):
        assert capabilities(document(node, "status"))[NESTED]["seen"] == "a vCPU ran guest instructions"
        assert document(node, "profile")["architecture"] == "arm64"

    def test_a_limited_strict_sandbox_reaches_only_what_is_allowed(self, node):
        sandbox = start_sandbox(node)
        assert assert_alive_and_limited(node) == sandbox
        assert output(node, "busybox wget -qO- 198.51.100.10/denied") == "denied\n"
        assert output(node, f"holdfast exec {sandbox} sh -c 'uname -m; cat /built-for'") == "aarch64\narm64"
        filling = node.run(f"holdfast exec {sandbox} dd if=/dev/zero of=/file bs=1M count=40")
        assert filling.returncode == 1 and "No space left" in filling.stderr
        [ended] = json.loads(output(node, f"holdfast stop -t 120 {sandbox} >&2; holdfast inspect {sandbox}"))
        assert (ended["exitCode"], ended["diagnostic"]) == (137, "MEMORY_LIMIT_EXCEEDED")

    def test_the_helper_serves_terminals_files_and_pid_one(self, node):
        assert output(node, f"holdfast run --init=false {BUSYBOX} sh -c 'echo $$'") == "1\n"
        sandbox = output(node, f"holdfast run -d {BUSYBOX} sleep 600").strip()
        assert output(node, f"holdfast exec -t -u 7:8 {sandbox} sh -c 'tty; id -u'").split() == [
            "/dev/pts/0",
            "7",
        ]
        copies = f"""mkdir /tree; echo text >/tree/file; ln -s file /tree/link; touch -d @1000000000 /tree/file
            holdfast cp /tree {sandbox}:/tree; holdfast cp {sandbox}:/tree /back; holdfast rm -f {sandbox} >&2
            cat /back/link; stat -c %Y /back/file"""
        assert output(node, copies) == "text\n1000000000\n"

    def test_a_fork_has_the_memory_of_its_source(self, node):
        script = "kept=$RANDOM; echo $kept >/said; trap 'exit $((kept != $(cat /said)))' TERM; while :; do sleep 1; done"
        source = output(node, f"holdfast run -d --deny-all {BUSYBOX} sh -c {shlex.quote(script)}").strip()
        output(node, f"timeout 60 sh -c 'until holdfast exec {source} test -s /said; do sleep 1; done'")
        copy = output(node, f"holdfast stop -t 120 $(holdfast fork {source})").strip()
        [ended] = json.loads(output(node, f"holdfast rm -f {source} >&2; holdfast inspect {copy}"))
        assert ended["exitCode"] == 0


@pytest.mark.slow
def test_the_loader_from_the_joined_image_brings_up_a_bare_host_whose_kernel_has_no_el2(tmp_path):
    with boot(has_el2=False) as vm:
        sh(f"strip -o {tmp_path}/holdfast {BINARY}")
        parts = [
            sh(f"VERSION=1 RUNSC={runsc} {REPO}/scripts/build-image {binary} {tmp_path}/{name}").strip()
            for name, binary, runsc in [
                ("amd64", tmp_path / "holdfast", RUNSC),
                ("arm64", vm.binary, ARM_RUNSC),
            ]
        ]
        joined = sh(f"{JOIN} oci:{tmp_path}/both:1 {' '.join(parts)}").strip()
        assert platforms_of(joined) == ["linux/amd64", "linux/arm64"]
        sh(f"skopeo --insecure-policy --override-arch arm64 copy {joined} oci:{tmp_path}/taken:1")
        sh(f"umoci unpack --image {tmp_path}/taken:1 {vm.share}/1")
        [release] = (vm.share / "1/rootfs/opt/holdfast/releases").iterdir()
        assert {"libc6", "nftables", "runsc"} <= {
            path.name for path in (release / "share/licenses").iterdir()
        }
        # Or they would not load on a kernel with 64 KiB pages.
        segments = sh(f"cd {release}; readelf -lW bin/* lib/* libexec/holdfast/{{nft,mkfs.*,fallback/*}}")
        assert {line.split()[-1] for line in segments.splitlines() if " LOAD " in line} == {"0x10000"}

        add_busybox(vm)
        start_test_host(vm)
        output(vm, BARE_HOST)
        with Loader(vm, "1", HOLDFAST_CAPACITY_GROUP='{"groupId": "sandboxes"}') as loader:
            loader.await_words("the agent is ready")
            start_sandbox(vm)
            assert_alive_and_limited(vm)
            found = capabilities(document(vm, "status"))
            assert found["ROOTFS_LOWER_EROFS"]["state"] == "AVAILABLE"
            assert found[NESTED]["state"] == "UNAVAILABLE" and "started at EL2" in found[NESTED]["seen"]
            assert "bare-metal" in found[NESTED]["mend"]
        fallbacks = f"/opt/holdfast/releases/{release.name}/libexec/holdfast/fallback"
        output(vm, f"{fallbacks}/cp --version; {fallbacks}/modprobe --version")
