//! How an ending is judged.

use std::time::Duration;

use base::{Fault, quantity::format_bytes, text::printable};
use humantime::format_duration;
use serde::{Deserialize, Serialize};

use super::{EndReason, Ending, Lifetime, Record, Usage, usage::RAISE_STORAGE};
use crate::{capability::audit_schedule::Trouble, cgroup::MemoryEvents};

/// A failure of runsc that has a remedy of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BootFault {
    /// It took the sandbox's network namespace for the host's.
    HostNamespace,
    /// It could not run the programs that come beside it.
    Sidecars,
    /// One that a later build has a name for.
    #[serde(other)]
    Other,
}

/// The shim's account. It is written last, once every process of the sandbox is gone and its output is complete.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Exit {
    /// Absent if the workload never started.
    pub code: Option<i32>,
    pub start_error: Option<String>,
    pub lease_expired: bool,
    /// An agent had it killed.
    #[serde(default)]
    pub was_killed: bool,
    #[serde(default)]
    pub boot_fault: Option<BootFault>,
    #[serde(default)]
    pub timed_out: bool,
    #[serde(default)]
    pub ended_ms: Option<u64>,
}

impl Record {
    /// `failure` is the agent's own reason for not starting the workload. The size of the output is left at zero.
    pub fn judge(
        &self,
        exit: Option<Exit>,
        memory: MemoryEvents,
        usage: Usage,
        failure: Option<Fault>,
        boot_id: Option<&str>,
    ) -> Ending {
        let (seen, mut mend) = failure.map(|fault| (fault.seen, fault.mend)).unzip();
        let ended_ms = exit.as_ref().and_then(|exit| exit.ended_ms);
        let (exit_code, mut reason, mut message) = self.diagnose(exit, memory, seen, boot_id);
        let has_succeeded = (reason, exit_code) == (EndReason::Exited, Some(0));
        let full = usage.storage.zip(self.spec.storage_limit).and_then(|(used, limit)| used.complaint(limit));
        if let Some(full) = full.filter(|_| reason == EndReason::Exited && !has_succeeded) {
            (reason, message, mend) =
                (EndReason::StorageFull, format!("{message}, and {full}"), Some(RAISE_STORAGE.into()));
        }
        Ending {
            exit_code,
            diagnostic: (!has_succeeded).then(|| reason.diagnostic()),
            message: printable(&message),
            mend: mend.unwrap_or_default(),
            reason: Some(reason),
            ended_ms,
            usage,
            ..Ending::default()
        }
    }

    fn diagnose(
        &self,
        exit: Option<Exit>,
        memory: MemoryEvents,
        failure: Option<String>,
        boot_id: Option<&str>,
    ) -> (Option<i32>, EndReason, String) {
        const KILLED: Option<i32> = Some(137);
        let Exit { code, start_error, lease_expired, timed_out, was_killed, .. } = exit.unwrap_or_default();
        let Lifetime { timeout, idle_timeout } = self.spec.lifetime;
        let length = |time: Option<Duration>| format_duration(time.unwrap_or_default());
        // The counters alone decide: gVisor's exit code after an OOM kill can be anything.
        if memory.killed > 0 {
            let message = match self.spec.request.limits.memory_bytes.filter(|_| memory.over_limit > 0) {
                Some(limit) => format!("it went over its memory limit of {}", format_bytes(limit)),
                None => "it was killed when the node's sandboxes together ran out of memory".into(),
            };
            return (KILLED, EndReason::MemoryLimitExceeded, message);
        }
        if let Some(Trouble { capability, seen, .. }) = self.loss() {
            let message = format!("it was stopped when it lost {}: {seen}", capability.name());
            return (code.or(KILLED), EndReason::EnforcementLost, message);
        }
        if lease_expired {
            return (code, EndReason::LeaseExpired, "its lease ran out before it was renewed".into());
        }
        if timed_out {
            return (code, EndReason::Timeout, format!("it reached its timeout of {}", length(timeout)));
        }
        if self.stop_requested {
            let reason = self.stop_reason.unwrap_or(EndReason::StoppedByOperator);
            let message = match reason {
                EndReason::IdleTimeout => {
                    format!("it had no call for its idle timeout of {}", length(idle_timeout))
                }
                EndReason::Checkpointed => "it was stopped at its checkpoint".into(),
                EndReason::ClosedByClient => "its client closed it".into(),
                EndReason::DeletedByControlPlane => "its allocation was deleted".into(),
                _ => "it was stopped on request".into(),
            };
            return (code, reason, message);
        }
        match (start_error.or(failure), code) {
            (Some(cause), _) if code.is_none() || was_killed => (None, EndReason::StartFailed, cause),
            // The reason did not reach the disk before the agent died.
            _ if was_killed => (code, EndReason::StoppedByOperator, "the agent stopped it".into()),
            (_, Some(0)) => (code, EndReason::Exited, String::new()),
            (_, Some(other)) => (code, EndReason::Exited, format!("it exited with code {other}")),
            (_, None) => {
                let message = match self.boot_id.as_deref().zip(boot_id) {
                    Some((then, now)) if then != now => "it was lost when the node rebooted",
                    Some(_) => "its end was not seen: its shim was killed",
                    None => "its end was not seen: its shim was killed, or the node rebooted",
                };
                (None, EndReason::Unknown, message.into())
            }
        }
    }
}
