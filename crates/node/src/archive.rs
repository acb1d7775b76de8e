//! Where records are kept: in the database, with a copy in each sandbox's directory. The
//! copies let the agent account for every sandbox when the database is damaged or cannot be opened.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use base::{Fault, files};
use host::{layout::Layout, mount};
use model::sandbox::Record;

use crate::store::Store;

#[derive(Clone)]
pub struct Archive {
    pub store: Arc<Store>,
    pub layout: Layout,
}

impl Archive {
    pub fn open(layout: &Layout) -> Result<Self> {
        Ok(Self { store: Arc::new(Store::open(&layout.database())?), layout: layout.clone() })
    }

    /// Whether a sandbox could be recorded now.
    pub fn check(&self) -> Result<(), Fault> {
        self.layout.check_disk()?;
        self.store.fault().map_or(Ok(()), Err)
    }

    /// For a new sandbox. Nothing is made for it unless this succeeds.
    pub fn begin(&self, record: &Record) -> Result<()> {
        self.store.put(record)?;
        // The boot reports it if this has failed.
        files::make_dir(&self.layout.sandbox(&record.id)).and_then(|()| self.write_copy(record)).ok();
        Ok(())
    }

    /// Fails if the database does, and writes the copy all the same.
    pub fn put(&self, record: &Record) -> Result<()> {
        let stored = self.store.put(record);
        self.write_copy(record).ok();
        stored
    }

    /// An allocation's must survive a power cut, or the control plane could be told of two endings.
    fn write_copy(&self, record: &Record) -> Result<()> {
        let replace = if record.allocation().is_some() { files::replace_durably } else { files::swap_in };
        replace(&self.layout.record_copy(&record.id), serde_json::to_vec(record)?)
    }

    fn read_copy(&self, id: &str) -> Option<Record> {
        let copy = files::read(&self.layout.record_copy(id)).ok()?;
        serde_json::from_str(&copy).ok().filter(|record: &Record| record.id == id)
    }

    /// The copy goes first, or it could bring the record back.
    pub fn forget(&self, id: &str) -> Result<()> {
        mount::remove_dir(&self.layout.sandbox(id))?;
        self.store.delete::<Record>(id)
    }

    /// The latest of each record, from either place. It brings the other up to date if it can.
    pub fn recover(&self) -> Vec<Record> {
        let stored = self.store.all::<Record>().unwrap_or_default();
        let mut records: BTreeMap<_, _> =
            stored.into_iter().map(|record| (record.id.clone(), record)).collect();
        let progress = |record: &Record| (record.version, record.ending().is_some());
        for dir in files::children(&self.layout.sandboxes()) {
            let Some(id) = dir.file_name().and_then(|id| id.to_str()) else { continue };
            match (self.read_copy(id), records.get(id)) {
                (Some(copy), known) if known.is_none_or(|known| progress(known) < progress(&copy)) => {
                    self.store.put(&copy).ok();
                    records.insert(copy.id.clone(), copy);
                }
                (None, Some(known)) => drop(self.write_copy(known)),
                _ => {}
            }
        }
        records.into_values().collect()
    }
}
