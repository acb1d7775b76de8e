//! What the kubelet asks of the agent, and staying registered with it.

use std::{collections::BTreeMap, convert::Infallible, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use base::{blocking, files, text::printable};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use hyper::server::conn::http2::Builder;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use model::config::{DEFAULT_SOCKET, PATIENCE_VARIABLE};
use tokio::{net::UnixListener, sync::watch, task::JoinSet};
use tonic::{Request, Response, Status};
use wire::pb::device_plugin::{
    self as pb,
    device_plugin_server::{DevicePlugin, DevicePluginServer},
};

use super::{calls, pods::Pods, slots::Slot};

/// A pod whose command gave up would end, and its sandboxes with it. This covers an upgrade that is rolled back.
const UPGRADE_TIME: &str = "5m";
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Looks without the kubelet's watch, after which it is taken to have dropped the plugin.
const PATIENCE: u32 = 10;

#[derive(Clone)]
pub struct Service {
    pub pods: Arc<Pods>,
    /// Its receivers are the kubelet's watches.
    pub slots: watch::Sender<Vec<Slot>>,
}

/// Removes the socket's file when it is dropped, as it is when the agent stops.
struct Bound<'a>(&'a Path);

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        std::fs::remove_file(self.0).ok();
    }
}

impl Service {
    /// Serves for as long as this kubelet knows of it. One that starts removes every plugin's socket.
    pub async fn attend(
        &self,
        kubelet_dir: &Path,
        resource: &str,
        on_registered: impl FnOnce(),
    ) -> Result<Infallible> {
        let endpoint = format!("{}.sock", resource.replace('/', "-"));
        let path = kubelet_dir.join(calls::PLUGINS).join(&endpoint);
        let stale = path.clone();
        blocking(move || files::remove(&stale)).await?;
        let listener = UnixListener::bind(&path).with_context(|| {
            format!("cannot listen on {}; is kubernetes.kubelet_dir the kubelet's?", path.display())
        })?;
        let _bound = Bound(&path);
        let stay_known = async {
            calls::register(kubelet_dir, &endpoint, resource).await?;
            on_registered();
            let mut unwatched = 0;
            while unwatched < PATIENCE && tokio::fs::try_exists(&path).await? {
                tokio::time::sleep(LOOK_INTERVAL).await;
                unwatched = if self.slots.receiver_count() == 0 { unwatched + 1 } else { 0 };
            }
            bail!("the kubelet has stopped, or started again")
        };
        tokio::select! {
            failure = stay_known => failure,
            failure = self.serve(&listener) => failure,
        }
    }

    async fn serve(&self, listener: &UnixListener) -> Result<Infallible> {
        let mut connections = JoinSet::new();
        loop {
            let (stream, _) = listener.accept().await.context("cannot accept the kubelet's connection")?;
            while connections.try_join_next().is_some() {}
            // Whoever may allocate can make itself a client.
            if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
                let service = TowerToHyperService::new(DevicePluginServer::new(self.clone()));
                connections.spawn(
                    Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service),
                );
            }
        }
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<pb::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<pb::Empty>,
    ) -> Result<Response<pb::DevicePluginOptions>, Status> {
        Ok(Response::new(pb::DevicePluginOptions {}))
    }

    async fn list_and_watch(
        &self,
        _: Request<pb::Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let device = |Slot { id, is_healthy }| pb::Device {
            id,
            health: if is_healthy { "Healthy" } else { "Unhealthy" }.into(),
        };
        let mut slots = self.slots.subscribe();
        slots.mark_changed();
        let lists = stream::unfold(slots, move |mut slots| async move {
            slots.changed().await.ok()?;
            let devices = slots.borrow_and_update().iter().cloned().map(device).collect();
            Some((Ok(pb::ListAndWatchResponse { devices }), slots))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn allocate(
        &self,
        request: Request<pb::AllocateRequest>,
    ) -> Result<Response<pb::AllocateResponse>, Status> {
        let mut container_responses = Vec::new();
        for wanted in request.into_inner().container_requests {
            let is_offered = |id: &String| self.slots.borrow().iter().any(|slot| slot.id == *id);
            if wanted.devices_ids.is_empty() || !wanted.devices_ids.iter().all(is_offered) {
                return Err(Status::invalid_argument(
                    "the request must name slots that holdfast has offered",
                ));
            }
            let dir = self.pods.admit(wanted.devices_ids.into_iter().collect()).await;
            let dir = dir.map_err(|error| Status::internal(printable(&format!("holdfast: {error:#}"))))?;
            let mount = pb::Mount {
                container_path: DEFAULT_SOCKET.rsplit_once('/').unwrap_or_default().0.into(),
                host_path: dir.display().to_string(),
                read_only: true,
            };
            let envs = BTreeMap::from(
                [("HOLDFAST_SOCKET", DEFAULT_SOCKET), (PATIENCE_VARIABLE, UPGRADE_TIME)]
                    .map(|(name, value)| (name.into(), value.into())),
            );
            container_responses.push(pb::ContainerAllocateResponse { envs, mounts: vec![mount] });
        }
        Ok(Response::new(pb::AllocateResponse { container_responses }))
    }
}
