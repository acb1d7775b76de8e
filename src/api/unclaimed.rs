//! Runs whose client never learnt their id, because it was answered in a dialect that it cannot read.
//!
//! The SDK's `Sandbox` asks after its run as soon as it has made it. One that cannot read the reply
//! deletes its environment or hangs up instead, and nobody would ever cancel that run.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use base::lock;
use model::sandbox::EndReason;
use node::{Sandbox, image_cache::is_of_the_sdks_sandbox};
use tokio_util::sync::CancellationToken;

use super::dialects::Speaker;

/// For a client that did read the reply, and is slow or has to connect again.
const GRACE: Duration = Duration::from_secs(5);
const MEND: &str = "axern-sdk 0.8 and 0.9 need api.dialect = \"B\", and later versions need \"C\" to use an \
    environment that they did not make; or have the client put axern-sdk/VERSION in its user agent";

struct Entry {
    environment_id: String,
    claimed: CancellationToken,
    given_up: CancellationToken,
}

/// At most one entry for each running sandbox.
#[derive(Default)]
pub struct Unclaimed {
    runs: Mutex<HashMap<String, Entry>>,
    cancelled: AtomicU64,
}

impl Unclaimed {
    /// For a run that has just been made.
    pub fn watch(self: &Arc<Self>, sandbox: Arc<Sandbox>, speaker: &Speaker) {
        let record = sandbox.record();
        if speaker.is_known() || !is_of_the_sdks_sandbox(&record.labels) {
            return;
        }
        let (claimed, given_up) = (CancellationToken::new(), speaker.peer.closed.child_token());
        let environment_id = record.environment().map(|one| one.id.clone()).unwrap_or_default();
        let entry = Entry { environment_id, claimed: claimed.clone(), given_up: given_up.clone() };
        lock(&self.runs).insert(record.id.clone(), entry);
        let all = self.clone();
        tokio::spawn(async move {
            let id = &record.id;
            let abandoned = async {
                given_up.cancelled().await;
                tokio::time::sleep(GRACE).await;
            };
            tokio::select! {
                () = claimed.cancelled() => {}
                _ = sandbox.ended() => {}
                () = abandoned => {
                    tracing::warn!(sandbox = id, "cancelling sandbox {id}, whose client never asked after it: {MEND}");
                    all.cancelled.fetch_add(1, Ordering::Relaxed);
                    sandbox.stop(Duration::ZERO, EndReason::ClosedByClient).await.ok();
                }
            }
            lock(&all.runs).remove(id);
        });
    }

    /// A client has named this run.
    pub fn claim(&self, run_id: &str) {
        if let Some(entry) = lock(&self.runs).get(run_id) {
            entry.claimed.cancel();
        }
    }

    pub fn note_deleted(&self, environment_id: &str) {
        let runs = lock(&self.runs);
        runs.values()
            .filter(|run| run.environment_id == environment_id)
            .for_each(|run| run.given_up.cancel());
    }

    pub fn warning(&self) -> Option<String> {
        let count = Some(self.cancelled.load(Ordering::Relaxed)).filter(|count| *count > 0)?;
        let runs = if count == 1 { "1 run was".into() } else { format!("{count} runs were") };
        Some(format!("{runs} cancelled because the client seemed unable to read the node's reply: {MEND}"))
    }
}
