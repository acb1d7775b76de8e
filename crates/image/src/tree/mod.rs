//! Reading a tree that untrusted code has written. No link is followed, and each step is taken from an open
//! directory, so not even a tree that changes meanwhile can lead outside itself.

mod aliases;
mod changes;
mod copy;
mod pack;

use std::{
    ffi::OsStr,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub use aliases::{Index, settle};
use anyhow::{Context, Result, ensure};
use base::text::quoted;
pub use changes::{Changes, Survey};
use host::jail::JailedDir;
pub use pack::Packer;

/// The directory in a layer's filesystem that is the layer.
pub const TREE: &str = "tree";
/// Each level holds a few descriptors, and a part of the stack.
const MAX_DEPTH: usize = 256;

/// One name in a directory.
pub struct Entry<'a> {
    pub dir: &'a JailedDir,
    pub name: &'a OsStr,
    /// From the top of the tree.
    pub path: &'a Path,
    pub found: &'a Metadata,
}

impl Entry<'_> {
    /// For calls that do not follow the last component.
    pub(crate) fn at(&self) -> PathBuf {
        self.dir.join(self.name)
    }

    /// What tells its file from every other, if that has several names.
    fn link(&self) -> Option<(u64, u64)> {
        (!self.found.is_dir() && self.found.nlink() > 1).then(|| (self.found.dev(), self.found.ino()))
    }
}

/// What is told of the changes in a tree.
trait Visitor {
    /// An opaque directory hides what is below it. Its entries follow, and then its [`Self::leave`].
    fn enter(&mut self, entry: &Entry<'_>, is_opaque: bool) -> Result<()>;
    fn leave(&mut self, entry: &Entry<'_>) -> Result<()>;
    /// A regular file, a link or a FIFO.
    fn add(&mut self, entry: &Entry<'_>) -> Result<()>;
    fn remove(&mut self, name: &OsStr) -> Result<()>;
}

fn shown(path: &Path) -> String {
    quoted(&Path::new("/").join(path).to_string_lossy())
}

fn descend(dir: &JailedDir, name: &OsStr, path: &Path) -> Result<JailedDir> {
    ensure!(path.iter().count() <= MAX_DEPTH, "{} is nested more than {MAX_DEPTH} deep", shown(path));
    dir.child(name).with_context(|| shown(path))?.with_context(|| format!("{} has vanished", shown(path)))
}

/// Visits all below `dir`, which is at `path`, each directory before its entries. `visit` says whether to enter one.
pub fn walk(dir: &JailedDir, path: &Path, visit: &mut dyn FnMut(&Entry<'_>) -> Result<bool>) -> Result<()> {
    for name in &dir.names().with_context(|| shown(path))? {
        let path = &path.join(name);
        let Some(found) = &dir.find(name).with_context(|| shown(path))? else { continue };
        if visit(&Entry { dir, name, path, found }).with_context(|| shown(path))? && found.is_dir() {
            walk(&descend(dir, name, path)?, path, visit)?;
        }
    }
    Ok(())
}
