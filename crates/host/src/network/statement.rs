//! What the rules of a sandbox's chain are made of, in nft's words and in the kernel's expressions. Pure.
//!
//! A load of all rules is one script for nft. A single sandbox's go by netlink, which takes a tenth of the time.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use model::policy::{PortRange, Protocol};
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::{
    NetfilterProtoFamily,
    nftables::{
        Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload,
        Register, Verdict, VerdictAttribute,
    },
};
use nix::libc;

use super::rules::{family, list};

/// Each value is loaded into this one, and used at once.
const REGISTER: Register = Register::Reg1;
/// The name that the kernel numbers for a set that belongs to one rule.
pub const ANONYMOUS: &str = "__set%d";

#[derive(Debug, Clone)]
pub enum Statement {
    MarkConnection(u32),
    To(IpNet),
    NotTo(IpAddr),
    /// The gateway's set with this name, for the family of this address.
    ToSet(&'static str, IpAddr),
    /// As [`PortRange::join`] leaves them, and at least one.
    ToPorts(Protocol, Vec<PortRange>),
    /// More than this many packets a second have come this far.
    RateOver(u32),
    /// More than this many of the open connections have.
    CountOver(u32),
    Goto(&'static str),
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MarkConnection(mark) => write!(f, "ct mark set {mark}"),
            Self::To(net) => write!(f, "{} daddr {net}", family(net.addr())),
            Self::NotTo(address) => write!(f, "{} daddr != {address}", family(*address)),
            Self::ToSet(set, like) => write!(f, "{0} daddr @{set}_{0}", family(*like)),
            Self::ToPorts(protocol, ports) => write!(f, "{protocol} dport {{ {} }}", list(ports)),
            Self::RateOver(rate) => write!(f, "limit rate over {rate}/second burst {rate} packets"),
            Self::CountOver(count) => write!(f, "ct count over {count}"),
            Self::Goto(chain) => write!(f, "goto {chain}"),
        }
    }
}

impl Statement {
    /// `make_set` is to make an anonymous set of ports, and to return its id in the batch.
    pub fn compile(&self, make_set: impl FnOnce(&[PortRange]) -> u32) -> Vec<Expressions> {
        // The attributes that the crate has no names for are numbered as in <linux/netfilter/nf_tables.h>.
        const INVERTED: u32 = 1;
        let word = |value: u32| value.to_be_bytes().to_vec();
        let long = |value: u64| value.to_be_bytes().to_vec();
        match self {
            Self::MarkConnection(mark) => {
                let (key, source) = (word(libc::NFT_CT_MARK.cast_unsigned()), word(REGISTER.into()));
                vec![
                    set(REGISTER, DataAttribute::Value(mark.to_ne_bytes().into())),
                    other("ct", [(2, key), (4, source)]),
                ]
            }
            Self::To(net) => {
                let mask =
                    (net.prefix_len() < net.max_prefix_len()).then(|| keep_only(octets(net.netmask())));
                let test = compare(Operator::Equal, octets(net.network()));
                destination(net.addr()).into_iter().chain(mask).chain([test]).collect()
            }
            Self::NotTo(address) => {
                [destination(*address), vec![compare(Operator::NotEqual, octets(*address))]].concat()
            }
            Self::ToSet(set, like) => {
                [destination(*like), vec![look_up(format!("{set}_{}", family(*like)), None)]].concat()
            }
            Self::ToPorts(protocol, ports) => {
                let port = |operator, port: u16| compare(operator, port.to_be_bytes().into());
                let test = match ports[..] {
                    [PortRange { start, end }] if start == end => vec![port(Operator::Equal, start)],
                    [PortRange { start, end }] => {
                        vec![port(Operator::GreatherThanEqual, start), port(Operator::LessThanEqual, end)]
                    }
                    _ => vec![look_up(ANONYMOUS.into(), Some(make_set(ports)))],
                };
                [destination_port(*protocol), test].concat()
            }
            Self::RateOver(rate) => {
                vec![other(
                    "limit",
                    [(1, long((*rate).into())), (2, long(1)), (3, word(*rate)), (5, word(INVERTED))],
                )]
            }
            Self::CountOver(count) => vec![other("connlimit", [(1, word(*count)), (2, word(INVERTED))])],
            Self::Goto(chain) => vec![set(Register::Verdict, verdict(Verdict::Goto, chain))],
        }
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn verdict(code: Verdict, chain: &str) -> DataAttribute {
    DataAttribute::Verdict(vec![VerdictAttribute::Code(code), VerdictAttribute::Chain(chain.into())])
}

fn other<const N: usize>(name: &str, attributes: [(u16, Vec<u8>); N]) -> Expressions {
    let attributes = attributes.map(|(kind, value)| DefaultNla::new(kind, value)).into();
    Expressions::Other { expression_type: name.into(), attributes }
}

fn set(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)])
}

fn compare(operator: Operator, value: Vec<u8>) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(REGISTER),
        Cmp::Op(operator),
        Cmp::Data(DataAttribute::Value(value)),
    ])
}

fn keep_only(mask: Vec<u8>) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(REGISTER),
        Bitwise::DestinationRegister(REGISTER),
        Bitwise::Length(mask.len().try_into().unwrap_or(0)),
        Bitwise::Xor(DataAttribute::Value(vec![0; mask.len()])),
        Bitwise::Mask(DataAttribute::Value(mask)),
    ])
}

fn look_up(set: String, id: Option<u32>) -> Expressions {
    let attributes = [Lookup::SourceRegister(REGISTER), Lookup::Set(set)];
    Expressions::Lookup(attributes.into_iter().chain(id.map(Lookup::SetId)).collect())
}

/// Loads a field of a header, once `key` has shown that the packet has such a header.
fn field(key: MetaKey, kind: u8, header: i32, offset: u32, length: u32) -> Vec<Expressions> {
    let place = [Payload::Base(header.cast_unsigned()), Payload::Offset(offset), Payload::Len(length)];
    vec![
        Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(REGISTER)]),
        compare(Operator::Equal, vec![kind]),
        Expressions::Payload([Payload::DestinationRegister(REGISTER)].into_iter().chain(place).collect()),
    ]
}

fn destination(like: IpAddr) -> Vec<Expressions> {
    let (family, offset, length) = if like.is_ipv4() {
        (NetfilterProtoFamily::IPv4, 16, 4)
    } else {
        (NetfilterProtoFamily::IPv6, 24, 16)
    };
    field(MetaKey::Nfproto, family.into(), libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
}

fn destination_port(protocol: Protocol) -> Vec<Expressions> {
    let number = if protocol == Protocol::Tcp { 6 } else { 17 };
    field(MetaKey::L4Proto, number, libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
}
