//! Comparing the records with the kernel, and repairing what differs.

mod compare;
mod survey;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use base::{files, text::printable};
pub use compare::{Discrepancy, Problem};
use compare::{Survey, Thing};
use host::mount;
use model::{config::Config, sandbox::Record};

use crate::Machine;

/// What differs must do so in two looks this far apart. Sandboxes come and go meanwhile, and the
/// kernel frees loop devices and links a moment after their last use.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// With the outcome of its repair, if that was tried.
pub type Finding = (Discrepancy, Option<Result<()>>);

/// Removes from the host all that an agent with these settings has left, which takes its records.
pub type TearDown = fn(Config) -> Result<usize>;

impl Machine {
    pub fn check(
        &self,
        records: impl Fn() -> Vec<Arc<Record>>,
        repair: Option<TearDown>,
    ) -> Result<Vec<Finding>> {
        let look = || Survey::take(self, &records).map(Survey::discrepancies);
        let first = look()?;
        if first.is_empty() {
            return Ok(Vec::new());
        }
        std::thread::sleep(SECOND_LOOK);
        let lasting = look()?.into_iter().filter(|one| first.contains(one));
        let records = records();
        Ok(lasting
            .map(|one| (one.clone(), repair.map(|tear_down| self.repair_and_log(&one, &records, tear_down))))
            .collect())
    }

    fn repair_and_log(
        &self,
        discrepancy: &Discrepancy,
        records: &[Arc<Record>],
        tear_down: TearDown,
    ) -> Result<()> {
        let Discrepancy { thing, problem, sandbox } = discrepancy;
        let problem_name = <&str>::from(problem).to_lowercase();
        let what = printable(&format!("{problem_name} {} {}", thing.kind(), thing.name()));
        let repaired = if *problem == Problem::Stray {
            self.remove(thing, records, tear_down)
        } else {
            self.restore(thing, sandbox.as_deref())
        };
        repaired.inspect(|()| tracing::warn!(sandbox, "repaired: {what}")).inspect_err(|error| {
            tracing::error!(sandbox, "cannot repair {what}: {}", printable(&format!("{error:#}")))
        })
    }

    fn remove(&self, stray: &Thing, records: &[Arc<Record>], tear_down: TearDown) -> Result<()> {
        match stray {
            Thing::Processes(id) => self.shim(id).kill_strays(),
            Thing::Remains(id) => records
                .iter()
                .filter(|record| record.id == *id && !record.released)
                .try_for_each(|record| self.release(record)),
            Thing::Cgroup(group) => group.remove(),
            Thing::Link(name) => self.network.remove_link(name),
            Thing::Address(_) | Thing::Chain(_) | Thing::Shared(..) => self.network.build(),
            Thing::Mount(point) => mount::unmount(point),
            Thing::LoopDevice(file) => mount::free_loop_devices(file),
            Thing::Directory(dir) => remove_unless_mounted_in(dir),
            Thing::Probe(dir) => {
                tear_down(self.config.for_probe(dir.clone())).and_then(|_| remove_unless_mounted_in(dir))
            }
        }
    }

    fn restore(&self, thing: &Thing, sandbox: Option<&str>) -> Result<()> {
        let for_good = || {
            format!(
                "a running sandbox cannot be given another; `holdfast stop {}` ends it",
                sandbox.unwrap_or_default()
            )
        };
        match thing {
            Thing::Chain(_) | Thing::Shared(..) => self.network.build(),
            Thing::Link(_) | Thing::Address(_) => {
                let port = self.network.ports().into_iter().find(|port| port.sandbox.as_deref() == sandbox);
                port.map_or(Ok(()), |port| self.network.plug_again(&port)).with_context(for_good)
            }
            _ => bail!(for_good()),
        }
    }
}

fn remove_unless_mounted_in(dir: &std::path::Path) -> Result<()> {
    ensure!(
        mount::points_below(dir)?.is_empty(),
        "something that is not the agent's is mounted in it; unmount that"
    );
    files::remove(dir)
}
