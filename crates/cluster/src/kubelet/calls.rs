//! What the agent asks of the kubelet.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use base::text::printable;
use tonic::transport::{Channel, Endpoint};
use wire::pb::{
    device_plugin::{RegisterRequest, registration_client::RegistrationClient},
    pod_resources::{ListPodResourcesRequest, pod_resources_lister_client::PodResourcesListerClient},
};

/// Below `kubernetes.kubelet_dir`.
pub const PLUGINS: &str = "device-plugins";
pub const POD_RESOURCES: &str = "pod-resources/kubelet.sock";
/// While it is asked to register a plugin, the kubelet calls that plugin.
const ANSWER_TIME: Duration = Duration::from_secs(15);

async fn connect(socket: &Path) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display()))?;
    endpoint.connect_timeout(ANSWER_TIME).timeout(ANSWER_TIME).connect().await.map_err(|_| {
        anyhow!("no kubelet listens on {}; start it, or set kubernetes.kubelet_dir", socket.display())
    })
}

fn refusal(status: &tonic::Status) -> anyhow::Error {
    anyhow!("the kubelet said: {}", printable(status.message()))
}

/// `endpoint` is the name of the plugin's socket, beside the kubelet's own.
pub async fn register(kubelet_dir: &Path, endpoint: &str, resource: &str) -> Result<()> {
    let mut kubelet =
        RegistrationClient::new(connect(&kubelet_dir.join(PLUGINS).join("kubelet.sock")).await?);
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: endpoint.into(),
        resource_name: resource.into(),
    };
    kubelet.register(request).await.map(drop).map_err(|status| refusal(&status))
}

/// The pod that has each device of `resource`. Pods that have finished have none.
pub async fn holders(kubelet_dir: &Path, resource: &str) -> Result<BTreeMap<String, String>> {
    let mut kubelet = PodResourcesListerClient::new(connect(&kubelet_dir.join(POD_RESOURCES)).await?);
    let listed = kubelet.list(ListPodResourcesRequest {}).await.map_err(|status| refusal(&status));
    let mut holders = BTreeMap::new();
    for pod in listed.context("it lists no pods")?.into_inner().pod_resources {
        let name = printable(&format!("{}/{}", pod.namespace, pod.name));
        let devices = pod.containers.into_iter().flat_map(|container| container.devices);
        let ids = devices.filter(|one| one.resource_name == resource).flat_map(|one| one.device_ids);
        holders.extend(ids.map(|id| (id, name.clone())));
    }
    Ok(holders)
}
