//! The shim's driving of runsc, from nothing to a helper that has said hello.

use std::{
    io::PipeWriter,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use base::{files, text};
use guest::protocol::{self, Message};
use host::{
    process::{self, Watch},
    tool,
    view::View,
};
use model::sandbox::BootFault;
use rustix::process::Pid;

use super::{BOOT_TIME, Launch, Shim};
use crate::runsc::{BARRIER_WARNING, MISTAKEN_FOR_THE_HOST, SIDECARS};

/// What runsc said during a boot, as one line, without what we made it say.
pub fn summary(said: &str) -> String {
    text::one_line(
        &said.split_inclusive('\n').filter(|line| !line.contains(BARRIER_WARNING)).collect::<String>(),
    )
}

/// runsc tells these apart by its words alone, so this is the one place that reads them.
pub fn fault(said: &str) -> Option<BootFault> {
    let known = [(MISTAKEN_FOR_THE_HOST, BootFault::HostNamespace), (SIDECARS, BootFault::Sidecars)];
    known.into_iter().find(|(words, _)| said.contains(words)).map(|(_, fault)| fault)
}

pub struct Booted {
    pub helper_features: Vec<String>,
    pub sandbox_pid: Pid,
    pub sandbox: Watch,
    pub channel: UnixStream,
}

pub struct Boot<'a> {
    pub shim: &'a Shim,
    pub launch: &'a Launch,
    /// Becomes readable when the sandbox is to be killed.
    pub alarm: BorrowedFd<'a>,
    pub began: Instant,
}

impl Boot<'_> {
    pub fn run(&self, stdout: PipeWriter, stderr: PipeWriter) -> Result<Booted> {
        let (mut channel, helpers_end) = UnixStream::pair()?;
        let pid_file = self.shim.0.join("sandbox.pid");
        // `create` and `start` would do the same, at the price of a second runsc process. The sandbox keeps
        // the standard streams and the cgroup that this one is given.
        let mut run = tool::bare_command(&self.launch.runsc);
        run.arg(self.shim.root_flag()).args(&self.launch.flags).args(["run", "--detach"]);
        run.arg("--bundle").arg(&self.shim.0).arg("--pid-file").arg(&pid_file).arg(&self.launch.id);
        run.stdin(OwnedFd::from(helpers_end)).stdout(stdout).stderr(stderr);
        process::detach(&mut run, self.launch.cgroup.as_ref())?;
        // Older builds register each time that they start, three times in a row in a boot, and each time
        // waits for an RCU grace period.
        if self.launch.refuse_barriers {
            process::refuse_barrier_registration(&mut run);
        }
        // gVisor shows its programs the memory and the number of CPUs that runsc finds at the boot.
        let Launch { hide_sysctls, memory_bytes, cpus, .. } = *self.launch;
        let view = View { dir: self.shim.0.clone(), hide_sysctls, memory_bytes, cpus };
        let mut child = process::spawn_expendable(|| view.spawn(&mut run))
            .with_context(|| format!("cannot run {}", self.launch.runsc.display()))?;
        drop(run);
        self.wait_for(Watch::open(Pid::from_child(&child))?.as_fd(), "runsc run")?;
        let status = child.wait()?;
        ensure!(status.success(), "runsc run failed ({status})");

        let sandbox_pid = files::read(&pid_file)?
            .trim()
            .parse()
            .ok()
            .and_then(Pid::from_raw)
            .context("runsc gave no process id")?;
        let sandbox = Watch::open(sandbox_pid)?;

        self.wait_for(channel.as_fd(), "the guest helper")?;
        channel.set_read_timeout(Some(BOOT_TIME))?;
        channel.set_write_timeout(Some(super::ANSWER_TIME))?;
        let hello = Message::read(&mut channel).context("the guest helper did not come up")?;
        let Message::Hello { version: protocol::VERSION, features } = hello else {
            bail!("the guest helper speaks another protocol");
        };
        view.widen()?;
        Ok(Booted { helper_features: features, sandbox_pid, sandbox, channel })
    }

    fn wait_for(&self, ready: BorrowedFd<'_>, what: &str) -> Result<()> {
        match process::first_ready(&[self.alarm, ready], Some(BOOT_TIME.saturating_sub(self.began.elapsed())))
        {
            Some(0) => bail!("it was stopped while it booted"),
            Some(_) => Ok(()),
            None => bail!("{what} did not answer within {} s", BOOT_TIME.as_secs()),
        }
    }
}
