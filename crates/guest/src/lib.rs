//! The guest helper: PID 1 in every sandbox. It starts the workload, reaps orphans, runs further
//! commands, serves the file calls, and is the self-tests' workload.
//!
//! The runtime's `build.rs` compiles this crate on its own into a static program, so it may use only the
//! standard library and `super::` paths. It shares a sandbox with the workload, so the agent
//! relies on nothing that it says for enforcement.

mod call;
mod codec;
mod command;
mod defaults;
pub mod exercise;
mod export;
mod files;
mod import;
mod init;
pub mod kept;
mod launch;
mod paths;
mod pid_one;
mod ports;
pub mod protocol;
mod refusal;
mod session;
pub mod sparse;
mod streams;
mod sys;
mod thread_reserve;
mod trust;
mod user;
mod workload;

use std::process::exit;

pub use init::NO_INIT;
pub use paths::{DIR, PATH, RESERVED, SECRETS, TMP_PLACEHOLDER};

pub fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let ended = match arguments.split_first().map(|(first, rest)| (first.as_str(), rest)) {
        Some((exercise::ARGUMENT, steps)) => return exercise::perform(steps, |line| println!("{line}")),
        Some((session::ARGUMENT, rest)) => session::run(rest).map(|()| 0),
        Some((streams::DISCARD, [])) => streams::discard_standard_streams().map(|()| 0),
        Some((kept::ARGUMENT, [cwd])) => kept::run(cwd).map(|()| 0),
        Some((workload::ATTACH, [is_terminal])) => {
            workload::attach_to_pid_one(is_terminal == "true").map(|()| 0)
        }
        other => init::supervise(matches!(other, Some((NO_INIT, [])))),
    };
    exit(ended.unwrap_or_else(|error| {
        eprintln!("holdfast guest helper: {error}");
        workload::NOT_STARTED
    }))
}
