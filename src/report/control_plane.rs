//! The link to the control plane. Nothing else in the agent ever waits for it.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::time::timeout;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::summary::summary;
use crate::{
    config::ControlPlane,
    host::{blocking, facts, lock, proxy, tool::one_line},
    node::Node,
    wire::pb::node::{ReportNodeRequest, node_control_client::NodeControlClient},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// For connecting, and for an answer. Under the interval, so that a silent peer delays no report.
const PATIENCE: Duration = Duration::from_secs(4);
/// Changes that come in a burst share a report.
const LEAST_GAP: Duration = Duration::from_millis(50);
/// While the link is down, changes do not bring on more attempts than this allows.
const RETRY_GAP: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub struct Health {
    pub last_success: Option<Instant>,
    /// Of the latest attempt.
    pub error: Option<String>,
}

pub struct Link {
    settings: ControlPlane,
    health: Mutex<Health>,
}

impl Link {
    /// `None` for a stand-alone node. Fails if the certificate files are unusable.
    pub fn new(settings: &ControlPlane) -> Result<Option<Arc<Self>>> {
        let link = Self { settings: settings.clone(), health: Mutex::default() };
        settings.endpoint.as_ref().map(|_| link.endpoint().map(|_| Arc::new(link))).transpose()
    }

    pub fn health(&self) -> Health {
        lock(&self.health).clone()
    }

    /// Reads the files anew, so that a replaced certificate is used from the next connection on.
    fn endpoint(&self) -> Result<Endpoint> {
        let settings = &self.settings;
        let address = settings.endpoint.as_ref().context("there is no control plane")?;
        let endpoint = Endpoint::from_shared(address.url.clone()).context("control_plane.endpoint")?;
        if !address.tls {
            return Ok(endpoint);
        }
        let is_certificate = |pem: &[u8]| CertificateDer::from_pem_slice(pem).is_ok();
        let ca = read_pem("ca_file", &settings.ca_file, "certificate", is_certificate)?;
        let certificate = read_pem("cert_file", &settings.cert_file, "certificate", is_certificate)?;
        let key = read_pem("key_file", &settings.key_file, "private key", |pem| {
            PrivateKeyDer::from_pem_slice(pem).is_ok()
        })?;
        let mut tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(ca))
            .identity(Identity::from_pem(certificate, key));
        if let Some(name) = &settings.server_name {
            tls = tls.domain_name(name);
        }
        endpoint.tls_config(tls).map_err(|error| {
            anyhow!("control_plane: the TLS settings do not work together: {}", anyhow!(error).root_cause())
        })
    }

    /// Reports for ever: every five seconds, and at once when a capability or a sandbox changes.
    pub async fn run(self: Arc<Self>, node: Arc<Node>) {
        let instance = hex::encode(facts::random::<16>());
        let (mut capabilities, mut sandboxes) = (node.book.changes(), node.sandboxes.changed.subscribe());
        let mut client = None;
        for sequence in 1.. {
            let due = tokio::time::Instant::now() + INTERVAL;
            capabilities.mark_unchanged();
            sandboxes.mark_unchanged();
            let sent = timeout(PATIENCE, self.report(&mut client, &node, &instance, sequence)).await;
            let error =
                sent.unwrap_or_else(|_| Err(anyhow!("no answer within {} s", PATIENCE.as_secs()))).err();
            let failed = error.is_some();
            self.note(error);
            client = client.filter(|_| !failed);
            tokio::time::sleep(if failed { RETRY_GAP } else { LEAST_GAP }).await;
            tokio::select! {
                () = tokio::time::sleep_until(due) => {}
                _ = capabilities.changed() => {}
                _ = sandboxes.changed() => {}
            }
        }
    }

    async fn report(
        &self,
        client: &mut Option<NodeControlClient<Channel>>,
        node: &Arc<Node>,
        instance: &str,
        sequence: i64,
    ) -> Result<()> {
        let client = match client {
            Some(client) => client,
            None => {
                let connected = self.endpoint()?.connect_with_connector(proxy::Connector).await;
                client.insert(NodeControlClient::new(
                    connected.map_err(|error| anyhow!("cannot connect: {}", anyhow!(error).root_cause()))?,
                ))
            }
        };
        // Made once the connection is there, so that no proof in it ages on the way.
        let (summarized, instance) = (node.clone(), instance.to_owned());
        let summary = blocking(move || summary(&summarized, &instance, sequence)).await?;
        let request = ReportNodeRequest {
            node_id: node.config.node_id.clone(),
            summary: Some(summary),
            node_target: String::new(),
        };
        client.report_node(request).await.map(drop).map_err(|status| {
            match std::error::Error::source(&status) {
                Some(_) => anyhow!("the connection failed: {}", anyhow!(status).root_cause()),
                None => anyhow!("it answered {:?}: {}", status.code(), status.message()),
            }
        })
    }

    fn note(&self, error: Option<anyhow::Error>) {
        let (error, mut health) = (error.map(|error| one_line(&format!("{error:#}"))), lock(&self.health));
        match &error {
            Some(cause) if health.error != error => {
                tracing::warn!("cannot report to the control plane: {cause}")
            }
            None if health.error.is_some() || health.last_success.is_none() => {
                tracing::info!("reporting to the control plane")
            }
            _ => {}
        }
        *health = Health {
            last_success: if error.is_none() { Some(Instant::now()) } else { health.last_success },
            error,
        };
    }
}

fn read_pem(
    key: &str,
    path: &Option<PathBuf>,
    what: &str,
    holds_it: impl Fn(&[u8]) -> bool,
) -> Result<Vec<u8>> {
    let path = path.as_deref().unwrap_or(Path::new(""));
    let pem = std::fs::read(path)
        .with_context(|| format!("control_plane.{key}: cannot read {}", path.display()))?;
    ensure!(holds_it(&pem), "control_plane.{key}: {} holds no PEM {what}", path.display());
    Ok(pem)
}
