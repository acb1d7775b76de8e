//! One sandbox's policy and log, as each of its connections and lookups sees them.

use std::sync::Arc;

use host::clock;
use model::policy::{Judge, Verdict};

use crate::{
    control::Settings,
    log::{Attempt, Entry, Failure},
    tenant::Tenant,
    ties::Tie,
};

/// One sandbox's view of egressd.
#[derive(Clone)]
pub struct Gate {
    pub tenant: Arc<Tenant>,
    pub settings: Arc<Settings>,
}

impl Gate {
    /// By the policy as it is now.
    pub fn judge<T>(&self, ask: impl FnOnce(Judge<'_>) -> T) -> T {
        ask(self.tenant.terms().port.judge(&self.settings.site))
    }

    /// By a change of policy. The end of a sandbox lets what it has sent go on.
    pub fn has_cut(&self, tie: &Tie) -> bool {
        tie.cut.is_cancelled() && !self.tenant.gone.is_cancelled()
    }

    pub fn note(&self, attempt: Attempt, verdict: &Verdict) {
        self.write(Entry::new(clock::unix_micros(), attempt, verdict));
    }

    /// Logs that `entry` has happened once more, now.
    pub fn note_again(&self, entry: &Entry) {
        self.tenant.journal.iter().for_each(|journal| journal.note(entry, clock::unix_micros()));
    }

    fn write(&self, entry: Entry) {
        self.tenant.journal.iter().for_each(|journal| journal.note(&entry, entry.unix_micros));
    }

    /// Begins something that is logged as `failure` unless it is said to have ended otherwise.
    pub fn begin(&self, attempt: Attempt, failure: &Failure) -> UnderWay<'_> {
        UnderWay { gate: self, entry: Some(Entry::failed(clock::unix_micros(), attempt, failure)) }
    }
}

/// Logs when it is dropped, so also if the sandbox gives up and ends first.
pub struct UnderWay<'a> {
    gate: &'a Gate,
    entry: Option<Entry>,
}

impl UnderWay<'_> {
    pub fn decided(mut self, verdict: &Verdict) {
        self.entry = self.entry.take().map(|entry| Entry::new(entry.unix_micros, entry.attempt, verdict));
    }

    pub fn failed(mut self, failure: &Failure) {
        self.entry = self.entry.take().map(|entry| Entry::failed(entry.unix_micros, entry.attempt, failure));
    }

    pub fn succeeded(mut self) {
        self.entry = None;
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.entry.take().into_iter().for_each(|entry| self.gate.write(entry));
    }
}
