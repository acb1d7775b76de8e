"""`holdfast commit` and `holdfast snapshots`: a sandbox's files as an image."""

import json
import os
import random
import shlex
import stat
import subprocess
import time

import bcrypt
import pytest

from support import images, registries, trees
from support.agent import Agent
from support.images import directory, entry, hardlink, layer, oci_image
from support.snapshots import ENABLED, FILES, assert_only_named_stay, once_tested, stored
from support.system import sh, wait_for
from support.tiers import slow

pytestmark = pytest.mark.on_debians_runsc
KEEP = ["--deny-all", "--ephemeral-storage", "128Mi"]


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside):
    shared = Agent(tmp_path_factory.mktemp("agent"), ENABLED)
    yield once_tested(shared.start())
    shared.close()


@pytest.fixture(autouse=True)
def tidy(request):
    yield
    if "agent" in request.fixturenames:
        agent = request.getfixturevalue("agent")
        for command, names in [("rm -f", agent.ps("--all")), ("snapshots rm", agent.snapshots())]:
            names and agent.ok(*command.split(), *[one["id"] for one in names])
        wait_for(lambda: not stored(agent))


def commit(agent, image, script, name, *flags):
    sandbox = agent.detach(image, "sleep 600", *flags)
    agent.shell(sandbox, script)
    assert agent.ok("commit", sandbox, name) == f"snapshot:{name}"
    return sandbox


def seen_by(agent, sandbox, home):
    """Through gVisor, as the sandbox's own programs see it. Its FIFOs are gVisor's, and on no disk."""
    sh(f"rm -rf {home}/seen; mkdir {home}/seen")
    (home / "seen.tar").write_bytes(agent.ok("cp", f"{sandbox}:/job", "-", text=False) + b"\0" * 1024)
    sh(f"tar --extract --numeric-owner --warning=none --directory {home}/seen --file {home}/seen.tar")
    return {
        name: one for name, one in trees.describe(home / "seen/job").items() if not stat.S_ISFIFO(one["mode"])
    }


def changes(tree, dice, generation):
    """A script that changes the tree in each of the ways that an overlay has to note. A line may fail."""
    directories = [name for name, one in tree.items() if stat.S_ISDIR(one["mode"])]
    files = [name for name, one in tree.items() if stat.S_ISREG(one["mode"])]
    lines = ["cd /job"]
    for number in range(7):
        old, file, home = (
            shlex.quote(dice.choice(names or ["absent"])) for names in (directories[1:], files, directories)
        )
        new = f"{home}/new{generation}-{number}"
        lines.append(
            dice.choice(
                [
                    f"rm {file}",
                    f"echo {generation} >>{file}",
                    f"chown {generation}:7 {file}",
                    f"mv {file} {new}",
                    f"ln {file} {new}",
                    f"rm {file} && mkdir {file} && echo inside >{file}/x",
                    f"mv {old} {new}",
                    f"mv {old} {new} && mkdir {old} && echo again >{old}/x",
                    f"mkdir {new} && echo fresh >{new}/x && ln -s ../x {new}/link",
                    f"rmdir {old} && echo file >{old}",
                    f"test $(find {old} | wc -l) -lt 6 && rm -r {old} && mkdir {old}",
                ]
            )
        )
    # gVisor and the disk read the clock a moment apart, so what has just changed is given a time.
    now = int(time.time())
    lines.append(f"touch -d @{now - 60} /tmp/from; touch -d @{now + 600} /tmp/to")
    lines.append(f"find . -newer /tmp/from ! -newer /tmp/to -exec touch -h -d @{generation + 5} {{}} +")
    return os.fsencode("\n".join(lines))


