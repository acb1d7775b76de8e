"""Confined clients: what each can see, how much it can have, and revoking its certificate."""

import contextlib
import dataclasses
import itertools
import json
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import bcrypt
import grpc
import pytest
from axern_sdk import AxernClient, Sandbox

from support import every_call, images, registries, snapshots
from support.agent import holdfast
from support.every_call import LISTS, NEUTRAL, NODE_WIDE, Objects
from support.outside import WEB
from support.reflection import Reflected
from support.sdk import ENDPOINT, agent_with_tls
from support.stand_in_kubelet import Kubelet
from support.system import sh, wait_for

NUMBERS = itertools.count()
LIST, CREATE = "RunControl/ListRuns", "RunControl/CreateRun"
SLEEP = {"argv": ["sleep", "600"]}


@pytest.fixture(scope="module")
def node(tmp_path_factory, outside, busybox):
    home, kubelet = tmp_path_factory.mktemp("owners"), Kubelet().start()
    settings = f"""
        api.dialect = "C"
        secrets.key_file = "{home}/key"
        network.inspect_requests = true
        sandbox.allow_host_network = true
        sandbox.allow_host_mounts = ["{home}/client"]
        kubernetes.slot_memory = ""
        templates.box.image = "{busybox}"
        templates.shared.image = "snapshot:shared"
    """
    agent = agent_with_tls(home, kubelet.settings + snapshots.ENABLED + settings)
    agent.home, agent.kubelet = home, kubelet
    yield snapshots.once_tested(agent.start())
    agent.close()
    kubelet.stop()


def context(node, *flags):
    home = node.home / f"client{next(NUMBERS)}"
    node.ok("context", "--config", node.config, *flags, home)
    return home


def channel_of(home):
    files = [(home / name).read_bytes() for name in ("ca.pem", "client.key", "client.pem")]
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.initial_reconnect_backoff_ms", 100)]
    return grpc.secure_channel(ENDPOINT, grpc.ssl_channel_credentials(*files), options)


def confined(node, *flags, owner=None):
    owner = owner or f"team{next(NUMBERS)}"
    client = Reflected(channel_of(home := context(node, "--owner", owner, *flags)))
    client.owner, client.home = owner, home
    return client


def pod(node):
    return Reflected(grpc.insecure_channel(f"unix:{node.kubelet.admit(f'p{next(NUMBERS)}', 16).socket}"))


def environment(client, image="template:box", **source):
    spec = {"image": {"ref": image} | source}
    return client.one("EnvironmentControl/CreateEnvironment", spec=spec).environment.id


def start(client, config=SLEEP, labels=None, image="template:box"):
    return client.one(
        CREATE, environment_id=environment(client, image), config=config, labels=labels or {}
    ).run.id


def attempt(client, config=SLEEP, labels=None):
    return client.outcome(
        CREATE, {"environment_id": environment(client), "config": config, "labels": labels or {}}
    )


def shell(client, sandbox, script):
    return client.one("NodeSandbox/Exec", allocation_id=sandbox, spec={"argv": ["sh", "-c", script]})


def secret(client, values, kind="SECRET_TYPE_OPAQUE"):
    return client.one("SecretControl/CreateSecret", type=kind, string_data=values).secret.id


def login(client, content="{}"):
    return secret(client, {".dockerconfigjson": content}, "SECRET_TYPE_DOCKER_CONFIG_JSON")


def one_of_each(client):
    name = f"n{secrets.token_hex(4)}"
    sandbox = start(client, labels={"holdfast/name": f"box-{name}", "holdfast/allow-domain": "api.test"})
    assert shell(client, sandbox, "mkdir -p /tmp; wget -qO- api.test").stdout == b"hello api.test/\n"
    snapshot = client.one("Snapshots/CreateSnapshot", sandbox=sandbox, name=f"snap-{name}", with_memory=True)
    tunnel = client.one("TunnelControl/CreateTunnelSession", allocation_id=sandbox)
    return Objects(
        *(sandbox, f"box-{name}", environment(client), snapshot.id, snapshot.name),
        *(secret(client, {"key": "value"}), login(client), tunnel.session.session_id, tunnel.client_token),
    )


def absent_like(objects):
    """Of the same form, and with no id's start in common."""
    swap = str.maketrans("0123456789", "1234567890")
    return Objects(*(text.translate(swap) for text in dataclasses.astuple(objects)))


