//! `holdfast stats`.

use std::{
    collections::HashMap,
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::Result;
use base::quantity::format_bytes;
use serde::Serialize;
use wire::pb::agent::DescribeSandboxesRequest;

use super::{
    client::Client,
    sandbox::{self, Row, Usage},
    terminal,
};

/// The share of a CPU is that between two samples.
const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "Of a sandbox that has ended it shows the totals, and the most memory that it had.")]
pub struct Arguments {
    /// Include the sandboxes that have ended
    #[arg(short, long)]
    all: bool,
    /// Print one sample, and exit
    #[arg(long)]
    no_stream: bool,
    /// Print each sample as a JSON array on one line
    #[arg(long)]
    json: bool,
    /// Each sandbox's name, its id, or the start of that [default: all that run]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
}

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Sample {
    id: String,
    name: Option<String>,
    owner: Option<String>,
    state: &'static str,
    #[serde(skip)]
    shown_state: &'static str,
    /// Of one CPU, since the last sample.
    cpu_percent: Option<f64>,
    #[serde(flatten)]
    usage: Usage,
}

struct Sampler {
    client: Client,
    request: DescribeSandboxesRequest,
    /// Each sandbox's CPU seconds, with the time at which they were asked for.
    last: HashMap<String, (f64, Instant)>,
}

impl Sampler {
    async fn take(&mut self) -> Result<Vec<Sample>> {
        let (before, now) = (std::mem::take(&mut self.last), Instant::now());
        let described = sandbox::describe(&self.client, self.request.clone()).await?;
        let sample = |described| {
            let (usage, row) = (Usage::of(&described), Row::from(described));
            let (shown_state, Row { id, name, owner, state, .. }) = (row.shown_state(), row);
            let seconds = usage.cpu_seconds.filter(|_| state != "STOPPED");
            let share = seconds
                .zip(before.get(&id))
                .map(|(seconds, (then, at))| (seconds - then) / (now - *at).as_secs_f64());
            self.last.extend(seconds.map(|seconds| (id.clone(), (seconds, now))));
            Sample {
                id,
                name,
                owner,
                state,
                shown_state,
                cpu_percent: share.map(|share| (share.max(0.0) * 1000.0).round() / 10.0),
                usage,
            }
        };
        Ok(described.into_iter().map(sample).collect())
    }
}

pub async fn run(Arguments { all, no_stream, json, ids }: Arguments) -> Result<u8> {
    let are_named = !ids.is_empty();
    let request = DescribeSandboxesRequest { ids, with_ended: all, with_usage: true };
    let mut sampler = Sampler { client: Client::connect().await?, request, last: HashMap::new() };
    let is_still = |samples: &[Sample]| samples.iter().all(|sample| sample.state == "STOPPED");
    let mut samples = sampler.take().await?;
    loop {
        if !(is_still(&samples) && (no_stream || are_named)) {
            tokio::time::sleep(INTERVAL).await;
            samples = sampler.take().await?;
        }
        let clear = if !no_stream && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        terminal::print(&if json {
            serde_json::to_string(&samples)?
        } else {
            clear.to_owned() + &table(&samples)
        })?;
        if no_stream || (are_named && is_still(&samples)) {
            return Ok(0);
        }
    }
}

fn table(samples: &[Sample]) -> String {
    let heading =
        ["ID", "NAME", "STATE", "CPU", "CPU TIME", "MEMORY", "STORAGE", "FILES", "RECEIVED", "SENT"];
    let share = |used: Option<u64>, limit: Option<u64>, show: fn(u64) -> String| {
        Some(show(used?) + &limit.map(|limit| format!(" / {}", show(limit))).unwrap_or_default())
    };
    let cells = |Sample { id, name, owner, shown_state, cpu_percent, usage, .. }: &Sample| {
        let cells = [
            Some(id.clone()),
            name.as_ref()
                .map(|name| owner.as_ref().map_or_else(|| name.clone(), |owner| format!("{name}@{owner}"))),
            Some(shown_state.to_string()),
            cpu_percent.map(|percent| format!("{percent:.1}%")),
            usage.cpu_seconds.map(|seconds| format!("{seconds:.2}s")),
            share(usage.memory(), usage.memory_limit_bytes, format_bytes),
            share(usage.storage_bytes, usage.storage_limit_bytes, format_bytes),
            share(usage.files, usage.max_files, |count| count.to_string()),
            usage.received_bytes.map(format_bytes),
            usage.sent_bytes.map(format_bytes),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    terminal::table(
        &[heading.map(String::from)].into_iter().chain(samples.iter().map(cells)).collect::<Vec<_>>(),
    )
}
