"""What the binary speaks in each dialect, against the descriptors in each published version of axern-sdk."""

import functools

import pytest
from google.protobuf import descriptor_pb2

from support.agent import BINARY
from support.sdk import VERSIONS, dialect_of, in_sdk

SHARED = [
    "axern/common/file/v1/file.proto",
    "axern/control/admin/v1/node.proto",
    "axern/control/admin/v1/reliability.proto",
    "axern/control/capability/v1/capability.proto",
    "axern/control/common/v1/common.proto",
    "axern/control/environment/v1/environment.proto",
    "axern/control/run/v1/run.proto",
    "axern/control/secret/v1/secret.proto",
    "axern/control/tunnel/v1/tunnel.proto",
    "axern/node/sandbox/v1/node.proto",
    "axern/tunnel/v1/tunnel.proto",
]


@functools.cache
def ours(dialect):
    binary = BINARY.read_bytes()
    built = BINARY.parent.glob(f"build/holdfast-*/out/descriptors-{dialect.lower()}.bin")
    embedded = next(
        descriptors for descriptors in (path.read_bytes() for path in built) if descriptors in binary
    )
    return {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(embedded).file}


def shape_of(message):
    def oneof(field):
        return message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None

    fields = {
        f.name: (f.number, f.type, f.type_name, f.label, f.proto3_optional, oneof(f)) for f in message.field
    }
    return fields, {nested.name: shape_of(nested) for nested in message.nested_type}


def declarations(file):
    found = {message.name: shape_of(message) for message in file.message_type}
    found |= {enum.name: {value.name: value.number for value in enum.value} for enum in file.enum_type}
    for service in file.service:
        for m in service.method:
            found[f"{service.name}/{m.name}"] = (
                m.input_type,
                m.output_type,
                m.client_streaming,
                m.server_streaming,
            )
    return {f"{file.package}.{name}": shape for name, shape in found.items()}


def test_every_public_file_is_compared():
    assert (
        sorted(name for name in ours("A") if name.startswith("axern/") and "/private/" not in name) == SHARED
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_names_numbers_and_types_match_the_sdk(version):
    dialect, published, declared = dialect_of(version), {}, {}
    for name, encoded in in_sdk(version, "", "descriptors", *SHARED).items():
        published |= declarations(descriptor_pb2.FileDescriptorProto.FromString(bytes.fromhex(encoded)))
        declared |= declarations(ours(dialect)[name])
    if dialect == "B" and version != "0.8.0":
        del declared["axern.control.common.v1.ImageMount"][0]["readonly"]
    assert len(declared) > 100 and declared == {key: published.get(key) for key in declared}
