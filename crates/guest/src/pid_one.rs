//! A workload that is PID 1 itself, in a namespace below the helper's.
//!
//! The helper stays outside, or it would die with the workload before it had relayed the last output.
//! gVisor makes a namespace only for a process with one thread, which can then never start another.
//! So the helper forks: the child starts the workload and the sessions, and the parent relays.

use std::{fs::File, io, process::exit};

use super::{
    launch::{self, Child, Prepared},
    protocol::{Message, Workload},
    refusal::Explain,
    sys,
    workload::{self, NOT_STARTED, Running},
};

/// No other thread may exist. The process that it returns exits with the workload's code.
pub fn begin(channel: &mut File) -> io::Result<Option<Child>> {
    let workload = workload::greet(channel)?;
    let prepared =
        workload::furnish(&workload).and_then(|account| launch::prepare_to_fork(&workload, account));
    let Some(mut prepared) = workload::unless_refused(prepared, channel)? else { return Ok(None) };
    let watched = prepared.child.take_outputs()?;
    match sys::fork_alone()? {
        0 => {
            drop(watched);
            control(workload, prepared, channel).ok();
            exit(NOT_STARTED)
        }
        pid => Ok(Some(Child { pid, ..watched })),
    }
}

fn control(workload: Workload, mut prepared: Prepared, channel: &mut File) -> io::Result<()> {
    let owner = (prepared.account.uid, prepared.account.gid);
    let nested = sys::make_pid_one(&mut prepared.command).while_trying("make the workload PID 1");
    let started = nested.and_then(|()| prepared.spawn(&workload));
    let Some(child) = workload::unless_refused(started, channel)? else { return Ok(()) };
    Message::Started.write(channel)?;
    sys::exit_with_child(child.pid);
    Running { workload, owner, child, is_pid_one: true }.obey(channel)
}
