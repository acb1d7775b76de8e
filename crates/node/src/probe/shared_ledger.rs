//! The ledger, shared between tasks and given a clock.

use std::{collections::VecDeque, sync::Mutex, time::Duration};

use anyhow::Result;
use base::lock;
use host::{clock, disk, facts};
use model::capability::{
    Finding, Identity, Key, Ledger, Observation, Platform, Provider, Reason, Snapshot,
    audit_schedule::Trouble,
};
use runtime::Machine;
use tokio::sync::watch;

pub const MAX_TRANSITIONS: usize = 32;

pub struct SharedLedger {
    /// Each new observation since the node was ready, with the time since boot. Oldest first.
    transitions: Mutex<VecDeque<(Duration, Observation)>>,
    ledger: Mutex<Ledger>,
    /// The snapshot as of the last change of a reason, of evidence or of readiness.
    published: watch::Sender<Snapshot>,
}

fn identity(machine: &Machine, boot_id: String) -> Identity {
    Identity {
        boot_id,
        mount: disk::mount_identity(&machine.layout.root),
        runtime: machine.runtime.identity(),
    }
}

impl SharedLedger {
    pub fn new(machine: &Machine) -> Result<Self> {
        let extensions = machine.config.all_extensions().cloned().map(Key::Extension);
        let ledger = Ledger::new(identity(machine, facts::boot_id()?), extensions, clock::uptime())
            .with_late(machine.config.late_extensions().map(Key::Extension), clock::uptime());
        Ok(Self {
            published: watch::Sender::new(ledger.snapshot(clock::now())),
            ledger: Mutex::new(ledger),
            transitions: Mutex::default(),
        })
    }

    pub fn snapshot(&self) -> Snapshot {
        let ledger = lock(&self.ledger);
        ledger.snapshot(clock::now())
    }

    /// The latest changes of state, newest first, each with its age. Mere consequences are left out.
    pub fn transitions(&self) -> Vec<(Duration, Observation)> {
        let now = clock::uptime();
        lock(&self.transitions).iter().rev().map(|(at, new)| (now.saturating_sub(*at), new.clone())).collect()
    }

    pub fn changes(&self) -> watch::Receiver<Snapshot> {
        self.published.subscribe()
    }

    /// Whether every provider has answered, or does so within `limit`.
    pub async fn ready_within(&self, limit: Duration) -> bool {
        tokio::time::timeout(limit, self.changes().wait_for(|snapshot| snapshot.ready)).await.is_ok()
    }

    pub(super) fn identity(&self) -> Identity {
        lock(&self.ledger).identity().clone()
    }

    /// Whether the last probe of `key` passed; `None` before the first.
    pub(super) fn works(&self, key: impl Into<Key>) -> Option<bool> {
        let key = key.into();
        let answered = lock(&self.ledger).has_answered(&key);
        let reason = self.snapshot().get(key)?.reason;
        answered.then_some(matches!(reason, Reason::Available | Reason::RecoveryPending))
    }

    /// Whether `key` has not been tested since what it was proven on changed.
    pub(super) fn is_stale(&self, key: impl Into<Key>) -> bool {
        self.snapshot().get(key).is_some_and(|observation| observation.reason == Reason::IdentityChanged)
    }

    /// Notices a replaced runsc or mount, and lapsed proofs. Admission calls it first, so that no
    /// sandbox runs on a binary that has only its predecessor's proofs.
    pub fn refresh(&self, machine: &Machine) -> Snapshot {
        let identity = identity(machine, self.identity().boot_id);
        self.edit(|ledger| ledger.set_identity(identity, clock::uptime()))
    }

    /// The part of [`Self::refresh`] that needs only the clock.
    pub(super) fn note_lapses(&self) {
        self.edit(|_| {});
    }

    /// Why the node lacks NETWORK_BRIDGE, while it does.
    pub(crate) fn bridge_trouble(&self) -> Option<Trouble> {
        let snapshot = self.published.borrow();
        let bridge = snapshot
            .get(Platform::NetworkBridge)
            .filter(|bridge| snapshot.ready && !bridge.is_available())?;
        Some(Trouble {
            capability: Platform::NetworkBridge,
            reason: bridge.reason,
            seen: bridge.explanation(),
        })
    }

    /// Runs a probe and records what it finds. Returns whether it passed.
    pub(super) fn observe(&self, key: impl Into<Key>, probe: impl FnOnce() -> Finding) -> bool {
        let made_under = self.identity();
        let finding = probe();
        let passed = matches!(finding, Finding::Proven(_));
        self.record(key, finding, &made_under);
        passed
    }

    pub(super) fn record(&self, key: impl Into<Key>, finding: Finding, made_under: &Identity) {
        self.edit(|ledger| ledger.record(&key.into(), finding, made_under, clock::uptime()));
    }

    fn edit(&self, edit: impl FnOnce(&mut Ledger)) -> Snapshot {
        let mut ledger = lock(&self.ledger);
        edit(&mut ledger);
        let snapshot = ledger.snapshot(clock::now());
        self.published.send_if_modified(|before| {
            let pairs = before.observations.iter().zip(&snapshot.observations);
            let changed: Vec<_> = pairs
                .filter(|(old, new)| {
                    (old.reason, &old.evidence, old.is_pending) != (new.reason, &new.evidence, new.is_pending)
                })
                .collect();
            // The first findings are told once, by the line that says that the agent is ready.
            for (old, new) in changed.iter().filter(|_| before.ready) {
                let is_first = old.is_pending && old.reason == Reason::ProbeError;
                if !is_first && new.cause.is_none() && new.key.provider() != Provider::Derived {
                    let mut transitions = lock(&self.transitions);
                    transitions.push_back((clock::uptime(), (*new).clone()));
                    (transitions.len() > MAX_TRANSITIONS).then(|| transitions.pop_front());
                }
                let (capability, reason) = (new.key.to_string(), <&str>::from(new.reason));
                match new.reason {
                    Reason::Available | Reason::RecoveryPending => {
                        tracing::info!(capability, reason, "{capability} is {reason}")
                    }
                    _ => {
                        tracing::warn!(capability, reason, "{capability} is {reason}: {}", new.explanation())
                    }
                }
            }
            let is_news = !changed.is_empty() || before.ready != snapshot.ready;
            if is_news {
                before.clone_from(&snapshot);
            }
            is_news
        });
        snapshot
    }
}
