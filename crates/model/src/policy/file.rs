//! Policy files: the wire's `NetworkEgressPolicy` and holdfast's own rules, written as TOML or JSON.

use base::document::{InputError, Node};

use super::{CidrRule, Extended, Policy, PortRange, one_port};

const STRICT_KEYS: [&str; 6] = [
    "allowed_domains",
    "allowed_cidrs",
    "private_domains",
    "allowed_node_ports",
    "allowed_requests",
    "injected_headers",
];

pub fn read(root: &Node) -> Result<Policy, InputError> {
    let [a, b, c, d, e, f] = STRICT_KEYS;
    let keys = ["strict", "dns_deny", "denied_domains", a, b, c, d, e, f];
    for (key, node) in root.entries()? {
        match key.to_lowercase().replace(['_', '-'], "").as_str() {
            "unrestricted" => {
                return Err(node.error("a file cannot say this; for unrestricted egress, give no policy"));
            }
            "denyall" => return Err(node.error("to deny all, write [strict] with no rules")),
            _ => {}
        }
    }
    // Each list belongs to one kind of policy, so the table around it may be left out.
    let [strict_table, deny_table, denied, allowed @ ..] = fields(root, keys)?;
    match [strict_table, deny_table, denied, allowed.into_iter().flatten().next()] {
        [Some(table), None, None, None] => strict(table),
        [None, Some(table), None, None] => dns_deny(table),
        [None, None, Some(_), None] => dns_deny(root),
        // An empty file may be a failed download, so it does not get to mean "unrestricted".
        [None, None, None, None] => Err(root.error("the file holds no policy; write [strict] or [dns_deny]")),
        [None, None, None, Some(_)] => strict(root),
        _ => {
            Err(root
                .error("a policy is either [strict] or [dns_deny], with all of its rules under that heading"))
        }
    }
}

fn strict(table: &Node) -> Result<Policy, InputError> {
    let [domains, cidrs, private, node_ports, requests, headers] = fields(table, STRICT_KEYS)?;
    let cidrs = cidrs.map_or(&[][..], Node::items).iter().map(cidr_rule).collect::<Result<_, _>>()?;
    let rules = Extended {
        domains: each(domains, str::parse)?,
        private: each(private, str::parse)?,
        node_ports: each(node_ports, one_port)?,
        requests: each(requests, str::parse)?,
        headers: each(headers, str::parse)?,
    };
    Policy::with_rules(cidrs, rules).map_err(|cause| table.error(cause))
}

fn dns_deny(table: &Node) -> Result<Policy, InputError> {
    let [domains] = fields(table, ["denied_domains"])?;
    Policy::dns_deny(each(domains, str::parse)?).map_err(|cause| table.error(cause))
}

fn each<T>(list: Option<&Node>, parse: fn(&str) -> Result<T, String>) -> Result<Vec<T>, InputError> {
    list.map_or(&[][..], Node::items).iter().map(|item| item.read(parse)).collect()
}

fn cidr_rule(node: &Node) -> Result<CidrRule, InputError> {
    if !node.is_table() {
        return node.read(str::parse);
    }
    let [Some(cidr), Some(protocol), Some(ports)] = fields(node, ["cidr", "protocol", "ports"])? else {
        return Err(node.error("a CIDR rule needs cidr, protocol and ports"));
    };
    let (protocol, ports) =
        (protocol.read(str::parse)?, ports.items().iter().map(port_range).collect::<Result<_, _>>()?);
    cidr.read(|cidr| CidrRule::new(cidr, protocol, ports))
}

fn port_range(node: &Node) -> Result<PortRange, InputError> {
    if !node.is_table() {
        return node.read(str::parse);
    }
    let [Some(start), end] = fields(node, ["start", "end"])? else {
        return Err(node.error("a port range needs a start"));
    };
    let start: PortRange = start.read(str::parse)?;
    let end = end.map_or(Ok(start), |end| end.read(str::parse))?;
    PortRange::new(start.start.into(), end.end.into()).map_err(|cause| node.error(cause))
}

/// The values of the keys `known`, in snake case or in the camel case of proto3 JSON.
fn fields<'a, const N: usize>(
    table: &'a Node,
    known: [&str; N],
) -> Result<[Option<&'a Node>; N], InputError> {
    let fold = |key: &str| key.replace('_', "").to_lowercase();
    let mut found = [None; N];
    for (key, node) in table.entries()? {
        let index = known
            .iter()
            .position(|name| fold(name) == fold(key))
            .ok_or_else(|| node.unknown_key(key, &known))?;
        if found[index].replace(node).is_some() {
            return Err(node.error(format!("{} is given twice", known[index])));
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Policy, String> {
        Node::parse("p", text).and_then(|root| read(&root)).map_err(|error| error.to_string())
    }

    #[test]
    fn every_spelling_gives_one_policy() {
        let cidr = "192.0.2.0/24,tcp,22,80-81".parse().unwrap();
        let expected = Policy::strict(vec!["api.test".parse().unwrap()], vec![cidr]);
        for text in [
            "[strict]\nallowed_domains = ['api.test']\nallowed_cidrs = ['192.0.2.0/24,tcp,22,80-81']",
            "allowed_domains = [' API.Test ']\r\n[[allowed_cidrs]]\r\ncidr = '192.0.2.0/24 '\r\n\
             protocol = 'TCP'\r\nports = [22, '80 - 81']\r\n",
            r#"{"strict": {"allowedDomains": ["api.test"], "allowedCidrs": [{"cidr": "192.0.2.0/24",
                "protocol": "EGRESS_PROTOCOL_TCP", "ports": [{"start": 22}, {"start": 80, "end": 81}]}]}}"#,
        ] {
            assert_eq!(parse(text), expected, "{text}");
        }
    }

    #[test]
    fn an_empty_list_denies_all_and_an_empty_name_is_an_error() {
        assert_eq!(parse("[strict]"), Ok(Policy::DenyAll));
        assert_eq!(parse("[strict]\nallowed_domains = []"), Ok(Policy::DenyAll));
        assert_eq!(
            parse("[strict]\nallowed_domains = ['']").unwrap_err(),
            "p:2: strict.allowed_domains[0]: \"\" is not a domain rule: it is empty"
        );
    }

    #[test]
    fn unclear_files_are_refused() {
        assert!(parse("").unwrap_err().contains("holds no policy"));
        for (text, cause) in [
            ("```toml\n[strict]\n```", "Markdown fence"),
            ("// mine\n{}", "JSON has no comments"),
            ("[strict]\nallowed_domains\u{a0}= []", "no-break space"),
            ("[strict]\nallowed_domains = info.test", "must be in quotes"),
            ("[strict]\nallowed_domains=files.test # mine", "must be in quotes"),
            ("[unrestricted]", "give no policy"),
            ("deny_all = true", "[strict] with no rules"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
        assert!(parse("[strict]\n[dns_deny]").unwrap_err().contains("either"));
        assert!(parse("allowed_domains = ['a.test']\n[strict]").unwrap_err().contains("either"));
        assert_eq!(
            parse("[strict]\nallow_domains = []").unwrap_err(),
            "p:2: unknown key \"allow_domains\"; did you mean \"allowed_domains\"?"
        );
    }
}
