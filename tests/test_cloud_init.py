"""The user data, in an emulated guest that boots under cloud-init with a NoCloud seed disk."""

import json
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support import contract, images
from support.agent import BINARY, RUNSC
from support.control_plane import ENDPOINT, ENROLMENT, ControlPlane
from support.guest import OUTSIDE, assert_alive_and_limited, document, output, start_sandbox
from support.relay import Relay
from support.spiffe import CLUSTER
from support.system import sh, wait_for
from support.user_data import edited
from vm import ASSETS, BOOT_SECONDS, REPO, Vm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PACKAGES, TOKENS = "127.0.0.1:81", "127.0.0.1:82"
# As its cloud's DHCP server would have it.
RESOLVER = "echo nameserver 198.51.100.10 >/etc/resolv.conf"


@pytest.fixture
def plane(monkeypatch):
    """The guest's clock drifts from the host's, so each report is judged at the time that it gives."""
    judge = contract.assert_valid_summary
    monkeypatch.setattr(
        contract,
        "assert_valid_summary",
        lambda summary, _: judge(summary, summary.collected_at.ToNanoseconds()),
    )
    plane = ControlPlane().start()
    yield plane
    plane.stop()


@pytest.fixture
def token_requests(plane):
    """Those that the operator's own service has had."""
    requests = []

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(plane.new_token().encode())

    with HTTPServer(("127.0.0.1", port_of(TOKENS)), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield requests
        server.shutdown()


def port_of(address):
    return int(address.rpartition(":")[2])


def publish(www):
    """Returns the digests of the package and of gVisor's release."""
    sh(f"mkdir {www}; strip -o {www}/holdfast {BINARY}")
    package = sh(f"{REPO}/scripts/build-deb {www}/holdfast {www}").strip()
    # tar tells the format by the content, and the guest is slow to undo bzip2.
    with tarfile.open(www / "gvisor.tar.bz2", "w") as archive:
        archive.add(Path(RUNSC).parent, ".")
    return sh(f"sha256sum {package}").split()[0], sh(f"sha512sum {www}/gvisor.tar.bz2").split()[0]


def make_seed(home, plane, package_digest, runsc_digest):
    user_data = edited(
        ("https://packages.example.com", f"http://{PACKAGES}"),
        ("package_sha256=", f"package_sha256={package_digest}"),
        ("RUNSC_SOURCE=", f"RUNSC_SOURCE=http://{PACKAGES}"),
        ("RUNSC_SHA512=", f"RUNSC_SHA512={runsc_digest}"),
        ('control.example.com:24000"', f'{ENDPOINT}"\nenrollment_endpoint = "https://{ENROLMENT}"'),
        ('cluster = "example.com"', f'cluster = "{CLUSTER}"'),
        ("Put the certificate here, as PEM.", plane.issuer.pem.decode().strip()),
        ('"cpu": "4.0", "memoryBytes": 17179869184', f'"cpu": "1.0", "memoryBytes": {2 << 30}'),
        ("107374182400", str(8 << 30)),
        ("https://tokens.example.com", f"http://{TOKENS}"),
    )
    home.mkdir()
    (home / "user-data").write_text(user_data)
    (home / "meta-data").write_text("instance-id: i-first\nlocal-hostname: n1\n")
    return home


def bring_up_the_servers(vm, relay):
    relay.start_in(vm)
    output(
        vm,
        f"""{OUTSIDE}{RESOLVER}
        systemd-run -q busybox httpd -f -p {PACKAGES} -h /share/www
        timeout 60 sh -c 'until ss -ltn | grep -q "{PACKAGES} "; do sleep 1; done'
        touch /run/servers-are-up""",
    )


def assert_cloud_init_succeeds(vm):
    """Its own `status --wait` would take the guest's CPU from what it waits for."""
    vm.run("until [ -e /run/cloud-init/result.json ]; do sleep 3; done", 1200)
    result = json.loads(output(vm, "cat /run/cloud-init/result.json"))["v1"]
    log = output(vm, "tail -n 80 /var/log/cloud-init-output.log")
    assert result["errors"] == [] and result["datasource"].startswith("DataSourceNoCloud "), log
    assert output(vm, "systemctl --failed --no-legend; journalctl -b | grep 'ordering cycle' || :") == ""


def assert_it_is_a_healthy_node(vm, plane):
    def is_healthy():
        status = document(vm, "status")
        return status if status["healthy"] and status["controlPlane"]["connected"] else time.sleep(5)

    status = wait_for(is_healthy, 300, lambda: (vm.run("holdfast status").stdout, plane.violations))
    assert status["capacityGroup"]["fits"] and status["runsc"]["path"] == "/usr/local/bin/runsc"
    proven = {"RUNSC_MEMORY_HARD_LIMIT", "RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT", "STRICT_EGRESS_ENFORCEMENT"}
    report = plane.next(lambda one: proven <= contract.available(one.summary.snapshot), 180)
    assert report.node_id == "n1" and plane.violations == []
    sandbox = start_sandbox(vm)
    assert assert_alive_and_limited(vm) == sandbox


def reboot(vm):
    (vm.share / "ready").unlink()
    vm.start("systemctl reboot")
    wait_for((vm.share / "ready").exists, 3 * BOOT_SECONDS, (vm.share / "console").read_text)


def test_a_new_vm_becomes_an_enrolled_node_and_stays_one(plane, token_requests, busybox_layer, tmp_path):
    assert (ASSETS / "vm-cloud").exists(), "run `scripts/build-test-vm cloud`"
    seed = make_seed(tmp_path / "seed", plane, *publish(tmp_path / "www"))
    relay = Relay(*map(port_of, (ENDPOINT, ENROLMENT, TOKENS)))
    with Vm(
        BINARY,
        guest="vm-cloud",
        may_reboot=True,
        kernel_arguments=["systemd.unit=multi-user.target"],
        devices=[
            *("-drive", f"driver=vvfat,dir={seed},label=cidata,if=virtio,readonly=on"),
            *relay.devices,
        ],
    ) as vm:
        sh(f"mv {tmp_path}/www {vm.share}")
        images.oci_image(vm.share / "busybox", [busybox_layer])
        output(vm, "rm -rf /usr/local/bin/{holdfast,runsc,gvisor-bin}")
        assert vm.run("type -P holdfast runsc nft mkfs.erofs curl bzip2").stdout == ""
        bring_up_the_servers(vm, relay)
        assert_cloud_init_succeeds(vm)
        assert_it_is_a_healthy_node(vm, plane)
        assert output(vm, "stat -c %a /etc/holdfast/token") == "600\n"
        bound_to = output(vm, "grep ^machine: /var/lib/holdfast/identity/node.pem")
        assert "instance-id" in bound_to and "machine-id" in bound_to, bound_to

        reboot(vm)
        bring_up_the_servers(vm, relay)
        assert_cloud_init_succeeds(vm)
        assert_it_is_a_healthy_node(vm, plane)
    assert token_requests == ["node=n1"]
    assert (len(plane.calls["EnrollNode"]), len(plane.serials)) == (1, 1)
