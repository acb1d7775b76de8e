//! One entry, as it is stored. Fields are added, never changed.

use std::net::IpAddr;

use base::text::clip;
use model::policy::{Grant, Verdict};
use serde::{Deserialize, Serialize};

/// Whole, unless it is full of escapes. With the limit on reasons, this makes an entry fit its slot.
const MAX_NAME_BYTES: usize = 253;
const MAX_REASON_BYTES: usize = 160;

/// A request gets this, and what its name leaves.
const MIN_REQUEST_BYTES: usize = 80;
/// In place of a protocol, for the entry that tells of a change of policy.
pub const POLICY: &str = "policy";

/// What a sandbox tried.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempt {
    /// `dns`, `http` or `tls` where egressd decided, and the packet's own protocol where the kernel did.
    pub protocol: String,
    /// For a packet, the name that the sandbox last got its address for.
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    /// The method and the path, where egressd has read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub unix_micros: u64,
    #[serde(flatten)]
    pub attempt: Attempt,
    pub allowed: bool,
    /// A denial's code, or a [`Failure`]'s if it was allowed.
    pub code: Option<String>,
    /// That code in words, or with no code, the rule that allowed it.
    pub why: Option<String>,
    /// How often this happened, from that time on.
    pub count: u32,
    /// How many entries are missing next to this one.
    pub omitted: u64,
}

/// Why something that was allowed did not work. A variant's name is its stable code.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Failure {
    #[error("the node's resolvers failed or gave no answer; check network.upstream_dns or /etc/resolv.conf")]
    ResolverFailed,
    #[error("the node's resolver says that there is no such name")]
    NoSuchName,
    #[error("the node cannot connect to it: {0}")]
    Unreachable(String),
    #[error(
        "it was sent no request, since TLS with it failed: {0}; a private authority goes in network.extra_ca_file"
    )]
    ServerNotVerified(String),
}

impl Entry {
    pub fn failed(unix_micros: u64, attempt: Attempt, failure: &Failure) -> Self {
        let (code, why) = (<&str>::from(failure).into(), clip(&failure.to_string(), MAX_REASON_BYTES));
        Self { code: Some(code), why: Some(why), ..Self::new(unix_micros, attempt, &Ok(Grant::ByDefault)) }
    }

    pub fn new(unix_micros: u64, mut attempt: Attempt, verdict: &Verdict) -> Self {
        attempt.name = attempt.name.map(|name| clip(&name, MAX_NAME_BYTES));
        let room =
            (MIN_REQUEST_BYTES + MAX_NAME_BYTES).saturating_sub(attempt.name.as_ref().map_or(0, String::len));
        attempt.request = attempt.request.map(|request| clip(&request, room));
        let (code, why) = match verdict {
            Ok(Grant::Rule(rule)) => (None, Some(rule.clone())),
            Ok(Grant::ByDefault) => (None, None),
            Err(denial) => (Some(denial.code().into()), Some(denial.to_string())),
        };
        let why = why.map(|why| clip(&why, MAX_REASON_BYTES));
        Self { unix_micros, attempt, allowed: verdict.is_ok(), code, why, count: 1, omitted: 0 }
    }
}
