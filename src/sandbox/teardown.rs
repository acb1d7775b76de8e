//! Leaving nothing on the host, with no agent running.

use std::sync::Arc;

use anyhow::Result;

use super::{Machine, Phase, Record, archive::Archive};
use crate::{
    config::Config,
    host::{cgroup::Tree, clock, layout::Layout},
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
            let is_running = machine.shim(&record.id).watch().is_ok();
            killed += usize::from(is_running && record.is_listed());
            record.stop_requested |= is_running;
            record.phase = Phase::Stopped(machine.end(record, None));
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
    let repairs = machine.check(|| records.iter().cloned().map(Arc::new).collect(), true)?;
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
