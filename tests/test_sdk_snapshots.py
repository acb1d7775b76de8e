"""What clients make of snapshots: the SDK's own features, and clients/python. tests/run picks the SDK's version."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import axern_sdk
import bcrypt
import grpc
import pytest
from axern.control.admin.v1 import node_pb2 as admin
from axern.control.admin.v1.node_pb2_grpc import NodeAdminStub
from axern_sdk import AxernClient, NetworkPolicy, errors

from support import registries, trees
from support.sdk import NEWEST, agent_with_tls, dialect_of, own_package, path_of
from support.snapshots import COUNTER, ENABLED, once_tested, stored
from support.system import sh, wait_for
from vm import REPO

holdfast = own_package()
_wire = holdfast._wire

DIALECT = dialect_of(axern_sdk.__version__)
REGISTRY = "127.0.0.1:5000"
BUSYBOX = f"{REGISTRY}/busybox"


def for_dialects(*dialects):
    """The test exists only for versions that have the feature."""
    return lambda test: test if DIALECT in dialects else None


@pytest.fixture(scope="module")
def node(tmp_path_factory, outside, busybox):
    home = tmp_path_factory.mktemp("sdk")
    setting = 'api.dialect = "B"' if DIALECT == "B" else ""
    template = f'templates.small = {{ image = "{BUSYBOX}", ephemeral_storage = "8Mi" }}'
    agent = agent_with_tls(home, f"{ENABLED}{setting}\n{template}")
    with registries.registry(home, REGISTRY):
        registries.copy(busybox.removeprefix("oci:"), f"docker://{BUSYBOX}")
        yield once_tested(agent.start())
        agent.close()


@pytest.fixture
def client(node):
    remote = AxernClient.from_context(node.context)
    yield remote
    remote.close()
    assert node.ps() == []


def finished(client, script, **options):
    environment = options.pop("environment_id", None) or client.create_environment(image_ref=BUSYBOX).id
    return client.wait_run(
        client.create_run(environment_id=environment, argv=["sh", "-ec", script], **options).id
    )


@for_dialects("A", "B")
def test_a_template_id_gives_its_image_and_its_limits(client):
    with axern_sdk.Sandbox(client=client, template_id="small") as sandbox:
        assert sandbox.exec("head -c 9000000 /dev/zero >/fill").exit_code == 1
    with axern_sdk.Sandbox(client=client, template_id="small", limit_ephemeral_storage="16Mi") as sandbox:
        assert sandbox.exec("head -c 9000000 /dev/zero >/fill").exit_code == 0
    with pytest.raises(
        (grpc.RpcError, errors.SandboxRpcError), match="there is no template .*smal.*did you mean"
    ):
        axern_sdk.Sandbox(client=client, template_id="smal").start()


@for_dialects("B", "C")
def test_declared_outputs_are_sealed_at_the_end_and_outlive_the_agent(node, client, tmp_path):
    file, tar = axern_sdk.DeclaredOutputFormat.FILE, axern_sdk.DeclaredOutputFormat.TAR
    (tmp_path / "canary").write_text("of the node")
    wanted = {
        "/out/data": (file, "available"),
        "/out": (tar, "available"),
        "/empty": (file, "available"),
        "/absent/x": (file, "missing"),
        "/bin": (file, "rejected"),
        "/etc": (tar, "rejected"),
        "/huge": (file, "rejected"),
        "/link": (file, "rejected"),
        "/through/canary": (file, "missing"),
    }
    script = f"""
        mkdir -p /out/sub; seq 100000 >/out/data; echo deep >/out/sub/file; touch /empty; truncate -s 65M /huge
        ln -s {tmp_path}/canary /link; ln -s {tmp_path} /through; exit 3
    """
    run = finished(
        client,
        script,
        declared_outputs=[axern_sdk.DeclaredOutput(path, kind) for path, (kind, _) in wanted.items()],
    )
    node.stop()
    once_tested(node.start())
    grpc.channel_ready_future(client._channel).result(30)
    manifest = {one.path: one for one in client.get_sealed_output_manifest(run.id)}
    assert list(manifest) == sorted(wanted) and run.exit_code == 3
    assert {path: one.status.lower() for path, one in manifest.items()} == {
        path: status for path, (_, status) in wanted.items()
    }

    def content(path, **options):
        client.download_sealed_output(run.id, manifest[path].output_id, found := io.BytesIO(), **options)
        return found.getvalue()

    data = sh("seq 100000").encode()
    assert (content("/out/data"), content("/out/data", offset=70001), content("/empty")) == (
        data,
        data[70001:],
        b"",
    )
    assert (
        manifest["/out/data"].sha256 == hashlib.sha256(data).hexdigest()
        and "/mtab" in manifest["/etc"].reason
    )
    with tarfile.open(fileobj=io.BytesIO(content("/out"))) as archive:
        assert (
            archive.getnames() == [".", "data", "sub", "sub/file"]
            and archive.extractfile("data").read() == data
        )

    with axern_sdk.Sandbox(
        client=client, image=BUSYBOX, declared_outputs=[axern_sdk.DeclaredOutput("/late", file)]
    ) as sandbox:
        sandbox.write_text("/late", "at the close")
        run_id = sandbox.run_id
    assert [one.size_bytes for one in client.get_sealed_output_manifest(run_id)] == [12]


@for_dialects("C")
def test_a_run_that_succeeds_gives_an_environment_with_its_root(node, client):
    made = client.wait_rootfs_snapshot(
        finished(client, "echo set up >/file; rm /bin/vi", rootfs_snapshot=True).id
    )
    assert made.platform_os == "linux" and made.image_descriptor.digest.startswith("sha256:")
    for _ in range(2):
        check = 'test "$(cat /file)" = "set up"; test ! -e /bin/vi; echo changed >/file'
        assert finished(client, check, environment_id=made.environment_id).exit_code == 0
    assert node.output(made.image_ref, "cat /file") == "set up\n"
    with pytest.raises(errors.SandboxLifecycleError, match="only a run that succeeds.*code 4"):
        client.wait_rootfs_snapshot(finished(client, "exit 4", rootfs_snapshot=True).id)
    assert made.image_ref.removeprefix("snapshot:") in stored(node)
    client.delete_environment(made.environment_id)
    wait_for(lambda: not stored(node))


def test_capability_14_goes_only_to_a_client_that_has_shown_that_it_knows_it(client):
    def states():
        snapshot = (
            NodeAdminStub(client._channel)
            .GetNodeCapabilitySnapshot(admin.GetNodeCapabilitySnapshotRequest())
            .snapshot
        )
        return [one.state for one in snapshot.observations if one.key.platform == 14]

    assert states() == []
    client.delete_environment(client.create_environment(image_ref=BUSYBOX).id)
    assert states() == [1] * (DIALECT == "C")


def test_the_package_commits_forks_pauses_and_measures(node, client, tmp_path):
    with holdfast.Sandbox(
        client=client, template="small", name="source", argv=["sh", "-c", COUNTER], timeout=600
    ) as source:
        source.write_text("/file", "set up")
        stats = source.stats()
        assert (
            stats.storage_limit_bytes == 8 << 20 and 0 < stats.seconds_left <= 600 and stats.memory_bytes > 0
        )
        source.extend(timeout=7200)
        assert source.stats().seconds_left > 7000
        files, memory = source.commit("files"), source.checkpoint("memory")
        with pytest.raises(errors.SandboxRpcError, match="already"):
            source.commit("files")
        with pytest.raises(TypeError, match="limit_memry"):
            source.fork(limit_memry="1Gi")
        closed = {
            "network_policy": NetworkPolicy.deny_all(),
            "limit_ephemeral_storage": "16Mi",
            "labels": {"a": "b"},
        }
        for copy in [*source.fork(2, **closed), *holdfast.Sandbox.restore(client, memory, **closed)]:
            with copy:
                assert (
                    copy.exec("cat /file; echo mine >/file; ps | grep -q 'count.ne[w]'", check=True).stdout
                    == b"set up"
                )
                assert (
                    copy.exec("wget -qO- api.test").exit_code != 0
                    and copy.stats().storage_limit_bytes == 16 << 20
                )
                assert node.sandbox(copy.run_id)["labels"]["a"] == "b"
        assert source.exec("wget -qO- api.test").exit_code == 0
        with pytest.raises(errors.SandboxExecError), source.fork(2) as copies:
            copies[0].exec("false", check=True)
        assert len(node.ps()) == 1
        source.pause()
        with pytest.raises(errors.SandboxPreconditionError, match="paused"):
            source.exists("/")
        source.unpause()
        assert source.exists("/")
    with axern_sdk.Sandbox(client=client, image=files.image) as plain:
        assert plain.read_text("/file") == "set up"
    assert holdfast.snapshots(client) == [memory, files] and memory.has_memory and not files.has_memory
    holdfast.export_snapshot(client, "files", exported := io.BytesIO())
    holdfast.export_snapshot(client, files, tmp_path / "files.tar")
    assert (tmp_path / "files.tar").read_bytes() == exported.getvalue()
    digest = holdfast.push_snapshot(client, "files", f"{REGISTRY}/pushed")
    assert (
        digest.encode() in exported.getvalue() and node.output(f"{REGISTRY}/pushed", "cat /file") == "set up"
    )
    for name in "files", "memory":
        holdfast.remove_snapshot(client, name)
    with pytest.raises(errors.SandboxNotFoundError):
        holdfast.remove_snapshot(client, "files")
    node.ok("rm", "source")


def test_a_push_over_tls_needs_a_login_of_its_own(node, client, tmp_path):
    (tmp_path / "users").write_bytes(b"ada:" + bcrypt.hashpw(b"s3cret", bcrypt.gensalt(4)))
    address, auth = "127.0.0.1:5071", {"htpasswd": {"realm": "tests", "path": tmp_path / "users"}}
    login = json.dumps({"auths": {address: {"username": "ada", "password": "s3cret"}}}).encode()
    nodes_own = Path(os.environ["DOCKER_CONFIG"], "config.json")
    with holdfast.Sandbox(client=client, image=BUSYBOX) as sandbox:
        sandbox.commit("private")
    assert "there is no command" in node.refusal("run", "snapshot:private")
    nodes_own.write_bytes(login)
    try:
        with registries.registry(tmp_path, address, auth=auth):
            with pytest.raises(errors.SandboxPreconditionError, match="no credentials .* in the request"):
                holdfast.push_snapshot(client, "private", f"{address}/theirs")
            assert not list(tmp_path.glob("store/**/theirs"))
            digest = holdfast.push_snapshot(client, "private", f"{address}/theirs", docker_config=login)
            assert node.ok("snapshots", "push", "private", f"{address}/ours") == digest
            assert list(tmp_path.glob("store/**/theirs"))
    finally:
        nodes_own.unlink()
        holdfast.remove_snapshot(client, "private")


def test_the_package_copies_whole_trees_and_writes_through_no_link(client, tmp_path):
    def essence(top):
        kept = ("target", "content", "same as")
        described = trees.describe(top).items()
        return {
            name: [one.get(key) for key in kept]
            for name, one in described
            if not (top / name).is_fifo() or "target" in one
        }

    trees.generate(tmp_path / "tree", 3)
    (tmp_path / "tree/large").write_bytes(os.urandom(1 << 20) * 70)
    with holdfast.Sandbox(client=client, image=BUSYBOX, limit_ephemeral_storage="128Mi") as sandbox:
        sandbox.upload_tree(tmp_path / "tree", "/new/tree")
        sandbox.download_tree("/new/tree", tmp_path / "back")
        assert essence(tmp_path / "back") == essence(tmp_path / "tree")
        with pytest.raises(FileExistsError):
            sandbox.download_tree("/new/tree", tmp_path / "back")
        with pytest.raises(errors.SandboxNotFoundError):
            sandbox.download_tree("/absent", tmp_path / "none")
        assert not (tmp_path / "none").exists()
        with pytest.raises(errors.SandboxRpcError, match="No space left"):
            sandbox.upload_tree(tmp_path / "tree", "/again")


def test_the_packages_messages_are_those_of_the_agent():
    source = (REPO / "proto/holdfast/agent/v1/agent.proto").read_text()
    marks = {"": "", "?": "optional ", "*": "repeated "}
    stand_ins = {
        "config": "axern.control.common.v1.ExecutionConfig",
        "network": "axern.control.common.v1.NetworkSpec",
        "labels": "map<string, string>",
        "header_values": "map<string, string>",
    }
    for name, fields in _wire.MESSAGES.items():
        for number, field, kind in map(str.split, fields.split(",") if name != "LabelsEntry" else []):
            body = re.search(rf"^message {name} {{(.*?)^}}", source, re.S | re.M)[1]
            plain = kind.rstrip("?*")
            assert (
                f"\n  {stand_ins.get(field) or marks[kind.removeprefix(plain)] + plain} {field} = {number};"
                in body
            ), (name, field)
    for method, (service, request, reply) in _wire.METHODS.items():
        assert re.search(
            rf"service {service} {{[^}}]*rpc {method}\({request}\) returns \((stream )?{reply}\)", source
        )


@pytest.mark.parametrize(
    "source",
    ["{home}/clients/python", "git+file://{home}#subdirectory=clients/python"],
    ids=["checkout", "git"],
)
def test_pip_installs_the_package_and_the_example_runs_its_rollouts(node, tmp_path, source):
    home, rollouts = tmp_path / "clone", 20 if source.startswith("git") else 1
    sh(f"""
        mkdir -p {home}/clients {tmp_path}/repository; cp -r {REPO}/clients/python {home}/clients; cd {home}
        git init -q; git add .; git -c user.name=tests -c user.email=tests@example.com commit -qm all
        {sys.executable} -m pip install -q --no-index --no-deps --no-build-isolation -t {tmp_path}/site '{source.format(home=home)}'
        test -e {tmp_path}/site/holdfast/py.typed; ln -s built {tmp_path}/repository/link
    """)
    env = {"AXERN_ENDPOINT": f"unix:{node.socket}"} | path_of(NEWEST)
    env["PYTHONPATH"] += f":{tmp_path}/site"
    steps = [
        "--setup",
        "wget -qO built api.test",
        "--command",
        "test -s link && ! wget -qO- api.test && mkdir once",
    ]
    command = [
        sys.executable,
        REPO / "examples/rollouts.py",
        BUSYBOX,
        tmp_path / "repository",
        "--rollouts",
        str(rollouts),
        *steps,
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, f"{rollouts} of {rollouts} rollouts passed\n"), done.stderr
    assert node.snapshots() == []
