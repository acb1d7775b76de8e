//! The strict policy that a sandbox's log calls for, as a policy file. Pure.
//!
//! Untrusted code chose what is in the log. A name becomes a rule only if it parses as one exact
//! name, and all else from there is escaped into comments.

use std::collections::{BTreeMap, BTreeSet};

use base::text::{clip, printable};
use model::policy::{
    CidrRule, Denial, DomainRule, Extended, Judge, MAX_RULES, NODE_NAME, NameRule, Policy, PortRange,
    Protocol, RequestRule, Site, WEB_PORTS, address, host_name,
};
use strum::VariantArray;

use super::{Attempt, Entry, POLICY};

const MAX_REMARKS: usize = 20;

/// The keys of a policy file, in its order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
enum List {
    AllowedDomains,
    AllowedCidrs,
    PrivateDomains,
    AllowedNodePorts,
    AllowedRequests,
    InjectedHeaders,
}

type Rule = (List, String);

/// What the node adds to the log.
pub struct Surroundings<'a> {
    pub site: &'a Site,
    pub search_list: &'a [String],
}

fn is_strict(policy: &Policy) -> bool {
    matches!(policy, Policy::Strict { .. } | Policy::DenyAll)
}

fn rules_of(policy: &Policy) -> Vec<Rule> {
    fn listed<T: ToString>(list: List, rules: &[T]) -> Vec<Rule> {
        rules.iter().map(|rule| (list, rule.to_string())).collect()
    }
    let rules = policy.rules();
    [
        listed(List::AllowedDomains, &rules.domains),
        listed(List::AllowedCidrs, policy.cidrs()),
        listed(List::PrivateDomains, &rules.private),
        listed(List::AllowedNodePorts, &rules.node_ports),
        listed(List::AllowedRequests, &rules.requests),
        listed(List::InjectedHeaders, &rules.headers),
    ]
    .concat()
}

/// A resolver that is refused a name tries it in each domain of the search list, and a short name alone as well.
fn is_a_resolvers_guess(name: &str, asked: &BTreeSet<&str>, search_list: &[String]) -> bool {
    search_list.iter().any(|domain| match name.strip_suffix(&format!(".{domain}")) {
        Some(typed) => typed.contains('.') && asked.contains(typed),
        None => !name.contains('.') && asked.contains(&*format!("{name}.{domain}")),
    })
}

/// The log has the denials of earlier policies too. A rule for such a request could be its name's first, and so
/// shut out all others.
fn is_a_request_no_longer_denied(Entry { attempt, code, .. }: &Entry, judge: Judge<'_>) -> bool {
    let request = attempt.request.as_deref().and_then(|request| request.split_once(' '));
    code.as_deref() == Some(Denial::RequestNotAllowed(String::new()).code())
        && attempt.name.as_deref().zip(request).is_some_and(|(name, (method, path))| {
            judge.lookup(name).is_ok()
                && judge.request(name, method, path).is_none_or(|verdict| verdict.is_ok())
        })
}

/// What the log calls for.
#[derive(Default)]
struct Findings<'a> {
    /// Each new rule, with how often it was wanted and under what name.
    rules: BTreeMap<Rule, (u64, Option<&'a str>)>,
    /// Each denial or failure that gets no rule, and why it happened.
    remarks: BTreeMap<String, &'a str>,
}

impl<'a> Findings<'a> {
    /// Under a policy that is not strict, what was allowed needs rules too.
    fn gather(entries: &'a [Entry], policy: &Policy, around: &Surroundings<'_>) -> Self {
        let (old, judge) = (rules_of(policy), Judge { policy, site: around.site, sees_target: false });
        let (mut found, room) = (Self::default(), MAX_RULES.saturating_sub(old.len()));
        let asked = entries.iter().filter_map(|entry| entry.attempt.name.as_deref()).collect();
        let is_a_guess = |entry: &Entry| {
            entry.attempt.address.is_none()
                && entry
                    .attempt
                    .name
                    .as_ref()
                    .is_some_and(|name| is_a_resolvers_guess(name, &asked, around.search_list))
        };
        let Extended { domains, headers, .. } = policy.rules();
        let allowed_names: Vec<_> = domains
            .into_iter()
            .map(|rule| rule.domain)
            .chain(headers.into_iter().map(|rule| rule.domain))
            .collect();
        let needs_a_rule = |entry: &&Entry| {
            (entry.code.is_some() || !is_strict(policy))
                && !is_a_guess(entry)
                && !is_a_request_no_longer_denied(entry, judge)
        };
        for entry in entries.iter().filter(needs_a_rule) {
            let rules = rules_for(entry, around.site, &allowed_names);
            if rules.is_empty() && entry.code.is_some() {
                found.remarks.insert(describe(&entry.attempt), entry.why.as_deref().unwrap_or_default());
            }
            let new: Vec<_> = rules.into_iter().filter(|rule| !old.contains(rule)).collect();
            if found.rules.len() + new.iter().filter(|rule| !found.rules.contains_key(rule)).count() > room {
                found.remarks.insert(describe(&entry.attempt), "the policy is at its limit of 256 rules");
                continue;
            }
            for rule in new {
                found.rules.entry(rule).or_insert((0, entry.attempt.name.as_deref())).0 +=
                    u64::from(entry.count);
            }
        }
        found
    }
}

