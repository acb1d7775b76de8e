//! `holdfast run`: an environment and a run, made through the same services as any client's.

mod arguments;
mod env_file;
mod progress;
mod secrets;

use std::io::IsTerminal;

use anyhow::{Context, Result, bail, ensure};
pub use arguments::{Arguments, CommandFlags, anchored};
use model::{policy::HeaderValues, sandbox::Request};
use node::image_cache::TRANSIENT;
use wire::{
    execution,
    pb::{
        agent::{
            CheckAdmissionRequest, CreateSandboxRequest, ReadEgressLogRequest, RemoveSandboxRequest,
            SignalSandboxRequest,
        },
        environment::{
            CreateEnvironmentRequest, DeleteEnvironmentRequest, Environment, EnvironmentImageSource,
            EnvironmentSpec,
        },
        run::{CancelRunRequest, CreateRunRequest, Run, RunStatus, WatchRunRequest},
        sandbox::ProcessOpen,
    },
    run::diagnostic_name,
};

use super::{
    client::{Client, NoAgent, Outage, answer, explain, prompt_answer},
    input::{InputFlags, RawMode, Sender},
    logs,
    sandbox::{self, Row},
    terminal::{self, Interrupts},
};

pub const NOT_STARTED: u8 = 125;
/// As timeout(1) has it.
const TIMED_OUT: u8 = 124;

pub async fn run(arguments: Arguments) -> Result<u8> {
    arguments.refuse_stray_limits(&std::env::args_os().collect::<Vec<_>>())?;
    let (request, HeaderValues(header_values)) = arguments.request()?;
    let (mut config, labels) = arguments.terms.encode(&request)?;
    let (input, secrets) = (arguments.input, &arguments.secrets);
    if !arguments.detach {
        input.check()?;
    }
    let secrets = secrets.read(&mut config)?;
    let client = Client::connect().await?;
    let environment_id = prepare(&client, &request, &arguments.image).await?;

    // From here on there is something to clean up, so a signal no longer just ends the process.
    let mut interrupts = Interrupts::listen()?;
    let create = CreateRunRequest {
        environment_id: environment_id.clone(),
        config: Some(config),
        labels,
        ..Default::default()
    };
    let (stdin, terminal) = (input.interactive, input.terminal());
    let create = CreateSandboxRequest { run: Some(create), header_values, stdin, terminal, ..secrets };
    let created = answer(client.agent().create_sandbox(create)).await;
    // The run keeps its own copy, and the image stays in the cache.
    let mut environments = client.environments();
    let deleted = environments.delete_environment(DeleteEnvironmentRequest { environment_id });
    let attended = async {
        let run = created?.run.context("the agent returned no run")?;
        attend(&client, run, &arguments, &request, &mut interrupts).await
    };
    tokio::join!(attended, deleted).0
}

/// Returns the exit code.
async fn attend(
    client: &Client,
    Run { id, labels, .. }: Run,
    arguments: &Arguments,
    request: &Request,
    interrupts: &mut Interrupts,
) -> Result<u8> {
    let input = arguments.input;
    if let Some(ports) =
        labels.get(wire::labels::PUBLISH).filter(|_| request.published.iter().any(|one| one.from.port() == 0))
    {
        terminal::complain(&format!("published {ports}"));
    }

    let raw = ((input.interactive || input.tty) && !arguments.detach)
        .then(|| attach_input(client, &id, input))
        .transpose()?;
    let followed = tokio::select! {
        followed = follow(client, &id, arguments.detach) => followed,
        signal = pass_on(client, &id, interrupts) => return Ok(128 + signal),
    };
    drop(raw);
    match followed {
        Ok((run, _))
            if arguments.detach && (run.status() == RunStatus::Running || run.exit_code.is_some()) =>
        {
            terminal::print(&id).map(|()| 0)
        }
        Ok((run, verdict)) => {
            if arguments.terms.remove {
                // The agent would do it in a moment, but the caller may look at once.
                client.own_sandboxes().remove_sandbox(RemoveSandboxRequest { id, force: false }).await.ok();
            } else if run.status() == RunStatus::Failed && std::io::stderr().is_terminal() {
                mention_denials(client, &id).await.ok();
            }
            Ok(conclude(&run, verdict.as_deref()))
        }
        Err(error) if error.is::<NoAgent>() => {
            bail!("{error}. If the workload had started, it goes on; follow it with `holdfast logs -f {id}`")
        }
        // Nobody is reading any more.
        Err(error) => cancel(client, &id).await.and(Err(error)),
    }
}

/// If this fails, so has the sandbox, and following it tells why.
fn attach_input(client: &Client, id: &str, input: InputFlags) -> Result<Option<RawMode>> {
    let ((sender, requests), mut agent) =
        (Sender::open(ProcessOpen { allocation_id: id.into(), ..Default::default() }), client.agent());
    tokio::spawn(async move {
        let lost = answer(agent.attach_input(requests)).await.is_err_and(|error| error.is::<NoAgent>());
        lost.then(|| terminal::complain("the workload's input ended with the agent"));
    });
    input.forward(sender)
}

