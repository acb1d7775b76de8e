//! Starting a program that is to find a smaller machine than this one.

use std::{
    path::{Path, PathBuf},
    process::{Child, Command},
};

use anyhow::{Context, Result};
use base::files;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use procfs::process::Process;
use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use crate::process;

const SYSCTLS: &str = "/proc/sys/net";
/// A thread may be making another while it is widened, so more than one pass must find nothing to do.
const CLEAN_PASSES: usize = 2;
const MAX_PASSES: usize = 100;

pub struct View {
    /// A directory for the files that this takes.
    pub dir: PathBuf,
    pub hide_sysctls: bool,
    /// The total in /proc/meminfo.
    pub memory_bytes: Option<u64>,
    /// How many it may run on, until [`Self::widen`].
    pub cpus: Option<usize>,
}

impl View {
    pub fn spawn(&self, command: &mut Command) -> Result<Child> {
        let changes_proc = self.hide_sysctls || self.memory_bytes.is_some();
        if !changes_proc && self.cpus.is_none() {
            return Ok(command.spawn()?);
        }
        // The namespace and the CPUs belong to one thread, and so end with it and the child.
        process::on_own_thread(|| {
            changes_proc.then(|| self.cover_proc()).transpose()?;
            self.cpus.map(narrow).transpose().context("cannot choose its CPUs")?;
            Ok(command.spawn()?)
        })
    }

    fn cover_proc(&self) -> Result<()> {
        let none = None::<&str>;
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
        // A user namespace may mount its own /proc only while one is in full view.
        let second = if self.hide_sysctls { SYSCTLS.into() } else { self.dir.join("proc") };
        files::make_dir(&second)?;
        mount(Some("proc"), &second, Some("proc"), MsFlags::empty(), none)
            .with_context(|| format!("cannot cover {}", second.display()))?;
        let Some(bytes) = self.memory_bytes else { return Ok(()) };
        let file = self.dir.join("meminfo");
        files::write(&file, format!("MemTotal: {} kB\n", bytes >> 10))?;
        mount(Some(&file), Path::new("/proc/meminfo"), none, MsFlags::MS_BIND, none)
            .context("cannot cover /proc/meminfo")
    }

    /// Gives all that is below this process the CPUs that this thread has.
    pub fn widen(&self) -> Result<()> {
        if self.cpus.is_none() {
            return Ok(());
        }
        let all = sched_getaffinity(None)?;
        let widened = || {
            let processes = process::descendants(std::process::id().cast_signed());
            let tasks =
                processes.into_iter().filter_map(|pid| Process::new(pid).ok()?.tasks().ok()).flatten();
            let threads = tasks.filter_map(|task| Pid::from_raw(task.ok()?.tid));
            let narrow =
                threads.filter(|thread| sched_getaffinity(Some(*thread)).is_ok_and(|own| own != all));
            narrow.filter(|thread| sched_setaffinity(Some(*thread), &all).is_ok()).count()
        };
        std::iter::repeat_with(widened).take(MAX_PASSES).filter(|count| *count == 0).nth(CLEAN_PASSES - 1);
        Ok(())
    }
}

/// Each process begins at another CPU, so that boots side by side do not all share the first.
fn narrow(count: usize) -> Result<()> {
    let (all, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    let allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|cpu| all.is_set(*cpu)).collect();
    let first = std::process::id() as usize % allowed.len().max(1);
    allowed.iter().cycle().skip(first).take(count.min(allowed.len())).for_each(|cpu| chosen.set(*cpu));
    Ok(sched_setaffinity(None, &chosen)?)
}

#[cfg(test)]
mod tests {
    use std::{io::Read, process::Stdio};

    use super::*;

    #[test]
    fn a_program_finds_one_cpu_and_later_has_them_all() {
        let view = View { dir: PathBuf::new(), hide_sysctls: false, memory_bytes: None, cpus: Some(1) };
        let mut shell = Command::new("sh");
        shell.args(["-c", "nproc; read _; nproc"]).env_remove("OMP_NUM_THREADS");
        let mut child = view.spawn(shell.stdin(Stdio::piped()).stdout(Stdio::piped())).unwrap();
        let mut first = [0; 2];
        child.stdout.as_mut().unwrap().read_exact(&mut first).unwrap();
        view.widen().unwrap();
        let later = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!((&first, later.trim().parse()), (b"1\n", Ok(sched_getaffinity(None).unwrap().count())));
    }
}
