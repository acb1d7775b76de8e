"""The image of `make image`, under runc with the rights of daemon.json, in an emulated guest."""

import json
import re
import tempfile
import time
from pathlib import Path

import pytest

from support import images
from support.agent import BINARY, RUNSC
from support.guest import OUTSIDE, assert_alive_and_limited, document, output, pid_of, start_sandbox
from support.kubernetes import SERVER, Kubernetes
from support.relay import Relay
from support.system import sh, wait_for
from vm import REPO, Vm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

DAEMON = json.loads((REPO / "deploy/alien/daemon.json").read_text())
HEALTH = DAEMON["healthCheck"]
# It takes systemd's quoting to carry this, and the agent shows it as a label.
AWKWARD = "a \"b\" $HOME `c` \\n %h #d 'e'"
SETTINGS = {
    "HOLDFAST_NETWORK_UPSTREAM_DNS": "198.51.100.10",
    "HOLDFAST_LABELS": f"awkward={AWKWARD}",
    "HOLDFAST_CAPACITY_GROUP": '{"groupId": "sandboxes",\n"nestedVirtualization": true}',
    "HOLDFAST_LOADER_TIMEOUT": "5m",
}
API_PORT = int(SERVER.rpartition(":")[2])
ACCOUNT = ("/share/account", "/var/run/secrets/kubernetes.io/serviceaccount")
POD = {
    "HOLDFAST_KUBERNETES_NODE_NAME": "vm",
    "HOLDFAST_LOADER_LISTEN": f"127.0.0.1:{HEALTH['port']}",
    "KUBERNETES_SERVICE_HOST": "127.0.0.1",
    "KUBERNETES_SERVICE_PORT": API_PORT,
}
REMOVE, REMOVED = {"HOLDFAST_LOADER_REMOVE": "true"}, "the agent is removed"
TRACES = """
find /etc /opt /usr/local /run /sys/fs/cgroup -name '*holdfast*'
systemctl list-units --all --no-legend 'holdfast*'
grep holdfast /proc/mounts || :
cat /sys/block/loop*/loop/backing_file 2>/dev/null || :
ip -o link | grep -E ' (veth)?hf' || :
pgrep -a 'holdfast|exe|runsc|gvisor' || :
"""
# As Amazon's does, it trades the pod's token for a login.
HELPER = """#!/bin/sh
test -d "$HOME" && printf '{"Username": "%s", "Secret": "%s"}' "$AWS_REGION" "$(cat "$AWS_WEB_IDENTITY_TOKEN_FILE")"
"""
# The image must bring all that the agent needs.
BARE_HOST = """
rm -rf /usr/local/bin/{holdfast,runsc,gvisor-bin}
tools=$(realpath $(type -P nft mkfs.ext4 mkfs.erofs); ls /usr/lib/*/lib{nft,ext2fs}* /etc/{protocols,services,mke2fs.conf} || :)
tar -cf /tools.tar $tools; rm $tools
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """The images, unpacked."""
    home = tmp_path_factory.mktemp("images")
    (home / "broken-runsc").write_text("#!/bin/sh\nexit 1\n")
    (home / "docker-credential-cloud").write_text(HELPER)
    sh(f"strip -o {home}/holdfast {BINARY}; mkdir {home}/unpacked")
    for version, runsc in [("1", RUNSC), ("2", RUNSC), ("broken", home / "broken-runsc")]:
        helpers = f"CREDENTIAL_HELPERS={home}/docker-credential-cloud"
        image = sh(
            f"VERSION={version} RUNSC={runsc} {helpers} {REPO}/scripts/build-image {home}/holdfast {home}"
        ).strip()
        sh(f"umoci unpack --image {image.removeprefix('oci:')} {home}/unpacked/{version}")
    return home / "unpacked"


@pytest.fixture(scope="class")
def relay():
    return Relay(API_PORT)


@pytest.fixture(scope="class")
def vm(busybox_layer, releases, relay):
    """A test outside a class gets a guest of its own."""
    with Vm(BINARY, devices=relay.devices) as guest:
        images.oci_image(guest.share / "busybox", [busybox_layer])
        sh(f"cp -a {releases}/* {guest.share}")
        # dnsmasq has one of those libraries too.
        output(
            guest, f"{OUTSIDE}until ip netns exec outside ss -lun | grep -q :53; do sleep 1; done{BARE_HOST}"
        )
        yield guest


def bundle(vm, version, runtime, variables, mounts=()):
    """What a launcher makes of the image's configuration and a DaemonRuntime."""
    spec = json.loads((vm.share / version / "config.json").read_text())
    process, linux = spec["process"], spec["linux"]
    spec["root"] = {"path": f"/share/{version}/rootfs", "readonly": True}
    spec["mounts"] += [
        {"source": source, "destination": target, "options": ["bind", "ro"]} for source, target in mounts
    ]
    process["terminal"] = False
    process["env"] += [f"{name}={value}" for name, value in (DAEMON["environment"] | variables).items()]
    process["user"] = dict(zip(("uid", "gid"), map(int, runtime["user"].split(":")), strict=True))
    granted = []
    if runtime["privileged"]:
        granted = [name.upper() for name in sh("setpriv --list-caps").split()]
        linux["maskedPaths"] = linux["readonlyPaths"] = []
    process["capabilities"] = dict.fromkeys(
        ("bounding", "effective", "permitted"), [f"CAP_{name}" for name in granted]
    )
    shared = {
        kind
        for kind, field in [("pid", "pidNamespace"), ("network", "networkMode")]
        if runtime[field] == "host"
    }
    linux["namespaces"] = [one for one in linux["namespaces"] if one["type"] not in shared]
    linux["resources"] = {"memory": {"limit": int(DAEMON["memory"]["desired"].removesuffix("Mi")) << 20}}
    linux["cgroupsPath"] = "/loader"
    home = Path(tempfile.mkdtemp(dir=vm.share))
    home.chmod(0o755)
    (home / "config.json").write_text(json.dumps(spec))
    return f"runc run --bundle /share/{home.name} loader 2>&1"


