//! What the control plane has yet to be told about one allocation. Pure.
//!
//! It is part of the sandbox's record, so a change and the report of it are stored in one write.

use serde::{Deserialize, Serialize};

use super::Phase;
use crate::capability::audit_schedule::Trouble;

/// Each set replaces the one before it, so the oldest give way.
const MAX_CONDITION_SETS: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    Starting,
    Active,
    Conditions(Vec<Trouble>),
    /// The record's ending has the rest.
    Stopped,
}

impl News {
    pub fn is_conditions(&self) -> bool {
        matches!(self, Self::Conditions(_))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// Its place among the whole node's notices.
    pub order: u64,
    pub at_ms: u64,
    pub news: News,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outbox {
    /// Oldest first.
    pub unsent: Vec<Notice>,
    /// The time on the last condition set that was delivered.
    pub told_ms: u64,
    /// The latest of each kind that has been queued.
    state: Option<News>,
    troubles: Option<Vec<Trouble>>,
}

impl Outbox {
    /// Queues what has not been queued yet. It compares states and does not follow changes, so
    /// it also makes up for a change that was stored without it.
    pub fn catch_up(&mut self, phase: &Phase, troubles: &[Trouble], at_ms: u64, next: impl Fn() -> u64) {
        let state = match phase {
            Phase::Starting => News::Starting,
            Phase::Active => News::Active,
            Phase::Stopped(_) => News::Stopped,
        };
        let is_verified = state == News::Active || self.was_active();
        let conditions = (is_verified && self.troubles.as_deref() != Some(troubles))
            .then(|| News::Conditions(self.troubles.insert(troubles.into()).clone()));
        let state = (self.state.as_ref() != Some(&state)).then(|| self.state.insert(state).clone());
        // A receiver may have no use for the conditions of an allocation that is over.
        let in_order = if state == Some(News::Stopped) { [conditions, state] } else { [state, conditions] };
        for news in in_order.into_iter().flatten() {
            let order = self.unsent.last().map_or(0, |last| last.order + 1).max(next());
            self.unsent.push(Notice { order, at_ms, news });
        }
        let sets = self.unsent.iter().filter(|notice| notice.news.is_conditions()).count();
        let oldest = self.unsent.iter().position(|notice| notice.news.is_conditions());
        oldest.filter(|_| sets > MAX_CONDITION_SETS).map(|oldest| self.unsent.remove(oldest));
    }

    pub fn was_active(&self) -> bool {
        self.troubles.is_some()
    }

    /// Each notice with the time to put on it. None is in the future of a clock that has been set
    /// back, except that condition sets are ordered by their times, which therefore never go back.
    pub fn stamped(&self, now_ms: u64) -> impl Iterator<Item = Notice> {
        self.unsent.iter().scan(self.told_ms, move |told_ms, notice| {
            let mut at_ms = notice.at_ms.min(now_ms);
            if notice.news.is_conditions() {
                at_ms = at_ms.max(*told_ms + 1);
                *told_ms = at_ms;
            }
            Some(Notice { at_ms, ..notice.clone() })
        })
    }

    /// `notice` is from [`Self::stamped`], and has been delivered or given up.
    pub fn settle(&mut self, notice: &Notice, was_delivered: bool) {
        self.unsent.retain(|unsent| unsent.order != notice.order);
        if was_delivered && notice.news.is_conditions() {
            self.told_ms = self.told_ms.max(notice.at_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        capability::{Platform, Reason},
        sandbox::Ending,
    };

    fn stopped() -> Phase {
        Phase::Stopped(Ending::default())
    }

    fn trouble(seen: usize) -> Vec<Trouble> {
        vec![Trouble {
            capability: Platform::NetworkBridge,
            reason: Reason::ProbeFailed,
            seen: seen.to_string(),
        }]
    }

    fn news(outbox: &Outbox) -> Vec<News> {
        outbox.unsent.iter().map(|notice| notice.news.clone()).collect()
    }

    #[test]
    fn each_state_is_queued_once_and_the_last_conditions_come_before_the_end() {
        let mut outbox = Outbox::default();
        for (phase, troubles) in [(Phase::Starting, vec![]), (Phase::Active, vec![]), (stopped(), trouble(1))]
        {
            (0..2).for_each(|_| outbox.catch_up(&phase, &troubles, 1, || 0));
        }
        use News::*;
        assert_eq!(news(&outbox), [Starting, Active, Conditions(vec![]), Conditions(trouble(1)), Stopped]);
        assert!(outbox.unsent.is_sorted_by(|a, b| a.order < b.order));
    }

    #[test]
    fn one_that_never_ran_has_no_verified_conditions() {
        let mut outbox = Outbox::default();
        outbox.catch_up(&stopped(), &[], 1, || 0);
        assert_eq!(news(&outbox), [News::Stopped]);
    }

    #[test]
    fn flapping_conditions_push_out_only_their_own_kind() {
        let mut outbox = Outbox::default();
        (0..100).for_each(|n| outbox.catch_up(&Phase::Active, &trouble(n), 1, || 0));
        let kept = (100 - MAX_CONDITION_SETS..100).map(|n| News::Conditions(trouble(n)));
        assert_eq!(news(&outbox), [News::Active].into_iter().chain(kept).collect::<Vec<_>>());
    }

    #[test]
    fn after_the_clock_is_set_back_only_what_must_be_is_in_the_future() {
        let mut outbox = Outbox::default();
        outbox.catch_up(&Phase::Active, &[], 9000, || 0);
        let times = |outbox: &Outbox| outbox.stamped(100).map(|notice| notice.at_ms).collect::<Vec<_>>();
        assert_eq!(times(&outbox), [100, 100]);
        outbox.stamped(9000).collect::<Vec<_>>().iter().for_each(|notice| outbox.settle(notice, true));
        outbox.catch_up(&stopped(), &trouble(1), 50, || 0);
        assert_eq!(times(&outbox), [9001, 50]);
    }
}
