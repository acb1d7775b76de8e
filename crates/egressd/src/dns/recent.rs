//! The replies of the last second, as they were sent. Pure.
//!
//! A query that repeats one of them byte for byte, but for its id, gets the same verdict and the same
//! reply, since a change of policy empties this. It need not be parsed again.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::log::Entry;

/// A TTL is in whole seconds, so that of a repeated reply is at most one too high.
pub const LIFE: Duration = Duration::from_secs(1);
const MAX_BYTES: usize = 128 << 10;
/// For an entry's names and its place in the table.
const OVERHEAD_BYTES: usize = 512;
const ID_BYTES: usize = 2;

pub struct Reply {
    bytes: Vec<u8>,
    /// What was logged for it.
    pub entry: Entry,
}

impl Reply {
    /// With the id of `query`.
    pub fn to(&self, query: &[u8]) -> Vec<u8> {
        let mut reply = self.bytes.clone();
        reply.iter_mut().zip(query).take(ID_BYTES).for_each(|(ours, theirs)| *ours = *theirs);
        reply
    }
}

#[derive(Default)]
pub struct Recent {
    replies: HashMap<Vec<u8>, Arc<Reply>>,
    bytes: usize,
    /// All lapse together.
    until: Option<Instant>,
}

impl Recent {
    fn is_current(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    pub fn get(&self, query: &[u8], now: Instant) -> Option<Arc<Reply>> {
        self.replies.get(query.get(ID_BYTES..)?).filter(|_| self.is_current(now)).cloned()
    }

    pub fn put(&mut self, query: &[u8], reply: &[u8], entry: Entry, now: Instant) {
        if !self.is_current(now) {
            *self = Self { until: Some(now + LIFE), ..Self::default() };
        }
        let size = query.len() + reply.len() + OVERHEAD_BYTES;
        if let Some(key) = query.get(ID_BYTES..).filter(|_| self.bytes + size <= MAX_BYTES) {
            self.bytes += size;
            self.replies.insert(key.to_vec(), Arc::new(Reply { bytes: reply.to_vec(), entry }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_query_gets_the_reply_with_its_own_id_and_only_for_a_second() {
        let (now, mut recent) = (Instant::now(), Recent::default());
        recent.put(b"01query", b"01reply", Entry::default(), now);
        let reply = |query: &[u8], at| recent.get(query, at).map(|reply| reply.to(query));
        assert_eq!(reply(b"23query", now).unwrap(), b"23reply");
        assert_eq!(
            [reply(b"01Query", now), reply(b"0", now), reply(b"01query", now + LIFE)],
            [None, None, None]
        );
    }

    #[test]
    fn it_is_bounded() {
        let (now, mut recent) = (Instant::now(), Recent::default());
        (0..5000).for_each(|n| recent.put(format!("01{n}").as_bytes(), b"", Entry::default(), now));
        assert!((1..=MAX_BYTES / OVERHEAD_BYTES).contains(&recent.replies.len()));
    }
}
