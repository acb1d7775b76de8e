"""`holdfast cp` against the rules that Docker documents for `docker cp`."""

import io
import json
import subprocess
import tarfile
from contextlib import closing

import pytest
from axern_sdk import AllocationClient, AxernClient, errors

from support import trees
from support.images import directory, entry, layer
from support.sandboxed import program
from support.system import sh, wait_for
from support.tiers import slow

pytestmark = pytest.mark.on_debians_runsc


@pytest.fixture(scope="module")
def pair(agent, debian):
    return [agent.detach(debian, "sleep 900") for _ in range(2)]


def cp(agent, *arguments, **options):
    done = agent.cli("cp", *arguments, **options)
    assert (done.returncode, len(done.stderr)) == (0, 0), done.stderr
    return done.stdout


def pipe(agent, source, destination):
    with agent.popen("cp", source, "-", text=False) as reader:
        cp(agent, "-", destination, stdin=reader.stdout)
        assert reader.wait(60) == 0, reader.stderr.read()


@pytest.mark.parametrize("seed", [0, 1, 2, *map(slow, range(3, 40))])
def test_a_generated_tree_comes_back_the_same(agent, pair, tmp_path, seed):
    def found_in(sandbox):
        return json.loads(agent.cli("exec", sandbox, *program(trees.describe, top)).stdout)

    (first, second), top = pair, f"/job{seed}"
    trees.generate(tmp_path / "tree", seed)
    original = trees.describe(tmp_path / "tree")
    cp(agent, "-a", tmp_path / "tree", f"{first}:{top}")
    assert found_in(first) == original
    pipe(agent, f"{first}:{top}", f"{second}:/")
    assert found_in(second) == original

    cp(agent, "-a", f"{second}:{top}", tmp_path / "back")
    assert trees.describe(tmp_path / "back") == trees.without_set_id(original)
    (tmp_path / "stream.tar").write_bytes(cp(agent, f"{second}:{top}", "-", text=False))
    sh(f"tar --extract --numeric-owner --warning=none --directory {tmp_path} --file {tmp_path}/stream.tar")
    assert trees.describe(f"{tmp_path}{top}") == original

    upper = agent.state_dir / f"sandboxes/{second}/writable/upper{top}"
    before, *after = (
        int(sh(f"du -sk {tree}").split()[0]) for tree in (tmp_path / "tree", upper, tmp_path / "back")
    )
    assert max(after) < before + 1024, "holes were filled"


# The source, the destination, and all that is then in the destination's directory, or the words of the refusal.
# That directory starts with the file "file" and the directory "dir". The source has "f", "d/x" and links to both.
RULES = [
    ("f", "new", ["new=f"]),
    ("f", "new/", "no directory"),
    ("f", "file", ["file=f"]),
    ("f", "dir", ["dir/f=f"]),
    ("d", "new", ["new/x=x"]),
    ("d", "file", "in the way"),
    ("d", "dir", ["dir/d/x=x"]),
    ("d/", "dir", ["dir/d/x=x"]),
    ("d/.", "dir", ["dir/x=x"]),
    ("d", "absent/new", "absent"),
    ("f", "absent/new", "absent"),
    ("to-f", "dir", ["dir/to-f->f"]),
    ("to-d", "new", ["new->d"]),
    ("to-d/.", "dir", ["dir/x=x"]),
    ("-L to-f", "dir", ["dir/to-f=f"]),
    ("-L to-d", "dir", ["dir/to-d/x=x"]),
    ("f", "to-file", ["file=f"]),
    ("d", "to-dir", ["dir/d/x=x"]),
]
SOURCE = "mkdir -p {0}/d; cd {0}; printf f >f; printf x >d/x; ln -s f to-f; ln -s d to-d"
DESTINATION = "mkdir -p {0}/dir; cd {0}; printf old >file; ln -s file to-file; ln -s dir to-dir"
LISTING = r"cd {0}; find . -type l -printf '%P->%l\n' -o -type f -printf '%P=' -exec cat {{}} \; -printf '\n'"


@pytest.mark.parametrize("is_inward", [True, False], ids=["in", "out"])
def test_each_documented_rule(agent, pair, tmp_path, is_inward):
    sandbox = pair[0]
    on_the_node, inside = (
        (sh, str(tmp_path), ""),
        (lambda script: agent.shell(sandbox, script), f"/{tmp_path.name}", f"{sandbox}:"),
    )
    (at_source, sources, from_), (at_destination, destinations, to) = (
        (on_the_node, inside) if is_inward else (inside, on_the_node)
    )
    at_source(SOURCE.format(f"{sources}/source"))
    for number, (source, destination, expected) in enumerate(RULES):
        home, (*flags, source) = f"{destinations}/{number}", source.split()
        before = set(at_destination(f"{DESTINATION}; {LISTING}".format(home)).split())
        done = agent.cli("cp", *flags, f"{from_}{sources}/source/{source}", f"{to}{home}/{destination}")
        changes = sorted(set(at_destination(LISTING.format(home)).split()) - before)
        if isinstance(expected, str):
            assert (done.returncode, changes, expected in done.stderr) == (1, [], True), (
                source,
                destination,
                done.stderr,
            )
        else:
            assert (done.returncode, changes) == (0, expected), (source, destination, done.stderr)


def test_owners_are_the_receivers_and_a_path_is_taken_from_the_root(agent, busybox, tmp_path):
    sandbox = agent.detach(busybox, "sleep 600", "-u", "7:8", "-w", "/work")
    sh(f"mkdir {tmp_path}/tree; touch {tmp_path}/tree/file; chown -R 1000:1000 {tmp_path}/tree")
    cp(agent, tmp_path / "tree", f"{sandbox}:tmp")
    assert agent.shell(sandbox, "stat -c %u:%g /tmp /tmp/tree /tmp/tree/file").split() == [
        "0:0",
        "7:8",
        "7:8",
    ]
    cp(agent, f"{sandbox}:tmp/tree", tmp_path / "back")
    assert sh(f"stat -c %u:%g {tmp_path}/back {tmp_path}/back/file").split() == ["0:0", "0:0"]


