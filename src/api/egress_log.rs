//! Reading the egress logs of one sandbox or of all, as fast as the client takes them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use base::text::printable;
use egressd::log::{Cursor, Entry};
use futures_util::{StreamExt, stream};
use model::owner::Owner;
use node::{Node, Sandbox};
use wire::pb::agent::EgressLogEntry;

use super::{CALLS, Replies};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Entries are sorted in memory, so of all sandboxes together only the latest are shown.
const MAX_MERGED: usize = 10_000;

struct Reader {
    node: Arc<Node>,
    viewer: Option<Owner>,
    only: Option<Arc<Sandbox>>,
    /// `None` for a sandbox whose log is complete and has been read.
    cursors: HashMap<String, Option<Cursor>>,
}

pub fn stream(
    node: Arc<Node>,
    viewer: Option<Owner>,
    only: Option<Arc<Sandbox>>,
    follow: bool,
) -> Replies<EgressLogEntry> {
    let reader = Reader { node, viewer, only, cursors: HashMap::new() };
    let batches = stream::unfold(Some((reader, Duration::ZERO)), move |state| async move {
        let (mut reader, pause) = state?;
        tokio::time::sleep(pause).await;
        let (entries, reader) = CALLS.run(move || (reader.read(), reader)).await;
        let may_grow = reader.only.is_none() || reader.cursors.values().any(Option::is_some);
        Some((stream::iter(entries).map(Ok), (follow && may_grow).then_some((reader, POLL_INTERVAL))))
    });
    batches.flatten().boxed()
}

impl Reader {
    fn read(&mut self) -> Vec<EgressLogEntry> {
        let all = || self.node.sandboxes.seen_by(self.viewer.as_ref());
        let sandboxes = self.only.clone().map_or_else(all, |only| vec![only]);
        let (mut before, mut entries) = (std::mem::take(&mut self.cursors), Vec::new());
        for record in sandboxes.iter().map(|sandbox| sandbox.record()) {
            let mut cursor = before.remove(&record.id).unwrap_or_else(|| Some(Cursor::default()));
            if let Some(cursor) = &mut cursor {
                let new = cursor.read(&self.node.machine.layout.egress_log(&record.id));
                entries.extend(new.into_iter().map(|entry| on_the_wire(&record.id, entry)));
            }
            // The record is from before the read, and a sandbox ends after its last entry.
            self.cursors.insert(record.id.clone(), cursor.filter(|_| record.ending().is_none()));
            if entries.len() > 2 * MAX_MERGED {
                keep_the_latest(&mut entries);
            }
        }
        keep_the_latest(&mut entries);
        entries
    }
}

fn keep_the_latest(entries: &mut Vec<EgressLogEntry>) {
    entries.sort_by_key(|entry| entry.unix_micros);
    let dropped = entries.drain(..entries.len().saturating_sub(MAX_MERGED));
    let omitted = dropped.fold(0_u64, |sum, entry| sum.saturating_add(entry.omitted).saturating_add(1));
    if let Some(first) = entries.first_mut() {
        first.omitted = first.omitted.saturating_add(omitted);
    }
}

fn on_the_wire(sandbox: &str, entry: Entry) -> EgressLogEntry {
    let text = |text: Option<String>| text.as_deref().map(printable);
    EgressLogEntry {
        unix_micros: entry.unix_micros,
        sandbox: sandbox.into(),
        protocol: printable(&entry.attempt.protocol),
        name: text(entry.attempt.name),
        address: entry.attempt.address.map(|address| address.to_string()),
        port: entry.attempt.port.map(Into::into),
        allowed: entry.allowed,
        code: text(entry.code),
        why: text(entry.why),
        count: entry.count,
        omitted: entry.omitted,
        request: text(entry.attempt.request),
    }
}
