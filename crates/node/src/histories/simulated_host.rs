//! [`Host`] on the simulated machine. Any step may be slow or fail, and an agent may die on either side of it.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, UNIX_EPOCH},
};

use base::{Fault, lock};
use futures_util::{StreamExt, stream};
use model::{
    capability::{
        Finding, Identity, Ledger, Now, Platform, RuntimeIdentity, Snapshot,
        admission::{Refusal, Resources},
        audit_schedule::Doubt,
    },
    sandbox::{Ending, Exit, Payload, Processes, Record},
};
use runtime::{Budget, shim::Features};
use tokio::time::sleep;

use super::world::{Planted, Remains, World};
use crate::{
    allocations::AllocationRequest,
    facilities::{Facts, Host, Watch},
    lifecycle::{Audit, Contact},
};

/// As long as the real host waits for a shim that it can do without.
const BRIEF_TIME: Duration = Duration::from_secs(1);

pub struct SimulatedHost {
    pub world: Arc<Mutex<World>>,
    snapshot: Snapshot,
}

fn failure() -> Fault {
    Fault::new("it failed", "")
}

impl SimulatedHost {
    /// One that has proven everything.
    pub fn new(world: Arc<Mutex<World>>) -> Self {
        let runtime = RuntimeIdentity { binary_digest: String::new(), config_digest: String::new() };
        let identity = Identity { boot_id: String::new(), mount: String::new(), runtime };
        let mut ledger = Ledger::new(identity.clone(), [], Duration::ZERO);
        for platform in Platform::ALL {
            ledger.record(&platform.into(), Finding::Proven(String::new()), &identity, Duration::ZERO);
        }
        Self { world, snapshot: ledger.snapshot(Now { wall: UNIX_EPOCH, uptime: Duration::ZERO }) }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.world)
    }

    fn is_planted(&self, mistake: Planted) -> bool {
        self.world().planted == Some(mistake)
    }

    async fn pause(&self) {
        let most = if self.world().one_in(40) { 8000 } else { 60 };
        let time = self.world().up_to(most);
        sleep(time).await;
    }

    /// Takes its time, and fails now and then. `work` is told whether it is to.
    async fn step<T>(&self, id: &str, work: impl FnOnce(&mut Remains, bool) -> T) -> Result<T, Fault> {
        self.pause().await;
        let outcome = {
            let mut world = self.world();
            let fails = world.is_strained() || world.one_in(15);
            Some(work(world.sandbox(id), fails)).filter(|_| !fails)
        };
        self.pause().await;
        outcome.ok_or_else(failure)
    }

    /// Waits for as long as the real host would, and returns whether the shim has answered.
    async fn ask_shim(&self, id: &str) -> bool {
        let (now, is_strained) = (self.now().0, self.world().is_strained());
        let is_stalled = now < self.world().sandbox(id).shim_stalled_until;
        sleep(if is_stalled { BRIEF_TIME } else { Duration::from_millis(2) }).await;
        !is_stalled && !is_strained
    }
}

#[async_trait::async_trait]
impl Host for SimulatedHost {
    fn now(&self) -> (Duration, u64) {
        let now = self.world().now();
        (now, now.as_millis().try_into().unwrap())
    }

    fn new_id(&self) -> String {
        format!("{:012x}", self.world().rng.u64(..1 << 48))
    }

    async fn facts(&self, _: bool) -> anyhow::Result<Result<Facts, Refusal>> {
        self.pause().await;
        if self.world().is_strained() {
            return Ok(Err(Refusal::Strained(failure())));
        }
        let allocatable =
            Resources { cpu_milli: 1000, memory_bytes: 1 << 40, ephemeral_storage_bytes: 1 << 40 };
        Ok(Ok(Facts {
            snapshot: self.snapshot.clone(),
            budget: Budget { allocatable, free_disk_bytes: 1 << 40, ..Budget::default() },
            obstacle: None,
            missing_controllers: Vec::new(),
            knows_suid: false,
            link: (false, 1500),
            boot_id: String::new(),
        }))
    }

    async fn make_room(&self, _: u64) {
        self.pause().await;
    }

    async fn enrol(&self, record: Record, _: bool) -> Result<Record, Fault> {
        let agent = self.world().agent;
        let enrol = |remains: &mut Remains, fails: bool| {
            if !fails {
                (remains.stored, remains.has_address, remains.agent) = (Some(record.clone()), true, agent);
                remains.is_verified = false;
            }
        };
        self.step(&record.id, enrol).await.map(|()| record)
    }

    /// When the database fails, the record's copy is written all the same.
    async fn store(&self, record: Arc<Record>) -> Result<(), Fault> {
        let is_lost = self.is_planted(Planted::LastWriteIsLost) && record.ending().is_some();
        let store =
            |remains: &mut Remains, _| _ = (!is_lost).then(|| remains.stored = Some((*record).clone()));
        self.step(&record.id, store).await
    }

    async fn forget(&self, record: Arc<Record>) -> Result<(), Fault> {
        self.step(&record.id, |remains, fails| drop(remains.stored.take_if(|_| !fails))).await
    }

