//! A tree's entries as a tar stream.

use std::{
    collections::{HashMap, hash_map},
    fs,
    io::{self, Read, Write},
    os::unix::{
        ffi::OsStringExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::PathBuf,
};

use anyhow::{Result, ensure};
use tar::{Builder, EntryType};

use super::Entry;
use crate::{attributes, tar_entry::TarEntry};

pub struct Packer<W: Write> {
    tar: Builder<W>,
    /// Whether owners, extended attributes, hard links and FIFOs are kept.
    is_exact: bool,
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    pub fn new(to: W, is_exact: bool) -> Self {
        Self { tar: Builder::new(to), is_exact, first_names: HashMap::new() }
    }

    /// For a further name of a file, the first.
    fn first_name(&mut self, entry: &Entry<'_>) -> Option<PathBuf> {
        match self.first_names.entry(entry.link().filter(|_| self.is_exact)?) {
            hash_map::Entry::Occupied(first) => return Some(first.get().clone()),
            hash_map::Entry::Vacant(place) => place.insert(entry.path.into()),
        };
        None
    }

    pub fn add(&mut self, entry: &Entry<'_>) -> Result<()> {
        let Entry { path, found, .. } = *entry;
        let (kind, target) = match self.first_name(entry) {
            Some(first) => (EntryType::Link, first),
            None if found.is_symlink() => (EntryType::Symlink, fs::read_link(entry.at())?),
            None if found.is_dir() => (EntryType::Directory, PathBuf::new()),
            None if found.is_file() => (EntryType::Regular, PathBuf::new()),
            None if found.file_type().is_fifo() && self.is_exact => (EntryType::Fifo, PathBuf::new()),
            None => return Ok(()),
        };
        if self.is_exact {
            let named = |(name, value)| {
                Ok((format!("{}{}", attributes::PAX_PREFIX, String::from_utf8(name)?), value))
            };
            let records =
                attributes::extended(&entry.at())?.into_iter().map(named).collect::<Result<Vec<_>>>()?;
            self.tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
        }
        let owner = if self.is_exact { (found.uid(), found.gid()) } else { (0, 0) };
        let (size, target) =
            (if kind.is_file() { found.len() } else { 0 }, &target.into_os_string().into_vec());
        let header = TarEntry { path, kind, mode: found.mode(), owner, mtime: found.mtime(), size, target };
        if size == 0 {
            return Ok(header.append(&mut self.tar, io::empty())?);
        }
        let mut content = entry.dir.read(entry.name)?.take(size);
        header.append(&mut self.tar, &mut content)?;
        ensure!(content.limit() == 0, "it shrank while it was read");
        Ok(())
    }

    pub fn finish(self) -> io::Result<W> {
        self.tar.into_inner()
    }
}
