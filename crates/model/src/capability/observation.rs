//! What the node claims at one moment.

use std::time::SystemTime;

use base::text::{clip, printable};
use serde::{Deserialize, Serialize};

use super::Key;

const MAX_REASON_BYTES: usize = 1024;
/// Leaves at least half of a reason to what was seen.
const MAX_MEND_BYTES: usize = 500;

/// The discriminants are the wire's numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Available = 1,
    Degraded = 2,
    Unavailable = 3,
    Unknown = 4,
}

/// The discriminants are the wire's numbers. Each reason belongs to one state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    Available = 1,
    Disabled = 2,
    ProbeFailed = 3,
    ProbeError = 4,
    Expired = 5,
    IdentityChanged = 6,
    DependencyUnavailable = 7,
    RecoveryPending = 8,
    /// Of one sandbox, never of the node.
    EnforcementLost = 9,
}

impl Reason {
    pub fn state(self) -> State {
        match self {
            Self::Available => State::Available,
            Self::RecoveryPending => State::Degraded,
            Self::Disabled | Self::ProbeFailed | Self::DependencyUnavailable | Self::EnforcementLost => {
                State::Unavailable
            }
            Self::ProbeError | Self::Expired | Self::IdentityChanged => State::Unknown,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Evidence {
    Boot { boot_id: String },
    Mount { boot_id: String, mount: String },
    Runtime { boot_id: String, runtime: RuntimeIdentity },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Observation {
    pub key: Key,
    pub reason: Reason,
    pub observed_at: SystemTime,
    pub valid_until: Option<SystemTime>,
    pub evidence: Option<Evidence>,
    pub seen: String,
    /// Empty when there is nothing to mend.
    pub mend: String,
    /// The capability whose own failure this one follows from.
    pub cause: Option<Key>,
    /// It is tested after the node is ready, and no running sandbox relies on it.
    pub is_late: bool,
    /// Its test has yet to give an answer for the machine as it is now.
    pub is_pending: bool,
}

impl Observation {
    pub fn is_available(&self) -> bool {
        self.reason == Reason::Available
    }

    /// What was seen and what mends it, as one line within the wire's limit.
    pub fn explanation(&self) -> String {
        let mend = match self.mend.as_str() {
            "" => String::new(),
            mend => format!(". To mend: {}", clip(&printable(mend), MAX_MEND_BYTES)),
        };
        clip(&printable(&self.seen), MAX_REASON_BYTES - mend.len()) + &mend
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    pub collected_at: SystemTime,
    /// Every provider has answered at least once.
    pub ready: bool,
    pub observations: Vec<Observation>,
}

impl Snapshot {
    pub fn get(&self, key: impl Into<Key>) -> Option<&Observation> {
        let key = key.into();
        self.observations.iter().find(|observation| observation.key == key)
    }

    pub fn has(&self, key: impl Into<Key>) -> bool {
        self.get(key).is_some_and(Observation::is_available)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuntimeIdentity {
    pub binary_digest: String,
    pub config_digest: String,
}
