//! The handle on one sandbox: what its driver has shown, and the way to tell it something.

use std::{
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base::{Fault, Lane, lock};
use host::clock;
use model::sandbox::{EndReason, Payload, Phase, Record, outbox::Notice};
use runtime::{
    output,
    output_pin::Pin,
    shim::{Features, Shim},
};
use tokio::{
    sync::{RwLock, Semaphore, mpsc, oneshot, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    allocations::AllocationRequest,
    lifecycle::{Amendment, Answer, Event, Progress},
    pool::Basis,
    standby::Standby,
    visits::Visits,
};

/// In one sandbox at once. Each is a process there, and holds a few buffers here.
pub(crate) const MAX_SESSIONS: usize = 256;
/// Users' calls of its shim at once. One that hangs then holds only this many threads.
const MAX_SHIM_CALLS: usize = 4;
/// The driver takes each command at once, so this is seldom reached, and further senders only wait.
const MAX_COMMANDS: usize = 16;
/// Covers a boot that has to time out, and the clean-up after it.
const KILL_TIME: Duration = Duration::from_secs(90);
/// For a workload that is being started to be on record as running.
const LAUNCH_TIME: Duration = Duration::from_secs(3);

/// What a driver is given with the request that its sandbox is admitted for.
pub(crate) struct Handoff {
    /// Absent for the warm pool.
    pub payload: Option<Payload>,
    pub answer: oneshot::Sender<Answer>,
}

pub(crate) enum Command {
    Tell(Event),
    /// Answered once the writes that the event causes, and all before them, have been made.
    Write(Option<Event>, oneshot::Sender<Result<(), Fault>>),
    Claim(Box<Record>, Handoff),
}

pub struct Sandbox {
    record: watch::Sender<Arc<Record>>,
    /// What it was admitted as, until that record has been written or has failed to be.
    pub(crate) unrecorded: watch::Sender<Option<Arc<Record>>>,
    pub(crate) progress: watch::Sender<Progress>,
    /// Fires on new output, and on each change of the record.
    pub(crate) activity: watch::Sender<()>,
    pub(crate) commands: mpsc::Sender<Command>,
    pub(crate) abandoned: CancellationToken,
    pub(crate) dismissed: CancellationToken,
    /// What it was made under, if that was for the warm pool.
    pub(crate) basis: Option<Basis>,
    /// The request that this agent made it for, if it is an allocation.
    pub(crate) request: Mutex<Option<Arc<AllocationRequest>>>,
    pub(crate) shim: Shim,
    /// Absent until its shim has answered this agent.
    pub(crate) features: watch::Sender<Option<Features>>,
    pub(crate) shim_calls: Lane,
    /// Held while the shim is told of a renewal.
    pub(crate) renewing: Arc<tokio::sync::Mutex<()>>,
    /// Held while its time limits are changed.
    pub(crate) extending: tokio::sync::Mutex<()>,
    /// Held until a change of its policy is in force.
    pub(crate) changing_policy: Arc<tokio::sync::Mutex<()>>,
    /// Held through a snapshot, and while it is paused or unpaused.
    pub(crate) holding_still: Arc<tokio::sync::Mutex<()>>,
    /// By a user.
    pub(crate) paused: AtomicBool,
    /// Each session holds it for reading until the helper has closed its sockets, and a checkpoint for writing.
    pub(crate) gate: Arc<RwLock<()>>,
    pub visits: Visits,
    pub(crate) sessions: Arc<Semaphore>,
    pub(crate) standby: Standby,
    /// When the record was last seen to change, on the boot clock, and how old it was by then.
    updated: Mutex<(Duration, Duration)>,
}

impl Sandbox {
    pub(crate) fn new(
        record: Record,
        shim: Shim,
        basis: Option<Basis>,
    ) -> (Arc<Self>, mpsc::Receiver<Command>) {
        let age = Duration::from_millis(clock::unix_millis().saturating_sub(record.updated_ms));
        let (commands, received) = mpsc::channel(MAX_COMMANDS);
        let sandbox = Self {
            record: watch::Sender::new(Arc::new(record)),
            unrecorded: watch::Sender::new(None),
            progress: watch::Sender::new(Progress::Starting),
            activity: watch::Sender::new(()),
            commands,
            abandoned: CancellationToken::new(),
            dismissed: CancellationToken::new(),
            basis,
            request: Mutex::default(),
            shim,
            features: watch::Sender::new(None),
            shim_calls: Lane::new(MAX_SHIM_CALLS),
            renewing: Arc::default(),
            extending: Default::default(),
            changing_policy: Arc::default(),
            holding_still: Arc::default(),
            paused: AtomicBool::new(false),
            gate: Arc::default(),
            visits: Visits::new(),
            sessions: Arc::new(Semaphore::new(MAX_SESSIONS)),
            standby: Standby::default(),
            updated: Mutex::new((clock::uptime(), age)),
        };
        (Arc::new(sandbox), received)
    }

    pub fn record(&self) -> Arc<Record> {
        self.record.borrow().clone()
    }

    /// Returns the record that it replaces.
    pub(crate) fn show(&self, record: Arc<Record>) -> Arc<Record> {
        let before = self.record();
        if (before.updated_ms, &before.phase) != (record.updated_ms, &record.phase) {
            *lock(&self.updated) = (clock::uptime(), Duration::ZERO);
        }
        self.record.send_replace(record);
        self.activity.send_replace(());
        before
    }

    /// The record that the node's capacity is charged by.
    pub(crate) fn charged(&self) -> Arc<Record> {
        let unrecorded = self.unrecorded.borrow().clone();
        unrecorded.unwrap_or_else(|| self.record())
    }

    /// Whether it is a user's, and on record.
    pub(crate) fn is_listed(&self) -> bool {
        let is_recorded = self.unrecorded.borrow().is_none();
        is_recorded && self.record.borrow().is_listed() && !self.is_abandoned()
    }

    /// One that could not be cleaned up is shown again.
    fn is_abandoned(&self) -> bool {
        self.abandoned.is_cancelled() && self.record().ending().is_some() && self.stuck().is_none()
    }

    /// Whether its end has been told, and its room is about to be free.
    pub fn is_releasing(&self) -> bool {
        let record = self.record();
        record.ending().is_some() && !record.released && self.stuck().is_none()
    }

    /// Whether it is in the warm pool and could be claimed now.
    pub(crate) fn is_ready_in_pool(&self) -> bool {
        let is_unclaimed = self.unrecorded.borrow().is_none();
        is_unclaimed && *self.progress.borrow() == Progress::Pooled && !self.dismissed.is_cancelled()
    }

    /// Why it has ended and could not be cleaned up.
    pub fn stuck(&self) -> Option<Fault> {
        if let Progress::Stuck(fault) = &*self.progress.borrow() { Some(fault.clone()) } else { None }
    }

    /// A step of the wall clock does not change this.
    pub fn since_update(&self) -> Duration {
        let (seen, age) = *lock(&self.updated);
        clock::uptime().saturating_sub(seen) + age
    }

    pub fn watch_record(&self) -> watch::Receiver<Arc<Record>> {
        self.record.subscribe()
    }

    pub fn watch_activity(&self) -> watch::Receiver<()> {
        self.activity.subscribe()
    }

    /// Blocks.
    pub fn read_output(&self, cursor: u64) -> std::io::Result<Vec<output::Chunk>> {
        output::read(&self.shim.output_dir(), cursor)
    }

    /// Holds all output from `cursor` on. `None` if no more will come. Blocks.
    pub fn pin_output(&self, cursor: u64) -> std::io::Result<Option<Pin>> {
        if self.record().ending().is_some() {
            return Ok(None);
        }
        let pin = Pin::open(&self.shim.0)?;
        pin.hold_from(cursor).map(|()| Some(pin))
    }

    /// Waits until the record that it was admitted with has been written, or has failed to be.
    pub(crate) async fn recorded(&self) {
        self.unrecorded.subscribe().wait_for(Option::is_none).await.ok();
    }

    /// Waits until it runs, or has ended.
    pub async fn started(&self) -> Arc<Record> {
        self.watch_record().wait_for(|record| record.phase != Phase::Starting).await.ok();
        self.record()
    }

    pub async fn ended(&self) -> Arc<Record> {
        self.watch_record().wait_for(|record| record.ending().is_some()).await.ok();
        self.record()
    }

    /// Waits until it is either running undisturbed or over, and its record says so.
    pub(crate) async fn settled(&self) {
        let is_settled = |progress: &Progress| {
            matches!(progress, Progress::Running | Progress::Stuck(_) | Progress::Released)
        };
        self.progress.subscribe().wait_for(is_settled).await.ok();
        self.write(None).await.ok();
    }

    /// It does nothing to a sandbox that has been forgotten.
    pub(crate) async fn tell(&self, event: Event) {
        self.commands.send(Command::Tell(event)).await.ok();
    }

    pub(crate) async fn write(&self, event: Option<Event>) -> Result<(), Fault> {
        let (done, outcome) = oneshot::channel();
        self.commands.send(Command::Write(event, done)).await.ok();
        outcome.await.unwrap_or(Ok(()))
    }

    /// Drops the record and the output of a sandbox that has been released.
    pub async fn forget(&self) -> Result<(), Fault> {
        self.write(Some(Event::Forget)).await
    }

    /// Takes a notice that has been delivered or given up out of the outbox.
    pub async fn settle(&self, notice: Notice, was_delivered: bool) {
        self.write(Some(Event::Amend(Amendment::Settle { notice, was_delivered }))).await.ok();
    }

    pub async fn signal(&self, signal: i32) -> Result<()> {
        // The workload starts a moment before its record says so.
        if matches!(*self.progress.borrow(), Progress::Launching | Progress::Running) {
            timeout(LAUNCH_TIME, self.started()).await.ok();
        }
        ensure!(self.record().phase == Phase::Active, "the sandbox is not running");
        let shim = self.shim.clone();
        self.shim_calls.run(move || shim.signal(signal)).await
    }

    /// The image's stop signal or SIGTERM, then a kill after `grace`. It runs to its end even if the caller goes away.
    pub async fn end(&self, grace: Duration, reason: EndReason) -> Result<Arc<Record>> {
        self.tell(Event::Stop { grace, reason }).await;
        timeout(grace + KILL_TIME, self.ended())
            .await
            .context("the sandbox has not ended yet; the agent keeps trying")
    }

    /// The same, and waits for the clean-up too.
    pub async fn stop(&self, grace: Duration, reason: EndReason) -> Result<Arc<Record>> {
        self.end(grace, reason).await?;
        timeout(KILL_TIME, self.settled()).await.ok();
        Ok(self.record())
    }

    /// For one that has ended: it is unlisted at once, and forgotten when it has been cleaned up.
    pub fn abandon(&self) {
        self.abandoned.cancel();
    }
}
