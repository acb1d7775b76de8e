//! The body of a report.

use anyhow::Result;

use crate::{
    capability::admission::Resources,
    host::facts,
    node::Node,
    sandbox::Phase,
    wire::{
        self,
        pb::{common::ResourceQuantity, node as pb},
        signed,
    },
};

fn quantity(resources: Resources) -> ResourceQuantity {
    ResourceQuantity {
        cpu_milli: signed(resources.cpu_milli),
        memory_bytes: signed(resources.memory_bytes),
        ephemeral_storage_bytes: signed(resources.ephemeral_storage_bytes),
    }
}

pub fn summary(node: &Node, instance: &str, sequence: i64) -> Result<pb::NodeSummary> {
    let (budget, room, records) =
        (node.sandboxes.machine.budget()?, node.sandboxes.room()?, node.sandboxes.records());
    let ids = |wanted: fn(&Phase) -> bool| {
        records
            .iter()
            .filter(|record| wanted(&record.phase))
            .map(|record| record.id.clone())
            .collect::<Vec<_>>()
    };
    let (running, active) =
        (ids(|phase| *phase == Phase::Active), ids(|phase| !matches!(phase, Phase::Stopped(_))));
    let count = |number: usize| i32::try_from(number).unwrap_or(i32::MAX);
    let slots = pb::PoolState {
        using: count(room.slots_used),
        idle: count(room.slots.saturating_sub(room.slots_used)),
        capacity: count(room.slots),
        unavailable: 0,
    };
    // Last, so that it is as fresh as can be when it leaves.
    let snapshot = node.book.snapshot();
    let agent = pb::AxnodedSummary {
        state: if snapshot.ready { pb::ComponentState::Ready } else { pb::ComponentState::Warming }.into(),
        ready: snapshot.ready,
        running_containers: count(running.len()),
        running_allocation_ids: running,
        active_allocation_ids: active,
    };
    let memory = pb::NodeMemoryBudget {
        source_allocatable_bytes: signed(budget.capacity.memory_bytes),
        delegated_root_limit_bytes: budget.inherited_memory_limit.map_or(0, signed),
        delegated_root_limit_finite: budget.inherited_memory_limit.is_some(),
        system_reserve_bytes: signed(budget.memory_reserve),
        capacity_identity: format!("{}:{}", facts::boot_id()?, budget.allocatable.memory_bytes),
        sampled_at: Some(snapshot.collected_at.into()),
        system_reserve_exhausted: budget.memory_capped && budget.allocatable.memory_bytes == 0,
        mode: if budget.memory_capped {
            pb::NodeMemoryBudgetMode::CgroupV2
        } else {
            pb::NodeMemoryBudgetMode::DisabledDev
        }
        .into(),
    };
    Ok(pb::NodeSummary {
        node_instance_id: instance.into(),
        sequence,
        collected_at: Some(snapshot.collected_at.into()),
        pools: Some(pb::PoolsSummary { runtime_slots: Some(slots) }),
        components: Some(pb::ComponentsSummary { axnoded: Some(agent) }),
        node_state: if node.sandboxes.is_draining() { pb::NodeState::Draining } else { pb::NodeState::Ready }
            .into(),
        labels: node.config.labels.clone(),
        capability_snapshot: Some(wire::capability::snapshot(&snapshot)),
        capacity: Some(quantity(budget.capacity)),
        allocatable: Some(quantity(budget.allocatable)),
        memory_budget: Some(memory),
    })
}
