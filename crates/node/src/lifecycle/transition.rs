//! One step while it is being taken, and the moves that all parts of a life share.

use std::time::Duration;

use base::Fault;
use model::sandbox::{Ending, Record};

use super::{
    state::{Stage, State},
    vocabulary::{Cue, Effect, Moment, News},
};

/// How long a kill waits for its reason to be stored. The disk may be what has failed.
const STORE_PATIENCE: Duration = Duration::from_secs(1);

/// What a step has done to the record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    None,
    /// Nothing, but it is to be written.
    Rewritten,
    Amended,
    Updated,
}

pub(super) struct Transition {
    pub state: State,
    pub now: Moment,
    effects: Vec<Effect>,
    change: Change,
}

impl Transition {
    pub fn new(state: State, now: Moment) -> Self {
        Self { state, now, effects: Vec::new(), change: Change::None }
    }

    pub fn ask(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn enter(&mut self, stage: Stage, effect: Effect) {
        self.state.stage = stage;
        self.ask(effect);
    }

    pub fn edit(&mut self, change: Change) -> &mut Record {
        self.change = self.change.max(change);
        &mut self.state.record
    }

    /// So that a successor knows why the sandbox ended, should the agent die in between.
    pub fn once_stored(&mut self, cue: Cue) {
        self.ask(Effect::WhenStored(cue));
        self.ask(Effect::After(STORE_PATIENCE, cue));
    }

    /// The first reason stands.
    pub fn fail(&mut self, fault: Fault) {
        self.state.failure.get_or_insert(fault);
    }

    /// No step of its start may be under way.
    pub fn end(&mut self) {
        self.enter(Stage::Ending, Effect::End { failure: self.state.failure.clone() });
    }

    /// The release destroys the memory counters, so the verdict is stored before it.
    pub fn conclude(&mut self, verdict: Ending, has_begun: bool) {
        self.ask(Effect::Tell(News::Ended(verdict.clone())));
        self.edit(Change::Rewritten);
        self.state.stage = Stage::Releasing { verdict, has_begun };
    }

    /// For a sandbox that is recorded, and for which nothing has been made.
    pub fn discard(&mut self) {
        let verdict = self.state.record.judge(
            None,
            Default::default(),
            Default::default(),
            self.state.failure.clone(),
            None,
        );
        self.conclude(verdict, true);
        self.ask(Effect::Discard);
    }

    /// A change of the record is stored ahead of the step's other writes.
    pub fn finish(self) -> (State, Vec<Effect>) {
        let Self { mut state, now, mut effects, change } = self;
        let record = &mut state.record;
        record.version += u64::from(change >= Change::Amended);
        if change == Change::Updated {
            record.updated_ms = now.unix_ms;
            record.announce(now.notice_order);
        }
        if change != Change::None {
            let verdict = match &state.stage {
                Stage::Releasing { verdict, .. } => Some(verdict.clone()),
                _ => None,
            };
            effects.insert(0, Effect::Store { verdict });
        }
        (state, effects)
    }
}
