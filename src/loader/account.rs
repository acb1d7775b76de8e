//! The pod's service account, for an agent that runs outside the pod.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use cluster::kubernetes::Credentials;
use serde_json::{Value, json};

use super::{
    container::Container,
    copies::{self, Copies},
    paths,
};

const IN_THE_POD: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Not in /run: after a power cut, the agent then takes its old labels off before the pod is back.
pub fn kubeconfig() -> PathBuf {
    paths::path("kubernetes/kubeconfig")
}

#[derive(Clone)]
pub struct Account {
    container: Arc<Container>,
    server: String,
}

impl Account {
    /// `None` unless the pod names its Node, and leaves the credentials to the loader.
    pub fn of_the_pod(
        container: Arc<Container>,
        given: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        if given("HOLDFAST_KUBERNETES_NODE_NAME").is_none()
            || given("HOLDFAST_KUBERNETES_KUBECONFIG").is_some()
        {
            return Ok(None);
        }
        let (host, port) = given("KUBERNETES_SERVICE_HOST").zip(given("KUBERNETES_SERVICE_PORT")).context(
            "HOLDFAST_KUBERNETES_NODE_NAME is set, but this is not a pod; also set HOLDFAST_KUBERNETES_KUBECONFIG",
        )?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        Ok(Some(Self { container, server: format!("https://{host}:{port}") }))
    }

    pub fn keep_on_the_host(self) -> Result<()> {
        copies::keep_on_the_host(move || self.read().context("the pod needs automountServiceAccountToken"))
    }

    /// For the loader's own calls, with nothing written to the host.
    pub fn credentials(&self) -> Credentials {
        let dir = self.container.seen_from_outside(Path::new(IN_THE_POD));
        Credentials::OfThePod(self.document(&dir).to_string())
    }

    /// A kubeconfig for the account's files in `dir`.
    fn document(&self, dir: &Path) -> Value {
        let file = |name: &str| dir.join(name).display().to_string();
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "pod",
            "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
            "clusters": [{"name": "pod", "cluster": {"server": self.server, "certificate-authority": file("ca.crt")}}],
            "users": [{"name": "pod", "user": {"tokenFile": file("token")}}],
        })
    }

    fn read(&self) -> Result<Copies> {
        let beside = |name: &str| kubeconfig().with_file_name(name);
        let of_the_pod = |name: &str| self.container.read(&Path::new(IN_THE_POD).join(name));
        Ok(vec![
            (beside("token"), of_the_pod("token")?),
            (beside("ca.crt"), of_the_pod("ca.crt")?),
            (kubeconfig(), serde_json::to_vec_pretty(&self.document(Path::new("")))?),
        ])
    }
}
