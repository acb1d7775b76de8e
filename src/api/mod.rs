//! The gRPC services, on the local socket and over mutual TLS, and the monitoring port.

mod access;
mod admin;
mod agent;
mod archives;
pub mod authority;
pub mod clients;
mod confinement;
mod connection;
mod connection_limit;
mod deadline;
mod dialects;
mod egress_log;
mod environments;
mod errors;
mod files;
mod forks;
pub mod issuing;
mod lifecycle;
mod monitoring;
mod node_sandbox;
mod orders;
mod output;
mod pages;
mod pass;
pub mod plain_http;
mod policies;
mod ports;
mod process;
mod reliability;
mod runs;
mod sandboxes;
mod sealed_outputs;
mod secrets;
mod server;
mod snapshots;
mod socket;
pub mod tls;
mod tunnel_calls;
mod tunnels;
mod unclaimed;

use base::Lane;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cluster::{control_plane::Link, kubelet::Plugin, kubernetes::Publisher};
use errors::{IntoStatus, OrStatus};
use futures_util::stream::BoxStream;
use model::{capability::admission::Refusal, confinement::Confinement};
use node::{CreateError, Node, Sandbox};
pub use socket::Socket;
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};
pub use tunnels::Tunnels;

use crate::status;

/// Work that comes while the node is still testing itself waits this long for the result.
const WARM_UP_TIME: Duration = Duration::from_secs(60);
const MAX_LABEL_BYTES: usize = 16 << 10;

/// Users' short reads and writes of the disk. However many call at once, they take this many threads.
static CALLS: Lane = Lane::new(8);
/// `status` and the like wait behind none of those.
static DIAGNOSES: Lane = Lane::new(4);

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Api {
    pub node: Arc<Node>,
    pub link: Option<Arc<Link>>,
    pub publisher: Option<Arc<Publisher>>,
    pub plugin: Option<Arc<Plugin>>,
    /// Calls off the imports that are under way.
    pub stopping: CancellationToken,
    pub caller: Caller,
    pub confinement: Option<Arc<Confinement>>,
    pub unclaimed: Arc<unclaimed::Unclaimed>,
    pub tunnels: Arc<Tunnels>,
}

#[derive(Clone)]
pub enum Caller {
    /// On the local socket.
    Root,
    /// On `api.listen`.
    Client,
    /// On a socket of its own, from the device plugin.
    Pod,
    ControlPlane,
    Gateway(pass::Pass),
}

impl Api {
    /// Blocks, briefly.
    fn status(&self) -> anyhow::Result<status::Status> {
        let mut status = status::Status::gather(&self.node, self.link.as_deref(), self.publisher.as_deref())?;
        status.warnings.extend(self.unclaimed.warning());
        status.warnings.extend(
            self.plugin.iter().flat_map(|plugin| plugin.tasks()).filter_map(|(_, task)| task.warning()),
        );
        status.device_plugin = self.plugin.as_deref().map(Plugin::status);
        Ok(status)
    }

    fn is_remote(&self) -> bool {
        !matches!(self.caller, Caller::Root)
    }

    /// A request that names no node is for this one.
    fn is_this_node(&self, node_id: &str) -> bool {
        node_id.is_empty() || node_id.eq_ignore_ascii_case(&self.node.config.node_id)
    }

    fn for_caller(&self, caller: Caller) -> Self {
        Self { caller, ..self.clone() }
    }

    /// Every call of `NodeSandbox` finds its sandbox here, so none can get around a grant.
    fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>, Status> {
        match &self.caller {
            Caller::Gateway(pass) => pass.enter(id, &self.node.sandboxes),
            _ => self.named_run(id),
        }
    }

    fn named_run(&self, id: &str) -> Result<Arc<Sandbox>, Status> {
        let sandbox = self.node.sandboxes.find(self.owner(), id).or_status()?;
        self.unclaimed.claim(&sandbox.record().id);
        Ok(sandbox)
    }

    async fn warmed_up(&self) -> Result<(), Status> {
        if self.node.ledger.ready_within(WARM_UP_TIME).await {
            Ok(())
        } else {
            Err(CreateError::from(Refusal::Warming).into_status())
        }
    }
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
