//! Running `nft`, and saying which part of netfilter the kernel lacks when it fails.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::Result;
use base::Fault;

use super::transplant;
use crate::tool;

/// After a boot the kernel loads some fifteen modules for it, which is slow on an emulated machine.
const LOAD_TIME: Duration = Duration::from_secs(90);

/// Each module that the rules need, with the least that uses it: a family, a chain's type and a rule.
const FEATURES: [(&str, &str, &str, &str); 11] = [
    ("nf_tables", "inet", "filter hook input", "accept"),
    ("nft_ct", "inet", "filter hook input", "ct state new"),
    ("nft_chain_nat", "inet", "nat hook prerouting", "accept"),
    ("nft_redir", "inet", "nat hook prerouting", "redirect"),
    ("nft_masq", "inet", "nat hook postrouting", "masquerade"),
    ("nft_reject_inet", "inet", "filter hook input", "reject"),
    ("nft_connlimit", "inet", "filter hook input", "ct count over 1"),
    ("nft_limit", "inet", "filter hook input", "limit rate 1/second"),
    ("nft_log", "inet", "filter hook input", "log group 1"),
    ("nft_fib_inet", "inet", "filter hook output", "fib daddr type local"),
    ("nf_tables for bridges", "bridge", "filter hook forward", "accept"),
];

pub fn run(arguments: &[&str], input: &str) -> Result<String> {
    tool::run(tool::command("nft", "nftables")?.args(arguments), input, tool::QUICK)
}

/// Applies all of `script`, or none of it.
pub fn apply(script: &str) -> Result<()> {
    run(&["-f", "-"], script).map(drop).map_err(name_what_is_missing)
}

/// Like [`apply`], for a script that is the first to use the kernel's features.
pub fn load(script: &str) -> Result<()> {
    let mut command = tool::command("nft", "nftables")?;
    tool::run(command.args(["-f", "-"]), script, LOAD_TIME).map(drop).map_err(name_what_is_missing)
}

fn name_what_is_missing(error: anyhow::Error) -> anyhow::Error {
    // An nft that has crashed or hung would do so in each trial too.
    if error.downcast_ref().is_none_or(tool::Failed::is_a_crash) {
        return error;
    }
    missing_feature().unwrap_or(error)
}

/// The first that the kernel lacks, with what to do about it.
pub fn missing_feature() -> Option<anyhow::Error> {
    // With --check the kernel tries the rule and commits nothing.
    let is_missing = |(_, family, chain, rule): &(&str, &str, &str, &str)| {
        let trial =
            format!("table {family} holdfast_trial {{ chain c {{ type {chain} priority 0; {rule}; }}; }}\n");
        run(&["--check", "-f", "-"], &trial).is_err_and(|error| error.is::<tool::Failed>())
    };
    let (feature, ..) = FEATURES.into_iter().find(is_missing)?;
    let module = feature.split(' ').next().unwrap_or(feature);
    let mend = format!(
        "sudo modprobe {module}; if that fails, install the kernel's modules or boot a kernel that has it"
    );
    Some(Fault::new(format!("the kernel does not offer {feature}, which the egress rules need"), mend).into())
}

/// The one table in the host's own namespace, which other programs' tables share.
pub struct HostTable {
    name: String,
    has_crashed: AtomicBool,
}

impl HostTable {
    pub fn new(name: String) -> Self {
        Self { name, has_crashed: AtomicBool::new(false) }
    }

    /// `script` makes the whole table anew, or deletes it.
    pub fn replace(&self, script: &str) -> Result<()> {
        if !self.has_crashed.load(Ordering::Relaxed) {
            match load(script) {
                Err(error) if error.downcast_ref().is_some_and(tool::Failed::is_a_crash) => {
                    tracing::warn!(
                        "nft is kept away from other programs' sets, for which it seems too old: {error:#}"
                    );
                    self.has_crashed.store(true, Ordering::Relaxed);
                }
                loaded => return loaded,
            }
        }
        transplant::replace_table(&self.name, || load(script))
    }
}
