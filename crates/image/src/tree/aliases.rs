//! The other names of an image's hard-linked file. When a sandbox changes such a file, overlayfs keeps the
//! copy in its index and gives the upper only the name that was used, though every name shows the change.

use std::{collections::HashSet, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use base::files;
use host::jail::JailedDir;
use rustix::fs::Timespec;

use super::{Entry, walk};
use crate::attributes;

/// The files in an overlay's index, by the time of their last change, which is all that the overlay shows of their own.
#[derive(Default)]
pub struct Index(HashSet<(i64, i64)>);

impl Index {
    /// `writable` has the overlay's `work` directory.
    pub fn read(writable: &Path) -> Self {
        let copies = files::children(&writable.join("work/index"));
        let found = copies.iter().filter_map(|copy| copy.symlink_metadata().ok());
        Self(found.map(|found| (found.ctime(), found.ctime_nsec())).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Another file that was changed in the same tick passes too, and is in the upper already.
    pub(super) fn has(&self, entry: &Entry<'_>) -> bool {
        !entry.found.is_dir() && self.0.contains(&(entry.found.ctime(), entry.found.ctime_nsec()))
    }
}

/// Brings every such name into the upper, which can then be read without the index. Nothing may be using `merged`.
pub fn settle(merged: &JailedDir, writable: &Path) -> Result<()> {
    let (index, mut touched) = (Index::read(writable), HashSet::new());
    if index.is_empty() {
        return Ok(());
    }
    walk(merged, "".as_ref(), &mut |entry| {
        // Touching one name changes the time by which the next would be known.
        let file = (entry.found.dev(), entry.found.ino());
        if index.has(entry) || touched.contains(&file) {
            touched.insert(file);
            let time = Timespec { tv_sec: entry.found.mtime(), tv_nsec: entry.found.mtime_nsec() };
            attributes::set_time(&entry.at(), time)?;
        }
        Ok(true)
    })
}
