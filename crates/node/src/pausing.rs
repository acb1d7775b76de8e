//! A user's pause, and the quiet that a checkpoint needs.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base::Lane;
use model::sandbox::Phase;
use runtime::Machine;
use tokio::{sync::OwnedRwLockWriteGuard, time::timeout};

use crate::{Node, Sandbox};

/// Each runs runsc for a moment.
static PAUSES: Lane = Lane::new(8);
/// For the calls that are under way to end by themselves.
const QUIET_TIME: Duration = Duration::from_secs(3);

impl Sandbox {
    pub fn is_paused(&self) -> bool {
        let record = self.record();
        self.paused.load(Ordering::SeqCst) && record.ending().is_none() && !record.stop_requested
    }

    /// It does nothing to one that is so already, and runs to its end even if the caller goes away.
    pub async fn set_paused(self: &Arc<Self>, machine: &Arc<Machine>, paused: bool) -> Result<()> {
        let (sandbox, machine) = (self.clone(), machine.clone());
        tokio::spawn(async move { sandbox.change_pause(machine, paused).await }).await?
    }

    async fn change_pause(&self, machine: Arc<Machine>, paused: bool) -> Result<()> {
        let (_visit, _turn) = (self.visits.begin(), self.holding_still.lock().await);
        let record = self.started().await;
        ensure!(record.phase == Phase::Active, "the sandbox {} has ended", record.id);
        ensure!(!(paused && record.stop_requested), "the sandbox {} is being stopped", record.id);
        if self.paused.swap(paused, Ordering::SeqCst) == paused {
            return Ok(());
        }
        self.standby.close().await;
        let change = move || {
            let changed = machine.hold_still(&record.id).and_then(|pause| pause.leave(paused));
            (changed, machine.shim(&record.id).is_paused_by_a_user())
        };
        let (changed, is_paused) = PAUSES.run(change).await;
        self.paused.store(is_paused, Ordering::SeqCst);
        changed
    }

    /// The helper holds no session's sockets while the guard lives, and new sessions wait.
    pub(crate) async fn quiet(&self) -> Result<OwnedRwLockWriteGuard<()>> {
        let guard = timeout(QUIET_TIME, self.gate.clone().write_owned()).await.ok().context(
            "a command, a file call, a forwarded connection, a tunnel or an attached input is under way in it, and gVisor cannot save a connection to a client; \
             wait for its end, and start what is to stay with `exec -d`",
        )?;
        self.standby.close().await;
        Ok(guard)
    }
}

/// Lets those go on whose pause was cut off by the death of the process that held them.
pub(crate) async fn free_the_forgotten(node: Arc<Node>) -> Result<()> {
    let (machine, records) = (node.machine.clone(), node.sandboxes.records());
    let free = move || {
        let running = records.iter().filter(|record| record.phase == Phase::Active);
        let left = running.filter(|record| machine.shim(&record.id).is_left_still());
        left.map(|record| machine.hold_still(&record.id)?.end()).fold(Ok(()), Result::and)
    };
    PAUSES.run(free).await
}
