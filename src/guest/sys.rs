//! The helper's `unsafe` code: C library calls that the standard library does not wrap.
#![allow(unsafe_code)]

use std::{
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
};

unsafe extern "C" {
    safe fn kill(pid: i32, signal: i32) -> i32;
    safe fn seteuid(uid: u32) -> i32;
    safe fn setgid(gid: u32) -> i32;
    safe fn setuid(uid: u32) -> i32;
    safe fn waitpid(pid: i32, status: &mut i32, options: i32) -> i32;
    fn setgroups(count: usize, groups: *const u32) -> i32;
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub fn send_signal(pid: i32, signal: i32) {
    kill(pid, signal);
}

/// All but the helper itself.
pub fn kill_every_process() {
    const SIGKILL: i32 = 9;
    kill(-1, SIGKILL);
}

/// What `make` makes belongs to `uid`.
pub fn with_effective_uid<T>(uid: u32, make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    checked(seteuid(uid))?;
    let made = make();
    checked(seteuid(0)).and(made)
}

pub fn wait_for_any_child() -> io::Result<(i32, ExitStatus)> {
    let mut status = 0;
    loop {
        match checked(waitpid(-1, &mut status, 0)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            other => return other.map(|pid| (pid, ExitStatus::from_raw(status))),
        }
    }
}

/// `Command` can set a user and a group, but not supplementary groups.
pub fn run_as(command: &mut Command, uid: u32, gid: u32, groups: Vec<u32>) {
    let between_fork_and_exec = move || {
        // SAFETY: the closure owns `groups`, so the pointer is good for `len` reads.
        checked(unsafe { setgroups(groups.len(), groups.as_ptr()) })?;
        checked(setgid(gid))?;
        checked(setuid(uid)).map(drop)
    };
    // SAFETY: the closure allocates nothing. The one lock that its calls take is the C library's
    // list of threads, which `fork` itself resets in the child.
    unsafe { command.pre_exec(between_fork_and_exec) };
}
