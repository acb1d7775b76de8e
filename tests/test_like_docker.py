"""A process finds in a sandbox what it finds under runc with Docker's defaults, but for the differences listed here."""

import errno
import itertools
import json
import resource
import subprocess
from pathlib import Path
from unittest.mock import ANY

import pytest

from support.agent import IS_DEBIANS_RUNSC
from support.system import sh
from vm import ASSETS

ABSENT = "(absent)"
BY_DESIGN, GVISOR = "holdfast's, by design", "gVisor's"
CURRENT_GVISOR, DEBIANS_GVISOR = "gVisor's, in the current build", "gVisor's, in Debian's build"


def each(pattern, names, value):
    return {pattern.format(name): value for name in names.split()}


# Whose doing it is, why, and what the sandbox finds instead.
ACCEPTED = [
    (
        BY_DESIGN,
        "Without NET_RAW, a workload cannot forge packets",
        each("capabilities: {}", "CapBnd CapEff CapPrm", "00000000a80405fb") | {"socket: raw": "EPERM"},
    ),
    (
        BY_DESIGN,
        "No program gains privileges",
        {"prctl: no_new_privs": 1} | each("{}: takes effect", "setuid setgid", "4321"),
    ),
    (
        BY_DESIGN,
        "The helper is PID 1, and starts every command",
        {"is PID 1": False, "has a parent": True, "/.holdfast": "drwxr-xr-x 0:0"},
    ),
    (
        BY_DESIGN,
        "The limits on descriptors and processes are the same on every node",
        {"RLIMIT_NOFILE": [65536, 65536], "RLIMIT_NPROC": [1024, 1024]},
    ),
    (BY_DESIGN, "The files in /etc are not mounts, so they can be replaced", {"/etc/hosts: replaced": "0"}),
    (
        BY_DESIGN,
        "A command leads a process group, since a session of its own would cost each command a fork",
        {"leads its session": False},
    ),
    (
        BY_DESIGN,
        "Programs that were written for the first release may run from /dev/shm",
        {"/dev/shm: runs programs": "ran", "mount /dev/shm: noexec": False},
    ),
    (
        BY_DESIGN,
        "/sys/fs/cgroup is plain files that state the limits",
        {"/proc/self/cgroup: unified": False, "mount /sys/fs/cgroup: type": "9p"},
    ),
    (
        BY_DESIGN,
        "An image's hard links stay one file",
        {f"image's link: one {what} after writes": True for what in ("content", "inode")},
    ),
    (
        BY_DESIGN,
        "A working directory that is made belongs to the workload's user",
        {"working directory: mode": "drwxr-xr-x 65534:65534"},
    ),
    (GVISOR, "It shows the host's files as 9p", {"mount /: type": "9p"}),
    (
        GVISOR,
        "It ignores nodev, the size of /dev, a terminal's mode and group, and read-only paths",
        each("mount {}: nodev", "/proc /sys /sys/fs/cgroup /dev/shm", False)
        | {"mount /dev: MiB": ANY, "new terminal: mode": ANY, "/proc/sys: writable": True},
    ),
    (
        GVISOR,
        "It has devices of its own, and makes no others",
        {"/dev/fuse": "crw-rw-rw- 0:0 10,229", "/dev/net": "drwxr-xr-x 0:0", "mknod of a device": "EPERM"},
    ),
    (
        GVISOR,
        "POSIX message queues carry no messages, and runsc does not mount them",
        {"message queue": "ENOSYS", "/dev/mqueue": ABSENT, "mount /dev/mqueue: type": None}
        | each("mount /dev/mqueue: {}", "nosuid nodev noexec", False),
    ),
    (
        GVISOR,
        "Its /proc and /sys are partial",
        each("/proc/{}: opens", "diskstats swaps vmstat", "ENOENT")
        | each("/proc/sys/{}: opens", "fs/inotify/max_user_watches kernel/threads-max", "ENOENT")
        | {
            "/proc/self/status: has Umask": False,
            "/sys/class/net/lo/mtu: opens": "ENOENT",
            "/sys": "drwxr-xr-x 0:0",
        },
    ),
    (
        GVISOR,
        "It keeps privileged attributes off the host's files",
        each("xattr: {}", "security.capability system.posix_acl_access trusted.note", "ENOTSUP"),
    ),
    (
        GVISOR,
        "It does not implement these for the host's files",
        dict.fromkeys(["O_TMPFILE", "FIFO: hard link"], "ENOTSUP")
        | {f"fallocate: {mode}": "ENOTSUP" for mode in ("keeps the size", "punches a hole", "zeroes")},
    ),
    (
        GVISOR,
        "It keeps its own account of a file's blocks and links",
        {
            "hole: takes no room": False,
            "hole: SEEK_DATA": 0,
            "deleted file: stays usable": ["a12", 1, []],
        },
    ),
    (GVISOR, "Even root's write clears setuid", {"setuid: after its owner's write": "-rwxr-xr-x 0:0"}),
    (CURRENT_GVISOR, "It keeps its own account of a file's times", {"mtime: moved by store": False}),
    (
        CURRENT_GVISOR,
        "Its /dev is of its own kind",
        {"mount /dev: type": "dev", "/dev/char": "drwxr-xr-x 0:0"},
    ),
    (
        CURRENT_GVISOR,
        "It keeps other users from the environment of the helper, which is root's",
        {"/proc/1/environ: opens": "EACCES"},
    ),
    (
        DEBIANS_GVISOR,
        "Its /proc and /sys have less still",
        each("/proc/sys/fs/{}: opens", "file-max pipe-max-size", "ENOENT")
        | each("/proc/sys/kernel/{}: opens", "osrelease pid_max random/uuid", "ENOENT")
        | each("/proc/self/status: has {}", "NoNewPrivs SigBlk SigIgn VmHWM", False)
        | {"/sys/devices/system/cpu/cpu0/topology/core_id: opens": "ENOENT", "capabilities: CapAmb": None},
    ),
    (
        DEBIANS_GVISOR,
        "It ignores nosuid, and gives /dev/pts another mode",
        each("mount {}: nosuid", "/proc /sys /sys/fs/cgroup /dev /dev/pts /dev/shm", False)
        | {"/dev/pts": "dr-xr-xr-x 0:0"},
    ),
    (
        DEBIANS_GVISOR,
        "It sets no extended attributes, and fails to read those of a symbolic link",
        {"xattr: user.note": "ENOTSUP", "xattr: removed": "ENOTSUP", "ls -l / complains": ANY},
    ),
    (
        DEBIANS_GVISOR,
        "It does not implement these",
        {
            "prctl: securebits": "EINVAL",
            "controlling terminal": "EIO",
            "RENAME_EXCHANGE": "EINVAL",
            "copy_file_range": "ENOSYS",
            "running program: writable": True,
        },
    ),
    (DEBIANS_GVISOR, "Where it shares the root with the host, it lacks this", {"RENAME_NOREPLACE": "EINVAL"}),
    (DEBIANS_GVISOR, "Each name of a file has locks of its own", {"hard link: locks": None}),
]

