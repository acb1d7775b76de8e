//! A whole tree on its way out. It travels as entries: only the agent writes tar.

use std::{
    collections::{HashMap, hash_map},
    fs::{File, Metadata},
    io::Read,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use super::{
    codec::Bytes,
    files::{Files, describe_as, names_in, open_regular},
    paths::{PATH, RESERVED},
    protocol::{Entry, Kind, Message},
    refusal::{EINVAL, EIO, ENOENT, Explain, Result, refuse},
};

pub struct Export<'a, 'b> {
    files: &'a mut Files<'b>,
    /// Whether owners, hard links and FIFOs are sent.
    is_exact: bool,
    owner: (u32, u32),
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), Bytes>,
}

impl<'a, 'b> Export<'a, 'b> {
    pub fn new(files: &'a mut Files<'b>, is_exact: bool) -> Self {
        Self { files, is_exact, owner: (0, 0), linked: HashMap::new() }
    }

    /// A directory as `.` and all below it; anything else under its own name. No link below `path` is followed.
    pub fn run(mut self, path: &Path, follow: bool) -> Result<()> {
        let real =
            if path.is_symlink() && !follow { path.into() } else { path.canonicalize().on("find", path)? };
        // Their sizes are made up, so each would arrive empty.
        if real.starts_with("/proc") || real.starts_with("/sys") {
            return refuse(
                EINVAL,
                format!("{path:?} is not a file on a disk; read it with a command, such as cat"),
            );
        }
        let found = real.symlink_metadata().on("find", path)?;
        let name = if found.is_dir() { ".".as_ref() } else { path.file_name().unwrap_or_default() };
        self.send(&real, name.as_ref(), &found)?;
        // Depth first, as tar expects: it sets a directory's time as soon as an entry outside it comes.
        let below = |dir: &Path| {
            names_in(&real.join(dir)).map(|names| names.iter().rev().map(|name| dir.join(name)).collect())
        };
        let mut pending: Vec<PathBuf> = if found.is_dir() { below("".as_ref())? } else { Vec::new() };
        while let Some(name) = pending.pop() {
            let at = real.join(&name);
            let found = match at.symlink_metadata().on("find", &at) {
                _ if Path::new(PATH).parent() == Some(&at) => continue,
                Err(refusal) if refusal.errno == ENOENT => continue,
                found => found?,
            };
            self.send(&at, &name, &found)?;
            if found.is_dir() && !RESERVED.iter().any(|reserved| at == Path::new(reserved)) {
                pending.append(&mut below(&name)?);
            }
        }
        Ok(())
    }

    fn send(&mut self, path: &Path, name: &Path, found: &Metadata) -> Result<()> {
        let mut entry = describe_as(path, name, found);
        if self.is_exact {
            self.make_exact(&mut entry, found);
            let (uid, gid) = (found.uid(), found.gid());
            if std::mem::replace(&mut self.owner, (uid, gid)) != (uid, gid) {
                Message::Owner { uid, gid }.write(self.files.channel)?;
            }
        }
        let size = if entry.kind == Kind::File { entry.size } else { 0 };
        self.files.send(entry)?;
        // Of a file that has grown since it was described, the part that it had then.
        if size > 0
            && self.files.send_content(open_regular(path, File::options().read(true))?.take(size), path)?
                < size
        {
            return refuse(EIO, format!("{path:?} shrank while it was read"));
        }
        Ok(())
    }

    fn make_exact(&mut self, entry: &mut Entry, found: &Metadata) {
        if found.file_type().is_fifo() {
            entry.kind = Kind::Fifo;
        } else if found.is_file() && found.nlink() > 1 {
            match self.linked.entry((found.dev(), found.ino())) {
                hash_map::Entry::Occupied(first) => {
                    (entry.kind, entry.target) = (Kind::HardLink, first.get().clone())
                }
                hash_map::Entry::Vacant(place) => _ = place.insert(entry.path.clone()),
            }
        }
    }
}
