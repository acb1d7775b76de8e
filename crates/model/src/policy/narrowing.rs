//! Whether one policy allows nothing that another denies.

use super::{CidrRule, DomainRule, Policy};

fn is_covered(rule: &DomainRule, by: &[DomainRule]) -> bool {
    by.iter().any(|wide| wide.covers(rule))
}

fn is_granted(rule: &CidrRule, by: &[CidrRule]) -> bool {
    let wider = by.iter().filter(|wide| wide.protocol == rule.protocol && wide.net.contains(&rule.net));
    rule.ports.iter().all(|ports| {
        wider
            .clone()
            .flat_map(|wide| &wide.ports)
            .any(|wide| wide.start <= ports.start && ports.end <= wide.end)
    })
}

impl Policy {
    /// It errs towards no: each rule must lie within one rule of `wide`.
    pub fn is_within(&self, wide: &Self) -> bool {
        let (own, wider) = (self.extended(), wide.extended());
        if !own.node_ports.iter().all(|port| wider.node_ports.contains(port)) {
            return false;
        }
        match (self, wide) {
            (Self::DenyAll, _) | (_, Self::Unrestricted) => true,
            (Self::DnsDeny { domains }, Self::DnsDeny { domains: denied }) => {
                denied.iter().all(|rule| is_covered(rule, domains))
            }
            (Self::Strict { .. }, Self::DnsDeny { domains: denied }) => {
                self.names().all(|name| denied.iter().all(|rule| !rule.overlaps(name.domain)))
            }
            (Self::Strict { cidrs, .. }, Self::Strict { cidrs: granted, .. }) => {
                cidrs.iter().all(|rule| is_granted(rule, granted))
                    && own.private.iter().all(|rule| is_covered(rule, &wider.private))
                    && self.names().all(|name| {
                        let grants = |port| {
                            wide.names().any(|one| one.domain.covers(name.domain) && one.ports.contains(port))
                        };
                        name.ports.iter().all(grants)
                    })
                    && self.keeps_the_request_rules_of(wide)
            }
            _ => false,
        }
    }

    fn keeps_the_request_rules_of(&self, wide: &Self) -> bool {
        let own = &self.extended().requests;
        wide.extended().requests.iter().map(|rule| &rule.domain).all(|limited| {
            let is_still_limited = |name: &DomainRule| {
                own.iter().any(|rule| rule.domain.covers(name) || rule.domain.covers(limited))
            };
            let mut added = own.iter().filter(|rule| !wide.extended().requests.contains(rule));
            self.names()
                .filter(|name| name.domain.overlaps(limited))
                .all(|name| is_still_limited(name.domain))
                && !added.any(|rule| rule.domain.overlaps(limited))
        })
    }
}

#[cfg(test)]
mod tests {
    use base::document::Node;

    use crate::policy::{Policy, file};

    fn policy(text: &str) -> Policy {
        file::read(&Node::parse("p", text).unwrap()).unwrap()
    }

    #[test]
    fn the_first_of_each_pair_is_narrower_and_the_second_is_not() {
        for (narrow, wide) in [
            ("[strict]", "allowed_domains = ['a.test']"),
            ("allowed_domains = ['x.a.test:443']", "allowed_domains = ['*.a.test']"),
            ("allowed_cidrs = ['192.0.2.1,tcp,5-6']", "allowed_cidrs = ['192.0.2.0/24,tcp,1-9']"),
            ("allowed_requests = ['GET a.test/x']", "allowed_domains = ['a.test']"),
            ("allowed_requests = ['GET a.test/x']", "allowed_requests = ['GET a.test/x', 'PUT a.test/x']"),
            (
                "allowed_domains = ['*.a.test']\nallowed_requests = ['GET x.a.test']",
                "allowed_domains = ['*.a.test']",
            ),
            ("allowed_domains = ['a.test']", "allowed_domains = ['a.test']\nprivate_domains = ['a.test']"),
            ("allowed_domains = ['a.test']", "allowed_domains = ['a.test']\nallowed_node_ports = [80]"),
            ("denied_domains = ['*.a.test']", "denied_domains = ['x.a.test']"),
            ("allowed_domains = ['b.test']", "denied_domains = ['a.test']"),
        ] {
            let (narrow, wide) = (policy(narrow), policy(wide));
            assert!(
                narrow.is_within(&wide) && wide.is_within(&wide) && !wide.is_within(&narrow),
                "{narrow:?}"
            );
        }
        assert!(!policy("allowed_node_ports = [80]").is_within(&Policy::Unrestricted));
        assert!(!policy("allowed_domains = ['*.test']").is_within(&policy("denied_domains = ['a.test']")));
    }
}
