//! The link to the control plane. Nothing else in the agent ever waits for it.
//!
//! Each of its tasks has a connection of its own, so that no lease waits behind anything else.

mod courier;
mod enrolment;
pub mod grants;
mod heartbeat;
pub mod identity;
mod line;
pub mod spiffe;
mod summary;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Instant,
};

use anyhow::Result;
use grants::Grants;
use identity::{Identity, Standing};
use line::Line;
use tokio::sync::{Notify, watch};

use super::complaint::Complaint;
use crate::{
    config::{Config, Endpoint},
    host::facts,
    node::Node,
};

/// Where the control plane is told to call the node.
pub fn target(config: &Config) -> Option<String> {
    config.control_plane.advertise.clone().or(config.control_plane.listen.map(facts::reachable_at))
}

pub struct Link {
    pub endpoint: Endpoint,
    /// `None` over plain text.
    pub identity: Option<Arc<Identity>>,
    pub grants: Grants,
    pub reporting: Complaint,
    delivering: Complaint,
    watching: Complaint,
    /// The reports that were rejected for good.
    pub rejected: AtomicU64,
    /// When the latest summary that the control plane took was begun.
    accepted: watch::Sender<Option<Instant>>,
    report_now: Notify,
}

impl Link {
    /// `None` for a stand-alone node. Fails if the configured certificate files are unusable.
    pub fn new(config: &Config) -> Result<Option<Arc<Self>>> {
        let Some(endpoint) = config.control_plane.endpoint.clone() else { return Ok(None) };
        line::address(&endpoint)?;
        Ok(Some(Arc::new(Self {
            identity: endpoint.tls.then(|| Identity::open(config)).transpose()?.map(Arc::new),
            endpoint,
            grants: Grants::default(),
            reporting: Complaint::new("report to the control plane"),
            delivering: Complaint::new("deliver reports of allocations"),
            watching: Complaint::new("follow the gateway's access grants"),
            rejected: AtomicU64::new(0),
            accepted: watch::Sender::new(None),
            report_now: Notify::new(),
        })))
    }

    pub fn start(self: &Arc<Self>, node: &Arc<Node>) {
        tokio::spawn(heartbeat::run(self.clone(), node.clone()));
        tokio::spawn(courier::run(self.clone(), node.clone()));
        self.identity.clone().map(|identity| tokio::spawn(enrolment::run(self.clone(), identity)));
        node.config.control_plane.listen.map(|_| tokio::spawn(grants::watch(self.clone(), node.clone())));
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
        of_identity.chain(others).filter_map(Complaint::warning).collect()
    }

    fn line(&self) -> Line {
        Line::new(self.endpoint.clone(), self.identity.clone())
    }
}
