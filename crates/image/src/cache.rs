//! The cache's directory: its entries, who holds them, and their removal.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use base::{files, lock};
use host::{layout::Layout, mount, process::side_by_side};
use model::image::{Format, Image};

use crate::snapshots::Stored;

const MOUNT_ENDING: &str = "mnt";
/// Of an empty file that marks an image as one that cannot be packed as EROFS.
const LARGE_ENDING: &str = "large";

/// Keeps an image from being removed, and a snapshot's layers too. Its lock is the turn to build it.
pub struct Hold(Arc<Mutex<()>>, pub(crate) Vec<Arc<Stored>>);

/// One image in one format.
#[derive(Debug, Clone)]
pub struct Entry {
    pub id: String,
    pub format: Format,
    pub last_used: SystemTime,
    path: PathBuf,
}

impl Entry {
    /// A step of the clock in either direction makes it look older, and never pins it.
    pub fn idle_time(&self) -> Duration {
        self.last_used.elapsed().unwrap_or_else(|ahead| ahead.duration())
    }

    /// What it takes on the disk. For a directory, that means a walk.
    pub fn size(&self) -> u64 {
        let (mut bytes, mut pending) = (0, vec![self.path.clone()]);
        while let Some(path) = pending.pop() {
            let Ok(found) = path.symlink_metadata() else { continue };
            let sharers = if found.is_dir() || path == self.path { 1 } else { found.nlink().max(1) };
            bytes += found.blocks() * 512 / sharers;
            if found.is_dir() {
                pending.extend(files::children(&path));
            }
        }
        bytes
    }
}

pub struct Cache {
    layout: Layout,
    /// Also held across each removal.
    holds: Mutex<HashMap<String, Weak<Mutex<()>>>>,
    mounting: Mutex<()>,
}

fn ending(format: Format) -> &'static str {
    match format {
        Format::Erofs => "erofs",
        Format::Directory => "tree",
    }
}

impl Cache {
    pub fn new(layout: Layout) -> Self {
        Self { layout, holds: Mutex::default(), mounting: Mutex::default() }
    }

    fn path(&self, image: &Image) -> PathBuf {
        self.layout.images().join(&image.id).with_extension(ending(image.format))
    }

    fn reserve(&self, image: &Image) -> Hold {
        let mut holds = lock(&self.holds);
        holds.retain(|_, hold| hold.strong_count() > 0);
        let hold = holds.get(&image.id).and_then(Weak::upgrade).unwrap_or_default();
        holds.insert(image.id.clone(), Arc::downgrade(&hold));
        Hold(hold, Vec::new())
    }

    /// The image in the format that serves a request for its own.
    pub fn as_kept(&self, image: Image) -> Image {
        let path = self.path(&image);
        let is_large = !path.exists() && path.with_extension(LARGE_ENDING).exists();
        if is_large { Image { format: Format::Directory, ..image } } else { image }
    }

    /// `None` if the image is not cached.
    pub fn hold(&self, image: &Image) -> Option<Hold> {
        let hold = self.reserve(image);
        self.note_use(image).then_some(hold)
    }

    /// An entry's modification time is that of its last use. Returns whether it is there.
    pub fn note_use(&self, image: &Image) -> bool {
        File::open(self.path(image)).map(|file| file.set_modified(SystemTime::now())).is_ok()
    }

