//! What the agent tells egressd.

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::host::network::Port;

/// An agent that meets another version replaces that egressd.
pub const VERSION: u8 = 1;
/// Names below this are resolved by the test target, for the sandboxes that may see it.
pub const TEST_ZONE: &str = "holdfast.test";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub upstream_dns: Vec<SocketAddr>,
    pub target: Ipv4Addr,
    pub node_addresses: Vec<Ipv4Addr>,
    pub internal_ranges: Vec<Ipv4Net>,
    pub allow_private_addresses: bool,
    pub max_connections: usize,
    pub max_queries_per_second: u32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Request {
    Ping,
    Configure(Settings),
    /// Comes with four sockets: DNS over UDP, DNS over TCP, HTTP and TLS.
    Listen {
        gateway: u64,
    },
    Add(Port),
    Remove {
        serial: u32,
    },
    /// Removes every sandbox but these.
    Keep {
        serials: Vec<u32>,
    },
}

/// The reply to every request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// The namespace that its listeners are in, once it has them.
    pub gateway: Option<u64>,
    pub uid: u32,
}
