//! Turns findings into claims. Nothing is available until a finding says so.
//!
//! All ages are kept on the monotonic clock and put on the wall clock only in a snapshot, so a
//! stepped wall clock can neither stretch a proof nor make a snapshot contradict itself.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use base::Fault;

use super::{Evidence, Key, Observation, Platform, Provider, Reason, RuntimeIdentity, Snapshot};

/// How long the contract lets an expiring proof stand.
const VALIDITY: Duration = Duration::from_secs(15);
/// A receiver rejects a whole snapshot for one proof that expired on the way, so we give a
/// proof up this much early.
const TRANSIT_MARGIN: Duration = Duration::from_secs(2);
/// After a failure, two successes must be this far apart.
pub const RECOVERY_GAP: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub wall: SystemTime,
    pub uptime: Duration,
}

/// The result of one probe or self-test.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finding {
    Proven(String),
    Disproven(Fault),
    Inconclusive(Fault),
    Disabled(Fault),
    /// Not tried, because it cannot pass without this other capability.
    Blocked(Platform),
}

/// The things that proofs are made on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub boot_id: String,
    pub mount: String,
    pub runtime: RuntimeIdentity,
}

impl Identity {
    /// Whether a proof of `key` made under `self` still speaks of `other`.
    pub fn carries_over(&self, other: &Self, key: &Key) -> bool {
        let Key::Platform(platform) = key else { return true };
        let on_the_mount =
            platform.provider() == Provider::Filestore || *platform == Platform::StorageSelfTest;
        (self.runtime == other.runtime || !platform.proven_with_runsc())
            && (self.mount == other.mount || !on_the_mount)
    }

    fn evidence(&self, provider: Provider) -> Option<Evidence> {
        let boot_id = self.boot_id.clone();
        match provider {
            Provider::HostCgroup => Some(Evidence::Boot { boot_id }),
            Provider::Filestore => Some(Evidence::Mount { boot_id, mount: self.mount.clone() }),
            Provider::RunscSelfTest => Some(Evidence::Runtime { boot_id, runtime: self.runtime.clone() }),
            Provider::Config | Provider::NetworkHealth | Provider::Derived => None,
        }
    }
}

#[derive(Debug)]
struct Entry {
    at: Duration,
    state: State,
}

#[derive(Debug)]
enum State {
    Unanswered,
    Stale,
    Recovering { since: Duration },
    Found(Finding),
}

impl Entry {
    fn expired(&self, key: &Key, uptime: Duration) -> bool {
        key.provider().expires()
            && matches!(self.state, State::Found(Finding::Proven(_)) | State::Recovering { .. })
            && uptime.saturating_sub(self.at) >= VALIDITY - TRANSIT_MARGIN
    }
}

#[derive(Debug)]
pub struct Ledger {
    identity: Identity,
    /// Every key but the derived ones.
    entries: BTreeMap<Key, Entry>,
    /// Those that a sandbox proves after the node is ready, on both runsc and the mount.
    late: Vec<Key>,
}

impl Ledger {
    pub fn new(identity: Identity, extensions: impl IntoIterator<Item = Key>, uptime: Duration) -> Self {
        let probed = Platform::ALL.into_iter().filter(|platform| platform.needs().is_empty()).map(Key::from);
        let entries =
            probed.chain(extensions).map(|key| (key, Entry { at: uptime, state: State::Unanswered }));
        Self { identity, entries: entries.collect(), late: Vec::new() }
    }

    pub fn with_late(mut self, keys: impl IntoIterator<Item = Key>, uptime: Duration) -> Self {
        self.late.extend(keys);
        self.entries.extend(
            self.late.iter().map(|key| (key.clone(), Entry { at: uptime, state: State::Unanswered })),
        );
        self
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn has_answered(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| !matches!(entry.state, State::Unanswered))
    }

    /// Withdraws whatever was found on things that have since been replaced.
    pub fn set_identity(&mut self, identity: Identity, uptime: Duration) {
        for (key, entry) in &mut self.entries {
            let is_replaced = if self.late.contains(key) {
                self.identity != identity
            } else {
                !self.identity.carries_over(&identity, key)
            };
            if is_replaced && !matches!(entry.state, State::Unanswered) {
                *entry = Entry { at: uptime, state: State::Stale };
            }
        }
        self.identity = identity;
    }

