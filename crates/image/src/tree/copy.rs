//! Writing changes as a lower layer for overlayfs, with whiteouts and opaque directories and nothing else of its own.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use base::files;
use host::jail::{Jail, JailedDir};
use rustix::{
    fs::{CWD, FileType, Mode, SeekFrom, XattrFlags},
    io::Errno,
};

use super::{Entry, TREE, Visitor};
use crate::attributes;

pub(super) struct Copier {
    here: JailedDir,
    parents: Vec<JailedDir>,
    /// Has one more name for each file that has several, so that no path has to be remembered.
    links: PathBuf,
}

impl Copier {
    pub fn new(to: &Path) -> Result<Self> {
        let (tree, links) = (to.join(TREE), to.join("links"));
        files::make_dir(&tree).and_then(|()| files::make_dir(&links))?;
        Ok(Self { here: Jail::open(&tree)?.top()?, parents: Vec::new(), links })
    }

    pub fn finish(self, merged: &JailedDir) -> Result<()> {
        attributes::copy(&merged.join("."), &merged.file().metadata()?, &self.here.join("."))?;
        files::remove(&self.links)
    }
}

impl Visitor for Copier {
    fn enter(&mut self, entry: &Entry<'_>, is_opaque: bool) -> Result<()> {
        fs::create_dir(self.here.join(entry.name))?;
        let made = self.here.child(entry.name)?.context("it has vanished")?;
        if is_opaque {
            rustix::fs::fsetxattr(made.file(), "trusted.overlay.opaque", b"y", XattrFlags::empty())?;
        }
        self.parents.push(std::mem::replace(&mut self.here, made));
        Ok(())
    }

    fn leave(&mut self, entry: &Entry<'_>) -> Result<()> {
        self.here = self.parents.pop().context("it was never entered")?;
        attributes::copy(&entry.at(), entry.found, &self.here.join(entry.name))
    }

    fn add(&mut self, entry: &Entry<'_>) -> Result<()> {
        let to = self.here.join(entry.name);
        let link = entry.link().map(|(device, inode)| self.links.join(format!("{device}-{inode}")));
        if let Some(first) = link.as_ref().filter(|link| link.symlink_metadata().is_ok()) {
            return Ok(fs::hard_link(first, to)?);
        }
        if entry.found.is_symlink() {
            symlink(fs::read_link(entry.at())?, &to)?;
        } else if entry.found.is_file() {
            copy_with_holes(&entry.dir.read(entry.name)?, &File::create_new(&to)?, entry.found.len())?;
        } else {
            rustix::fs::mknodat(CWD, &to, FileType::Fifo, Mode::empty(), 0)?;
        }
        attributes::copy(&entry.at(), entry.found, &to)?;
        Ok(link.map_or(Ok(()), |link| fs::hard_link(to, link))?)
    }

    fn remove(&mut self, name: &OsStr) -> Result<()> {
        Ok(rustix::fs::mknodat(self.here.file(), name, FileType::CharacterDevice, Mode::empty(), 0)?)
    }
}

fn copy_with_holes(mut from: &File, mut to: &File, length: u64) -> Result<()> {
    let mut end = 0;
    while end < length {
        let start = match rustix::fs::seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    Ok(to.set_len(length)?)
}
