//! What was asked for, and what that comes to on this node. Pure.

use std::collections::BTreeMap;

use base::{quantity::format_bytes, text::quoted};
use guest::protocol::{SecretFile, Size, Workload};
use serde::{Deserialize, Serialize};

use super::{
    Lifetime, Setup, mounts,
    outputs::Declared,
    ports::{Forward, MAX_PUBLISHED},
};
use crate::{
    capability::{Extension, Key, Platform, admission::Resources},
    cgroup,
    config::{self, MIN_MEMORY_LIMIT, MIN_STORAGE_LIMIT},
    image::{Format, Image},
    name::check_name,
    policy::{HeaderValues, Policy},
};

const DEFAULT_CPU_REQUEST_MILLI: u64 = 500;
/// Half of what exec takes, which leaves room for the image's own variables.
const MAX_COMMAND_BYTES: usize = 1 << 20;
/// Of one argument or `NAME=VALUE`, with its final NUL. It is Linux's limit, and gVisor's.
const MAX_WORD_BYTES: usize = 128 << 10;
pub const MAX_SECRET_BYTES: usize = 1 << 20;
pub const DEFAULT_SECRET_MODE: u32 = 0o400;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amounts {
    pub cpu_milli: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub storage_bytes: Option<u64>,
}

impl From<&config::Template> for Amounts {
    fn from(template: &config::Template) -> Self {
        Self {
            cpu_milli: template.cpu,
            memory_bytes: template.memory,
            storage_bytes: template.ephemeral_storage,
        }
    }
}

impl Amounts {
    /// With each that is absent taken from `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            cpu_milli: self.cpu_milli.or(defaults.cpu_milli),
            memory_bytes: self.memory_bytes.or(defaults.memory_bytes),
            storage_bytes: self.storage_bytes.or(defaults.storage_bytes),
        }
    }
}

/// Empty and absent fields are filled in from the image and the node's settings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub argv: Vec<String>,
    /// `argv` replaces only the image's CMD, as with Docker, and not its ENTRYPOINT too.
    pub keep_entrypoint: bool,
    pub env: BTreeMap<String, String>,
    pub cwd: String,
    pub user: String,
    pub read_only: bool,
    pub requests: Amounts,
    pub limits: Amounts,
    pub pids_limit: Option<u32>,
    pub policy: Policy,
    pub extensions: Vec<Extension>,
    #[serde(default)]
    pub host_network: bool,
    #[serde(default)]
    pub mounts: Vec<mounts::Wanted>,
    /// The paths of its secret files, in the order of [`Handover::secret_files`].
    #[serde(default)]
    pub secret_paths: Vec<String>,
    #[serde(default)]
    pub name: Option<String>,
    #[serde(default)]
    pub setup: Setup,
    #[serde(default)]
    pub lifetime: Lifetime,
    #[serde(default)]
    pub keep_files: bool,
    /// Its record goes as soon as it has ended and been read.
    #[serde(default)]
    pub remove: bool,
    /// Whether it goes on from its snapshot's memory. Unless that is said, it does if it is given no command.
    #[serde(default)]
    pub restore: Option<bool>,
    #[serde(default)]
    pub has_secret_env: bool,
    #[serde(default)]
    pub outputs: Vec<Declared>,
    /// Its root becomes an environment if it succeeds.
    #[serde(default)]
    pub wants_snapshot: bool,
    /// For a self-test, which has no image: the snapshots whose layers it is on.
    #[serde(default)]
    pub test_layers: Vec<String>,
    /// The agent listens on these for as long as it runs.
    #[serde(default)]
    pub published: Vec<Forward>,
}

/// What goes to the workload and is never stored. It has no `Debug`, so it cannot be logged.
#[derive(Default)]
pub struct Handover {
    pub secret_env: BTreeMap<String, String>,
    pub secret_files: Vec<SecretFile>,
    pub header_values: HeaderValues,
    pub has_input: bool,
    pub terminal: Option<Size>,
}

