//! The grants that let the gateway into an allocation. They are kept in memory only.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use host::clock;
use model::capability::Now;
use sha2::{Digest, Sha256};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;
use wire::pb::node as pb;

const MAX_GRANTS: usize = 16_384;
/// The gateway can hear of a grant before the node does.
const ARRIVAL_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Grant {
    pub allocation_id: String,
    /// `None` for one that this version does not know.
    pub purpose: Option<pb::AllocationAccessPurpose>,
    /// Every call that was let in with it holds this.
    pub revoked: Arc<CancellationToken>,
    token_hash: String,
    expires: SystemTime,
    /// The same on the boot clock, so that setting the wall clock back does not stretch it.
    deadline: Duration,
    revision: i64,
}

impl Grant {
    fn has_expired(&self, now: Now) -> bool {
        now.wall >= self.expires || now.uptime >= self.deadline
    }
}

#[derive(Default)]
struct Table {
    by_id: HashMap<String, Grant>,
    revision: i64,
}

impl Table {
    /// Returns false, and forgets everything, if the control plane has gone back to an earlier revision.
    fn apply(&mut self, news: pb::WatchAllocationAccessGrantsResponse, now: Now) -> bool {
        if news.current_revision < self.revision {
            std::mem::take(self).by_id.values().for_each(|grant| grant.revoked.cancel());
            return false;
        }
        self.revision = news.current_revision;
        self.by_id.retain(|_, grant| !grant.has_expired(now) || Arc::strong_count(&grant.revoked) > 1);
        news.grants.into_iter().for_each(|given| self.put(given, now));
        true
    }

    fn put(&mut self, given: pb::NodeAllocationAccessGrant, now: Now) {
        let expires = given.expires_at.and_then(|at| at.try_into().ok()).unwrap_or(now.wall);
        let mut grant = Grant {
            allocation_id: given.allocation_id,
            purpose: given.purpose.try_into().ok(),
            revoked: Arc::default(),
            token_hash: given.validation_token_hash.trim().to_ascii_lowercase(),
            expires,
            deadline: now.uptime.saturating_add(expires.duration_since(now.wall).unwrap_or_default()),
            revision: given.revision,
        };
        match self.by_id.get(&given.grant_id) {
            Some(old) if old.revision > grant.revision => return,
            Some(old) if given.revoked => return old.revoked.cancel(),
            Some(old)
                if (&old.token_hash, &old.allocation_id) == (&grant.token_hash, &grant.allocation_id) =>
            {
                grant.revoked = old.revoked.clone();
            }
            Some(old) => old.revoked.cancel(),
            None if grant.has_expired(now) || self.by_id.len() >= MAX_GRANTS => return,
            None => {}
        }
        given.revoked.then(|| grant.revoked.cancel());
        self.by_id.insert(given.grant_id, grant);
    }

    fn find(&self, token_hash: &str) -> Option<&Grant> {
        self.by_id.values().find(|grant| grant.token_hash == token_hash)
    }
}

#[derive(Default)]
pub struct Grants(watch::Sender<Table>);

impl Grants {
    pub(super) fn revision(&self) -> i64 {
        self.0.borrow().revision
    }

    /// Returns whether `news` follows on from what is known.
    pub(super) fn apply(&self, news: pb::WatchAllocationAccessGrantsResponse) -> bool {
        let mut is_in_step = true;
        self.0.send_modify(|table| is_in_step = table.apply(news, clock::now()));
        is_in_step
    }

    /// How many could be used now.
    pub fn in_force(&self) -> usize {
        let (table, now) = (self.0.borrow(), clock::now());
        table.by_id.values().filter(|grant| !grant.revoked.is_cancelled() && !grant.has_expired(now)).count()
    }

    /// The grant for `token`, or why it is of no use.
    pub async fn check(&self, token: &[u8]) -> Result<Grant, &'static str> {
        let (hash, mut table) = (hex::encode(Sha256::digest(token.trim_ascii())), self.0.subscribe());
        timeout(ARRIVAL_TIME, table.wait_for(|table| table.find(&hash).is_some())).await.ok();
        match self.0.borrow().find(&hash) {
            None => Err("this node knows no current grant with that token"),
            Some(grant) if grant.revoked.is_cancelled() => Err("the grant has been revoked"),
            Some(grant) if grant.has_expired(clock::now()) => Err("the grant has expired"),
            Some(grant) => Ok(grant.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    fn now(wall: u64, uptime: u64) -> Now {
        Now { wall: UNIX_EPOCH + Duration::from_secs(wall), uptime: Duration::from_secs(uptime) }
    }

    fn news(revision: i64, revoked: bool) -> pb::WatchAllocationAccessGrantsResponse {
        let (validation_token_hash, expires_at) = ("AB".into(), Some(now(9300, 0).wall.into()));
        let grant = pb::NodeAllocationAccessGrant {
            validation_token_hash,
            expires_at,
            revoked,
            revision,
            ..Default::default()
        };
        pb::WatchAllocationAccessGrantsResponse { grants: vec![grant], current_revision: revision }
    }

    #[test]
    fn a_grant_ends_by_whichever_clock_comes_first() {
        let mut table = Table::default();
        table.apply(news(1, false), now(9000, 0));
        let over = [now(9299, 299), now(9300, 1), now(5700, 300)]
            .map(|at| table.find("ab").unwrap().has_expired(at));
        assert_eq!(over, [false, true, true]);
    }

    #[test]
    fn a_revocation_reaches_a_call_that_has_outlasted_its_grant() {
        let mut table = Table::default();
        table.apply(news(1, false), now(9000, 0));
        let call = table.find("ab").cloned().unwrap();
        table.apply(news(2, true), now(9999, 999));
        assert!(call.revoked.is_cancelled());
    }

    #[test]
    fn a_control_plane_that_has_gone_back_is_asked_from_the_start() {
        let mut table = Table::default();
        assert!(table.apply(news(5, false), now(9000, 0)) && !table.apply(news(4, false), now(9000, 0)));
        assert!(table.revision == 0 && table.find("ab").is_none());
    }
}
