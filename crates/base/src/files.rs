//! File operations whose errors name the path.

use crate::encoding;
use std::{
    fs,
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags};

/// Makes a directory, and any missing parents, for root alone.
pub fn make_dir(path: &Path) -> Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

pub fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// For a file that a person has saved.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || anyhow::Ok(encoding::decode(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes so that a reader finds the old content or the new, and never a part.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let draft = path.with_added_extension("new");
    write(&draft, content)?;
    fs::rename(&draft, path).with_context(|| format!("cannot replace {}", path.display()))
}

/// The same, for a file that may be empty after a power cut. ext4 and btrfs send a file to the disk when it is renamed over another.
pub fn swap_in(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let draft = path.with_added_extension("new");
    write(&draft, content)?;
    let swapped = rustix::fs::renameat_with(CWD, &draft, CWD, path, RenameFlags::EXCHANGE);
    if swapped.is_ok() { fs::remove_file(&draft) } else { fs::rename(&draft, path) }
        .with_context(|| format!("cannot replace {}", path.display()))
}

/// As [`replace`], for root alone, and so that a power cut will not take it.
pub fn replace_durably(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(content.as_ref())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        fs::File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// So that a power cut will not take the names in it.
pub fn sync_dir(dir: &Path) -> Result<()> {
    fs::File::open(dir)
        .and_then(|dir| dir.sync_all())
        .with_context(|| format!("cannot sync {}", dir.display()))
}

/// Removes a file or a tree, if it is there. Links are removed and never followed.
pub fn remove(path: &Path) -> Result<()> {
    let removed = path
        .symlink_metadata()
        .and_then(|found| if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The entries of a directory; none if it cannot be read.
pub fn children(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// A short path to an open file, for calls that take no descriptor or limit a path's length.
pub fn path_of(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Changes whenever the file's content could have.
pub fn stamp(metadata: &fs::Metadata) -> [u64; 5] {
    let (seconds, nanos) = (metadata.ctime().cast_unsigned(), metadata.ctime_nsec().cast_unsigned());
    [metadata.dev(), metadata.ino(), metadata.size(), seconds, nanos]
}

/// `None` if there is no such file.
pub fn stamp_at(path: &Path) -> Option<[u64; 5]> {
    path.metadata().ok().as_ref().map(stamp)
}
