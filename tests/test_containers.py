"""Programs that expect a container: each case is a kind of failure that has been reported of such systems."""

import os
import time

import grpc
import pytest
from axern.node.sandbox.v1 import node_pb2, node_pb2_grpc

from support import images
from support.agent import IS_DEBIANS_RUNSC
from support.images import directory, entry, hardlink
from support.system import sh

pytestmark = pytest.mark.on_debians_runsc
MIB = 1 << 20


@pytest.fixture(scope="module")
def image(tmp_path_factory, busybox_layer):
    own = images.layer(
        directory("app"),
        directory("app/package"),
        entry("app/package/module", b"code"),
        entry("app/large", bytes(range(256)) * (12 * MIB // 256)),
        entry("app/first", b"1\n"),
        hardlink("app/second", "app/first"),
    )
    return images.oci_image(tmp_path_factory.mktemp("image"), [busybox_layer, own])


@pytest.fixture(scope="module")
def sandbox(agent, debian):
    return agent.detach(debian, "sleep 900")


def test_writes_through_hard_links_all_arrive(agent, image):
    assert agent.output(image, "echo 1 >a; ln a b; echo 2 >>a; echo 3 >>b; cat a").split() == ["1", "2", "3"]
    # So many other names are looked up that gVisor forgets these two.
    forget = "mkdir /many; cd /many; seq 1500 | xargs touch; cd /app"
    script = f"cd /app; echo 2 >>first; echo 3 >>second; {forget}; cat first second"
    assert agent.output(image, script).split() == ["1", "2", "3"] * 2


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exec > >(tee log); echo passed", "passed\n"),
        ("exec > >(sleep 0.5; cat); echo passed", "passed\n"),
        ("exec > >(tee log | tac); seq 100000", "".join(f"{n}\n" for n in range(100000, 0, -1))),
    ],
    ids=["tee", "a slow filter", "more than a pipe holds"],
)
def test_output_that_a_filter_still_has_arrives(agent, debian, sandbox, script, expected):
    for how in ["exec", sandbox], ["run", debian, "--"]:
        done = agent.cli(*how, "bash", "-c", script)
        assert (done.returncode, done.stdout == expected) == (0, True), done.stdout[:100] + done.stderr


@pytest.mark.parametrize("job", ["sleep 600", "while sleep 0.1; do echo more; done", "yes"])
def test_a_job_in_the_background_holds_nothing_up_for_long(agent, busybox, job):
    sandbox = agent.detach(busybox, "sleep 600")
    for how in ["exec", sandbox], ["run", busybox, "--"]:
        began = time.monotonic()
        done = agent.cli(*how, "sh", "-c", f"echo first; {job} & exit 3")
        assert (done.returncode, done.stdout[:6]) == (3, "first\n") and time.monotonic() - began < 20
    assert agent.cli("kill", sandbox).returncode == 0


def test_an_images_directory_can_be_renamed_and_its_files_given_away(agent, debian, image):
    rename = "import os; os.rename('/etc/apt', '/moved'); print(os.path.isdir('/moved/apt.conf.d'))"
    assert agent.cli("run", debian, "python3", "-c", rename).stdout == "True\n"
    script = (
        "chown -R 7:8 /app && chmod 600 /app/large && stat -c '%u %g %a' /app/large && md5sum </app/large"
    )
    found = agent.output(image, script, "--ephemeral-storage", "8Mi")
    assert found == "7 8 600\n" + agent.output(image, "md5sum </app/large")


def test_nothing_can_forge_the_overlays_attributes(agent, sandbox, busybox_layer, tmp_path):
    forged = {"SCHILY.xattr.trusted.overlay.metacopy": "", "SCHILY.xattr.trusted.overlay.redirect": "/real"}
    layer = images.layer(entry("real", b"real"), entry("forged", b"mine", pax_headers=forged))
    assert agent.output(images.oci_image(tmp_path / "oci", [busybox_layer, layer]), "cat /forged") == "mine"

    sh(f"mkdir {tmp_path}/root; cp {images.BUSYBOX} {tmp_path}/root; touch {tmp_path}/root/forged")
    run = ["run", f"rootfs:{tmp_path}/root", "/busybox", "true"]
    assert agent.cli(*run).returncode == 0
    os.setxattr(tmp_path / "root/forged", "trusted.overlay.redirect", b"/busybox")
    done = agent.cli(*run)
    assert done.returncode == 125 and "forged has the attribute trusted.overlay.redirect" in done.stderr

    forge = "import os; open('/own', 'w'); os.setxattr('/own', 'trusted.overlay.redirect', b'/bin/sh')"
    assert "OSError" in agent.cli("exec", sandbox, "python3", "-c", forge).stderr
    assert "trusted.overlay.redirect" not in os.listxattr(
        agent.state_dir / f"sandboxes/{sandbox}/writable/upper/own"
    )


