//! What egressd keeps for one sandbox: its policy, its allowances and the answers it was given.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::control::Settings;
use crate::host::{lock, network::Port};

/// Each holds a socket while it waits for an upstream resolver.
const MAX_QUERIES_IN_FLIGHT: usize = 256;
const MAX_GRANTS: usize = 4096;
const MAX_TTL: Duration = Duration::from_secs(600);
/// Runtimes such as the JVM keep an address well past its TTL.
const GRACE: Duration = Duration::from_secs(3600);

pub struct Tenant {
    pub port: Port,
    pub connections: Arc<Semaphore>,
    /// Fires when the sandbox is removed, and ends all that is under way for it.
    pub gone: CancellationToken,
    pub grants: Mutex<Grants>,
    queries_in_flight: Arc<Semaphore>,
    query_rate: Mutex<Rate>,
}

impl Tenant {
    pub fn new(port: Port, settings: &Settings) -> Self {
        Self {
            port,
            connections: Arc::new(Semaphore::new(settings.max_connections)),
            gone: CancellationToken::new(),
            grants: Mutex::default(),
            queries_in_flight: Arc::new(Semaphore::new(MAX_QUERIES_IN_FLIGHT)),
            query_rate: Mutex::new(Rate {
                per_second: settings.max_queries_per_second,
                used: 0,
                since: Instant::now(),
            }),
        }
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

/// The addresses that controlled DNS gave for each name, and until when each is good.
#[derive(Default)]
pub struct Grants(HashMap<(String, IpAddr), Instant>);

impl Grants {
    pub fn add(&mut self, name: &str, address: IpAddr, ttl: Duration, now: Instant) {
        if self.0.len() >= MAX_GRANTS {
            // The half that would lapse first goes. A name that is still in use is looked up again.
            let mut ends: Vec<Instant> = self.0.values().copied().collect();
            let middle = *ends.select_nth_unstable(MAX_GRANTS / 2).1;
            self.0.retain(|_, end| *end > middle);
        }
        self.0.insert((name.to_owned(), address), now + ttl.min(MAX_TTL) + GRACE);
    }

    pub fn covers(&self, name: &str, address: IpAddr, now: Instant) -> bool {
        self.0.get(&(name.to_owned(), address)).is_some_and(|end| now < *end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_is_for_one_name_and_outlasts_its_ttl_by_a_bounded_time() {
        let (now, address, mut grants) = (Instant::now(), IpAddr::from([192, 0, 2, 1]), Grants::default());
        grants.add("api.test", address, Duration::from_secs(1 << 30), now);
        assert!(grants.covers("api.test", address, now + GRACE));
        assert!(!grants.covers("api.test", address, now + GRACE + MAX_TTL));
        assert!(!grants.covers("other.test", address, now));
    }

    #[test]
    fn grants_are_bounded_and_keep_the_newest() {
        let (start, address, mut grants) = (Instant::now(), IpAddr::from([192, 0, 2, 1]), Grants::default());
        (0..20_000).for_each(|n| {
            grants.add(&n.to_string(), address, Duration::ZERO, start + Duration::from_millis(n))
        });
        assert!(grants.0.len() <= MAX_GRANTS && grants.covers("19999", address, start));
    }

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
