//! Reading a sandbox's output. It is read from disk only as fast as the client takes it.

use std::{io::ErrorKind, sync::Arc};

use futures_util::{StreamExt, stream};
use node::{Sandbox, Visit};
use runtime::output_pin::Pin;
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use wire::{
    ATTACHED,
    pb::sandbox::{ReadOutputRequest, ReadOutputResponse},
    signed,
};

use super::{Api, CALLS, Replies, Reply};

struct Reader {
    sandbox: Arc<Sandbox>,
    activity: watch::Receiver<()>,
    cursor: u64,
    follow: bool,
    pin: Option<Pin>,
    _visit: Visit,
}

impl Reader {
    /// The next messages, and whether more may follow them.
    async fn next(&mut self) -> (Vec<Result<ReadOutputResponse, Status>>, bool) {
        loop {
            // Both before the read, so that nothing written after it goes unnoticed.
            self.activity.mark_unchanged();
            let ended = self.sandbox.record().ending().is_some();
            let (sandbox, cursor) = (self.sandbox.clone(), self.cursor);
            let chunks = match CALLS.run(move || sandbox.read_output(cursor)).await {
                Ok(chunks) => chunks,
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    return (vec![Err(Status::invalid_argument(error.to_string()))], false);
                }
                Err(error) => {
                    return (vec![Err(Status::internal(format!("cannot read the output: {error}")))], false);
                }
            };
            if let Some(last) = chunks.last() {
                self.cursor = last.next_cursor;
                self.pin.as_ref().map(|pin| pin.hold_from(self.cursor));
                let messages = chunks.into_iter().map(|chunk| ReadOutputResponse {
                    stream: chunk.stream as i32,
                    data: chunk.data,
                    next_cursor: chunk.next_cursor.to_string(),
                    terminal: false,
                    truncated: chunk.after_gap,
                    observed_at_unix_milli: signed(chunk.unix_ms),
                });
                return (messages.map(Ok).collect(), true);
            }
            if ended {
                return (
                    vec![Ok(ReadOutputResponse {
                        next_cursor: cursor.to_string(),
                        terminal: true,
                        ..Default::default()
                    })],
                    false,
                );
            }
            if !self.follow || self.activity.changed().await.is_err() {
                return (Vec::new(), false);
            }
        }
    }
}

impl Api {
    pub(super) async fn output(
        &self,
        request: Request<ReadOutputRequest>,
    ) -> Reply<Replies<ReadOutputResponse>> {
        let is_attached = request.metadata().contains_key(ATTACHED);
        let ReadOutputRequest { allocation_id, cursor, follow } = request.into_inner();
        let sandbox = self.sandbox(&allocation_id)?;
        let _visit = sandbox.visits.begin();
        let cursor = if cursor.is_empty() {
            Some(0)
        } else {
            cursor.parse::<i64>().ok().and_then(|at| u64::try_from(at).ok())
        };
        let cursor = cursor
            .ok_or_else(|| Status::invalid_argument("the cursor is not one that this node gave out"))?;
        let pinning = sandbox.clone();
        // Without the pin, as on a full disk, the reader is told of what it misses.
        let pin = CALLS.run(move || is_attached.then(|| pinning.pin_output(cursor).ok()?)?).await;
        let reader = Reader { activity: sandbox.watch_activity(), sandbox, cursor, follow, pin, _visit };
        let batches = stream::unfold(Some(reader), |reader| async {
            let mut reader = reader?;
            let (messages, more) = reader.next().await;
            Some((stream::iter(messages), more.then_some(reader)))
        });
        Ok(Response::new(batches.flatten().boxed()))
    }
}