    /// Takes in a finding. One that was made under a replaced identity is dropped.
    pub fn record(&mut self, key: &Key, finding: Finding, made_under: &Identity, uptime: Duration) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let is_late = self.late.contains(key);
        if !made_under.carries_over(&self.identity, key) || (is_late && *made_under != self.identity) {
            return;
        }
        let needs_two =
            matches!(finding, Finding::Proven(_)) && key.provider() != Provider::RunscSelfTest && !is_late;
        let fresh = !entry.expired(key, uptime);
        let state = match entry.state {
            _ if !needs_two => State::Found(finding),
            State::Unanswered | State::Found(Finding::Proven(_)) if fresh => State::Found(finding),
            State::Recovering { since } if fresh && uptime.saturating_sub(since) >= RECOVERY_GAP => {
                State::Found(finding)
            }
            State::Recovering { since } if fresh => State::Recovering { since },
            _ => State::Recovering { since: uptime },
        };
        *entry = Entry { at: uptime, state };
    }

    pub fn snapshot(&self, now: Now) -> Snapshot {
        let mut snapshot = Snapshot {
            collected_at: now.wall,
            ready: self.entries.keys().all(|key| self.has_answered(key) || self.late.contains(key)),
            observations: self.entries.iter().map(|(key, entry)| self.observe(key, entry, now)).collect(),
        };
        let derived = Platform::ALL.into_iter().filter(|platform| !platform.needs().is_empty());
        let derived: Vec<_> = derived.map(|platform| derive(platform, &snapshot)).collect();
        snapshot.observations.extend(derived);
        snapshot.observations.sort_by(|a, b| a.key.cmp(&b.key));
        explain_consequences(&mut snapshot);
        snapshot
    }

    fn observe(&self, key: &Key, entry: &Entry, now: Now) -> Observation {
        let age = now.uptime.saturating_sub(entry.at);
        let wait = |seen: &str| Fault::new(seen, "wait a few seconds; the agent is testing it");
        let mut cause = None;
        let (reason, fault) = match &entry.state {
            _ if entry.expired(key, now.uptime) => (
                Reason::Expired,
                Fault::new(
                    "its probe has not answered in time, so the last proof has lapsed",
                    "look for a stalled disk or a starved CPU; the proof returns once the probe answers",
                ),
            ),
            State::Unanswered => (Reason::ProbeError, wait("not tested yet")),
            State::Stale => (
                Reason::IdentityChanged,
                wait("runsc or the state directory's mount has changed since the last test"),
            ),
            State::Recovering { .. } => {
                (Reason::RecoveryPending, wait("it works again, and must pass once more, 5 s later"))
            }
            State::Found(Finding::Proven(seen)) => (Reason::Available, Fault::new(seen, "")),
            State::Found(Finding::Disproven(fault)) => (Reason::ProbeFailed, fault.clone()),
            State::Found(Finding::Inconclusive(fault)) => (Reason::ProbeError, fault.clone()),
            State::Found(Finding::Disabled(fault)) => (Reason::Disabled, fault.clone()),
            State::Found(Finding::Blocked(by)) => {
                cause = Some(Key::from(*by));
                (
                    Reason::DependencyUnavailable,
                    wait(&format!("not tested while {} was unavailable", by.name())),
                )
            }
        };
        let observed_at = now.wall.checked_sub(age).unwrap_or(UNIX_EPOCH);
        Observation {
            key: key.clone(),
            reason,
            observed_at,
            valid_until: (reason == Reason::Available && key.provider().expires())
                .then(|| observed_at + VALIDITY),
            evidence: self.identity.evidence(key.provider()),
            seen: fault.seen,
            mend: fault.mend,
            cause,
            is_late: self.late.contains(key),
            is_pending: matches!(entry.state, State::Unanswered | State::Stale),
        }
    }
}

fn derive(platform: Platform, probed: &Snapshot) -> Observation {
    let missing = platform.needs().iter().find(|need| !probed.has(**need));
    let latest =
        platform.needs().iter().filter_map(|need| probed.get(*need)).map(|need| need.observed_at).max();
    let names: Vec<_> = platform.needs().iter().map(|need| need.name()).collect();
    Observation {
        key: platform.into(),
        reason: if missing.is_some() { Reason::DependencyUnavailable } else { Reason::Available },
        observed_at: latest.unwrap_or(probed.collected_at),
        valid_until: None,
        evidence: None,
        seen: format!("follows from {}", names.join(" and ")),
        mend: missing.map(|need| format!("mend {} first", need.name())).unwrap_or_default(),
        cause: missing.map(|need| Key::from(*need)),
        is_late: false,
        is_pending: false,
    }
}

