//! The cached images: their entries, who holds them, and their removal.
//!
//! An entry is a *stack*, which lists stored layers, or else *flat*: one file or tree with the whole image. A
//! `rootfs:` directory is flat, and so is all that earlier releases have cached.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use base::{files, lock};
use host::layout::Layout;
use model::image::{Format, Image};

use crate::{
    directory::{self, MOUNT_ENDING, ending, is_id},
    holds::{Held, Holds},
    layers::Layers,
    snapshots::Stored,
};

/// Of an empty file that marks a flat image as one that cannot be packed as EROFS.
const LARGE_ENDING: &str = "large";
/// Follows the format's ending. Earlier releases pass over such a file.
const STACK_SUFFIX: &str = "-stack";

/// Keeps an image from being removed, and a snapshot's layers too.
pub struct Hold {
    /// Its lock is the turn to build the image.
    image: Held,
    pub(crate) snapshots: Vec<Arc<Stored>>,
}

/// One image in one format. After a rollback it can be both flat and a stack, and sandboxes may run on either.
#[derive(Debug, Clone)]
pub struct Entry {
    pub id: String,
    pub format: Format,
    pub last_used: SystemTime,
}

impl Entry {
    /// A step of the clock in either direction makes it look older, and never pins it.
    pub fn idle_time(&self) -> Duration {
        self.last_used.elapsed().unwrap_or_else(|ahead| ahead.duration())
    }
}

/// What an entry takes on the disk.
pub struct Usage {
    pub bytes: u64,
    /// The part of that which other images have too.
    pub shared_bytes: u64,
    /// A directory, if any of its stored layers is one.
    pub format: Format,
}

/// What was made for an image.
pub(crate) enum Built {
    Flat(Format),
    /// The keys of its stored layers, from the bottom up.
    Stack(Vec<String>),
}

pub struct Cache {
    layout: Layout,
    pub(crate) layers: Layers,
    holds: Holds,
    /// Whether stored layers may be left that no image lists, as after a crash.
    may_have_strays: AtomicBool,
}

fn stack_beside(flat: &Path) -> PathBuf {
    let mut path = flat.as_os_str().to_owned();
    path.push(STACK_SUFFIX);
    path.into()
}

/// No keys if there is no such stack.
fn read_stack(flat: &Path) -> Result<Vec<String>> {
    let path = stack_beside(flat);
    let keys = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        read => {
            serde_json::from_slice(&read.with_context(|| format!("cannot read {}", path.display()))?).ok()
        }
    };
    keys.filter(|keys: &Vec<String>| keys.iter().all(|key| is_id(key)))
        .with_context(|| format!("{} is damaged; pull that image again, or remove it", path.display()))
}

impl Cache {
    pub fn new(layout: Layout) -> Self {
        let layers = Layers::new(layout.clone());
        Self { layout, layers, holds: Holds::default(), may_have_strays: true.into() }
    }

    fn flat(&self, id: &str, format: Format) -> PathBuf {
        self.layout.images().join(id).with_extension(ending(format))
    }

    /// The keys of its stored layers, from the bottom up. There are none unless it is a stack, and whole.
    pub(crate) fn stack(&self, image: &Image) -> Vec<String> {
        let keys = read_stack(&self.flat(&image.id, image.format)).ok();
        keys.filter(|keys| keys.iter().all(|key| self.layers.has(key))).unwrap_or_default()
    }

    /// The image in the format that serves a request for its own.
    pub fn as_kept(&self, image: Image) -> Image {
        let path = self.flat(&image.id, image.format);
        let is_large = path.with_extension(LARGE_ENDING).exists() && !path.exists();
        if is_large { Image { format: Format::Directory, ..image } } else { image }
    }

    fn reserve(&self, image: &Image) -> Hold {
        Hold { image: self.holds.take(&image.id), snapshots: Vec::new() }
    }

    /// `None` if the image is not cached.
    pub fn hold(&self, image: &Image) -> Option<Hold> {
        let hold = self.reserve(image);
        self.note_use(image).then_some(hold)
    }

