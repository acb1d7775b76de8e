//! Whether a source may have a layer that is stored already.
//!
//! Anyone can write a digest into a manifest, and have a registry of their own say that it has the blob. A source must
//! therefore give the layer's bytes, unless it is a registry that has given them before, and says that this client may read them.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    Progress, layer,
    manifest::{Layer, Location},
    source::Source,
};

/// A blob that was read to its end, and found to hold a layer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    /// `None` for a file on the node.
    registry: Option<String>,
    blob: String,
    size: Option<u64>,
    content: String,
}

pub type Origins = BTreeSet<Origin>;

impl Origin {
    /// `None` if the layer's file has no digest of its own.
    pub fn of(source: &dyn Source, layer: &Layer) -> Option<Self> {
        let Location::Blob(blob) = &layer.location else { return None };
        let (registry, content) = (source.registry().map(String::from), layer.content.to_string());
        Some(Self { registry, blob: blob.to_string(), size: layer.size, content })
    }

    /// Fails unless `source` has the layer. Returns its origin there, if that is not `known` yet.
    pub fn prove(
        source: &dyn Source,
        layer: &Layer,
        known: &Origins,
        (progress, max_bytes): (&Progress, u64),
    ) -> Result<Option<Self>> {
        let origin = Self::of(source, layer);
        let is_known = origin.as_ref().is_some_and(|origin| known.contains(origin));
        if let (true, Location::Blob(blob), Some(size)) = (is_known, &layer.location, layer.size)
            && source.offers(blob, size)?
        {
            return Ok(None);
        }
        let has_that_content =
            |origin: &Self| known.iter().any(|one| one.blob == origin.blob && one.content == origin.content);
        if origin.as_ref().is_some_and(has_that_content) {
            layer::check_blob(source, layer, progress)?;
        } else {
            layer::check(source, layer, progress, max_bytes)?;
        }
        Ok(origin.filter(|_| !is_known))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use model::image::digest::Digest;

    use super::*;
    use crate::source::Stream;

    const SECRET: &[u8] = b"the private layer";

    /// It says that it has every blob.
    struct Registry {
        host: &'static str,
        gives: &'static [u8],
        downloads: Cell<u32>,
    }

    impl Source for Registry {
        fn file(&self, _: &str) -> Result<Stream<'_>> {
            self.downloads.update(|count| count + 1);
            Ok(Box::new(self.gives))
        }

        fn registry(&self) -> Option<&str> {
            Some(self.host)
        }

        fn offers(&self, _: &Digest, _: u64) -> Result<bool> {
            Ok(true)
        }
    }

    /// For a blob that is claimed to hold the secret: whether it passes and is new, and the number of downloads.
    fn attempt(host: &'static str, blob: &[u8], gives: &'static [u8]) -> (Option<bool>, u32) {
        let claim = |blob| Layer {
            location: Location::Blob(Digest::of(blob)),
            size: Some(20),
            content: Digest::of(SECRET),
        };
        let registry = |host| Registry { host, gives, downloads: Cell::default() };
        let (known, source) =
            (Origin::of(&registry("home"), &claim(SECRET)).into_iter().collect(), registry(host));
        let proven = Origin::prove(&source, &claim(blob), &known, (&Progress::default(), 100));
        (proven.ok().map(|origin| origin.is_some()), source.downloads.get())
    }

    #[test]
    fn only_the_registry_that_gave_a_blob_is_taken_at_its_word() {
        assert_eq!(attempt("home", SECRET, b""), (Some(false), 0));
        assert_eq!(attempt("other", SECRET, SECRET), (Some(true), 1));
        assert_eq!(attempt("other", SECRET, b"a guess"), (None, 1));
        assert_eq!(attempt("home", b"my own", b"my own"), (None, 1));
    }
}
