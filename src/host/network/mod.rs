//! The sandboxes' network.
//!
//! ```text
//! sandbox ─ veth ─ bridge ─┤ gateway namespace ├─ veth ─ host ─ uplink
//!                                                          └─ veth ─ test target's namespace
//! ```
//!
//! All policy lives in the gateway, where no firewall tool on the host can flush it.

mod forwarding;
mod netlink;
mod netns;
pub mod plan;
mod rules;

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use forwarding::Opened;
use ipnet::Ipv4Net;
use netlink::Netlink;
pub use netns::Netns;
pub use plan::Port;
use plan::{Block, Names, mac_for, nth};

use super::{facts, layout::Layout, lock, mount, tool};
use crate::{capability::Fault, config, policy::Policy};

const BRIDGE: &str = "br0";
/// The name of a veth's end inside the gateway, the target or a sandbox.
const FAR_END: &str = "eth0";

/// What exists once the network has been built.
pub struct Wiring {
    pub gateway: Netns,
    pub target: Netns,
    pub target_address: Ipv4Addr,
    mtu: u32,
    netlink: Netlink,
}

#[derive(Default)]
struct State {
    wiring: Option<Arc<Wiring>>,
    ports: BTreeMap<Ipv4Addr, Port>,
    /// Addresses are handed out in turn, so that one is reused as late as possible.
    turn: u32,
    /// What the two tables' sets were last filled with.
    node_addresses: Vec<Ipv4Addr>,
    opened: Vec<u32>,
}

pub struct Network {
    dir: PathBuf,
    names: Names,
    settings: config::Network,
    /// Also held across each change of the rules, so that a rebuild misses no port.
    state: Mutex<State>,
}

fn nft(script: &str) -> Result<()> {
    tool::run(tool::command("nft", "nftables")?.args(["-f", "-"]), script, tool::QUICK).map(drop)
}

impl Network {
    /// `ports` are those of the sandboxes that an earlier agent left running.
    pub fn new(layout: &Layout, settings: config::Network, ports: impl IntoIterator<Item = Port>) -> Self {
        let ports = ports.into_iter().map(|port| (port.address, port)).collect();
        let state = Mutex::new(State { ports, ..State::default() });
        Self { dir: layout.network(), names: Names::new(&layout.instance), settings, state }
    }

    /// The sandboxes' router and name server.
    pub fn gateway_address(&self) -> Ipv4Addr {
        nth(self.settings.sandbox_cidr, 1)
    }

