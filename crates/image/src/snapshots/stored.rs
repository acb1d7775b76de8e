//! One snapshot's directory: while it is written, and afterwards.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, ensure};
use base::{files, lock, quantity::MIB, random};
use host::{disk, mount};
use model::{
    owner::Owner,
    snapshot::{Seal, Snapshot},
};
use tempfile::TempDir;

use super::seal;
use crate::tree::{Survey, TREE};

const DOCUMENT: &str = "snapshot.json";
const LAYER: &str = "layer.ext4";
const MEMORY: &str = "memory";
const MOUNT_POINT: &str = "mounted";

/// It is removed unless it is stored.
pub struct Draft {
    pub id: String,
    pub(super) dir: TempDir,
    layer: Option<mount::Draft>,
}

impl Draft {
    pub fn new(scratch: &Path) -> Result<Self> {
        let dir = tempfile::tempdir_in(scratch).context("cannot make a work directory")?;
        Ok(Self { id: random::id(), dir, layer: None })
    }

    /// What a layer takes while it is written, with ext4's own tables.
    pub fn layer_bytes(survey: &Survey<'_>) -> u64 {
        survey.bytes + survey.bytes / 4 + 4 * MIB
    }

    pub fn write_layer(&mut self, survey: &Survey<'_>) -> Result<()> {
        let file = self.dir.path().join(LAYER);
        disk::make_ext4(&file, Self::layer_bytes(survey))?;
        survey.copy(&self.layer.insert(mount::Draft::open(&file)?).root())
    }

    /// For runsc's files.
    pub fn memory_dir(&self) -> PathBuf {
        self.dir.path().join(MEMORY)
    }

    pub fn seal_layer(&mut self) -> Result<Seal> {
        self.layer.take().map(mount::Draft::finish).transpose().context("cannot finish its layer")?;
        seal::seal(&self.dir.path().join(LAYER))
    }

    pub fn seal_memory(&self) -> Result<Vec<(String, Seal)>> {
        let sealed = |entry: std::fs::DirEntry| {
            Ok((entry.file_name().to_string_lossy().into(), seal::seal(&entry.path())?))
        };
        let all = std::fs::read_dir(self.memory_dir())?.map(|entry| sealed(entry?)).collect();
        files::sync_dir(&self.memory_dir()).and(all)
    }

    pub(super) fn describe(&self, snapshot: &Snapshot) -> Result<()> {
        files::replace_durably(&self.dir.path().join(DOCUMENT), serde_json::to_vec(snapshot)?)
    }
}

/// A file's stamp when it was last verified, with what was wrong then.
type Verdict = (Option<[u64; 5]>, Option<String>);

/// It is not collected while anyone holds this.
pub struct Stored {
    pub id: String,
    dir: PathBuf,
    /// Or why that cannot be read.
    document: Result<Snapshot, String>,
    verified: Mutex<HashMap<PathBuf, Verdict>>,
    /// Held while a file is read through, so that many starts read it once.
    verifying: Mutex<()>,
    mounting: Mutex<()>,
}

impl Stored {
    pub(super) fn load(dir: PathBuf, id: &str) -> Self {
        let read = || {
            let file = dir.join(DOCUMENT);
            // The parser's own words could quote a variable.
            let snapshot = serde_json::from_str::<Snapshot>(&files::read(&file)?).ok();
            snapshot
                .filter(|snapshot| snapshot.id == id)
                .with_context(|| format!("{} makes no sense", file.display()))
        };
        let (document, (verified, verifying, mounting)) =
            (read().map_err(|error| format!("{error:#}")), Default::default());
        Self { id: id.into(), dir, document, verified, verifying, mounting }
    }

    pub fn snapshot(&self) -> Result<&Snapshot> {
        self.document.as_ref().map_err(|cause| anyhow::Error::msg(cause.clone()))
    }

    pub fn owner(&self) -> Option<&Owner> {
        self.document.as_ref().ok()?.owner.as_ref()
    }

    pub fn memory_dir(&self) -> PathBuf {
        self.dir.join(MEMORY)
    }

    /// What it takes on the disk, without the layers that it lies on.
    pub fn bytes(&self) -> u64 {
        let memory =
            |snapshot: &Snapshot| if self.memory_dir().exists() { snapshot.memory_bytes() } else { 0 };
        self.snapshot().map_or(0, |snapshot| snapshot.layer.bytes + memory(snapshot))
    }

    fn files(&self, with_memory: bool) -> Result<Vec<(PathBuf, Seal)>> {
        let snapshot = self.snapshot()?;
        let memory =
            snapshot.checkpoint.iter().filter(|_| with_memory).flat_map(|checkpoint| &checkpoint.memory);
        let memory = memory.map(|(name, seal)| (self.memory_dir().join(name), *seal));
        Ok([(self.dir.join(LAYER), snapshot.layer)].into_iter().chain(memory).collect())
    }

    /// For files that this agent has just sealed.
    pub(super) fn trust(&self) -> Result<()> {
        let stamped =
            self.files(true)?.into_iter().map(|(file, _)| (file.clone(), (files::stamp_at(&file), None)));
        lock(&self.verified).extend(stamped);
        Ok(())
    }

    /// It reads only the files that it has not read as they are now.
    pub fn verify(&self, with_memory: bool) -> Result<()> {
        for (file, seal) in self.files(with_memory)? {
            let stamp = files::stamp_at(&file);
            let is_sound = || lock(&self.verified).get(&file) == Some(&(stamp, None));
            if !is_sound() {
                let _turn = lock(&self.verifying);
                let outcome = if is_sound() { Ok(()) } else { seal::verify(&file, seal) };
                lock(&self.verified)
                    .insert(file, (stamp, outcome.as_ref().err().map(|error| format!("{error:#}"))));
                outcome?;
            }
        }
        Ok(())
    }

    /// Fails with the damage that is known of, and reads no file through.
    pub fn glance(&self, with_memory: bool) -> Result<()> {
        for (file, seal) in self.files(with_memory)? {
            ensure!(
                file.metadata().is_ok_and(|found| found.len() == seal.length),
                "{} is missing or cut",
                file.display()
            );
            if let Some((stamp, Some(damage))) = lock(&self.verified).get(&file) {
                ensure!(*stamp != files::stamp_at(&file), "{damage}");
            }
        }
        Ok(())
    }

    /// Returns its layer's directory.
    pub fn mount(&self) -> Result<PathBuf> {
        let (point, _once) = (self.dir.join(MOUNT_POINT), lock(&self.mounting));
        if !mount::is_mounted(&point) {
            mount::ext4_read_only(&self.dir.join(LAYER), &point)?;
        }
        Ok(point.join(TREE))
    }

    /// Running sandboxes are not disturbed: an overlay holds on to its lowers by itself.
    pub(super) fn unmount(&self) -> Result<()> {
        mount::unmount(&self.dir.join(MOUNT_POINT))
    }
}
