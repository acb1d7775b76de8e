//! `holdfast serve`.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use base::blocking;
use cluster::{
    control_plane::Link,
    kubelet::Plugin,
    kubernetes::{self, Publisher},
};
use model::config::{self, Config};
use node::{Node, upkeep, warm_pool};
use sd_notify::NotifyState;
use tokio_util::sync::CancellationToken;

use super::terminal::{self, Interrupts};
use crate::{
    api::{Api, Caller, Socket, Tunnels, tls},
    log, systemd,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The configuration file [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    // All that can be wrong with the input is found before anything is changed.
    let config = node::named(Config::load(arguments.config.as_deref())?);
    let link = Link::new(&config)?;
    let plugin = Plugin::new(&config)?;
    node::pools(&config)?;
    node::require_root()?;
    let clients = tls::Listener::for_clients(&config)?;
    let cluster = tls::Listener::for_the_cluster(&config, link.as_deref())?;
    if !config.state_dir.exists() {
        Socket::check_free(&config.socket)?;
    }
    let mut interrupts = Interrupts::listen()?;
    log::start(config.log_level, terminal::wants_colour(&std::io::stderr()));
    config::misspelt_variables().iter().for_each(|warning| tracing::warn!("{warning}"));

    let node = blocking(move || Node::start(config)).await?;
    let api = Api {
        node: node.clone(),
        link: link.clone(),
        publisher: Publisher::new(&node.config),
        plugin,
        confinement: None,
        stopping: CancellationToken::new(),
        caller: Caller::Root,
        unclaimed: Default::default(),
        tunnels: Tunnels::adopt(&node).await,
    };
    let publishing = api.publisher.clone().map(|publisher| tokio::spawn(publisher.run(node.clone())));
    let served = async {
        let socket = Socket::bind(&node.config.socket)?;
        let (id, version) = (&node.config.node_id, env!("CARGO_PKG_VERSION"));
        tracing::info!(
            node = id,
            version,
            "holdfast {version} is testing {id}, and listens on {}",
            node.config.socket.display()
        );
        node.config.metrics.map(|address| tokio::spawn(api.clone().serve_monitoring(address)));
        link.iter().for_each(|link| cluster::control_plane::start(link, &node));
        tokio::spawn(once_ready(node.clone()));
        tokio::select! {
            served = api.clone().serve(&socket, clients, cluster) => served,
            _ = interrupts.next() => Ok(()),
        }
    };
    let served = served.await;

    sd_notify::notify(&[NotifyState::Stopping]).ok();
    api.stopping.cancel();
    let withdrawal = async {
        let Some(publishing) = publishing else { return };
        publishing.abort();
        publishing.await.ok();
        kubernetes::withdraw(&node.config).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    };
    match tokio::join!(withdrawal, node.stop()).1? {
        0 => tracing::info!("stopped; nothing is left running"),
        left => tracing::info!("stopped; {left} sandboxes go on under their limits until the agent is back"),
    }
    served.map(|()| 0)
}

async fn once_ready(node: Arc<Node>) {
    let took = node.ready().await;
    let snapshot = node.ledger.snapshot();
    let tested: Vec<_> = snapshot.observations.iter().filter(|one| !one.is_late).collect();
    let failed = tested.iter().filter(|one| !one.is_available() && one.cause.is_none());
    for observation in failed.filter(|one| one.reason != model::capability::Reason::Disabled) {
        let (capability, reason) = (observation.key.to_string(), <&str>::from(observation.reason));
        tracing::warn!(capability, reason, "{capability} is {reason}: {}", observation.explanation());
    }
    let available = tested.iter().filter(|one| one.is_available()).count();
    tracing::info!(
        "ready after {:.2} s, with {available} of {} capabilities available",
        took.as_secs_f64(),
        tested.len()
    );
    upkeep::start(&node);
    tokio::spawn(warm_pool::keep(node.clone()));
    systemd::keep_informed(node).await;
}
