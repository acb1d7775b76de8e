//! A request for a sandbox, and the ways in which it can fail.

use std::{collections::BTreeMap, sync::Arc};

use model::{
    capability::admission::Refusal,
    confinement::Quota,
    sandbox::{Environment, Handover, Kind, Phase, Record, Spec, mounts::Mount},
};

use crate::allocations::AllocationRequest;

pub struct Order {
    pub spec: Spec,
    pub(super) kind: Kind,
    pub(super) request: Option<Arc<AllocationRequest>>,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    /// The caller holds their images, and the environment's.
    pub mounts: Vec<Mount>,
    pub handover: Handover,
    /// That of its environment's owner.
    pub quota: Option<Quota>,
}

impl Order {
    pub(crate) fn new(spec: Spec, kind: Kind) -> Self {
        let (request, namespace, labels, mounts, handover, quota) = Default::default();
        Self { spec, kind, request, namespace, labels, mounts, handover, quota }
    }

    pub fn for_user(spec: Spec, environment: Environment) -> Self {
        Self::new(spec, Kind::User(environment))
    }

    pub fn for_allocation(spec: Spec, environment: Environment, request: Arc<AllocationRequest>) -> Self {
        let kind = Kind::Allocation(environment, request.allocation());
        Self { request: Some(request), ..Self::new(spec, kind) }
    }

    pub fn environment(&self) -> Option<&Environment> {
        self.kind.environment()
    }

    /// With no place on the host yet.
    pub(super) fn record(&self, id: String, boot_id: &str, now_ms: u64) -> Record {
        Record {
            id,
            namespace: self.namespace.clone(),
            labels: self.labels.clone(),
            kind: self.kind.clone(),
            spec: self.spec.clone(),
            mounts: self.mounts.clone(),
            port: None,
            cgroup: None,
            phase: Phase::Starting,
            stop_requested: false,
            stop_reason: None,
            kill_at: None,
            troubles: Vec::new(),
            released: false,
            version: 1,
            boot_id: Some(boot_id.into()),
            started_at: None,
            created_ms: now_ms,
            updated_ms: now_ms,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}")]
    OverQuota(String),
    #[error("the agent is shutting down")]
    Closed,
    #[error(
        "the sandbox {id} has the name {name}; choose another, or remove that one with `holdfast rm {name}`"
    )]
    NameTaken { name: String, id: String },
    #[error("an allocation with that id exists, and has another configuration")]
    Conflict,
    #[error("the allocation with that id is over, and an id is used only once")]
    Spent,
    #[error("its lease ran out before it could be admitted; nothing was started")]
    Lapsed,
    #[error(
        "{0} allocations have reports that the control plane has not taken, which is control_plane.max_unreported"
    )]
    Backlog(usize),
    #[error("{0:#}")]
    Snapshot(anyhow::Error),
    #[error("{0:#}")]
    Host(#[from] anyhow::Error),
}
