//! The nftables scripts. Pure. Only numbers, addresses and names that the agent made up go into
//! them; domain rules are egressd's business and never appear here.

use std::{
    collections::BTreeSet,
    fmt::Display,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use model::{
    config,
    network::{self, HTTP_PORT, LINK_PREFIX, Names, TLS_PORT, TWINS},
    policy::{DNS_PORT, address::PROTECTED},
};

use super::names::{BRIDGE, FAR_END};

/// The gateway routes a packet only if it has this mark, so with its rules gone nothing passes.
pub const PASS: u32 = 1;
/// For egressd: these are delivered inside the gateway, and are not routed out even if NAT is lost.
const INSPECT: u32 = 2;

pub const LOG_GROUP: u16 = 1;
/// The prefixes of logged packets: the gateway's verdicts.
pub const ALLOWED: &str = "allowed";
pub const DENIED: &str = "denied";
pub const CROWDED: &str = "crowded";
pub const HASTY: &str = "hasty";
/// For each sandbox and verdict, so that no sandbox can push another's packets out of the log.
const LOGGED_PER_SECOND: u32 = 200;

const REFUSE: &str = "chain refuse {
    meta l4proto tcp reject with tcp reset
    reject
  }";
const NEIGHBOUR_DISCOVERY: &str = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }";

/// nftables' word for an address's family, which is also the ending of that family's sets.
pub(super) fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

/// `text` once for each family, with `$ip` as its word and `$type` as the type of its addresses.
fn for_both(text: &str) -> String {
    [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")]
        .map(|(ip, kind)| text.replace("$ip", ip).replace("$type", kind))
        .join("\n")
}

pub(super) fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Deletes a table that may not exist. Within one script, no packet sees it missing.
pub fn delete_table(family: &str, name: &str) -> String {
    format!("add table {family} {name}\ndelete table {family} {name}\n")
}

/// Replaces the elements of a set.
fn fill_set<T: Display>(table: &str, set: &str, elements: impl IntoIterator<Item = T>) -> String {
    let flush = format!("flush set inet {table} {set}\n");
    match list(elements).as_str() {
        "" => flush,
        elements => format!("{flush}add element inet {table} {set} {{ {elements} }}\n"),
    }
}

fn fill_ranges(table: &str, set: &str, ranges: &[IpNet]) -> String {
    let ranges = IpNet::aggregate(&ranges.to_vec());
    let of = |ip| ranges.iter().filter(move |range| family(range.addr()) == ip);
    ["ip", "ip6"].map(|ip| fill_set(table, &format!("{set}_{ip}"), of(ip))).concat()
}

pub fn node_addresses(addresses: &[IpAddr]) -> String {
    fill_ranges("holdfast", "node", &network::node_ranges(addresses))
}

/// Where the agent has turned forwarding on, which may then carry replies only.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Guard {
    pub ipv4_links: Vec<u32>,
    pub ipv6: bool,
    /// With br_netfilter, frames that merely cross one of these look forwarded from it to itself.
    pub bridges: Vec<u32>,
}

pub fn guard(names: &Names, guard: &Guard) -> String {
    let table = &names.table;
    fill_set(table, "opened_links", &guard.ipv4_links)
        + &fill_set(table, "opened_families", guard.ipv6.then_some("ipv6"))
        + &fill_set(table, "bridged", guard.bridges.iter().map(|index| format!("{index} . {index}")))
}

/// A chain that logs a sandbox's packet, within its allowance, and goes on to `next`.
fn logging(verdict: &str, next: &str) -> String {
    let rate = format!("limit rate {LOGGED_PER_SECOND}/second burst {LOGGED_PER_SECOND} packets");
    format!(
        r#"set {verdict}_rate {{ type mark; flags dynamic, timeout; timeout 10s; size 65535; }}
  chain {verdict} {{
    update @{verdict}_rate {{ ct mark {rate} }} log prefix "{verdict}" group {LOG_GROUP}
    goto {next}
  }}"#
    )
}

