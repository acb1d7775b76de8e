//! The namespaces, links, addresses and routes. Each step may be repeated harmlessly.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use base::Fault;
use ipnet::{IpNet, Ipv4Net};
use model::{
    config,
    network::{Attachment, Block, Names, mac_for, near_mac, nth, twin},
};

use super::{
    Netns,
    names::{BRIDGE, FAR_END, FORMER_TARGET_PIN, GATEWAY_PIN, TARGET_PIN},
    netfilter,
    netlink::Netlink,
    netns::set_if_present,
    rules,
    survey::{self, MAX_MTU, Survey},
};
use crate::mount;

pub struct Wiring {
    pub gateway: Netns,
    pub target: Netns,
    pub target_address: Ipv4Addr,
    pub(super) host: Netlink,
    pub(super) in_gateway: Netlink,
    /// Netfilter's sockets in the gateway. They are kept, since after a deletion closing one holds up every commit for an RCU grace period.
    pub(super) rules: Arc<OwnedFd>,
    pub(super) connections: Mutex<OwnedFd>,
    pub(super) block: Block,
    /// The gateway's address on the bridge.
    pub(super) router: Ipv4Net,
}

/// One of our IPv4 addresses, or its twin.
fn in_family(ipv6: bool, net: Ipv4Net) -> IpNet {
    if ipv6 { twin(net).into() } else { net.into() }
}

fn set_all(settings: &[(&str, &str)]) -> Result<()> {
    settings.iter().try_for_each(|(key, value)| set_if_present(key, value))
}

/// Our addresses are unique, so they need not wait to find that out.
fn enable_ipv6(link: &str) -> Result<()> {
    set_all(&[
        (&format!("ipv6/conf/{link}/accept_dad"), "0"),
        (&format!("ipv6/conf/{link}/accept_ra"), "0"),
        (&format!("ipv6/conf/{link}/disable_ipv6"), "0"),
    ])
}

impl Wiring {
    pub(super) fn make(dir: &Path, names: &Names, settings: &config::Network) -> Result<Self> {
        let host = Netlink::here()?;
        let survey = Survey::take(&host)?;
        let v4 = |(_, address): &(String, IpAddr)| match address {
            IpAddr::V4(address) => Some(*address),
            IpAddr::V6(_) => None,
        };
        // The gateway's own address comes first, since its route leads into that block.
        let in_gateway =
            Netns::open(&dir.join(GATEWAY_PIN)).and_then(|gateway| gateway.enter(survey::addresses));
        let in_gateway = in_gateway.unwrap_or_default();
        let on_the_host = survey.addresses.iter().filter(|(link, _)| names.links().contains(&link.as_str()));
        let ours = in_gateway.iter().filter(|(link, _)| link == FAR_END).chain(on_the_host).find_map(v4);
        let taken: Vec<Ipv4Addr> = survey.addresses.iter().filter_map(v4).collect();
        let block = Block::choose(settings.internal_cidr, ours, &taken).ok_or_else(|| {
            let seen = format!("the host has addresses all over {}", settings.internal_cidr);
            Fault::new(seen, "set network.internal_cidr to a range that this machine does not use")
        })?;

        let join = |file: &str, link: &str, (_, far): (Ipv4Net, Ipv4Net)| -> Result<Netns> {
            let is_new = !mount::is_mounted(&dir.join(file));
            if is_new {
                // It would lead to a namespace that has lost its pin, and that something keeps alive.
                host.delete(link)?;
            }
            let namespace = Netns::ensure(&dir.join(file))?;
            if is_new || !survey.links.iter().any(|found| found.name == link) {
                host.add_veth(link, &namespace, mac_for(far.addr()), MAX_MTU)?;
                set_if_present(&format!("ipv6/conf/{link}/disable_ipv6"), "1")?;
            }
            Ok(namespace)
        };
        host.delete(&names.former_target_link).and_then(|()| Netns::remove(&dir.join(FORMER_TARGET_PIN)))?;
        let target = join(TARGET_PIN, &names.target_link, block.target())?;
        let gateway = join(GATEWAY_PIN, &names.transit_link, block.transit())?;
        let router = Ipv4Net::new_assert(nth(settings.sandbox_cidr, 1), settings.sandbox_cidr.prefix_len());
        let in_gateway = Netlink::inside(&gateway)?;
        in_gateway.add_bridge(BRIDGE, mac_for(router.addr()))?;
        let (rules, connections) = gateway.enter(|| Ok((netfilter::open()?, netfilter::open()?)))?;
        let wiring = Self {
            rules: rules.into(),
            connections: connections.into(),
            gateway,
            target,
            target_address: block.target().1.addr(),
            host,
            in_gateway,
            block,
            router,
        };
        wiring.address(names, false)?;
        wiring.gateway.enter(|| {
            set_all(&[
                ("ipv4/ip_forward", "1"),
                // A reverse-path lookup for a reply has no mark, and would be prohibited.
                ("ipv4/conf/all/rp_filter", "0"),
                ("ipv4/conf/br0/rp_filter", "0"),
                ("ipv4/conf/eth0/rp_filter", "0"),
                // A refusal must come at once, every time.
                ("ipv4/icmp_ratemask", "0"),
                ("ipv6/icmp/ratemask", "\n"),
                ("bridge/bridge-nf-call-iptables", "0"),
                ("bridge/bridge-nf-call-ip6tables", "0"),
            ])
        })?;
        Ok(wiring)
    }

