//! What is remembered, and never stored, of sandboxes that have a control plane's id.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, Weak},
};

use base::lock;
use model::sandbox::{Allocation, lease::Lease, outbox::Outbox};

const MAX_SPENT_IDS: usize = 4096;

pub struct AllocationRequest {
    pub id: String,
    pub fingerprint: String,
    /// A weak secret could be guessed from this.
    pub secrets_digest: String,
    /// The shim enforces it. This copy is for the time before there is one.
    pub lease: Mutex<Lease>,
}

impl AllocationRequest {
    pub(crate) fn allocation(&self) -> Allocation {
        let (id, fingerprint) = (self.id.clone(), self.fingerprint.clone());
        Allocation {
            first_policy: None,
            id,
            fingerprint,
            deleted: false,
            output_expires_ms: None,
            outbox: Outbox::default(),
        }
    }
}

/// While this is held, an allocation that has no sandbox yet is reported, and its lease renewed.
pub struct Awaited(Arc<AllocationRequest>);

#[derive(Default)]
pub struct Allocations {
    awaited: Mutex<Vec<Weak<Awaited>>>,
    /// Ids that have been deleted or forgotten, oldest first. A late request must not run one anew.
    spent: Mutex<VecDeque<String>>,
}

impl Allocations {
    pub fn spend(&self, id: &str) {
        let mut spent = lock(&self.spent);
        spent.retain(|other| other != id);
        spent.push_back(id.into());
        (spent.len() > MAX_SPENT_IDS).then(|| spent.pop_front());
    }

    pub fn is_spent(&self, id: &str) -> bool {
        lock(&self.spent).iter().any(|spent| spent == id)
    }

    pub fn expect(&self, request: Arc<AllocationRequest>) -> Arc<Awaited> {
        let (awaited, mut all) = (Arc::new(Awaited(request)), lock(&self.awaited));
        all.retain(|one| one.strong_count() > 0);
        all.push(Arc::downgrade(&awaited));
        awaited
    }

    pub fn awaited(&self) -> Vec<Arc<AllocationRequest>> {
        lock(&self.awaited).iter().filter_map(Weak::upgrade).map(|one| one.0.clone()).collect()
    }
}
