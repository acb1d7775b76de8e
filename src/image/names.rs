//! What each reference meant when it was last resolved.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Image;
use crate::store::{Document, Store};

/// A job that writes one image to a new path each time must not grow the table for ever.
const MAX_NAMES_OF_ONE: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Resolved {
    pub reference: String,
    pub image: Image,
    /// Of the manifest or index that a registry had under this name.
    #[serde(default)]
    pub top_digest: Option<String>,
}

impl Document for Resolved {
    const TABLE: &'static str = "image_references";

    fn id(&self) -> &str {
        &self.reference
    }
}

pub fn remember(store: &Store, reference: String, image: &Image, top_digest: Option<String>) -> Result<()> {
    if store
        .get::<Resolved>(&reference)?
        .is_some_and(|known| known.image == *image && known.top_digest == top_digest)
    {
        return Ok(());
    }
    forget(store, &image.id, MAX_NAMES_OF_ONE - 1)?;
    store.put(&Resolved { reference, image: image.clone(), top_digest })
}

/// Forgets all but the newest `keep` names of an image.
pub fn forget(store: &Store, id: &str, keep: usize) -> Result<()> {
    let names = store.all::<Resolved>()?.into_iter().rev().filter(|name| name.image.id == id);
    names.skip(keep).try_for_each(|name| store.delete::<Resolved>(&name.reference))
}
