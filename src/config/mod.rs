//! The agent's settings: defaults, then a file, then `HOLDFAST_…` variables.

mod control_plane;
mod keys;
mod values;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

pub use control_plane::ControlPlane;
use ipnet::Ipv4Net;
pub use keys::{misspelt_variables, variables};
pub use values::{Endpoint, canonical_registry, check_cpu_limit, duration, listen_address, time_limit};

use crate::{
    capability::{Extension, Key, MAX_EXTENSIONS, Platform},
    dialect::Dialect,
    image::Reference,
    input::{
        document::{InputError, Node},
        quantity::{GIB, MIB},
    },
};

pub const DEFAULT_FILE: &str = "/etc/holdfast/config.toml";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/holdfast";
pub const DEFAULT_SOCKET: &str = "/run/holdfast/agent.sock";

/// Below this, gVisor itself takes most of the limit.
pub const MIN_MEMORY_LIMIT: u64 = 64 * MIB;
/// Below this, ext4's own tables take more than 15% of the limit.
pub const MIN_STORAGE_LIMIT: u64 = 4 * MIB;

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
    pub retention: Retention,
    pub images: Images,
    pub network: Network,
    pub api: Api,
    pub metrics: Option<SocketAddr>,
    pub control_plane: ControlPlane,
    pub kubernetes: Kubernetes,
}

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
}

