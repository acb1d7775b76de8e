//! What the tasks that talk to the control plane share.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Instant,
};

use anyhow::Result;
use base::last_error::LastError;
use model::config::{Config, Endpoint};
use tokio::sync::{Notify, watch};

use super::{
    connection::{self, Connection},
    grants::Grants,
    identity::{Identity, Standing},
};

pub struct Link {
    pub endpoint: Endpoint,
    /// `None` over plain text.
    pub identity: Option<Arc<Identity>>,
    pub grants: Grants,
    pub reporting: LastError,
    pub delivering: LastError,
    pub watching: LastError,
    /// The reports that were rejected for good.
    pub rejected: AtomicU64,
    /// When the latest summary that the control plane took was begun.
    pub(super) accepted: watch::Sender<Option<Instant>>,
    pub(super) report_now: Notify,
}

impl Link {
    /// `None` for a stand-alone node. Fails if the configured certificate files are unusable.
    pub fn new(config: &Config) -> Result<Option<Arc<Self>>> {
        let Some(endpoint) = config.control_plane.endpoint.clone() else { return Ok(None) };
        connection::address(&endpoint)?;
        Ok(Some(Arc::new(Self {
            identity: endpoint.tls.then(|| Identity::open(config)).transpose()?.map(Arc::new),
            endpoint,
            grants: Grants::default(),
            reporting: LastError::new("report to the control plane"),
            delivering: LastError::new("deliver reports of allocations"),
            watching: LastError::new("follow the gateway's access grants"),
            rejected: AtomicU64::new(0),
            accepted: watch::Sender::new(None),
            report_now: Notify::new(),
        })))
    }

    pub fn last_success(&self) -> Option<Instant> {
        *self.accepted.borrow()
    }

    /// What is failing, and is not told by the summaries' error or the identity's problem.
    pub fn warnings(&self) -> Vec<String> {
        let valid = self.identity.iter().filter(|identity| identity.standing() == Standing::Valid);
        let of_identity = valid.flat_map(|identity| [&identity.reading, &identity.obtaining]);
        let others =
            [&self.delivering, &self.watching].into_iter().filter(|_| self.reporting.cause().is_none());
        of_identity.chain(others).filter_map(LastError::warning).collect()
    }

    pub(super) fn connection(&self) -> Connection {
        Connection::new(self.endpoint.clone(), self.identity.clone())
    }
}
