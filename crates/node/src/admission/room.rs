//! What the node has left to give, and whether a request fits into that. Pure.

use std::sync::Arc;

use base::Fault;
use model::{
    capability::admission::{self, Refusal, Resources, Room},
    config::Config,
    image::Format,
    network,
    sandbox::{Phase, Record, Spec},
};
use runtime::Budget;

use crate::facilities::Facts;

/// Three for the probes' namespaces and one for a self-test.
const OWN_ADDRESSES: usize = 4;

/// With `charged` taken out, but for those that `gives_way` says will go.
pub fn room(
    config: &Config,
    budget: &Budget,
    charged: &[Arc<Record>],
    gives_way: impl Fn(&Record) -> bool,
) -> Room {
    let (ended, charged): (Vec<&Record>, Vec<&Record>) =
        charged.iter().map(Arc::as_ref).partition(|record| record.released);
    let (going, held): (Vec<&Record>, Vec<&Record>) =
        charged.into_iter().partition(|record| gives_way(record));
    let kept_files =
        ended.iter().map(|record| Resources { cpu_milli: 0, memory_bytes: 0, ..record.spec.charge });
    let roots = |records: &[&Record], is_starting: bool| -> u64 {
        records
            .iter()
            .filter(|record| (record.phase == Phase::Starting) == is_starting)
            .filter_map(|record| record.spec.storage_limit)
            .sum()
    };
    // Output is kept on the same disk, and each of these, and the next, may yet write all of its share.
    let output = config
        .sandbox
        .max_output
        .saturating_add(egressd::log::MAX_BYTES)
        .saturating_mul(held.len() as u64 + 1);
    Room {
        allocatable: budget.allocatable,
        committed: held.iter().map(|record| record.spec.charge).chain(kept_files).sum(),
        // A sandbox that is starting may not have taken its share of the disk yet.
        free_disk_bytes: (budget.free_disk_bytes + roots(&going, false))
            .saturating_sub(roots(&held, true))
            .saturating_sub(output),
        slots: config.capacity.max_sandboxes.min(network::capacity(&config.network) as usize - OWN_ADDRESSES),
        slots_used: held.len(),
    }
}

#[derive(Debug)]
pub struct Shortfall {
    pub refusal: Refusal,
    /// Free disk is all that it lacks, so removing unused images may help.
    pub is_only_disk: bool,
}

impl From<Refusal> for Shortfall {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, is_only_disk: false }
    }
}

pub fn judge(spec: &Spec, format: Option<Format>, facts: &Facts, room: &Room) -> Result<(), Shortfall> {
    facts.obstacle.clone().map_or(Ok(()), Err)?;
    let admit = |room: &Room| admission::admit(&spec.needs(format), spec.charge, &facts.snapshot, room);
    admit(room).map_err(|refusal| Shortfall {
        refusal,
        is_only_disk: admit(&Room { free_disk_bytes: u64::MAX, ..*room }).is_ok(),
    })?;
    if spec.request.setup.allow_new_privileges && !facts.knows_suid {
        let fault = Fault::new(
            "this runsc ignores set-id bits",
            "install a current gVisor, whose runsc has --allow-suid",
        );
        return Err(
            Refusal::lacking("support for set-id programs".into(), "--allow-new-privileges", &fault).into()
        );
    }
    for (name, wanted_for) in spec.controllers() {
        if let Some((_, fault)) = facts.missing_controllers.iter().find(|(missing, _)| *missing == name) {
            return Err(
                Refusal::lacking(format!("the cgroup v2 {name} controller"), wanted_for, fault).into()
            );
        }
    }
    Ok(())
}
