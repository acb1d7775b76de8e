//! Where a group of layers is unpacked: through an overlay on the stored layers below it.
//!
//! The kernel then follows their links, copies up the parents that a layer does not list, and writes the whiteouts. An
//! image's own devices and attributes never reach the upper, so all that it says to overlayfs is the kernel's.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::Result;
use base::files;
use host::{jail::Jail, mount::Overlay};
use rustix::fs::Timespec;

use crate::{allowance::Allowance, attributes, tree};

const METACOPY: &str = "trusted.overlay.metacopy";

pub struct Upper {
    /// With the overlay's `upper` and `work`.
    writable: PathBuf,
    /// `None` for an image's lowest group.
    overlay: Option<Overlay>,
    tree: PathBuf,
}

impl Upper {
    /// `lowers` go from the top down.
    pub fn new(work: &Path, lowers: &[PathBuf]) -> Result<Self> {
        let (writable, tree) = (work.join("writable"), work.join("tree"));
        files::make_dir(&tree)?;
        fs::set_permissions(&tree, PermissionsExt::from_mode(0o755))?;
        let stack = |top: &PathBuf| {
            let overlay = Overlay::new(lowers, Some(&writable))?;
            // An overlay takes the attributes of its top directory from the upper alone.
            attributes::copy(top, &top.metadata()?, &overlay.root().join(".")).map(|()| overlay)
        };
        Ok(Self { overlay: lowers.first().map(stack).transpose()?, writable, tree })
    }

    /// Has the image's files so far.
    pub fn root(&self) -> PathBuf {
        self.overlay.as_ref().map_or_else(|| self.tree.clone(), Overlay::root)
    }

    /// Returns a directory that has what was written, as a lower for overlayfs. `has_linked` is whether a hard link was made.
    pub fn finish(self, has_linked: bool, allowance: &mut Allowance<'_>) -> Result<PathBuf> {
        let Some(overlay) = &self.overlay else { return Ok(self.tree) };
        let (merged, upper) = (Jail::open(&overlay.root())?, self.writable.join("upper"));
        // A lower file that gains or loses a name comes up with all of its names, so that they stay one file.
        if has_linked || !tree::Index::read(&self.writable).is_empty() {
            tree::settle(&merged.top()?, &self.writable)?;
            tree::walk(&Jail::open(&upper)?.top()?, "".as_ref(), &mut |entry| {
                copy_data_up(entry, &merged, allowance).map(|()| true)
            })?;
        }
        // The kernel would refuse the upper itself as a lower while a child that is being started has this overlay open.
        let found = upper.metadata()?;
        for name in Jail::open(&upper)?.top()?.names()? {
            fs::rename(upper.join(&name), self.tree.join(&name))?;
        }
        attributes::copy(&upper, &found, &self.tree)?;
        drop((merged, self.overlay));
        // The index has a further name of each file in it.
        files::remove(&self.writable).map(|()| self.tree)
    }
}

/// The overlay has left the data of a file that was only linked below. `entry` is in the upper.
fn copy_data_up(entry: &tree::Entry<'_>, merged: &Jail, allowance: &mut Allowance<'_>) -> Result<()> {
    let (at, found) = (entry.at(), entry.found);
    if !found.is_file() || rustix::fs::lgetxattr(&at, METACOPY, &mut [0_u8; 0]).is_err() {
        return Ok(());
    }
    allowance.charge(found.len())?;
    let dir = merged.dir(entry.path.parent().unwrap_or(entry.path))?;
    File::options().write(true).custom_flags(nix::libc::O_NOFOLLOW).open(dir.join(entry.name))?;
    rustix::fs::lremovexattr(&at, "trusted.overlay.redirect").ok();
    attributes::set_time(&at, Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() })
}
