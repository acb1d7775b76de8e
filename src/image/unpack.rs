//! Applying tar layers to a tree, whiteouts included.
//!
//! The kernel resolves each entry's directory inside the tree, and the last component is never
//! followed, so no name, link or whiteout can reach outside.

use std::{
    cell::Cell,
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, BufWriter, Read, Seek, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, lchown, symlink},
    },
    path::{Component, Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{Entry, EntryType};

use crate::{
    config,
    host::{files, jail::Jail, tool::one_line},
    input::{quantity::format_bytes, text::quoted},
};

/// The tar reader keeps an entry's long names and extended attributes in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OverLimit(String);

/// What an image may still add.
pub struct Allowance {
    pub bytes: u64,
    entries: u64,
    too_large: String,
    too_many: String,
}

impl Allowance {
    pub fn new(limits: &config::Images, disk_bytes: u64) -> Self {
        let bytes = limits.max_unpacked_size.min(disk_bytes);
        let limit = if bytes == disk_bytes {
            "what the disk has room for"
        } else {
            "the limit images.max_unpacked_size"
        };
        Self {
            bytes,
            entries: limits.max_entries,
            too_large: format!("it unpacks to more than {}, {limit}", format_bytes(bytes)),
            too_many: format!(
                "it has more than {} entries, the limit images.max_entries",
                limits.max_entries
            ),
        }
    }

    pub fn charge(&mut self, bytes: u64) -> Result<(), OverLimit> {
        self.entries = self.entries.checked_sub(1).ok_or_else(|| OverLimit(self.too_many.clone()))?;
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(|| OverLimit(self.too_large.clone()))?;
        Ok(())
    }
}

/// A reader that gives only as much as its [`Meter`] has allowed.
pub struct Metered<R>(R, Meter);

#[derive(Clone)]
pub struct Meter(Rc<Cell<u64>>);

impl Meter {
    pub fn allow_header(&self) {
        self.0.set(MAX_HEADER_BYTES);
    }
}

impl<R> Metered<R> {
    pub fn new(reader: R) -> (Self, Meter) {
        let meter = Meter(Rc::new(Cell::new(MAX_HEADER_BYTES)));
        (Self(reader, meter.clone()), meter)
    }
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.0.get().checked_sub(length as u64);
        self.1.0.set(left.ok_or_else(|| io::Error::other("an entry's header is larger than 1 MiB"))?);
        Ok(length)
    }
}

impl<R: Seek> Seek for Metered<R> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// `path` as if the tree's root were `/`: relative, and with no `.` or `..` left.
pub fn confine(path: &Path) -> PathBuf {
    let mut confined = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => confined.push(name),
            Component::ParentDir => drop(confined.pop()),
            _ => {}
        }
    }
    confined
}

pub struct Unpacker {
    tree: Jail,
    allowance: Allowance,
    /// Hashes of the paths that the current layer has written to or below. Its whiteouts hide
    /// only what lower layers put there, in whatever order the entries come.
    written: HashSet<u64>,
    hasher: RandomState,
}

impl Unpacker {
    pub fn new(tree: &Path, allowance: Allowance) -> Result<Self> {
        files::make_dir(tree)?;
        fs::set_permissions(tree, PermissionsExt::from_mode(0o755))?;
        Ok(Self { tree: Jail::open(tree)?, allowance, written: HashSet::new(), hasher: RandomState::new() })
    }

    pub fn apply(&mut self, layer: impl Read) -> Result<()> {
        self.written.clear();
        let (reader, meter) = Metered::new(layer);
        let mut archive = tar::Archive::new(reader);
        for entry in archive.entries()? {
            let mut entry = entry.map_err(|error| {
                anyhow!("it is not a readable tar stream: {}", one_line(&error.to_string()))
            })?;
            let path = confine(&entry.path()?);
            self.allowance.charge(entry.size())?;
            meter.0.set(entry.size());
            self.apply_entry(&path, &mut entry).with_context(|| quoted(&path.to_string_lossy()))?;
            io::copy(&mut entry, &mut io::sink())?;
            meter.allow_header();
        }
        Ok(())
    }

