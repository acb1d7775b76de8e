//! Reaching the agent, and saying why when that fails.

use std::{
    io::ErrorKind,
    path::PathBuf,
    sync::Once,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use model::config::{self, Config, DEFAULT_SOCKET, PATIENCE_VARIABLE};
use tonic::{
    Code, Response, Status,
    transport::{Channel, Endpoint},
};
use wire::pb::{
    agent::{
        agent_client::AgentClient, sandboxes_client::SandboxesClient, snapshots_client::SnapshotsClient,
    },
    environment::environment_control_client::EnvironmentControlClient,
    run::run_control_client::RunControlClient,
    sandbox::node_sandbox_client::NodeSandboxClient,
    secret::secret_control_client::SecretControlClient,
};

use super::terminal;

/// The exit code of `status` and `check`.
pub const NO_AGENT: u8 = 3;
/// It names the dialect that these messages are in, so that `api.dialect` does not apply to them.
const USER_AGENT: &str = concat!("holdfast/", env!("CARGO_PKG_VERSION"), " axern-sdk/0.7.0");
/// For calls that the agent answers from memory.
const ANSWER_TIME: Duration = Duration::from_secs(10);

const RETRY_GAP: Duration = Duration::from_millis(250);

static TOLD: Once = Once::new();

#[derive(Debug, thiserror::Error)]
pub enum NoAgent {
    #[error(
        "the agent is not running: {seen}. Start it with `sudo systemctl start holdfast` or `sudo holdfast serve`, or set HOLDFAST_SOCKET if it listens elsewhere"
    )]
    NotRunning { seen: String },
    #[error("the agent is not reachable: {seen}. {advice}")]
    NotReachable { seen: String, advice: &'static str },
}

#[derive(Debug, thiserror::Error)]
#[error("the running agent is older than this command, and lacks what it needs; restart the agent")]
pub struct Unserved;

const SEE_THE_LOG: &str = "See its log and restart it; under systemd, with `journalctl -u holdfast` and `sudo systemctl restart holdfast`";

#[derive(Clone)]
pub struct Client(Channel);

fn socket() -> PathBuf {
    let variable = std::env::var_os("HOLDFAST_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from);
    variable
        .or_else(|| Config::load(None).ok().map(|config| config.socket))
        .unwrap_or_else(|| DEFAULT_SOCKET.into())
}

/// A time for which the agent has been away, as it is during an upgrade.
#[derive(Default)]
pub struct Outage(Option<Instant>);

impl Outage {
    /// Pauses before another attempt, or gives `error` back: it is not the agent's absence, or that has lasted too long.
    pub async fn sit_out(&mut self, error: anyhow::Error) -> Result<()> {
        let given =
            std::env::var(PATIENCE_VARIABLE).ok().filter(|text| !text.is_empty() && error.is::<NoAgent>());
        let Some(text) = given else { return Err(error) };
        let patience = config::duration(&text).map_err(|cause| anyhow!("{PATIENCE_VARIABLE}: {cause}"))?;
        // Several calls may sit out one outage.
        TOLD.call_once(|| {
            terminal::complain(&format!(
                "the agent is away; waiting up to {} for it",
                humantime::format_duration(patience)
            ));
        });
        if self.0.get_or_insert_with(Instant::now).elapsed() >= patience {
            return Err(error);
        }
        tokio::time::sleep(RETRY_GAP).await;
        Ok(())
    }

    pub fn end(&mut self) {
        self.0 = None;
    }
}

impl Client {
    pub async fn connect() -> Result<Self> {
        let mut outage = Outage::default();
        loop {
            match Self::connect_now().await {
                Ok(client) => return Ok(client),
                Err(absence) => outage.sit_out(absence.into()).await?,
            }
        }
    }

    pub async fn connect_now() -> Result<Self, NoAgent> {
        let socket = socket();
        let path = socket.display();
        let unreachable = |cause: &dyn std::fmt::Display, advice| NoAgent::NotReachable {
            seen: format!("{path}: {cause}"),
            advice,
        };
        // tonic's own error would not tell these cases apart.
        tokio::net::UnixStream::connect(&socket).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound => NoAgent::NotRunning { seen: format!("there is no socket at {path}") },
            ErrorKind::ConnectionRefused => NoAgent::NotRunning {
                seen: format!("nothing listens on {path}, so it did not shut down cleanly"),
            },
            ErrorKind::PermissionDenied => {
                unreachable(&"permission denied", "Its socket is for root; run this with sudo")
            }
            _ => unreachable(&error, SEE_THE_LOG),
        })?;
        let endpoint = Endpoint::from_shared(format!("unix:{path}"))
            .and_then(|endpoint| endpoint.user_agent(USER_AGENT))
            .map_err(|error| unreachable(&error, SEE_THE_LOG))?;
        // Pings find out an agent that hangs in the middle of a long call.
        let endpoint = endpoint
            .connect_timeout(ANSWER_TIME)
            .http2_keep_alive_interval(3 * ANSWER_TIME)
            .keep_alive_timeout(6 * ANSWER_TIME);
        endpoint.connect().await.map(Self).map_err(|error| unreachable(&error, SEE_THE_LOG))
    }

    pub fn agent(&self) -> AgentClient<Channel> {
        AgentClient::new(self.0.clone())
    }

    pub fn own_sandboxes(&self) -> SandboxesClient<Channel> {
        SandboxesClient::new(self.0.clone())
    }

    pub fn snapshots(&self) -> SnapshotsClient<Channel> {
        SnapshotsClient::new(self.0.clone())
    }

    pub fn secrets(&self) -> SecretControlClient<Channel> {
        SecretControlClient::new(self.0.clone())
    }

    pub fn environments(&self) -> EnvironmentControlClient<Channel> {
        EnvironmentControlClient::new(self.0.clone())
    }

    pub fn runs(&self) -> RunControlClient<Channel> {
        RunControlClient::new(self.0.clone())
    }

    pub fn sandboxes(&self) -> NodeSandboxClient<Channel> {
        NodeSandboxClient::new(self.0.clone())
    }
}

/// The agent's own words for an error, or [`NoAgent`] if it was the connection that failed.
pub fn explain(status: Status) -> anyhow::Error {
    // Of the calls that these commands make, only those that an agent does not know fail in this way.
    if status.code() == Code::Unimplemented {
        return Unserved.into();
    }
    if std::error::Error::source(&status).is_none() {
        return anyhow!(status.message().to_owned());
    }
    let advice = if nix::unistd::geteuid().is_root() {
        SEE_THE_LOG
    } else {
        "It serves root only; run this with sudo"
    };
    NoAgent::NotReachable { seen: "the connection to it was lost".into(), advice }.into()
}

pub async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    call.await.map(Response::into_inner).map_err(explain)
}

pub async fn prompt_answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let seen = format!("it holds its socket open, but gave no answer in {} s", ANSWER_TIME.as_secs());
    tokio::time::timeout(ANSWER_TIME, answer(call))
        .await
        .map_err(|_| NoAgent::NotReachable { seen, advice: SEE_THE_LOG })?
}
