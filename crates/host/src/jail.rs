//! Working in a tree that someone else made, without being led out of it.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use base::files::path_of;
use rustix::{
    fs::{Mode, OFlags, ResolveFlags},
    io::Errno,
};

/// Of one directory, which are all held in memory.
const MAX_NAMES: usize = 1 << 20;

/// A tree with untrusted content. Paths in it resolve as if it were the root, links included.
pub struct Jail(fs::File);

/// A directory found in a [`Jail`].
pub struct JailedDir(fs::File);

impl Jail {
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self(fs::File::open(root).with_context(|| format!("cannot open {}", root.display()))?))
    }

    pub fn top(&self) -> Result<JailedDir> {
        self.dir("".as_ref())
    }

    pub fn dir(&self, path: &Path) -> Result<JailedDir> {
        let (flags, confined) =
            (OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
        let open = || rustix::fs::openat2(&self.0, Path::new(".").join(path), flags, Mode::empty(), confined);
        // The kernel gives up on a `..` if anything on the machine is renamed or mounted meanwhile.
        let opened =
            std::iter::repeat_with(open).take(100).find(|opened| !matches!(opened, Err(Errno::AGAIN)));
        Ok(JailedDir(opened.unwrap_or(Err(Errno::AGAIN)).map_err(io::Error::from)?.into()))
    }

    /// Like [`Self::dir`], making what is missing, even at the far end of a link.
    pub fn make_dirs(&self, path: &Path) -> Result<JailedDir> {
        self.make_dirs_within(path, 40)
    }

    fn make_dirs_within(&self, path: &Path, links_left: u32) -> Result<JailedDir> {
        let missing = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::NotFound)
        };
        match self.dir(path) {
            Err(error) if missing(&error) && links_left > 0 => {}
            found => return found,
        }
        let (mut walked, mut dir) = (PathBuf::new(), self.top()?);
        for name in path {
            let (next, at) = (walked.join(name), dir.join(name));
            if self.dir(&next).is_err_and(|error| missing(&error)) {
                match fs::read_link(&at) {
                    Ok(target) => drop(self.make_dirs_within(&walked.join(target), links_left - 1)?),
                    Err(_) => fs::create_dir(&at)
                        .and_then(|()| fs::set_permissions(&at, PermissionsExt::from_mode(0o755)))?,
                }
            }
            (dir, walked) = (self.dir(&next)?, next);
        }
        Ok(dir)
    }
}

impl JailedDir {
    /// A path to one entry, good while this value lives. The entry may be a link to anywhere,
    /// so use only calls that do not follow the last component.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        path_of(&self.0).join(name)
    }

    pub fn file(&self) -> &fs::File {
        &self.0
    }

    /// Sorted.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let entries = fs::read_dir(path_of(&self.0))?.take(MAX_NAMES + 1);
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        if names.len() > MAX_NAMES {
            return Err(io::Error::other(format!("it has over {MAX_NAMES} entries")));
        }
        names.sort_unstable();
        Ok(names)
    }

    /// `None` if there is no such entry. A link is not followed.
    pub fn find(&self, name: &OsStr) -> io::Result<Option<fs::Metadata>> {
        match self.join(name).symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// `None` unless the entry is a directory itself.
    pub fn child(&self, name: &OsStr) -> io::Result<Option<Self>> {
        match self.open(name, OFlags::DIRECTORY) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => Ok(Some(Self(opened?))),
        }
    }

    /// Fails unless the entry is a regular file itself.
    pub fn read(&self, name: &OsStr) -> io::Result<fs::File> {
        let file = self.open(name, OFlags::NONBLOCK | OFlags::NOCTTY)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    fn open(&self, name: &OsStr, flags: OFlags) -> rustix::io::Result<fs::File> {
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.0, name, flags | OFlags::CLOEXEC, Mode::empty(), confined).map(Into::into)
    }
}
