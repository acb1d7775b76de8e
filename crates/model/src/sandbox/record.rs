//! What is stored about a sandbox.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Allocation, EndReason, Ending, Environment, Kind, Phase, Spec, mounts::Mount, outbox::Notice};
use crate::{
    capability::{Platform, Reason, audit_schedule::Trouble},
    config::ControlPlane,
    dialect::Dialect,
    image::Image,
    network::Attachment,
    owner::Owner,
    policy::Policy,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    #[serde(flatten)]
    pub kind: Kind,
    pub spec: Spec,
    /// What its request's mounts came to.
    #[serde(default)]
    pub mounts: Vec<Mount>,
    pub port: Option<Attachment>,
    /// Below the root of the hierarchy.
    pub cgroup: Option<PathBuf>,
    pub phase: Phase,
    pub stop_requested: bool,
    /// Whose that request was.
    #[serde(default)]
    pub stop_reason: Option<EndReason>,
    /// The node's uptime at which that stop's grace period ends, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_at: Option<Duration>,
    /// Its capabilities that are not healthy.
    #[serde(default)]
    pub troubles: Vec<Trouble>,
    /// All that it held on the host is gone, and it is no longer charged.
    pub released: bool,
    pub version: u64,
    /// Of the boot that it was started in.
    #[serde(default)]
    pub boot_id: Option<String>,
    /// The node's uptime at which its workload was started.
    #[serde(default)]
    pub started_at: Option<Duration>,
    pub created_ms: u64,
    pub updated_ms: u64,
}

impl Record {
    /// Whether it is a user's, and not the agent's own.
    pub fn is_listed(&self) -> bool {
        matches!(self.kind, Kind::User(_) | Kind::Allocation(..))
    }

    pub fn is_pooled(&self) -> bool {
        matches!(self.kind, Kind::Pool(_))
    }

    /// Whether all that it was given must be there now.
    pub fn is_running(&self) -> bool {
        self.phase == Phase::Active
            && self.kind != Kind::SelfTest
            && !self.stop_requested
            && self.loss().is_none()
    }

    pub fn environment(&self) -> Option<&Environment> {
        self.kind.environment()
    }

    pub fn owner(&self) -> Option<&Owner> {
        self.environment()?.owner.as_ref()
    }

    pub fn allocation(&self) -> Option<&Allocation> {
        if let Kind::Allocation(_, allocation) = &self.kind { Some(allocation) } else { None }
    }

    pub fn allocation_mut(&mut self) -> Option<&mut Allocation> {
        if let Kind::Allocation(_, allocation) = &mut self.kind { Some(allocation) } else { None }
    }

    /// This record, with the id and the place on the host of the `pooled` one that it replaces.
    pub fn in_place_of(self, pooled: &Self) -> Self {
        let port =
            pooled.port.clone().map(|port| Attachment { policy: self.spec.request.policy.clone(), ..port });
        Self {
            id: pooled.id.clone(),
            port,
            cgroup: pooled.cgroup.clone(),
            version: pooled.version + 1,
            ..self
        }
    }

    /// For a sandbox that has a link.
    pub fn change_policy(&mut self, policy: Policy) {
        if let Some(port) = &mut self.port {
            (port.policy, port.revision) = (policy.clone(), port.revision.saturating_add(1));
        }
        let before = std::mem::replace(&mut self.spec.request.policy, policy);
        self.allocation_mut().map(|allocation| allocation.first_policy.get_or_insert(before));
    }

    /// The capability that holds its link to its policy.
    pub fn egress_capability(&self) -> Option<Platform> {
        match self.port.as_ref()?.policy {
            Policy::Strict { .. } | Policy::DenyAll => Some(Platform::StrictEgress),
            Policy::DnsDeny { .. } => Some(Platform::DnsPolicy),
            Policy::Unrestricted => None,
        }
    }

    /// Brings an allocation's outbox up to date with the rest. Its new notices are numbered from `order`.
    pub fn announce(&mut self, order: u64) {
        if let Kind::Allocation(_, allocation) = &mut self.kind {
            allocation.outbox.catch_up(&self.phase, &self.troubles, self.updated_ms, || order);
        }
    }

    pub fn owes_a_report(&self, link: &ControlPlane) -> bool {
        link.endpoint.is_some() && !self.unsent().is_empty()
    }

    /// What the control plane knows it by.
    pub fn allocation_id(&self) -> &str {
        self.allocation().map_or(&self.id, |allocation| &allocation.id)
    }

    /// For the log.
    pub fn title(&self) -> String {
        let allocation = self.allocation().map(|allocation| format!(" (allocation {})", allocation.id));
        let owner = self.owner().map(|owner| format!(" (owner {owner})"));
        format!("sandbox {}{}", self.id, allocation.or(owner).unwrap_or_default())
    }

    pub fn unsent(&self) -> &[Notice] {
        self.allocation().map_or(&[], |allocation| &allocation.outbox.unsent)
    }

    /// How long after its end its output is to be kept, if the control plane has said.
    pub fn keep_output(&self) -> Option<Duration> {
        let expires_ms = self.allocation()?.output_expires_ms?;
        Some(Duration::from_millis(expires_ms.saturating_sub(self.updated_ms)))
    }

    pub fn dialect(&self) -> Dialect {
        self.environment().map(|environment| environment.dialect).unwrap_or_default()
    }

    pub fn image(&self) -> Option<&Image> {
        self.environment().map(|environment| &environment.image)
    }

    /// Its own, and those that it mounts.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.image().into_iter().chain(self.mounts.iter().filter_map(Mount::image))
    }

    /// The snapshots whose layers its root is on, from the top down.
    pub fn layers(&self) -> &[String] {
        self.image().map_or(&self.spec.request.test_layers, |image| &image.layers)
    }

    /// The snapshot whose memory it goes on from.
    pub fn restored_from(&self) -> Option<&String> {
        self.layers().first().filter(|_| self.spec.request.restore == Some(true))
    }

    pub fn ending(&self) -> Option<&Ending> {
        if let Phase::Stopped(ending) = &self.phase { Some(ending) } else { None }
    }

    pub fn has_files(&self) -> bool {
        self.ending().is_some_and(|ending| ending.has_files)
    }

    /// The node's uptime at which its shim kills it.
    pub fn deadline(&self) -> Option<Duration> {
        Some(self.started_at? + self.spec.lifetime.timeout.filter(|_| self.is_listed())?)
    }

    pub fn hostname(&self) -> &str {
        self.spec.request.setup.hostname.as_ref().unwrap_or(&self.id)
    }

    /// One that has ended and is about to be removed gives its name up.
    pub fn holds_name(&self, name: &str) -> bool {
        let request = &self.spec.request;
        request.name.as_deref() == Some(name) && !(request.remove && self.ending().is_some())
    }

    /// The loss that it was stopped for, or is being.
    pub fn loss(&self) -> Option<&Trouble> {
        self.troubles.iter().find(|trouble| trouble.reason == Reason::EnforcementLost)
    }
}
