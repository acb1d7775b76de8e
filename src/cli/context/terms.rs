//! The flags that confine a client.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use base::{
    document::Node,
    quantity::{format_bytes, parse_bytes, parse_cpu},
};
use model::{
    config::{MIN_MEMORY_LIMIT, MIN_STORAGE_LIMIT, check_cpu_limit},
    confinement::{self, Confinement, Quota},
    owner::Owner,
    sandbox::Amounts,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Confinement")]
pub struct Terms {
    /// Confine the client to what this owner has made. Certificates with one owner share their objects and their quota
    #[arg(long, value_name = "NAME")]
    owner: Option<Owner>,
    /// How many sandboxes it may run at a time
    #[arg(long, value_name = "N", default_value_t = 16, requires = "owner", value_parser = clap::value_parser!(u16).range(1..=1000))]
    max_sandboxes: u16,
    /// The most that their memory limits may add up to. A sandbox with no limit gets an equal share
    #[arg(long, value_name = "SIZE", requires = "owner", value_parser = parse_bytes)]
    max_memory: Option<u64>,
    /// The same for their CPU limits
    #[arg(long, value_name = "CPUS", requires = "owner", value_parser = parse_cpu)]
    max_cpus: Option<u64>,
    /// The same for their ephemeral storage, with any kept files
    #[arg(long, value_name = "SIZE", requires = "owner", value_parser = parse_bytes)]
    max_storage: Option<u64>,
    /// The most that its snapshots may take together
    #[arg(long, value_name = "SIZE", requires = "owner", value_parser = parse_bytes)]
    max_snapshot_size: Option<u64>,
    /// A policy file. No sandbox of the client's may reach more, and one with no policy gets this one
    #[arg(long, value_name = "FILE", requires = "owner")]
    widest_policy: Option<PathBuf>,
}

impl Terms {
    pub fn confinement(self) -> Result<Option<Confinement>> {
        let Some(owner) = self.owner else { return Ok(None) };
        let limits = Amounts {
            cpu_milli: self.max_cpus,
            memory_bytes: self.max_memory,
            storage_bytes: self.max_storage,
        };
        let quota =
            Quota { sandboxes: self.max_sandboxes.into(), limits, snapshot_bytes: self.max_snapshot_size };
        let (share, mend) = (
            quota.share(),
            format!("for each of {} sandboxes; raise it, or lower --max-sandboxes", quota.sandboxes),
        );
        for (flag, share, least) in [
            ("--max-memory", share.memory_bytes, MIN_MEMORY_LIMIT),
            ("--max-storage", share.storage_bytes, MIN_STORAGE_LIMIT),
        ] {
            ensure!(
                share.is_none_or(|share| share >= least),
                "{flag} leaves less than {} {mend}",
                format_bytes(least)
            );
        }
        let cpu = share.cpu_milli.map(check_cpu_limit).transpose();
        cpu.map_err(|cause| anyhow!("--max-cpus leaves no usable share ({cause}) {mend}"))?;
        let widest_policy =
            self.widest_policy.map(|file| confinement::widest_policy(&Node::load(&file)?)).transpose()?;
        Ok(Some(Confinement { owner, quota, widest_policy }))
    }
}
