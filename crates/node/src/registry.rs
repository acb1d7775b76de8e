//! All of the node's sandboxes, and the questions that are asked of them together.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use base::{Fault, lock, text::quoted};
use futures_util::future::join_all;
use host::clock;
use model::{
    owner::{self, Owner},
    sandbox::{Record, outbox::Notice},
};
use tokio::{sync::watch, time::timeout};

use crate::{
    allocations::{AllocationRequest, Allocations, Awaited},
    counters::Counters,
    sandbox::Sandbox,
};

/// The longest that anything waits for the clean-up of another sandbox.
pub(crate) const RELEASE_TIME: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("there is no sandbox {0}; `holdfast ps --all` lists them")]
    Unknown(String),
    #[error("{0} names a snapshot, and this takes a sandbox; see `holdfast snapshots --help`")]
    Snapshot(String),
    #[error("there is no sandbox {0} of the operator's; did you mean {1}?")]
    Anothers(String, String),
    #[error("more than one sandbox's id starts with {0}")]
    Ambiguous(String),
}

#[derive(Default)]
pub struct Registry {
    sandboxes: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    pub(crate) allocations: Allocations,
    pub counters: Counters,
    /// Fires when a user's sandbox changes phase or has a new report, and when draining begins or ends.
    pub changed: watch::Sender<()>,
    /// Fires when a pooled sandbox has been claimed, or is gone.
    pub(crate) pool_shrank: watch::Sender<()>,
}

fn has_allocation(record: &Record, id: &str) -> bool {
    record.allocation().is_some_and(|allocation| allocation.id == id)
}

impl Registry {
    pub(crate) fn insert(&self, sandbox: Arc<Sandbox>) {
        lock(&self.sandboxes).insert(sandbox.record().id.clone(), sandbox);
    }

    pub(crate) fn remove(&self, id: &str) {
        lock(&self.sandboxes).remove(id);
    }

    pub(crate) fn contains(&self, id: &str) -> bool {
        lock(&self.sandboxes).contains_key(id)
    }

