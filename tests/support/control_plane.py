"""A control plane, in grpcio. It refuses whatever breaks the contract, and can be made to misbehave."""

import hashlib
import secrets
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
from cryptography import x509
from grpc import StatusCode as Code

from . import contract
from .private import pb
from .receiver import Report
from .spiffe import CONTROLD, DAY, NODE, Issuer
from .system import wait_for

PACKAGE = "axern.private.control.node.v1"
ENDPOINT, ENROLMENT = "127.0.0.1:24000", "127.0.0.1:24002"
STARTING, ACTIVE, STOPPED = 2, 3, 4


class ControlPlane:
    def __init__(self):
        self.issuer = Issuer()
        self.server_pair, self.client_roots = self.issuer.pair(CONTROLD), self.issuer.pem
        # By token: the CSR that it was spent on.
        self.tokens, self.lifetime, self.node_name, self.revoked = {}, DAY, NODE, set()
        # By allocation: the seconds that each report renews its lease for.
        self.leases = {}
        # By method: called with each request and its context, before the request is taken, and after.
        self.before, self.after = {}, {}
        self.calls, self.serials, self.violations = defaultdict(list), [], []
        self.reports, self.observations, self.conditions = [], [], defaultdict(list)
        self._order, self._grants, self._granted, self._server = (
            contract.Order(),
            [],
            threading.Condition(),
            None,
        )

    def start(self):
        control = {
            "ReportNode": (self._report, pb.Report),
            "BatchReportAllocationLifecycle": (self._lifecycle, pb.LifecycleBatch),
            "BatchReportAllocationCapabilityConditions": (self._conditions, pb.ConditionBatch),
            "WatchAllocationAccessGrants": (self._watch, pb.Watch),
        }
        enrolment = {"EnrollNode": (self._enrol, pb.Enrol), "RenewNodeCertificate": (self._renew, pb.Renew)}
        services = [
            grpc.method_handlers_generic_handler(
                f"{PACKAGE}.{service}",
                {name: self._handler(name, *method) for name, method in methods.items()},
            )
            for service, methods in [("NodeControl", control), ("NodeEnrollment", enrolment)]
        ]
        self._server = grpc.server(ThreadPoolExecutor(32), handlers=services)
        self._server.add_secure_port(
            ENDPOINT, grpc.ssl_server_credentials([self.server_pair], self.client_roots, True)
        )
        self._server.add_secure_port(ENROLMENT, grpc.ssl_server_credentials([self.server_pair]))
        self._server.start()
        return self

    def stop(self):
        if self._server:
            self._server.stop(0).wait()

    def _handler(self, name, method, request_type):
        def handle(request, context):
            self.calls[name].append((time.monotonic(), request))
            self.before.get(name, lambda *_: None)(request, context)
            if name != "EnrollNode":
                self._authenticate(request, context)
            try:
                reply = method(request, context)
            except AssertionError as violation:
                self.violations.append(f"{name}: {violation}")
                context.abort(Code.INVALID_ARGUMENT, "it breaks the contract")
            self.after.get(name, lambda *_: None)(request, context)
            return reply

        kind = (
            grpc.unary_stream_rpc_method_handler
            if method == self._watch
            else grpc.unary_unary_rpc_method_handler
        )
        return kind(handle, request_type.FromString, lambda reply: reply.SerializeToString())

    def _authenticate(self, request, context):
        shown = context.auth_context().get("x509_pem_cert") or context.abort(Code.UNAUTHENTICATED, "who?")
        certificate = x509.load_pem_x509_certificate(shown[0])
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if names.get_values_for_type(x509.UniformResourceIdentifier) != [NODE] or request.node_id != "n1":
            context.abort(Code.PERMISSION_DENIED, "that is another node")
        if certificate.serial_number in self.revoked:
            context.abort(Code.PERMISSION_DENIED, "the node is revoked")
        if certificate.serial_number not in self.serials:
            self.serials.append(certificate.serial_number)

    def new_token(self):
        token = secrets.token_urlsafe()
        self.tokens[token] = None
        return token

    def _enrol(self, request, context):
        if self.tokens.get(request.token, b"") not in (None, request.csr):
            context.abort(Code.UNAUTHENTICATED, f"the token {request.token} is unknown or used")
        self.tokens[request.token] = request.csr
        return self._renew(request, context)

    def _renew(self, request, _):
        csr = x509.load_der_x509_csr(request.csr)
        names = csr.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert csr.is_signature_valid and [name.value for name in names] == [NODE]
        return pb.Issued(pem=self.issuer.certify(csr.public_key(), self.node_name, seconds=self.lifetime))

    def _report(self, request, _):
        self._order.follow(request.summary)
        contract.assert_valid_summary(request.summary, time.time_ns())
        self.reports.append(Report(time.time_ns(), request.node_id, request.summary, []))
        active, leases = request.summary.components.agent.active, dict(self.leases)
        return pb.Leases(leases=[pb.Lease(id=id, ttl=ttl) for id, ttl in leases.items() if id in active])

    def _lifecycle(self, request, _):
        for observation in request.items:
            contract.assert_valid_observation(observation, time.time_ns())
            first = self.ending(observation.id)
            assert observation.state != STOPPED or first is None or first.message == observation.message
        self.observations += request.items
        return pb.Empty()

    def _conditions(self, request, _):
        for report in request.items:
            contract.assert_valid_conditions(report.set, time.time_ns())
        for report in request.items:
            known = self.conditions[report.id]
            if not known or known[-1].observed_at.ToNanoseconds() < report.set.observed_at.ToNanoseconds():
                known.append(report.set)
        return pb.Empty()

    def _watch(self, request, context):
        revision = request.after
        while context.is_active():
            with self._granted:
                self._granted.wait_for(lambda seen=revision: len(self._grants) > seen, 0.2)
                news = self._grants[revision:]
            if news:
                revision += len(news)
                yield pb.Grants(grants=news, revision=revision)

    def grant(self, allocation, token=None, seconds=300, **fields):
        """Returns the token. With an earlier one, it changes that grant."""
        token = token or secrets.token_urlsafe()
        digest = hashlib.sha256(token.encode()).hexdigest()
        grant = pb.Grant(id=digest[:8], allocation=allocation, hash=digest, **{"purpose": 1} | fields)
        grant.expires_at.FromNanoseconds(time.time_ns() + seconds * contract.SECOND)
        with self._granted:
            grant.revision = len(self._grants) + 1
            self._grants.append(grant)
            self._granted.notify_all()
        return token

    def states(self, allocation):
        """In the order of their first arrival."""
        return list(dict.fromkeys(one.state for one in self.observations if one.id == allocation))

    def ending(self, allocation):
        return next((one for one in self.observations if (one.id, one.state) == (allocation, STOPPED)), None)

    def await_ending(self, allocation, seconds=30):
        return wait_for(
            lambda: self.ending(allocation), seconds, lambda: (self.observations, self.violations)
        )

    def next(self, wanted=lambda _: True, seconds=30):
        seen = len(self.reports)
        return wait_for(
            lambda: next(filter(wanted, self.reports[seen:]), None), seconds, lambda: self.violations
        )
