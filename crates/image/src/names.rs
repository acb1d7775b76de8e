//! What each reference meant when it was last resolved.

use anyhow::Result;
use model::image::Image;
use serde::{Deserialize, Serialize};

/// A job that writes one image to a new path each time must not grow the table for ever.
const MAX_NAMES_OF_ONE: usize = 32;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Resolved {
    pub reference: String,
    pub image: Image,
    /// Of the manifest or index that a registry had under this name.
    #[serde(default)]
    pub top_digest: Option<String>,
    /// It was pulled with a login that came with the request.
    #[serde(default)]
    pub is_private: bool,
}

/// Where the names are kept.
pub trait Names: Send + Sync {
    fn get(&self, reference: &str) -> Result<Option<Resolved>>;
    /// In the order in which they were last written.
    fn all(&self) -> Result<Vec<Resolved>>;
    fn put(&self, name: &Resolved) -> Result<()>;
    fn delete(&self, reference: &str) -> Result<()>;
}

pub fn remember(store: &dyn Names, name: &Resolved) -> Result<()> {
    if store.get(&name.reference)?.as_ref() == Some(name) {
        return Ok(());
    }
    forget(store, &name.image.id, MAX_NAMES_OF_ONE - 1)?;
    store.put(name)
}

/// Forgets all but the newest `keep` names of an image.
pub fn forget(store: &dyn Names, id: &str, keep: usize) -> Result<()> {
    let names = store.all()?.into_iter().rev().filter(|name| name.image.id == id);
    names.skip(keep).try_for_each(|name| store.delete(&name.reference))
}
