//! An egress policy on the wire.
//!
//! The rules that `NetworkEgressPolicy` has no field for are labels. The message alone is then always
//! narrower than the policy, and the label [`PARTIAL`] says so.

use std::collections::BTreeMap;

use base::text::quoted;
use model::policy::{CidrRule, DomainRule, Extended, Policy, PortRange, Protocol, one_port};

use crate::pb::{common as pb, common::network_egress_policy::Policy as Kind};

type Labels = BTreeMap<String, String>;

const DOMAINS: &str = "holdfast/allow-domain";
const PRIVATE: &str = "holdfast/allow-private";
const NODE_PORTS: &str = "holdfast/allow-node-port";
const REQUESTS: &str = "holdfast/allow-request";
const HEADERS: &str = "holdfast/inject-header";
/// In a request it means nothing.
const PARTIAL: &str = "holdfast/partial-policy";
pub const LABELS: [&str; 6] = [DOMAINS, PRIVATE, NODE_PORTS, REQUESTS, HEADERS, PARTIAL];

pub fn labels(policy: &Policy) -> Labels {
    fn list<T: ToString>(rules: &[T]) -> String {
        rules.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
    }
    let rules = policy.extended();
    let all = [
        (DOMAINS, list(&rules.domains)),
        (PRIVATE, list(&rules.private)),
        (NODE_PORTS, list(&rules.node_ports)),
        (REQUESTS, list(&rules.requests)),
        (HEADERS, list(&rules.headers)),
        (PARTIAL, if rules.is_empty() { "" } else { "true" }.into()),
    ];
    all.into_iter().filter(|(_, text)| !text.is_empty()).map(|(label, text)| (label.into(), text)).collect()
}

fn read_labels(labels: &Labels) -> Result<Extended, String> {
    /// A label that is empty may be a list that went missing, so it does not get to mean "unrestricted".
    fn list<T>(labels: &Labels, label: &str, parse: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
        let text = labels.get(label).map(|text| text.trim().trim_end_matches(';'));
        let rules = text.into_iter().flat_map(|text| text.split([';', '\n']));
        rules.map(|rule| parse(rule).map_err(|cause| format!("the label {label}: {cause}"))).collect()
    }
    Ok(Extended {
        domains: list(labels, DOMAINS, str::parse)?,
        private: list(labels, PRIVATE, str::parse)?,
        node_ports: list(labels, NODE_PORTS, one_port)?,
        requests: list(labels, REQUESTS, str::parse)?,
        headers: list(labels, HEADERS, str::parse)?,
    })
}

/// Whether a request says anything of the network. The mode DEFAULT with no policy asks for unrestricted egress.
pub fn is_given(network: Option<&pb::NetworkSpec>, labels: &Labels) -> bool {
    network.is_some_and(|network| *network != pb::NetworkSpec::default())
        || LABELS.iter().any(|label| *label != PARTIAL && labels.contains_key(*label))
}

pub fn decode(network: pb::NetworkSpec, labels: &Labels) -> Result<Policy, String> {
    let is_isolated = network.mode() == pb::NetworkMode::Isolated;
    let policy = decode_network(network)?.and(read_labels(labels)?)?;
    if is_isolated && policy != Policy::DenyAll {
        return Err(ISOLATED.into());
    }
    Ok(policy)
}

const ISOLATED: &str = "an isolated network cannot have a policy that allows anything";

pub fn encode(policy: &Policy) -> Option<pb::NetworkEgressPolicy> {
    let names = |domains: &[DomainRule]| domains.iter().map(DomainRule::to_string).collect();
    let rule = |rule: &CidrRule| pb::CidrEgressRule {
        cidr: rule.net.to_string(),
        protocol: if rule.protocol == Protocol::Tcp {
            pb::EgressProtocol::Tcp
        } else {
            pb::EgressProtocol::Udp
        }
        .into(),
        ports: rule
            .ports
            .iter()
            .map(|ports| pb::PortRange { start: ports.start.into(), end: ports.end.into() })
            .collect(),
    };
    let kind = match policy {
        Policy::Unrestricted => return None,
        Policy::DenyAll => Kind::Strict(pb::StrictEgressPolicy::default()),
        Policy::Strict { domains, cidrs, .. } => Kind::Strict(pb::StrictEgressPolicy {
            allowed_domains: names(domains),
            allowed_cidrs: cidrs.iter().map(rule).collect(),
        }),
        Policy::DnsDeny { domains } => Kind::DnsDeny(pb::DnsDenyPolicy { denied_domains: names(domains) }),
    };
    Some(pb::NetworkEgressPolicy { policy: Some(kind) })
}

