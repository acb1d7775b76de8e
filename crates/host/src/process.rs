//! Starting, watching and ending processes.

use std::{
    fs::File,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base::files;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sched::{CloneFlags, unshare},
    unistd::{Gid, Uid},
};
use procfs::process::{Process, Stat, all_processes};
use rustix::{
    process::{Pid, PidfdFlags, Resource, Signal},
    thread::CapabilitySet,
};

pub use crate::sys::{limit_child_memory, refuse_barrier_registration, share_one_heap};
use crate::{cgroup::Group, sys};

/// One process, held by descriptor so that a reused id cannot be mistaken for it.
#[derive(Debug)]
pub struct Watch(OwnedFd);

impl Watch {
    pub fn open(pid: Pid) -> Result<Self> {
        let fd = rustix::process::pidfd_open(pid, PidfdFlags::empty());
        Ok(Self(fd.with_context(|| format!("cannot watch process {pid}"))?))
    }

    pub fn kill(&self) {
        rustix::process::pidfd_send_signal(self, Signal::KILL).ok();
    }

    /// Whether it ended within `limit`.
    pub fn wait(&self, limit: Duration) -> bool {
        first_ready(&[self.as_fd()], Some(limit)).is_some()
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The index of the first descriptor that can be read, or `None` after `limit`.
pub fn first_ready(fds: &[BorrowedFd<'_>], limit: Option<Duration>) -> Option<usize> {
    let started = Instant::now();
    let mut polled: Vec<_> = fds.iter().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    loop {
        let left =
            limit.map(|limit| limit.saturating_sub(started.elapsed()).try_into().unwrap_or(PollTimeout::MAX));
        if poll(&mut polled, left.unwrap_or(PollTimeout::NONE)) != Err(nix::errno::Errno::EINTR) {
            return polled.iter().position(|fd| fd.any() == Some(true));
        }
    }
}

/// Makes `command` start in a session of its own and, if one is given, in `group`.
pub fn detach(command: &mut Command, group: Option<&Group>) -> Result<()> {
    let procs = group.map(|group| {
        let path = group.path().join("cgroup.procs");
        File::options().write(true).open(&path).with_context(|| format!("cannot open {}", path.display()))
    });
    sys::detach_child(command, procs.transpose()?);
    Ok(())
}

/// Calls `spawn`, whose child and all of its descendants are then the first that the kernel kills
/// when the machine runs out of memory. The score is inherited, so it is ours for that moment.
pub fn spawn_expendable<T>(spawn: impl FnOnce() -> Result<T>) -> Result<T> {
    let score = Path::new("/proc/self/oom_score_adj");
    let own = files::read(score)?;
    files::write(score, "1000")?;
    let child = spawn();
    files::write(score, own).and(child)
}

/// Starts a process that outlives the agent.
pub fn spawn_daemon(mut command: Command, group: Option<&Group>) -> Result<()> {
    detach(&mut command, group).and_then(|()| spawn_unattended(command))
}

/// The runtime reaps it if it ends before the agent.
pub fn spawn_unattended(command: Command) -> Result<()> {
    tokio::process::Command::from(command).spawn().map(drop).context("cannot start the process")
}

/// What [`detach`] does, for this process. Its parent then needs no fork, which would copy all of its page tables.
pub fn leave_for(group: Option<&Group>) -> Result<()> {
    rustix::process::setsid().context("cannot start a session")?;
    group.map_or(Ok(()), |group| files::write(&group.path().join("cgroup.procs"), "0"))
}

/// The direct children of a process; none if it is gone.
pub fn children(pid: i32) -> Vec<i32> {
    let Ok(process) = Process::new(pid) else { return Vec::new() };
    if process.task_main_thread().and_then(|task| task.children()).is_err() {
        // This kernel keeps no such lists.
        let stats = all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok());
        return stats.filter(|stat| stat.ppid == pid).map(|stat| stat.pid).collect();
    }
    let lists = process.tasks().into_iter().flatten().flatten().filter_map(|task| task.children().ok());
    lists.flatten().map(u32::cast_signed).collect()
}

pub fn descendants(pid: i32) -> Vec<i32> {
    let mut found = children(pid);
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(children(parent));
        next += 1;
    }
    found
}

/// The CPU time of all below a process, with that of the children that have been reaped there.
pub fn cpu_micros_below(pid: i32) -> Option<u64> {
    let stat = |pid| Process::new(pid).and_then(|process| process.stat()).ok();
    let reaped = |stat: &Stat| (stat.cutime + stat.cstime).unsigned_abs();
    let living =
        descendants(pid).into_iter().filter_map(stat).map(|stat| stat.utime + stat.stime + reaped(&stat));
    Some((reaped(&stat(pid)?) + living.sum::<u64>()) * 1_000_000 / procfs::ticks_per_second())
}

/// The memory of all below a process. A page that several share is counted once.
pub fn memory_below(pid: i32) -> u64 {
    let share = |pid| {
        let rollup = Process::new(pid).and_then(|process| process.smaps_rollup()).ok()?;
        rollup.memory_map_rollup.0.first()?.extension.map.get("Pss").copied()
    };
    descendants(pid).into_iter().filter_map(share).sum()
}

pub fn command_lines() -> Result<impl Iterator<Item = Vec<String>>> {
    Ok(all_processes()
        .context("cannot list processes")?
        .flatten()
        .filter_map(|process| process.cmdline().ok()))
}

/// One whose command line `is_ours`.
pub fn find(is_ours: impl Fn(&[String]) -> bool) -> Result<Option<i32>> {
    let mut all = all_processes().context("cannot list processes")?.flatten();
    Ok(all.find(|process| process.cmdline().is_ok_and(|words| is_ours(&words))).map(|process| process.pid))
}

/// One whose command line `is_ours`, and whose program is not the file that this process runs.
pub fn running_another_program(is_ours: impl Fn(&[String]) -> bool) -> Option<i32> {
    let program =
        |pid: &str| std::fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
    let mut ours = all_processes()
        .ok()?
        .flatten()
        .filter(|process| process.cmdline().is_ok_and(|words| is_ours(&words)));
    ours.find(|process| {
        program(&process.pid.to_string()).is_some_and(|theirs| Some(theirs) != program("self"))
    })
    .map(|process| process.pid)
}

/// Kills the processes whose command line `is_ours`, and waits for them. For processes whose
/// parent is gone; `is_ours` must look for a path that no other agent uses.
pub fn kill_strays(is_ours: impl Fn(&[String]) -> bool) -> Result<()> {
    for process in all_processes().context("cannot list processes")?.flatten() {
        let matches = || process.cmdline().is_ok_and(|arguments| is_ours(&arguments));
        let watch = matches().then(|| Watch::open(Pid::from_raw(process.pid)?).ok()).flatten();
        // Looking again, now that it is held, rules out an id that was reused in between.
        if let Some(watch) = watch.filter(|_| matches()) {
            watch.kill();
            ensure!(watch.wait(Duration::from_secs(10)), "process {} did not die within 10 s", process.pid);
        }
    }
    Ok(())
}

/// Moves this thread alone into the mount namespace of PID 1, and to its root.
pub fn enter_mounts_of_init() -> Result<()> {
    let namespace = File::open("/proc/1/ns/mnt").context("cannot open the host's mount namespace")?;
    unshare(CloneFlags::CLONE_FS)
        .and_then(|()| nix::sched::setns(namespace, CloneFlags::CLONE_NEWNS))
        .context("cannot enter the host's mount namespace")
}

/// The program of each process that has one.
pub fn programs() -> Result<Vec<std::path::PathBuf>> {
    Ok(all_processes().context("cannot list processes")?.flatten().filter_map(|one| one.exe().ok()).collect())
}

/// Runs `work` on a thread that ends with it, so that it may change that thread's namespaces.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    side_by_side(|| Ok(()), work)
}

