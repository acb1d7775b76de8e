//! A plain directory as an image.

use std::{
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base::files;
use host::mount;
use sha2::{Digest, Sha256};

use crate::allowance::Allowance;

/// With these, an entry stands for another. A layer cannot carry them either.
const ORDERS_TO_OVERLAYFS: [&str; 2] = ["trusted.overlay.redirect", "trusted.overlay.metacopy"];

/// Checks the tree against the limits. Returns its real path, and an id that changes whenever any
/// file in it does.
pub fn survey(dir: &Path, state_dir: &Path, allowance: &mut Allowance<'_>) -> Result<(PathBuf, String)> {
    let root = dir.canonicalize()?;
    ensure!(root.is_dir(), "it is not a directory");
    ensure!(!state_dir.starts_with(&root), "it contains the agent's own state directory");
    let (mut id, mut pending) = (Sha256::new(), vec![root.clone()]);
    while let Some(path) = pending.pop() {
        let unreadable = || format!("cannot read {}", path.display());
        let metadata = path.symlink_metadata().with_context(unreadable)?;
        allowance.charge(if metadata.is_file() { metadata.size() / metadata.nlink().max(1) } else { 0 })?;
        let has = |name: &&str| rustix::fs::lgetxattr(&path, *name, &mut [0_u8; 0]).is_ok();
        if let Some(name) = ORDERS_TO_OVERLAYFS.into_iter().find(has) {
            bail!(
                "{} has the attribute {name}, which would give orders to overlayfs; remove it",
                path.display()
            );
        }
        id.update(path.as_os_str().as_bytes());
        id.update([0]);
        files::stamp(&metadata).iter().for_each(|number| id.update(number.to_le_bytes()));
        if metadata.is_dir() {
            ensure!(
                path == root || !mount::is_mounted(&path),
                "something is mounted at {}; unmount it first",
                path.display()
            );
            let names =
                std::fs::read_dir(&path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut children: Vec<PathBuf> = names.with_context(unreadable)?;
            children.sort();
            pending.extend(children);
        }
    }
    Ok((root, hex::encode(id.finalize())))
}
