//! All of the node's sandboxes: admitting, finding and forgetting them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use tokio::sync::{Semaphore, watch};

use super::{
    Environment, Machine, Phase, Record, Sandbox, Spec,
    retention::{self, Ended},
};
use crate::{
    capability::{
        Platform, Snapshot,
        admission::{self, Refusal, Room},
        vigil::Trouble,
    },
    egressd,
    host::{cgroup, clock, facts, files, lock},
    image::Format,
    input::text::quoted,
    policy::Policy,
    store::Store,
};

/// More boots than this at once only make each of them slower.
const CONCURRENT_BOOTS: usize = 8;

pub struct Order {
    pub spec: Spec,
    /// Absent for a self-test.
    pub environment: Option<Environment>,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the agent is shutting down")]
    Closed,
    #[error("{0:#}")]
    Host(#[from] anyhow::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("there is no sandbox {0}; `holdfast ps --all` lists them")]
    Unknown(String),
    #[error("more than one sandbox's id starts with {0}")]
    Ambiguous(String),
}

#[derive(Default)]
struct Register {
    sandboxes: BTreeMap<String, Arc<Sandbox>>,
    closed: bool,
}

pub struct Manager {
    pub machine: Machine,
    pub(super) store: Arc<Store>,
    pub(super) boots: Semaphore,
    /// Fires when a user's sandbox changes phase.
    pub changed: watch::Sender<()>,
    /// Why the node lacks NETWORK_BRIDGE, while it does. That degrades a sandbox and does not stop it.
    pub(super) bridge_trouble: Mutex<Option<Trouble>>,
    register: Mutex<Register>,
    /// Held from the check of capacity until the sandbox is in the register.
    admitting: Mutex<()>,
}

impl Manager {
    /// Takes over the `records` of an earlier agent.
    pub fn new(machine: Machine, store: Arc<Store>, records: Vec<Record>) -> Arc<Self> {
        let manager = Arc::new(Self {
            machine,
            store,
            boots: Semaphore::new(CONCURRENT_BOOTS),
            changed: watch::Sender::new(()),
            bridge_trouble: Mutex::default(),
            register: Mutex::default(),
            admitting: Mutex::default(),
        });
        for record in records {
            let sandbox = Sandbox::new(record, &manager);
            lock(&manager.register).sandboxes.insert(sandbox.record().id.clone(), sandbox.clone());
            tokio::spawn(sandbox.supervise(manager.clone(), None));
        }
        manager
    }

    pub fn follow(&self, snapshot: &Snapshot) {
        let bridge =
            snapshot.get(Platform::NetworkBridge).filter(|bridge| snapshot.ready && !bridge.is_available());
        *lock(&self.bridge_trouble) = bridge.map(|bridge| Trouble {
            capability: Platform::NetworkBridge,
            reason: bridge.reason,
            seen: bridge.explanation(),
        });
    }

    fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.register).sandboxes.values().cloned().collect()
    }

    /// The users' sandboxes, ended ones included.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.all().iter().map(|sandbox| sandbox.record()).filter(|record| !record.is_self_test()).collect()
    }

    /// By its id, or by the start of it.
    pub fn find(&self, id: &str) -> Result<Arc<Sandbox>, LookupError> {
        let register = lock(&self.register);
        let from_there = register
            .sandboxes
            .range(id.to_owned()..)
            .take_while(|(known, _)| !id.is_empty() && known.starts_with(id));
        let mut found =
            from_there.map(|(_, sandbox)| sandbox).filter(|sandbox| !sandbox.record().is_self_test());
        match (found.next(), found.next()) {
            (Some(sandbox), None) => Ok(sandbox.clone()),
            (None, _) => Err(LookupError::Unknown(quoted(id))),
            _ => Err(LookupError::Ambiguous(quoted(id))),
        }
    }

    pub fn room(&self) -> Result<Room> {
        // Three for the probes' namespaces and one for a self-test.
        const OWN_PORTS: usize = 4;
        let budget = self.machine.budget()?;
        let held: Vec<_> = self.records().into_iter().filter(|record| !record.released).collect();
        // A sandbox that is starting may not have taken its share of the disk yet.
        let starting = held.iter().filter(|record| record.phase == Phase::Starting);
        let promised: u64 = starting.map(|record| record.spec.charge.ephemeral_storage_bytes).sum();
        // Output is kept on the same disk, and each of these, and the next, may yet write all of its share.
        let output = self
            .machine
            .config
            .sandbox
            .max_output
            .saturating_add(egressd::log::MAX_BYTES)
            .saturating_mul(held.len() as u64 + 1);
        Ok(Room {
            allocatable: budget.allocatable,
            committed: held.iter().map(|record| record.spec.charge).sum(),
            free_disk_bytes: budget.free_disk_bytes.saturating_sub(promised).saturating_sub(output),
            slots: self
                .machine
                .config
                .capacity
                .max_sandboxes
                .min(self.machine.network.capacity() as usize - OWN_PORTS),
            slots_used: held.len(),
        })
    }

    /// Whether `spec` would be admitted now. Changes nothing.
    pub fn check(&self, spec: &Spec, format: Option<Format>, snapshot: &Snapshot) -> Result<(), CreateError> {
        let lacks = |name: String, wanted_for, fault: crate::capability::Fault| Refusal::Capability {
            name,
            wanted_for,
            explanation: format!("{}. To mend: {}", fault.seen, fault.mend),
        };
        self.machine.runtime.current().map_err(|fault| lacks("runsc".into(), "every sandbox", fault))?;
        admission::admit(&spec.needs(format), spec.charge, snapshot, &self.room()?)?;
        match spec.controllers().find(|(name, _)| !self.machine.has_controller(name)) {
            Some((name, wanted_for)) => {
                Err(lacks(format!("the cgroup v2 {name} controller"), wanted_for, cgroup::why_missing(name))
                    .into())
            }
            None => Ok(()),
        }
    }

    /// Admits and records a sandbox, which then starts in the background. A self-test is what
    /// earns a capability, so it is not held to the snapshot, and the reserve pays for it.
    pub fn create(self: &Arc<Self>, order: Order, snapshot: &Snapshot) -> Result<Arc<Sandbox>, CreateError> {
        let Order { spec, environment, namespace, labels } = order;
        let image = environment.as_ref().map(|environment| &environment.image);
        let workload = spec.workload(image).map_err(CreateError::Invalid)?;
        let _one_at_a_time = lock(&self.admitting);
        if lock(&self.register).closed {
            return Err(CreateError::Closed);
        }
        image.map(|image| self.check(&spec, Some(image.format), snapshot)).transpose()?;

        let (machine, id, now) = (&self.machine, facts::random_id(), clock::unix_millis());
        let parent = machine
            .cgroups
            .as_ref()
            .map(|tree| if image.is_some() { tree.sandboxes() } else { tree.self_tests() });
        let sees_target = image.is_none() || machine.config.network.expose_test_target;
        let linked = Some(spec.request.policy.clone()).filter(|policy| *policy != Policy::DenyAll);
        let record = Record {
            port: linked
                .map(|policy| machine.network.reserve(policy, sees_target, image.map(|_| id.clone())))
                .transpose()?,
            cgroup: parent.filter(cgroup::Group::exists).map(|parent| parent.child(&id)),
            id,
            namespace,
            labels,
            environment,
            spec,
            phase: Phase::Starting,
            stop_requested: false,
            troubles: Vec::new(),
            released: false,
            version: 1,
            created_ms: now,
            updated_ms: now,
        };
        self.store.put(&record).inspect_err(|_| drop(machine.release(&record)))?;
        // A reader may attach before the boot, which reports it if this has failed.
        files::make_dir(&machine.shim(&record.id).0).ok();
        let sandbox = Sandbox::new(record, self);
        lock(&self.register).sandboxes.insert(sandbox.record().id.clone(), sandbox.clone());
        tokio::spawn(sandbox.clone().supervise(self.clone(), Some(workload)));
        Ok(sandbox)
    }

    /// Drops the record and the output of a sandbox that has been released.
    pub fn forget(&self, id: &str) -> Result<()> {
        files::remove(&self.machine.shim(id).0)?;
        self.store.delete::<Record>(id)?;
        lock(&self.register).sandboxes.remove(id);
        Ok(())
    }

    /// Forgets what is past retention.
    pub fn sweep(&self) -> Result<()> {
        let (settings, now) = (&self.machine.config.retention, clock::unix_millis());
        let released =
            self.all().into_iter().map(|sandbox| sandbox.record()).filter(|record| record.released);
        let ended = released.filter_map(|record| {
            Some(Ended {
                id: record.id.clone(),
                at_ms: record.updated_ms,
                output_bytes: record.ending()?.output_bytes,
            })
        });
        retention::expired(ended.collect(), settings, now).iter().try_for_each(|id| self.forget(id))
    }

    /// Admits nothing more, lets starts and clean-ups finish, and returns how many sandboxes
    /// still hold something on the host.
    pub async fn close(&self) -> usize {
        {
            let _no_admission = lock(&self.admitting);
            lock(&self.register).closed = true;
        }
        let sandboxes = self.all();
        let settled = async {
            for sandbox in &sandboxes {
                sandbox.settled().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), settled).await.ok();
        sandboxes.iter().filter(|sandbox| !sandbox.record().released).count()
    }
}
