//! Images: fetched as streams, verified, flattened into one read-only tree, and cached.
//!
//! The cache is keyed by the digest of the image's configuration, which lists the digest of every
//! layer's content. An entry is built aside and renamed into place, so it is whole or absent.

mod allowance;
mod archive;
mod attributes;
mod cache;
mod configuration;
pub mod digesting;
pub mod headers;
mod layer;
mod manifest;
pub mod names;
mod progress;
mod pull;
mod read_ahead;
mod registry;
mod rootfs;
mod shared_pulls;
pub mod snapshots;
mod source;
pub mod sparse;
pub mod tar_entry;
pub mod tree;
mod unpack;

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use allowance::Allowance;
pub use allowance::HasRoom;
use anyhow::{Context, Result};
use base::{files, lock};
use cache::Cache;
pub use cache::{Entry, Hold};
use host::{disk, jail::Jail, layout::Layout};
use manifest::Plan;
use model::{
    config::Config,
    image::{Defaults, Format, Image, Reference},
};
use names::Names;
pub use progress::{Progress, Step};
pub use registry::DockerConfig;
use snapshots::{Export, Snapshots};
use source::Source;
use tokio_util::sync::CancellationToken;
use unpack::Unpacker;

/// One request for an image.
#[derive(Clone, Copy)]
pub struct Import<'a> {
    pub format: Format,
    pub progress: &'a Progress,
    pub has_room: HasRoom<'a>,
    pub requester: &'a Requester,
}

/// Who wants an image. The default is the node itself.
#[derive(Default)]
pub struct Requester {
    pub credentials: Option<Arc<DockerConfig>>,
    /// It gets what another's login has fetched only if the registry lets it in too.
    pub is_confined: bool,
}

pub struct Images {
    pub cache: Cache,
    pub snapshots: Snapshots,
    layout: Layout,
    config: Arc<Config>,
    names: Arc<dyn Names>,
    importing: Mutex<HashMap<String, Weak<Progress>>>,
    pulls: shared_pulls::Pulls,
    grants: registry::Grants,
    /// One program packs at a time, so that the limit on its memory bounds all imports together.
    packing: Mutex<()>,
}

impl Images {
    pub fn new(layout: Layout, config: Arc<Config>, names: Arc<dyn Names>) -> Self {
        let (importing, pulls, grants, packing) = Default::default();
        let (cache, snapshots) =
            (Cache::new(layout.clone()), Snapshots::load(layout.clone(), config.snapshots.max_size));
        Self { cache, snapshots, layout, config, names, importing, pulls, grants, packing }
    }

    /// A snapshot is held only if it is sound, and with `restore` its memory too.
    pub fn hold(&self, image: &Image, restore: bool) -> Result<Hold> {
        let layers = self.snapshots.verify(&image.layers, restore)?;
        let mut hold = self.cache.hold(image).with_context(|| match image.layers.first() {
            Some(id) => format!(
                "the image that the snapshot {} lies on is no longer cached",
                self.snapshots.title(id)
            ),
            None => "its image is no longer cached; create the environment again".into(),
        })?;
        hold.1 = layers;
        Ok(hold)
    }

    /// The directories that hold its files, from the top down.
    pub fn mount(&self, image: &Image) -> Result<Vec<PathBuf>> {
        Ok([self.snapshots.mount(&image.layers)?, vec![self.cache.mount(image)?]].concat())
    }

    /// By its name or its id.
    pub fn snapshot(&self, name: &str) -> Result<(Image, Hold)> {
        let stored = self.snapshots.find(name)?;
        let snapshot = stored.snapshot().map_err(|cause| self.snapshots.damaged(&stored.id, &cause))?;
        let image = snapshot.image.clone().context("it is a self-test's")?;
        self.hold(&image, false).map(|hold| (image, hold))
    }

    /// Of a snapshot, by its name or its id. The limits on an import bound it too.
    pub fn export(&self, name: &str, has_room: HasRoom<'_>, cancelled: &CancellationToken) -> Result<Export> {
        let stored = self.snapshots.find(name)?;
        let (image, _hold) = self.snapshot(&stored.id)?;
        let (about, allowance) =
            ((&image.defaults, stored.snapshot()?.created_ms), Allowance::new(&self.config.images, has_room));
        Export::build(&self.mount(&image)?, about, &self.layout.scratch(), allowance, cancelled)
    }

    /// `credentials` come before the node's own logins.
    pub fn push(
        &self,
        export: &Export,
        name: &oci_spec::distribution::Reference,
        (credentials, with_the_nodes_logins): (Option<&DockerConfig>, bool),
        cancelled: &CancellationToken,
    ) -> Result<()> {
        let (settings, access) = (&self.config.images, registry::Access::Push { with_the_nodes_logins });
        let deadline = tokio::time::Instant::now() + settings.pull_timeout;
        // The tokens of pulls could not write, and this one's is not for them.
        let grants = &registry::Grants::default();
        let puller = registry::Puller { settings, access, credentials, grants, deadline, cancelled };
        registry::Registry::new(registry::Place::origin(name), puller, false)?.push(export, name)
    }