def test_no_way_of_copying_in_replaces_a_link_to_a_directory(agent, debian, tmp_path):
    sandbox = agent.detach(debian, "sleep 600")
    sh(f"cd {tmp_path}; mkdir -p tree/bin file; echo >tree/bin/by-cp; echo >file/bin")
    cp(agent, f"{tmp_path}/tree/.", f"{sandbox}:/")
    tar = layer(directory("bin"), entry("bin/by-tar")).blob
    cp(agent, "-", f"{sandbox}:/", input=tar, stdin=None, text=False)
    done = agent.cli("cp", f"{tmp_path}/file/bin", f"{sandbox}:/")
    assert done.returncode == 1 and "is a link to a directory" in done.stderr

    with closing(AxernClient(f"unix:{agent.socket}")) as client:
        files = AllocationClient(client=client, allocation_id=sandbox)
        files.upload_archive("/", lambda: [layer(directory("bin"), entry("bin/by-sdk")).blob], overwrite=True)
        agent.shell(sandbox, "mkdir -p /from/bin /dev/shm/bin; touch /from/bin/x /from/file")
        for refused in [
            lambda: files.upload_archive("/", lambda: [layer(entry("bin")).blob], overwrite=True),
            lambda: files.copy("/from/bin", "/bin", recursive=True, overwrite=True),
            lambda: files.copy("/from/file", "/bin", overwrite=True),
            lambda: files.move("/from/file", "/bin", overwrite=True),
            lambda: files.move("/dev/shm/bin", "/bin", overwrite=True),
        ]:
            with pytest.raises(errors.SandboxRpcError, match="is a link to a directory"):
                refused()
    assert agent.shell(sandbox, "readlink /bin; cd /usr/bin; ls by-*").split() == [
        "usr/bin",
        "by-cp",
        "by-sdk",
        "by-tar",
    ]


def test_a_copy_that_fails_says_so_and_leaves_the_old_file(agent, busybox, tmp_path):
    def is_intact():
        return agent.shell(sandbox, "cd /in; ls -A; cat big") == "big\nprecious\n"

    sandbox = agent.detach(busybox, "sleep 600", "--ephemeral-storage", "4Mi")
    agent.shell(sandbox, "mkdir /in; echo precious >/in/big; head -c 2000000 /dev/urandom >/large")
    sh(f"cd {tmp_path}; head -c 6M /dev/urandom >big")
    for name in "big", "new":
        assert "No space" in agent.cli("cp", tmp_path / "big", f"{sandbox}:/in/{name}").stderr and is_intact()
    whole = layer(directory("."), entry("big", b"x" * 500_000)).blob
    for stream, words in (whole[:300_000], "not a readable"), (whole[:512], "cut short"), (b"", "empty"):
        done = agent.cli("cp", "-", f"{sandbox}:/in", input=stream, stdin=None, text=False)
        assert done.returncode == 1 and words in done.stderr.decode(), done.stderr
        wait_for(is_intact, 10)

    sh(f"cd {tmp_path}; mkdir small; mount -t tmpfs -o size=1M none small; echo precious >small/large")
    try:
        assert "No space" in agent.cli("cp", f"{sandbox}:/large", tmp_path / "small").stderr
        assert sh(f"cd {tmp_path}/small; ls -A; cat large") == "large\nprecious\n"
    finally:
        sh(f"umount {tmp_path}/small")


def test_the_root_is_copied_without_what_is_not_its_own(agent, busybox, tmp_path):
    (tmp_path / "key").write_text("not to be copied")
    sandbox = agent.detach(busybox, "echo own >/own; echo up; sleep 600", "--secret-file", tmp_path / "key")
    agent.wait_for_output(sandbox, "up")
    stream = cp(agent, f"{sandbox}:/", "-", text=False)
    with tarfile.open(fileobj=io.BytesIO(stream)) as archive:
        names = set(archive.getnames())
        assert archive.extractfile("own").read() == b"own\n"
    assert {"proc", "sys", "dev", "bin/busybox"} <= names and b"not to be copied" not in stream
    assert [name for name in names if name.startswith(("proc/", "sys/", "dev/", ".holdfast"))] == []
    cp(agent, f"{sandbox}:/", tmp_path)
    assert subprocess.run([tmp_path / "bin/cat", tmp_path / "own"], capture_output=True).stdout == b"own\n"
    done = agent.cli("cp", f"{sandbox}:/proc/meminfo", tmp_path / "empty")
    assert (
        done.returncode == 1 and "not a file on a disk" in done.stderr and not (tmp_path / "empty").exists()
    )


def test_a_sandbox_that_is_unknown_or_has_ended_is_named_as_the_cause(agent, busybox, tmp_path):
    agent.run(busybox, "true")
    sh(f"cd {tmp_path}; mkdir d; touch f")
    copies = [
        "f {}:/",
        "f {}:/new",
        "f {}:/tmp/",
        "d {}:/",
        "d {}:/tmp/new",
        "- {}:/",
        "{}:/etc new/",
        "{}:/etc -",
    ]
    for sandbox, words in ("unknown", "no sandbox"), (agent.latest(), "is not running"):
        for copy in copies:
            done = agent.cli("cp", *copy.format(sandbox).split(), cwd=tmp_path)
            assert (done.returncode, words in done.stderr) == (1, True), (copy, done.stderr)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d", "f"]
