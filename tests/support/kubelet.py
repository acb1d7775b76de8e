"""A cluster of one node inside the guest vm-node: containerd, a kubelet and a whole control plane."""

import json
import shlex
import shutil
import time

from vm import ASSETS

from .guest import OUTSIDE
from .system import sh, wait_for

NODE = "vm"
# The API server listens on its Service's address itself, so the guest needs no kube-proxy.
SERVER = "10.96.0.1"
REGISTRY = "127.0.0.1:5000"
HOME = "/etc/cluster"
# Each question takes the guest's one CPU from whatever is being waited for.
PAUSE_SECONDS = 3
USERS = {"admin": "admin,admin,system:masters", "kubelet": f"system:node:{NODE},kubelet,system:nodes"}
CONTROLLERS = "daemonset,job,serviceaccount,garbagecollector,namespace,resourcequota,root-ca-cert-publisher,nodelifecycle"
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.example.com/pause:latest"
cni.bin_dir = "/usr/lib/cni"
registry.mirrors."registry.example.com".endpoint = ["http://{REGISTRY}"]
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
"""
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "authentication": {"x509": {"clientCAFile": f"{HOME}/ca.pem"}},
    "authorization": {"mode": "AlwaysAllow"},
    "tlsCertFile": f"{HOME}/server.pem",
    "tlsPrivateKeyFile": f"{HOME}/server.key",
    "makeIPTablesUtilChains": False,
}
CONTROLLER_FLAGS = f"--kubeconfig={HOME}/admin --leader-elect=false --secure-port=0"
PROGRAMS = {
    "etcd": "--data-dir=/run/etcd --unsafe-no-fsync --heartbeat-interval=1000 --election-timeout=5000",
    "kube-apiserver": f"""--etcd-servers=http://127.0.0.1:2379 --bind-address={SERVER} --secure-port=443
        --advertise-address=198.51.100.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
        --tls-cert-file={HOME}/server.pem --tls-private-key-file={HOME}/server.key --token-auth-file={HOME}/tokens
        --kubelet-client-certificate={HOME}/server.pem --kubelet-client-key={HOME}/server.key
        --kubelet-preferred-address-types=InternalIP --enable-priority-and-fairness=false
        --feature-gates=SizeBasedListCostEstimate=false
        --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged
        --service-account-issuer=https://kubernetes.test --service-account-key-file={HOME}/accounts.key
        --service-account-signing-key-file={HOME}/accounts.key""",
    "kube-scheduler": CONTROLLER_FLAGS,
    "kube-controller-manager": f"""{CONTROLLER_FLAGS} --controllers={CONTROLLERS} --root-ca-file={HOME}/ca.pem
        --node-monitor-grace-period=10m""",
    "kubelet": f"""--config={HOME}/kubelet.json --kubeconfig={HOME}/kubelet --node-ip=198.51.100.1
        --housekeeping-interval=1m""",
}


class OneNodeCluster:
    """`store` is the storage of a docker-registry, which the node knows as registry.example.com."""

    def __init__(self, vm, authority, server_pair, store):
        self.vm, home = vm, vm.share / "cluster"
        home.mkdir()
        shutil.copytree(store, vm.share / "store")
        shutil.copy(ASSETS / "registry/docker-registry", home)
        shutil.copy(authority.certificate, home)
        for source, name in zip(server_pair, ("server.pem", "server.key"), strict=True):
            shutil.copy(source, home / name)
        sh(f"openssl ecparam -name prime256v1 -genkey -noout -out {home}/accounts.key")
        (home / "tokens").write_text("".join(f"{token},{user}\n" for token, user in USERS.items()))
        (home / "containerd.toml").write_text(CONTAINERD)
        storage = {"filesystem": {"rootdirectory": "/share/store"}}
        documents = {name: kubeconfig(name) for name in USERS} | {
            "kubelet.json": KUBELET,
            "pods.conflist": POD_NETWORK,
            "registry.json": {"version": "0.1", "storage": storage, "http": {"addr": REGISTRY}},
        }
        for name, document in documents.items():
            (home / name).write_text(json.dumps(document))

    def start(self):
        self.run(f"""
            rm -rf /usr/local/bin/{{holdfast,runsc,gvisor-bin}}
            cp -r /share/cluster {HOME}
            install -D {HOME}/admin /root/.kube/config
            install -D -t /etc/cni/net.d {HOME}/pods.conflist
            install -D {HOME}/containerd.toml /etc/containerd/config.toml
            ip address add {SERVER}/32 dev lo
            {OUTSIDE}
            systemd-run -q -u registry {HOME}/docker-registry serve {HOME}/registry.json
            systemctl start containerd
        """)
        self._spawn("etcd", "kube-apiserver")
        self.wait_for(lambda: self._request("GET", "/readyz").stdout == "ok")
        self._spawn("kube-scheduler", "kube-controller-manager", "kubelet")
        self.wait_for(lambda: any("taints" not in one["spec"] for one in self.get("/api/v1/nodes")["items"]))
        return self

    def _spawn(self, *programs):
        for program in programs:
            flags = " ".join(PROGRAMS[program].split())
            # The guest has memory to spare, and no CPU to spare for collecting garbage.
            self.run(f"systemd-run -q -u {program} -E GOGC=300 -p Restart=on-failure {program} {flags}")

    def attempt(self, script, seconds=900):
        return self.vm.run(f"set -e; export HOME=/root\n{script}", seconds)

    def run(self, script, seconds=900):
        done = self.attempt(script, seconds)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}{self.describe()}"
        return done.stdout

    def describe(self):
        return self.vm.run("""
            export HOME=/root; kubectl get nodes,pods,events -A | tail -n 60; holdfast status
            for unit in kube-apiserver kubelet 'holdfast*'; do journalctl -o cat -n 20 -u "$unit"; done
        """).stdout

    def wait_for(self, condition, seconds=900):
        return wait_for(lambda: condition() or time.sleep(PAUSE_SECONDS), seconds, self.describe)

    def _request(self, method, path, document=None):
        """By curl, because kubectl takes the guest seconds to start."""
        body = ["-H", "Content-Type: application/json", "-d", json.dumps(document)] if document else []
        options = ["-sS", "--fail-with-body", "--max-time", "120", "--cacert", f"{HOME}/ca.pem"]
        command = ["curl", *options, "-H", "Authorization: Bearer admin", "-X", method, *body]
        return self.vm.run(shlex.join([*command, f"https://{SERVER}{path}"]))

    def call(self, method, path, document=None):
        done = self._request(method, path, document)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def get(self, path):
        return json.loads(self.call("GET", path))


def kubeconfig(token):
    cluster = {"server": f"https://{SERVER}", "certificate-authority": f"{HOME}/ca.pem"}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
