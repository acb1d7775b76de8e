"""axern-sdk's Sandbox, with the calls that only holdfast serves."""

from ._sandbox import Copies, Sandbox, Stats, Terms
from ._snapshots import Snapshot, export_snapshot, push_snapshot, remove_snapshot, snapshots

__all__ = [
    "Copies",
    "Sandbox",
    "Snapshot",
    "Stats",
    "Terms",
    "export_snapshot",
    "push_snapshot",
    "remove_snapshot",
    "snapshots",
]
