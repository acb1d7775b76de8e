//! The image cache as the sandboxes see it: what is in use, and making room with the rest.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use base::{quantity::format_bytes, text::quoted};
use host::{clock, disk};
use image::{Entry, Hold, Import, Progress, Requester, Usage, names};
use model::{
    image::{Format, Image, Reference},
    sandbox::{Environment, Lifetime, Record},
};
use runtime::Machine;

use crate::{Registry, admission, store::Store};

/// A label for an environment that is made for one run and deleted at once. If its client dies in
/// between, it must not hold its image for ever.
pub const TRANSIENT: &str = "holdfast/transient";
pub const MAX_ENVIRONMENTS: u32 = 4096;
const TRANSIENT_LIFE: Duration = Duration::from_secs(600);
/// An image that was used this recently goes only for work that is waiting, not to keep space free.
const LEAST_IDLE_TIME: Duration = Duration::from_secs(120);
/// A loop device lets go of a deleted file a moment after its unmount.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// The SDK's `Sandbox` gives this label, and its caller's, to both its run and its environment.
pub fn is_of_the_sdks_sandbox(labels: &BTreeMap<String, String>) -> bool {
    labels.get("axern.sdk.resource").is_some_and(|kind| kind == "sandbox")
}

pub struct Cached {
    pub entry: Entry,
    pub names: Vec<String>,
    /// Of the manifests that those names led to.
    pub digests: Vec<String>,
    /// With the warm ones, and those whose files are kept.
    pub sandboxes: Vec<String>,
    /// For each warm one, the template of its pool, if that has one.
    pub warm: Vec<Option<String>>,
    pub kept: Vec<String>,
    pub environments: Vec<String>,
    pub snapshots: Vec<String>,
}

