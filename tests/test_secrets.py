"""Stored secrets: used by id, encrypted at rest, and never given back."""

import hashlib
import json
import secrets
import shutil
import signal

import bcrypt
import grpc
import pytest
from axern.control.secret.v1 import secret_pb2 as pb
from axern.control.secret.v1.secret_pb2_grpc import SecretControlStub
from axern_sdk import AxernClient

from support import registries
from support.agent import Agent
from support.sdk import NEWEST, in_sdk
from vm import REPO

VALUE = f"sk{secrets.token_hex(12)}"
REGISTRY = "127.0.0.1:5077"


@pytest.fixture(scope="module")
def agent(tmp_path_factory, outside):
    home = tmp_path_factory.mktemp("agent")
    shared = Agent(home, f'secrets.key_file = "{home}/keys/key"')
    yield shared.start()
    shared.close()


@pytest.fixture
def control(agent):
    return SecretControlStub(agent.channel())


def create(control, values, kind=pb.SECRET_TYPE_OPAQUE, **fields):
    return control.CreateSecret(pb.CreateSecretRequest(type=kind, string_data=values, **fields)).secret


def refused(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as refusal:
        call(*arguments, **options)
    return refusal.value.code().name


def test_a_secret_serves_variables_and_files_and_is_readable_nowhere(agent, control, busybox, tmp_path):
    secret = create(control, {"key": VALUE, "another": "x"}, labels={"team": "a"})
    assert (secret.namespace, secret.data_keys, len(secret.id)) == ("default", ["another", "key"], 40)
    agent.stop(signal.SIGKILL)
    agent.start()
    control = SecretControlStub(agent.channel())
    assert (
        in_sdk(NEWEST, f"unix:{agent.socket}", "with_secrets", busybox, secret.id)
        == f"{VALUE} unset {VALUE} 440\n"
    )
    flags = ["--secret-env", f"A=secret:{secret.id}/key", "--secret-file", f"secret:{secret.id}/key"]
    agent.output(busybox, '[ -n "$A" ] && [ "$A" = "$(cat /run/secrets/key)" ]', *flags)

    replies = [
        control.GetSecret(pb.GetSecretRequest(secret_id=secret.id)),
        control.ListSecrets(pb.ListSecretsRequest(filter={"labels": {"team": "a"}})),
    ]
    assert [replies[0].secret, *replies[1].secrets] == [secret, secret]
    assert secret.id in agent.ok("secrets") and VALUE not in agent.ok("secrets", "--json") + agent.ok(
        "inspect", agent.latest()
    )
    assert agent.places_with(VALUE) == agent.places_with(VALUE.encode().hex()) == []
    assert (agent.config.parent / "keys/key").stat().st_mode & 0o777 == 0o600
    assert agent.ok("secrets", "rm", secret.id) == secret.id
    assert "there is no secret" in agent.refusal("run", *flags, busybox, "true")


def test_what_is_wrong_with_a_secret_or_its_use_is_refused(agent, control, busybox, tmp_path):
    for values, kind in [
        ({}, pb.SECRET_TYPE_OPAQUE),
        ({"a": "b"}, pb.SECRET_TYPE_UNSPECIFIED),
        ({"a b": "c"}, pb.SECRET_TYPE_OPAQUE),
        ({"a": "b" * 65536}, pb.SECRET_TYPE_OPAQUE),
        ({"a": "{}"}, pb.SECRET_TYPE_DOCKER_CONFIG_JSON),
        ({".dockerconfigjson": "{"}, pb.SECRET_TYPE_DOCKER_CONFIG_JSON),
    ]:
        assert refused(create, control, values, kind) == "INVALID_ARGUMENT", values
    for name in ("", "../holdfast.db", "sec-1", "a" * 253):
        assert refused(control.DeleteSecret, pb.DeleteSecretRequest(secret_id=name)) == "NOT_FOUND"
    (tmp_path / "value").write_text("x\n")
    own, foreign = (
        agent.ok("secrets", "create", f"key=@{tmp_path}/value", "--namespace", name)
        for name in ("default", "b")
    )
    assert agent.output(busybox, "echo $A", "--secret-env", f"A=secret:{own}/key") == "x\n"
    assert 'in the namespace "default"' in agent.refusal(
        "run", "--secret-env", f"A=secret:{foreign}/key", busybox, "true"
    )
    assert 'no key "other"' in agent.refusal("run", "--secret-env", f"A=secret:{own}/other", busybox, "true")
    assert "A=secret:ID/KEY" in agent.refusal("run", "--secret-env", f"A={own}/key", busybox, "true")
    for values, cause in [
        (["key=value"], "is no secret"),
        (["@key.txt"], "NAME=@key.txt"),
        (["key=@/dev/null"], "is empty"),
        ([f"key=@{tmp_path}/value"] * 2, "given twice"),
    ]:
        assert cause in agent.refusal("secrets", "create", *values)


def test_a_file_of_several_lines_comes_back_whole(agent, busybox, tmp_path):
    (tmp_path / "key").write_text(text := f"-----BEGIN KEY-----\n{VALUE}\n-----END KEY-----\n")
    secret = agent.ok("secrets", "create", f"key=@{tmp_path}/key")
    digest = agent.output(busybox, "sha256sum </run/secrets/key", "--secret-file", f"secret:{secret}/key")
    assert digest.split()[0] == hashlib.sha256(text.encode()).hexdigest()


def test_a_private_image_is_pulled_with_a_login_by_id(agent, control, busybox, tmp_path):
    client, image = AxernClient(f"unix:{agent.socket}"), f"{REGISTRY}/private:1"
    logins = {
        password: json.dumps({"auths": {REGISTRY: {"username": "user", "password": password}}})
        for password in ("wrong", VALUE)
    }
    wrong, right = (
        create(control, {".dockerconfigjson": login}, pb.SECRET_TYPE_DOCKER_CONFIG_JSON).id
        for login in logins.values()
    )
    (tmp_path / "htpasswd").write_text(f"user:{bcrypt.hashpw(VALUE.encode(), bcrypt.gensalt(4)).decode()}\n")
    with registries.registry(
        tmp_path, REGISTRY, auth={"htpasswd": {"realm": "test", "path": tmp_path / "htpasswd"}}
    ):
        registries.copy(busybox.removeprefix("oci:"), f"docker://{image}", f"--dest-creds=user:{VALUE}")
        for secret, code in [
            ("", "FAILED_PRECONDITION"),
            (wrong, "FAILED_PRECONDITION"),
            ("sec-1", "NOT_FOUND"),
            (create(control, {"a": "b"}).id, "INVALID_ARGUMENT"),
        ]:
            assert refused(client.create_environment, image_ref=image, registry_credential_id=secret) == code
        environment = client.create_environment(image_ref=image, registry_credential_id=right)
    assert environment.spec.image.registry_credential_id == right and agent.places_with(VALUE) == []


def test_the_stored_form_opens_under_its_own_key_only(new_agent, busybox, tmp_path):
    golden, key = REPO / "tests/golden/secrets", tmp_path / "key"
    agent = new_agent(f'secrets.key_file = "{key}"').start()
    [file] = golden.glob("sec-*.json")
    (agent.state_dir / "secrets").mkdir()
    shutil.copy(file, agent.state_dir / "secrets")
    use = ["run", "--deny-all", "--secret-env", f"A=secret:{file.stem}/key", busybox, "sh", "-c", "echo $A"]
    assert "secrets.key_file" in agent.refusal(*use)
    assert "is gone; put it back" in agent.refusal("secrets", "create", "PATH")
    key.write_text("0" * 64)
    assert "under another key" in agent.refusal(*use)
    shutil.copy(golden / "key", key)
    assert agent.ok(*use) == "an example"
    (agent.state_dir / "secrets" / file.name).write_text("{")
    assert (
        "is damaged" in agent.refusal(*use)
        and file.stem in agent.ok("secrets")
        and agent.ok("secrets", "rm", file.stem)
    )

    inside = new_agent(f'secrets.key_file = "{tmp_path}/state/key"', state_dir=tmp_path / "state").start()
    assert "outside state_dir" in inside.refusal("secrets", "create", "PATH")
