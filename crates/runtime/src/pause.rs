//! Holding a sandbox still. A small process does it for the agent, and lets the sandbox go on when the agent
//! closes their connection or dies, unless a user has asked for the pause to last.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base::{files, text::one_line};
use host::{
    cgroup::{Group, Tree},
    process, tool,
};

use crate::{Machine, capture::CHECKPOINT_TIME, shim::Shim};

/// The role of that process.
pub const ROLE: &str = "hold-still";
/// The agent waits no longer, but the process still finishes its step, and then lets the sandbox go on.
const ANSWER_TIME: Duration = Duration::from_secs(80);
/// gVisor resumes only after a save that has begun, even one whose client is gone.
const STEP_TIME: Duration = CHECKPOINT_TIME.saturating_mul(2);
const MAX_ANSWER_BYTES: u64 = 4096;

impl Shim {
    /// Exists from before gVisor is paused until after it has gone on.
    fn still_marker(&self) -> PathBuf {
        self.0.join("still")
    }

    /// Exists between a user's `pause` and `unpause`.
    fn user_marker(&self) -> PathBuf {
        self.0.join("paused")
    }

    fn pause_lock(&self) -> io::Result<File> {
        File::open(self.runsc_dir())
    }

    pub fn is_paused_by_a_user(&self) -> bool {
        self.user_marker().exists()
    }

    /// Whether the process that held it still was killed before it could let it go on.
    pub fn is_left_still(&self) -> bool {
        self.still_marker().exists()
            && !self.is_paused_by_a_user()
            && self.pause_lock().is_ok_and(|lock| lock.try_lock().is_ok())
    }
}

/// The sandbox is still while this lives. Dropping it blocks until the sandbox goes on.
pub struct Pause {
    shim: Shim,
    holder: Option<UnixStream>,
}

impl Machine {
    pub fn hold_still(&self, id: &str) -> Result<Pause> {
        let (shim, (ours, theirs)) = (self.shim(id), UnixStream::pair()?);
        let mut command = tool::own_command(ROLE);
        command
            .arg(&shim.0)
            .stdout(OwnedFd::from(theirs.try_clone()?))
            .stdin(OwnedFd::from(theirs))
            .stderr(Stdio::null());
        process::spawn_daemon(
            command,
            self.cgroups.as_ref().map(Tree::system).filter(Group::exists).as_ref(),
        )?;
        ours.set_read_timeout(Some(ANSWER_TIME))?;
        answer(&ours).context("cannot pause it")?;
        Ok(Pause { shim, holder: Some(ours) })
    }
}

/// A line that is empty, or says what went wrong.
fn answer(holder: &UnixStream) -> Result<()> {
    let mut line = String::new();
    BufReader::new(holder.take(MAX_ANSWER_BYTES)).read_line(&mut line).context("no answer")?;
    ensure!(!line.is_empty(), "the process that held it still has ended");
    ensure!(line == "\n", "{}", one_line(&line));
    Ok(())
}

impl Pause {
    /// Ends this pause, and with it begins or ends a user's.
    pub fn leave(mut self, paused: bool) -> Result<()> {
        let marker = self.shim.user_marker();
        if paused { files::write(&marker, "") } else { files::remove(&marker) }?;
        self.let_go()
    }

    pub fn end(mut self) -> Result<()> {
        self.let_go()
    }

    fn let_go(&mut self) -> Result<()> {
        let Some(holder) = self.holder.take() else { return Ok(()) };
        holder.shutdown(Shutdown::Write)?;
        answer(&holder).context("cannot let it go on")
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // It is tried again for as long as the sandbox is left still.
        self.let_go().ok();
    }
}

/// The process. Its standard input and output are the connection.
pub fn run(dir: PathBuf) -> Result<()> {
    let shim = Shim(dir);
    let tell = |outcome: &Result<()>| {
        let cause = outcome.as_ref().err().map(|error| one_line(&format!("{error:#}")));
        writeln!(io::stdout(), "{}", cause.unwrap_or_default()).ok();
    };
    let turn = shim.pause_lock().and_then(|lock| lock.lock().map(|()| lock))?;
    let paused = pause(&shim, &turn);
    tell(&paused);
    if paused.is_ok() {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
    }
    if !shim.is_paused_by_a_user() {
        // After a pause that failed, there may be nothing to resume.
        let resumed = step(&shim, &turn, "resume").map(drop);
        tell(
            &if paused.is_ok() { resumed } else { Ok(()) }.and_then(|()| files::remove(&shim.still_marker())),
        );
    } else {
        tell(&Ok(()));
    }
    Ok(())
}

/// runsc notes a pause or its end only once gVisor has answered, and gVisor acts even if runsc is gone by then.
/// So runsc outlives this process if need be, and keeps the lock, as its input, until it has taken note.
fn step(shim: &Shim, turn: &File, subcommand: &str) -> Result<String> {
    shim.runsc(&[subcommand], |runsc| tool::capture_untied(runsc.stdin(turn.try_clone()?), STEP_TIME))
}

fn pause(shim: &Shim, turn: &File) -> Result<()> {
    let is_paused = || -> Result<bool> {
        let said = step(shim, turn, "state")?;
        let document = said.find('{').map_or("", |start| &said[start..]);
        Ok(serde_json::from_str::<serde_json::Value>(document)?["status"] == "paused")
    };
    if shim.still_marker().exists() && is_paused()? {
        return Ok(());
    }
    files::write(&shim.still_marker(), "")?;
    step(shim, turn, "pause").map(drop)
}
