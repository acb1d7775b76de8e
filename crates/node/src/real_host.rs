//! [`Host`] on this machine. Each kind of work has threads of its own, so none waits behind another.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use base::{Fault, Lane, blocking, channel::adopt_socket, lock, random};
use futures_util::StreamExt;
use host::{cgroup, clock, facts, process, shortage};
use model::{
    capability::{Platform, admission::Refusal, audit_schedule::Doubt},
    sandbox::{Ending, Kind, Payload, Processes, Record, lease::Lease},
};
use runtime::{Machine, shim::Presence};
use tokio_util::io::ReaderStream;

use crate::{
    allocations::AllocationRequest,
    archive::Archive,
    facilities::{Facts, Host, Watch},
    image_cache::ImageCache,
    lifecycle::{Audit, Contact},
    probe::SharedLedger,
    results,
};

/// In seconds. Longer than it takes to replace an egressd that hangs, and short enough to stop within 10 s.
const CHECK_TIME: u32 = 7;

/// What a user's request needs before it is admitted and recorded.
pub(crate) static REQUESTS: Lane = Lane::new(4);
/// Making room may take seconds.
static COLLECTIONS: Lane = Lane::new(1);
/// The database takes one write at a time, and an allocation's copy waits for the disk beside it.
static WRITES: Lane = Lane::new(8);
/// Enough that a few checks which hang hold up no other.
static AUDITS: Lane = Lane::new(64);
/// Each is over within about a second, whatever the shim does.
static KILLS: Lane = Lane::new(32);
static ENDINGS: Lane = Lane::new(8);
/// No client waits for these, so they must not hold up an ending, for which one does.
static RELEASES: Lane = Lane::new(8);
/// Each may copy a whole root.
static RESULTS: Lane = Lane::new(4);

pub struct RealHost {
    pub machine: Arc<Machine>,
    pub archive: Archive,
    ledger: Arc<SharedLedger>,
    images: Arc<ImageCache>,
    /// gVisor's process for each watched sandbox. With it, a kill needs no new descriptor.
    held: Arc<Mutex<HashMap<String, Arc<process::Watch>>>>,
}

fn fault(error: anyhow::Error) -> Fault {
    Fault::from_error(&error, "")
}

fn lease(request: Option<&AllocationRequest>) -> Lease {
    request.map(|request| *lock(&request.lease)).unwrap_or_default()
}

fn measure(machine: &Machine, archive: &Archive, ledger: &SharedLedger) -> Result<Result<Facts, Refusal>> {
    if let Err(fault) = shortage::check() {
        return Ok(Err(Refusal::Strained(fault)));
    }
    let snapshot = ledger.refresh(machine);
    let lacking = |name: &str, fault| Refusal::lacking(name.into(), "every sandbox", &fault);
    let obstacle = (machine.runtime.peek().err().map(|fault| lacking("runsc", fault)))
        .or_else(|| archive.check().err().map(|fault| lacking("a usable state_dir", fault)));
    let missing = ["cpu", "pids"].into_iter().filter(|name| !machine.has_controller(name));
    let budget = match (machine.budget(), &obstacle) {
        (Err(_), Some(obstacle)) => return Ok(Err(obstacle.clone())),
        (budget, _) => budget?,
    };
    Ok(Ok(Facts {
        snapshot,
        budget,
        obstacle,
        missing_controllers: missing.map(|name| (name, cgroup::why_missing(name))).collect(),
        knows_suid: machine.runtime.peek().is_ok_and(|runsc| runsc.knows_suid),
        link: machine.network.link_settings(),
        boot_id: facts::boot_id()?,
    }))
}

impl RealHost {
    pub fn new(
        machine: Arc<Machine>,
        archive: Archive,
        ledger: Arc<SharedLedger>,
        images: Arc<ImageCache>,
    ) -> Self {
        Self { machine, archive, ledger, images, held: Arc::default() }
    }

    /// Returns whether there was anything to kill.
    async fn kill_now(&self, record: &Record) -> bool {
        let (shim, held) = (self.machine.shim(&record.id), lock(&self.held).get(&record.id).cloned());
        KILLS.run(move || shim.kill(held.as_deref())).await
    }

    /// The agent's own sandboxes are few, and wait for no lane.
    async fn unless_own<T: Send + 'static>(
        is_own: bool,
        lane: &Lane,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if is_own { blocking(work).await } else { lane.run(work).await }
    }
}

/// The steps of a start have no lane, since the turns to boot and the pool's size bound them.
#[async_trait::async_trait]
impl Host for RealHost {
    fn now(&self) -> (Duration, u64) {
        (clock::uptime(), clock::unix_millis())
    }

    fn new_id(&self) -> String {
        random::id()
    }

    async fn facts(&self, is_urgent: bool) -> Result<Result<Facts, Refusal>> {
        let (machine, archive, ledger) = (self.machine.clone(), self.archive.clone(), self.ledger.clone());
        Self::unless_own(is_urgent, &REQUESTS, move || measure(&machine, &archive, &ledger)).await
    }

    async fn make_room(&self, bytes: u64) {
        let images = self.images.clone();
        COLLECTIONS.run(move || images.make_room(bytes)).await;
    }

    async fn enrol(&self, mut record: Record, is_new: bool) -> Result<Record, Fault> {
        let (machine, archive, is_own) = (self.machine.clone(), self.archive.clone(), !record.is_listed());
        let enrol = move || {
            is_new.then(|| machine.place(&mut record)).transpose()?;
            archive.begin(&record).inspect_err(|_| _ = is_new.then(|| machine.discard(&record)))?;
            Ok(record)
        };
        Self::unless_own(is_own, &REQUESTS, enrol).await.map_err(fault)
    }

