"""Seeded trees of files, and a description of a tree by which two can be compared."""

import os
import random
import stat

MIB = 1 << 20
ODD_NAMES = [
    b"with space", b"-rf", b"line\nbreak", b"tab\t", b"\xff\xfe", "é名🙂".encode(), b"a:b", b"back\\slash", b"*", b"...",
    b".hidden", b".wh.file", b"@LongLink", b"$(x)'\"", b"n" * 101, b"N" * 255,
]  # fmt: skip
TARGETS = [b".", b"..", b"/etc/hosts", b"absent", b"a/./b//c/", b"../" * 20 + b"x/./" * 30, b"\xff\n"]
OWNERS = [0, 0, 7, 1500, 65534, 3_000_000]


def generate(top, seed, count=60):
    dice, top = random.Random(seed), os.fsencode(top)
    os.mkdir(top)
    directories, files, made = [top], [], [top]
    for number in range(count):
        name = dice.choice([*ODD_NAMES, b"plain%d" % number])
        path = os.path.join(dice.choice(directories), name)
        if os.path.lexists(path) or len(path) > 1500:
            continue
        kind = dice.choice(
            ["directory"] * 3 + ["file"] * 4 + ["holes", "symlink", "symlink", "link", "link", "fifo"]
        )
        if kind == "link" and files:
            os.link(dice.choice(files), path)
            continue
        if kind == "directory":
            os.mkdir(path)
            directories.append(path)
        elif kind == "symlink":
            os.symlink(dice.choice(TARGETS + ODD_NAMES), path)
        elif kind == "fifo":
            os.mkfifo(path)
        else:
            with open(path, "wb") as file:
                for _ in range(3 if kind == "holes" else 0):
                    file.seek(dice.randrange(8 * MIB))
                    file.write(dice.randbytes(100))
                file.write(dice.randbytes(dice.choice([0, 1, 511, 512, 4096, 65536, 70001])))
                if kind == "holes":
                    file.truncate(9 * MIB)
            files.append(path)
        made.append(path)
    for path in reversed(made):
        os.lchown(path, dice.choice(OWNERS), dice.choice(OWNERS))
        if not os.path.islink(path):
            os.chmod(path, dice.randrange(0o10000))
        os.utime(path, (0, dice.choice([0, 1, 2**31 + 5, dice.randrange(2**31)])), follow_symlinks=False)


def describe(top):
    """It also runs in sandboxes, so it has its own imports and gives what JSON can hold."""
    import hashlib
    import os
    import stat

    found, first_names, pending = {}, {}, ["."]
    while pending:
        name = pending.pop()
        path = os.path.join(top, name)
        about = os.lstat(path)
        entry = found[name] = {
            "mode": about.st_mode,
            "owner": [about.st_uid, about.st_gid],
            "time": int(about.st_mtime),
        }
        if stat.S_ISDIR(about.st_mode):
            pending += sorted(os.path.join(name, child) for child in os.listdir(path))
        elif stat.S_ISLNK(about.st_mode):
            entry["target"] = os.readlink(path)
        elif stat.S_ISREG(about.st_mode):
            with open(path, "rb") as file:
                entry["content"] = hashlib.sha256(file.read()).hexdigest()
            entry["same as"] = first_names.setdefault(about.st_ino, name)
    return found


def without_set_id(description):
    """As files arrive on the node."""
    return {
        name: entry if stat.S_ISDIR(entry["mode"]) else entry | {"mode": entry["mode"] & ~0o6000}
        for name, entry in description.items()
    }
