//! A registry as a source.

use std::{io::Cursor, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    errors::OciDistributionError as Error,
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
        OCI_IMAGE_MEDIA_TYPE,
    },
    secrets::RegistryAuth,
};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{
    digest::Digest,
    manifest::read_document,
    source::{Source, Stream},
};
use crate::{config, host::tool::one_line};

const CONNECT_TIME: Duration = Duration::from_secs(15);
/// Between two pieces of a response, and for a whole manifest.
const READ_TIME: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// The registry gave no answer, as opposed to saying no.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the registry: {0}")]
pub struct Unreachable(String);

pub struct Registry {
    client: Client,
    name: Reference,
}

impl Registry {
    /// Returns the registry with the manifest or index that `name` refers to.
    pub fn connect(name: &Reference, settings: &config::Images) -> Result<(Self, Vec<u8>)> {
        let host = name.registry();
        let bare = host.rsplit_once(':').map_or(host, |(bare, _)| bare);
        let loopback = bare == "localhost"
            || bare.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback());
        let may_be_plain = loopback || settings.insecure_registries.iter().any(|listed| listed == host);
        match Self::connect_by(name, ClientProtocol::Https) {
            Err(error) if may_be_plain && error.is::<Unreachable>() => {
                Self::connect_by(name, ClientProtocol::Http)
            }
            connected => connected,
        }
    }

    fn connect_by(name: &Reference, protocol: ClientProtocol) -> Result<(Self, Vec<u8>)> {
        let config = ClientConfig {
            protocol,
            connect_timeout: Some(CONNECT_TIME),
            read_timeout: Some(READ_TIME),
            user_agent: concat!("holdfast/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        let registry = Self { client: Client::try_from(config).map_err(explain)?, name: name.clone() };
        let pinned = name.digest().map(Digest::parse).transpose()?;
        let top = read_document(registry.fetch_manifest(name)?, pinned.as_ref()).context("the manifest")?;
        Ok((registry, top))
    }

    fn fetch_manifest(&self, name: &Reference) -> Result<Stream<'static>> {
        let (bytes, _) =
            wait(self.client.pull_manifest_raw(name, &RegistryAuth::Anonymous, &MANIFEST_TYPES))?;
        Ok(Box::new(Cursor::new(bytes)))
    }
}

impl Source for Registry {
    fn file(&self, _: &str) -> Result<Stream<'_>> {
        bail!("a registry holds content by digest only")
    }

    fn blob(&self, digest: &Digest) -> Result<Stream<'_>> {
        let body = wait(self.client.pull_blob_stream(&self.name, digest.to_string().as_str()))?;
        Ok(Box::new(SyncIoBridge::new(StreamReader::new(body))))
    }

    fn manifest(&self, digest: &Digest) -> Result<Stream<'_>> {
        self.fetch_manifest(&self.name.clone_with_digest(digest.to_string()))
    }
}

fn wait<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T> {
    let answer = Handle::current().block_on(tokio::time::timeout(READ_TIME, request));
    answer.map_err(|_| Unreachable(format!("no answer within {} s", READ_TIME.as_secs())))?.map_err(explain)
}

fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::RequestError(error) if error.status().is_none() => {
            Unreachable(one_line(&anyhow!(error).root_cause().to_string())).into()
        }
        Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_) => {
            anyhow!(
                "the registry has no such public image, or wants credentials; fetch it with skopeo and use oci:DIR"
            )
        }
        Error::RegistryError { envelope, .. } => {
            let messages: Vec<String> = envelope.errors.into_iter().map(|error| error.message).collect();
            anyhow!("the registry says: {}", one_line(&messages.join("; ")))
        }
        other => anyhow!(one_line(&other.to_string())),
    }
}
