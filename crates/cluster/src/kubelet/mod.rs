//! The device plugin: the node's room is offered to the kubelet as slots, and a pod that holds some is a confined client.

mod calls;
mod pods;
mod service;
mod slots;
mod tenancy;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base::{blocking, document::Node as Document, last_error::LastError};
use model::{config::Config, confinement, policy::Policy};
use node::Node;
pub use pods::Door;
use pods::Pods;
use serde::{Deserialize, Serialize};
use service::Service;
use slots::Slot;
use tokio::{sync::watch, time::sleep};

/// After a failure. A pod that comes while the plugin is not registered fails, so this does not grow.
const RETRY_GAP: Duration = Duration::from_secs(1);
/// How long a pod's sandboxes may outlive it, once the kubelet knows.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);
/// For what a pod's last calls made after its end, such as a snapshot.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// Changes that come in a burst share an offer.
const LEAST_GAP: Duration = Duration::from_millis(250);

/// Its JSON is a promise: fields are added, never changed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub resource: String,
    /// The kubelet is watching the slots.
    pub registered: bool,
    pub slots: usize,
    pub healthy: usize,
    pub error: Option<String>,
    pub pods: Vec<Pod>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Pod {
    pub owner: String,
    /// `NAMESPACE/NAME`, once the kubelet has told it.
    pub pod: Option<String>,
    pub slots: usize,
}

pub struct Plugin {
    resource: String,
    widest_policy: Option<Policy>,
    slots: watch::Sender<Vec<Slot>>,
    pods: OnceLock<Arc<Pods>>,
    registering: LastError,
    reviewing: LastError,
    sweeping: LastError,
}

impl Plugin {
    /// `None` unless it is turned on.
    pub fn new(config: &Config) -> Result<Option<Arc<Self>>> {
        if !config.kubernetes.device_plugin {
            return Ok(None);
        }
        let read = |file| confinement::widest_policy(&Document::load(file)?);
        let widest_policy = config.kubernetes.widest_policy_file.as_deref().map(read).transpose();
        Ok(Some(Arc::new(Self {
            resource: format!("{}/sandbox", config.domain()),
            widest_policy: widest_policy.context("kubernetes.widest_policy_file")?,
            slots: watch::Sender::default(),
            pods: OnceLock::new(),
            registering: LastError::new("offer slots to the kubelet"),
            reviewing: LastError::new("learn from the kubelet which pods have ended"),
            sweeping: LastError::new("remove what ended pods have left"),
        })))
    }

    pub async fn run(self: Arc<Self>, node: Arc<Node>, door: Door) {
        let pods = loop {
            match Pods::adopt(node.clone(), self.widest_policy.clone(), door.clone()).await {
                Ok(pods) => break self.pods.get_or_init(|| pods),
                Err(error) => self.registering.note(Some(error)),
            }
            sleep(RETRY_GAP).await;
        };
        // A kubelet that is told of no healthy slot fails the pods that it is about to start again.
        node.ready().await;
        self.offer(&node, pods).await;
        tokio::join!(
            self.keep_offering(&node, pods),
            self.stay_registered(&node.config, pods),
            self.follow(pods)
        );
    }

    /// If the node cannot be measured, nothing is healthy.
    async fn offer(&self, node: &Arc<Node>, pods: &Pods) {
        let (node, held) = (node.clone(), pods.tenancies().into_iter().flat_map(|one| one.slots).collect());
        let measure = move || {
            let takes_work = node.is_healthy(&node.ledger.snapshot()) && !node.admission.is_draining();
            node.room()
                .map(|room| slots::offer(&node.config, &room, &node.sandboxes.records(), &held, takes_work))
        };
        let measured = blocking(measure).await;
        self.slots.send_if_modified(|before| {
            let unwell = |_| before.iter().map(|slot| Slot { is_healthy: false, ..slot.clone() }).collect();
            let now = measured.unwrap_or_else(unwell);
            std::mem::replace(before, now) != *before
        });
    }

    async fn keep_offering(&self, node: &Arc<Node>, pods: &Pods) {
        let (mut capabilities, mut sandboxes) = (node.ledger.changes(), node.sandboxes.changed.subscribe());
        loop {
            self.offer(node, pods).await;
            sleep(LEAST_GAP).await;
            tokio::select! {
                _ = capabilities.changed() => {}
                _ = sandboxes.changed() => {}
            }
        }
    }

    async fn stay_registered(&self, config: &Config, pods: &Arc<Pods>) {
        let service = Service { pods: pods.clone(), slots: self.slots.clone() };
        loop {
            let on_registered = || self.registering.note(None::<&str>);
            let Err(error) =
                service.attend(&config.kubernetes.kubelet_dir, &self.resource, on_registered).await;
            self.registering.note(Some(error));
            sleep(RETRY_GAP).await;
        }
    }

    async fn follow(&self, pods: &Arc<Pods>) {
        let mut swept = None::<Instant>;
        loop {
            let reviewed =
                if pods.tenancies().is_empty() { Ok(false) } else { pods.review(&self.resource).await };
            self.reviewing.note(reviewed.as_ref().err());
            if reviewed.unwrap_or(false) || swept.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL) {
                let outcome = pods.sweep().await;
                swept = outcome.is_ok().then(Instant::now);
                self.sweeping.note(outcome.err());
            }
            sleep(REVIEW_INTERVAL).await;
        }
    }

    pub fn status(&self) -> Status {
        let (slots, error) = (self.slots.borrow(), self.registering.cause());
        let pod = |one: tenancy::Tenancy| Pod {
            owner: one.owner.to_string(),
            pod: one.pod,
            slots: one.slots.len(),
        };
        Status {
            resource: self.resource.clone(),
            registered: error.is_none() && self.slots.receiver_count() > 0,
            slots: slots.len(),
            healthy: slots.iter().filter(|slot| slot.is_healthy).count(),
            error,
            pods: self.pods.get().into_iter().flat_map(|pods| pods.tenancies()).map(pod).collect(),
        }
    }

    /// Each with its name.
    pub fn tasks(&self) -> [(&'static str, &LastError); 3] {
        [("device-plugin", &self.registering), ("pod-review", &self.reviewing), ("pod-sweep", &self.sweeping)]
    }
}