@pytest.mark.parametrize("connect", [confined, pod], ids=["a certificate", "a pod"])
def test_no_call_finds_anothers_objects(node, connect):
    alice, bob, operator = connect(node), connect(node), Reflected(channel_of(node.home / "client"))
    hers, his, theirs = map(one_of_each, (alice, bob, operator))
    covered = {name for name, _ in every_call.naming(hers, his)} | LISTS.keys() | NEUTRAL | NODE_WIDE
    assert set(bob.methods) == {name for name in covered if connect is pod or not name.startswith("Agent/")}

    def naming(objects, own):
        return [(name, request) for name, request in every_call.naming(objects, own) if name in bob.methods]

    for objects in (hers, theirs):
        absent = absent_like(objects)
        for (name, request), (_, for_none) in zip(naming(objects, his), naming(absent, his), strict=True):
            (code, message), (_, expected) = bob.outcome(name, request), bob.outcome(name, for_none)
            assert code == "NOT_FOUND", (name, request, message)
            assert [c for c in message if not c.isdigit()] == [c for c in expected if not c.isdigit()], name
    for name in LISTS.keys() & bob.methods.keys():
        request, kind = LISTS[name]
        listed = bob.outcome(name, request)[1]
        assert [getattr(one, kind) in listed for one in (his, hers, theirs)] == [True, False, False], name
        if name in operator.methods:
            assert getattr(hers, kind) in operator.outcome(name, request)[1], name
    for name in NODE_WIDE & bob.methods.keys():
        assert bob.outcome(name, {})[0] == "PERMISSION_DENIED", name

    # The same requests reach the objects for their owner, though a few then fail for another reason.
    fails = {"PushSnapshot", "GetSealedOutputManifest", "DownloadSealedOutput", "ForwardPort", "AttachInput"}
    for name, request in naming(hers, hers):
        code, message = alice.outcome(name, request)
        is_found = code != "PERMISSION_DENIED" and "there is no s" not in message
        assert code == "OK" or (name.split("/")[1] in fails and is_found), (name, request, code, message)
    assert shell(bob, his.sandbox, "echo well").stdout == b"well\n"
    node.ok("stop", "-t", "0", *node.ok("ps", "-q").split())


def test_each_owner_has_its_own_names_and_keeps_its_objects_across_a_crash(node):
    alice, bob = confined(node), confined(node)
    ids = [start(client, labels={"holdfast/name": "web"}) for client in (alice, bob)]
    assert attempt(alice, labels={"holdfast/name": "web"})[0] == "ALREADY_EXISTS"
    for client in (alice, bob):
        shell(client, "web", f"echo {client.owner} >/whose")
        client.one("Snapshots/CreateSnapshot", sandbox="web", name="base")
    hers = secret(alice, {"key": "value"})
    node.stop(signal.SIGKILL)
    for path in node.state_dir.glob("holdfast.db*"):
        path.unlink()
    snapshots.once_tested(node.start())

    renewed, bob = confined(node, owner=alice.owner), confined(node, owner=bob.owner)
    assert [one.run.id for one in renewed.stream("Sandboxes/DescribeSandboxes", {})] == ids[:1]
    assert [one.name for one in renewed.stream("Snapshots/ListSnapshots", {})] == ["base"]
    assert [
        client.outcome("SecretControl/GetSecret", {"secret_id": hers})[0] for client in (renewed, bob)
    ] == ["OK", "NOT_FOUND"]
    for client in (renewed, bob):
        whose = f"{client.owner}\n"
        assert shell(client, start(client, image="snapshot:base"), "cat /whose").stdout.decode() == whose
        assert node.shell(f"web@{client.owner}", "cat /whose") == whose
        assert node.output(f"snapshot:base@{client.owner}", "cat /whose") == whose
    assert bob.outcome("RunControl/GetRun", {"run_id": f"web@{alice.owner}"})[0] == "NOT_FOUND"
    assert bob.outcome("Snapshots/RemoveSnapshot", {"name": f"base@{alice.owner}"})[0] == "NOT_FOUND"
    assert "did you mean web@team" in node.refusal("logs", "web") and "OWNER" in node.ok("ps")
    assert f"web@{bob.owner}" in node.ok("stats", "--no-stream") and alice.owner in node.ok("secrets")
    assert {one["owner"] for one in node.ps("--filter", f"owner={bob.owner}")} == {bob.owner}

    # What the operator makes of a client's sandbox is the operator's, and a template shares it.
    node.ok("commit", ids[0], "shared")
    assert bob.outcome("Snapshots/ExportSnapshot", {"name": "shared"})[0] == "NOT_FOUND"
    assert shell(bob, start(bob, image="template:shared"), "cat /whose").stdout.decode() == f"{alice.owner}\n"


