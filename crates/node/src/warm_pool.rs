//! Keeping the warm pools full, and emptying one when what it was made under changes.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use base::blocking;
use futures_util::future::join_all;
use image::Hold;
use model::{
    capability::Feature,
    image::{Format, Image, Reference},
    sandbox::{Environment, Kind, Spec},
    snapshot,
};

use crate::{
    CreateError, Node,
    pool::{Basis, Pool},
};

/// How soon it notices disk that has come free, and tries again after a failure.
const INTERVAL: Duration = Duration::from_secs(5);
/// A boot would slow the start of the sandbox that it replaces.
const HEAD_START: Duration = Duration::from_millis(100);
/// How soon it follows a tag that has moved.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(300);
struct Keeper<'a> {
    node: &'a Arc<Node>,
    pool: &'a Pool,
    /// With the format that was asked for, and the time of the lookup.
    image: Option<(Image, Hold, Format, Instant)>,
}

/// Runs until the agent stops, from the moment that the node is ready.
pub async fn keep(node: Arc<Node>) {
    if node.pools.is_empty() {
        return;
    }
    let keepers = node.pools.iter().map(|pool| Keeper { node: &node, pool, image: None }.fill());
    // Apart, so that a slow pull holds up no other pool, and does not keep stale sandboxes alive.
    tokio::join!(join_all(keepers), empty_on_changes(&node));
}

async fn empty_on_changes(node: &Node) {
    let (mut proofs, mut sandboxes, mut last) =
        (node.ledger.changes(), node.sandboxes.changed.subscribe(), None);
    while !node.admission.is_closed() {
        let now = Basis::new(&node.ledger.snapshot(), node.machine.network.link_settings());
        if last.replace(now.clone()).is_some_and(|before| before != now) || node.admission.is_draining() {
            node.admission.dismiss_pool(None).await;
        }
        tokio::select! {
            _ = proofs.changed() => {}
            _ = sandboxes.changed() => {}
            () = tokio::time::sleep(INTERVAL) => {}
        }
    }
}

impl Keeper<'_> {
    async fn fill(mut self) {
        let node = self.node.clone();
        while !node.admission.is_closed() {
            let (mut proofs, mut sandboxes) = (node.ledger.changes(), node.sandboxes.changed.subscribe());
            let mut shrank = node.sandboxes.pool_shrank.subscribe();
            let error = self.top_up().await.err();
            // A refusal may be lifted by the next change. A failed pull or boot is not repeated so soon.
            let was_refused = error
                .as_ref()
                .is_some_and(|error| matches!(error.downcast_ref(), Some(CreateError::Refused(_))));
            self.pool.filling.note(error.as_ref());
            tokio::select! {
                _ = shrank.changed(), if error.is_none() || was_refused => {}
                _ = proofs.changed(), if was_refused => {}
                _ = sandboxes.changed(), if was_refused => {}
                () = tokio::time::sleep(INTERVAL) => {}
            }
            tokio::time::sleep(HEAD_START).await;
        }
    }

    /// One at a time, to leave the machine to real work.
    async fn top_up(&mut self) -> Result<()> {
        let about = format!("image {}", self.pool.reference);
        let image = self.image().await.context(about.clone())?;
        let spec = self.spec(&image).await.context(about)?;
        let (namespace, labels, dialect) = Default::default();
        let (id, reference, template) =
            (self.pool.id.clone(), self.pool.reference.clone(), self.pool.template.clone());
        let kind = Kind::Pool(Environment {
            id,
            namespace,
            labels,
            reference,
            read_only: spec.request.read_only,
            image,
            created_ms: 0,
            dialect,
            login: None,
            owner: None,
            template,
        });
        while self.node.sandboxes.pooled_in(&self.pool.id).len() < self.pool.size {
            let pooled = self.node.admission.create_own(spec.clone(), kind.clone()).await?;
            // One that has given way to other work has not failed.
            if let Some(ending) = pooled.started().await.ending().filter(|_| !pooled.dismissed.is_cancelled())
            {
                bail!("a sandbox did not boot: {}", ending.explanation());
            }
        }
        Ok(())
    }

    async fn spec(&self, image: &Image) -> Result<Spec> {
        if !self.pool.restores {
            return Ok(self.pool.spec.clone());
        }
        let (machine, id) = (self.node.machine.clone(), image.layers.first().cloned().unwrap_or_default());
        let stored = blocking(move || machine.images.snapshots.find(&id)).await?;
        self.pool.spec_for(stored.snapshot()?.checkpoint.as_ref(), &self.node.config.sandbox)
    }

    async fn image(&mut self) -> Result<Image> {
        // A snapshot's name may move or go at any moment, and costs nothing to look up.
        let (format, is_snapshot) =
            (self.node.image_format(), self.pool.reference.starts_with(snapshot::PREFIX));
        if let Some((image, _, asked_for, at)) = &self.image
            && *asked_for == format
            && !is_snapshot
            && at.elapsed() < LOOKUP_INTERVAL
        {
            return Ok(image.clone());
        }
        let found = self.look_up(format, is_snapshot).await;
        let tree = |image: &Image| (image.id.clone(), image.format, image.layers.clone());
        let is_stale = match &found {
            Ok((image, _)) => self.image.as_ref().is_none_or(|(before, ..)| tree(before) != tree(image)),
            Err(_) => is_snapshot,
        };
        if is_stale {
            self.image = None;
            self.node.admission.dismiss_pool(Some(&self.pool.id)).await;
        }
        let (image, hold) = found?;
        self.image = Some((image.clone(), hold, format, Instant::now()));
        Ok(image)
    }

    async fn look_up(&self, format: Format, is_snapshot: bool) -> Result<(Image, Hold)> {
        if is_snapshot {
            self.node.require(Feature::Files, "a snapshot").await?;
        }
        let (node, text) = (self.node.clone(), self.pool.reference.clone());
        blocking(move || {
            let reference = Reference::parse(&text, Path::exists).map_err(|cause| anyhow!(cause))?;
            node.images.import(
                &text,
                &reference,
                format,
                &node.machine.images.begin(&text),
                &Default::default(),
            )
        })
        .await
    }
}
