//! What becomes of a lookup, a packet or a named connection.
//!
//! egressd and `egress check` call this. The gateway's rules restate [`Judge::packet`] for the
//! kernel, and a test holds the two to each other.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{DNS_PORT, DomainRule, HTTPS_PORT, Policy, Protocol, WEB_PORTS, address, path::Path};

/// In a sandbox that has node ports, this leads to the node's loopback.
pub const NODE_NAME: &str = "host.holdfast.internal";

/// A variant's name is its stable code. The text is for people, and may change.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Denial {
    #[error("the policy is deny-all, so the sandbox has no network")]
    DenyAll,
    #[error("no domain rule allows this name")]
    NameNotAllowed,
    #[error("the rule {0} denies this name, or one that it is an alias of")]
    NameDenied(DomainRule),
    #[error("it names no host, and no CIDR rule grants this address and port")]
    NoName,
    #[error("the name does not resolve to this address")]
    WrongAddress,
    #[error(
        "the address is private; add --allow-private for the name or a CIDR rule for the address, or set network.allow_private_addresses on the node"
    )]
    PrivateAddress,
    #[error("the address is in a protected range, which no policy can open")]
    ProtectedAddress,
    #[error("the address is the node's or a sandbox's; only --allow-node-port opens a port of the node")]
    NodeAddress,
    #[error(
        "no CIDR rule grants this address and port, and no rule for a name does: NAME grants TCP 80 and 443, NAME:PORT that port alone, an injected header 443 alone"
    )]
    NoRule,
    #[error("QUIC cannot be checked against domain rules; clients fall back to TCP")]
    Quic,
    #[error("the hello may hide another name, and network.refuse_encrypted_hello is set")]
    EncryptedHello,
    #[error("it is malformed or ambiguous: {0}")]
    Malformed(&'static str),
    #[error("the sandbox is at its limit of network.max_connections")]
    TooManyConnections,
    #[error("the sandbox is over network.max_dns_queries_per_second, or has 256 lookups waiting")]
    TooManyQueries,
    #[error("the sandbox's unfinished requests fill network.max_buffered")]
    TooMuchBuffered,
    #[error("the sandbox is over network.max_new_connections_per_second")]
    TooManyNewConnections,
    #[error(
        "the sandbox is at its limit of network.max_decrypted_connections, or has 256 requests under way on them"
    )]
    TooMuchDecrypted,
    #[error("no request rule allows it; the rules for this name are: {0}")]
    RequestNotAllowed(String),
    #[error(
        "the name has request rules, so it needs a connection of its own, in TLS or HTTP/1, that was opened under them"
    )]
    NotInspected,
    #[error("the request is for another host than its connection was opened for")]
    WrongHost,
}

impl Denial {
    pub fn code(&self) -> &'static str {
        self.into()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Grant {
    /// As a policy file would have it.
    Rule(String),
    /// The policy allows all that it does not forbid.
    ByDefault,
}

impl Grant {
    pub fn node_port(port: u16) -> Self {
        Self::Rule(format!("node port {port}"))
    }
}

pub type Verdict = Result<Grant, Denial>;

/// What the gateway does with the first packet of a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Route {
    ControlledDns,
    /// To egressd, which decides by the name in the request.
    ByName,
    /// To egressd, which decides by the names that the sandbox got this address for.
    ByAddress,
    /// To egressd, which passes it on to the node.
    ToNode,
    Decided(Verdict),
}

/// What the node adds to every policy.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// The node's own addresses, and the ranges of its sandboxes and internal links.
    pub own: Vec<IpNet>,
    pub test_target: Vec<IpAddr>,
    pub allow_private_addresses: bool,
    /// What [`NODE_NAME`] resolves to.
    #[serde(default)]
    pub gateway: Vec<IpAddr>,
    #[serde(default)]
    pub node_addresses: Vec<IpAddr>,
    /// Those that a policy may open.
    #[serde(default)]
    pub node_ports: Vec<u16>,
}

impl Site {
    /// Whether this is a port of the node that a policy may open.
    pub fn offers(&self, to: IpAddr, port: u16) -> bool {
        self.node_ports.contains(&port) && (self.gateway.contains(&to) || self.node_addresses.contains(&to))
    }
}

