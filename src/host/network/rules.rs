//! The nftables scripts. Pure. Only numbers, addresses and names that the agent made up go into
//! them; domain rules are egressd's business and never appear here.

use std::{fmt::Display, net::Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

use super::{
    BRIDGE, FAR_END,
    plan::{DNS_PORT, HTTP_PORT, Names, Port, TLS_PORT, mac_for},
};
use crate::policy::{Policy, address::PROTECTED};

/// The gateway routes a packet only if it has this mark, so with its rules gone nothing passes.
pub const PASS: u32 = 1;
/// For egressd: these are delivered inside the gateway, and can never be routed out of it.
const INSPECT: u32 = 2;

const REFUSE: &str = "chain refuse {
    meta l4proto tcp reject with tcp reset
    reject
  }";

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn protected_and(more: &[Ipv4Net]) -> String {
    let ranges = PROTECTED.iter().copied().filter(|range| range.addr().is_ipv4());
    list(IpNet::aggregate(&ranges.chain(more.iter().copied().map(IpNet::V4)).collect()))
}

/// Deletes a table that may not exist. Within one script, no packet sees it missing.
pub fn delete_table(family: &str, name: &str) -> String {
    format!("add table {family} {name}\ndelete table {family} {name}\n")
}

/// Replaces the elements of a set.
pub fn fill_set<T: Display>(table: &str, set: &str, elements: &[T]) -> String {
    let flush = format!("flush set inet {table} {set}\n");
    if elements.is_empty() {
        flush
    } else {
        format!("{flush}add element inet {table} {set} {{ {} }}\n", list(elements))
    }
}

/// Lists the host's links that may forward replies only. With br_netfilter, frames that merely
/// cross a bridge look forwarded from that bridge to itself, and those are not ours to stop.
pub fn guard_links(names: &Names, indexes: &[u32]) -> String {
    let pairs: Vec<String> = indexes.iter().map(|index| format!("{index} . {index}")).collect();
    fill_set(&names.table, "opened", indexes) + &fill_set(&names.table, "opened_both_ways", &pairs)
}

/// The gateway with no sandbox in it. `internal` are its own ranges.
pub fn gateway(internal: &[Ipv4Net]) -> String {
    let fresh = delete_table("inet", "holdfast") + &delete_table("bridge", "holdfast");
    let closed = protected_and(internal);
    format!(
        r#"{fresh}
table bridge holdfast {{
  set ports {{ type ifname . ether_addr . ipv4_addr; }}
  chain own_address_only {{
    type filter hook prerouting priority filter; policy drop;
    iifname . ether saddr . ip saddr @ports accept
    iifname . ether saddr . arp saddr ip @ports iifname . arp saddr ether . arp saddr ip @ports accept
  }}
  chain no_neighbours {{ type filter hook forward priority filter; policy drop; }}
}}
table inet holdfast {{
  set closed {{ type ipv4_addr; flags interval; elements = {{ {closed} }}; }}
  set node {{ type ipv4_addr; }}
  set flows {{ type ipv4_addr . mark; }}
  map policies {{ type ipv4_addr : verdict; }}
  {REFUSE}
  chain allow {{ meta mark set {PASS} accept; }}
  chain inspect {{ meta mark set {INSPECT} accept; }}
  chain judge {{
    type filter hook prerouting priority mangle; policy drop;
    iifname != "{BRIDGE}" accept
    ct state established,related ip saddr . ct mark @flows goto allow
    ct state invalid drop
    ct state new ip saddr vmap @policies
    goto refuse
  }}
  chain divert {{
    type nat hook prerouting priority -100;
    meta mark {INSPECT} tcp dport 80 redirect to :{HTTP_PORT}
    meta mark {INSPECT} tcp dport 443 redirect to :{TLS_PORT}
    meta mark {INSPECT} meta l4proto {{ tcp, udp }} redirect to :{DNS_PORT}
  }}
  chain input {{
    type filter hook input priority filter; policy drop;
    iifname "{BRIDGE}" meta mark {{ {PASS}, {INSPECT} }} accept
  }}
  chain forward {{
    type filter hook forward priority filter; policy drop;
    iifname "{BRIDGE}" oifname "{FAR_END}" meta mark {PASS} accept
    iifname "{FAR_END}" ct state established,related ip daddr . ct mark @flows accept
  }}
  chain hide {{
    type nat hook postrouting priority 100;
    oifname "{FAR_END}" masquerade
  }}
}}
"#
    )
}

