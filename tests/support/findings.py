"""A program that prints, as JSON, what a process finds in a container of the `debian` image.

It changes the container's files, so it runs once in each. A refused call is recorded as the name of its errno.
Nothing here may depend on the host's hardware or on its kernel's version, and nothing leaves the container.
"""

import contextlib
import ctypes
import errno
import fcntl
import json
import mmap
import os
import resource
import select
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)
HOST_NAME = socket.gethostname()
NANOSECONDS = 1_234_567_890_123_456_789
OTHER = 4321
found = {}


def note(key, function, *arguments):
    assert key not in found, key
    try:
        found[key] = function(*arguments)
    except OSError as error:
        found[key] = errno.errorcode[error.errno]


def finding(key):
    """Notes the function's result at once, in a directory of its own on the root filesystem."""

    def run(function):
        with scratch():
            note(key, function)

    return run


@contextlib.contextmanager
def scratch(parent="/var/tmp"):
    before = os.getcwd()
    os.chdir(tempfile.mkdtemp(dir=parent))
    os.chmod(".", 0o755)
    try:
        yield
    finally:
        os.chdir(before)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def read(path):
    return Path(path).read_text(errors="replace")


def write(path, text="0123"):
    Path(path).write_text(text)
    return path


def described(about):
    return f"{stat.filemode(about.st_mode)} {about.st_uid}:{about.st_gid}"


def describe(path):
    about = os.lstat(path)
    if stat.S_ISLNK(about.st_mode):
        return f"-> {os.readlink(path)}"
    number = f" {os.major(about.st_rdev)},{os.minor(about.st_rdev)}" if stat.S_ISCHR(about.st_mode) else ""
    return described(about) + number


def can_open(path, flags=os.O_RDONLY):
    os.close(os.open(path, flags | os.O_NOCTTY))
    return True


