//! The agent's settings: defaults, then a file, then `HOLDFAST_…` variables.

mod control_plane;
mod keys;
mod proxy;
mod settings;
mod templates;
mod values;

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use base::{
    document::{InputError, Node},
    quantity::{GIB, MIB},
};
pub use control_plane::ControlPlane;
use ipnet::Ipv4Net;
pub use keys::{misspelt_variables, variables};
pub use proxy::Proxy;
pub use settings::{
    Api, Capacity, CapacityGroup, Config, Images, Kubernetes, MIN_MEMORY_LIMIT, MIN_STORAGE_LIMIT, Network,
    Retention, Sandbox, Snapshots, Template, TimeLimit, WarmPool,
};
pub use templates::TEMPLATE_PREFIX;
pub use values::{Endpoint, canonical_registry, check_cpu_limit, duration, listen_address, time_limit};

use crate::{
    capability::{Extension, Feature, Key, MAX_EXTENSIONS, Platform},
    dialect::Dialect,
    image::Reference,
};

pub const DEFAULT_FILE: &str = "/etc/holdfast/config.toml";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/holdfast";
pub const DEFAULT_SOCKET: &str = "/run/holdfast/agent.sock";
/// How long a command waits for an agent that is away. It is the client's, and so no setting.
pub const PATIENCE_VARIABLE: &str = "HOLDFAST_WAIT_FOR_AGENT";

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

    /// A file's text, with no variables.
    pub fn parse(name: &str, text: &str) -> Result<Self, InputError> {
        Self::build(Some(&Node::parse(name, text)?), |_| None)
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
                timeout: TimeLimit::default(),
                idle_timeout: TimeLimit::default(),
            },
            warm_pool: WarmPool::default(),
            templates: BTreeMap::new(),
            snapshots: Snapshots { enabled: true, max_size: None },
            secrets_key_file: "/etc/holdfast/secrets.key".into(),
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
                use_search_list: true,
                upstream_proxy: None,
                upstream_proxy_by_name: false,
                node_ports: Vec::new(),
                inspect_requests: true,
                extra_ca_file: None,
                ipv6: true,
                allow_private_addresses: false,
                refuse_encrypted_hello: false,
                expose_test_target: false,
                max_connections: 4096,
                max_new_connections_per_second: None,
                max_decrypted_connections: 128,
                max_dns_queries_per_second: 2000,
                max_buffered: 16 * MIB,
                idle_timeout: Duration::from_secs(3600),
                egressd_uid: 60_900,
                egressd_socket: None,
            },
            api: Api { listen: None, tls_dir: "/etc/holdfast/api".into(), dialect: Dialect::A },
            metrics: Some((Ipv4Addr::LOCALHOST, 9477).into()),
            control_plane: ControlPlane { max_unreported: 1000, ..ControlPlane::default() },
            kubernetes: Kubernetes {
                kubeconfig: None,
                node_name: None,
                heartbeat: Duration::from_secs(60),
                device_plugin: false,
                kubelet_dir: "/var/lib/kubelet".into(),
                slot_memory: Some(512 * MIB),
                slot_storage: None,
                widest_policy_file: None,
            },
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
        let known: Vec<_> = self.all_extensions().cloned().chain(self.late_extensions()).collect();
        let unknown = |key: &&Key| matches!(key, Key::Extension(wanted) if !known.contains(wanted));
        if let Some(key) = self.required_capabilities.iter().find(unknown) {
            return Err(("required_capabilities", format!("{key} is not among this node's extensions")));
        }

        if self.capacity_group.id.is_some() && self.capacity_group.file.is_none() {
            return Err(("capacity_group.id", "also set capacity_group.file, which describes it".into()));
        }

        let Sandbox { timeout, idle_timeout, .. } = self.sandbox;
        for (key, limit) in
            [("sandbox.default_timeout", timeout), ("sandbox.default_idle_timeout", idle_timeout)]
        {
            if limit.max.is_some() && limit.default > limit.max {
                return Err((key, format!("it is above {}", key.replace("default", "max"))));
            }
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

    /// The extension that stands for `feature`, or why this node has none.
    pub fn capability_for(&self, feature: Feature) -> Result<Extension, String> {
        let own = Extension::new(&format!("{}/{}", self.domain(), feature.name()), "true")?;
        let (setting, is_on, places) = match feature {
            Feature::Files | Feature::Memory => ("snapshots.enabled", self.snapshots.enabled, 2),
            Feature::Inspection => {
                ("network.inspect_requests", self.network.inspect_requests, Feature::ALL.len())
            }
        };
        if !is_on {
            Err(format!("{setting} is false on this node"))
        } else if self.all_extensions().count() + places > MAX_EXTENSIONS {
            Err("this node has so many extensions that a report has no room for this one".into())
        } else if self.extensions.iter().any(|declared| declared.name() == own.name()) {
            Err(format!("the setting extensions has taken the name {}; take it out there", own.name()))
        } else {
            Ok(own)
        }
    }

    /// Those that are tested after the node is ready.
    pub fn late_extensions(&self) -> impl Iterator<Item = Extension> {
        Feature::ALL.into_iter().filter_map(|feature| self.capability_for(feature).ok())
    }

    /// Those that are answered before the node is ready.
    pub fn all_extensions(&self) -> impl Iterator<Item = &Extension> {
        self.extensions.iter().chain([&self.nested_virtualization])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse("c.toml", text).map_err(|error| error.to_string())
    }

    #[test]
    fn an_untidy_file_reads_like_a_tidy_one() {
        let tidy = "node_id = 'n1'\nrequired_capabilities = ['NETWORK_BRIDGE']\n[capacity]\nmemory_reserve = '512Mi'\n\
                    [network]\nupstream_dns = ['198.51.100.53']\nexpose_test_target = true\n\
                    [control_plane]\nendpoint = 'http://localhost:24000'\n";
        let untidy = "node_id = ' N1 '\r\nrequired_capabilities = [' network_bridge']\r\n[capacity]\r\n\
                      memory_reserve = '0.5 GIB'\r\n[network]\r\nupstream_dns = '198.51.100.53:53 '\r\n\
                      expose_test_target = 'TRUE'\r\n[control_plane]\r\nendpoint = ' HTTP://LocalHost:24000/'\r\n";
        assert_eq!(parse(untidy).unwrap(), parse(tidy).unwrap());
    }

    #[test]
    fn a_slot_s_memory_is_turned_off_by_a_word_and_not_by_a_zero() {
        let slot_memory =
            |value| parse(&format!("kubernetes.slot_memory = {value}")).map(|c| c.kubernetes.slot_memory);
        assert_eq!(slot_memory("'off'"), Ok(None));
        assert!(["0", "'0'", "'0Mi'"].map(slot_memory).iter().all(Result::is_err));
    }

    #[test]
    fn only_a_snapshot_s_pools_can_be_for_restores() {
        let template = |image| {
            parse(&format!("templates.t = {{ image = '{image}', warm = 1, warm_for_restore = true }}"))
        };
        assert!(template("snapshot:saved").unwrap().templates["t"].warm_for_restore);
        assert!(template("example.com/image").unwrap_err().contains("needs a checkpoint"));
        let empty = parse("templates.t = { image = 'snapshot:saved', warm_for_restore = true }");
        assert!(empty.unwrap_err().contains("needs a pool"));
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
            ("[templates.a]\nwarm = 1", "c.toml:1: templates.a: it needs an image"),
            (
                "[templates.a]\nimage = 'a'\nwram = 1",
                "c.toml:3: unknown key \"wram\"; did you mean \"warm\"?",
            ),
            ("[templates.'a b']\nimage = 'a'", "c.toml:1: templates.a b: the name"),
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
        let sample = include_str!("../../../../packaging/config.toml");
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
        let manual = include_str!("../../../../docs/configuration.md");
        let of_templates = templates::KEYS.map(|key| format!("templates.NAME.{key}"));
        for key in keys::KEYS.iter().map(|(key, _)| *key).chain(of_templates.iter().map(String::as_str)) {
            assert!(manual.contains(&format!("| `{key}` |")), "{key}");
        }
    }
}
