//! Taking a snapshot of a sandbox. All of this blocks.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base::{files, quantity::format_bytes};
use host::{
    clock, facts,
    jail::{Jail, JailedDir},
    mount::Overlay,
    tool,
};
use image::{
    HasRoom, Hold,
    snapshots::{Draft, SnapshotError, Stored},
    tree::{Changes, Index},
};
use model::{
    image::{Defaults, Image},
    owner::Owner,
    sandbox::{Amounts, Record, Request},
    snapshot::{Binding, Checkpoint, MAX_LAYERS, Snapshot},
};

use crate::{
    Machine,
    root::{self, Root},
};

/// For the memory of the largest machine to reach a slow disk.
pub(crate) const CHECKPOINT_TIME: Duration = Duration::from_secs(30 * 60);

pub struct Wish<'a> {
    /// How the snapshot asks to be run, if not as the sandbox's image does.
    pub defaults: Option<Defaults>,
    /// For a checkpoint, the features of the sandbox's helper.
    pub memory: Option<Vec<String>>,
    pub has_room: HasRoom<'a>,
}

/// All that had to be read from the sandbox.
pub struct Captured {
    draft: Draft,
    image: Option<Image>,
    checkpoint: Option<Checkpoint>,
    _below: Option<Hold>,
}

/// The top of `lowers` laid on one another.
fn view(lowers: &[PathBuf]) -> Result<Option<JailedDir>> {
    let overlay = (lowers.len() > 1).then(|| Overlay::new(lowers, None)).transpose()?;
    overlay
        .as_ref()
        .map(Overlay::root)
        .or(lowers.first().cloned())
        .map(|top| Jail::open(&top)?.top())
        .transpose()
}

impl Machine {
    /// What a checkpoint that is made now is bound to.
    pub fn binding(&self) -> Result<Binding> {
        let runsc = self.runtime.current()?;
        Ok(Binding {
            runsc_digest: runsc.digest(),
            runsc_version: runsc.version.clone(),
            cpu_features: facts::cpu_features()?,
        })
    }

    /// Nothing may be running in the sandbox: it is held still, or has ended.
    pub fn capture(
        &self,
        record: &Record,
        Wish { defaults, memory, has_room }: Wish<'_>,
    ) -> Result<Captured> {
        let _below = record.image().map(|image| self.images.hold(image, false)).transpose()?;
        let checkpoint = memory.map(|features| self.describe_checkpoint(record, features)).transpose()?;
        let lies_on = if record.layers().len() < MAX_LAYERS { record.layers() } else { &[] };
        let changes = self.changes(record, lies_on.len(), checkpoint.is_some())?;
        let survey = changes.survey().context("cannot read its files")?;

        let memory_bytes = checkpoint.as_ref().and_then(|_| self.usage(record).memory_bytes).unwrap_or(0);
        let bytes = Draft::layer_bytes(&survey) + memory_bytes;
        let no_room = format!(
            "it needs {} while it is written, and the disk of state_dir has no room for that",
            format_bytes(bytes)
        );
        ensure!(has_room(bytes), SnapshotError::NoRoom(no_room));

        let mut draft = Draft::new(&self.layout.scratch())?;
        if checkpoint.is_some() {
            files::make_dir(&draft.memory_dir())?;
            let to = format!("--image-path={}", draft.memory_dir().display());
            // Compression would take several times as long, and the sandbox is still for all of it.
            let arguments = ["checkpoint", "--leave-running", "--compression=none", &to];
            let saved =
                self.shim(&record.id).runsc(&arguments, |runsc| tool::capture(runsc, "", CHECKPOINT_TIME));
            saved.context("gVisor could not save its memory")?;
        }
        // To save its memory, gVisor writes out what it has cached of files.
        let survey = if checkpoint.is_some() { changes.survey()? } else { survey };
        draft.write_layer(&survey).context("cannot copy its files")?;
        let image = record.image().cloned().map(|image| Image {
            layers: [std::slice::from_ref(&draft.id), lies_on].concat(),
            defaults: defaults.unwrap_or(image.defaults),
            ..image
        });
        Ok(Captured { draft, image, checkpoint, _below })
    }

