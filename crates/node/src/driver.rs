//! The task that owns one sandbox. It feeds events to the lifecycle and carries out its effects,
//! and waits for none of them, so it can always take the next event.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use base::{Fault, lock};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture, join_all},
    stream::{self, BoxStream, FuturesUnordered},
};
use host::layout::Layout;
use model::sandbox::{Payload, Record};
use runtime::shim::Shim;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::{Duration, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    allocations::AllocationRequest,
    facilities::Host,
    lifecycle::{self, Answer, Cue, Effect, Event, Moment, NOTICES_PER_STEP, State},
    pool::Basis,
    registry::{RELEASE_TIME, Registry},
    sandbox::{Command, Handoff, Sandbox},
    writer::{self, Write, Writer},
};

/// What all drivers share.
pub struct Drivers {
    pub host: Arc<dyn Host>,
    pub registry: Arc<Registry>,
    /// Fires when the agent begins to stop.
    pub closing: CancellationToken,
    layout: Layout,
    boots: Arc<Semaphore>,
    notice_order: AtomicU64,
}

/// A sandbox that is to be booted.
pub struct Admitted {
    pub record: Record,
    pub handoff: Handoff,
    pub request: Option<Arc<AllocationRequest>>,
    pub basis: Option<Basis>,
    /// The pooled or ended sandboxes whose room it takes.
    pub displaced: Vec<Arc<Sandbox>>,
}

impl Drivers {
    pub fn new(
        host: Arc<dyn Host>,
        registry: Arc<Registry>,
        layout: Layout,
        concurrent_boots: usize,
    ) -> Arc<Self> {
        let (boots, closing) = (Arc::new(Semaphore::new(concurrent_boots)), CancellationToken::new());
        Arc::new(Self { host, registry, closing, layout, boots, notice_order: AtomicU64::new(0) })
    }

    fn now(&self) -> Moment {
        let (uptime, unix_ms) = self.host.now();
        Moment {
            uptime,
            unix_ms,
            notice_order: self.notice_order.fetch_add(NOTICES_PER_STEP, Ordering::SeqCst),
        }
    }

    /// Takes over the sandboxes of an earlier agent.
    pub fn adopt(self: &Arc<Self>, records: Vec<Record>) {
        let last = records.iter().flat_map(Record::unsent).map(|notice| notice.order + 1).max();
        self.notice_order.fetch_max(last.unwrap_or(0), Ordering::SeqCst);
        for record in records {
            let (state, effects) = lifecycle::adopt(record, self.now());
            let driver = Driver::new(self, &state, None);
            driver.sandbox.paused.store(driver.sandbox.shim.is_paused_by_a_user(), Ordering::SeqCst);
            self.registry.insert(driver.sandbox.clone());
            self.registry.changed.send_if_modified(|()| !state.record.unsent().is_empty());
            tokio::spawn(driver.run(state, effects));
        }
    }

    pub fn begin(
        self: &Arc<Self>,
        Admitted { record, handoff, request, basis, displaced }: Admitted,
    ) -> Arc<Sandbox> {
        let (state, effects) = lifecycle::begin(record, self.now());
        let mut driver = Driver::new(self, &state, basis);
        (driver.payload, driver.answer) = (handoff.payload, Some(handoff.answer));
        let sandbox = driver.sandbox.clone();
        *lock(&sandbox.request) = request;
        sandbox.unrecorded.send_replace(Some(sandbox.record()));
        self.registry.insert(sandbox.clone());
        tokio::spawn(async move {
            timeout(RELEASE_TIME, join_all(displaced.iter().map(|other| other.settled()))).await.ok();
            drop(displaced);
            driver.run(state, effects).await;
        });
        sandbox
    }
}

struct Driver {
    shared: Arc<Drivers>,
    sandbox: Arc<Sandbox>,
    commands: mpsc::Receiver<Command>,
    /// It is never stored, and is given up at the start.
    payload: Option<Payload>,
    answer: Option<oneshot::Sender<Answer>>,
    writer: Writer,
    under_way: FuturesUnordered<BoxFuture<'static, Option<Event>>>,
    awaited_turn: Option<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
    turn: Option<OwnedSemaphorePermit>,
    /// What comes of the latest contact with the shim.
    watch: BoxStream<'static, Event>,
}