/// Points each consequence at the failure that it all starts from, and repeats that one's words,
/// so that a reader of any single observation learns what to do.
fn explain_consequences(snapshot: &mut Snapshot) {
    let before = snapshot.clone();
    let failing_cause = |observation: &Observation| {
        observation.cause.clone().and_then(|cause| before.get(cause)).filter(|cause| !cause.is_available())
    };
    for observation in &mut snapshot.observations {
        let chain = std::iter::successors(failing_cause(observation), |cause| failing_cause(cause));
        let root = chain.take(Platform::ALL.len()).last();
        observation.cause = root.map(|root| root.key.clone());
        if let Some(root) = root {
            observation.seen = format!("needs {}: {}", root.key, root.seen);
            observation.mend.clone_from(&root.mend);
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use Platform::*;

    pub fn identity(mount: u8, runtime: u8) -> Identity {
        let digest = format!("sha256:{runtime:064x}");
        Identity {
            boot_id: "00000000-0000-4000-8000-000000000000".into(),
            mount: format!("ext4:{mount}"),
            runtime: RuntimeIdentity { binary_digest: digest.clone(), config_digest: digest },
        }
    }

    struct Bench(Ledger);

    impl Bench {
        fn new() -> Self {
            Self(Ledger::new(identity(0, 0), [], Duration::ZERO))
        }

        fn record(&mut self, second: u64, platform: Platform, finding: Finding) {
            let identity = self.0.identity().clone();
            self.0.record(&platform.into(), finding, &identity, Duration::from_secs(second));
        }

        fn pass(&mut self, second: u64, platform: Platform) {
            self.record(second, platform, Finding::Proven("worked".into()));
        }

        fn fail(&mut self, second: u64, platform: Platform) {
            self.record(second, platform, Finding::Disproven(Fault::new("broke", "glue it")));
        }

        fn snapshot(&self, second: u64) -> Snapshot {
            let uptime = Duration::from_secs(second);
            self.0.snapshot(Now { wall: UNIX_EPOCH + Duration::from_secs(1 << 30) + uptime, uptime })
        }

        fn reason(&self, second: u64, platform: Platform) -> Reason {
            self.snapshot(second).get(platform).unwrap().reason
        }
    }

    #[test]
    fn nothing_is_available_by_default() {
        let snapshot = Bench::new().snapshot(0);
        assert_eq!(snapshot.observations.len(), 13);
        assert!(!snapshot.ready && !snapshot.observations.iter().any(Observation::is_available));
    }

    #[test]
    fn ready_means_answered_and_not_passed() {
        let mut bench = Bench::new();
        Platform::ALL.into_iter().for_each(|platform| bench.fail(0, platform));
        assert!(bench.snapshot(0).ready);
    }

    #[test]
    fn a_late_capability_delays_nothing_and_goes_with_runsc() {
        let key: Key = "example.com/checkpoint=true".parse().unwrap();
        let mut bench = Bench(Bench::new().0.with_late([key.clone()], Duration::ZERO));
        Platform::ALL.into_iter().for_each(|platform| bench.pass(0, platform));
        assert!(bench.snapshot(0).ready && !bench.snapshot(0).has(key.clone()));
        for (made_on, installed, counts) in [(0, 0, true), (0, 1, false), (1, 1, true)] {
            bench.0.set_identity(identity(0, installed), Duration::ZERO);
            bench.0.record(&key, Finding::Proven("worked".into()), &identity(0, made_on), Duration::ZERO);
            assert_eq!(bench.snapshot(0).has(key.clone()), counts);
        }
    }

    #[test]
    fn recovery_takes_two_successes_five_seconds_apart() {
        let mut bench = Bench::new();
        bench.fail(0, DnsSelfTest);
        for second in [1, 5] {
            bench.pass(second, DnsSelfTest);
            assert_eq!(bench.reason(second, DnsSelfTest), Reason::RecoveryPending);
            assert_eq!(bench.reason(second, DnsPolicy), Reason::DependencyUnavailable);
        }
        bench.pass(6, DnsSelfTest);
        assert_eq!(bench.reason(6, DnsPolicy), Reason::Available);
    }

    #[test]
    fn a_runsc_self_test_recovers_at_once_and_never_expires() {
        let mut bench = Bench::new();
        bench.fail(0, MemorySelfTest);
        bench.pass(1, MemorySelfTest);
        assert_eq!(bench.reason(100_000, MemorySelfTest), Reason::Available);
    }

    #[test]
    fn an_expired_proof_has_to_recover() {
        let mut bench = Bench::new();
        bench.pass(0, ErofsLower);
        assert_eq!(bench.reason(12, ErofsLower), Reason::Available);
        assert_eq!(bench.reason(13, ErofsLower), Reason::Expired);
        bench.pass(20, ErofsLower);
        assert_eq!(bench.reason(20, ErofsLower), Reason::RecoveryPending);
    }

    #[test]
    fn a_new_runsc_withdraws_its_proofs_and_late_results() {
        let mut bench = Bench::new();
        [StorageSelfTest, StrictSelfTest, OverlayUpper]
            .into_iter()
            .for_each(|platform| bench.pass(0, platform));
        bench.0.set_identity(identity(0, 1), Duration::from_secs(1));
        bench.0.record(
            &StorageSelfTest.into(),
            Finding::Proven("old".into()),
            &identity(0, 0),
            Duration::from_secs(2),
        );
        assert_eq!(bench.reason(2, StorageSelfTest), Reason::IdentityChanged);
        assert_eq!(bench.reason(2, StrictSelfTest), Reason::IdentityChanged);
        assert_eq!(bench.reason(2, OverlayUpper), Reason::Available);
    }

    #[test]
    fn consequences_carry_the_root_cause_and_its_mend() {
        let mut bench = Bench::new();
        bench.fail(0, NetworkBridge);
        bench.record(0, DnsSelfTest, Finding::Blocked(NetworkBridge));
        let snapshot = bench.snapshot(0);
        let strict = snapshot.get(StrictEgress).unwrap();
        assert_eq!(strict.cause, Some(NetworkBridge.into()));
        assert_eq!(strict.explanation(), "needs NETWORK_BRIDGE: broke. To mend: glue it");
    }
}
