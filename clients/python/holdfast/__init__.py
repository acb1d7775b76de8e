"""axern-sdk's Sandbox, with the calls that only holdfast serves."""

from ._egress import Egress
from ._sandbox import Copies, Sandbox, Stats, Terms
from ._secrets import Secret, SecretValue, create_secret, remove_secret, secrets
from ._snapshots import Snapshot, export_snapshot, push_snapshot, remove_snapshot, snapshots

__all__ = [
    "Copies",
    "Egress",
    "Sandbox",
    "Secret",
    "SecretValue",
    "Snapshot",
    "Stats",
    "Terms",
    "create_secret",
    "export_snapshot",
    "push_snapshot",
    "remove_secret",
    "remove_snapshot",
    "secrets",
    "snapshots",
]
