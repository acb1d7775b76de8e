//! A local tree as a tar stream.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read, Write},
    mem::ManuallyDrop,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tar::{Builder, EntryType};

use image::tar_entry::TarEntry;

/// No link is followed. Sockets and devices are left out.
pub fn pack(source: &Path, name: &Path, tar: impl Write) -> Result<()> {
    // A builder that is dropped would end the archive as if it were whole.
    let (mut builder, mut linked) = (ManuallyDrop::new(Builder::new(tar)), HashMap::new());
    let mut pending = vec![(source.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let mut add = || {
            let is_dir = append(&mut builder, &mut linked, &path, &name)?;
            for entry in is_dir.then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
                pending.push(entry.map(|entry| (entry.path(), name.join(entry.file_name())))?);
            }
            anyhow::Ok(())
        };
        add().with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(builder.finish()?)
}

/// `linked` has the first name of each file that has several. Returns whether it is a directory.
fn append(
    to: &mut Builder<impl Write>,
    linked: &mut HashMap<(u64, u64), PathBuf>,
    path: &Path,
    name: &Path,
) -> Result<bool> {
    let found = path.symlink_metadata()?;
    let first = (found.is_file() && found.nlink() > 1)
        .then(|| linked.entry((found.dev(), found.ino())).or_insert_with(|| name.into()).clone());
    let (kind, target) = match (found.file_type(), first.filter(|first| first != name)) {
        (_, Some(first)) => (EntryType::Link, first),
        (kind, _) if kind.is_symlink() => (EntryType::Symlink, fs::read_link(path)?),
        (kind, _) if kind.is_file() => (EntryType::Regular, PathBuf::new()),
        (kind, _) if kind.is_dir() => (EntryType::Directory, PathBuf::new()),
        (kind, _) if kind.is_fifo() => (EntryType::Fifo, PathBuf::new()),
        _ => return Ok(false),
    };
    let (size, target) = (if kind.is_file() { found.len() } else { 0 }, target.as_os_str().as_bytes());
    let owner = (found.uid(), found.gid());
    let entry = TarEntry { path: name, kind, mode: found.mode(), owner, mtime: found.mtime(), size, target };
    if !kind.is_file() {
        return Ok(entry.append(to, io::empty()).map(|()| kind.is_dir())?);
    }
    let mut content = File::open(path)?.take(size);
    entry.append(to, &mut content)?;
    ensure!(content.limit() == 0, "it shrank while it was read");
    Ok(false)
}
