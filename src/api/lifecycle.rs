//! `NodeLifecycle`.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use base::{
    quantity::GIB,
    text::{printable, quoted, without_quotations},
};
use host::clock;
use model::{
    dialect::Dialect,
    sandbox::{
        Ending, Environment,
        lease::{self, Lease},
    },
};
use node::{AllocationRequest, Order, Sandbox};
use tonic::{Request, Response, Status};
use wire::{
    allocation::{self, Resolved},
    execution::Labels,
    pb::{
        common::AllocationLifecycleState, lifecycle as pb, lifecycle::node_lifecycle_server::NodeLifecycle,
    },
};

use super::{Api, Caller, Reply, errors::OrStatus};

/// What a control plane charges for an allocation that names no memory. The node's books must agree.
const CONTRACT_MEMORY_REQUEST: u64 = 4 * GIB;
const MAX_GRACE_SECONDS: u64 = 3600;

impl Api {
    fn check_address(&self, allocation_id: &str, node_id: &str) -> Result<(), Status> {
        allocation::check_id("allocation_id", allocation_id).map_err(Status::invalid_argument)?;
        let own = &self.node.config.node_id;
        if !self.is_this_node(node_id) {
            return Err(Status::permission_denied(format!("this node is {own}, not {}", quoted(node_id))));
        }
        Ok(())
    }

    /// Until this succeeds nothing is stored, so a request that fails here can be made again.
    async fn allocate(
        &self,
        wanted: Arc<AllocationRequest>,
        config: pb::ResolvedExecutionConfig,
    ) -> Result<Arc<Sandbox>, Status> {
        let Resolved {
            environment_id,
            image: reference,
            digest,
            read_only,
            config,
            secret_paths,
            handover,
            credentials,
        } = allocation::resolve(config).map_err(Status::invalid_argument)?;
        let mut spec = self.spec(Some(config), &Labels::new(), read_only, secret_paths).await?;
        let named_memory = spec.request.requests.memory_bytes.or(spec.request.limits.memory_bytes);
        if matches!(self.caller, Caller::ControlPlane) && named_memory.is_none() {
            spec.charge.memory_bytes = CONTRACT_MEMORY_REQUEST;
        }
        let (_awaited, credentials) =
            (self.node.sandboxes.await_allocation(wanted.clone()), credentials.map(Arc::new));
        let (image, _hold) = self.import(&reference, true, credentials.clone()).await?;
        if digest.is_some_and(|digest| digest != image.digest) {
            return Err(Status::failed_precondition(format!(
                "the image's digest is {}, not image_digest",
                image.digest
            )));
        }
        let (namespace, labels, created_ms) = (String::new(), Labels::new(), clock::unix_millis());
        let environment = Environment {
            id: environment_id,
            namespace,
            labels,
            reference,
            read_only,
            image,
            created_ms,
            dialect: Dialect::A,
            login: None,
            owner: None,
            template: None,
        };
        let mut order = Order::for_allocation(spec, environment, wanted);
        order.handover = handover;
        let _holds = self.fetch_mounts(&mut order, true, credentials).await?;
        let place = self.node.admission.take_place().or_status()?;
        Ok(self.node.create(place, order).await.or_status()?.keep())
    }
}

#[tonic::async_trait]
impl NodeLifecycle for Api {
    async fn create_allocation(
        &self,
        request: Request<pb::CreateAllocationRequest>,
    ) -> Reply<pb::CreateAllocationResponse> {
        let pb::CreateAllocationRequest { allocation_id, node_id, config, execution_lease_ttl_seconds: ttl } =
            request.into_inner();
        self.check_address(&allocation_id, &node_id)?;
        if ttl < 0 || (ttl == 0 && self.is_remote()) {
            return Err(Status::invalid_argument("execution_lease_ttl_seconds must be positive"));
        }
        let (config, lease) =
            (config.unwrap_or_default(), Mutex::new(Lease(lease::deadline(clock::uptime(), ttl))));
        let (fingerprint, secrets_digest) = allocation::fingerprints(&config);
        let wanted =
            Arc::new(AllocationRequest { id: allocation_id.clone(), fingerprint, secrets_digest, lease });
        let sandbox = match self.node.admission.repeated(&wanted).await.or_status()? {
            Some(sandbox) => sandbox,
            None => self.allocate(wanted, config).await.inspect_err(|refusal| {
                let (allocation, cause) = (&allocation_id, without_quotations(refusal.message()));
                tracing::warn!(allocation, "allocation {allocation} is refused: {cause}")
            })?,
        };
        let record = sandbox.started().await;
        let verified = allocation::verification(&record).ok_or_else(|| {
            let cause = record.ending().map(Ending::explanation).unwrap_or_default();
            Status::failed_precondition(format!("it did not start: {}", printable(&cause)))
        })?;
        Ok(Response::new(pb::CreateAllocationResponse {
            allocation_id,
            capability_verification: Some(verified),
        }))
    }

    async fn delete_allocation(
        &self,
        request: Request<pb::DeleteAllocationRequest>,
    ) -> Reply<pb::DeleteAllocationResponse> {
        let pb::DeleteAllocationRequest {
            allocation_id,
            node_id,
            timeout_seconds,
            output_expires_at_unix_nano,
        } = request.into_inner();
        self.check_address(&allocation_id, &node_id)?;
        let (Ok(seconds), Ok(nanos)) =
            (u64::try_from(timeout_seconds), u64::try_from(output_expires_at_unix_nano))
        else {
            return Err(Status::invalid_argument("the time-out and the output's expiry cannot be negative"));
        };
        let (grace, expires_ms) =
            (Duration::from_secs(seconds.min(MAX_GRACE_SECONDS)), (nanos > 0).then_some(nanos / 1_000_000));
        let deleted = self.node.admission.delete_allocation(&allocation_id, grace, expires_ms).await;
        deleted.map_err(|error| Status::unavailable(printable(&format!("{error:#}"))))?;
        Ok(Response::new(pb::DeleteAllocationResponse {}))
    }

    async fn get_allocation_lifecycle(
        &self,
        request: Request<pb::GetAllocationLifecycleRequest>,
    ) -> Reply<pb::GetAllocationLifecycleResponse> {
        let (pb::GetAllocationLifecycleRequest { allocation_id: id, node_id }, sandboxes) =
            (request.into_inner(), &self.node.sandboxes);
        self.check_address(&id, &node_id)?;
        let is_awaited = sandboxes.awaited_allocations().contains(&id);
        match sandboxes.allocation(&id).map(|sandbox| sandbox.record()) {
            Some(record) if record.allocation().is_some_and(|one| !one.deleted) => {
                Ok(Response::new(allocation::lifecycle(&record)))
            }
            None if is_awaited => {
                let state = AllocationLifecycleState::Starting.into();
                Ok(Response::new(pb::GetAllocationLifecycleResponse { state, ..Default::default() }))
            }
            _ => Err(Status::not_found(format!("there is no allocation {}", quoted(&id)))),
        }
    }
}
