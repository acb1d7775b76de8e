//! `holdfast inspect`.

use anyhow::Result;
use serde::Serialize;
use wire::pb::agent::SandboxDescription;

use super::{
    client::Client,
    sandbox::{self, Row, Usage},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Accepted as elsewhere: the output is always a JSON array
    #[arg(long = "json", hide = true)]
    _json: bool,
    /// Each sandbox's name, its id, or the start of that
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Details {
    #[serde(flatten)]
    row: Row,
    ended_at: Option<String>,
    hostname: String,
    address: Option<String>,
    pids_limit: u32,
    timeout_seconds: Option<u64>,
    seconds_left: Option<u64>,
    idle_timeout_seconds: Option<u64>,
    idle_seconds: Option<u64>,
    has_files: bool,
    usage: Usage,
    /// The `holdfast/…` labels, without that prefix.
    options: wire::labels::Labels,
    /// The `ExecutionConfig`, in proto3 JSON.
    config: serde_json::Value,
}

fn details(described: SandboxDescription) -> Result<Details> {
    let (row, run) = (Row::from(described.clone()), described.run.clone().unwrap_or_default());
    let option =
        |(name, value): (String, String)| Some((name.strip_prefix(wire::labels::PREFIX)?.into(), value));
    Ok(Details {
        ended_at: described.ended_unix_millis.map(|at| wire::timestamp(at).to_string()),
        usage: Usage::of(&described),
        hostname: described.hostname,
        address: described.address,
        pids_limit: described.pids_limit,
        timeout_seconds: described.timeout_seconds,
        seconds_left: described.seconds_left,
        idle_timeout_seconds: described.idle_timeout_seconds,
        idle_seconds: described.idle_seconds,
        has_files: described.has_files,
        options: run.labels.into_iter().filter_map(option).collect(),
        config: wire::to_json("axern.control.common.v1.ExecutionConfig", &run.config.unwrap_or_default())?,
        row,
    })
}

pub async fn run(Arguments { ids, .. }: Arguments) -> Result<u8> {
    let (client, mut found) = (Client::connect().await?, Vec::new());
    for id in &ids {
        match sandbox::describe_one(&client, id, true).await {
            Ok(described) => found.push(details(described)?),
            Err(error) => terminal::complain(&error.to_string()),
        }
    }
    terminal::print(&serde_json::to_string_pretty(&found)?)?;
    Ok(u8::from(found.len() < ids.len()))
}
