//! The gRPC status of each of the agent's errors.

use base::text::printable;
use image::snapshots::SnapshotError;
use model::{capability::admission::Refusal, sandbox::usage::RAISE_STORAGE};
use nix::{errno::Errno, libc};
use node::{CreateError, ExtendError, LookupError, PolicyError, secrets::SecretError, session::SessionError};
use tonic::{Code, Status, metadata::MetadataValue};
use wire::dialects;

pub trait IntoStatus {
    fn into_status(self) -> Status;
}

pub trait OrStatus<T> {
    fn or_status(self) -> Result<T, Status>;
}

impl<T, E: IntoStatus> OrStatus<T> for Result<T, E> {
    fn or_status(self) -> Result<T, Status> {
        self.map_err(E::into_status)
    }
}

pub fn internal(error: anyhow::Error) -> Status {
    Status::internal(printable(&format!("{error:#}")))
}

/// For what is refused or fails for a reason that the message names.
pub fn failed(error: anyhow::Error) -> Status {
    let code = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(SnapshotError::Unknown(_)), _) => Code::NotFound,
        (Some(SnapshotError::NameTaken(_)), _) => Code::AlreadyExists,
        (Some(SnapshotError::NoRoom(_)), _) => Code::ResourceExhausted,
        (_, Some(Refusal::Warming)) => Code::Unavailable,
        _ => Code::FailedPrecondition,
    };
    Status::new(code, printable(&format!("{error:#}")))
}

impl IntoStatus for dialects::Refusal {
    fn into_status(self) -> Status {
        match self {
            dialects::Refusal::Unserved(_) => Status::unimplemented(self.to_string()),
            dialects::Refusal::Malformed(_) | dialects::Refusal::Unknown(..) => {
                Status::invalid_argument(self.to_string())
            }
        }
    }
}

impl IntoStatus for CreateError {
    fn into_status(self) -> Status {
        let message = printable(&self.to_string());
        match self {
            CreateError::Invalid(_) => Status::invalid_argument(message),
            CreateError::Refused(Refusal::Capability { .. })
            | CreateError::Spent
            | CreateError::Snapshot(_) => Status::failed_precondition(message),
            CreateError::Conflict | CreateError::NameTaken { .. } => Status::already_exists(message),
            CreateError::Lapsed => Status::deadline_exceeded(message),
            CreateError::Refused(Refusal::Capacity { .. } | Refusal::QueueFull(_))
            | CreateError::OverQuota(_)
            | CreateError::Backlog(_) => Status::resource_exhausted(message),
            CreateError::Refused(Refusal::Warming | Refusal::Draining | Refusal::Strained(_))
            | CreateError::Closed => Status::unavailable(message),
            CreateError::Host(_) => Status::internal(message),
        }
    }
}

impl IntoStatus for ExtendError {
    fn into_status(self) -> Status {
        let code = if matches!(self, ExtendError::Invalid(_)) {
            Code::InvalidArgument
        } else {
            Code::FailedPrecondition
        };
        Status::new(code, printable(&self.to_string()))
    }
}

impl IntoStatus for PolicyError {
    fn into_status(self) -> Status {
        let code = match self {
            PolicyError::Refused(refusal) => return CreateError::from(refusal).into_status(),
            PolicyError::Invalid(_) => Code::InvalidArgument,
            PolicyError::Failed(_) => Code::FailedPrecondition,
            PolicyError::Unfinished(_) => Code::Unavailable,
        };
        Status::new(code, printable(&self.to_string()))
    }
}

impl IntoStatus for SecretError {
    fn into_status(self) -> Status {
        let code = match self {
            SecretError::Invalid(_) => Code::InvalidArgument,
            SecretError::Unknown(_) => Code::NotFound,
            SecretError::Full(..) => Code::ResourceExhausted,
            SecretError::Failed(_) => Code::FailedPrecondition,
        };
        Status::new(code, printable(&self.to_string()))
    }
}

impl IntoStatus for LookupError {
    fn into_status(self) -> Status {
        match self {
            LookupError::Unknown(_) | LookupError::Anothers(..) | LookupError::Snapshot(_) => {
                Status::not_found(self.to_string())
            }
            LookupError::Ambiguous(_) => Status::invalid_argument(self.to_string()),
        }
    }
}

/// The SDK turns these codes into its own exception types.
impl IntoStatus for SessionError {
    fn into_status(self) -> Status {
        let code = match &self {
            SessionError::NotRunning(_) | SessionError::Paused => Code::FailedPrecondition,
            SessionError::Busy => Code::ResourceExhausted,
            SessionError::Silent(_) => Code::DeadlineExceeded,
            SessionError::Broken => Code::Unavailable,
            SessionError::Refused { errno, .. } | SessionError::CannotRun { errno, .. } => {
                match Errno::from_raw(*errno) {
                    Errno::ENOENT => Code::NotFound,
                    Errno::EEXIST => Code::AlreadyExists,
                    Errno::EACCES | Errno::EPERM => Code::PermissionDenied,
                    Errno::EINVAL | Errno::ENAMETOOLONG => Code::InvalidArgument,
                    Errno::ENOSPC | Errno::EFBIG | Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE => {
                        Code::ResourceExhausted
                    }
                    _ => Code::FailedPrecondition,
                }
            }
        };
        let mut status = match self {
            SessionError::Refused { errno: libc::ENOSPC, .. } => {
                Status::new(code, format!("{self}. If that is in the sandbox's root, {RAISE_STORAGE}"))
            }
            _ => Status::new(code, self.to_string()),
        };
        if matches!(self, SessionError::CannotRun { .. }) {
            status.metadata_mut().insert(wire::CANNOT_RUN, MetadataValue::from_static("1"));
        }
        status
    }
}
