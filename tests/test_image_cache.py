"""Listing and removing images, and collecting them when the disk fills."""

import os
import time

from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.environment.v1.environment_pb2_grpc import EnvironmentControlStub

from support.images import entry, layer, oci_image
from support.system import footprint, wait_for


def sized(tmp_path, busybox_layer, name, mebibytes):
    return oci_image(tmp_path / name, [busybox_layer, layer(entry(name, name.encode() * (mebibytes << 20)))])


def names(agent):
    return [name[-1] for image in agent.images() for name in image["names"]]


def mounted_layers(agent):
    return [line for line in footprint(agent.state_dir)["mounts"] if "/images/" in line.split()[1]]


def test_list_remove_and_prune_spare_what_is_in_use(new_agent, tmp_path, busybox_layer):
    agent = new_agent().start()
    a, b, c, d = (sized(tmp_path, busybox_layer, name, 1) for name in "abcd")
    sandbox = agent.detach(a, "sleep 600")
    with agent.channel() as channel:
        request = environments.CreateEnvironmentRequest(spec={"image": {"ref": b}})
        environment = EnvironmentControlStub(channel).CreateEnvironment(request).environment.id
    agent.output(c, "true")
    assert agent.cli("images", "pull", "oci:d", cwd=tmp_path).stdout.startswith("sha256:")
    listed = agent.images()
    assert [(one["names"], one["sandboxes"], one["environments"]) for one in listed] == [
        ([d], [], []),
        ([c], [], []),
        ([b], [], [environment]),
        ([a], [sandbox], []),
    ]
    assert (
        all(2 << 20 < one["sizeBytes"] < 5 << 20 for one in listed)
        and "1 running" in agent.cli("images").stdout
    )

    mounted = mounted_layers(agent)
    done = agent.cli("images", "rm", a, b, "absent", "", listed[1]["id"][:8])
    assert done.returncode == 1 and done.stdout.startswith(f"removed {listed[1]['id'][:12]}")
    assert all(
        words in done.stderr
        for words in (f"{sandbox} runs on it", f"{environment} holds it", 'no image "absent"')
    )
    assert len(mounted_layers(agent)) == len(mounted) - 1
    assert agent.cli("images", "prune").returncode == 0 and names(agent) == ["b", "a"]
    assert agent.cli("images", "rm", "--force", a, b).returncode == 1 and names(agent) == ["a"]
    assert agent.output(c, "wc -c </c") == f"{1 << 20}\n"
    assert agent.ok("images", "rm", agent.ok("images", "pull", c)).startswith(
        f"removed {listed[1]['id'][:12]}"
    )


def test_the_least_recently_used_go_for_an_import_and_for_a_sandbox(
    new_agent, small_disk, tmp_path, busybox_layer
):
    agent = new_agent(
        'images.keep_free = 0\nsandbox.max_output = "1Mi"', state_dir=small_disk / "state"
    ).start()
    a, b, c, d = (sized(tmp_path, busybox_layer, name, 40) for name in "abcd")
    running = agent.detach(a, "trap 'wc -c </a; exit' TERM; sleep 600 & wait", "--read-only")
    for image in (b, c, b):
        agent.output(image, "true", "--read-only")
    assert names(agent) == ["b", "c", "a"]
    agent.output(d, "true", "--read-only")
    assert names(agent) == ["d", "b", "a"]

    hopeless = agent.run(a, "true", "--ephemeral-storage", "190Mi")
    assert "not enough ephemeral storage" in hopeless.stderr and len(names(agent)) == 3
    wanted = agent.status()["capacity"]["freeDiskBytes"] + (20 << 20)
    agent.output(a, "true", "--ephemeral-storage", wanted)
    assert names(agent) == ["a", "d"]
    assert (
        "has no room for twice that"
        in agent.run(sized(tmp_path, busybox_layer, "e", 150), "true", "--read-only").stderr
    )
    agent.cli("stop", running)
    assert agent.cli("logs", running).stdout == f"{40 << 20}\n"


def test_idle_images_go_when_something_else_fills_the_disk(new_agent, small_disk, tmp_path, busybox_layer):
    agent = new_agent(
        'images.keep_free = "100Mi"\nsandbox.max_output = "1Mi"', state_dir=small_disk / "state"
    ).start()
    for name in "abc":
        agent.output(sized(tmp_path, busybox_layer, name, 20), "true", "--read-only")
    for hours, image in enumerate(agent.images()):
        os.utime(agent.state_dir / "images" / f"{image['id']}.erofs-stack", (time.time() - 3600 * hours,) * 2)
    time.sleep(6)
    assert names(agent) == ["c", "b", "a"]
    with (small_disk / "theirs").open("wb") as theirs:
        os.posix_fallocate(theirs.fileno(), 0, 140 << 20)
    wait_for(lambda: names(agent) == ["c"], 15)
    time.sleep(6)
    assert names(agent) == ["c"] and agent.metrics()["holdfast_images_collected_total"] == 2
