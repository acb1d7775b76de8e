//! The nftables scripts for one sandbox. Pure.

use std::{collections::BTreeSet, net::Ipv4Addr};

use model::{
    config,
    network::{self, Attachment, mac_for},
    policy::{DNS_PORT, Policy},
};

use super::{
    names::BRIDGE,
    rules::{ALLOWED, CROWDED, DENIED, HASTY, family, list},
};

/// The elements that connect a port to its chain. `verb` is `add` or `delete`.
fn elements(verb: &str, port: &Attachment) -> String {
    let (name, serial) = (port.name(), port.serial);
    let mac = mac_for(port.address).map(|byte| format!("{byte:02x}")).join(":");
    let of = |address| {
        let ip = family(address);
        format!(
            "{verb} element inet holdfast policies_{ip} {{ {address} : goto {name} }}\n\
             {verb} element inet holdfast flows_{ip} {{ {address} . {serial} }}\n\
             {verb} element bridge holdfast ports_{ip} {{ \"{name}\" . {mac} . {address} }}\n"
        )
    };
    port.addresses().map(of).collect()
}

/// The name of its second chain, and the element that leads there.
fn revised(port: &Attachment) -> (String, String) {
    let name = format!("r{:08x}", port.serial);
    let element = format!("element inet holdfast revised {{ {} : jump {name} }}\n", port.serial);
    (name, element)
}

fn fill_chain(name: &str, rules: &[String]) -> String {
    let chain = format!("inet holdfast {name}");
    let rules: String = rules.iter().map(|rule| format!("add rule {chain} {rule}\n")).collect();
    format!("add chain {chain}\nflush chain {chain}\n{rules}")
}

/// For the first packet of each connection. The order is that of [`model::policy::Judge::packet`].
fn for_new_connections(port: &Attachment, target: Ipv4Addr, settings: &config::Network) -> Vec<String> {
    let mut rules =
        vec![format!("ct mark set {}", port.serial), format!("udp dport {DNS_PORT} goto inspect")];
    let rate = |rate| format!("limit rate over {rate}/second burst {rate} packets goto {HASTY}");
    rules.extend(settings.max_new_connections_per_second.map(rate));
    // Each connection takes a place in the host's own conntrack table, which the node needs too.
    rules.push(format!("ct count over {} goto {CROWDED}", settings.max_connections));
    rules.push(format!("tcp dport {DNS_PORT} goto inspect"));
    let node_ports =
        list(port.policy.extended().node_ports.iter().filter(|one| settings.node_ports.contains(one)));
    for (target, gateway) in
        network::with_twin(target).into_iter().zip(network::with_twin(network::gateway(settings)))
    {
        let ip = family(target);
        for node in [gateway.to_string(), format!("@node_{ip}")].iter().filter(|_| !node_ports.is_empty()) {
            rules.push(format!("{ip} daddr {node} tcp dport {{ {node_ports} }} goto inspect"));
        }
        let unless_target = if port.sees_target { format!("{ip} daddr != {target} ") } else { String::new() };
        rules.push(format!("{unless_target}{ip} daddr @closed_{ip} goto {DENIED}"));
        rules.push(format!("{ip} daddr @node_{ip} goto {DENIED}"));
    }
    for rule in port.policy.cidrs() {
        let (ip, ports) = (family(rule.net.addr()), list(&rule.ports));
        rules.push(format!("{ip} daddr {} {} dport {{ {ports} }} goto {ALLOWED}", rule.net, rule.protocol));
    }
    let by_name = list(port.policy.names().flat_map(|named| named.ports).collect::<BTreeSet<_>>());
    rules.extend((!by_name.is_empty()).then(|| format!("tcp dport {{ {by_name} }} goto inspect")));
    rules.push(format!("goto {}", if is_open_by_default(port) { ALLOWED } else { DENIED }));
    rules
}

/// For every later packet, in both directions, since its connection may be from before a change of the policy.
fn for_open_connections(port: &Attachment) -> Vec<String> {
    if is_open_by_default(port) {
        return Vec::new();
    }
    let granted = port.policy.cidrs().iter().map(|rule| {
        let (ip, ports) = (family(rule.net.addr()), list(&rule.ports));
        format!(
            "ct original {ip} daddr {} meta l4proto {} ct original proto-dst {{ {ports} }} return",
            rule.net, rule.protocol
        )
    });
    // A query for the gateway's own address is not translated.
    let egressds_own = [
        "ct status dnat return".to_owned(),
        format!("meta l4proto {{ tcp, udp }} ct original proto-dst {DNS_PORT} return"),
    ];
    let inbound = format!("iifname != \"{BRIDGE}\"");
    // ICMP errors tell a sandbox of a narrow path. Its own could carry data out.
    let errors = [format!("{inbound} ct state related return"), "ct state related drop".into()];
    // If TCP's segments were dropped, a program that only reads would wait for ever. The first that it is
    // given makes it acknowledge, which is logged and reset as any denied packet is.
    let refusal =
        [format!("{inbound} meta l4proto tcp return"), format!("{inbound} drop"), format!("goto {DENIED}")];
    egressds_own.into_iter().chain(errors).chain(granted).chain(refusal).collect()
}

fn is_open_by_default(port: &Attachment) -> bool {
    matches!(port.policy, Policy::Unrestricted | Policy::DnsDeny { .. })
}

/// Adds a port, or replaces its rules. One whose policy has never changed pays for no second chain.
pub fn add(port: &Attachment, target: Ipv4Addr, settings: &config::Network) -> String {
    let script =
        fill_chain(&port.name(), &for_new_connections(port, target, settings)) + &elements("add", port);
    if port.revision == 0 {
        return script;
    }
    let (name, element) = revised(port);
    format!("{script}{}add {element}", fill_chain(&name, &for_open_connections(port)))
}

/// Adds before it deletes, so that it also works on a port that is partly or wholly gone.
pub fn remove(port: &Attachment) -> String {
    let undo = |name: &str, add: String, delete: String| {
        let chain = format!("chain inet holdfast {name}\n");
        format!("add {chain}{add}{delete}flush {chain}delete {chain}")
    };
    let (name, element) = revised(port);
    let second =
        (port.revision > 0).then(|| undo(&name, format!("add {element}"), format!("delete {element}")));
    undo(&port.name(), elements("add", port), elements("delete", port)) + &second.unwrap_or_default()
}
