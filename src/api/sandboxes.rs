//! `Sandboxes`: holdfast's own calls that remote clients may make too.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use base::Lane;
use futures_util::{StreamExt, stream};
use host::clock;
use model::{
    dialect::Dialect,
    sandbox::{EndReason, Lifetime},
};
use node::Sandbox;
use tonic::{Request, Response, Status, Streaming};
use wire::{
    description::{Present, describe},
    pb::{agent as pb, agent::sandboxes_server::Sandboxes},
};

use super::{
    Api, Replies, Reply,
    deadline::Deadline,
    dialects::reply,
    errors::{OrStatus, failed, internal},
};

/// One for each message within a description.
const MADE_IN: [Dialect; 2] = [Dialect::A; 2];
const MEASUREMENTS_AT_ONCE: usize = 4;
/// Without cgroup v2, each reads the memory maps of a sandbox's processes.
static MEASUREMENTS: Lane = Lane::new(MEASUREMENTS_AT_ONCE);

impl Api {
    async fn description(
        self,
        sandbox: Arc<Sandbox>,
        with_usage: bool,
    ) -> Result<pb::SandboxDescription, Status> {
        let (record, machine) = (sandbox.record(), self.node.machine.clone());
        let usage = match record.ending() {
            _ if !with_usage => None,
            Some(ending) => Some(ending.usage),
            None => {
                let measured = record.clone();
                Some(MEASUREMENTS.run(move || machine.usage(&measured)).await)
            }
        };
        let idle_time = sandbox.visits.idle_time().unwrap_or_default();
        Ok(describe(
            &record,
            &Present { uptime: clock::uptime(), idle_time, usage, is_paused: sandbox.is_paused() },
            &self.node.config,
        ))
    }

    pub(super) fn reason_for_a_stop(&self) -> EndReason {
        if self.is_remote() { EndReason::ClosedByClient } else { EndReason::StoppedByOperator }
    }

    async fn set_paused(
        &self,
        request: Request<pb::PauseSandboxRequest>,
        paused: bool,
    ) -> Reply<pb::PauseSandboxResponse> {
        let sandbox = self.named_run(&request.get_ref().id)?;
        sandbox.set_paused(&self.node.machine, paused).await.map_err(failed)?;
        Ok(Response::new(pb::PauseSandboxResponse { id: sandbox.record().id.clone() }))
    }
}

#[tonic::async_trait]
impl Sandboxes for Api {
    type DescribeSandboxesStream = Replies<pb::SandboxDescription>;
    type ForwardPortStream = Replies<pb::ForwardPortResponse>;

    async fn describe_sandboxes(
        &self,
        request: Request<pb::DescribeSandboxesRequest>,
    ) -> Reply<Self::DescribeSandboxesStream> {
        let pb::DescribeSandboxesRequest { ids, with_ended, with_usage } = request.into_inner();
        let (registry, api) = (&self.node.sandboxes, self.clone());
        let mut chosen: Vec<_> =
            ids.iter().map(|id| registry.find(self.owner(), id)).collect::<Result<_, _>>().or_status()?;
        if ids.is_empty() {
            chosen = registry.seen_by(self.owner());
            chosen.retain(|sandbox| with_ended || sandbox.record().ending().is_none());
            chosen.sort_by_cached_key(|sandbox| Reverse(sandbox.record().created_ms));
        }
        let described = stream::iter(chosen).map(move |sandbox| api.clone().description(sandbox, with_usage));
        Ok(reply(described.buffered(MEASUREMENTS_AT_ONCE).boxed(), MADE_IN))
    }

    async fn extend_sandbox(
        &self,
        request: Request<pb::ExtendSandboxRequest>,
    ) -> Reply<pb::SandboxDescription> {
        let pb::ExtendSandboxRequest { id, timeout_seconds, idle_timeout_seconds } = request.into_inner();
        let [timeout, idle_timeout] =
            [timeout_seconds, idle_timeout_seconds].map(|seconds| Some(Duration::from_secs(seconds?.into())));
        let sandbox = self.named_run(&id)?;
        sandbox.extend(Lifetime { timeout, idle_timeout }, &self.node.config.sandbox).await.or_status()?;
        Ok(reply(self.clone().description(sandbox, false).await?, MADE_IN))
    }

    async fn pause_sandbox(
        &self,
        request: Request<pb::PauseSandboxRequest>,
    ) -> Reply<pb::PauseSandboxResponse> {
        self.set_paused(request, true).await
    }

    async fn unpause_sandbox(
        &self,
        request: Request<pb::PauseSandboxRequest>,
    ) -> Reply<pb::PauseSandboxResponse> {
        self.set_paused(request, false).await
    }

    async fn fork_sandbox(&self, request: Request<pb::ForkSandboxRequest>) -> Reply<pb::ForkSandboxResponse> {
        let ids = Deadline::of(&request).run(self.fork(request.into_inner())).await??;
        Ok(Response::new(pb::ForkSandboxResponse { ids }))
    }

    async fn set_egress_policy(
        &self,
        request: Request<pb::SetEgressPolicyRequest>,
    ) -> Reply<pb::SetEgressPolicyResponse> {
        self.set_policy(request.into_inner()).await.map(Response::new)
    }

    async fn forward_port(
        &self,
        request: Request<Streaming<pb::ForwardPortRequest>>,
    ) -> Reply<Self::ForwardPortStream> {
        self.forward(request.into_inner()).await.map(Response::new)
    }

    async fn remove_sandbox(
        &self,
        request: Request<pb::RemoveSandboxRequest>,
    ) -> Reply<pb::RemoveSandboxResponse> {
        let pb::RemoveSandboxRequest { id, force } = request.into_inner();
        let sandbox = self.named_run(&id)?;
        let (record, refuse) = (sandbox.record(), |why: &str| Err(Status::failed_precondition(why)));
        if record.allocation().is_some() {
            return refuse("it is an allocation, whose record its control plane may still ask for");
        }
        if record.ending().is_none() && !force {
            return refuse(&format!("the sandbox {} is running; stop it first, or add --force", record.id));
        }
        // Its own terms see to the rest, even if the agent dies.
        if record.spec.request.remove && sandbox.is_releasing() {
            sandbox.abandon();
        } else if sandbox.stop(Duration::ZERO, self.reason_for_a_stop()).await.map_err(internal)?.released {
            sandbox.forget().await.map_err(|fault| internal(fault.into()))?;
        } else {
            return refuse("it has ended, but could not be cleaned up; `holdfast status` says why");
        }
        Ok(Response::new(pb::RemoveSandboxResponse { id: record.id.clone() }))
    }
}
