//! Names and addresses. Pure.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{
    config,
    policy::{Judge, Policy, Site, address},
};

/// Where egressd listens in the gateway, besides port 53. The second takes every port but 53 and 80.
pub const HTTP_PORT: u16 = 15_080;
pub const TLS_PORT: u16 = 15_443;

/// Each IPv4 address of ours has a twin in this unique-local range. None is seen outside the node.
pub const TWINS: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd68, 0x6f6c, 0x6466, 0, 0, 0, 0, 0), 96);

pub fn twin(net: impl Into<Ipv4Net>) -> Ipv6Net {
    address::embed(TWINS.addr(), net.into())
}

pub fn with_twin(address: Ipv4Addr) -> [IpAddr; 2] {
    [address.into(), twin(address).addr().into()]
}

/// How many sandboxes and tests can have an address at once.
pub fn capacity(settings: &config::Network) -> u32 {
    settings.sandbox_cidr.hostmask().to_bits() - 2
}

/// The sandboxes' router and name server.
pub fn gateway(settings: &config::Network) -> Ipv4Addr {
    nth(settings.sandbox_cidr, 1)
}

/// The ranges of the sandboxes and of the internal links.
pub fn internal_ranges(settings: &config::Network) -> Vec<IpNet> {
    vec![settings.sandbox_cidr.into(), settings.internal_cidr.into(), TWINS.into()]
}

/// What a node with these settings and addresses adds to every policy.
pub fn site(settings: &config::Network, addresses: &[IpAddr], target: Option<Ipv4Addr>) -> Site {
    Site {
        own: [internal_ranges(settings), node_ranges(addresses)].concat(),
        test_target: target.into_iter().flat_map(with_twin).collect(),
        allow_private_addresses: settings.allow_private_addresses,
        gateway: with_twin(gateway(settings)).into(),
        node_addresses: addresses.into(),
        node_ports: settings.node_ports.clone(),
    }
}

pub fn node_ranges(addresses: &[IpAddr]) -> Vec<IpNet> {
    address::with_translations(addresses.iter().copied().map(IpNet::from).collect())
}

/// One sandbox's place on the bridge.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// Random and never zero. It marks the sandbox's connections, so that the next holder of
    /// the address inherits none.
    pub serial: u32,
    pub address: Ipv4Addr,
    /// Whether it has that address's twin too.
    pub ipv6: bool,
    /// Whose egress log it writes to. The agent's own tests have none.
    pub sandbox: Option<String>,
    pub policy: Policy,
    /// How often its policy has been changed since its workload started.
    #[serde(default)]
    pub revision: u32,
    /// Whether the test target counts as an outside host for it, and not as part of the node.
    pub sees_target: bool,
}

impl Attachment {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        with_twin(self.address).into_iter().take(1 + usize::from(self.ipv6))
    }

    pub fn judge<'a>(&'a self, site: &'a Site) -> Judge<'a> {
        Judge { policy: &self.policy, site, sees_target: self.sees_target }
    }

    /// Of its link and of its chain.
    pub fn name(&self) -> String {
        format!("p{:08x}", self.serial)
    }

    pub fn is_name(name: &str) -> bool {
        name.strip_prefix('p')
            .is_some_and(|serial| serial.len() == 8 && serial.bytes().all(|b| b.is_ascii_hexdigit()))
    }
}

/// Locally administered and tied to the address, so that no ARP cache is ever wrong after a reuse.
pub fn mac_for(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0x68, a, b, c, d]
}

/// That of the other end of the veth whose far end has `far_mac`.
pub fn near_mac(mut far_mac: [u8; 6]) -> [u8; 6] {
    far_mac[1] += 1;
    far_mac
}

pub fn nth(net: Ipv4Net, n: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(net.network().to_bits() + n)
}

/// One agent's /28 of the internal range: a /30 to the gateway and a /30 to the test target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block(Ipv4Net);

impl Block {
    /// The block that `ours` lies in, or else the first in which the host has no address.
    pub fn choose(range: Ipv4Net, ours: Option<Ipv4Addr>, taken: &[Ipv4Addr]) -> Option<Self> {
        let blocks = range.subnets(28).ok()?;
        let kept = ours.and_then(|ours| blocks.into_iter().find(|block| block.contains(&ours)));
        kept.or_else(|| blocks.into_iter().find(|block| !taken.iter().any(|address| block.contains(address))))
            .map(Self)
    }

    fn end(self, n: u32) -> Ipv4Net {
        Ipv4Net::new_assert(nth(self.0, n), 30)
    }

    /// The host's end and the gateway's. The host does not hold its address, which only stands for its MAC.
    pub fn transit(self) -> (Ipv4Net, Ipv4Net) {
        (self.end(1), self.end(2))
    }

    /// The host's end and the target's.
    pub fn target(self) -> (Ipv4Net, Ipv4Net) {
        (self.end(5), self.end(6))
    }
}

/// Of the link that sandboxes' traffic comes from. Operators' firewall rules name it by this.
pub const LINK_PREFIX: &str = "hf";
/// Of the one link that has addresses. Calico and the like pass over `veth…` when they look for the node's.
const ADDRESSED_PREFIX: &str = "veth";

/// What the agent has on the host itself.
#[derive(Debug, Clone)]
pub struct Names {
    pub transit_link: String,
    pub target_link: String,
    /// What the first release called that, and may have left behind.
    pub former_target_link: String,
    pub table: String,
}

impl Names {
    pub fn new(instance: &str) -> Self {
        Self {
            transit_link: format!("{LINK_PREFIX}{instance}g"),
            target_link: format!("{ADDRESSED_PREFIX}{LINK_PREFIX}{instance}t"),
            former_target_link: format!("{LINK_PREFIX}{instance}t"),
            table: format!("holdfast_{instance}"),
        }
    }

    pub fn links(&self) -> [&str; 3] {
        [&self.transit_link, &self.target_link, &self.former_target_link]
    }

    /// Whether a link belongs to any holdfast agent.
    pub fn is_an_agents(link: &str) -> bool {
        let link = link.strip_prefix(ADDRESSED_PREFIX).unwrap_or(link);
        let instance = link.strip_prefix(LINK_PREFIX).and_then(|rest| rest.strip_suffix(['g', 't']));
        instance
            .is_some_and(|instance| instance.len() == 6 && instance.bytes().all(|b| b.is_ascii_hexdigit()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_keeps_its_block_and_avoids_others() {
        let range = "198.18.0.0/27".parse().unwrap();
        let (first, second) = (Ipv4Addr::new(198, 18, 0, 1), Ipv4Addr::new(198, 18, 0, 17));
        let host_end = |ours, taken: &[Ipv4Addr]| {
            Block::choose(range, ours, taken).map(|block| block.transit().0.addr())
        };
        assert_eq!(host_end(None, &[]), Some(first));
        assert_eq!(host_end(None, &[first]), Some(second));
        assert_eq!(host_end(Some(second), &[second]), Some(second));
        assert_eq!(host_end(None, &[first, second]), None);
    }
}