/// What a sandbox is given at its start. It is never stored.
#[derive(Clone)]
pub struct Payload {
    pub workload: Workload,
    /// These go to egressd, and not into the sandbox.
    pub header_values: HeaderValues,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub request: Request,
    /// Held against the node's capacity until the sandbox is cleaned up.
    pub charge: Resources,
    /// The size of its root, all of it reserved. Set exactly when the root is writable.
    pub storage_limit: Option<u64>,
    pub pids_limit: u32,
    /// With the node's defaults, and any extension.
    #[serde(default)]
    pub lifetime: Lifetime,
}

impl Spec {
    pub fn new(request: Request, defaults: &config::Sandbox) -> Result<Self, String> {
        let Request { requests, limits, .. } = &request;
        check_command(&request.argv, &request.env, &request.cwd, &request.user)?;
        if !request.cwd.is_empty() && !request.cwd.starts_with('/') {
            return Err(format!("the working directory {} must be an absolute path", quoted(&request.cwd)));
        }
        mounts::check_targets(&request.mounts, &request.secret_paths)?;
        request.name.as_deref().map(check_name).transpose()?;
        request.setup.check()?;
        if request.keep_files && (request.read_only || request.remove) {
            return Err(
                "files cannot be kept of a sandbox whose root is read-only, or which is removed at its end"
                    .into(),
            );
        }
        if request.read_only && !request.outputs.is_empty() {
            return Err("outputs are read from the root, so it cannot be read-only".into());
        }
        if request.host_network && request.policy != Policy::Unrestricted {
            return Err("no egress policy can hold on the host's network".into());
        }
        if request.published.len() > MAX_PUBLISHED {
            return Err(format!("at most {MAX_PUBLISHED} ports can be published"));
        }
        let at_least = |name: &str, limit: Option<u64>, least: u64| match limit {
            Some(limit) if limit < least => Err(format!(
                "the {name} limit of {} is below the smallest, {}",
                format_bytes(limit),
                format_bytes(least)
            )),
            _ => Ok(()),
        };
        at_least("memory", limits.memory_bytes, MIN_MEMORY_LIMIT)?;
        at_least("ephemeral-storage", limits.storage_bytes, MIN_STORAGE_LIMIT)?;
        limits.cpu_milli.map(config::check_cpu_limit).transpose()?;
        if request.pids_limit.is_some_and(|pids| !(8..=65_536).contains(&pids)) {
            return Err("a pids limit runs from 8 to 65536".into());
        }
        if request.read_only && requests.storage_bytes.or(limits.storage_bytes).is_some() {
            return Err("a read-only root has no ephemeral storage to request or limit".into());
        }

        let default_storage = defaults.default_ephemeral_storage.max(requests.storage_bytes.unwrap_or(0));
        let storage_limit = (!request.read_only).then(|| limits.storage_bytes.unwrap_or(default_storage));
        let charged =
            |name: &str, request: Option<u64>, limit: Option<u64>, default: u64| match (request, limit) {
                (Some(request), Some(limit)) if request > limit => {
                    Err(format!("the {name} request is above its limit"))
                }
                _ => Ok(request.or(limit).unwrap_or(default)),
            };
        let charge = Resources {
            cpu_milli: charged("CPU", requests.cpu_milli, limits.cpu_milli, DEFAULT_CPU_REQUEST_MILLI)?,
            memory_bytes: charged(
                "memory",
                requests.memory_bytes,
                limits.memory_bytes,
                defaults.default_memory_request,
            )?,
            ephemeral_storage_bytes: charged("ephemeral-storage", requests.storage_bytes, storage_limit, 0)?,
        };
        Ok(Self {
            pids_limit: request.pids_limit.unwrap_or(defaults.default_pids_limit),
            lifetime: request.lifetime.resolve(defaults)?,
            request,
            charge,
            storage_limit,
        })
    }

    /// Beyond its request, a root gets up to half of what the disk has left. One generous limit
    /// can then neither fill the disk nor take it all from the sandboxes that follow.
    pub fn fit_storage(&mut self, free_bytes: u64) {
        let request = self.charge.ephemeral_storage_bytes;
        let most = (request + free_bytes.saturating_sub(request) / 2).max(MIN_STORAGE_LIMIT);
        self.storage_limit = self.storage_limit.map(|limit| limit.min(most));
    }