/// The three elements that connect a port to its chain. `verb` is `add` or `delete`.
fn elements(verb: &str, port: &Port) -> String {
    let (name, Port { serial, address, .. }) = (port.name(), port);
    let mac = mac_for(*address).map(|byte| format!("{byte:02x}")).join(":");
    format!(
        "{verb} element inet holdfast policies {{ {address} : goto {name} }}\n\
         {verb} element inet holdfast flows {{ {address} . {serial} }}\n\
         {verb} element bridge holdfast ports {{ \"{name}\" . {mac} . {address} }}\n"
    )
}

/// One chain, which sees only the first packet of each connection, and its elements.
pub fn add_port(port: &Port, target: Ipv4Addr, max_connections: usize) -> String {
    let unless_target = if port.sees_target { format!("ip daddr != {target} ") } else { String::new() };
    let mut rules = vec![
        format!("ct mark set {}", port.serial),
        format!("meta l4proto {{ tcp, udp }} th dport {DNS_PORT} goto inspect"),
        format!("{unless_target}ip daddr @closed goto refuse"),
        "ip daddr @node goto refuse".into(),
        // Each connection takes a place in the host's own conntrack table, which the node needs too.
        format!("ct count over {max_connections} goto refuse"),
    ];
    for rule in port.policy.cidrs().iter().filter(|rule| rule.net.addr().is_ipv4()) {
        rules.push(format!(
            "ip daddr {} {} dport {{ {} }} goto allow",
            rule.net,
            rule.protocol,
            list(&rule.ports)
        ));
    }
    match &port.policy {
        Policy::Unrestricted | Policy::DnsDeny { .. } => rules.push("goto allow".into()),
        Policy::Strict { domains, .. } if !domains.is_empty() => {
            rules.extend(["tcp dport { 80, 443 } goto inspect".into(), "goto refuse".into()]);
        }
        Policy::Strict { .. } | Policy::DenyAll => rules.push("goto refuse".into()),
    }
    let name = port.name();
    let rules: String = rules.iter().map(|rule| format!("add rule inet holdfast {name} {rule}\n")).collect();
    format!("add chain inet holdfast {name}\n{rules}{}", elements("add", port))
}

/// Adds before it deletes, so that it also works on a port that is partly or wholly gone.
pub fn remove_port(port: &Port) -> String {
    let chain = format!("chain inet holdfast {}\n", port.name());
    format!("add {chain}{}{}flush {chain}delete {chain}", elements("add", port), elements("delete", port))
}

/// The host's table. Losing it cuts traffic and opens nothing: its checks repeat the gateway's,
/// after any DNAT that Docker or kube-proxy has applied.
pub fn host(names: &Names, egressd_uid: u32) -> String {
    let Names { transit_link: transit, target_link: target, table } = names;
    let (fresh, protected) = (delete_table("inet", table), protected_and(&[]));
    format!(
        r#"{fresh}
table inet {table} {{
  set protected {{ type ipv4_addr; flags interval; elements = {{ {protected} }}; }}
  set opened {{ type iface_index; }}
  set opened_both_ways {{ type iface_index . iface_index; }}
  {REFUSE}
  chain input {{
    type filter hook input priority -10;
    iifname {{ "{transit}", "{target}" }} ct state new,untracked goto refuse
  }}
  chain forward {{
    type filter hook forward priority -10;
    iifname "{transit}" ip daddr @protected goto refuse
    iifname "{transit}" ct state invalid drop
    iifname "{transit}" accept
    ct state established,related accept
    iifname "{target}" drop
    oifname {{ "{transit}", "{target}" }} drop
    iif @opened ct status dnat accept
    meta iifkind "bridge" iif . oif @opened_both_ways accept
    iif @opened drop
  }}
  chain egressd {{
    ip daddr @protected goto refuse
    fib daddr type local goto refuse
  }}
  chain output {{
    type filter hook output priority -10;
    meta skuid {egressd_uid} meta l4proto tcp ct state new ct original proto-dst {{ 80, 443 }} goto egressd
  }}
  chain hide {{
    type nat hook postrouting priority 100;
    iifname "{transit}" masquerade
  }}
}}
"#
    )
}
