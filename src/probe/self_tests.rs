//! The four self-tests that need a sandbox. They run one at a time: at the start, after runsc or
//! the state's mount has changed, and with a growing pause after a failure.

use std::{collections::BTreeMap, sync::Mutex, time::Instant};

use super::{Context, TICK, backoff, egress, memory, storage};
use crate::{
    capability::{Finding, Identity, Platform},
    host::lock,
};

/// Each test, with the capability that it cannot pass without.
const TESTS: [(Platform, Option<Platform>); 4] = [
    (Platform::StorageSelfTest, None),
    (Platform::MemorySelfTest, Some(Platform::MemoryController)),
    (Platform::DnsSelfTest, Some(Platform::NetworkBridge)),
    (Platform::StrictSelfTest, Some(Platform::NetworkBridge)),
];

/// The tests that a sandbox has passed, and what on.
#[derive(Default)]
pub struct Proofs(Mutex<BTreeMap<Platform, Identity>>);

impl Proofs {
    /// What `test` was passed on, if that still speaks of the machine as it is `now`.
    pub fn standing(&self, test: Platform, now: &Identity) -> Option<Identity> {
        lock(&self.0).get(&test).filter(|then| then.carries_over(now, &test.into())).cloned()
    }
}

struct Failure {
    under: Identity,
    in_a_row: u32,
    at: Instant,
}

pub async fn run(context: Context) {
    let (book, mut changes) = (&context.book, context.book.changes());
    let mut failures: BTreeMap<Platform, Failure> = BTreeMap::new();
    while !context.stopping.is_cancelled() {
        for (test, prerequisite) in TESTS {
            let identity = book.identity();
            match prerequisite.map(|needed| (needed, book.works(needed))) {
                Some((_, None)) => continue,
                Some((needed, Some(false))) => {
                    book.record(test, Finding::Blocked(needed), &identity);
                    lock(&context.proofs.0).remove(&test);
                    failures.remove(&test);
                    continue;
                }
                _ => {}
            }
            let failure = failures.get(&test).filter(|failure| failure.under == identity);
            let resting = failure.is_some_and(|failure| failure.at.elapsed() < backoff(failure.in_a_row));
            // A binary that was replaced and put back is the same, but its proofs were withdrawn.
            let proven = context.proofs.standing(test, &identity).is_some() && !book.is_stale(test);
            if proven || resting || context.stopping.is_cancelled() {
                continue;
            }

            let in_a_row = failure.map_or(1, |failure| failure.in_a_row.saturating_add(1));
            let finding = match test {
                Platform::MemorySelfTest => memory::test(&context).await,
                Platform::StorageSelfTest => storage::test(&context).await,
                _ => egress::test_in_sandbox(&context, test).await,
            };
            if matches!(finding, Finding::Proven(_)) {
                failures.remove(&test);
                lock(&context.proofs.0).insert(test, identity.clone());
            } else {
                lock(&context.proofs.0).remove(&test);
                failures.insert(test, Failure { under: identity.clone(), in_a_row, at: Instant::now() });
            }
            if !context.stopping.is_cancelled() {
                book.record(test, finding, &identity);
            }
        }
        context.stopping.run_until_cancelled(tokio::time::timeout(TICK, changes.changed())).await;
    }
}
