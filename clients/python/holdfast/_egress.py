"""An egress policy with the rules that only holdfast has."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from axern_sdk import CIDRRule, NetworkPolicy

from ._secrets import SecretValue

# As the flag has it: @FILE or secret:ID/KEY, perhaps after a word such as Bearer.
NAMES_A_SOURCE = re.compile(r"(\w+ )?(@[\w./~-]*[./][\w./~-]+|secret:sec-\S+)$")


@dataclass(frozen=True)
class Egress:
    """A strict policy. Domains and requests are written as for the flags of `holdfast run`."""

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
        if not all(isinstance(rule, CIDRRule) for rule in self.cidrs):
            raise TypeError("cidrs is a list of axern_sdk.CIDRRule")
        if not isinstance(self.headers, Mapping):
            raise TypeError("headers is a dict, from NAME:HEADER to the value")
        # No error repeats a value, which may be the key.
        for key, value in self.headers.items():
            if not isinstance(value, str | SecretValue | None):
                raise TypeError(f"the value of {key} must be a string, secret.value(KEY) or None")
            if isinstance(value, str) and NAMES_A_SOURCE.match(value):
                raise ValueError(
                    f"the value of {key} would be sent as it is; give the key itself, or secret.value(KEY)"
                )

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


def check_arguments(egress: object, network_policy: object) -> None:
    if egress is not None and network_policy is not None:
        raise TypeError("give egress or network_policy, and not both")
    if not isinstance(egress, Egress | None) or not isinstance(network_policy, NetworkPolicy | None):
        raise TypeError("egress takes a holdfast.Egress, and network_policy an axern_sdk.NetworkPolicy")
