//! Which services are served where.

use std::{
    future::{pending, ready},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use axum::{
    Router,
    body::Body,
    extract::Request,
    middleware::{self, Next},
    response::Response,
    routing::{MethodRouter, any},
};
use base::text::quoted;
use cluster::{
    control_plane::spiffe::{self, Holder},
    kubelet::Door,
};
use futures_util::FutureExt;
use model::confinement::Confinement;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, server::NamedService, service::Routes};
use tonic_health::{
    ServingStatus,
    server::{HealthReporter, health_reporter},
};
use wire::{
    dialects::encoded_descriptors,
    pb::{
        admin::{admin_reliability_server::AdminReliabilityServer, node_admin_server::NodeAdminServer},
        agent::{
            agent_server::AgentServer, sandboxes_server::SandboxesServer, snapshots_server::SnapshotsServer,
        },
        environment::environment_control_server::EnvironmentControlServer,
        lifecycle::node_lifecycle_server::NodeLifecycleServer,
        relay::tunnel_relay_server::TunnelRelayServer,
        run::run_control_server::RunControlServer,
        sandbox::node_sandbox_server::NodeSandboxServer,
        secret::secret_control_server::SecretControlServer,
        tunnel::tunnel_control_server::TunnelControlServer,
    },
};

use super::{
    Api, Caller, Socket,
    clients::{Clients, Rights},
    dialects,
    files::MAX_MESSAGE_BYTES,
    tls::{Listener, Welcome},
};
use crate::metrics;

const EVERYWHERE: [&str; 10] = [
    EnvironmentControlServer::<Api>::NAME,
    RunControlServer::<Api>::NAME,
    NodeSandboxServer::<Api>::NAME,
    NodeAdminServer::<Api>::NAME,
    AdminReliabilityServer::<Api>::NAME,
    SandboxesServer::<Api>::NAME,
    SnapshotsServer::<Api>::NAME,
    SecretControlServer::<Api>::NAME,
    TunnelControlServer::<Api>::NAME,
    TunnelRelayServer::<Api>::NAME,
];

/// For a client that has no rights to be told why. It then gives up its place among the connections.
const REFUSAL_TIME: Duration = Duration::from_secs(10);

