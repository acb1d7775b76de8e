//! The gRPC services on the local socket, and the monitoring port.

mod agent;
mod egress_log;
mod environments;
mod monitoring;
mod output;
mod runs;
mod socket;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::stream::BoxStream;
pub use socket::Socket;
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status, transport::Server};

use crate::{
    capability::admission::Refusal,
    input::text::printable,
    node::Node,
    report::control_plane::Link,
    sandbox::{CreateError, LookupError},
    wire::pb::{
        agent::agent_server::AgentServer, environment::environment_control_server::EnvironmentControlServer,
        run::run_control_server::RunControlServer, sandbox::node_sandbox_server::NodeSandboxServer,
    },
};

/// Work that comes while the node is still testing itself waits this long for the result.
const WARM_UP_TIME: Duration = Duration::from_secs(60);
const MAX_LABEL_BYTES: usize = 16 << 10;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Api {
    pub node: Arc<Node>,
    pub link: Option<Arc<Link>>,
    /// Calls off the imports that are under way.
    pub stopping: CancellationToken,
}

impl Api {
    pub async fn serve(self, socket: &Socket) -> Result<()> {
        let server = Server::builder()
            .add_service(AgentServer::new(self.clone()))
            .add_service(EnvironmentControlServer::new(self.clone()))
            .add_service(RunControlServer::new(self.clone()))
            .add_service(NodeSandboxServer::new(self));
        Ok(server.serve_with_incoming(socket.connections()?).await?)
    }

    async fn warmed_up(&self) -> Result<(), Status> {
        if self.node.book.ready_within(WARM_UP_TIME).await {
            Ok(())
        } else {
            Err(CreateError::from(Refusal::Warming).into())
        }
    }
}

fn internal(error: anyhow::Error) -> Status {
    Status::internal(printable(&format!("{error:#}")))
}

/// They are stored with every record, so their size is bounded.
fn check_labels(namespace: &str, labels: &BTreeMap<String, String>) -> Result<(), Status> {
    if namespace.len() + labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
        > MAX_LABEL_BYTES
    {
        return Err(Status::invalid_argument(
            "the namespace and the labels together are over the limit of 16 KiB",
        ));
    }
    Ok(())
}

impl From<CreateError> for Status {
    fn from(error: CreateError) -> Self {
        let message = printable(&error.to_string());
        match error {
            CreateError::Invalid(_) => Self::invalid_argument(message),
            CreateError::Refused(Refusal::Capability { .. }) => Self::failed_precondition(message),
            CreateError::Refused(Refusal::Capacity { .. }) => Self::resource_exhausted(message),
            CreateError::Refused(Refusal::Warming | Refusal::Draining) | CreateError::Closed => {
                Self::unavailable(message)
            }
            CreateError::Host(_) => Self::internal(message),
        }
    }
}

impl From<LookupError> for Status {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::Unknown(_) => Self::not_found(error.to_string()),
            LookupError::Ambiguous(_) => Self::invalid_argument(error.to_string()),
        }
    }
}
