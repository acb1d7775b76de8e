//! `RunControl`.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::{Request, Response, Status};

use super::{Api, Replies, Reply, check_labels, internal};
use crate::{
    host::blocking,
    input::text::quoted,
    sandbox::{Order, Record, Spec},
    wire::{
        self,
        execution::{self, Labels},
        pb::{
            common::ExecutionConfig,
            run::{self as pb, run_control_server::RunControl},
        },
    },
};

const MAX_PAGE_SIZE: usize = 200;
/// A page closes at this size, which keeps it under the 4 MiB that gRPC clients accept.
const PAGE_BYTES: usize = 1 << 20;

impl Api {
    pub(super) fn spec(
        &self,
        config: Option<ExecutionConfig>,
        labels: &Labels,
        read_only: bool,
    ) -> Result<Spec, Status> {
        let (config, node) = (config.unwrap_or_default(), &self.node.config);
        if let Some(feature) = execution::unsupported(&config) {
            return Err(Status::unimplemented(format!("this node does not support {feature}")));
        }
        let mut selector = config.placement.iter().flat_map(|placement| &placement.node_selector);
        if let Some((name, value)) = selector.find(|(name, value)| node.labels.get(*name) != Some(value)) {
            return Err(Status::failed_precondition(format!(
                "this node does not have the label {}",
                quoted(&format!("{name}={value}"))
            )));
        }
        execution::decode(config, labels, read_only)
            .and_then(|request| Spec::new(request, &node.sandbox))
            .map_err(Status::invalid_argument)
    }

    fn run(&self, record: &Record) -> Option<pb::Run> {
        Some(wire::run::run(record, &self.node.config))
    }
}

/// Sorts as the runs were created, and serves as the cursor.
fn position(record: &Record) -> String {
    format!("{:020}-{}", record.created_ms, record.id)
}

#[tonic::async_trait]
impl RunControl for Api {
    type WatchRunStream = Replies<pb::WatchRunResponse>;

    async fn create_run(&self, request: Request<pb::CreateRunRequest>) -> Reply<pb::CreateRunResponse> {
        let pb::CreateRunRequest { namespace, environment_id, config, labels } = request.into_inner();
        check_labels(&namespace, &labels)?;
        let environment = self.environment(environment_id).await?;
        let spec = self.spec(config, &labels, environment.read_only)?;
        self.warmed_up().await?;
        let (node, order) =
            (self.node.clone(), Order { spec, environment: Some(environment), namespace, labels });
        let sandbox =
            blocking(move || node.sandboxes.create(order, &node.book.refresh(&node.sandboxes.machine)))
                .await?;
        Ok(Response::new(pb::CreateRunResponse { run: self.run(&sandbox.record()) }))
    }

    async fn get_run(&self, request: Request<pb::GetRunRequest>) -> Reply<pb::GetRunResponse> {
        let sandbox = self.node.sandboxes.find(&request.get_ref().run_id)?;
        Ok(Response::new(pb::GetRunResponse { run: self.run(&sandbox.record()) }))
    }

    async fn watch_run(&self, request: Request<pb::WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        let pb::WatchRunRequest { run_id, after_version } = request.into_inner();
        let start = (
            self.clone(),
            self.node.sandboxes.find(&run_id)?.watch_record(),
            u64::try_from(after_version).unwrap_or(0),
        );
        let versions = stream::unfold(start, |(api, mut records, seen)| async move {
            let record = records
                .wait_for(|record| record.version > seen || record.ending().is_some())
                .await
                .ok()?
                .clone();
            (record.version > seen)
                .then(|| (Ok(pb::WatchRunResponse { run: api.run(&record) }), (api, records, record.version)))
        });
        Ok(Response::new(versions.boxed()))
    }

    async fn list_runs(&self, request: Request<pb::ListRunsRequest>) -> Reply<pb::ListRunsResponse> {
        let filter = request.into_inner().filter.unwrap_or_default();
        let mut records = self.node.sandboxes.records();
        records.retain(|record| {
            (filter.namespace.is_empty() || filter.namespace == record.namespace)
                && (filter.statuses.is_empty() || filter.statuses.contains(&wire::run::status(record).into()))
                && filter.labels.iter().all(|(name, value)| record.labels.get(name) == Some(value))
                && (filter.cursor.is_empty() || position(record) < filter.cursor)
        });
        records.sort_by_cached_key(|record| std::cmp::Reverse(position(record)));
        let size = usize::try_from(filter.page_size)
            .ok()
            .filter(|size| (1..MAX_PAGE_SIZE).contains(size))
            .unwrap_or(MAX_PAGE_SIZE);
        let (mut page, mut bytes) = (pb::ListRunsResponse::default(), 0);
        for record in &records {
            page.runs.extend(self.run(record).inspect(|run| bytes += run.encoded_len()));
            if (page.runs.len() == size || bytes >= PAGE_BYTES) && page.runs.len() < records.len() {
                page.next_cursor = position(record);
                break;
            }
        }
        Ok(Response::new(page))
    }

    async fn cancel_run(&self, request: Request<pb::CancelRunRequest>) -> Reply<pb::CancelRunResponse> {
        let record = self
            .node
            .sandboxes
            .find(&request.get_ref().run_id)?
            .stop(Duration::ZERO)
            .await
            .map_err(internal)?;
        Ok(Response::new(pb::CancelRunResponse { run: self.run(&record) }))
    }
}
