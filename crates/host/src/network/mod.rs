//! The sandboxes' network.
//!
//! ```text
//! sandbox ─ veth ─ bridge ─┤ gateway namespace ├─ veth ─ host ─ uplink
//!                                                          └─ veth ─ test target's namespace
//! ```
//!
//! All policy lives in the gateway, where no firewall tool on the host can flush it.

mod batch;
pub mod firewalls;
mod follow;
mod forwarding;
mod inventory;
mod names;
pub mod netfilter;
mod netlink;
mod netns;
mod nft;
mod port_batch;
mod port_rules;
mod ports;
pub mod rules;
mod seal;
mod statement;
pub mod survey;
mod traffic;
mod transplant;
mod wiring;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use base::{Fault, lock};
use model::{
    config,
    network::{self, Attachment, Names},
    policy::Site,
};
use names::{BRIDGE, FORMER_TARGET_PIN, GATEWAY_PIN, TARGET_PIN};
use netlink::Netlink;
pub use netns::{Netns, any_address};
use rules::Guard;
use seal::Seal;
use survey::Survey;
pub use wiring::Wiring;

use crate::{facts, layout::Layout, mount, tool};

pub const FOREIGN_CHANGE: &str = "the gateway's rules were changed by something other than the agent";

/// What others ask about. Its lock is never held across a program or a wait.
#[derive(Default)]
struct View {
    wiring: Option<Arc<Wiring>>,
    /// Every one that has been reserved.
    ports: BTreeMap<Ipv4Addr, Attachment>,
    /// Addresses are handed out in turn, so that one is reused as late as possible.
    turn: u32,
    /// What the two tables' sets were last filled with.
    node_addresses: Vec<IpAddr>,
    /// What a new attachment gets.
    ipv6: bool,
    mtu: u32,
}

/// What has been loaded. Its lock is held across each change of the rules, so that a rebuild misses nothing.
#[derive(Default)]
struct State {
    /// The attachments that have rules, by their serials.
    open: BTreeMap<u32, Attachment>,
    guard: Guard,
    /// The host's table as `nft` listed it after it was loaded.
    host_rules: String,
    /// The host's links that were last seen forwarding.
    forwarding: Vec<u32>,
}

pub struct Network {
    dir: PathBuf,
    names: Names,
    host_table: nft::HostTable,
    settings: config::Network,
    view: Mutex<View>,
    state: Mutex<State>,
    seal: Seal,
    /// Whether a build has ever succeeded, or else why the last failed; `None` before the first has ended.
    built: Mutex<Option<Result<(), String>>>,
}

impl Network {
    /// `ports` are those of the sandboxes that an earlier agent left running.
    pub fn new(
        layout: &Layout,
        settings: config::Network,
        ports: impl IntoIterator<Item = Attachment>,
    ) -> Self {
        let names = Names::new(&layout.instance);
        let network = Self {
            dir: layout.network(),
            host_table: nft::HostTable::new(names.table.clone()),
            names,
            settings,
            view: Mutex::default(),
            state: Mutex::default(),
            seal: Seal::default(),
            built: Mutex::default(),
        };
        ports.into_iter().for_each(|port| network.adopt(port));
        network
    }

    /// The port has rules from the next [`Self::build`] on.
    pub fn adopt(&self, port: Attachment) {
        self.seal.add(port.serial);
        lock(&self.view).ports.insert(port.address, port.clone());
        lock(&self.state).open.insert(port.serial, port);
    }

    /// The sandboxes' router and name server.
    pub fn gateway_address(&self) -> Ipv4Addr {
        network::gateway(&self.settings)
    }

    /// That of the sandboxes.
    pub fn search_list(&self) -> Vec<String> {
        if self.settings.use_search_list { facts::search_list() } else { Vec::new() }
    }

    pub fn wiring(&self) -> Result<Arc<Wiring>> {
        lock(&self.view).wiring.clone().context("the sandboxes' network has not been built")
    }

    pub fn ports(&self) -> Vec<Attachment> {
        lock(&self.view).ports.values().cloned().collect()
    }

    pub fn has_ipv6(&self) -> bool {
        lock(&self.view).ipv6
    }

    /// Whether a new port gets IPv6, and its MTU.
    pub fn link_settings(&self) -> (bool, u32) {
        let view = lock(&self.view);
        (view.ipv6, view.mtu)
    }

    pub fn site(&self) -> Site {
        let view = lock(&self.view);
        network::site(
            &self.settings,
            &view.node_addresses,
            view.wiring.as_ref().map(|wiring| wiring.target_address),
        )
    }

