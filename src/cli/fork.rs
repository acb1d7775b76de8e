//! `holdfast fork`.

use anyhow::{Result, bail};
use model::policy::HeaderValues;
use wire::pb::agent::ForkSandboxRequest;

use super::{
    client::{Client, NoAgent, answer},
    terminal,
    terms::Terms,
};

#[derive(clap::Args)]
#[command(
    mut_arg("network", |flag| flag.help("none is the same as --deny-all; bridge is unrestricted [default: the source's policy]")),
    mut_arg("timeout", |flag| flag.help("Kill each this long after its start; 0 is no limit [default: the source's]")),
    mut_arg("idle_timeout", |flag| flag.help("Kill each after this long with no call [default: the source's]")),
    mut_arg("ephemeral_storage", |flag| flag.help("Hard limit on what each writes to its root [default: the source's]")),
    after_help = "A copy has its source's limits, time limits and egress policy, unless a flag gives it others. Either all of the copies start, or none is left, unless the agent dies meanwhile."
)]
pub struct Arguments {
    /// How many copies to start
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Go ahead though the source has secret variables, which the copies and the disk then get too
    #[arg(long)]
    allow_secrets: bool,
    /// A running sandbox, or a checkpoint as snapshot:NAME or template:NAME
    #[arg(value_name = "ID")]
    id: String,
    #[command(flatten)]
    terms: Terms,
}

pub async fn run(Arguments { count, allow_secrets, id, terms }: Arguments) -> Result<u8> {
    let (request, HeaderValues(header_values)) = terms.request()?;
    let (config, labels) = terms.encode(&request)?;
    let request =
        ForkSandboxRequest { id, count, config: Some(config), labels, allow_secrets, header_values };
    match answer(Client::connect().await?.own_sandboxes().fork_sandbox(request)).await {
        Err(error) if error.is::<NoAgent>() => {
            bail!("{error}. If some copies had started, they go on; `holdfast ps` lists them")
        }
        forked => terminal::print(&forked?.ids.join("\n")).map(|()| 0),
    }
}
