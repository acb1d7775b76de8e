//! Stopping a sandbox, releasing what it held, and what can still be done with its record.

use std::time::Duration;

use base::Fault;
use model::sandbox::{EndReason, Ending, Phase};

use super::{
    state::Stage,
    transition::{Change, Transition},
    vocabulary::{Amendment, Cue, Effect, News},
};

const SIGTERM: i32 = 15;
/// After the agent was too short of something to end a sandbox's processes.
const END_RETRY: Duration = Duration::from_secs(1);
const RELEASE_RETRY: Duration = Duration::from_secs(10);

impl Transition {
    /// The image's stop signal or SIGTERM, and a kill after `grace`.
    pub fn stop(&mut self, grace: Duration, reason: EndReason) {
        if self.state.is_over() || self.state.is_killed || self.state.is_unrecorded() {
            return;
        }
        // A grace period cannot undo an earlier stop that had none.
        let has_grace =
            !grace.is_zero() && self.state.record.phase == Phase::Active && !self.state.is_doomed();
        if !self.state.record.stop_requested {
            let record = self.edit(Change::Updated);
            (record.stop_requested, record.stop_reason) = (true, Some(reason));
        }
        if !has_grace {
            if self.state.record.kill_at.is_some() {
                self.edit(Change::Rewritten).kill_at = None;
            }
            return self.once_stored(Cue::Kill);
        }
        let at = self.now.uptime + grace;
        if self.state.record.kill_at.is_none_or(|earlier| at < earlier) {
            self.edit(Change::Rewritten).kill_at = Some(at);
            self.ask(Effect::After(grace, Cue::Kill));
        }
        if !std::mem::replace(&mut self.state.is_signal_due, true) {
            self.once_stored(Cue::Signal);
        }
    }

    pub fn signal(&mut self) {
        if std::mem::take(&mut self.state.is_signal_due) && !self.state.is_over() {
            let signal = self.state.record.image().and_then(|image| image.defaults.stop_signal);
            self.ask(Effect::Signal(signal.unwrap_or(SIGTERM)));
        }
    }

    /// A step that is under way is left to return, since it may still be making things.
    pub fn kill(&mut self) {
        if self.state.is_over() || std::mem::replace(&mut self.state.is_killed, true) {
            return;
        }
        match self.state.stage {
            Stage::Queued => self.discard(),
            Stage::Pooled(_) | Stage::Watched(_) => self.end(),
            Stage::Recording => {}
            _ => self.ask(Effect::Kill),
        }
    }

    pub fn abandon(&mut self) {
        self.state.is_unwanted = true;
        self.stop(Duration::ZERO, EndReason::ClosedByClient);
        self.forget();
    }

    pub fn idle(&mut self) {
        match self.state.stage {
            _ if self.state.idle_limit().is_none() => {}
            Stage::Released => self.abandon(),
            _ => self.stop(Duration::ZERO, EndReason::IdleTimeout),
        }
    }

    pub fn ended(&mut self, outcome: Result<Ending, Fault>) {
        match outcome {
            Ok(verdict) => {
                // Kept files can be read only once they are unmounted, and nobody waits for the agent's own sandboxes.
                if self.state.record.is_listed() && !verdict.has_files {
                    self.show(&verdict);
                }
                self.conclude(verdict, false);
                self.ask(Effect::WhenStored(Cue::Release));
            }
            Err(_) => self.ask(Effect::After(END_RETRY, Cue::End)),
        }
    }

    fn show(&mut self, verdict: &Ending) {
        if self.state.record.ending().is_none() {
            self.edit(Change::Updated).phase = Phase::Stopped(verdict.clone());
        }
    }

    pub fn release(&mut self, even_if_early: bool) {
        let verdict = match &mut self.state.stage {
            Stage::Releasing { has_begun, verdict } if !*has_begun && !even_if_early => {
                *has_begun = true;
                Some(verdict.clone())
            }
            Stage::Stuck { retry_at, .. }
                if retry_at.is_some_and(|at| even_if_early || at <= self.now.uptime) =>
            {
                *retry_at = None;
                None
            }
            _ => return,
        };
        self.ask(Effect::Release { verdict });
    }

    /// It stays charged until a release succeeds.
    pub fn released(&mut self, outcome: Result<(), Fault>) {
        let before = std::mem::replace(&mut self.state.stage, Stage::Released);
        if let Stage::Releasing { verdict, .. } = &before {
            self.show(verdict);
        }
        let Err(fault) = outcome else {
            // A client that has seen the end sees no further version.
            self.edit(Change::Rewritten).released = true;
            return self.forget_if_unwanted();
        };
        if !matches!(&before, Stage::Stuck { fault: known, .. } if *known == fault) {
            self.ask(Effect::Tell(News::Stuck(fault.clone())));
        }
        let retry_at = Some(self.now.uptime + RELEASE_RETRY);
        self.enter(Stage::Stuck { fault, retry_at }, Effect::After(RELEASE_RETRY, Cue::Release));
    }

    pub fn forget_if_unwanted(&mut self) {
        if self.state.is_unwanted || self.state.record.is_pooled() {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        if matches!(self.state.stage, Stage::Released) {
            self.ask(Effect::Forget);
        }
    }

    pub fn amend(&mut self, amendment: Amendment) {
        let Some(allocation) = self.edit(Change::Amended).allocation_mut() else { return };
        match amendment {
            Amendment::Settle { notice, was_delivered } => allocation.outbox.settle(&notice, was_delivered),
            Amendment::Delete { output_expires_ms } => {
                allocation.deleted = true;
                allocation.output_expires_ms = output_expires_ms.or(allocation.output_expires_ms);
            }
        }
    }
}
