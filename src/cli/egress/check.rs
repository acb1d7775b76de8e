//! `holdfast egress check`.

use std::{net::IpAddr, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use base::text::printable;
use host::{facts, network::survey};
use model::{
    config::Config,
    network,
    policy::{DNS_PORT, Denial, Destination, Grant, HTTPS_PORT, Judge, Policy, WEB_PORTS},
};

use super::decision::{Decision, verdict_word};
use crate::cli::{policy_flags::PolicyFlags, terminal};

const DENIED: u8 = 1;
const BAD_INPUT: u8 = 2;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if the destination is allowed, 1 if it is denied, and 2 on bad input.")]
pub struct Arguments {
    /// A URL, udp://HOST:PORT, or a name or address with a TCP port, which is 443 unless given
    destination: String,
    /// The request's method, for a name that has request rules
    #[arg(short = 'X', long, default_value = "GET")]
    method: String,
    /// What the name resolves to [default: a public address that no CIDR rule covers]
    #[arg(long)]
    address: Option<IpAddr>,
    /// The node's configuration [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

impl Arguments {
    fn read(&self) -> Result<(Destination, Policy, Config)> {
        let mut destination: Destination =
            self.destination.parse().map_err(|cause: String| anyhow!(cause))?;
        ensure!(
            self.address.is_none() || destination.address.is_none(),
            "--address is for a destination that is a name"
        );
        destination.address = destination.address.or(self.address.map(|address| address.to_canonical()));
        Ok((destination, self.policy.policy()?, Config::load(self.config.as_deref())?))
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let read = arguments.read().inspect_err(|error| terminal::complain(&format!("{error:#}")));
    let Ok((mut destination, policy, config)) = read else { return Ok(BAD_INPUT) };
    let addresses: Vec<IpAddr> = survey::addresses()?.into_iter().map(|(_, address)| address).collect();
    let site = network::site(&config.network, &addresses, None);
    let judge = Judge { policy: &policy, site: &site, sees_target: false };
    if config.network.use_search_list && matches!(policy, Policy::Strict { .. }) {
        destination.complete_name(judge, &facts::search_list());
    }
    let method = arguments.method.to_uppercase();
    let verdict = destination.verdict(judge, &method);
    let (rules, name) = (policy.extended(), destination.name.as_deref().unwrap_or_default());
    let is_read = rules.limits_requests(name) && WEB_PORTS.contains(&destination.port);
    let (rule, code, reason) = match &verdict {
        Some(Ok(Grant::Rule(rule))) => (Some(rule.clone()), None, None),
        Some(Ok(Grant::ByDefault)) => (None, None, None),
        Some(Err(denial)) => (None, Some(denial.code().into()), Some(denial.to_string())),
        None => (
            None,
            None,
            Some(format!(
                "port {DNS_PORT} at any address goes to the sandbox's own DNS, which judges each name"
            )),
        ),
    };
    let allowed = verdict.as_ref().is_none_or(Result::is_ok);
    let decision = Decision {
        protocol: destination.protocol.to_string(),
        name: destination.name.clone(),
        address: destination.address.map(|address| address.to_string()),
        port: Some(destination.port.into()),
        verdict: verdict_word(allowed),
        rule,
        code,
        reason,
        request: is_read.then(|| printable(&format!("{method} {}", destination.target))),
    };
    let mut text = format!("{} {destination}: {}", decision.verdict, decision.why());
    if verdict == Some(Err(Denial::NoRule)) && destination.address.is_none() && !policy.cidrs().is_empty() {
        text += "\nThe name was not looked up. To try the CIDR rules too, give its address with --address.";
    }
    for rule in rules.headers_for(name).filter(|_| allowed && destination.port == HTTPS_PORT) {
        text += &format!("\nThe header {} is added. Its value was not read.", rule.header);
    }
    if verdict == Some(Err(Denial::NodeAddress)) && rules.node_ports.contains(&destination.port) {
        text += "\nThe policy has this port, but the node's network.node_ports must list it too.";
    }
    if allowed && destination.name.is_some() && matches!(policy, Policy::DnsDeny { .. }) {
        text += "\nThe name was not looked up. It is refused after all if it is an alias of a denied name.";
    }
    terminal::print(&if arguments.json { serde_json::to_string(&decision)? } else { text })?;
    Ok(if allowed { 0 } else { DENIED })
}