@pytest.mark.parametrize(("seed", "generations"), [(0, 20), *(slow(seed, 20) for seed in range(1, 12))])
def test_each_generation_has_exactly_the_files_that_its_sandbox_saw(
    agent, busybox_layer, tmp_path, seed, generations
):
    trees.generate(tmp_path / "job", seed)
    # An OCI layer cannot hold such a name, and the next test has it.
    sh(
        f"cd {tmp_path}; find job -depth -name '.wh.*' -exec rm -r {{}} +; tar --numeric-owner -cf job.tar job"
    )
    packed = (tmp_path / "job.tar").read_bytes()
    image, dice = (
        oci_image(tmp_path / "image", [busybox_layer, images.Layer(packed, images.digest(packed))]),
        random.Random(seed),
    )
    saw = None
    for generation in range(generations + 1):
        sandbox = agent.detach(image, "sleep 600", *KEEP, "--keep-files")
        found = seen_by(agent, sandbox, tmp_path)
        assert saw is None or found == saw, generation
        if generation == generations:
            break
        agent.cli("exec", "-i", sandbox, "sh", input=changes(found, dice, generation), stdin=None, text=False)
        saw = seen_by(agent, sandbox, tmp_path)
        assert saw != found and all(abs(one["time"] - time.time()) > 60 for one in saw.values())
        if generation % 3 == 2:
            agent.ok("kill", sandbox)
        image = agent.ok("commit", "--force", sandbox, "work")
        agent.ok("rm", "--force", sandbox)
    [latest] = agent.snapshots()
    assert latest["layers"] == 4
    wait_for(lambda: len(stored(agent)) == 4)

    agent.ok("snapshots", "export", "work", tmp_path / "work.tar")
    sh(f"cd {tmp_path}; mkdir layout; tar -C layout -xf work.tar; umoci unpack --image layout:latest bundle")
    unpacked = trees.describe(tmp_path / "bundle/rootfs/job")
    assert {name: one for name, one in unpacked.items() if not stat.S_ISFIFO(one["mode"])} == saw
    assert not (tmp_path / "bundle/rootfs/.holdfast").exists()
    assert (
        seen_by(agent, agent.detach(f"oci-archive:{tmp_path}/work.tar", "sleep 600", *KEEP), tmp_path) == saw
    )


@pytest.mark.parametrize("seed", [1, *map(slow, range(2, 12))])
def test_a_tree_that_was_copied_in_keeps_its_odd_names_and_its_holes(agent, busybox, tmp_path, seed):
    trees.generate(tmp_path / "tree", seed)
    (tmp_path / "tree/.wh.file").exists() or (tmp_path / "tree/.wh.file").write_text("no whiteout")
    source = agent.detach(busybox, "sleep 600", *KEEP)
    agent.ok("cp", "-a", tmp_path / "tree", f"{source}:/job")
    agent.shell(source, "truncate -s 1000G /huge; echo end >>/huge")
    copy = agent.detach(agent.ok("commit", source, "odd"), "sleep 600", *KEEP)
    assert seen_by(agent, copy, tmp_path) == seen_by(agent, source, tmp_path)
    assert agent.shell(copy, "stat -c %s /huge; tail -c 4 /huge").split() == [str((1000 << 30) + 4), "end"]
    assert agent.snapshots()[0]["sizeBytes"] < 16 << 20
    assert "images.max_unpacked_size" in agent.refusal("snapshots", "export", "odd", tmp_path / "odd.tar")
    agent.shell(copy, "rm /huge")
    agent.ok("commit", "-f", copy, "odd")
    assert "begins with .wh." in agent.refusal("snapshots", "export", "odd", tmp_path / "odd.tar")
    assert not (tmp_path / "odd.tar").exists()


@pytest.mark.parametrize("is_kept", [False, True])
def test_every_name_of_an_images_linked_file_shows_a_write_through_one(
    agent, busybox_layer, tmp_path, is_kept
):
    linked = [entry("a/first", b"image\n"), hardlink("b/second", "a/first"), hardlink("b/third", "a/first")]
    image = oci_image(tmp_path / "image", [busybox_layer, layer(directory("a"), directory("b"), *linked)])
    sandbox = agent.detach(image, "sleep 600", "--keep-files")
    agent.shell(sandbox, "echo changed >/a/first; rm /a/first")
    if is_kept:
        agent.ok("kill", sandbox)
        agent.ok("cp", f"{sandbox}:/b/third", tmp_path / "third")
        assert (tmp_path / "third").read_text() == "changed\n"
    script = "cat /b/second; stat -c %h /b/third; ls /a; echo more >>/b/second; cat /b/third"
    assert agent.output(agent.ok("commit", sandbox, "linked"), script).split() == [
        "changed",
        "2",
        "changed",
        "more",
    ]


