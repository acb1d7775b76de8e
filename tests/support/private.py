"""The private messages between a node and its control plane, declared by their field numbers. They share
nothing with the agent, and the public types in them are the published SDK's.
"""

from types import SimpleNamespace

from axern.control.capability.v1 import capability_pb2
from axern.control.common.v1 import common_pb2
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

SHORT = {
    "Time": ".google.protobuf.Timestamp",
    "Quantity": ".axern.control.common.v1.ResourceQuantity",
    "Resources": ".axern.control.common.v1.ResourceSpec",
    "Network": ".axern.control.common.v1.NetworkSpec",
    "Snapshot": ".axern.control.capability.v1.CapabilitySnapshot",
    "Conditions": ".axern.control.capability.v1.CapabilityConditionSet",
    "Requirement": ".axern.control.capability.v1.CapabilityRequirement",
    "Extension": ".axern.control.capability.v1.ExtensionCapabilityRequirement",
}
# A type ends in * if it is repeated, and in ? if it may be absent.
MESSAGES = {
    "Empty": "",
    "Pair": "1 key string, 2 value string",
    "Enrol": "1 node_id string, 2 token string, 3 csr bytes",
    "Renew": "1 node_id string, 2 csr bytes",
    "Issued": "1 pem bytes",
    "Report": "1 node_id string, 2 summary Summary, 3 target string",
    "Leases": "1 leases Lease*",
    "Lease": "1 id string, 2 ttl int64",
    "Summary": """1 instance string, 2 sequence int64, 3 collected_at Time, 4 pools Pools, 5 components Components,
        7 state int32, 8 labels Pair*, 9 snapshot Snapshot, 10 capacity Quantity, 11 allocatable Quantity,
        12 budget Budget, 13 diagnostics Diagnostics""",
    "Pools": "1 slots Pool",
    "Pool": "1 using int32, 2 idle int32, 3 capacity int32",
    "Components": "1 agent Agent",
    "Agent": "1 state int32, 2 ready bool, 3 count int32, 4 running string*, 5 active string*",
    "Budget": """1 source int64, 2 limit int64, 3 limit_is_finite bool, 4 reserve int64, 5 identity string,
        6 sampled_at Time, 8 mode int32""",
    "Diagnostics": "1 memory Memory, 2 storage Storage*",
    "Memory": "1 committed int64, 2 debt int64",
    "Storage": """2 capacity int64, 3 used int64, 4 available int64, 5 inodes int64, 8 collected bool, 9 error string,
        10 reserve int64, 11 charged int64, 12 allocatable int64, 13 allocations int64, 14 filesystem string""",
    "LifecycleBatch": "1 node_id string, 2 items Observation*",
    "Observation": """1 id string, 2 state int32, 3 exit_code int32?, 4 message string, 5 observed_at Time,
        6 ready bool, 8 diagnostic int32""",
    "ConditionBatch": "1 node_id string, 2 items ConditionReport*",
    "ConditionReport": "1 id string, 2 set Conditions",
    "Watch": "1 node_id string, 2 after int64",
    "Grants": "1 grants Grant*, 2 revision int64",
    "Grant": """1 id string, 2 allocation string, 3 hash string, 4 expires_at Time, 5 revoked bool, 6 purpose int32,
        7 revision int64""",
    "Create": "1 id string, 2 node_id string, 3 config Config, 4 ttl int64",
    "Created": "1 id string, 2 verified Conditions",
    "Delete": "1 id string, 2 node_id string, 3 timeout int64, 4 output_expires_ns int64",
    "Get": "1 id string, 2 node_id string",
    "State": "1 state int32, 2 exit_code int32?, 3 message string, 4 verified Conditions, 5 diagnostic int32",
    "Config": """2 digest string, 3 image string, 4 argv string*, 5 cwd string, 6 env Pair*, 7 mounts Mount*,
        8 resources Resources, 9 extensions Extension*, 11 read_only bool, 12 network Network, 13 rootfs string,
        14 stdout_path string, 16 secret_env Pair*, 17 secret_files SecretFile*, 18 credential Credential,
        20 image_mounts ImageMount*, 21 requirements Requirement*""",
    "Mount": "1 type string, 2 source string, 3 target string, 4 options string*",
    "ImageMount": "1 image string, 2 target string",
    "SecretFile": "1 path string, 2 content bytes, 3 mode uint32",
    "Credential": "1 json string",
}


def declare():
    kinds = descriptor_pb2.FieldDescriptorProto
    imports = [module.DESCRIPTOR.name for module in (capability_pb2, common_pb2, timestamp_pb2)]
    file = descriptor_pb2.FileDescriptorProto(
        name="envelope.proto", package="envelope", syntax="proto3", dependency=imports
    )
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, marked in map(str.split, filter(None, fields.split(","))):
            label = kinds.LABEL_REPEATED if marked.endswith("*") else kinds.LABEL_OPTIONAL
            field, kind = message.field.add(name=name, number=int(number), label=label), marked.rstrip("*?")
            field.type = getattr(kinds, f"TYPE_{kind.upper()}", kinds.TYPE_MESSAGE)
            if field.type == kinds.TYPE_MESSAGE:
                field.type_name = SHORT.get(kind, kind)
            if marked.endswith("?"):
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{name}")
    declared = descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{name: message_factory.GetMessageClass(declared[name]) for name in MESSAGES})


pb = declare()