#[derive(Debug, Clone, PartialEq)]
pub struct Capacity {
    memory_reserve: Option<u64>,
    storage_reserve: Option<u64>,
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
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct WarmPool {
    pub size: usize,
    pub image: Option<String>,
    pub memory: Option<u64>,
    pub ephemeral_storage: Option<u64>,
    pub cpu: Option<u64>,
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
    keep_free: Option<u64>,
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
    pub ipv6: bool,
    pub allow_private_addresses: bool,
    pub refuse_encrypted_hello: bool,
    pub expose_test_target: bool,
    pub max_connections: usize,
    pub max_dns_queries_per_second: u32,
    pub max_buffered: u64,
    pub idle_timeout: Duration,
    pub egressd_uid: u32,
    pub egressd_socket: Option<PathBuf>,
}

impl Config {
    /// Reads `file`, or the default file if there is one, and then the process's environment.
    pub fn load(file: Option<&Path>) -> Result<Self, InputError> {
        Self::load_with(file, |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// The same, with another process's environment.
    pub fn load_with(
        file: Option<&Path>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, InputError> {
        let default = Path::new(DEFAULT_FILE);
        let file = file.or_else(|| default.symlink_metadata().is_ok().then_some(default));
        let root = file.map(Node::load).transpose()?;
        Self::build(root.as_ref(), variable)
    }

    fn build(file: Option<&Node>, variable: impl Fn(&str) -> Option<String>) -> Result<Self, InputError> {
        let mut config =
            Self::defaults().map_err(|cause| InputError { place: "the defaults".into(), cause })?;
        let given = keys::apply(&mut config, file, variable)?;
        config.check().map_err(|(key, cause)| match given.get(key) {
            Some(node) => node.error(cause),
            None => InputError { place: key.into(), cause },
        })?;
        Ok(config)
    }

    fn defaults() -> Result<Self, String> {
        // Sandboxes get every limit without these two.
        let optional = [Platform::NetworkBpfnet, Platform::ErofsLower];
        let required = Platform::ALL.into_iter().filter(|platform| !optional.contains(platform));
        Ok(Self {
            node_id: String::new(),
            state_dir: DEFAULT_STATE_DIR.into(),
            socket: DEFAULT_SOCKET.into(),
            runsc: "runsc".into(),
            runsc_platform: None,
            cgroup: None,
            kvm_device: "/dev/kvm".into(),
            log_level: tracing::Level::INFO,
            required_capabilities: required.map(Key::from).collect(),
            nested_virtualization: values::nested_virtualization("holdfast.example")?,
            extensions: Vec::new(),
            labels: BTreeMap::new(),
            capacity: Capacity { memory_reserve: None, storage_reserve: None, max_sandboxes: 256 },
            capacity_group: CapacityGroup::default(),
            sandbox: Sandbox {
                default_memory_request: 256 * MIB,
                default_ephemeral_storage: 256 * MIB,
                default_pids_limit: 1024,
                max_output: 64 * MIB,
                allow_host_network: false,
                allow_host_mounts: Vec::new(),
            },
            warm_pool: WarmPool::default(),
            retention: Retention { time: Duration::from_secs(24 * 3600), size: GIB },
            images: Images {
                max_unpacked_size: 32 * GIB,
                max_entries: 4_000_000,
                insecure_registries: Vec::new(),
                mirrors: BTreeMap::new(),
                auth_file: None,
                ca_file: None,
                certs_dir: "/etc/docker/certs.d".into(),
                idle_timeout: Duration::from_secs(60),
                pull_timeout: Duration::from_secs(3600),
                keep_free: None,
            },
            network: Network {
                sandbox_cidr: Ipv4Net::new_assert(Ipv4Addr::new(10, 231, 0, 0), 22),
                internal_cidr: Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 24),
                upstream_dns: Vec::new(),
                ipv6: true,
                allow_private_addresses: false,
                refuse_encrypted_hello: false,
                expose_test_target: false,
                max_connections: 4096,
                max_dns_queries_per_second: 2000,
                max_buffered: 16 * MIB,
                idle_timeout: Duration::from_secs(3600),
                egressd_uid: 60_900,
                egressd_socket: None,
            },
            api: Api { listen: None, tls_dir: "/etc/holdfast/api".into(), dialect: Dialect::A },
            metrics: Some((Ipv4Addr::LOCALHOST, 9477).into()),
            control_plane: ControlPlane { max_unreported: 1000, ..ControlPlane::default() },
            kubernetes: Kubernetes { kubeconfig: None, node_name: None, heartbeat: Duration::from_secs(60) },
        })
    }

    /// Rules that span keys. An error names the key to blame.
    fn check(&self) -> Result<(), (&'static str, String)> {
        let Network { sandbox_cidr, internal_cidr, .. } = &self.network;
        if sandbox_cidr.contains(internal_cidr) || internal_cidr.contains(sandbox_cidr) {
            return Err((
                "network.sandbox_cidr",
                format!("{sandbox_cidr} overlaps network.internal_cidr, {internal_cidr}"),
            ));
        }

        let mut names: Vec<&str> = self.all_extensions().map(Extension::name).collect();
        if names.len() > MAX_EXTENSIONS {
            return Err(("extensions", format!("at most {} extensions can be set", MAX_EXTENSIONS - 1)));
        }
        names.sort_unstable();
        if let Some([name, _]) = names.array_windows().find(|[a, b]| a == b) {
            return Err((
                "extensions",
                format!("{name} is given twice, or is one that the agent probes itself"),
            ));
        }
        let unknown = |key: &&Key| matches!(key, Key::Extension(wanted) if !self.all_extensions().any(|own| own == wanted));
        if let Some(key) = self.required_capabilities.iter().find(unknown) {
            return Err(("required_capabilities", format!("{key} is not among this node's extensions")));
        }

        if self.capacity_group.id.is_some() && self.capacity_group.file.is_none() {
            return Err(("capacity_group.id", "also set capacity_group.file, which describes it".into()));
        }

        if self.warm_pool.size > 0 {
            let image =
                self.warm_pool.image.as_ref().ok_or(("warm_pool.size", "also set warm_pool.image".into()))?;
            // A path that is missing for now must not keep the agent from its sandboxes.
            Reference::parse(image, |_| true).map_err(|cause| ("warm_pool.image", cause))?;
            self.warm_pool.cpu.map(check_cpu_limit).transpose().map_err(|cause| ("warm_pool.cpu", cause))?;
        }

        self.control_plane.check()
    }

    /// For a probe in `state_dir`, which must share nothing with a live agent.
    pub fn for_probe(&self, state_dir: PathBuf) -> Self {
        Self { state_dir, network: Network { egressd_socket: None, ..self.network.clone() }, ..self.clone() }
    }

    /// `extension_domain`, under which the agent's own labels are too.
    pub fn domain(&self) -> &str {
        self.nested_virtualization.name().split('/').next().unwrap_or_default()
    }

    pub fn all_extensions(&self) -> impl Iterator<Item = &Extension> {
        self.extensions.iter().chain([&self.nested_virtualization])
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn parse(text: &str) -> Result<Config, String> {
        Node::parse("c.toml", text)
            .and_then(|root| Config::build(Some(&root), |_| None))
            .map_err(|e| e.to_string())
    }

    #[test]
    fn an_untidy_file_reads_like_a_tidy_one() {
        let tidy = "node_id = 'n1'\nrequired_capabilities = ['NETWORK_BRIDGE']\n[capacity]\nmemory_reserve = '512Mi'\n\
                    [network]\nupstream_dns = ['198.51.100.53']\nexpose_test_target = true\n\
                    [control_plane]\nendpoint = 'http://localhost:24000'\n";
        let untidy = "\u{feff}node_id = ' N1 '\r\nrequired_capabilities = [' network_bridge']\r\n[capacity]\r\n\
                      memory_reserve = '0.5 GIB'\r\n[network]\r\nupstream_dns = '198.51.100.53:53 '\r\n\
                      expose_test_target = 'TRUE'\r\n[control_plane]\r\nendpoint = ' HTTP://LocalHost:24000/'\r\n";
        assert_eq!(parse(untidy).unwrap(), parse(tidy).unwrap());
    }

    #[test]
    fn the_default_reserves_fit_the_machine_and_given_ones_are_exact() {
        let default = parse("").unwrap().capacity;
        assert_eq!([GIB / 4, GIB, 64 * GIB].map(|size| default.memory_reserve(size) / MIB), [128, 256, 512]);
        assert_eq!([1000 * MIB, 64 * GIB].map(|size| default.storage_reserve(size)), [100 * MIB, GIB]);
        assert_eq!(parse("capacity.memory_reserve = '2Gi'").unwrap().capacity.memory_reserve(GIB), 2 * GIB);
    }

    #[test]
    fn variables_win_over_the_file() {
        let root = Node::parse("c", "node_id = 'file'").unwrap();
        let config = Config::build(Some(&root), |name| match name {
            "HOLDFAST_NODE_ID" => Some("env".into()),
            "HOLDFAST_NETWORK_UPSTREAM_DNS" => Some("192.0.2.1, [2001:db8::1]:5353".into()),
            "HOLDFAST_EXTENSIONS" => Some("example.com/a=1,example.com/b=2".into()),
            _ => None,
        });
        let config = config.unwrap();
        assert_eq!(
            (config.node_id.as_str(), config.network.upstream_dns.len(), config.extensions.len()),
            ("env", 2, 2)
        );
    }

    #[test]
    fn errors_name_the_place_and_the_cause() {
        for (text, start) in [
            ("\nstate_dri = '/x'", "c.toml:2: unknown key \"state_dri\"; did you mean \"state_dir\"?"),
            ("[netwrok]\nsandbox_cidr = 'x'", "c.toml:1: unknown key \"netwrok\"; did you mean \"network\"?"),
            (
                "endpoint = 'x'",
                "c.toml:1: unknown key \"endpoint\"; did you mean \"control_plane.endpoint\"?",
            ),
            (
                "[control_plane]\ntoken = 'x'",
                "c.toml:2: unknown key \"control_plane.token\"; did you mean \"control_plane.token_file",
            ),
            (
                "[control_plane]\nlisten = '0.0.0.0:1'",
                "c.toml:2: control_plane.listen: this needs a control_plane.endpoint",
            ),
            ("[warm_pool]\nsize = 1\nimage = 'Not An Image'", "c.toml:3: warm_pool.image: "),
            (
                "[warm_pool]\nsize = 1\nimage = 'a'\ncpu = '1m'",
                "c.toml:4: warm_pool.cpu: a CPU limit runs from",
            ),
            ("state_dir = 'here'", "c.toml:1: state_dir: \"here\" must be an absolute path"),
            (
                "[network]\nsandbox_cidr = '198.18.0.0/16'",
                "c.toml:2: network.sandbox_cidr: 198.18.0.0/16 overlaps",
            ),
            (
                "[control_plane]\nendpoint = 'http://example.com:1'",
                "c.toml:2: control_plane.endpoint: http:// is",
            ),
            (
                "[control_plane]\nendpoint = 'https://example.com'",
                "c.toml:2: control_plane.endpoint: https uses mutual",
            ),
            (
                "[extensions]\n'holdfast.example/nested-virtualization' = true",
                "c.toml:1: extensions: holdfast.example/",
            ),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn the_sample_file_has_every_key_and_the_true_defaults() {
        let sample = include_str!("../../packaging/config.toml");
        let enable = |text: &str| {
            let lines = text
                .lines()
                .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line));
            lines.map(|line| format!("{line}\n")).collect::<String>()
        };
        let defaults = sample
            .split("\n\n")
            .map(|part| if part.contains("For example") { format!("{part}\n") } else { enable(part) });
        assert_eq!(parse(&defaults.collect::<String>()), parse(""));
        assert_eq!(parse(sample), parse(""));
        let all = Node::parse("sample", &enable(sample)).unwrap();
        let given = keys::apply(&mut Config::defaults().unwrap(), Some(&all), |_| None).unwrap();
        assert_eq!(given.len(), keys::KEYS.len());
    }

    #[test]
    fn the_manual_lists_every_key() {
        let manual = include_str!("../../docs/configuration.md");
        for (key, _) in keys::KEYS {
            assert!(manual.contains(&format!("| `{key}` |")), "{key}");
        }
    }
}
