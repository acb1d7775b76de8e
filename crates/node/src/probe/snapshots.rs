//! The extensions `rootfs-snapshot` and `checkpoint`: what a sandbox had is in its copies, what it had deleted is
//! not, the copies are apart, and each meets its limits.

use std::{sync::Arc, time::Duration};

use base::{Fault, blocking};
use guest::exercise::{Outcome, Step};
use image::snapshots::Stored;
use model::{
    capability::{Feature, Finding, Platform},
    sandbox::{Amounts, Diagnostic, Request},
};
use nix::libc::SIGCONT;
use runtime::Wish;

use super::{
    memory,
    provider::Context,
    trial::{self, Trial},
};
use crate::Sandbox;

const STORAGE_LIMIT: usize = 4 << 20;
const POLL: Duration = Duration::from_millis(20);
const MEND: &str = "remove that cause, or install a current gVisor";

/// Each step, with what it must give and what it means if it does not.
type Script = Vec<(Step, Outcome, &'static str)>;

fn done(step: Step) -> (Step, Outcome, &'static str) {
    (step, Outcome::Done, "a step of the test failed")
}

fn write(path: &str, text: &str) -> (Step, Outcome, &'static str) {
    done(Step::Write(path.into(), text.into()))
}

fn holds(path: &str, text: &str, otherwise: &'static str) -> (Step, Outcome, &'static str) {
    (Step::Read(path.into()), Outcome::Reply(text.into()), otherwise)
}

/// What a copy must find of [`prepared`], before it changes the file that the next copy reads.
fn inherited() -> Script {
    let beyond = |path: &str| {
        (
            Step::Fill(path.into(), 2 * STORAGE_LIMIT),
            Outcome::Full(0),
            "a copy was not held to its storage limit",
        )
    };
    vec![
        holds("/kept", "source", "a copy did not have its source's file as it was at the snapshot"),
        (Step::Read("/deleted".into()), Outcome::Absent, "a deleted file came back"),
        write("/kept", "changed"),
        beyond("/beyond"),
        beyond("/tmp/beyond"),
    ]
}

/// On a layer that has both files.
fn prepared() -> Script {
    vec![write("/kept", "source"), done(Step::Remove("/deleted".into()))]
}

pub async fn test(context: &Context, with_memory: bool) -> Finding {
    let outcome = if with_memory { checkpoints(context).await } else { commits(context).await };
    outcome.map_or_else(|finding| finding, |seen| Finding::Proven(seen.into()))
}

fn request(layers: &[&Arc<Stored>]) -> Request {
    let limits = Amounts { storage_bytes: Some(STORAGE_LIMIT as u64), ..Amounts::default() };
    let test_layers = layers.iter().map(|layer| layer.id.clone()).collect();
    Request { limits, test_layers, ..Request::default() }
}

async fn first_layer(context: &Context) -> Result<Arc<Stored>, Finding> {
    let script = vec![write("/kept", "base"), write("/deleted", "base"), done(Step::Stop)];
    snapshot(context, request(&[]), &script, Feature::Files).await
}

async fn commits(context: &Context) -> Result<&'static str, Finding> {
    let base = first_layer(context).await?;
    let script = [prepared(), vec![done(Step::Stop), write("/kept", "later")]].concat();
    let top = snapshot(context, request(&[&base]), &script, Feature::Files).await?;
    for _ in 0..2 {
        judge(&inherited(), &trial::run(context, request(&[&top, &base]), &steps(&inherited())).await?)?;
    }
    Ok("two copies of a commit had its files, were apart, and met their storage limit")
}

async fn checkpoints(context: &Context) -> Result<&'static str, Finding> {
    let base = first_layer(context).await?;
    let count = |to: u8| {
        (Step::Count, Outcome::Reply(vec![to]), "a counter in memory did not go on from where it was")
    };
    let (before, after) =
        ([prepared(), vec![count(1)]].concat(), [vec![done(Step::Stop), count(2)], inherited()].concat());
    let (mut script, mut source) = ([&before[..], &after].concat(), request(&[&base]));
    let has_memory_limit = context.ledger.snapshot().has(Platform::MemoryLimit);
    if has_memory_limit {
        source.limits.memory_bytes = Some((memory::LIMIT_MIB as u64) << 20);
        script.push(done(Step::Touch(memory::BEYOND_MIB << 20)));
    }
    let limits = source.limits;
    let top = snapshot(context, source, &script, Feature::Memory).await?;
    for _ in 0..2 {
        let copy =
            trial::begin(context, Request { limits, restore: Some(true), ..request(&[&top, &base]) }, &[])
                .await?;
        let trial = go_on(context, copy).await?;
        judge(&after, &trial)?;
        if has_memory_limit && trial.ending.diagnostic != Some(Diagnostic::MemoryLimitExceeded) {
            return Err(Finding::Disproven(Fault::new(
                "a restored sandbox was not held to its memory limit",
                MEND,
            )));
        }
    }
    Ok(match has_memory_limit {
        true => {
            "two copies went on from its memory and files, were apart, and met their storage and memory limits"
        }
        false => "two copies went on from its memory and files, were apart, and met their storage limit",
    })
}