    /// An entry's modification time is that of its last use. Returns whether it is there.
    pub fn note_use(&self, image: &Image) -> bool {
        let flat = self.flat(&image.id, image.format);
        let path = if self.stack(image).is_empty() { flat } else { stack_beside(&flat) };
        File::open(path).map(|file| file.set_modified(SystemTime::now())).is_ok()
    }

    /// Unless the image is cached, calls `make` with the path at which to build a flat one, and the format.
    /// Of two callers with one image, the second waits, and then finds it cached.
    pub(crate) fn build(
        &self,
        image: &mut Image,
        make: impl FnOnce(&Path, Format) -> Result<Built>,
    ) -> Result<Hold> {
        let hold = self.reserve(image);
        let turn = hold.image.clone();
        let _building = lock(&turn);
        *image = self.as_kept(image.clone());
        if self.note_use(image) {
            return Ok(hold);
        }
        let work = directory::work_dir(&self.layout)?;
        let (built, mut path) = (work.path().join("built"), self.flat(&image.id, image.format));
        match make(&built, image.format)? {
            Built::Stack(keys) => {
                files::write(&built, serde_json::to_vec(&keys)?)?;
                path = stack_beside(&path);
            }
            Built::Flat(format) if format != image.format => {
                files::write(&path.with_extension(LARGE_ENDING), "")?;
                (image.format, path) = (format, self.flat(&image.id, format));
                // It was cached as a directory before the node had proven EROFS.
                if self.note_use(image) {
                    return Ok(hold);
                }
            }
            Built::Flat(_) => {}
        }
        File::open(&built)?.set_modified(SystemTime::now())?;
        directory::sync(&built, work.path())?;
        fs::rename(&built, path).context("cannot move the image into the cache")?;
        Ok(hold)
    }

