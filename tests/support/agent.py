"""An agent under test, and its command line."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import signal
import subprocess
from datetime import datetime
from pathlib import Path

import grpc
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from .images import Shared
from .system import footprint, processes_mentioning, sh, wait_for

BINARY = Path(os.environ["HOLDFAST_BINARY"])
PORTS = itertools.count(19000)
RUNSC = shutil.which("runsc")
IS_DEBIANS_RUNSC = "20240729" in sh("runsc --version")


def holdfast(*arguments, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 120, "stdin": subprocess.DEVNULL} | options
    return subprocess.run([BINARY, *map(str, arguments)], env=os.environ | (env or {}), **options)


def capabilities(status):
    return {capability["name"]: capability for capability in status["capabilities"]}


def runsc_wrapper(path, body):
    """A runsc that first runs `body`, which may change "$@". It replaces whatever is at `path`."""
    draft = path.with_suffix(".new")
    draft.write_text(f'#!/bin/bash\n{body}\nexec {RUNSC} "$@"\n')
    draft.chmod(0o755)
    return draft.rename(path)


class Agent:
    def __init__(self, home, config="", state_dir=None, **variables):
        home.mkdir(parents=True, exist_ok=True)
        self.state_dir = state_dir or home / "state"
        self.socket, self.log, self.config = home / "sock", home / "log", home / "config.toml"
        self.config.write_text(f'node_id = "n1"\nstate_dir = "{self.state_dir}"\n{config}\n')
        self.port = next(PORTS)
        port = {} if "metrics.listen" in config else {"HOLDFAST_METRICS_LISTEN": str(self.port)}
        self.env = {"HOLDFAST_SOCKET": str(self.socket)} | port
        self.in_gateway = f"nsenter --net={self.state_dir}/network/gateway"
        # Their self-tests come after the node is ready, and so would run beside the tests of other things.
        quiet = {} if "snapshots." in config else {"HOLDFAST_SNAPSHOTS_ENABLED": "false"}
        quiet |= {} if "inspect_requests" in config else {"HOLDFAST_NETWORK_INSPECT_REQUESTS": "false"}
        self.variables = quiet | {name: str(value) for name, value in variables.items()}
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            command = [BINARY, "serve", "--config", self.config]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self.env | self.variables)

        def ready():
            assert self.process.poll() is None, self.log.read_text()
            return self.status().get("readyAfterSeconds")

        wait_for(ready, 90, self.log.read_text)
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(120)

    def close(self):
        """Ends every sandbox and the agent, whatever state the test left them in."""
        if self.process is None:
            return
        self.process.send_signal(signal.SIGCONT)
        if self.process.poll() is not None:
            self.start()
        if running := [sandbox["id"] for sandbox in self.ps()]:
            self.cli("stop", "-t", "0", *running)
        code, self.process = self.stop(), None
        assert code == 0, self.log.read_text()
        assert "panicked" not in self.log.read_text()

    def cli(self, *arguments, **options):
        shared = [argument for argument in arguments if isinstance(argument, Shared)]
        for image in shared:
            image.share_with(self.state_dir)
        done = holdfast(*arguments, env=self.env, **options)
        for image in shared:
            image.share_with(self.state_dir)
        return done

    def popen(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        terminal = {"TERM": "xterm"}
        return subprocess.Popen(
            [BINARY, *map(str, arguments)], env=os.environ | terminal | self.env, **options
        )

    def run(self, image, script, *flags):
        return self.cli("run", *flags, image, "--", "sh", "-c", script)

    def output(self, image, script, *flags):
        done = self.run(image, script, *flags)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def detach(self, image, script, *flags):
        return self.output(image, script, "-d", *flags).strip()

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)

    def capability(self, name):
        return capabilities(self.status())[name]

    def wait_for_reason(self, name, *codes, seconds=40):
        def found():
            capability = self.capability(name)
            return capability if capability["reasonCode"] in codes else None

        return wait_for(found, seconds, lambda: self.cli("status").stdout)

    def ps(self, *flags):
        return json.loads(self.cli("ps", "--json", *flags).stdout)

    def sandbox(self, sandbox_id):
        return next(sandbox for sandbox in self.ps("--all") if sandbox["id"] == sandbox_id)

    def inspect(self, sandbox):
        done = self.cli("inspect", sandbox)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)[0]

    def shell(self, sandbox, script, *flags):
        """The output of a further command, which must succeed."""
        done = self.cli("exec", *flags, sandbox, "sh", "-ec", script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def images(self):
        return json.loads(self.cli("images", "--json").stdout)

    def snapshots(self, *flags):
        return json.loads(self.ok("snapshots", "--json", *flags))

    def ok(self, *arguments, **options):
        """The output of a command that must succeed."""
        done = self.cli(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def refusal(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode != 0, done.stdout
        return done.stderr

    def get(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def metrics(self):
        """By the name and the labels' values, as Prometheus's own strict parser reads them."""
        samples = [
            one
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for one in family.samples
        ]
        return {" ".join([one.name, *one.labels.values()]): one.value for one in samples}

    def memory(self, field, pid=None):
        return int(sh(f"grep {field} /proc/{pid or self.process.pid}/status").split()[1]) << 10

    def descriptors(self, pid=None):
        return len(os.listdir(f"/proc/{pid or self.process.pid}/fd"))

    def footprint(self):
        """What it holds while it runs, in a form that a restart does not change."""
        # The last of the probes' own namespaces is made a round after the start.
        last = self.state_dir / "scratch/egressd_strict_egress_self_test"
        wait_for(lambda: "default" in sh(f"nsenter --net={last} ip route 2>/dev/null || :"))
        inside = "ip -o link | wc -l; ip neighbour show nud permanent | wc -l; nft list chains | wc -l"
        found = footprint(self.state_dir)
        groups = [path.name for path in Path("/sys/fs/cgroup").glob(f"tests-{os.getpid()}/**/")]
        return found | {
            "mounts": sorted(line.split()[1] for line in found["mounts"]),
            "loop devices": sorted(found["loop devices"]),
            "gateway": sh(f"{self.in_gateway} sh -c '{inside}'"),
            "cgroups": sorted(groups),
        }

    def catch_up(self):
        """Waits for the clean-up of every sandbox that has ended, as the listing of images does."""
        self.ok("images")

    def latest(self):
        return self.ps("--all")[0]["id"]

    def egress_log(self, *arguments):
        done = self.cli("egress", "log", "--json", *arguments)
        assert done.returncode == 0, done.stderr
        entries = map(json.loads, done.stdout.splitlines())
        return [
            one | {"seconds": datetime.strptime(one["time"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()}
            for one in entries
        ]

    def egressd_pid(self):
        [pid] = processes_mentioning(self.state_dir / "network/egressd.sock")
        return pid

    def kill_egressd(self):
        """Returns once another one has proven itself."""
        os.kill(pid := self.egressd_pid(), signal.SIGKILL)
        socket = self.state_dir / "network/egressd.sock"
        wait_for(lambda: processes_mentioning(socket).keys() - {pid})
        self.wait_for_reason("STRICT_EGRESS_ENFORCEMENT", "AVAILABLE")

    def places_with(self, secret, *further):
        """Its files, and the command lines and environments of all processes, that hold these bytes."""
        mounted = "--exclude-dir={rootfs,writable,mounts,mnt}"
        files = (
            f"grep -rlaF -D skip {mounted} {secret} {self.state_dir} {self.log} {' '.join(map(str, further))}"
        )
        done = subprocess.run(["bash"], input=files, capture_output=True, text=True, timeout=300)
        found = done.stdout.split()
        for path in [*Path("/proc").glob("[0-9]*/cmdline"), *Path("/proc").glob("[0-9]*/environ")]:
            with contextlib.suppress(OSError):
                found += [path] * (secret.encode() in path.read_bytes())
        return found

    def wait_for_output(self, sandbox_id, text):
        def logs():
            return self.cli("logs", sandbox_id).stdout

        wait_for(lambda: text in logs(), describe=logs)

    def channel(self):
        return grpc.insecure_channel(f"unix:{self.socket}")