    /// How many ports can exist at once.
    pub fn capacity(&self) -> u32 {
        self.settings.sandbox_cidr.hostmask().to_bits() - 2
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    pub fn wiring(&self) -> Result<Arc<Wiring>> {
        lock(&self.state).wiring.clone().context("the sandboxes' network has not been built")
    }

    pub fn ports(&self) -> Vec<Port> {
        lock(&self.state).ports.values().cloned().collect()
    }

    pub fn node_addresses(&self) -> Vec<Ipv4Addr> {
        lock(&self.state).node_addresses.clone()
    }

    fn opened(&self) -> Opened {
        Opened(self.dir.join("forwarding"))
    }

    fn on_bridge(&self, address: Ipv4Addr) -> Ipv4Net {
        Ipv4Net::new_assert(address, self.settings.sandbox_cidr.prefix_len())
    }

    /// Makes whatever is missing and loads all rules afresh. Running sandboxes do not notice.
    pub fn build(&self) -> Result<()> {
        // Before anything is made that only nft could make safe.
        tool::command("nft", "nftables")?;
        let mut state = lock(&self.state);
        let wiring = self.wire()?;
        let addresses =
            forwarding::host_addresses()?.into_iter().map(|(_, address)| address).collect::<Vec<_>>();
        let mut script = rules::gateway(&[self.settings.sandbox_cidr, self.settings.internal_cidr]);
        script += &rules::fill_set("holdfast", "node", &addresses);
        script.extend(
            state
                .ports
                .values()
                .map(|port| rules::add_port(port, wiring.target_address, self.settings.max_connections)),
        );
        wiring.gateway.enter(|| nft(&script)).context("cannot load the gateway's rules")?;
        let opened = rules::guard_links(&self.names, &state.opened);
        nft(&(rules::host(&self.names, self.settings.egressd_uid) + &opened))
            .context("cannot load the host's rules")?;
        state.node_addresses = addresses;
        state.wiring = Some(Arc::new(wiring));
        drop(state);
        self.follow_host()
    }

    fn wire(&self) -> Result<Wiring> {
        let host = Netlink::here()?;
        let addresses = forwarding::host_addresses()?;
        let ours =
            addresses.iter().find(|(link, _)| *link == self.names.transit_link).map(|(_, address)| *address);
        let taken: Vec<Ipv4Addr> = addresses.iter().map(|(_, address)| *address).collect();
        let block = Block::choose(self.settings.internal_cidr, ours, &taken).ok_or_else(|| {
            let seen = format!("the host has addresses all over {}", self.settings.internal_cidr);
            Fault::new(seen, "set network.internal_cidr to a range that this machine does not use")
        })?;
        let routes = procfs::net::route().unwrap_or_default();
        let uplinks = routes.iter().filter(|route| route.mask.is_unspecified());
        let mtu = uplinks.filter_map(|route| host.mtu(&route.iface)).min().unwrap_or(1500).min(1500);

        let join = |file: &str, link: &str, (near, far): (Ipv4Net, Ipv4Net)| -> Result<(Netns, Netlink)> {
            let namespace = Netns::ensure(&self.dir.join(file))?;
            host.add_veth(link, &namespace, mac_for(far.addr()), mtu)?;
            netns::set_if_present(&format!("ipv6/conf/{link}/disable_ipv6"), "1")?;
            host.configure(link, near)?;
            let inside = Netlink::inside(&namespace)?;
            inside.configure(FAR_END, far)?;
            Ok((namespace, inside))
        };
        // The target gets no route to the gateway, so it can answer only if the host masquerades.
        let (target, _) = join("target", &self.names.target_link, block.target())?;
        let (gateway, netlink) = join("gateway", &self.names.transit_link, block.transit())?;
        netlink.route_only_marked(BRIDGE, rules::PASS)?;
        netlink.add_bridge(BRIDGE, mac_for(self.gateway_address()))?;
        netlink.configure(BRIDGE, self.on_bridge(self.gateway_address()))?;
        netlink.add_default_route(block.transit().0.addr())?;
        gateway.enter(|| {
            [
                ("ipv4/ip_forward", "1"),
                // A reverse-path lookup for a reply has no mark, and would be prohibited.
                ("ipv4/conf/all/rp_filter", "0"),
                ("ipv4/conf/br0/rp_filter", "0"),
                ("ipv4/conf/eth0/rp_filter", "0"),
                // A refusal must come at once, every time.
                ("ipv4/icmp_ratemask", "0"),
                ("bridge/bridge-nf-call-iptables", "0"),
            ]
            .into_iter()
            .try_for_each(|(key, value)| netns::set_if_present(key, value))
        })?;
        Ok(Wiring { gateway, target, target_address: block.target().1.addr(), mtu, netlink })
    }

    /// Catches up with the host's addresses and links. Cheap when nothing has changed.
    pub fn follow_host(&self) -> Result<()> {
        let wiring = self.wiring()?;
        let mut state = lock(&self.state);
        let on_links = forwarding::host_addresses()?;
        let addresses: Vec<Ipv4Addr> = on_links.iter().map(|(_, address)| *address).collect();
        if addresses != state.node_addresses {
            wiring.gateway.enter(|| nft(&rules::fill_set("holdfast", "node", &addresses)))?;
            state.node_addresses = addresses;
        }
        // Each link is guarded before it is opened.
        let links = self.opened().extend(&on_links)?;
        let indexes: Vec<u32> =
            links.iter().filter_map(|link| nix::net::if_::if_nametoindex(link.as_str()).ok()).collect();
        if indexes != state.opened {
            nft(&rules::guard_links(&self.names, &indexes))?;
            state.opened = indexes;
        }
        links
            .iter()
            .chain([&self.names.transit_link, &self.names.target_link])
            .try_for_each(|link| forwarding::turn_on(link))
    }

    /// Sets an address aside. Nothing exists for it until [`Self::attach`].
    pub fn reserve(&self, policy: Policy, sees_target: bool) -> Result<Port> {
        let mut state = lock(&self.state);
        let (capacity, turn) = (self.capacity(), state.turn);
        let candidates = (turn..turn + capacity)
            .map(|n| (n % capacity, nth(self.settings.sandbox_cidr, 2 + n % capacity)));
        let (index, address) = candidates
            .into_iter()
            .find(|(_, address)| !state.ports.contains_key(address))
            .context("every address of network.sandbox_cidr is in use")?;
        let serial = loop {
            let serial = u32::from_ne_bytes(facts::random());
            if serial != 0 && state.ports.values().all(|port| port.serial != serial) {
                break serial;
            }
        };
        let port = Port { serial, address, policy, sees_target };
        state.turn = index + 1;
        state.ports.insert(address, port.clone());
        Ok(port)
    }

    /// Makes a namespace at `path` and plugs it in. Its link comes up last, after its rules.
    pub fn attach(&self, port: &Port, path: &Path) -> Result<Netns> {
        let (wiring, name) = (self.wiring()?, port.name());
        {
            let _no_rebuild = lock(&self.state);
            // A rebuild since the reservation has added the port already.
            let script = format!("add chain inet holdfast {name}\nflush chain inet holdfast {name}\n");
            wiring.gateway.enter(|| {
                nft(&(script + &rules::add_port(port, wiring.target_address, self.settings.max_connections)))
            })?;
        }
        let namespace = Netns::ensure(path)?;
        wiring.netlink.add_veth(&name, &namespace, mac_for(port.address), wiring.mtu)?;
        wiring.netlink.plug_isolated(&name, BRIDGE)?;
        wiring.netlink.set_up(&name)?;
        let inside = Netlink::inside(&namespace)?;
        inside.set_up("lo")?;
        inside.configure(FAR_END, self.on_bridge(port.address))?;
        inside.add_default_route(self.gateway_address())?;
        Ok(namespace)
    }

    /// Undoes as much of [`Self::reserve`] and [`Self::attach`] as was done.
    pub fn detach(&self, port: &Port, path: &Path) -> Result<()> {
        let wiring = self.wiring().ok();
        if let Some(wiring) = &wiring {
            wiring.netlink.delete(&port.name())?;
        }
        Netns::remove(path)?;
        let mut state = lock(&self.state);
        if state.ports.get(&port.address) != Some(port) {
            return Ok(());
        }
        state.ports.remove(&port.address);
        let removed = wiring.map_or(Ok(()), |wiring| wiring.gateway.enter(|| nft(&rules::remove_port(port))));
        drop(state);
        // The tables are not as we left them. New ones will not have this port.
        removed.or_else(|_| self.build())
    }

    /// Leaves the host as it was before the first [`Self::build`].
    pub fn remove(&self) -> Result<()> {
        lock(&self.state).wiring = None;
        self.opened().close()?;
        let host = Netlink::here()?;
        host.delete(&self.names.transit_link)?;
        host.delete(&self.names.target_link)?;
        if mount::is_mounted(&self.dir.join("gateway")) {
            // If nft cannot delete a table, it could not have made ours.
            nft(&rules::delete_table("inet", &self.names.table))
                .unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
        ["gateway", "target"].into_iter().try_for_each(|file| Netns::remove(&self.dir.join(file)))
    }
}
