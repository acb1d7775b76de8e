//! The document behind `holdfast status`. Its JSON is a promise: fields are added, never changed.

mod warnings;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use anyhow::Result;
use base::quantity::format_bytes;
use cluster::{
    control_plane::{Link, target},
    kubernetes::{Kubernetes, Publisher},
};
use host::clock;
use model::{
    capability::{Observation, Snapshot, admission::Resources},
    profile::Fit,
    sandbox::{Phase, Record},
};
use node::{Node, Pool, probe::MAX_TRANSITIONS};
use serde::{Deserialize, Serialize};
use warnings::warnings;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub node_id: String,
    pub version: String,
    /// Every provider has answered.
    pub ready: bool,
    /// Ready, with every required capability available.
    pub healthy: bool,
    /// It admits nothing until `holdfast resume`.
    pub draining: bool,
    pub uptime_seconds: u64,
    pub ready_after_seconds: Option<f64>,
    pub runsc: Option<Runsc>,
    pub capabilities: Vec<Capability>,
    pub capacity: Capacity,
    pub sandboxes: Sandboxes,
    /// The images that are being imported now.
    pub imports: Vec<Import>,
    /// All pools together. Absent while there is none.
    pub warm_pool: Option<WarmPool>,
    pub snapshots: Snapshots,
    /// Absent on a stand-alone node.
    pub control_plane: Option<ControlPlane>,
    /// Absent outside Kubernetes.
    pub kubernetes: Option<Kubernetes>,
    /// Absent unless it is turned on.
    pub device_plugin: Option<cluster::kubelet::Status>,
    /// Absent with no `capacity_group.file`, and until the node is ready.
    pub capacity_group: Option<Fit>,
    /// As in reports.
    pub labels: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// Newest first.
    pub transitions: Vec<Transition>,
    /// The `CapabilitySnapshot`, in proto3 JSON.
    pub snapshot: serde_json::Value,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Runsc {
    pub path: String,
    pub version: String,
    pub binary_digest: String,
    pub config_digest: String,
    pub namespace_workaround: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Capability {
    pub name: String,
    pub state: String,
    pub reason_code: String,
    pub required: bool,
    pub age_seconds: u64,
    pub seen: String,
    pub mend: Option<String>,
    /// The capability whose failure this one's follows from.
    pub cause: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Capacity {
    pub total: Resources,
    pub allocatable: Resources,
    pub committed: Resources,
    pub free_disk_bytes: u64,
    pub slots: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Sandboxes {
    pub starting: usize,
    pub active: usize,
    pub stopped: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Import {
    pub image: String,
    pub step: String,
    pub done_bytes: u64,
    /// Of this step. Zero if it is not known.
    pub total_bytes: u64,
}

impl Import {
    pub fn progress(&self) -> String {
        match (self.done_bytes, self.total_bytes) {
            _ if self.step.is_empty() => "waiting for its turn".into(),
            (0, 0) => self.step.clone(),
            (done, 0) => format!("{}, {}", self.step, format_bytes(done)),
            (done, total) => format!("{}, {} of {}", self.step, format_bytes(done), format_bytes(total)),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WarmPool {
    pub size: usize,
    pub ready: usize,
    /// Since the agent started.
    pub claims: u64,
    /// Sandboxes that started cold in that time, by reason.
    pub misses: BTreeMap<String, u64>,
    /// Why it is not being filled.
    pub problem: Option<String>,
    /// Those of its pools that templates have.
    pub templates: Vec<TemplatePool>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Snapshots {
    /// Of those that have a name.
    pub count: usize,
    /// Of all, as the quota counts them.
    pub size_bytes: u64,
    pub max_size_bytes: Option<u64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TemplatePool {
    pub name: String,
    pub deny_all: bool,
    #[serde(default)]
    pub for_restore: bool,
    pub size: usize,
    pub ready: usize,
    pub problem: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ControlPlane {
    pub endpoint: String,
    pub connected: bool,
    pub last_report_age_seconds: Option<u64>,
    pub error: Option<String>,
    /// Absent over plain text.
    pub identity: Option<Identity>,
    /// Absent if the node takes no calls.
    pub node_target: Option<String>,
    /// Of allocations.
    pub unsent_reports: usize,
    /// Since the agent started.
    pub rejected_reports: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Identity {
    /// UNENROLLED, VALID, EXPIRED or REVOKED.
    pub state: String,
    pub spiffe_id: Option<String>,
    pub expires_at: Option<String>,
    pub seconds_left: Option<u64>,
    /// Why it is not VALID, and what to do.
    pub problem: Option<String>,
}

fn control_plane(node: &Node, link: &Link, records: &[Arc<Record>]) -> ControlPlane {
    let identity = link.identity.as_ref().map(|identity| {
        let (standing, holder) = (identity.standing(), identity.holder());
        Identity {
            state: <&str>::from(standing).into(),
            spiffe_id: holder.as_ref().and_then(|holder| holder.name.clone()).or(identity.source.name()),
            expires_at: holder
                .as_ref()
                .map(|holder| humantime::format_rfc3339_seconds(holder.expires).to_string()),
            seconds_left: holder.map(|holder| holder.time_left().as_secs()),
            problem: identity.problem(),
        }
    });
    let error = link.reporting.cause();
    ControlPlane {
        endpoint: link.endpoint.url.clone(),
        connected: link.last_success().is_some() && error.is_none(),
        last_report_age_seconds: link.last_success().map(|at| at.elapsed().as_secs()),
        error,
        identity,
        node_target: target(&node.config),
        unsent_reports: records.iter().map(|record| record.unsent().len()).sum(),
        rejected_reports: link.rejected.load(Ordering::Relaxed),
    }
}

/// A capability that changed its state, on the node or for one sandbox.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Transition {
    pub age_seconds: u64,
    pub capability: String,
    pub reason_code: String,
    pub seen: String,
    /// The sandbox that was stopped for it.
    pub sandbox: Option<String>,
}

fn transitions(node: &Node, records: &[Arc<Record>]) -> Vec<Transition> {
    let of_the_node = node.ledger.transitions().into_iter().map(|(age, new)| Transition {
        age_seconds: age.as_secs(),
        capability: new.key.to_string(),
        reason_code: wire::capability::names(&new).1.into(),
        seen: new.seen,
        sandbox: None,
    });
    let of_sandboxes = records.iter().filter_map(|record| {
        record.loss().map(|loss| Transition {
            age_seconds: clock::unix_millis().saturating_sub(record.updated_ms) / 1000,
            capability: loss.capability.name().into(),
            reason_code: "ENFORCEMENT_LOST".into(),
            seen: loss.seen.clone(),
            sandbox: Some(record.id.clone()),
        })
    });
    let mut all: Vec<Transition> = of_the_node.chain(of_sandboxes).collect();
    all.sort_by_key(|transition| transition.age_seconds);
    all.truncate(MAX_TRANSITIONS);
    all
}

fn warm_pool(node: &Node) -> WarmPool {
    let (pools, registry) = (&node.pools, &node.sandboxes);
    let of_template = |pool: &Pool| {
        Some(TemplatePool {
            name: pool.template.clone()?,
            deny_all: !pool.has_network(),
            for_restore: pool.restores,
            size: pool.size,
            ready: registry.ready_in_pool(&pool.id),
            problem: pool.filling.cause(),
        })
    };
    WarmPool {
        size: pools.iter().map(|pool| pool.size).sum(),
        ready: pools.iter().map(|pool| registry.ready_in_pool(&pool.id)).sum(),
        claims: registry.counters.warm_starts.get(),
        misses: registry.counters.misses(),
        problem: pools.iter().find_map(|pool| pool.filling.cause()),
        templates: pools.iter().filter_map(of_template).collect(),
    }
}

impl Status {
    pub fn gather(node: &Node, link: Option<&Link>, publisher: Option<&Publisher>) -> Result<Self> {
        if let Err(fault) = host::shortage::check() {
            anyhow::bail!(model::capability::admission::Refusal::Strained(fault));
        }
        let (machine, required) = (&node.machine, &node.config.required_capabilities);
        let (snapshot, budget, room) =
            (node.ledger.snapshot(), machine.budget()?, node.room_after_clean_ups()?);
        let records = node.sandboxes.records();
        let count = |phase: Phase| records.iter().filter(|record| record.phase == phase).count();
        let (starting, active) = (count(Phase::Starting), count(Phase::Active));
        let (fit, snapshots) = (node.fit(), machine.images.snapshots.all());
        Ok(Self {
            node_id: node.config.node_id.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            ready: snapshot.ready,
            healthy: node.is_healthy(&snapshot),
            draining: node.admission.is_draining(),
            uptime_seconds: node.started.elapsed().as_secs(),
            ready_after_seconds: node.ready_after().map(|time| (time.as_secs_f64() * 100.0).round() / 100.0),
            runsc: machine.runtime.peek().ok().map(|runsc| Runsc {
                path: runsc.path.display().to_string(),
                version: runsc.version.clone(),
                binary_digest: runsc.identity.binary_digest.clone(),
                config_digest: runsc.identity.config_digest.clone(),
                namespace_workaround: runsc.needs_hidden_sysctls(),
            }),
            capabilities: snapshot
                .observations
                .iter()
                .map(|one| capability(one, &snapshot, required.contains(&one.key)))
                .collect(),
            capacity: Capacity {
                total: budget.capacity,
                allocatable: room.allocatable,
                committed: room.committed,
                free_disk_bytes: room.free_disk_bytes,
                slots: room.slots,
            },
            sandboxes: Sandboxes { starting, active, stopped: records.len() - starting - active },
            imports: machine.images.under_way().into_iter().map(import).collect(),
            warm_pool: (!node.pools.is_empty()).then(|| warm_pool(node)),
            snapshots: Snapshots {
                count: snapshots.iter().filter(|(name, _)| name.is_some()).count(),
                size_bytes: snapshots.iter().map(|(_, one)| one.bytes()).sum(),
                max_size_bytes: node.config.snapshots.max_size,
            },
            control_plane: link.map(|link| control_plane(node, link, &records)),
            warnings: [
                warnings(node, &budget, &room),
                link.map(Link::warnings).unwrap_or_default(),
                publisher.and_then(Publisher::warning).into_iter().collect(),
                fit.iter().flat_map(Fit::warnings).collect(),
            ]
            .concat(),
            kubernetes: publisher.map(Publisher::status),
            device_plugin: None,
            capacity_group: fit,
            labels: node.labels(),
            transitions: transitions(node, &records),
            snapshot: wire::to_json(wire::capability::SNAPSHOT_TYPE, &wire::capability::snapshot(&snapshot))?,
        })
    }
}

fn import((image, image::Step { name, done_bytes, total_bytes }): (String, image::Step)) -> Import {
    Import { image, step: name, done_bytes, total_bytes }
}

fn capability(observation: &Observation, snapshot: &Snapshot, required: bool) -> Capability {
    let (state, reason_code) = wire::capability::names(observation);
    Capability {
        name: observation.key.to_string(),
        state: state.into(),
        reason_code: reason_code.into(),
        required,
        age_seconds: snapshot
            .collected_at
            .duration_since(observation.observed_at)
            .unwrap_or_default()
            .as_secs(),
        seen: observation.seen.clone(),
        mend: Some(observation.mend.clone()).filter(|mend| !mend.is_empty()),
        cause: observation.cause.as_ref().map(ToString::to_string),
    }
}
