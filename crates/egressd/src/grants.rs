//! The addresses that controlled DNS gave a sandbox for each name, and until when each is good. Pure.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

const MAX_GRANTS: usize = 4096;
pub const MAX_TTL: Duration = Duration::from_secs(600);
/// Runtimes such as the JVM keep an address well past its TTL.
const GRACE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Grants(BTreeMap<(String, IpAddr), Instant>);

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

    /// The newest first.
    pub fn addresses(&self, name: &str, now: Instant) -> Vec<IpAddr> {
        let from_there = self.0.range((name.to_owned(), Ipv4Addr::UNSPECIFIED.into())..);
        let mut found: Vec<_> =
            from_there.take_while(|((known, _), _)| known == name).filter(|(_, end)| now < **end).collect();
        found.sort_by_key(|(_, end)| Reverse(**end));
        found.into_iter().map(|((_, address), _)| *address).collect()
    }

    pub fn names(&self, address: IpAddr, now: Instant) -> impl Iterator<Item = &String> {
        self.0
            .iter()
            .filter(move |((_, known), end)| *known == address && now < **end)
            .map(|((name, _), _)| name)
    }

    /// The name that the sandbox most likely meant by `address`.
    pub fn name_of(&self, address: IpAddr) -> Option<String> {
        let names = self.0.iter().filter(|((_, known), _)| *known == address);
        names.max_by_key(|(_, end)| **end).map(|((name, _), _)| name.clone())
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
        assert_eq!(
            [grants.addresses("api.test", now), grants.addresses("api", now)],
            [vec![address], vec![]]
        );
    }

    #[test]
    fn grants_are_bounded_and_keep_the_newest() {
        let (start, address, mut grants) = (Instant::now(), IpAddr::from([192, 0, 2, 1]), Grants::default());
        (0..20_000).for_each(|n| {
            grants.add(&n.to_string(), address, Duration::ZERO, start + Duration::from_millis(n))
        });
        assert!(grants.0.len() <= MAX_GRANTS);
        assert_eq!(grants.name_of(address).unwrap(), "19999");
    }
}