def test_a_quota_holds_in_a_burst_and_is_given_back(node):
    client, other = confined(node, "--max-sandboxes", 3), confined(node)
    request = {"environment_id": environment(client), "config": SLEEP}
    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(lambda _: client.outcome(CREATE, request), range(12)))
    assert sorted(code for code, _ in outcomes) == ["OK"] * 3 + ["RESOURCE_EXHAUSTED"] * 9
    assert "quota is 3 sandboxes at a time" in max(outcomes)[1] and attempt(other)[0] == "OK"
    first, second, _ = node.ok("ps", "-q", "--filter", f"owner={client.owner}").split()
    client.one("RunControl/CancelRun", run_id=first)
    assert client.outcome("Sandboxes/ForkSandbox", {"id": second, "count": 2})[0] == "RESOURCE_EXHAUSTED"
    assert client.outcome("Sandboxes/ForkSandbox", {"id": second})[0] == "OK"


def test_a_run_that_has_ended_holds_its_quota_until_it_is_cleaned_up_and_the_next_waits_for_that(node):
    client = confined(node, "--max-sandboxes", 1)
    request = {"environment_id": environment(client), "config": SLEEP}
    run = client.one(CREATE, **request).run.id
    for _ in range(4):
        shell(client, run, "true")
        client.one("RunControl/CancelRun", run_id=run)
        before, run = run, client.one(CREATE, **request).run.id
        assert not (node.state_dir / f"sandboxes/{before}/writable.ext4").exists()
    client.one("RunControl/CancelRun", run_id=run)


def test_a_fork_that_is_refused_part_way_has_given_its_room_back(node):
    client = confined(node, "--max-sandboxes", 4, "--max-storage", "64Mi")
    source = start(client, SLEEP | {"resources": {"limits": {"ephemeral_storage_bytes": 24 << 20}}})
    for _ in range(3):
        assert "16 MiB left" in client.outcome("Sandboxes/ForkSandbox", {"id": source, "count": 3})[1]
        assert node.ok("ps", "-q", "--filter", f"owner={client.owner}") == source
    assert client.outcome("Sandboxes/ForkSandbox", {"id": source})[0] == "OK"


def test_quotas_of_storage_snapshots_secrets_and_environments(node):
    client = confined(node, "--max-sandboxes", 4, "--max-storage", "64Mi", "--max-snapshot-size", "12Mi")

    def limited(mib):
        return SLEEP | {"resources": {"limits": {"ephemeral_storage_bytes": mib << 20}}}

    shared, kept = start(client), start(client, limited(40), {"holdfast/keep-files": "true"})
    assert (
        "No space" in shell(client, shared, "dd if=/dev/zero of=/big bs=1M count=17; rm /big").stderr.decode()
    )
    client.one("RunControl/CancelRun", run_id=kept)
    assert "has 8 MiB left of its quota of 64 MiB" in attempt(client, limited(40))[1]
    client.one("Sandboxes/RemoveSandbox", id=kept)
    assert attempt(client, limited(40))[0] == "OK"

    shell(client, shared, "head -c 7000000 /dev/urandom >/noise")
    commits = [client.outcome("Snapshots/CreateSnapshot", {"sandbox": shared, "name": name}) for name in "ab"]
    assert [code for code, _ in commits] == ["OK", "RESOURCE_EXHAUSTED"], commits
    assert "its quota of 12 MiB" in attempt(client, limited(8) | {"rootfs_snapshot": {}})[1]

    for make, limit in [
        (lambda: secret(client, {"a": "b"}), "64 secrets"),
        (lambda: environment(client), "68 environments"),
    ]:
        with pytest.raises(grpc.RpcError, match=f"this client has {limit}"):
            for _ in range(70):
                make()
    assert secret(other := confined(node), {"a": "b"}) and environment(other)


