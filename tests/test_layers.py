"""An image's files are those that umoci unpacks from it, on the host's mount and inside a sandbox."""

import os
import random
import struct
import tarfile

import pytest

from support import images, sandboxed
from support.agent import Agent
from support.images import Layer, apart, digest, directory, entry, hardlink, layer, oci_image, symlink
from support.system import sh

# cap_dac_override and cap_fowner: the bits make a newline.
CAPABILITY = struct.pack("<5I", 0x02000001, 0x0A, 0, 0, 0).decode()


def describe(root, top):
    """Every entry below `top`. Also runs in a sandbox, so it brings its own imports."""
    import hashlib
    import os
    import stat

    found, first_names = {}, {}
    paths = [
        os.path.join(where, name) for where, dirs, files in os.walk(f"{root}/{top}") for name in dirs + files
    ]
    for path in sorted(paths):
        about, name = os.lstat(path), ascii(os.path.relpath(path, root))
        facts = {"mode": oct(about.st_mode), "owner": [about.st_uid, about.st_gid]}
        facts["xattrs"] = (
            {
                key: os.getxattr(path, key, follow_symlinks=False).hex()
                for key in os.listxattr(path, follow_symlinks=False)
            }
            if root != "/"
            else {}
        )
        if not stat.S_ISDIR(about.st_mode):
            facts |= {"time": about.st_mtime_ns, "names": about.st_nlink}
            facts["same as"] = first_names.setdefault((about.st_dev, about.st_ino), name)
        if stat.S_ISLNK(about.st_mode):
            facts["target"] = ascii(os.readlink(path))
        if stat.S_ISREG(about.st_mode):
            with open(path, "rb") as file:
                facts["content"] = hashlib.file_digest(file, "sha256").hexdigest()
        if not stat.S_ISCHR(about.st_mode):
            found[name] = facts
    return found


def by_umoci(image, tmp_path):
    sh(f"umoci raw unpack --image {image.removeprefix('oci:')}:latest {tmp_path}/umoci")
    return str(tmp_path / "umoci")


@pytest.fixture(scope="module")
def agent_without_erofs(tmp_path_factory, outside):
    home = tmp_path_factory.mktemp("agent")
    (home / "mkfs.erofs").symlink_to("/bin/false")
    shared = Agent(home, PATH=f"{home}:{os.environ['PATH']}")
    yield shared.start()
    shared.close()


in_each_format = pytest.mark.parametrize("by_holdfast", ["agent", "agent_without_erofs"], indirect=True)


@pytest.fixture
def by_holdfast(request, busybox):
    """Gives an image's mount on the host, which a sandbox keeps there until the test ends."""
    agent, sandboxes = request.getfixturevalue(getattr(request, "param", "agent")), []

    def mounted(image):
        assert agent.cli("images", "pull", image).stderr == ""
        sandboxes.append(agent.detach(busybox, "sleep 600", "--deny-all", "--mount", f"/m={image}"))
        return str(agent.state_dir / "sandboxes" / sandboxes[-1] / "mount0")

    yield mounted
    agent.cli("rm", "-f", *sandboxes)


def assert_as_umoci(by_holdfast, tmp_path, layers):
    image = oci_image(tmp_path / "layout", layers)
    ours, theirs = by_holdfast(image), by_umoci(image, tmp_path)
    found = describe(ours, "")
    assert found and found == describe(theirs, "")
    return ours, theirs


def attributes(**values):
    return {
        "pax_headers": {f"SCHILY.xattr.{name.replace('_', '.', 1)}": value for name, value in values.items()}
    }


