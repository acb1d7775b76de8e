//! Applying tar layers to a tree, whiteouts included.
//!
//! The kernel resolves each entry's directory inside the tree, and the last component is never
//! followed, so no name, link or whiteout can reach outside.

use std::{
    collections::{BTreeSet, HashSet},
    ffi::OsStr,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, BufWriter, Read, Write},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base::{
    files,
    text::{one_line, quoted},
};
use host::jail::{Jail, JailedDir};
use rustix::fs::{CWD, FileType, Mode};
use tar::{Entry, EntryType};

use crate::{
    allowance::Allowance,
    attributes,
    headers::{Metered, Pax},
    sparse,
};

/// AUFS's own directories, which old layers have at their top, and hard links may point into.
const AUFS_DIRECTORIES: [&str; 2] = [".wh..wh.plnk", ".wh..wh.orph"];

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

pub struct Unpacker<'a> {
    tree: Jail,
    allowance: Allowance<'a>,
    /// Hashes of the paths that the current layer has written to or below. Its whiteouts hide
    /// only what lower layers put there, in whatever order the entries come.
    written: HashSet<u64>,
    /// Checksums of the paths of the devices that were left out, whose hard links are left out with them.
    devices: BTreeSet<u32>,
    has_linked: bool,
    hasher: RandomState,
}

fn checksum(path: &Path) -> u32 {
    crc32fast::hash(path.as_os_str().as_bytes())
}

fn path_in(pax: &Pax, key: &str) -> Option<PathBuf> {
    pax.get(key).map(|name| OsStr::from_bytes(name).into())
}

/// The oldest archives mark a directory only by the slash that its name ends in.
fn kind(entry: &Entry<'_, impl Read>) -> EntryType {
    match entry.header().entry_type() {
        EntryType::Regular if entry.size() == 0 && entry.path_bytes().ends_with(b"/") => EntryType::Directory,
        kind => kind,
    }
}

impl<'a> Unpacker<'a> {
    /// `devices` are those that lower layers have left out of `tree`.
    pub fn new(tree: &Path, allowance: Allowance<'a>, devices: BTreeSet<u32>) -> Result<Self> {
        let (written, hasher) = Default::default();
        Ok(Self { tree: Jail::open(tree)?, allowance, written, devices, has_linked: false, hasher })
    }

    /// With the devices that have been left out by now, and whether it has met a hard link.
    pub fn finish(self) -> (Allowance<'a>, BTreeSet<u32>, bool) {
        (self.allowance, self.devices, self.has_linked)
    }

    pub fn apply(&mut self, layer: impl Read) -> Result<()> {
        self.written.clear();
        let (reader, meter) = Metered::new(layer);
        let mut archive = tar::Archive::new(reader);
        for entry in archive.entries()? {
            let mut entry = match entry {
                Ok(entry) => entry,
                // Some builders end a layer with the last byte of its last file.
                Err(_) if meter.has_ended_in_padding() => break,
                Err(error) => bail!("it is not a readable tar stream: {}", one_line(&error.to_string())),
            };
            let pax = meter.take_header()?;
            let named = path_in(&pax, "GNU.sparse.name").or_else(|| path_in(&pax, "path"));
            let path = confine(&named.unwrap_or(entry.path()?.into_owned()));
            self.allowance.charge(entry.size().max(sparse::size(&pax).unwrap_or(0)))?;
            self.apply_entry(&path, &mut entry, &pax).with_context(|| quoted(&path.to_string_lossy()))?;
            io::copy(&mut entry, &mut io::sink())?;
            meter.expect_header();
        }
        let root = self.tree.dir("".as_ref())?;
        AUFS_DIRECTORIES.iter().try_for_each(|name| files::remove(&root.join(name)))
    }

    /// A layer need not list an entry's parents, even where a lower layer has a file in their place.
    fn make_parents(&self, parent: &Path) -> Result<JailedDir> {
        self.tree.make_dirs(parent).or_else(|error| {
            let mut places = parent.ancestors().filter_map(|path| path.parent().zip(path.file_name()));
            let (dir, name) =
                places.find_map(|(dir, name)| Some((self.tree.dir(dir).ok()?, name))).ok_or(error)?;
            if dir.join(name).symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                files::remove(&dir.join(name))?;
            }
            self.tree.make_dirs(parent)
        })
    }

    fn apply_entry(&mut self, path: &Path, entry: &mut Entry<'_, impl Read>, pax: &Pax) -> Result<()> {
        let kind = kind(entry);
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return if kind.is_dir() {
                self.create(&self.tree.dir(path)?.join("."), path, entry, pax)
            } else {
                Ok(())
            };
        };
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let hidden = name.as_bytes().strip_prefix(b".wh.");
        let dir = match hidden {
            Some(_) if self.tree.dir(parent).is_err() => return Ok(()),
            _ => self.make_parents(parent)?,
        };
        let modified = dir.join(".").metadata()?.modified()?;
        match hidden {
            Some(b".wh..opq") => self.hide_children(&dir.join("."), parent)?,
            Some(b"" | b"." | b"..") => bail!("it is not a valid whiteout"),
            Some(name) => {
                self.hide(&dir.join(OsStr::from_bytes(name)), &parent.join(OsStr::from_bytes(name)))?
            }
            None => {
                self.create(&dir.join(name), path, entry, pax)?;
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

    fn create(&mut self, at: &Path, path: &Path, entry: &mut Entry<'_, impl Read>, pax: &Pax) -> Result<()> {
        let kind = kind(entry);
        let target = path_in(pax, "linkpath").or(entry.link_name()?.map(|target| target.into_owned()));
        let target = target.context("the link has no target");
        if kind.is_dir() && at.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            return attributes::clear(at).and_then(|()| attributes::set(at, entry.header(), pax));
        }
        // GNU tar stores a file that it is given twice as a link to itself.
        if kind.is_hard_link() && target.as_ref().is_ok_and(|target| confine(target) == path) {
            return Ok(());
        }
        files::remove(at)?;
        self.devices.remove(&checksum(path));
        match kind {
            EntryType::Directory => fs::create_dir(at)?,
            EntryType::Symlink => symlink(target?, at)?,
            EntryType::Link => return self.link(at, &confine(&target?)),
            EntryType::Fifo => rustix::fs::mknodat(CWD, at, FileType::Fifo, Mode::empty(), 0)?,
            // A sandbox must not open the host's devices, and overlayfs would read one as a whiteout.
            EntryType::Char | EntryType::Block => {
                self.devices.insert(checksum(path));
                return Ok(());
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => match sparse::size(pax) {
                Some(size) => sparse::write(pax, size, &mut *entry, File::create_new(at)?)?,
                None => {
                    let mut file = BufWriter::with_capacity(128 << 10, File::create_new(at)?);
                    ensure!(
                        io::copy(entry, &mut file)? == entry.size(),
                        "the layer ends in the middle of it"
                    );
                    file.flush()?;
                }
            },
            other => bail!("it has the unknown entry type {other:?}"),
        }
        attributes::set(at, entry.header(), pax)
    }

    fn link(&mut self, at: &Path, target: &Path) -> Result<()> {
        self.has_linked = true;
        let (parent, name) =
            target.parent().zip(target.file_name()).context("it is a hard link to the root")?;
        match self.tree.dir(parent).and_then(|dir| Ok(fs::hard_link(dir.join(name), at)?)) {
            Err(_) if self.devices.contains(&checksum(target)) => Ok(()),
            linked => {
                linked.with_context(|| format!("cannot link it to {}", quoted(&target.to_string_lossy())))
            }
        }
    }
}
