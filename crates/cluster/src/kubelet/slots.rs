//! The node's room as the kubelet's devices. Pure.

use std::{collections::BTreeSet, sync::Arc};

use model::{
    capability::admission::{Resources, Room},
    config::Config,
    confinement::Quota,
    owner::Owner,
    sandbox::{Amounts, Record},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slot {
    pub id: String,
    pub is_healthy: bool,
}

/// How many slots there would be with `taken` and this many sandboxes gone from the room.
fn count(config: &Config, room: &Room, taken: Resources, sandboxes: usize) -> usize {
    let (all, settings, defaults) = (room.allocatable, &config.kubernetes, &config.sandbox);
    let by_memory = all.memory_bytes.saturating_sub(taken.memory_bytes)
        / settings.slot_memory.unwrap_or(defaults.default_memory_request);
    let by_storage = all.ephemeral_storage_bytes.saturating_sub(taken.ephemeral_storage_bytes)
        / settings.slot_storage.unwrap_or(defaults.default_ephemeral_storage);
    let most = usize::try_from(by_memory.min(by_storage)).unwrap_or(usize::MAX);
    most.min(room.slots.saturating_sub(sandboxes))
}

/// The scheduler counts the healthy ones, so what other clients' sandboxes take makes some unhealthy: first those
/// that no pod holds.
pub fn offer(
    config: &Config,
    room: &Room,
    records: &[Arc<Record>],
    held: &BTreeSet<String>,
    takes_work: bool,
) -> Vec<Slot> {
    let others: Vec<_> = records
        .iter()
        .filter(|record| !record.released && !record.owner().is_some_and(Owner::is_a_pod))
        .collect();
    let taken = others.iter().map(|record| record.spec.charge).sum();
    let healthy = if takes_work { count(config, room, taken, others.len()) } else { 0 };
    let mut ids: Vec<_> =
        (0..count(config, room, Resources::default(), 0)).map(|n| format!("slot-{n}")).collect();
    ids.sort_by_key(|id| !held.contains(id));
    ids.into_iter().enumerate().map(|(rank, id)| Slot { id, is_healthy: rank < healthy }).collect()
}

pub fn quota(config: &Config, slots: usize) -> Quota {
    let times = |each: Option<u64>| Some(each?.saturating_mul(slots as u64));
    let [memory_bytes, storage_bytes] =
        [config.kubernetes.slot_memory, config.kubernetes.slot_storage].map(times);
    Quota {
        sandboxes: slots,
        limits: Amounts { cpu_milli: None, memory_bytes, storage_bytes },
        snapshot_bytes: storage_bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcest_resource_sets_the_number_of_slots() {
        let slots = |settings: &str, taken_mib: u64| {
            let allocatable =
                Resources { cpu_milli: 1, memory_bytes: 4 << 30, ephemeral_storage_bytes: 30 << 30 };
            let room =
                Room { allocatable, committed: allocatable, free_disk_bytes: 0, slots: 20, slots_used: 20 };
            let taken = Resources { memory_bytes: taken_mib << 20, ..Resources::default() };
            count(&Config::parse("config.toml", settings).unwrap(), &room, taken, 0)
        };
        assert_eq!([slots("", 0), slots("", 1), slots("", 5000)], [8, 7, 0]);
        assert_eq!(slots("kubernetes.slot_storage = '10Gi'", 0), 3);
        assert_eq!(slots("kubernetes.slot_memory = '64Mi'", 0), 20);
    }
}
