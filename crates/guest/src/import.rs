//! A whole tree on its way in. It travels as entries: only the agent reads tar.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{lchown, symlink},
    },
    path::{Path, PathBuf},
};

use super::{
    codec::Bytes,
    files::{Files, keep_link_to_dir, set_mode},
    protocol::{Entry, Kind, Message, malformed},
    refusal::{EEXIST, ENOTDIR, Explain, Result, refuse},
    sparse::Sparse,
    sys,
};

fn path_of(bytes: &Bytes) -> &Path {
    OsStr::from_bytes(&bytes.0).as_ref()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Add,
    Overwrite,
    /// Overwrites too, but no file by a directory, and makes holes.
    Exact {
        follow: bool,
    },
}

/// What is set on an entry once it has been made.
#[derive(Clone, Copy)]
struct Attributes {
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
    mtime_ns: i64,
}

pub struct Import<'a, 'b> {
    files: &'a mut Files<'b>,
    /// With no link in it.
    root: PathBuf,
    manner: Manner,
    /// Absent while entries are to belong to the workload's user.
    owner: Option<(u32, u32)>,
    /// They are finished last, since each new entry changes its directory's time.
    directories: Vec<(PathBuf, Attributes)>,
}

impl<'a, 'b> Import<'a, 'b> {
    pub fn run(files: &'a mut Files<'b>, root: &Path, parents: bool, manner: Manner) -> Result<()> {
        if parents || !root.is_dir() {
            if parents { files.make_dirs(root) } else { files.make_dir(root) }?;
        }
        let root = root.canonicalize().on("find", root)?;
        let mut import = Self { files, root, manner, owner: None, directories: Vec::new() };
        let mut checked = None;
        loop {
            match Message::read(import.files.channel)? {
                Message::Owner { uid, gid } => import.owner = Some((uid, gid)),
                Message::Entry { entry } => {
                    // The directory that is uploaded into keeps its own mode.
                    let Some(parent) = path_of(&entry.path).parent() else { continue };
                    if checked.as_deref() != Some(parent) {
                        import.make_way(parent)?;
                    }
                    import.put(&entry)?;
                    // A new link may have changed where the same words lead.
                    checked = (entry.kind != Kind::Symlink).then(|| parent.to_owned());
                }
                Message::Done => break,
                _ => return Err(malformed().into()),
            }
        }
        import.directories.iter().rev().try_for_each(|(dir, attributes)| import.finish(dir, *attributes))
    }

    fn is_exact(&self) -> bool {
        matches!(self.manner, Manner::Exact { .. })
    }

    /// Whether `link` leads to a directory that the upload could have named itself, as /bin does to /usr/bin.
    fn stays_inside(&self, link: &Path) -> bool {
        link.canonicalize().is_ok_and(|real| real.is_dir() && real.starts_with(&self.root))
    }

    fn make_way(&self, below: &Path) -> Result<()> {
        let mut dir = self.root.clone();
        for name in below {
            dir.push(name);
            match dir.symlink_metadata() {
                Ok(found) if found.is_dir() || self.stays_inside(&dir) => {}
                Ok(_) => return self.in_the_way(&dir),
                Err(_) => self.files.make_dir(&dir)?,
            }
        }
        Ok(())
    }

    fn in_the_way(&self, path: &Path) -> Result<()> {
        let root = &self.root;
        refuse(
            ENOTDIR,
            format!("{path:?} is in the way, and is a file or a link that leads to no directory in {root:?}"),
        )
    }

    fn put(&mut self, entry: &Entry) -> Result<()> {
        let (named, is_dir) = (self.root.join(path_of(&entry.path)), entry.kind == Kind::Directory);
        let follows = self.manner == Manner::Exact { follow: true } && entry.kind == Kind::File;
        let path = &follows.then(|| named.canonicalize().ok()).flatten().unwrap_or(named);
        let mode = (entry.kind != Kind::Symlink).then_some(entry.mode);
        let attributes = Attributes { owner: self.owner, mode, mtime_ns: entry.mtime_ns };
        match path.symlink_metadata() {
            Ok(there) if is_dir && there.is_dir() => {
                // Without the archive's owners, /usr would be given to the workload's user.
                self.directories.extend(self.owner.map(|_| (path.clone(), attributes)));
                return Ok(());
            }
            Ok(_) if is_dir && self.stays_inside(path) => return Ok(()),
            Ok(_) if self.manner == Manner::Add => return refuse(EEXIST, format!("{path:?} exists")),
            Ok(_) if is_dir && (self.is_exact() || path.is_dir()) => return self.in_the_way(path),
            Ok(there) if self.is_exact() && entry.kind == Kind::File && !there.is_dir() => {
                return keep_link_to_dir(path).and_then(|()| self.replace(path, entry.size, attributes));
            }
            Ok(_) if entry.kind == Kind::Symlink => fs::remove_file(path).on("replace", path)?,
            Ok(_) => keep_link_to_dir(path).and_then(|()| fs::remove_file(path).on("replace", path))?,
            Err(_) => {}
        }
        match entry.kind {
            Kind::Directory => {
                self.directories.push((path.clone(), attributes));
                return self.files.make_dir(path);
            }
            Kind::HardLink => {
                return fs::hard_link(self.root.join(path_of(&entry.target)), path).on("create", path);
            }
            Kind::Symlink => symlink(path_of(&entry.target), path).on("create", path)?,
            Kind::Fifo => sys::make_fifo(path).on("create", path)?,
            Kind::File => self.receive(path, path, entry.size)?,
            Kind::Other => return Err(malformed().into()),
        }
        self.finish(path, attributes)
    }

    /// What is at `path` stays until the new file is whole.
    fn replace(&mut self, path: &Path, size: u64, attributes: Attributes) -> Result<()> {
        let draft = &path.with_file_name(format!(".holdfast-{}", std::process::id()));
        self.receive(draft, path, size)?;
        let placed =
            self.finish(draft, attributes).and_then(|()| fs::rename(draft, path).on("replace", path));
        placed.inspect_err(|_| drop(fs::remove_file(draft)))
    }

    /// Leaves nothing `at` if it fails. Errors name `path`.
    fn receive(&mut self, at: &Path, path: &Path, size: u64) -> Result<()> {
        let file = File::create_new(at).on("create", path)?;
        self.fill(&file, path, size).inspect_err(|_| drop(fs::remove_file(at)))
    }

    fn fill(&mut self, mut file: &File, path: &Path, size: u64) -> Result<()> {
        let mut received = 0;
        let sink: &mut dyn Write = if self.is_exact() { &mut Sparse(file) } else { &mut file };
        while received < size {
            let Message::Data { bytes } = Message::read(self.files.channel)? else {
                return Err(malformed().into());
            };
            sink.write_all(&bytes.0).on("write", path)?;
            received += bytes.0.len() as u64;
        }
        if file.metadata()?.len() < size { file.set_len(size).on("write", path) } else { Ok(()) }
    }

    /// The owner goes first, since changing it clears the set-id bits.
    fn finish(&self, path: &Path, Attributes { owner, mode, mtime_ns }: Attributes) -> Result<()> {
        match owner {
            Some((uid, gid)) => lchown(path, Some(uid), Some(gid)).on("set the owner of", path),
            None => self.files.give(path),
        }?;
        mode.map(|mode| set_mode(path, mode)).transpose()?;
        sys::set_modified(path, mtime_ns).on("set the time of", path)
    }
}
