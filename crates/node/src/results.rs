//! What a run leaves for its client: taken from its root after its end, and before its clean-up. All of this blocks.

use anyhow::{Context, Result, ensure};
use base::text::printable;
use host::clock;
use model::{
    sandbox::{
        Ending, Environment, Record,
        outputs::{RootSnapshot, Sealed},
    },
    snapshot::PREFIX,
};
use runtime::Wish;

use crate::image_cache::{ImageCache, MAX_ENVIRONMENTS};

pub fn are_wanted(record: &Record) -> bool {
    !record.spec.request.outputs.is_empty() || record.spec.request.wants_snapshot
}

/// Safe to repeat, as the next agent does if this one dies before it has stored the ending.
pub fn add(mut ending: Ending, record: &Record, images: &ImageCache) -> Ending {
    ending.outputs = images.machine.seal_outputs(record, &|bytes| images.make_room(bytes));
    let size = |sealed: &Sealed| if let Sealed::Available { bytes, .. } = sealed { *bytes } else { 0 };
    ending.output_bytes += ending.outputs.iter().map(size).sum::<u64>();
    ending.snapshot = record.spec.request.wants_snapshot.then(|| {
        snapshot(&ending, record, images)
            .unwrap_or_else(|error| RootSnapshot::Failed(printable(&format!("{error:#}"))))
    });
    ending
}

/// The snapshot has no name, so it goes when its environment does.
fn snapshot(ending: &Ending, record: &Record, images: &ImageCache) -> Result<RootSnapshot> {
    let ImageCache { machine, store, .. } = images;
    ensure!(ending.diagnostic.is_none(), "only a run that succeeds gives a snapshot, and {}", ending.message);
    ensure!(
        store.count::<Environment>()? < MAX_ENVIRONMENTS,
        "this node has {MAX_ENVIRONMENTS} environments, which is the limit"
    );
    let wish = Wish { defaults: None, memory: None, has_room: &|bytes| images.make_room(bytes) };
    let captured = machine.capture(record, wish)?;
    store.allow_snapshots()?;
    // Its owner's quota was asked for the whole of its root when it was created.
    let stored = machine.store_snapshot(record, captured, record.owner(), None)?;
    let (image, source) =
        stored.snapshot()?.image.clone().zip(record.environment()).context("it has no image")?;
    let (environment_id, reference, digest) =
        (format!("env-{}", record.id), format!("{PREFIX}{}", stored.id), image.digest.clone());
    store.put(&Environment {
        id: environment_id.clone(),
        labels: Default::default(),
        reference: reference.clone(),
        image,
        created_ms: clock::unix_millis(),
        ..source.clone()
    })?;
    Ok(RootSnapshot::Ready { environment_id, reference, digest })
}