    pub(super) fn add_ipv6(&self, names: &Names) -> Result<()> {
        enable_ipv6(&names.transit_link).and(enable_ipv6(&names.target_link))?;
        self.target.enter(|| enable_ipv6(FAR_END))?;
        self.gateway.enter(|| enable_ipv6(FAR_END).and(enable_ipv6(BRIDGE)))?;
        self.address(names, true)?;
        self.gateway.enter(|| set_if_present("ipv6/conf/all/forwarding", "1"))
    }

    /// One family's addresses and routes. The gateway forwards only after this.
    fn address(&self, names: &Names, ipv6: bool) -> Result<()> {
        let (of, (transit, target)) =
            (|net| in_family(ipv6, net), (self.block.transit(), self.block.target()));
        self.in_gateway.route_only_marked(BRIDGE, rules::PASS, ipv6)?;
        // The first release gave the host's end that address.
        if survey::addresses()?.contains(&(names.transit_link.clone(), of(transit.0).addr())) {
            self.host.remove_address(&names.transit_link, of(transit.0))?;
        }
        let far_mac = mac_for(transit.1.addr());
        self.host.set_up(&names.transit_link)?;
        self.host.add_link_route(&names.transit_link, of(transit.1).addr())?;
        self.host.pin_neighbour(&names.transit_link, of(transit.1).addr(), far_mac)?;
        self.host.configure(&names.target_link, of(target.0))?;
        // The target gets no route to the gateway, so it can answer only if the host masquerades.
        Netlink::inside(&self.target)?.configure(FAR_END, of(target.1))?;
        self.in_gateway.configure(FAR_END, of(transit.1))?;
        self.in_gateway.pin_neighbour(FAR_END, of(transit.0).addr(), near_mac(far_mac))?;
        self.in_gateway.configure(BRIDGE, of(self.router))?;
        self.in_gateway.add_default_route(of(transit.0).addr())
    }

    /// Gives `namespace` its link, whose end in the gateway stays down.
    pub(super) fn lay(&self, port: &Attachment, namespace: &Netns, mtu: u32) -> Result<()> {
        self.in_gateway.add_veth(&port.name(), namespace, mac_for(port.address), mtu)?;
        let inside = namespace.enter(|| {
            if port.ipv6 {
                // No link-local address: the bridge would drop whatever came from it.
                set_if_present("ipv6/conf/eth0/addr_gen_mode", "1").and_then(|()| enable_ipv6(FAR_END))?;
            }
            Netlink::here()
        })?;
        inside.set_up("lo")?;
        for address in port.addresses() {
            let router = in_family(address.is_ipv6(), self.router);
            // With no subnet, it asks the gateway even for a neighbour, and is refused at once.
            inside.configure(FAR_END, address.into())?;
            inside.add_link_route(FAR_END, router.addr())?;
            inside.add_default_route(router.addr())?;
        }
        Ok(())
    }

    pub(super) fn join_bridge(&self, port: &Attachment) -> Result<()> {
        let (name, mac) = (port.name(), mac_for(port.address));
        self.in_gateway.plug_isolated(&name, BRIDGE, mac)?;
        self.in_gateway.set_up(&name)?;
        port.addresses().try_for_each(|address| self.in_gateway.pin_neighbour(BRIDGE, address, mac))
    }

    /// On a socket of its own, since it waits for RCU grace periods, which deletions side by side then share.
    pub(super) fn unplug(&self, port: &Attachment) -> Result<()> {
        Netlink::inside(&self.gateway)?.delete(&port.name())
    }
}
