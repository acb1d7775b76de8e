//! A destination as a person writes it, and what an ordinary client would meet on its way there.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use base::text::quoted;

use super::{
    DNS_PORT, Denial, DomainRule, Grant, HTTPS_PORT, Judge, Policy, PortRange, Protocol, Route, Verdict,
    WEB_PORTS,
};

const SCHEMES: [(&str, Protocol, Option<u16>); 8] = [
    ("http", Protocol::Tcp, Some(80)),
    ("https", Protocol::Tcp, Some(443)),
    ("ws", Protocol::Tcp, Some(80)),
    ("wss", Protocol::Tcp, Some(443)),
    ("ssh", Protocol::Tcp, Some(22)),
    ("git", Protocol::Tcp, Some(9418)),
    ("tcp", Protocol::Tcp, None),
    ("udp", Protocol::Udp, None),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
    /// A URL's path and query.
    pub target: String,
}

impl FromStr for Destination {
    type Err = String;

    /// A URL, or a host with an optional port, which is 443 if left out.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        // USER@HOST:PATH is how git and scp write SSH.
        let as_ssh = lower
            .split_once(':')
            .filter(|(host, path)| host.contains('@') && !host.contains('[') && path.parse::<u16>().is_err());
        let (scheme, rest) =
            lower.split_once("://").or(as_ssh.map(|(host, _)| ("ssh", host))).unwrap_or(("https", &lower));
        let known = SCHEMES.iter().find(|(name, ..)| *name == scheme);
        let (protocol, usual_port) =
            known.map_or((Protocol::Tcp, None), |(_, protocol, port)| (*protocol, *port));
        if rest.parse::<ipnet::IpNet>().is_ok() {
            return Err(format!("{} is a range; give one address of it", quoted(text)));
        }
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let authority = authority.rsplit('@').next().unwrap_or_default();
        let has_no_port = authority.ends_with(']') || authority.parse::<Ipv6Addr>().is_ok();
        let (host, port) = match authority.rsplit_once(':').filter(|_| !has_no_port) {
            Some((host, port)) => {
                let range = port.parse::<PortRange>().ok().filter(|range| range.start == range.end);
                (host, range.ok_or_else(|| format!("{} is not a port from 1 to 65535", quoted(port)))?.start)
            }
            None => (authority, usual_port.ok_or_else(|| format!("{} needs a port", quoted(text)))?),
        };
        let as_written = text.trim().split_once("://").map_or(text.trim(), |(_, rest)| rest);
        let after_the_host = as_written.split('#').next().and_then(|rest| rest.split_once('/'));
        let target = format!("/{}", after_the_host.unwrap_or_default().1);
        if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self { name: None, address: Some(address.to_canonical()), protocol, port, target });
        }
        let name =
            host.parse::<DomainRule>().ok().map(|name| name.to_string()).filter(|name| !name.contains('*'));
        let name = name.ok_or_else(|| format!("{} is not one host's name or address", quoted(host)))?;
        Ok(Self { name: Some(name), address: None, protocol, port, target })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, port, .. } = self;
        match (&self.name, self.address) {
            (Some(name), Some(address)) => write!(f, "{protocol} {name}:{port} at {address}"),
            (None, Some(address)) => write!(f, "{protocol} {}", SocketAddr::new(address, *port)),
            (name, None) => write!(f, "{protocol} {}:{port}", name.as_deref().unwrap_or_default()),
        }
    }
}

impl Destination {
    /// A name with no dot stands for the first of the search list's that the policy allows.
    pub fn complete_name(&mut self, judge: Judge<'_>, search_list: &[String]) {
        let Some(short) = self.name.as_ref().filter(|name| !name.contains('.')) else { return };
        let mut whole = search_list.iter().map(|domain| format!("{short}.{domain}"));
        self.name = whole.find(|name| judge.lookup(name).is_ok()).or_else(|| self.name.clone());
    }

    /// The client looks the name up, if there is one, connects, and on a port of the web sends a request. A name with
    /// no address is taken to have a public one that no CIDR rule covers. `None` for the sandbox's own DNS.
    pub fn verdict(&self, judge: Judge<'_>, method: &str) -> Option<Verdict> {
        let (name, service) = (self.name.as_deref(), (self.protocol, self.port));
        let looked_up = name.map(|name| judge.lookup(name));
        let of_the_node =
            name.filter(|name| judge.names_the_node(name)).and(judge.site.gateway.first().copied());
        let is_strict = matches!(judge.policy, Policy::Strict { .. });
        let by_name = match (looked_up, self.address.or(of_the_node), name, service) {
            (Some(Err(denial)), ..) => Err(denial),
            (_, Some(to), ..) => match (judge.packet(to, Some(service)), name) {
                (Route::ControlledDns, _) => return None,
                (Route::Decided(verdict), _) => return Some(verdict),
                (Route::ToNode, _) => return Some(Ok(Grant::node_port(self.port))),
                (Route::ByName | Route::ByAddress, Some(name)) => judge.named(name, to, self.port),
                (Route::ByName | Route::ByAddress, None) => Err(Denial::NoName),
            },
            (.., (_, DNS_PORT)) => return None,
            (.., (Protocol::Udp, HTTPS_PORT)) if is_strict => Err(Denial::Quic),
            (.., (Protocol::Udp, _)) if is_strict => Err(Denial::NoRule),
            (_, _, Some(name), _) if is_strict => judge.name_at_port(name, self.port),
            (looked_up, ..) => looked_up.unwrap_or(Err(Denial::NoName)),
        };
        let request = name
            .filter(|_| WEB_PORTS.contains(&self.port))
            .and_then(|name| judge.request(name, method, &self.target));
        Some(by_name.and_then(|grant| request.unwrap_or(Ok(grant))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destinations_as_people_write_them() {
        for (text, meaning) in [
            (" API.test. ", "tcp api.test:443"),
            ("http://user:secret@bücher.test/a:b?c", "tcp xn--bcher-kva.test:80"),
            ("ssh://git@api.test/repo", "tcp api.test:22"),
            ("git@api.test:org/repo.git", "tcp api.test:22"),
            ("postgres://api.test:5432/db", "tcp api.test:5432"),
            ("udp://192.0.2.1:123", "udp 192.0.2.1:123"),
            ("2001:db8::1", "tcp [2001:db8::1]:443"),
            ("http://[2001:db8::1]/", "tcp [2001:db8::1]:80"),
            ("[::ffff:192.0.2.1]:22", "tcp 192.0.2.1:22"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), meaning);
        }
    }

    #[test]
    fn a_short_name_is_completed_only_to_one_that_is_allowed() {
        let policy = Policy::strict(vec!["wiki.b.test".parse().unwrap()], Vec::new()).unwrap();
        let judge = Judge { policy: &policy, site: &super::super::Site::default(), sees_target: false };
        for (typed, whole) in [("wiki", "wiki.b.test"), ("mail", "mail")] {
            let mut destination: Destination = typed.parse().unwrap();
            destination.complete_name(judge, &["a.test".into(), "b.test".into()]);
            assert_eq!(destination.name.unwrap(), whole);
        }
    }

    #[test]
    fn bad_destinations_name_the_cause() {
        for (text, cause) in [
            ("", "not one host"),
            ("*.api.test", "not one host"),
            ("192.0.2.0/24", "is a range"),
            ("api.test:0", "not a port"),
            ("api.test:1-2", "not a port"),
            ("udp://api.test", "needs a port"),
        ] {
            assert!(text.parse::<Destination>().unwrap_err().contains(cause), "{text}");
        }
    }
}
