"""The node's stored secrets. The SDK has the messages, and no method for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from axern.control.secret.v1 import secret_pb2, secret_pb2_grpc
from axern_sdk import AxernClient

from ._wire import sdk_errors


@dataclass(frozen=True)
class SecretValue:
    """Names one value of a stored secret, for an injected header. `scheme` is a word such as Bearer."""

    secret_id: str
    key: str
    scheme: str = ""

    def __str__(self) -> str:
        return f"{self.scheme} secret:{self.secret_id}/{self.key}".lstrip()


@dataclass(frozen=True)
class Secret:
    id: str
    namespace: str
    keys: tuple[str, ...]

    def value(self, key: str, scheme: str = "") -> SecretValue:
        return SecretValue(self.id, key, scheme)


def stub(client: AxernClient) -> Any:
    return secret_pb2_grpc.SecretControlStub(client._channel)


def read(secret: Any) -> Secret:
    return Secret(secret.id, secret.namespace, tuple(secret.data_keys))


def create_secret(client: AxernClient, values: Mapping[str, str], *, namespace: str = "default") -> Secret:
    """With the one key .dockerconfigjson, it is a registry login."""
    kind = "SECRET_TYPE_DOCKER_CONFIG_JSON" if ".dockerconfigjson" in values else "SECRET_TYPE_OPAQUE"
    request = secret_pb2.CreateSecretRequest(namespace=namespace, type=kind, string_data=values)
    with sdk_errors("CreateSecret"):
        return read(stub(client).CreateSecret(request).secret)


def secrets(client: AxernClient) -> list[Secret]:
    """The newest first."""
    request = secret_pb2.ListSecretsRequest()
    found: list[Secret] = []
    with sdk_errors("ListSecrets"):
        while True:
            page = stub(client).ListSecrets(request)
            found += map(read, page.secrets)
            if not page.next_cursor:
                return found
            request.filter.cursor = page.next_cursor


def remove_secret(client: AxernClient, secret: Secret | str) -> None:
    request = secret_pb2.DeleteSecretRequest(secret_id=secret if isinstance(secret, str) else secret.id)
    with sdk_errors("DeleteSecret"):
        stub(client).DeleteSecret(request)
