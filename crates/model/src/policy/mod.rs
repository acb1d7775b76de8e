//! Egress policies and their verdicts. Pure; docs/egress.md describes the rules.

pub mod address;
mod cidr;
mod destination;
mod domain;
mod extended;
pub mod file;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod header;
mod narrowing;
pub mod path;
mod ports;
mod request;
mod text;
pub mod verdict;

use std::fmt::Display;

pub use cidr::{CidrRule, PortRange, Protocol};
pub use destination::Destination;
pub use domain::{DomainRule, NameRule, host_name, one_port};
pub use extended::Extended;
use extended::{MAX_DECRYPTED_NAMES, MAX_HEADERS};
pub use header::{HeaderRule, HeaderValues, Source};
pub use ports::{DNS_PORT, HTTPS_PORT, WEB_PORTS};
pub use request::RequestRule;
use serde::{Deserialize, Serialize};
pub use verdict::{Denial, Grant, Judge, NODE_NAME, Route, Site, Verdict};

pub const MAX_RULES: usize = 256;

/// A validated policy in canonical form: sorted, merged and within the limits.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Policy {
    Unrestricted,
    #[default]
    DenyAll,
    Strict {
        domains: Vec<DomainRule>,
        cidrs: Vec<CidrRule>,
        #[serde(default, skip_serializing_if = "Extended::is_empty")]
        extended: Box<Extended>,
    },
    DnsDeny {
        domains: Vec<DomainRule>,
    },
}

/// What a rule of any kind grants by a name.
pub struct Named<'a> {
    pub domain: &'a DomainRule,
    pub ports: &'a [u16],
    pub rule: &'a dyn Display,
}

/// In one line, for a message.
impl Display for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        fn each<'a>(label: &'a str, rules: &'a [impl Display]) -> impl Iterator<Item = String> + 'a {
            rules.iter().map(move |rule| format!("{label}{rule}"))
        }
        match self {
            Self::Unrestricted => f.write_str("unrestricted"),
            Self::DenyAll => f.write_str("deny-all"),
            Self::DnsDeny { domains } => {
                write!(f, "all but lookups of {}", each("", domains).collect::<Vec<_>>().join(", "))
            }
            Self::Strict { cidrs, .. } => {
                let own = self.rules();
                let rules = each("", &own.domains)
                    .chain(each("", cidrs))
                    .chain(each("", &own.requests))
                    .chain(each("private addresses for ", &own.private))
                    .chain(each("the node's port ", &own.node_ports));
                f.write_str(&rules.collect::<Vec<_>>().join(", "))
            }
        }
    }
}

impl Policy {
    /// A strict policy; with no rules, that is deny-all.
    pub fn strict(domains: Vec<DomainRule>, cidrs: Vec<CidrRule>) -> Result<Self, String> {
        Self::with_rules(
            cidrs,
            Extended { domains: domains.into_iter().map(Into::into).collect(), ..Extended::default() },
        )
    }

    /// The same, with rules of every kind.
    pub fn with_rules(cidrs: Vec<CidrRule>, rules: Extended) -> Result<Self, String> {
        let (cidrs, requests) = (cidr::merge(cidrs)?, canonical(rules.requests));
        within_limit(requests.len())?;
        let (plain, domains): (Vec<_>, Vec<_>) = canonical(rules.domains).into_iter().partition(|rule| {
            rule.port.is_none() && !requests.iter().any(|request| request.domain.overlaps(&rule.domain))
        });
        let extended = Box::new(Extended {
            domains,
            private: canonical(rules.private),
            node_ports: canonical(rules.node_ports),
            requests,
            headers: canonical(rules.headers),
        });
        let count = plain.len() + cidrs.len() + extended.len();
        within_limit(count)?;
        let policy =
            Self::Strict { domains: plain.into_iter().map(|rule| rule.domain).collect(), cidrs, extended };
        policy.check_extended()?;
        Ok(if count == 0 { Self::DenyAll } else { policy })
    }

    fn check_extended(&self) -> Result<(), String> {
        let extended = self.extended();
        if extended.headers.len() > MAX_HEADERS || extended.decrypted().len() > MAX_DECRYPTED_NAMES {
            return Err(format!(
                "a policy may inject {MAX_HEADERS} headers, and have those or request rules for {MAX_DECRYPTED_NAMES} names"
            ));
        }
        if let Some([rule, _]) = extended.headers.array_windows().find(|[a, b]| a.key() == b.key()) {
            return Err(format!("the header {} is given twice", rule.key()));
        }
        let idle = extended.private.iter().find(|rule| !self.names().any(|name| name.domain.overlaps(rule)));
        idle.map_or(Ok(()), |rule| {
            Err(format!("{rule} is in --allow-private or private_domains, but no rule allows that name"))
        })
    }

