//! Seeded histories of the real admission task, drivers and lifecycle, on a simulated machine and a paused clock.
//!
//! A history is a few agents in a row. Each takes creates, cancels and deletes, meets slow and dead
//! shims and failing steps, and then crashes or is stopped. The last one stops everything.
//!
//! `HISTORIES=10000` runs more of them, and `HISTORIES=7..8` repeats one.

mod simulated_host;
mod world;

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use base::lock;
use futures_util::future::join_all;
use host::layout::Layout;
use model::{
    config::Config,
    image::{Defaults, Format, Image},
    sandbox::{EndReason, Environment, Kind, Request, Spec, outbox::News},
};
use simulated_host::SimulatedHost;
use tokio::time::{Instant, sleep, timeout};
use world::{Call, Planted, World};

use crate::{
    Admission, AllocationRequest, Order, Registry, Sandbox, driver::Drivers, facilities::Host,
    lifecycle::Progress,
};

const MAX_SANDBOXES: usize = 6;

#[derive(Clone)]
struct Agent {
    host: Arc<SimulatedHost>,
    config: Arc<Config>,
    registry: Arc<Registry>,
    admission: Admission,
}

fn environment() -> Environment {
    let (id, namespace, labels, reference, dialect, digest) = Default::default();
    let image = Image {
        id: "image".into(),
        format: Format::Erofs,
        digest,
        defaults: Defaults::default(),
        layers: Vec::new(),
    };
    Environment {
        id,
        namespace,
        labels,
        reference,
        read_only: false,
        image,
        created_ms: 0,
        dialect,
        login: None,
        owner: None,
        template: None,
    }
}

impl Agent {
    fn start(host: Arc<SimulatedHost>, config: Arc<Config>) -> Self {
        let records = {
            let mut world = host.world();
            (world.epoch.1, world.strained_until) = (Some(Instant::now()), Duration::ZERO);
            world.agent += 1;
            for remains in world.sandboxes.values_mut().filter(|remains| remains.has_started) {
                remains.watched_since.get_or_insert_default();
            }
            world.sandboxes.values().filter_map(|remains| remains.stored.clone()).collect()
        };
        let (registry, layout) =
            (Arc::<Registry>::default(), Layout { root: "/".into(), instance: String::new() });
        let drivers = Drivers::new(host.clone(), registry.clone(), layout, 2);
        drivers.adopt(records);
        let agent =
            Self { admission: Admission::start(config.clone(), drivers, false), host, config, registry };
        tokio::spawn(agent.clone().observe());
        tokio::spawn(agent.clone().deliver());
        agent
    }

    /// Two sizes, so that some requests suit the warm pool and others displace it.
    fn spec(&self, suits_the_pool: bool) -> Spec {
        let mut spec =
            Spec::new(Request { argv: vec!["true".into()], ..Request::default() }, &self.config.sandbox)
                .unwrap();
        spec.pids_limit += u32::from(!suits_the_pool);
        spec
    }

