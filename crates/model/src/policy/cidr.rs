//! One CIDR rule: a prefix, a protocol and ports.

use std::{collections::BTreeMap, fmt, net::IpAddr, str::FromStr};

use base::text::quoted;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address;

/// With the limit on rules, this bounds what one sandbox puts into the kernel.
const MAX_PORT_RANGES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl FromStr for Protocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().trim_start_matches("egress_protocol_") {
            "tcp" => Ok(Self::Tcp),
            "udp" => Ok(Self::Udp),
            _ => Err(format!("the protocol must be tcp or udp, not {}", quoted(text))),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "tcp" } else { "udp" })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortRange {
    pub start: u16,
    pub end: u16,
}

impl PortRange {
    pub fn new(start: u32, end: u32) -> Result<Self, String> {
        match (u16::try_from(start), u16::try_from(end)) {
            (Ok(start @ 1..), Ok(end)) if start <= end => Ok(Self { start, end }),
            _ if start == end => Err(format!("{start} is not a port: ports run from 1 to 65535")),
            _ => Err(format!("{start}-{end} is not a port range: ports run from 1 to 65535, lowest first")),
        }
    }

    /// The same ports in as few ranges as can be, lowest first.
    pub fn join(mut ranges: Vec<Self>) -> Vec<Self> {
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end.saturating_add(1);
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        ranges
    }
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, end) = text.split_once('-').unwrap_or((text, text));
        match (start.trim().parse(), end.trim().parse()) {
            (Ok(start), Ok(end)) => Self::new(start, end),
            _ => Err(format!("{} is not a port or a range such as 8000-8100", quoted(text))),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.start == self.end {
            write!(f, "{}", self.start)
        } else {
            write!(f, "{}-{}", self.start, self.end)
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CidrRule {
    pub net: IpNet,
    pub protocol: Protocol,
    pub ports: Vec<PortRange>,
}

impl CidrRule {
    /// `cidr` is a prefix, a bare address, or an address with a netmask. Host bits are dropped.
    pub fn new(cidr: &str, protocol: Protocol, ports: Vec<PortRange>) -> Result<Self, String> {
        let net = parse_net(cidr.trim()).ok_or_else(|| {
            let is_name = cidr.parse::<super::DomainRule>().is_ok();
            let advice =
                if is_name { "; give the name's addresses here, and the name in a domain rule" } else { "" };
            format!("{} is not an address or a prefix such as 192.0.2.0/24{advice}", quoted(cidr))
        })?;
        if net.addr().to_canonical() != net.addr() {
            return Err(format!("{net} is IPv4 mapped into IPv6; write it as IPv4"));
        }
        if let Some(range) = address::never_a_destination(net) {
            return Err(format!("{net} lies in {range}, which no policy can open"));
        }
        if ports.is_empty() {
            return Err(format!("the rule for {net} needs at least one port"));
        }
        Ok(Self { net, protocol, ports })
    }

    /// The part of this rule that grants a destination, if one does.
    pub fn granting(&self, address: IpAddr, protocol: Protocol, port: u16) -> Option<Self> {
        if self.protocol != protocol || !self.net.contains(&address) {
            return None;
        }
        let range = self.ports.iter().find(|range| (range.start..=range.end).contains(&port))?;
        Some(Self { net: self.net, protocol, ports: vec![*range] })
    }
}

impl fmt::Display for CidrRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.net, self.protocol)?;
        self.ports.iter().try_for_each(|range| write!(f, ",{range}"))
    }
}

fn parse_net(text: &str) -> Option<IpNet> {
    let Some((address, mask)) = text.split_once('/') else {
        return text.parse::<IpAddr>().ok().map(IpNet::from);
    };
    let (address, mask): (IpAddr, &str) = (address.trim().parse().ok()?, mask.trim());
    let net = match mask.parse::<IpAddr>() {
        Ok(mask) if mask.is_ipv4() == address.is_ipv4() => IpNet::with_netmask(address, mask),
        _ => IpNet::new(address, mask.parse().ok()?),
    };
    net.ok().map(|net| net.trunc())
}

impl FromStr for CidrRule {
    type Err = String;

    /// `CIDR,tcp|udp,PORT[-PORT]`; further ports may follow.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.split(',').collect::<Vec<_>>().as_slice() {
            [cidr, protocol, ports @ ..] if !ports.is_empty() => Self::new(
                cidr,
                protocol.parse()?,
                ports.iter().map(|port| port.parse()).collect::<Result<_, _>>()?,
            ),
            _ => Err(format!("{} is not of the form CIDR,tcp|udp,PORT[-PORT]", quoted(text))),
        }
    }
}

/// One rule per prefix and protocol, with overlapping and adjacent ports joined.
pub(super) fn merge(rules: Vec<CidrRule>) -> Result<Vec<CidrRule>, String> {
    let mut groups: BTreeMap<(IpNet, Protocol), Vec<PortRange>> = BTreeMap::new();
    for rule in rules {
        groups.entry((rule.net, rule.protocol)).or_default().extend(rule.ports);
    }
    let merged = groups.into_iter().map(|((net, protocol), ports)| {
        let ports = PortRange::join(ports);
        if ports.len() > MAX_PORT_RANGES {
            return Err(format!(
                "the rule for {net} has {} port ranges, and the limit is {MAX_PORT_RANGES}",
                ports.len()
            ));
        }
        Ok(CidrRule { net, protocol, ports })
    });
    merged.collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn spellings_of_one_rule() {
        let rule: CidrRule = "192.0.2.0/24,tcp,22".parse().unwrap();
        for text in ["192.0.2.77/24,tcp,22-22", " 192.0.2.0/255.255.255.0 , TCP , 22 "] {
            assert_eq!(text.parse(), Ok(rule.clone()));
        }
    }

    #[test]
    fn bad_rules_name_the_cause() {
        for (text, cause) in [
            ("192.0.2.1", "of the form"),
            ("192.0.2.1/33,tcp,1", "not an address"),
            ("192.0.2.1,icmp,1", "tcp or udp"),
            ("192.0.2.1,tcp,0", "not a port"),
            ("192.0.2.1,tcp,9-8", "lowest first"),
            ("192.0.2.1,tcp,65536", "not a port"),
            ("169.254.1.0/24,tcp,80", "no policy can open"),
            ("::ffff:192.0.2.1,tcp,80", "write it as IPv4"),
        ] {
            assert!(text.parse::<CidrRule>().unwrap_err().contains(cause), "{text}");
        }
        assert!("0.0.0.0/0,udp,1-65535".parse::<CidrRule>().is_ok());
    }

    proptest! {
        #[test]
        fn merging_grants_the_same_ports(ranges in proptest::collection::vec((1..60_u32, 0..6_u32), 1..12)) {
            let rule = |(start, more): &(u32, u32)| format!("192.0.2.1,tcp,{start}-{}", start + more).parse().unwrap();
            let rules: Vec<CidrRule> = ranges.iter().map(rule).collect();
            let merged = merge(rules.clone()).unwrap();
            assert_eq!(merged.len(), 1);
            assert!(merged[0].ports.windows(2).all(|pair| pair[0].end + 1 < pair[1].start));
            for port in 0..70 {
                let grants = |rule: &CidrRule| rule.granting([192, 0, 2, 1].into(), Protocol::Tcp, port).is_some();
                assert_eq!(grants(&merged[0]), rules.iter().any(grants));
            }
        }
    }
}
