//! `holdfast loader`.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use clap::builder::{BoolishValueParser, TypedValueParser};
use model::config;

use super::terminal::{self, Interrupts};
use crate::{loader, log};

#[derive(clap::Args)]
#[command(
    after_help = "It is the entry point of the image that `make image` builds. The agent gets every HOLDFAST_ variable \
                  of its configuration, and the proxy variables. One that ends in _FILE may be given without that \
                  ending, with the file's content. SIGTERM ends the loader, and leaves the agent running."
)]
pub struct Arguments {
    /// Where to serve /health and /ready
    #[arg(long, env = "HOLDFAST_LOADER_LISTEN", value_name = "ADDRESS:PORT", default_value = "127.0.0.1:9478", value_parser = config::listen_address)]
    listen: SocketAddr,
    /// How long a new agent has to prove itself, before the previous one is put back
    #[arg(long, env = "HOLDFAST_LOADER_TIMEOUT", value_name = "TIME", default_value = "2m", value_parser = config::time_limit)]
    timeout: Duration,
    /// Remove the agent from the host and its Node, and kill its sandboxes. state_dir stays
    #[arg(long, env = "HOLDFAST_LOADER_REMOVE", value_parser = is_set)]
    remove: bool,
}

/// A launcher may give a variable that has no value as an empty one.
fn is_set(text: &str) -> Result<bool, String> {
    match text.trim() {
        "" => Ok(false),
        word => BoolishValueParser::new()
            .parse_ref(&clap::Command::default(), None, word.as_ref())
            .map_err(|_| "HOLDFAST_LOADER_REMOVE must be true or false".into()),
    }
}

pub fn run(Arguments { listen, timeout, remove }: Arguments) -> Result<u8> {
    log::start(tracing::Level::INFO, terminal::wants_colour(&std::io::stderr()));
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    loader::on_the_host(|container| {
        super::as_client(async {
            let mut interrupts = Interrupts::listen()?;
            let work = async {
                if remove {
                    loader::remove(container, listen, timeout).await
                } else {
                    loader::install(container, listen, timeout).await
                }
            };
            let sequel = if remove { "" } else { "; the agent and its sandboxes go on" };
            tokio::select! {
                failed = work => failed?,
                _ = interrupts.next() => tracing::info!("the loader has stopped{sequel}"),
            }
            Ok(0)
        })
    })
}
