"""What the tests in the VM share."""

import json
import shlex

from h2.connection import H2Connection

from .agent import capabilities
from .contract import assert_valid_status
from .system import wait_for

BUSYBOX = "oci:/share/busybox"
GROUPS = "/sys/fs/cgroup/system.slice/holdfast-cgroup.service/holdfast-*/sandboxes"
# It asks for an allowed name and a denied one for ever, and at SIGTERM for more memory than it may have.
# It pauses with `read`, because gVisor prolongs a `sleep` when the clock is set back.
WORKLOAD = """
trap 'dd if=/dev/zero of=/dev/null bs=400M count=1; exit' TERM
mkfifo /pause
while :; do wget -qO- api.test/allowed; wget -qO- 198.51.100.10/denied 2>/dev/null; read -t 3 <>/pause; done
"""
# A test host in the guest: it serves both paths to whoever reaches it, and logs each request.
OUTSIDE = """
ip netns add outside
ip link add uplink up type veth peer eth0 netns outside
ip address add 198.51.100.1/24 dev uplink
ip -n outside address add 198.51.100.10/24 dev eth0
ip -n outside link set eth0 up
mkdir -p /www; echo allowed >/www/allowed; echo denied >/www/denied
systemd-run -q -p NetworkNamespacePath=/run/netns/outside -p StandardError=append:/requests busybox httpd -f -vv -h /www
systemd-run -q -p NetworkNamespacePath=/run/netns/outside dnsmasq -k -R --address=/api.test/198.51.100.10 --local=/test/
"""


def output(vm, script):
    done = vm.run(f"set -e\n{script}")
    assert done.returncode == 0, done.stdout + done.stderr + vm.run("journalctl -n 40 -u 'holdfast*'").stdout
    return done.stdout


def document(vm, command):
    return json.loads(vm.run(f"holdfast {command} --json").stdout)


def await_proven(vm, names, seconds):
    def unproven():
        status = document(vm, "status")
        assert_valid_status(status)
        found = capabilities(status)
        return [found[name] for name in names if found[name]["state"] != "AVAILABLE"]

    # Asking without a pause would take the guest's CPU from the self-tests.
    wait_for(lambda: not unproven() or output(vm, "sleep 5"), seconds, unproven)


def await_late_self_tests(vm):
    """On a busy host, a self-test may run out of time. The agent then says to wait for its next try."""
    found = capabilities(document(vm, "status"))
    if late := [name for name, one in found.items() if "did not finish in time" in one.get("seen", "")]:
        await_proven(vm, late, 600)


def start_sandbox(vm):
    flags = "--memory 128Mi --ephemeral-storage 32Mi --allow-domain api.test"
    return output(vm, f"holdfast run -d {flags} {BUSYBOX} sh -c {shlex.quote(WORKLOAD)}").strip()


def pid_of(vm, unit):
    return int(output(vm, f"systemctl show --value -p MainPID {unit}"))


def assert_traffic_flows(vm):
    output(
        vm,
        ": >/requests; timeout 90 sh -c 'until [ $(grep -c url:/allowed /requests) -ge 2 ]; do sleep 1; done'",
    )
    assert "denied" not in output(vm, "cat /requests")


def assert_alive_and_limited(vm):
    [sandbox] = document(vm, "ps")
    assert {one["state"] for one in sandbox["conditions"]} == {"HEALTHY"}, json.dumps(sandbox)
    limits = output(vm, f"cd {GROUPS}/{sandbox['id']}; cat memory.max memory.swap.max memory.oom.group")
    assert limits.split() == [str(128 << 20), "0", "1"]
    assert_traffic_flows(vm)
    return sandbox["id"]


def call(vm, path, request):
    """The guest has no gRPC client, so the bytes of a call are made here. Its reply is not read."""
    client, body = H2Connection(), request.SerializeToString()
    client.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
    client.send_headers(1, [*headers.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    client.send_data(1, len(body).to_bytes(5, "big") + body, end_stream=True)
    (vm.share / "call").write_bytes(client.data_to_send())
    send = '$s = IO::Socket::UNIX->new("/run/holdfast/agent.sock") or die; $s->print(<>); sleep 30'
    vm.start(f"perl -MIO::Socket::UNIX -e '{send}' /share/call")
