//! What is known of a stored secret without its values, and how one of its values is named. Pure.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::owner::Owner;

pub const PREFIX: &str = "secret:";
pub const DOCKER_CONFIG_KEY: &str = ".dockerconfigjson";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    pub id: String,
    pub namespace: String,
    pub is_docker_config: bool,
    pub keys: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub created_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
}

/// The contract's name for the namespace that is left empty.
pub fn namespace(given: &str) -> &str {
    if given.is_empty() { "default" } else { given }
}

/// Of a secret's id, and of each of its keys. Such a word is safe as the name of a file.
pub fn is_word(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

/// `secret:ID/KEY`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretKey {
    pub id: String,
    pub key: String,
}

impl FromStr for SecretKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.strip_prefix(PREFIX).and_then(|rest| rest.split_once('/'));
        let (id, key) = parts.filter(|(id, key)| is_word(id) && is_word(key)).ok_or(
            "a stored secret's value is named as secret:ID/KEY; `holdfast secrets` lists the ids and their keys",
        )?;
        Ok(Self { id: id.into(), key: key.into() })
    }
}

impl fmt::Display for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}/{}", self.id, self.key)
    }
}
