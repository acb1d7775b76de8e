//! The flags that `run` and `fork` share: a new sandbox's name, lifetime, limits and policy.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use base::{
    quantity::{parse_bytes, parse_cpu},
    text::quoted,
};
use model::{
    policy::{HeaderValues, Policy},
    sandbox::{Amounts, Lifetime, Request, lifetime},
};
use wire::{
    execution,
    labels::{self, Labels},
    pb::common::{ExecutionConfig, NetworkMode},
};

use super::policy_flags::{PolicyFlags, each};

#[derive(clap::Args)]
pub struct Terms {
    /// A name that works wherever its id does
    #[arg(long)]
    name: Option<String>,
    /// A label that `ps` shows and filters by
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// none is the same as --deny-all; bridge is the default
    #[arg(long, alias = "net", value_name = "none|bridge", value_parser = is_no_network)]
    network: Option<bool>,

    /// Kill it this long after its start, such as 90s or 2h; 0 is no limit [default: the node's, none]
    #[arg(long, value_name = "TIME", value_parser = lifetime::parse, help_heading = "Lifetime")]
    timeout: Option<Duration>,
    /// Kill it after this long with no command, file call or reader of its output [default: the node's, none]
    #[arg(long, value_name = "TIME", value_parser = lifetime::parse, help_heading = "Lifetime")]
    idle_timeout: Option<Duration>,
    /// Keep its files after its end, for `holdfast cp`, until `holdfast rm` or the end of retention
    #[arg(long, conflicts_with = "remove", help_heading = "Lifetime")]
    keep_files: bool,
    /// Remove its record and its output when it ends
    #[arg(long = "rm", help_heading = "Lifetime")]
    pub remove: bool,

    /// Hard memory limit, gVisor's own share included, such as 256Mi
    #[arg(short, long, value_name = "SIZE", help_heading = "Limits", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Hard limit on what is written to the root, /tmp included [default: the node's, 256Mi]
    #[arg(long, value_name = "SIZE", help_heading = "Limits", allow_hyphen_values = true)]
    ephemeral_storage: Option<String>,
    /// Hard CPU limit, such as 0.5 or 500m
    #[arg(
        long,
        visible_alias = "cpus",
        value_name = "CPUS",
        help_heading = "Limits",
        allow_hyphen_values = true
    )]
    cpu: Option<String>,

    #[command(flatten)]
    egress: PolicyFlags,
}

fn is_no_network(text: &str) -> Result<bool, &'static str> {
    match text {
        "none" => Ok(true),
        "bridge" | "default" => Ok(false),
        _ => Err(
            "a sandbox has a network of its own; say what it may reach with --allow-domain or --allow-cidr",
        ),
    }
}

/// On the wire zero means "no limit", which is not what anyone who types it may rely on.
pub fn limit(
    flag: &str,
    value: &Option<String>,
    parse: fn(&str) -> Result<u64, String>,
) -> Result<Option<u64>> {
    let amount = each(flag, value, parse)?.pop();
    ensure!(amount != Some(0), "{flag}: a limit cannot be zero; leave the flag out for the default");
    Ok(amount)
}

impl Terms {
    fn labels(&self) -> Result<Labels> {
        let label = |text: &str| match text.split_once('=').unwrap_or((text, "")) {
            ("", _) => Err(format!("{} has no key", quoted(text))),
            (key, _) if key.starts_with(labels::PREFIX) => {
                Err(format!("{} is for the options of run", labels::PREFIX))
            }
            (key, value) => Ok((key.into(), value.into())),
        };
        Ok(each("--label", &self.label, label)?.into_iter().collect())
    }

    fn on_its_network(&self, policy: Policy) -> Result<Policy> {
        match (self.network, policy) {
            (Some(true), Policy::Unrestricted | Policy::DenyAll) => Ok(Policy::DenyAll),
            (Some(true), _) => bail!("--network none cannot be combined with a policy that allows anything"),
            (_, policy) => Ok(policy),
        }
    }

    pub fn request(&self) -> Result<(Request, HeaderValues)> {
        let (policy, header_values) = self.egress.read()?;
        let request = Request {
            limits: Amounts {
                cpu_milli: limit("--cpu", &self.cpu, parse_cpu)?,
                memory_bytes: limit("--memory", &self.memory, parse_bytes)?,
                storage_bytes: limit("--ephemeral-storage", &self.ephemeral_storage, parse_bytes)?,
            },
            policy: self.on_its_network(policy)?,
            name: self.name.clone(),
            lifetime: Lifetime { timeout: self.timeout, idle_timeout: self.idle_timeout },
            keep_files: self.keep_files,
            remove: self.remove,
            ..Request::default()
        };
        Ok((request, header_values))
    }

    /// `request` is [`Self::request`], with whatever else the command has.
    pub fn encode(&self, request: &Request) -> Result<(ExecutionConfig, Labels)> {
        let (mut config, mut labels) = execution::encode(request);
        labels.extend(self.labels()?);
        // A restored sandbox keeps its source's policy unless it is told otherwise.
        if self.network == Some(false) && !request.host_network {
            config.network.get_or_insert_default().set_mode(NetworkMode::Default);
        }
        Ok((config, labels))
    }
}