pub(super) fn node_sandbox(api: Api) -> NodeSandboxServer<Api> {
    NodeSandboxServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

impl Api {
    pub async fn serve(
        self,
        socket: &Socket,
        clients: Option<Listener>,
        cluster: Option<Listener>,
    ) -> Result<()> {
        let clients = async {
            let Some(listener) = clients else { return Ok(()) };
            let api = self.for_caller(Caller::Client);
            let common = api.common_routes()?;
            listener.serve(move |peer| api.clone().welcome(common.clone(), peer)).await
        };
        let cluster = async {
            let (Some(listener), api) = (cluster, self.clone()) else { return Ok(()) };
            let welcome = move |peer| Welcome { routes: api.cluster_routes(&peer), until: pending().boxed() };
            listener.serve(move |peer| ready(welcome(peer))).await
        };
        let pods = async {
            let Some(plugin) = self.plugin.clone() else { return Ok(()) };
            plugin.run(self.node.clone(), self.for_caller(Caller::Pod).door()?).map(Ok).await
        };
        tokio::try_join!(socket.serve(self.routes(self.common_routes()?)), clients, cluster, pods).map(drop)
    }

    fn confined_to(&self, confinement: Confinement) -> Self {
        Self { confinement: Some(Arc::new(confinement)), ..self.clone() }
    }

    async fn welcome(self, common: Routes, peer: Holder) -> Welcome {
        let clients = Clients::within(&self.node.config.api.tls_dir);
        let rights = clients.rights_of(&peer).await;
        let routes = match &rights {
            Rights::All => self.routes(common),
            Rights::Confined(confinement) => self.confined_to(confinement.clone()).routes(common),
            &Rights::None(why) => {
                let refuse = move || async move { Status::unauthenticated(why).into_http::<Body>() };
                return Welcome {
                    routes: Router::new().fallback(refuse),
                    until: sleep(REFUSAL_TIME).boxed(),
                };
            }
        };
        Welcome { routes, until: async move { clients.until_changed(&peer, &rights).await }.boxed() }
    }

    fn door(self) -> Result<Door> {
        let common = self.common_routes()?;
        Ok(Arc::new(move |confinement, path| {
            let (socket, closed) =
                (Socket::bind_for_a_pod(path, confinement.quota.sandboxes)?, CancellationToken::new());
            let routes = self.confined_to(confinement).routes(common.clone());
            tokio::spawn(closed.clone().run_until_cancelled_owned(async move { socket.serve(routes).await }));
            Ok(closed.drop_guard())
        }))
    }

    /// Every node and service of the cluster has a certificate from its authority. Two may call.
    fn cluster_routes(&self, peer: &Holder) -> Router {
        let cluster = self.node.config.control_plane.cluster.as_deref().unwrap_or_default();
        let (control_plane, gateway) = (spiffe::control_plane(cluster), spiffe::gateway(cluster));
        let only =
            |name: &str, service: MethodRouter| Router::new().route(&format!("/{name}/{{method}}"), service);
        let routes = if peer.must_be(&control_plane).is_ok() {
            let service = NodeLifecycleServer::new(self.for_caller(Caller::ControlPlane));
            only(NodeLifecycleServer::<Self>::NAME, MethodRouter::new().fallback_service(service))
        } else if peer.must_be(&gateway).is_ok() {
            let api = self.clone();
            only(NodeSandboxServer::<Self>::NAME, any(move |request| api.for_the_gateway(request)))
        } else {
            let name = quoted(peer.name.as_deref().unwrap_or("a certificate without one URI"));
            tracing::warn!("{name} has connected to control_plane.listen, and may call nothing there");
            Router::new()
        };
        let refusal =
            format!("here only {control_plane} may call NodeLifecycle, and only {gateway} NodeSandbox");
        let refuse = move || async { Status::permission_denied(refusal).into_http::<Body>() };
        self.layered(routes).fallback(refuse)
    }

    /// Health and reflection, which are the same for all callers of one kind.
    fn common_routes(&self) -> Result<Routes> {
        let agent = self.has_the_commands().then_some(AgentServer::<Self>::NAME);
        let lifecycle = (!self.is_remote()).then_some(NodeLifecycleServer::<Self>::NAME);
        let names: Vec<&str> = EVERYWHERE.into_iter().chain(agent).chain(lifecycle).collect();
        let reflection = || {
            let described = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(encoded_descriptors(self.node.config.api.dialect))
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            names
                .iter()
                .chain(&["grpc.health.v1.Health"])
                .fold(described, |builder, name| builder.with_service_name(*name))
        };
        let (reporter, health) = health_reporter();
        let routes = Routes::new(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        tokio::spawn(self.clone().report_health(reporter, names));
        Ok(routes)
    }

    /// Whether the caller is where the command line can run.
    fn has_the_commands(&self) -> bool {
        matches!(self.caller, Caller::Root | Caller::Pod)
    }

    fn routes(&self, common: Routes) -> Router {
        let mut routes = common
            .add_service(EnvironmentControlServer::new(self.clone()))
            .add_service(RunControlServer::new(self.clone()))
            .add_service(node_sandbox(self.clone()))
            .add_service(NodeAdminServer::new(self.clone()))
            .add_service(AdminReliabilityServer::new(self.clone()))
            .add_service(SandboxesServer::new(self.clone()))
            .add_service(SnapshotsServer::new(self.clone()))
            .add_service(SecretControlServer::new(self.clone()))
            .add_service(TunnelControlServer::new(self.clone()))
            .add_service(TunnelRelayServer::new(self.clone()));
        if self.has_the_commands() {
            routes = routes.add_service(AgentServer::new(self.clone()));
        }
        if !self.is_remote() {
            routes = routes.add_service(NodeLifecycleServer::new(self.clone()));
        }
        self.layered(routes.into_axum_router())
    }

    fn layered(&self, routes: Router) -> Router {
        routes
            .layer(middleware::from_fn(explain_unimplemented))
            .layer(middleware::from_fn_with_state(self.node.config.api.dialect, dialects::translate))
            .layer(middleware::from_fn(count))
    }

    /// The node as a whole is serving when `/health` says so, and each service once it is ready.
    async fn report_health(self, reporter: HealthReporter, services: Vec<&str>) {
        let status = |is_serving| if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        let (mut changes, mut told) = (self.node.ledger.changes(), None);
        loop {
            let snapshot = changes.borrow_and_update().clone();
            let now @ (is_healthy, is_ready) = (self.node.is_healthy(&snapshot), snapshot.ready);
            if told.replace(now) != Some(now) {
                reporter.set_service_status("", status(is_healthy)).await;
                for service in &services {
                    reporter.set_service_status(service, status(is_ready)).await;
                }
            }
            if changes.changed().await.is_err() {
                return;
            }
        }
    }
}

/// By how the reply begins: a stream that fails later is not counted again.
async fn count(request: Request, next: Next) -> Response {
    let method = dialects::method(request.uri().path());
    let response = next.run(request).await;
    let code = Status::from_header_map(response.headers()).map_or(Code::Ok, |status| status.code());
    metrics::count_call(method.as_ref().map_or("other", |method| method.name()), code);
    response
}

/// tonic answers a call that it does not know with a bare code.
async fn explain_unimplemented(request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    let status = Status::from_header_map(response.headers());
    if !status.is_some_and(|status| status.code() == Code::Unimplemented && status.message().is_empty()) {
        return response;
    }
    let message = match uri.path() {
        path if path.contains("/ComputerUse") => "holdfast has no computer use".into(),
        path => format!(
            "{} is not served here: holdfast is one node, and not a whole control plane",
            quoted(path)
        ),
    };
    Status::unimplemented(message).into_http::<Body>()
}
