//! Taking new work in, or refusing it: one task behind a bounded queue.
//!
//! A caller takes a place in the queue, measures what its request is judged by, and only then
//! hands it in. The task therefore holds nothing across a program, a disk or the network.

mod decision;
mod order;
mod room;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
pub use decision::Placed;
use decision::{Decider, Decision};
use futures_util::future::select_all;
use model::{
    capability::admission::{Refusal, Room},
    config::Config,
    confinement::Confinement,
    sandbox::{EndReason, Kind, Payload, Record, Spec},
};
pub use order::{CreateError, Order};
use room::Shortfall;
pub use room::room;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use crate::{
    allocations::AllocationRequest,
    driver::Drivers,
    facilities::Facts,
    lifecycle::{Amendment, Answer, Event},
    registry::RELEASE_TIME,
    sandbox::Sandbox,
};

/// The queue has at least this many places, and one for each sandbox that the node could hold.
const MIN_QUEUE: usize = 256;
/// For the agent's own messages, whose senders wait if it is full.
const URGENT_QUEUE: usize = 64;

struct Request {
    order: Arc<Order>,
    payload: Option<Payload>,
    facts: Facts,
    decision: oneshot::Sender<Result<Decision, CreateError>>,
}

enum Message {
    Admit(Box<Request>),
    /// Is answered when every decision that was under way has been made.
    Barrier(oneshot::Sender<()>),
    /// The one with this id, or all of them.
    DismissPool(Option<String>),
}

/// A place in the queue, which is given back if this is dropped.
pub struct QueuePlace(mpsc::OwnedPermit<Message>);

#[derive(Clone)]
pub struct Admission {
    decider: Arc<Decider>,
    queue: mpsc::Sender<Message>,
    urgent: mpsc::Sender<Message>,
}

async fn serve(
    decider: Arc<Decider>,
    mut queue: mpsc::Receiver<Message>,
    mut urgent: mpsc::Receiver<Message>,
) {
    loop {
        let message = tokio::select! {
            biased;
            Some(message) = urgent.recv() => message,
            Some(message) = queue.recv() => message,
            else => return,
        };
        match message {
            Message::Admit(request) if request.decision.is_closed() => {}
            Message::Admit(request) => {
                let Request { order, payload, facts, decision } = *request;
                decision.send(decider.decide(&order, payload, &facts)).ok();
            }
            Message::Barrier(done) => _ = done.send(()),
            Message::DismissPool(pool) => decider.dismiss_pool(pool.as_deref()),
        }
    }
}

impl Admission {
    pub(crate) fn start(config: Arc<Config>, drivers: Arc<Drivers>, is_draining: bool) -> Self {
        let (queue, queued) = mpsc::channel(MIN_QUEUE.max(config.capacity.max_sandboxes));
        let (urgent, urgently) = mpsc::channel(URGENT_QUEUE);
        let decider = Arc::new(Decider { config, drivers, is_draining: is_draining.into() });
        tokio::spawn(serve(decider.clone(), queued, urgently));
        Self { decider, queue, urgent }
    }

    /// Counts a refusal of a user's request.
    fn refuse(&self, refusal: Refusal) -> CreateError {
        self.decider.drivers.registry.counters.refusals.get_or_create(&[("reason", (&refusal).into())]).inc();
        refusal.into()
    }

    /// Fails at once if the queue is full.
    pub fn take_place(&self) -> Result<QueuePlace, CreateError> {
        if self.is_closed() {
            return Err(CreateError::Closed);
        }
        let place = self.queue.clone().try_reserve_owned();
        place.map(QueuePlace).map_err(|_| self.refuse(Refusal::QueueFull(self.queue.max_capacity())))
    }

    /// Whether `spec` would be admitted now. Changes nothing, unless unused images are in its way.
    pub async fn check(
        &self,
        _: QueuePlace,
        spec: &Spec,
        client: Option<&Confinement>,
    ) -> Result<(), CreateError> {
        self.decider.check_owner(spec, client.map(|one| &one.owner), client.map(|one| &one.quota), &[])?;
        let host = &self.decider.drivers.host;
        let judge = async || -> Result<Result<Room, Shortfall>> {
            let facts = host.facts(false).await?.map_err(Shortfall::from);
            let releasing = self.decider.drivers.registry.releasing();
            Ok(facts.and_then(|facts| self.decider.judge_after(&releasing, spec, None, &facts)))
        };
        let mut judged = judge().await?;
        if judged.as_ref().is_err_and(|shortfall| shortfall.is_only_disk) {
            host.make_room(spec.charge.ephemeral_storage_bytes).await;
            judged = judge().await?;
        }
        judged.map(drop).map_err(|shortfall| self.refuse(shortfall.refusal))
    }

    /// Admits and records a user's sandbox, which then starts in the background.
    pub async fn create(&self, place: QueuePlace, order: Order) -> Result<Placed, CreateError> {
        self.submit(Some(place), order).await.map_err(|error| match error {
            CreateError::Refused(refusal) => self.refuse(refusal),
            other => other,
        })
    }

    /// The same for a self-test or the warm pool, which wait behind no user's request.
    pub(crate) async fn create_own(&self, spec: Spec, kind: Kind) -> Result<Arc<Sandbox>, CreateError> {
        self.submit(None, Order::new(spec, kind)).await.map(Placed::keep)
    }

