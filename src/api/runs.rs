//! `RunControl`.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use model::sandbox::{self, EndReason, Handover, Record};
use tonic::Request;
use wire::{
    labels,
    pb::{run as pb, run::run_control_server::RunControl},
    policy,
};

use super::{
    Api, Replies, Reply, check_labels,
    deadline::Deadline,
    dialects::{Speaker, reply},
    errors::{OrStatus, internal},
    pages,
};

impl Api {
    pub(super) async fn start_run(
        &self,
        request: pb::CreateRunRequest,
        mut secret_paths: Vec<String>,
        mut handover: Handover,
        speaker: Speaker,
        deadline: Deadline,
    ) -> Reply<pb::CreateRunResponse> {
        let pb::CreateRunRequest { namespace, environment_id, config, labels } = request;
        check_labels(&namespace, &labels)?;
        let place = self.node.admission.take_place().or_status()?;
        let mut environment = self.environment(environment_id).await?;
        let dialect = speaker.dialect_for(environment.dialect);
        environment.dialect = dialect;
        let config = config.unwrap_or_default();
        self.hand_over_secrets(&config, &namespace, &mut secret_paths, &mut handover).await?;
        let (has_policy, has_secret_env) =
            (policy::is_given(config.network.as_ref(), &labels), !handover.secret_env.is_empty());
        let request = self.request(Some(config), &labels, environment.read_only).await?;
        let (mut order, _holds) = self
            .order(environment, sandbox::Request { secret_paths, has_secret_env, ..request }, has_policy)
            .await?;
        handover.header_values =
            self.header_values(&order.spec.request.policy, &namespace, handover.header_values).await?;
        let listeners = self.listen(&mut order.spec.request.published)?;
        (order.namespace, order.labels, order.handover) = (namespace, labels, handover);
        let sandbox = deadline.run(self.node.create(place, order)).await?.or_status()?.keep();
        node::ports::publish(&sandbox, listeners);
        self.unclaimed.watch(sandbox.clone(), &speaker);
        Ok(reply(pb::CreateRunResponse { run: self.run(&sandbox.record()) }, [dialect]))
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
        let mut records: Vec<_> =
            self.node.sandboxes.seen_by(self.owner()).iter().map(|one| one.record()).collect();
        records.retain(|record| {
            pages::matches(&filter.namespace, &filter.labels, &record.namespace, &labels::of(record))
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
        let record = sandbox.end(Duration::ZERO, EndReason::ClosedByClient).await.map_err(internal)?;
        Ok(reply(pb::CancelRunResponse { run: self.run(&record) }, [record.dialect()]))
    }
}
