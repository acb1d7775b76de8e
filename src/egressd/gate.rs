//! Whether a connection that claims a name may reach an address.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::rr::{Name, RecordType};
use tokio::net::TcpStream;

use super::{control::Settings, dns, tenant::Tenant};
use crate::{
    host::{lock, network::Port},
    policy::{Lookup, Policy, Protocol, address},
};

const CONNECT_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("the request names no host, and only named hosts are allowed")]
    NoName,
    #[error("{0} is not allowed by this sandbox's egress policy")]
    Name(String),
    #[error("{0} does not resolve to {1}")]
    NotItsAddress(String, IpAddr),
    #[error("{0} resolves to {1}, which no policy can open")]
    Protected(String, IpAddr),
    #[error(
        "{0} resolves to the private address {1}; add a CIDR rule for it, or set network.allow_private_addresses on the node"
    )]
    Private(String, IpAddr),
    #[error("the request is ambiguous or malformed: {0}")]
    Malformed(&'static str),
}

/// One sandbox's view of egressd.
#[derive(Clone)]
pub struct Gate {
    pub tenant: Arc<Tenant>,
    pub settings: Arc<Settings>,
}

impl Gate {
    /// `name` comes from the Host header or the SNI, in lower case with no trailing dot.
    pub async fn check(&self, name: &str, destination: SocketAddr) -> Result<(), Denial> {
        judge(&self.tenant.port, &self.settings, name, destination)?;
        let granted = || lock(&self.tenant.grants).covers(name, destination.ip(), Instant::now());
        // The client may have its answer from before a restart of egressd, or from a hosts file.
        if !granted()
            && let (Ok(question), Some(_permit)) =
                (Name::from_ascii(format!("{name}.")), self.tenant.admit_query())
        {
            dns::resolve(self, &question, RecordType::A).await;
        }
        granted().then_some(()).ok_or_else(|| Denial::NotItsAddress(name.into(), destination.ip()))
    }
}

/// All of the verdict that needs no lookup.
fn judge(port: &Port, settings: &Settings, name: &str, destination: SocketAddr) -> Result<(), Denial> {
    let (policy, to) = (&port.policy, destination.ip());
    // Under any other policy the gateway sends nothing here, unless its rules have been lost.
    if !matches!(policy, Policy::Strict { .. }) || policy.lookup(name) != Lookup::Resolve {
        return Err(Denial::Name(name.into()));
    }
    let IpAddr::V4(v4) = to else { return Err(Denial::Protected(name.into(), to)) };
    if port.sees_target && v4 == settings.target {
        return Ok(());
    }
    let the_nodes = settings.node_addresses.contains(&v4)
        || settings.internal_ranges.iter().any(|range| range.contains(&v4));
    if address::is_protected(to) || the_nodes || !matches!(destination.port(), 80 | 443) {
        return Err(Denial::Protected(name.into(), to));
    }
    let by_rule = policy.cidrs().iter().any(|rule| rule.grants(to, Protocol::Tcp, destination.port()));
    if address::is_private(to) && !by_rule && !settings.allow_private_addresses {
        return Err(Denial::Private(name.into(), to));
    }
    Ok(())
}

pub async fn dial(destination: SocketAddr) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(CONNECT_TIME, TcpStream::connect(destination)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(name: &str, to: &str, allow_private_addresses: bool) -> Result<(), Denial> {
        let policy = Policy::strict(vec!["api.test".parse().unwrap()], vec![]).unwrap();
        let port = Port { serial: 1, address: [10, 231, 0, 2].into(), policy, sees_target: false };
        let settings = Settings {
            upstream_dns: vec![],
            target: [198, 18, 0, 6].into(),
            node_addresses: vec![[192, 0, 2, 9].into()],
            internal_ranges: vec!["198.18.0.0/24".parse().unwrap(), "10.231.0.0/22".parse().unwrap()],
            allow_private_addresses,
            max_connections: 1,
            max_queries_per_second: 1,
        };
        judge(&port, &settings, name, to.parse().unwrap())
    }

    #[test]
    fn the_name_must_be_allowed() {
        assert_eq!(verdict("api.test", "198.51.100.1:443", false), Ok(()));
        assert!(matches!(verdict("other.test", "198.51.100.1:443", false), Err(Denial::Name(_))));
    }

    #[test]
    fn an_allowed_name_opens_no_protected_address() {
        for to in ["169.254.169.254:80", "127.0.0.1:80", "192.0.2.9:80", "198.18.0.6:80", "10.231.0.3:80"] {
            assert!(matches!(verdict("api.test", to, true), Err(Denial::Protected(..))), "{to}");
        }
    }

    #[test]
    fn a_private_address_needs_the_setting() {
        assert!(matches!(verdict("api.test", "10.0.0.1:80", false), Err(Denial::Private(..))));
        assert_eq!(verdict("api.test", "10.0.0.1:80", true), Ok(()));
    }
}