    fn switches(&self) -> (forwarding::Ipv4, forwarding::Ipv6) {
        (forwarding::Ipv4(self.dir.join("forwarding")), forwarding::Ipv6(self.dir.join("forwarding6")))
    }

    fn port_rules(&self, port: &Attachment, wiring: &Wiring) -> String {
        port_rules::add(port, wiring.target_address, &self.settings)
    }

    /// Makes whatever is missing and loads all rules afresh. Running sandboxes do not notice.
    pub fn build(&self) -> Result<()> {
        let result = self.make_and_load();
        let mut built = lock(&self.built);
        // A load that fails changes nothing, so rules that were ours still are.
        if *built != Some(Ok(())) {
            *built = Some(result.as_ref().map(drop).map_err(|error| format!("{error:#}")));
        }
        result
    }

    /// Whether this port's rules have been the agent's own throughout; `None` until they are first
    /// loaded. Never waits for a change that is under way.
    pub fn vouches_for(&self, port: &Attachment) -> Result<Option<bool>> {
        if self.seal.has_exposed(port.serial)? {
            return Ok(Some(false));
        }
        lock(&self.built).clone().map(|built| built.map(|()| true).map_err(anyhow::Error::msg)).transpose()
    }

    /// Fails once for each time that someone else has changed the gateway's rules, repaired or not.
    pub fn check_seal(&self) -> Result<()> {
        let mend = "the agent loads them again. Find what runs nft in the gateway's namespace";
        ensure!(!self.seal.take_news()?, Fault::new(FOREIGN_CHANGE, mend));
        Ok(())
    }

    fn change_gateway(&self, wiring: &Wiring, script: &str) -> Result<()> {
        self.seal.commit(&wiring.rules, false, || wiring.gateway.enter(|| nft::apply(script)))
    }

    fn load_host_rules(&self, guard: &Guard) -> Result<()> {
        let script = rules::host(&self.names, &self.settings) + &rules::guard(&self.names, guard);
        self.host_table.replace(&script).context("cannot load the host's rules")
    }

    fn make_and_load(&self) -> Result<()> {
        // Before anything is made that only nft could make safe.
        tool::command("nft", "nftables")?;
        let mut state = lock(&self.state);
        let wiring = Arc::new(Wiring::make(&self.dir, &self.names, &self.settings)?);
        let survey = Survey::take(&wiring.host)?;
        let addresses: Vec<IpAddr> = survey.addresses.iter().map(|(_, address)| *address).collect();
        state.guard = self.guard(&survey)?;
        let mut script = rules::gateway(&self.settings) + &rules::node_addresses(&addresses);
        lock(&self.view).node_addresses = addresses;
        script.extend(state.open.values().map(|port| self.port_rules(port, &wiring)));
        self.seal
            .commit(&wiring.rules, true, || wiring.gateway.enter(|| nft::load(&script)))
            .context("cannot load the gateway's rules")?;
        self.load_host_rules(&state.guard)?;
        // An earlier agent's probes had no records to be cleaned up by.
        let mut left_over = wiring.in_gateway.pinned_neighbours(BRIDGE)?;
        let taken: Vec<IpAddr> = self.ports().iter().flat_map(Attachment::addresses).collect();
        left_over.retain(|address| !taken.contains(address));
        left_over.into_iter().try_for_each(|address| wiring.in_gateway.unpin_neighbour(BRIDGE, address))?;
        state.host_rules = self.list_host_rules()?;
        if self.wants_ipv6(&survey) {
            wiring.add_ipv6(&self.names)?;
        }
        lock(&self.view).wiring = Some(wiring);
        self.forward(&mut state, &survey)
    }

    /// Leaves the host as it was before the first [`Self::build`].
    pub fn remove(&self) -> Result<()> {
        let _no_change = lock(&self.state);
        lock(&self.view).wiring = None;
        let (ipv4, ipv6) = self.switches();
        ipv4.close().and(ipv6.close())?;
        let host = Netlink::here()?;
        self.names.links().into_iter().try_for_each(|link| host.delete(link))?;
        if mount::is_mounted(&self.dir.join(GATEWAY_PIN)) {
            // If nft cannot delete a table, it could not have made ours.
            self.host_table
                .replace(&rules::delete_table("inet", &self.names.table))
                .unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
        [GATEWAY_PIN, TARGET_PIN, FORMER_TARGET_PIN]
            .into_iter()
            .try_for_each(|file| Netns::remove(&self.dir.join(file)))
    }
}
