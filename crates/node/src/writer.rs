//! One sandbox's writes, made one after another while its driver goes on.

use std::{collections::VecDeque, sync::Arc};

use base::Fault;
use futures_util::future::BoxFuture;
use model::sandbox::{Ending, Phase, Record};
use tokio::sync::oneshot;

use crate::{
    facilities::Host,
    lifecycle::{Cue, Event},
    registry::Registry,
    sandbox::Sandbox,
};

pub enum Write {
    Enrol {
        record: Box<Record>,
        is_new: bool,
    },
    Store {
        record: Arc<Record>,
        verdict: Option<Ending>,
    },
    Forget(Arc<Record>),
    Cue(Cue),
    /// Is given the outcome of the write before it.
    Confirm(oneshot::Sender<Result<(), Fault>>),
}

/// An event for the lifecycle, if the write has one, or why it failed.
type Outcome = Result<Option<Event>, Fault>;

pub struct Writer {
    host: Arc<dyn Host>,
    registry: Arc<Registry>,
    sandbox: Arc<Sandbox>,
    waiting: VecDeque<Write>,
    current: Option<BoxFuture<'static, Outcome>>,
    last_failure: Option<Fault>,
}

impl Writer {
    pub fn new(host: Arc<dyn Host>, registry: Arc<Registry>, sandbox: Arc<Sandbox>) -> Self {
        Self { host, registry, sandbox, waiting: VecDeque::new(), current: None, last_failure: None }
    }

    /// A record replaces an earlier one that is still waiting, so a stalled disk does not make the queue grow.
    pub fn push(&mut self, write: Write) {
        match (&write, self.waiting.back()) {
            (Write::Store { .. }, Some(Write::Store { .. })) => drop(self.waiting.pop_back()),
            (Write::Cue(cue), Some(Write::Cue(last))) if cue == last => return,
            _ => {}
        }
        self.waiting.push_back(write);
    }

    /// Writes until there is an event. Nothing is lost if this is dropped before then.
    pub async fn next(&mut self) -> Event {
        loop {
            if let Some(current) = &mut self.current {
                let outcome = current.await;
                (self.current, self.last_failure) = (None, outcome.as_ref().err().cloned());
                if let Ok(Some(event)) = outcome {
                    return event;
                }
            }
            let (host, registry, sandbox) = (self.host.clone(), self.registry.clone(), self.sandbox.clone());
            self.current = Some(match self.waiting.pop_front() {
                None => return std::future::pending().await,
                Some(Write::Cue(cue)) => return Event::Cue(cue),
                Some(Write::Confirm(done)) => {
                    done.send(self.last_failure.clone().map_or(Ok(()), Err)).ok();
                    continue;
                }
                Some(Write::Enrol { record, is_new }) => Box::pin(async move {
                    Ok(Some(Event::Enrolled(host.enrol(*record, is_new).await.map(Box::new))))
                }),
                Some(Write::Store { record, verdict }) => Box::pin(async move {
                    let stored = store(&*host, &record, verdict).await;
                    show(&registry, &sandbox, record);
                    stored.map(|()| None)
                }),
                Some(Write::Forget(record)) => {
                    Box::pin(async move { host.forget(record).await.map(|()| Some(Event::Forgotten)) })
                }
            });
        }
    }
}

pub fn with_verdict(record: &Arc<Record>, verdict: Option<Ending>) -> Arc<Record> {
    let ended = |verdict| Arc::new(Record { phase: Phase::Stopped(verdict), ..(**record).clone() });
    verdict.map_or_else(|| record.clone(), ended)
}

async fn store(host: &dyn Host, record: &Arc<Record>, verdict: Option<Ending>) -> Result<(), Fault> {
    let stored = host.store(with_verdict(record, verdict)).await;
    stored.inspect_err(|fault| tracing::error!(sandbox = record.id, "sandbox {}: {fault}", record.id))
}

/// What has happened is shown even if it could not be stored.
fn show(registry: &Registry, sandbox: &Sandbox, record: Arc<Record>) {
    let before = sandbox.show(record.clone());
    let newest = |record: &Record| record.unsent().last().map(|notice| notice.order);
    let is_news = (&record.phase, record.released) != (&before.phase, before.released)
        || newest(&record) > newest(&before);
    registry.changed.send_if_modified(|()| is_news && record.is_listed());
}
