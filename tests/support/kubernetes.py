"""etcd, kube-apiserver, kube-scheduler and four controllers, on loopback. There is no kubelet."""

import json
import subprocess

import yaml

from vm import ASSETS

from .pki import Authority
from .system import sh, wait_for

PROGRAMS = ASSETS / "kubernetes/bin"
SERVER = "https://127.0.0.1:16443"
AGENT = "system:serviceaccount:holdfast:holdfast-agent"
# As on GKE, a pod of a system priority is admitted only if a quota covers it.
CRITICAL = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
LIMITS = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "ResourceQuotaConfiguration",
    "limitedResources": [{"resource": "pods", "matchScopes": [CRITICAL]}],
}
ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [{"name": "ResourceQuota", "configuration": LIMITS}],
}


def kustomized(directory):
    return list(yaml.safe_load_all(sh(f"{PROGRAMS}/kubectl kustomize {directory}")))


class Kubernetes:
    def __init__(self, home):
        self.home, self._running = home, {}
        self.authority = Authority(home / "kubernetes-ca")
        self._certificate, self._key = self.authority.issue("apiserver", "IP:127.0.0.1")
        (home / "tokens").write_text("admin,admin,admin,system:masters\n")
        audit = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
        (home / "audit.json").write_text(
            json.dumps(audit | {"rules": [{"level": "Metadata", "users": [AGENT]}]})
        )
        (home / "admission.json").write_text(json.dumps(ADMISSION))
        sh(f"openssl genrsa -out {home}/accounts.key 2048")
        self.admin = self.kubeconfig("admin", "admin")

    def kubeconfig(self, name, token):
        """Of the same shape as the loader's."""
        (self.home / f"{name}.token").write_text(token)
        cluster = {"server": SERVER, "certificate-authority": "kubernetes-ca/ca.pem"}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "pod",
            "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
            "clusters": [{"name": "pod", "cluster": cluster}],
            "users": [{"name": "pod", "user": {"tokenFile": f"{name}.token"}}],
        }
        (self.home / f"{name}.kubeconfig").write_text(json.dumps(document))
        return self.home / f"{name}.kubeconfig"

    def _spawn(self, program, flags):
        with (self.home / f"{program}.log").open("ab") as log:
            self._running[program] = subprocess.Popen(
                [PROGRAMS / program, *flags.split()], stdout=log, stderr=log
            )

    def start(self):
        etcd = "http://127.0.0.1:12379"
        self._spawn(
            "etcd", f"--data-dir={self.home}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}"
        )
        self.start_server()
        common = f"--kubeconfig={self.admin} --leader-elect=false --secure-port=0"
        self._spawn("kube-scheduler", common)
        self._spawn(
            "kube-controller-manager", f"{common} --controllers=daemonset,job,serviceaccount,resourcequota"
        )
        return self

    def start_server(self):
        home = self.home
        self._spawn(
            "kube-apiserver",
            f"""--etcd-servers=http://127.0.0.1:12379 --bind-address=127.0.0.1 --secure-port=16443
            --advertise-address=192.0.2.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
            --tls-cert-file={self._certificate} --tls-private-key-file={self._key} --token-auth-file={home}/tokens
            --authorization-mode=RBAC --allow-privileged --disable-admission-plugins=TaintNodesByCondition
            --service-account-issuer=https://kubernetes.test --service-account-key-file={home}/accounts.key
            --service-account-signing-key-file={home}/accounts.key
            --admission-control-config-file={home}/admission.json
            --audit-policy-file={home}/audit.json --audit-log-path={home}/audit.log""",
        )
        wait_for(
            lambda: self.attempt("get", "--raw=/readyz").returncode == 0,
            180,
            lambda: (home / "kube-apiserver.log").read_text()[-3000:],
        )

    @property
    def server(self):
        return self._running["kube-apiserver"]

    def stop(self):
        for process in self._running.values():
            process.kill()
            process.wait()

    def attempt(self, *arguments, document=None, kubeconfig=None):
        command = [
            PROGRAMS / "kubectl",
            f"--kubeconfig={kubeconfig or self.admin}",
            f"--cache-dir={self.home}/cache",
        ]
        return subprocess.run(
            [*command, *map(str, arguments)],
            input=json.dumps(document),
            capture_output=True,
            text=True,
            timeout=60,
        )

    def kubectl(self, *arguments, **options):
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-o", "json", *arguments))

    def add_node(self, name):
        room = {"cpu": "4", "memory": "8Gi", "pods": "100"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/os": "linux"}}
        self.kubectl(
            "create",
            "-f-",
            document={"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status},
        )

    def offer_slots(self, node, count):
        """What the kubelet would report for the device plugin."""
        room = {"holdfast.example/sandbox": str(count)}
        patch = json.dumps({"status": {"capacity": room, "allocatable": room}})
        self.kubectl("patch", "node", node, "--subresource=status", "-p", patch)

    def refusal_of_pod(self, namespace, spec):
        """What admission says against such a pod, which is nothing if it is admitted."""
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        return self.attempt("create", "-n", namespace, "--dry-run=server", "-f-", document=pod).stderr

    def loader_credentials(self, node):
        """What the kubelet would give the DaemonSet's pod on that node."""
        selectors = [
            "-n",
            "holdfast",
            "-l",
            "app.kubernetes.io/component=loader",
            f"--field-selector=spec.nodeName={node}",
        ]
        [pod] = wait_for(lambda: self.get("pods", *selectors)["items"], 120)
        binding = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
        return self.kubeconfig(
            node, self.kubectl("create", "token", "-n", "holdfast", "holdfast-agent", *binding)
        )

    def agents_requests(self):
        """The node that each came from, its verb, its object and its answer's code."""
        entries = map(json.loads, (self.home / "audit.log").read_text().splitlines())
        return [
            (
                one["user"]["extra"]["authentication.kubernetes.io/node-name"][0],
                one["verb"],
                one["requestURI"].split("?")[0],
                one["responseStatus"]["code"],
            )
            for one in entries
            if not one.get("userAgent", "").startswith("kubectl")
        ]