    async fn observe(self) {
        loop {
            self.registry.records().iter().for_each(|record| self.host.world().note_shown(record));
            for sandbox in self.registry.all() {
                let (id, mut world) = (sandbox.record().id.clone(), self.host.world());
                let is_deaf =
                    world.sandbox(&id).is_running() && *sandbox.progress.borrow() == Progress::Starting;
                world.require(!is_deaf, &id, "runs, and would be refused a signal");
            }
            self.host.world().check(MAX_SANDBOXES);
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// A report may be sent again after a crash, but only if its delivery was not on record.
    async fn deliver(self) {
        let mut changes = self.registry.changed.subscribe();
        loop {
            changes.mark_unchanged();
            let Some((sandbox, notice)) = self.registry.unsent(self.host.now().1).into_iter().next() else {
                changes.changed().await.unwrap();
                continue;
            };
            let (record, is_the_end, agent) =
                (sandbox.record(), notice.news == News::Stopped, self.host.world().agent);
            if is_the_end {
                let mut world = self.host.world();
                world.note_shown(&record);
                let before = world.sandbox(&record.id).end_delivered.replace((agent, false));
                let is_repeated = before.is_some_and(|(by, was_settled)| by == agent || was_settled);
                world.require(!is_repeated, &record.id, "had its end reported twice");
            }
            sandbox.settle(notice, true).await;
            if is_the_end {
                self.host.world().sandbox(&record.id).end_delivered = Some((agent, true));
            }
        }
    }

    /// With a caller that gives up after `patience`.
    async fn create_run(self, suits_the_pool: bool, patience: Duration) {
        let mut order = Order::for_user(self.spec(suits_the_pool), environment());
        let call = self.host.world().calls.len();
        self.host.world().calls.push(Call::Waiting);
        order.labels.insert("call".into(), call.to_string());
        let created =
            timeout(patience, async { self.admission.create(self.admission.take_place()?, order).await });
        let kept = created.await.ok().and_then(Result::ok).map(|placed| placed.keep());
        let now = self.host.now().0;
        self.host.world().calls[call] = kept.map_or(Call::GoneSince(now), |_| Call::Answered);
    }

    async fn create_allocation(self, id: String, suits_the_pool: bool, patience: Duration) {
        let (fingerprint, secrets_digest, lease) = Default::default();
        let request = Arc::new(AllocationRequest { id: id.clone(), fingerprint, secrets_digest, lease });
        let order = Order::for_allocation(self.spec(suits_the_pool), environment(), request);
        timeout(patience, async { self.admission.create(self.admission.take_place()?, order).await })
            .await
            .ok();
        let mut world = self.host.world();
        let stored = world.sandboxes.values().filter_map(|remains| remains.stored.as_ref()?.allocation());
        let is_alone = stored.filter(|allocation| allocation.id == id).count() <= 1;
        world.require(is_alone, &id, "is an allocation with two sandboxes");
    }

    async fn delete_allocation(self, id: String, grace: Duration) {
        let asked = self.registry.admitted_for(&id).map(|sandbox| sandbox.record().id.clone());
        asked.inspect(|asked| self.host.world().sandbox(asked).was_asked_to_stop = true);
        self.admission.delete_allocation(&id, grace, None).await.ok();
    }

    async fn stop(&self, sandbox: Arc<Sandbox>, grace: Duration) {
        self.host.world().sandbox(&sandbox.record().id).was_asked_to_stop = true;
        sandbox.stop(grace, EndReason::StoppedByOperator).await.ok();
    }

    async fn self_test(self) {
        let Ok(sandbox) = self.admission.create_own(self.spec(true), Kind::SelfTest).await else { return };
        sandbox.started().await;
        self.stop(sandbox.clone(), Duration::ZERO).await;
        sandbox.forget().await.ok();
    }

    /// One thing that a user, the control plane, the agent's own tasks or the machine does.
    fn act(&self) {
        let (agent, mut world, all) = (self.clone(), self.host.world(), self.registry.all());
        let any = world.rng.choice(all);
        let (suits_the_pool, allocation) = (world.rng.bool(), format!("a{}", world.rng.u8(..5)));
        let patience = if world.one_in(4) { world.up_to(200) } else { Duration::from_secs(600) };
        let (grace, for_a_while) =
            (Duration::from_secs(world.rng.u64(..3)), world.now() + world.up_to(20_000));
        match (world.rng.u8(..20), any) {
            (0..5, _) => drop(tokio::spawn(agent.create_run(suits_the_pool, patience))),
            (5..8, _) => drop(tokio::spawn(agent.create_allocation(allocation, suits_the_pool, patience))),
            (8, _) => drop(tokio::spawn(agent.delete_allocation(allocation, grace))),
            (9..12, _) => drop(tokio::spawn(async move {
                agent.admission.create_own(agent.spec(true), Kind::Pool(environment())).await.is_ok()
            })),
            (12, _) if suits_the_pool => {
                drop(tokio::spawn(async move { agent.admission.dismiss_pool(None).await }))
            }
            (12, _) => drop(tokio::spawn(agent.self_test())),
            (13..16, Some(any)) if any.is_listed() => {
                drop(tokio::spawn(async move { agent.stop(any, grace).await }))
            }
            (16..18, Some(any)) => world.sandbox(&any.record().id).shim_stalled_until = for_a_while,
            (18, Some(any)) if any.record().allocation().is_none() => {
                drop(tokio::spawn(async move { any.forget().await }))
            }
            (19, _) if suits_the_pool => world.strained_until = world.strained_until.max(for_a_while),
            _ => {}
        }
    }

    async fn live(self) {
        let actions = self.host.world().rng.u8(5..40);
        for _ in 0..actions {
            self.act();
            let most = self.host.world().rng.choice([0, 50, 500, 4000]).unwrap();
            let pause = self.host.world().up_to(most);
            sleep(pause).await;
        }
        let how = self.host.world().rng.u8(..6);
        match how {
            0 => sleep(Duration::from_secs(70)).await,
            1 | 2 => self.admission.close().await,
            _ => {}
        }
    }

    async fn wind_up(self) {
        self.host.world().is_calm = true;
        sleep(Duration::from_secs(25)).await;
        let listed = self.registry.all().into_iter().filter(|sandbox| sandbox.is_listed());
        join_all(listed.map(|sandbox| self.stop(sandbox, Duration::ZERO))).await;
        sleep(Duration::from_secs(5)).await;
        let charged = self.registry.charged();
        charged.iter().for_each(|record| self.host.world().require(false, &record.id, "is still charged"));
        self.host.world().check_the_end();
    }
}

/// Returns the promises that were broken.
fn run(seed: u64, planted: Option<Planted>) -> Vec<String> {
    let world = Arc::new(Mutex::new(World::new(seed, planted)));
    let host = Arc::new(SimulatedHost::new(world.clone()));
    let config = Arc::new(Config::parse("", &format!("capacity.max_sandboxes = {MAX_SANDBOXES}")).unwrap());
    let agents = lock(&world).rng.u8(1..4);
    for left in (0..=agents).rev() {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let agent = Agent::start(host.clone(), config.clone());
            if left > 0 {
                agent.live().await
            } else {
                agent.wind_up().await
            }
            let mut world = lock(&world);
            world.epoch = (world.now() + world.up_to(5000), None);
        });
        // Dropping the runtime is the crash: every task ends where it stands.
    }
    std::mem::take(&mut lock(&world).broken)
}

fn seeds() -> Range<u64> {
    let wanted = std::env::var("HISTORIES").unwrap_or_else(|_| "300".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_history_breaks_a_promise() {
    let first_broken = |seed| Some(format!("in history {seed}, {}", run(seed, None).first()?));
    assert_eq!(seeds().filter_map(first_broken).take(10).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn each_planted_mistake_is_caught_as_what_it_is() {
    for (mistake, promise) in [
        (Planted::SilenceIsDeath, "was healthy, and was stopped"),
        (Planted::OwnTroubleIsDoubt, "was healthy, and was stopped"),
        (Planted::FailedVerificationPasses, "was started unverified"),
        (Planted::LossIsOverlooked, "has lost a limit, and goes on"),
        (Planted::ReleaseForgetsTheAddress, "has leaked"),
        (Planted::KillIsNotNoted, "is shown as having exited by itself"),
        (Planted::LastWriteIsLost, "had its end reported twice"),
    ] {
        let is_caught = |seed| run(seed, Some(mistake)).iter().any(|broken| broken.contains(promise));
        assert!((0..2000).any(is_caught), "{mistake:?} went unnoticed");
    }
}