    /// A progress record that others can find by `reference` for as long as it is held.
    pub fn begin(&self, reference: &str) -> Arc<Progress> {
        let (progress, mut importing) = (Arc::default(), lock(&self.importing));
        importing.retain(|_, other| other.strong_count() > 0);
        importing.entry(reference.into()).or_insert_with(|| Arc::downgrade(&progress));
        progress
    }

    /// The imports that are under way, by their references.
    pub fn under_way(&self) -> BTreeMap<String, Step> {
        let importing = lock(&self.importing);
        importing
            .iter()
            .filter_map(|(reference, progress)| Some((reference.clone(), progress.upgrade()?.current())))
            .collect()
    }

    pub fn progress(&self, reference: &str) -> Option<Arc<Progress>> {
        lock(&self.importing).get(reference)?.upgrade()
    }

    /// `text` is what `reference` was parsed from.
    pub fn import(&self, text: &str, reference: &Reference, import: Import<'_>) -> Result<(Image, Hold)> {
        import.progress.step("reading the manifest", 0);
        let allowance = || Allowance::new(&self.config.images, import.has_room);
        let from_layout =
            |source: &dyn Source, tag| self.assemble(source, &manifest::from_layout(source, tag)?, import);
        let open = |file: &Path| archive::Archive::open(file, &self.layout.scratch(), allowance());
        let (image, hold) = match reference {
            Reference::Registry(name) => return self.pull(name, import),
            Reference::Snapshot(name) => return self.snapshot(name),
            Reference::Layout(dir, tag) => from_layout(&source::Directory(dir.clone()), tag.as_deref()),
            Reference::OciArchive(file, tag) => from_layout(&open(file)?, tag.as_deref()),
            Reference::DockerArchive(file, tag) => {
                let archive = open(file)?;
                self.assemble(&archive, &manifest::from_docker_archive(&archive, tag.as_deref())?, import)
            }
            Reference::Rootfs(dir) => self.pack(dir, import),
        }?;
        let reference = Reference::canonical(text);
        let name = names::Resolved { reference, image: image.clone(), top_digest: None, is_private: false };
        names::remember(&*self.names, &name)?;
        Ok((image, hold))
    }

    fn pack(&self, dir: &Path, import: Import<'_>) -> Result<(Image, Hold)> {
        // Only an image that is not cached needs any room, and that is not known yet.
        let mut size = Allowance::new(&self.config.images, &|_| true);
        let (dir, id) = rootfs::survey(dir, &self.layout.root, &mut size)?;
        let mut image = Image {
            digest: format!("sha256:{id}"),
            id,
            format: import.format,
            defaults: Defaults::default(),
            layers: Vec::new(),
        };
        let hold = self.cache.build(&mut image, |_, built, wanted| {
            anyhow::ensure!(
                (import.has_room)(size.bytes),
                "the disk of state_dir has no room for a copy of it"
            );
            import.progress.step("packing", 0);
            if self.packs_as_erofs(&dir, built, wanted, size.entries)? {
                return Ok(Format::Erofs);
            }
            let _turn = lock(&self.packing);
            disk::copy_tree(&dir, built).map(|()| Format::Directory)
        })?;
        Ok((image, hold))
    }

    fn assemble(&self, source: &dyn Source, plan: &Plan, import: Import<'_>) -> Result<(Image, Hold)> {
        let Import { format, progress, has_room, .. } = import;
        let mut image = Image {
            id: plan.id.clone(),
            format,
            digest: plan.digest.clone(),
            defaults: plan.defaults.clone(),
            layers: Vec::new(),
        };
        let hold = self.cache.build(&mut image, |work, built, wanted| {
            let tree = &work.join("tree");
            let mut unpacker = Unpacker::new(tree, Allowance::new(&self.config.images, has_room))?;
            for (number, layer) in (1..).zip(&plan.layers) {
                let name = format!("layer {number} of {}", plan.layers.len());
                progress.step(&name, layer.size.unwrap_or(0));
                layer::apply(source, layer, &mut unpacker, progress).context(name)?;
            }
            progress.step("packing", 0);
            if self.packs_as_erofs(tree, built, wanted, unpacker.allowance.entries)? {
                return Ok(Format::Erofs);
            }
            Ok(std::fs::rename(tree, built).map(|()| Format::Directory)?)
        })?;
        Ok((image, hold))
    }

    /// Returns false, and leaves nothing at `built`, if the tree is to be cached as a directory.
    fn packs_as_erofs(&self, tree: &Path, built: &Path, wanted: Format, entries: u64) -> Result<bool> {
        if wanted != Format::Erofs || entries > disk::MAX_EROFS_ENTRIES {
            return Ok(false);
        }
        let _turn = lock(&self.packing);
        match disk::make_erofs(tree, built) {
            // Older releases of mkfs.erofs cut such a name short, and then cannot find the file.
            Err(_) if has_a_longest_name(tree) => files::remove(built).map(|()| false),
            packed => packed.map(|()| true),
        }
    }
}

fn has_a_longest_name(top: &Path) -> bool {
    const NAME_MAX: usize = 255;
    let mut is_found = false;
    let mut look = |entry: &tree::Entry<'_>| {
        is_found |= entry.name.len() == NAME_MAX;
        Ok(!is_found)
    };
    Jail::open(top).and_then(|jail| tree::walk(&jail.top()?, "".as_ref(), &mut look)).is_ok() && is_found
}