def test_a_quota_of_memory_gives_each_sandbox_a_limit_or_refuses_it(node):
    client = confined(node, "--max-sandboxes", 2, "--max-memory", "256Mi")
    greedy = SLEEP | {"resources": {"limits": {"memory_bytes": 257 << 20}}}
    assert "has 256 MiB left of its quota" in attempt(client, greedy)[1]
    code, text = attempt(client)
    if node.capability("RUNSC_MEMORY_HARD_LIMIT")["state"] == "AVAILABLE":
        assert code == "OK" and f"memory_bytes: {128 << 20}" in text
    else:
        assert code == "FAILED_PRECONDITION" and "a memory limit" in text


def test_no_sandbox_reaches_more_than_the_widest_policy(node, outside, tmp_path):
    (tmp_path / "widest.toml").write_text('allowed_domains = ["api.test", "*.test.example"]')
    client = confined(node, "--widest-policy", tmp_path / "widest.toml")
    (tmp_path / "widest.toml").unlink()
    sandbox = start(client)
    outside.arrivals()
    assert (
        shell(client, sandbox, f"wget -qO- api.test; wget -qO- {WEB}/denied").stdout == b"hello api.test/\n"
    )
    payloads = b"".join(packet.payload for packet in outside.arrivals())
    assert b"api.test" in payloads and b"/denied" not in payloads

    def strict(**rules):
        return {"network": {"egress_policy": {"strict": rules}}}

    cidr = {"cidr": f"{WEB}/32", "protocol": 1, "ports": [{"start": 80, "end": 80}]}
    for wider in [
        {"network": {"mode": "NETWORK_MODE_DEFAULT"}},
        {"network": {"egress_policy": {"dns_deny": {"denied_domains": ["x.test"]}}}},
        strict(allowed_domains=["other.test"]),
        strict(allowed_cidrs=[cidr]),
        {"labels": {"holdfast/allow-domain": "api.test:22"}},
        {"labels": {"holdfast/allow-domain": "api.test", "holdfast/allow-private": "api.test"}},
    ]:
        network, labels = {"network": wider.get("network", {})}, wider.get("labels", {})
        for code, message in [
            attempt(client, SLEEP | network, labels),
            client.outcome("Sandboxes/SetEgressPolicy", {"id": sandbox} | wider),
            client.outcome("Sandboxes/ForkSandbox", {"id": sandbox, "config": network, "labels": labels}),
        ]:
            assert code == "PERMISSION_DENIED" and "which is: " in message and "api.test" in message, wider
    assert attempt(client, SLEEP | strict(allowed_domains=["a.test.example"]))[0] == "OK"

    # The operator may open a sandbox further, but the client gets no copy of it that is as open.
    node.ok("egress", "set", sandbox, "--allow-domain", "other.test")
    assert client.outcome("Sandboxes/ForkSandbox", {"id": sandbox})[0] == "PERMISSION_DENIED"
    assert client.outcome("Sandboxes/SetEgressPolicy", {"id": sandbox} | strict())[0] == "OK"


def test_nothing_of_the_hosts_is_for_a_confined_client(node):
    client, operator = confined(node), Reflected(channel_of(node.home / "client"))
    for config, labels in [
        ({"network": {"mode": "NETWORK_MODE_HOST"}}, {}),
        ({"image_mounts": [{"image": f"host:{node.home}/client", "target": "/m"}]}, {}),
        ({}, {"holdfast/publish": "127.0.0.1:18099:80"}),
    ]:
        code, message = attempt(client, SLEEP | config, labels)
        assert code == "PERMISSION_DENIED" and "a confined client cannot" in message
        assert attempt(operator, SLEEP | config, labels)[0] == "OK"


def test_the_cache_gives_nobody_an_image_that_anothers_login_fetched(node, busybox, tmp_path):
    alice, bob, address = confined(node), confined(node), "127.0.0.1:5078"
    hers = login(alice, json.dumps({"auths": {address: {"username": "user", "password": "word"}}}))
    (tmp_path / "htpasswd").write_text(f"user:{bcrypt.hashpw(b'word', bcrypt.gensalt(4)).decode()}\n")
    index = json.loads(sh(f"cat {busybox.removeprefix('oci:').split(':')[0]}/index.json"))
    names = [f"{address}/private", f"{address}/private@{index['manifests'][0]['digest']}"]

    def bobs_attempts():
        create = "EnvironmentControl/CreateEnvironment"
        return {bob.outcome(create, {"spec": {"image": {"ref": name}}})[0] for name in names}

    with registries.registry(
        tmp_path, address, auth={"htpasswd": {"realm": "test", "path": tmp_path / "htpasswd"}}
    ):
        registries.copy(
            busybox.removeprefix("oci:"),
            f"docker://{names[0]}",
            "--dest-creds=user:word",
            "--preserve-digests",
        )
        for name in names * 2:
            environment(alice, name, registry_credential_id=hers)
        assert bobs_attempts() == {"FAILED_PRECONDITION"}
    assert bobs_attempts() == {"FAILED_PRECONDITION"}
    assert all(node.ok("pull", name) for name in names)


