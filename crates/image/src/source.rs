//! Where an image's parts come from.

use std::{fs::File, io::Read, os::unix::fs::OpenOptionsExt, path::PathBuf};

use anyhow::{Context, Result, ensure};
use model::image::digest::Digest;

pub type Stream<'a> = Box<dyn Read + 'a>;

pub trait Source {
    /// A file by its path in a layout or an archive.
    fn file(&self, path: &str) -> Result<Stream<'_>>;

    fn blob(&self, digest: &Digest) -> Result<Stream<'_>> {
        self.file(&format!("blobs/{}/{}", digest.algorithm, digest.hex))
    }

    /// Registries keep manifests apart from other blobs.
    fn manifest(&self, digest: &Digest) -> Result<Stream<'_>> {
        self.blob(digest)
    }

    /// Its host, if it is one.
    fn registry(&self) -> Option<&str> {
        None
    }

    /// Whether it says, without giving it, that this client may read a blob of this size.
    fn offers(&self, _: &Digest, _size: u64) -> Result<bool> {
        Ok(false)
    }
}

pub struct Directory(pub PathBuf);

impl Source for Directory {
    fn file(&self, path: &str) -> Result<Stream<'_>> {
        Ok(Box::new(open_regular(&self.0.join(path))?))
    }
}

/// Refuses pipes and devices, which could keep a reader waiting for ever.
pub fn open_regular(path: &std::path::Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    ensure!(file.metadata()?.is_file(), "{} is not a regular file", path.display());
    Ok(file)
}
