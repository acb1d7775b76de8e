//! The loader: from a privileged container, it puts the agent under the host's systemd.
//!
//! ```text
//! rights        what the launcher must grant
//! container     the image's files, as seen from the host's mount namespace
//! settings      the agent's variables, from the loader's
//! installation  releases and generations in /opt/holdfast, and the link that chooses one
//! service       the host's systemd, and the agent's status
//! upgrade       trying a generation, and going back
//! removal       taking the agent off the host and its Node
//! health        /health and /ready
//! account       the pod's Kubernetes credentials
//! cloud         the container's cloud identity, for credential helpers
//! copies        keeping the files of those two fresh on the host
//! ```

mod account;
mod cloud;
mod container;
mod copies;
mod health;
mod installation;
mod paths;
mod removal;
mod rights;
mod service;
mod settings;
mod upgrade;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use account::Account;
use anyhow::{Context, Result};
use base::{blocking, text};
use cluster::kubernetes;
use container::Container;
use health::Health;
use host::process;
use installation::Installation;
use model::config;
use removal::Removal;
use settings::Settings;
use tokio::{net::TcpListener, sync::watch};

/// For the loader that this one replaces to end.
const PORT_PATIENCE: Duration = Duration::from_secs(35);
/// Between attempts at a removal. Each may run a teardown, and what failed it is seldom mended sooner.
const REMOVAL_RETRY_GAP: Duration = Duration::from_secs(15);

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}

/// Runs `work` in the host's mount namespace, as every thread and program that it starts will be.
/// The main thread stays behind, so the container needs no mounts and its files stay in reach.
pub fn on_the_host<T: Send>(work: impl FnOnce(Container) -> Result<T> + Send) -> Result<T> {
    rights::require(variable)?;
    let container = Container::open()?;
    process::on_own_thread(|| process::enter_mounts_of_init().and_then(|()| work(container)))
}

fn read_variables(container: &Arc<Container>) -> Result<(Option<Account>, Settings)> {
    config::misspelt_variables().iter().for_each(|warning| tracing::warn!("{warning}"));
    let account = Account::of_the_pod(container.clone(), variable)?;
    let settings = Settings::gather(variable, account.as_ref().map(|_| account::kubeconfig()))?;
    Ok((account, settings))
}

/// Ends only with an error.
pub async fn install(container: Container, address: SocketAddr, patience: Duration) -> Result<()> {
    let container = Arc::new(container);
    let (account, settings) = read_variables(&container)?;
    service::refuse_another_installation()?;

    let health = Arc::new(Health::default());
    tokio::spawn(health.clone().serve(listen(address).await?));
    account.map(Account::keep_on_the_host).transpose()?;
    cloud::keep_on_the_host(container.clone(), variable)?;
    let outcome = blocking(move || {
        let installation = Installation::claim(3 * patience)?;
        let wanted = installation.add(&container, &settings)?;
        let outcome = upgrade::to(&wanted, &installation, patience)?;
        installation.prune(&wanted).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        anyhow::Ok(outcome)
    });
    health.settle(outcome.await?);
    std::future::pending().await
}

/// Ends only with an error, since launchers restart a program that has ended.
pub async fn remove(container: Container, address: SocketAddr, patience: Duration) -> Result<()> {
    let container = Arc::new(container);
    let (account, Settings { config, .. }) = read_variables(&container)?;
    let credentials = account.as_ref().map(Account::credentials).or_else(|| kubernetes::credentials(&config));
    let removal = Removal { config, credentials, patience: 3 * patience };
    let obstacle = watch::Sender::new(Some("removing".into()));
    tokio::spawn(health::serve_removal(listen(address).await?, obstacle.subscribe()));
    tracing::info!("removing the agent from this host");
    let mut logged = String::new();
    while let Err(error) = removal.attempt().await {
        let cause = text::one_line(&format!("{error:#}"));
        if cause != logged {
            tracing::error!("{cause}; trying again every {} s", REMOVAL_RETRY_GAP.as_secs());
        }
        // A cause may quote the host's settings, which are not for the network.
        let shown = if address.ip().is_loopback() {
            cause.clone()
        } else {
            format!("{error}; the loader's log says why")
        };
        obstacle.send_replace(Some(shown));
        logged = cause;
        tokio::time::sleep(REMOVAL_RETRY_GAP).await;
    }
    obstacle.send_replace(None);
    tracing::info!("the agent is removed; its state_dir stays");
    std::future::pending().await
}

async fn listen(address: SocketAddr) -> Result<TcpListener> {
    let deadline = tokio::time::Instant::now() + PORT_PATIENCE;
    loop {
        match TcpListener::bind(address).await {
            Err(error)
                if error.kind() == std::io::ErrorKind::AddrInUse
                    && tokio::time::Instant::now() < deadline =>
            {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            bound => {
                return bound.with_context(|| format!("cannot listen on {address} (HOLDFAST_LOADER_LISTEN)"));
            }
        }
    }
}