fn steps(script: &Script) -> Vec<Step> {
    script.iter().map(|(step, ..)| step.clone()).collect()
}

/// Takes it at the script's [`Step::Stop`]. The source must then go on to the end, or to the step that is to kill it.
async fn snapshot(
    context: &Context,
    request: Request,
    script: &Script,
    feature: Feature,
) -> Result<Arc<Stored>, Finding> {
    let sandbox = trial::begin(context, request, &steps(script)).await?;
    let before = script.iter().take_while(|(step, ..)| *step != Step::Stop).count();
    let is_there = async || {
        sandbox.record().ending().is_some() || trial::outcomes(sandbox.clone()).await.len() >= before
    };
    // Its lease bounds this wait.
    while !is_there().await && !context.stopping.is_cancelled() {
        tokio::time::sleep(POLL).await;
    }
    let memory = if feature == Feature::Memory { Some(sandbox.helper_features().await) } else { None };
    let (machine, record) = (context.machine.clone(), sandbox.record());
    let stored = blocking(move || {
        let pause = machine.hold_still(&record.id)?;
        let captured = machine.capture(&record, Wish { defaults: None, memory, has_room: &|_| true })?;
        pause.end().and_then(|()| machine.store_snapshot(&record, captured, None, None))
    });
    let (stored, trial) = (stored.await, go_on(context, sandbox).await?);
    let stored = stored.map_err(|error| Finding::Disproven(Fault::from_error(&error, MEND)))?;
    let survivable =
        script.iter().take_while(|(step, ..)| !matches!(step, Step::Touch(_))).cloned().collect();
    judge(&survivable, &trial).map(|()| stored)
}

/// The signal may come before the workload has stopped, so it is repeated.
async fn go_on(context: &Context, sandbox: Arc<Sandbox>) -> Result<Trial, Finding> {
    let nudge = async {
        loop {
            sandbox.signal(SIGCONT).await.ok();
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::select! {
        trial = trial::finish(context, sandbox.clone()) => trial,
        never = nudge => never,
    }
}

fn judge(script: &Script, Trial { outcomes, ending }: &Trial) -> Result<(), Finding> {
    for (at, (step, wanted, meaning)) in script.iter().enumerate() {
        let seen = match (wanted, outcomes.get(at)) {
            (Outcome::Full(_), Some(Outcome::Full(bytes)))
                if (STORAGE_LIMIT / 2..=STORAGE_LIMIT).contains(bytes) =>
            {
                continue;
            }
            (_, Some(found)) if found == wanted && !matches!(found, Outcome::Full(_)) => continue,
            (_, Some(found)) => format!("{meaning}: `{step}` gave `{found}`"),
            (_, None) => format!("the test's sandbox ended before `{step}`: {}", ending.message),
        };
        return Err(Finding::Disproven(Fault::new(seen, MEND)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_wrong_or_missing_step_disproves_it() {
        let full = Outcome::Full(STORAGE_LIMIT);
        let good = [Outcome::Reply("source".into()), Outcome::Absent, Outcome::Done, full.clone(), full];
        let passes = |outcomes: &[Outcome]| {
            judge(&inherited(), &Trial { outcomes: outcomes.into(), ending: Default::default() }).is_ok()
        };
        assert!(passes(&good) && !passes(&good[..4]));
        let wrong = [
            Outcome::Reply("changed".into()),
            Outcome::Reply("base".into()),
            Outcome::Absent,
            Outcome::Done,
            Outcome::Full(0),
        ];
        for (step, wrong) in wrong.into_iter().enumerate() {
            let mut outcomes = good.clone();
            outcomes[step] = wrong;
            assert!(!passes(&outcomes), "{outcomes:?}");
        }
    }
}
