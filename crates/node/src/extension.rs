//! Changing the time limits of a running sandbox.

use anyhow::anyhow;
use host::clock;
use model::{
    config,
    sandbox::{Lifetime, Phase},
};
use runtime::shim;

use crate::{Sandbox, lifecycle::Event};

#[derive(Debug, thiserror::Error)]
pub enum ExtendError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

impl Sandbox {
    /// The shim is told first, since it is what holds the timeout. The timeout that is `wanted` counts from now.
    pub async fn extend(&self, wanted: Lifetime, node: &config::Sandbox) -> Result<(), ExtendError> {
        let (_visit, _turn) = (self.visits.begin(), self.extending.lock().await);
        let record = self.started().await;
        if record.phase != Phase::Active || record.stop_requested {
            return Err(anyhow!("the sandbox has ended, or is being stopped").into());
        }
        if wanted.timeout.is_some() && !self.features().await.has(shim::TIMEOUTS) {
            return Err(
                anyhow!("an older holdfast started it, so it can be given only an idle timeout").into()
            );
        }
        let started_at = record.started_at.unwrap_or_else(clock::uptime);
        let age = clock::uptime().saturating_sub(started_at);
        let lifetime = record.spec.lifetime.extended(wanted, age, node).map_err(ExtendError::Invalid)?;
        if wanted.timeout.is_some() {
            let (shim, deadline) = (self.shim.clone(), lifetime.timeout.map(|time| started_at + time));
            self.shim_calls.run(move || shim.set_timeout(deadline)).await?;
        }
        Ok(self.write(Some(Event::Extend { started_at, lifetime })).await.map_err(anyhow::Error::from)?)
    }
}
