"""Two agents under the shipped base, against a real API server and scheduler."""

import json
import os
import re
import shlex
import signal
import time

import pytest

from support.agent import Agent, holdfast, runsc_wrapper
from support.kubernetes import Kubernetes, kustomized
from support.system import HAS_CGROUP_V2, wait_for
from vm import REPO

pytestmark = pytest.mark.from_conda_forge("kubernetes")

BASE, PREFIX = REPO / "deploy/kubernetes", "sandbox.holdfast.example/"
INDEX = "batch.kubernetes.io/job-completion-index"
STRICT = "STRICT_EGRESS_ENFORCEMENT"
# A runsc that puts its sandboxes on the host's network.
LEAK = """[[ $* =~ --bundle\\ ([^ ]+) ]] && sed -i -E 's|,?\\{"type":"network"[^}]*\\},?||' ${BASH_REMATCH[1]}/config.json
set -- "${@/--network=sandbox/--network=host}"
"""


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    cluster = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    try:
        cluster.start()
        for name in ("n1", "n2"):
            cluster.add_node(name)
        applied = cluster.attempt("apply", "-k", BASE)
        assert (applied.returncode, applied.stderr) == (0, "")
        cluster.loaders = {name: cluster.loader_credentials(name) for name in ("n1", "n2")}
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def agents(kube, tmp_path_factory, outside):
    """New ones, on Nodes that show no trace of the last. Only n1 has proven strict egress."""
    made, bare = {}, json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
    kube.kubectl("delete", "--raw=/api/v1/namespaces/default/events")
    for name, fault in [("n1", ""), ("n2", LEAK)]:
        kube.kubectl("patch", "node", name, "--subresource=status", "--type=merge", "-p", bare)
        home = tmp_path_factory.mktemp(name)
        made[name] = Agent(
            home,
            f'runsc = "{runsc_wrapper(home / "runsc", fault)}"\nrequired_capabilities = ["{STRICT}"]',
            HOLDFAST_KUBERNETES_KUBECONFIG=kube.loaders[name],
            HOLDFAST_KUBERNETES_NODE_NAME=name,
            HOLDFAST_KUBERNETES_HEARTBEAT="1h" if name == "n1" else "3s",
        ).start()
    try:
        await_label(kube, made["n1"], "strict-egress")
        wait_for(lambda: "storage-limit" in labels(kube, "n2"))
        wait_for(lambda: events(kube, "n1", "StrictEgress") and events(kube, "n1", "Ready"))
        yield made
    finally:
        for agent in made.values():
            agent.close()


def labels(kube, node):
    found = kube.get("node", node)["metadata"]["labels"]
    return {name.removeprefix(PREFIX) for name in found if name.startswith(PREFIX)}


def condition(kube, node, name):
    found = kube.get("node", node)["status"]["conditions"]
    return next((one for one in found if one["type"] == f"HoldfastSandbox{name}"), {})


def events(kube, node, name):
    found = kube.get("events", f"--field-selector=involvedObject.name={node}")["items"]
    own = [one for one in found if one["reason"].startswith(f"HoldfastSandbox{name}")]
    return [one["reason"].split(name)[1] for one in sorted(own, key=lambda one: one["metadata"]["name"])]


def await_label(kube, agent, name, is_there=True):
    wait_for(lambda: (name in labels(kube, "n1")) == is_there, 90, lambda: agent.cli("status").stdout)