def test_naming_a_private_layer_gives_nobody_its_content(node, busybox_layer, tmp_path):
    """Bob's registry says that it has every blob, and Alice's serves his manifests as they are."""
    alice, bob, shared, bobs = confined(node), confined(node), "127.0.0.1:5079", "127.0.0.1:5080"
    secret_word, layout = secrets.token_hex().encode(), tmp_path
    private = images.apart(images.entry("secret", secret_word))
    manifests = {
        "copy": images.add_manifest(layout, [busybox_layer, private]),
        "on-top": images.add_manifest(layout, [busybox_layer, private, images.layer(images.entry("own"))]),
    }
    may_read, downloads = {"alice"}, []

    def serve(request):
        _, _, repository, kind, name = request.path.split("/")
        if repository == "alice" and not request.headers["Authorization"]:
            return registries.reply(request, 401, WWW_Authenticate='Basic realm="r"')
        data = images.blob_path(
            layout, manifests[name]["digest"] if kind == "manifests" else name
        ).read_bytes()
        if data == private.blob and repository not in may_read:
            is_bobs = request.headers["Host"] == bobs
            return registries.reply(request, 200 if is_bobs else 404, bytes(len(data)) if is_bobs else b"")
        downloads.extend([repository] * (data == private.blob and request.command == "GET"))
        return registries.reply(request, 200, data)

    names = [f"{host}/bob:{tag}" for host in (shared, bobs) for tag in manifests]
    with registries.web_server(shared, serve), registries.web_server(bobs, serve):
        hers = login(alice, json.dumps({"auths": {shared: {"username": "user", "password": "word"}}}))
        environment(alice, f"{shared}/alice:copy", registry_credential_id=hers)
        for name in names:
            code, said = bob.outcome(
                "EnvironmentControl/CreateEnvironment", {"spec": {"image": {"ref": name}}}
            )
            assert code == "FAILED_PRECONDITION" and "layer 2 of" in said, name
        assert downloads == ["alice"]

        may_read.add("bob")
        for name in names:
            assert shell(bob, sandbox := start(bob, image=name), "cat /secret").stdout == secret_word
            node.ok("rm", "-f", sandbox)
        # Only the registry that had never given it had to do so, and once.
        assert downloads == ["alice", "bob"]


@pytest.mark.parametrize("by", ["owner", "id", "directory, of a certificate with no record"])
def test_a_revoked_clients_streams_end_and_nobody_elses(node, by):
    if by == "owner":
        client = confined(node)
        name, homes = client.owner, [client.home, confined(node, owner=client.owner).home]
    else:
        homes = [context(node)]
        [row] = [one for one in json.loads(listed(node)) if one["dir"] == str(homes[0])]
        name = row["id"] if by == "id" else homes[0]
        if by != "id":
            sh(f"rm {node.home}/tls/clients/{row['id']}*")
        client = Reflected(channel_of(homes[0]))
    neighbour, ended = confined(node), {}

    def read(key, stream):
        with contextlib.suppress(grpc.RpcError):
            list(stream)
        ended[key] = time.monotonic()

    sandbox, other = start(client), start(neighbour)
    command = {"argv": ["sleep", "599"]}
    streams = {
        "watch": client.stream("RunControl/WatchRun", {"run_id": sandbox}),
        "output": client.stream("NodeSandbox/ReadOutput", {"allocation_id": sandbox, "follow": True}),
        "command": client.stream("NodeSandbox/Exec", {"allocation_id": sandbox, "spec": command}),
        "neighbour": neighbour.stream("RunControl/WatchRun", {"run_id": other}),
    }
    for item in streams.items():
        threading.Thread(target=read, args=item, daemon=True).start()
    wait_for(lambda: "sleep 599" in node.shell(sandbox, "ps"))
    assert not ended
    assert len(node.ok("context", "--config", node.config, "--revoke", name).split()) == len(homes)
    revoked = time.monotonic()
    wait_for(lambda: len(ended) == 3, 10)
    print(f"the streams ended {max(ended.values()) - revoked:.2f} s after the command")
    wait_for(lambda: "sleep 599" not in node.shell(sandbox, "ps"))
    for home in homes:
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAUTHENTICATED.*has been revoked"):
            Reflected(channel_of(home))
    assert "whose rights have changed" in node.log.read_text()
    assert "neighbour" not in ended and neighbour.outcome(LIST, {})[0] == "OK"
    assert node.sandbox(sandbox)["state"] == "ACTIVE"