    /// Unless the image is cached, calls `make` with a work directory, the path to build and the format.
    /// It may make a directory instead, and returns which it made. Of two callers with one image, the
    /// second waits, and then finds it cached.
    pub fn build(
        &self,
        image: &mut Image,
        make: impl FnOnce(&Path, &Path, Format) -> Result<Format>,
    ) -> Result<Hold> {
        let hold = self.reserve(image);
        let turn = lock(&hold.0);
        *image = self.as_kept(image.clone());
        if !self.note_use(image) {
            let work = tempfile::tempdir_in(self.layout.scratch()).context("cannot make a work directory")?;
            let (built, wanted) = (work.path().join("built"), image.format);
            image.format = make(work.path(), &built, wanted)?;
            if image.format != wanted {
                files::write(&self.path(image).with_extension(LARGE_ENDING), "")?;
                // It was cached as a directory before the node had proven EROFS.
                if self.note_use(image) {
                    drop(turn);
                    return Ok(hold);
                }
            }
            // On the disk before it has its name, or a power cut could leave a cached image with holes.
            let file = File::open(&built)?;
            file.set_modified(SystemTime::now())?;
            let sync = || match image.format {
                Format::Erofs => Ok(file.sync_all()?),
                Format::Directory => Ok(rustix::fs::syncfs(&file)?),
            };
            let mut leftovers = files::children(work.path()).into_iter().filter(|path| *path != built);
            side_by_side(sync, || leftovers.try_for_each(|path| files::remove(&path)))?;
            fs::rename(&built, self.path(image)).context("cannot move the image into the cache")?;
        }
        drop(turn);
        Ok(hold)
    }

    /// The least recently used first.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |path: PathBuf| {
            let (id, found) = path.file_name()?.to_str()?.split_once('.')?;
            let format = [Format::Erofs, Format::Directory].into_iter().find(|one| ending(*one) == found)?;
            let last_used = path.symlink_metadata().ok()?.modified().ok()?;
            is_id(id).then(|| Entry { id: id.into(), format, last_used, path: path.clone() })
        };
        let mut entries: Vec<Entry> =
            files::children(&self.layout.images()).into_iter().filter_map(entry).collect();
        entries.sort_by_cached_key(|entry| std::cmp::Reverse(entry.idle_time()));
        entries
    }

    /// `ensure_unused` is asked while nobody can take a hold.
    pub fn remove(&self, entry: &Entry, ensure_unused: impl FnOnce() -> Result<()>) -> Result<()> {
        let holds = lock(&self.holds);
        ensure_unused()?;
        ensure!(
            holds.get(&entry.id).is_none_or(|hold| hold.strong_count() == 0),
            "it is being imported or started, or is the image of a warm pool"
        );
        if entry.format == Format::Erofs {
            return Self::unmount(&entry.path.with_extension(MOUNT_ENDING))
                .and_then(|()| files::remove(&entry.path));
        }
        // First out of the cache, so that a crash cannot leave a part of a tree there.
        let aside = self.layout.scratch().join(format!("removed-{}", base::random::id()));
        fs::rename(&entry.path, &aside).with_context(|| format!("cannot remove {}", entry.path.display()))?;
        files::remove(&entry.path.with_extension(LARGE_ENDING))?;
        drop(holds);
        files::remove(&aside)
    }

    /// The directory that holds the image's files.
    pub fn mount(&self, image: &Image) -> Result<PathBuf> {
        let path = self.path(image);
        if image.format == Format::Directory {
            return Ok(path);
        }
        let (target, _once) = (path.with_extension(MOUNT_ENDING), lock(&self.mounting));
        if !mount::is_mounted(&target) {
            mount::erofs(&path, &target)?;
        }
        Ok(target)
    }

    /// Whether `path` is where an image that is no longer cached would be mounted.
    pub fn is_stale_mount(&self, path: &Path) -> bool {
        let name =
            path.strip_prefix(self.layout.images()).ok().and_then(|name| name.to_str()?.split_once('.'));
        name.is_some_and(|(id, ending)| is_id(id) && ending == MOUNT_ENDING)
            && !path.with_extension(ending(Format::Erofs)).exists()
    }

    /// Running sandboxes are not disturbed: an overlay holds on to its lower by itself.
    pub fn unmount_all(&self) -> Result<()> {
        let points = files::children(&self.layout.images());
        points
            .iter()
            .filter(|path| path.extension() == Some(MOUNT_ENDING.as_ref()))
            .try_for_each(|path| Self::unmount(path))
    }

    fn unmount(point: &Path) -> Result<()> {
        mount::unmount(point).and_then(|()| files::remove(point))
    }
}

fn is_id(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}
