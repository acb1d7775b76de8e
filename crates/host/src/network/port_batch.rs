//! The netlink batches that add and remove one sandbox's rules. Pure.

use std::net::Ipv4Addr;

use model::{
    config,
    network::{Attachment, mac_for},
    policy::PortRange,
};
use netlink_packet_netfilter::{
    NetfilterProtoFamily::{self, Bridge, Inet},
    nftables::{
        ChainAttribute, ChainMessage, DataAttribute, ListAttribute, NfTablesMessage, RuleAttribute,
        RuleMessage, SetAttribute, SetElementAttribute, SetElementFlags, SetElementList, SetElementMessage,
        SetFlags, SetMessage, Verdict,
    },
};

use super::{
    batch::Batch,
    port_rules,
    rules::family,
    statement::{self, ANONYMOUS, octets},
};

const TABLE: &str = "holdfast";
/// nft's number for the type of a port, by which it lists a set.
const INET_SERVICE: u32 = 13;

type Element = Vec<SetElementAttribute>;

fn key(bytes: impl Into<Vec<u8>>) -> SetElementAttribute {
    SetElementAttribute::Key(DataAttribute::Value(bytes.into()))
}

fn elements(set: &str, id: Option<u32>, elements: impl IntoIterator<Item = Element>) -> SetElementMessage {
    let elements = SetElementList::Elements(elements.into_iter().map(ListAttribute::Element).collect());
    let attributes = [SetElementList::Table(TABLE.into()), SetElementList::Set(set.into()), elements];
    SetElementMessage { attributes: attributes.into_iter().chain(id.map(SetElementList::SetId)).collect() }
}

fn chain(name: &str) -> ChainMessage {
    ChainMessage { attributes: vec![ChainAttribute::Table(TABLE.into()), ChainAttribute::Name(name.into())] }
}

/// With no `content`, it stands for all of the chain's rules.
fn rule(chain: &str, content: Option<RuleAttribute>) -> RuleMessage {
    let place = [RuleAttribute::Table(TABLE.into()), RuleAttribute::Chain(chain.into())];
    RuleMessage { attributes: place.into_iter().chain(content).collect() }
}

/// The elements that connect a port to its chain, each with its table's family and its set.
fn connections(port: &Attachment) -> Vec<(NetfilterProtoFamily, String, Element)> {
    let mut link = port.name().into_bytes();
    link.resize(nix::libc::IFNAMSIZ, 0);
    // Each part of a key is padded to four bytes.
    link.extend(mac_for(port.address).into_iter().chain([0; 2]));
    let goto = SetElementAttribute::Data(statement::verdict(Verdict::Goto, &port.name()));
    let of = |address| {
        let (ip, address) = (family(address), octets(address));
        [
            (Inet, format!("policies_{ip}"), vec![key(&address[..]), goto.clone()]),
            (Inet, format!("flows_{ip}"), vec![key([&address[..], &port.serial.to_ne_bytes()].concat())]),
            (Bridge, format!("ports_{ip}"), vec![key([&link[..], &address].concat())]),
        ]
    };
    port.addresses().flat_map(of).collect()
}

/// The kernel keeps where each range begins and the first port after it. No range has port 0.
fn add_ports(batch: &mut Batch, id: u32, ranges: &[PortRange]) {
    let attributes = vec![
        SetAttribute::Table(TABLE.into()),
        SetAttribute::Name(ANONYMOUS.into()),
        SetAttribute::Flags(SetFlags::Anonymous | SetFlags::Constant | SetFlags::Interval),
        SetAttribute::KeyType(INET_SERVICE),
        SetAttribute::KeyLen(2),
        SetAttribute::Id(id),
    ];
    batch.add(Inet, NfTablesMessage::NewSet(SetMessage { attributes }));
    let gap =
        |port: u16| vec![key(port.to_be_bytes()), SetElementAttribute::Flags(SetElementFlags::IntervalEnd)];
    let edges = |range: &PortRange| {
        [vec![key(range.start.to_be_bytes())]].into_iter().chain(range.end.checked_add(1).map(gap))
    };
    let edges = [gap(0)].into_iter().chain(ranges.iter().flat_map(edges));
    batch.add(Inet, NfTablesMessage::NewSetElement(elements(ANONYMOUS, Some(id), edges)));
}

/// What [`port_rules::add`] is for a port whose policy has never changed.
pub fn add(port: &Attachment, target: Ipv4Addr, settings: &config::Network) -> Batch {
    let (mut batch, name, mut sets) = (Batch::new(), port.name(), 0);
    batch.add(Inet, NfTablesMessage::NewChain(chain(&name)));
    batch.delete(Inet, NfTablesMessage::DeleteRule(rule(&name, None)));
    for statements in port_rules::for_new_connections(port, target, settings) {
        let mut make_set = |ranges: &[PortRange]| {
            sets += 1;
            add_ports(&mut batch, sets, ranges);
            sets
        };
        let expressions =
            statements.iter().flat_map(|one| one.compile(&mut make_set)).map(Into::into).collect();
        batch.add(Inet, NfTablesMessage::NewRule(rule(&name, Some(RuleAttribute::Expressions(expressions)))));
    }
    for (family, set, element) in connections(port) {
        batch.add(family, NfTablesMessage::NewSetElement(elements(&set, None, [element])));
    }
    batch
}

/// Fails if any part of the port is gone.
pub fn remove(port: &Attachment) -> Batch {
    let (mut batch, is_revised) = (Batch::new(), port.revision > 0);
    let revised = is_revised.then(|| (Inet, "revised".into(), vec![key(port.serial.to_ne_bytes())]));
    for (family, set, mut element) in connections(port).into_iter().chain(revised) {
        // Its key alone names it.
        element.truncate(1);
        batch.delete(family, NfTablesMessage::DeleteSetElement(elements(&set, None, [element])));
    }
    for name in [port.name()].into_iter().chain(is_revised.then(|| port_rules::second_chain(port))) {
        batch.delete(Inet, NfTablesMessage::DeleteRule(rule(&name, None)));
        batch.delete(Inet, NfTablesMessage::DeleteChain(chain(&name)));
    }
    batch
}
