"""The part of holdfast.agent.v1 that this package calls.

Generated code would import the SDK's `Run`, whose numbers differ between versions. So the messages are declared here, without it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import grpc
from axern_sdk import AxernClient
from axern_sdk._internal.errors import sandbox_rpc_error
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "holdfast.agent.v1"
# NUMBER NAME TYPE. A type may be marked as optional (?) or repeated (*). A message that is the SDK's is given as bytes.
MESSAGES = {
    "LabelsEntry": "1 key string, 2 value string",
    "DescribeSandboxesRequest": "1 ids string*, 3 with_usage bool",
    "SandboxDescription": "6 storage_limit_bytes uint64?, 9 seconds_left uint64?, 13 usage SandboxUsage",
    "SandboxUsage": """1 cpu_micros uint64?, 2 memory_bytes uint64?, 3 peak_memory_bytes uint64?, 4 storage_bytes uint64?,
        5 files uint64?, 8 received_bytes uint64?, 9 sent_bytes uint64?""",
    "ExtendSandboxRequest": "1 id string, 2 timeout_seconds uint32?, 3 idle_timeout_seconds uint32?",
    "PauseSandboxRequest": "1 id string",
    "PauseSandboxResponse": "1 id string",
    "ForkSandboxRequest": "1 id string, 2 count uint32, 3 config bytes, 4 labels LabelsEntry*, 5 allow_secrets bool, "
    "6 header_values LabelsEntry*",
    "ForkSandboxResponse": "1 ids string*",
    "SetEgressPolicyRequest": "1 id string, 2 network bytes, 3 labels LabelsEntry*, 4 header_values LabelsEntry*",
    "SetEgressPolicyResponse": "2 warning string?",
    "ForwardPortRequest": "1 id string, 2 port uint32, 3 data bytes",
    "ForwardPortResponse": "1 data bytes",
    "CreateSnapshotRequest": "1 sandbox string, 2 name string, 3 with_memory bool, 4 stop bool, 5 replace bool, 6 allow_secrets bool",
    "Snapshot": """1 id string, 2 name string?, 3 has_memory bool, 4 size_bytes uint64, 5 created_unix_millis uint64,
        7 parent string, 9 damage string?, 10 not_restorable string?""",
    "ListSnapshotsRequest": "1 all bool",
    "RemoveSnapshotRequest": "1 name string",
    "RemoveSnapshotResponse": "1 id string",
    "ExportSnapshotRequest": "1 name string",
    "ExportSnapshotResponse": "1 chunk bytes",
    "PushSnapshotRequest": "1 name string, 2 reference string, 3 docker_config bytes",
    "PushSnapshotResponse": "1 digest string",
}
# The service, the request and the reply.
METHODS = {
    "DescribeSandboxes": ("Sandboxes", "DescribeSandboxesRequest", "SandboxDescription"),
    "ExtendSandbox": ("Sandboxes", "ExtendSandboxRequest", "SandboxDescription"),
    "PauseSandbox": ("Sandboxes", "PauseSandboxRequest", "PauseSandboxResponse"),
    "UnpauseSandbox": ("Sandboxes", "PauseSandboxRequest", "PauseSandboxResponse"),
    "ForkSandbox": ("Sandboxes", "ForkSandboxRequest", "ForkSandboxResponse"),
    "SetEgressPolicy": ("Sandboxes", "SetEgressPolicyRequest", "SetEgressPolicyResponse"),
    "CreateSnapshot": ("Snapshots", "CreateSnapshotRequest", "Snapshot"),
    "ListSnapshots": ("Snapshots", "ListSnapshotsRequest", "Snapshot"),
    "RemoveSnapshot": ("Snapshots", "RemoveSnapshotRequest", "RemoveSnapshotResponse"),
    "ExportSnapshot": ("Snapshots", "ExportSnapshotRequest", "ExportSnapshotResponse"),
    "PushSnapshot": ("Snapshots", "PushSnapshotRequest", "PushSnapshotResponse"),
}

T = TypeVar("T")


def declare() -> Any:
    # In proto2 every field knows whether it was set, and the bytes are the same.
    file = cast(Any, descriptor_pb2).FileDescriptorProto(
        name="holdfast.proto", package=PACKAGE, syntax="proto2"
    )
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, marked in map(str.split, fields.split(",")):
            kind, label = marked.rstrip("?*"), "LABEL_REPEATED" if marked.endswith("*") else "LABEL_OPTIONAL"
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": kind}
                if kind in MESSAGES
                else {"type": f"TYPE_{kind.upper()}"}
            )
            message.field.add(name=field_name, number=int(number), label=label, **typed)
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name


CLASSES = {name: message_factory.GetMessageClass(declared) for name, declared in declare().items()}


@contextlib.contextmanager
def sdk_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise sandbox_rpc_error(error, operation=operation) from error


def stream(client: AxernClient, method: str, **fields: object) -> Iterator[Any]:
    """A field that is None is left out. The agent bounds each of these calls, so they have no deadline."""
    service, request, reply = METHODS[method]
    stub = client._channel.unary_stream(
        f"/{PACKAGE}.{service}/{method}", CLASSES[request].SerializeToString, CLASSES[reply].FromString
    )
    with sdk_errors(method):
        yield from stub(CLASSES[request](**fields))


def call(client: AxernClient, method: str, **fields: object) -> Any:
    [reply] = stream(client, method, **fields)
    return reply


def entries(table: dict[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in table.items()]


def read(kind: type[T], *messages: Any) -> T:
    """A dataclass with the fields of these messages. Those that they lack keep their defaults."""
    found = {field.name: value for message in messages for field, value in message.ListFields()}
    names = {field.name for field in dataclasses.fields(cast(Any, kind))}
    return kind(**{name: value for name, value in found.items() if name in names})