    async fn store(&self, record: Arc<Record>) -> Result<(), Fault> {
        let archive = self.archive.clone();
        WRITES.run(move || archive.put(&record)).await.map_err(fault)
    }

    async fn forget(&self, record: Arc<Record>) -> Result<(), Fault> {
        let archive = self.archive.clone();
        WRITES.run(move || archive.forget(&record.id)).await.map_err(fault)
    }

    async fn boot(
        &self,
        record: Arc<Record>,
        request: Option<Arc<AllocationRequest>>,
    ) -> Result<Processes, Fault> {
        let machine = self.machine.clone();
        blocking(move || machine.boot(&record, &|| lease(request.as_deref()))).await.map_err(fault)
    }

    async fn assign(
        &self,
        record: Arc<Record>,
        request: Option<Arc<AllocationRequest>>,
    ) -> Result<(), Fault> {
        let machine = self.machine.clone();
        blocking(move || machine.assign(&record, &|| lease(request.as_deref()))).await.map_err(fault)
    }

    async fn verify(&self, record: Arc<Record>, processes: Processes, was_pooled: bool) -> Result<(), Fault> {
        let machine = self.machine.clone();
        let verified = blocking(move || machine.verify(&record, processes, was_pooled)).await;
        verified.context("its limits could not be verified").map_err(fault)
    }

    async fn start(&self, record: Arc<Record>, payload: Payload) -> Result<(), Fault> {
        let machine = self.machine.clone();
        blocking(move || machine.start(&record, payload)).await.map_err(fault)
    }

    async fn contact(&self, record: Arc<Record>) -> (Contact, Option<Watch>) {
        let shim = self.machine.shim(&record.id);
        let (status, socket, gvisor) = match blocking(move || shim.contact()).await {
            Presence::Answered { status, socket, gvisor } => (status, socket, gvisor),
            Presence::Silent { pid } => return (Contact::Unanswered { shim_pid: pid }, None),
            Presence::Gone => return (Contact::Gone, None),
        };
        lock(&self.held).extend(gvisor.map(|gvisor| (record.id.clone(), Arc::new(gvisor))));
        let Ok(socket) = adopt_socket(socket) else {
            return (Contact::Unanswered { shim_pid: Some(status.shim_pid) }, None);
        };
        let output = ReaderStream::with_capacity(socket, 256).map(drop).boxed();
        let contact = Contact::Answered { shim_pid: status.shim_pid, has_started: status.started };
        (contact, Some(Watch { features: status.features, output }))
    }

    async fn audit(&self, record: Arc<Record>, shim_pid: Option<i32>) -> Audit {
        let degraded = self.ledger.bridge_trouble().filter(|_| record.port.is_some());
        let (machine, under_way) = (self.machine.clone(), Arc::new(Mutex::new(None::<Platform>)));
        let progress = under_way.clone();
        let check = AUDITS.run(move || machine.audit(&record, shim_pid, |now| *lock(&progress) = Some(now)));
        // Counted in ticks, and only once it has begun: the time for which the agent was stopped,
        // starved or short of a thread is not the check's.
        let overdue = async {
            let mut ticks = 0;
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let Some(capability) = *lock(&under_way) else { continue };
                ticks += 1;
                if ticks >= CHECK_TIME {
                    return Doubt::Lost(
                        capability,
                        format!("its check did not finish within {CHECK_TIME} s"),
                    );
                }
            }
        };
        let check = tokio::select! {
            biased;
            check = check => check,
            doubt = overdue => Err(doubt),
        };
        Audit { check, degraded }
    }

    async fn signal(&self, record: Arc<Record>, signal: i32) -> Result<(), Fault> {
        let (machine, shim) = (self.machine.clone(), self.machine.shim(&record.id));
        let signal = move || {
            // It could not heed the signal, and would wait out its grace period.
            if shim.is_paused_by_a_user() {
                machine.hold_still(&record.id)?.leave(false)?;
            }
            shim.signal(signal)
        };
        blocking(signal).await.map_err(fault)
    }

    async fn kill(&self, record: Arc<Record>) {
        self.kill_now(&record).await;
    }

    async fn end(&self, record: Arc<Record>, failure: Option<Fault>) -> Result<Ending, Fault> {
        let was_killed = self.kill_now(&record).await;
        let (machine, held, is_own) =
            (self.machine.clone(), self.held.clone(), record.kind == Kind::SelfTest);
        let (ended, images) = (record.clone(), self.images.clone());
        let end = move || {
            machine.end(&record, failure, was_killed).inspect(|_| drop(lock(&held).remove(&record.id)))
        };
        let ending = Self::unless_own(is_own, &ENDINGS, end).await?;
        if !results::are_wanted(&ended) {
            return Ok(ending);
        }
        Ok(RESULTS.run(move || results::add(ending, &ended, &images)).await)
    }

    async fn release(&self, record: Arc<Record>) -> Result<(), Fault> {
        let (machine, is_own) = (self.machine.clone(), record.kind == Kind::SelfTest);
        let mend = "remove that cause, and then run `sudo holdfast check --repair`";
        let released = Self::unless_own(is_own, &RELEASES, move || machine.release(&record)).await;
        released.map_err(|error| Fault::from_error(&error, mend))
    }

    async fn discard(&self, record: Arc<Record>) {
        let machine = self.machine.clone();
        ENDINGS.run(move || machine.discard(&record)).await;
    }
}
