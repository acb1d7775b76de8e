//! One sandbox's life, as a function from a state and an event to a state and its effects. Pure.
//!
//! ```text
//! Recording ─> Queued ─> Booting ─> Verifying ─> Starting ─> Watched ─> Ending ─> Releasing ─> Released
//!                                    │     ^                                          │          ^  │
//!                                    v     └───────────────────────┐                  └─> Stuck ─┘  v
//!                                  Pooled ─> Inspecting ─> RecordingClaim ─> Assigning          Forgotten
//! ```
//!
//! A sandbox is ended for five reasons only: it was asked to stop, it was idle for too long, its start failed or
//! was given up, its shim is gone, or an audit found a limit lost. The agent's own trouble is none of them.

mod ending;
mod running;
mod starting;
mod state;
mod transition;
mod vocabulary;

use base::Fault;
use model::sandbox::{Phase, Record};
pub use state::State;
use state::{Stage, Watch};
use transition::{Change, Transition};
pub use vocabulary::{
    Amendment, Answer, Audit, Contact, Cue, Effect, Event, Moment, NOTICES_PER_STEP, News, Progress,
};

/// The first step of a sandbox that has just been admitted.
pub fn begin(mut record: Record, now: Moment) -> (State, Vec<Effect>) {
    record.announce(now.notice_order);
    let enrol = Effect::Enrol { record: Box::new(record.clone()), is_new: true };
    (State::new(record, Stage::Recording, Some(now.uptime)), vec![enrol])
}

/// The first step of a sandbox that an earlier agent has left.
pub fn adopt(mut record: Record, now: Moment) -> (State, Vec<Effect>) {
    record.announce(now.notice_order);
    let mut step = Transition::new(State::new(record.clone(), Stage::Released, None), now);
    step.state.is_unwanted = !record.is_listed();
    if record.phase == Phase::Starting {
        step.fail(Fault::new("the agent was restarted while the sandbox was starting", ""));
    }
    if record.released {
        step.forget_if_unwanted();
    } else if record.ending().is_some() {
        let fault = Fault::new("the last agent did not finish cleaning it up", "wait; this one is trying");
        step.enter(Stage::Stuck { fault, retry_at: None }, Effect::Release { verdict: None });
    } else if step.state.is_doomed() || !record.is_listed() {
        step.end();
    } else {
        step.enter(Stage::Watched(Watch::default()), Effect::Contact);
        if let Some(at) = record.kill_at {
            step.ask(Effect::After(at.saturating_sub(now.uptime), Cue::Kill));
        }
    }
    step.finish()
}

/// An outcome that its stage no longer waits for does nothing.
pub fn step(state: State, event: Event, now: Moment) -> (State, Vec<Effect>) {
    let mut step = Transition::new(state, now);
    match (event, step.state.stage.clone()) {
        (Event::Claim(wanted), _) => step.claim(wanted),
        (_, Stage::Forgotten) => {}

        (Event::Enrolled(outcome), Stage::Recording | Stage::RecordingClaim(_)) => step.enrolled(outcome),
        (Event::Turn, Stage::Queued) => step.take_turn(),
        (Event::Booted(outcome), Stage::Booting) => step.verify_after(outcome, false),
        (Event::Assigned(outcome), Stage::Assigning(processes)) => {
            step.verify_after(outcome.map(|()| processes), true);
        }
        (Event::Verified(outcome), Stage::Verifying(processes)) => step.verified(processes, outcome),
        (Event::Verified(outcome), Stage::Inspecting(processes, wanted)) => {
            step.inspected(processes, *wanted, outcome);
        }
        (Event::Started(outcome), Stage::Starting(processes)) => step.started(processes, outcome),
        (Event::Close, _) => step.close(),
        (Event::Cue(Cue::GiveUpBoot), _) => step.give_up_boot(),

        (Event::Cue(Cue::Contact), Stage::Pooled(_) | Stage::Watched(_)) => step.ask(Effect::Contact),
        (Event::Contacted(contact), Stage::Pooled(_) | Stage::Watched(_)) => step.contacted(contact),
        (Event::WatchEnded, Stage::Pooled(_) | Stage::Watched(_)) => step.watch_ended(),
        (Event::Cue(Cue::Audit), _) => step.audit(),
        (Event::Audited(audit), _) => step.audited(audit),

        (Event::Stop { grace, reason }, _) => step.stop(grace, reason),
        (Event::Idle, _) => step.idle(),
        (Event::Extend { started_at, lifetime }, Stage::Watched(_)) => {
            let record = step.edit(Change::Updated);
            (record.started_at, record.spec.lifetime) = (Some(started_at), lifetime);
        }
        (Event::ChangePolicy(policy), Stage::Watched(_)) => step.edit(Change::Updated).change_policy(policy),
        (Event::Abandon, _) => step.abandon(),
        (Event::Dismiss, _) if step.state.record.is_pooled() => step.kill(),
        (Event::Cue(Cue::Signal), _) => step.signal(),
        (Event::Cue(Cue::Kill), _) => step.kill(),
        (Event::Cue(Cue::End), Stage::Ending) => step.end(),
        (Event::Ended(outcome), Stage::Ending) => step.ended(outcome),
        (Event::Cue(Cue::Release), _) => step.release(false),
        (Event::RetryRelease, _) => step.release(true),
        (Event::Released(outcome), Stage::Releasing { .. } | Stage::Stuck { .. }) => step.released(outcome),
        (Event::Forget, _) => step.forget(),
        (Event::Forgotten, _) => step.state.stage = Stage::Forgotten,

        (Event::Amend(amendment), _) if !step.state.is_unrecorded() => step.amend(amendment),
        (Event::StoreAgain, _) if !step.state.is_unrecorded() => _ = step.edit(Change::Rewritten),
        _ => {}
    }
    step.finish()
}