def ask_for_strict_egress(kube, name):
    spec = {
        "nodeSelector": {f"{PREFIX}strict-egress": "true"},
        "containers": [{"name": "c", "image": "example.com/c"}],
    }
    kube.kubectl(
        "create",
        "-f-",
        document={"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec},
    )


def placement(kube, *selectors):
    """The pod's node, or why the scheduler has given it none."""

    def decided():
        found = kube.get("pods", *selectors)
        for pod in found.get("items", [found]):
            for one in pod["status"].get("conditions", []):
                return pod["spec"].get("nodeName") or f"{pod['status']['phase']}: {one['reason']}"

    return wait_for(decided, 60)


def test_a_pod_is_bound_to_the_node_that_proved_strict_egress(kube, agents):
    assert {"ready", "network", "dns-policy", "storage-limit", "erofs"} <= labels(kube, "n1")
    assert ("memory-limit" in labels(kube, "n1")) == HAS_CGROUP_V2
    assert not {"ready", "strict-egress"} & labels(kube, "n2")
    failed = condition(kube, "n2", "StrictEgress")
    assert (failed["status"], failed["reason"]) == ("False", "DependencyUnavailable")
    for number in range(4):
        ask_for_strict_egress(kube, f"first-{number}")
        assert placement(kube, f"first-{number}") == "n1"
    wait_for(lambda: events(kube, "n1", "StrictEgress") == ["Proven"])
    assert "labels written" in agents["n1"].cli("status").stdout
    assert agents["n1"].metrics()["holdfast_kubernetes_connected"] == 1


def test_the_sample_job_waits_for_all_that_it_asks_for(kube, agents):
    def placements():
        return [placement(kube, "-n", "holdfast", "-l", f"{INDEX}={index}") for index in (0, 1)]

    kube.kubectl("label", "--overwrite", "node", "n1", f"{PREFIX}memory-limit=true")
    # One node has the labels and no slots, and the other has slots and lacks the labels.
    kube.offer_slots("n2", 2)
    kube.kubectl("apply", "-k", BASE / "sample")
    assert placements() == ["Pending: Unschedulable"] * 2
    kube.offer_slots("n1", 1)
    wait_for(lambda: sorted(placements()) == ["Pending: Unschedulable", "n1"], 60)


def test_the_sample_passes_the_restricted_level(kube):
    [job] = kustomized(BASE / "sample")
    pod = job["spec"]["template"]["spec"]
    kube.kubectl("create", "namespace", "restricted")
    kube.kubectl("label", "namespace", "restricted", "pod-security.kubernetes.io/enforce=restricted")
    wait_for(lambda: kube.get("serviceaccounts", "-n", "restricted")["items"])
    assert kube.refusal_of_pod("restricted", pod) == ""
    mount = {"volumes": [{"name": "agent", "hostPath": {"path": "/run/holdfast"}}]}
    assert "violates PodSecurity" in kube.refusal_of_pod("restricted", pod | mount)


def test_a_critical_pod_is_admitted_only_beside_the_bases_quota(kube):
    pod = {
        "priorityClassName": "system-node-critical",
        "containers": [{"name": "c", "image": "example.com/c"}],
    }
    assert kube.refusal_of_pod("holdfast", pod) == ""
    assert "insufficient quota to match these scopes" in kube.refusal_of_pod("default", pod)


def test_it_writes_only_on_a_change_or_a_heartbeat_which_removes_a_forged_label(kube, agents, busybox):
    # Each sends its Events before its next heartbeat.
    for _ in range(2):
        last = condition(kube, "n2", "StrictEgress")
        wait_for(lambda last=last: condition(kube, "n2", "StrictEgress") != last)
    before, beat = len(kube.agents_requests()), condition(kube, "n2", "StrictEgress")
    kube.kubectl("label", "node", "n2", f"{PREFIX}strict-egress=true")
    agents["n1"].output(busybox, "true")
    time.sleep(12)
    assert "strict-egress" not in labels(kube, "n2")
    requests = kube.agents_requests()[before:]
    assert set(requests) == {("n2", verb, "/api/v1/nodes/n2/status", 200) for verb in ("get", "patch")}
    now = condition(kube, "n2", "StrictEgress")
    assert (
        now["lastHeartbeatTime"] > beat["lastHeartbeatTime"]
        and now["lastTransitionTime"] == beat["lastTransitionTime"]
    )


def test_the_manuals_query_shows_a_heartbeat(kube, agents):
    manual = (BASE / "../../docs/kubernetes.md").read_text().splitlines()
    [query] = [shlex.split(line)[1:] for line in manual if "HEARTBEAT:" in line]
    # No node is ready on a host with no cgroup v2.
    listed = kube.kubectl(*[word.replace("/ready", "/strict-egress") for word in query])
    assert re.fullmatch(r"NODE +HEARTBEAT\nn1 +\d{4}-\S+Z\n", listed)


def test_a_pod_stays_pending_once_the_proof_is_withdrawn(kube, agents):
    agent = agents["n1"]
    runsc_wrapper(agent.config.with_name("runsc"), LEAK)
    agent.wait_for_reason(STRICT, "DEPENDENCY_UNAVAILABLE")
    withdrawn = time.monotonic()
    await_label(kube, agent, "strict-egress", False)
    assert time.monotonic() - withdrawn < 5
    ask_for_strict_egress(kube, "second")
    agent.wait_for_reason("EGRESSD_STRICT_EGRESS_SELF_TEST", "PROBE_FAILED")
    assert placement(kube, "second") == "Pending: Unschedulable"
    runsc_wrapper(agent.config.with_name("runsc"), "")
    wait_for(lambda: placement(kube, "second") == "n1", 120)
    wait_for(lambda: events(kube, "n1", "StrictEgress") == ["Proven", "Unproven", "Proven"])


@pytest.mark.parametrize(
    ("node", "patch", "words"),
    [
        ("n2", {"metadata": {"labels": {f"{PREFIX}erofs": None}}}, None),
        ("n1", {"metadata": {"labels": {f"{PREFIX}erofs": None}}}, "only to the Node that its pod is on"),
        ("n2", {"metadata": {"labels": {"role": "secrets"}}}, "only its own labels"),
        ("n2", {"metadata": {"labels": {"kubernetes.io/os": None}}}, "only its own labels"),
        ("n2", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}, "only its own conditions"),
        ("n2", {"status": {"allocatable": {"cpu": "99"}}}, "nothing but labels and conditions"),
        ("n2", {"metadata": {"annotations": {"a": "b"}}}, "nothing but labels and conditions"),
    ],
)
def test_its_credentials_reach_no_further(kube, node, patch, words):
    def attempt(node, patch, *flags):
        return kube.attempt(
            "patch", "node", node, "--subresource=status", "-p", json.dumps(patch), *flags, kubeconfig=own
        )

    own = kube.loaders["n2"]
    # An API server takes up a policy a moment after it starts, or is given one.
    wait_for(lambda: "only to the Node" in attempt("n1", {"metadata": {}}, "--dry-run=server").stderr)
    kube.kubectl("label", "--overwrite", "node", node, f"{PREFIX}erofs=true")
    done = attempt(node, patch)
    assert (words in done.stderr) if words else (done.returncode == 0), done.stderr
    assert "Forbidden" in kube.attempt("cordon", node, kubeconfig=own).stderr