SEMANTICS = [
    [
        directory("t/dir", mode=0o2750, uid=5, gid=6, mtime=1000, **attributes(user_old="1", user_both="1")),
        *(entry(f"t/{name}", b"old") for name in ["gone", "kept", "to-dir", "to-link", "again", "dir/child"]),
        *(entry(f"t/{name}/deep/file", b"old") for name in ["gone-tree", "opaque", "opaque-late", "to-file"]),
        entry("t/real/file", b"real"),
        symlink("t/alias", "real"),
        symlink("t/link-to-dir", "real"),
        entry("t/pair", b"first"),
        hardlink("t/pair-2", "t/pair"),
        entry("t/device", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        hardlink("t/device-2", "t/device"),
    ],
    [
        directory("t/dir", mode=0o1777, mtime=2000, **attributes(user_both="2")),
        *(entry(f"t/.wh.{name}") for name in ["gone", "gone-tree", "never-there", "again"]),
        entry("t/opaque/.wh..wh..opq"),
        entry("t/opaque/new"),
        directory("t/opaque-late/deep"),
        entry("t/opaque-late/deep/new"),
        entry("t/opaque-late/.wh..wh..opq"),
        entry("t/born-here", b"stays"),
        entry("t/.wh.born-here"),
        directory("t/to-dir"),
        symlink("t/to-link", "/nowhere"),
        entry("t/to-file", b"file"),
        directory("t/link-to-dir"),
        entry("t/alias/through", b"through"),
        entry("t/pair", b"second"),
        hardlink("t/across-layers", "t/kept"),
        hardlink("t/to-a-link", "t/alias"),
    ],
    [],
    [
        entry("t/again", b"back"),
        entry("/t/absolute"),
        entry("./t//dir/../tidied"),
        entry("t/twice", b"1"),
        entry("t/twice", b"2"),
        entry("t/fifo", type=tarfile.FIFOTYPE),
        entry("t/setuid", b"x", mode=0o6755, uid=3_000_000, gid=4_000_000_000),
        entry("t/no-rights", b"x", mode=0),
        entry("t/fraction", pax_headers={"mtime": "1700000000.123456789"}),
        entry(
            "t/ping",
            b"x",
            mode=0o755,
            uid=1,
            **attributes(security_capability=CAPABILITY, user_after="a\n\nb\0"),
        ),
        entry("t/" + "/".join(["long" * 50] * 5), b"long"),
        symlink("t/long-link", "far/" * 200),
        entry("t/naïve name\nwith a newline " + "n" * 100),
        entry("t/latin-\udce9"),
        entry("t/old-style/", type=tarfile.AREGTYPE, mode=0o700),
    ],
]


@in_each_format
@pytest.mark.parametrize("make", [layer, apart])
def test_every_semantic_of_a_layer(by_holdfast, tmp_path, make):
    layers = [make(*entries) for entries in SEMANTICS]
    ours, _ = assert_as_umoci(by_holdfast, tmp_path, layers)
    assert os.getxattr(f"{ours}/t/ping", "security.capability") == CAPABILITY.encode()
    assert os.stat(f"{ours}/t/dir").st_mtime == 2000 and not os.path.lexists(f"{ours}/t/device-2")


@in_each_format
def test_a_layer_means_what_those_below_it_make_it_mean(by_holdfast, tmp_path):
    def linked(first, *further, **about):
        return [entry(first, first.encode(), mtime=77, **about), *(hardlink(name, first) for name in further)]

    base = apart(
        directory(".", mode=0o750, uid=3),
        directory("usr/lib", mode=0o2711, uid=5, gid=6, mtime=1000, **attributes(user_kept="1")),
        *(entry(f"usr/lib/{name}", b"old") for name in ["gone", "replaced"]),
        symlink("lib", "usr/lib"),
        *linked("gains/a", "far/b", mode=0o4755, uid=1, **attributes(security_capability=CAPABILITY)),
        *linked("loses/a", "loses/b", "far/c"),
        *linked("tree/a", "far/d", "far/e"),
        *linked("all/a", "all/b"),
        *linked("moves/a", "far/f"),
        entry("device", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
    )
    middle = apart(
        entry("lib/replaced", b"new"),
        entry("lib/.wh.gone"),
        hardlink("gains/c", "gains/a"),
        entry("loses/.wh.a"),
        entry("tree", b"a file"),
        entry(".wh.all"),
        hardlink("moves/b", "moves/a"),
        entry("moves/.wh.a"),
    )
    top = apart(hardlink("lib/again", "far/b"), entry("all/new"), directory("tree"), entry("far/c", b"own"))
    ours, _ = assert_as_umoci(by_holdfast, tmp_path, [base, middle, top])
    assert [os.stat(f"{ours}/{name}").st_nlink for name in ("gains/a", "loses/b", "far/d")] == [4, 1, 2]
    found = os.stat(ours)
    assert (found.st_mode & 0o777, found.st_uid) == (0o750, 3)
    assert os.stat(f"{ours}/usr/lib").st_mtime == 1000

    emptied = apart(entry("new"), hardlink("device-2", "device"), entry(".wh..wh..opq"))
    assert os.listdir(by_holdfast(oci_image(tmp_path / "emptied", [base, emptied]))) == ["new"]


def test_a_sandbox_sees_the_same_and_so_it_does_of_debian(agent, by_holdfast, tmp_path):
    image = oci_image(
        tmp_path / "layout", [images.debian_layer(), *(apart(*entries) for entries in SEMANTICS)]
    )
    theirs = by_umoci(image, tmp_path)
    assert describe(by_holdfast(image), "") == describe(theirs, "")
    for top in ("t", "usr/bin"):
        expected = {name: facts | {"xattrs": {}} for name, facts in describe(theirs, top).items()}
        assert sandboxed.call(agent, image, [], describe, "/", top) == expected
    # Debian's runsc pads the value with NULs.
    read = "import os; print(os.getxattr('/t/dir', 'user.both').rstrip(bytes(1)))"
    assert agent.cli("run", image, "python3", "-c", read).stdout == "b'2'\n"


@pytest.mark.parametrize("seed", range(int(os.environ["HOLDFAST_SEEDS"]) // 4))
def test_seeded_stacks_of_layers(by_holdfast, tmp_path, seed):
    """Each layer lists an entry's parents before it, as builders do."""
    chance, layers = random.Random(seed), []
    for _ in range(12):
        entries, taken = [], {}
        for _ in range(8):
            *parents, name = chance.choices("abc", k=chance.randint(1, 4))
            paths = ["/".join(parents[: n + 1]) for n in range(len(parents))]
            path = "/".join([*parents, name])
            if path in taken or not all(taken.get(parent, True) for parent in paths):
                continue
            for parent in (parent for parent in paths if parent not in taken):
                entries.append(directory(parent, mode=chance.choice([0o755, 0o700])))
                if chance.random() < 0.15:
                    entries.append(entry(f"{parent}/.wh..wh..opq"))
            taken |= dict.fromkeys(paths, True) | {path: False}
            whiteout = entry("/".join([*parents, f".wh.{name}"]))
            file = entry(path, chance.randbytes(9), uid=chance.randrange(3), mtime=chance.randrange(2**31))
            entries.append(chance.choice([file, file, whiteout, symlink(path, "/nowhere"), directory(path)]))
        layers.append(chance.choice([layer, apart, apart])(*entries))
    assert_as_umoci(by_holdfast, tmp_path, [*layers, layer(entry("last"))])


@pytest.mark.parametrize("seed", range(int(os.environ["HOLDFAST_SEEDS"]) // 4))
@in_each_format
def test_seeded_hard_links_across_layers(by_holdfast, tmp_path, seed):
    chance, layers, files = random.Random(seed), [], set()
    for _ in range(10):
        entries = []
        for path in chance.sample([f"{top}/{name}" for top in "abc" for name in "xyz"], 4):
            others, kind = sorted(files - {path}), chance.choice(["file", "link", "link", "whiteout"])
            files.add(path)
            if kind == "whiteout":
                entries.append(entry(path.replace("/", "/.wh.")))
                files.remove(path)
            elif kind == "link" and others:
                entries.append(hardlink(path, chance.choice(others)))
            else:
                entries.append(entry(path, chance.randbytes(9), mtime=chance.randrange(2**31)))
        layers.append(apart(*map(directory, "abc"), *entries))
    assert_as_umoci(by_holdfast, tmp_path, layers)


@pytest.mark.parametrize(
    "options", ["-H gnu", *(f"-H posix --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
)
def test_what_gnu_tar_writes_sparse_files_included(by_holdfast, tmp_path, options):
    (tmp_path / "tree").mkdir()
    with (tmp_path / "tree" / ("holes" * 30)).open("wb") as file:
        for n in range(60):
            file.seek(n * 65536 + 8192)
            file.write(os.urandom(100))
        file.truncate(5 << 20)
    sh(f"cd {tmp_path}/tree; echo x >plain; tar -c --sparse {options} -f ../layer.tar holes* plain plain")
    data = (tmp_path / "layer.tar").read_bytes()
    assert len(data) < 1 << 20
    ours = by_holdfast(oci_image(tmp_path / "layout", [Layer(data, digest(data))]))
    assert sh(f"cd {ours}; sha256sum *") == sh(f"cd {tmp_path}/tree; sha256sum *")


def test_layers_that_docker_takes_and_the_specification_does_not_cover(agent, tmp_path, busybox_layer):
    def cut(length):
        data = layer(entry("unpadded", b"0123456789")).blob[: 512 + length]
        return Layer(data, digest(data))

    aufs = layer(
        entry(".wh..wh.plnk/1.2", b"aufs"), hardlink("linked", ".wh..wh.plnk/1.2"), entry(".wh..wh.aufs")
    )
    layers = [
        busybox_layer,
        Layer(b"", digest(b"")),
        cut(10),
        layer(entry("f")),
        layer(entry("f/g", b"!")),
        aufs,
    ]
    image = oci_image(tmp_path / "a", layers, Entrypoint=[""], Cmd="true", Env=None, Volumes={"/data/v": {}})
    assert (
        agent.output(image, "cat /unpadded /f/g /linked; ls -d /data/v /.wh*; true")
        == "0123456789!aufs/data/v\n"
    )
    assert agent.cli("run", image).returncode == 0
    assert "ends in the middle" in agent.cli("run", oci_image(tmp_path / "b", [cut(9)]), "true").stderr


def test_120_layers_of_each_compression_under_a_long_state_path(new_agent, tmp_path, busybox_layer):
    """Field cases 28 and 29."""
    agent = new_agent(state_dir=tmp_path / ("long, and: odd " * 12) / ("x" * 200)).start()
    compressions = [None, "gzip", "zstd"]
    layers = [layer(entry(f"n/{n}", b"%d\n" % n), compression=compressions[n % 3]) for n in range(119)]
    found = agent.output(oci_image(tmp_path / "layout", [busybox_layer, *layers]), "cat /n/*")
    assert sorted(map(int, found.split())) == list(range(119))
    agent.detach(f"oci:{tmp_path}/layout", "sleep 600")
    assert agent.cli("check").returncode == 0


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("app", "1000 100 50"),
        ("1000", "1000 100 50"),
        ("app:staff", "1000 50"),
        ("7:8", "7 8"),
        ("7", "7 0"),
        ("missing", None),
        ("app:missing", None),
    ],
)
def test_the_images_user(agent, tmp_path, busybox_layer, user, expected):
    """Field case 30. The files are behind a link, and the host has no such user."""
    accounts = layer(
        entry("srv/passwd", b"app:x:1000:100::/:/bin/sh\n"),
        symlink("etc/passwd", "/srv/passwd"),
        entry("etc/group", b"staff:x:50:app\n"),
    )
    done = agent.run(oci_image(tmp_path, [busybox_layer, accounts], User=user), "echo $(id -u) $(id -G)")
    assert (done.returncode, done.stdout) == ((0, f"{expected}\n") if expected else (125, "")), done.stderr
    assert expected or '"missing"' in done.stderr


def test_an_index_with_attestations_and_builds_for_newer_processors(agent, tmp_path, busybox_layer):
    def built_for(word, **platform):
        return images.add_manifest(tmp_path, [busybox_layer], Cmd=["echo", word]) | {"platform": platform}

    here = {"os": "linux", "architecture": images.ARCHITECTURE}
    manifests = [
        built_for("attestation", os="unknown", architecture="unknown"),
        built_for("windows", **here | {"os": "windows"}),
        built_for("newer", variant="v9" if images.ARCHITECTURE == "arm64" else "v4", **here),
        built_for("baseline", **here),
    ]
    kind = "application/vnd.docker.distribution.manifest.list.v2+json"
    inner = images.add_blob(tmp_path, kind, {"schemaVersion": 2, "manifests": manifests})
    outer = images.add_blob(tmp_path, kind, {"schemaVersion": 2, "manifests": [inner]})
    assert agent.cli("run", images.write_index(tmp_path, latest=outer)).stdout == "baseline\n"


def test_stop_sends_the_images_own_signal(agent, tmp_path, busybox_layer):
    image = oci_image(tmp_path, [busybox_layer], StopSignal="SIGUSR1")
    sandbox = agent.detach(image, "trap 'exit 7' USR1; echo up; while :; do sleep 0.1; done")
    agent.wait_for_output(sandbox, "up")
    agent.cli("stop", sandbox)
    assert agent.sandbox(sandbox)["exitCode"] == 7


def test_no_attribute_or_device_gives_orders_to_the_hosts_overlay(by_holdfast, tmp_path):
    orders = attributes(user_a="1", security_selinux="x")
    orders["pax_headers"] |= {"SCHILY.xattr.trusted.overlay.redirect": "/other"}
    hiding = {"pax_headers": {"SCHILY.xattr.trusted.overlay.opaque": "y"}}
    layers = [
        apart(entry("d/kept"), entry("e/kept"), entry("other/file")),
        apart(directory("d", **orders), directory("e", **hiding), entry("f/zero", type=tarfile.CHRTYPE)),
    ]
    ours = by_holdfast(oci_image(tmp_path, layers))
    assert os.listxattr(f"{ours}/d") == ["user.a"]
    assert [os.listdir(f"{ours}/{name}") for name in "def"] == [["kept"], ["kept"], []]
