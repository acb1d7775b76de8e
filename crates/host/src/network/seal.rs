//! Whether anyone but the agent has changed the gateway's rules.
//!
//! The kernel counts the commits to a namespace's ruleset. Any rule can mark a packet to pass, even
//! one in another table, so a commit that is not ours ends what the agent can vouch for.

use std::{
    collections::BTreeSet,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use base::lock;

use super::netfilter;

/// Has a lock of its own, so that a check never waits for `nft`.
#[derive(Default)]
pub struct Seal(Mutex<State>);

#[derive(Default)]
struct State {
    /// In the gateway, with the count after our last commit.
    counter: Option<(Arc<OwnedFd>, u32)>,
    is_committing: bool,
    /// Until the rules are next loaded afresh.
    is_broken: bool,
    /// Until that has been told, which may be after a repair.
    is_news: bool,
    /// The serials of the ports that have rules, and of those that had them while it was broken.
    ports: BTreeSet<u32>,
    exposed: BTreeSet<u32>,
}

impl State {
    fn note(&mut self, is_foreign: bool) {
        self.is_news |= is_foreign && !self.is_broken;
        self.is_broken |= is_foreign;
    }

    fn look(&mut self) -> Result<()> {
        if let Some((socket, ours)) = self.counter.as_ref().filter(|_| !self.is_committing) {
            let differs =
                netfilter::generation(socket).context("cannot ask the gateway about its rules")? != *ours;
            self.note(differs);
        }
        if self.is_broken {
            self.exposed.extend(&self.ports);
        }
        Ok(())
    }
}

impl Seal {
    /// Makes one commit of ours, which `is_whole` if it replaces every rule. Callers take turns.
    /// `socket` is netfilter's in the gateway, and nothing but `commit` uses it meanwhile.
    pub fn commit(
        &self,
        socket: &Arc<OwnedFd>,
        is_whole: bool,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut state = lock(&self.0);
        state.look().ok();
        state.is_committing = true;
        drop(state);
        let (committed, count) = (commit(), netfilter::generation(socket));
        let mut state = lock(&self.0);
        state.is_committing = false;
        let count = count.inspect_err(|_| state.counter = None)?;
        // More than one step means that someone else's commit came beside ours.
        let is_alone = state.counter.as_ref().is_none_or(|(_, before)| count.wrapping_sub(*before) <= 1);
        state.note(!is_alone);
        state.is_broken &= !(is_whole && committed.is_ok());
        state.counter = Some((socket.clone(), count));
        committed
    }

    pub fn add(&self, serial: u32) {
        lock(&self.0).ports.insert(serial);
    }

    pub fn remove(&self, serial: u32) {
        let mut state = lock(&self.0);
        state.ports.remove(&serial);
        state.exposed.remove(&serial);
    }

    pub fn is_broken(&self) -> Result<bool> {
        let mut state = lock(&self.0);
        state.look().map(|()| state.is_broken)
    }

    /// Whether it has been broken at any time since the last call.
    pub fn take_news(&self) -> Result<bool> {
        let mut state = lock(&self.0);
        state.look().map(|()| std::mem::take(&mut state.is_news))
    }

    /// Whether it has been broken at any time in this port's life. A repair does not undo that.
    pub fn has_exposed(&self, serial: u32) -> Result<bool> {
        let mut state = lock(&self.0);
        state.look().map(|()| state.exposed.contains(&serial))
    }
}