def output(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    return done.stdout.strip()


def in_child(function, user=None):
    """The function's result, from another process."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            if user is not None:
                os.setgroups([])
                os.setgid(user)
                os.setuid(user)
            result = function()
        except OSError as error:
            result = errno.errorcode[error.errno]
        os.write(writer, json.dumps(result).encode())
        os._exit(0)
    os.close(writer)
    assert os.waitpid(pid, 0)[1] == 0
    with open(reader) as answer:
        return json.load(answer)


def status():
    return {name: value.strip() for name, value in (line.split(":", 1) for line in open("/proc/self/status"))}


def descriptors():
    def is_open(number):
        return LIBC.fcntl(number, fcntl.F_GETFD) >= 0

    found["descriptors"] = [number for number in range(1024) if is_open(number)]
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        found[f"{name}: kind"] = stat.filemode(os.fstat(number).st_mode)[0]
        found[f"{name}: owner"] = os.fstat(number).st_uid
        found[f"{name}: mode"] = oct(stat.S_IMODE(os.fstat(number).st_mode))
        found[f"{name}: blocks"] = os.get_blocking(number)
        found[f"{name}: access"] = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if number else os.O_RDONLY | os.O_NONBLOCK
        note(f"{name}: opens by name", can_open, f"/dev/{name}", flags)
    note("stdin: read", lambda: os.read(0, 1).decode())
    note("stdout: capacity", fcntl.fcntl, 1, fcntl.F_GETPIPE_SZ)


def process():
    # Python adds to os.environ.
    for pair in read("/proc/self/environ").split("\0")[:-1]:
        name, value = pair.split("=", 1)
        note(f"environment: {name}", value.replace, HOST_NAME, "HOST")
    found["uids"], found["gids"], found["groups"] = os.getresuid(), os.getresgid(), sorted(os.getgroups())
    for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"):
        found[f"capabilities: {name}"] = status().get(name)
    for name, option in {
        "dumpable": 3,
        "keeps capabilities": 7,
        "securebits": 27,
        "no_new_privs": 39,
    }.items():
        note(f"prctl: {name}", lambda option: checked(LIBC.prctl(option, 0, 0, 0, 0)), option)
    found["umask"] = oct(os.umask(0o022))
    for name in dir(resource):
        if name.startswith("RLIMIT_") and name not in ("RLIMIT_OFILE", "RLIMIT_SIGPENDING"):
            note(name, resource.getrlimit, getattr(resource, name))
    # Linux works this one out from the machine's memory.
    found["RLIMIT_SIGPENDING: allows any"] = resource.getrlimit(resource.RLIMIT_SIGPENDING)[0] != 0
    found["is PID 1"] = os.getpid() == 1
    found["has a parent"] = os.getppid() != 0
    found["leads its session"] = os.getsid(0) == os.getpid()
    found["leads its process group"] = os.getpgrp() == os.getpid()
    found["blocked signals"] = sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    found["working directory"] = os.getcwd()
    found["working directory: mode"] = describe(".")
    found["working directory: its parent's mode"] = describe("..")
    note("controlling terminal", can_open, "/dev/tty")
    note("kernel", lambda: os.uname().sysname)


def names():
    found["/etc/hostname: is the host name"] = read("/etc/hostname") == f"{HOST_NAME}\n"
    found["/proc/sys/kernel/hostname: is the host name"] = (
        read("/proc/sys/kernel/hostname") == f"{HOST_NAME}\n"
    )
    note("sethostname", socket.sethostname, HOST_NAME)
    for address, *aliases in map(str.split, read("/etc/hosts").splitlines()):
        for name in aliases:
            if name == HOST_NAME:
                found["/etc/hosts: has the host name"] = True
            else:
                found.setdefault(f"/etc/hosts: {name}", []).append(address)
    settings = [line.split() for line in read("/etc/resolv.conf").splitlines()]
    found["/etc/resolv.conf: settings"] = sorted({words[0] for words in settings if words})
    for path in ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf"):
        note(path, describe, path)
        note(f"{path}: writable", can_open, path, os.O_WRONLY)
    note("/etc/mtab", describe, "/etc/mtab")
    note("/etc/hosts: replaced", output, "sh", "-c", "sed -i s/x/x/ /etc/hosts 2>/dev/null; echo $?")


def sockets():
    def makes(*kind):
        socket.socket(*kind).close()
        return True

    def binds(address, port):
        with socket.socket(socket.AF_INET) as listener:
            listener.bind((address, port))
        return True

    note("socket: port 80", binds, "127.0.0.1", 80)
    note("socket: ping", makes, socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
    note("socket: raw", makes, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)


def mounts():
    table = {fields[1]: fields for fields in map(str.split, read("/proc/mounts").splitlines())}
    for path in (
        "/",
        "/tmp",
        "/proc",
        "/sys",
        "/sys/fs/cgroup",
        "/dev",
        "/dev/pts",
        "/dev/shm",
        "/dev/mqueue",
    ):
        found[f"mount {path}: type"] = table[path][2] if path in table else None
        for option in ("ro", "nosuid", "nodev", "noexec"):
            found[f"mount {path}: {option}"] = path in table and option in table[path][3].split(",")
    for path in ("/dev", "/dev/shm"):
        note(f"mount {path}: MiB", lambda path: shutil.disk_usage(path).total >> 20, path)
    note("mount /: counts its inodes", lambda: os.statvfs("/").f_files > 0)
    note("mount /: longest name", lambda: os.statvfs("/").f_namemax)
    note("df complains", output, "sh", "-c", "df >/dev/null")


def root():
    for name in os.listdir("/"):
        note(f"/{name}", describe, f"/{name}")
    for path in ("/tmp", "/run", "/var/tmp"):
        note(f"{path}: entries", lambda path: sorted(os.listdir(path)), path)
    note("ls -l / complains", output, "sh", "-c", "ls -l / /dev /etc >/dev/null")


PROC = """
    cmdline cpuinfo filesystems loadavg meminfo mounts stat swaps uptime version vmstat diskstats
    net/dev net/route net/tcp net/udp net/unix
    self/auxv self/cgroup self/cmdline self/comm self/fdinfo/1 self/gid_map self/limits self/maps self/mountinfo
    self/oom_score_adj self/smaps self/stat self/statm self/uid_map thread-self/stat 1/cmdline 1/stat
    sys/fs/file-max sys/fs/inotify/max_user_watches sys/fs/nr_open sys/fs/pipe-max-size
    sys/kernel/cap_last_cap sys/kernel/osrelease sys/kernel/pid_max sys/kernel/random/boot_id sys/kernel/random/uuid
    sys/kernel/shmmax sys/kernel/threads-max sys/net/core/somaxconn sys/net/ipv4/ip_local_port_range
    sys/vm/max_map_count sys/vm/overcommit_memory
"""
SYS = """
    class/net/lo/mtu devices/system/cpu/online devices/system/cpu/possible devices/system/cpu/cpu0/topology/core_id
    fs/cgroup/cgroup.controllers
"""


def kernel_files():
    for path in [f"/proc/{name}" for name in PROC.split()] + [f"/sys/{name}" for name in SYS.split()]:
        note(f"{path}: opens", can_open, path)
    for name in ("Umask", "Uid", "Groups", "VmRSS", "VmHWM", "Threads", "SigBlk", "SigIgn", "NoNewPrivs"):
        found[f"/proc/self/status: has {name}"] = name in status()
    for name in ("exe", "cwd", "root"):
        note(f"/proc/self/{name}", os.readlink, f"/proc/self/{name}")
    note("/proc/self/cgroup: unified", lambda: "0::/" in read("/proc/self/cgroup").splitlines())
    note("/proc/self: owner", lambda: os.stat("/proc/self/").st_uid)
    note("/proc/1/environ: opens", can_open, "/proc/1/environ")
    note("/proc/sys: writable", can_open, "/proc/sys/net/ipv4/ip_local_port_range", os.O_WRONLY)
    note("/sys/firmware: entries", os.listdir, "/sys/firmware")
    note("/sys/fs/cgroup: writable", os.access, "/sys/fs/cgroup", os.W_OK)


def devices():
    for name in set(os.listdir("/dev")) - {"core"}:  # That one is there if the host has /proc/kcore.
        note(f"/dev/{name}", describe, f"/dev/{name}")
    note("/dev/pts/ptmx", describe, "/dev/pts/ptmx")
    for name in ("null", "zero", "full", "random", "urandom"):
        with open(f"/dev/{name}", "r+b", buffering=0) as device:
            note(f"/dev/{name}: read", lambda: len(device.read(4)))
            note(f"/dev/{name}: write", device.write, b"0123")
    note("/dev/fd: process substitution", output, "bash", "-c", "cat <(echo through)")

    _, terminal = os.openpty()
    note("new terminal: name", os.ttyname, terminal)
    found["new terminal: mode"] = described(os.fstat(terminal))

    @finding("/dev/shm: runs programs")
    def _():
        return output(shutil.copy("/usr/bin/echo", "/dev/shm"), "ran")

    @finding("/dev/shm: semaphore")
    def _():
        import multiprocessing

        return multiprocessing.Semaphore(1).acquire()

    @finding("message queue")
    def _():
        queue = checked(LIBC.mq_open(b"/queue", os.O_CREAT | os.O_RDWR, 0o600, None))
        return checked(LIBC.mq_send(queue, b"0123", 4, 0))

    @finding("mknod of a device")
    def _():
        os.mknod("null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        return read("null")


def append(path, letter, _):
    with open(path, "ab") as file:
        file.write(letter)


def pwrite(path, letter, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), letter, offset)


def truncate(path, _, offset):
    os.truncate(path, os.stat(path).st_size + offset)


def store(path, letter, offset):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[offset : offset + 1] = letter


def hard_links():
    def through_both(change):
        os.link(write("one"), "two")
        seen = [read("one"), read("two")]
        for offset, name in enumerate(["one", "two", "one"], 1):
            change(name, b"-abc"[offset : offset + 1], offset)
            seen += [read("one"), read("two"), os.stat("one").st_size, os.stat("two").st_size]
        return seen

    for change in (append, pwrite, truncate, store):
        with scratch():
            note(f"hard link: {change.__name__}", through_both, change)

    @finding("hard link: st_nlink")
    def _():
        os.link(write("one"), "two")
        counts = [os.stat("one").st_nlink, os.stat("two").st_nlink]
        os.unlink("one")
        return [*counts, os.stat("two").st_nlink]

    @finding("hard link: one inode")
    def _():
        os.link(write("one"), "two")
        return os.path.samefile("one", "two")

    @finding("hard link: chmod")
    def _():
        os.link(write("one"), "two")
        describe("two")
        os.chmod("one", 0o600)
        return describe("two")

    @finding("hard link: locks")
    def _():
        os.link(write("one"), "two")
        with open("one") as one, open("two") as two:
            fcntl.flock(one, fcntl.LOCK_EX)
            return fcntl.flock(two, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @finding("hard link: to an image's file")
    def _():
        os.link("/etc/issue", "two")
        append("two", b"a", 0)
        append("/etc/issue", b"b", 0)
        return [read("two")[-2:], read("/etc/issue")[-2:]]


def links_of_the_image():
    """An overlay may part these names at the first write, so that is noted apart from whether a write is lost."""
    pairs = [("/usr/bin/perlbug", "/usr/bin/perlthanks"), ("/usr/bin/perl", "/usr/bin/perl5.36.0")]
    found["image's link: one inode"] = [os.path.samefile(*pair) for pair in pairs]
    found["image's link: st_nlink"] = [os.stat(name).st_nlink for pair in pairs for name in pair]

    def keeps(pair, change):
        kept = []
        for offset, name in enumerate([*pair, *pair], 1):
            before, letter = Path(name).read_bytes(), b"-abcd"[offset : offset + 1]
            Path("plain").write_bytes(before)
            for path in ("plain", name):
                change(path, letter, offset)
            kept.append(Path(name).read_bytes() == Path("plain").read_bytes())
        return kept

    def appended_by_both(pair):
        letters = dict(zip(pair, [b"a", b"b"], strict=True))
        for name, letter in letters.items():
            append(name, letter, 0)
        # gVisor remembers a thousand names. After more than that, it has to ask the disk again.
        output("find", "/usr", "-size", "0")
        return [letter in Path(name).read_bytes()[-2:] for name, letter in letters.items()]

    note("image's link: no append is lost", appended_by_both, pairs[0])
    for change in (append, pwrite, truncate, store):
        with scratch():
            note(f"image's link: {change.__name__}", keeps, pairs[1], change)

    def is_one(pair):
        return Path(pair[0]).read_bytes() == Path(pair[1]).read_bytes()

    note("image's link: one content after writes", is_one, pairs[0])
    note("image's link: one inode after writes", os.path.samefile, *pairs[0])


def files_of_the_image():
    @finding("image: rename of a directory")
    def _():
        os.rename("/etc/skel", "/etc/moved")
        return [sorted(os.listdir("/etc/moved")), os.path.exists("/etc/skel")]

    @finding("image: rename of a file")
    def _():
        os.rename("/etc/issue.net", "moved")
        return [read("moved"), os.path.exists("/etc/issue.net")]

    @finding("image: directory made again")
    def _():
        shutil.rmtree("/usr/share/common-licenses")
        os.mkdir("/usr/share/common-licenses")
        return os.listdir("/usr/share/common-licenses")

    @finding("image: chown")
    def _():
        os.chown("/etc/debian_version", OTHER, OTHER)
        return describe("/etc/debian_version")

    @finding("image: chmod keeps the inode and the time")
    def _():
        before = os.stat("/etc/host.conf")
        os.chmod("/etc/host.conf", 0o600)
        after = os.stat("/etc/host.conf")
        return [described(after), os.path.samestat(before, after), after.st_mtime_ns]

    @finding("image: an earlier reader sees a write")
    def _():
        with open("/etc/shells") as earlier:
            append("/etc/shells", b"a", 0)
            return earlier.read()[-1]

    for path in ("/usr/bin/su", "/usr/sbin/unix_chkpwd", "/var/mail"):
        note(f"image: {path}", describe, path)
    note("image: /root opens", can_open, "/root")
    note("image: one device", lambda: len({os.stat(path).st_dev for path in ("/", "/usr/bin/ls", "/tmp")}))


def permissions():
    @finding("new files")
    def _():
        os.mkdir("directory")
        os.symlink("directory", "link")
        return [describe(write("file")), describe("directory"), described(os.lstat("link"))]

    for name, mode, flag in [("setuid", 0o4755, "-u"), ("setgid", 0o2755, "-g")]:

        @finding(f"{name}: takes effect")
        def _(mode=mode, flag=flag):
            os.chmod(shutil.copy("/usr/bin/id", "."), mode)
            return in_child(lambda: output("./id", flag), OTHER)

    @finding("setuid: kept by chmod")
    def _():
        os.chmod(write("file"), 0o6755)
        return describe("file")

    @finding("setuid: cleared by chown")
    def _():
        os.chmod(write("file"), 0o6755)
        os.chown("file", OTHER, OTHER)
        return describe("file")

    @finding("setuid: after its owner's write")
    def _():
        os.chmod(write("file"), 0o6755)
        append("file", b"a", 0)
        return describe("file")

    @finding("setgid directory")
    def _():
        os.chown(".", -1, OTHER)
        os.chmod(".", 0o2775)
        os.mkdir("directory")
        return [describe(write("file")), describe("directory")]

    @finding("sticky /tmp")
    def _():
        write("/tmp/not-yours")
        attempts = [lambda: os.unlink("/tmp/not-yours"), lambda: describe(write("/tmp/yours"))]
        return [in_child(attempt, OTHER) for attempt in attempts]

    @finding("read-only file: writable")
    def _():
        os.chmod(write("file"), 0o444)
        return can_open("file", os.O_WRONLY)

    @finding("chroot")
    def _():
        return in_child(lambda: os.chroot("."))


def special_files():
    @finding("FIFO")
    def _():
        os.mkfifo("fifo")
        reader = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)
        write("fifo")
        return [describe("fifo"), os.read(reader, 9).decode(), os.listdir()]

    def listen():
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("socket")
        listener.listen()
        return listener

    def connects(path):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(path)
        return True

    @finding("Unix socket")
    def _():
        with listen():
            return [describe("socket"), connects("socket"), os.listdir()]

    @finding("Unix socket: renamed")
    def _():
        with listen():
            os.rename("socket", "moved")
            return connects("moved")

    @finding("Unix socket: after its listener")
    def _():
        listen().close()
        return connects("socket")

    @finding("FIFO: hard link")
    def _():
        os.mkfifo("fifo")
        os.link("fifo", "two")
        return describe("two")

    @finding("FIFO: keeps its directory from removal")
    def _():
        os.mkdir("directory")
        os.mkfifo("directory/fifo")
        return os.rmdir("directory")

    for lock in (fcntl.flock, fcntl.lockf):

        @finding(f"lock: {lock.__name__}")
        def _(lock=lock):
            def by_another():
                with open("file", "w") as again:
                    return lock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)

            with open("file", "w") as file:
                lock(file, fcntl.LOCK_EX)
                held = in_child(by_another)
                lock(file, fcntl.LOCK_UN)
                return [held, in_child(by_another)]

    @finding("lock: of an open file description")
    def _():
        whole = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        with open("file", "w") as one, open("file", "w") as two:
            fcntl.fcntl(one, fcntl.F_OFD_SETLK, whole)
            fcntl.fcntl(two, fcntl.F_OFD_SETLK, whole)


def attributes():
    def round_trip(name, value):
        os.setxattr(write("file"), name, value)
        return [os.getxattr("file", name) == value, name in os.listxattr("file")]

    # The owner, a further user, the group, the mask and the others.
    entries = [(1, 6, -1), (2, 4, OTHER), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
    for name, value in {
        "user.note": b"0123",
        "trusted.note": b"0123",
        "security.capability": struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0),
        "system.posix_acl_access": struct.pack("<I", 2)
        + b"".join(struct.pack("<HHi", *one) for one in entries),
    }.items():
        with scratch():
            note(f"xattr: {name}", round_trip, name, value)

    @finding("xattr: removed")
    def _():
        os.setxattr(write("file"), "user.note", b"0123")
        os.removexattr("file", "user.note")
        return "user.note" in os.listxattr("file")

    @finding("mtime: nanoseconds")
    def _():
        os.utime(write("file"), ns=(NANOSECONDS, NANOSECONDS))
        return [os.stat("file").st_atime_ns, os.stat("file").st_mtime_ns]

    for change in (append, truncate, store):

        @finding(f"mtime: moved by {change.__name__}")
        def _(change=change):
            os.utime(write("file"), ns=(NANOSECONDS, NANOSECONDS))
            change("file", b"a", 1)
            return abs(os.stat("file").st_mtime - time.time()) < 60

    @finding("mtime: of a directory, moved by a new file")
    def _():
        os.utime(".", ns=(NANOSECONDS, NANOSECONDS))
        write("file")
        return abs(os.stat(".").st_mtime - time.time()) < 60

    @finding("mtime: of a symbolic link")
    def _():
        os.symlink("nowhere", "link")
        os.utime("link", ns=(NANOSECONDS, NANOSECONDS), follow_symlinks=False)
        return os.lstat("link").st_mtime_ns

    @finding("st_nlink: of a directory")
    def _():
        for name in ("one", "two", "three"):
            os.mkdir(name)
        os.rmdir("three")
        return os.stat(".").st_nlink

    @finding("inode: kept by rename")
    def _():
        before = os.stat(write("file"))
        os.rename("file", "moved")
        return os.path.samestat(before, os.stat("moved"))

    @finding("inode: the same in a listing")
    def _():
        write("file")
        return [
            all(one.inode() == os.lstat(one).st_ino for one in os.scandir(path)) for path in (".", "/usr")
        ]


def contents():
    def fallocate(file, mode, offset, length):
        checked(LIBC.fallocate(file.fileno(), mode, ctypes.c_long(offset), ctypes.c_long(length)))

    @finding("O_TMPFILE")
    def _():
        with open(os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600), "w") as file:
            file.write("0123")
            # AT_FDCWD and AT_SYMLINK_FOLLOW.
            checked(LIBC.linkat(-100, f"/proc/self/fd/{file.fileno()}".encode(), -100, b"named", 0x400))
        return read("named")

    for name, mode in {"extends": 0, "keeps the size": 1, "punches a hole": 3, "zeroes": 16}.items():

        @finding(f"fallocate: {name}")
        def _(mode=mode):
            with open(write("file"), "r+b") as file:
                fallocate(file, mode, 0, 1 << 20)
            return [os.stat("file").st_size, os.stat("file").st_blocks >= 2048, read("file")[:4]]

    @finding("hole: takes no room")
    def _():
        pwrite(write("file", ""), b"a", 1 << 24)
        return os.stat("file").st_blocks < 2048

    @finding("hole: SEEK_DATA")
    def _():
        pwrite(write("file", ""), b"a", 1 << 24)
        with open("file") as file:
            return os.lseek(file.fileno(), 0, os.SEEK_DATA)

    @finding("deleted file: stays usable")
    def _():
        with open(write("file"), "r+b", buffering=0) as file:
            os.unlink("file")
            file.write(b"a")
            file.truncate(3)
            return [os.pread(file.fileno(), 9, 0).decode(), os.fstat(file.fileno()).st_nlink, os.listdir()]

    @finding("deleted file: opens through /proc")
    def _():
        with open(write("file")) as file:
            os.unlink("file")
            path = f"/proc/self/fd/{file.fileno()}"
            return [os.path.basename(os.readlink(path)), read(path)]

    @finding("deleted file: fchmod")
    def _():
        with open(write("file")) as file:
            os.unlink("file")
            os.fchmod(file.fileno(), 0o600)
            return described(os.fstat(file.fileno()))

    for name, flag in {"RENAME_NOREPLACE": 1, "RENAME_EXCHANGE": 2}.items():

        @finding(name)
        def _(flag=flag):
            checked(LIBC.renameat2(-100, write("one", "1").encode(), -100, write("two", "2").encode(), flag))
            return [read("one"), read("two")]

    @finding("copy_file_range")
    def _():
        with open(write("one")) as one, open("two", "w") as two:
            os.copy_file_range(one.fileno(), two.fileno(), 4)
        return read("two")

    @finding("fsync of a directory")
    def _():
        return os.fsync(os.open(".", os.O_RDONLY))

    @finding("running program: writable")
    def _():
        with subprocess.Popen([shutil.copy("/usr/bin/cat", ".")], stdin=subprocess.PIPE):
            return can_open("cat", os.O_WRONLY)

    @finding("inotify")
    def _():
        watcher = checked(LIBC.inotify_init())
        # All but reads and opens.
        checked(LIBC.inotify_add_watch(watcher, b".", 0xFCE))
        os.chmod(write("file"), 0o600)
        os.rename("file", "moved")
        os.unlink("moved")
        events, data = [], os.read(watcher, 4096) if select.select([watcher], [], [], 5)[0] else b""
        while data:
            _, mask, _, length = struct.unpack_from("iIII", data)
            events.append(f"{mask:#x} {data[16 : 16 + length].rstrip(bytes(1)).decode()}")
            data = data[16 + length :]
        return events


if __name__ == "__main__":
    # Those that only look come first.
    for part in (descriptors, process, root, mounts, kernel_files, names, sockets, devices):
        part()
    for part in (
        links_of_the_image,
        files_of_the_image,
        hard_links,
        permissions,
        special_files,
        attributes,
        contents,
    ):
        part()
    json.dump(found, sys.stdout)
