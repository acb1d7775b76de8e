"""Images on one base: what they fetch, what they take of the disk, and when a stored layer goes."""

import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import images, registries
from support.agent import Agent
from support.images import apart, entry, hardlink, layer, oci_image
from support.load import family_memory, sampling
from support.snapshots import COUNTER, ENABLED, assert_counts_on, once_tested
from support.system import footprint, sh, wait_for
from support.tiers import slow
from vm import ASSETS

MIB = 1 << 20
REGISTRY, FRONT = "127.0.0.1:5000", "127.0.0.1:5001"


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside):
    shared = Agent(tmp_path_factory.mktemp("agent"), ENABLED)
    yield once_tested(shared.start())
    shared.close()


@pytest.fixture
def base(busybox_layer):
    return [busybox_layer, layer(entry("base", os.urandom(8 * MIB)))]


def task(tmp_path, base, name):
    return oci_image(tmp_path / name, [*base, layer(entry("task", name.encode()))])


def stored(agent):
    return {path.name for path in agent.state_dir.glob("images/*.layer")}


def on_the_disk(agent):
    return int(sh(f"du -sxB1 {agent.state_dir}/images").split()[0])


def without_erofs(new_agent, tmp_path, config=""):
    (tmp_path / "mkfs.erofs").symlink_to("/bin/false")
    return new_agent(config, PATH=f"{tmp_path}:{os.environ['PATH']}")


def test_images_that_come_together_or_later_fetch_their_base_once(agent, base, tmp_path):
    names, fetched, blob = ["a", "b", "c", "d"], [], images.digest(base[1].blob)

    def front(request):
        if request.command == "GET" and blob in request.path:
            fetched.append(request.path)
            time.sleep(0.5)
        registries.relay(request, REGISTRY)

    def run(name):
        return agent.output(f"{FRONT}/{name}", "cat /task; wc -c </base")

    with registries.registry(tmp_path, REGISTRY), registries.web_server(FRONT, front):
        for name in names:
            registries.copy(
                task(tmp_path, base, name).removeprefix("oci:"),
                f"docker://{REGISTRY}/{name}",
                "--preserve-digests",
            )
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(run, names[:3])) == [f"{name}{8 * MIB}\n" for name in names[:3]]
        before = on_the_disk(agent)
        assert run("d") == f"d{8 * MIB}\n"
    assert len(fetched) == 1 and on_the_disk(agent) - before < MIB // 8


@pytest.mark.parametrize("harm", ["missing", "wrong", "another under its name"])
def test_a_layout_must_have_the_stored_layer_that_it_names(agent, base, tmp_path, harm):
    assert agent.output(task(tmp_path, base, "first"), "cat /task") == "first"
    claimed = images.Layer(layer(entry("other")).blob + bytes(MIB), base[1].diff_id)
    image = task(tmp_path, [base[0], claimed if harm.startswith("another") else base[1]], "second")
    blob = images.blob_path(tmp_path / "second", images.digest(base[1].blob))
    blob.unlink(missing_ok=True)
    if harm == "wrong":
        blob.write_bytes(bytes(len(base[1].blob)))
    assert "layer 2 of 3" in agent.refusal("run", image, "true")
    assert agent.output(task(tmp_path, base, "second"), "cat /task") == "second"


def test_one_layer_on_two_bases_is_stored_for_each(agent, busybox_layer, tmp_path):
    same = apart(entry("link/file", b"found"))
    for name in "ab":
        below = apart(images.directory(name), images.symlink("link", name))
        assert (
            agent.output(oci_image(tmp_path / name, [busybox_layer, below, same]), f"cat /{name}/*")
            == "found"
        )


@pytest.mark.parametrize("has_erofs", [True, False])
def test_a_layer_stays_while_anything_needs_it_and_sizes_add_up(new_agent, base, tmp_path, has_erofs):
    agent = once_tested(
        (new_agent(ENABLED) if has_erofs else without_erofs(new_agent, tmp_path, ENABLED)).start()
    )
    a, b, c = (task(tmp_path, base, name) for name in "abc")
    alone = oci_image(tmp_path / "alone", base)
    for image in (a, b, c, alone):
        agent.ok("pull", image)
    listed = agent.images()
    [shared] = {one["sharedBytes"] for one in listed}
    own = sum(one["sizeBytes"] - shared for one in listed)
    assert shared > 8 * MIB and own < MIB and abs(shared + own - on_the_disk(agent)) < MIB // 8
    assert {one["format"] for one in listed} == {"erofs" if has_erofs else "directory"}

    running, committed = agent.detach(a, "sleep 600"), agent.detach(b, "sleep 600")
    agent.shell(committed, "rm /task")
    agent.ok("commit", committed, "kept")
    agent.ok("rm", "-f", committed)
    assert "MiB" not in agent.ok("images", "prune") and len(stored(agent)) == 4
    assert agent.shell(running, "cat /task; wc -c </base") == f"a{8 * MIB}\n"
    agent.ok("rm", "-f", running)
    agent.ok("images", "prune")
    assert [one["sharedBytes"] for one in agent.images()] == [0] and len(stored(agent)) == 3
    assert agent.output("snapshot:kept", "test ! -e /task && wc -c </base", "--rm") == f"{8 * MIB}\n"
    assert agent.cli("check").returncode == 0

    agent.ok("snapshots", "rm", "kept")
    wait_for(lambda: "MiB" in agent.ok("images", "prune"))
    assert not any((agent.state_dir / "images").iterdir())
    wait_for(lambda: not [file for file in footprint(agent.state_dir)["loop devices"] if "/images/" in file])


