//! Taking the agent off its host and off its Node.
//!
//! A loader may be killed at any step. Each can be repeated, and what a step needs goes only after it.

use std::time::Duration;

use anyhow::{Context, Result};
use base::blocking;
use cluster::kubernetes::{self, Credentials};
use model::config::Config;

use super::{installation::Installation, service};

pub struct Removal {
    pub config: Config,
    /// `None` outside Kubernetes.
    pub credentials: Option<Credentials>,
    /// For another loader to finish its changes.
    pub patience: Duration,
}

impl Removal {
    pub async fn attempt(&self) -> Result<()> {
        let patience = self.patience;
        let installation = blocking(move || {
            service::refuse_another_installation().context("nothing was removed")?;
            let installation = Installation::claim_if_present(patience)?;
            service::retire_the_agent().context("the agent cannot be stopped")?;
            anyhow::Ok(installation)
        });
        let installation = installation.await?;
        // After the stop, since an agent would write them again. An API server that is away spares no sandbox.
        let erased = self.clear_the_node().await.context("the Node keeps holdfast's labels and conditions");
        let cleared = blocking(move || clear_the_host(installation)).await;
        cleared.context("the host is not clear").and(erased)
    }

    async fn clear_the_node(&self) -> Result<()> {
        let Some(credentials) = &self.credentials else { return Ok(()) };
        kubernetes::erase(&self.config, credentials).await
    }
}

fn clear_the_host(installation: Option<Installation>) -> Result<()> {
    // An upgrade that was cut short may have changed state_dir, so the settings before it count too.
    let mut generations: Vec<_> =
        installation.iter().flat_map(|one| [one.current(), one.good()]).flatten().collect();
    generations.dedup();
    let torn_down = generations.iter().try_for_each(|generation| {
        service::tear_down(&generation.environment()).map(|words| tracing::info!("{words}"))
    });
    // This kills the sandboxes even if the teardown has failed.
    service::stop_the_other_units()?;
    torn_down?;
    service::unregister()?;
    installation.map_or(Ok(()), Installation::remove)
}
