"""A control plane that receives reports. It shares nothing with the agent: the snapshot's type is
the published SDK's, and the private envelope around it is declared here by its field numbers.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from axern.control.capability.v1 import capability_pb2
from axern.control.common.v1 import common_pb2
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from .contract import assert_valid, available
from .system import wait_for

QUANTITY = ".axern.control.common.v1.ResourceQuantity"
ENVELOPE = {
    "Request": {1: "node_id string", 2: "summary Summary"},
    "Summary": {
        1: "instance string",
        2: "sequence int64",
        5: "components Components",
        7: "state int32",
        8: "labels Label repeated",
        9: "snapshot .axern.control.capability.v1.CapabilitySnapshot",
        10: f"capacity {QUANTITY}",
        11: f"allocatable {QUANTITY}",
        12: "budget Budget",
    },
    "Label": {1: "key string", 2: "value string"},
    "Components": {1: "agent Agent"},
    "Agent": {2: "ready bool", 4: "running string repeated"},
    "Budget": {
        1: "source int64",
        2: "limit int64",
        3: "limit_is_finite bool",
        4: "reserve int64",
        8: "mode int32",
    },
}


def request_type():
    field_type = descriptor_pb2.FieldDescriptorProto
    imports = [capability_pb2.DESCRIPTOR.name, common_pb2.DESCRIPTOR.name]
    file = descriptor_pb2.FileDescriptorProto(
        name="envelope.proto", package="envelope", syntax="proto3", dependency=imports
    )
    for message_name, fields in ENVELOPE.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, kind, *repeated = declaration.split()
            label = field_type.LABEL_REPEATED if repeated else field_type.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            field.type = getattr(field_type, f"TYPE_{kind.upper()}", field_type.TYPE_MESSAGE)
            if field.type == field_type.TYPE_MESSAGE:
                field.type_name = kind
    descriptor = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(descriptor.message_types_by_name["Request"])


Request = request_type()


@dataclass
class Report:
    received_ns: int
    node_id: str
    summary: object
    client_names: list

    @property
    def available(self):
        return available(self.summary.snapshot)


class Receiver:
    def __init__(self, port=0, credentials=None, host="127.0.0.1"):
        self.reports = []
        method = grpc.unary_unary_rpc_method_handler(self._receive, Request.FromString)
        service = grpc.method_handlers_generic_handler(
            "axern.private.control.node.v1.NodeControl", {"ReportNode": method}
        )
        self._server = grpc.server(ThreadPoolExecutor(2), handlers=[service])
        address = f"{host}:{port}"
        self.port = (
            self._server.add_secure_port(address, credentials)
            if credentials
            else self._server.add_insecure_port(address)
        )
        self._server.start()

    def _receive(self, request, context):
        self.reports.append(
            Report(time.time_ns(), request.node_id, request.summary, list(context.peer_identities() or []))
        )
        return b""

    def next(self, wanted=lambda _: True, seconds=30):
        """The first report from now on that is `wanted`."""
        seen = len(self.reports)
        return wait_for(lambda: next(filter(wanted, self.reports[seen:]), None), seconds)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Every report that arrived must have been valid, and in order."""
        self._server.stop(0).wait()
        latest = {}
        for report in self.reports:
            summary, budget = report.summary, report.summary.budget
            assert_valid(summary.snapshot, report.received_ns)
            assert summary.instance and summary.sequence > latest.get(summary.instance, 0)
            latest[summary.instance] = summary.sequence
            ceiling = min(budget.source, budget.limit) if budget.limit_is_finite else budget.source
            assert summary.allocatable.memory_bytes == ceiling - budget.reserve
            assert (budget.mode, budget.reserve > 0) in [(1, True), (2, False)]
