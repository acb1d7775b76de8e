//! What a sandbox's root has that the tree below it has not.
//!
//! The content is read through the overlay, so the kernel resolves its own redirects and partial copies, and none
//! of its attributes is carried over. The upper says only where to look.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::{OsStr, OsString},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use host::jail::JailedDir;

use super::{Entry, Visitor, aliases::Index, copy::Copier, descend, shown, walk};

const BLOCK: u64 = 4096;

pub struct Changes {
    /// The root as the sandbox sees it.
    pub merged: JailedDir,
    /// The tree that the new layer is to lie on.
    pub below: Option<JailedDir>,
    /// The layers of the root that are not in `below`, the upper among them.
    pub above: Vec<JailedDir>,
    pub index: Index,
    /// Paths from the top that stay as they are below.
    pub left_out: Vec<PathBuf>,
}

/// Further paths to look at, as a tree of names.
#[derive(Default)]
struct Extra(BTreeMap<OsString, Extra>);

/// One directory in each of the trees.
struct Level<'a> {
    merged: &'a JailedDir,
    /// Absent if all that is in it is new.
    below: Option<&'a JailedDir>,
    above: &'a [JailedDir],
    extra: Option<&'a Extra>,
}

#[derive(Default)]
struct Measure {
    bytes: u64,
    /// For each file with several names, how many of them have not been met.
    unmet: HashMap<(u64, u64), u64>,
}

impl Visitor for Measure {
    fn enter(&mut self, entry: &Entry<'_>, _: bool) -> Result<()> {
        self.add(entry)
    }

    fn leave(&mut self, _: &Entry<'_>) -> Result<()> {
        Ok(())
    }

    fn add(&mut self, entry: &Entry<'_>) -> Result<()> {
        let names = entry.found.nlink();
        let unmet = entry.link().map(|link| self.unmet.entry(link).or_insert(names));
        let is_first = unmet.is_none_or(|unmet| std::mem::replace(unmet, unmet.saturating_sub(1)) == names);
        let data = if is_first { entry.found.blocks() * 512 } else { 0 };
        self.bytes += data.next_multiple_of(BLOCK).max(BLOCK);
        Ok(())
    }

    fn remove(&mut self, _: &OsStr) -> Result<()> {
        self.bytes += BLOCK;
        Ok(())
    }
}

/// Changes that have been measured.
pub struct Survey<'a> {
    changes: &'a Changes,
    extra: Extra,
    /// With a block at least for each entry.
    pub bytes: u64,
}

impl Survey<'_> {
    /// Makes `to`/tree a lower layer for overlayfs.
    pub fn copy(&self, to: &Path) -> Result<()> {
        let mut copier = Copier::new(to)?;
        self.changes.visit(&self.extra, &mut copier)?;
        copier.finish(&self.changes.merged)
    }
}

impl Changes {
    /// A file's names must all be in one layer, so where some are not in the upper, the whole root is searched for them.
    pub fn survey(&self) -> Result<Survey<'_>> {
        let (mut extra, mut measure, index) = (Extra::default(), Measure::default(), &self.index);
        self.visit(&extra, &mut measure)?;
        measure.unmet.retain(|_, unmet| *unmet > 0);
        if !measure.unmet.is_empty() || !index.is_empty() {
            walk(&self.merged, "".as_ref(), &mut |entry| {
                if index.has(entry) || entry.link().is_some_and(|link| measure.unmet.contains_key(&link)) {
                    entry.path.iter().fold(&mut extra, |extra, name| extra.0.entry(name.into()).or_default());
                }
                Ok(true)
            })?;
            measure = Measure::default();
            self.visit(&extra, &mut measure)?;
        }
        Ok(Survey { changes: self, extra, bytes: measure.bytes })
    }

    fn visit(&self, extra: &Extra, visitor: &mut dyn Visitor) -> Result<()> {
        let top = Level {
            merged: &self.merged,
            below: self.below.as_ref(),
            above: &self.above,
            extra: Some(extra),
        };
        self.compare(&top, "".as_ref(), visitor)
    }

    fn compare(&self, level: &Level<'_>, path: &Path, visitor: &mut dyn Visitor) -> Result<()> {
        for name in &level.names().with_context(|| shown(path))? {
            let path = &path.join(name);
            if self.left_out.contains(path) {
                continue;
            }
            let (dir, found) = (level.merged, level.merged.find(name).with_context(|| shown(path))?);
            match &found.filter(is_kept) {
                Some(found) if found.is_dir() => {
                    self.compare_dir(level, &Entry { dir, name, path, found }, visitor)
                }
                Some(found) => visitor.add(&Entry { dir, name, path, found }).with_context(|| shown(path)),
                // A whiteout with nothing below it would be listed as an entry.
                None if level.below.map(|below| below.find(name)).transpose()?.flatten().is_none() => Ok(()),
                None => visitor.remove(name).with_context(|| shown(path)),
            }?;
        }
        Ok(())
    }

    fn compare_dir(&self, level: &Level<'_>, entry: &Entry<'_>, visitor: &mut dyn Visitor) -> Result<()> {
        let Entry { name, path, .. } = *entry;
        let below = level.below.map(|below| below.child(name)).transpose()?.flatten();
        let (mut above, mut is_replaced) = (Vec::new(), false);
        for layer in level.above.iter().filter(|_| below.is_some()) {
            let dir = layer.child(name)?;
            is_replaced |= dir.as_ref().map_or(layer.find(name)?.is_some(), stands_alone);
            above.extend(dir);
        }
        visitor.enter(entry, is_replaced).with_context(|| shown(path))?;
        let inner = Level {
            merged: &descend(level.merged, name, path)?,
            below: below.as_ref().filter(|_| !is_replaced),
            above: &above,
            extra: level.extra.and_then(|extra| extra.0.get(name)),
        };
        self.compare(&inner, path, visitor)?;
        visitor.leave(entry).with_context(|| shown(path))
    }
}

impl Level<'_> {
    /// Those that may differ from what is below.
    fn names(&self) -> Result<BTreeSet<OsString>> {
        let listed = if self.below.is_some() { self.above } else { std::slice::from_ref(self.merged) };
        let mut names: BTreeSet<_> = self.extra.iter().flat_map(|extra| extra.0.keys().cloned()).collect();
        for dir in listed {
            names.extend(dir.names()?);
        }
        Ok(names)
    }
}

/// Devices and sockets are not.
fn is_kept(found: &std::fs::Metadata) -> bool {
    found.is_dir() || found.is_file() || found.is_symlink() || found.file_type().is_fifo()
}

/// Whether a layer's directory is not merged with the one of its name below: it was made anew, or renamed.
fn stands_alone(dir: &JailedDir) -> bool {
    let has = |name| rustix::fs::fgetxattr(dir.file(), name, &mut [0_u8; 0][..]).is_ok();
    has("trusted.overlay.opaque") || has("trusted.overlay.redirect")
}