impl Cached {
    fn is_unused(&self) -> bool {
        self.sandboxes.is_empty() && self.environments.is_empty() && self.snapshots.is_empty()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no image {0} is cached; `holdfast images` lists them")]
pub struct NotCached(String);

/// Stands for a pooled one among the sandboxes that use an image.
const WARM_POOL: &str = "warm-pool";

/// All of its methods block.
pub struct ImageCache {
    pub(crate) machine: Arc<Machine>,
    pub(crate) store: Arc<Store>,
    pub(crate) registry: Arc<Registry>,
}

impl ImageCache {
    pub fn import(
        &self,
        text: &str,
        reference: &Reference,
        format: Format,
        progress: &Progress,
        requester: &Requester,
    ) -> Result<(Image, Hold)> {
        if let Reference::Snapshot(name) = reference {
            return self.machine.images.snapshot(name);
        }
        let import = Import { format, progress, requester, has_room: &|bytes| self.make_room(bytes) };
        let imported = self.machine.images.import(text, reference, import);
        self.registry
            .counters
            .imports
            .get_or_create(&[("outcome", if imported.is_ok() { "ready" } else { "failed" })])
            .inc();
        imported
    }

    /// The least recently used first.
    pub fn cached_images(&self) -> Result<Vec<Cached>> {
        let store = &self.store;
        let (names, environments) = (store.all::<names::Resolved>()?, store.all::<Environment>()?);
        let (records, snapshots) = (self.registry.charged(), self.machine.images.snapshots.all());
        let describe = |entry: Entry| {
            let is_it = |image: &Image| image.id == entry.id && image.format == entry.format;
            let users = || records.iter().filter(|record| record.images().any(is_it));
            let resolved = || names.iter().filter(|name| name.image.id == entry.id);
            Cached {
                names: resolved().map(|name| name.reference.clone()).collect(),
                digests: resolved().map(|name| name.image.digest.clone()).collect(),
                sandboxes: users()
                    .map(|record| if record.is_pooled() { WARM_POOL } else { &record.id }.to_owned())
                    .collect(),
                warm: users()
                    .filter(|record| record.is_pooled())
                    .map(|record| record.environment()?.template.clone())
                    .collect(),
                kept: users().filter(|record| record.has_files()).map(|record| record.id.clone()).collect(),
                environments: environments
                    .iter()
                    .filter(|one| is_it(&one.image))
                    .map(|one| one.id.clone())
                    .collect(),
                snapshots: snapshots
                    .iter()
                    .filter(|(_, one)| one.snapshot().is_ok_and(|snapshot| snapshot.images().any(is_it)))
                    .map(|(name, one)| name.clone().unwrap_or_else(|| one.id.clone()))
                    .collect(),
                entry,
            }
        };
        Ok(self.machine.images.cache.entries()?.into_iter().map(describe).collect())
    }

    /// The same, with what each takes on the disk.
    pub fn measured_images(&self) -> Result<Vec<(Cached, Usage)>> {
        let images = self.cached_images()?;
        let entries: Vec<Entry> = images.iter().map(|one| one.entry.clone()).collect();
        Ok(images.into_iter().zip(self.machine.images.cache.usage(&entries)).collect())
    }

    /// By a name, the digest of its manifest, or the start of its id. `force` deletes the environments that hold it.
    pub fn remove_image(&self, wanted: &str, force: bool) -> Result<Vec<(String, u64)>> {
        ensure!(!wanted.starts_with(model::snapshot::PREFIX), "`holdfast snapshots rm` removes a snapshot");
        self.let_go_of_unused_snapshots();
        let (name, start) = (Reference::canonical(wanted), wanted.trim().trim_start_matches("sha256:"));
        let is_named = |one: &Cached| {
            one.names.contains(&name) || one.digests.iter().any(|digest| digest == wanted.trim())
        };
        let (named, others): (Vec<_>, Vec<_>) = self.cached_images()?.into_iter().partition(is_named);
        let by_id = || {
            others.into_iter().filter(|one| !start.is_empty() && one.entry.id.starts_with(start)).collect()
        };
        let found: Vec<Cached> = if named.is_empty() { by_id() } else { named };
        let Some(first) = found.first() else { bail!(NotCached(quoted(wanted))) };
        ensure!(
            found.iter().all(|one| one.entry.id == first.entry.id),
            "more than one image's id starts with {}",
            quoted(wanted)
        );
        let remove = |one: &Cached| {
            if force && one.sandboxes.is_empty() && one.snapshots.is_empty() {
                one.environments.iter().try_for_each(|id| self.store.delete::<Environment>(id))?;
            }
            self.remove_entry(&one.entry)
                .map_err(|error| error.context(format!("cannot remove {}", quoted(wanted))))
        };
        found.iter().map(remove).collect()
    }

    /// They would hold their images for a few seconds more. The chore that removes them reports a failure.
    fn let_go_of_unused_snapshots(&self) {
        self.collect_snapshots().ok();
    }

    /// Removes every image that nothing uses.
    pub fn prune_images(&self) -> Result<Vec<(String, u64)>> {
        self.let_go_of_unused_snapshots();
        let unused = self.cached_images()?.into_iter().filter(Cached::is_unused);
        // One that has just been taken up stays.
        Ok(unused.filter_map(|one| self.remove_entry(&one.entry).ok()).collect())
    }

    /// Returns its id, and what the disk gains.
    fn remove_entry(&self, entry: &Entry) -> Result<(String, u64)> {
        let cache = &self.machine.images.cache;
        let bytes = cache.remove(entry, || {
            let images = self.cached_images()?;
            let Some(now) =
                images.iter().find(|one| (&one.entry.id, one.entry.format) == (&entry.id, entry.format))
            else {
                return Ok(());
            };
            match now.warm.first() {
                Some(Some(template)) => bail!("the warm pool of templates.{template} needs it"),
                Some(None) => bail!("it is warm_pool.image"),
                None => {}
            }
            if let Some(id) = now.sandboxes.first() {
                ensure!(!now.kept.contains(id), "the kept files of {id} need it; see `holdfast rm`");
                bail!("the sandbox {id} runs on it");
            }
            if let Some(name) = now.snapshots.first() {
                bail!("the snapshot {name} lies on it; see `holdfast snapshots --all`");
            }
            if let Some(id) = now.environments.first() {
                bail!("the environment {id} holds it; delete that, or add --force");
            }
            Ok(())
        })?;
        if cache.entries().is_ok_and(|left| left.iter().all(|other| other.id != entry.id)) {
            names::forget(&*self.store, &entry.id, 0).ok();
        }
        Ok((entry.id.clone(), bytes))
    }

    /// Whether this much is free for new work, once as many unused images have gone as that takes.
    /// None goes for a wish that all of them could not meet.
    pub fn make_room(&self, bytes: u64) -> bool {
        let room = |budget| {
            admission::room(&self.machine.config, &budget, &self.registry.charged(), Record::is_pooled)
        };
        let free = || self.machine.budget().map_or(0, |budget| room(budget).free_disk_bytes);
        if free() < bytes {
            let unused = self.unused_images(Duration::ZERO);
            if free().saturating_add(self.machine.images.cache.freed_by(&unused)) >= bytes {
                self.collect(&unused, || free() >= bytes);
            }
        }
        free() >= bytes
    }

    /// Keeps `images.keep_free` free, as far as idle images can.
    pub fn relieve_disk(&self) -> Result<()> {
        let (settings, tidied) = (&self.machine.config.images, self.machine.images.cache.tidy());
        let wanted = settings.keep_free(disk::usage(&self.machine.layout.root)?.total_bytes);
        let is_enough = || self.machine.budget().is_ok_and(|budget| budget.free_disk_bytes >= wanted);
        if !is_enough() {
            self.collect(&self.unused_images(LEAST_IDLE_TIME), is_enough);
        }
        tidied
    }

    fn unused_images(&self, least_idle_time: Duration) -> Vec<Entry> {
        let unused = self.cached_images().unwrap_or_default().into_iter().filter(Cached::is_unused);
        unused.map(|one| one.entry).filter(|entry| entry.idle_time() >= least_idle_time).collect()
    }

    fn collect(&self, unused: &[Entry], is_enough: impl Fn() -> bool) {
        let free = || disk::usage(&self.machine.layout.root).map_or(0, |usage| usage.free_bytes);
        for entry in unused.iter().take_while(|_| !is_enough()) {
            let (before, began) = (free(), Instant::now());
            let Ok((id, bytes)) = self.remove_entry(entry) else { continue };
            tracing::info!(image = id, "removed the unused image {id:.12} to free {}", format_bytes(bytes));
            self.registry.counters.images_collected.inc();
            while free() < before + bytes / 2 && began.elapsed() < SETTLING_TIME {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Whether the SDK made it for one sandbox that has a time limit, and whose client may never delete it.
    fn is_of_a_mortal_sandbox(&self, environment: &Environment) -> bool {
        let node_sets_one =
            Lifetime::default().resolve(&self.machine.config.sandbox) != Ok(Lifetime::default());
        let has_label = |name: &str| environment.labels.contains_key(name);
        is_of_the_sdks_sandbox(&environment.labels)
            && (node_sets_one || has_label("holdfast/timeout") || has_label("holdfast/idle-timeout"))
    }

    pub fn expire_environments(&self) -> Result<()> {
        let (store, now) = (&self.store, clock::unix_millis());
        let records = self.registry.records();
        let is_in_use = |one: &Environment| {
            let mut runs =
                records.iter().filter(|record| record.environment().is_some_and(|its| its.id == one.id));
            runs.any(|record| {
                record.ending().is_none()
                    || Duration::from_millis(now.abs_diff(record.updated_ms)) < TRANSIENT_LIFE
            })
        };
        let is_left_over = |one: &&Environment| {
            (one.labels.contains_key(TRANSIENT) || (self.is_of_a_mortal_sandbox(one) && !is_in_use(one)))
                && Duration::from_millis(now.abs_diff(one.created_ms)) > TRANSIENT_LIFE
        };
        store
            .all::<Environment>()?
            .iter()
            .filter(is_left_over)
            .try_for_each(|one| store.delete::<Environment>(&one.id))
    }
}
