"""The chart, the loader and the device plugin under a real kubelet and containerd, in an emulated guest."""

import gzip
import json
import shutil

import pytest
import yaml

from support import images, registries
from support.agent import BINARY, RUNSC
from support.kubelet import NODE, REGISTRY, SERVER, OneNodeCluster
from support.system import sh
from vm import REPO, Vm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.from_conda_forge("vm-node")]

MANUAL = (REPO / "docs/kubernetes.md").read_text()
IMAGE, RESOURCE = "registry.example.com/platform/holdfast", "holdfast.example/sandbox"
SLOT_BYTES, USER = 512 << 20, 65532
PODS = "/api/v1/namespaces/clients/pods"
SETTINGS = {
    "HOLDFAST_CAPACITY_MEMORY_RESERVE": "1536Mi",
    "HOLDFAST_IMAGES_MIRRORS": f"docker.io={REGISTRY}",
    "HOLDFAST_KUBERNETES_WIDEST_POLICY": 'allowed_domains = ["api.test"]',
    "HOLDFAST_LOADER_TIMEOUT": "10m",
    "HOLDFAST_NETWORK_UPSTREAM_DNS": "198.51.100.10",
}
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": USER,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# It ends when it is told to, so a test decides how long it lives.
UNTIL_TOLD = "echo started; until [ -e /tmp/end ]; do sleep 3; done; echo ended"


def from_the_manual(words):
    """The block of code that has these words."""
    [block] = [block for block in MANUAL.split("```")[1::2] if words in block]
    return block.split("\n", 1)[1]


def publish_images(home):
    """Two releases, a client that has a shell beside the first, a pod's pause container and a sandbox's image."""
    busybox = images.busybox_layer()
    sh(f"strip -o {home}/holdfast {BINARY}")
    with registries.registry(home, REGISTRY):
        for version in ("0.1.0", "next"):
            sh(f"VERSION={version} RUNSC={RUNSC} {REPO}/scripts/build-image {home}/holdfast {home}")
            registries.copy(f"{home}/oci:{version}", f"docker://{REGISTRY}/platform/holdfast:{version}")
        (home / "shell.tar").write_bytes(gzip.decompress(busybox.blob))
        sh(f"umoci raw add-layer --image {home}/oci:0.1.0 --tag client {home}/shell.tar")
        registries.copy(f"{home}/oci:client", f"docker://{REGISTRY}/client")
        images.oci_image(home / "busybox", [busybox], Cmd=["sleep", "1000000"], Env=["PATH=/bin"])
        for name in ("pause", "library/busybox"):
            registries.copy(f"{home}/busybox:latest", f"docker://{REGISTRY}/{name}")
    return home / "store"


def write_the_manuals_files(share):
    """They differ only by the guest's settings, and by the test host's name in the place of example.com."""
    shutil.copytree(REPO / "deploy", share / "deploy")
    values = yaml.safe_load(from_the_manual("# my-values.yaml"))
    (share / "my-values.yaml").write_text(json.dumps(values | {"settings": SETTINGS}))
    overlay = yaml.safe_load(from_the_manual("# my-overlay/"))
    overlay["configMapGenerator"][0]["literals"] = [f"{name}={value}" for name, value in SETTINGS.items()]
    for name, text in [
        ("my-overlay", json.dumps(overlay)),
        ("my-rollouts", from_the_manual("# my-rollouts/")),
    ]:
        (share / name).mkdir()
        (share / name / "kustomization.yaml").write_text(text)
    job = share / "deploy/kubernetes/sample/job.yaml"
    job.write_text(
        job.read_text().replace("=example.com", "=api.test").replace("//example.com/", "//api.test/allowed")
    )


@pytest.fixture(scope="module")
def bare(tmp_path_factory, authority):
    store = publish_images(tmp_path_factory.mktemp("images"))
    # The guest's clock falls behind the host's, so a certificate that was made later would not be valid yet.
    server_pair = authority.issue("server", f"IP:{SERVER}")
    with Vm(BINARY, guest="vm-node", memory_mib=4096) as vm:
        write_the_manuals_files(vm.share)
        cluster = OneNodeCluster(vm, authority, server_pair, store).start()
        cluster.run(f"""
            kubectl label node {NODE} example.com/pool=sandboxes
            kubectl create namespace clients
            kubectl label namespace clients pod-security.kubernetes.io/enforce=restricted
        """)
        yield cluster