    async fn boot(&self, record: Arc<Record>, _: Option<Arc<AllocationRequest>>) -> Result<Processes, Fault> {
        let dies_at = self.world().perhaps_soon(12);
        self.step(&record.id, |remains, _| remains.has_root = true).await?;
        let spawn = |remains: &mut Remains, _| {
            (remains.has_shim, remains.is_alive, remains.shim_dies_at) = (true, true, dies_at);
        };
        self.step(&record.id, spawn).await.map(|()| Processes { shim: 1, gvisor: 2 })
    }

    async fn assign(&self, record: Arc<Record>, _: Option<Arc<AllocationRequest>>) -> Result<(), Fault> {
        self.step(&record.id, |remains, _| remains.is_verified = false).await
    }

    async fn verify(&self, record: Arc<Record>, _: Processes, _: bool) -> Result<(), Fault> {
        let verified = self.step(&record.id, |remains, fails| remains.is_verified = !fails).await;
        if self.is_planted(Planted::FailedVerificationPasses) { Ok(()) } else { verified }
    }

    /// One that fails may have started the workload all the same.
    async fn start(&self, record: Arc<Record>, _: Payload) -> Result<(), Fault> {
        let (exits_at, loss, only_seems_to_fail) = {
            let mut world = self.world();
            (world.perhaps_soon(4), world.perhaps_soon(5).map(|at| (at, world.rng.bool())), world.rng.bool())
        };
        let mut is_in_order = true;
        let start = |remains: &mut Remains, fails: bool| {
            is_in_order = remains.is_verified && !remains.has_started;
            if remains.has_shim && (!fails || only_seems_to_fail) {
                (remains.has_started, remains.exits_at, remains.loss) = (true, exits_at, loss);
            }
            remains.has_started
        };
        let started = self.step(&record.id, start).await;
        let (now, mut world) = (self.now().0, self.world());
        world.require(is_in_order, &record.id, "was started unverified, or twice");
        world.sandbox(&record.id).watched_since = Some(now);
        started?.then_some(()).ok_or_else(failure)
    }

    async fn contact(&self, record: Arc<Record>) -> (Contact, Option<Watch>) {
        let has_answered = self.ask_shim(&record.id).await;
        let silence_is_death = self.is_planted(Planted::SilenceIsDeath);
        let mut world = self.world();
        let (now, is_strained, drops_at) = (world.now(), world.is_strained(), world.perhaps_soon(6));
        let remains = world.sandbox(&record.id);
        if (!remains.has_shim && !is_strained) || (!has_answered && silence_is_death) {
            return (Contact::Gone, None);
        }
        if !has_answered || !remains.has_shim {
            return (Contact::Unanswered { shim_pid: (!is_strained).then_some(1) }, None);
        }
        let ends_at = [remains.exits_at, remains.shim_dies_at, drops_at].into_iter().flatten().min();
        let end = sleep(ends_at.map_or(Duration::from_hours(24), |at| at.saturating_sub(now)));
        let watch = Watch { features: Features::default(), output: stream::once(end).boxed() };
        (Contact::Answered { shim_pid: 1, has_started: remains.has_started }, Some(watch))
    }

    async fn audit(&self, record: Arc<Record>, _: Option<i32>) -> Audit {
        let time = self.world().up_to(200);
        sleep(time).await;
        let (capability, now, is_strained) =
            (Platform::StorageLimit, self.now().0, self.world().is_strained());
        let loss = self.world().sandbox(&record.id).loss.filter(|(at, _)| *at <= now);
        let check = match loss.filter(|_| !self.is_planted(Planted::LossIsOverlooked)) {
            _ if is_strained && !self.is_planted(Planted::OwnTroubleIsDoubt) => Err(Doubt::Unable),
            Some((_, true)) => Err(Doubt::Lost(capability, "it reads wrong".into())),
            None if !is_strained => Ok(()),
            _ => Err(Doubt::Unproven(capability, "it cannot be read".into())),
        };
        Audit { check, degraded: None }
    }

    /// The workload ignores it.
    async fn signal(&self, record: Arc<Record>, _: i32) -> Result<(), Fault> {
        self.ask_shim(&record.id).await.then_some(()).ok_or_else(failure)
    }

    async fn kill(&self, record: Arc<Record>) {
        self.ask_shim(&record.id).await;
        self.world().kill(&record);
    }

    async fn end(&self, record: Arc<Record>, failure_to_start: Option<Fault>) -> Result<Ending, Fault> {
        self.kill(record.clone()).await;
        self.pause().await;
        let mut world = self.world();
        let exit: Option<Exit> = world.sandbox(&record.id).exit.clone();
        let ending = record.judge(exit, Default::default(), Default::default(), failure_to_start, None);
        Some(ending).filter(|_| !world.is_strained()).ok_or_else(failure)
    }

    async fn release(&self, record: Arc<Record>) -> Result<(), Fault> {
        let keeps_address = self.is_planted(Planted::ReleaseForgetsTheAddress);
        let release = |remains: &mut Remains, fails: bool| {
            remains.has_root &= fails;
            remains.has_address &= fails || keeps_address;
        };
        self.step(&record.id, release).await
    }

    async fn discard(&self, record: Arc<Record>) {
        self.pause().await;
        self.world().sandbox(&record.id).has_address = false;
    }
}
