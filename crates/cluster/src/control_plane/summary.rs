//! The body of a report.

use std::sync::Arc;

use anyhow::Result;
use host::{disk, facts};
use model::{
    capability::admission::{Resources, Room},
    config::Config,
    sandbox::{Phase, Record},
};
use node::Node;
use runtime::Budget;
use wire::{
    pb::{common::ResourceQuantity, node as pb},
    signed,
};

fn count(number: usize) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

fn quantity(resources: Resources) -> ResourceQuantity {
    ResourceQuantity {
        cpu_milli: signed(resources.cpu_milli),
        memory_bytes: signed(resources.memory_bytes),
        ephemeral_storage_bytes: signed(resources.ephemeral_storage_bytes),
    }
}

pub fn report(node: &Node, instance: String, sequence: i64) -> Result<pb::ReportNodeRequest> {
    Ok(pb::ReportNodeRequest {
        node_id: node.config.node_id.clone(),
        node_target: super::target(&node.config).unwrap_or_default(),
        summary: Some(summary(node, instance, sequence)?),
    })
}

fn summary(node: &Node, instance: String, sequence: i64) -> Result<pb::NodeSummary> {
    // Before the records, so that one that is admitted meanwhile is in one list or the other.
    let mut active = node.sandboxes.awaited_allocations();
    let (budget, room, records) = (node.machine.budget()?, node.room()?, node.sandboxes.records());
    let ids = |wanted: fn(&Phase) -> bool| {
        records
            .iter()
            .filter(move |record| wanted(&record.phase))
            .map(|record| record.allocation_id().to_owned())
    };
    let running: Vec<_> = ids(|phase| *phase == Phase::Active).collect();
    active.extend(ids(|phase| !matches!(phase, Phase::Stopped(_))));
    active.sort();
    active.dedup();
    let diagnostics = pb::NodeDiagnostics {
        memory: Some(memory_diagnostics(node, &room, &records)),
        storage: vec![storage(node, &budget, &room, &records)],
    };
    // Not the warm pool's, or the control plane would hold back the work that it gives way to.
    let using = records.iter().filter(|record| !record.released).count();
    let slots = pb::PoolState {
        using: count(using),
        idle: count(room.slots.saturating_sub(using)),
        capacity: count(room.slots),
        unavailable: 0,
    };
    // Last, so that it is as fresh as can be when it leaves.
    let snapshot = node.ledger.snapshot();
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
        node_instance_id: instance,
        sequence,
        collected_at: Some(snapshot.collected_at.into()),
        pools: Some(pb::PoolsSummary { runtime_slots: Some(slots) }),
        components: Some(pb::ComponentsSummary { axnoded: Some(agent) }),
        node_state: if node.admission.is_draining() { pb::NodeState::Draining } else { pb::NodeState::Ready }
            .into(),
        labels: node.labels(),
        capability_snapshot: Some(wire::capability::snapshot(&snapshot)),
        capacity: Some(quantity(budget.capacity)),
        allocatable: Some(quantity(budget.allocatable)),
        memory_budget: Some(memory),
        diagnostics: Some(diagnostics),
    })
}

fn memory_diagnostics(node: &Node, room: &Room, records: &[Arc<Record>]) -> pb::NodeMemoryDiagnostics {
    let retiring = || records.iter().filter(|record| record.ending().is_some() && !record.released);
    let ages =
        retiring().filter_map(|record| Some(node.sandboxes.find(None, &record.id).ok()?.since_update()));
    let own = node.machine.cgroups.iter().flat_map(|tree| [tree.system(), tree.self_tests()]);
    pb::NodeMemoryDiagnostics {
        local_commitment_bytes: signed(room.committed.memory_bytes),
        cleanup_debt_bytes: signed(retiring().map(|record| record.spec.charge.memory_bytes).sum()),
        internal_current_bytes: signed(own.filter_map(|group| group.memory_in_use()).sum()),
        retiring_cgroup_count: count(retiring().filter(|record| record.cgroup.is_some()).count()),
        oldest_retiring_age_seconds: signed(ages.max().unwrap_or_default().as_secs()),
    }
}

fn storage(node: &Node, budget: &Budget, room: &Room, records: &[Arc<Record>]) -> pb::NodeStorageSummary {
    let dir = &node.machine.layout.root;
    let roots =
        || records.iter().filter(|record| !record.released).filter_map(|record| record.spec.storage_limit);
    let (measured, allocatable) = (disk::usage(dir).ok(), budget.allocatable.ephemeral_storage_bytes);
    let usage = measured.unwrap_or_default();
    pb::NodeStorageSummary {
        target: "state_dir".into(),
        capacity_bytes: signed(usage.total_bytes),
        used_bytes: signed(usage.used_bytes),
        available_bytes: signed(usage.free_bytes),
        inodes_total: signed(usage.total_inodes),
        inodes_used: signed(usage.total_inodes.saturating_sub(usage.free_inodes)),
        inodes_available: signed(usage.free_inodes),
        collected: measured.is_some(),
        error: node.check_state_dir().err().map(|fault| fault.seen).unwrap_or_default(),
        system_reserve_bytes: signed(budget.capacity.ephemeral_storage_bytes.saturating_sub(allocatable)),
        charged_bytes: signed(room.committed.ephemeral_storage_bytes),
        allocatable_bytes: signed(allocatable),
        active_allocations: count(roots().count()).into(),
        filesystem_type: disk::filesystem_type(dir).unwrap_or_default(),
        mount_identity: disk::mount_identity(dir),
        allocation_used_bytes: signed(roots().sum()),
    }
}

/// Where the control plane is told to call the node.
pub fn target(config: &Config) -> Option<String> {
    config.control_plane.advertise.clone().or(config.control_plane.listen.map(facts::reachable_at))
}