def test_room_is_made_from_a_base_that_only_unused_images_share(
    new_agent, small_disk, busybox_layer, tmp_path
):
    agent = new_agent(
        'images.keep_free = 0\nsandbox.max_output = "1Mi"', state_dir=small_disk / "state"
    ).start()
    base = [busybox_layer, layer(entry("base", bytes(60 * MIB)))]
    for name in "abc":
        agent.ok("pull", task(tmp_path, base, name))
    agent.ok("pull", busybox := oci_image(tmp_path / "busybox", base[:1]))
    free = agent.status()["capacity"]["freeDiskBytes"]
    hopeless = agent.run(busybox, "true", "--ephemeral-storage", free + 70 * MIB)
    assert "not enough ephemeral storage" in hopeless.stderr and len(agent.images()) == 4
    agent.output(busybox, "true", "--ephemeral-storage", free + 30 * MIB)
    assert [one["names"] for one in agent.images()] == [[busybox]] and on_the_disk(agent) < 5 * MIB


def test_stored_layers_and_copies_of_linked_files_count_against_the_limits(new_agent, base, tmp_path):
    agent = new_agent('[images]\nmax_unpacked_size = "14Mi"\nmax_entries = 600').start()
    assert agent.output(task(tmp_path, base, "fits"), "cat /task") == "fits"
    before = stored(agent)
    for limit, entries in [
        ("max_unpacked_size", [entry("large", bytes(7 * MIB))]),
        ("max_unpacked_size", [hardlink("copy", "base")]),
        ("max_entries", [entry(str(n)) for n in range(500)]),
    ]:
        image = oci_image(tmp_path / "over", [*base, apart(entry("stored first")), layer(*entries)])
        assert f"images.{limit}" in agent.refusal("pull", image) and stored(agent) == before


def test_127_large_layers_run_below_snapshots_and_as_a_mount(agent, busybox, busybox_layer, tmp_path):
    changes = (
        apart(entry(f"n/{n}", b"%d\n" % n), entry(f"n/.wh.{n - 1}" * (n % 2) or "even")) for n in range(125)
    )
    pair = apart(entry("one", b"old"), hardlink("two", "one"))
    image = top = oci_image(tmp_path, [busybox_layer, pair, *changes])
    expected = "".join(f"{n}\n" for n in [*range(1, 124, 2), 124])
    before = stored(agent)
    assert agent.output(busybox, "cat /m/n/* | sort -n; ! touch /m/x", "--mount", f"/m={image}") == expected
    assert 30 < len(stored(agent) - before) < 64

    for generation in range(8):
        sandbox = (
            agent.latest()
            if agent.run(top, f"echo {generation} >>/one", "--keep-files").returncode == 0
            else ""
        )
        top = agent.ok("commit", "--force", sandbox, "deep")
    assert agent.snapshots()[0]["layers"] == 8
    counted = "old" + "".join(f"{n}\n" for n in range(8))
    assert agent.output(top, "cat /two; cat /n/* | sort -n", "--keep-files") == counted + expected
    agent.ok("cp", f"{agent.latest()}:/n/1", tmp_path / "copied")
    assert (tmp_path / "copied").read_text() == "1\n"
    agent.ok("snapshots", "export", "deep", tmp_path / "deep.tar")
    assert (
        agent.output(f"oci-archive:{tmp_path}/deep.tar", "cat /two; cat /n/* | sort -n") == counted + expected
    )

    copy = agent.ok("fork", source := agent.detach(image, COUNTER, "--deny-all"))
    assert_counts_on(agent, copy)
    assert agent.shell(copy, "cat /n/* | sort -n") == expected
    agent.ok("rm", "-f", source, copy)


