//! `holdfast fork`.

use anyhow::Result;
use wire::pb::agent::ForkSandboxRequest;

use super::{
    client::{Client, answer},
    terminal,
    terms::Terms,
};

#[derive(clap::Args)]
#[command(
    after_help = "A copy has its source's limits, time limits and egress policy, and not the node's defaults, unless a flag gives it others; --network bridge makes its egress unrestricted. Either all of the copies start, or none is left."
)]
pub struct Arguments {
    /// How many copies to start
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Go ahead though the source has secret variables, which the copies and the disk then get too
    #[arg(long)]
    allow_secrets: bool,
    /// A running sandbox, or snapshot:NAME for a checkpoint
    #[arg(value_name = "ID")]
    id: String,
    #[command(flatten)]
    terms: Terms,
}

pub async fn run(Arguments { count, allow_secrets, id, terms }: Arguments) -> Result<u8> {
    let (config, labels) = terms.encode(&terms.request()?)?;
    let request = ForkSandboxRequest { id, count, config: Some(config), labels, allow_secrets };
    let ids = answer(Client::connect().await?.own_sandboxes().fork_sandbox(request)).await?.ids;
    terminal::print(&ids.join("\n")).map(|()| 0)
}
