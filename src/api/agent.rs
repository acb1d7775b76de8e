//! `Agent`: the calls of holdfast's own.

use std::time::{Duration, UNIX_EPOCH};

use base::{Lane, text::printable};
use egressd::log::{Cursor, suggest};
use guest::protocol::{Bytes, SecretFile};
use model::{
    policy::HeaderValues,
    sandbox::{DEFAULT_SECRET_MODE, Handover},
};
use node::{
    CreateError,
    image_cache::{Cached, NotCached},
};
use runtime::check;
use tonic::{Code, Request, Response, Status, Streaming};
use wire::pb::{agent as pb, agent::agent_server::Agent, run::CreateRunResponse, sandbox::ProcessRequest};

use super::{
    Api, CALLS, DIAGNOSES, Replies, Reply,
    deadline::Deadline,
    dialects::Speaker,
    egress_log,
    errors::{OrStatus, internal},
    process,
};

/// Sizing or removing an image may walk a large tree.
static IMAGE_CALLS: Lane = Lane::new(2);

#[tonic::async_trait]
impl Agent for Api {
    type ReadEgressLogStream = Replies<pb::EgressLogEntry>;

    async fn get_status(&self, _: Request<pb::GetStatusRequest>) -> Reply<pb::GetStatusResponse> {
        self.for_the_operator()?;
        let api = self.clone();
        let json = DIAGNOSES.run(move || Ok(serde_json::to_string_pretty(&api.status()?)?));
        Ok(Response::new(pb::GetStatusResponse { json: json.await.map_err(internal)? }))
    }

    async fn check_admission(
        &self,
        request: Request<pb::CheckAdmissionRequest>,
    ) -> Reply<pb::CheckAdmissionResponse> {
        let pb::CheckAdmissionRequest { config, rootfs_readonly, labels } = request.into_inner();
        let place = self.node.admission.take_place().or_status()?;
        let spec = self.spec(config, &labels, rootfs_readonly, Vec::new()).await?;
        self.warmed_up().await?;
        self.node.check_rules(&spec.request.policy).await.map_err(CreateError::from).or_status()?;
        self.node.admission.check(place, &spec, self.confinement.as_deref()).await.or_status()?;
        Ok(Response::new(pb::CheckAdmissionResponse {}))
    }

    async fn create_sandbox(&self, request: Request<pb::CreateSandboxRequest>) -> Reply<CreateRunResponse> {
        let (speaker, deadline) = (Speaker::of(&request), Deadline::of(&request));
        let pb::CreateSandboxRequest { run, secret_env, secret_files, stdin, terminal, header_values } =
            request.into_inner();
        let file = |content| SecretFile { mode: DEFAULT_SECRET_MODE, content: Bytes(content) };
        let (paths, secret_files) =
            secret_files.into_iter().map(|(path, content)| (path, file(content))).unzip();
        let handover = Handover {
            secret_env,
            secret_files,
            header_values: HeaderValues(header_values),
            has_input: stdin,
            terminal: terminal.map(process::size),
        };
        self.start_run(run.unwrap_or_default(), paths, handover, speaker, deadline).await
    }

    async fn attach_input(
        &self,
        request: Request<Streaming<ProcessRequest>>,
    ) -> Reply<pb::AttachInputResponse> {
        self.attach(request.into_inner()).await.map(|()| Response::new(pb::AttachInputResponse {}))
    }

