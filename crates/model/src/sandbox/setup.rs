//! The options, beyond the limits and the mounts, that are fixed when a sandbox boots. Pure.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use base::text::quoted;
use serde::{Deserialize, Serialize};

/// More would not fit in the labels that carry them.
const MAX_HOSTS: usize = 128;
/// The kernel's limit on a machine's own name.
const MAX_HOSTNAME_BYTES: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// In place of the sandbox's id.
    pub hostname: Option<String>,
    pub hosts: Vec<Host>,
    pub shm_bytes: Option<u64>,
    /// The workload is PID 1 itself.
    pub no_init: bool,
    /// Set-id bits and file capabilities take effect, inside gVisor.
    pub allow_new_privileges: bool,
}

/// A further line of /etc/hosts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    name: String,
    address: IpAddr,
}

fn check_host_name(name: &str, max_bytes: usize) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    (is_plain && (1..=max_bytes).contains(&name.len())).then_some(()).ok_or_else(|| {
        format!("the host name {} must be 1 to {max_bytes} letters, digits and - _ .", quoted(name))
    })
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{} must be NAME:ADDRESS, such as db.test:192.0.2.7", quoted(text));
        let (name, address) = text.trim().split_once([':', '=']).ok_or_else(invalid)?;
        check_host_name(name, 253)?;
        Ok(Self {
            name: name.into(),
            address: address.trim_matches(['[', ']']).parse().map_err(|_| invalid())?,
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.address)
    }
}

impl Setup {
    pub(super) fn check(&self) -> Result<(), String> {
        self.hostname.as_ref().map(|name| check_host_name(name, MAX_HOSTNAME_BYTES)).transpose()?;
        if self.hosts.len() > MAX_HOSTS {
            return Err(format!("at most {MAX_HOSTS} hosts can be added"));
        }
        // To tmpfs, a size of zero means no limit.
        if self.shm_bytes.is_some_and(|bytes| bytes < 4096) {
            return Err("the size of /dev/shm is below the smallest, 4 KiB".into());
        }
        Ok(())
    }

    /// The whole of /etc/hosts, with the lines that Docker writes.
    pub fn hosts_file(&self, hostname: &str, own_address: Ipv4Addr) -> String {
        const STANDARD: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n\
            fe00:: ip6-localnet\nff00:: ip6-mcastprefix\nff02::1 ip6-allnodes\nff02::2 ip6-allrouters\n";
        let added: String =
            self.hosts.iter().map(|host| format!("{} {}\n", host.address, host.name)).collect();
        format!("{STANDARD}{added}{own_address} {hostname}\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_one_line_however_it_is_written() {
        let read = |text: &str| text.parse::<Host>().map(|host| host.to_string());
        assert_eq!(read(" a.test=192.0.2.1").unwrap(), "a.test:192.0.2.1");
        assert_eq!(read("a:[2001:db8::1]").unwrap(), "a:2001:db8::1");
        assert!(
            ["a", ":192.0.2.1", "a\nb:192.0.2.1", "a b:192.0.2.1", "a:host-gateway"]
                .iter()
                .all(|text| read(text).is_err())
        );
    }
}
