//! What the Node is to say, and the patch that makes it so. Pure.
//!
//! The names of the labels and the conditions are a promise, and docs/kubernetes.md lists them.

use k8s_openapi::api::core::v1::Node;
use model::{
    capability::{Key, Platform, Snapshot, State},
    config::Config,
};
use serde_json::{Value, json};

/// Those that a workload can ask for. The others are their evidence.
const CAPABILITIES: [(&str, Platform); 6] = [
    ("network", Platform::NetworkBridge),
    ("memory-limit", Platform::MemoryLimit),
    ("storage-limit", Platform::StorageLimit),
    ("dns-policy", Platform::DnsPolicy),
    ("strict-egress", Platform::StrictEgress),
    ("erofs", Platform::ErofsLower),
];
const NESTED_VIRTUALIZATION: &str = "nested-virtualization";
const READY: &str = "ready";
const CONDITION_PREFIX: &str = "HoldfastSandbox";

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Truth {
    True,
    False,
    Unknown,
}

/// One label with its condition.
#[derive(Debug, Clone)]
pub struct Condition {
    name: &'static str,
    pub truth: Truth,
    pub reason: String,
    pub message: String,
}

fn camel_case(words: &str) -> String {
    let capitalize = |word: &str| {
        let (first, rest) = word.split_at_checked(1).unwrap_or_default();
        first.to_uppercase() + &rest.to_lowercase()
    };
    words.split(['-', '_']).map(capitalize).collect()
}

fn label_prefix(domain: &str) -> String {
    format!("sandbox.{domain}/")
}

impl Condition {
    fn new(name: &'static str, truth: Truth, reason: &str, message: &str) -> Self {
        Self { name, truth, reason: camel_case(reason), message: message.into() }
    }

    pub fn condition_type(&self) -> String {
        format!("{CONDITION_PREFIX}{}", camel_case(self.name))
    }

    fn label(&self, domain: &str) -> String {
        label_prefix(domain) + self.name
    }

    /// A message may hold a measurement, and is no reason to write.
    pub fn says_the_same(&self, other: &Self) -> bool {
        (self.truth, &self.reason) == (other.truth, &other.reason)
    }
}

fn all_unknown(reason: &str, message: &str) -> Vec<Condition> {
    let names = CAPABILITIES.map(|(name, _)| name).into_iter().chain([NESTED_VIRTUALIZATION, READY]);
    names.map(|name| Condition::new(name, Truth::Unknown, reason, message)).collect()
}

pub fn while_warming_up() -> Vec<Condition> {
    all_unknown("WARMING_UP", "holdfast is still testing this machine")
}

pub fn once_stopped() -> Vec<Condition> {
    all_unknown("AGENT_STOPPED", "holdfast's agent is not running on this machine")
}

/// Always the same claims, in the same order.
pub fn of(snapshot: &Snapshot, config: &Config, is_draining: bool) -> Vec<Condition> {
    if !snapshot.ready {
        return while_warming_up();
    }
    let nested = (NESTED_VIRTUALIZATION, Key::Extension(config.nested_virtualization.clone()));
    let keys = CAPABILITIES.map(|(name, platform)| (name, platform.into())).into_iter().chain([nested]);
    let claim = |(name, key): (&'static str, Key)| match snapshot.get(key) {
        Some(found) => {
            let truth = match found.reason.state() {
                State::Available => Truth::True,
                State::Degraded | State::Unavailable => Truth::False,
                State::Unknown => Truth::Unknown,
            };
            Condition::new(name, truth, found.reason.into(), &found.explanation())
        }
        None => Condition::new(name, Truth::Unknown, "NOT_PROBED", "it has not been tested"),
    };
    let missing = config.required_capabilities.iter().filter(|key| !snapshot.has((*key).clone()));
    let missing = missing.map(Key::to_string).collect::<Vec<_>>().join(", ");
    let ready = if !missing.is_empty() {
        Condition::new(READY, Truth::False, "CAPABILITIES_MISSING", &format!("missing: {missing}"))
    } else if is_draining {
        Condition::new(READY, Truth::False, "DRAINING", "it takes no new sandboxes until `holdfast resume`")
    } else {
        Condition::new(READY, Truth::True, "AVAILABLE", "every required capability is proven")
    };
    keys.map(claim).chain([ready]).collect()
}

