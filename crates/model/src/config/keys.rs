//! The table of keys, which serves the file, the variables and the suggestions alike.

use std::{collections::BTreeMap, sync::LazyLock};

use base::{
    document::{InputError, Node},
    quantity::{MIB, parse_cpu},
    text::printable,
};

use super::{Config, MIN_MEMORY_LIMIT, MIN_STORAGE_LIMIT, templates, values as v};
use crate::capability::Extension;

type Setter = fn(&mut Config, &Node) -> Result<(), InputError>;

/// `"key" => field.path = how(parser)`, where `how` is a reading method of [`Node`], or `table` for a parser of the whole node.
macro_rules! keys {
    ($($key:literal => $($field:ident).+ = $how:ident($parse:expr),)*) => {
        &[$(($key, |config, node| {
            config.$($field).+ = keys!(@value node $how $parse);
            Ok(())
        })),*]
    };
    (@value $node:ident read $parse:expr) => { $node.read($parse)? };
    (@value $node:ident table $parse:expr) => { $parse($node)? };
    (@value $node:ident $how:ident $parse:expr) => { $node.$how($parse)?.into_iter().collect() };
}

pub const KEYS: &[(&str, Setter)] = keys! {
    "node_id" => node_id = read(v::node_id),
    "state_dir" => state_dir = read(v::state_dir),
    "socket" => socket = read(v::socket),
    "runsc" => runsc = read(v::program),
    "runsc_platform" => runsc_platform = read(v::optional(v::word)),
    "cgroup" => cgroup = read(v::optional(v::cgroup)),
    "kvm_device" => kvm_device = read(v::path),
    "log_level" => log_level = read(v::log_level),
    "required_capabilities" => required_capabilities = read_list(str::parse::<crate::capability::Key>),
    "extension_domain" => nested_virtualization = read(v::nested_virtualization),
    "extensions" => extensions = read_pairs(Extension::new),
    "labels" => labels = read_pairs(v::label),
    "capacity.memory_reserve" => capacity.memory_reserve = read(v::optional(v::size(128 * MIB))),
    "capacity.storage_reserve" => capacity.storage_reserve = read(v::optional(v::size(0))),
    "capacity.max_sandboxes" => capacity.max_sandboxes = read(v::number(1..=1000)),
    "capacity_group.file" => capacity_group.file = read(v::optional(v::path)),
    "capacity_group.id" => capacity_group.id = read(v::optional(v::word)),
    "sandbox.default_memory_request" => sandbox.default_memory_request = read(v::size(MIB)),
    "sandbox.default_ephemeral_storage" => sandbox.default_ephemeral_storage = read(v::size(MIN_STORAGE_LIMIT)),
    "sandbox.default_pids_limit" => sandbox.default_pids_limit = read(v::number(8..=65_536)),
    "sandbox.default_timeout" => sandbox.timeout.default = read(v::optional(v::time_limit)),
    "sandbox.max_timeout" => sandbox.timeout.max = read(v::optional(v::time_limit)),
    "sandbox.default_idle_timeout" => sandbox.idle_timeout.default = read(v::optional(v::time_limit)),
    "sandbox.max_idle_timeout" => sandbox.idle_timeout.max = read(v::optional(v::time_limit)),
    "sandbox.max_output" => sandbox.max_output = read(v::size(MIB)),
    "sandbox.allow_host_network" => sandbox.allow_host_network = read(v::flag),
    "sandbox.allow_host_mounts" => sandbox.allow_host_mounts = read_list(v::path),
    "warm_pool.size" => warm_pool.size = read(v::number(0..=256)),
    "warm_pool.image" => warm_pool.image = read(v::optional(|text| Ok(text.to_owned()))),
    "warm_pool.memory" => warm_pool.memory = read(v::optional(v::size(MIN_MEMORY_LIMIT))),
    "warm_pool.ephemeral_storage" => warm_pool.ephemeral_storage = read(v::optional(v::size(MIN_STORAGE_LIMIT))),
    "warm_pool.cpu" => warm_pool.cpu = read(v::optional(parse_cpu)),
    "templates" => templates = table(templates::read),
    "snapshots.enabled" => snapshots.enabled = read(v::flag),
    "snapshots.max_size" => snapshots.max_size = read(v::optional(v::size(MIB))),
    "secrets.key_file" => secrets_key_file = read(v::path),
    "retention.time" => retention.time = read(v::duration),
    "retention.size" => retention.size = read(v::size(MIB)),
    "images.max_unpacked_size" => images.max_unpacked_size = read(v::size(MIB)),
    "images.max_entries" => images.max_entries = read(v::number(1..=1_000_000_000)),
    "images.insecure_registries" => images.insecure_registries = read_list(v::word),
    "images.mirrors" => images.mirrors = read_pairs(v::mirrors),
    "images.auth_file" => images.auth_file = read(v::optional(v::path)),
    "images.ca_file" => images.ca_file = read(v::optional(v::path)),
    "images.certs_dir" => images.certs_dir = read(v::path),
    "images.idle_timeout" => images.idle_timeout = read(v::time_limit),
    "images.pull_timeout" => images.pull_timeout = read(v::time_limit),
    "images.keep_free" => images.keep_free = read(v::optional(v::size(0))),
    "network.sandbox_cidr" => network.sandbox_cidr = read(v::subnet),
    "network.internal_cidr" => network.internal_cidr = read(v::subnet),
    "network.upstream_dns" => network.upstream_dns = read_list(v::resolver),
    "network.use_search_list" => network.use_search_list = read(v::flag),
    "network.upstream_proxy" => network.upstream_proxy = read(v::optional(str::parse)),
    "network.upstream_proxy_by_name" => network.upstream_proxy_by_name = read(v::flag),
    "network.node_ports" => network.node_ports = read_list(crate::policy::one_port),
    "network.inspect_requests" => network.inspect_requests = read(v::flag),
    "network.extra_ca_file" => network.extra_ca_file = read(v::optional(v::path)),
    "network.ipv6" => network.ipv6 = read(v::flag),
    "network.refuse_encrypted_hello" => network.refuse_encrypted_hello = read(v::flag),
    "network.allow_private_addresses" => network.allow_private_addresses = read(v::flag),
    "network.expose_test_target" => network.expose_test_target = read(v::flag),
    "network.max_connections" => network.max_connections = read(v::number(64..=65_536)),
    "network.max_new_connections_per_second" => network.max_new_connections_per_second = read(v::optional(v::number(20..=1_000_000))),
    "network.max_decrypted_connections" => network.max_decrypted_connections = read(v::number(8..=4096)),
    "network.max_dns_queries_per_second" => network.max_dns_queries_per_second = read(v::number(20..=1_000_000)),
    "network.max_buffered" => network.max_buffered = read(v::size(MIB)),
    "network.idle_timeout" => network.idle_timeout = read(v::time_limit),
    "network.egressd_uid" => network.egressd_uid = read(v::number(1..=2_147_483_647)),
    "network.egressd_socket" => network.egressd_socket = read(v::optional(v::socket)),
    "api.listen" => api.listen = read(v::optional(v::listen_address)),
    "api.tls_dir" => api.tls_dir = read(v::path),
    "api.dialect" => api.dialect = read(str::parse),
    "metrics.listen" => metrics = read(v::monitoring_address),
    "control_plane.endpoint" => control_plane.endpoint = read(v::optional(str::parse)),
    "control_plane.ca_file" => control_plane.ca_file = read(v::optional(v::path)),
    "control_plane.cert_file" => control_plane.cert_file = read(v::optional(v::path)),
    "control_plane.key_file" => control_plane.key_file = read(v::optional(v::path)),
    "control_plane.server_name" => control_plane.server_name = read(v::optional(v::word)),
    "control_plane.cluster" => control_plane.cluster = read(v::optional(v::node_id)),
    "control_plane.token_file" => control_plane.token_file = read(v::optional(v::path)),
    "control_plane.enrollment_endpoint" => control_plane.enrollment_endpoint = read(v::optional(str::parse)),
    "control_plane.listen" => control_plane.listen = read(v::optional(v::listen_address)),
    "control_plane.advertise" => control_plane.advertise = read(v::optional(v::host_and_port)),
    "control_plane.max_unreported" => control_plane.max_unreported = read(v::number(1..=10_000)),
    "kubernetes.kubeconfig" => kubernetes.kubeconfig = read(v::optional(v::path)),
    "kubernetes.node_name" => kubernetes.node_name = read(v::optional(v::node_id)),
    "kubernetes.heartbeat" => kubernetes.heartbeat = read(v::time_limit),
    "kubernetes.device_plugin" => kubernetes.device_plugin = read(v::flag),
    "kubernetes.kubelet_dir" => kubernetes.kubelet_dir = read(v::path),
    "kubernetes.slot_memory" => kubernetes.slot_memory = read(v::size_or_off(MIN_MEMORY_LIMIT)),
    "kubernetes.slot_storage" => kubernetes.slot_storage = read(v::optional(v::size(MIN_STORAGE_LIMIT))),
    "kubernetes.widest_policy_file" => kubernetes.widest_policy_file = read(v::optional(v::path)),
};

