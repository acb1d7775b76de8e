"""The kubelet's side of the device plugin's protocol, with its faults on demand. test_kubelet.py has the real one."""

import contextlib
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc

from .agent import holdfast
from .reflection import encode, values
from .system import sh, wait_for

RESOURCE = "holdfast.example/sandbox"
# The machine may have no memory controller.
SETTINGS = 'required_capabilities = ["RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT"]\nkubernetes.device_plugin = true\n'


@dataclass
class Pod:
    slots: list
    dir: Path
    env: dict

    @property
    def socket(self):
        return self.dir / "agent.sock"

    @property
    def variables(self):
        return self.env | {"HOLDFAST_SOCKET": str(self.socket)}

    def cli(self, *arguments):
        return holdfast(*arguments, env=self.variables)

    def ok(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def refusal(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode != 0, done.stdout
        return done.stderr


class Kubelet:
    def __init__(self):
        # A socket's path is short.
        self.home = Path(tempfile.mkdtemp(dir="/run"))
        self.settings = f'{SETTINGS}kubernetes.kubelet_dir = "{self.home}"\n'
        self.pods, self.devices, self.lists, self.knows_its_pods = {}, {}, 0, True
        self._server = self._plugin = None

    def start(self, is_settled=True):
        """As the real one does, it removes every plugin's socket."""
        sh(f"cd {self.home}; mkdir -p device-plugins pod-resources; rm -f */*.sock")
        self._server = grpc.server(ThreadPoolExecutor(4))
        for service, method, handle in [
            ("v1beta1.Registration", "Register", self._register),
            ("v1.PodResourcesLister", "List", self._list),
        ]:
            handlers = {method: grpc.unary_unary_rpc_method_handler(handle)}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        for name in ("device-plugins", "pod-resources"):
            self._server.add_insecure_port(f"unix:{self.home}/{name}/kubelet.sock")
        if is_settled:
            self.settle()
        self._server.start()
        return self

    def settle(self):
        """Makes it look as if it had been running for long."""
        os.utime(self.home / "pod-resources/kubelet.sock", (1, 1))

    def stop(self):
        self._server.stop(0).wait()
        if self._plugin:
            self._plugin.close()
        self.devices = {}

    def _register(self, request, _):
        version, endpoint, resource = (values(request, number)[0].decode() for number in (1, 2, 3))
        assert (version, resource) == ("v1beta1", RESOURCE)
        options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
        self._plugin = grpc.insecure_channel(f"unix:{self.home}/device-plugins/{endpoint}", options)
        self._plugin.unary_unary("/v1beta1.DevicePlugin/GetDevicePluginOptions")(b"", timeout=10)
        threading.Thread(target=self._watch, args=[self._plugin], daemon=True).start()
        return b""

    def _watch(self, plugin):
        with contextlib.suppress(grpc.RpcError):
            for reply in plugin.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                self.devices = {
                    values(one, 1)[0].decode(): values(one, 2) == [b"Healthy"] for one in values(reply, 1)
                }
        if plugin is self._plugin:
            self.devices = {}

    def _list(self, *_):
        def described(name, pod):
            devices = encode((1, RESOURCE), *((2, slot) for slot in pod.slots))
            return encode((1, name), (2, "jobs"), (3, encode((1, "main"), (2, devices))))

        self.lists += 1
        return encode(*((1, described(*item)) for item in list(self.pods.items()) if self.knows_its_pods))

    def healthy(self):
        return [slot for slot, is_healthy in self.devices.items() if is_healthy]

    def after_two_lists(self):
        before = self.lists
        wait_for(lambda: self.lists > before + 2)

    def admit(self, name, count=1, slots=None):
        held = {slot for pod in self.pods.values() for slot in pod.slots}
        slots = slots or wait_for(lambda: [slot for slot in self.healthy() if slot not in held][:count])
        request = encode((1, encode(*((1, slot) for slot in slots))))
        [reply] = values(self._plugin.unary_unary("/v1beta1.DevicePlugin/Allocate")(request, timeout=60), 1)
        [mount] = values(reply, 2)
        assert (values(mount, 1), values(mount, 3)) == ([b"/run/holdfast"], [1])
        env = {values(one, 1)[0].decode(): values(one, 2)[0].decode() for one in values(reply, 1)}
        assert env["HOLDFAST_SOCKET"] == "/run/holdfast/agent.sock"
        self.pods[name] = Pod(slots, Path(values(mount, 2)[0].decode()), env)
        return self.pods[name]