def test_nothing_in_a_root_leads_the_agent_outside_it(agent, busybox, tmp_path):
    outside = tmp_path / "outside"
    (outside / "dir").mkdir(parents=True)
    (outside / "dir/canary").write_text("c4n4ry-of-the-node")
    before = trees.describe(outside)
    first = commit(agent, busybox, "mkdir -p /was/a/dir /srv; echo own >/was/a/dir/file", "first")
    script = f"""
        rm -r /was /etc /tmp; ln -s {outside} /was; ln -s {outside}/dir /etc; ln -s ../../../../../../..{outside} /tmp
        ln -s {outside}/dir/canary /srv/file; ln /srv/file /srv/again; ln -s /proc/self/root /srv/magic
        ln -s {outside} /tree; ln -s {outside} /links; rm /.dockerenv; ln -s {outside}/dir/canary /.dockerenv
    """
    commit(agent, "snapshot:first", script, "hostile")
    assert agent.output("snapshot:hostile", "readlink /was; cat /srv/file || echo absent").split() == [
        str(outside),
        "absent",
    ]
    agent.ok("snapshots", "export", "hostile", tmp_path / "hostile.tar")
    assert trees.describe(outside) == before
    sh(f"cd {tmp_path}; mkdir layout; tar -C layout -xf hostile.tar; zcat -f layout/blobs/sha256/* >plain")
    found = sh(f"grep -rlF c4n4ry-of {tmp_path}/plain {agent.state_dir}/snapshots/*/layer.ext4 || :")
    assert found == "" and b"srv/magic" in (tmp_path / "plain").read_bytes()

    agent.shell(first, "cd /srv; for n in $(seq 300); do mkdir d; cd d; done")
    assert "nested more than 256 deep" in agent.refusal("commit", first, "deep")
    assert agent.shell(first, "echo alive") == "alive\n"


def test_it_runs_as_its_sandbox_did_and_is_an_image_everywhere(agent, busybox):
    flags = ["-e", "A=b", "-w", "/work", "-u", "7", "--keep-files", "--name", "setup"]
    agent.output(busybox, 'echo "$A $(pwd) $(id -u)" | tee -a log', *flags)
    agent.ok("commit", "setup", "ready")
    assert agent.ok("run", "--rm", "snapshot:ready") == "b /work 7"
    assert agent.output("snapshot:ready", "cat log", "--read-only") == "b /work 7\n"
    assert agent.output(
        busybox, "cat /m/work/log; touch /m/x || echo refused", "--mount", "/m=snapshot:ready"
    ).split()[-2:] == ["7", "refused"]
    [listed] = agent.snapshots()
    assert (listed["name"], listed["kind"], listed["parent"], listed["damage"]) == (
        "ready",
        "commit",
        busybox,
        None,
    )
    assert "ready" in agent.ok("snapshots") and agent.ok("pull", "snapshot:ready").startswith("sha256:")

    agent.ok("rm", *[one["id"] for one in agent.ps("--all")])
    agent.ok("images", "prune")
    assert "the snapshot ready lies on it" in agent.refusal("images", "rm", "--force", busybox)
    running = agent.detach("snapshot:ready", "sleep 600")
    assert agent.ok("snapshots", "rm", "snapshot:ready") == "ready" and agent.snapshots() == []
    assert "there is no snapshot" in agent.refusal("run", "snapshot:ready")
    assert agent.shell(running, "cat log") == "b /work 7\n" and len(agent.snapshots("--all")) == 1
    agent.ok("commit", running, "child")
    agent.ok("rm", "-f", running)
    assert agent.output("snapshot:child", "cat log") == "b /work 7\n"


