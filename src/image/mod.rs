//! Images: fetched as streams, verified, flattened into one read-only tree, and cached.
//!
//! The cache is keyed by the digest of the image's configuration, which lists the digest of every
//! layer's content. An entry is built aside and renamed into place, so it is whole or absent.

mod archive;
mod digest;
mod layer;
mod manifest;
mod progress;
mod reference;
mod registry;
mod rootfs;
mod source;
mod unpack;

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use anyhow::{Context, Result};
use manifest::Plan;
pub use progress::Progress;
pub use reference::Reference;
use serde::{Deserialize, Serialize};
use source::Source;
use unpack::{Allowance, Unpacker};

use crate::{
    config::Config,
    host::{disk, files, layout::Layout, lock, mount},
    store::{Document, Store},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Erofs,
    /// For a node that has not proven EROFS.
    Directory,
}

/// How the image asks to be run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: String,
    pub user: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// Hexadecimal; its name in the cache.
    pub id: String,
    pub format: Format,
    /// Of its manifest where it has one.
    pub digest: String,
    pub defaults: Defaults,
}

/// What a registry reference meant when it was last resolved.
#[derive(Serialize, Deserialize)]
struct Resolved {
    reference: String,
    image: Image,
}

impl Document for Resolved {
    const TABLE: &'static str = "image_references";

    fn id(&self) -> &str {
        &self.reference
    }
}

pub struct Images {
    layout: Layout,
    config: Arc<Config>,
    store: Arc<Store>,
    /// One lock per image id in use, so that two imports of an image do the work once.
    building: Mutex<HashMap<String, Weak<Mutex<()>>>>,
    importing: Mutex<HashMap<String, Weak<Progress>>>,
    mounting: Mutex<()>,
}

impl Images {
    pub fn new(layout: Layout, config: Arc<Config>, store: Arc<Store>) -> Self {
        Self {
            layout,
            config,
            store,
            building: Mutex::default(),
            importing: Mutex::default(),
            mounting: Mutex::default(),
        }
    }

    /// A progress record that others can find by `reference` for as long as it is held.
    pub fn begin(&self, reference: &str) -> Arc<Progress> {
        let (progress, mut importing) = (Arc::default(), lock(&self.importing));
        importing.retain(|_, other| other.strong_count() > 0);
        importing.entry(reference.into()).or_insert_with(|| Arc::downgrade(&progress));
        progress
    }

    pub fn progress(&self, reference: &str) -> Option<Arc<Progress>> {
        lock(&self.importing).get(reference)?.upgrade()
    }

    pub fn import(&self, reference: &Reference, format: Format, progress: &Progress) -> Result<Image> {
        progress.step("reading the manifest", 0);
        let from_layout = |source: &dyn Source, tag| {
            self.assemble(source, &manifest::from_layout(source, tag)?, format, progress)
        };
        let open =
            |file: &Path| archive::Archive::open(file, &self.layout.scratch(), self.allowance()?.bytes);
        match reference {
            Reference::Registry(name) => self.pull(name, format, progress),
            Reference::Layout(dir, tag) => from_layout(&source::Directory(dir.clone()), tag.as_deref()),
            Reference::OciArchive(file, tag) => from_layout(&open(file)?, tag.as_deref()),
            Reference::DockerArchive(file, tag) => {
                let archive = open(file)?;
                self.assemble(
                    &archive,
                    &manifest::from_docker_archive(&archive, tag.as_deref())?,
                    format,
                    progress,
                )
            }
            Reference::Rootfs(dir) => {
                let (dir, id) = rootfs::survey(dir, &self.layout.root, self.allowance()?)?;
                let image =
                    Image { digest: format!("sha256:{id}"), id, format, defaults: Defaults::default() };
                self.build(&image, |_, built| {
                    progress.step("packing", 0);
                    if format == Format::Erofs {
                        disk::make_erofs(&dir, built)
                    } else {
                        disk::copy_tree(&dir, built)
                    }
                })?;
                Ok(image)
            }
        }
    }