class Loader:
    def __init__(self, vm, version, mounts=(), **variables):
        self.vm, self.job = vm, vm.start(bundle(vm, version, DAEMON["runtime"], SETTINGS | variables, mounts))

    def log(self):
        return self.vm.output(self.job)

    def await_words(self, words):
        wait_for(lambda: words in self.log() or self.vm.has_ended(self.job), 500, self.log)
        assert words in self.log(), self.log() + self.vm.run("journalctl -n 40 -u holdfast").stdout

    def get(self, path=HEALTH["path"]):
        return output(self.vm, f"curl -s -w '%{{http_code}}' 127.0.0.1:{HEALTH['port']}{path}").replace(
            "\n", " "
        )

    def await_health(self):
        """With pauses: asking without them takes half of the guest's CPU from the self-tests."""
        wait_for(
            lambda: self.get() == "ok 200" or time.sleep(5),
            300,
            lambda: self.vm.run("holdfast status; journalctl -n 40 -u holdfast").stdout,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.vm.run("runc kill --all loader TERM")
        assert self.vm.finish(self.job, 30).returncode == 0, self.log()


def release(vm):
    return output(vm, f"readlink /proc/{pid_of(vm, 'holdfast')}/exe").split("/")[4].split("-")[0]


def test_the_image_has_a_licence_for_a_runsc_that_is_from_no_package(releases):
    [licence] = (releases / "broken/rootfs").glob("opt/holdfast/releases/*/share/licenses/runsc")
    assert "Apache License" in licence.read_text()


class TestBeforeAnyInstallation:
    @pytest.mark.parametrize(
        ("field", "value"),
        [
            ("privileged", False),
            ("pidNamespace", "private"),
            ("networkMode", "appnet"),
            ("user", "1000:1000"),
        ],
    )
    def test_a_missing_right_is_named(self, vm, field, value):
        done = vm.run(bundle(vm, "1", DAEMON["runtime"] | {field: value}, SETTINGS))
        assert (done.returncode, re.findall(r"runtime\.(\w+)", done.stdout)) == (1, [field]), done.stdout
        output(vm, "test ! -e /opt/holdfast")

    def test_a_bad_setting_changes_nothing(self, vm):
        done = vm.run(bundle(vm, "1", DAEMON["runtime"], {"HOLDFAST_RETENTION_TIME": "soon"}))
        assert done.returncode == 1 and "HOLDFAST_RETENTION_TIME" in done.stdout, done.stdout
        output(vm, "test ! -e /opt/holdfast")

    def test_a_removal_finds_nothing_to_do_and_adds_nothing(self, vm):
        with Loader(vm, "1", **REMOVE) as loader:
            loader.await_words(REMOVED)
            assert (loader.get(), loader.get("/ready")) == ("ok 200", "ok 200")
        assert output(vm, TRACES) == ""


def step_it_installs_the_agent_and_sigterm_ends_only_the_loader(vm):
    with Loader(vm, "1") as loader:
        loader.await_words("installing release 1-")
        assert loader.get().endswith("503") and loader.get("/ready") == "installing 503"
        loader.await_words("the agent is ready")
        loader.await_health()
        assert loader.get("/ready") == "ok 200"
        status = document(vm, "status")
        assert status["labels"]["awkward"] == AWKWARD and status["capacityGroup"]["fits"]
        assert status["runsc"]["path"].startswith("/opt/holdfast/releases/1-")
        start_sandbox(vm)
        used = output(
            vm, "cd /sys/fs/cgroup/loader; cat memory.current; grep VmHWM /proc/$(cat cgroup.procs)/status"
        ).split()
        print(
            f"the loader's cgroup holds {int(used[0]) >> 10} KiB, and its peak resident size was {used[2]} KiB"
        )
        assert int(used[0]) < 32 << 20 and int(used[2]) < 32 << 10
        agent = pid_of(vm, "holdfast")
    assert_alive_and_limited(vm)
    with Loader(vm, "1") as loader:
        loader.await_words("installed already")
        wait_for(lambda: loader.get("/ready") == "ok 200")
        assert pid_of(vm, "holdfast") == agent
    assert (
        output(vm, "systemctl is-enabled holdfast; find -L /opt/holdfast/current/environment -perm /077")
        == "enabled\n"
    )


def step_an_upgrade_keeps_a_running_sandbox_even_if_its_loader_is_killed(vm):
    [sandbox], holder = document(vm, "ps"), pid_of(vm, "holdfast-cgroup")
    with Loader(vm, "2") as loader:
        loader.await_words("upgrading from release 1-")
        output(vm, "until [[ $(readlink /opt/holdfast/current/bin) == */2-* ]]; do sleep 0.2; done")
    with Loader(vm, "2") as loader:
        loader.await_words("the agent is ready")
        assert (release(vm), pid_of(vm, "holdfast-cgroup"), loader.get("/ready")) == ("2", holder, "ok 200")
    assert assert_alive_and_limited(vm) == sandbox["id"]


def step_a_broken_upgrade_is_rolled_back_and_not_tried_again(vm, version, variables, words):
    [sandbox] = document(vm, "ps")
    with Loader(vm, version, **variables) as loader:
        loader.await_words("rolled back to release 2-")
        assert words in loader.log()
        loader.await_health()
        assert release(vm) == "2" and loader.get("/ready") == "rolled back; the loader's log says why 503"
    agent = pid_of(vm, "holdfast")
    with Loader(vm, version, **variables) as loader:
        loader.await_words("rolled back to release 2-")
    assert pid_of(vm, "holdfast") == agent and assert_alive_and_limited(vm) == sandbox["id"]


def step_a_pods_account_and_cloud_identity_follow_the_agent_to_the_host(vm, authority):
    account = vm.share / "account"
    account.mkdir()
    (account / "token").write_text("first")
    (account / "ca.crt").write_text(authority.certificate.read_text())
    pod = POD | {
        "KUBERNETES_SERVICE_PORT": "1",
        "AWS_REGION": "here",
        "AWS_WEB_IDENTITY_TOKEN_FILE": f"{ACCOUNT[1]}/token",
        "HOLDFAST_IMAGES_AUTH": '{"credHelpers": {"127.0.0.1:82": "cloud"}}',
    }
    with Loader(vm, "2", [ACCOUNT], **pod) as loader:
        loader.await_words("the agent is ready")
        assert "Connection refused" in document(vm, "status")["kubernetes"]["error"]
        assert (loader.get(), loader.get("/ready")) == (
            "ok 200",
            "the agent cannot write its Node's labels 503",
        )
        output(
            vm,
            "mkdir -p /registry; echo /:here:second >/registry.conf\n"
            "systemd-run -q busybox httpd -f -p 127.0.0.1:82 -h /registry -c /registry.conf; sleep 2",
        )
        pull = "holdfast images pull 127.0.0.1:82/app"
        assert "does not take the credentials" in vm.run(pull).stderr
        (account / "token").write_text("second")
        wait_for(lambda: output(vm, "cat /opt/holdfast/{kubernetes/token,cloud/*}") == "second" * 2, 60)
        # It is let in, and finds the registry empty.
        assert "404 Not Found" in vm.run(pull).stderr
        assert "holdfast-(cgroup|egressd)" in output(vm, "cat /etc/needrestart/conf.d/holdfast.conf")
        # The first is kept for the sandbox that runs from it.
        assert [name.split("-")[0] for name in output(vm, "ls /opt/holdfast/releases").split()] == ["1", "2"]
        output(vm, "systemctl kill --kill-whom=main -s KILL holdfast")
        wait_for(lambda: loader.get() == "the agent is not running 503")
        wait_for(lambda: "the Node may keep labels" in output(vm, "journalctl -u holdfast -n 20"), 60)


def step_the_manuals_steps_remove_it(vm):
    removal = (
        (REPO / "docs/fleets.md").read_text().split("### Removing it")[1].split("```")[1].removeprefix("sh")
    )
    assert "Sandboxes killed: 1" in output(vm, removal.replace("sudo ", ""))
    assert (
        output(
            vm,
            "find /etc/systemd /etc/needrestart /opt /usr/local/bin -name 'holdfast*'; pgrep -a holdfast || :",
        )
        == ""
    )


def step_a_host_that_has_the_package_is_left_alone(vm):
    package = Path(sh(f"{REPO}/scripts/build-deb {vm.binary} {vm.share}").strip())
    output(vm, f"tar -xf /tools.tar -C /; dpkg -i /share/{package.name}; systemctl start holdfast")
    state = "find /etc /opt /usr -name '*holdfast*' | sort; systemctl show -p MainPID -p ActiveState holdfast"
    before = output(vm, state)
    refused = vm.run(bundle(vm, "2", DAEMON["runtime"], SETTINGS))
    assert refused.returncode == 1 and "holdfast.service from elsewhere" in refused.stdout
    with Loader(vm, "2", **REMOVE) as loader:
        loader.await_words("holdfast.service from elsewhere")
        # The Daemon's port is open to the network.
        assert loader.get("/ready") == "nothing was removed; the loader's log says why 503"
    assert output(vm, state) == before and "ActiveState=active" in before


def test_its_life_from_installation_to_removal(vm, authority):
    step_it_installs_the_agent_and_sigterm_ends_only_the_loader(vm)
    step_an_upgrade_keeps_a_running_sandbox_even_if_its_loader_is_killed(vm)
    for broken in [
        ("broken", {"HOLDFAST_LOADER_TIMEOUT": "90s"}, "is not a runsc that holdfast can drive"),
        (
            "2",
            {"HOLDFAST_STATE_DIR": "/proc/nowhere"},
            "it keeps exiting: holdfast: cannot create /proc/nowhere",
        ),
    ]:
        step_a_broken_upgrade_is_rolled_back_and_not_tried_again(vm, *broken)
    step_a_pods_account_and_cloud_identity_follow_the_agent_to_the_host(vm, authority)
    step_the_manuals_steps_remove_it(vm)
    step_a_host_that_has_the_package_is_left_alone(vm)


def assert_only_state_is_left(vm, state_dir, sandbox):
    assert output(vm, TRACES) == ""
    assert output(vm, "tar -xf /tools.tar -C /; nft list tables") == ""
    assert "record.json" in output(vm, f"ls {state_dir}/sandboxes/{sandbox}")


def kill_a_removal_when(vm, moment):
    job = Loader(vm, "2", **REMOVE).job
    await_moment = f"timeout 300 sh -c 'until [ {moment} ]; do sleep 0.02; done'"
    output(vm, f"{await_moment}; echo 1 >/sys/fs/cgroup/loader/cgroup.kill")
    assert REMOVED not in vm.finish(job).stdout


def test_a_daemon_removes_it_though_its_loaders_are_killed_and_one_fails(vm):
    """The remover has another release, and is not told where the state is."""
    state_dir = "/opt/holdfast/state"
    with Loader(vm, "1", HOLDFAST_STATE_DIR=state_dir) as loader:
        loader.await_words("the agent is ready")
        loader.await_health()
        sandbox = start_sandbox(vm)
    # As the device plugin leaves it, for a pod that is still running.
    output(vm, "install -D /dev/null /run/holdfast/pods/one/agent.sock")
    kill_a_removal_when(vm, "! -L /etc/systemd/system/multi-user.target.wants/holdfast.service")
    output(vm, "echo HOLDFAST_RETENTION_TIME=soon >/etc/default/holdfast")
    with Loader(vm, "2", **REMOVE) as loader:
        loader.await_words("trying again")
        assert "the teardown failed" in loader.log() and "HOLDFAST_RETENTION_TIME" in loader.log()
        assert loader.get("/ready") == "the host is not clear; the loader's log says why 503"
        output(
            vm, "test ! -e /sys/fs/cgroup/system.slice/holdfast-cgroup.service; test -e /opt/holdfast/current"
        )
    output(vm, "rm /etc/default/holdfast")
    kill_a_removal_when(vm, "-e /sys/fs/cgroup/system.slice/holdfast-teardown.service")
    kill_a_removal_when(vm, "! -L /etc/systemd/system/holdfast.service")
    for _ in range(2):
        with Loader(vm, "2", **REMOVE) as loader:
            loader.await_words(REMOVED)
            assert (loader.get(), loader.get("/ready")) == ("ok 200", "ok 200")
    assert output(vm, "ls -A /opt/holdfast; grep holdfast /proc/mounts || :") == "state\n"
    output(vm, f"mv {state_dir} /state; rmdir /opt/holdfast")
    assert_only_state_is_left(vm, "/state", sandbox)


@pytest.fixture
def kube(tmp_path):
    cluster = Kubernetes(tmp_path)
    try:
        cluster.start().add_node("vm")
        cluster.kubectl("apply", "-k", REPO / "deploy/kubernetes")
        yield cluster
    finally:
        cluster.stop()


@pytest.mark.from_conda_forge("kubernetes")
def test_a_new_pod_clears_the_node_of_an_agent_that_died_without_a_token(kube, vm, relay):
    def on_the_node():
        node = kube.get("node", "vm")
        return {*node["metadata"]["labels"], *(one["type"] for one in node["status"]["conditions"])}

    def give_the_pods_token():
        kubeconfig = kube.loader_credentials("vm")
        (account / "token").write_text(kubeconfig.with_suffix(".token").read_text())
        return kubeconfig

    account, others = vm.share / "account", on_the_node()
    account.mkdir()
    (account / "ca.crt").write_text(kube.authority.certificate.read_text())
    first = give_the_pods_token()
    relay.start_in(vm)
    with Loader(vm, "1", [ACCOUNT], **POD) as loader:
        loader.await_words("the agent is ready")
        loader.await_health()
        sandbox = start_sandbox(vm)
        wait_for(lambda: {"sandbox.holdfast.example/ready", "HoldfastSandboxReady"} < on_the_node(), 120)
    kube.kubectl("delete", "pods", "--all", "--force", "-n", "holdfast")
    wait_for(lambda: "logged in" in kube.attempt("get", "--raw=/api", kubeconfig=first).stderr, 60)
    output(vm, "systemctl kill --kill-whom=main -s KILL holdfast; systemctl stop holdfast")

    with Loader(vm, "2", [ACCOUNT], **POD | REMOVE) as loader:
        loader.await_words("trying again")
        answer = loader.get("/ready")
        assert "Node keeps holdfast's labels" in answer and "401" in answer and answer.endswith("503"), answer
        assert "Sandboxes killed: 1" in loader.log() and "sandbox.holdfast.example/ready" in on_the_node()
        give_the_pods_token()
        loader.await_words(REMOVED)
        assert loader.get("/ready") == "ok 200" and on_the_node() == others
    assert_only_state_is_left(vm, "/var/lib/holdfast", sandbox)
