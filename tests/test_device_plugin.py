"""The device plugin, against a stand-in for the kubelet."""

import json
import os
import shutil
import signal
import subprocess

import grpc
import pytest

from support import snapshots
from support.agent import BINARY, runsc_wrapper
from support.stand_in_kubelet import Kubelet
from support.system import processes_mentioning, sh, wait_for

BOX = "template:box"
NO_MEMORY = 'kubernetes.slot_memory = "off"\ncapacity.max_sandboxes = 6\n'


@pytest.fixture
def kubelet():
    made = Kubelet().start()
    yield made
    made.stop()


@pytest.fixture
def new_node(new_agent, kubelet, busybox, tmp_path):
    def make(config=NO_MEMORY):
        own = f'templates.box.image = "{busybox}"\nsecrets.key_file = "{tmp_path}/key"\n'
        agent = new_agent(kubelet.settings + own + config).start()
        wait_for(kubelet.healthy, describe=agent.log.read_text)
        return agent

    return make


def sleeper(pod, *flags):
    return pod.ok("run", "-d", *flags, BOX, "sleep", "600")


def has_ended(node, sandbox):
    return node.sandbox(sandbox)["state"] == "STOPPED" and not processes_mentioning(
        node.state_dir / "sandboxes" / sandbox
    )


