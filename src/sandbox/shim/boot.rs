//! The shim's driving of runsc, from nothing to a helper that has said hello.

use std::{
    fs::File,
    io::{PipeWriter, Read, Seek},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command, ExitStatus, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::Pid,
};

use super::{BOOT_TIME, Launch, Shim};
use crate::{
    guest::protocol::{self, Message},
    host::{
        files,
        process::{self, Watch},
        tool,
    },
};

/// Builds of runsc from before August 2024 take a file in /proc/sys/net as the mark of the host's
/// network namespace, and newer kernels show that file in every namespace. The check keeps runsc
/// from stripping the host's addresses; the agent has made it already, by the namespace's inode.
const MISTAKEN_FOR_THE_HOST: &str = "root network namespace";
const SYSCTLS: &str = "/proc/sys/net";

pub struct Booted {
    pub sandbox_pid: Pid,
    pub sandbox: Watch,
    pub channel: UnixStream,
    pub hid_sysctls: bool,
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
        // The sandbox keeps the standard streams and the cgroup that `create` is given.
        let mut create = self.runsc("create");
        create.arg("--bundle").arg(&self.shim.0).arg("--pid-file").arg(&pid_file).arg(&self.launch.id);
        create.stdin(OwnedFd::from(helpers_end)).stdout(stdout).stderr(stderr);
        process::detach(&mut create, self.launch.cgroup.as_ref())?;
        let child = process::spawn_expendable(|| Ok(create.spawn()?))
            .with_context(|| format!("cannot run {}", self.launch.runsc.display()))?;
        drop(create);
        let status = self.finish(child, "runsc create")?;
        ensure!(status.success(), "runsc create failed ({status})");

        let sandbox_pid = files::read(&pid_file)?
            .trim()
            .parse()
            .ok()
            .and_then(Pid::from_raw)
            .context("runsc gave no process id")?;
        let sandbox = Watch::open(sandbox_pid)?;
        let mut hid_sysctls = self.launch.hide_sysctls;
        let mut started = self.start(hid_sysctls);
        if !hid_sysctls
            && started.as_ref().is_err_and(|error| error.to_string().contains(MISTAKEN_FOR_THE_HOST))
        {
            hid_sysctls = true;
            started = self.start(true);
        }
        started?;

        self.wait_for(channel.as_fd(), "the guest helper")?;
        channel.set_read_timeout(Some(BOOT_TIME))?;
        channel.set_write_timeout(Some(super::ANSWER_TIME))?;
        let hello = Message::read(&mut channel).context("the guest helper did not come up")?;
        ensure!(
            hello == Message::Hello { version: protocol::VERSION },
            "the guest helper speaks another protocol"
        );
        Ok(Booted { sandbox_pid, sandbox, channel, hid_sysctls })
    }

    fn runsc(&self, verb: &str) -> Command {
        let mut command = tool::bare_command(&self.launch.runsc);
        command.arg(self.shim.root_flag()).args(&self.launch.flags).arg(verb);
        command
    }

    fn start(&self, hide_sysctls: bool) -> Result<()> {
        let mut complaint = File::from(memfd_create("runsc", MemfdFlags::CLOEXEC)?);
        let mut start = self.runsc("start");
        start.arg(&self.launch.id).stdin(Stdio::null()).stdout(Stdio::null()).stderr(complaint.try_clone()?);
        let child = if hide_sysctls { process::spawn_hiding(&mut start, SYSCTLS)? } else { start.spawn()? };
        let status = self.finish(child, "runsc start")?;
        let mut text = Vec::new();
        complaint.rewind()?;
        complaint.take(4096).read_to_end(&mut text)?;
        ensure!(
            status.success(),
            "runsc start failed ({status}): {}",
            tool::one_line(&String::from_utf8_lossy(&text))
        );
        Ok(())
    }

    fn finish(&self, mut child: Child, what: &str) -> Result<ExitStatus> {
        self.wait_for(Watch::open(Pid::from_child(&child))?.as_fd(), what)?;
        Ok(child.wait()?)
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