/// Runs `own` on this thread and `other` on a new one, each to its end whatever becomes of the other.
pub fn side_by_side<T: Send>(
    own: impl FnOnce() -> Result<()>,
    other: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let runtime = tokio::runtime::Handle::try_current().ok();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            let _entered = runtime.as_ref().map(tokio::runtime::Handle::enter);
            other()
        });
        let thread = thread.context("cannot start a thread")?;
        own().and(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

pub fn raise_open_file_limit() {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(Resource::Nofile, limit).ok();
}

/// No file can be made longer than this from now on.
pub fn limit_file_size(bytes: u64) -> Result<()> {
    let limit = rustix::process::Rlimit { current: Some(bytes), maximum: Some(bytes) };
    rustix::process::setrlimit(Resource::Fsize, limit).context("cannot limit the size of files")
}

/// Becomes `id` for good. Capabilities are per thread, so this must come before any other starts.
pub fn drop_privileges(id: u32) -> Result<()> {
    for bit in 0..64 {
        // Fails for the bits that this kernel has no capability for.
        rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)).ok();
    }
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    nix::unistd::setgroups(&[])
        .and_then(|()| nix::unistd::setresgid(gid, gid, gid))
        .and_then(|()| nix::unistd::setresuid(uid, uid, uid))
        .with_context(|| format!("cannot become user {id}"))?;
    nix::sys::prctl::set_no_new_privs()?;
    nix::sys::prctl::set_dumpable(false)?;
    ensure!(
        rustix::thread::capabilities(None)?.permitted.is_empty(),
        "capabilities survived the change of user"
    );
    Ok(())
}