def test_tiny_files_fill_a_root_before_its_inodes_run_out(agent, busybox):
    script = "mkdir /d; for n in $(seq 1400); do echo $n >/d/$n; done; cat /d/* | wc -l"
    assert agent.output(busybox, script, "--ephemeral-storage", "8Mi") == "1400\n"


def test_shm_has_the_size_that_is_asked_for(agent, busybox):
    fill = "dd if=/dev/zero of=/dev/shm/big bs=1M count={}"
    assert "No space" in agent.run(busybox, fill.format(100)).stderr
    assert agent.run(busybox, fill.format(100), "--shm-size", "128Mi").returncode == 0
    assert "No space" in agent.run(busybox, fill.format(130), "--shm-size", "128Mi").stderr


def test_a_working_directory_that_the_image_lacks_is_the_users(agent, busybox):
    script = "touch made && stat -c %u . .. && pwd"
    assert agent.output(busybox, script, "-u", "1500", "-w", "/srv/task").split() == [
        "1500",
        "0",
        "/srv/task",
    ]
    assert agent.output(busybox, "pwd", "--read-only", "-w", "/srv/task") == "/srv/task\n"


def test_without_init_the_workload_is_pid_1_and_has_no_more_rights(agent, busybox):
    probe = "echo $$; cat /proc/1/comm; grep -E 'Cap(Eff|Prm|Bnd)' /proc/self/status"
    with_init, without = (
        agent.output(busybox, probe + "; :", flag).split("\n") for flag in ("--init", "--init=false")
    )
    assert with_init[0] != "1" and without[:2] == ["1", "sh"] and without[2:] == with_init[2:]
    done = agent.cli(
        "run",
        "-i",
        "--init=false",
        "-u",
        "7",
        busybox,
        "sh",
        "-c",
        "cat; seq 50000; exit 3",
        input="in\n",
        stdin=None,
    )
    assert (done.returncode, done.stdout.split()[0], done.stdout.split()[-1]) == (3, "in", "50000"), (
        done.stderr
    )

    sandbox = agent.detach(busybox, "trap 'echo bye; exit 4' TERM; echo up; sleep 600 & wait", "--init=false")
    agent.wait_for_output(sandbox, "up")
    assert agent.shell(sandbox, probe).split("\n")[1:] == without[1:]
    assert agent.cli("exec", "--timeout", "1s", sandbox, "sleep", "600").returncode == 124
    assert agent.cli("exec", sandbox, "mount", "-t", "tmpfs", "none", "/tmp").returncode != 0
    agent.cli("stop", sandbox)
    assert (agent.cli("logs", sandbox).stdout, agent.sandbox(sandbox)["exitCode"]) == ("up\nbye\n", 4)


def test_without_init_a_terminal_and_a_missing_program_work_as_with_it(agent, busybox):
    assert agent.output(busybox, "echo $$; test -t 0 && stty size", "-t", "--init=false").split() == [
        "1",
        "24",
        "80",
    ]
    done = agent.cli("run", "--init=false", busybox, "absent")
    assert done.returncode == 125 and "the image has no such program" in done.stderr


def test_a_set_id_program_gains_nothing_unless_that_is_allowed(agent, debian):
    script = "install -m 4755 /usr/bin/id /id; setpriv --reuid 7 /id -u"
    assert agent.output(debian, script) == "7\n"
    done = agent.run(debian, script, "--allow-new-privileges")
    if IS_DEBIANS_RUNSC:
        assert done.returncode == 125 and "this runsc ignores set-id bits" in done.stderr
    else:
        assert done.stdout == "0\n", done.stderr


def test_an_argument_that_is_too_long_is_named_with_the_limit(agent, sandbox, tmp_path):
    def run(*argv):
        request = node_pb2.ExecRequest(allocation_id=sandbox, spec=node_pb2.ExecSpec(argv=argv))
        return node_pb2_grpc.NodeSandboxStub(agent.channel()).Exec(request, timeout=60)

    assert run("sh", "-c", "echo ${#0}", "x" * 131071).stdout == b"131071\n"
    with pytest.raises(grpc.RpcError, match=r"argument 3 has 200000 bytes, and the limit for one is 131071"):
        run("sh", "-c", "true", "x" * 200_000)
    (tmp_path / "env").write_text("LONG=" + "x" * 200_000)
    done = agent.cli("exec", "--env-file", tmp_path / "env", sandbox, "true")
    assert done.returncode == 125 and 'the variable "LONG" has 200005 bytes' in done.stderr


def test_without_limits_the_cgroup_files_say_so_and_cannot_be_changed(agent, busybox):
    script = "cd /sys/fs/cgroup; (echo 1 >>memory.max || touch new) 2>/dev/null; cat memory.max cpu.max pids.max; ls new"
    done = agent.run(busybox, script)
    assert (done.returncode, done.stdout) == (1, "max\nmax 100000\n1024\n")
