//! What the agent says of sandboxes, in the form that `ps`, `inspect` and `stats` share.

use std::time::SystemTime;

use anyhow::{Context, Result};
use base::text::without_quotations;
use futures_util::TryStreamExt;
use serde::Serialize;
use wire::{
    labels::{self, Labels},
    pb::{
        agent::{DescribeSandboxesRequest, SandboxDescription, SandboxUsage},
        capability::{CapabilityCondition, PlatformCapability, capability_key::Kind},
        run::{ListRunsRequest, RunListFilter, RunStatus},
    },
    run::diagnostic_name,
};

use super::client::{Client, Unserved, explain, prompt_answer};

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub id: String,
    /// The same as its id, unless a control plane has named it.
    pub allocation_id: String,
    pub name: Option<String>,
    /// The confined client that made it.
    pub owner: Option<String>,
    pub state: &'static str,
    /// Its state is ACTIVE all the same.
    pub paused: bool,
    pub exit_code: Option<i32>,
    pub diagnostic: Option<&'static str>,
    pub reason: Option<String>,
    message: String,
    pub image: String,
    pub command: Vec<String>,
    /// Without those that stand for options.
    pub labels: Labels,
    created_at: String,
    pub conditions: Vec<Condition>,
    #[serde(skip)]
    pub age_seconds: u64,
}

#[derive(Serialize)]
pub struct Condition {
    pub capability: &'static str,
    pub state: &'static str,
    message: String,
}

impl From<CapabilityCondition> for Condition {
    fn from(condition: CapabilityCondition) -> Self {
        let platform = match condition.key.as_ref().and_then(|key| key.kind.as_ref()) {
            Some(Kind::Platform(number)) => PlatformCapability::try_from(*number).unwrap_or_default(),
            _ => PlatformCapability::Unspecified,
        };
        Self {
            capability: platform.as_str_name().trim_start_matches("PLATFORM_CAPABILITY_"),
            state: condition.state().as_str_name().trim_start_matches("CAPABILITY_CONDITION_STATE_"),
            message: condition.message,
        }
    }
}

impl From<SandboxDescription> for Row {
    fn from(SandboxDescription { run, name, owner, end_reason, is_paused, .. }: SandboxDescription) -> Self {
        let mut run = run.unwrap_or_default();
        let created = run.created_at.unwrap_or_default();
        let (state, diagnostic) = match run.status() {
            RunStatus::Running => ("ACTIVE", None),
            RunStatus::Succeeded | RunStatus::Failed | RunStatus::Cancelled => {
                ("STOPPED", diagnostic_name(&run))
            }
            _ => ("STARTING", None),
        };
        let given = run.config.map(|config| config.argv).filter(|argv| !argv.is_empty());
        let conditions = run.capability_conditions.unwrap_or_default().conditions;
        let age = SystemTime::try_from(created).ok().and_then(|at| at.elapsed().ok());
        run.labels.retain(|name, _| !name.starts_with(labels::PREFIX));
        Self {
            id: run.id,
            allocation_id: run.allocation_id,
            name,
            owner,
            state,
            paused: is_paused,
            exit_code: run.exit_code,
            diagnostic,
            reason: end_reason,
            message: run.message,
            image: run.environment_spec.and_then(|spec| spec.image).unwrap_or_default().r#ref,
            command: given
                .unwrap_or_else(|| run.resolved_environment_spec.unwrap_or_default().image_default_argv),
            labels: run.labels,
            created_at: created.to_string(),
            conditions: conditions.into_iter().map(Condition::from).collect(),
            age_seconds: age.unwrap_or_default().as_secs(),
        }
    }
}

impl Row {
    /// For a table.
    pub fn shown_state(&self) -> &'static str {
        if self.paused { "PAUSED" } else { self.state }
    }

    /// A command or a label may hold a secret, and a message may quote a command.
    pub fn without_command(self) -> Self {
        Self {
            command: Vec::new(),
            labels: Labels::new(),
            message: without_quotations(&self.message),
            ..self
        }
    }

    /// The diagnostic, or the reason where the diagnostic would mislead.
    pub fn verdict(&self) -> Option<&str> {
        const FINER: [&str; 5] =
            ["CHECKPOINTED", "TIMEOUT", "IDLE_TIMEOUT", "STORAGE_FULL", "CLOSED_BY_CLIENT"];
        self.reason.as_deref().filter(|reason| FINER.contains(reason)).or(self.diagnostic)
    }
}

/// Its JSON is a promise too. What could not be measured is null.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    peak_memory_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub storage_bytes: Option<u64>,
    pub storage_limit_bytes: Option<u64>,
    pub files: Option<u64>,
    pub max_files: Option<u64>,
    ran_out_of: Option<String>,
    pub received_bytes: Option<u64>,
    pub sent_bytes: Option<u64>,
}

impl Usage {
    pub fn of(description: &SandboxDescription) -> Self {
        let used: SandboxUsage = description.usage.clone().unwrap_or_default();
        let limits = || description.run.as_ref()?.config.as_ref()?.resources?.limits;
        Self {
            cpu_seconds: used.cpu_micros.map(|micros| micros as f64 / 1e6),
            memory_bytes: used.memory_bytes,
            peak_memory_bytes: used.peak_memory_bytes,
            memory_limit_bytes: limits()
                .map(|limits| limits.memory_bytes.unsigned_abs())
                .filter(|bytes| *bytes > 0),
            storage_bytes: used.storage_bytes,
            storage_limit_bytes: description.storage_limit_bytes,
            files: used.files,
            max_files: used.max_files,
            ran_out_of: used.ran_out_of,
            received_bytes: used.received_bytes,
            sent_bytes: used.sent_bytes,
        }
    }

    /// Now, or at its highest if the sandbox has ended.
    pub fn memory(&self) -> Option<u64> {
        self.memory_bytes.or(self.peak_memory_bytes)
    }
}

pub async fn describe(client: &Client, request: DescribeSandboxesRequest) -> Result<Vec<SandboxDescription>> {
    prompt_answer(client.own_sandboxes().describe_sandboxes(request))
        .await?
        .try_collect()
        .await
        .map_err(explain)
}

pub async fn describe_one(client: &Client, id: &str, with_usage: bool) -> Result<SandboxDescription> {
    let request = DescribeSandboxesRequest { ids: vec![id.into()], with_ended: true, with_usage };
    describe(client, request).await?.pop().context("the agent did not describe it")
}

/// The newest first.
pub async fn list(client: &Client, with_ended: bool) -> Result<Vec<Row>> {
    let described =
        match describe(client, DescribeSandboxesRequest { with_ended, ..Default::default() }).await {
            Err(error) if error.is::<Unserved>() => list_runs(client, with_ended).await,
            described => described,
        };
    Ok(described?.into_iter().map(Row::from).collect())
}

/// For the first release's agent, which must be drained before it is restarted.
async fn list_runs(client: &Client, with_ended: bool) -> Result<Vec<SandboxDescription>> {
    let statuses =
        if with_ended { Vec::new() } else { vec![RunStatus::Starting.into(), RunStatus::Running.into()] };
    let (mut filter, mut all) = (RunListFilter { statuses, ..Default::default() }, Vec::new());
    loop {
        let page =
            prompt_answer(client.runs().list_runs(ListRunsRequest { filter: Some(filter.clone()) })).await?;
        all.extend(
            page.runs.into_iter().map(|run| SandboxDescription { run: Some(run), ..Default::default() }),
        );
        if page.next_cursor.is_empty() {
            return Ok(all);
        }
        filter.cursor = page.next_cursor;
    }
}