fn decode_network(network: pb::NetworkSpec) -> Result<Policy, String> {
    let domains =
        |names: Vec<String>| names.iter().map(|name| name.parse()).collect::<Result<Vec<DomainRule>, _>>();
    let policy = match network.egress_policy.map(|policy| policy.policy) {
        None => None,
        // It may be a kind from a later version of the contract, so it cannot mean "unrestricted".
        Some(None) => return Err("the egress policy is neither strict nor dns_deny".into()),
        Some(Some(Kind::DnsDeny(deny))) => Some(Policy::dns_deny(domains(deny.denied_domains)?)?),
        Some(Some(Kind::Strict(strict))) => {
            let cidrs = strict.allowed_cidrs.iter().map(decode_cidr).collect::<Result<_, _>>()?;
            Some(Policy::strict(domains(strict.allowed_domains)?, cidrs)?)
        }
    };
    match (pb::NetworkMode::try_from(network.mode), policy) {
        (Ok(pb::NetworkMode::Unspecified | pb::NetworkMode::Default | pb::NetworkMode::Host), policy) => {
            Ok(policy.unwrap_or(Policy::Unrestricted))
        }
        (Ok(pb::NetworkMode::Isolated), None | Some(Policy::DenyAll)) => Ok(Policy::DenyAll),
        (Ok(pb::NetworkMode::Isolated), _) => Err(ISOLATED.into()),
        _ => Err(format!("network mode {} is not available", network.mode)),
    }
}

fn decode_cidr(rule: &pb::CidrEgressRule) -> Result<CidrRule, String> {
    let protocol = match rule.protocol() {
        pb::EgressProtocol::Tcp => Protocol::Tcp,
        pb::EgressProtocol::Udp => Protocol::Udp,
        pb::EgressProtocol::Unspecified => {
            return Err(format!("the rule for {} needs TCP or UDP", quoted(&rule.cidr)));
        }
    };
    let ports = rule
        .ports
        .iter()
        .map(|ports| PortRange::new(ports.start, if ports.end == 0 { ports.start } else { ports.end }));
    CidrRule::new(&rule.cidr, protocol, ports.collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_alone_is_narrower_and_marked_and_the_labels_make_it_whole() {
        let given = [
            (DOMAINS, "*.a.test;b.test;db.test:22"),
            (REQUESTS, "GET x.a.test/a,b\nPUT x.a.test/c"),
            (NODE_PORTS, "80"),
        ];
        let policy =
            decode(Default::default(), &given.map(|(label, text)| (label.into(), text.into())).into())
                .unwrap();
        let (network, labels) =
            (pb::NetworkSpec { mode: 0, egress_policy: encode(&policy) }, labels(&policy));
        assert_eq!(decode_network(network.clone()), Policy::strict(vec!["b.test".parse().unwrap()], vec![]));
        assert_eq!((&*labels[PARTIAL], decode(network, &labels)), ("true", Ok(policy)));
        assert!(decode(Default::default(), &[(REQUESTS.into(), String::new())].into()).is_err());
    }

    #[test]
    fn what_is_not_understood_does_not_become_unrestricted() {
        assert!(decode_network(pb::NetworkSpec { mode: 99, egress_policy: None }).is_err());
        assert!(
            decode_network(pb::NetworkSpec { mode: 0, egress_policy: Some(Default::default()) }).is_err()
        );
        assert_eq!(decode_network(pb::NetworkSpec { mode: 2, egress_policy: None }), Ok(Policy::DenyAll));
    }
}
