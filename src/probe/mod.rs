//! Finding out what this machine can enforce, by doing it.
//!
//! Each provider is a task that owns its probe's state and writes findings into the [`Book`].
//! They run side by side, so a stalled disk cannot make the network's proofs lapse.

mod book;
mod cgroup;
mod egress;
mod filestore;
pub mod kvm;
mod memory;
mod network;
mod self_tests;
mod storage;
mod target;
mod trial;

use std::{sync::Arc, time::Duration};

pub use book::{Book, MAX_TRANSITIONS};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    capability::{Fault, Finding, Key, Platform, RECOVERY_GAP},
    host::blocking,
    sandbox::Manager,
};

/// Counted from the end of a round, so two successes in a row are always enough to recover.
const HEALTH_INTERVAL: Duration = RECOVERY_GAP;
/// How soon a replaced runsc or an expired proof is noticed.
const TICK: Duration = Duration::from_secs(1);
/// For a failure whose cause brings no advice of its own. Any more would be a guess.
const REMOVE_THE_CAUSE: &str = "remove that cause; the test is tried again by itself";

/// What every provider works with.
#[derive(Clone)]
struct Context {
    book: Arc<Book>,
    sandboxes: Arc<Manager>,
    target: Arc<target::Target>,
    proofs: Arc<self_tests::Proofs>,
    stopping: CancellationToken,
}

/// A blocking check that is repeated.
trait Provider: Send + 'static {
    /// Records its findings, and returns how long to wait for the next round.
    fn round(&mut self, context: &Context) -> Duration;

    fn clean_up(&mut self, _: &Context) {}
}

pub struct Probes {
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Probes {
    pub fn start(book: Arc<Book>, sandboxes: Arc<Manager>) -> Self {
        let probes = Self { tasks: TaskTracker::new(), stopping: CancellationToken::new() };
        let context = Context {
            book,
            sandboxes,
            target: Arc::default(),
            proofs: Arc::default(),
            stopping: probes.stopping.clone(),
        };
        record_settings(&context);
        probes.repeat(&context, Ticker);
        probes.repeat(&context, cgroup::MemoryController::default());
        probes.repeat(&context, filestore::Filestore::default());
        probes.repeat(&context, network::Health::default());
        probes.repeat(&context, kvm::NestedVirtualization::default());
        probes.tasks.spawn(self_tests::run(context));
        probes
    }

    fn repeat(&self, context: &Context, provider: impl Provider) {
        let (stopping, mut state) = (context.stopping.clone(), (provider, context.clone()));
        self.tasks.spawn(async move {
            loop {
                let pause;
                (pause, state) = blocking(move || (state.0.round(&state.1), state)).await;
                if stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                    break blocking(move || state.0.clean_up(&state.1)).await;
                }
            }
        });
    }

    /// Waits for the rounds that are under way to clean up.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        if tokio::time::timeout(Duration::from_secs(60), self.tasks.wait()).await.is_err() {
            tracing::error!("a probe did not stop within 60 s");
        }
    }
}

/// The two kinds of entry that no probe is behind.
fn record_settings(context: &Context) {
    let no_dataplane = Fault::new("holdfast has no eBPF dataplane", "nothing; sandboxes use NETWORK_BRIDGE");
    context.book.observe(Platform::NetworkBpfnet, || Finding::Disabled(no_dataplane));
    for extension in &context.sandboxes.machine.config.extensions {
        context.book.observe(Key::Extension(extension.clone()), || {
            Finding::Proven("declared in the configuration".into())
        });
    }
}

struct Ticker;

impl Provider for Ticker {
    fn round(&mut self, context: &Context) -> Duration {
        context.sandboxes.follow(&context.book.refresh(&context.sandboxes.machine));
        TICK
    }
}

/// The wait before the next try of something that has failed `failures` times in a row.
fn backoff(failures: u32) -> Duration {
    (HEALTH_INTERVAL * 2_u32.pow(failures.saturating_sub(1).min(6))).min(Duration::from_secs(300))
}

/// A probe's error disproves the capability. `mend` is for errors that carry none.
fn finding(result: anyhow::Result<String>, mend: &str) -> Finding {
    result.map_or_else(|error| Finding::Disproven(Fault::from_error(&error, mend)), Finding::Proven)
}