def test_what_a_killed_import_has_stored_goes_unless_an_image_lists_it(new_agent, base, tmp_path):
    agent, asked, may_answer = new_agent().start(), threading.Event(), threading.Event()
    agent.ok("pull", oci_image(tmp_path / "busybox", [base[0], layer(entry("own"))]))
    before, last = stored(agent), layer(entry("last", b"last"))
    manifest = images.add_manifest(tmp_path, [*base, last])

    def serve(request):
        name = manifest["digest"] if "/manifests/" in request.path else request.path.split("/")[-1]
        if name == images.digest(last.blob):
            asked.set(), may_answer.wait(60)
        registries.reply(request, 200, images.blob_path(tmp_path, name).read_bytes())

    with registries.web_server(FRONT, serve):
        with agent.popen("pull", f"{FRONT}/app"):
            assert asked.wait(60) and stored(agent) > before
            agent.stop(signal.SIGKILL)
        may_answer.set()
        agent.start()
        wait_for(lambda: stored(agent) == before)
        assert len(agent.images()) == 1 and agent.cli("check").returncode == 0
        assert agent.output(f"{FRONT}/app", "cat /last") == "last"


@pytest.mark.parametrize("kills", [3, slow(30)])
def test_the_agent_is_killed_at_seeded_moments_of_pulls_and_removals(new_agent, base, tmp_path, kills):
    agent, chance = new_agent().start(), random.Random(1)
    image = oci_image(tmp_path, [*base, *(apart(entry(f"n/{n}", b"%d" % n)) for n in range(10))])
    for number in range(kills):
        is_pull = number % 3 != 2
        agent.cli("images", *(["rm", image] if is_pull else ["pull", image]))
        with agent.popen("images", "pull" if is_pull else "rm", image):
            time.sleep(chance.uniform(0, 0.6 if is_pull else 0.1))
            agent.stop(signal.SIGKILL)
        assert agent.start().output(image, "cat /n/*; wc -c </base") == f"0123456789{8 * MIB}\n"
    agent.ok("images", "rm", image)
    assert not any((agent.state_dir / "images").iterdir())


def test_an_image_whose_stored_layer_is_lost_is_fetched_again(new_agent, base, tmp_path):
    agent, image = new_agent().start(), task(tmp_path, base, "a")
    agent.ok("pull", image)
    shutil.rmtree(
        min(agent.state_dir.glob("images/*.layer"), key=lambda path: (path / "erofs").stat().st_size)
    )
    assert agent.output(image, "cat /task") == "a"


@pytest.mark.parametrize(("layers", "files"), [(1, 24_700), slow(9, 24_700)])
def test_the_most_entries_that_are_packed_take_bounded_memory(
    new_agent, busybox_layer, tmp_path, layers, files
):
    agent = new_agent().start()
    many = (layer(*(entry(f"{top}/{n // 100}/{n}") for n in range(files))) for top in range(layers))
    image = oci_image(tmp_path, [busybox_layer, *many])
    with sampling(lambda: family_memory(agent.process.pid)) as resident:
        agent.ok("pull", image, timeout=600)
    print(f"{layers * files} files took {max(resident) >> 20} MiB")
    # At rest, the unoptimised agent and egressd take twice what the optimised ones do.
    assert max(resident) - resident[0] < 176 * MIB and agent.images()[0]["format"] == "erofs"


def test_a_layer_on_which_mkfs_erofs_fails_is_kept_as_a_directory(new_agent, base, tmp_path):
    (tmp_path / "mkfs.erofs").write_text(
        f'#!/bin/bash\ntest -e "${{@: -1}}/task" && exit 1\nexec {shutil.which("mkfs.erofs")} "$@"\n'
    )
    (tmp_path / "mkfs.erofs").chmod(0o755)
    agent = new_agent(PATH=f"{tmp_path}:{os.environ['PATH']}").start()
    assert agent.output(task(tmp_path, base, "a"), "cat /task; wc -c </base") == f"a{8 * MIB}\n"
    assert [len(list(agent.state_dir.glob(f"images/*.layer/{kind}"))) for kind in ("erofs", "tree")] == [2, 1]
    assert agent.images()[0]["format"] == "directory" and "mkfs.erofs failed" in agent.log.read_text()


@pytest.mark.slow
def test_a_rollback_imports_an_image_again_and_both_copies_are_one_entry(
    new_agent, base, monkeypatch, tmp_path
):
    agent, image = new_agent().start(), task(tmp_path, base, "a")
    sandbox = agent.detach(image, "sleep 600")
    agent.stop()
    with monkeypatch.context() as patch:
        patch.setattr("support.agent.BINARY", ASSETS / "released/holdfast")
        assert agent.start().images() == []
        agent.ok("images", "pull", image)
        agent.stop()
    [both] = agent.start().images()
    assert both["sandboxes"] == [sandbox] and both["sizeBytes"] > 16 * MIB
    assert agent.shell(sandbox, "cat /task") == agent.output(image, "cat /task") == "a"
    agent.ok("rm", "-f", sandbox)
    agent.ok("images", "rm", image)
    assert not any((agent.state_dir / "images").iterdir())
