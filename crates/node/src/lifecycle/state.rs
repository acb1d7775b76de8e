//! All that the lifecycle knows of one sandbox.

use std::time::Duration;

use base::Fault;
use model::{
    capability::audit_schedule::AuditSchedule,
    sandbox::{Ending, Phase, Processes, Record},
};

use super::vocabulary::Progress;

/// For a client that has just made a sandbox, or read from it, to make its next call.
const REMOVAL_GRACE: Duration = Duration::from_secs(3);

/// Each but `Pooled`, `Watched` and the last three waits for the outcome of one effect.
#[derive(Debug, Clone)]
pub(super) enum Stage {
    Recording,
    Queued,
    Booting,
    Verifying(Processes),
    Pooled(Processes),
    /// A pooled sandbox is verified once more before the record that claims it is written.
    Inspecting(Processes, Box<Record>),
    RecordingClaim(Processes),
    Assigning(Processes),
    Starting(Processes),
    /// Its workload runs, or may: while its phase is still `Starting`, only its shim knows.
    Watched(Watch),
    Ending,
    Releasing {
        verdict: Ending,
        has_begun: bool,
    },
    /// `retry_at` is absent while it is being tried again.
    Stuck {
        fault: Fault,
        retry_at: Option<Duration>,
    },
    Released,
    Forgotten,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Watch {
    pub shim_pid: Option<i32>,
    /// With the time at which the last audit began. Absent until the shim is known to be there, since
    /// the limits of a sandbox that a reboot has taken would read as lost.
    pub audits: Option<(AuditSchedule, Duration)>,
}

#[derive(Debug, Clone)]
pub struct State {
    pub record: Record,
    pub(super) stage: Stage,
    /// Absent if an earlier agent admitted it.
    pub(super) admitted_at: Option<Duration>,
    /// Why its workload was not started, or is not to be.
    pub(super) failure: Option<Fault>,
    pub(super) is_signal_due: bool,
    pub(super) is_killed: bool,
    /// Nobody will ask after it, so it is forgotten as soon as it is released.
    pub(super) is_unwanted: bool,
    /// When its watch last ended.
    pub(super) watch_ended_at: Option<Duration>,
}

impl State {
    pub(super) fn new(record: Record, stage: Stage, admitted_at: Option<Duration>) -> Self {
        let (failure, is_signal_due, is_killed, is_unwanted, watch_ended_at) = Default::default();
        Self { record, stage, admitted_at, failure, is_signal_due, is_killed, is_unwanted, watch_ended_at }
    }

    pub fn progress(&self) -> Progress {
        match &self.stage {
            Stage::Stuck { fault, .. } => Progress::Stuck(fault.clone()),
            Stage::Released | Stage::Forgotten => Progress::Released,
            Stage::Ending | Stage::Releasing { .. } => Progress::Ending,
            _ if self.is_doomed() => Progress::Ending,
            Stage::Pooled(_) => Progress::Pooled,
            Stage::Watched(_) if self.record.phase == Phase::Active => Progress::Running,
            Stage::Starting(_) | Stage::Watched(_) => Progress::Launching,
            _ => Progress::Starting,
        }
    }

    /// Whether it is to be killed with no more delay.
    pub(super) fn is_doomed(&self) -> bool {
        let record = &self.record;
        self.is_killed || record.loss().is_some() || (record.stop_requested && record.kill_at.is_none())
    }

    /// Whether it waits for a turn to boot, or is using one.
    pub fn needs_turn(&self) -> bool {
        matches!(self.stage, Stage::Queued | Stage::Booting | Stage::Verifying(_) | Stage::Starting(_))
    }

    /// Whether the end of its shim is to be noticed.
    pub fn needs_watch(&self) -> bool {
        matches!(self.stage, Stage::Pooled(_) | Stage::Watched(_))
    }

    /// After how long without a call something is to be done: it is stopped, or its record removed.
    pub fn idle_limit(&self) -> Option<Duration> {
        let record = &self.record;
        match self.stage {
            Stage::Watched(_) if record.is_listed() && record.is_running() => {
                record.spec.lifetime.idle_timeout
            }
            Stage::Released if record.spec.request.remove && !self.is_unwanted => Some(REMOVAL_GRACE),
            _ => None,
        }
    }

    pub fn is_forgotten(&self) -> bool {
        matches!(self.stage, Stage::Forgotten)
    }

    /// Whether no further step of its start is to be taken.
    pub(super) fn is_called_off(&self) -> bool {
        self.is_killed || self.record.stop_requested || self.failure.is_some()
    }

    /// Whether it is too late to decide how it ends.
    pub(super) fn is_over(&self) -> bool {
        use Stage::*;
        matches!(self.stage, Ending | Releasing { .. } | Stuck { .. } | Released | Forgotten)
    }

    /// Whether its record is yet to be written for the first time, or replaced by a claim's.
    pub(super) fn is_unrecorded(&self) -> bool {
        matches!(self.stage, Stage::Recording | Stage::Inspecting(..) | Stage::RecordingClaim(_))
    }
}
