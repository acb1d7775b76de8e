//! PID 1: has the workload started, relays its output, and reaps orphans.

use std::{
    fs::{self, File},
    io::{self, Write},
    sync::{atomic::Ordering, mpsc},
};

use super::{
    launch::{self, Child},
    paths::TMP_PLACEHOLDER,
    pid_one,
    protocol::Message,
    streams::{self, Outputs, duplicate},
    sys,
    workload::{self, NOT_STARTED, Running, WAS_SIGNALLED},
};

/// The argument with which the workload is made PID 1, in a namespace below the helper's.
pub const NO_INIT: &str = "no-init";

/// Standard input is the channel to the shim. Returns the code for the sandbox to exit with.
pub fn supervise(as_pid_one: bool) -> io::Result<i32> {
    let mut channel = duplicate(&io::stdin())?;
    fs::remove_dir(TMP_PLACEHOLDER).ok();
    // What most workloads have, while there is no other thread to interrupt for it.
    sys::join_groups(&[0]).ok();
    // That too needs this to be the only thread.
    let nested = as_pid_one.then(|| pid_one::begin(&mut channel)).transpose()?;

    // Otherwise both threads are started before the workload, which may use up the limit on processes.
    let (to_relay, for_relay) = mpsc::channel();
    let (sinks, (ended, end)) = ([duplicate(&io::stdout())?, duplicate(&io::stderr())?], io::pipe()?);
    let relay = streams::thread(move || {
        let relay =
            |outputs| Outputs::new(outputs).pump(&ended, |place, bytes| (&sinks[place]).write_all(bytes));
        for_relay.recv().map(relay)
    })?;
    let Some(Child { pid, outputs, terminal, .. }) = nested.map_or_else(|| begin(channel), Ok)? else {
        return Ok(NOT_STARTED);
    };
    to_relay.send(outputs).ok();
    loop {
        let (reaped, code) = sys::wait_for_any_child()?;
        if reaped == pid {
            streams::note_end(
                &end,
                terminal.is_some() || code > 128 || WAS_SIGNALLED.load(Ordering::SeqCst),
            )?;
            relay.join().ok();
            sys::kill_every_process();
            return Ok(code);
        }
    }
}

/// `None` if the workload could not be started.
fn begin(mut channel: File) -> io::Result<Option<Child>> {
    let ((to_control, for_control), requests) = (mpsc::channel(), channel.try_clone()?);
    streams::thread(move || for_control.recv().map(|running: Running| running.obey(&requests)))?;
    let workload = workload::greet(&mut channel)?;
    let started = workload::furnish(&workload)
        .and_then(|account| Ok(((account.uid, account.gid), launch::launch(&workload, account)?)));
    let Some((owner, mut child)) = workload::unless_refused(started, &mut channel)? else { return Ok(None) };
    let watched = child.take_outputs()?;
    to_control.send(Running { workload, owner, child, is_pid_one: false }).ok();
    Message::Started.write(&mut channel).map(|()| Some(watched))
}