def test_a_pod_that_is_not_root_runs_its_own_sandboxes_and_they_end_with_it(new_node, kubelet, busybox):
    node = snapshots.once_tested(new_node(NO_MEMORY + snapshots.ENABLED))
    first, second = kubelet.admit("first", 2), kubelet.admit("second")
    shutil.copy(BINARY, "/run/client")
    as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups /run/client"
    mount = f"mkdir -p /run/holdfast; mount --bind -o ro {first.dir} /run/holdfast"
    fetch = f"run --allow-domain api.test {BOX} wget -qO- api.test"
    assert sh(f"unshare --mount sh -ec '{mount}; {as_nobody} {fetch}'") == "hello api.test/\n"
    # On the host, no such user can reach the socket.
    assert "permission denied" in sh(f"HOLDFAST_SOCKET={first.socket} {as_nobody} ps 2>&1 || :")
    os.unlink("/run/client")

    hers, his = [sleeper(first), sleeper(first)], sleeper(second)
    assert "quota is 2 sandboxes" in first.refusal("run", BOX, "true")
    assert (set(first.ok("ps", "-q").split()), second.ok("ps", "-qa")) == (set(hers), his)
    assert "there is no sandbox" in second.refusal("exec", hers[0], "true")
    assert "local socket only" in second.refusal("pull", busybox)
    assert "whole node" in second.refusal("drain")
    for pod, sandbox in [(first, hers[0]), (second, his)]:
        pod.ok("commit", sandbox, "base")
        pod.ok("secrets", "create", "PATH")

    def pods():
        return {one["pod"]: one for one in node.status()["devicePlugin"]["pods"]}

    wait_for(lambda: pods().keys() == {"jobs/first", "jobs/second"})
    assert (pods()["jobs/first"]["owner"], pods()["jobs/first"]["slots"]) == (
        node.sandbox(hers[0])["owner"],
        2,
    )
    assert (
        "6 of 6 slots of holdfast.example/sandbox are healthy, and pods hold 3" in node.cli("status").stdout
    )

    watcher = subprocess.Popen(
        [BINARY, "egress", "log", "-f"],
        env={"HOLDFAST_SOCKET": str(first.socket)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert watcher.stdout.readline()
    del kubelet.pods["first"]
    wait_for(lambda: all(has_ended(node, one) for one in hers))
    watcher.communicate(timeout=10)
    owner = pods()["jobs/second"]["owner"]
    wait_for(lambda: [one["name"] for one in node.snapshots()] == [f"base@{owner}"])
    assert len(json.loads(node.ok("secrets", "--json"))) == 1 and not first.dir.exists()
    assert second.ok("exec", his, "echo", "well") == "well" and node.egress_log()


def test_slots_follow_the_proofs_a_drain_and_the_memory_that_others_take(
    new_node, kubelet, busybox, tmp_path
):
    runsc = runsc_wrapper(tmp_path / "runsc", "")
    node = new_node(
        f'runsc = "{runsc}"\nkubernetes.slot_memory = "256Mi"\nsandbox.default_ephemeral_storage = "8Mi"'
    )
    count = node.status()["capacity"]["allocatable"]["memoryBytes"] // (256 << 20)
    assert len(kubelet.healthy()) == len(kubelet.devices) == min(count, node.status()["capacity"]["slots"])
    count = len(kubelet.devices)

    def comes_to(healthy):
        wait_for(lambda: len(kubelet.healthy()) == healthy, 40, lambda: str(kubelet.devices))
        assert len(kubelet.devices) == count

    pod = kubelet.admit("last", slots=kubelet.healthy()[-1:])
    assert "has 256 MiB left of its quota" in pod.refusal("run", "--memory", "257Mi", BOX, "true")
    others = [node.detach(busybox, "sleep 600") for _ in range(2)]
    comes_to(count - 2)
    assert pod.slots[0] in kubelet.healthy()
    node.ok("stop", "-t", "0", *others)
    comes_to(count)
    node.ok("drain")
    comes_to(0)
    node.ok("resume")
    comes_to(count)
    runsc.unlink()
    comes_to(0)
    runsc_wrapper(runsc, "")
    comes_to(count)


def test_a_pods_run_and_socket_outlast_restarts_of_the_agent_and_of_the_kubelet(new_node, kubelet):
    node, pod = new_node(), kubelet.admit("rollout")
    script = "n=0; until test -e /done; do n=$((n + 1)); echo $n; sleep 0.1; done; exit 7"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": pod.variables}
    run = subprocess.Popen([BINARY, "run", "--rm", "--name", "job", BOX, "sh", "-c", script], **options)
    assert run.stdout.readline() == "1\n"
    inode = pod.dir.stat().st_ino
    for how in (signal.SIGTERM, signal.SIGKILL):
        node.stop(how)
        wait_for(lambda: not kubelet.devices)
        early = subprocess.Popen([BINARY, "exec", "job", "echo", "there"], **options)
        node.start()
        assert early.communicate(timeout=60)[0] == "there\n"
        wait_for(kubelet.healthy)
    kubelet.stop()
    wait_for(lambda: not node.status()["devicePlugin"]["registered"])
    assert "the kubelet is NOT watching" in node.cli("status").stdout
    assert [node.metrics()[f"holdfast_device_plugin_{name}"] for name in ("registered", "healthy_slots")] == [
        0,
        6,
    ]
    kubelet.start()
    wait_for(lambda: kubelet.healthy() and node.status()["devicePlugin"]["registered"])
    assert pod.dir.stat().st_ino == inode and kubelet.admit("next").ok("run", BOX, "echo", "new") == "new"
    pod.cli("exec", "job", "touch", "/done")
    counted = run.stdout.read().split()
    assert (run.wait(60), counted) == (7, [str(n) for n in range(2, len(counted) + 2)]), run.stderr.read()

    node.stop()
    assert [path.name for path in kubelet.home.glob("device-plugins/*")] == ["kubelet.sock"]
    pod.env["HOLDFAST_WAIT_FOR_AGENT"] = "1s"
    assert "the agent is not running" in pod.refusal("ps")


def test_a_kubelet_that_has_forgotten_a_pod_for_now_costs_it_nothing(new_node, kubelet):
    node, pod = new_node(), kubelet.admit("forgotten")
    sandbox = sleeper(pod)
    kubelet.after_two_lists()
    kubelet.stop()
    kubelet.knows_its_pods = False
    kubelet.start(is_settled=False)
    kubelet.after_two_lists()
    assert pod.ok("exec", sandbox, "echo", "alive") == "alive"

    script = f"mount --bind {pod.dir} /mnt; echo mounted; exec cat"
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-ec", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as container:
        assert container.stdout.readline() == b"mounted\n"
        kubelet.settle()
        kubelet.after_two_lists()
        assert pod.ok("exec", sandbox, "echo", "alive") == "alive"
    wait_for(lambda: has_ended(node, sandbox))


def test_a_pod_has_ended_once_its_slot_is_anothers_or_while_the_agent_was_down(new_node, kubelet):
    node, old = new_node(), kubelet.admit("same-name")
    sandbox = sleeper(old)
    new = kubelet.admit("same-name", slots=old.slots)
    assert has_ended(node, sandbox) and new.ok("ps", "-qa") == "" and not old.socket.exists()
    with pytest.raises(grpc.RpcError, match="slots that holdfast has offered"):
        kubelet.admit("odd", slots=["../elsewhere"])

    sandbox = sleeper(new)
    kubelet.after_two_lists()
    node.stop(signal.SIGKILL)
    kubelet.pods.clear()
    node.start()
    wait_for(lambda: has_ended(node, sandbox))
    assert node.status()["devicePlugin"]["pods"] == [] and not list((node.state_dir / "pods").iterdir())


def test_pods_get_the_widest_policy_and_a_slots_storage(new_node, new_agent, kubelet, tmp_path):
    policy = tmp_path / "pods.toml"
    settings = f'{NO_MEMORY}kubernetes.widest_policy_file = "{policy}"\nkubernetes.slot_storage = "16Mi"'
    broken = new_agent(kubelet.settings + settings)
    assert "kubernetes.widest_policy_file" in broken.refusal("serve", "--config", broken.config)
    policy.write_text('allowed_domains = ["api.test"]')
    node, pod = new_node(settings), kubelet.admit("bounded")
    assert pod.ok("run", BOX, "sh", "-c", "wget -qO- other.test; wget -qO- api.test") == "hello api.test/"
    assert {(one["name"], one["verdict"]) for one in node.egress_log()} == {
        ("other.test", "deny"),
        ("api.test", "allow"),
    }
    assert "widest one, which is: api.test" in pod.refusal("run", "--allow-domain", "other.test", BOX, "true")
    assert "its quota of 16 MiB" in pod.refusal("run", "--ephemeral-storage", "17Mi", BOX, "true")


def test_without_a_kubelet_the_agent_works_and_says_what_is_missing(new_agent, agent, kubelet, busybox):
    node = new_agent(kubelet.settings.replace(str(kubelet.home), "/run/absent")).start()
    assert "kubernetes.kubelet_dir" in wait_for(lambda: node.status()["devicePlugin"]["error"])
    assert node.output(busybox, "echo ran") == "ran\n" and agent.status()["devicePlugin"] is None