/// The gateway with no sandbox in it, and no table of anyone else's. For its own namespace only.
pub fn gateway(settings: &config::Network) -> String {
    let ports = for_both("set ports_$ip { type ifname . ether_addr . $type; }");
    let own_source = for_both("iifname . ether saddr . $ip saddr @ports_$ip accept");
    let sets = for_both(
        "set closed_$ip { type $type; flags interval; }
  set node_$ip { type $type; flags interval; }
  set flows_$ip { type $type . mark; }
  map policies_$ip { type $type : verdict; }",
    );
    let verdicts = [(ALLOWED, "allow"), (DENIED, "refuse"), (CROWDED, "refuse"), (HASTY, "refuse")]
        .map(|(verdict, next)| logging(verdict, next))
        .join("\n");
    let own_flows = for_both("ct state established,related $ip saddr . ct mark @flows_$ip goto known");
    let policies = for_both("ct state new $ip saddr vmap @policies_$ip");
    let replies = for_both(&format!(
        r#"iifname "{FAR_END}" ct state established,related $ip daddr . ct mark @flows_$ip accept"#
    ));
    // egressd answers REFUSED above the allowance. Far above it, a flood would fill the one socket
    // that all sandboxes' queries wait in.
    let flood =
        format!("limit rate over {}/second burst 512 packets", 2 * settings.max_dns_queries_per_second);
    let closed =
        fill_ranges("holdfast", "closed", &[&PROTECTED[..], &network::internal_ranges(settings)].concat());
    format!(
        r#"flush ruleset
table bridge holdfast {{
  {ports}
  chain own_address_only {{
    type filter hook prerouting priority filter; policy drop;
    {own_source}
    iifname . ether saddr . arp saddr ip @ports_ip iifname . arp saddr ether . arp saddr ip @ports_ip accept
  }}
  chain no_neighbours {{ type filter hook forward priority filter; policy drop; }}
}}
table inet holdfast {{
  {sets}
  map revised {{ type mark : verdict; }}
  set query_rate {{ type mark; flags dynamic, timeout; timeout 10s; size 65535; }}
  {REFUSE}
  chain allow {{ meta mark set {PASS} accept; }}
  chain inspect {{ meta mark set {INSPECT} accept; }}
  chain known {{ ct status dnat goto inspect; goto allow; }}
  {verdicts}
  chain judge {{
    type filter hook prerouting priority mangle; policy drop;
    ct state established,related ct mark vmap @revised
    iifname != "{BRIDGE}" accept
    {own_flows}
    ct state invalid drop
    {policies}
    icmpv6 type nd-neighbor-solicit accept
    goto refuse
  }}
  chain divert {{
    type nat hook prerouting priority -100;
    meta mark {INSPECT} tcp dport 80 redirect to :{HTTP_PORT}
    meta mark {INSPECT} tcp dport != {DNS_PORT} redirect to :{TLS_PORT}
    meta mark {INSPECT} meta l4proto {{ tcp, udp }} redirect to :{DNS_PORT}
  }}
  chain input {{
    type filter hook input priority filter; policy drop;
    udp dport {DNS_PORT} update @query_rate {{ ct mark {flood} }} drop
    iifname "{BRIDGE}" meta mark {{ {PASS}, {INSPECT} }} accept
    {NEIGHBOUR_DISCOVERY} accept
  }}
  chain forward {{
    type filter hook forward priority filter; policy drop;
    iifname "{BRIDGE}" oifname "{FAR_END}" meta mark {PASS} accept
    {replies}
  }}
  chain hide {{
    type nat hook postrouting priority 100;
    oifname "{FAR_END}" masquerade
  }}
}}
{closed}"#
    )
}

/// The host's table. Losing it cuts the sandboxes' traffic and opens nothing to them: its checks
/// repeat the gateway's, after any DNAT that Docker or kube-proxy has applied.
///
/// Its sets are declared by `typeof`. One that nft 1.1.2 or later declares by `type` crashes every
/// older nft on the host, such as kube-proxy's.
pub fn host(names: &Names, settings: &config::Network) -> String {
    let egressd_uid = settings.egressd_uid;
    let resolvers =
        list(settings.upstream_dns.iter().map(SocketAddr::port).chain([DNS_PORT]).collect::<BTreeSet<_>>());
    let on_the_node =
        settings.node_ports.iter().copied().chain(settings.upstream_proxy.iter().map(|proxy| proxy.port));
    let on_the_node = match list(on_the_node.collect::<BTreeSet<_>>()).as_str() {
        "" => String::new(),
        ports => format!("meta l4proto tcp ct original proto-dst {{ {ports} }} fib daddr type local accept"),
    };
    let Names { transit_link: transit, target_link: target, table, .. } = names;
    let (fresh, protected) = (delete_table("inet", table), fill_ranges(table, "protected", &PROTECTED));
    let sets = for_both("set protected_$ip { typeof $ip daddr; flags interval; }");
    let unless_protected = for_both("$ip daddr @protected_$ip goto refuse");
    // A route may be narrower than the uplink, as through a VPN, and ICMP often gets lost.
    let clamp = "tcp flags & syn == syn tcp option maxseg size set rt mtu";
    format!(
        r#"{fresh}
table inet {table} {{
  {sets}
  set opened_links {{ typeof iif; }}
  set opened_families {{ typeof meta nfproto; }}
  set bridged {{ typeof iif . oif; }}
  {REFUSE}
  chain input {{
    type filter hook input priority -10;
    {NEIGHBOUR_DISCOVERY} accept
    iifname {{ "{transit}", "{target}" }} ct state new,untracked goto refuse
  }}
  chain outward {{
    {unless_protected}
    ct state invalid drop
    {clamp}
    accept
  }}
  chain replies_only {{
    ct status dnat accept
    iif . oif @bridged accept
    iifname "{LINK_PREFIX}*" ip6 saddr {TWINS} accept comment "another agent's sandboxes"
    drop
  }}
  chain forward {{
    type filter hook forward priority -10;
    iifname "{transit}" goto outward
    oifname "{transit}" {clamp}
    ct state established,related accept
    iifname "{target}" drop
    oifname {{ "{transit}", "{target}" }} drop
    meta nfproto ipv4 iif @opened_links goto replies_only
    meta nfproto @opened_families goto replies_only
  }}
  chain egressd {{
    {on_the_node}
    {unless_protected}
    fib daddr type local goto refuse
  }}
  chain output {{
    type filter hook output priority -10;
    meta skuid {egressd_uid} meta l4proto tcp ct state new ct original proto-dst != {{ {resolvers} }} goto egressd
  }}
  chain hide {{
    type nat hook postrouting priority 100;
    iifname "{transit}" masquerade
  }}
}}
{protected}"#
    )
}
