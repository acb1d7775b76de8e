//! The stored layers, which images share. Each is a directory that holds one group of an image's layers as a lower
//! for overlayfs. It is built aside from verified content and renamed into place, and stays while an image lists it
//! or an import holds it.

pub mod groups;
mod origin;
mod upper;

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};
use base::{files, lock};
use host::layout::Layout;
use model::image::Format;
pub use origin::{Origin, Origins};
use serde::{Deserialize, Serialize};
pub use upper::Upper;

use crate::{
    allowance::Amount,
    directory::{self, MOUNT_ENDING, ending},
    holds::{Held, Holds},
};

const ENDING: &str = "layer";
const DOCUMENT: &str = "layer.json";
/// Of one stored layer. Each registry that has it adds one for each of its layers, and a further one only costs a download.
const MAX_ORIGINS: usize = 1024;

/// What is known of a stored layer.
#[derive(Serialize, Deserialize)]
pub struct About {
    pub format: Format,
    pub disk_bytes: u64,
    /// How many of an image's layers it holds.
    pub layers: usize,
    /// What it and all below it count against the limits of an image.
    pub unpacked: Amount,
    /// Those that it and all below it have left out.
    pub devices: BTreeSet<u32>,
    pub origins: Origins,
}

/// All of its methods block.
pub struct Layers {
    layout: Layout,
    pub holds: Holds,
    /// Held while a stored layer's document is written, or the layer is moved into place.
    changing: Mutex<()>,
}

impl Layers {
    pub fn new(layout: Layout) -> Self {
        Self { layout, holds: Holds::default(), changing: Mutex::default() }
    }

    fn dir(&self, key: &str) -> PathBuf {
        self.layout.images().join(key).with_extension(ENDING)
    }

    pub fn has(&self, key: &str) -> bool {
        self.dir(key).exists()
    }

    /// Its lock is the turn to fetch the layer from `registry`. Each registry has its own turn, so that one which only
    /// claims to have a layer cannot keep others waiting.
    pub fn turn(&self, key: &str, registry: Option<&str>) -> Held {
        self.holds.take(&format!("{key} from {}", registry.unwrap_or_default()))
    }

    pub fn about(&self, key: &str) -> Result<About> {
        let file = self.dir(key).join(DOCUMENT);
        serde_json::from_str(&files::read(&file)?).with_context(|| {
            format!("{} is damaged; remove the images that share that layer", file.display())
        })
    }

    /// `built` is a directory that has its files under the name of their format. It must be held.
    pub fn store(&self, key: &str, built: &Path, about: &About) -> Result<()> {
        files::replace_durably(&built.join(DOCUMENT), serde_json::to_vec(about)?)?;
        let changing = lock(&self.changing);
        if self.has(key) {
            // It has come from another registry meanwhile.
            drop(changing);
            return self.add_origins(key, about.origins.clone());
        }
        fs::rename(built, self.dir(key)).context("cannot move a layer into the cache")?;
        drop(changing);
        files::sync_dir(&self.layout.images())
    }

    pub fn add_origins(&self, key: &str, origins: Origins) -> Result<()> {
        let _changing = lock(&self.changing);
        let mut about = self.about(key)?;
        about.origins.extend(origins);
        if about.origins.len() > MAX_ORIGINS {
            return Ok(());
        }
        files::replace_durably(&self.dir(key).join(DOCUMENT), serde_json::to_vec(&about)?)
    }

    /// The directories of these, which are listed from the bottom up, from the top down.
    pub fn mount(&self, keys: &[String]) -> Result<Vec<PathBuf>> {
        let one = |key: &String| {
            let dir = self.dir(key);
            let tree = dir.join(ending(Format::Directory));
            if tree.exists() {
                return Ok(tree);
            }
            directory::mount_once(&dir.join(ending(Format::Erofs)), dir.with_extension(MOUNT_ENDING))
        };
        keys.iter().rev().map(one).collect()
    }

    /// Removes those that are neither held nor `listed`, and returns what they took of the disk.
    pub fn collect(&self, listed: impl FnOnce() -> Result<HashSet<String>>) -> Result<u64> {
        let holds = self.holds.freeze();
        let (listed, mut bytes, mut going) = (listed()?, 0, Vec::new());
        let unused = directory::list(&self.layout.images())?
            .into_iter()
            .filter(|(key, ending)| ending == ENDING && !holds.has(key) && !listed.contains(key));
        let set_aside = unused.map(|(key, _)| key).try_for_each(|key| {
            bytes += self.about(&key).map_or(0, |about| about.disk_bytes);
            directory::unmount(&self.dir(&key).with_extension(MOUNT_ENDING))?;
            directory::set_aside(&self.dir(&key), &self.layout).map(|aside| going.push(aside))
        });
        drop(holds);
        going.iter().try_for_each(|aside| files::remove(aside)).and(set_aside).map(|()| bytes)
    }
}
