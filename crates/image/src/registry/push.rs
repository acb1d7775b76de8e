//! Sending an exported snapshot to a registry.

use anyhow::{Context, Result, ensure};
use oci_spec::{distribution::Reference, image::MediaType};
use reqwest::{Body, Method, header};

use super::{Registry, tag_or_digest};
use crate::{digesting::digest_of, snapshots::Export};

const BLOB_TYPE: &str = "application/octet-stream";

impl Registry<'_> {
    pub fn push(&self, export: &Export, name: &Reference) -> Result<()> {
        let layer = || {
            let file = std::fs::File::open(base::files::path_of(&export.layer))?;
            Ok(tokio::fs::File::from_std(file).into())
        };
        self.push_blob(&export.layer_digest, export.layer_bytes, layer).context("its layer")?;
        let (configuration, manifest) = (&export.configuration, &export.manifest);
        self.push_blob(&digest_of(configuration), configuration.len() as u64, || {
            Ok(configuration.clone().into())
        })
        .context("its configuration")?;
        let (session, media_type) = (&self.0, MediaType::ImageManifest.to_string());
        let url = session.url(&format!("manifests/{}", tag_or_digest(name)))?;
        let put = || session.put(&url, &media_type, manifest.len() as u64, manifest.clone().into());
        session.retrying(put).context("its manifest")
    }

    /// Each attempt begins with requests that answer challenges, so a token that ran out in a long upload is renewed.
    fn push_blob(&self, digest: &str, bytes: u64, content: impl Fn() -> Result<Body>) -> Result<()> {
        let session = &self.0;
        let is_there = || {
            anyhow::Ok(
                session.request(Method::HEAD, &format!("blobs/{digest}"), "*/*", 0)?.status().is_success(),
            )
        };
        session.retrying(|| {
            if is_there()? {
                return Ok(());
            }
            let begun = session.judged(session.request(Method::POST, "blobs/uploads/", "*/*", 0)?)?;
            let location =
                begun.headers().get(header::LOCATION).context("the registry names no place to upload to")?;
            let mut url = begun.url().join(location.to_str()?)?;
            ensure!(
                url.scheme() == "https" || begun.url().scheme() == "http",
                "its place to upload to does not use HTTPS"
            );
            url.query_pairs_mut().append_pair("digest", digest);
            session.put(&url, BLOB_TYPE, bytes, content()?)?;
            ensure!(is_there()?, "the registry took it, and then did not have it");
            Ok(())
        })
    }
}
