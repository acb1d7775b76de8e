//! The TCP listeners. They speak mutual TLS only.

use std::{
    net::{self, SocketAddr},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::Router;
use cluster::control_plane::{Link, spiffe::Holder};
use futures_util::future::BoxFuture;
use host::{crypto, pem};
use model::config::Config;
use rustls::{ConfigBuilder, RootCertStore, ServerConfig, server::WantsServerCert, sign::SingleCertAndKey};
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{
    connection::{self, ACCEPT_PAUSE},
    issuing,
};

/// The files in `api.tls_dir`.
pub const CA: &str = "ca.pem";
pub const CERTIFICATE: &str = "server.pem";
pub const KEY: &str = "server.key";

/// Or an eighth of the agent's descriptors. Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 1024;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// What one connection may call, and what ends it early.
pub(super) struct Welcome {
    pub routes: Router,
    pub until: BoxFuture<'static, ()>,
}

pub struct Listener {
    socket: net::TcpListener,
    /// Asked for each connection. `None` while the node has no certificate.
    tls: Box<dyn Fn() -> Option<ServerConfig> + Send + Sync>,
}

fn trusting(authorities: Arc<RootCertStore>) -> Result<ConfigBuilder<ServerConfig, WantsServerCert>> {
    let builder = ServerConfig::builder_with_provider(crypto::provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(builder.with_client_cert_verifier(crypto::client_verifier(authorities)?))
}

impl Listener {
    /// The SDK's, with an authority of its own. `None` unless `api.listen` is set.
    pub fn for_clients(config: &Config) -> Result<Option<Self>> {
        let Some(address) = config.api.listen else { return Ok(None) };
        let [ca, certificate, key] = [CA, CERTIFICATE, KEY].map(|name| config.api.tls_dir.join(name));
        let read = || anyhow::Ok((pem::authorities(&ca)?, pem::certificates(&certificate)?, pem::key(&key)?));
        let (authorities, chain, key) =
            read().context("api.listen needs the files in api.tls_dir, which `holdfast context` makes")?;
        refuse_the_control_planes(&ca, config.control_plane.ca_file.as_deref())?;
        let tls = trusting(issuing::with_confining_names(&authorities)?.into())?.with_single_cert(chain, key);
        let tls = tls.context("the files in api.tls_dir do not work together")?;
        Self::bind(address, move || Some(tls.clone())).context("api.listen").map(Some)
    }

    /// The control plane's and the gateway's. `None` unless `control_plane.listen` is set.
    pub fn for_the_cluster(config: &Config, link: Option<&Link>) -> Result<Option<Self>> {
        let identity = link.and_then(|link| link.identity.clone());
        let Some((address, identity)) = config.control_plane.listen.zip(identity) else { return Ok(None) };
        let tls = move || {
            let material = identity.material();
            let own = SingleCertAndKey::from(material.certificate.clone()?.key);
            Some(trusting(material.roots.clone()).ok()?.with_cert_resolver(Arc::new(own)))
        };
        Self::bind(address, tls).context("control_plane.listen").map(Some)
    }

    fn bind(
        address: SocketAddr,
        tls: impl Fn() -> Option<ServerConfig> + Send + Sync + 'static,
    ) -> Result<Self> {
        let socket =
            net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, tls: Box::new(tls) })
    }

    /// `welcome` is asked about the holder of each verified certificate. No connection outlasts its certificate.
    pub(super) async fn serve<F: Future<Output = Welcome> + Send>(
        self,
        welcome: impl Fn(Holder) -> F + Send + Sync + 'static,
    ) -> Result<()> {
        let (listener, places, welcome) = (
            TcpListener::from_std(self.socket)?,
            Arc::new(Semaphore::new(MAX_CONNECTIONS.min(host::shortage::descriptor_limit() / 8))),
            Arc::new(welcome),
        );
        loop {
            let place = places.clone().acquire_owned().await?;
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (Some(mut tls), welcome) = ((self.tls)(), welcome.clone()) else { continue };
            tls.alpn_protocols = vec![b"h2".into()];
            stream.set_nodelay(true).ok();
            let handshake = timeout(HANDSHAKE_TIME, TlsAcceptor::from(Arc::new(tls)).accept(stream));
            tokio::spawn(async move {
                let _place = place;
                let shaken = handshake.await.ok()?;
                let stream =
                    shaken.inspect_err(|error| tracing::debug!("a TLS handshake failed: {error}")).ok()?;
                let peer = Holder::of(stream.get_ref().1.peer_certificates()?.first()?).ok()?;
                let (time_left, Welcome { routes, until }) = (peer.time_left(), welcome(peer).await);
                tokio::select! {
                    served = timeout(time_left, connection::attend_remote(stream, routes)) => served.ok(),
                    () = until => None,
                }
            });
        }
    }
}

/// Every node of the fleet has a certificate from that one, and could then run sandboxes here.
fn refuse_the_control_planes(ours: &Path, theirs: Option<&Path>) -> Result<()> {
    let theirs = theirs.and_then(|path| pem::certificates(path).ok()).unwrap_or_default();
    ensure!(
        !pem::certificates(ours)?.iter().any(|ours| theirs.contains(ours)),
        "api.tls_dir has the control plane's authority; the API needs its own, which `holdfast context` makes"
    );
    Ok(())
}
