//! The settings, table by table.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use base::quantity::{GIB, MIB};
use ipnet::Ipv4Net;

use super::{ControlPlane, Proxy};
use crate::{
    capability::{Extension, Key},
    dialect::Dialect,
};

/// Below this, gVisor itself takes most of the limit.
pub const MIN_MEMORY_LIMIT: u64 = 64 * MIB;
/// Below this, ext4's own tables take more than 15% of the limit.
pub const MIN_STORAGE_LIMIT: u64 = 4 * MIB;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CapacityGroup {
    pub file: Option<PathBuf>,
    pub id: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Kubernetes {
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
    pub heartbeat: Duration,
    pub device_plugin: bool,
    pub kubelet_dir: PathBuf,
    pub slot_memory: Option<u64>,
    pub slot_storage: Option<u64>,
    pub widest_policy_file: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Capacity {
    pub(super) memory_reserve: Option<u64>,
    pub(super) storage_reserve: Option<u64>,
    pub max_sandboxes: usize,
}

/// The default reserves shrink on a small machine, which they would otherwise take whole.
impl Capacity {
    pub fn memory_reserve(&self, memory_bytes: u64) -> u64 {
        self.memory_reserve.unwrap_or((memory_bytes / 4 / MIB).clamp(128, 512) * MIB)
    }

    pub fn storage_reserve(&self, disk_bytes: u64) -> u64 {
        self.storage_reserve.unwrap_or(GIB.min(disk_bytes / 10))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sandbox {
    pub default_memory_request: u64,
    pub default_ephemeral_storage: u64,
    pub default_pids_limit: u32,
    pub max_output: u64,
    pub allow_host_network: bool,
    pub allow_host_mounts: Vec<PathBuf>,
    pub timeout: TimeLimit,
    pub idle_timeout: TimeLimit,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TimeLimit {
    pub default: Option<Duration>,
    pub max: Option<Duration>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct WarmPool {
    pub size: usize,
    pub image: Option<String>,
    pub memory: Option<u64>,
    pub ephemeral_storage: Option<u64>,
    pub cpu: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Template {
    pub image: String,
    pub memory: Option<u64>,
    pub ephemeral_storage: Option<u64>,
    pub cpu: Option<u64>,
    /// How many are kept booted with a network, and how many with none.
    pub warm: usize,
    pub warm_deny_all: usize,
    /// Those are made ready to restore its checkpoint, and not to run a command.
    pub warm_for_restore: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Snapshots {
    pub enabled: bool,
    pub max_size: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Api {
    pub listen: Option<SocketAddr>,
    pub tls_dir: PathBuf,
    /// What a client is taken to speak until it shows otherwise.
    pub dialect: Dialect,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Retention {
    pub time: Duration,
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Images {
    pub max_unpacked_size: u64,
    pub max_entries: u64,
    pub insecure_registries: Vec<String>,
    pub mirrors: BTreeMap<String, Vec<String>>,
    pub auth_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub certs_dir: PathBuf,
    pub idle_timeout: Duration,
    pub pull_timeout: Duration,
    pub(super) keep_free: Option<u64>,
}

impl Images {
    pub fn keep_free(&self, disk_bytes: u64) -> u64 {
        self.keep_free.unwrap_or((10 * GIB).min(disk_bytes / 10))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Network {
    pub sandbox_cidr: Ipv4Net,
    pub internal_cidr: Ipv4Net,
    pub upstream_dns: Vec<SocketAddr>,
    pub use_search_list: bool,
    pub upstream_proxy: Option<Proxy>,
    pub upstream_proxy_by_name: bool,
    pub node_ports: Vec<u16>,
    pub inspect_requests: bool,
    pub extra_ca_file: Option<PathBuf>,
    pub ipv6: bool,
    pub allow_private_addresses: bool,
    pub refuse_encrypted_hello: bool,
    pub expose_test_target: bool,
    pub max_connections: usize,
    pub max_new_connections_per_second: Option<u32>,
    pub max_decrypted_connections: usize,
    pub max_dns_queries_per_second: u32,
    pub max_buffered: u64,
    pub idle_timeout: Duration,
    pub egressd_uid: u32,
    pub egressd_socket: Option<PathBuf>,
}

/// docs/configuration.md describes each field under its key's name.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// Empty until the host's name is filled in.
    pub node_id: String,
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub runsc: PathBuf,
    pub runsc_platform: Option<String>,
    pub cgroup: Option<PathBuf>,
    pub kvm_device: PathBuf,
    pub log_level: tracing::Level,
    pub required_capabilities: Vec<Key>,
    pub nested_virtualization: Extension,
    pub extensions: Vec<Extension>,
    pub labels: BTreeMap<String, String>,
    pub capacity: Capacity,
    pub capacity_group: CapacityGroup,
    pub sandbox: Sandbox,
    pub warm_pool: WarmPool,
    pub templates: BTreeMap<String, Template>,
    pub snapshots: Snapshots,
    pub secrets_key_file: PathBuf,
    pub retention: Retention,
    pub images: Images,
    pub network: Network,
    pub api: Api,
    pub metrics: Option<SocketAddr>,
    pub control_plane: ControlPlane,
    pub kubernetes: Kubernetes,
}