# All that Linux refuses to root. A mistake in the probe would be refused on both sides, and so compare as equal.
REFUSED = {
    "/dev/full: write": "ENOSPC",
    "/dev/shm: runs programs": "EACCES",
    "/proc/sys: writable": "EROFS",
    "FIFO: keeps its directory from removal": "ENOTEMPTY",
    "RENAME_NOREPLACE": "EEXIST",
    "Unix socket: after its listener": "ECONNREFUSED",
    "controlling terminal": "ENXIO",
    "hard link: locks": "EAGAIN",
    "lock: of an open file description": "EAGAIN",
    "running program: writable": "ETXTBSY",
    "sethostname": "EPERM",
    "xattr: trusted.note": "EPERM",
}

# env reports ignored and blocked signals on stderr, before Python changes any.
PROBE = [
    "env",
    "--list-signal-handling",
    "python3",
    "-c",
    (Path(__file__).parent / "support/findings.py").read_text(),
]
USERS = {"root": 0, "nobody": 65534}
# The image has no such directory.
WORKDIR = "/srv/made/here"
HOST_NAME = "0123456789ab"

CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID
    SYS_CHROOT
"""
MOUNTS = [
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
    ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
    ("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,ro"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777,size=67108864"),
]
MASKED = "acpi asound interrupts kcore keys latency_stats sched_debug scsi timer_list timer_stats"
READ_ONLY = "bus fs irq sys sysrq-trigger"
ETC = {
    "hostname": f"{HOST_NAME}\n",
    "resolv.conf": "nameserver 192.0.2.53\n",
    "hosts": "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::\tip6-localnet\n"
    f"ff00::\tip6-mcastprefix\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n192.0.2.2\t{HOST_NAME}\n",
}


def inherited_limits():
    """Docker sets none, so a container has those that systemd gives Docker's services."""
    unlimited = 2**64 - 1
    limits = {
        "RLIMIT_CORE": (unlimited, unlimited),
        "RLIMIT_MEMLOCK": (8 << 20, 8 << 20),
        # Not every host lets it be raised to systemd's 524,288.
        "RLIMIT_NOFILE": (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
        "RLIMIT_STACK": (8 << 20, unlimited),
    }
    return [{"type": name, "soft": soft, "hard": hard} for name, (soft, hard) in limits.items()]


def configuration(bundle, cgroup, uid, command):
    """As moby's oci/defaults.go and oci_linux.go make it, without the seccomp and AppArmor profiles."""
    capabilities = [f"CAP_{name}" for name in CAPABILITIES.split()]
    mounts = [(at, kind, kind, options) for at, kind, options in MOUNTS]
    mounts += [(f"/etc/{name}", "bind", str(bundle / name), "rbind,rprivate") for name in ETC]
    return {
        "ociVersion": "1.0.2",
        "hostname": HOST_NAME,
        "root": {"path": "root"},
        "process": {
            "args": command,
            "cwd": WORKDIR,
            "env": [
                "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
                f"HOSTNAME={HOST_NAME}",
            ],
            "user": {"uid": uid, "gid": uid, "additionalGids": [uid]},
            "capabilities": dict.fromkeys(["bounding", "effective", "permitted"], capabilities),
            "rlimits": inherited_limits(),
        },
        "mounts": [
            {"destination": at, "type": kind, "source": source, "options": options.split(",")}
            for at, kind, source, options in mounts
        ],
        "linux": {
            "cgroupsPath": f"/{cgroup.name}/{bundle.name}",
            "namespaces": [{"type": kind} for kind in ("cgroup", "ipc", "mount", "network", "pid", "uts")],
            # runc adds the usual devices to this.
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
            "maskedPaths": [f"/proc/{name}" for name in MASKED.split()]
            + ["/sys/devices/virtual/powercap", "/sys/firmware"],
            "readonlyPaths": [f"/proc/{name}" for name in READ_ONLY.split()],
            "sysctl": {
                "net.ipv4.ip_unprivileged_port_start": "0",
                "net.ipv4.ping_group_range": "0 2147483647",
            },
        },
    }


def findings(done):
    assert done.returncode == 0 and done.stdout, done.stderr
    return json.loads(done.stdout) | {"signals that are not as by default": done.stderr}


@pytest.fixture
def layers(tmp_path):
    """An ext4 filesystem with the image, and the layer that Docker lays over every image."""
    home = tmp_path / "docker"
    sh(f"mkdir {home}; mkfs.ext4 -q -b 4096 {home}.ext4 1G; mount -o loop {home}.ext4 {home}")
    sh(f"""
        cd {home}; umask 022
        mkdir -p image init/{{dev/pts,dev/shm,etc,proc,sys}}
        tar --extract --numeric-owner --directory image --file {ASSETS}/debian/layer.tar.gz
        for file in .dockerenv dev/console etc/{{hostname,hosts,resolv.conf}}; do install /dev/null init/$file; done
        ln -s /proc/mounts init/etc/mtab
    """)
    yield home
    sh(f"umount --recursive {home}; rm {home}.ext4")


def under_runc(layers, cgroup, how, user):
    def runc(*arguments, output=subprocess.PIPE):
        command = ["env", "--default-signal", ASSETS / "runc/runc", "--root", layers / "state", *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        # With --detach the container gets these streams themselves, as from Docker. This then waits for their end.
        return subprocess.run(command, cwd=bundle, text=True, timeout=120, **streams)

    bundle = layers / f"{how}-{user}"
    # Docker turns index off, and leaves redirect_dir to the kernel's configuration.
    sh(f"""
        umask 022; mkdir -p {bundle}/{{root,upper,work}}; cd {bundle}
        mount -t overlay -o lowerdir=../init:../image,upperdir=upper,workdir=work,index=off,redirect_dir=on overlay root
        mkdir -p root{WORKDIR}
    """)
    for name, text in ETC.items():
        (bundle / name).write_text(text)
        (bundle / name).chmod(0o644)
    command = PROBE if how == "run" else ["sleep", "600"]
    (bundle / "config.json").write_text(json.dumps(configuration(bundle, cgroup, USERS[user], command)))
    try:
        if how == "run":
            return findings(runc("run", "--detach", bundle.name))
        with (bundle / "log").open("w") as log:
            started = runc("run", "--detach", bundle.name, output=log)
        assert started.returncode == 0, (bundle / "log").read_text()
        return findings(runc("exec", bundle.name, *PROBE))
    finally:
        deleted = runc("delete", "--force", bundle.name)
        assert deleted.returncode == 0, deleted.stderr


def under_holdfast(agent, image, how, user):
    flags = ["--user", user, "--workdir", WORKDIR]
    if how == "run":
        return findings(agent.cli("run", *flags, image, "--", *PROBE))
    started = agent.cli("run", "--detach", *flags, image, "--", "sleep", "600")
    assert started.returncode == 0, started.stderr
    # `runc exec` gives its command a pipe for input.
    return findings(agent.cli("exec", "--interactive", started.stdout.strip(), *PROBE))


@pytest.mark.on_debians_runsc
def test_a_process_finds_what_it_would_under_docker(agent, debian, own_cgroup, layers):
    differences = {}
    for how, user in itertools.product(["run", "exec"], USERS):
        theirs, ours = under_runc(layers, own_cgroup, how, user), under_holdfast(agent, debian, how, user)
        assert theirs["uids"] == [USERS[user]] * 3
        if user == "root":
            errors = list(errno.errorcode.values())
            assert {key: value for key, value in theirs.items() if value in errors} == REFUSED
        for key in theirs | ours:
            if (docker := theirs.get(key, ABSENT)) != (sandbox := ours.get(key, ABSENT)):
                differences.setdefault(key, []).append((f"{how} as {user}", docker, sandbox))

    other_build = CURRENT_GVISOR if IS_DEBIANS_RUNSC else DEBIANS_GVISOR
    accepted = {
        key: (value, f"{whose}: {reason}")
        for whose, reason, values in ACCEPTED
        for key, value in values.items()
        if whose != other_build
    }
    problems = [
        f"{key}: no longer differs ({why})" for key, (_, why) in accepted.items() if key not in differences
    ]
    for key, cases in sorted(differences.items()):
        if unlisted := [case for case in cases if key not in accepted or accepted[key][0] != case[2]]:
            _, docker, sandbox = unlisted[0]
            where = ", ".join(case[0] for case in unlisted)
            problems.append(f"{key}: {docker!r} under Docker, but {sandbox!r} in a sandbox ({where})")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
