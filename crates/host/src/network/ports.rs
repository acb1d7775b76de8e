//! A sandbox's place on the bridge, from its reservation to its removal.

use std::path::Path;

use anyhow::{Context, Result};
use base::{lock, random};
use model::{
    network::{Attachment, nth},
    policy::Policy,
};

use super::{Netns, Network, Wiring, batch::Batch, names::BRIDGE, netfilter, nft, port_batch, survey};

impl Network {
    /// Sets an address aside. Nothing exists for it until [`Self::lay`].
    pub fn reserve(&self, policy: Policy, sees_target: bool, sandbox: Option<String>) -> Result<Attachment> {
        let mut view = lock(&self.view);
        let (capacity, turn) = (model::network::capacity(&self.settings), view.turn);
        let candidates = (turn..turn + capacity)
            .map(|n| (n % capacity, nth(self.settings.sandbox_cidr, 2 + n % capacity)));
        let (index, address) = candidates
            .into_iter()
            .find(|(_, address)| !view.ports.contains_key(address))
            .context("every address of network.sandbox_cidr is in use")?;
        let serial = loop {
            let serial = u32::from_ne_bytes(random::bytes());
            if serial != 0 && view.ports.values().all(|port| port.serial != serial) {
                break serial;
            }
        };
        let port = Attachment { serial, address, ipv6: view.ipv6, sandbox, policy, revision: 0, sees_target };
        view.turn = index + 1;
        view.ports.insert(address, port.clone());
        Ok(port)
    }

    /// Gives the address back.
    pub fn unreserve(&self, port: &Attachment) {
        let ports = &mut lock(&self.view).ports;
        if ports.get(&port.address).is_some_and(|holder| holder.serial == port.serial) {
            ports.remove(&port.address);
        }
    }

    /// Makes a namespace at `path`, with a link that leads nowhere yet.
    pub fn lay(&self, port: &Attachment, path: &Path) -> Result<Netns> {
        let (wiring, (_, mtu)) = (self.wiring()?, self.link_settings());
        let namespace = Netns::ensure(path)?;
        wiring.lay(port, &namespace, mtu.max(survey::MIN_MTU)).map(|()| namespace)
    }

    fn commit(&self, wiring: &Wiring, batch: Batch) -> Result<()> {
        let commit = || batch.commit(&wiring.rules).context("the kernel refuses the sandbox's rules");
        self.seal.commit(&wiring.rules, false, commit)
    }

    fn load_port(&self, wiring: &Wiring, port: &Attachment) -> Result<()> {
        if port.revision > 0 {
            return self.change_gateway(wiring, &self.port_rules(port, wiring));
        }
        self.commit(wiring, port_batch::add(port, wiring.target_address, &self.settings)).map_err(|error| {
            wiring.gateway.enter(|| Ok(nft::missing_feature())).ok().flatten().unwrap_or(error)
        })
    }

    /// Loads the port's rules, and only then brings its link up on the bridge.
    pub fn open(&self, port: &Attachment) -> Result<()> {
        let (wiring, mut state) = (self.wiring()?, lock(&self.state));
        state.open.insert(port.serial, port.clone());
        self.seal.add(port.serial);
        self.load_port(&wiring, port)?;
        drop(state);
        wiring.join_bridge(port)
    }

    /// Gives a port that is open the policy that `port` has, in one commit. One that has been detached stays so.
    pub fn change_policy(&self, port: &Attachment) -> Result<()> {
        let (wiring, mut state) = (self.wiring()?, lock(&self.state));
        let open = state.open.get_mut(&port.serial).context("the sandbox's link is gone")?;
        if self.port_rules(open, &wiring) != self.port_rules(port, &wiring) {
            self.load_port(&wiring, port)?;
        }
        open.clone_from(port);
        lock(&self.view).ports.insert(port.address, port.clone());
        Ok(())
    }

    /// Undoes as much of [`Self::reserve`], [`Self::lay`] and [`Self::open`] as was done.
    pub fn detach(&self, port: &Attachment, path: &Path) -> Result<()> {
        if let Ok(wiring) = self.wiring() {
            wiring.unplug(port)?;
            // Their mark keeps them from the address's next holder, but they would hold places for days.
            netfilter::forget_connections(&lock(&wiring.connections), port.serial)
                .unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
        Netns::remove(path)?;
        let mut state = lock(&self.state);
        let loaded = state.open.remove(&port.serial);
        self.seal.remove(port.serial);
        // Asked again, since the first build may have loaded this one's rules meanwhile.
        let removed = self.wiring().ok().zip(loaded).map_or(Ok(()), |(wiring, loaded)| {
            port.addresses().try_for_each(|address| wiring.in_gateway.unpin_neighbour(BRIDGE, address))?;
            self.commit(&wiring, port_batch::remove(&loaded))
        });
        self.unreserve(port);
        drop(state);
        // The tables are not as we left them. New ones will not have this port.
        removed.or_else(|_| self.build())
    }
}
