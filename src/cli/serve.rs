//! `holdfast serve`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use sd_notify::NotifyState;
use tokio_util::sync::CancellationToken;

use super::terminal::{self, Interrupts};
use crate::{
    api::{Api, Socket},
    config::{self, Config},
    host::blocking,
    node::{self, Node},
    report::control_plane::Link,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Arguments {
    /// The configuration file [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    // All that can be wrong with the input is found before anything is changed.
    let config = Config::load(arguments.config.as_deref())?;
    let link = Link::new(&config.control_plane)?;
    node::require_root()?;
    if !config.state_dir.exists() {
        Socket::check_free(&config.socket)?;
    }
    let mut interrupts = Interrupts::listen()?;
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(terminal::wants_colour(&std::io::stderr()));
    log.with_max_level(config.log_level).with_target(false).log_internal_errors(false).init();

    config::misspelt_variables().iter().for_each(|warning| tracing::warn!("{warning}"));

    let node = blocking(move || Node::start(config)).await?;
    let api = Api { node: node.clone(), link: link.clone(), stopping: CancellationToken::new() };
    let served = async {
        let socket = Socket::bind(&node.config.socket)?;
        tracing::info!(node = node.config.node_id, socket = ?node.config.socket, "holdfast {} is testing this machine", env!("CARGO_PKG_VERSION"));
        link.map(|link| tokio::spawn(link.run(node.clone())));
        tokio::spawn(announce_and_sweep(node.clone()));
        tokio::select! {
            served = api.clone().serve(&socket) => served,
            _ = interrupts.next() => Ok(()),
        }
    };
    let served = served.await;

    sd_notify::notify(&[NotifyState::Stopping]).ok();
    api.stopping.cancel();
    match node.stop().await? {
        0 => tracing::info!("stopped; nothing is left running"),
        left => tracing::info!("stopped; {left} sandboxes go on under their limits until the agent is back"),
    }
    served.map(|()| 0)
}

async fn announce_and_sweep(node: Arc<Node>) {
    let took = node.ready().await;
    let snapshot = node.book.snapshot();
    let failed = snapshot.observations.iter().filter(|one| !one.is_available() && one.cause.is_none());
    for observation in failed.filter(|one| one.reason != crate::capability::Reason::Disabled) {
        tracing::warn!(capability = %observation.key, "{}", observation.explanation());
    }
    let available = snapshot.observations.iter().filter(|one| one.is_available()).count();
    tracing::info!(
        "ready after {:.2} s, with {available} of {} capabilities available",
        took.as_secs_f64(),
        snapshot.observations.len()
    );
    sd_notify::notify(&[NotifyState::Ready]).ok();
    loop {
        let sandboxes = node.sandboxes.clone();
        blocking(move || sandboxes.sweep())
            .await
            .unwrap_or_else(|error| tracing::error!("cannot forget old sandboxes: {error:#}"));
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}