def listed(node):
    return node.ok("context", "--config", node.config, "--list", "--json")


@pytest.mark.parametrize("damage", ["rm {}", "echo '{{' >{}", "sed -i s/confinement/other/ {}"])
def test_a_confined_certificate_without_its_terms_gets_nothing(node, damage):
    client = confined(node, "--max-sandboxes", 2, "--max-cpus", "1.5")
    [row] = [one for one in json.loads(listed(node)) if one["owner"] == client.owner]
    assert (row["state"], row["maxSandboxes"], row["maxCpuMilli"], row["maxMemoryBytes"]) == (
        "VALID",
        2,
        1500,
        None,
    )
    [file] = (node.home / "tls/clients").glob(f"{row['id']}*")
    sh(damage.format(file))
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        Reflected(channel_of(client.home))
    wait_for(lambda: client.outcome(LIST, {})[0] == "UNAUTHENTICATED", 10)
    file.unlink(missing_ok=True)


def test_an_agent_that_knows_no_confinement_would_not_trust_a_confined_certificate(node):
    def verdict(home):
        return sh(f"openssl verify -purpose sslclient -CAfile {home}/ca.pem {home}/client.pem 2>&1 || :")

    assert verdict(context(node)).strip().endswith("OK")
    assert "unable to get local issuer" in verdict(context(node, "--owner", "anyone"))


def test_only_a_confined_certificate_needs_a_writable_directory(node, tmp_path):
    sh(f"mount --bind -o ro {node.home}/tls {node.home}/tls")
    try:
        assert Reflected(channel_of(context(node))).outcome(LIST, {})[0] == "OK"
        refusal = node.refusal("context", "--config", node.config, "--owner", "a", tmp_path / "made")
        assert "Read-only" in refusal and not (tmp_path / "made").exists()
    finally:
        sh(f"umount {node.home}/tls")


def test_the_sdk_works_as_a_confined_client(node):
    client = AxernClient.from_context(
        str(context(node, "--owner", "sdk", "--max-sandboxes", 1) / "config.json")
    )
    for _ in range(2):
        with Sandbox(client=client, image="template:box") as sandbox:
            sandbox.write_text("/note", "mine")
            assert node.shell(sandbox.run_id, "cat /note") == "mine"
            assert node.sandbox(sandbox.run_id)["owner"] == "sdk"


def test_context_names_what_is_wrong_and_makes_nothing(node, tmp_path):
    (tmp_path / "header.toml").write_text('injected_headers = ["api.test:X-Key=secret:a/b"]')
    made, before = tmp_path / "made", listed(node)
    for flags, words in [
        (["--max-memory", "1Gi", made], "--owner"),
        (["--max-sandboxes", "2", made], "--owner"),
        (["--owner", "Team A", made], "small letters"),
        (["--owner", "a", "--max-memory", "64Mi", made], "lower --max-sandboxes"),
        (["--owner", "a", "--widest-policy", tmp_path / "header.toml", made], "can inject no header"),
        (["--owner", "a", "--widest-policy", tmp_path / "absent.toml", made], "absent.toml"),
        (["--revoke", "nobody"], "is no owner, id, directory or file"),
        (["--revoke", node.home / "client/ca.pem"], "the authority's certificate"),
        (["--revoke", node.home / "client/client.key"], "client.key"),
    ]:
        done = holdfast("context", "--config", node.config, *flags)
        assert done.returncode != 0 and words in done.stderr, done.stderr
    assert not made.exists() and listed(node) == before
