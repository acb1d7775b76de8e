//! The strict policy that a sandbox's log calls for, as a policy file. Pure.
//!
//! Untrusted code chose what is in the log. A name becomes a rule only if it parses as one exact
//! name, and all else from there is escaped into comments.

use std::collections::BTreeMap;

use super::{Attempt, Entry};
use crate::{
    input::text::{clip, printable},
    policy::{
        CidrRule, Denial, DomainRule, MAX_RULES, Policy, PortRange, Protocol, host_name, verdict::WEB_PORTS,
    },
};

const MAX_REMARKS: usize = 20;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rule {
    Domain(String),
    Cidr(String),
}

pub fn policy_file(policy: &Policy, entries: &[Entry]) -> String {
    let (mut domains, mut cidrs) = (Vec::new(), Vec::new());
    let is_strict = matches!(policy, Policy::Strict { .. } | Policy::DenyAll);
    if let Policy::Strict { domains: old, cidrs: old_cidrs } = policy {
        domains.extend(old.iter().map(|rule| format!("\"{rule}\",")));
        cidrs.extend(old_cidrs.iter().map(|rule| format!("\"{rule}\",")));
    }
    let (mut new, mut remarks) = (BTreeMap::<Rule, (u64, Option<&str>)>::new(), BTreeMap::new());
    let room = MAX_RULES.saturating_sub(domains.len() + cidrs.len());
    // A lookup is logged before its aliases are known, so one that dns_deny refused may also be there as allowed.
    let is_refused = |name| entries.iter().any(|entry| !entry.allowed && entry.attempt.name == name);
    for entry in entries.iter().filter(|entry| {
        !(entry.allowed
            && (is_strict || entry.attempt.address.is_none() && is_refused(entry.attempt.name.clone())))
    }) {
        match rule_for(entry) {
            Some(rule) if new.len() < room || new.contains_key(&rule) => {
                new.entry(rule).or_insert((0, entry.attempt.name.as_deref())).0 += u64::from(entry.count);
            }
            Some(_) => {
                _ = remarks.insert(describe(&entry.attempt), "the policy is at its limit of 256 rules")
            }
            None if entry.allowed => {}
            None => _ = remarks.insert(describe(&entry.attempt), entry.why.as_deref().unwrap_or_default()),
        }
    }
    let is_unchanged = new.is_empty();
    for (rule, (count, name)) in new {
        let seen = format!("new: {} {count}×", if is_strict { "denied" } else { "used" });
        match (rule, name) {
            (Rule::Domain(rule), _) => domains.push(format!("\"{rule}\", # {seen}")),
            (Rule::Cidr(rule), Some(name)) => {
                cidrs.push(format!("\"{rule}\", # {seen}, as {}", printable(name)))
            }
            (Rule::Cidr(rule), None) => cidrs.push(format!("\"{rule}\", # {seen}")),
        }
    }

    let mut file = match policy {
        Policy::DenyAll => "# A deny-all sandbox has no link, so its attempts are not seen. To see them, run it with\n# --allow-domain nothing.invalid\n",
        _ if is_unchanged => "# Nothing in the log calls for a new rule.\n",
        _ => "# The sandbox chose these destinations. Keep only the new rules that you trust.\n",
    }
    .to_owned();
    let list = |lines: Vec<String>| {
        let items: String = lines.iter().map(|line| format!("\n  {line}")).collect();
        format!("[{items}{}]", if lines.is_empty() { "" } else { "\n" })
    };
    file += &format!("[strict]\nallowed_domains = {}\nallowed_cidrs = {}\n", list(domains), list(cidrs));
    if !remarks.is_empty() {
        file += &format!("\n# Denials that got no rule ({}):\n", remarks.len());
        file.extend(
            remarks
                .iter()
                .take(MAX_REMARKS)
                .map(|(what, why)| format!("#   {}\n", printable(&clip(&format!("{what}: {why}"), 400)))),
        );
    }
    match entries.iter().fold(0_u64, |sum, entry| sum.saturating_add(entry.omitted)) {
        0 => file,
        omitted => file + &format!("\n# The log is missing {omitted} entries, which may call for more.\n"),
    }
}

fn describe(Attempt { protocol, name, address, port }: &Attempt) -> String {
    let host = name.clone().or(address.map(|address| address.to_string())).unwrap_or_default();
    format!(
        "{protocol} {host}{}",
        port.filter(|_| address.is_some()).map(|port| format!(" port {port}")).unwrap_or_default()
    )
}

