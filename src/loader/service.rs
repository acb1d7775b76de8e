//! The agent as a service of the host's systemd.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use base::{files, text};
use host::tool;
use model::config::DEFAULT_SOCKET;
use tonic::transport::Endpoint;
use wire::pb::agent::{GetStatusRequest, agent_client::AgentClient};

use super::{installation::point, paths};
use crate::status::Status;

const UNIT: &str = "holdfast.service";
const TEARDOWN_UNIT: &str = "holdfast-teardown.service";
const TEARDOWN_LOG: &str = "/run/holdfast-teardown.log";
const UNITS: &str = "/etc/systemd/system";
/// Where the package and `make install` put theirs.
const OTHER_UNITS: [&str; 3] =
    ["/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const COMMAND: &str = "/usr/local/bin/holdfast";
const NEEDRESTART_DIR: &str = "/etc/needrestart/conf.d";
const NEEDRESTART_RULE: &str = include_str!("../../packaging/needrestart.conf");
const SYSTEMCTL_TIME: Duration = Duration::from_secs(90);
/// Longer than the agent's TimeoutStopSec, after which systemd kills it.
const STOP_TIME: Duration = Duration::from_secs(200);
/// For a node that is full of sandboxes.
const TEARDOWN_TIME: Duration = Duration::from_secs(600);
/// For a loader that has been signalled to be gone.
const EXIT_TIME: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// Tries twice.
fn systemctl(arguments: &[&str]) -> Result<String> {
    let command = || tool::command("systemctl", "systemd");
    match tool::capture(command()?.args(arguments), "", SYSTEMCTL_TIME)? {
        (status, output) if status.success() => return Ok(output),
        // A launcher may signal all of the container. That says nothing of the release that is on trial.
        (status, _) if status.code().is_none() => std::thread::sleep(EXIT_TIME),
        _ => {}
    }
    tool::run(command()?.args(arguments), "", SYSTEMCTL_TIME)
}

fn is_ours(link: &Path) -> bool {
    link.read_link().is_ok_and(|target| target.starts_with(paths::current()))
}

fn boot_link() -> PathBuf {
    Path::new(UNITS).join("multi-user.target.wants").join(UNIT)
}

fn needrestart_file() -> PathBuf {
    Path::new(NEEDRESTART_DIR).join("holdfast.conf")
}

/// Two installations would undo each other's upgrades.
pub fn refuse_another_installation() -> Result<()> {
    for unit in OTHER_UNITS.iter().chain([&UNITS]).map(|dir| Path::new(dir).join(UNIT)) {
        ensure!(
            is_ours(&unit) || unit.symlink_metadata().is_err(),
            "the host has {} from elsewhere; remove that installation of holdfast, or unmask the unit",
            unit.display()
        );
    }
    Ok(())
}

/// Makes systemd know the current generation's units, at this boot and the next.
pub fn register() -> Result<()> {
    let (units, current) = (Path::new(UNITS), paths::current());
    for unit in files::children(&current.join("systemd")) {
        point(&units.join(unit.file_name().unwrap_or_default()), &unit)?;
    }
    point(&boot_link(), &units.join(UNIT))?;
    // Even where needrestart is not installed yet, since its first run could be one that restarts us.
    fs::create_dir_all(NEEDRESTART_DIR).with_context(|| format!("cannot create {NEEDRESTART_DIR}"))?;
    files::replace(&needrestart_file(), NEEDRESTART_RULE)?;
    // For the operator's shell. On some hosts /usr is read-only.
    std::os::unix::fs::symlink(current.join("bin/holdfast"), COMMAND).ok();
    systemctl(&["daemon-reload"]).map(drop)
}

/// Undoes [`register`], once the units have stopped.
pub fn unregister() -> Result<()> {
    // An agent that was killed has left its socket.
    let socket = paths::current().join("socket").read_link().ok();
    let socket =
        socket.filter(|file| file.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()));
    socket.as_deref().map(files::remove).transpose()?;
    // Pods' sockets outlive an agent. Beside a socket that is elsewhere, a `pods` may be someone else's.
    files::remove(&Path::new(DEFAULT_SOCKET).with_file_name("pods"))?;
    Path::new(DEFAULT_SOCKET).parent().map(fs::remove_dir);
    // Without an installation, the file is that of a package which was removed and not purged.
    let is_installed = paths::current().exists();
    if is_installed {
        files::remove(&needrestart_file().with_added_extension("new"))?;
        files::remove(&needrestart_file())?;
        // Where needrestart is not installed, they are now empty.
        Path::new(NEEDRESTART_DIR).ancestors().take(2).try_for_each(fs::remove_dir).ok();
    }
    let links = files::children(Path::new(UNITS)).into_iter().chain([COMMAND.into()]);
    let links: Vec<_> = links.filter(|link| is_ours(link)).collect();
    links.iter().try_for_each(|link| files::remove(link))?;
    if is_installed || !links.is_empty() {
        systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// Returns once it has stopped. A unit that systemd does not know has.
fn stop(unit: &str) -> Result<()> {
    let stopped = tool::run(tool::command("systemctl", "systemd")?.args(["stop", unit]), "", STOP_TIME);
    match systemctl(&["show", "--value", "--property=ActiveState", unit])?.trim() {
        "inactive" => Ok(()),
        // Or systemd would list it until the next boot.
        "failed" => systemctl(&["reset-failed", unit]).map(drop),
        state => stopped.and_then(|_| bail!("{unit} is still {state}")),
    }
}

/// Stops the agent, for the next boot too.
pub fn retire_the_agent() -> Result<()> {
    files::remove(&boot_link().with_added_extension("new"))?;
    files::remove(&boot_link())?;
    stop(UNIT)
}

/// That of the sandboxes' cgroup is one of them.
pub fn stop_the_other_units() -> Result<()> {
    // A socket goes first, or it could start its service again.
    ["holdfast-egressd.socket", "holdfast-egressd.service", "holdfast-cgroup.service"]
        .into_iter()
        .try_for_each(stop)
}

/// Runs `holdfast teardown` with the agent's own program and settings, and returns its last line. As a
/// unit, it has the host's view of the cgroups, and is not held to the loader's small limits.
pub fn tear_down(environment: &Path) -> Result<String> {
    // A loader that was killed may have left one running.
    stop(TEARDOWN_UNIT)?;
    let log = Path::new(TEARDOWN_LOG);
    files::replace_durably(log, "")?;
    let mut command = tool::command("systemd-run", "systemd")?;
    command.args(["--quiet", "--collect", "--service-type=oneshot", "--unit", TEARDOWN_UNIT]);
    for property in [
        "EnvironmentFile=-/etc/default/holdfast".into(),
        format!("EnvironmentFile={}", environment.display()),
        format!("StandardOutput=file:{TEARDOWN_LOG}"),
    ] {
        command.args(["--property", &property]);
    }
    command.arg(paths::current().join("bin/holdfast")).arg("teardown");
    let done = tool::run(&mut command, "", TEARDOWN_TIME);
    let words = files::read(log).ok().and_then(|text| text.lines().last().map(text::one_line));
    files::remove(log)?;
    match (done, words) {
        (Ok(_), words) => Ok(words.unwrap_or_default()),
        (Err(_), Some(words)) => bail!("the teardown failed: {words}"),
        (Err(error), None) => Err(error),
    }
}

/// Like [`restart`], it leaves the job to systemd, so that it is done whatever becomes of the loader.
pub fn start() -> Result<()> {
    systemctl(&["start", "--no-block", UNIT]).map(drop)
}

pub fn restart() -> Result<()> {
    systemctl(&["restart", "--no-block", UNIT]).map(drop)
}

/// Changes at each start of the agent, and is empty before the first.
pub fn invocation() -> Result<String> {
    Ok(systemctl(&["show", "--value", "--property=InvocationID", UNIT])?.trim().into())
}

/// The last lines that one run of the agent wrote, on one line.
pub fn last_words(invocation: &str) -> Option<String> {
    let mut journalctl = tool::command("journalctl", "systemd").ok()?;
    journalctl.args([
        "--quiet",
        "--output=cat",
        "--lines=2",
        &format!("_SYSTEMD_INVOCATION_ID={invocation}"),
    ]);
    tool::run(&mut journalctl, "", tool::QUICK)
        .ok()
        .map(|text| text::one_line(&text))
        .filter(|text| !text.is_empty())
}

pub async fn status() -> Result<Status> {
    let ask = async {
        let socket = format!("unix:{}", paths::current().join("socket").display());
        let channel =
            Endpoint::from_shared(socket)?.connect().await.ok().context("the agent is not running")?;
        let answer = AgentClient::new(channel).get_status(GetStatusRequest {}).await;
        Ok(serde_json::from_str(&answer.ok().context("the agent cannot tell its status")?.into_inner().json)?)
    };
    tokio::time::timeout(ANSWER_TIME, ask).await.ok().context("the agent does not answer")?
}

/// The required capabilities that it lacks.
pub fn missing(status: &Status) -> Vec<&str> {
    let lacking = status.capabilities.iter().filter(|one| one.required && one.state != "AVAILABLE");
    lacking.map(|one| one.name.as_str()).collect()
}