@pytest.fixture
def cluster(bare):
    """With the chart installed, no pods of an earlier test, and every slot healthy."""
    if not is_installed(bare):
        follow_the_manual(bare, "helm install")
    bare.wait_for(lambda: healthy_slots(bare) == all_slots(bare))
    yield bare
    bare.call("DELETE", PODS)
    bare.wait_for(lambda: not bare.get(PODS)["items"])


def follow_the_manual(cluster, words):
    return cluster.run(f"cd /share\n{from_the_manual(words)}")


def is_installed(cluster):
    return bool(cluster.get("/apis/apps/v1/daemonsets")["items"])


def on_the_node(cluster, command):
    return json.loads(cluster.attempt(f"holdfast {command} --json").stdout)


def running(cluster):
    return {one["id"] for one in on_the_node(cluster, "ps")}


def node(cluster):
    return cluster.get(f"/api/v1/nodes/{NODE}")


def labels(cluster):
    return {name for name in node(cluster)["metadata"]["labels"] if "holdfast" in name}


def healthy_slots(cluster):
    return int(node(cluster)["status"]["allocatable"].get(RESOURCE, 0))


def all_slots(cluster):
    kibibytes = int(cluster.run("grep MemTotal /proc/meminfo").split()[1])
    return ((kibibytes << 10) - (1536 << 20)) // SLOT_BYTES


class Pod:
    """A client at the restricted level. It selects no label, so only the slots decide where it may run."""

    def __init__(self, cluster, name, slots=1, command=("/bin/sleep", "1000000")):
        self.cluster, self.name, self.path = cluster, name, f"{PODS}/{name}"
        container = {
            "name": "client",
            "image": "registry.example.com/client",
            "imagePullPolicy": "IfNotPresent",
            "command": command,
            "securityContext": RESTRICTED,
            "resources": {"limits": {RESOURCE: slots} if slots else {}},
        }
        spec = {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
        cluster.call("POST", PODS, {"metadata": {"name": name}, "spec": spec})

    def status(self):
        return self.cluster.get(self.path)["status"]

    def await_phase(self, phase="Running"):
        self.cluster.wait_for(lambda: self.status()["phase"] in (phase, "Succeeded", "Failed"))
        assert self.status()["phase"] == phase, (self.status(), self.log())
        return self

    def assert_waits_for_slots(self):
        [scheduled, *_] = self.cluster.wait_for(lambda: self.status().get("conditions"))
        assert f"Insufficient {RESOURCE}" in scheduled.get("message", ""), scheduled
        assert self.status()["phase"] == "Pending"

    def log(self):
        return self.cluster.call("GET", f"{self.path}/log")

    def attempt(self, arguments):
        return self.cluster.attempt(f"kubectl exec -n clients {self.name} -- holdfast {arguments}")

    def holdfast(self, arguments):
        done = self.attempt(arguments)
        assert done.returncode == 0, done.stderr + self.cluster.describe()
        return done.stdout

    def start_sandbox(self, flags=""):
        return self.holdfast(f"run -d {flags} busybox").strip()

    def sandboxes(self):
        return {one["id"] for one in json.loads(self.holdfast("ps --all --json"))}

    def delete(self):
        self.cluster.call("DELETE", self.path)


def test_helm_install_brings_the_agent_up_through_the_loader(cluster):
    status = on_the_node(cluster, "status")
    assert status["runsc"]["path"].startswith("/opt/holdfast/releases/")
    assert status["devicePlugin"]["registered"] and status["devicePlugin"]["slots"] == all_slots(cluster) > 2
    assert {f"sandbox.holdfast.example/{name}" for name in ("ready", "memory-limit")} <= labels(cluster)
    query = from_the_manual("helm install").splitlines()[-1]
    assert cluster.run(query).split() == ["NODE", "SLOTS", NODE, str(all_slots(cluster))]


def test_the_samples_pods_run_sandboxes_as_a_user_who_is_not_root(cluster):
    create, *rest = from_the_manual("kubectl apply -k my-rollouts").splitlines()
    restrict = "kubectl label namespace rollouts pod-security.kubernetes.io/enforce=restricted"
    printed = cluster.run("\n".join(["cd /share; : >/requests", create, restrict, *rest]))
    assert all(f"rollout {index} fetched 8 bytes\n" in printed for index in range(4)), printed
    assert cluster.run("grep -c url:/allowed /requests") == "4\n"
    pods = cluster.get("/api/v1/namespaces/rollouts/pods")["items"]
    assert [one["spec"]["containers"][0]["securityContext"]["runAsUser"] for one in pods] == [USER] * 4
    cluster.run("kubectl delete -k /share/my-rollouts")


def test_a_root_pod_that_mounts_the_nodes_socket_needs_no_slot(cluster):
    container = {
        "name": "client",
        "image": f"{IMAGE}:0.1.0",
        "args": [
            "run",
            "--memory=256Mi",
            "--allow-domain=api.test",
            "busybox",
            "--",
            "wget",
            "-qO-",
            "api.test/allowed",
        ],
        "securityContext": {"runAsUser": 0, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "agent", "mountPath": "/run/holdfast", "readOnly": True}],
    }
    volumes = [{"name": "agent", "hostPath": {"path": "/run/holdfast"}}]
    spec = {"containers": [container], "volumes": volumes, "restartPolicy": "Never"}
    pods = "/api/v1/namespaces/default/pods"
    cluster.call("POST", pods, {"metadata": {"name": "root"}, "spec": spec})
    cluster.wait_for(lambda: cluster.get(f"{pods}/root")["status"]["phase"] in ("Succeeded", "Failed"))
    assert cluster.call("GET", f"{pods}/root/log") == "allowed\n"


