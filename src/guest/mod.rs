//! The guest helper: PID 1 in every sandbox. It starts the workload, reaps orphans, runs further
//! commands, serves the file calls, and is the self-tests' workload.
//!
//! `build.rs` compiles this directory on its own into a static program, so it may use only the
//! standard library and `super::` paths. It shares a sandbox with the workload, so the agent
//! relies on nothing that it says for enforcement.

mod codec;
mod command;
mod crew;
pub mod exercise;
mod files;
mod init;
mod launch;
pub mod protocol;
mod refusal;
mod session;
mod streams;
mod sys;
mod tree;
mod user;

use std::process::exit;

/// Where the helper is in every sandbox.
pub const PATH: &str = "/.holdfast/init";
/// Keeps /tmp from being empty at boot, when gVisor would cover it with an unlimited tmpfs.
pub const TMP_PLACEHOLDER: &str = "/tmp/.holdfast";
/// A tmpfs, so that no secret is written to the sandbox's disk.
pub const SECRETS: &str = "/.holdfast/secrets";
/// The exit code when the workload could not be started.
const NOT_STARTED: i32 = 125;

pub fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let ended = match arguments.split_first().map(|(first, rest)| (first.as_str(), rest)) {
        Some((exercise::ARGUMENT, steps)) => return exercise::perform(steps, |line| println!("{line}")),
        Some((session::ARGUMENT, rest)) => session::run(rest).map(|()| 0),
        _ => init::supervise(),
    };
    exit(ended.unwrap_or_else(|error| {
        eprintln!("holdfast guest helper: {error}");
        NOT_STARTED
    }))
}
