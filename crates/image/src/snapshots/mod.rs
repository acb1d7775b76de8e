//! The snapshots on this node. Each is a directory that is written aside, synced and renamed into place, and only
//! then given a name, which is a symbolic link. One with no name stays for as long as something lies on it or uses it.

mod export;
mod seal;
mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::symlink,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use base::{files, lock, quantity::format_bytes, random, text::quoted};
pub use export::Export;
use host::layout::Layout;
use model::{
    image::Image,
    owner::{self, Owner},
    snapshot::Snapshot,
};
pub use stored::{Draft, Stored};

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("there is no snapshot {0}; `holdfast snapshots` lists them")]
    Unknown(String),
    #[error(
        "there is a snapshot {0} already; choose another name, or replace it with --force, which is `replace` in the API"
    )]
    NameTaken(String),
    #[error(
        "the snapshot {0} is damaged: {1}. Remove it with `holdfast snapshots rm {0}`, and make it again"
    )]
    Damaged(String, String),
    #[error("{0}")]
    NoRoom(String),
}

/// What the node's sandboxes and environments need of snapshots, by their ids.
#[derive(Default)]
pub struct Needs {
    pub layers: BTreeSet<String>,
    pub memory: BTreeSet<String>,
}

#[derive(Default)]
struct Index {
    by_id: BTreeMap<String, Arc<Stored>>,
    /// The id for each name.
    names: BTreeMap<String, String>,
}

impl Index {
    fn title(&self, id: &str) -> String {
        self.names.iter().find(|(_, its)| *its == id).map_or(id, |(name, _)| name).into()
    }

    /// Whether this much more would be within `most`, for one owner's snapshots or for all.
    fn check_quota(&self, owner: Option<&Owner>, bytes: u64, most: u64) -> Result<(), SnapshotError> {
        let counted = self.by_id.values().filter(|one| owner::sees(owner, one.owner()));
        let used: u64 = counted.map(|one| one.bytes()).sum();
        if used.saturating_add(bytes) <= most {
            return Ok(());
        }
        let [bytes, used, most] = [bytes, used, most].map(format_bytes);
        Err(SnapshotError::NoRoom(match owner {
            Some(_) => format!(
                "it needs {bytes}, and this client's snapshots take {used} of its quota of {most}; remove some"
            ),
            None => format!(
                "it needs {bytes}, and snapshots take {used} of the {most} that snapshots.max_size allows; remove some with `holdfast snapshots rm`"
            ),
        }))
    }
}

/// All of its methods block.
pub struct Snapshots {
    layout: Layout,
    max_bytes: Option<u64>,
    index: Mutex<Index>,
}

fn names_dir(layout: &Layout) -> PathBuf {
    layout.snapshots().join("names")
}

impl Snapshots {
    pub(crate) fn load(layout: Layout, max_bytes: Option<u64>) -> Self {
        let name_of = |path: &std::path::Path| Some(path.file_name()?.to_str()?.to_owned());
        let stored = |dir: PathBuf| {
            let id = name_of(&dir).filter(|id| random::is_id(id))?;
            Some((id.clone(), Arc::new(Stored::load(dir, &id))))
        };
        let named = |link: PathBuf| Some((name_of(&link)?, name_of(&link.read_link().ok()?)?));
        let mut index = Index {
            by_id: files::children(&layout.snapshots()).into_iter().filter_map(stored).collect(),
            names: files::children(&names_dir(&layout)).into_iter().filter_map(named).collect(),
        };
        // A name whose directory is gone is listed as damaged.
        for id in index.names.values() {
            index
                .by_id
                .entry(id.clone())
                .or_insert_with(|| Arc::new(Stored::load(layout.snapshots().join(id), id)));
        }
        Self { layout, max_bytes, index: Mutex::new(index) }
    }

    /// Each with its name, if it has one.
    pub fn all(&self) -> Vec<(Option<String>, Arc<Stored>)> {
        let index = lock(&self.index);
        let names: BTreeMap<_, _> = index.names.iter().map(|(name, id)| (id, name)).collect();
        index.by_id.values().map(|one| (names.get(&one.id).copied().cloned(), one.clone())).collect()
    }

    /// By its name or its id.
    pub fn find(&self, name: &str) -> Result<Arc<Stored>, SnapshotError> {
        let index = lock(&self.index);
        let id = index.names.get(name).map_or(name, String::as_str);
        index.by_id.get(id).cloned().ok_or_else(|| SnapshotError::Unknown(quoted(name)))
    }

    /// The same, by what `viewer` calls it. Another's is as unknown as one that is not there.
    pub fn find_for(&self, viewer: Option<&Owner>, name: &str) -> Result<Arc<Stored>, SnapshotError> {
        let by_id = || self.find(name).ok().filter(|one| one.id == name && owner::sees(viewer, one.owner()));
        let found = self.find(&owner::full_name(name, viewer)).ok().or_else(by_id);
        found.ok_or_else(|| SnapshotError::Unknown(quoted(name)))
    }

    /// Its name, or else its id.
    pub fn title(&self, id: &str) -> String {
        lock(&self.index).title(id)
    }

    pub fn damaged(&self, id: &str, cause: &anyhow::Error) -> SnapshotError {
        SnapshotError::Damaged(self.title(id), format!("{cause:#}"))
    }

