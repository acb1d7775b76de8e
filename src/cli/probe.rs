//! `holdfast probe`: a whole agent for a moment, with a state directory of its own inside the real
//! one. It therefore tests the real filesystem, and can run beside a live agent.

use std::path::{Path, PathBuf};

use anyhow::Result;
use base::{blocking, files};
use host::layout;
use model::config::Config;
use node::Node;

use super::{
    status,
    terminal::{self, Interrupts},
};
use crate::status::Status;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the document of `status --json`
    #[arg(long)]
    json: bool,
    /// The configuration file [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    let config = Config::load(arguments.config.as_deref())?;
    node::require_root()?;
    let interrupts = Interrupts::listen()?;
    let made: Vec<PathBuf> =
        config.state_dir.ancestors().take_while(|dir| !dir.exists()).map(Path::to_owned).collect();
    let own = layout::probe_dir(&config.state_dir);

    let result = probe(config.for_probe(own.clone()), interrupts).await;
    let removed = files::remove(&own);
    made.iter().for_each(|dir| drop(std::fs::remove_dir(dir)));
    let status = match result? {
        Ok(status) => removed.map(|()| status)?,
        Err(signal) => return Ok(128 + signal),
    };
    terminal::print(&if arguments.json {
        serde_json::to_string_pretty(&status)?
    } else {
        status::screen(&status, false)
    })?;
    Ok(u8::from(!status.healthy))
}

/// The inner error is the signal that cut it short.
async fn probe(config: Config, mut interrupts: Interrupts) -> Result<Result<Status, u8>> {
    let node = blocking(move || Node::start(config)).await?;
    let status = tokio::select! {
        () = node.fully_tested() => {
            let node = node.clone();
            blocking(move || Status::gather(&node, None, None)).await.map(Ok)
        }
        signal = interrupts.next() => Ok(Err(signal)),
    };
    node.stop().await.and(status)
}
