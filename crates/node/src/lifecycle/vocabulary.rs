//! What can happen to a sandbox, and what can be done about it.

use std::time::Duration;

use base::Fault;
use model::{
    capability::audit_schedule::{Doubt, Trouble},
    policy::Policy,
    sandbox::{EndReason, Ending, Lifetime, Processes, Record, outbox::Notice},
};

/// When an event is handled.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub uptime: Duration,
    pub unix_ms: u64,
    /// The first of the [`NOTICES_PER_STEP`] places in the node's order of notices that this step may use.
    pub notice_order: u64,
}

/// One for a new phase and one for new conditions.
pub const NOTICES_PER_STEP: u64 = 2;

/// What came of asking a shim how it is.
#[derive(Debug, Clone, Copy)]
pub enum Contact {
    Answered {
        shim_pid: i32,
        has_started: bool,
    },
    /// This says nothing about the sandbox: the shim may be slow, or the agent unable to ask.
    Unanswered {
        shim_pid: Option<i32>,
    },
    Gone,
}

#[derive(Debug, Clone)]
pub struct Audit {
    pub check: Result<(), Doubt>,
    /// What the node lacks that degrades this sandbox, and does not stop it.
    pub degraded: Option<Trouble>,
}

/// A change to an allocation's own part of the record. It leaves the record's age alone.
#[derive(Debug, Clone)]
pub enum Amendment {
    Settle { notice: Notice, was_delivered: bool },
    Delete { output_expires_ms: Option<u64> },
}

/// A reminder that the lifecycle sends itself. One that comes twice or too late does nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cue {
    Contact,
    Audit,
    Signal,
    Kill,
    GiveUpBoot,
    End,
    Release,
}

#[derive(Debug, Clone)]
pub enum Event {
    Stop {
        grace: Duration,
        reason: EndReason,
    },
    /// It has had no call for the time that [`super::State::idle_limit`] gave.
    Idle,
    /// Its shim has taken the new timeout.
    Extend {
        started_at: Duration,
        lifetime: Lifetime,
    },
    /// It is put in force once it has been stored, by whoever asked for it or by the next agent.
    ChangePolicy(Policy),
    /// The caller that asked for it has gone without learning its id.
    Abandon,
    /// The warm pool is to give up this sandbox.
    Dismiss,
    /// Admission has given this pooled sandbox to the request with this record.
    Claim(Box<Record>),
    /// The agent is stopping.
    Close,
    Amend(Amendment),
    /// Writes to the database may have been lost.
    StoreAgain,
    /// What kept it from being cleaned up may have been removed.
    RetryRelease,
    Forget,
    Cue(Cue),

    // The outcomes of effects.
    Enrolled(Result<Box<Record>, Fault>),
    Turn,
    Booted(Result<Processes, Fault>),
    Verified(Result<(), Fault>),
    Assigned(Result<(), Fault>),
    Started(Result<(), Fault>),
    Contacted(Contact),
    WatchEnded,
    Audited(Audit),
    Ended(Result<Ending, Fault>),
    Released(Result<(), Fault>),
    Forgotten,
}

/// The first four are carried out one after another, in the order in which they were asked for.
/// The rest run beside them. Those that take no record use the one that the step has left.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// The first write of a request's record. `is_new` gives it a place on the host too.
    Enrol {
        record: Box<Record>,
        is_new: bool,
    },
    /// Stores the record and then shows it. A `verdict` is stored as its phase, and is not shown.
    Store {
        verdict: Option<Ending>,
    },
    Forget,
    WhenStored(Cue),

    After(Duration, Cue),
    Answer(Answer),
    AwaitTurn,
    Boot,
    Verify {
        processes: Processes,
        was_pooled: bool,
    },
    Assign,
    Start,
    Contact,
    Audit {
        shim_pid: Option<i32>,
    },
    /// A failure comes back as [`Cue::Kill`].
    Signal(i32),
    /// Has no outcome. It cuts short a step of the start that is under way.
    Kill,
    End {
        failure: Option<Fault>,
    },
    /// The `verdict` says what is kept. It is absent when the record has it already.
    Release {
        verdict: Option<Ending>,
    },
    /// The release of a sandbox for which nothing was made.
    Discard,
    Tell(News),
}

/// To the request that the sandbox was admitted for.
#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Recorded,
    Failed(Fault),
    /// The pooled sandbox is of no use after all, so the request is to be admitted anew.
    Declined,
}

/// For the log and the metrics.
#[derive(Debug, Clone, PartialEq)]
pub enum News {
    /// With the time since its admission, unless an earlier agent admitted it.
    Running(Option<Duration>),
    Lost(Trouble),
    Ended(Ending),
    Stuck(Fault),
}

/// As much of the stage as others need to know.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    Starting,
    Pooled,
    /// Its shim has been told to start the workload, which may be running already.
    Launching,
    Running,
    Ending,
    /// It has ended, and could not be cleaned up for this reason.
    Stuck(Fault),
    Released,
}
