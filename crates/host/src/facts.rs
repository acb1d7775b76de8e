//! Plain facts about this machine.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    sync::OnceLock,
};

use anyhow::{Context, Result};
use model::policy::host_name;
use procfs::{Current, Meminfo};

pub fn boot_id() -> Result<String> {
    procfs::sys::kernel::random::boot_id().context("cannot read the boot id; is /proc mounted?")
}

pub fn hostname() -> String {
    nix::unistd::gethostname()
        .map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().to_lowercase())
}

/// `HOST:PORT` by which others reach a listener here.
pub fn reachable_at(listener: SocketAddr) -> String {
    if listener.ip().is_unspecified() {
        format!("{}:{}", hostname(), listener.port())
    } else {
        listener.to_string()
    }
}

pub fn memory() -> Result<Meminfo> {
    Meminfo::current().context("cannot read /proc/meminfo")
}

pub fn cpu_milli() -> u64 {
    let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    online.and_then(|cpus| u64::try_from(cpus).ok()).unwrap_or(1) * 1000
}

fn resolv_conf() -> String {
    String::from_utf8_lossy(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).into_owned()
}

/// The domains that /etc/resolv.conf has short names tried in. Its last line of either kind counts.
pub fn search_list() -> Vec<String> {
    /// Older C libraries take no more.
    const MAX_DOMAINS: usize = 6;
    let text = resolv_conf();
    let lines =
        text.lines().rev().filter_map(|line| line.split(['#', ';']).next()?.trim().split_once([' ', '\t']));
    let list =
        lines.into_iter().find(|(keyword, _)| ["search", "domain"].contains(keyword)).unwrap_or_default().1;
    list.split_whitespace().filter_map(|domain| host_name(domain.as_bytes())).take(MAX_DOMAINS).collect()
}

/// The name servers in /etc/resolv.conf, as the C library reads it.
pub fn resolvers() -> Vec<SocketAddr> {
    let text = resolv_conf();
    let server = |line: &str| {
        let word = line.trim().strip_prefix("nameserver")?.split_whitespace().next()?;
        let (address, link) = word.split_once('%').unwrap_or((word, "0"));
        let mut server = SocketAddr::new(address.parse().ok()?, 53);
        if let SocketAddr::V6(server) = &mut server {
            server.set_scope_id(link.parse().or_else(|_| nix::net::if_::if_nametoindex(link)).ok()?);
        }
        Some(server)
    };
    let servers: Vec<SocketAddr> = text.lines().filter_map(server).take(3).collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, 53).into()] } else { servers }
}

/// As the kernel names them, on x86 and on Arm. They are read once, since that is slow with many CPUs.
pub fn cpu_features() -> Result<BTreeSet<String>> {
    static KNOWN: OnceLock<BTreeSet<String>> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(known.clone());
    }
    let cpus = procfs::CpuInfo::current()?;
    let listed = ["flags", "Features"].into_iter().find_map(|field| cpus.get_field(0, field));
    Ok(KNOWN
        .get_or_init(|| listed.unwrap_or_default().split_whitespace().map(String::from).collect())
        .clone())
}