/// Returns the environment's id. A refusal comes before the image is fetched.
async fn prepare(client: &Client, request: &Request, image: &str) -> Result<String> {
    let (config, labels) = execution::encode(request);
    answer(client.agent().check_admission(CheckAdmissionRequest {
        config: Some(config),
        rootfs_readonly: request.read_only,
        labels,
    }))
    .await?;
    Ok(fetch_image(client, image, request.read_only).await?.id)
}

/// Returns an environment that the caller is to delete at once.
pub async fn fetch_image(client: &Client, image: &str, rootfs_readonly: bool) -> Result<Environment> {
    let reference = anchored(image);
    let image = EnvironmentImageSource { r#ref: reference.clone(), rootfs_readonly, ..Default::default() };
    let create = CreateEnvironmentRequest {
        spec: Some(EnvironmentSpec { image: Some(image), ..Default::default() }),
        labels: [(TRANSIENT.into(), String::new())].into(),
    };
    let mut environments = client.environments();
    let created = tokio::select! {
        created = answer(environments.create_environment(create)) => created?,
        never = progress::show(client, &reference) => match never {},
    };
    created.environment.context("the agent returned no environment")
}

/// Returns the run, with its verdict, once it has ended or, when detaching, once it has started.
async fn follow(client: &Client, id: &str, detach: bool) -> Result<(Run, Option<String>)> {
    let output = async { Ok(detach || logs::attach(client, id).await?) };
    // Beside the output and not after it, since with --rm the record may be gone by the time that a slow reader has all.
    let ending = async {
        let is_awaited = |status| status != RunStatus::Starting && (detach || status != RunStatus::Running);
        let run = watch_until(client, id, is_awaited).await?;
        let mut verdict = diagnostic_name(&run).map(String::from);
        if run.status() == RunStatus::Failed
            && let Ok(described) = sandbox::describe_one(client, id, false).await
        {
            verdict = Row::from(described).verdict().map(String::from);
        }
        anyhow::Ok((run, verdict))
    };
    let (is_whole, (run, verdict)) = tokio::try_join!(output, ending)?;
    ensure!(
        is_whole || run.status() != RunStatus::Succeeded,
        "the workload succeeded, but some of its output was lost"
    );
    Ok((run, verdict))
}

pub async fn watch_until(client: &Client, id: &str, is_awaited: impl Fn(RunStatus) -> bool) -> Result<Run> {
    let mut outage = Outage::default();
    loop {
        let watch = async {
            let request = WatchRunRequest { run_id: id.into(), after_version: 0 };
            let mut versions = prompt_answer(client.runs().watch_run(request)).await?;
            outage.end();
            loop {
                let message = versions.message().await.map_err(explain)?;
                let run =
                    message.and_then(|message| message.run).context("the agent lost track of the run")?;
                if is_awaited(run.status()) {
                    return Ok(run);
                }
            }
        };
        match watch.await {
            Err(error) => outage.sit_out(error).await?,
            watched => return watched,
        }
    }
}

/// The first signal goes to the workload. If that cannot be done, or another comes, it is killed.
async fn pass_on(client: &Client, id: &str, interrupts: &mut Interrupts) -> u8 {
    let signal = interrupts.next_request().await;
    if prompt_answer(
        client.agent().signal_sandbox(SignalSandboxRequest { id: id.into(), signal: signal.into() }),
    )
    .await
    .is_ok()
    {
        interrupts.next().await;
    }
    tokio::select! {
        _ = cancel(client, id) => drop(interrupts.next().await),
        _ = interrupts.next() => {}
    }
    // A third signal means that the agent or our own reader is stuck.
    signal
}

async fn cancel(client: &Client, id: &str) -> Result<()> {
    answer(client.runs().cancel_run(CancelRunRequest { run_id: id.into() })).await.map(drop)
}

/// To the workload a denial looks like any network error, so a person may not think of the policy.
async fn mention_denials(client: &Client, id: &str) -> Result<()> {
    let mut entries =
        prompt_answer(client.agent().read_egress_log(ReadEgressLogRequest { id: id.into(), follow: false }))
            .await?;
    while let Some(entry) = entries.message().await? {
        if entry.code.is_some() {
            terminal::complain(&format!(
                "some of its egress was denied or failed; see `holdfast egress log {id}`"
            ));
            break;
        }
    }
    Ok(())
}

fn conclude(run: &Run, verdict: Option<&str>) -> u8 {
    let by_itself = run.exit_code.is_some() && verdict == Some("PROCESS_EXITED");
    if let Some(verdict) = verdict.filter(|_| !by_itself) {
        terminal::complain(&format!("{verdict}: sandbox {}: {}", run.id, run.message));
    }
    match verdict {
        Some("TIMEOUT" | "IDLE_TIMEOUT") => TIMED_OUT,
        _ => run.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(NOT_STARTED),
    }
}