fn rule_for(Entry { attempt, allowed, code, .. }: &Entry) -> Option<Rule> {
    let Attempt { protocol, name, address, port } = attempt;
    let name =
        name.as_ref().and_then(|name| host_name(name.as_bytes())).filter(|name| !name.ends_with(".arpa"));
    let domain =
        name.and_then(|name| name.parse::<DomainRule>().ok()).map(|rule| Rule::Domain(rule.to_string()));
    let transport = match protocol.as_str() {
        "tcp" | "http" | "tls" => Some(Protocol::Tcp),
        "udp" => Some(Protocol::Udp),
        _ => None,
    };
    let cidr = || {
        let port = PortRange::new((*port)?.into(), (*port)?.into()).ok()?;
        Some(Rule::Cidr(CidrRule::new(&(*address)?.to_string(), transport?, vec![port]).ok()?.to_string()))
    };
    let is = |denials: &[Denial]| denials.iter().any(|denial| Some(denial.code()) == code.as_deref());
    // Clients that use QUIC fall back to TCP, and a private address needs a CIDR rule whatever its name.
    let goes_by_name = domain.is_some()
        && port.is_some_and(|port| WEB_PORTS.contains(&port))
        && !address.is_some_and(crate::policy::address::is_private);
    if is(&[Denial::NameNotAllowed]) || (*allowed && (address.is_none() || goes_by_name)) {
        domain
    } else if *allowed || is(&[Denial::NoRule, Denial::NoName, Denial::PrivateAddress]) {
        cidr()
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        input::document::Node,
        policy::{self, Grant, Verdict},
    };

    fn entry(protocol: &str, name: &str, address: &str, port: u16, verdict: Verdict) -> Entry {
        let name = Some(name.to_owned()).filter(|name| !name.is_empty());
        Entry::new(
            0,
            Attempt { protocol: protocol.into(), name, address: address.parse().ok(), port: Some(port) },
            &verdict,
        )
    }

    fn suggested(policy: &Policy, entries: &[Entry]) -> Policy {
        policy::file::read(&Node::parse("p", &policy_file(policy, entries)).unwrap()).unwrap()
    }

    fn strict(domains: &[&str], cidrs: &[&str]) -> Policy {
        let (domains, cidrs) = (
            domains.iter().map(|rule| rule.parse().unwrap()),
            cidrs.iter().map(|rule| rule.parse().unwrap()),
        );
        Policy::strict(domains.collect(), cidrs.collect()).unwrap()
    }

    #[test]
    fn denials_add_to_the_rules_and_a_sandbox_cannot_write_its_own() {
        let entries = [
            entry("dns", "b.test", "", 53, Err(Denial::NameNotAllowed)),
            entry("dns", "*.test", "", 53, Err(Denial::NameNotAllowed)),
            entry("dns", "1.2.0.192.in-addr.arpa", "", 53, Err(Denial::NameNotAllowed)),
            entry("tcp", "x\n\"0.0.0.0/0,tcp,1\",", "192.0.2.1", 22, Err(Denial::NoRule)),
            entry("udp", "a.test", "192.0.2.1", 443, Err(Denial::Quic)),
            entry("tcp", "", "168.63.129.16", 80, Err(Denial::ProtectedAddress)),
            entry("tls", "a.test", "10.0.0.1", 443, Err(Denial::PrivateAddress)),
        ];
        assert_eq!(
            suggested(&strict(&["a.test"], &[]), &entries),
            strict(&["a.test", "b.test"], &["192.0.2.1,tcp,22", "10.0.0.1,tcp,443"])
        );
    }

    #[test]
    fn an_unrestricted_sandbox_gets_rules_for_what_it_used() {
        let entries = [("dns", "", 53), ("tcp", "192.0.2.1", 443), ("udp", "192.0.2.1", 123)]
            .map(|(protocol, address, port)| entry(protocol, "a.test", address, port, Ok(Grant::ByDefault)));
        assert_eq!(suggested(&Policy::Unrestricted, &entries), strict(&["a.test"], &["192.0.2.1,udp,123"]));
    }

    #[test]
    fn the_file_stays_within_the_limit() {
        let entries: Vec<_> = (0..400)
            .map(|n| entry("dns", &format!("n{n}.test"), "", 53, Err(Denial::NameNotAllowed)))
            .collect();
        assert!(
            matches!(suggested(&strict(&["a.test"], &[]), &entries), Policy::Strict { domains, .. } if domains.len() == MAX_RULES)
        );
    }
}
