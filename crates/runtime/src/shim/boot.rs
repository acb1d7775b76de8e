//! The shim's driving of runsc, from nothing to a helper that has said hello.

use std::{
    fs::File,
    io::PipeWriter,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use base::files;
use guest::protocol::{self, Message};
use host::{
    process::{self, Watch},
    view::View,
};
use model::sandbox::BootFault;
use rustix::process::Pid;

use super::{BOOT_TIME, Launch, RESTORE_TIME, Shim};
use crate::runsc::{MISTAKEN_FOR_THE_HOST, SIDECARS, summary};

/// runsc tells these apart by its words alone, so this is the one place that reads them.
pub fn fault(said: &str) -> Option<BootFault> {
    let known = [(MISTAKEN_FOR_THE_HOST, BootFault::HostNamespace), (SIDECARS, BootFault::Sidecars)];
    known.into_iter().find(|(words, _)| said.contains(words)).map(|(_, fault)| fault)
}

/// gVisor shows its programs the memory and the number of CPUs that runsc finds at the boot.
fn view(shim: &Shim, launch: &Launch) -> View {
    let Launch { hide_sysctls, memory_bytes, cpus, .. } = *launch;
    View { dir: shim.0.clone(), hide_sysctls, memory_bytes, cpus }
}

/// Sets a sandbox going that `create` has left empty. This is also when runsc gives it its network.
pub fn restore(shim: &Shim, launch: &Launch) -> Result<()> {
    let memory = &launch.restore.as_ref().context("it has no checkpoint")?.memory;
    let (mut restore, log) = (launch.runsc(shim), shim.0.join("restore.log"));
    restore
        .args(["restore", "--detach", "--image-path"])
        .arg(memory)
        .arg("--bundle")
        .arg(&shim.0)
        .arg(&launch.id);
    restore.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
    let mut child = View { cpus: None, ..view(shim, launch) }.spawn(&mut restore)?;
    let has_ended = Watch::open(Pid::from_child(&child))?.wait(RESTORE_TIME);
    ensure!(has_ended, "runsc restore did not finish within {} s", RESTORE_TIME.as_secs());
    // If gVisor has died, the shim's main thread may reap it first.
    ensure!(
        child.wait().is_ok_and(|status| status.success()),
        "gVisor could not restore it: {}",
        summary(&files::read(&log).unwrap_or_default())
    );
    Ok(())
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
        // `create` and `start` would do the same as `run`, at the price of a second runsc process. The sandbox keeps
        // the standard streams and the cgroup that this one is given.
        let mut run = self.launch.runsc(self.shim);
        run.args(if self.launch.restore.is_some() { &["create"][..] } else { &["run", "--detach"] });
        run.arg("--bundle").arg(&self.shim.0).arg("--pid-file").arg(&pid_file).arg(&self.launch.id);
        run.stdin(OwnedFd::from(helpers_end)).stdout(stdout).stderr(stderr);
        process::detach(&mut run, self.launch.cgroup.as_ref())?;
        let view = view(self.shim, self.launch);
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

        channel.set_read_timeout(Some(BOOT_TIME))?;
        channel.set_write_timeout(Some(super::ANSWER_TIME))?;
        let helper_features = match &self.launch.restore {
            Some(restore) => restore.helper_features.clone(),
            None => self.greeting(&mut channel)?,
        };
        view.widen()?;
        Ok(Booted { helper_features, sandbox_pid, sandbox, channel })
    }

    fn greeting(&self, channel: &mut UnixStream) -> Result<Vec<String>> {
        self.wait_for(channel.as_fd(), "the guest helper")?;
        let hello = Message::read(channel).context("the guest helper did not come up")?;
        let Message::Hello { version: protocol::VERSION, features } = hello else {
            bail!("the guest helper speaks another protocol");
        };
        self.launch.is_pooled.then(|| Message::Rehearse.write(channel)).transpose()?;
        Ok(features)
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