    /// The least recently used first.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut found = BTreeMap::new();
        for (id, its) in directory::list(&self.layout.images())? {
            let is_its = |format: &Format| ending(*format) == its.strip_suffix(STACK_SUFFIX).unwrap_or(&its);
            let Some(format) = [Format::Erofs, Format::Directory].into_iter().find(is_its) else { continue };
            let path = self.layout.images().join(&id).with_extension(&its);
            let last_used = match path.symlink_metadata().and_then(|file| file.modified()) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                time => time.with_context(|| format!("cannot read {}", path.display()))?,
            };
            let entry = found.entry((id.clone(), ending(format))).or_insert(Entry { id, format, last_used });
            entry.last_used = entry.last_used.max(last_used);
        }
        let mut entries: Vec<Entry> = found.into_values().collect();
        entries.sort_by_cached_key(|entry| std::cmp::Reverse(entry.idle_time()));
        Ok(entries)
    }

    fn keys(&self, entry: &Entry) -> Result<Vec<String>> {
        read_stack(&self.flat(&entry.id, entry.format))
    }

    /// For each stored layer, how many of these entries list it.
    fn count_keys(&self, entries: &[Entry]) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for key in entries.iter().flat_map(|entry| self.keys(entry).unwrap_or_default()) {
            *counts.entry(key).or_default() += 1;
        }
        counts
    }

    fn flat_bytes(&self, entry: &Entry) -> u64 {
        directory::measure(&self.flat(&entry.id, entry.format)).disk_bytes
    }

    /// Of each of `all` the entries, in their order. For a flat directory, that means a walk.
    pub fn usage(&self, all: &[Entry]) -> Vec<Usage> {
        let describe = |(key, count): (String, usize)| {
            let about = self.layers.about(&key).ok()?;
            Some((key, (about.disk_bytes, about.format, count > 1)))
        };
        let layers: HashMap<_, _> = self.count_keys(all).into_iter().filter_map(describe).collect();
        let of = |entry: &Entry| {
            let mut usage = Usage { bytes: self.flat_bytes(entry), shared_bytes: 0, format: entry.format };
            let keys = self.keys(entry).unwrap_or_default();
            for &(bytes, format, is_shared) in keys.iter().filter_map(|key| layers.get(key)) {
                usage.bytes += bytes;
                usage.shared_bytes += if is_shared { bytes } else { 0 };
                usage.format = if format == Format::Directory { format } else { usage.format };
            }
            usage
        };
        all.iter().map(of).collect()
    }

    /// What the disk would gain if all of these were removed.
    pub fn freed_by(&self, going: &[Entry]) -> u64 {
        let (all, mut theirs) =
            (self.count_keys(&self.entries().unwrap_or_default()), self.count_keys(going));
        let holds = self.layers.holds.freeze();
        theirs.retain(|key, count| all.get(key) == Some(count) && !holds.has(key));
        drop(holds);
        let layers =
            theirs.keys().filter_map(|key| self.layers.about(key).ok()).map(|about| about.disk_bytes);
        going.iter().map(|entry| self.flat_bytes(entry)).chain(layers).sum()
    }

    /// With the stored layers that no other image has. Returns what the disk gains. `ensure_unused` is asked while
    /// nobody can take a hold.
    pub fn remove(&self, entry: &Entry, ensure_unused: impl FnOnce() -> Result<()>) -> Result<u64> {
        let (flat, flat_bytes) = (self.flat(&entry.id, entry.format), self.flat_bytes(entry));
        let holds = self.holds.freeze();
        ensure_unused()?;
        ensure!(!holds.has(&entry.id), "it is being imported or started, or is the image of a warm pool");
        files::remove(&stack_beside(&flat))?;
        self.may_have_strays.store(true, Ordering::SeqCst);
        let going = match entry.format {
            Format::Erofs => {
                directory::unmount(&flat.with_extension(MOUNT_ENDING)).and_then(|()| files::remove(&flat))?;
                None
            }
            Format::Directory => {
                let aside = flat.exists().then(|| directory::set_aside(&flat, &self.layout)).transpose()?;
                files::remove(&flat.with_extension(LARGE_ENDING))?;
                aside
            }
        };
        drop(holds);
        going.map(|aside| files::remove(&aside)).transpose()?;
        Ok(flat_bytes + self.collect_layers().unwrap_or(0))
    }

    /// Removes the stored layers that a crash or a failure has left.
    pub fn tidy(&self) -> Result<()> {
        if self.may_have_strays.load(Ordering::SeqCst) { self.collect_layers().map(drop) } else { Ok(()) }
    }

    /// Removes the stored layers that no image lists, and returns what the disk gains. After a failure, [`Self::tidy`] tries again.
    pub(crate) fn collect_layers(&self) -> Result<u64> {
        let listed = || {
            let mut keys = HashSet::new();
            self.entries()?.iter().try_for_each(|entry| self.keys(entry).map(|its| keys.extend(its)))?;
            Ok(keys)
        };
        self.may_have_strays.store(false, Ordering::SeqCst);
        self.layers.collect(listed).inspect_err(|_| self.may_have_strays.store(true, Ordering::SeqCst))
    }

    /// The directories that hold the image's files, from the top down.
    pub fn mount(&self, image: &Image) -> Result<Vec<PathBuf>> {
        let flat = self.flat(&image.id, image.format);
        if !flat.exists() {
            let keys = read_stack(&flat)?;
            ensure!(!keys.is_empty(), "its image is no longer cached");
            return self.layers.mount(&keys);
        }
        Ok(vec![match image.format {
            Format::Erofs => directory::mount_once(&flat, flat.with_extension(MOUNT_ENDING))?,
            Format::Directory => flat,
        }])
    }

    /// Whether `path` is where an image or a layer that is no longer cached would be mounted.
    pub fn is_stale_mount(&self, path: &Path) -> bool {
        let name =
            path.strip_prefix(self.layout.images()).ok().and_then(|name| name.to_str()?.split_once('.'));
        name.is_some_and(|(id, ending)| {
            is_id(id)
                && ending == MOUNT_ENDING
                && !self.flat(id, Format::Erofs).exists()
                && !self.layers.has(id)
        })
    }

    pub fn unmount_all(&self) -> Result<()> {
        let points = files::children(&self.layout.images());
        points
            .iter()
            .filter(|path| path.extension() == Some(MOUNT_ENDING.as_ref()))
            .try_for_each(|path| directory::unmount(path))
    }
}
