//! What a sandbox uses, or had used by its end.

use base::quantity::format_bytes;
use serde::{Deserialize, Serialize};

/// What could not be measured is absent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub cpu_micros: Option<u64>,
    /// Only while it runs.
    pub memory_bytes: Option<u64>,
    pub peak_memory_bytes: Option<u64>,
    /// Only with a writable root.
    pub storage: Option<Storage>,
    /// Only with a link.
    pub traffic: Option<Traffic>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Storage {
    pub bytes: u64,
    pub files: u64,
    pub max_files: u64,
    /// What its root has been seen to run out of, now or earlier.
    pub ran_out_of: Option<Shortage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Shortage {
    Bytes,
    Files,
}

/// Whole frames, as the sandbox sees them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

pub const RAISE_STORAGE: &str =
    "raise --ephemeral-storage, which is limits.ephemeral_storage_bytes in the API";

impl Storage {
    /// For a root of `limit` bytes that has run out of something.
    pub fn complaint(&self, limit: u64) -> Option<String> {
        self.ran_out_of.map(|shortage| match shortage {
            Shortage::Bytes => format!("its root of {} was full", format_bytes(limit)),
            Shortage::Files => {
                format!("its root of {} was full, with {} files", format_bytes(limit), self.max_files)
            }
        })
    }
}