    /// Holds a chain of layers, once it has found them sound, and with `restore` the memory of the first too.
    pub fn verify(&self, layers: &[String], restore: bool) -> Result<Vec<Arc<Stored>>, SnapshotError> {
        let verified = |(depth, id): (usize, &String)| {
            let stored = self.find(id)?;
            stored.verify(restore && depth == 0).map(|()| stored)
        };
        let chain = layers.iter().enumerate().map(verified).collect::<Result<_>>();
        chain.map_err(|cause| self.damaged(layers.first().map_or("", String::as_str), &cause))
    }

    /// Their directories, in the same order.
    pub fn mount(&self, layers: &[String]) -> Result<Vec<PathBuf>> {
        layers.iter().map(|id| self.find(id)?.mount()).collect()
    }

    pub fn check_name_is_free(&self, name: &str) -> Result<(), SnapshotError> {
        if lock(&self.index).names.contains_key(name) {
            Err(SnapshotError::NameTaken(name.into()))
        } else {
            Ok(())
        }
    }

    /// Whether this much more would be within `most` for this owner's snapshots.
    pub fn check_owners_quota(&self, owner: &Owner, bytes: u64, most: u64) -> Result<(), SnapshotError> {
        lock(&self.index).check_quota(Some(owner), bytes, most)
    }

    /// The draft's files have been sealed. It has no name yet. A self-test's is outside the quota.
    pub fn store(&self, draft: Draft, snapshot: &Snapshot, owners_quota: Option<u64>) -> Result<Arc<Stored>> {
        let dir = self.layout.snapshots().join(&draft.id);
        draft.describe(snapshot)?;
        files::make_dir(&names_dir(&self.layout))?;
        let mut index = lock(&self.index);
        let bytes = snapshot.layer.bytes + snapshot.memory_bytes();
        if let Some((owner, most)) = snapshot.owner.as_ref().zip(owners_quota) {
            index.check_quota(Some(owner), bytes, most)?;
        }
        if let Some(most) = self.max_bytes.filter(|_| snapshot.image.is_some()) {
            index.check_quota(None, bytes, most)?;
        }
        fs::rename(draft.dir.path(), &dir).context("cannot move it into place")?;
        let stored = Arc::new(Stored::load(dir, &draft.id));
        index.by_id.insert(draft.id.clone(), stored.clone());
        drop(index);
        stored.trust()?;
        [&self.layout.snapshots(), &self.layout.root].into_iter().try_for_each(|dir| files::sync_dir(dir))?;
        Ok(stored)
    }

    pub fn name(&self, stored: &Stored, name: &str, replace: bool) -> Result<()> {
        let (names, draft) = (names_dir(&self.layout), self.layout.scratch().join(random::id()));
        let mut index = lock(&self.index);
        ensure!(replace || !index.names.contains_key(name), SnapshotError::NameTaken(name.into()));
        let linked =
            symlink(format!("../{}", stored.id), &draft).and_then(|()| fs::rename(&draft, names.join(name)));
        linked.context("cannot give it its name")?;
        index.names.insert(name.into(), stored.id.clone());
        drop(index);
        files::sync_dir(&names)
    }

    /// Takes away the name of the snapshot that has this name or id, and returns that id.
    pub fn unname(&self, given: &str) -> Result<String> {
        let (id, mut index) = (self.find(given)?.id.clone(), lock(&self.index));
        let name = index.title(&id);
        ensure!(
            name != id,
            "the snapshot {id} has no name, and goes by itself once no sandbox, environment or snapshot uses it"
        );
        files::remove(&names_dir(&self.layout).join(&name))?;
        index.names.remove(&name);
        drop(index);
        files::sync_dir(&names_dir(&self.layout)).map(|()| id)
    }

    /// Removes what has no name, no holder and no use. `needs` is asked while nobody can take a hold.
    pub fn collect(&self, needs: impl FnOnce() -> Result<Needs>) -> Result<()> {
        let mut index = lock(&self.index);
        // Before the needs, since a holder lets go only after it has written its record.
        let held = index.by_id.values().filter(|one| Arc::strong_count(one) > 1).map(|one| one.id.clone());
        let wanted: BTreeSet<String> = index.names.values().cloned().chain(held).collect();
        if index.by_id.keys().all(|id| wanted.contains(id)) {
            return Ok(());
        }
        let Needs { mut layers, mut memory } = needs()?;
        memory.extend(wanted);
        for stored in memory.iter().filter_map(|id| index.by_id.get(id)) {
            layers.insert(stored.id.clone());
            match stored.snapshot() {
                Ok(snapshot) => {
                    layers.extend(snapshot.images().flat_map(|image: &Image| image.layers.clone()))
                }
                // What it lies on is unknown, and it may yet be mended.
                Err(_) => layers.extend(index.by_id.keys().cloned()),
            }
        }
        let (mut leftovers, all) = (Vec::new(), index.by_id.values().cloned().collect::<Vec<_>>());
        for stored in all.iter().filter(|one| !memory.contains(&one.id)) {
            let mut going = stored.memory_dir();
            if !layers.contains(&stored.id) {
                stored.unmount()?;
                index.by_id.remove(&stored.id);
                going = self.layout.snapshots().join(&stored.id);
            }
            leftovers.push(going);
        }
        drop(index);
        // A crash in here leaves a part of a snapshot with no name, which the next agent removes.
        leftovers.iter().try_for_each(|path| files::remove(path))
    }

    pub fn unmount_all(&self) -> Result<()> {
        lock(&self.index).by_id.values().try_for_each(|stored| stored.unmount())
    }
}
