//! What egressd keeps for one sandbox. Each part has a bound, and no part is shared with another.

use std::{
    sync::{Arc, Mutex, atomic::AtomicU32},
    time::{Duration, Instant},
};

use base::lock;
use model::network::Attachment;
use rustls::RootCertStore;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::{
    control::Settings,
    dns::{Recent, Resolver},
    grants::Grants,
    keys::Keys,
    log::Journal,
    ties::{Tie, Ties},
};

/// Each holds a socket while it waits for an upstream resolver.
const MAX_QUERIES_IN_FLIGHT: usize = 256;
/// The kernel grows a fast download's buffer to megabytes, and may do so for this many at once.
const MAX_WIDE_CONNECTIONS: usize = 64;

/// On decrypted connections. Each holds a head, and a few buffers.
const MAX_REQUESTS: usize = 256;

/// What a change of policy replaces.
pub struct Terms {
    pub port: Attachment,
    /// With the authorities that its servers are verified against.
    pub keys: Option<(Keys, Arc<RootCertStore>)>,
}

pub struct Tenant {
    terms: Mutex<Arc<Terms>>,
    /// The revision of its policy that its log has been told of.
    pub logged_revision: AtomicU32,
    pub ties: Ties,
    pub decrypted_connections: Arc<Semaphore>,
    pub requests: Arc<Semaphore>,
    pub connections: Arc<Semaphore>,
    pub wide_connections: Arc<Semaphore>,
    /// In bytes, for heads and hellos that are not yet complete or not yet sent on.
    pub buffers: Arc<Semaphore>,
    /// Held for work that is too slow for the threads that all sandboxes share.
    pub slow_work: Arc<Semaphore>,
    /// Fires when the sandbox is removed, and ends all that is under way for it.
    pub gone: CancellationToken,
    pub grants: Mutex<Grants>,
    pub resolver: Resolver,
    pub recent: Mutex<Recent>,
    pub journal: Option<Arc<Journal>>,
    queries_in_flight: Arc<Semaphore>,
    query_rate: Mutex<Rate>,
}

impl Tenant {
    pub fn new(terms: Arc<Terms>, journal: Option<Journal>, settings: &Settings) -> Self {
        let allowance = |size: usize| Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS)));
        Self {
            terms: Mutex::new(terms),
            logged_revision: AtomicU32::new(0),
            ties: Ties::default(),
            decrypted_connections: allowance(settings.max_decrypted_connections),
            requests: allowance(MAX_REQUESTS),
            connections: allowance(settings.max_connections),
            wide_connections: allowance(MAX_WIDE_CONNECTIONS),
            buffers: allowance(settings.max_buffered.try_into().unwrap_or(usize::MAX)),
            slow_work: allowance(1),
            gone: CancellationToken::new(),
            grants: Mutex::default(),
            resolver: Resolver::default(),
            recent: Mutex::default(),
            journal: journal.map(Arc::new),
            queries_in_flight: allowance(MAX_QUERIES_IN_FLIGHT),
            query_rate: Mutex::new(Rate {
                per_second: settings.max_queries_per_second,
                used: 0,
                since: Instant::now(),
            }),
        }
    }

    pub fn terms(&self) -> Arc<Terms> {
        lock(&self.terms).clone()
    }

    pub fn set_terms(&self, terms: Arc<Terms>) {
        *lock(&self.terms) = terms;
        *lock(&self.recent) = Recent::default();
    }

    pub fn tie(&self, protocol: &'static str) -> Arc<Tie> {
        self.ties.begin(protocol, self.gone.child_token())
    }

    pub fn admit_query(&self) -> Option<OwnedSemaphorePermit> {
        lock(&self.query_rate)
            .admit(Instant::now())
            .then(|| self.queries_in_flight.clone().try_acquire_owned().ok())?
    }
}

struct Rate {
    per_second: u32,
    used: u32,
    since: Instant,
}

impl Rate {
    fn admit(&mut self, now: Instant) -> bool {
        if now.duration_since(self.since) >= Duration::from_secs(1) {
            (self.used, self.since) = (0, now);
        }
        self.used = self.used.saturating_add(1);
        self.used <= self.per_second
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_query_allowance_returns_each_second() {
        let since = Instant::now();
        let mut rate = Rate { per_second: 2, used: 0, since };
        assert_eq!(
            [0, 1, 999, 1000].map(|ms| rate.admit(since + Duration::from_millis(ms))),
            [true, true, false, true]
        );
    }
}
