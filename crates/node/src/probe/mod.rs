//! Finding out what this machine can enforce, by doing it.
//!
//! Each provider is a task that owns its probe's state and writes findings into the [`SharedLedger`].
//! They run side by side, so a stalled disk cannot make the network's proofs lapse.

mod cgroup;
mod egress;
mod filestore;
mod inspection;
pub mod kvm;
mod memory;
mod network;
mod proofs;
mod provider;
mod self_tests;
mod shared_ledger;
mod snapshots;
mod storage;
mod target;
mod trial;

use std::{sync::Arc, time::Duration};

use base::{Fault, blocking, last_error::LastError};
use host::shortage;
use model::capability::{Finding, Key, Platform};
use provider::{Context, Provider, TICK};
use runtime::Machine;
pub use shared_ledger::{MAX_TRANSITIONS, SharedLedger};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{Admission, archive::Archive};

pub struct Probes {
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Probes {
    pub(crate) fn start(
        ledger: Arc<SharedLedger>,
        machine: Arc<Machine>,
        archive: Archive,
        admission: Admission,
    ) -> Self {
        let probes = Self { tasks: TaskTracker::new(), stopping: CancellationToken::new() };
        let context = Context {
            ledger,
            machine,
            archive,
            admission,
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
        probes.tasks.spawn(watch_shortage(context.clone()));
        probes.tasks.spawn(self_tests::run(context));
        probes
    }

    fn repeat(&self, context: &Context, provider: impl Provider) {
        let (stopping, mut state) = (context.stopping.clone(), (provider, context.clone()));
        self.tasks.spawn(async move {
            loop {
                let pause;
                (pause, state) = blocking(move || {
                    // Its failure would say nothing, and its repairs could do harm. Its proof lapses by itself.
                    let pause = if shortage::check().is_ok() { state.0.round(&state.1) } else { TICK };
                    (pause, state)
                })
                .await;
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
    context.ledger.observe(Platform::NetworkBpfnet, || Finding::Disabled(no_dataplane));
    for extension in &context.machine.config.extensions {
        context.ledger.observe(Key::Extension(extension.clone()), || {
            Finding::Proven("declared in the configuration".into())
        });
    }
}

async fn watch_shortage(context: Context) {
    let last_error = LastError::new("admit sandboxes or check those that run");
    while context.stopping.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        let fault = shortage::check().err();
        if fault.is_some() {
            context.ledger.note_lapses();
        }
        last_error.note(fault.map(|fault| format!("{fault}. To mend: {}", fault.mend)));
    }
}

struct Ticker;

impl Provider for Ticker {
    fn round(&mut self, context: &Context) -> Duration {
        context.ledger.refresh(&context.machine);
        TICK
    }
}
