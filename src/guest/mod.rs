//! The guest helper: PID 1 in every sandbox. It starts the workload, reaps orphans, passes on
//! signals, and is the self-tests' workload.
//!
//! `build.rs` compiles this directory on its own into a static program, so it may use only the
//! standard library and `super::` paths. It shares a sandbox with the workload, so the agent
//! relies on nothing that it says for enforcement.

pub mod exercise;
pub mod protocol;
mod streams;
mod sys;
mod user;

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, Stdio, exit},
    sync::mpsc,
    thread::JoinHandle,
};

use protocol::{Message, Workload};

/// Where the helper is in every sandbox.
pub const PATH: &str = "/.holdfast/init";
/// Keeps /tmp from being empty at boot, when gVisor would cover it with an unlimited tmpfs.
pub const TMP_PLACEHOLDER: &str = "/tmp/.holdfast";
/// The exit code when the workload could not be started.
const NOT_STARTED: i32 = 125;

pub fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Some((exercise::ARGUMENT, steps)) =
        arguments.split_first().map(|(first, rest)| (first.as_str(), rest))
    {
        return exercise::perform(steps, |line| println!("{line}"));
    }
    exit(supervise().unwrap_or_else(|error| {
        eprintln!("holdfast guest helper: {error}");
        NOT_STARTED
    }))
}

/// Standard input is the channel to the shim. Returns the code for the sandbox to exit with.
fn supervise() -> io::Result<i32> {
    let mut channel = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    fs::remove_dir(TMP_PLACEHOLDER).ok();
    Message::Hello { version: protocol::VERSION }.write(&mut channel)?;
    let Message::Start(workload) = Message::read(&mut channel)? else {
        return Err(io::Error::other("the first message was not Start"));
    };

    // Started before the workload, which may use up the limit on processes.
    let (started, when_started) = mpsc::sync_channel(1);
    let mut signals = channel.try_clone()?;
    std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
        let Ok(pid) = when_started.recv() else { return };
        while let Ok(Message::Signal(signal)) = Message::read(&mut signals) {
            sys::send_signal(pid, signal);
        }
    })?;

    let (pid, relays) = match spawn(&workload) {
        Ok(spawned) => spawned,
        Err(cause) => return Message::Failed(cause).write(&mut channel).map(|()| NOT_STARTED),
    };
    started.send(pid).ok();
    Message::Started.write(&mut channel)?;
    loop {
        let (ended, status) = sys::wait_for_any_child()?;
        if ended == pid {
            // That closes the pipes, so the relays end once they have passed everything on.
            sys::kill_every_process();
            relays.into_iter().for_each(|relay| drop(relay.join()));
            return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
        }
    }
}

fn spawn(workload: &Workload) -> Result<(i32, [JoinHandle<()>; 2]), String> {
    let (program, arguments) = workload.argv.split_first().ok_or("there is no command to run")?;
    let account =
        user::resolve(&workload.user, &user::database("/etc/passwd"), &user::database("/etc/group"))?;
    fs::create_dir_all(&workload.cwd)
        .map_err(|error| format!("cannot use {:?} as the working directory: {error}", workload.cwd))?;

    let relays = streams::relay(io::stdout(), account.uid)
        .and_then(|stdout| Ok((stdout, streams::relay(io::stderr(), account.uid)?)));
    let ((stdout, first), (stderr, second)) =
        relays.map_err(|error| format!("cannot make the output's pipes: {error}"))?;

    let mut command = Command::new(program);
    command.stdout(stdout).stderr(stderr);
    command.args(arguments).current_dir(&workload.cwd).stdin(Stdio::null()).process_group(0);
    command
        .env_clear()
        .env("HOME", &account.home)
        .envs(workload.env.iter().filter_map(|pair| pair.split_once('=')));
    sys::run_as(&mut command, account.uid, account.gid, account.groups);
    command.spawn().map(|child| (child.id().cast_signed(), [first, second])).map_err(|error| {
        match error.kind() {
            io::ErrorKind::NotFound => format!("cannot run {program:?}: the image has no such program"),
            _ => format!("cannot run {program:?}: {error}"),
        }
    })
}
