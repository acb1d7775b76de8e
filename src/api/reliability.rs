//! `AdminReliability`, for this one node: what `holdfast check` finds, and how its reports fare.

use base::{last_error::LastError, text::printable};
use runtime::check::{Finding, Problem};
use tonic::{Request, Response, Status};
use wire::pb::admin::{
    self as pb, AdminReliabilitySignalCode as Signal, AdminReliabilityStatus as Health,
    ConsistencyIssueSeverity as Severity, ConsistencyStatus, admin_reliability_server::AdminReliability,
};

use super::{Api, Reply, errors::internal};

/// In one reply. The count is of all.
const MAX_ISSUES: usize = 100;

fn signed(count: usize) -> i64 {
    wire::signed(count as u64)
}

fn component(name: &str, task: &LastError) -> pb::ReconcileComponentHealth {
    let history = task.history();
    pb::ReconcileComponentHealth {
        component: name.into(),
        running: true,
        last_started_at: None,
        last_success_at: history.last_success.map(Into::into),
        last_error_at: history.last_failure.map(Into::into),
        last_error: task.cause().unwrap_or_default(),
        consecutive_failures: history.failures_in_a_row.into(),
    }
}

impl Api {
    /// The contract's codes are for a control plane's tables, so none of them fits.
    fn issue(&self, (found, _): &Finding) -> pb::ConsistencyIssue {
        let sandbox = found.sandbox.as_ref().and_then(|id| self.node.sandboxes.find(None, id).ok());
        let (problem, thing) = (<&str>::from(found.problem), &found.thing);
        pb::ConsistencyIssue {
            code: pb::ConsistencyIssueCode::Unspecified.into(),
            severity: if found.problem == Problem::Stray { Severity::Warning } else { Severity::Error }
                .into(),
            allocation_id: sandbox.map(|sandbox| sandbox.record().allocation_id().into()).unwrap_or_default(),
            run_id: found.sandbox.clone().unwrap_or_default(),
            node_id: self.node.config.node_id.clone(),
            status: problem.into(),
            detail: printable(&format!("{} {}", thing.kind(), thing.name())),
        }
    }

    async fn consistency(&self) -> Result<pb::ConsistencySnapshot, Status> {
        self.for_the_operator()?;
        self.warmed_up().await?;
        let found = self.node.check_host(false).await.map_err(internal)?;
        let (records, tunnels) = (self.node.sandboxes.records(), self.tunnels.seen_by(None));
        let owing = records.iter().filter(|record| record.owes_a_report(&self.node.config.control_plane));
        let counts = pb::ConsistencyCounts {
            active_allocations: signed(records.iter().filter(|record| record.ending().is_none()).count()),
            active_access_grants: signed(self.link.as_ref().map_or(0, |link| link.grants.in_force())),
            active_tunnels: signed(tunnels.iter().filter(|tunnel| !tunnel.ended.is_cancelled()).count()),
            allocation_lifecycle_retries: signed(owing.count()),
            issues: signed(found.len()),
        };
        Ok(pb::ConsistencySnapshot {
            status: if found.is_empty() { ConsistencyStatus::Ok } else { ConsistencyStatus::Inconsistent }
                .into(),
            counts: Some(counts),
            issues: found.iter().take(MAX_ISSUES).map(|finding| self.issue(finding)).collect(),
            truncated: found.len() > MAX_ISSUES,
        })
    }
}

#[tonic::async_trait]
impl AdminReliability for Api {
    async fn check_consistency(
        &self,
        _: Request<pb::CheckConsistencyRequest>,
    ) -> Reply<pb::CheckConsistencyResponse> {
        Ok(Response::new(pb::CheckConsistencyResponse { snapshot: Some(self.consistency().await?) }))
    }

    async fn get_admin_reliability_health(
        &self,
        _: Request<pb::GetAdminReliabilityHealthRequest>,
    ) -> Reply<pb::GetAdminReliabilityHealthResponse> {
        let consistency = self.consistency().await?;
        let pb::ConsistencyCounts { issues, allocation_lifecycle_retries, .. } =
            consistency.counts.unwrap_or_default();
        let tasks: Vec<_> = (self.link.iter())
            .flat_map(|link| {
                [("summaries", &link.reporting), ("outbox", &link.delivering), ("grants", &link.watching)]
            })
            .chain(self.plugin.iter().flat_map(|plugin| plugin.tasks()))
            .collect();
        let failures: Vec<_> = tasks.iter().filter_map(|(_, task)| task.warning()).collect();
        // A report that is only on its way is no sign of trouble.
        let is_held_up = self
            .link
            .as_ref()
            .is_some_and(|link| link.delivering.cause().or(link.reporting.cause()).is_some());
        let due = if is_held_up { allocation_lifecycle_retries } else { 0 };
        let is_healthy = self.node.is_healthy(&self.node.ledger.snapshot());
        let signals = [
            (
                issues > 0,
                Signal::ConsistencyIssues,
                format!("the records and the host differ (issues: {issues}); run `holdfast check --repair`"),
            ),
            (
                due > 0,
                Signal::AllocationLifecycleRetries,
                format!("the control plane has not taken all reports (allocations: {due})"),
            ),
            (!failures.is_empty(), Signal::ReconcileFailures, failures.join("; ")),
            (
                !is_healthy,
                Signal::NodeFleet,
                "this node lacks a required capability; `holdfast status` says which".into(),
            ),
        ];
        let signals: Vec<_> = (signals.into_iter().filter(|(is_raised, ..)| *is_raised))
            .map(|(_, code, message)| pb::AdminReliabilitySignal { code: code.into(), message })
            .collect();
        let health = pb::AdminReliabilityHealth {
            status: if signals.is_empty() { Health::Ok } else { Health::Degraded }.into(),
            consistency: Some(consistency),
            allocation_lifecycle_retries,
            due_allocation_lifecycle_retries: due,
            reconcile_unhealthy_components: signed(failures.len()),
            signals,
            reconcile_components: tasks.iter().map(|(name, task)| component(name, task)).collect(),
            node_fleet_health: Some(pb::AdminNodeFleetHealth {
                active_nodes: 1,
                ready_nodes: is_healthy.into(),
                not_ready_nodes: (!is_healthy).into(),
                ..Default::default()
            }),
        };
        Ok(Response::new(pb::GetAdminReliabilityHealthResponse { health: Some(health) }))
    }
}