    async fn get_import_progress(
        &self,
        request: Request<pb::GetImportProgressRequest>,
    ) -> Reply<pb::GetImportProgressResponse> {
        let progress = self.node.machine.images.progress(&request.get_ref().r#ref);
        Ok(Response::new(import_progress(progress.map(|progress| progress.current()).unwrap_or_default())))
    }

    async fn stop_sandbox(&self, request: Request<pb::StopSandboxRequest>) -> Reply<pb::StopSandboxResponse> {
        let pb::StopSandboxRequest { id, grace_seconds } = request.into_inner();
        let (sandbox, grace) = (
            self.node.sandboxes.find(self.owner(), &id).or_status()?,
            Duration::from_secs(grace_seconds.into()),
        );
        let record = sandbox.stop(grace, self.reason_for_a_stop()).await.map_err(internal)?;
        // It would go in a moment anyway, but its caller may look at once.
        if record.spec.request.remove && sandbox.visits.idle_time().is_some() {
            sandbox.forget().await.ok();
        }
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
            .find(self.owner(), &id)
            .or_status()?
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
        let only =
            (!id.is_empty()).then(|| self.node.sandboxes.find(self.owner(), &id)).transpose().or_status()?;
        Ok(Response::new(egress_log::stream(self.node.clone(), self.owner().cloned(), only, follow)))
    }

    async fn suggest_egress_policy(
        &self,
        request: Request<pb::SuggestEgressPolicyRequest>,
    ) -> Reply<pb::SuggestEgressPolicyResponse> {
        let record = self.node.sandboxes.find(self.owner(), &request.get_ref().id).or_status()?.record();
        let dir = self.node.machine.layout.egress_log(&record.id);
        let network = self.node.machine.network.clone();
        let suggest = move || {
            let around = suggest::Surroundings { site: &network.site(), search_list: &network.search_list() };
            suggest::policy_file(&record.spec.request.policy, &Cursor::default().read(&dir), &around)
        };
        let toml = CALLS.run(suggest).await;
        Ok(Response::new(pb::SuggestEgressPolicyResponse { toml }))
    }

    async fn check_host(&self, request: Request<pb::CheckHostRequest>) -> Reply<pb::CheckHostResponse> {
        self.for_the_operator()?;
        self.warmed_up().await?;
        let found = self.node.check_host(request.get_ref().repair).await.map_err(internal)?;
        Ok(Response::new(pb::CheckHostResponse {
            discrepancies: found.into_iter().map(discrepancy).collect(),
        }))
    }

    async fn set_draining(&self, request: Request<pb::SetDrainingRequest>) -> Reply<pb::SetDrainingResponse> {
        self.for_the_operator()?;
        self.node.set_draining(request.get_ref().draining).await.map_err(internal)?;
        Ok(Response::new(pb::SetDrainingResponse {}))
    }

    async fn list_images(&self, _: Request<pb::ListImagesRequest>) -> Reply<pb::ListImagesResponse> {
        self.for_the_operator()?;
        self.node.sandboxes.catch_up().await;
        let cache = self.node.images.clone();
        let images = IMAGE_CALLS
            .run(move || Ok(cache.measured_images()?.into_iter().rev().map(cached_image).collect()));
        let imports = self.node.machine.images.under_way().into_iter();
        let imports = imports.map(|(reference, step)| (reference, import_progress(step))).collect();
        Ok(Response::new(pb::ListImagesResponse { images: images.await.map_err(internal)?, imports }))
    }

    async fn remove_image(
        &self,
        request: Request<pb::RemoveImageRequest>,
    ) -> Reply<pb::RemoveImagesResponse> {
        self.for_the_operator()?;
        self.node.sandboxes.catch_up().await;
        let (cache, pb::RemoveImageRequest { image, force }) =
            (self.node.images.clone(), request.into_inner());
        removed(IMAGE_CALLS.run(move || cache.remove_image(&image, force)).await)
    }

    async fn prune_images(&self, _: Request<pb::PruneImagesRequest>) -> Reply<pb::RemoveImagesResponse> {
        self.for_the_operator()?;
        self.node.sandboxes.catch_up().await;
        let cache = self.node.images.clone();
        removed(IMAGE_CALLS.run(move || cache.prune_images()).await)
    }
}

fn discrepancy((found, repair): check::Finding) -> pb::Discrepancy {
    pb::Discrepancy {
        problem: <&str>::from(found.problem).into(),
        kind: found.thing.kind().into(),
        name: found.thing.name(),
        sandbox: found.sandbox,
        repaired: matches!(repair, Some(Ok(()))),
        error: repair.and_then(Result::err).map(|error| format!("{error:#}")),
    }
}

fn import_progress(
    image::Step { name, done_bytes, total_bytes }: image::Step,
) -> pb::GetImportProgressResponse {
    pb::GetImportProgressResponse { step: name, done_bytes, total_bytes }
}

fn cached_image((image, usage): (Cached, image::Usage)) -> pb::CachedImage {
    let Cached { entry, names, digests: _, sandboxes, warm, kept, environments, snapshots } = image;
    let last_used = entry.last_used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    pb::CachedImage {
        size_bytes: usage.bytes,
        shared_bytes: usage.shared_bytes,
        format: <&str>::from(usage.format).into(),
        last_used_unix_seconds: last_used.try_into().unwrap_or(u32::MAX),
        warm_count: warm.len() as u64,
        kept_count: kept.len() as u64,
        id: entry.id,
        names,
        sandboxes,
        environments,
        snapshots,
    }
}

fn removed(result: anyhow::Result<Vec<(String, u64)>>) -> Reply<pb::RemoveImagesResponse> {
    let removed = result.map_err(|error| {
        let code = if error.is::<NotCached>() { Code::NotFound } else { Code::FailedPrecondition };
        Status::new(code, printable(&format!("{error:#}")))
    })?;
    let removed = removed.into_iter().map(|(id, size_bytes)| pb::RemovedImage { id, size_bytes }).collect();
    Ok(Response::new(pb::RemoveImagesResponse { removed }))
}