    /// This policy with further rules. Rules make a policy strict, so it may be unrestricted before.
    pub fn and(self, mut rules: Extended) -> Result<Self, String> {
        if rules.is_empty() {
            return Ok(self);
        }
        if matches!(self, Self::DnsDeny { .. }) {
            return Err("a dns_deny policy can have no rule that allows something".into());
        }
        let own = self.rules();
        rules.domains.extend(own.domains);
        rules.private.extend(own.private);
        rules.node_ports.extend(own.node_ports);
        rules.requests.extend(own.requests);
        rules.headers.extend(own.headers);
        Self::with_rules(self.cidrs().to_vec(), rules)
    }

    pub fn dns_deny(domains: Vec<DomainRule>) -> Result<Self, String> {
        let domains = canonical(domains);
        within_limit(domains.len())?;
        if domains.is_empty() {
            return Err("a dns_deny policy needs at least one domain".into());
        }
        Ok(Self::DnsDeny { domains })
    }

    pub fn cidrs(&self) -> &[CidrRule] {
        match self {
            Self::Strict { cidrs, .. } => cidrs,
            _ => &[],
        }
    }

    pub fn extended(&self) -> &Extended {
        match self {
            Self::Strict { extended, .. } => extended,
            _ => &extended::NONE,
        }
    }

    fn plain_domains(&self) -> &[DomainRule] {
        match self {
            Self::Strict { domains, .. } => domains,
            _ => &[],
        }
    }

    /// All that allow something, but for the CIDR rules.
    pub fn rules(&self) -> Extended {
        let mut rules = self.extended().clone();
        rules.domains =
            canonical(self.plain_domains().iter().cloned().map(Into::into).chain(rules.domains).collect());
        rules
    }

    pub fn names(&self) -> impl Iterator<Item = Named<'_>> {
        let Extended { domains, requests, headers, .. } = self.extended();
        (self.plain_domains().iter().map(|rule| Named { domain: rule, ports: &WEB_PORTS, rule }))
            .chain(domains.iter().map(|rule| Named { domain: &rule.domain, ports: rule.ports(), rule }))
            .chain(requests.iter().map(|rule| Named { domain: &rule.domain, ports: &WEB_PORTS, rule }))
            .chain(headers.iter().map(|rule| Named { domain: &rule.domain, ports: &[HTTPS_PORT], rule }))
    }

    /// Whether egressd is to read the requests for some name.
    pub fn decrypts(&self) -> bool {
        !(self.extended().requests.is_empty() && self.extended().headers.is_empty())
    }

    /// In a few words, for a log.
    pub fn summary(&self) -> String {
        let Extended { domains, private, node_ports, requests, headers } = self.rules();
        let rules = (domains.iter().map(ToString::to_string))
            .chain(self.cidrs().iter().map(ToString::to_string))
            .chain(requests.iter().map(ToString::to_string))
            .chain(headers.iter().map(|rule| format!("header {}", rule.key())))
            .chain(node_ports.iter().map(|port| format!("node port {port}")))
            .chain(private.iter().map(|rule| format!("private {rule}")));
        let list = |rules: Vec<String>| rules.join("; ");
        match self {
            Self::Unrestricted => "unrestricted".into(),
            Self::DenyAll => "deny-all".into(),
            Self::Strict { .. } => format!("strict: {}", list(rules.collect())),
            Self::DnsDeny { domains } => {
                format!("dns_deny: {}", list(domains.iter().map(ToString::to_string).collect()))
            }
        }
    }
}

fn canonical<T: Ord>(mut rules: Vec<T>) -> Vec<T> {
    rules.sort();
    rules.dedup();
    rules
}

fn within_limit(rules: usize) -> Result<(), String> {
    if rules > MAX_RULES {
        return Err(format!("the policy has {rules} rules, and the limit is {MAX_RULES}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_strict_denies_all_and_empty_dns_deny_is_an_error() {
        assert_eq!(Policy::strict(vec![], vec![]), Ok(Policy::DenyAll));
        assert!(Policy::dns_deny(vec![]).is_err());
    }

    #[test]
    fn a_reader_that_knows_no_extended_rule_sees_a_narrower_policy() {
        let rules = Extended { requests: vec!["GET x.a.test".parse().unwrap()], ..Extended::default() };
        let domains = ["*.a.test", "b.test"].map(|rule| rule.parse().unwrap());
        let policy = Policy::strict(domains.into(), vec![]).unwrap().and(rules).unwrap();
        assert_eq!(policy.plain_domains(), ["b.test".parse().unwrap()]);
        assert_eq!(Policy::with_rules(vec![], policy.rules()), Ok(policy));
    }

    #[test]
    fn rules_are_counted_after_duplicates_go() {
        let numbered = |count| (0..count).map(|n| format!("n{n}.test").parse().unwrap()).collect::<Vec<_>>();
        assert!(Policy::strict([numbered(256), numbered(256)].concat(), vec![]).is_ok());
        assert!(
            Policy::strict(numbered(256), vec!["192.0.2.0/24,tcp,22".parse().unwrap()])
                .unwrap_err()
                .contains("257")
        );
    }
}
