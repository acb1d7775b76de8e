//! Snapshots on the wire.

use base::text::{clip, printable};
use model::{
    capability::{
        Evidence, Extension, Key, Observation, Platform, Provider, Reason, Snapshot, audit_schedule::Trouble,
    },
    sandbox::Record,
};

use crate::pb::{
    capability as pb,
    capability::{capability_evidence::Identity, capability_key::Kind},
};

pub const SNAPSHOT_TYPE: &str = "axern.control.capability.v1.CapabilitySnapshot";

pub fn snapshot(snapshot: &Snapshot) -> pb::CapabilitySnapshot {
    pb::CapabilitySnapshot {
        collected_at: Some(snapshot.collected_at.into()),
        observations: snapshot.observations.iter().map(observation).collect(),
    }
}

/// The extension `rootfs-snapshot` once more, as the platform capability that only dialect C knows.
pub fn rootfs_snapshot(extension: &Observation) -> pb::CapabilityObservation {
    let kind = Some(Kind::Platform(pb::PlatformCapability::RootfsSnapshot.into()));
    pb::CapabilityObservation {
        key: Some(pb::CapabilityKey { kind }),
        provider: Provider::Derived as i32,
        ..observation(extension)
    }
}

fn key(key: &Key) -> pb::CapabilityKey {
    let kind = match key {
        Key::Platform(platform) => Kind::Platform(*platform as i32),
        Key::Extension(own) => Kind::Extension(extension(own)),
    };
    pb::CapabilityKey { kind: Some(kind) }
}

fn observation(observation: &Observation) -> pb::CapabilityObservation {
    pb::CapabilityObservation {
        key: Some(key(&observation.key)),
        state: observation.reason.state() as i32,
        provider: observation.key.provider() as i32,
        observed_at: Some(observation.observed_at.into()),
        valid_until: observation.valid_until.map(Into::into),
        evidence: observation.evidence.clone().map(evidence),
        reason_code: observation.reason as i32,
        reason: observation.explanation(),
    }
}

/// What the sandbox needed to be admitted, and what becomes of it if each is lost.
pub fn requirements(record: &Record) -> Vec<pb::CapabilityRequirement> {
    use pb::CapabilityLossPolicy as Policy;
    let requirement = |(needed, _): (Key, _)| {
        let policy = match &needed {
            Key::Platform(Platform::NetworkBridge) => Policy::Degrade,
            Key::Platform(platform) if platform.has_a_condition() => Policy::FailStop,
            _ => Policy::AdmissionOnly,
        };
        pb::CapabilityRequirement { key: Some(key(&needed)), loss_policy: policy.into() }
    };
    record.spec.needs(record.image().map(|image| image.format)).into_iter().map(requirement).collect()
}

/// One for each capability whose loss would matter to the sandbox.
pub fn conditions(record: &Record) -> pb::CapabilityConditionSet {
    let told_ms = record.allocation().map_or(0, |allocation| allocation.outbox.told_ms);
    conditions_as_of(record, &record.troubles, record.updated_ms.max(told_ms))
}

pub fn conditions_as_of(record: &Record, troubles: &[Trouble], at_ms: u64) -> pb::CapabilityConditionSet {
    use pb::CapabilityConditionState as State;
    // A control plane knows only the policy that it gave.
    let mut spec = record.spec.clone();
    let first_policy = record.allocation().and_then(|allocation| allocation.first_policy.clone());
    let of_its_link = record
        .egress_capability()
        .filter(|_| first_policy.is_none())
        .map(|own| [own, Platform::NetworkBridge]);
    spec.request.policy = first_policy.unwrap_or(spec.request.policy);
    let needed = spec.needs(None).into_iter().filter_map(|(key, _)| match key {
        Key::Platform(platform) => Some(platform).filter(|platform| platform.has_a_condition()),
        Key::Extension(_) => None,
    });
    let all: std::collections::BTreeSet<_> = needed
        .chain(of_its_link.into_iter().flatten())
        .chain(troubles.iter().map(|trouble| trouble.capability))
        .collect();
    let conditions = all.into_iter().map(|platform| {
        let trouble = troubles.iter().find(|trouble| trouble.capability == platform);
        let reason = trouble.map_or(Reason::Available, |trouble| trouble.reason);
        let state = match reason {
            Reason::Available => State::Healthy,
            Reason::EnforcementLost => State::Failed,
            Reason::ProbeError => State::Unknown,
            _ => State::Degraded,
        };
        pb::CapabilityCondition {
            key: Some(key(&platform.into())),
            state: state.into(),
            reason_code: reason as i32,
            message: trouble.map(|trouble| clip(&printable(&trouble.seen), 1024)).unwrap_or_default(),
        }
    });
    pb::CapabilityConditionSet {
        observed_at: Some(crate::timestamp(at_ms)),
        conditions: conditions.collect(),
    }
}

pub fn extension(extension: &Extension) -> pb::ExtensionCapability {
    pb::ExtensionCapability { name: extension.name().into(), value: extension.value().into() }
}

fn evidence(evidence: Evidence) -> pb::CapabilityEvidence {
    let identity = match evidence {
        Evidence::Boot { boot_id } => Identity::Boot(pb::BootEvidenceIdentity { boot_id }),
        Evidence::Mount { boot_id, mount } => {
            Identity::Mount(pb::MountEvidenceIdentity { boot_id, mount_identity: mount })
        }
        Evidence::Runtime { boot_id, runtime } => Identity::Runtime(pb::RuntimeEvidenceIdentity {
            boot_id,
            runtime_binary_digest: runtime.binary_digest,
            runtime_config_digest: runtime.config_digest,
        }),
    };
    pb::CapabilityEvidence { identity: Some(identity) }
}

/// The short names of an observation's state and reason code, such as `AVAILABLE`.
pub fn names(observation: &Observation) -> (&'static str, &'static str) {
    let state = pb::CapabilityState::try_from(observation.reason.state() as i32).unwrap_or_default();
    let reason = pb::CapabilityReasonCode::try_from(observation.reason as i32).unwrap_or_default();
    (
        state.as_str_name().trim_start_matches("CAPABILITY_STATE_"),
        reason.as_str_name().trim_start_matches("CAPABILITY_REASON_CODE_"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::capability::Platform;

    #[test]
    fn the_catalogue_has_the_wires_names_and_numbers() {
        for platform in Platform::ALL {
            let name = pb::PlatformCapability::try_from(platform as i32).unwrap().as_str_name();
            assert_eq!(name, format!("PLATFORM_CAPABILITY_{}", platform.name()));
        }
    }
}
