"""What the binary speaks, against the descriptors in the published axern-sdk 0.7.0."""

import importlib
import importlib.metadata

import pytest
from google.protobuf import descriptor_pb2

from support.agent import BINARY

SHARED = [
    "axern/common/file/v1/file.proto",
    "axern/control/admin/v1/node.proto",
    "axern/control/capability/v1/capability.proto",
    "axern/control/common/v1/common.proto",
    "axern/control/environment/v1/environment.proto",
    "axern/control/run/v1/run.proto",
    "axern/node/sandbox/v1/node.proto",
]


@pytest.fixture(scope="module")
def ours():
    binary = BINARY.read_bytes()
    built = (path.read_bytes() for path in BINARY.parent.glob("build/holdfast-*/out/descriptors.bin"))
    embedded = next(descriptors for descriptors in built if descriptors in binary)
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


def test_every_public_file_is_compared(ours):
    assert importlib.metadata.version("axern-sdk") == "0.7.0"
    assert sorted(name for name in ours if name.startswith("axern/") and "/private/" not in name) == SHARED


@pytest.mark.parametrize("name", SHARED)
def test_names_numbers_and_types_match_the_sdk(ours, name):
    module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
    published = declarations(descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
    declared = declarations(ours[name])
    assert declared and declared == {key: published.get(key) for key in declared}
