//! How many bytes have crossed a link.

use std::path::Path;

use anyhow::Result;
use model::sandbox::usage::Traffic;
use procfs::{FromRead, net::InterfaceDeviceStatus};

use super::{
    Netns, Network,
    names::{BRIDGE, FAR_END},
};

/// What `link` has received, and what it has sent.
fn counters(namespace: &Netns, link: &str) -> Option<(u64, u64)> {
    let read = || -> Result<_> { Ok(InterfaceDeviceStatus::from_file("/proc/thread-self/net/dev")?) };
    namespace.enter(read).ok()?.0.get(link).map(|found| (found.recv_bytes, found.sent_bytes))
}

impl Network {
    /// Of the sandbox whose namespace is at `path`.
    pub fn traffic_at(&self, path: &Path) -> Option<Traffic> {
        let (received_bytes, sent_bytes) = counters(&Netns::open(path).ok()?, FAR_END)?;
        Some(Traffic { received_bytes, sent_bytes })
    }

    /// Of all sandboxes together, since the gateway was made.
    pub fn traffic(&self) -> Option<Traffic> {
        let (sent_bytes, received_bytes) = counters(&self.wiring().ok()?.gateway, BRIDGE)?;
        Some(Traffic { received_bytes, sent_bytes })
    }
}
