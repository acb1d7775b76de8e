//! The command line: one file for each command, or for a few that are alike.

mod check;
mod client;
mod context;
mod control;
mod cp;
mod drain;
mod egress;
mod exec;
mod executor;
mod fork;
mod hints;
mod images;
mod input;
mod inspect;
mod internal;
mod loader;
mod logs;
mod manual;
mod policy_flags;
mod port_forward;
mod probe;
mod profile;
mod ps;
mod run;
mod sandbox;
mod secret_files;
mod secrets;
mod serve;
mod snapshots;
mod stats;
mod status;
mod support_bundle;
mod teardown;
mod terminal;
mod terms;

use std::{io::ErrorKind, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use executor::{as_agent, as_client};

/// Runs untrusted code in gVisor sandboxes, under limits that it has first proven on this machine.
#[derive(Parser)]
#[command(
    version,
    after_help = "Clients find the agent at $HOLDFAST_SOCKET, by default /run/holdfast/agent.sock."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    Serve(serve::Arguments),
    /// Show what this node has proven, what it has not, and what mends that
    Status(status::Arguments),
    /// Make the same checks once, with no agent, and leave nothing behind
    Probe(probe::Arguments),
    /// Run a command from an image in a new sandbox
    Run(Box<run::Arguments>),
    /// Run a further command in a running sandbox
    Exec(exec::Arguments),
    /// Copy files into or out of a sandbox
    Cp(cp::Arguments),
    /// Reach a server that runs in a sandbox, through a port of this machine
    PortForward(port_forward::Arguments),
    /// List sandboxes
    Ps(ps::Arguments),
    /// Print a sandbox's output
    Logs(logs::Arguments),
    /// Stop sandboxes
    Stop(control::Stop),
    /// Kill sandboxes at once, or send their workloads a signal
    Kill(control::Kill),
    /// Wait for sandboxes to end, and print their exit codes
    Wait(control::Ids),
    /// Remove ended sandboxes' records, output and kept files
    Rm(control::Remove),
    /// Change the timeout or the idle timeout of running sandboxes
    Extend(control::Extend),
    /// Hold sandboxes still, with all that is in their memory
    Pause(control::Ids),
    /// Let paused sandboxes go on
    Unpause(control::Ids),
    /// Save a sandbox's files as a snapshot, which `run snapshot:NAME` starts from
    Commit(snapshots::Commit),
    /// Save a sandbox's files and memory as a snapshot, which `fork snapshot:NAME` goes on from
    Checkpoint(snapshots::Checkpoint),
    /// Start copies that go on from where a sandbox or a checkpoint is, and print their ids
    Fork(Box<fork::Arguments>),
    /// List the snapshots, or remove, export or push some
    Snapshots(snapshots::Arguments),
    /// Print all that is known of sandboxes, as JSON
    Inspect(inspect::Arguments),
    /// Show the CPU, memory, storage and network that sandboxes use
    Stats(stats::Arguments),
    /// Fetch an image into the cache, and print its digest
    Pull(images::Pull),
    /// Change a sandbox's egress policy, or see what was allowed and denied, what a policy would do, and the rules that it lacks
    #[command(subcommand)]
    Egress(egress::Command),
    /// List the stored secrets, or store or delete some
    Secrets(secrets::Arguments),
    /// List the cached images, or fetch or remove some
    Images(images::Arguments),
    /// Compare the records with the kernel's cgroups, mounts, loop devices, links, addresses and rules
    Check(check::Arguments),
    /// Take no new work, and let the running sandboxes end
    Drain(drain::Arguments),
    /// Take work again after a drain
    Resume,
    /// Describe this machine's hardware, or compare it with a capacity group
    Profile(profile::Arguments),
    /// From a privileged container, install or upgrade the agent on the host, and then serve its health
    Loader(loader::Arguments),
    /// Make, list or revoke the certificates of clients that use the SDK over TCP
    Context(context::Arguments),
    /// Gather what someone needs to diagnose this node into one file, with no secrets in it
    SupportBundle(support_bundle::Arguments),
    /// Kill every sandbox and remove all that the agent has made in the kernel, before uninstalling
    Teardown(teardown::Arguments),
    /// Print the script that completes holdfast's commands in a shell
    Completions { shell: clap_complete::Shell },
    #[command(flatten)]
    Internal(internal::Role),
}

