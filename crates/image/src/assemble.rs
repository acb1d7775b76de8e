//! From a plan to a cached image, with only those of its layers fetched that are not stored yet.

use std::{fs, ops::Range};

use anyhow::{Context, Result};
use base::{files, lock};
use model::image::{Format, Image};

use crate::{
    Hold, Images, Import,
    allowance::Allowance,
    cache::Built,
    directory::{self, ending},
    layer,
    layers::{
        About, Origin, Origins, Upper,
        groups::{self, Group},
    },
    manifest::{Layer, Plan},
    source::Source,
    unpack::Unpacker,
};

/// An image has a few dozen. A later layer's hard link to one that is not remembered is refused.
const MAX_DEVICES: usize = 4096;

struct Assembly<'a> {
    images: &'a Images,
    source: &'a dyn Source,
    plan: &'a Plan,
    import: Import<'a>,
}

impl Images {
    pub(super) fn assemble(
        &self,
        source: &dyn Source,
        plan: &Plan,
        import: Import<'_>,
    ) -> Result<(Image, Hold)> {
        let mut image = Image {
            id: plan.id.clone(),
            format: import.format,
            digest: plan.digest.clone(),
            defaults: plan.defaults.clone(),
            layers: Vec::new(),
        };
        let (assembly, mut held) = (Assembly { images: self, source, plan, import }, Vec::new());
        let built = self.cache.build(&mut image, |_, format| {
            let groups = groups::of(&plan.layers, format);
            // All at once, since the room for one may be made by removing the image that has another.
            held.extend(groups.iter().map(|group| self.cache.layers.holds.take(&group.key)));
            assembly.stack(&groups, format).map(Built::Stack)
        });
        let was_cached = std::mem::take(&mut held).is_empty();
        let hold = built.inspect_err(|_| _ = self.cache.collect_layers())?;
        // A copy of its configuration is no proof either. Only the operator's clients can name the node's files.
        if was_cached && source.registry().is_some() {
            assembly.prove_cached(&image)?;
        }
        Ok((image, hold))
    }
}

impl Assembly<'_> {
    fn allowance(&self) -> Allowance<'_> {
        Allowance::new(&self.images.config.images, self.import.has_room)
    }

    /// Shows each of these layers as a step, and names the one that fails.
    fn each_layer(&self, range: Range<usize>, mut work: impl FnMut(&Layer) -> Result<()>) -> Result<()> {
        let all = &self.plan.layers;
        (1..).zip(all).take(range.end).skip(range.start).try_for_each(|(number, layer): (usize, _)| {
            let name = format!("layer {number} of {}", all.len());
            self.import.progress.step(&name, layer.size.unwrap_or(0));
            work(layer).context(name)
        })
    }

    /// Returns the keys of the groups, all of which are stored by then.
    fn stack(&self, groups: &[Group], format: Format) -> Result<Vec<String>> {
        let (layers, mut keys, mut below) = (&self.images.cache.layers, Vec::new(), None);
        for group in groups {
            let turn = layers.turn(&group.key, self.source.registry());
            let fetching = lock(&turn);
            let about = if layers.has(&group.key) {
                drop(fetching);
                let about = self.prove_stored(&group.key, group.layers.start)?;
                // The limits may be lower than they were.
                self.allowance().on_top_of(about.unpacked)?;
                about
            } else {
                self.fetch(group, format, &keys, below)?
            };
            keys.push(group.key.clone());
            below = Some(about);
        }
        Ok(keys)
    }

    /// `keys` are those of the stored layers below the group, and `below` describes the last of them.
    fn fetch(&self, group: &Group, wanted: Format, keys: &[String], below: Option<About>) -> Result<About> {
        let (layers, progress) = (&self.images.cache.layers, self.import.progress);
        let work = directory::work_dir(&self.images.layout)?;
        let upper = Upper::new(work.path(), &layers.mount(keys)?)?;
        let (unpacked, devices) = below.map(|below| (below.unpacked, below.devices)).unwrap_or_default();
        let mut unpacker = Unpacker::new(&upper.root(), self.allowance().on_top_of(unpacked)?, devices)?;
        let mut origins = Origins::new();
        self.each_layer(group.layers.clone(), |layer| {
            layer::apply(self.source, layer, &mut unpacker, progress)
                .map(|()| origins.extend(Origin::of(self.source, layer)))
        })?;

        progress.step("packing", 0);
        let (mut allowance, devices, has_linked) = unpacker.finish();
        let (tree, built) = (upper.finish(has_linked, &mut allowance)?, work.path().join("built"));
        files::make_dir(&built)?;
        // The tree has whiteouts and parents too, which were no entries of a layer.
        let (measure, erofs) = (directory::measure(&tree), built.join(ending(Format::Erofs)));
        let (format, disk_bytes) = if self.images.packs_as_erofs(&tree, &erofs, wanted, measure.entries)? {
            (Format::Erofs, directory::measure(&erofs).disk_bytes)
        } else {
            fs::rename(&tree, built.join(ending(Format::Directory)))?;
            (Format::Directory, measure.disk_bytes)
        };
        directory::sync(&built.join(ending(format)), work.path())?;
        let about = About {
            format,
            disk_bytes,
            layers: group.layers.len(),
            unpacked: allowance.total(),
            devices: devices.into_iter().take(MAX_DEVICES).collect(),
            origins,
        };
        layers.store(&group.key, &built, &about).map(|()| about)
    }

    /// Fails unless the source has these layers. Returns the origins that were not `known`.
    fn prove(&self, range: Range<usize>, known: &Origins) -> Result<Origins> {
        let (bounds, mut new) = ((self.import.progress, self.allowance().longest_tar()), Origins::new());
        self.each_layer(range, |layer| {
            Origin::prove(self.source, layer, known, bounds).map(|one| new.extend(one))
        })?;
        Ok(new)
    }

    /// For the stored layer that begins with the image's layer at `start`.
    fn prove_stored(&self, key: &str, start: usize) -> Result<About> {
        let layers = &self.images.cache.layers;
        let about = layers.about(key)?;
        let new = self.prove(start..start.saturating_add(about.layers), &about.origins)?;
        if !new.is_empty() {
            layers.add_origins(key, new)?;
        }
        Ok(about)
    }

    /// Its groups need not be the plan's, since another copy of it may have been compressed in another way.
    fn prove_cached(&self, image: &Image) -> Result<()> {
        let mut start = 0_usize;
        for key in self.images.cache.stack(image) {
            start = start.saturating_add(self.prove_stored(&key, start)?.layers);
        }
        // Nothing is known of where a flat image came from.
        self.prove(start..self.plan.layers.len(), &Origins::new()).map(drop)
    }
}
