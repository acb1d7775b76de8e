//! `RunControl`.

use std::{sync::Arc, time::Duration};

use base::text::quoted;
use futures_util::{StreamExt, stream};
use image::{DockerConfig, Hold};
use model::sandbox::{
    self, EndReason, Handover, Record, Spec,
    mounts::{Mount, Source},
};
use node::Order;
use runtime::host_dirs::allowed_host_dir;
use tonic::{Request, Status};
use wire::{
    execution::{self, Labels},
    pb::{common::ExecutionConfig, run as pb, run::run_control_server::RunControl},
};

use super::{
    Api, CALLS, Replies, Reply, check_labels,
    deadline::Deadline,
    dialects::{Speaker, reply},
    errors::{OrStatus, internal},
    pages,
};

impl Api {
    pub(super) async fn spec(
        &self,
        config: Option<ExecutionConfig>,
        labels: &Labels,
        read_only: bool,
        secret_paths: Vec<String>,
    ) -> Result<Spec, Status> {
        let (config, node) = (config.unwrap_or_default(), &self.node.config);
        // Ignoring them would run the workload without something that it asked for.
        if !config.secret_env.is_empty() || !config.secret_files.is_empty() {
            return Err(Status::unimplemented(
                "this node stores no secrets, so it has none by id; `holdfast run --secret-env` passes one by value",
            ));
        }
        if let Some(placement) =
            config.placement.as_ref().filter(|placement| !placement.node_selector.is_empty())
        {
            let node = self.node.clone();
            let own = CALLS.run(move || node.labels()).await;
            if let Some((name, value)) =
                placement.node_selector.iter().find(|(name, value)| own.get(*name) != Some(value))
            {
                let label = quoted(&format!("{name}={value}"));
                return Err(Status::failed_precondition(format!(
                    "this node does not have the label {label}"
                )));
            }
        }
        let request = execution::decode(config, labels, read_only).map_err(Status::invalid_argument)?;
        if request.host_network && !node.sandbox.allow_host_network {
            return Err(Status::permission_denied(
                "host networking is off on this node; sandbox.allow_host_network turns it on",
            ));
        }
        Spec::new(sandbox::Request { secret_paths, ..request }, &node.sandbox)
            .map_err(Status::invalid_argument)
    }

    pub(super) async fn start_run(
        &self,
        request: pb::CreateRunRequest,
        secret_paths: Vec<String>,
        handover: Handover,
        speaker: Speaker,
        deadline: Deadline,
    ) -> Reply<pb::CreateRunResponse> {
        let pb::CreateRunRequest { namespace, environment_id, config, labels } = request;
        check_labels(&namespace, &labels)?;
        let place = self.node.admission.take_place().or_status()?;
        let mut environment = self.environment(environment_id).await?;
        let dialect = speaker.dialect_for(environment.dialect);
        environment.dialect = dialect;
        let spec = self.spec(config, &labels, environment.read_only, secret_paths).await?;
        let mut order = Order::for_user(spec, environment);
        (order.namespace, order.labels, order.handover) = (namespace, labels, handover);
        let _holds = self.fetch_mounts(&mut order, false, None).await?;
        let sandbox = deadline.run(self.node.create(place, order)).await?.or_status()?.keep();
        self.unclaimed.watch(sandbox.clone(), &speaker);
        Ok(reply(pb::CreateRunResponse { run: self.run(&sandbox.record()) }, [dialect]))
    }

    /// Finds what the order mounts. The rest is as for [`Self::import`].
    pub(super) async fn fetch_mounts(
        &self,
        order: &mut Order,
        outlive: bool,
        credentials: Option<Arc<DockerConfig>>,
    ) -> Result<Vec<Hold>, Status> {
        self.warmed_up().await?;
        let mut holds = Vec::new();
        for wanted in &order.spec.request.mounts {
            let source = match wanted.host_dir() {
                Some(dir) => {
                    let (dir, config) = (dir.to_owned(), self.node.config.clone());
                    Source::Host(
                        CALLS
                            .run(move || allowed_host_dir(&dir, &config))
                            .await
                            .map_err(Status::permission_denied)?,
                    )
                }
                None => {
                    let (image, hold) = self.import(&wanted.image, outlive, credentials.clone()).await?;
                    holds.push(hold);
                    Source::Image(image)
                }
            };
            order.mounts.push(Mount { target: wanted.target.clone(), source });
        }
        Ok(holds)
    }

    fn run(&self, record: &Record) -> Option<pb::Run> {
        Some(wire::run::run(record, &self.node.config))
    }
}

#[tonic::async_trait]
impl RunControl for Api {
    type WatchRunStream = Replies<pb::WatchRunResponse>;

    async fn create_run(&self, request: Request<pb::CreateRunRequest>) -> Reply<pb::CreateRunResponse> {
        let (speaker, deadline) = (Speaker::of(&request), Deadline::of(&request));
        self.start_run(request.into_inner(), Vec::new(), Handover::default(), speaker, deadline).await
    }

    async fn get_run(&self, request: Request<pb::GetRunRequest>) -> Reply<pb::GetRunResponse> {
        let record = self.named_run(&request.get_ref().run_id)?.record();
        Ok(reply(pb::GetRunResponse { run: self.run(&record) }, [record.dialect()]))
    }

    async fn watch_run(&self, request: Request<pb::WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        let pb::WatchRunRequest { run_id, after_version } = request.into_inner();
        let sandbox = self.named_run(&run_id)?;
        let start = (self.clone(), sandbox.watch_record(), u64::try_from(after_version).unwrap_or(0));
        let versions = stream::unfold(start, |(api, mut records, seen)| async move {
            let record = records
                .wait_for(|record| record.version > seen || record.ending().is_some())
                .await
                .ok()?
                .clone();
            (record.version > seen)
                .then(|| (Ok(pb::WatchRunResponse { run: api.run(&record) }), (api, records, record.version)))
        });
        Ok(reply(versions.boxed(), [sandbox.record().dialect()]))
    }

    async fn list_runs(&self, request: Request<pb::ListRunsRequest>) -> Reply<pb::ListRunsResponse> {
        let filter = request.into_inner().filter.unwrap_or_default();
        let mut records = self.node.sandboxes.records();
        records.retain(|record| {
            pages::matches(&filter.namespace, &filter.labels, &record.namespace, &record.labels)
                && (filter.statuses.is_empty() || filter.statuses.contains(&wire::run::status(record).into()))
        });
        let (runs, next_cursor) = pages::page(
            &mut records,
            &filter.cursor,
            filter.page_size,
            |record| (record.created_ms, &record.id),
            |record| wire::run::run(record, &self.node.config),
        )?;
        Ok(reply(pb::ListRunsResponse { runs, next_cursor }, records.iter().map(|record| record.dialect())))
    }

    async fn cancel_run(&self, request: Request<pb::CancelRunRequest>) -> Reply<pb::CancelRunResponse> {
        let sandbox = self.named_run(&request.get_ref().run_id)?;
        let record = sandbox.stop(Duration::ZERO, EndReason::ClosedByClient).await.map_err(internal)?;
        Ok(reply(pb::CancelRunResponse { run: self.run(&record) }, [record.dialect()]))
    }
}
