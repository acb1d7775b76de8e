//! Which warm pools there are, and which request a sandbox of one suits. Pure.
//!
//! A pooled sandbox is booted and verified, and has not been given a workload. It has a record like
//! any other, so it is charged, checked and cleaned up like any other. A claim replaces that record
//! under the same id.

use anyhow::{Context, Result, anyhow, ensure};
use base::last_error::LastError;
use model::{
    capability::{Evidence, Reason, Snapshot},
    config::{self, Config, Template, WarmPool},
    policy::Policy,
    sandbox::{Record, Request, Spec},
    snapshot::Checkpoint,
};
use strum::VariantNames;

/// A rule that allows nothing, since the name cannot exist. With it a pooled sandbox has the same
/// kernel rules as any policy of domains, so such a claim changes none.
const NOWHERE: &str = "warm-pool.invalid";

/// Sandboxes that are kept booted, all alike.
pub struct Pool {
    pub id: String,
    /// Absent for that of `[warm_pool]`.
    pub template: Option<String>,
    pub size: usize,
    /// Its sandboxes wait for the memory of its checkpoint, and not for a command.
    pub restores: bool,
    pub filling: LastError,
    pub(crate) reference: String,
    pub(crate) spec: Spec,
}

impl Pool {
    pub fn has_network(&self) -> bool {
        self.spec.has_link()
    }

    /// That of a copy of `checkpoint` which asks for nothing but the pool's limits and its kind of network.
    pub(crate) fn spec_for(
        &self,
        checkpoint: Option<&Checkpoint>,
        defaults: &config::Sandbox,
    ) -> Result<Spec> {
        let checkpoint = checkpoint.context("it has files only, and warm_for_restore needs a checkpoint")?;
        ensure!(checkpoint.mounts.is_empty(), "it has mounts, which no warm sandbox can have");
        let defaults = config::Sandbox { default_pids_limit: checkpoint.pids_limit, ..defaults.clone() };
        let request = checkpoint.request_for(self.spec.request.clone(), true);
        request.and_then(|request| Spec::new(request, &defaults)).map_err(anyhow::Error::msg)
    }
}

/// Those that the configuration gives a size.
pub fn pools(config: &Config) -> Result<Vec<Pool>> {
    let WarmPool { size, image, memory, ephemeral_storage, cpu } = config.warm_pool.clone();
    let nameless = Template {
        image: image.unwrap_or_default(),
        memory,
        ephemeral_storage,
        cpu,
        warm: size,
        ..Template::default()
    };
    let with_network = NOWHERE
        .parse()
        .and_then(|rule| Policy::strict(vec![rule], Vec::new()))
        .map_err(anyhow::Error::msg)?;
    let mut pools = Vec::new();
    for (name, template) in
        config.templates.iter().map(|(name, one)| (Some(name), one)).chain([(None, &nameless)])
    {
        let kinds = [(template.warm, with_network.clone()), (template.warm_deny_all, Policy::DenyAll)];
        for (size, policy) in kinds.into_iter().filter(|(size, _)| *size > 0) {
            let table = name.map_or_else(|| "warm_pool".into(), |name| format!("templates.{name}"));
            let spec =
                Spec::new(Request { limits: template.into(), policy, ..Request::default() }, &config.sandbox);
            pools.push(Pool {
                id: format!("pool-{}", pools.len()),
                template: name.cloned(),
                size,
                restores: template.warm_for_restore,
                filling: LastError::routine("fill the warm pool"),
                reference: template.image.clone(),
                spec: spec.map_err(|cause| anyhow!("{table}: {cause}"))?,
            });
        }
    }
    Ok(pools)
}

/// What a pooled sandbox was made under. One that was made under anything else is not used.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Basis {
    proofs: Vec<(Reason, Option<Evidence>)>,
    /// Whether a link gets IPv6, and its MTU.
    link: (bool, u32),
}

impl Basis {
    pub fn new(snapshot: &Snapshot, link: (bool, u32)) -> Self {
        Self {
            proofs: snapshot
                .observations
                .iter()
                .filter(|one| !one.is_late)
                .map(|one| (one.reason, one.evidence.clone()))
                .collect(),
            link,
        }
    }
}

/// Why a sandbox started cold. All but the first name what it wanted otherwise than the pool has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, VariantNames)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Miss {
    NoneReady,
    Image,
    MemoryLimit,
    CpuLimit,
    StorageLimit,
    PidsLimit,
    Network,
    Mounts,
    Options,
}

/// The first difference in what is fixed at a boot. The rest is given at the claim.
pub fn difference(pooled: &Record, wanted: &Record) -> Option<Miss> {
    let image =
        |record: &Record| record.image().map(|image| (image.id.clone(), image.format, image.layers.clone()));
    let mounts = |record: &Record| (record.mounts.len(), record.spec.request.secret_paths.len());
    let (has, wants) = (&pooled.spec, &wanted.spec);
    let comparisons = [
        (Miss::Image, image(pooled) == image(wanted)),
        (Miss::MemoryLimit, has.request.limits.memory_bytes == wants.request.limits.memory_bytes),
        (Miss::CpuLimit, has.request.limits.cpu_milli == wants.request.limits.cpu_milli),
        (Miss::StorageLimit, has.storage_limit == wants.storage_limit),
        (Miss::PidsLimit, has.pids_limit == wants.pids_limit),
        (Miss::Network, has.has_link() == wants.has_link()),
        (Miss::Mounts, mounts(pooled) == mounts(wanted)),
        (
            Miss::Options,
            has.request.setup == wants.request.setup && pooled.restored_from() == wanted.restored_from(),
        ),
    ];
    comparisons.into_iter().find_map(|(miss, is_same)| (!is_same).then_some(miss))
}
