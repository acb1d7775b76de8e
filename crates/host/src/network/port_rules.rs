//! One sandbox's rules, and the nftables script that loads them. Pure.

use std::net::Ipv4Addr;

use model::{
    config,
    network::{self, Attachment, mac_for},
    policy::{DNS_PORT, Policy, PortRange, Protocol},
};

use super::{
    names::BRIDGE,
    rules::{ALLOWED, CROWDED, DENIED, HASTY, family, list},
    statement::Statement::{self, CountOver, Goto, MarkConnection, NotTo, RateOver, To, ToPorts, ToSet},
};

/// Adds the elements that connect a port to its chain.
fn elements(port: &Attachment) -> String {
    let (name, serial) = (port.name(), port.serial);
    let mac = mac_for(port.address).map(|byte| format!("{byte:02x}")).join(":");
    let of = |address| {
        let ip = family(address);
        format!(
            "add element inet holdfast policies_{ip} {{ {address} : goto {name} }}\n\
             add element inet holdfast flows_{ip} {{ {address} . {serial} }}\n\
             add element bridge holdfast ports_{ip} {{ \"{name}\" . {mac} . {address} }}\n"
        )
    };
    port.addresses().map(of).collect()
}

pub fn second_chain(port: &Attachment) -> String {
    format!("r{:08x}", port.serial)
}

fn fill_chain(name: &str, rules: impl IntoIterator<Item = String>) -> String {
    let chain = format!("inet holdfast {name}");
    let rules: String = rules.into_iter().map(|rule| format!("add rule {chain} {rule}\n")).collect();
    format!("add chain {chain}\nflush chain {chain}\n{rules}")
}

/// The end of a rule that gives these ports to egressd, if there are any.
fn inspect(protocol: Protocol, ports: impl IntoIterator<Item = u16>) -> Option<Vec<Statement>> {
    let ports = PortRange::join(ports.into_iter().map(|port| PortRange { start: port, end: port }).collect());
    (!ports.is_empty()).then(|| vec![ToPorts(protocol, ports), Goto("inspect")])
}

/// For the first packet of each connection. The order is that of [`model::policy::Judge::packet`].
pub fn for_new_connections(
    port: &Attachment,
    target: Ipv4Addr,
    settings: &config::Network,
) -> Vec<Vec<Statement>> {
    let mut rules = vec![vec![MarkConnection(port.serial)]];
    rules.extend(inspect(Protocol::Udp, [DNS_PORT]));
    rules.extend(settings.max_new_connections_per_second.map(|rate| vec![RateOver(rate), Goto(HASTY)]));
    // Each connection takes a place in the host's own conntrack table, which the node needs too.
    rules.push(vec![CountOver(settings.max_connections.try_into().unwrap_or(u32::MAX)), Goto(CROWDED)]);
    rules.extend(inspect(Protocol::Tcp, [DNS_PORT]));
    let node_ports = port.policy.extended().node_ports.iter().filter(|one| settings.node_ports.contains(one));
    let node_ports = inspect(Protocol::Tcp, node_ports.copied());
    for (target, gateway) in
        network::with_twin(target).into_iter().zip(network::with_twin(network::gateway(settings)))
    {
        for node in [To(gateway.into()), ToSet("node", target)] {
            rules.extend(node_ports.as_ref().map(|rest| [&[node], &rest[..]].concat()));
        }
        let unless_target = port.sees_target.then_some(NotTo(target));
        rules.push(unless_target.into_iter().chain([ToSet("closed", target), Goto(DENIED)]).collect());
        rules.push(vec![ToSet("node", target), Goto(DENIED)]);
    }
    for rule in port.policy.cidrs() {
        rules.push(vec![To(rule.net), ToPorts(rule.protocol, rule.ports.clone()), Goto(ALLOWED)]);
    }
    rules.extend(inspect(Protocol::Tcp, port.policy.names().flat_map(|named| named.ports).copied()));
    rules.push(vec![Goto(if is_open_by_default(port) { ALLOWED } else { DENIED })]);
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
    let words = |rule: Vec<Statement>| rule.iter().map(|statement| format!("{statement} ")).collect();
    let rules = for_new_connections(port, target, settings).into_iter().map(words);
    let script = fill_chain(&port.name(), rules) + &elements(port);
    if port.revision == 0 {
        return script;
    }
    let name = second_chain(port);
    let chain = fill_chain(&name, for_open_connections(port));
    format!("{script}{chain}add element inet holdfast revised {{ {} : jump {name} }}\n", port.serial)
}