#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub policy: &'a Policy,
    pub site: &'a Site,
    /// Whether the test target counts as an outside host, and not as part of the node.
    pub sees_target: bool,
}

impl Judge<'_> {
    /// Names here are in lower case, with no trailing dot.
    pub fn lookup(&self, name: &str) -> Verdict {
        let listed = |domains: &[DomainRule]| domains.iter().find(|rule| rule.matches(name)).cloned();
        match self.policy {
            Policy::Unrestricted => Ok(Grant::ByDefault),
            Policy::DenyAll => Err(Denial::DenyAll),
            Policy::Strict { .. } if self.names_the_node(name) => Ok(Grant::Rule("node ports".into())),
            Policy::Strict { .. } if name == NODE_NAME => Err(Denial::NodeAddress),
            Policy::Strict { .. } => {
                let found = self.policy.names().find(|named| named.domain.matches(name));
                found.map(|named| Grant::Rule(named.rule.to_string())).ok_or(Denial::NameNotAllowed)
            }
            Policy::DnsDeny { domains } => {
                listed(domains).map_or(Ok(Grant::ByDefault), |rule| Err(Denial::NameDenied(rule)))
            }
        }
    }

    pub fn names_the_node(&self, name: &str) -> bool {
        name == NODE_NAME && !self.policy.extended().node_ports.is_empty()
    }

    /// `service` is absent for protocols that have no ports, such as ICMP.
    pub fn packet(&self, to: IpAddr, service: Option<(Protocol, u16)>) -> Route {
        if *self.policy == Policy::DenyAll {
            return Route::Decided(Err(Denial::DenyAll));
        }
        if matches!(service, Some((_, DNS_PORT))) {
            return Route::ControlledDns;
        }
        if matches!(service, Some((Protocol::Tcp, port)) if self.is_node_port(to, port)) {
            return Route::ToNode;
        }
        if let Err(denial) = self.is_open(to) {
            return Route::Decided(Err(denial));
        }
        let Policy::Strict { cidrs, .. } = self.policy else {
            return Route::Decided(Ok(Grant::ByDefault));
        };
        let rule = service
            .and_then(|(protocol, port)| cidrs.iter().find_map(|rule| rule.granting(to, protocol, port)));
        let is_named = |port| self.policy.names().any(|named| named.ports.contains(&port));
        Route::Decided(match (rule, service) {
            (Some(rule), _) => Ok(Grant::Rule(rule.to_string())),
            (_, Some((Protocol::Tcp, port))) if is_named(port) => {
                return if WEB_PORTS.contains(&port) { Route::ByName } else { Route::ByAddress };
            }
            (_, Some((Protocol::Udp, HTTPS_PORT))) if is_named(HTTPS_PORT) => Err(Denial::Quic),
            _ => Err(Denial::NoRule),
        })
    }

    /// For a connection that names its host. That `to` is the name's address is for the caller to check.
    pub fn named(&self, name: &str, to: IpAddr, port: u16) -> Verdict {
        match self.packet(to, Some((Protocol::Tcp, port))) {
            Route::ByName | Route::ByAddress => {}
            Route::Decided(verdict) => return verdict,
            Route::ToNode => return Ok(Grant::node_port(port)),
            Route::ControlledDns => return Err(Denial::NoRule),
        }
        let grant = self.name_at_port(name, port)?;
        let may_be_private = || {
            self.site.allow_private_addresses
                || self.policy.extended().private.iter().any(|rule| rule.matches(name))
        };
        if address::is_private(to) && !may_be_private() && !self.is_target(to) {
            return Err(Denial::PrivateAddress);
        }
        Ok(grant)
    }

    /// Under a strict policy, and whatever the name's address.
    pub(super) fn name_at_port(&self, name: &str, port: u16) -> Verdict {
        match self.policy.names().find(|named| named.ports.contains(&port) && named.domain.matches(name)) {
            Some(named) => Ok(Grant::Rule(named.rule.to_string())),
            None => self.lookup(name).and(Err(Denial::NoRule)),
        }
    }

    /// For a request on a connection that is allowed. `target` is its path and its query, as they were
    /// sent. `None` if no request rule is for this name.
    pub fn request(&self, name: &str, method: &str, target: &str) -> Option<Verdict> {
        let rules = self.policy.extended().requests.iter().filter(|rule| rule.domain.matches(name));
        rules.clone().next()?;
        let judge = |method: &str, path: &str| {
            let path = Path::read(path);
            match rules.clone().find(|rule| rule.allows(method, path.as_ref().ok())) {
                Some(rule) => Ok(Grant::Rule(rule.to_string())),
                None => Err(path.map_or_else(Denial::Malformed, |_| {
                    Denial::RequestNotAllowed(
                        rules.clone().map(ToString::to_string).collect::<Vec<_>>().join(", "),
                    )
                })),
            }
        };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        // git shows the text of a refusal only for this, the first request of a push.
        let push = path.strip_suffix("/info/refs").filter(|_| query == "service=git-receive-pack");
        let pushed = push.map(|repository| judge("POST", &format!("{repository}/git-receive-pack")));
        Some(pushed.transpose().and_then(|_| judge(method, path)))
    }

    fn is_node_port(&self, to: IpAddr, port: u16) -> bool {
        self.policy.extended().node_ports.contains(&port)
            && self.site.offers(to, port)
            && !address::is_protected(to)
    }

    fn is_target(&self, to: IpAddr) -> bool {
        self.sees_target && self.site.test_target.contains(&to)
    }

    fn is_open(&self, to: IpAddr) -> Result<(), Denial> {
        if address::is_protected(to) {
            Err(Denial::ProtectedAddress)
        } else if !self.is_target(to) && self.site.own.iter().any(|range| range.contains(&to)) {
            Err(Denial::NodeAddress)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn site() -> Site {
        let own = ["192.0.2.9/32", "198.18.0.0/24", "2001:db8::9/128"].map(|range| range.parse().unwrap());
        Site {
            own: own.into(),
            test_target: vec![[198, 18, 0, 6].into()],
            node_addresses: vec![[192, 0, 2, 9].into()],
            node_ports: vec![8000],
            ..Site::default()
        }
    }

    fn strict(cidrs: &[&str]) -> Policy {
        let cidrs = cidrs.iter().map(|rule| rule.parse().unwrap()).collect();
        Policy::strict(vec!["api.test".parse().unwrap()], cidrs).unwrap()
    }

    fn named(policy: &Policy, site: &Site, name: &str, to: &str) -> Verdict {
        Judge { policy, site, sees_target: false }.named(name, to.parse().unwrap(), 443)
    }

    #[test]
    fn lookups() {
        let (site, deny) = (site(), Policy::dns_deny(vec!["bücher.test".parse().unwrap()]).unwrap());
        let code = |policy, name| {
            Judge { policy, site: &site, sees_target: false }.lookup(name).map_err(|denial| denial.code())
        };
        let strict = strict(&[]);
        assert_eq!(code(&strict, "api.test"), Ok(Grant::Rule("api.test".into())));
        assert_eq!(code(&strict, "x.api.test"), Err("NAME_NOT_ALLOWED"));
        assert_eq!(code(&strict, NODE_NAME), Err("NODE_ADDRESS"));
        assert_eq!(code(&deny, "api.test"), Ok(Grant::ByDefault));
        assert_eq!(code(&deny, "xn--bcher-kva.test"), Err("NAME_DENIED"));
    }

    #[test]
    fn a_private_address_needs_a_rule_or_the_setting() {
        for to in ["10.0.0.1", "100.64.0.1", "fd00::1", "64:ff9b::10.0.0.1"] {
            assert_eq!(named(&strict(&[]), &site(), "api.test", to), Err(Denial::PrivateAddress), "{to}");
            assert!(named(&strict(&[&format!("{to},tcp,443")]), &site(), "api.test", to).is_ok());
            assert!(
                named(&strict(&[]), &Site { allow_private_addresses: true, ..site() }, "api.test", to)
                    .is_ok()
            );
        }
    }

    #[test]
    fn an_allowed_name_does_not_open_the_node() {
        let site = Site { allow_private_addresses: true, ..site() };
        for to in ["192.0.2.9", "198.18.0.6", "2001:db8::9"] {
            assert_eq!(named(&strict(&[]), &site, "api.test", to), Err(Denial::NodeAddress), "{to}");
        }
    }

    fn from_file(text: &str) -> Policy {
        super::super::file::read(&base::document::Node::parse("p", text).unwrap()).unwrap()
    }

    #[test]
    fn a_port_and_a_private_address_are_for_their_own_name() {
        let policy = from_file(
            "allowed_domains = ['db.test:5432', 'web.test', 'far.test:5432']\nprivate_domains = ['db.test']\n\
             allowed_node_ports = [8000, 8001]",
        );
        let judge = Judge { policy: &policy, site: &site(), sees_target: false };
        for (name, to, port, denial) in [
            ("db.test", "10.0.0.1", 5432, None),
            ("far.test", "10.0.0.1", 5432, Some(Denial::PrivateAddress)),
            ("db.test", "198.51.100.1", 443, Some(Denial::NoRule)),
            ("web.test", "198.51.100.1", 5432, Some(Denial::NoRule)),
            ("db.test", "192.0.2.9", 5432, Some(Denial::NodeAddress)),
            ("", "192.0.2.9", 8000, None),
            ("", "192.0.2.9", 8001, Some(Denial::NodeAddress)),
            ("", "198.18.0.7", 8000, Some(Denial::NodeAddress)),
        ] {
            assert_eq!(judge.named(name, to.parse().unwrap(), port).err(), denial, "{name} {to} {port}");
        }
    }

    #[test]
    fn request_rules_hold_whatever_the_domain_rules_say() {
        let policy = from_file(
            "allowed_domains = ['*.test']\nallowed_requests = ['GET git.test', 'POST git.test/*/git-upload-pack']",
        );
        let judge = Judge { policy: &policy, site: &site(), sees_target: false };
        assert_eq!(judge.request("other.test", "PUT", "/"), None);
        for (method, target, code) in [
            ("HEAD", "/a//b", None),
            ("GET", "/r/info/refs?service=git-upload-pack", None),
            ("POST", "/r/git-upload-pack", None),
            ("GET", "/r/info/refs?service=git-receive-pack", Some("REQUEST_NOT_ALLOWED")),
            ("POST", "/r/git-receive-pack?/git-upload-pack", Some("REQUEST_NOT_ALLOWED")),
            ("get", "/", Some("REQUEST_NOT_ALLOWED")),
            ("POST", "/r/../git-upload-pack", Some("MALFORMED")),
        ] {
            let verdict = judge.request("git.test", method, target).unwrap();
            assert_eq!(verdict.err().map(|denial| denial.code()), code, "{method} {target}");
        }
    }

    proptest! {
        #[test]
        fn no_policy_opens_any_address_of_a_protected_range(index: proptest::sample::Index, bits: u128, port in 54_u16..) {
            let range = index.get(&address::PROTECTED);
            let to: IpAddr = match range {
                IpNet::V4(net) => (net.network() | (net.hostmask() & std::net::Ipv4Addr::from_bits(u32::try_from(bits >> 96).unwrap()))).into(),
                IpNet::V6(net) => (net.network() | (net.hostmask() & std::net::Ipv6Addr::from_bits(bits))).into(),
            };
            let everything = strict(&["0.0.0.0/0,tcp,1-65535", "::/0,tcp,1-65535"]);
            let site = Site { allow_private_addresses: true, ..Site::default() };
            for policy in [&Policy::Unrestricted, &everything, &strict(&[])] {
                let judge = Judge { policy, site: &site, sees_target: true };
                for service in [None, Some((Protocol::Tcp, port)), Some((Protocol::Udp, port))] {
                    assert_eq!(judge.packet(to, service), Route::Decided(Err(Denial::ProtectedAddress)));
                }
                assert_eq!(judge.named("api.test", to, 80), Err(Denial::ProtectedAddress));
            }
        }
    }
}