    async fn submit(&self, mut place: Option<QueuePlace>, mut order: Order) -> Result<Placed, CreateError> {
        let (host, is_own) = (&self.decider.drivers.host, place.is_none());
        let handover = std::mem::take(&mut order.handover);
        order.spec.request.has_secret_env |= !handover.secret_env.is_empty();
        let image = order.environment().map(|environment| &environment.image);
        let has_workload = !matches!(order.kind, Kind::Pool(_));
        let payload = has_workload.then(|| order.spec.payload(image, handover)).transpose();
        let (payload, order) = (payload.map_err(CreateError::Invalid)?, Arc::new(order));
        let (mut may_make_room, patience) = (!is_own, Instant::now() + RELEASE_TIME);
        // Each further round follows a sandbox's end, another request's, or the one making of room.
        loop {
            let queue = if is_own { &self.urgent } else { &self.queue };
            let place = match place.take() {
                Some(QueuePlace(place)) => place,
                None => queue.clone().reserve_owned().await.map_err(|_| CreateError::Closed)?,
            };
            let (facts, (decision, decided)) = (host.facts(is_own).await??, oneshot::channel());
            let (order, payload) = (order.clone(), payload.clone());
            let wanted_bytes = order.spec.charge.ephemeral_storage_bytes;
            place.send(Message::Admit(Box::new(Request { order, payload, facts, decision })));
            match decided.await.map_err(|_| CreateError::Closed)?? {
                Decision::Admitted(placed, answer) => match answer.await {
                    Ok(Answer::Recorded) => return Ok(placed),
                    Ok(Answer::Failed(fault)) => return Err(CreateError::Host(fault.into())),
                    Ok(Answer::Declined) | Err(_) => {}
                },
                Decision::Repeated(sandbox) => {
                    if let Some(sandbox) = self.once_recorded(sandbox).await {
                        return Ok(Placed::unguarded(sandbox));
                    }
                }
                Decision::Short(shortfall) if shortfall.is_only_disk && may_make_room => {
                    may_make_room = false;
                    host.make_room(wanted_bytes).await;
                }
                Decision::Early(_, releasing) if Instant::now() < patience => {
                    let released = select_all(releasing.iter().map(|sandbox| Box::pin(sandbox.settled())));
                    timeout_at(patience, released).await.ok();
                }
                Decision::Early(refusal, _) => return Err(refusal),
                Decision::Short(shortfall) => return Err(shortfall.refusal.into()),
            }
        }
    }

    /// `None` if the allocation that it was admitted for did not get it after all.
    async fn once_recorded(&self, sandbox: Arc<Sandbox>) -> Option<Arc<Sandbox>> {
        sandbox.recorded().await;
        let record = sandbox.record();
        (record.allocation().is_some() && self.decider.drivers.registry.contains(&record.id))
            .then_some(sandbox)
    }

    /// The sandbox that an earlier request made, if `request` repeats that one.
    pub async fn repeated(&self, request: &AllocationRequest) -> Result<Option<Arc<Sandbox>>, CreateError> {
        let Some(sandbox) = self.decider.repeated(request)? else { return Ok(None) };
        Ok(self.once_recorded(sandbox).await)
    }

    async fn barrier(&self) {
        let (done, passed) = oneshot::channel();
        self.urgent.send(Message::Barrier(done)).await.ok();
        passed.await.ok();
    }

    /// Returns once nothing of it is left but its record and its output.
    pub async fn delete_allocation(
        &self,
        id: &str,
        grace: Duration,
        output_expires_ms: Option<u64>,
    ) -> Result<()> {
        let registry = &self.decider.drivers.registry;
        registry.allocations.spend(id);
        self.barrier().await;
        let Some(sandbox) = registry.admitted_for(id) else { return Ok(()) };
        let Some(sandbox) = self.once_recorded(sandbox).await else { return Ok(()) };
        ensure!(
            sandbox.stop(grace, EndReason::DeletedByControlPlane).await?.released,
            "it has stopped, but is not cleaned up yet; ask again"
        );
        sandbox.write(Some(Event::Amend(Amendment::Delete { output_expires_ms }))).await.ok();
        Ok(())
    }

    pub(crate) async fn dismiss_pool(&self, pool: Option<&str>) {
        self.urgent.send(Message::DismissPool(pool.map(String::from))).await.ok();
    }

    pub fn is_draining(&self) -> bool {
        self.decider.is_draining.load(Ordering::SeqCst)
    }

    /// No sandbox is admitted after this has returned with `is_draining`.
    pub(crate) async fn set_draining(&self, is_draining: bool) {
        if self.decider.is_draining.swap(is_draining, Ordering::SeqCst) != is_draining {
            tracing::info!(
                "{}",
                if is_draining { "draining: no new sandbox is admitted" } else { "taking work again" }
            );
            self.decider.drivers.registry.changed.send_replace(());
        }
        self.barrier().await;
    }

    pub fn is_closed(&self) -> bool {
        self.decider.drivers.closing.is_cancelled()
    }

    /// Admits nothing more, gives up the starts that cannot finish at once, and waits for the clean-ups.
    pub(crate) async fn close(&self) {
        /// If any sandbox goes on, the next agent is needed anyway, and can finish what is left.
        const HASTY: Duration = Duration::from_millis(3500);
        /// Otherwise the host is to be left as it was found.
        const THOROUGH: Duration = Duration::from_secs(60);
        self.decider.drivers.closing.cancel();
        self.barrier().await;
        let sandboxes = self.decider.drivers.registry.all();
        let goes_on = |record: &Record| record.is_listed() && record.is_running();
        let patience =
            if sandboxes.iter().any(|sandbox| goes_on(&sandbox.record())) { HASTY } else { THOROUGH };
        let settled = futures_util::future::join_all(sandboxes.iter().map(|sandbox| sandbox.settled()));
        tokio::time::timeout(patience, settled).await.ok();
    }
}
