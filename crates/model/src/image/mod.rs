//! How an image is named, and what is known of one that is cached.

pub mod digest;
mod reference;
mod remote;

use std::collections::BTreeMap;

pub use reference::{Reference, SNAPSHOT_PREFIX};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    Erofs,
    /// For a node that has not proven EROFS, and for an image that cannot be packed, as one with too many entries.
    Directory,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// Hexadecimal; its name in the cache.
    pub id: String,
    pub format: Format,
    /// Of its manifest where it has one.
    pub digest: String,
    pub defaults: Defaults,
    /// For a snapshot, the snapshots whose layers lie on the cached tree, from the top down. The first is itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<String>,
}

/// How the image asks to be run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: String,
    pub user: String,
    /// Directories that it expects to find, whether or not a layer has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<i32>,
}

pub const DOCKER_HUB: &str = "docker.io";
