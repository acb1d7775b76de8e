//! The calls on the API server, each bounded in time.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use base::blocking;
use k8s_openapi::api::core::v1::{Event, Node};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use model::config::Config;
use serde_json::{Value, json};

use super::claims::{self, Condition, Truth};

const CALL_TIME: Duration = Duration::from_secs(10);
/// Where Kubernetes keeps the Events of objects that have no namespace.
const EVENTS_NAMESPACE: &str = "default";

/// A claim that has changed its truth.
#[derive(Clone)]
pub struct Transition {
    pub claim: Condition,
    pub at: SystemTime,
}

/// A kubeconfig.
#[derive(Clone)]
pub enum Credentials {
    File(PathBuf),
    /// One that describes a pod's service account. The paths in it are absolute.
    OfThePod(String),
}

impl Credentials {
    fn read(&self) -> Result<Kubeconfig> {
        let read = match self {
            Self::File(file) => Kubeconfig::read_from(file),
            Self::OfThePod(text) => Kubeconfig::from_yaml(text),
        };
        // The parser's error would quote the file, and perhaps a token.
        read.map_err(|error| match error {
            kube::config::KubeconfigError::ReadConfig(cause, _) => anyhow!(cause),
            _ => anyhow!("it is not a kubeconfig"),
        })
    }
}

impl std::fmt::Display for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(file) => file.display().fmt(f),
            Self::OfThePod(_) => f.write_str("the pod's service account"),
        }
    }
}

pub struct Server {
    client: Client,
    node_name: String,
    domain: String,
}

pub fn node_name(config: &Config) -> String {
    config.kubernetes.node_name.clone().unwrap_or_else(|| config.node_id.clone())
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(CALL_TIME, request).await;
    match answer.map_err(|_| anyhow!("the API server gave no answer in {} s", CALL_TIME.as_secs()))? {
        Ok(value) => Ok(value),
        Err(kube::Error::Api(refusal)) => {
            let advice = match refusal.code {
                401 => "; its credentials are not valid. Is the loader's pod still there?",
                403 => "; apply deploy/kubernetes/rbac.yaml",
                404 => "; set kubernetes.node_name to this machine's Node",
                _ => "",
            };
            Err(anyhow!("the API server answered {}: {}{advice}", refusal.code, refusal.message))
        }
        Err(other) => Err(anyhow!("the API server cannot be reached: {}", anyhow!(other).root_cause())),
    }
}

impl Server {
    /// Reads the credentials afresh, and sends nothing.
    pub async fn new(config: &Config, credentials: &Credentials) -> Result<Self> {
        let own = credentials.clone();
        let read = async {
            let kubeconfig = blocking(move || own.read()).await?;
            let mut settings =
                kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
            ensure!(
                settings.auth_info.exec.is_none() && settings.auth_info.auth_provider.is_none(),
                "credential plugins are not run; give a tokenFile or a client certificate"
            );
            // The node's proxy is for the way out of the cluster.
            settings.proxy_url = None;
            settings.default_retry = false;
            Ok(Client::try_from(settings)?)
        };
        let client = read.await.with_context(|| format!("cannot use {credentials}"))?;
        Ok(Self { client, node_name: node_name(config), domain: config.domain().into() })
    }

    /// Reads the Node, and applies the patch that `change` makes for it. Returns the Node as it was.
    async fn amend(&self, change: impl FnOnce(&Node) -> Option<Value>) -> Result<Node> {
        let nodes = Api::<Node>::all(self.client.clone());
        let node = call(nodes.get_status(&self.node_name)).await?;
        let Some(patch) = change(&node).map(Patch::Strategic) else { return Ok(node) };
        let parameters = PatchParams { field_manager: Some("holdfast".into()), ..PatchParams::default() };
        call(nodes.patch_status(&self.node_name, &parameters, &patch)).await.map(|_| node)
    }

    /// Returns the Node as it was.
    pub async fn publish(&self, claims: &[Condition]) -> Result<Node> {
        self.amend(|node| Some(claims::patch(node, claims, &self.domain, &timestamp(SystemTime::now()))))
            .await
    }

    pub async fn erase(&self) -> Result<()> {
        self.amend(|node| claims::erasure(node, &self.domain)).await.map(drop)
    }

    /// The Event's name follows from the transition, so that trying again cannot tell it twice.
    pub async fn tell(&self, node: &Node, Transition { claim, at }: &Transition) -> Result<()> {
        let (name, kind) = (&self.node_name, claim.condition_type());
        let nanos = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        let stem = name.get(..200).unwrap_or(name).trim_end_matches(['.', '-']);
        let (level, verb) =
            if claim.truth == Truth::True { ("Normal", "Proven") } else { ("Warning", "Unproven") };
        let event: Event = serde_json::from_value(json!({
            "metadata": {"name": format!("{stem}.{}.{nanos:x}", kind.trim_start_matches("Holdfast").to_lowercase())},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid},
            "type": level,
            "reason": format!("{kind}{verb}"),
            "message": format!("{}: {}", claim.reason, claim.message),
            "source": {"component": "holdfast", "host": name},
            "count": 1,
            "firstTimestamp": timestamp(*at),
            "lastTimestamp": timestamp(*at),
        }))?;
        let events = Api::<Event>::namespaced(self.client.clone(), EVENTS_NAMESPACE);
        call(async {
            match events.create(&PostParams::default(), &event).await {
                Err(kube::Error::Api(refusal)) if refusal.code == 409 => Ok(()),
                other => other.map(drop),
            }
        })
        .await
    }

    /// Takes every label off, with an Event for each condition that this changes.
    pub async fn withdraw(&self) -> Result<()> {
        let (claims, at) = (claims::once_stopped(), SystemTime::now());
        let node = self.publish(&claims).await?;
        for claim in claims::news_to(&node, &claims) {
            self.tell(&node, &Transition { claim, at }).await?;
        }
        Ok(())
    }
}
