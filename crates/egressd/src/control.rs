//! What the agent tells egressd.

use base::features::Features;
use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use model::{config::Proxy, network::Attachment, policy::Site};
use serde::{Deserialize, Serialize};

use crate::keys::Keys;

pub const VERSION: u8 = 1;
/// What the first release's egressd does, which lists nothing.
pub const FIRST_FEATURES: [&str; 4] = ["dns", "http", "tls", "egress-log"];
/// Changes of policy, the rules that the wire cannot express, and an upstream proxy.
pub const LIVE_POLICIES: &str = "live-policies";
/// Names below this are resolved by the test target, for the sandboxes that may see it.
pub const TEST_ZONE: &str = "holdfast.test";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub upstream_dns: Vec<SocketAddr>,
    pub target: Ipv4Addr,
    pub site: Site,
    pub refuse_encrypted_hello: bool,
    pub idle_timeout: Duration,
    pub max_buffered: u64,
    pub max_connections: usize,
    pub max_queries_per_second: u32,
    #[serde(default)]
    pub max_decrypted_connections: usize,
    #[serde(default)]
    pub search_list: Vec<String>,
    #[serde(default)]
    pub proxy: Option<Proxy>,
    #[serde(default)]
    pub proxy_by_name: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Introduction {
    #[serde(flatten)]
    pub port: Attachment,
    /// Without them, the names that are to be decrypted are refused.
    #[serde(default)]
    pub keys: Option<Keys>,
    /// Its policy is to be logged even if egressd has not known the one before.
    #[serde(default)]
    pub is_change: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Request {
    /// The first request to an egressd that systemd has started, and the only one but `Ping` that it takes as root.
    Become {
        uid: u32,
    },
    Ping,
    Configure(Box<Settings>),
    /// Those that the servers of decrypted names are verified against, each as DER in Base64.
    Trust {
        authorities: Vec<String>,
    },
    /// Comes with five sockets: DNS over UDP, DNS over TCP, HTTP, TLS and the packet log.
    Listen {
        gateway: u64,
    },
    /// Comes with the two files of the egress log, if the sandbox has one. For a sandbox that is known, it is
    /// answered once all that its new policy denies has been cut.
    Add(Box<Introduction>),
    Remove {
        serial: u32,
    },
    /// Removes every sandbox but these.
    Keep {
        serials: Vec<u32>,
    },
}

/// The reply to every request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    /// The namespace that its listeners are in, once it has them.
    pub gateway: Option<u64>,
    /// Zero while it waits for [`Request::Become`].
    pub uid: u32,
    #[serde(default = "first_features")]
    pub features: Features,
    /// How many attempts it has denied, and how many allowed. The first release's does not count them.
    #[serde(default)]
    pub verdicts: Option<[u64; 2]>,
}

fn first_features() -> Features {
    Features::of(FIRST_FEATURES)
}

impl Status {
    pub fn new(gateway: Option<u64>, uid: u32) -> Self {
        Self {
            gateway,
            uid,
            features: Features::of(FIRST_FEATURES.into_iter().chain([LIVE_POLICIES])),
            verdicts: Some(crate::log::verdicts()),
        }
    }
}
