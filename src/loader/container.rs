//! The container's files, for a thread that has left its mount namespace.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use base::files;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::paths;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct Container {
    root: File,
    /// The release that this program is part of. Its path is the same on the host, because its
    /// programs name their libraries by it.
    pub release: PathBuf,
}

impl Container {
    pub fn open() -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let release = program.ancestors().find(|dir| dir.parent() == Some(&paths::releases()));
        let release = release
            .context("the loader runs from the image that `make image` builds; this program is not in it")?;
        Ok(Self {
            root: File::open("/").context("cannot open the container's root")?,
            release: release.into(),
        })
    }

    /// A path by which the host's side reaches `path`, which must have no absolute links.
    pub fn seen_from_outside(&self, path: &Path) -> PathBuf {
        files::path_of(&self.root).join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Links are followed within the container.
    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        let opened =
            openat2(&self.root, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
        let read = opened
            .map_err(Into::into)
            .and_then(|fd| File::from(fd).take(MAX_FILE_BYTES).read_to_end(&mut content));
        read.map(|_| content).with_context(|| format!("cannot read {} in the container", path.display()))
    }
}
