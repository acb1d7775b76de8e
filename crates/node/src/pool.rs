//! Which request a sandbox of the warm pool suits. Pure.
//!
//! A pooled sandbox is booted and verified, and has not been given a workload. It has a record like
//! any other, so it is charged, checked and cleaned up like any other. A claim replaces that record
//! under the same id.

use model::{
    capability::{Evidence, Reason, Snapshot},
    sandbox::Record,
};
use strum::VariantNames;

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
        (Miss::Options, has.request.setup == wants.request.setup && wanted.restored_from().is_none()),
    ];
    comparisons.into_iter().find_map(|(miss, is_same)| (!is_same).then_some(miss))
}
