//! `holdfast context`: a local authority for the TCP listener, and its clients.

mod make;
mod register;
mod terms;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use model::config::{self, Config};

#[derive(clap::Args)]
#[command(
    after_help = "The first call also makes the authority and the server's certificate, in api.tls_dir. \
Without --owner, whoever has the directory can run sandboxes on this node, and use every sandbox on it."
)]
pub struct Arguments {
    /// The directory to make, with config.json and the client's certificate
    #[arg(value_name = "DIR", required_unless_present_any = ["list", "revoke"])]
    dir: Option<PathBuf>,
    /// Where the client is to connect [default: api.listen, or 127.0.0.1:25000]
    #[arg(long, value_name = "HOST:PORT")]
    endpoint: Option<String>,
    /// How long the client's certificate lasts
    #[arg(long, value_name = "TIME", default_value = "365d", value_parser = config::duration)]
    valid_for: Duration,
    /// Revoke an owner's certificates, or one by its id, its directory or its file. Their connections end within a second
    #[arg(long, value_name = "CLIENT", conflicts_with_all = ["dir", "endpoint", "valid_for", "owner", "list"])]
    revoke: Option<String>,
    /// List the certificates that have been made or revoked
    #[arg(long, conflicts_with_all = ["dir", "endpoint", "valid_for", "owner"])]
    list: bool,
    /// With --list, print a JSON array
    #[arg(long, conflicts_with_all = ["dir", "revoke"])]
    json: bool,
    /// The configuration file [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    terms: terms::Terms,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let Arguments { dir, endpoint, valid_for, revoke, json, config, terms, .. } = arguments;
    let config = Config::load(config.as_deref())?;
    match (dir, revoke) {
        (Some(dir), _) => make::context(&config, &dir, endpoint, valid_for, terms.confinement()?),
        (_, Some(client)) => register::revoke(&config.api.tls_dir, &client),
        _ => register::list(&config.api.tls_dir, json),
    }
    .map(|()| 0)
}
