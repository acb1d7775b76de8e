//! The flags that make an egress policy, for `run`, `fork` and `egress` alike.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use base::document::Node;
use host::network::survey;
use model::policy::{self, Extended, HeaderValues, NODE_NAME, NameRule, Policy, Source, WEB_PORTS, one_port};

use super::{secret_files, terminal};

#[derive(clap::Args)]
pub struct PolicyFlags {
    /// Allow HTTP and HTTPS to this name, or with *.NAME to the names below it; with :PORT, that TCP port instead
    #[arg(long, value_name = "DOMAIN[:PORT]", help_heading = "Egress")]
    allow_domain: Vec<String>,
    /// Allow these addresses and ports
    #[arg(long, value_name = "CIDR,tcp|udp,PORT[-PORT]", help_heading = "Egress")]
    allow_cidr: Vec<String>,
    /// Allow such requests, and no others for that name, as in 'GET example.com/simple/*'. The name is decrypted
    #[arg(long, value_name = "METHOD NAME/PATH", help_heading = "Egress")]
    allow_request: Vec<String>,
    /// Allow HTTPS to this name, and add a header that the sandbox never sees, as in 'example.com:Authorization=Bearer @key.txt'. secret:ID/KEY can stand for @FILE
    #[arg(long, value_name = "NAME:HEADER=@FILE", help_heading = "Egress")]
    inject_header: Vec<String>,
    /// Let this allowed name have private addresses
    #[arg(long, value_name = "DOMAIN", help_heading = "Egress")]
    allow_private: Vec<String>,
    /// Allow this TCP port of the node, at host.holdfast.internal, if network.node_ports lists it
    #[arg(long, value_name = "PORT", help_heading = "Egress")]
    allow_node_port: Vec<String>,
    /// Give the sandbox no network at all
    #[arg(long, help_heading = "Egress")]
    deny_all: bool,
    /// Refuse lookups of this name, or with *.NAME of the names below it, and allow all else
    #[arg(long, value_name = "DOMAIN", help_heading = "Egress")]
    deny_dns: Vec<String>,
    /// Read the policy from a TOML or JSON file
    #[arg(long, value_name = "FILE", help_heading = "Egress")]
    policy: Option<PathBuf>,
}

/// Parses each value of a flag, and blames the flag for a bad one.
pub fn each<'a, T>(
    flag: &str,
    values: impl IntoIterator<Item = &'a String>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>> {
    values.into_iter().map(|value| parse(value).map_err(|cause| anyhow!("{flag}: {cause}"))).collect()
}

impl PolicyFlags {
    /// It reads no header's file.
    pub fn policy(&self) -> Result<Policy> {
        let allowing = [
            ("--allow-domain", &self.allow_domain),
            ("--allow-cidr", &self.allow_cidr),
            ("--allow-request", &self.allow_request),
            ("--inject-header", &self.inject_header),
            ("--allow-private", &self.allow_private),
            ("--allow-node-port", &self.allow_node_port),
        ];
        let kinds = [
            allowing.into_iter().find(|(_, values)| !values.is_empty()).map(|(flag, _)| flag),
            self.deny_all.then_some("--deny-all"),
            (!self.deny_dns.is_empty()).then_some("--deny-dns"),
            self.policy.as_ref().map(|_| "--policy"),
        ];
        let given: Vec<&str> = kinds.into_iter().flatten().collect();
        ensure!(
            given.len() <= 1,
            "{} cannot be combined: {}",
            given.join(" and "),
            if self.policy.is_some() {
                "put all of the rules in the file"
            } else {
                "a sandbox has one kind of egress policy"
            }
        );
        let policy = match &self.policy {
            Some(file) => return Ok(policy::file::read(&Node::load(file)?)?),
            None if given.is_empty() => Ok(Policy::Unrestricted),
            None if !self.deny_dns.is_empty() => {
                Policy::dns_deny(each("--deny-dns", &self.deny_dns, str::parse)?)
            }
            None => {
                let rules = Extended {
                    domains: each("--allow-domain", &self.allow_domain, str::parse)?,
                    private: each("--allow-private", &self.allow_private, str::parse)?,
                    node_ports: each("--allow-node-port", &self.allow_node_port, one_port)?,
                    requests: each("--allow-request", &self.allow_request, str::parse)?,
                    headers: each("--inject-header", &self.inject_header, str::parse)?,
                };
                Policy::with_rules(each("--allow-cidr", &self.allow_cidr, str::parse)?, rules)
            }
        };
        policy.map_err(|cause| anyhow!(cause))
    }

    /// As the agent is given it: the headers' files are read, and their values come apart from the policy.
    pub fn read(&self) -> Result<(Policy, HeaderValues)> {
        let (policy, mut values) = (self.policy()?, HeaderValues::default());
        warn_of_idle_rules(&policy);
        let (mut rules, home) =
            (policy.rules(), self.policy.as_deref().and_then(Path::parent).unwrap_or(Path::new("")));
        for rule in &mut rules.headers {
            if let Source::File(file) = &rule.source {
                let held = secret_files::read_text(&format!("the header {}", rule.key()), &home.join(file))?;
                values.0.insert(rule.key(), rule.value(&held));
                *rule = rule.as_given();
            }
        }
        if values.0.is_empty() {
            return Ok((policy, values));
        }
        Ok((Policy::with_rules(policy.cidrs().into(), rules).map_err(|cause| anyhow!(cause))?, values))
    }
}

/// For those that are accepted, and do not do what they seem to.
fn warn_of_idle_rules(policy: &Policy) {
    let single = policy.cidrs().iter().filter(|rule| rule.net.prefix_len() == rule.net.max_prefix_len());
    let own: Vec<IpAddr> = single
        .clone()
        .next()
        .and_then(|_| survey::addresses().ok())
        .into_iter()
        .flatten()
        .map(|(_, address)| address)
        .collect();
    for rule in single.filter(|rule| own.contains(&rule.net.addr())) {
        terminal::complain(&format!(
            "warning: {} is this node's own address, which no CIDR rule opens; use --allow-node-port",
            rule.net.addr()
        ));
    }
    if policy.names().any(|named| named.domain.exact() == Some(NODE_NAME)) {
        terminal::complain(&format!("warning: no rule for a name opens {NODE_NAME}; use --allow-node-port"));
    }
    let Extended { domains, requests, .. } = policy.extended();
    let is_passed_by = |rule: &&NameRule| {
        rule.port.is_some_and(|port| !WEB_PORTS.contains(&port))
            && requests.iter().any(|request| request.domain.overlaps(&rule.domain))
    };
    for rule in domains.iter().filter(is_passed_by) {
        terminal::complain(&format!(
            "warning: {rule} is not inspected, so no request rule holds on that port"
        ));
    }
    let opens_the_web = |rule: &&policy::CidrRule| {
        rule.granting(rule.net.addr(), policy::Protocol::Tcp, policy::HTTPS_PORT).is_some()
    };
    if let Some(rule) = policy.cidrs().iter().find(opens_the_web).filter(|_| policy.decrypts()) {
        terminal::complain(&format!(
            "warning: what {rule} allows is not inspected, so no request rule and no injected header holds at those addresses"
        ));
    }
}
