"""Putting an agent under load, and measuring it meanwhile."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.environment.v1.environment_pb2_grpc import EnvironmentControlStub
from axern.control.run.v1 import run_pb2 as runs
from axern.control.run.v1.run_pb2_grpc import RunControlStub
from google.protobuf.wrappers_pb2 import StringValue

SLEEPER = {
    "argv": ["sleep", "600"],
    "network": {"egress_policy": {"strict": {"allowed_domains": ["api.test"]}}},
}


class Call:
    """A CreateRun that is under way. Each property waits for its end."""

    def __init__(self, stub, request, deadline):
        self._began, self._ended = time.monotonic(), threading.Event()
        self.future = stub.CreateRun.future(request, timeout=deadline)
        self.future.add_done_callback(self._end)

    def _end(self, _):
        self._seconds = time.monotonic() - self._began
        self._ended.set()

    @property
    def seconds(self):
        self._ended.wait()
        return self._seconds

    @property
    def code(self):
        return self.future.code().name

    @property
    def message(self):
        return self.future.details()


def received(calls):
    """The ids that the callers were given."""
    return {call.future.result().run.id for call in calls if call.code == "OK"}


class Callers:
    """Clients that create strict sandboxes, each on a connection of its own that is open from the start."""

    def __init__(self, agent, image, connections=4):
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channels = [grpc.insecure_channel(f"unix:{agent.socket}", options) for _ in range(connections)]
        request = environments.CreateEnvironmentRequest(spec={"image": {"ref": image}})
        for channel in self._channels:
            environment = EnvironmentControlStub(channel).CreateEnvironment(request, timeout=60).environment
        self._request = runs.CreateRunRequest(environment_id=environment.id, config=SLEEPER)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for channel in self._channels:
            channel.close()

    def create(self, count, deadline=120):
        """Sends them all at once, and waits for none."""
        stubs = [RunControlStub(channel) for channel in self._channels]
        return [Call(stubs[n % len(stubs)], self._request, deadline) for n in range(count)]


def holds_for(condition, seconds):
    """Returns early if it does not."""
    deadline = time.monotonic() + seconds
    while (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return value


@contextlib.contextmanager
def descriptor_limit(pid, soft):
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def out_of_descriptors(pid):
    """The limit is on a new descriptor's number, so it has to be below any that is free, or may become so."""
    taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    return descriptor_limit(pid, min(set(range(8)) - taken, default=8))


def figure(pid, field):
    """From /proc/PID/status. Zero for a process that has ended."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1])
    return 0


def family_memory(pid):
    """The most that it and each of its living descendants have had resident, in bytes."""
    parents = {int(entry.name): figure(entry.name, "PPid") for entry in Path("/proc").glob("[0-9]*")}
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return sum(figure(member, "VmHWM") for member in family) << 10


@contextlib.contextmanager
def sampling(measure):
    """Yields a list that a thread adds to."""
    samples, done = [measure()], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def watching(agent):
    """Yields a dictionary that has the figures of `watch` afterwards.

    That runs in a process of its own, so that the time which this one spends on its calls is not counted.
    """
    command, seen = [sys.executable, __file__, str(agent.socket), str(agent.process.pid)], {}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"PYTHONSAFEPATH": "1"}, **options) as watcher:
        assert watcher.stdout.readline() == "watching\n"
        yield seen
        seen |= json.loads(watcher.communicate(timeout=120)[0])


def watch(socket, pid):
    """Until standard input ends."""
    # The reply has the shape of a StringValue.
    get_status = grpc.insecure_channel(f"unix:{socket}").unary_unary(
        "/holdfast.agent.v1.Agent/GetStatus", response_deserializer=StringValue.FromString
    )

    def ask():
        began = time.monotonic()
        try:
            capabilities = json.loads(get_status(b"", timeout=30).value)["capabilities"]
        except grpc.RpcError as error:
            return time.monotonic() - began, None, error.details()
        available = {one["name"] for one in capabilities if one["state"] == "AVAILABLE"}
        return time.monotonic() - began, available, None

    with sampling(lambda: figure(pid, "Threads")) as threads, sampling(ask) as answers:
        print("watching", flush=True)
        sys.stdin.read()
    times, available, errors = zip(*answers, strict=True)
    return {
        "threads": max(threads),
        "slowest status": round(max(times), 2),
        "status errors": sorted(set(filter(None, errors))),
        "lapsed": sorted({name for now in available if now is not None for name in available[0] - now}),
    }


if __name__ == "__main__":
    print(json.dumps(watch(*sys.argv[1:])))
