//! Plain facts about this machine.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use procfs::{Current, Meminfo};

pub fn boot_id() -> Result<String> {
    procfs::sys::kernel::random::boot_id().context("cannot read the boot id; is /proc mounted?")
}

pub fn hostname() -> String {
    nix::unistd::gethostname()
        .map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().to_lowercase())
}

pub fn memory() -> Result<Meminfo> {
    Meminfo::current().context("cannot read /proc/meminfo")
}

pub fn cpu_milli() -> u64 {
    let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    online.and_then(|cpus| u64::try_from(cpus).ok()).unwrap_or(1) * 1000
}

/// The name servers in /etc/resolv.conf.
pub fn resolvers() -> Vec<SocketAddr> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let address = |line: &str| {
        line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse::<IpAddr>().ok()
    };
    text.lines().filter_map(address).map(|address| SocketAddr::new(address, 53)).take(3).collect()
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // A request this small is never cut short; it fails only if a signal comes during early boot.
    while rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        == Err(rustix::io::Errno::INTR)
    {}
    bytes
}

/// Twelve hexadecimal digits.
pub fn random_id() -> String {
    hex::encode(random::<6>())
}
