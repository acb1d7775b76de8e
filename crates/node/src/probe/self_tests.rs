//! The self-tests that need a sandbox. They run one at a time: at the start, after runsc or
//! the state's mount has changed, with a growing pause after a failure, and when a user's sandbox
//! does not boot.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use base::{Fault, blocking};
use model::capability::{Feature, Finding, Identity, Key, Platform};

use super::{
    egress, inspection, memory,
    provider::{Context, TICK, backoff},
    snapshots, storage,
    trial::CHECK_RUNSC,
};

#[derive(Clone, Copy)]
enum Test {
    Of(Platform),
    /// These wait until the node is ready.
    Late(Feature),
}

/// Each test, with the capability that it cannot pass without.
const TESTS: [(Test, Option<Platform>); 7] = [
    (Test::Of(Platform::StorageSelfTest), None),
    (Test::Of(Platform::MemorySelfTest), Some(Platform::MemoryController)),
    (Test::Of(Platform::DnsSelfTest), Some(Platform::NetworkBridge)),
    (Test::Of(Platform::StrictSelfTest), Some(Platform::NetworkBridge)),
    (Test::Late(Feature::Inspection), Some(Platform::StrictSelfTest)),
    (Test::Late(Feature::Files), Some(Platform::StorageSelfTest)),
    (Test::Late(Feature::Memory), Some(Platform::StorageSelfTest)),
];

impl Test {
    /// `None` if it is not to run now.
    fn key(self, context: &Context) -> Option<Key> {
        match self {
            Self::Of(platform) => Some(platform.into()),
            Self::Late(feature) if context.ledger.snapshot().ready => {
                context.machine.config.capability_for(feature).ok().map(Key::Extension)
            }
            Self::Late(_) => None,
        }
    }
}

/// A user whose sandboxes cannot boot must not keep the node testing itself.
const SUSPICION_GAP: Duration = Duration::from_secs(60);
/// On a machine that is fast, a test that takes this long is already out of the ordinary.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

struct Failure {
    under: Identity,
    in_a_row: u32,
    at: Instant,
}

pub async fn run(context: Context) {
    let (ledger, mut changes) = (&context.ledger, context.ledger.changes());
    let mut failures: BTreeMap<Key, Failure> = BTreeMap::new();
    let (mut slowest_pass, mut last_suspected) = (Duration::ZERO, None::<Instant>);
    while !context.stopping.is_cancelled() {
        if last_suspected.is_none_or(|at| at.elapsed() >= SUSPICION_GAP)
            && context.machine.runtime.take_suspicion()
        {
            look_into_suspicion(&context, LEAST_PATIENCE.max(5 * slowest_pass)).await;
            last_suspected = Some(Instant::now());
        }
        for (which, prerequisite) in TESTS {
            let Some(test) = &which.key(&context) else { continue };
            let identity = ledger.identity();
            match prerequisite.map(|needed| (needed, ledger.works(needed))) {
                Some((_, None)) => continue,
                Some((needed, Some(false))) => {
                    ledger.record(test.clone(), Finding::Blocked(needed), &identity);
                    context.proofs.withdraw(test);
                    failures.remove(test);
                    continue;
                }
                _ => {}
            }
            let failure = failures.get(test).filter(|failure| failure.under == identity);
            let resting = failure.is_some_and(|failure| failure.at.elapsed() < backoff(failure.in_a_row));
            // A binary that was replaced and put back is the same, but its proofs were withdrawn.
            let proven =
                context.proofs.standing(test.clone(), &identity).is_some() && !ledger.is_stale(test.clone());
            if proven || resting || context.stopping.is_cancelled() {
                continue;
            }

            // That one boots no sandbox, and should pass soon after an older egressd has been replaced.
            let failure = failure.filter(|_| !matches!(which, Test::Late(Feature::Inspection)));
            let in_a_row = failure.map_or(1, |failure| failure.in_a_row.saturating_add(1));
            let Some(identity) = context.stopping.run_until_cancelled(settle_runsc(&context)).await else {
                break;
            };
            let began = Instant::now();
            let finding = match which {
                Test::Of(Platform::MemorySelfTest) => memory::test(&context).await,
                Test::Of(Platform::StorageSelfTest) => storage::test(&context).await,
                Test::Of(platform) => egress::test_in_sandbox(&context, platform).await,
                Test::Late(Feature::Inspection) => inspection::test(context.clone()).await,
                Test::Late(feature) => snapshots::test(&context, feature == Feature::Memory).await,
            };
            if matches!(finding, Finding::Proven(_)) {
                if let Test::Of(_) = which {
                    slowest_pass = slowest_pass.max(began.elapsed());
                }
                failures.remove(test);
                context.proofs.note(test.clone(), identity.clone());
            } else {
                context.proofs.withdraw(test);
                failures
                    .insert(test.clone(), Failure { under: identity.clone(), in_a_row, at: Instant::now() });
            }
            if !context.stopping.is_cancelled() {
                ledger.record(test.clone(), finding, &identity);
            }
        }
        context.stopping.run_until_cancelled(tokio::time::timeout(TICK, changes.changed())).await;
    }
}

/// Waits until it is known which runsc a test would run on.
async fn settle_runsc(context: &Context) -> Identity {
    let context = context.clone();
    blocking(move || {
        let machine = &context.machine;
        machine.runtime.retry();
        machine.runtime.current().ok();
        context.ledger.refresh(machine);
        context.ledger.identity()
    })
    .await
}

/// Runs the simplest test. Unless that passes in good time, every proof made with runsc is
/// withdrawn, and has to be earned again.
async fn look_into_suspicion(context: &Context, patience: Duration) {
    let withdraw = |fault: &Fault| {
        let proofs = context.proofs.withdraw_all();
        for (test, identity) in proofs.iter().filter(|_| !context.stopping.is_cancelled()) {
            context.ledger.record(test.clone(), Finding::Inconclusive(fault.clone()), identity);
        }
    };
    let mut test = std::pin::pin!(storage::test(context));
    match tokio::time::timeout(patience, &mut test).await {
        Ok(Finding::Disproven(fault) | Finding::Inconclusive(fault)) => withdraw(&fault),
        Ok(_) => {}
        Err(_) => {
            let seen =
                format!("runsc seems to hang: a test's sandbox has not finished in {} s", patience.as_secs());
            withdraw(&Fault::new(seen, CHECK_RUNSC));
            test.await;
        }
    }
}