impl Driver {
    fn new(shared: &Arc<Drivers>, state: &State, basis: Option<Basis>) -> Self {
        let shim = Shim(shared.layout.sandbox(&state.record.id));
        let (sandbox, commands) = Sandbox::new(state.record.clone(), shim, basis);
        sandbox.progress.send_replace(state.progress());
        let signals = [
            (&sandbox.abandoned, Event::Abandon),
            (&sandbox.dismissed, Event::Dismiss),
            (&shared.closing, Event::Close),
        ];
        let under_way =
            signals.map(|(signal, event)| signal.clone().cancelled_owned().map(|()| Some(event)).boxed());
        Self {
            writer: Writer::new(shared.host.clone(), shared.registry.clone(), sandbox.clone()),
            under_way: under_way.into_iter().collect(),
            shared: shared.clone(),
            sandbox,
            commands,
            payload: None,
            answer: None,
            awaited_turn: None,
            turn: None,
            watch: stream::pending().boxed(),
        }
    }

    async fn run(mut self, mut state: State, mut effects: Vec<Effect>) {
        let mut confirm = None;
        loop {
            self.follow(&state, effects);
            confirm.take().into_iter().for_each(|done| self.writer.push(Write::Confirm(done)));
            if state.is_forgotten() {
                return;
            }
            let event = match self.next(state.idle_limit()).await {
                Command::Tell(event) => Some(event),
                Command::Write(event, done) => {
                    confirm = Some(done);
                    event
                }
                Command::Claim(record, Handoff { payload, answer }) => {
                    (self.payload, self.answer) = (payload, Some(answer));
                    Some(Event::Claim(record))
                }
            };
            (state, effects) = match event {
                Some(event) => lifecycle::step(state, event, self.shared.now()),
                None => (state, Vec::new()),
            };
        }
    }

    /// Commands come first, so that a claim is seen before its caller's going.
    async fn next(&mut self, idle_limit: Option<Duration>) -> Command {
        loop {
            let idle = OptionFuture::from(idle_limit.map(|time| self.sandbox.visits.idle_for(time)));
            let awaited_turn = async { self.awaited_turn.as_mut()?.await };
            tokio::select! {
                biased;
                Some(command) = self.commands.recv() => return command,
                event = self.writer.next() => return Command::Tell(event),
                Some(outcome) = self.under_way.next() => {
                    let Some(event) = outcome else { continue };
                    return Command::Tell(event);
                }
                Some(turn) = awaited_turn => {
                    (self.awaited_turn, self.turn) = (None, Some(turn));
                    return Command::Tell(Event::Turn);
                }
                Some(event) = self.watch.next() => return Command::Tell(event),
                Some(()) = idle => return Command::Tell(Event::Idle),
            }
        }
    }

    fn follow(&mut self, state: &State, effects: Vec<Effect>) {
        let (registry, record) = (self.shared.registry.clone(), &state.record);
        if !state.needs_turn() {
            (self.awaited_turn, self.turn) = (None, None);
        }
        if !state.needs_watch() {
            self.watch = stream::pending().boxed();
        }
        self.sandbox.progress.send_replace(state.progress());
        if state.is_forgotten() {
            // An allocation that was never recorded may be asked for again.
            let spent = record.allocation().filter(|_| record.released);
            spent.inspect(|allocation| registry.allocations.spend(&allocation.id));
            registry.remove(&record.id);
            // For a claim that has crossed the sandbox's end.
            self.commands.close();
            self.sandbox.unrecorded.send_replace(None);
            if record.is_pooled() && record.released {
                registry.pool_shrank.send_replace(());
            }
        }
        let mut shared_record = None;
        for effect in effects {
            self.carry_out(effect, shared_record.get_or_insert_with(|| Arc::new(record.clone())).clone());
        }
    }

