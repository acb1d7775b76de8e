//! `NodeAdmin`'s reading calls, for the one node that there is.

use std::time::SystemTime;

use base::text::quoted;
use model::{capability::Feature, capability::Key, dialect::Dialect, sandbox::Phase};
use tonic::{Request, Response, Status};
use wire::pb::{
    admin as pb,
    admin::{AdminNodeLifecycleStatus as Lifecycle, node_admin_server::NodeAdmin},
};

use super::{Api, Reply, dialects::Speaker, errors::OrStatus};

#[tonic::async_trait]
impl NodeAdmin for Api {
    async fn list_admin_nodes(
        &self,
        request: Request<pb::ListAdminNodesRequest>,
    ) -> Reply<pb::ListAdminNodesResponse> {
        let (node, now) = (&self.node, SystemTime::now());
        let is_wanted = [Lifecycle::Unspecified, Lifecycle::Active]
            .map(i32::from)
            .contains(&request.get_ref().lifecycle_status);
        let own = pb::AdminNode {
            node_id: node.config.node_id.clone(),
            lifecycle_status: Lifecycle::Active.into(),
            heartbeat_fresh: true,
            summary_fresh: true,
            axnoded_ready: node.ledger.snapshot().ready,
            admitted_at: now.checked_sub(node.started.elapsed()).map(Into::into),
            last_heartbeat_at: Some(now.into()),
            ..Default::default()
        };
        Ok(Response::new(pb::ListAdminNodesResponse {
            nodes: is_wanted.then_some(own).into_iter().collect(),
        }))
    }

    async fn get_node_capability_snapshot(
        &self,
        request: Request<pb::GetNodeCapabilitySnapshotRequest>,
    ) -> Reply<pb::GetNodeCapabilitySnapshotResponse> {
        let (wanted, own) = (&request.get_ref().node_id, &self.node.config.node_id);
        if !self.is_this_node(wanted) {
            return Err(Status::not_found(format!("there is no node {}; this one is {own}", quoted(wanted))));
        }
        let now = self.node.ledger.snapshot();
        let mut snapshot = wire::capability::snapshot(&now);
        // A peer that does not know this capability would reject the whole snapshot.
        let known = self
            .node
            .config
            .capability_for(Feature::Files)
            .ok()
            .filter(|_| Speaker::of(&request).speaks(Dialect::C));
        snapshot.observations.extend(
            known.and_then(|own| now.get(Key::Extension(own))).map(wire::capability::rootfs_snapshot),
        );
        Ok(Response::new(pb::GetNodeCapabilitySnapshotResponse { snapshot: Some(snapshot) }))
    }

    async fn get_allocation_capability_diagnostics(
        &self,
        request: Request<pb::GetAllocationCapabilityDiagnosticsRequest>,
    ) -> Reply<pb::GetAllocationCapabilityDiagnosticsResponse> {
        let record =
            self.node.sandboxes.find(self.owner(), &request.get_ref().allocation_id).or_status()?.record();
        Ok(Response::new(pb::GetAllocationCapabilityDiagnosticsResponse {
            allocation_id: record.allocation_id().into(),
            node_id: self.node.config.node_id.clone(),
            requirements: wire::capability::requirements(&record),
            condition_set: (record.phase != Phase::Starting).then(|| wire::capability::conditions(&record)),
        }))
    }
}