def test_what_cannot_be_committed_says_why(agent, busybox):
    sandbox = commit(agent, busybox, "echo one >/file", "taken")
    agent.shell(sandbox, "echo two >/file")
    for arguments, cause in [
        ((sandbox, "taken"), "--force"),
        ((sandbox, "../up"), "must be 1 to 128"),
        ((sandbox, "a:b"), "must be 1 to 128"),
        (("absent", "new"), "there is no sandbox"),
    ]:
        assert cause in agent.refusal("commit", *arguments)
    assert agent.output("snapshot:taken", "cat /file") == "one\n"
    assert "--keep-files" in agent.refusal("commit", agent.latest(), "late")
    assert "no memory to go on from" in agent.refusal("fork", "snapshot:taken")
    assert [one["name"] for one in agent.snapshots()] == ["taken"]


def test_no_secret_files_bytes_are_in_a_snapshot(agent, busybox, tmp_path):
    secret, plain = os.urandom(16).hex(), os.urandom(16).hex()
    (tmp_path / "key").write_text(secret)
    flags = ["--secret-file", f"{tmp_path}/key:/run/key", "--secret-env", f"TOKEN=@{tmp_path}/key"]
    sandbox = commit(
        agent, busybox, f"test $(wc -c </run/key) = 32; echo {plain} >/plain", "with-secrets", *flags
    )
    assert "secret files" in agent.refusal("checkpoint", "--allow-secrets", sandbox, "memory")
    assert "secret files" in agent.refusal("fork", "--allow-secrets", sandbox)

    def holders(text):
        return sh(f"grep -rlF --exclude-dir=mounted {text} {agent.state_dir}/snapshots || :").split()

    assert holders(plain) and not holders(secret)
    assert agent.output("snapshot:with-secrets", 'ls -A /run; echo "$TOKEN"') == "\n"


def test_it_reaches_another_node_through_a_registry(agent, new_agent, busybox, tmp_path):
    commit(agent, busybox, "echo made >/file; rm /bin/vi", "travels", "-e", "A=b")
    (tmp_path / "users").write_bytes(b"ada:" + bcrypt.hashpw(b"s3cret", bcrypt.gensalt(4)))
    address, auth = "127.0.0.1:5071", {"htpasswd": {"realm": "tests", "path": tmp_path / "users"}}
    logins = os.environ["DOCKER_CONFIG"] + "/config.json"
    with registries.registry(tmp_path, address, auth=auth):
        assert "no credentials" in agent.refusal("snapshots", "push", "travels", f"{address}/team/app:1")
        sh(f"skopeo login --tls-verify=false --authfile {logins} -u ada -p s3cret {address}")
        try:
            digest = agent.ok("snapshots", "push", "travels", f"{address}/team/app:1")
            other = new_agent().start()
            assert (
                other.output(f"{address}/team/app@{digest}", "cat /file; echo $A; ls /bin/vi || :")
                == "made\nb\n"
            )
            assert other.ok("pull", f"{address}/team/app:1") == digest
        finally:
            os.remove(logins)
    assert "snapshots.enabled is false" in other.refusal("commit", other.latest(), "x")
    piped = agent.cli("snapshots", "export", "travels", text=False).stdout
    (tmp_path / "piped.tar").write_bytes(piped)
    described = subprocess.run(
        ["skopeo", "inspect", f"oci-archive:{tmp_path}/piped.tar"], capture_output=True, check=True
    )
    assert json.loads(described.stdout)["Digest"] == digest


def test_the_quota_counts_all_snapshots_and_is_freed_by_a_removal(new_agent, busybox):
    agent = new_agent(ENABLED + 'snapshots.max_size = "10Mi"').start()
    sandbox = commit(agent, busybox, "head -c 6000000 /dev/urandom >/data", "one")
    assert agent.capability(FILES)["state"] == "AVAILABLE"
    assert "snapshots.max_size" in agent.refusal("commit", sandbox, "two")
    agent.ok("snapshots", "rm", "one")
    agent.ok("commit", sandbox, "two")
    assert_only_named_stay(once_tested(agent))
