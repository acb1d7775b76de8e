"""A node and its control plane, and the calls that the cluster makes on the node."""

import grpc
import pytest
from axern.control.common.v1 import common_pb2

from .control_plane import ENDPOINT, ENROLMENT, ControlPlane
from .private import pb
from .spiffe import CLUSTER, CONTROLD, DAY
from .system import wait_for

LISTENER, REGISTRY = "127.0.0.1:24001", "127.0.0.1:5010"
IMAGE = f"{REGISTRY}/busybox"
LIFECYCLE = "/axern.private.node.lifecycle.v1.NodeLifecycle"


def diagnostic(message):
    return common_pb2.WorkloadDiagnosticCode.Name(message.diagnostic).removeprefix(
        "WORKLOAD_DIAGNOSTIC_CODE_"
    )


def refusal(call, *arguments, **options):
    """The name of the code, and the message."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return f"{raised.value.code().name}: {raised.value.details()}"


def creation(id, script, ttl=600, node_id="n1", **config):
    defaults = {
        "image": IMAGE,
        "argv": ["sh", "-c", script],
        "resources": {"requests": {"memory_bytes": 64 << 20}},
    }
    return pb.Create(id=id, node_id=node_id, ttl=ttl, config=defaults | config)


class Lifecycle:
    """Each call has a connection of its own, since the agent may have been restarted."""

    def __init__(self, connect):
        self._connect = connect

    def _call(self, method, request, reply_type):
        with self._connect() as channel:
            call = channel.unary_unary(f"{LIFECYCLE}/{method}", None, reply_type.FromString)
            return call(request.SerializeToString(), timeout=60)

    def create(self, id, script="sleep 600", **options):
        return self._call("CreateAllocation", creation(id, script, **options), pb.Created)

    def delete(self, id, **fields):
        return self._call("DeleteAllocation", pb.Delete(id=id, node_id="n1", **fields), pb.Empty)

    def get(self, id):
        return self._call("GetAllocationLifecycle", pb.Get(id=id, node_id="n1"), pb.State)


class Cluster:
    def __init__(self, home, new_agent):
        self.plane, self.home, self._new_agent = ControlPlane(), home, new_agent
        self.token_file = home / "token"
        self.token_file.write_text(self.plane.new_token() + "\n")
        (home / "ca.pem").write_bytes(self.plane.issuer.pem)
        self.lifecycle = Lifecycle(lambda: self.channel(CONTROLD))

    def node(self, config="", identity=None, **variables):
        """Not yet started. `identity` replaces the keys for enrolment."""
        enrolment = f'token_file = "{self.token_file}"\nenrollment_endpoint = "https://{ENROLMENT}"'
        link = f"""
            [control_plane]
            endpoint = "https://{ENDPOINT}"
            cluster = "{CLUSTER}"
            ca_file = "{self.home}/ca.pem"
            listen = "{LISTENER}"
            {identity or enrolment}
        """
        self.agent = self._new_agent(config + link, **variables)
        return self.agent

    def join(self, config="", **options):
        self.plane.start()
        self.node(config, **options).start()
        wait_for(lambda: self.link()["connected"], describe=self.agent.log.read_text)
        return self.plane, self.agent, self.lifecycle

    def link(self):
        return self.agent.status()["controlPlane"]

    def await_words(self, words, seconds=30):
        def screen():
            return self.agent.cli("status").stdout

        wait_for(lambda: words in screen(), seconds, screen)
        return screen()

    def channel(self, *uris, issuer=None, seconds=DAY):
        pair = (issuer or self.plane.issuer).pair(*uris, seconds=seconds) if uris else ()
        credentials = grpc.ssl_channel_credentials(self.plane.issuer.pem, *pair)
        return grpc.secure_channel(LISTENER, credentials, [("grpc.ssl_target_name_override", "localhost")])