    /// Whether it is to be put on the bridge. One that becomes deny-all later stays there.
    pub fn has_link(&self) -> bool {
        self.request.policy != Policy::DenyAll && !self.request.host_network
    }

    /// The capabilities that it needs, each with what calls for it.
    pub fn needs(&self, format: Option<Format>) -> Vec<(Key, &'static str)> {
        let Request { limits, policy, extensions, .. } = &self.request;
        let platform = [
            (limits.memory_bytes.is_some(), Platform::MemoryLimit, "a memory limit"),
            (self.storage_limit.is_some(), Platform::StorageLimit, "a writable root"),
            (format == Some(Format::Erofs), Platform::ErofsLower, "an image cached as EROFS"),
            (matches!(policy, Policy::Strict { .. }), Platform::StrictEgress, "a strict egress policy"),
            (matches!(policy, Policy::DnsDeny { .. }), Platform::DnsPolicy, "a dns_deny policy"),
            (self.has_link(), Platform::NetworkBridge, "network access"),
        ];
        let platform =
            platform.into_iter().filter(|(needed, ..)| *needed).map(|(_, key, why)| (key.into(), why));
        platform
            .chain(extensions.iter().map(|extension| (Key::Extension(extension.clone()), "the request")))
            .collect()
    }

    /// The controllers behind the requested limits that the catalogue has no capability for.
    pub fn controllers(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let cpu = self.request.limits.cpu_milli.map(|_| ("cpu", "a CPU limit"));
        cpu.into_iter().chain(self.request.pids_limit.map(|_| ("pids", "a pids limit")))
    }

    /// Whether a limit was asked for that only a cgroup can give.
    pub fn relies_on_cgroup(&self) -> bool {
        self.request.limits.memory_bytes.is_some() || self.controllers().next().is_some()
    }

    pub fn cgroup_limits(&self, has_pids_controller: bool) -> cgroup::Limits {
        // gVisor counts the workload's processes and refuses the one too many. The cgroup counts
        // the host threads behind them, several for each, and gVisor dies if it cannot get one.
        let tasks = has_pids_controller.then(|| 256 + 6 * u64::from(self.pids_limit));
        cgroup::Limits {
            memory_bytes: self.request.limits.memory_bytes,
            cpu_milli: self.request.limits.cpu_milli,
            tasks,
        }
    }

    pub fn working_dir(&self, image: Option<&Image>) -> String {
        let default = image.map(|image| &image.defaults.cwd).filter(|_| self.request.cwd.is_empty());
        format!("/{}", default.unwrap_or(&self.request.cwd).trim_start_matches('/'))
    }

    pub fn payload(&self, image: Option<&Image>, handover: Handover) -> Result<Payload, String> {
        let Handover { secret_env, secret_files, header_values, has_input, terminal } = handover;
        let header_values =
            header_values.complete(&self.request.policy.extended().headers, &HeaderValues::default())?;
        check_command(&[], &secret_env, "", "")?;
        if secret_files.iter().map(|file| file.content.0.len()).sum::<usize>() > MAX_SECRET_BYTES {
            return Err("the secret files are over the limit of 1 MiB in all".into());
        }
        let cwd = self.working_dir(image);
        let (request, image) = (&self.request, image.map(|image| image.defaults.clone()).unwrap_or_default());
        let argv = match (request.argv.is_empty(), request.keep_entrypoint) {
            (true, _) => [image.entrypoint, image.cmd].concat(),
            (false, true) => [image.entrypoint, request.argv.clone()].concat(),
            (false, false) => request.argv.clone(),
        };
        if argv.is_empty() {
            return Err("there is no command: the image has no default, and none was given".into());
        }
        let mut env = BTreeMap::from([("PATH".to_owned(), SYSTEM_PATH.to_owned())]);
        env.extend(image.env.into_iter().chain(request.env.clone()).chain(secret_env));
        let workload = Workload {
            argv,
            env: env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            cwd,
            user: if request.user.is_empty() { image.user } else { request.user.clone() },
            has_input,
            terminal,
            secret_files,
        };
        Ok(Payload { workload, header_values })
    }
}

