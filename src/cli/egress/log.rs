//! `holdfast egress log`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use base::blocking;
use serde::Serialize;
use wire::pb::agent::{EgressLogEntry, ReadEgressLogRequest};

use super::decision::{Decision, verdict_word};
use crate::cli::{
    client::{Client, explain, prompt_answer},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep printing; with an ID, until that sandbox ends
    #[arg(short, long)]
    follow: bool,
    /// Leave out what was allowed
    #[arg(long)]
    denied: bool,
    /// Print one JSON object on each line
    #[arg(long)]
    json: bool,
    /// A sandbox's name, its id, or the start of that [default: all sandboxes]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
}

#[derive(Serialize)]
struct Line {
    time: String,
    sandbox: String,
    #[serde(flatten)]
    decision: Decision,
    count: u32,
    omitted: u64,
}

impl From<EgressLogEntry> for Line {
    fn from(entry: EgressLogEntry) -> Self {
        /// The formatter takes no year of five digits.
        const LATEST: Duration = Duration::from_secs(253_402_300_799);
        let EgressLogEntry {
            unix_micros,
            sandbox,
            protocol,
            name,
            address,
            port,
            allowed,
            code,
            why,
            count,
            omitted,
            request,
        } = entry;
        let (rule, reason) = if code.is_none() { (why, None) } else { (None, why) };
        Self {
            time: humantime::format_rfc3339_millis(
                UNIX_EPOCH + Duration::from_micros(unix_micros).min(LATEST),
            )
            .to_string(),
            sandbox,
            decision: Decision {
                protocol,
                name,
                address,
                port,
                verdict: verdict_word(allowed),
                rule,
                code,
                reason,
                request,
            },
            count,
            omitted,
        }
    }
}

/// The widths are fixed, since lines are printed as they come.
fn columns([time, sandbox, verdict, protocol, name, address, port, why]: [&str; 8]) -> String {
    format!("{time:24}  {sandbox:12}  {verdict:7}  {protocol:6}  {name:24}  {address:15}  {port:>5}  {why}")
}

impl Line {
    fn text(&self) -> String {
        let Decision { protocol, name, address, port, verdict, .. } = &self.decision;
        let [name, address, port] = [name.clone(), address.clone(), port.map(|port| port.to_string())]
            .map(|cell| cell.unwrap_or_else(|| "-".into()));
        let mut why = self.decision.why();
        why.extend((self.count > 1).then(|| format!(" ({}×)", self.count)));
        why.extend(
            (self.omitted > 0).then(|| format!(" [{} entries near this one were not kept]", self.omitted)),
        );
        columns([&self.time, &self.sandbox, verdict, protocol, &name, &address, &port, &why])
    }
}

pub async fn run(Arguments { follow, denied, json, id }: Arguments) -> Result<u8> {
    let mut hint = id.is_some() && !json;
    let request = ReadEgressLogRequest { id: id.unwrap_or_default(), follow };
    let mut entries = prompt_answer(Client::connect().await?.agent().read_egress_log(request)).await?;
    if !json {
        terminal::print(&columns(["TIME", "SANDBOX", "VERDICT", "PROTO", "NAME", "ADDRESS", "PORT", "WHY"]))?;
    }
    while let Some(entry) = entries.message().await.map_err(explain)? {
        hint = false;
        if !(denied && entry.allowed) {
            let line = Line::from(entry);
            let text = if json { serde_json::to_string(&line)? } else { line.text() };
            // Off this thread, which has the connection to attend to while a pager waits.
            blocking(move || terminal::print(&text)).await?;
        }
    }
    if hint {
        terminal::complain(
            "nothing is logged: it has tried nothing, or it is deny-all and has no link to try on",
        );
    }
    Ok(0)
}