def test_an_outage_costs_nothing_locally_and_its_transitions_are_told_afterwards(kube, agents, busybox):
    agent = agents["n1"]
    await_label(kube, agent, "ready")
    running, told = (
        agent.detach(busybox, "sleep 600", "--allow-domain", "api.test"),
        events(kube, "n1", "Ready"),
    )
    for how in (signal.SIGSTOP, signal.SIGKILL):
        kube.server.send_signal(how)
        agent.cli("drain")
        agent.cli("resume")
        began = time.monotonic()
        assert "hello" in agent.output(busybox, "wget -qO- api.test", "--allow-domain", "api.test")
        assert agent.cli("status").returncode == 0 and time.monotonic() - began < 8
        wait_for(lambda: "Node n1 may be STALE" in agent.cli("status").stdout)
    agents["n2"].stop()
    assert agents["n2"].start().status()["kubernetes"]["connected"] is False
    assert (
        agent.sandbox(running)["state"] == "ACTIVE" and agent.metrics()["holdfast_kubernetes_connected"] == 0
    )
    kube.server.wait()
    kube.start_server()
    wait_for(lambda: events(kube, "n1", "Ready") == told + ["Unproven", "Proven"] * 2, 90)
    assert agent.status()["kubernetes"]["connected"] and "ready" in labels(kube, "n1")


def test_no_label_outlives_the_agent(kube, agents):
    agent = agents["n1"]
    assert agent.stop() == 0
    assert labels(kube, "n1") == set() and condition(kube, "n1", "Ready")["reason"] == "AgentStopped"
    assert events(kube, "n1", "StrictEgress")[-1] == "Unproven"
    await_label(kube, agent.start(), "strict-egress")
    agent.stop(signal.SIGKILL)
    # As the unit's ExecStopPost does.
    done = holdfast("withdraw", env=agent.variables | {"SERVICE_RESULT": "signal"})
    assert (done.returncode, done.stderr, labels(kube, "n1")) == (0, "", set())
    assert not [one for one in kube.agents_requests() if "/nodes/" in one[2] and f"/{one[0]}/" not in one[2]]


@pytest.mark.parametrize(
    ("override", "image"),
    [
        ({"newName": "example.com/mine", "newTag": "2"}, "example.com/mine:2"),
        ({"digest": "sha256:" + "a" * 64}, "registry.example.com/holdfast@sha256:" + "a" * 64),
    ],
)
def test_an_overlay_overrides_the_image(kube, tmp_path, override, image):
    overlay = {
        "resources": [os.path.relpath(BASE, tmp_path)],
        "images": [{"name": "registry.example.com/holdfast"} | override],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    assert f"image: {image}\n" in kube.kubectl("apply", "-k", tmp_path, "--dry-run=server", "-o", "yaml")


def test_the_manuals_overlay_keeps_the_loader_to_its_own_nodes(kube, tmp_path):
    overlay = (
        (REPO / "docs/kubernetes.md").read_text().split("# my-overlay/kustomization.yaml")[1].split("```")[0]
    )
    (tmp_path / "kustomization.yaml").write_text(
        overlay.replace("../deploy/kubernetes", os.path.relpath(BASE, tmp_path))
    )
    applied = json.loads(kube.kubectl("apply", "-k", tmp_path, "--dry-run=server", "-o", "json"))
    [pod] = [one["spec"]["template"]["spec"] for one in applied["items"] if one["kind"] == "DaemonSet"]
    assert pod["nodeSelector"] == {"kubernetes.io/os": "linux", "example.com/pool": "sandboxes"}
    assert [one["key"] for one in pod["tolerations"]] == ["example.com/pool"]
