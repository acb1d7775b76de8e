//! The packets that the gateway's rules have logged: the first of each connection. Pure.

use std::net::IpAddr;

use etherparse::{IpNumber, LaxIpSlice};
use host::network::rules::{ALLOWED, CROWDED, HASTY};
use model::policy::{Denial, Grant, Judge, Protocol, Route, Verdict};
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterMessage, NetfilterMessageInner,
    nflog::{PacketNla, ULogMessage},
};

use crate::log::Attempt;

#[derive(Debug)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    protocol: IpNumber,
    service: Option<(Protocol, u16)>,
    /// What the gateway did with it.
    prefix: String,
}

/// The packets in one netlink datagram.
pub fn read(mut datagram: &[u8]) -> Vec<Packet> {
    let mut packets = Vec::new();
    while let Ok(message) = NetlinkMessage::<NetfilterMessage>::deserialize(datagram) {
        datagram =
            datagram.get((message.header.length as usize).next_multiple_of(4).max(4)..).unwrap_or_default();
        let NetlinkPayload::InnerMessage(message) = message.payload else { continue };
        let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else { continue };
        let (mut prefix, mut bytes) = (String::new(), Vec::new());
        for attribute in attributes {
            match attribute {
                PacketNla::Prefix(text) => prefix = text.to_string_lossy().into_owned(),
                PacketNla::Payload(payload) => bytes = payload,
                _ => {}
            }
        }
        packets.extend(Packet::parse(&bytes, prefix));
    }
    packets
}

impl Packet {
    /// `bytes` is the start of an IP packet, as the sandbox wrote it.
    pub fn parse(bytes: &[u8], prefix: String) -> Option<Self> {
        let (packet, _) = LaxIpSlice::from_slice(bytes).ok()?;
        let (payload, protocol) = (packet.payload().payload, packet.payload_ip_number());
        let port = payload.first_chunk().map(|[_, _, high, low]| u16::from_be_bytes([*high, *low]));
        let service = match protocol {
            IpNumber::TCP => port.map(|port| (Protocol::Tcp, port)),
            IpNumber::UDP => port.map(|port| (Protocol::Udp, port)),
            _ => None,
        };
        Some(Self {
            source: packet.source_addr(),
            destination: packet.destination_addr(),
            protocol,
            service,
            prefix,
        })
    }

    pub fn attempt(&self, name: Option<String>) -> Attempt {
        let protocol = match (self.service, self.protocol) {
            (Some((protocol, _)), _) => protocol.to_string(),
            (_, IpNumber::ICMP | IpNumber::IPV6_ICMP) => "icmp".into(),
            (_, IpNumber(number)) => format!("ip-{number}"),
        };
        let port = self.service.map(|(_, port)| port);
        Attempt { protocol, name, address: Some(self.destination), port, request: None }
    }

    /// Whether it passed is the kernel's word. The policy only supplies the rule or the reason.
    pub fn verdict(&self, judge: Judge<'_>) -> Verdict {
        match (self.prefix.as_str(), judge.packet(self.destination, self.service)) {
            (ALLOWED, Route::Decided(Ok(grant))) => Ok(grant),
            (ALLOWED, _) => Ok(Grant::ByDefault),
            (CROWDED, _) => Err(Denial::TooManyConnections),
            (HASTY, _) => Err(Denial::TooManyNewConnections),
            (_, Route::Decided(Err(denial))) => Err(denial),
            _ => Err(Denial::NoRule),
        }
    }
}