    fn apply_entry(&mut self, path: &Path, entry: &mut Entry<'_, impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return if kind.is_dir() { set_metadata(&self.tree.dir(path)?.join("."), entry) } else { Ok(()) };
        };
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let hidden = name.as_bytes().strip_prefix(b".wh.");
        let dir = match hidden {
            Some(_) if self.tree.dir(parent).is_err() => return Ok(()),
            _ => self.tree.make_dirs(parent)?,
        };
        let modified = dir.join(".").metadata()?.modified()?;
        match hidden {
            Some(b".wh..opq") => self.hide_children(&dir.join("."), parent)?,
            Some(b"" | b"." | b"..") => bail!("it is not a valid whiteout"),
            Some(name) => {
                self.hide(&dir.join(OsStr::from_bytes(name)), &parent.join(OsStr::from_bytes(name)))?
            }
            None => {
                self.create(&dir.join(name), entry)?;
                for ancestor in path.ancestors() {
                    if !self.written.insert(self.hasher.hash_one(ancestor)) {
                        break;
                    }
                }
            }
        }
        // The directory keeps the time that its own entry gave it.
        Ok(dir.file().set_modified(modified)?)
    }

    /// Removes what lower layers have at `at`, which is `path` in the image.
    fn hide(&self, at: &Path, path: &Path) -> Result<()> {
        if !self.written.contains(&self.hasher.hash_one(path)) {
            return files::remove(at);
        }
        if at.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            self.hide_children(at, path)
        } else {
            Ok(())
        }
    }

    fn hide_children(&self, at: &Path, path: &Path) -> Result<()> {
        let names = fs::read_dir(at)?
            .map(|child| child.map(|child| child.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.iter().try_for_each(|name| self.hide(&at.join(name), &path.join(name)))
    }

    fn create(&self, at: &Path, entry: &mut Entry<'_, impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_dir() && at.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            return set_metadata(at, entry);
        }
        files::remove(at)?;
        let link_target =
            entry.link_name()?.map(|target| target.into_owned()).context("the link has no target");
        match kind {
            EntryType::Directory => fs::create_dir(at)?,
            EntryType::Symlink => symlink(link_target?, at)?,
            EntryType::Link => {
                let target = confine(&link_target?);
                let (parent, name) =
                    target.parent().zip(target.file_name()).context("it is a hard link to the root")?;
                let linked = self.tree.dir(parent).and_then(|dir| Ok(fs::hard_link(dir.join(name), at)?));
                return linked
                    .with_context(|| format!("cannot link it to {}", quoted(&target.to_string_lossy())));
            }
            EntryType::Fifo => rustix::fs::mknodat(CWD, at, FileType::Fifo, Mode::empty(), 0)?,
            // A sandbox cannot open an image's devices, and overlayfs would read one as a whiteout.
            EntryType::Char | EntryType::Block => return Ok(()),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = BufWriter::with_capacity(128 << 10, File::create_new(at)?);
                ensure!(io::copy(entry, &mut file)? == entry.size(), "the layer ends in the middle of it");
                file.flush()?;
            }
            other => bail!("it has the unknown entry type {other:?}"),
        }
        set_metadata(at, entry)
    }
}

fn set_metadata(at: &Path, entry: &mut Entry<'_, impl Read>) -> Result<()> {
    let header = entry.header();
    let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).context("its owner's id is out of range");
    // First the owner, since changing it clears the set-id bits and file capabilities.
    lchown(at, Some(id(header.uid())?), Some(id(header.gid())?))?;
    if !header.entry_type().is_symlink() {
        fs::set_permissions(at, PermissionsExt::from_mode(header.mode()? & 0o7777))?;
    }
    let time = Timespec { tv_sec: header.mtime().unwrap_or(0).try_into().unwrap_or(0), tv_nsec: 0 };
    for field in entry.pax_extensions()?.into_iter().flatten().flatten() {
        // Other names could give orders to the host's overlayfs or its security module.
        let name = field.key_bytes().strip_prefix(b"SCHILY.xattr.");
        if let Some(name) = name.filter(|name| name.starts_with(b"user.") || *name == b"security.capability")
        {
            match rustix::fs::lsetxattr(at, name, field.value_bytes(), XattrFlags::empty()) {
                Ok(()) | Err(rustix::io::Errno::NOTSUP | rustix::io::Errno::PERM) => {}
                Err(error) => bail!("cannot set one of its extended attributes: {error}"),
            }
        }
    }
    Ok(rustix::fs::utimensat(
        CWD,
        at,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}