pub fn labels(claims: &[Condition], domain: &str) -> Vec<String> {
    claims.iter().filter(|claim| claim.truth == Truth::True).map(|claim| claim.label(domain)).collect()
}

/// The time of the last transition, if the Node has this condition with the same status.
fn standing_since(node: &Node, claim: &Condition) -> Option<Value> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    let own = conditions.iter().find(|condition| condition.type_ == claim.condition_type())?;
    (own.status == claim.truth.to_string()).then(|| json!(own.last_transition_time))
}

/// The claims that the Node does not make yet.
pub fn news_to(node: &Node, claims: &[Condition]) -> Vec<Condition> {
    claims.iter().filter(|claim| standing_since(node, claim).is_none()).cloned().collect()
}

/// A strategic merge patch for the status subresource, which takes labels too, so that they and the
/// conditions change together. It names every label, to remove one that someone else has set.
pub fn patch(node: &Node, claims: &[Condition], domain: &str, now: &str) -> Value {
    let label =
        |claim: &Condition| (claim.label(domain), json!((claim.truth == Truth::True).then_some("true")));
    let condition = |claim: &Condition| {
        json!({
            "type": claim.condition_type(),
            "status": claim.truth.to_string(),
            "reason": claim.reason,
            "message": claim.message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": standing_since(node, claim).unwrap_or_else(|| now.into()),
        })
    };
    json!({
        "metadata": {"labels": claims.iter().map(label).collect::<serde_json::Map<_, _>>()},
        "status": {"conditions": claims.iter().map(condition).collect::<Vec<_>>()},
    })
}

/// The patch that leaves no trace of holdfast, or `None` if there is none. It goes by the prefixes,
/// since another release may have written names that this one does not know.
pub fn erasure(node: &Node, domain: &str) -> Option<Value> {
    let names = node.metadata.labels.iter().flatten().map(|(name, _)| name);
    let own = names.filter(|name| name.starts_with(&label_prefix(domain)));
    let labels: serde_json::Map<_, _> = own.map(|name| (name.clone(), Value::Null)).collect();
    let all = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let own = all.filter(|condition| condition.type_.starts_with(CONDITION_PREFIX));
    let conditions: Vec<_> = own.map(|one| json!({"type": one.type_, "$patch": "delete"})).collect();
    (!labels.is_empty() || !conditions.is_empty())
        .then(|| json!({"metadata": {"labels": labels}, "status": {"conditions": conditions}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_erasure_names_only_what_is_holdfasts() {
        let node = |label: &str, condition: &str| {
            let conditions =
                [json!({"type": "Ready", "status": "True"}), json!({"type": condition, "status": "True"})];
            let metadata = json!({"labels": {"zone": "a", label: "true"}});
            serde_json::from_value(json!({"metadata": metadata, "status": {"conditions": conditions}}))
                .unwrap()
        };
        let expected = json!({
            "metadata": {"labels": {"sandbox.a.test/newer": null}},
            "status": {"conditions": [{"type": "HoldfastSandboxNewer", "$patch": "delete"}]},
        });
        assert_eq!(erasure(&node("sandbox.a.test/newer", "HoldfastSandboxNewer"), "a.test"), Some(expected));
        assert_eq!(erasure(&node("sandbox.b.test/ready", "DiskPressure"), "a.test"), None);
    }

    #[test]
    fn the_manual_lists_every_label_and_condition() {
        for claim in once_stopped() {
            let row = format!("| `{}` | `{}` |", claim.label("holdfast.example"), claim.condition_type());
            assert!(include_str!("../../../../docs/kubernetes.md").contains(&row), "{row}");
        }
    }
}
