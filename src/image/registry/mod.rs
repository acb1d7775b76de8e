//! A registry as a source.
//!
//! The requests are made here and not by oci-client, which reads manifests and tokens of any size
//! into memory, hides why a token was refused, and cannot renew one in the middle of a pull.

mod download;
mod login;
mod session;
mod trust;

use std::io::Cursor;

use anyhow::{Context, Result, bail};
pub use login::DockerConfig;
use oci_spec::distribution::Reference;
use session::Session;
pub use session::{Patience, Unreachable};

use super::{
    digest::Digest,
    manifest::{MAX_DOCUMENT_BYTES, read_document},
    source::{Source, Stream},
};
use crate::config;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_HUB: &str = "docker.io";

/// Where a repository can be fetched.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    /// As users, Docker's config.json and certs.d write it.
    pub host: String,
    repository: String,
}

impl Place {
    pub fn origin(name: &Reference) -> Self {
        Self { host: name.registry().into(), repository: name.repository().into() }
    }

    /// In the order in which they are tried.
    pub fn mirrors(name: &Reference, settings: &config::Images) -> Vec<Self> {
        let mirrors = settings.mirrors.get(&name.registry().to_lowercase()).into_iter().flatten();
        let place = |mirror: &String| match mirror.split_once('/') {
            Some((host, prefix)) => {
                Self { host: host.into(), repository: format!("{prefix}/{}", name.repository()) }
            }
            None => Self { host: mirror.clone(), repository: name.repository().into() },
        };
        mirrors.map(place).collect()
    }
}

pub struct Registry<'a>(Session<'a>);

impl<'a> Registry<'a> {
    /// Returns the registry with the manifest or index that `name` refers to.
    pub fn connect(
        place: Place,
        name: &Reference,
        settings: &config::Images,
        credentials: Option<&DockerConfig>,
        patience: Patience<'a>,
    ) -> Result<(Self, Vec<u8>)> {
        let pinned = name.digest().map(Digest::parse).transpose()?;
        let registry = Self(Session::new(place, settings, credentials, patience)?);
        let top = registry.fetch_manifest(name.digest().or(name.tag()).unwrap_or("latest"))?;
        let top = read_document(top, pinned.as_ref()).context("the manifest")?;
        registry.0.persevere();
        Ok((registry, top))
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_of_docker_hub_gets_the_full_repository_below_its_prefix() {
        let text = "[images.mirrors]\n'index.docker.io' = 'https://A.example.com/hub/ b.example.com:5000'";
        let mirrors = Place::mirrors(&"alpine".parse().unwrap(), &config::tests::parse(text).unwrap().images);
        let found: Vec<_> = mirrors.iter().map(|place| (&*place.host, &*place.repository)).collect();
        assert_eq!(
            found,
            [("a.example.com", "hub/library/alpine"), ("b.example.com:5000", "library/alpine")]
        );
    }
}
