//! Forwarding on the host, turned on link by link and turned off again.
//!
//! Replies reach a sandbox only if the link that they arrive on forwards. The global switch is
//! left alone, and the host's table lets the links opened here carry replies only, so the node
//! does not become a router for its neighbours.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::plan::Names;
use crate::host::files;

fn switch(link: &str) -> PathBuf {
    Path::new("/proc/sys/net/ipv4/conf").join(link).join("forwarding")
}

fn is_off(link: &str) -> bool {
    files::read(&switch(link)).is_ok_and(|value| value.trim() == "0")
}

pub fn turn_on(link: &str) -> Result<()> {
    if is_off(link) { files::write(&switch(link), "1") } else { Ok(()) }
}

/// Each IPv4 address of the host, with its link.
pub fn host_addresses() -> Result<Vec<(String, Ipv4Addr)>> {
    let entries = nix::ifaddrs::getifaddrs().context("cannot list the host's addresses")?;
    let with_address = entries.filter_map(|entry| {
        // An alias such as eth0:1 is a label on eth0.
        let link = entry.interface_name.split(':').next()?.to_owned();
        Some((link, entry.address?.as_sockaddr_in()?.ip()))
    });
    Ok(with_address.collect())
}

/// The links on which this agent turned forwarding on, kept in a file across restarts.
pub struct Opened(pub PathBuf);

impl Opened {
    fn links(&self) -> BTreeSet<String> {
        // With the global switch on, routing is someone else's to manage.
        let listed = if is_off("all") { files::read(&self.0).unwrap_or_default() } else { String::new() };
        listed.lines().map(str::to_owned).collect()
    }

    /// Adds the links that need opening to the list, and returns the whole list.
    pub fn extend(&self, addresses: &[(String, Ipv4Addr)]) -> Result<BTreeSet<String>> {
        let before = self.links();
        let outward =
            addresses.iter().map(|(link, _)| link).filter(|link| *link != "lo" && !Names::is_an_agents(link));
        let links: BTreeSet<String> = outward.filter(|link| is_off(link)).chain(&before).cloned().collect();
        if links != before {
            files::replace(&self.0, links.iter().map(|link| format!("{link}\n")).collect::<String>())?;
        }
        Ok(links)
    }

    pub fn close(&self) -> Result<()> {
        for link in self.links().iter().filter(|link| switch(link).exists()) {
            files::write(&switch(link), "0")?;
        }
        files::remove(&self.0)
    }
}
