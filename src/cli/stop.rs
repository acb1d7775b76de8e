//! `holdfast stop`.

use anyhow::Result;

use super::{
    client::{Client, answer},
    terminal,
};
use crate::wire::pb::agent::StopSandboxRequest;

#[derive(clap::Args)]
pub struct Arguments {
    /// Seconds between SIGTERM and the kill
    #[arg(short, long, value_name = "SECONDS", default_value_t = 10)]
    time: u32,
    /// Each sandbox's id, or the start of it
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    let client = Client::connect().await?;
    let stop = async |id| {
        answer(client.agent().stop_sandbox(StopSandboxRequest { id, grace_seconds: arguments.time })).await
    };
    let mut code = 0;
    for stopped in futures_util::future::join_all(arguments.ids.into_iter().map(stop)).await {
        match stopped {
            Ok(stopped) => terminal::print(&stopped.id)?,
            Err(error) => {
                terminal::complain(&error.to_string());
                code = 1;
            }
        }
    }
    Ok(code)
}
