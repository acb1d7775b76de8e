//! Ending all that belongs to a client which is gone for good.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use base::Lane;
use futures_util::future::join_all;
use model::{
    owner::Owner,
    sandbox::{EndReason, Environment},
};

use crate::Node;

static REMOVALS: Lane = Lane::new(1);

impl Node {
    /// The sandboxes' records stay for the operator, until their retention ends. What fails holds nothing else up.
    pub async fn disown(self: &Arc<Self>, is_gone: impl Fn(&Owner) -> bool + Send + 'static) -> Result<()> {
        let mut running = self.sandboxes.listed();
        running.retain(|sandbox| {
            let record = sandbox.record();
            record.ending().is_none() && record.owner().is_some_and(&is_gone)
        });
        let stops = running.iter().map(|sandbox| sandbox.stop(Duration::ZERO, EndReason::ClosedByClient));
        let (stopped, node) = (join_all(stops).await, self.clone());
        let removed = REMOVALS.run(move || node.remove_objects(&|owner| owner.is_some_and(&is_gone))).await;
        stopped.into_iter().try_for_each(|outcome| outcome.map(drop)).and(removed)
    }

    fn remove_objects(&self, is_gone: &dyn Fn(Option<&Owner>) -> bool) -> Result<()> {
        let (snapshots, mut outcomes) = (&self.machine.images.snapshots, Vec::new());
        for secret in self.secrets.all(None).iter().filter(|one| is_gone(one.owner.as_ref())) {
            outcomes.push(self.secrets.delete(None, &secret.id).map(drop).map_err(Into::into));
        }
        for (name, _) in snapshots.all().into_iter().filter(|(_, one)| is_gone(one.owner())) {
            outcomes.extend(name.map(|name| snapshots.unname(&name).map(drop)));
        }
        for environment in self.store.all::<Environment>()?.iter().filter(|one| is_gone(one.owner.as_ref())) {
            outcomes.push(self.store.delete::<Environment>(&environment.id));
        }
        outcomes.into_iter().collect()
    }
}