fn variable_name(key: &str) -> String {
    format!("HOLDFAST_{}", key.replace('.', "_").to_uppercase())
}

/// The variable of each key.
pub fn variables() -> impl Iterator<Item = String> {
    KEYS.iter().map(|(key, _)| variable_name(key))
}

/// Warnings of variables that are nearly one of ours. An unknown one is no error, because Kubernetes
/// sets some for every Service that is named holdfast.
pub fn misspelt_variables() -> Vec<String> {
    // Each status has them, and a pod's environment can be long.
    static FOUND: LazyLock<Vec<String>> = LazyLock::new(find_misspelt_variables);
    FOUND.clone()
}

fn find_misspelt_variables() -> Vec<String> {
    const EDITS: usize = 2;
    let known: Vec<String> = variables().collect();
    let unknown = std::env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| !known.contains(name));
    let near = |name: String| {
        let mut as_long = known.iter().filter(|known| known.len().abs_diff(name.chars().count()) <= EDITS);
        let meant = as_long.find(|known| strsim::damerau_levenshtein(known, &name) <= EDITS)?;
        Some(format!("the variable {} is ignored; did you mean {meant}?", printable(&name)))
    };
    unknown.filter_map(near).collect()
}

/// Applies the file and then the variables, and returns where each given key was last set.
pub fn apply(
    config: &mut Config,
    file: Option<&Node>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<BTreeMap<&'static str, Node>, InputError> {
    let mut given = Vec::new();
    if let Some(root) = file {
        collect(root, "", &mut given)?;
    }
    for entry in KEYS {
        let name = variable_name(entry.0);
        // Launchers often export a variable that has no value; that must not undo the file.
        if let Some(text) = variable(&name).filter(|text| !text.trim().is_empty()) {
            given.push((entry, Node::from_variable(&name, &text)));
        }
    }
    given.into_iter().map(|((key, set), node)| set(config, &node).map(|()| (*key, node))).collect()
}

fn collect(
    table: &Node,
    prefix: &str,
    given: &mut Vec<(&'static (&'static str, Setter), Node)>,
) -> Result<(), InputError> {
    let sections = KEYS.iter().filter_map(|(key, _)| key.split_once('.')).map(|(section, _)| section);
    for (name, node) in table.entries()? {
        let path = format!("{prefix}{name}");
        if let Some(entry) = KEYS.iter().find(|(key, _)| *key == path) {
            given.push((entry, node.clone()));
        } else if sections.clone().any(|section| section == path) {
            collect(node, &format!("{path}."), given)?;
        } else {
            let known: Vec<&str> = KEYS.iter().map(|(key, _)| *key).chain(sections).collect();
            return Err(node.unknown_key(&path, &known));
        }
    }
    Ok(())
}
