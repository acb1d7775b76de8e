//! The shim: one small process for each sandbox, outside its cgroup and independent of the agent.
//! It runs and reaps runsc, and keeps the output, the exit status, the guest helper's channel, egressd's
//! keys, and the deadlines of its lease and its timeout. This file is its protocol, and the agent's side of it.

mod boot;
mod process;
mod pump;

use std::{
    os::{fd::BorrowedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
pub use base::features::Features;
use base::{channel, files};
use egressd::Keys;
use guest::protocol::{Workload, feature};
use host::{cgroup::Group, mount, process::Watch, shortage, tool};
use model::sandbox::{BootFault, Exit};
pub use process::run;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// runsc keeps a file or two there, of a few KiB each.
const RUNSC_STATE_BYTES: u64 = 4 << 20;
const VERSION: u8 = 1;
/// For gVisor to come up on a machine that is very busy, or emulated.
pub const BOOT_TIME: Duration = Duration::from_secs(45);
/// For the memory of the largest machine to come from a slow disk.
const RESTORE_TIME: Duration = Duration::from_secs(30 * 60);
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// For a request that the agent can do without an answer to, and should not wait long for.
const BRIEF_TIME: Duration = Duration::from_secs(1);

const LEASES: &str = "leases";
/// Its account says whether an agent had it killed.
const NOTES_KILLS: &str = "notes-kills";
pub const TIMEOUTS: &str = "timeouts";
pub const HOLDS_KEYS: &str = "holds-keys";
const FEATURES: [&str; 4] = [LEASES, NOTES_KILLS, TIMEOUTS, HOLDS_KEYS];

/// What a shim is started with. The workload is not part of it, and so is never written here.
/// An agent reads those of older releases too.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub id: String,
    pub runsc: PathBuf,
    pub flags: Vec<String>,
    #[serde(default)]
    pub runsc_digest: Option<String>,
    /// With this, gVisor boots empty, and the start restores it.
    #[serde(default)]
    pub restore: Option<Restore>,
    pub cgroup: Option<Group>,
    /// That of the shim itself.
    #[serde(default)]
    pub own_cgroup: Option<Group>,
    pub hide_sysctls: bool,
    #[serde(default)]
    pub refuse_barriers: bool,
    /// What its programs are shown of the machine.
    #[serde(default)]
    pub memory_bytes: Option<u64>,
    #[serde(default)]
    pub cpus: Option<usize>,
    #[serde(default)]
    pub is_pooled: bool,
    pub max_output_bytes: u64,
    /// The time since boot at which the sandbox is killed, with or without an agent.
    pub lease_deadline: Option<Duration>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restore {
    pub memory: PathBuf,
    pub helper_features: Vec<String>,
}

impl Launch {
    /// With the flags that come before a subcommand.
    fn runsc(&self, shim: &Shim) -> Command {
        let mut command = tool::bare_command(&self.runsc);
        command.arg(format!("--root={}", shim.runsc_dir().display())).args(&self.flags);
        // Older builds register each time that they start, three times in a row in a boot, and each time
        // waits for an RCU grace period.
        if self.refuse_barriers {
            host::process::refuse_barrier_registration(&mut command);
        }
        command
    }
}

/// As in [`guest::protocol::Message::Trust`].
#[derive(Serialize, Deserialize)]
pub struct Trust {
    pub authority: String,
    pub others: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Request {
    /// The bundle is ready. Only the agent that has started the shim sends this.
    Boot,
    /// Answered once the helper is up. If the boot fails, the shim ends instead.
    AwaitBoot,
    Start {
        argv: Vec<String>,
        env: Vec<String>,
        cwd: String,
        user: String,
        has_input: bool,
        terminal: Option<(u16, u16)>,
        /// Each with its mode.
        secret_files: Vec<(u32, Vec<u8>)>,
        #[serde(default)]
        trust: Option<Trust>,
    },
    /// In place of `Start`, for a shim that was launched to restore.
    Restore,
    /// Each comes with a session's two sockets, for the helper.
    Open,
    Attach,
    Signal {
        signal: i32,
    },
    Kill,
    /// For a pooled sandbox, which has none until it is claimed.
    BeginLease {
        deadline: Duration,
    },
    /// Moves the end of a lease that is still running to this time since boot.
    Renew {
        deadline: Duration,
    },
    /// Sets, moves or lifts the timeout, as a time since boot. It fails once that has passed. Needs [`TIMEOUTS`].
    SetTimeout {
        deadline: Option<Duration>,
    },
    /// Keeps egressd's keys for a revision of the policy, and forgets those from before `oldest`. Needs [`HOLDS_KEYS`].
    Hold {
        revision: u32,
        keys: String,
        oldest: u32,
    },
    /// The latest that are not after this revision.
    Recall {
        revision: u32,
    },
    /// The connection stays open. A byte on it means more output, and its end the shim's.
    Watch,
}

/// The reply to every request.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub shim_pid: i32,
    /// Known once it has booted.
    pub sandbox_pid: Option<i32>,
    /// An older agent, after a rollback, takes no reply without it.
    pub hid_sysctls: bool,
    pub started: bool,
    /// Its own and, once it has booted, its helper's.
    #[serde(default = "first_features")]
    pub features: Features,
}

/// What is sent, of which only `Recall`'s caller reads more than the status.
#[derive(Serialize, Deserialize)]
struct Reply {
    #[serde(flatten)]
    status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keys: Option<String>,
}

/// Those of the first release, which lists none.
pub fn first_features() -> Features {
    Features::of([feature::SESSIONS, LEASES])
}

/// What came of asking for a shim.
pub enum Presence {
    /// A byte on `socket` means more output.
    Answered {
        status: Status,
        socket: UnixStream,
        gvisor: Option<Watch>,
    },
    /// With its process, if that could be found.
    Silent {
        pid: Option<i32>,
    },
    Gone,
}

/// A shim, by its sandbox's directory.
#[derive(Debug, Clone)]
pub struct Shim(pub PathBuf);

impl Shim {
    fn socket(&self) -> PathBuf {
        self.0.join("shim.sock")
    }

    fn launch_file(&self) -> PathBuf {
        self.0.join("launch.json")
    }

    fn exit_file(&self) -> PathBuf {
        self.0.join("exit.json")
    }

    pub fn netns(&self) -> PathBuf {
        self.0.join("netns")
    }

    /// Whose shim or runsc a process is, by its command line.
    pub fn of_process(arguments: &[String]) -> Option<Self> {
        let by_root = |flag: &String| Some(flag.strip_prefix("--root=")?.strip_suffix("/runsc")?.into());
        match arguments {
            [_, role, dir] if role == "shim" => Some(Self(dir.into())),
            _ => arguments.iter().find_map(by_root).map(Self),
        }
    }

    pub fn output_dir(&self) -> PathBuf {
        self.0.join("output")
    }

    /// Each sandbox has a runsc state directory of its own, which marks its processes too.
    pub fn runsc_dir(&self) -> PathBuf {
        self.0.join("runsc")
    }

    pub(crate) fn launch(&self) -> Result<Launch> {
        Ok(serde_json::from_str(&files::read(&self.launch_file())?)?)
    }

    /// Has `capture` run a subcommand of runsc on its sandbox, and returns what that prints.
    pub(crate) fn runsc(
        &self,
        arguments: &[&str],
        capture: impl FnOnce(&mut Command) -> Result<(ExitStatus, String)>,
    ) -> Result<String> {
        let launch = self.launch()?;
        let (status, said) = capture(launch.runsc(self).args(arguments).arg(&launch.id))?;
        anyhow::ensure!(status.success(), "runsc failed ({status}): {}", crate::runsc::summary(&said));
        Ok(said)
    }

    /// It then waits for [`Self::boot`].
    pub fn spawn(&self, launch: &Launch) -> Result<()> {
        files::make_dir(&self.output_dir())?;
        // runsc acts first and writes its state afterwards. On a full disk it would take a sandbox that it has
        // resumed for a paused one, and gVisor dies of a second resume.
        mount::tmpfs(&self.runsc_dir(), RUNSC_STATE_BYTES)?;
        files::write(&self.launch_file(), serde_json::to_vec(launch)?)?;
        let mut command = tool::own_command("shim");
        command
            .arg(&self.0)
            .stdin(channel::listen(&self.socket())?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        host::process::spawn_unattended(command).context("the shim")
    }

    fn call(&self, request: &Request, limit: Duration) -> Result<(Status, UnixStream)> {
        channel::call(&self.socket(), VERSION, request, &[], limit).context("the sandbox's shim")
    }

    pub fn boot(&self) -> Result<()> {
        self.call(&Request::Boot, BOOT_TIME).map(drop)
    }

    pub fn await_boot(&self, limit: Duration) -> Result<Status> {
        self.call(&Request::AwaitBoot, limit).map(|(status, _)| status)
    }

    /// If its boot failed with `fault`, leaves the directory as it was before that, and says so.
    pub fn undo_boot_that_met(&self, fault: BootFault) -> Result<bool> {
        let has_met = self.exit().is_some_and(|exit| exit.boot_fault == Some(fault));
        if has_met {
            files::remove(&self.exit_file())?;
            mount::unmount_with_contents(&self.runsc_dir())?;
        }
        Ok(has_met)
    }

    pub fn start(
        &self,
        Workload { argv, env, cwd, user, has_input, terminal, secret_files }: Workload,
        trust: Option<Trust>,
    ) -> Result<()> {
        let terminal = terminal.map(|size| (size.columns, size.rows));
        let secret_files = secret_files.into_iter().map(|file| (file.mode, file.content.0)).collect();
        let start = Request::Start { argv, env, cwd, user, has_input, terminal, secret_files, trust };
        self.call(&start, BOOT_TIME + ANSWER_TIME).map(drop)
    }

    /// Hands a new session's sockets to the helper. With `to_workload`, they are for its own input.
    pub fn open_session(&self, sockets: [BorrowedFd<'_>; 2], to_workload: bool) -> Result<()> {
        let request = if to_workload { Request::Attach } else { Request::Open };
        let called = channel::call::<Status>(&self.socket(), VERSION, &request, &sockets, ANSWER_TIME);
        called.map(drop).context("the sandbox's shim")
    }

    /// The start of a sandbox that goes on from a checkpoint.
    pub fn restore(&self) -> Result<()> {
        self.call(&Request::Restore, RESTORE_TIME + ANSWER_TIME).map(drop)
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        self.call(&Request::Signal { signal }, ANSWER_TIME).map(drop)
    }

    pub fn begin_lease(&self, deadline: Duration) -> Result<()> {
        self.call(&Request::BeginLease { deadline }, ANSWER_TIME).map(drop)
    }

    pub fn renew(&self, deadline: Duration) -> Result<()> {
        self.call(&Request::Renew { deadline }, ANSWER_TIME).map(drop)
    }

    pub fn set_timeout(&self, deadline: Option<Duration>) -> Result<()> {
        self.call(&Request::SetTimeout { deadline }, ANSWER_TIME).map(drop)
    }

    pub fn hold(&self, revision: u32, keys: &Keys, oldest: u32) -> Result<()> {
        self.call(&Request::Hold { revision, keys: serde_json::to_string(keys)?, oldest }, ANSWER_TIME)
            .map(drop)
    }

    pub fn recall(&self, revision: u32) -> Result<Option<Keys>> {
        let called =
            channel::call::<Reply>(&self.socket(), VERSION, &Request::Recall { revision }, &[], BRIEF_TIME);
        let keys = called.context("the sandbox's shim")?.0.keys;
        Ok(keys.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Of a shim whose sandbox has booted.
    pub fn pid(&self) -> Option<i32> {
        self.await_boot(BRIEF_TIME).ok().map(|status| status.shim_pid)
    }

    pub fn watch(&self) -> Result<(Status, UnixStream)> {
        self.call(&Request::Watch, ANSWER_TIME)
    }

    pub fn contact(&self) -> Presence {
        let has_ended = || self.exit_file().exists();
        match self.call(&Request::Watch, BRIEF_TIME) {
            Ok((status, socket)) => {
                let gvisor = status.sandbox_pid.and_then(Pid::from_raw).and_then(|pid| Watch::open(pid).ok());
                // If it is the shim's child now, it was when it was opened.
                let is_its = |_: &Watch| {
                    status
                        .sandbox_pid
                        .is_some_and(|pid| host::process::children(status.shim_pid).contains(&pid))
                };
                Presence::Answered { gvisor: gvisor.filter(is_its), status, socket }
            }
            Err(error) if channel::has_no_listener(&error) || has_ended() => Presence::Gone,
            Err(error) => match host::process::find(|arguments| self.is_the_shim(arguments)) {
                Ok(None) if !shortage::may_explain(&error) => Presence::Gone,
                found => Presence::Silent { pid: found.ok().flatten() },
            },
        }
    }

    /// Ends the workload, within about a second and with the shim's help or without. Returns false
    /// if the shim had ended already.
    pub fn kill(&self, gvisor: Option<&Watch>) -> bool {
        if self.exit_file().exists() {
            return false;
        }
        match self.call(&Request::Kill, BRIEF_TIME) {
            Ok(_) => true,
            Err(error) if channel::has_no_listener(&error) => false,
            Err(_) => {
                // The shim is left, since it may yet give its account.
                gvisor.inspect(|gvisor| gvisor.kill());
                host::process::kill_strays(|arguments| self.has(arguments) && !self.is_the_shim(arguments))
                    .ok();
                true
            }
        }
    }

    fn has(&self, arguments: &[String]) -> bool {
        Self::of_process(arguments).is_some_and(|shim| shim.0 == self.0)
    }

    fn is_the_shim(&self, arguments: &[String]) -> bool {
        self.has(arguments) && arguments.get(1).is_some_and(|role| role == "shim")
    }

    pub(crate) fn exit(&self) -> Option<Exit> {
        serde_json::from_str(&files::read(&self.exit_file()).ok()?).ok()
    }

    /// The shim goes first, so that it starts no more of the others.
    pub fn kill_strays(&self) -> Result<()> {
        host::process::kill_strays(|arguments| self.is_the_shim(arguments))?;
        host::process::kill_strays(|arguments| self.has(arguments))
    }

    /// Leaves no process of the sandbox, with the shim's help or without. Returns its account.
    pub fn end(&self, id: &str) -> Result<Option<Exit>> {
        if self.exit().is_none()
            && let Ok((_, mut watched)) = self.watch()
        {
            self.call(&Request::Kill, ANSWER_TIME).ok();
            std::io::copy(&mut watched, &mut std::io::sink()).ok();
        }
        let exit = self.exit();
        // Even with no sign of a launch, since the directory may have been mounted over.
        if exit.is_none() {
            self.kill_strays()?;
        }
        // Where runsc puts its socket when the path to its state directory is too long for one.
        files::remove(&Path::new("/var/run").join(format!("runsc-{id}.sock"))).ok();
        Ok(exit)
    }
}
