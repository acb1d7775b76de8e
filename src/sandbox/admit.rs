//! Taking new work in, or refusing it.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use anyhow::{Context, Result};

use super::{Claim, Environment, Handover, Manager, Phase, Record, Sandbox, Spec, mounts::Mount};
use crate::{
    capability::{
        Fault, Snapshot,
        admission::{self, Refusal, Room},
    },
    egressd,
    host::{cgroup, clock, facts, files, lock},
    image::Format,
};

pub struct Order {
    pub spec: Spec,
    /// Absent for a self-test.
    pub environment: Option<Environment>,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    /// The caller holds their images.
    pub mounts: Vec<Mount>,
    pub handover: Handover,
    pub claim: Option<Arc<Claim>>,
}

impl Order {
    pub fn new(spec: Spec, environment: Option<Environment>) -> Self {
        let (namespace, labels, mounts, handover, claim) = Default::default();
        Self { spec, environment, namespace, labels, mounts, handover, claim }
    }

    pub fn self_test(spec: Spec) -> Self {
        Self::new(spec, None)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the agent is shutting down")]
    Closed,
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
    Host(#[from] anyhow::Error),
}

impl Manager {
    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    /// Takes effect at once, even if it cannot be written down for the next agent.
    pub fn set_draining(&self, draining: bool) -> Result<()> {
        let _no_admission = lock(&self.admitting);
        if self.draining.swap(draining, Ordering::SeqCst) != draining {
            tracing::info!(
                "{}",
                if draining { "draining: no new sandbox is admitted" } else { "taking work again" }
            );
            self.changed.send_replace(());
        }
        let marker = self.machine.layout.drain_marker();
        let kept = if draining { files::replace_durably(&marker, "") } else { files::remove(&marker) };
        kept.context("that is in effect, but a restart of the agent would undo it")
    }

    pub fn room(&self) -> Result<Room> {
        // Three for the probes' namespaces and one for a self-test.
        const OWN_PORTS: usize = 4;
        let (budget, config) = (self.machine.budget()?, &self.machine.config);
        let held: Vec<_> = self.records().into_iter().filter(|record| !record.released).collect();
        // A sandbox that is starting may not have taken its share of the disk yet.
        let starting = held.iter().filter(|record| record.phase == Phase::Starting);
        let promised: u64 = starting.filter_map(|record| record.spec.storage_limit).sum();
        // Output is kept on the same disk, and each of these, and the next, may yet write all of its share.
        let output = config
            .sandbox
            .max_output
            .saturating_add(egressd::log::MAX_BYTES)
            .saturating_mul(held.len() as u64 + 1);
        Ok(Room {
            allocatable: budget.allocatable,
            committed: held.iter().map(|record| record.spec.charge).sum(),
            free_disk_bytes: budget.free_disk_bytes.saturating_sub(promised).saturating_sub(output),
            slots: config.capacity.max_sandboxes.min(self.machine.network.capacity() as usize - OWN_PORTS),
            slots_used: held.len(),
        })
    }

    /// Whether `spec` would be admitted now. Changes nothing, unless unused images are in its way.
    pub fn check(
        &self,
        spec: &Spec,
        format: Option<Format>,
        snapshot: &Snapshot,
    ) -> Result<Room, CreateError> {
        self.judge(spec, format, snapshot).inspect_err(|error| {
            if let CreateError::Refused(refusal) = error {
                self.tally.refusals.get_or_create(&[("reason", refusal.into())]).inc();
            }
        })
    }

    fn judge(&self, spec: &Spec, format: Option<Format>, snapshot: &Snapshot) -> Result<Room, CreateError> {
        let lacks = |name: String, wanted_for, fault: Fault| Refusal::Capability {
            name,
            wanted_for,
            explanation: format!("{}. To mend: {}", fault.seen, fault.mend),
        };
        if self.is_draining() {
            return Err(Refusal::Draining.into());
        }
        self.machine.runtime.peek().map_err(|fault| lacks("runsc".into(), "every sandbox", fault))?;
        self.check_state_dir().map_err(|fault| lacks("a usable state_dir".into(), "every sandbox", fault))?;
        let admit =
            |room: Room| admission::admit(&spec.needs(format), spec.charge, snapshot, &room).map(|()| room);
        let room = self.room()?;
        let room = match admit(room) {
            Err(_) if admit(Room { free_disk_bytes: u64::MAX, ..room }).is_ok() => {
                self.make_room(spec.charge.ephemeral_storage_bytes);
                admit(self.room()?)
            }
            judged => judged,
        }?;
        match spec.controllers().find(|(name, _)| !self.machine.has_controller(name)) {
            Some((name, wanted_for)) => {
                Err(lacks(format!("the cgroup v2 {name} controller"), wanted_for, cgroup::why_missing(name))
                    .into())
            }
            None => Ok(room),
        }
    }

    /// Whether a sandbox could be recorded now.
    pub fn check_state_dir(&self) -> Result<(), Fault> {
        self.machine.layout.check_disk()?;
        self.archive.store.fault().map_or(Ok(()), Err)
    }

    /// Admits and records a sandbox, which then starts in the background. A self-test is what
    /// earns a capability, so it is not held to the snapshot, and the reserve pays for it.
    pub fn create(self: &Arc<Self>, order: Order, snapshot: &Snapshot) -> Result<Arc<Sandbox>, CreateError> {
        let Order { mut spec, environment, namespace, labels, mounts, handover, claim } = order;
        let image = environment.as_ref().map(|environment| &environment.image);
        let workload = spec.workload(image, handover).map_err(CreateError::Invalid)?;
        let gone = "its image is no longer cached; create the environment again";
        let _cached = image.map(|image| self.machine.images.cache.hold(image).context(gone)).transpose()?;
        let _one_at_a_time = lock(&self.admitting);
        if self.is_closed() {
            return Err(CreateError::Closed);
        }
        if let Some(claim) = &claim {
            if let Some(sandbox) = self.repeated(claim)? {
                return Ok(sandbox);
            }
            self.admit_claim(claim)?;
        }
        if let Some(image) = image {
            spec.fit_storage(self.check(&spec, Some(image.format), snapshot)?.free_disk_bytes);
        }

        let (machine, id, now) = (&self.machine, facts::random_id(), clock::unix_millis());
        let boot_id = facts::boot_id()?;
        let parent = machine
            .cgroups
            .as_ref()
            .map(|tree| if image.is_some() { tree.sandboxes() } else { tree.self_tests() });
        let sees_target = image.is_none() || machine.config.network.expose_test_target;
        let linked = Some(spec.request.policy.clone()).filter(|_| spec.has_link());
        let record = Record {
            port: linked
                .map(|policy| machine.network.reserve(policy, sees_target, image.map(|_| id.clone())))
                .transpose()?,
            cgroup: parent.filter(cgroup::Group::exists).map(|parent| parent.child(&id)),
            id,
            namespace,
            labels,
            environment,
            allocation: claim.as_deref().map(Claim::allocation),
            spec,
            mounts,
            phase: Phase::Starting,
            stop_requested: false,
            troubles: Vec::new(),
            released: false,
            version: 1,
            boot_id: Some(boot_id),
            created_ms: now,
            updated_ms: now,
        };
        self.archive.begin(&record).inspect_err(|_| drop(machine.release(&record)))?;
        Ok(self.enrol(record, Some(workload), claim))
    }
}