/// As a shell reports a death by SIGPIPE.
const BROKEN_PIPE: u8 = 141;

pub fn main() -> ExitCode {
    // `run` and `exec` pass a program's exit code on, so their own failures need a code that stands apart.
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let first_word = words.first().cloned().unwrap_or_default();
    let is_run = first_word == "run" || first_word == "exec";
    let (usage, failure) = if is_run { (run::NOT_STARTED, run::NOT_STARTED) } else { (2, 1) };
    let result = match Arguments::try_parse() {
        Ok(arguments) => dispatch(arguments.command),
        Err(error) if let Some(advice) = hints::misreading(&words, &error) => Err(anyhow::Error::msg(advice)),
        Err(error) => {
            let error = hints::improve(error, &Arguments::command(), &first_word.to_string_lossy());
            error.print().map(|()| if error.use_stderr() { usage } else { 0 }).map_err(Into::into)
        }
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return BROKEN_PIPE;
        }
        terminal::complain(&format!("{error:#}"));
        failure
    }))
}

/// Returns the exit code.
fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Serve(arguments) => as_agent(serve::run(arguments)),
        Command::Probe(arguments) => as_agent(probe::run(arguments)),
        Command::Status(arguments) => as_client(status::run(arguments)),
        Command::Run(arguments) => as_client(run::run(*arguments)),
        Command::Exec(arguments) => as_client(exec::run(arguments)),
        Command::Cp(arguments) => as_client(cp::run(arguments)),
        Command::PortForward(arguments) => as_client(port_forward::run(arguments)),
        Command::Secrets(arguments) => as_client(secrets::run(arguments)),
        Command::Context(arguments) => context::run(arguments),
        Command::Profile(arguments) => profile::run(arguments),
        Command::Loader(arguments) => loader::run(arguments),
        Command::Ps(arguments) => as_client(ps::run(arguments)),
        Command::Logs(arguments) => as_client(logs::run(arguments)),
        Command::Stop(arguments) => as_client(control::stop(arguments)),
        Command::Kill(arguments) => as_client(control::kill(arguments)),
        Command::Wait(arguments) => as_client(control::wait(arguments)),
        Command::Rm(arguments) => as_client(control::remove(arguments)),
        Command::Extend(arguments) => as_client(control::extend(arguments)),
        Command::Pause(ids) => as_client(control::set_paused(ids, true)),
        Command::Unpause(ids) => as_client(control::set_paused(ids, false)),
        Command::Commit(arguments) => as_client(snapshots::create(arguments.into())),
        Command::Checkpoint(arguments) => as_client(snapshots::create(arguments.into())),
        Command::Fork(arguments) => as_client(fork::run(*arguments)),
        Command::Snapshots(arguments) => as_client(snapshots::run(arguments)),
        Command::Inspect(arguments) => as_client(inspect::run(arguments)),
        Command::Stats(arguments) => as_client(stats::run(arguments)),
        Command::Pull(arguments) => as_client(images::pull(arguments)),
        Command::Egress(command) => as_client(egress::run(command)),
        Command::Images(arguments) => as_client(images::run(arguments)),
        Command::Check(arguments) => as_client(check::run(arguments)),
        Command::Drain(arguments) => as_client(drain::drain(arguments)),
        Command::Resume => as_client(drain::resume()),
        Command::SupportBundle(arguments) => as_client(support_bundle::run(arguments)),
        Command::Teardown(arguments) => as_agent(teardown::run(arguments)),
        Command::Completions { shell } => manual::completions(Arguments::command(), shell),
        Command::Internal(role) => role.play(Arguments::command).map(|()| 0),
    }
}
