//! A registry as a source, and as the place that a snapshot is pushed to.
//!
//! The requests are made here and not by oci-client, which reads manifests and tokens of any size
//! into memory, hides why a token was refused, and cannot renew one in the middle of a pull.

mod authorize;
mod download;
mod grants;
mod login;
mod place;
mod push;
mod session;
mod trust;

use std::{io::Cursor, time::Duration};

use anyhow::{Context, Result, bail};
pub use grants::Grants;
pub use login::DockerConfig;
use model::image::digest::Digest;
use oci_spec::distribution::Reference;
pub use place::Place;
use reqwest::{Method, StatusCode, header};
use session::Session;
pub use session::{Access, Puller, Unreachable};

use crate::{
    manifest::{MAX_DOCUMENT_BYTES, read_document},
    source::{Source, Stream},
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// A run whose image is cached waits no longer than this for each answer about its tag.
const LOOK_UP_TIME: Duration = Duration::from_secs(5);

fn tag_or_digest(name: &Reference) -> &str {
    name.digest().or(name.tag()).unwrap_or("latest")
}

pub struct Registry<'a>(Session<'a>);

impl<'a> Registry<'a> {
    pub fn new(place: Place, puller: Puller<'a>, has_fallback: bool) -> Result<Self> {
        Session::new(place, puller, has_fallback).map(Self)
    }

    /// The digest of what `name` refers to, if a HEAD tells that. Docker Hub counts no pull for one.
    pub fn look_up(&self, name: &Reference) -> Result<Option<String>> {
        let (session, path) = (&self.0, format!("manifests/{}", tag_or_digest(name)));
        let usual = session.silence.replace(session.silence.get().min(LOOK_UP_TIME));
        let digest = self.head(&path, MANIFEST_TYPES, "docker-content-digest");
        session.silence.set(usual);
        digest
    }

    /// One header of the answer to a HEAD. `None` if the registry does not give that, or refuses.
    fn head(&self, path: &str, accept: &str, name: &str) -> Result<Option<String>> {
        let response = self.0.request(Method::HEAD, path, accept, 0)?;
        if response.status() == StatusCode::NOT_IMPLEMENTED {
            return Ok(None);
        }
        match self.0.judged(response) {
            Ok(response) => {
                Ok(response.headers().get(name).and_then(|value| value.to_str().ok()).map(String::from))
            }
            Err(error) if error.is::<Unreachable>() => Err(error),
            // The answer to a GET has a body, which says why.
            Err(_) => Ok(None),
        }
    }

    /// The manifest or index that `name` refers to.
    pub fn top(&self, name: &Reference) -> Result<Vec<u8>> {
        let pinned = name.digest().map(Digest::parse).transpose()?;
        let top = read_document(self.fetch_manifest(tag_or_digest(name))?, pinned.as_ref());
        self.0.persevere();
        top.context("the manifest")
    }

    /// A blob's reader passes on only the text of a failure. This gives an outage its type back.
    pub fn outage_behind(&self, error: anyhow::Error) -> anyhow::Error {
        self.0.outage.take().filter(|_| !error.is::<Unreachable>()).map_or(error, Into::into)
    }

    fn fetch_manifest(&self, name: &str) -> Result<Stream<'static>> {
        let bytes = self.0.retrying(|| {
            let response = self.0.get(&format!("manifests/{name}"), MANIFEST_TYPES, 0)?;
            self.0.body(response, MAX_DOCUMENT_BYTES + 1)
        })?;
        Ok(Box::new(Cursor::new(bytes)))
    }
}

impl Source for Registry<'_> {
    fn file(&self, _: &str) -> Result<Stream<'_>> {
        bail!("a registry holds content by digest only")
    }

    fn blob(&self, digest: &Digest) -> Result<Stream<'_>> {
        Ok(Box::new(download::Download::new(&self.0, digest)))
    }

    fn manifest(&self, digest: &Digest) -> Result<Stream<'_>> {
        self.fetch_manifest(&digest.to_string())
    }

    fn registry(&self) -> Option<&str> {
        Some(&self.0.place.host)
    }

    /// The size tells the blob from a page that asks for a login.
    fn offers(&self, digest: &Digest, size: u64) -> Result<bool> {
        let ask = || self.head(&format!("blobs/{digest}"), "*/*", header::CONTENT_LENGTH.as_str());
        Ok(self.0.retrying(ask)? == Some(size.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_of_docker_hub_gets_the_full_repository_below_its_prefix() {
        let text = "[images.mirrors]\n'index.docker.io' = 'https://A.example.com/hub/ b.example.com:5000'";
        let mirrors = Place::mirrors(
            &"alpine".parse().unwrap(),
            &model::config::Config::parse("", text).unwrap().images,
        );
        let found: Vec<_> = mirrors.iter().map(|place| (&*place.host, &*place.repository)).collect();
        assert_eq!(
            found,
            [("a.example.com", "hub/library/alpine"), ("b.example.com:5000", "library/alpine")]
        );
    }
}
