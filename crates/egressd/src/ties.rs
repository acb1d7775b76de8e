//! What each of a sandbox's connections and lookups relies on, so that a change of its policy can cut
//! exactly those that it denies.
//!
//! A claim is noted before it is judged, and a policy is in place before the claims are gone through.
//! So no claim is judged by the old policy alone.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
};

use base::lock;
use model::policy::{DNS_PORT, Denial, Grant, Judge, Protocol, Route, Verdict};
use tokio_util::sync::CancellationToken;

use crate::log::Attempt;

/// One connection may ask for several hosts at its address. Past this many, any change of policy cuts it.
const MAX_NAMES: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Claim {
    Lookup(String),
    Connection {
        name: String,
        to: SocketAddr,
        /// Whether the sandbox's DNS gave that address for the name.
        is_its_address: bool,
        /// Whether each request on it makes a claim of its own.
        is_inspected: bool,
    },
    Request {
        name: String,
        method: String,
        target: String,
    },
}

impl Claim {
    pub fn verdict(&self, judge: Judge<'_>) -> Verdict {
        match self {
            Self::Lookup(name) => judge.lookup(name),
            // Whether a name with no request rules may be reached at all is for its connection's claim.
            Self::Request { name, method, target } => judge
                .request(name, method, target)
                .unwrap_or_else(|| Ok(judge.lookup(name).unwrap_or(Grant::ByDefault))),
            Self::Connection { name, to, is_its_address, is_inspected } => {
                let grant = judge.named(name, to.ip(), to.port())?;
                match judge.packet(to.ip(), Some((Protocol::Tcp, to.port()))) {
                    Route::ByName | Route::ByAddress if !is_its_address => Err(Denial::WrongAddress),
                    Route::ByName if !is_inspected && judge.policy.extended().limits_requests(name) => {
                        Err(Denial::NotInspected)
                    }
                    _ => Ok(grant),
                }
            }
        }
    }

    pub fn attempt(&self, protocol: &str) -> Attempt {
        let (Self::Lookup(name) | Self::Connection { name, .. } | Self::Request { name, .. }) = self;
        let name = Some(name.clone()).filter(|name| !name.is_empty());
        let attempt = Attempt { protocol: protocol.into(), name, ..Attempt::default() };
        match self {
            Self::Lookup(_) => Attempt { port: Some(DNS_PORT), ..attempt },
            Self::Connection { to, .. } => {
                Attempt { address: Some(to.ip()), port: Some(to.port()), ..attempt }
            }
            // A query often holds a token.
            Self::Request { method, target, .. } => Attempt {
                request: target.split('?').next().map(|path| format!("{method} {path}")),
                ..attempt
            },
        }
    }
}

#[derive(Default)]
struct Claims {
    /// For as long as the tie.
    lasting: Vec<Claim>,
    has_more: bool,
    passing: Vec<Weak<Claim>>,
}

/// One connection or lookup. Whatever holds a socket of its holds this too, so once this is gone, nothing more leaves.
pub struct Tie {
    pub cut: CancellationToken,
    protocol: &'static str,
    claims: Mutex<Claims>,
    all: Ties,
}

impl Tie {
    pub fn hold(&self, claim: Claim) {
        let mut claims = lock(&self.claims);
        if !claims.lasting.contains(&claim) {
            claims.has_more |= claims.lasting.len() >= MAX_NAMES;
            claims.lasting.push(claim);
            claims.lasting.truncate(MAX_NAMES);
        }
    }

    /// Until the result is dropped.
    pub fn hold_for_now(&self, claim: Claim) -> Arc<Claim> {
        let (claim, passing) = (Arc::new(claim), &mut lock(&self.claims).passing);
        passing.retain(|earlier| earlier.strong_count() > 0);
        passing.push(Arc::downgrade(&claim));
        claim
    }

    fn first_denied(&self, judge: Judge<'_>) -> Option<(Attempt, Denial)> {
        let claims = lock(&self.claims);
        let passing: Vec<_> = claims.passing.iter().filter_map(Weak::upgrade).collect();
        let mut all = claims.lasting.iter().chain(passing.iter().map(Arc::as_ref));
        let untold = Denial::Malformed("it has asked for too many hosts to be judged again");
        all.find_map(|claim| {
            let denial = claim.verdict(judge).err().or(claims.has_more.then(|| untold.clone()))?;
            Some((claim.attempt(self.protocol), denial))
        })
    }
}

impl Drop for Tie {
    fn drop(&mut self) {
        lock(&self.all.0).remove(&std::ptr::from_ref(self).addr());
    }
}

/// All of one sandbox's, by their places in memory.
#[derive(Clone, Default)]
pub struct Ties(Arc<Mutex<HashMap<usize, Weak<Tie>>>>);

impl Ties {
    pub fn begin(&self, protocol: &'static str, cut: CancellationToken) -> Arc<Tie> {
        let tie = Arc::new(Tie { cut, protocol, claims: Mutex::default(), all: self.clone() });
        lock(&self.0).insert(Arc::as_ptr(&tie).addr(), Arc::downgrade(&tie));
        tie
    }

    /// Tells `note` of each that it cuts, and returns them. They end a moment later.
    pub fn cut_denied(&self, judge: Judge<'_>, note: impl Fn(Attempt, Denial)) -> Vec<Weak<Tie>> {
        let mut all: Vec<_> = lock(&self.0).values().cloned().collect();
        all.retain(|tie| {
            let Some(tie) = tie.upgrade() else { return false };
            if let Some((attempt, denial)) = tie.first_denied(judge).filter(|_| !tie.cut.is_cancelled()) {
                note(attempt, denial);
                tie.cut.cancel();
            }
            tie.cut.is_cancelled()
        });
        all
    }
}