pub fn policy_file(policy: &Policy, entries: &[Entry], around: &Surroundings<'_>) -> String {
    let Findings { rules, remarks } = Findings::gather(entries, policy, around);
    let heading = match policy {
        Policy::DenyAll if entries.is_empty() => {
            "A deny-all sandbox's attempts are not seen. To see them, run it with --allow-domain none.invalid"
        }
        _ if rules.is_empty() => "Nothing in the log calls for a new rule.",
        _ => "The sandbox chose these destinations. Keep only the new rules that you trust.",
    };
    // A JSON string is a TOML string too.
    let item = |list, rule: &str| match list {
        List::AllowedNodePorts => format!("{rule},"),
        List::InjectedHeaders if !rule.contains('=') => {
            format!(
                "{}, # keeps its value. For a new sandbox, add =@FILE or =Bearer @FILE",
                serde_json::Value::from(rule)
            )
        }
        _ => format!("{},", serde_json::Value::from(rule)),
    };
    let mut lines: Vec<_> = rules_of(policy).iter().map(|(list, rule)| (*list, item(*list, rule))).collect();
    for ((list, rule), (count, name)) in rules {
        let name =
            name.filter(|_| list == List::AllowedCidrs).map(|name| format!(", as {}", printable(name)));
        let opens_sites = WEB_PORTS.iter().any(|port| rule.ends_with(&format!(",tcp,{port}")));
        let care = if opens_sites { ". Take care: this opens every site at that address" } else { "" };
        let seen = format!("new: {} {count}×", if is_strict(policy) { "denied" } else { "used" });
        lines.push((list, format!("{} # {seen}{}{care}", item(list, &rule), name.unwrap_or_default())));
    }

    let mut file = format!("# {heading}\n[strict]\n");
    for key in List::VARIANTS {
        let own: Vec<_> =
            lines.iter().filter(|(list, _)| list == key).map(|(_, line)| line.clone()).collect();
        if !own.is_empty() || *key <= List::AllowedCidrs {
            file += &format!("{} = {}\n", <&str>::from(key), list(&own));
        }
    }
    if !remarks.is_empty() {
        file += &format!("\n# What failed and got no rule ({}):\n", remarks.len());
        let remark = |(what, why)| format!("#   {}\n", printable(&clip(&format!("{what}: {why}"), 400)));
        file.extend(remarks.iter().take(MAX_REMARKS).map(remark));
    }
    match entries.iter().fold(0_u64, |sum, entry| sum.saturating_add(entry.omitted)) {
        0 => file,
        omitted => file + &format!("\n# The log is missing {omitted} entries, which may call for more.\n"),
    }
}

fn list(lines: &[String]) -> String {
    let items: String = lines.iter().map(|line| format!("\n  {line}")).collect();
    format!("[{items}{}]", if lines.is_empty() { "" } else { "\n" })
}

fn describe(Attempt { protocol, name, address, port, request }: &Attempt) -> String {
    let host = name.clone().or(address.map(|address| address.to_string())).unwrap_or_default();
    let port = port.filter(|_| address.is_some()).map(|port| format!(" port {port}"));
    let request = request.as_ref().map(|request| format!(", {request}"));
    format!("{protocol} {host}{}{}", port.unwrap_or_default(), request.unwrap_or_default())
}

/// Only if it is for this very path, and not for more.
fn request_rule(name: &DomainRule, request: &str) -> Option<String> {
    let (method, path) = request.split_once(' ').filter(|_| request.is_ascii() && !request.contains('*'))?;
    let rule =
        format!("{method} {name}{path}").parse::<RequestRule>().ok().filter(|_| !path.ends_with('/'))?;
    Some(rule.to_string())
}

