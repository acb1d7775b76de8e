//! What is stored about a snapshot, and what a sandbox that is restored from one may be. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use crate::image::SNAPSHOT_PREFIX as PREFIX;
use crate::{
    image::{Defaults, Image},
    owner::Owner,
    sandbox::{Amounts, Lifetime, Record, Request, Setup, mounts::Mount},
};

/// A deeper chain is flattened. Each layer slows every look-up, and the kernel takes 256 bytes for all of their names.
pub const MAX_LAYERS: usize = 8;

/// The command that the SDK gives a `Sandbox` whose user has chosen none.
const SDK_IDLING: [&str; 3] = ["sh", "-lc", "sleep 2147483647"];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    /// What it is as an image. Its own layer is the first. Absent for a self-test's, which has no base.
    pub image: Option<Image>,
    /// The sandbox that it was taken of, and the image that this one named.
    pub sandbox: String,
    pub parent: String,
    pub created_ms: u64,
    pub layer: Seal,
    pub checkpoint: Option<Checkpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
}

/// What a file was when it was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub length: u64,
    /// Without its holes.
    pub bytes: u64,
    pub checksum: u32,
}

/// What runsc's image of the memory can be restored on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// Of the binary, its sidecars and its flags.
    pub runsc_digest: String,
    pub runsc_version: String,
    pub cpu_features: BTreeSet<String>,
}

impl Binding {
    pub fn check(&self, here: &Self) -> Result<(), String> {
        if self.runsc_digest != here.runsc_digest {
            let (then, now) = (&self.runsc_version, &here.runsc_version);
            return Err(format!(
                "it was made by another runsc ({then}) than the one that is installed ({now})"
            ));
        }
        let mut lacking = self.cpu_features.difference(&here.cpu_features);
        lacking
            .next()
            .map_or(Ok(()), |one| Err(format!("it was made on a CPU with {one}, which this one lacks")))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// runsc's files, by name.
    pub memory: BTreeMap<String, Seal>,
    pub binding: Binding,
    /// The source's, with the limits that the node had filled in.
    pub request: Request,
    pub pids_limit: u32,
    pub mounts: Vec<Mount>,
    /// A restored helper does not say them again.
    pub helper_features: Vec<String>,
}

impl Snapshot {
    /// Its own, and those that its checkpoint mounts.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        let mounts = self.checkpoint.iter().flat_map(|checkpoint| &checkpoint.mounts);
        self.image.iter().chain(mounts.filter_map(Mount::image))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.checkpoint.iter().flat_map(|checkpoint| checkpoint.memory.values()).map(|seal| seal.bytes).sum()
    }
}

/// As `docker commit` has it, the sandbox's own command, variables, directory and user become the image's.
pub fn defaults_of(request: &Request, image: &Defaults) -> Defaults {
    let own = |given: &String, default: &String| if given.is_empty() { default } else { given }.clone();
    let (entrypoint, cmd) =
        match (request.argv.is_empty() || request.argv == SDK_IDLING, request.keep_entrypoint) {
            (true, _) => (image.entrypoint.clone(), image.cmd.clone()),
            (false, true) => (image.entrypoint.clone(), request.argv.clone()),
            (false, false) => (Vec::new(), request.argv.clone()),
        };
    Defaults {
        entrypoint,
        cmd,
        env: image.env.clone().into_iter().chain(request.env.clone()).collect(),
        cwd: own(&request.cwd, &image.cwd),
        user: own(&request.user, &image.user),
        ..image.clone()
    }
}

/// Why the memory of this sandbox is not to be written to the disk.
pub fn check_source(record: &Record, allow_secrets: bool) -> Result<(), &'static str> {
    let request = &record.spec.request;
    if !request.secret_paths.is_empty() {
        Err(
            "it has secret files, which are in its memory and may be in no snapshot; `holdfast commit` leaves them out",
        )
    } else if request.has_secret_env && !allow_secrets {
        Err(
            "it has secret variables, which its memory would take to the disk and to every copy; --allow-secrets accepts that",
        )
    } else if request.host_network {
        Err("it is on the host's network, whose sockets gVisor cannot save")
    } else {
        Ok(())
    }
}

