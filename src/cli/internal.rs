//! The roles in which the agent, its units and its installation start this binary. They are not for users.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use cluster::kubernetes;
use host::cgroup;
use model::config::Config;
use node::probe;
use runtime::{pause, shim};

#[derive(Subcommand)]
pub enum Role {
    #[command(hide = true)]
    Shim { dir: PathBuf },
    #[command(hide = true, name = pause::ROLE)]
    HoldStill { dir: PathBuf },
    /// The socket is inherited; its path is here to tell this egressd from another agent's.
    #[command(hide = true)]
    Egressd { socket: PathBuf, uid: Option<u32> },
    #[command(hide = true)]
    KvmProbe { device: PathBuf },
    /// Keeps a delegated cgroup alive for holdfast-cgroup.service.
    #[command(hide = true)]
    HoldCgroup,
    /// Takes the labels off the Kubernetes Node after the agent has died. systemd runs it at every stop.
    #[command(hide = true)]
    Withdraw,
    /// For `make install`.
    #[command(hide = true)]
    WriteManPages { dir: PathBuf },
}

impl Role {
    pub fn play(self, commands: fn() -> clap::Command) -> Result<()> {
        // Started as /proc/self/exe, it would be listed as "exe".
        nix::sys::prctl::set_name(c"holdfast").ok();
        match self {
            Self::Shim { dir } => shim::run(dir),
            Self::HoldStill { dir } => pause::run(dir),
            Self::Egressd { uid, .. } => egressd::run(uid),
            Self::KvmProbe { device } => super::terminal::print(&probe::kvm::verdict(&device)?),
            Self::WriteManPages { dir } => super::manual::write_pages(commands(), &dir),
            // An agent that stops in good order does this itself.
            Self::Withdraw if std::env::var("SERVICE_RESULT").is_ok_and(|how| how == "success") => Ok(()),
            Self::Withdraw => {
                let config = node::named(Config::load(None)?);
                super::executor::as_agent(async { kubernetes::withdraw(&config).await.map(|()| 0) }).map(drop)
            }
            Self::HoldCgroup => {
                cgroup::step_into_leaf()?;
                sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
                loop {
                    std::thread::park();
                }
            }
        }
    }
}
