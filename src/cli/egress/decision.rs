//! A verdict as `egress log` and `egress check` both show it.

use serde::Serialize;

/// What `log` and `check` both print. Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
pub(super) struct Decision {
    pub protocol: String,
    pub name: Option<String>,
    pub address: Option<String>,
    pub port: Option<u32>,
    /// `allow` or `deny`.
    pub verdict: &'static str,
    pub rule: Option<String>,
    pub code: Option<String>,
    pub reason: Option<String>,
    /// The method and the path, for a name whose requests are read.
    pub request: Option<String>,
}

impl Decision {
    pub fn why(&self) -> String {
        let why = match (&self.rule, &self.code, &self.reason) {
            (Some(change), ..) if self.protocol == egressd::log::POLICY => change.clone(),
            (Some(rule), ..) => format!("by the rule {rule}"),
            (_, Some(code), Some(reason)) => format!("{code}: {reason}"),
            (.., Some(reason)) => reason.clone(),
            _ => "the policy allows all that it does not forbid".into(),
        };
        self.request.as_ref().map(|request| format!("{request}: ")).unwrap_or_default() + &why
    }
}

pub(super) fn verdict_word(allowed: bool) -> &'static str {
    if allowed { "allow" } else { "deny" }
}
