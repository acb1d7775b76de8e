//! Commits and checkpoints of the node's sandboxes, and the collection of what nothing needs any more.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use base::{Fault, Lane};
use guest::protocol::feature;
use image::snapshots::{Needs, Stored};
use model::{
    capability::{Feature, Key, admission::Refusal},
    confinement::Confinement,
    owner,
    sandbox::{EndReason, Environment, Phase},
    snapshot,
};
use runtime::Wish;
use tokio::{runtime::Handle, time::timeout};

use crate::{Node, Sandbox, image_cache::ImageCache};

/// Each holds a sandbox still and keeps the disk busy, so more at once would only make the pauses longer.
static CAPTURES: Lane = Lane::new(2);
/// Work that comes while its capability is being tested waits this long for the result.
const TEST_TIME: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Order {
    /// With none, the snapshot stays only while it is held or used.
    pub name: Option<String>,
    pub replace: bool,
    pub with_memory: bool,
    pub allow_secrets: bool,
    /// The sandbox runs no further, once the snapshot has been stored.
    pub stop: bool,
    /// Whose it is to be, which need not be whose the sandbox is.
    pub maker: Option<Arc<Confinement>>,
}

impl Sandbox {
    pub(crate) async fn helper_features(&self) -> Vec<String> {
        let features = self.features().await;
        feature::ALL.into_iter().filter(|name| features.has(name)).map(String::from).collect()
    }
}

impl Node {
    pub async fn require(&self, feature: Feature, wanted_for: &'static str) -> Result<(), Refusal> {
        let key = self.config.capability_for(feature).map(Key::Extension).map_err(|cause| {
            Refusal::lacking(
                feature.name().into(),
                wanted_for,
                &Fault::new(cause, "change that, and restart the agent"),
            )
        })?;
        let (ledger, machine, mut changes) =
            (self.ledger.clone(), self.machine.clone(), self.ledger.changes());
        crate::real_host::REQUESTS.run(move || ledger.refresh(&machine)).await;
        let is_answered =
            |now: &model::capability::Snapshot| now.get(key.clone()).is_some_and(|one| !one.is_pending);
        let answered = timeout(TEST_TIME, changes.wait_for(is_answered)).await;
        match answered.ok().and_then(|now| now.ok()?.get(key.clone()).cloned()) {
            Some(found) if found.is_available() => Ok(()),
            Some(found) => Err(Refusal::Capability {
                name: key.to_string(),
                wanted_for,
                explanation: found.explanation(),
            }),
            None => Err(Refusal::Warming),
        }
    }

    /// It runs to its end even if the caller goes away.
    pub async fn snapshot(self: &Arc<Self>, sandbox: Arc<Sandbox>, order: Order) -> Result<Arc<Stored>> {
        let (feature, what) =
            if order.with_memory { (Feature::Memory, "a checkpoint") } else { (Feature::Files, "a commit") };
        let (visit, record) = (sandbox.visits.begin(), sandbox.started().await);
        if order.with_memory {
            snapshot::check_source(&record, order.allow_secrets).map_err(|cause| anyhow!(cause))?;
        }
        self.require(feature, what).await?;
        let (node, turn) = (self.clone(), sandbox.holding_still.clone().lock_owned().await);
        CAPTURES.run(move || (node.take_snapshot(&sandbox, &order), visit, turn).0).await
    }

    fn take_snapshot(&self, sandbox: &Sandbox, order: &Order) -> Result<Arc<Stored>> {
        let (machine, runtime, record) = (&self.machine, Handle::current(), sandbox.record());
        let is_running = record.phase == Phase::Active;
        ensure!(is_running || !order.with_memory, "it has ended, and its memory is gone");
        ensure!(
            is_running || record.has_files(),
            "it has ended, and its files are gone; `run --keep-files` keeps them"
        );
        let (owner, quota) =
            order.maker.as_ref().map(|maker| (&maker.owner, maker.quota.snapshot_bytes)).unzip();
        let name = order.name.as_ref().map(|name| owner::full_name(name, owner));
        name.as_ref()
            .filter(|_| !order.replace)
            .map(|name| machine.images.snapshots.check_name_is_free(name))
            .transpose()?;
        if let Err(fault) = self.archive.check() {
            bail!(image::snapshots::SnapshotError::NoRoom(format!("{fault}. To mend: {}", fault.mend)));
        }

        let quiet = order.with_memory.then(|| runtime.block_on(sandbox.quiet())).transpose()?;
        let wish = Wish {
            defaults: record
                .image()
                .map(|image| snapshot::defaults_of(&record.spec.request, &image.defaults)),
            memory: order.with_memory.then(|| runtime.block_on(sandbox.helper_features())),
            has_room: &|bytes| self.images.make_room(bytes),
        };
        let mut stillness = (is_running.then(|| machine.hold_still(&record.id)).transpose()?, quiet);
        let captured = machine.capture(&record, wish)?;
        if !order.stop {
            stillness = (None, None);
        }
        self.store.allow_snapshots()?;
        let stored = machine.store_snapshot(&record, captured, owner, quota.flatten())?;
        if let Some(name) = &name {
            machine.images.snapshots.name(&stored, name, order.replace)?;
            tracing::info!(sandbox = record.id, "{} is saved as the snapshot {name}", record.title());
        }
        if stillness.0.is_some() {
            runtime.block_on(sandbox.stop(Duration::ZERO, EndReason::Checkpointed))?;
        }
        Ok(stored)
    }
}

impl ImageCache {
    pub fn collect_snapshots(&self) -> Result<()> {
        let snapshots = &self.machine.images.snapshots;
        // A database that was made anew has the first format again.
        if snapshots.all().iter().any(|(name, _)| name.is_some()) {
            self.store.allow_snapshots()?;
        }
        snapshots.collect(|| {
            let mut needs = Needs::default();
            // Those from before the database could be opened would be missing.
            self.store.fault().map_or(Ok(()), Err)?;
            for environment in self.store.all::<Environment>()? {
                needs.memory.extend(environment.image.layers.first().cloned());
            }
            for record in self.registry.all().iter().map(|sandbox| sandbox.charged()) {
                if !record.released || record.has_files() {
                    needs.layers.extend(
                        record.images().flat_map(|image| &image.layers).chain(record.layers()).cloned(),
                    );
                }
                needs
                    .memory
                    .extend(record.restored_from().filter(|_| record.phase == Phase::Starting).cloned());
            }
            Ok(needs)
        })
    }
}
