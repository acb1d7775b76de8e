//! Which self-tests a sandbox has passed.

use std::{collections::BTreeMap, sync::Mutex};

use base::lock;
use model::capability::{Identity, Key};

/// The tests that a sandbox has passed, and what on.
#[derive(Default)]
pub struct Proofs(Mutex<BTreeMap<Key, Identity>>);

impl Proofs {
    /// What `test` was passed on, if that still speaks of the machine as it is `now`.
    pub fn standing(&self, test: impl Into<Key>, now: &Identity) -> Option<Identity> {
        let test = test.into();
        lock(&self.0).get(&test).filter(|then| then.carries_over(now, &test)).cloned()
    }

    pub fn note(&self, test: Key, passed_on: Identity) {
        lock(&self.0).insert(test, passed_on);
    }

    pub fn withdraw(&self, test: &Key) {
        lock(&self.0).remove(test);
    }

    pub fn withdraw_all(&self) -> BTreeMap<Key, Identity> {
        std::mem::take(&mut lock(&self.0))
    }
}