def test_a_pod_has_only_its_own_sandboxes_and_they_end_with_it(cluster):
    first, second, slotless = Pod(cluster, "first"), Pod(cluster, "second", 2), Pod(cluster, "slotless", 0)
    own, others = first.await_phase().start_sandbox(), second.await_phase().start_sandbox()
    assert cluster.run("kubectl exec -n clients first -- /bin/id -u") == f"{USER}\n"
    assert (first.sandboxes(), second.sandboxes(), running(cluster)) == ({own}, {others}, {own, others})
    assert first.holdfast(f"exec {own} echo in") == "in\n"
    for arguments in (f"exec {others} echo in", f"logs {others}", f"kill {others}"):
        refused = first.attempt(arguments)
        assert refused.returncode != 0 and "no sandbox" in refused.stderr, refused
    assert "agent.sock" in slotless.await_phase().attempt("ps").stderr
    assert "quota" in first.attempt("run busybox true").stderr
    assert second.holdfast("run busybox echo another") == "another\n"
    owners = {one["pod"]: one["owner"] for one in on_the_node(cluster, "status")["devicePlugin"]["pods"]}
    assert {one["id"]: one["owner"] for one in on_the_node(cluster, "ps")} == {
        own: owners["clients/first"],
        others: owners["clients/second"],
    }
    first.delete()
    cluster.wait_for(lambda: own not in running(cluster), 120)
    assert second.holdfast(f"exec {others} echo still") == "still\n"


def test_a_pod_cannot_widen_its_egress_or_name_the_nodes_files(cluster):
    pod = Pod(cluster, "bounded").await_phase()
    assert pod.holdfast("run busybox wget -qO- api.test/allowed") == "allowed\n"
    for arguments, words in [
        ("run --allow-domain=other.test busybox true", "widest"),
        ("run rootfs:/usr true", "node's own files"),
        ("status", "confined"),
    ]:
        refused = pod.attempt(arguments)
        assert refused.returncode != 0 and words in refused.stderr, refused


def test_a_pod_that_completes_takes_its_sandboxes_with_it(cluster):
    pod = Pod(cluster, "brief", command=["holdfast", "run", "-d", "busybox"]).await_phase("Succeeded")
    sandbox = pod.log().strip()
    assert sandbox in {one["id"] for one in on_the_node(cluster, "ps --all")}
    cluster.wait_for(lambda: sandbox not in running(cluster), 120)


@pytest.mark.parametrize(
    "restart",
    [
        "systemctl restart kubelet",
        "systemctl restart holdfast",
        "systemctl stop holdfast; systemctl restart kubelet; sleep 40; systemctl start holdfast",
        "systemctl kill -s KILL --kill-whom=main holdfast",
    ],
)
def test_the_plugin_survives_a_restart(cluster, restart):
    old = Pod(cluster, "old", 2).await_phase()
    sandbox = old.start_sandbox()
    main_pids = "systemctl show --value -p MainPID kubelet holdfast"
    before = cluster.run(main_pids)
    cluster.run(restart)
    cluster.wait_for(lambda: cluster.run(main_pids) != before and is_serving(cluster))
    new = Pod(cluster, "new").await_phase()
    assert new.holdfast("run busybox echo new") == "new\n" and sandbox not in new.sandboxes()
    assert old.holdfast(f"exec {sandbox} echo kept") == "kept\n"
    assert old.holdfast("run busybox echo again") == "again\n"
    old.delete()
    cluster.wait_for(lambda: sandbox not in running(cluster), 120)