    /// Brings it to the disk. The sandbox may have gone on by now. `quota` bounds all of `owner`'s snapshots.
    pub fn store_snapshot(
        &self,
        record: &Record,
        captured: Captured,
        owner: Option<&Owner>,
        quota: Option<u64>,
    ) -> Result<Arc<Stored>> {
        let Captured { mut draft, mut image, mut checkpoint, _below } = captured;
        let layer = draft.seal_layer()?;
        if let Some(checkpoint) = &mut checkpoint {
            checkpoint.memory.extend(draft.seal_memory()?);
        }
        if let Some(image) = &mut image {
            image.digest = image::digesting::digest_of(format!("{} {}", draft.id, layer.checksum).as_bytes());
        }
        let snapshot = Snapshot {
            id: draft.id.clone(),
            image,
            sandbox: record.id.clone(),
            parent: record.environment().map(|environment| environment.reference.clone()).unwrap_or_default(),
            created_ms: clock::unix_millis(),
            layer,
            checkpoint,
            owner: owner.cloned(),
        };
        self.images.snapshots.store(draft, &snapshot, quota)
    }

    fn describe_checkpoint(&self, record: &Record, helper_features: Vec<String>) -> Result<Checkpoint> {
        let (binding, spec) = (self.binding()?, &record.spec);
        ensure!(
            self.shim(&record.id).launch()?.runsc_digest.as_ref() == Some(&binding.runsc_digest),
            "it was started by an older holdfast, or by another runsc than the one that is installed, so its memory could not be restored; `holdfast commit` keeps its files"
        );
        let limits = Amounts { storage_bytes: spec.storage_limit, ..spec.request.limits };
        let requests = Amounts {
            storage_bytes: spec.storage_limit.map(|_| spec.charge.ephemeral_storage_bytes),
            ..spec.request.requests
        };
        Ok(Checkpoint {
            memory: Default::default(),
            binding,
            request: Request { limits, requests, lifetime: spec.lifetime, ..spec.request.clone() },
            pids_limit: spec.pids_limit,
            mounts: record.mounts.clone(),
            helper_features,
        })
    }

    /// Against the image with the lowest `kept_layers` of the record's layers. Processes go on with the helper
    /// that they have mapped, so a checkpoint's layer is `with_helper`.
    fn changes(&self, record: &Record, kept_layers: usize, with_helper: bool) -> Result<Changes> {
        let lowers = self.lowers(record)?;
        let (flattened, below) = lowers.split_at(record.layers().len() - kept_layers);
        let root = Root::within(&self.shim(&record.id).0);
        let (merged, upper, index) = if record.has_files() {
            let (overlay, upper) = self.open_kept_files(record)?;
            (Jail::open(&overlay.root())?.top()?, upper, Index::default())
        } else {
            let (upper, index) =
                (Jail::open(&root.writable.join("upper"))?.top()?, Index::read(&root.writable));
            (root.open()?.top()?, upper, index)
        };
        let helper = with_helper.then(|| self.helper_layer()).transpose()?;
        let above = helper.iter().chain(flattened).map(|layer| Jail::open(layer)?.top());
        let secrets = record.spec.request.secret_paths.iter().map(|path| path.trim_start_matches('/'));
        let left_out = root::FURNISHED.into_iter().chain((!with_helper).then_some(guest::DIR)).chain(secrets);
        Ok(Changes {
            merged,
            below: view(below)?,
            above: [Ok(upper)].into_iter().chain(above).collect::<Result<_>>()?,
            index,
            left_out: left_out.map(|path| Path::new(path).into()).collect(),
        })
    }
}
