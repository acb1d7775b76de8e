//! Making the host agree with the records: beside a running agent, or by leaving nothing at all.

use std::sync::Arc;

use anyhow::{Result, bail};
use host::{cgroup::Tree, clock, layout::Layout};
use model::{
    config::Config,
    sandbox::{Phase, Record},
};
use runtime::{Machine, check::Finding, shim::Presence};

use crate::{
    Registry, Sandbox,
    archive::Archive,
    lifecycle::{Event, Progress},
    sandbox::Command,
};

/// Kills every sandbox, and removes all but the records, the output and the images. Returns how
/// many were running.
pub fn teardown(config: Config) -> Result<usize> {
    let (layout, _lock) = Layout::claim(&config.state_dir)?;
    let archive = Archive::open(&layout)?;
    let mut records = archive.recover();
    let machine = Machine::new(Arc::new(config), layout, archive.store.clone(), Vec::new());
    let (mut killed, mut first_failure) = (0, Ok(()));
    for record in records.iter_mut().filter(|record| !record.released) {
        if record.ending().is_none() {
            let is_running = !matches!(machine.shim(&record.id).contact(), Presence::Gone);
            killed += usize::from(is_running && record.is_listed());
            record.stop_requested |= is_running;
            record.phase = Phase::Stopped(machine.end(record, None, is_running)?);
        }
        let released = machine.release(record);
        *record = Record {
            released: released.is_ok(),
            version: record.version + 1,
            updated_ms: clock::unix_millis(),
            ..record.clone()
        };
        first_failure = first_failure.and(released).and(archive.put(record));
    }
    let repairs = machine.check(|| records.iter().cloned().map(Arc::new).collect(), Some(teardown))?;
    let steps = [
        first_failure,
        repairs.into_iter().filter_map(|(_, outcome)| outcome).collect(),
        machine.dismantle(),
        // Where an agent with no setting for it has its groups.
        Tree::locate(None, &machine.layout.instance).map_or(Ok(()), |tree| tree.remove()),
        machine.layout.clear_scratch(),
    ];
    steps.into_iter().collect::<Result<()>>().map(|()| killed)
}

/// With one that is being cleaned up marked as one that was asked to stop, and has not ended yet.
fn record_for_check(sandbox: &Sandbox) -> Arc<Record> {
    let mut record = sandbox.record();
    if *sandbox.progress.borrow() != Progress::Running && *sandbox.progress.borrow() != Progress::Pooled {
        Arc::make_mut(&mut record).stop_requested = true;
    }
    if sandbox.is_releasing() {
        Arc::make_mut(&mut record).phase = Phase::Active;
    }
    record
}

/// Compares the records with the kernel. Blocks.
pub fn check(
    machine: &Machine,
    archive: &Archive,
    registry: &Registry,
    repair: bool,
) -> Result<Vec<Finding>> {
    // All that cannot be listed would look missing.
    host::shortage::check()?;
    if let Some(fault) = archive.store.fault().filter(|_| repair) {
        bail!("nothing is repaired while the records may be incomplete: {fault}. To mend: {}", fault.mend);
    }
    let records = || registry.all().iter().map(|sandbox| record_for_check(sandbox)).collect();
    let found = machine.check(records, repair.then_some(teardown))?;
    // Their own drivers then find the work done, and record it.
    for stuck in registry.all().iter().filter(|sandbox| repair && sandbox.stuck().is_some()) {
        stuck.commands.try_send(Command::Tell(Event::RetryRelease)).ok();
    }
    let repaired = found.iter().filter(|(_, outcome)| matches!(outcome, Some(Ok(()))));
    registry.counters.repairs.inc_by(repaired.count() as u64);
    Ok(found)
}