pub fn check_command(
    argv: &[String],
    env: &BTreeMap<String, String>,
    cwd: &str,
    user: &str,
) -> Result<(), String> {
    let texts = || argv.iter().chain(env.keys()).chain(env.values()).map(String::as_str).chain([cwd, user]);
    if texts().any(|text| text.contains('\0')) {
        return Err("the command, its environment, directory and user cannot hold a NUL".into());
    }
    if texts().map(|text| text.len() + 8).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err("the command and its environment are over the limit of 1 MiB".into());
    }
    let arguments = argv.iter().enumerate().map(|(number, word)| (word.len(), Ok(number)));
    let variables = env.iter().map(|(name, value)| (name.len() + 1 + value.len(), Err(name)));
    if let Some((bytes, which)) = arguments.chain(variables).find(|(bytes, _)| *bytes >= MAX_WORD_BYTES) {
        let which = which.map_or_else(
            |name| format!("the variable {}", quoted(name)),
            |number| format!("argument {number}"),
        );
        return Err(format!(
            "{which} has {bytes} bytes, and the limit for one is {} (128 KiB); pass it in a file or on standard input",
            MAX_WORD_BYTES - 1
        ));
    }
    if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(format!("{} cannot be the name of an environment variable", quoted(name)));
    }
    Ok(())
}

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::Defaults;
    use base::quantity::MIB;

    fn spec(request: Request) -> Result<Spec, String> {
        Spec::new(request, &config::Config::parse("", "").unwrap().sandbox)
    }

    fn memory(mebibytes: u64) -> Amounts {
        Amounts { memory_bytes: Some(mebibytes * MIB), ..Amounts::default() }
    }

    #[test]
    fn an_omitted_request_takes_the_limit_and_then_the_default() {
        let plain = spec(Request::default()).unwrap();
        assert_eq!(
            plain.charge,
            Resources { cpu_milli: 500, memory_bytes: 256 * MIB, ephemeral_storage_bytes: 256 * MIB }
        );
        assert_eq!(plain.storage_limit, Some(256 * MIB));
        assert_eq!(
            spec(Request { limits: memory(100), ..Request::default() }).unwrap().charge.memory_bytes,
            100 * MIB
        );
    }

    #[test]
    fn contradictions_are_refused() {
        let storage = Amounts { storage_bytes: Some(64 * MIB), ..Amounts::default() };
        for (request, cause) in [
            (Request { limits: memory(63), ..Request::default() }, "below the smallest, 64 MiB"),
            (Request { requests: memory(200), limits: memory(100), ..Request::default() }, "above its limit"),
            (Request { read_only: true, limits: storage, ..Request::default() }, "read-only"),
            (Request { cwd: "here".into(), ..Request::default() }, "absolute"),
        ] {
            assert!(spec(request).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn requirements_follow_from_the_request() {
        let needs = |request, format| {
            spec(request).unwrap().needs(format).into_iter().map(|need| need.0).collect::<Vec<_>>()
        };
        assert_eq!(
            needs(Request { read_only: true, policy: Policy::DenyAll, ..Request::default() }, None),
            []
        );
        let policy = Policy::strict(vec!["a.test".parse().unwrap()], vec![]).unwrap();
        use Platform::*;
        assert_eq!(
            needs(Request { limits: memory(64), policy, ..Request::default() }, Some(Format::Erofs)),
            [MemoryLimit, StorageLimit, ErofsLower, StrictEgress, NetworkBridge].map(Key::from)
        );
    }

    #[test]
    fn the_entry_point_stays_only_when_asked() {
        let defaults =
            Defaults { entrypoint: vec!["entry".into()], cmd: vec!["cmd".into()], ..Defaults::default() };
        let image = Image {
            id: String::new(),
            format: Format::Erofs,
            digest: String::new(),
            defaults,
            layers: Vec::new(),
        };
        let argv = |argv: &[&str], keep_entrypoint| {
            let argv = argv.iter().map(|word| word.to_string()).collect();
            spec(Request { argv, keep_entrypoint, ..Request::default() })
                .unwrap()
                .payload(Some(&image), Handover::default())
                .unwrap()
                .workload
                .argv
                .join(" ")
        };
        assert_eq!(
            [argv(&[], false), argv(&["x"], true), argv(&["x"], false)],
            ["entry cmd", "entry x", "x"]
        );
    }
}