    /// A digest that is cached needs no registry. A tag is looked up each time, and its last
    /// meaning serves only while the registry cannot be reached.
    fn pull(&self, name: &oci_client::Reference, format: Format, progress: &Progress) -> Result<Image> {
        let last =
            self.store.get::<Resolved>(&name.whole())?.map(|resolved| Image { format, ..resolved.image });
        let last = last.filter(|image| self.path(image).exists());
        if let Some(image) = last.as_ref().filter(|_| name.digest().is_some()) {
            return Ok(image.clone());
        }
        let (registry, top) = match (registry::Registry::connect(name, &self.config.images), last) {
            (Err(error), Some(image)) if error.is::<registry::Unreachable>() => {
                tracing::warn!("using the cached {name}: {error:#}");
                return Ok(image);
            }
            (connected, _) => connected?,
        };
        let image = self.assemble(&registry, &manifest::from_manifest(&registry, top)?, format, progress)?;
        self.store.put(&Resolved { reference: name.whole(), image: image.clone() })?;
        Ok(image)
    }

    fn assemble(
        &self,
        source: &dyn Source,
        plan: &Plan,
        format: Format,
        progress: &Progress,
    ) -> Result<Image> {
        let image = Image {
            id: plan.id.clone(),
            format,
            digest: plan.digest.clone(),
            defaults: plan.defaults.clone(),
        };
        self.build(&image, |work, built| {
            let tree = if format == Format::Erofs { &work.join("tree") } else { built };
            let mut unpacker = Unpacker::new(tree, self.allowance()?)?;
            for (number, layer) in (1..).zip(&plan.layers) {
                let name = format!("layer {number} of {}", plan.layers.len());
                progress.step(&name, layer.size.unwrap_or(0));
                layer::apply(source, layer, &mut unpacker, progress).context(name)?;
            }
            progress.step("packing", 0);
            if format == Format::Erofs { disk::make_erofs(tree, built) } else { Ok(()) }
        })?;
        Ok(image)
    }

    /// Unless the image is cached, calls `make` with a work directory and the path to build.
    fn build(&self, image: &Image, make: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
        let turn = {
            let mut building = lock(&self.building);
            building.retain(|_, turn| turn.strong_count() > 0);
            let turn = building.get(&image.id).and_then(Weak::upgrade).unwrap_or_default();
            building.insert(image.id.clone(), Arc::downgrade(&turn));
            turn
        };
        let _ours = lock(&turn);
        if self.path(image).exists() {
            return Ok(());
        }
        let work = tempfile::tempdir_in(self.layout.scratch()).context("cannot make a work directory")?;
        let built = work.path().join("built");
        make(work.path(), &built)?;
        // On the disk before it has its name, or a power cut could leave a cached image with holes.
        let file = File::open(&built)?;
        match image.format {
            Format::Erofs => file.sync_all()?,
            Format::Directory => rustix::fs::syncfs(&file)?,
        }
        std::fs::rename(&built, self.path(image)).context("cannot move the image into the cache")
    }

    fn allowance(&self) -> Result<Allowance> {
        let disk = disk::usage(&self.layout.root)?;
        let free = disk.free_bytes.saturating_sub(self.config.capacity.storage_reserve(disk.total_bytes));
        // The unpacked tree and its EROFS copy exist side by side for a moment.
        Ok(Allowance::new(&self.config.images, free / 2))
    }

    fn path(&self, image: &Image) -> PathBuf {
        self.layout.images().join(&image.id).with_extension(if image.format == Format::Erofs {
            "erofs"
        } else {
            "tree"
        })
    }

    /// The directory that holds the image's files.
    pub fn mount(&self, image: &Image) -> Result<PathBuf> {
        let path = self.path(image);
        if image.format == Format::Directory {
            return Ok(path);
        }
        let (target, _once) = (path.with_extension("mnt"), lock(&self.mounting));
        if !mount::is_mounted(&target) {
            mount::erofs(&path, &target)?;
        }
        Ok(target)
    }

    /// Running sandboxes are not disturbed: an overlay holds on to its lower by itself.
    pub fn unmount_all(&self) -> Result<()> {
        let mounts = files::children(&self.layout.images())
            .into_iter()
            .filter(|path| path.extension() == Some("mnt".as_ref()));
        mounts.into_iter().try_for_each(|path| mount::unmount(&path).and_then(|()| files::remove(&path)))
    }
}