    /// The agent's own too, and those that are not on record yet.
    pub(crate) fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.sandboxes).values().cloned().collect()
    }

    /// The users' sandboxes, ended ones included.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.listed().iter().map(|sandbox| sandbox.record()).collect()
    }

    /// Those that are charged to the node's capacity: all but self-tests, until they are released and their files gone.
    pub(crate) fn charged(&self) -> Vec<Arc<Record>> {
        let records = self.all().into_iter().map(|sandbox| sandbox.charged());
        records
            .filter(|record| (!record.released || record.has_files()) && record.environment().is_some())
            .collect()
    }

    /// Those that have ended, and whose room is about to be free.
    pub(crate) fn releasing(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.sandboxes).values().filter(|sandbox| sandbox.is_releasing()).cloned().collect()
    }

    /// Waits for the clean-ups of all that have ended by now, so that a call finds nothing held by a run that is over.
    pub async fn catch_up(&self) {
        timeout(RELEASE_TIME, join_all(self.releasing().iter().map(|sandbox| sandbox.settled()))).await.ok();
    }

    /// Those of the warm pool that hold anything, whether they are booting, ready or ending.
    pub(crate) fn pooled(&self) -> Vec<Arc<Sandbox>> {
        let mut all = self.all();
        all.retain(|sandbox| {
            Some(sandbox.charged()).is_some_and(|record| record.is_pooled() && !record.released)
        });
        all
    }

    /// The same, of one pool.
    pub(crate) fn pooled_in(&self, pool: &str) -> Vec<Arc<Sandbox>> {
        let mut pooled = self.pooled();
        pooled.retain(|sandbox| {
            sandbox.record().environment().is_some_and(|environment| environment.id == pool)
        });
        pooled
    }

    pub fn ready_in_pool(&self, pool: &str) -> usize {
        self.pooled_in(pool).iter().filter(|sandbox| sandbox.is_ready_in_pool()).count()
    }

    /// For each sandbox that has ended and could not be cleaned up, why not. The agent's own count too.
    pub fn stuck(&self) -> Vec<Fault> {
        self.all().iter().filter_map(|sandbox| sandbox.stuck()).collect()
    }

    pub fn listed(&self) -> Vec<Arc<Sandbox>> {
        self.all().into_iter().filter(|sandbox| sandbox.is_listed()).collect()
    }

    /// Those of the listed ones that exist for `viewer`.
    pub fn seen_by(&self, viewer: Option<&Owner>) -> Vec<Arc<Sandbox>> {
        let mut listed = self.listed();
        listed.retain(|sandbox| owner::sees(viewer, sandbox.record().owner()));
        listed
    }

    fn named(&self, viewer: Option<&Owner>, name: &str) -> Option<Arc<Sandbox>> {
        let wanted = owner::full_name(name, viewer);
        let named = self.seen_by(viewer).into_iter().filter_map(|sandbox| {
            let record = sandbox.record();
            let own = record.spec.request.name.as_deref()?;
            (owner::full_name(own, record.owner()) == wanted).then(|| (record.holds_name(own), sandbox))
        });
        named.max_by_key(|(holds_it, _)| *holds_it).map(|(_, sandbox)| sandbox)
    }

    /// By its id, its allocation's id, its name, or the start of its id. Another's is as unknown as one that is not there.
    pub fn find(&self, viewer: Option<&Owner>, id: &str) -> Result<Arc<Sandbox>, LookupError> {
        let allocation = || viewer.is_none().then(|| self.allocation(id)).flatten();
        if !self.contains(id)
            && let Some(sandbox) = allocation().or_else(|| self.named(viewer, id))
        {
            return Ok(sandbox);
        }
        let sandboxes = lock(&self.sandboxes);
        let from_there =
            sandboxes.range(id.to_owned()..).take_while(|(known, _)| !id.is_empty() && known.starts_with(id));
        let mut found = from_there
            .map(|(_, sandbox)| sandbox)
            .filter(|sandbox| sandbox.is_listed() && owner::sees(viewer, sandbox.record().owner()));
        match (found.next(), found.next()) {
            (Some(sandbox), None) => Ok(sandbox.clone()),
            (None, _) if id.starts_with(model::snapshot::PREFIX) => Err(LookupError::Snapshot(quoted(id))),
            (None, _) => {
                drop(sandboxes);
                Err(self.unknown(viewer, id))
            }
            _ => Err(LookupError::Ambiguous(quoted(id))),
        }
    }

    fn unknown(&self, viewer: Option<&Owner>, name: &str) -> LookupError {
        let holder = || self.records().into_iter().find(|record| record.holds_name(name));
        match viewer.is_none().then(holder).flatten() {
            Some(record) => LookupError::Anothers(quoted(name), owner::full_name(name, record.owner())),
            None => LookupError::Unknown(quoted(name)),
        }
    }

    /// By its whole id. One that has been deleted is found for as long as its output is kept.
    pub fn allocation(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.admitted_for(id).filter(|sandbox| sandbox.is_listed())
    }

    /// The same, on record or not.
    pub(crate) fn admitted_for(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.all().into_iter().find(|sandbox| has_allocation(&sandbox.charged(), id))
    }

    pub fn await_allocation(&self, request: Arc<AllocationRequest>) -> Arc<Awaited> {
        let awaited = self.allocations.expect(request);
        self.changed.send_replace(());
        awaited
    }

    pub fn awaited_allocations(&self) -> Vec<String> {
        self.allocations.awaited().iter().map(|request| request.id.clone()).collect()
    }

    /// Waits for nothing, so that one shim that hangs costs no other sandbox its lease.
    pub fn renew_leases(&self, deadline_of: impl Fn(&str) -> Option<Duration>) {
        let renew = |request: &AllocationRequest| {
            deadline_of(&request.id).map(|deadline| lock(&request.lease).renew(deadline, clock::uptime()))
        };
        self.allocations.awaited().iter().for_each(|request| _ = renew(request));
        for sandbox in self.all() {
            let record = sandbox.charged();
            let running = record.allocation().filter(|_| record.ending().is_none());
            let Some(deadline) = running.and_then(|allocation| deadline_of(&allocation.id)) else { continue };
            lock(&sandbox.request).as_deref().map(renew);
            let Ok(turn) = sandbox.renewing.clone().try_lock_owned() else { continue };
            // It fails if there is no shim yet, or none any more.
            tokio::task::spawn_blocking(move || drop((sandbox.shim.renew(deadline), turn)));
        }
    }

    /// All that the control plane has yet to be told, in order.
    pub fn unsent(&self, now_ms: u64) -> Vec<(Arc<Sandbox>, Notice)> {
        let mut unsent = Vec::new();
        for sandbox in self.listed() {
            let record = sandbox.record();
            let notices =
                record.allocation().into_iter().flat_map(|allocation| allocation.outbox.stamped(now_ms));
            unsent.extend(notices.map(|notice| (sandbox.clone(), notice)));
        }
        unsent.sort_by_key(|(_, notice)| notice.order);
        unsent
    }
}

/// Tells the records of these sandboxes.
pub(crate) fn among(sandboxes: &[Arc<Sandbox>]) -> impl Fn(&Record) -> bool + use<> {
    let ids: HashSet<String> = sandboxes.iter().map(|sandbox| sandbox.record().id.clone()).collect();
    move |record| ids.contains(&record.id)
}
