//! The metadata with which the archive calls follow the rules of `docker cp`.

use tonic::metadata::MetadataMap;

use crate::KEEP_LINKS;

const EXACT: &str = "holdfast-exact-copy";
const FOLLOW: &str = "holdfast-follow-link";
const NAMED: &str = "holdfast-named-top";
const OWNERS: &str = "holdfast-keep-owners";

#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    pub keep_links: bool,
    /// Hard links and FIFOs are carried too, and a download has the files' owners.
    pub is_exact: bool,
    /// A link is followed where it is a download's path, or in the place of an upload's file.
    pub follow: bool,
    /// A directory is downloaded under its own name, and not as `.`.
    pub is_named: bool,
    /// An upload's entries get the archive's owners, and not the workload's user.
    pub keep_owners: bool,
}

impl Options {
    pub fn read(metadata: &MetadataMap) -> Self {
        let [keep_links, is_exact, follow, is_named, keep_owners] =
            [KEEP_LINKS, EXACT, FOLLOW, NAMED, OWNERS].map(|key| metadata.contains_key(key));
        Self { keep_links, is_exact, follow, is_named, keep_owners }
    }

    pub fn write(self, metadata: &mut MetadataMap) {
        let Self { keep_links, is_exact, follow, is_named, keep_owners } = self;
        let keys = [
            (KEEP_LINKS, keep_links),
            (EXACT, is_exact),
            (FOLLOW, follow),
            (NAMED, is_named),
            (OWNERS, keep_owners),
        ];
        for (key, _) in keys.into_iter().filter(|(_, is_set)| *is_set) {
            metadata.insert(key, 1.into());
        }
    }
}
