//! Reading a sandbox's limits back from the kernel. All of this blocks.

use anyhow::{Context, Result, ensure};
use host::{network::FOREIGN_CHANGE, process, shortage};
use model::{
    capability::{Platform, audit_schedule::Doubt},
    sandbox::{Processes, Record},
};

use crate::{
    Machine,
    machine::{group_of, limits},
    root::Root,
};

/// A value that reads wrong proves a loss. One that cannot be read proves nothing.
fn doubt(capability: Platform) -> impl Fn(anyhow::Error) -> Doubt {
    move |error| {
        let is_unread = error.chain().any(|cause| {
            cause.is::<std::io::Error>() || cause.is::<rustix::io::Errno>() || cause.is::<procfs::ProcError>()
        });
        if is_unread { unproven(capability, &error) } else { Doubt::Lost(capability, format!("{error:#}")) }
    }
}

impl Machine {
    /// Before a workload is started. `was_pooled` has its rules checked too, since nothing has watched over them.
    pub fn verify(&self, record: &Record, processes: Processes, was_pooled: bool) -> Result<()> {
        if let Some(port) = record.port.as_ref().filter(|_| was_pooled) {
            ensure!(self.network.vouches_for(port)? == Some(true), FOREIGN_CHANGE);
        }
        record
            .spec
            .storage_limit
            .map(|limit| Root::within(&self.shim(&record.id).0).verify(limit))
            .transpose()?;
        if !record.spec.relies_on_cgroup() {
            return Ok(());
        }
        let descendants = process::descendants(processes.shim);
        ensure!(descendants.contains(&processes.gvisor), "gVisor's process is not the shim's child");
        verify_group(record, &descendants)
    }

    /// While it runs. `announce` is told what is about to be checked.
    pub fn audit(
        &self,
        record: &Record,
        shim_pid: Option<i32>,
        announce: impl Fn(Platform),
    ) -> Result<(), Doubt> {
        announce(Platform::StorageLimit);
        let storage = record.spec.storage_limit.map_or(Ok(()), |limit| {
            let root = Root::within(&self.shim(&record.id).0);
            root.keep_reserved(|| self.budget().map_or(0, |budget| budget.free_disk_bytes)).ok();
            self.storage(record);
            root.verify(limit).map_err(doubt(Platform::StorageLimit))
        });
        // The catalogue has no key for CPU and pids limits, which stand and fall with the same group.
        announce(Platform::MemoryLimit);
        let group = record
            .spec
            .relies_on_cgroup()
            .then(|| verify_group(record, &shim_pid.map(process::descendants).unwrap_or_default()));
        let mut doubts: Vec<Doubt> = storage
            .err()
            .into_iter()
            .chain(group.and_then(Result::err).map(doubt(Platform::MemoryLimit)))
            .collect();
        if let Some((capability, port)) =
            record.egress_capability().zip(record.port.as_ref()).filter(|_| !doubts.iter().any(is_proven))
        {
            announce(capability);
            let unproven = |error: anyhow::Error| unproven(capability, &error);
            doubts.extend(match self.network.vouches_for(port) {
                Ok(Some(true)) => {
                    self.egressd.keep_alive().context("egressd cannot be started").err().map(unproven)
                }
                Ok(Some(false)) => Some(Doubt::Lost(capability, FOREIGN_CHANGE.into())),
                // The agent has just started, and is loading every rule afresh.
                Ok(None) => None,
                Err(error) => Some(unproven(error)),
            });
        }
        doubts.into_iter().min_by_key(|doubt| !is_proven(doubt)).map_or(Ok(()), Err)
    }
}

fn verify_group(record: &Record, processes: &[i32]) -> Result<()> {
    let group = group_of(record).context("it has no cgroup")?;
    group.verify(limits(record, &group))?;
    processes.iter().try_for_each(|pid| group.verify_member(*pid))
}

fn unproven(capability: Platform, error: &anyhow::Error) -> Doubt {
    if shortage::may_explain(error) {
        Doubt::Unable
    } else {
        Doubt::Unproven(capability, format!("{error:#}"))
    }
}

fn is_proven(doubt: &Doubt) -> bool {
    matches!(doubt, Doubt::Lost(..))
}