/// `allowed_names` are those that the policy has a rule for.
fn rules_for(
    Entry { attempt, allowed, code, .. }: &Entry,
    site: &Site,
    allowed_names: &[DomainRule],
) -> Vec<Rule> {
    let Attempt { protocol, name, address, port, request } = attempt;
    if (*allowed && code.is_some()) || protocol == POLICY {
        return Vec::new();
    }
    let name = name.as_ref().and_then(|name| host_name(name.as_bytes()));
    let domain = name
        .filter(|name| !name.ends_with(".arpa") && name != NODE_NAME)
        .and_then(|name| name.parse::<DomainRule>().ok());
    let transport = match protocol.as_str() {
        "tcp" | "http" | "tls" => Some(Protocol::Tcp),
        "udp" => Some(Protocol::Udp),
        _ => None,
    };
    let cidr = || {
        let port = PortRange::new((*port)?.into(), (*port)?.into()).ok()?;
        Some((
            List::AllowedCidrs,
            CidrRule::new(&(*address)?.to_string(), transport?, vec![port]).ok()?.to_string(),
        ))
    };
    let is = |denials: &[Denial]| denials.iter().any(|denial| Some(denial.code()) == code.as_deref());
    // Clients that use QUIC fall back to TCP.
    let by_name = |domain: &DomainRule| match port.filter(|_| address.is_some()) {
        Some(port) if !WEB_PORTS.contains(&port) => {
            let rule = format!("{domain}:{port}").parse::<NameRule>().ok();
            rule.filter(|_| transport == Some(Protocol::Tcp))
                .map(|rule| (List::AllowedDomains, rule.to_string()))
        }
        _ => Some((List::AllowedDomains, domain.to_string())),
    };
    let private = |domain: &DomainRule| {
        let needs_it = address.is_some_and(address::is_private) && !site.allow_private_addresses;
        needs_it.then(|| (List::PrivateDomains, domain.to_string()))
    };
    let rules = match &domain {
        _ if is(&[Denial::NodeAddress]) => {
            let listed = port.filter(|port| address.is_some_and(|to| site.offers(to, *port)));
            [listed.map(|port| (List::AllowedNodePorts, port.to_string())), None]
        }
        Some(domain) if is(&[Denial::RequestNotAllowed(String::new())]) => {
            let rule = request.as_ref().and_then(|request| request_rule(domain, request));
            [rule.map(|rule| (List::AllowedRequests, rule)), None]
        }
        Some(domain)
            if is(&[Denial::PrivateAddress]) && allowed_names.iter().any(|rule| rule.covers(domain)) =>
        {
            [None, private(domain)]
        }
        Some(domain)
            if (*allowed || is(&[Denial::NameNotAllowed, Denial::NoRule, Denial::PrivateAddress]))
                && by_name(domain).is_some() =>
        {
            [by_name(domain), private(domain)]
        }
        _ if *allowed || is(&[Denial::NoRule, Denial::NoName, Denial::PrivateAddress]) => [cidr(), None],
        _ => [None, None],
    };
    rules.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use base::document::Node;
    use model::policy::{self, Grant, Verdict};

    fn entry(protocol: &str, name: &str, address: &str, port: u16, verdict: Verdict) -> Entry {
        let name = Some(name.to_owned()).filter(|name| !name.is_empty());
        Entry::new(
            0,
            Attempt {
                protocol: protocol.into(),
                name,
                address: address.parse().ok(),
                port: Some(port),
                request: None,
            },
            &verdict,
        )
    }

    fn suggested(policy: &Policy, entries: &[Entry]) -> Policy {
        let site =
            Site { node_addresses: vec![[192, 0, 2, 9].into()], node_ports: vec![8000], ..Site::default() };
        read(&policy_file(policy, entries, &Surroundings { site: &site, search_list: &["corp.test".into()] }))
    }

    fn read(text: &str) -> Policy {
        policy::file::read(&Node::parse("p", text).unwrap()).unwrap()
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
            read(
                "allowed_domains = ['a.test', 'b.test']\nallowed_cidrs = ['192.0.2.1,tcp,22']\nprivate_domains = ['a.test']"
            )
        );
    }

    #[test]
    fn ports_requests_and_short_names_get_the_narrowest_rule() {
        let request = |request: &str| {
            let mut entry =
                entry("tls", "a.test", "192.0.2.1", 443, Err(Denial::RequestNotAllowed(String::new())));
            entry.attempt.request = Some(request.into());
            entry
        };
        let lookups = ["db.corp.test", "db", "b.test", "b.test.corp.test"];
        let mut entries =
            lookups.map(|name| entry("dns", name, "", 53, Err(Denial::NameNotAllowed))).to_vec();
        entries.extend(["PUT /x", "PUT /*", "PUT /", "* /y"].map(request));
        entries.extend([8000, 22].map(|port| entry("tcp", "", "192.0.2.9", port, Err(Denial::NodeAddress))));
        entries.push(entry("tcp", "db.corp.test", "10.0.0.1", 5432, Err(Denial::NoRule)));
        let header = "injected_headers = ['a.test:x=Bearer secret:s/k']";
        assert_eq!(
            suggested(&read(&format!("allowed_requests = ['GET a.test']\n{header}")), &entries),
            read(&format!(
                "allowed_domains = ['b.test', 'db.corp.test', 'db.corp.test:5432']\nprivate_domains = ['db.corp.test']\n\
                 allowed_node_ports = [8000]\nallowed_requests = ['GET a.test', 'PUT a.test/x']\n{header}"
            ))
        );
    }

    #[test]
    fn an_earlier_policys_denial_does_not_narrow_the_name() {
        let mut denied =
            entry("tls", "a.test", "192.0.2.1", 443, Err(Denial::RequestNotAllowed(String::new())));
        denied.attempt.request = Some("GET /x".into());
        for now in [
            "injected_headers = ['a.test:x']",
            "allowed_domains = ['*.test']",
            "allowed_requests = ['GET a.test']",
        ] {
            assert_eq!(suggested(&read(now), &[denied.clone()]), read(now));
        }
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
