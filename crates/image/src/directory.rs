//! The cache's directory, in which images and stored layers are named `<id>.<ending>`.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};
use base::{files, lock};
use host::{layout::Layout, mount, process::side_by_side};
use model::image::Format;
use tempfile::TempDir;

pub const MOUNT_ENDING: &str = "mnt";

static MOUNTING: Mutex<()> = Mutex::new(());

pub fn ending(format: Format) -> &'static str {
    match format {
        Format::Erofs => "erofs",
        Format::Directory => "tree",
    }
}

pub fn is_id(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Each id with its ending. It fails rather than leave one out.
pub fn list(dir: &Path) -> Result<Vec<(String, String)>> {
    let names = fs::read_dir(dir).and_then(|all| all.map(|one| Ok(one?.file_name())).collect());
    let names: Vec<_> = names.with_context(|| format!("cannot list {}", dir.display()))?;
    let parts = names.iter().filter_map(|name| name.to_str()?.split_once('.'));
    Ok(parts.filter(|(id, _)| is_id(id)).map(|(id, ending)| (id.into(), ending.into())).collect())
}

#[derive(Default)]
pub struct Measure {
    pub disk_bytes: u64,
    pub entries: u64,
}

/// Of a file, or of a tree, which means a walk.
pub fn measure(top: &Path) -> Measure {
    let (mut measure, mut pending) = (Measure::default(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        let sharers = if found.is_dir() || path == top { 1 } else { found.nlink().max(1) };
        measure.disk_bytes += found.blocks() * 512 / sharers;
        measure.entries += 1;
        if found.is_dir() {
            pending.extend(files::children(&path));
        }
    }
    measure
}

pub fn work_dir(layout: &Layout) -> Result<TempDir> {
    tempfile::tempdir_in(layout.scratch()).context("cannot make a work directory")
}

/// Brings a file or a tree to the disk, which must come before it has its name in the cache, or a power cut could
/// leave holes in it. Meanwhile, it removes all else that is directly in `work`.
pub fn sync(built: &Path, work: &Path) -> Result<()> {
    let file = File::open(built)?;
    let sync = || if built.is_dir() { Ok(rustix::fs::syncfs(&file)?) } else { Ok(file.sync_all()?) };
    let mut leftovers = files::children(work).into_iter().filter(|path| !built.starts_with(path));
    side_by_side(sync, || leftovers.try_for_each(|path| files::remove(&path)))
}

/// Takes a tree out of the cache at once, so that a crash during its removal cannot leave a part of it there.
pub fn set_aside(path: &Path, layout: &Layout) -> Result<PathBuf> {
    let aside = layout.scratch().join(format!("removed-{}", base::random::id()));
    fs::rename(path, &aside).with_context(|| format!("cannot remove {}", path.display())).map(|()| aside)
}

/// Returns `point`.
pub fn mount_once(erofs: &Path, point: PathBuf) -> Result<PathBuf> {
    let _once = lock(&MOUNTING);
    if !mount::is_mounted(&point) {
        mount::erofs(erofs, &point)?;
    }
    Ok(point)
}

/// Running sandboxes are not disturbed: an overlay holds on to its lowers by itself.
pub fn unmount(point: &Path) -> Result<()> {
    mount::unmount(point).and_then(|()| files::remove(point))
}
