//! `holdfast drain` and `holdfast resume`.

use std::time::{Duration, Instant};

use anyhow::Result;
use model::config;
use wire::pb::agent::SetDrainingRequest;

use super::{
    client::{Client, answer},
    control, sandbox, terminal,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const GRACE_SECONDS: u32 = 10;

#[derive(clap::Args)]
#[command(after_help = "The node stays drained across restarts and reboots, until `holdfast resume`.")]
pub struct Arguments {
    /// Wait up to this long, such as 90s or 10m, for the sandboxes to end; exit with 1 if some have not
    #[arg(long, value_name = "TIME", value_parser = config::duration)]
    wait: Option<Duration>,
    /// Then stop those that are left, as `holdfast stop` does
    #[arg(long)]
    stop: bool,
}

async fn set(draining: bool) -> Result<Client> {
    let client = Client::connect().await?;
    answer(client.agent().set_draining(SetDrainingRequest { draining })).await.map(|_| client)
}

pub async fn drain(arguments: Arguments) -> Result<u8> {
    let (client, began) = (set(true).await?, Instant::now());
    let running = async || {
        anyhow::Ok(sandbox::list(&client, false).await?.into_iter().map(|row| row.id).collect::<Vec<_>>())
    };
    let mut left = running().await?;
    while !left.is_empty() && arguments.wait.is_some_and(|limit| began.elapsed() < limit) {
        tokio::time::sleep(POLL_INTERVAL).await;
        left = running().await?;
    }
    if arguments.stop {
        control::stop_all(&client, left, GRACE_SECONDS).await?;
        left = running().await?;
    }
    terminal::print(&match left.len() {
        0 => "The node is drained, until `holdfast resume`.".into(),
        1 => "The node is draining: it takes no new work, and 1 sandbox is still running.".into(),
        count => {
            format!("The node is draining: it takes no new work, and {count} sandboxes are still running.")
        }
    })?;
    Ok(u8::from(!left.is_empty() && (arguments.stop || arguments.wait.is_some())))
}

pub async fn resume() -> Result<u8> {
    set(false).await?;
    terminal::print("The node takes work again.").map(|()| 0)
}
