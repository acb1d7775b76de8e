//! `Agent`: the calls of holdfast's own.

use std::time::Duration;

use tonic::{Request, Response, Status};

use super::{Api, Replies, Reply, egress_log, internal};
use crate::{
    egressd::log::{Cursor, suggest},
    host::blocking,
    report::status,
    wire::pb::agent::{self as pb, agent_server::Agent},
};

#[tonic::async_trait]
impl Agent for Api {
    type ReadEgressLogStream = Replies<pb::EgressLogEntry>;

    async fn get_status(&self, _: Request<pb::GetStatusRequest>) -> Reply<pb::GetStatusResponse> {
        let api = self.clone();
        let json = blocking(move || {
            Ok(serde_json::to_string_pretty(&status::Status::gather(&api.node, api.link.as_deref())?)?)
        });
        Ok(Response::new(pb::GetStatusResponse { json: json.await.map_err(internal)? }))
    }

    async fn check_admission(
        &self,
        request: Request<pb::CheckAdmissionRequest>,
    ) -> Reply<pb::CheckAdmissionResponse> {
        let pb::CheckAdmissionRequest { config, rootfs_readonly, labels } = request.into_inner();
        let (node, spec) = (self.node.clone(), self.spec(config, &labels, rootfs_readonly)?);
        self.warmed_up().await?;
        blocking(move || node.sandboxes.check(&spec, None, &node.book.refresh(&node.sandboxes.machine)))
            .await?;
        Ok(Response::new(pb::CheckAdmissionResponse {}))
    }

    async fn get_import_progress(
        &self,
        request: Request<pb::GetImportProgressRequest>,
    ) -> Reply<pb::GetImportProgressResponse> {
        let progress = self.node.sandboxes.machine.images.progress(&request.get_ref().r#ref);
        let step = progress.map(|progress| progress.current()).unwrap_or_default();
        Ok(Response::new(pb::GetImportProgressResponse {
            step: step.name,
            done_bytes: step.done_bytes,
            total_bytes: step.total_bytes,
        }))
    }

    async fn stop_sandbox(&self, request: Request<pb::StopSandboxRequest>) -> Reply<pb::StopSandboxResponse> {
        let pb::StopSandboxRequest { id, grace_seconds } = request.into_inner();
        let record = self
            .node
            .sandboxes
            .find(&id)?
            .stop(Duration::from_secs(grace_seconds.into()))
            .await
            .map_err(internal)?;
        Ok(Response::new(pb::StopSandboxResponse { id: record.id.clone() }))
    }

    async fn signal_sandbox(
        &self,
        request: Request<pb::SignalSandboxRequest>,
    ) -> Reply<pb::SignalSandboxResponse> {
        let pb::SignalSandboxRequest { id, signal } = request.into_inner();
        if !(1..=64).contains(&signal) {
            return Err(Status::invalid_argument(format!("{signal} is not a signal")));
        }
        self.node
            .sandboxes
            .find(&id)?
            .signal(signal)
            .await
            .map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        Ok(Response::new(pb::SignalSandboxResponse {}))
    }

    async fn read_egress_log(
        &self,
        request: Request<pb::ReadEgressLogRequest>,
    ) -> Reply<Self::ReadEgressLogStream> {
        let pb::ReadEgressLogRequest { id, follow } = request.into_inner();
        let only = (!id.is_empty()).then(|| self.node.sandboxes.find(&id)).transpose()?;
        Ok(Response::new(egress_log::stream(self.node.sandboxes.clone(), only, follow)))
    }

    async fn suggest_egress_policy(
        &self,
        request: Request<pb::SuggestEgressPolicyRequest>,
    ) -> Reply<pb::SuggestEgressPolicyResponse> {
        let record = self.node.sandboxes.find(&request.get_ref().id)?.record();
        let dir = self.node.sandboxes.machine.layout.egress_log(&record.id);
        let toml = blocking(move || {
            suggest::policy_file(&record.spec.request.policy, &Cursor::default().read(&dir))
        })
        .await;
        Ok(Response::new(pb::SuggestEgressPolicyResponse { toml }))
    }
}