def is_serving(cluster):
    done = cluster.attempt("holdfast status --json")
    return done.returncode == 0 and json.loads(done.stdout)["devicePlugin"]["registered"]


def test_a_pod_stays_pending_while_the_nodes_memory_gives_too_few_slots(cluster):
    slots = all_slots(cluster)
    Pod(cluster, "too-large", slots + 1).assert_waits_for_slots()
    other = cluster.run(f"holdfast run -d --memory={2 * SLOT_BYTES} busybox").strip()
    cluster.wait_for(lambda: healthy_slots(cluster) == slots - 2)
    whole = Pod(cluster, "whole", slots)
    whole.assert_waits_for_slots()
    cluster.run(f"holdfast kill {other}")
    assert (
        "quota"
        in whole.await_phase().attempt(f"run --memory={slots * SLOT_BYTES + (1 << 20)} busybox true").stderr
    )
    assert whole.holdfast(f"run --memory={slots * SLOT_BYTES} busybox echo all") == "all\n"


def test_a_new_pod_stays_pending_while_a_proof_is_withdrawn(cluster):
    runsc = on_the_node(cluster, "status")["runsc"]["path"]
    cluster.run(f"mv {runsc} {runsc}.away")
    try:
        cluster.wait_for(lambda: healthy_slots(cluster) == 0)
        assert "sandbox.holdfast.example/ready" not in labels(cluster)
        pod = Pod(cluster, "patient")
        pod.assert_waits_for_slots()
    finally:
        cluster.run(f"mv {runsc}.away {runsc}")
    assert pod.await_phase().holdfast("run busybox echo proven") == "proven\n"


def test_helm_upgrade_keeps_a_running_sandbox_and_the_pod_that_waits_for_it(cluster):
    pod = Pod(cluster, "long", command=["holdfast", "run", "busybox", "sh", "-c", UNTIL_TOLD]).await_phase()
    cluster.wait_for(lambda: "started" in pod.log())
    [sandbox] = pod.sandboxes()
    cluster.run("""
        helm upgrade holdfast /share/deploy/helm/holdfast -n holdfast --reuse-values --set image.tag=next
        kubectl -n holdfast rollout status daemonset/holdfast-loader
    """)
    assert "/next-" in cluster.run("readlink /proc/$(systemctl show --value -p MainPID holdfast)/exe")
    assert running(cluster) == {sandbox}, pod.log()
    pod.holdfast(f"exec {sandbox} touch /tmp/end")
    printed = pod.await_phase("Succeeded").log().splitlines()
    assert [line for line in printed if line in ("started", "ended")] == ["started", "ended"]


def assert_nothing_is_left(cluster):
    assert labels(cluster) == set() and not is_installed(cluster)
    assert not [one for one in node(cluster)["status"]["conditions"] if "Holdfast" in one["type"]]
    cluster.wait_for(
        lambda: healthy_slots(cluster) == 0 and not cluster.get("/api/v1/namespaces/holdfast/pods")["items"]
    )
    left = cluster.run("""
        set +e; pgrep -a 'holdfast|runsc|gvisor'; systemctl list-units --no-legend --state=active 'holdfast*'
        find /opt /etc /usr/local/bin /var/lib/kubelet/device-plugins -name '*holdfast*'
        grep /var/lib/holdfast /proc/mounts; nft list tables | grep holdfast; true
    """)
    assert left == ""


def remove_the_chart(cluster):
    follow_the_manual(cluster, "--set remove=true")
    assert_nothing_is_left(cluster)
    cluster.run("kubectl delete namespace holdfast")


def test_the_manuals_removal_leaves_no_agent_and_no_label(cluster):
    sandbox = Pod(cluster, "last").await_phase().start_sandbox()
    assert running(cluster) == {sandbox} and labels(cluster)
    remove_the_chart(cluster)


def test_the_kustomize_base_is_installed_and_removed_as_the_manual_says(bare):
    if is_installed(bare):
        remove_the_chart(bare)
    follow_the_manual(bare, "kubectl apply -k my-overlay")
    pod = Pod(bare, "based", command=["holdfast", "run", "busybox", "echo", "based"])
    assert "based\n" in pod.await_phase("Succeeded").log() and labels(bare)
    pod.delete()
    follow_the_manual(bare, "kubectl delete -k my-overlay")
    assert_nothing_is_left(bare)
