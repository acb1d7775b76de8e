//! The commands that do one thing to each of some sandboxes: `stop`, `kill`, `wait`, `rm`, `extend`, `pause` and `unpause`.

use std::time::Duration;

use anyhow::{Context, Result};
use base::signal;
use futures_util::{StreamExt, stream::FuturesOrdered};
use model::sandbox::lifetime;
use wire::pb::{
    agent::{
        ExtendSandboxRequest, PauseSandboxRequest, RemoveSandboxRequest, SignalSandboxRequest,
        StopSandboxRequest,
    },
    run::RunStatus,
};

use super::{
    client::{Client, answer},
    run, sandbox, terminal,
};

const SIGKILL: i32 = 9;

#[derive(clap::Args)]
pub struct Ids {
    /// Each sandbox's name, its id, or the start of that
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

#[derive(clap::Args)]
pub struct Stop {
    /// Seconds between the image's stop signal, or SIGTERM, and the kill
    #[arg(short, long, alias = "timeout", value_name = "SECONDS", default_value_t = 10)]
    time: u32,
    #[command(flatten)]
    which: Ids,
}

#[derive(clap::Args)]
pub struct Kill {
    /// Send this to the workload, by name or number; KILL ends the whole sandbox
    #[arg(short, long, default_value = "KILL", value_parser = |text: &str| signal::parse(text).ok_or("it is not a signal"))]
    signal: i32,
    #[command(flatten)]
    which: Ids,
}

#[derive(clap::Args)]
pub struct Remove {
    /// Kill those that are running first
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    which: Ids,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("limit").required(true).multiple(true))]
pub struct Extend {
    /// Kill it this long from now, such as 30m; 0 lifts the limit
    #[arg(long, value_name = "TIME", value_parser = seconds, group = "limit")]
    timeout: Option<u32>,
    /// Kill it after this long without a call, counted anew from now; 0 lifts the limit
    #[arg(long, value_name = "TIME", value_parser = seconds, group = "limit")]
    idle_timeout: Option<u32>,
    #[command(flatten)]
    which: Ids,
}

/// A time for the wire, which counts whole seconds.
pub fn seconds(text: &str) -> Result<u32, String> {
    let time = lifetime::parse(text)? + Duration::from_nanos(999_999_999);
    Ok(time.as_secs().try_into().unwrap_or(u32::MAX))
}

/// Does them side by side, prints what each gives in their order, and returns the exit code.
pub async fn each(ids: Vec<String>, act: impl AsyncFn(String) -> Result<String>) -> Result<u8> {
    let (mut outcomes, mut code) = (ids.into_iter().map(|id| act(id)).collect::<FuturesOrdered<_>>(), 0);
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok(line) => terminal::print(&line)?,
            Err(error) => {
                terminal::complain(&error.to_string());
                code = 1;
            }
        }
    }
    Ok(code)
}

pub async fn stop(Stop { time, which }: Stop) -> Result<u8> {
    stop_all(&Client::connect().await?, which.ids, time).await
}

pub async fn stop_all(client: &Client, ids: Vec<String>, grace_seconds: u32) -> Result<u8> {
    each(ids, async |id| {
        Ok(answer(client.agent().stop_sandbox(StopSandboxRequest { id, grace_seconds })).await?.id)
    })
    .await
}

pub async fn kill(Kill { signal, which }: Kill) -> Result<u8> {
    let client = Client::connect().await?;
    if signal == SIGKILL {
        return stop_all(&client, which.ids, 0).await;
    }
    let send = async |given: String| {
        let id = sandbox::describe_one(&client, &given, false).await?.run.unwrap_or_default().id;
        answer(client.agent().signal_sandbox(SignalSandboxRequest { id: id.clone(), signal }))
            .await
            .map(|_| id)
    };
    each(which.ids, send).await
}

pub async fn set_paused(Ids { ids }: Ids, paused: bool) -> Result<u8> {
    let client = Client::connect().await?;
    let set = async |id| {
        let (mut sandboxes, request) = (client.own_sandboxes(), PauseSandboxRequest { id });
        let done = if paused {
            answer(sandboxes.pause_sandbox(request)).await
        } else {
            answer(sandboxes.unpause_sandbox(request)).await
        };
        Ok(done?.id)
    };
    each(ids, set).await
}

pub async fn wait(Ids { ids }: Ids) -> Result<u8> {
    let client = Client::connect().await?;
    let code = async |id: String| {
        let run = run::watch_until(&client, &id, |status| {
            !matches!(status, RunStatus::Starting | RunStatus::Running)
        })
        .await?;
        let code =
            run.exit_code.with_context(|| format!("sandbox {} has no exit code: {}", run.id, run.message))?;
        Ok(code.to_string())
    };
    each(ids, code).await
}

pub async fn remove(Remove { force, which }: Remove) -> Result<u8> {
    let client = Client::connect().await?;
    let remove = async |id| {
        Ok(answer(client.own_sandboxes().remove_sandbox(RemoveSandboxRequest { id, force })).await?.id)
    };
    each(which.ids, remove).await
}

pub async fn extend(Extend { timeout, idle_timeout, which }: Extend) -> Result<u8> {
    let client = Client::connect().await?;
    let extend = async |id| {
        let request =
            ExtendSandboxRequest { id, timeout_seconds: timeout, idle_timeout_seconds: idle_timeout };
        Ok(answer(client.own_sandboxes().extend_sandbox(request)).await?.run.unwrap_or_default().id)
    };
    each(which.ids, extend).await
}
