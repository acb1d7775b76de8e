//! Running a self-test's steps in a real sandbox, made as any other is.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, anyhow};
use base::{Fault, blocking};
use guest::exercise::{self, Outcome, Step};
use model::{
    capability::Finding,
    sandbox::{Diagnostic, EndReason, Ending, Kind, Request, Spec},
};
use runtime::output::Stream;

use super::provider::{Context, REMOVE_THE_CAUSE};
use crate::{CreateError, Sandbox};

pub const CHECK_RUNSC: &str =
    "check that runsc works on this kernel (sudo runsc --network=none do true), and that it is no wrapper";

pub struct Trial {
    /// One for each step that came to an end.
    pub outcomes: Vec<Outcome>,
    pub ending: Ending,
}

fn undecided(error: anyhow::Error) -> Finding {
    Finding::Inconclusive(Fault::from_error(&error, REMOVE_THE_CAUSE))
}

/// Fails with the finding to record if the steps never began.
pub async fn run(context: &Context, request: Request, steps: &[Step]) -> Result<Trial, Finding> {
    finish(context, begin(context, request, steps).await?).await
}

/// The sandbox must then be given to [`finish`].
pub async fn begin(context: &Context, request: Request, steps: &[Step]) -> Result<Arc<Sandbox>, Finding> {
    let argv = [guest::PATH.into(), exercise::ARGUMENT.into()]
        .into_iter()
        .chain(steps.iter().map(Step::to_string))
        .collect();
    let request = Request { argv, ..request };
    let spec =
        Spec::new(request, &context.machine.config.sandbox).map_err(|cause| undecided(anyhow!(cause)))?;
    let (machine, archive) = (context.machine.clone(), context.archive.clone());
    blocking(move || machine.runtime.current()).await.map_err(Finding::Disproven)?;
    match context.admission.create_own(spec, Kind::SelfTest).await {
        Ok(sandbox) => Ok(sandbox),
        Err(error) => Err(match (blocking(move || archive.check()).await, error) {
            (Err(fault), _) => Finding::Inconclusive(fault),
            (_, CreateError::Host(error)) => undecided(error),
            (_, error) => undecided(error.into()),
        }),
    }
}

/// Of the steps that have come to an end so far.
pub async fn outcomes(sandbox: Arc<Sandbox>) -> Vec<Outcome> {
    let chunks = blocking(move || sandbox.read_output(0).unwrap_or_default()).await;
    let stdout: Vec<u8> = chunks
        .into_iter()
        .filter(|chunk| chunk.stream == Stream::Stdout)
        .flat_map(|chunk| chunk.data)
        .collect();
    String::from_utf8_lossy(&stdout).lines().map(Outcome::parse).collect()
}

/// Waits for its end, and leaves nothing of it.
pub async fn finish(context: &Context, sandbox: Arc<Sandbox>) -> Result<Trial, Finding> {
    // Its lease bounds this wait.
    let record = match context.stopping.run_until_cancelled(sandbox.ended()).await {
        Some(record) => record,
        None => sandbox
            .stop(Duration::ZERO, EndReason::StoppedByOperator)
            .await
            .unwrap_or_else(|_| sandbox.record()),
    };
    let ending =
        record.ending().cloned().ok_or_else(|| undecided(anyhow!("the test's sandbox did not end")))?;
    let outcomes = outcomes(sandbox.clone()).await;
    let cleaned_up = match sandbox.stuck() {
        Some(fault) => Err(fault),
        None => sandbox.forget().await,
    };
    cleaned_up.context("the test's sandbox could not be cleaned up").map_err(undecided)?;

    match ending.diagnostic {
        Some(Diagnostic::RuntimeStartError) => {
            let mend = match ending.mend.as_str() {
                "" => CHECK_RUNSC,
                known => known,
            };
            Err(Finding::Disproven(Fault::new(
                format!("the test's sandbox did not start: {}", ending.message),
                mend,
            )))
        }
        Some(Diagnostic::ExecutionLeaseExpired | Diagnostic::OperatorForceTerminated) => {
            Err(Finding::Inconclusive(Fault::new(
                "the test did not finish in time",
                "wait for the next try, or lower the machine's load",
            )))
        }
        _ => Ok(Trial { outcomes, ending }),
    }
}
