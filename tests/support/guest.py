"""What the tests in the VM share."""

BUSYBOX = "oci:/share/busybox"
GROUPS = "/sys/fs/cgroup/system.slice/holdfast-cgroup.service/holdfast-*/sandboxes"


def output(vm, script):
    done = vm.run(f"set -e\n{script}")
    assert done.returncode == 0, done.stdout + done.stderr + vm.run("journalctl -n 40 -u 'holdfast*'").stdout
    return done.stdout
