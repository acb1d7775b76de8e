//! The chores that let a node be left alone.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::Result;
use base::{blocking, last_error::LastError};
use futures_util::{FutureExt, future::BoxFuture};
use model::sandbox::retention::{self, Ended};

use crate::{Node, lifecycle::Event, pausing};

/// As often as the probes, which report what the first of these finds.
const OFTEN: Duration = Duration::from_secs(5);
/// A repair reads every process's command line, and should never have anything to do.
const SELDOM: Duration = Duration::from_secs(600);

type Chore = fn(Arc<Node>) -> BoxFuture<'static, Result<()>>;

const CHORES: [(&str, Duration, Chore); 7] = [
    ("mend the database", OFTEN, |node| tend_records(node).boxed()),
    ("forget old sandboxes", OFTEN, |node| sweep(node).boxed()),
    ("collect unused images", OFTEN, |node| blocking(move || node.images.relieve_disk()).boxed()),
    ("collect unused snapshots", OFTEN, |node| blocking(move || node.images.collect_snapshots()).boxed()),
    ("let a sandbox go on after a pause", OFTEN, |node| pausing::free_the_forgotten(node).boxed()),
    ("delete left-over environments", SELDOM, |node| {
        blocking(move || node.images.expire_environments()).boxed()
    }),
    ("compare the records with the kernel", SELDOM, |node| {
        async move { node.check_host(true).await.map(drop) }.boxed()
    }),
];

/// Each has a task of its own, so that a slow one holds no other up.
pub fn start(node: &Arc<Node>) {
    for (what, interval, chore) in CHORES {
        tokio::spawn(repeat(node.clone(), LastError::new(what), interval, chore));
    }
}

async fn repeat(node: Arc<Node>, last_error: LastError, interval: Duration, chore: Chore) {
    while !node.admission.is_closed() {
        last_error.note(chore(node.clone()).await.err());
        tokio::time::sleep(if last_error.cause().is_some() { OFTEN } else { interval }).await;
    }
}

/// Mends the database if need be, and then makes it and the registry agree again.
async fn tend_records(node: Arc<Node>) -> Result<()> {
    let store = node.store.clone();
    if !blocking(move || store.tend()).await? {
        return Ok(());
    }
    let known = node.sandboxes.all();
    for sandbox in &known {
        sandbox.write(Some(Event::StoreAgain)).await?;
    }
    // One that is forgotten while the records are read must not be taken for unknown.
    let known: HashSet<String> = known.iter().map(|sandbox| sandbox.record().id.clone()).collect();
    blocking(move || {
        // Those from before the database could be opened, whose copy was missing.
        let mut unknown = node.archive.recover();
        unknown.retain(|record| !known.contains(&record.id) && !node.sandboxes.contains(&record.id));
        for port in unknown.iter().filter(|record| !record.released).filter_map(|record| record.port.clone())
        {
            node.machine.network.adopt(port);
            node.machine.network.build().ok();
        }
        node.drivers.adopt(unknown);
    })
    .await;
    tracing::info!("the database is in order again");
    Ok(())
}

/// Forgets what is past retention. One that cannot be forgotten holds no other up.
async fn sweep(node: Arc<Node>) -> Result<()> {
    let mut sandboxes = node.sandboxes.all();
    let ended = sandboxes.iter().filter_map(|sandbox| {
        let record = sandbox.record();
        let output_bytes = record.ending()?.output_bytes;
        let (id, age, keep) = (record.id.clone(), sandbox.since_update(), record.keep_output());
        (record.released && !record.owes_a_report(&node.config.control_plane)).then_some(Ended {
            id,
            age,
            keep,
            output_bytes,
        })
    });
    let expired = retention::expired(ended.collect(), &node.config.retention);
    sandboxes.retain(|sandbox| expired.contains(&sandbox.record().id));
    let mut outcome = Ok(());
    for sandbox in sandboxes {
        outcome = outcome.and(sandbox.forget().await);
    }
    Ok(outcome?)
}
