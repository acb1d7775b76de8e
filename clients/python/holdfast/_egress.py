"""An egress policy with the rules that only holdfast has."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from axern_sdk import CIDRRule, NetworkPolicy

from ._secrets import SecretValue


@dataclass(frozen=True)
class Egress:
    """A strict policy. Each rule is written as for the flag of `holdfast run`."""

    domains: Sequence[str] = ()
    cidrs: Sequence[CIDRRule] = ()
    requests: Sequence[str] = ()
    # By NAME:HEADER. None keeps the value that the sandbox has.
    headers: Mapping[str, str | SecretValue | None] = field(default_factory=dict, repr=False)
    private: Sequence[str] = ()
    node_ports: Sequence[int] = ()

    def __post_init__(self) -> None:
        for rules in (self.domains, self.requests, self.private):
            if isinstance(rules, str):
                raise TypeError(f"give a list of rules, such as [{rules!r}]")

    def network_policy(self) -> NetworkPolicy:
        """As much of it as the SDK can say. `labels` has the rest."""
        return NetworkPolicy.strict(
            *(rule for rule in self.domains if ":" not in rule), cidr_rules=tuple(self.cidrs)
        )

    def labels(self) -> dict[str, str]:
        headers = [
            f"{key}={value}" if isinstance(value, SecretValue) else key for key, value in self.headers.items()
        ]
        lists = {
            "allow-domain": [rule for rule in self.domains if ":" in rule],
            "allow-request": self.requests,
            "inject-header": headers,
            "allow-private": self.private,
            "allow-node-port": [str(port) for port in self.node_ports],
        }
        if several := [rule for rules in lists.values() for rule in rules if ";" in rule or "\n" in rule]:
            raise ValueError(f"{several[0]!r} would be read as several rules")
        return {f"holdfast/{name}": ";".join(rules) for name, rules in lists.items() if rules}

    def header_values(self) -> dict[str, str]:
        return {key.lower(): value for key, value in self.headers.items() if isinstance(value, str)}

    def without_values(self) -> Self:
        """Narrower, and with a link, so that the rest can be set once the sandbox runs."""
        kept = {key: value for key, value in self.headers.items() if not isinstance(value, str)}
        return dataclasses.replace(self, domains=[*self.domains, "none.invalid"], headers=kept, private=())
