//! The agent's parts, put together and taken apart.

use std::{
    collections::BTreeMap,
    fs::File,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base::{Fault, Lane, blocking, files, last_error::LastError};
use host::{facts, hardware, layout::Layout, process};
use model::{
    capability::{Feature, Key, Platform, Snapshot, admission::Room},
    config::Config,
    image::Format,
    profile::{Fit, Fleet},
};
use runtime::{Machine, check::Finding};

use crate::{
    Registry,
    admission::{self, Admission, CreateError, Order, Placed, QueuePlace},
    archive::Archive,
    consistency,
    driver::Drivers,
    image_cache::ImageCache,
    pool::{self, Pool},
    ports,
    probe::{Probes, SharedLedger},
    real_host::RealHost,
    secrets::Secrets,
    store::Store,
};

/// A repair must not run beside another, or after the host has been dismantled.
static CHECKS: Lane = Lane::new(1);
static DRAIN_MARKER: Lane = Lane::new(1);
/// A hold waits while an image is being removed.
static HOLDS: Lane = Lane::new(2);
/// The first hold on a snapshot reads all of it.
static SNAPSHOT_HOLDS: Lane = Lane::new(8);

pub struct Node {
    pub config: Arc<Config>,
    pub store: Arc<Store>,
    pub machine: Arc<Machine>,
    pub admission: Admission,
    pub sandboxes: Arc<Registry>,
    pub images: Arc<ImageCache>,
    pub secrets: Secrets,
    pub ledger: Arc<SharedLedger>,
    pub started: Instant,
    pub monitoring: LastError,
    pub pools: Vec<Pool>,
    pub(crate) archive: Archive,
    pub(crate) drivers: Arc<Drivers>,
    fleet: Option<Fleet>,
    ready_after: OnceLock<Duration>,
    probes: Probes,
    _state_lock: File,
}

/// More boots at once than this only make each of them slower, and the probes too.
fn concurrent_boots() -> usize {
    usize::try_from(2 * facts::cpu_milli() / 1000).unwrap_or(usize::MAX).clamp(4, 8)
}

pub fn require_root() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "this needs root, to make mounts, cgroups and networks; run it with sudo"
    );
    Ok(())
}

/// With the host's name, if it has no `node_id`.
pub fn named(config: Config) -> Config {
    if config.node_id.is_empty() { Config { node_id: facts::hostname(), ..config } } else { config }
}

fn fleet(config: &Config) -> Result<Option<Fleet>> {
    let group = &config.capacity_group;
    let loaded = group.file.as_ref().map(|file| Fleet::load(file, group.id.as_deref())).transpose();
    loaded.context("capacity_group.file")
}

impl Node {
    /// Takes over what an earlier agent left, and starts the probes. Blocks, briefly.
    pub fn start(config: Config) -> Result<Arc<Self>> {
        let started = Instant::now();
        process::raise_open_file_limit();
        let config = Arc::new(named(config));
        let (fleet, pools) = (fleet(&config)?, pool::pools(&config)?);
        let (layout, state_lock) = Layout::claim(&config.state_dir)?;
        // From here on, a disk that takes nothing is for the probes to report.
        let archive = Archive::open(&layout)?;
        let (store, records) = (archive.store.clone(), archive.recover());
        layout.clear_scratch().unwrap_or_else(|error| tracing::warn!("{error:#}"));

        let attachments = records
            .iter()
            .filter(|record| !record.released)
            .filter_map(|record| record.port.clone())
            .collect();
        let is_draining = layout.drain_marker().exists();
        let machine = Arc::new(Machine::new(config.clone(), layout.clone(), store.clone(), attachments));
        let ledger = Arc::new(SharedLedger::new(&machine)?);
        // Before egressd starts, so that it has a group to start in. The probe reports a failure.
        machine.prepare_cgroups().ok();
        let sandboxes = Arc::<Registry>::default();
        let images = Arc::new(ImageCache {
            machine: machine.clone(),
            store: store.clone(),
            registry: sandboxes.clone(),
        });
        let host = Arc::new(RealHost::new(machine.clone(), archive.clone(), ledger.clone(), images.clone()));
        let secrets = Secrets::new(layout.secrets(), config.secrets_key_file.clone());
        let drivers = Drivers::new(host, sandboxes.clone(), layout, concurrent_boots());
        drivers.adopt(records);
        sandboxes.all().iter().for_each(|sandbox| ports::publish(sandbox, Vec::new()));
        let admission = Admission::start(config.clone(), drivers.clone(), is_draining);
        let probes = Probes::start(ledger.clone(), machine.clone(), archive.clone(), admission.clone());
        Ok(Arc::new(Self {
            config,
            store,
            machine,
            admission,
            sandboxes,
            images,
            secrets,
            ledger,
            started,
            monitoring: LastError::new("serve metrics"),
            pools,
            archive,
            drivers,
            fleet,
            ready_after: OnceLock::new(),
            probes,
            _state_lock: state_lock,
        }))
    }

    /// Waits until every provider has answered, and returns how long after the start that was.
    pub async fn ready(&self) -> Duration {
        self.ledger.changes().wait_for(|snapshot| snapshot.ready).await.ok();
        *self.ready_after.get_or_init(|| self.started.elapsed())
    }

