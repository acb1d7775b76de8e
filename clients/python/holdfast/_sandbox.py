"""The sandbox."""

import contextlib
import dataclasses
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, cast

import axern_sdk
from axern.control.common.v1 import common_pb2
from axern_sdk import AxernClient, NetworkPolicy
from axern_sdk._internal.resources import ResourceQuantity, cpu_milli, memory_bytes
from axern_sdk.sandbox.types import SandboxState

from . import _ports, _trees
from ._egress import Egress, check_arguments
from ._snapshots import PREFIX, Snapshot, name_of
from ._wire import call, entries, read


@dataclass(frozen=True)
class Stats:
    """What could not be measured is None."""

    cpu_micros: int | None = None
    memory_bytes: int | None = None
    peak_memory_bytes: int | None = None
    storage_bytes: int | None = None
    storage_limit_bytes: int | None = None
    files: int | None = None
    received_bytes: int | None = None
    sent_bytes: int | None = None
    seconds_left: int | None = None


class Terms(TypedDict, total=False):
    """What a copy has otherwise than its source."""

    network_policy: NetworkPolicy
    egress: Egress
    limit_cpu: ResourceQuantity
    limit_memory: ResourceQuantity
    limit_ephemeral_storage: ResourceQuantity
    timeout: float
    idle_timeout: float
    labels: dict[str, str]
    allow_secrets: bool


S = TypeVar("S", bound=axern_sdk.Sandbox)


