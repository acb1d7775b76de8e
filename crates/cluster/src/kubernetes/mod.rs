//! What is proven, as labels and conditions of this machine's Node. Nothing else waits for it.
//!
//! One task follows the ledger and another writes, so that no transition is missed while the API
//! server is slow.

mod claims;
mod server;
mod status;

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use base::{backoff::Backoff, last_error::LastError, lock, random};
use claims::Condition;
use model::config::Config;
use node::Node;
pub use server::Credentials;
use server::{Server, Transition};
pub use status::Kubernetes;
use tokio::sync::watch;

/// Events that wait for the API server. Past it the oldest go; the conditions still tell the outcome.
const MAX_UNTOLD: usize = 64;
/// Changes that come in a burst share a write.
const LEAST_GAP: Duration = Duration::from_millis(250);
/// An API server that is down delays a stop by no more than this.
const FAREWELL_TIME: Duration = Duration::from_secs(3);

pub struct Publisher {
    config: Arc<Config>,
    credentials: Credentials,
    claims: watch::Sender<Vec<Condition>>,
    untold: Mutex<VecDeque<Transition>>,
    /// When the Node was last written, and the labels that it got.
    published: Mutex<Option<(Instant, Vec<String>)>>,
    publishing: LastError,
    telling: LastError,
}

/// `None` outside Kubernetes.
pub fn credentials(config: &Config) -> Option<Credentials> {
    config.kubernetes.kubeconfig.clone().map(Credentials::File)
}

/// Takes the labels and the conditions off, for an agent that is not coming back.
pub async fn erase(config: &Config, credentials: &Credentials) -> Result<()> {
    Server::new(config, credentials).await?.erase().await
}

/// For an agent that is stopping, or has died.
pub async fn withdraw(config: &Config) -> Result<()> {
    let Some(credentials) = credentials(config) else { return Ok(()) };
    let withdrawal = async { Server::new(config, &credentials).await?.withdraw().await };
    let done = tokio::time::timeout(FAREWELL_TIME, withdrawal).await.context("the API server is too slow");
    done.flatten().context("the Node may keep labels that nothing proves any more")
}

impl Publisher {
    /// `None` outside Kubernetes.
    pub fn new(config: &Arc<Config>) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            credentials: credentials(config)?,
            config: config.clone(),
            claims: watch::Sender::new(claims::while_warming_up()),
            untold: Mutex::default(),
            published: Mutex::default(),
            publishing: LastError::new("write the Node's labels and conditions"),
            telling: LastError::new("record Events of the Node"),
        }))
    }

    /// Runs until it is dropped, which must come before [`withdraw`].
    pub async fn run(self: Arc<Self>, node: Arc<Node>) {
        tokio::join!(self.follow(&node), self.write());
    }

    async fn follow(&self, node: &Node) {
        let (mut capabilities, mut sandboxes) = (node.ledger.changes(), node.sandboxes.changed.subscribe());
        loop {
            let now = claims::of(&node.ledger.snapshot(), &self.config, node.admission.is_draining());
            self.claims.send_if_modified(|before| {
                let (mut untold, at) = (lock(&self.untold), SystemTime::now());
                let turned = before.iter().zip(&now).filter(|(old, new)| old.truth != new.truth);
                untold.extend(turned.map(|(_, new)| Transition { claim: new.clone(), at }));
                let excess = untold.len().saturating_sub(MAX_UNTOLD);
                untold.drain(..excess);
                let is_news = before.iter().zip(&now).any(|(old, new)| !old.says_the_same(new));
                *before = now;
                is_news
            });
            tokio::select! {
                _ = capabilities.changed() => {}
                _ = sandboxes.changed() => {}
            }
        }
    }

    async fn write(&self) {
        let (mut changes, mut backoff, mut server) = (self.claims.subscribe(), Backoff::default(), None);
        loop {
            let written = self.write_once(server.take(), &mut changes).await;
            self.publishing.note(written.as_ref().err());
            // After a failure the credentials are read again, since they may have been replaced.
            server = written.ok();
            if server.is_none() {
                backoff.pause().await;
                continue;
            }
            backoff.reset();
            tokio::time::sleep(LEAST_GAP).await;
            // Up to a tenth early, so that a fleet drifts out of step.
            let ([chance], heartbeat) = (random::bytes(), self.config.kubernetes.heartbeat);
            tokio::time::timeout(heartbeat - heartbeat / 2550 * u32::from(chance), changes.changed())
                .await
                .ok();
        }
    }

    async fn write_once(
        &self,
        server: Option<Server>,
        changes: &mut watch::Receiver<Vec<Condition>>,
    ) -> Result<Server> {
        let server = match server {
            Some(server) => server,
            None => Server::new(&self.config, &self.credentials).await?,
        };
        let claims = changes.borrow_and_update().clone();
        let node = server.publish(&claims).await?;
        *lock(&self.published) = Some((Instant::now(), claims::labels(&claims, self.config.domain())));
        // A label that must go does not wait behind Events.
        while changes.has_changed().is_ok_and(|changed| !changed) {
            let Some(transition) = lock(&self.untold).pop_front() else { break };
            let told = server.tell(&node, &transition).await;
            self.telling.note(told.as_ref().err());
            if told.is_err() {
                lock(&self.untold).push_front(transition);
                break;
            }
        }
        Ok(server)
    }

    pub fn status(&self) -> status::Kubernetes {
        let (published, error) = (lock(&self.published).clone(), self.publishing.cause());
        status::Kubernetes {
            node_name: server::node_name(&self.config),
            connected: published.is_some() && error.is_none(),
            last_write_age_seconds: published.as_ref().map(|(at, _)| at.elapsed().as_secs()),
            labels: published.map(|(_, labels)| labels).unwrap_or_default(),
            error,
        }
    }

    pub fn warning(&self) -> Option<String> {
        self.telling.warning()
    }
}
