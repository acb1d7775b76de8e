//! How far a sandbox has come, and how it ended.

use serde::{Deserialize, Serialize};

use super::{
    Usage,
    outputs::{RootSnapshot, Sealed},
};

/// The discriminants are the wire's numbers.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Diagnostic {
    RuntimeStartError = 5,
    ProcessExited = 6,
    CapabilityEnforcementLost = 8,
    MemoryLimitExceeded = 9,
    ExecutionLeaseExpired = 10,
    OperatorForceTerminated = 11,
}

/// Why a sandbox ended, more finely than the wire's diagnostics can say.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum EndReason {
    Exited,
    StorageFull,
    MemoryLimitExceeded,
    Timeout,
    IdleTimeout,
    LeaseExpired,
    ClosedByClient,
    StoppedByOperator,
    DeletedByControlPlane,
    EnforcementLost,
    StartFailed,
    Checkpointed,
    /// Its end was not seen, or a later build has a name for it.
    #[serde(other)]
    Unknown,
}

impl EndReason {
    /// The nearest that the wire has, for any but a plain success.
    pub(super) fn diagnostic(self) -> Diagnostic {
        match self {
            Self::Exited | Self::StorageFull | Self::Unknown => Diagnostic::ProcessExited,
            Self::MemoryLimitExceeded => Diagnostic::MemoryLimitExceeded,
            Self::Timeout | Self::IdleTimeout | Self::LeaseExpired => Diagnostic::ExecutionLeaseExpired,
            Self::ClosedByClient
            | Self::StoppedByOperator
            | Self::DeletedByControlPlane
            | Self::Checkpointed => Diagnostic::OperatorForceTerminated,
            Self::EnforcementLost => Diagnostic::CapabilityEnforcementLost,
            Self::StartFailed => Diagnostic::RuntimeStartError,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// Absent if the workload never started, or if nobody saw it end.
    pub exit_code: Option<i32>,
    /// Absent after a plain success.
    pub diagnostic: Option<Diagnostic>,
    pub message: String,
    /// What the operator can do, where that is known.
    pub mend: String,
    pub output_bytes: u64,
    /// Absent if the first release recorded it.
    #[serde(default)]
    pub reason: Option<EndReason>,
    /// As its shim saw it, which may be long before an agent did.
    #[serde(default)]
    pub ended_ms: Option<u64>,
    #[serde(default)]
    pub usage: Usage,
    /// Its writable layer stays on the disk, and charged, for as long as its record does.
    #[serde(default)]
    pub has_files: bool,
    /// One for each that was declared; none if its root was gone by then.
    #[serde(default)]
    pub outputs: Vec<Sealed>,
    #[serde(default)]
    pub snapshot: Option<RootSnapshot>,
}

impl Ending {
    pub fn explanation(&self) -> String {
        match self.mend.as_str() {
            "" => self.message.clone(),
            mend => format!("{}. To mend: {mend}", self.message),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Phase {
    Starting,
    Active,
    Stopped(Ending),
}

/// Those of a sandbox that has booted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Processes {
    pub shim: i32,
    pub gvisor: i32,
}