class Copies(list[S]):
    """A list of sandboxes, which `with` closes all of."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as closing:
            for sandbox in self:
                closing.callback(sandbox.close)


def whole(seconds: float | None) -> int | None:
    return None if seconds is None else math.ceil(seconds)


def time_labels(timeout: float | None, idle_timeout: float | None) -> dict[str, str]:
    limits = {"holdfast/timeout": timeout, "holdfast/idle-timeout": idle_timeout}
    return {label: f"{whole(seconds)}s" for label, seconds in limits.items() if seconds is not None}


class Sandbox(axern_sdk.Sandbox):
    def __init__(
        self,
        *,
        client: AxernClient,
        template: str = "",
        name: str = "",
        timeout: float | None = None,
        idle_timeout: float | None = None,
        keep_files: bool = False,
        egress: Egress | None = None,
        labels: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of axern-sdk's Sandbox. The agent ends it `timeout` seconds after its start, client or no client."""
        own = {"holdfast/name": name, "holdfast/keep-files": "true" if keep_files else ""}
        labels = (
            (labels or {})
            | time_labels(timeout, idle_timeout)
            | {label: value for label, value in own.items() if value}
        )
        source: dict[str, Any] = {"image": f"template:{template}"} if template else {}
        check_arguments(egress, options.get("network_policy"))
        # CreateRun has no place for a header's value, so those follow at the start.
        self._whole_egress = egress if egress and egress.header_values() else None
        if egress:
            first = egress.without_values() if self._whole_egress else egress
            options["network_policy"], labels = first.network_policy(), labels | first.labels()
        super().__init__(client=client, labels=labels, **source, **options)

    def start(self) -> Self:
        was_running = self._state is not None
        super().start()
        if self._whole_egress and not was_running:
            with contextlib.ExitStack() as unless_set:
                unless_set.callback(self.close)
                self.set_egress(self._whole_egress)
                unless_set.pop_all()
        return self

    def __enter__(self) -> Self:
        return cast(Self, super().__enter__())

    def set_egress(self, policy: Egress | NetworkPolicy | Literal["unrestricted"]) -> None:
        """Replaces its policy. Once this has returned, nothing leaves that the new one denies."""
        network, egress = common_pb2.NetworkSpec(mode=common_pb2.NETWORK_MODE_DEFAULT), Egress()
        if isinstance(policy, Egress):
            egress, policy = policy, policy.network_policy()
        if isinstance(policy, NetworkPolicy):
            network.egress_policy.CopyFrom(policy._to_proto())
        elif policy != "unrestricted":
            raise TypeError(
                'give an Egress, a NetworkPolicy such as NetworkPolicy.deny_all(), or "unrestricted"'
            )
        fields = {"labels": entries(egress.labels()), "header_values": entries(egress.header_values())}
        reply = call(
            self._client, "SetEgressPolicy", id=self.run_id, network=network.SerializeToString(), **fields
        )
        if reply.warning:
            warnings.warn(reply.warning, stacklevel=2)

    def forward_port(
        self, port: int, local_port: int = 0, address: str = "127.0.0.1"
    ) -> contextlib.AbstractContextManager[int]:
        """Within `with`, a port here leads to that port of its loopback. It yields the port here."""
        return _ports.forwarding(self._client, self.run_id, port, (address, local_port))

    def commit(self, name: str, *, replace: bool = False) -> Snapshot:
        """Saves its files."""
        return read(
            Snapshot, call(self._client, "CreateSnapshot", sandbox=self.run_id, name=name, replace=replace)
        )

    def checkpoint(
        self, name: str, *, stop: bool = False, replace: bool = False, allow_secrets: bool = False
    ) -> Snapshot:
        """Saves its files and its memory. No `exec` or `process` may be under way."""
        flags = {"with_memory": True, "stop": stop, "replace": replace, "allow_secrets": allow_secrets}
        return read(Snapshot, call(self._client, "CreateSnapshot", sandbox=self.run_id, name=name, **flags))

    def fork(self, count: int = 1, **terms: Unpack[Terms]) -> Copies[Self]:
        """Starts copies that go on from where it is: all of them, or none."""
        return self._copies(self._client, self.run_id, count, terms)

    @classmethod
    def restore(
        cls, client: AxernClient, checkpoint: Snapshot | str, count: int = 1, **terms: Unpack[Terms]
    ) -> Copies[Self]:
        """The same, from a checkpoint."""
        return cls._copies(client, PREFIX + name_of(checkpoint), count, terms)

    @classmethod
    def _copies(cls, client: AxernClient, source: str, count: int, terms: Terms) -> Copies[Self]:
        # A limit that is misspelt would silently not apply.
        if unknown := terms.keys() - Terms.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if count < 1:
            raise ValueError("count must be at least 1")
        config = common_pb2.ExecutionConfig()
        limits = config.resources.limits
        limits.cpu_milli = cpu_milli("limit_cpu", terms.get("limit_cpu", ""))
        limits.memory_bytes = memory_bytes("limit_memory", terms.get("limit_memory", ""))
        limits.ephemeral_storage_bytes = memory_bytes(
            "limit_ephemeral_storage", terms.get("limit_ephemeral_storage", "")
        )
        check_arguments(terms.get("egress"), terms.get("network_policy"))
        egress = terms.get("egress", Egress())
        if policy := egress.network_policy() if "egress" in terms else terms.get("network_policy"):
            config.network.egress_policy.CopyFrom(policy._to_proto())
        labels = terms.get("labels", {}) | time_labels(terms.get("timeout"), terms.get("idle_timeout"))
        reply = call(
            client,
            "ForkSandbox",
            id=source,
            count=count,
            config=config.SerializeToString(),
            labels=entries(labels | egress.labels()),
            header_values=entries(egress.header_values()),
            allow_secrets=terms.get("allow_secrets"),
        )
        return Copies(cls._running(client, run_id) for run_id in reply.ids)

    @classmethod
    def _running(cls, client: AxernClient, run_id: str) -> Self:
        """As the SDK leaves one that it has started."""
        sandbox = cls(client=client, environment_id="none")
        fields = {field.name: "" for field in dataclasses.fields(SandboxState)}
        sandbox._state = SandboxState(**fields | {"run_id": run_id, "allocation_id": run_id})
        sandbox._created_run_id = run_id
        return sandbox

    def pause(self) -> None:
        call(self._client, "PauseSandbox", id=self.run_id)

    def unpause(self) -> None:
        call(self._client, "UnpauseSandbox", id=self.run_id)

    def extend(self, *, timeout: float | None = None, idle_timeout: float | None = None) -> None:
        """In seconds from now. Zero lifts a limit."""
        call(
            self._client,
            "ExtendSandbox",
            id=self.run_id,
            timeout_seconds=whole(timeout),
            idle_timeout_seconds=whole(idle_timeout),
        )

    def stats(self) -> Stats:
        described = call(self._client, "DescribeSandboxes", ids=[self.run_id], with_usage=True)
        return read(Stats, described, described.usage)

    def upload_tree(self, local: str | os.PathLike[str], remote: str) -> None:
        """Copies all that is in a directory, with its links. The files become the workload's user's."""
        if not Path(local).is_dir():
            raise NotADirectoryError(f"{local} is not a directory")
        self.mkdir(remote, parents=True)
        _trees.upload(self._client, self.allocation_id, Path(local), remote)

    def download_tree(self, remote: str, local: str | os.PathLike[str]) -> None:
        """Copies all that is in a directory, with its links, into one that is new or empty."""
        _trees.download(self._client, self.allocation_id, remote, Path(local))