    /// Ready, with every required capability available.
    pub fn is_healthy(&self, snapshot: &Snapshot) -> bool {
        snapshot.ready && self.config.required_capabilities.iter().all(|key| snapshot.has(key.clone()))
    }

    /// How the machine compares with its capacity group, if it has one and has been tested.
    pub fn fit(&self) -> Option<Fit> {
        let (fleet, snapshot) = (self.fleet.as_ref()?, self.ledger.snapshot());
        let nested = snapshot.get(Key::Extension(self.config.nested_virtualization.clone()));
        let nested = nested.filter(|_| snapshot.ready)?;
        let fits = hardware::fits(fleet, &self.config, &|| (nested.is_available(), nested.explanation()));
        fits.ok()?.into_iter().next()
    }

    /// The configured labels, and the agent's own, which those cannot overrule.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.config.labels.clone();
        labels.extend(self.fit().into_iter().flat_map(|fit| fit.labels(self.config.domain())));
        labels
    }

    /// What an image is cached as.
    pub fn image_format(&self) -> Format {
        if self.ledger.snapshot().has(Platform::ErofsLower) { Format::Erofs } else { Format::Directory }
    }

    pub fn ready_after(&self) -> Option<Duration> {
        self.ready_after.get().copied()
    }

    /// What is left for new sandboxes, with the warm pool's share taken. Blocks.
    pub fn room(&self) -> Result<Room> {
        Ok(admission::room(&self.config, &self.machine.budget()?, &self.sandboxes.charged(), |_| false))
    }

    /// The same as a request finds it, which waits for the clean-ups that are under way. Blocks.
    pub fn room_after_clean_ups(&self) -> Result<Room> {
        let is_going = crate::registry::among(&self.sandboxes.releasing());
        Ok(admission::room(&self.config, &self.machine.budget()?, &self.sandboxes.charged(), is_going))
    }

    /// Whether a sandbox could be recorded now. Blocks.
    pub fn check_state_dir(&self) -> Result<(), Fault> {
        self.archive.check()
    }

    /// Admits and records a sandbox, which then starts in the background.
    pub async fn create(&self, place: QueuePlace, order: Order) -> Result<Placed, CreateError> {
        let (request, own) = (&order.spec.request, order.environment().map(|one| &one.image));
        let restore = request.restore == Some(true);
        let images: Vec<_> =
            own.into_iter().chain(order.mounts.iter().filter_map(|mount| mount.image())).cloned().collect();
        let has_layers = images.iter().any(|image| !image.layers.is_empty());
        if restore {
            self.require(Feature::Memory, "a restore").await?;
        } else if has_layers || request.wants_snapshot {
            self.require(Feature::Files, "a snapshot").await?;
        }
        self.check_rules(&request.policy).await?;
        let machine = self.machine.clone();
        let hold = move || {
            images
                .first()
                .and_then(|own| own.layers.first())
                .filter(|_| restore)
                .map(|id| machine.restorable(id))
                .transpose()?;
            let holds =
                images.iter().enumerate().map(|(at, image)| machine.images.hold(image, restore && at == 0));
            // Admission says so, if the agent was only unable to look.
            holds.collect::<Result<Vec<_>>>().or_else(|error| {
                if host::shortage::may_explain(&error) { Ok(Vec::new()) } else { Err(error) }
            })
        };
        let _held = if has_layers {
            SNAPSHOT_HOLDS.run(hold).await.map_err(CreateError::Snapshot)?
        } else {
            HOLDS.run(hold).await?
        };
        self.admission.create(place, order).await
    }

    /// Waits until the capabilities that are tested after the node is ready have been answered too.
    pub async fn fully_tested(&self) {
        self.ready().await;
        let is_done = |now: &Snapshot| !now.observations.iter().any(|one| one.is_late && one.is_pending);
        self.ledger.changes().wait_for(is_done).await.ok();
    }

    /// Takes effect at once, even if it cannot be written down for the next agent.
    pub async fn set_draining(&self, is_draining: bool) -> Result<()> {
        self.admission.set_draining(is_draining).await;
        let (admission, marker) = (self.admission.clone(), self.machine.layout.drain_marker());
        let keep = move || {
            if admission.is_draining() { files::replace_durably(&marker, "") } else { files::remove(&marker) }
        };
        DRAIN_MARKER.run(keep).await.context("that is in effect, but a restart of the agent would undo it")
    }

    pub async fn check_host(self: &Arc<Self>, repair: bool) -> Result<Vec<Finding>> {
        self.sandboxes.catch_up().await;
        let node = self.clone();
        let check = move || {
            ensure!(!node.admission.is_closed(), "the agent is shutting down");
            consistency::check(&node.machine, &node.archive, &node.sandboxes, repair)
        };
        CHECKS.run(check).await
    }

    /// Returns how many sandboxes go on without the agent. With none, the host is left as it was found.
    pub async fn stop(&self) -> Result<usize> {
        tokio::join!(biased; self.probes.stop(), self.admission.close());
        let left = self.sandboxes.all().iter().filter(|sandbox| !sandbox.record().released).count();
        let machine = self.machine.clone();
        if left > 0 {
            return blocking(move || machine.layout.clear_scratch()).await.map(|()| left);
        }
        CHECKS.run(move || machine.dismantle().and(machine.layout.clear_scratch())).await.map(|()| 0)
    }
}
