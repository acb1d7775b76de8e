//! Images: fetched as streams, verified, unpacked into read-only layers that they share, and cached.
//!
//! The cache is keyed by the digest of the image's configuration, which lists the digest of every
//! layer's content. All that is in it is built aside and renamed into place, so it is whole or absent.

mod allowance;
mod archive;
mod assemble;
mod attributes;
mod cache;
mod configuration;
pub mod digesting;
mod directory;
pub mod headers;
mod holds;
mod layer;
mod layers;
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
use cache::{Built, Cache};
pub use cache::{Entry, Hold, Usage};
use host::{disk, layout::Layout};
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
        hold.snapshots = layers;
        Ok(hold)
    }

    /// The directories that hold its files, from the top down.
    pub fn mount(&self, image: &Image) -> Result<Vec<PathBuf>> {
        Ok([self.snapshots.mount(&image.layers)?, self.cache.mount(image)?].concat())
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
                let size_of = |path: &str| archive.find(path).map(|(_, size)| size);
                self.assemble(
                    &archive,
                    &manifest::from_docker_archive(&archive, size_of, tag.as_deref())?,
                    import,
                )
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
        let hold = self.cache.build(&mut image, |built, wanted| {
            anyhow::ensure!(
                (import.has_room)(size.total().bytes),
                "the disk of state_dir has no room for a copy of it"
            );
            import.progress.step("packing", 0);
            if self.packs_as_erofs(&dir, built, wanted, size.total().entries)? {
                return Ok(Built::Flat(Format::Erofs));
            }
            let _turn = lock(&self.packing);
            disk::copy_tree(&dir, built).map(|()| Built::Flat(Format::Directory))
        })?;
        Ok((image, hold))
    }

    /// Returns false, and leaves nothing at `built`, if the tree is to be cached as a directory.
    fn packs_as_erofs(&self, tree: &Path, built: &Path, wanted: Format, entries: u64) -> Result<bool> {
        if wanted != Format::Erofs || entries > disk::MAX_EROFS_ENTRIES {
            return Ok(false);
        }
        let _turn = lock(&self.packing);
        let Err(error) = disk::make_erofs(tree, built) else { return Ok(true) };
        // It may have met its limit on memory, and older releases fail on a name of 255 bytes.
        tracing::warn!("keeping files of an image as a directory: {error:#}");
        files::remove(built).map(|()| false)
    }
}
