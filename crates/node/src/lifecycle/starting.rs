//! From a sandbox's admission to its workload's start, by a boot or from the warm pool.

use std::time::Duration;

use base::Fault;
use model::sandbox::{Kind, Phase, Processes, Record};

use super::{
    state::{Stage, Watch},
    transition::{Change, Transition},
    vocabulary::{Answer, Cue, Effect},
};

/// How long a boot may go on once the agent is stopping. Most take a fraction of it.
const LAST_BOOT_TIME: Duration = Duration::from_secs(2);

fn agent_stopped() -> Fault {
    Fault::new("the agent was stopped before the sandbox started", "")
}

impl Transition {
    pub fn enrolled(&mut self, outcome: Result<Box<Record>, Fault>) {
        let pooled =
            if let Stage::RecordingClaim(processes) = self.state.stage { Some(processes) } else { None };
        match outcome {
            Ok(record) => self.state.record = *record,
            Err(fault) => {
                self.ask(Effect::Answer(Answer::Failed(fault)));
                return if pooled.is_some() { self.end() } else { self.state.stage = Stage::Forgotten };
            }
        }
        self.ask(Effect::Answer(Answer::Recorded));
        if self.state.is_unwanted {
            self.edit(Change::Updated).stop_requested = true;
        }
        match (pooled, self.state.is_called_off()) {
            (Some(_), true) => self.end(),
            (None, true) => self.discard(),
            (Some(processes), false) => self.enter(Stage::Assigning(processes), Effect::Assign),
            // A self-test never waits behind users' work. There is only one at a time.
            (None, false) if self.state.record.kind == Kind::SelfTest => {
                self.enter(Stage::Booting, Effect::Boot)
            }
            (None, false) => self.enter(Stage::Queued, Effect::AwaitTurn),
        }
    }

    pub fn take_turn(&mut self) {
        if self.state.is_called_off() { self.discard() } else { self.enter(Stage::Booting, Effect::Boot) }
    }

    /// What a step of the start has given, if the next is to be taken. Otherwise it ends the sandbox.
    fn go_on<T>(&mut self, outcome: Result<T, Fault>) -> Option<T> {
        let value = outcome.map_err(|fault| self.fail(fault)).ok();
        if self.state.is_called_off() {
            self.end();
            return None;
        }
        value
    }

    pub fn verify_after(&mut self, outcome: Result<Processes, Fault>, was_pooled: bool) {
        if let Some(processes) = self.go_on(outcome) {
            self.enter(Stage::Verifying(processes), Effect::Verify { processes, was_pooled });
        }
    }

    pub fn verified(&mut self, processes: Processes, outcome: Result<(), Fault>) {
        if self.go_on(outcome).is_none() {
            return;
        }
        if self.state.record.is_pooled() {
            self.edit(Change::Updated).phase = Phase::Active;
            self.enter(Stage::Pooled(processes), Effect::Contact);
        } else {
            // It is stored with the next change.
            self.state.record.started_at = Some(self.now.uptime);
            self.enter(Stage::Starting(processes), Effect::Start);
        }
    }

    /// A start that seems to have failed may only have been slow, so the shim is asked either way.
    pub fn started(&mut self, processes: Processes, outcome: Result<(), Fault>) {
        self.state.stage = Stage::Watched(Watch { shim_pid: Some(processes.shim), audits: None });
        match outcome {
            Ok(()) => self.note_running(),
            Err(fault) => self.fail(fault),
        }
        if self.state.is_killed {
            return self.end();
        }
        if self.state.failure.is_none() {
            self.begin_audits();
        }
        self.ask(Effect::Contact);
    }

    pub fn claim(&mut self, wanted: Box<Record>) {
        match self.state.stage {
            Stage::Pooled(processes) if !self.state.is_called_off() => {
                self.enter(
                    Stage::Inspecting(processes, wanted),
                    Effect::Verify { processes, was_pooled: true },
                );
            }
            _ => self.ask(Effect::Answer(Answer::Declined)),
        }
    }

    pub fn inspected(&mut self, processes: Processes, wanted: Record, outcome: Result<(), Fault>) {
        if self.go_on(outcome).is_none() {
            return self.ask(Effect::Answer(Answer::Declined));
        }
        let mut record = Box::new(wanted.in_place_of(&self.state.record));
        record.announce(self.now.notice_order);
        self.state.admitted_at = Some(self.now.uptime);
        self.enter(Stage::RecordingClaim(processes), Effect::Enrol { record, is_new: false });
    }

    /// A sandbox that runs goes on without the agent. Its workload is stored nowhere, so one that
    /// has not started cannot be left to the next.
    pub fn close(&mut self) {
        match self.state.stage {
            _ if self.state.is_over() => {}
            Stage::Starting(_) | Stage::Watched(_) => {}
            Stage::Booting | Stage::Verifying(_) | Stage::Assigning(_) if self.state.record.is_listed() => {
                self.ask(Effect::After(LAST_BOOT_TIME, Cue::GiveUpBoot));
            }
            _ => self.give_up_boot(),
        }
    }

    pub fn give_up_boot(&mut self) {
        if !self.state.is_over() && !matches!(self.state.stage, Stage::Starting(_) | Stage::Watched(_)) {
            self.fail(agent_stopped());
            self.kill();
        }
    }
}
