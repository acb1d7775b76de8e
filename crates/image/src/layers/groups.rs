//! Which of an image's layers are stored together, and under what key.
//!
//! Whether a group ends after a layer depends only on the layers up to that one, so images on one base agree on the
//! base's groups, in whatever order they come.

use std::ops::Range;

use base::quantity::MIB;
use model::{
    image::{Format, digest::Digest},
    snapshot,
};

use crate::manifest::Layer;

/// Less than this is cheaper to fetch again than to give a file, a loop device and a mount of its own.
const LEAST_BYTES: u64 = MIB;
/// Each group makes a start a little slower. After this many, a group must also be this share of all that is below it.
const PLENTY: usize = 16;
/// The last takes all the layers that are left. 256 layers of one size make fewer.
const MAX_GROUPS: usize = 64;
/// The one more is the guest helper, or the upper of kept files.
const _: () = assert!(MAX_GROUPS + snapshot::MAX_LAYERS < host::mount::MAX_LOWERS);

#[derive(Debug, PartialEq)]
pub struct Group {
    /// Stands for the content of its layers and of all below them, since a layer's meaning depends on those.
    pub key: String,
    pub layers: Range<usize>,
}

/// From the bottom up. An image with no layers has one empty group.
pub fn of(layers: &[Layer], format: Format) -> Vec<Group> {
    let (mut ends, mut below, mut pending) = (Vec::new(), 0_u64, 0_u64);
    for (end, layer) in (1..layers.len()).zip(layers) {
        pending = pending.saturating_add(layer.size.unwrap_or(LEAST_BYTES));
        let share = if ends.len() < PLENTY { 0 } else { below / PLENTY as u64 };
        if pending >= LEAST_BYTES.max(share) && ends.len() + 1 < MAX_GROUPS {
            ends.push(end);
            below = below.saturating_add(std::mem::take(&mut pending));
        }
    }
    // No configuration begins like this, so no key is an image's id.
    let (mut key, mut start) = (<&str>::from(format).to_owned(), 0);
    let group = |end| {
        let range = std::mem::replace(&mut start, end)..end;
        let contents: String =
            layers[range.clone()].iter().map(|layer| format!(" {}", layer.content)).collect();
        key = Digest::of(format!("layers on {key}:{contents}").as_bytes()).hex;
        Group { key: key.clone(), layers: range }
    };
    ends.into_iter().chain([layers.len()]).map(group).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::manifest::Location;

    /// Layers of one size have the same content.
    fn groups(sizes: &[u64]) -> Vec<Group> {
        let layer = |size: &u64| Layer {
            location: Location::File(String::new()),
            size: Some(*size),
            content: Digest::of(&size.to_le_bytes()),
        };
        of(&sizes.iter().map(layer).collect::<Vec<_>>(), Format::Erofs)
    }

    #[test]
    fn small_layers_go_with_the_next() {
        let ranges = |sizes| groups(sizes).into_iter().map(|group| group.layers).collect::<Vec<_>>();
        assert_eq!(ranges(&[30 * MIB, 100, 100, 2 * MIB, 100]), [0..1, 1..4, 4..5]);
        assert_eq!(ranges(&[]).pop(), Some(0..0));
    }

    #[test]
    fn a_key_depends_on_all_that_is_below_and_on_the_format() {
        assert_ne!(groups(&[MIB, 3 * MIB])[1].key, groups(&[2 * MIB, 3 * MIB])[1].key);
        assert_ne!(of(&[], Format::Erofs), of(&[], Format::Directory));
    }

    #[test]
    fn the_most_layers_make_few_groups() {
        assert!(groups(&[8 * MIB; 256]).len() < MAX_GROUPS);
        assert_eq!(groups(&(0..256).map(|n| MIB << (n / 6)).collect::<Vec<_>>()).len(), MAX_GROUPS);
        assert!(groups(&[u64::MAX; 256]).len() <= MAX_GROUPS);
    }

    proptest! {
        #[test]
        fn images_on_one_base_share_all_but_a_sixteenth_of_it(
            base in prop::collection::vec(prop_oneof![0..MIB, 0..64 * MIB], 1..127),
            own in prop::array::uniform2(prop::collection::vec(0..1024 * MIB, 0..5)),
        ) {
            let [first, second] = own.map(|own| groups(&[&base[..], &own].concat()));
            let shared = first.iter().zip(&second).take_while(|(one, other)| one == other);
            let end = shared.last().map_or(0, |(group, _)| group.layers.end).min(base.len());
            let (again, whole): (u64, u64) = (base[end..].iter().sum(), base.iter().sum());
            prop_assert!(again < LEAST_BYTES.max(whole / 16));
        }
    }
}
