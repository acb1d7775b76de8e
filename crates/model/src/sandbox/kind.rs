//! Whose a sandbox is, with the parts of its record that follow from that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::outbox::Outbox;
use crate::{dialect::Dialect, image::Image, owner::Owner, policy::Policy};

/// An image, resolved once, that sandboxes are started from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    pub id: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub reference: String,
    pub read_only: bool,
    pub image: Image,
    pub created_ms: u64,
    /// That of the client which made it or, in a sandbox's record, of the one which made the sandbox.
    #[serde(default)]
    pub dialect: Dialect,
    /// Whose limits its runs get, unless they give their own.
    #[serde(default)]
    pub template: Option<String>,
    /// The id of the secret that its image, and those that its runs mount, are pulled with.
    #[serde(default)]
    pub login: Option<String>,
    /// The confined client that made it or, in a sandbox's record, the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
}

/// The part of a record that only an allocation has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub id: String,
    /// Of its configuration, without the values of its secrets.
    pub fingerprint: String,
    pub deleted: bool,
    pub output_expires_ms: Option<u64>,
    pub outbox: Outbox,
    /// The one that its control plane gave it, once that has been narrowed here.
    #[serde(default)]
    pub first_policy: Option<Policy>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub enum Kind {
    User(Environment),
    /// It was made through `NodeLifecycle`.
    Allocation(Environment, Allocation),
    /// It is in the warm pool, and is nobody's yet.
    Pool(Environment),
    SelfTest,
}

impl Kind {
    pub fn environment(&self) -> Option<&Environment> {
        match self {
            Self::User(environment) | Self::Allocation(environment, _) | Self::Pool(environment) => {
                Some(environment)
            }
            Self::SelfTest => None,
        }
    }
}

/// The three keys of a record that hold its kind, in format 1.
#[derive(Serialize, Deserialize)]
struct Stored {
    environment: Option<Environment>,
    #[serde(default)]
    allocation: Option<Allocation>,
    #[serde(default, rename = "is_spare")]
    is_pooled: bool,
}

impl From<Stored> for Kind {
    fn from(stored: Stored) -> Self {
        match (stored.environment, stored.allocation) {
            (None, _) => Self::SelfTest,
            (Some(environment), Some(allocation)) => Self::Allocation(environment, allocation),
            (Some(environment), None) if stored.is_pooled => Self::Pool(environment),
            (Some(environment), None) => Self::User(environment),
        }
    }
}

impl From<Kind> for Stored {
    fn from(kind: Kind) -> Self {
        let (environment, allocation, is_pooled) = match kind {
            Kind::User(environment) => (Some(environment), None, false),
            Kind::Allocation(environment, allocation) => (Some(environment), Some(allocation), false),
            Kind::Pool(environment) => (Some(environment), None, true),
            Kind::SelfTest => (None, None, false),
        };
        Self { environment, allocation, is_pooled }
    }
}
