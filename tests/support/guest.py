"""What the tests in the VM share."""

from h2.connection import H2Connection

BUSYBOX = "oci:/share/busybox"
GROUPS = "/sys/fs/cgroup/system.slice/holdfast-cgroup.service/holdfast-*/sandboxes"


def output(vm, script):
    done = vm.run(f"set -e\n{script}")
    assert done.returncode == 0, done.stdout + done.stderr + vm.run("journalctl -n 40 -u 'holdfast*'").stdout
    return done.stdout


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
