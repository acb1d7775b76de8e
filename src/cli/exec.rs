//! `holdfast exec`.

use anyhow::{Context, Result};
use tonic::{Code, Request, Streaming};
use wire::pb::sandbox::{
    ExecExit, ExecSpec, OutputStream, ProcessOpen, ProcessResponse, ProcessSignal, process_request,
    process_response::Payload,
};

use super::{
    client::{Client, explain},
    control,
    input::{InputFlags, Sender},
    logs,
    run::CommandFlags,
    terminal::{self, Interrupts},
};

/// As a shell has them.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code; with 137 if the sandbox ends under it, 126 if it cannot be run, 127 if there is no such program, and 125 for any other failure."
)]
pub struct Arguments {
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    flags: CommandFlags,
    /// Leave the command running, drop its output, and exit as soon as it has started
    #[arg(short, long, conflicts_with_all = ["interactive", "tty", "timeout"])]
    detach: bool,
    /// Kill the command after this long, such as 90 or 10m, and exit with 124; 0 is no limit
    #[arg(long, value_name = "TIME", value_parser = control::seconds)]
    timeout: Option<u32>,
    /// The sandbox's name, its id, or the start of that
    id: String,
    /// The program and its arguments; no shell is involved
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub async fn run(Arguments { input, flags, detach, timeout, id, command }: Arguments) -> Result<u8> {
    input.check()?;
    let spec = ExecSpec {
        argv: command,
        env: flags.variables()?,
        cwd: flags.workdir.unwrap_or_default(),
        user: flags.user.unwrap_or_default(),
        timeout_seconds: timeout.unwrap_or(0).into(),
        tty: input.tty,
    };
    let (sender, requests) =
        Sender::open(ProcessOpen { spec: Some(spec), allocation_id: id, initial_size: input.terminal() });
    let mut requests = Request::new(requests);
    detach.then(|| requests.metadata_mut().insert(wire::DETACHED, 1.into()));
    let events = match Client::connect().await?.sandboxes().process(requests).await {
        Err(status) if status.metadata().contains_key(wire::CANNOT_RUN) => {
            terminal::complain(status.message());
            return Ok(if status.code() == Code::NotFound { NOT_FOUND } else { CANNOT_RUN });
        }
        started => started.map_err(explain)?.into_inner(),
    };
    let mut interrupts = Interrupts::listen()?;
    let raw = input.forward(sender.clone())?;
    // The first signal goes to the command. A second ends the call, which kills it.
    let pass_on = async {
        let signal = interrupts.next_request().await;
        let message = process_request::Payload::Signal(ProcessSignal { signal: signal.to_string() });
        tokio::spawn(async move { sender.send(message).await });
        interrupts.next().await;
        signal
    };
    let exit = tokio::select! {
        exit = show(events) => exit?,
        signal = pass_on => return Ok(128 + signal),
    };
    drop(raw);
    if !exit.message.is_empty() {
        terminal::complain(&exit.message);
    }
    Ok(exit.exit_code.try_into().unwrap_or(u8::MAX))
}

async fn show(mut events: Streaming<ProcessResponse>) -> Result<ExecExit> {
    loop {
        match events.message().await.map_err(explain)?.context("the agent lost track of the command")?.payload
        {
            Some(Payload::Stdout(data)) => logs::write(OutputStream::Stdout, data).await?,
            Some(Payload::Stderr(data)) => logs::write(OutputStream::Stderr, data).await?,
            Some(Payload::Exit(exit)) => return Ok(exit),
            _ => {}
        }
    }
}