    fn carry_out(&mut self, effect: Effect, record: Arc<Record>) {
        let (host, request) = (self.shared.host.clone(), lock(&self.sandbox.request).clone());
        match effect {
            Effect::Enrol { record, is_new } => self.writer.push(Write::Enrol { record, is_new }),
            Effect::Store { verdict } => self.writer.push(Write::Store { record, verdict }),
            Effect::Forget => self.writer.push(Write::Forget(record)),
            Effect::WhenStored(cue) => self.writer.push(Write::Cue(cue)),
            Effect::After(pause, cue) => self.start(sleep(pause).map(move |()| Event::Cue(cue))),
            Effect::Answer(answer) => self.answer(answer, record),
            Effect::AwaitTurn => {
                self.awaited_turn = Some(self.shared.boots.clone().acquire_owned().map(Result::ok).boxed());
            }
            Effect::Boot => self.start(async move { Event::Booted(host.boot(record, request).await) }),
            Effect::Assign => self.start(async move { Event::Assigned(host.assign(record, request).await) }),
            Effect::Verify { processes, was_pooled } => {
                self.start(async move { Event::Verified(host.verify(record, processes, was_pooled).await) });
            }
            Effect::Start => {
                let payload = self.payload.take().ok_or_else(|| Fault::new("it has no workload", ""));
                // The time that it waited and booted for is not idle time.
                let visit = self.sandbox.visits.begin();
                let started = async move { host.start(record, payload?).await };
                self.start(started.map(|outcome| (Event::Started(outcome), visit).0));
            }
            Effect::Contact => self.watch = contact(host, self.sandbox.clone(), record),
            Effect::Audit { shim_pid } => {
                self.start(async move { Event::Audited(host.audit(record, shim_pid).await) })
            }
            Effect::Signal(signal) => {
                self.start(
                    async move { host.signal(record, signal).await.err().map(|_| Event::Cue(Cue::Kill)) },
                );
            }
            Effect::Kill => self.start(async move { host.kill(record).map(|()| None).await }),
            Effect::End { failure } => {
                self.payload = None;
                self.start(async move { Event::Ended(host.end(record, failure).await) });
            }
            Effect::Release { verdict } => {
                let record = writer::with_verdict(&record, verdict);
                self.start(async move { Event::Released(host.release(record).await) });
            }
            Effect::Discard => {
                self.payload = None;
                self.start(async move { Event::Released(host.discard(record).map(Ok).await) });
            }
            Effect::Tell(news) => self.shared.registry.counters.note(&record, &news),
        }
    }

    fn start(&mut self, work: impl Future<Output = impl Into<Option<Event>>> + Send + 'static) {
        self.under_way.push(Box::pin(async move { work.await.into() }));
    }

    fn answer(&mut self, answer: Answer, record: Arc<Record>) {
        let (registry, has_notices) = (&self.shared.registry, !record.unsent().is_empty());
        if answer != Answer::Recorded {
            *lock(&self.sandbox.request) = None;
        } else if self.sandbox.show(record.clone()).is_pooled() && !record.is_pooled() {
            registry.counters.warm_starts.inc();
            registry.pool_shrank.send_replace(());
        }
        self.sandbox.unrecorded.send_replace(None);
        registry.changed.send_if_modified(|()| has_notices);
        self.answer.take().map(|caller| caller.send(answer));
    }
}

/// Asks the shim, and if it answers, passes on its news of output until the connection ends.
fn contact(host: Arc<dyn Host>, sandbox: Arc<Sandbox>, record: Arc<Record>) -> BoxStream<'static, Event> {
    let asked = async move {
        let (contact, watch) = host.contact(record).await;
        let watched = watch.map(|watch| async move {
            sandbox.features.send_replace(Some(watch.features));
            // Once for whatever came while nobody was watching.
            let news = stream::once(async {}).chain(watch.output);
            news.map(|()| sandbox.activity.send_replace(())).count().await;
            Event::WatchEnded
        });
        stream::once(async move { Event::Contacted(contact) })
            .chain(stream::iter(watched).then(|watched| watched))
    };
    asked.flatten_stream().fuse().boxed()
}
