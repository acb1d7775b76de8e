"""A control plane that only receives summaries."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from .contract import Order, assert_valid_summary, available
from .private import pb
from .system import wait_for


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
        method = grpc.unary_unary_rpc_method_handler(self._receive, pb.Report.FromString)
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
        order = Order()
        for report in self.reports:
            assert_valid_summary(report.summary, report.received_ns)
            order.follow(report.summary)