impl Checkpoint {
    /// The request for a copy. What `wanted` leaves open is the source's, and so is the policy unless `has_policy`.
    pub fn request_for(&self, wanted: Request, has_policy: bool) -> Result<Request, String> {
        let source = self.request.clone();
        let differs = |given: bool, same: bool| given && !same;
        let (has, wants) = (&source.setup, &wanted.setup);
        let fixed = [
            ("command", !wanted.argv.is_empty()),
            ("variables", !wanted.env.is_empty() || wanted.has_secret_env),
            ("working directory", !wanted.cwd.is_empty()),
            ("user", !wanted.user.is_empty()),
            ("mounts", !wanted.mounts.is_empty()),
            ("secret files", !wanted.secret_paths.is_empty()),
            ("kind of network", wanted.host_network),
            ("kind of root", differs(wanted.read_only, source.read_only)),
            ("pids limit", wanted.pids_limit.is_some_and(|pids| pids != self.pids_limit)),
            ("/dev/shm", differs(wants.shm_bytes.is_some(), wants.shm_bytes == has.shm_bytes)),
            ("PID 1", differs(wants.no_init, has.no_init)),
            ("privileges", differs(wants.allow_new_privileges, has.allow_new_privileges)),
        ];
        if let Some((what, _)) = fixed.iter().find(|(_, is_changed)| *is_changed) {
            return Err(format!(
                "a restored sandbox goes on with the {what} of its checkpoint; to start afresh from the files alone, give a command"
            ));
        }
        let limits = wanted.limits.or(source.limits);
        // A request of the source's may be above a limit that the copy has lowered.
        let requests = wanted.requests.or(Amounts {
            cpu_milli: source.requests.cpu_milli.filter(|_| wanted.limits.cpu_milli.is_none()),
            memory_bytes: source.requests.memory_bytes.filter(|_| wanted.limits.memory_bytes.is_none()),
            storage_bytes: source.requests.storage_bytes.filter(|_| wanted.limits.storage_bytes.is_none()),
        });
        let setup = Setup {
            hostname: wants.hostname.clone().or(has.hostname.clone()),
            hosts: [&wants.hosts[..], &has.hosts].concat(),
            ..has.clone()
        };
        Ok(Request {
            limits,
            requests,
            setup,
            policy: if has_policy { wanted.policy } else { source.policy },
            extensions: [source.extensions, wanted.extensions].concat(),
            lifetime: Lifetime {
                timeout: wanted.lifetime.timeout.or(source.lifetime.timeout),
                idle_timeout: wanted.lifetime.idle_timeout.or(source.lifetime.idle_timeout),
            },
            name: wanted.name,
            published: wanted.published,
            keep_files: wanted.keep_files,
            remove: wanted.remove,
            outputs: wanted.outputs,
            wants_snapshot: wanted.wants_snapshot,
            restore: Some(true),
            ..source
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Policy;

    fn binding(runsc: &str, cpu: &[&str]) -> Binding {
        let cpu_features = cpu.iter().map(ToString::to_string).collect();
        Binding { runsc_digest: runsc.into(), runsc_version: runsc.into(), cpu_features }
    }

    fn checkpoint() -> Checkpoint {
        let memory = |bytes| Amounts { memory_bytes: Some(bytes), ..Amounts::default() };
        let request = Request {
            argv: vec!["server".into()],
            name: Some("source".into()),
            policy: Policy::DenyAll,
            requests: memory(200),
            limits: memory(300),
            ..Request::default()
        };
        let (memory, mounts, helper_features) = Default::default();
        Checkpoint { memory, binding: binding("a", &[]), request, pids_limit: 64, mounts, helper_features }
    }

    #[test]
    fn a_copy_is_no_freer_than_its_source_unless_it_is_told_to_be() {
        let open = Request { policy: Policy::Unrestricted, ..Request::default() };
        let plain = checkpoint().request_for(open.clone(), false).unwrap();
        assert_eq!(plain, Request { name: None, restore: Some(true), ..checkpoint().request });
        let limits = Amounts { memory_bytes: Some(100), ..Amounts::default() };
        let own = checkpoint().request_for(Request { limits, ..open }, true).unwrap();
        assert_eq!(
            (own.policy, own.limits, own.requests),
            (Policy::Unrestricted, limits, Amounts::default())
        );
    }

    #[test]
    fn what_is_in_the_memory_already_cannot_be_changed() {
        let refusal = |wanted| checkpoint().request_for(wanted, false).err().unwrap_or_default();
        assert!(refusal(Request { pids_limit: Some(65), ..Request::default() }).contains("pids limit"));
        assert!(refusal(Request { user: "app".into(), ..Request::default() }).contains("user"));
        assert_eq!(refusal(Request { pids_limit: Some(64), ..Request::default() }), "");
    }

    #[test]
    fn it_needs_the_same_runsc_and_no_lesser_cpu() {
        let made = binding("a", &["avx"]);
        assert_eq!(made.check(&binding("a", &["avx", "avx2"])), Ok(()));
        assert!(made.check(&binding("b", &["avx"])).unwrap_err().contains("another runsc (a)"));
        assert!(made.check(&binding("a", &[])).unwrap_err().contains("avx"));
    }
}
