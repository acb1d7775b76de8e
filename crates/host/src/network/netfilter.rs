//! Netfilter's own netlink: the log of the gateway's verdicts, its connections, and its count of commits.

use std::{io, os::fd::OwnedFd, time::Duration};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage},
    nflog::{ConfigCmd, ConfigMode, ConfigNla, config_request},
    nftables::{GenAttribute, GenMessage, NfTablesMessage},
};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};

use super::rules::LOG_GROUP;

/// Enough for the headers up to the ports.
const LOGGED_BYTES: u32 = 128;
const LOG_QUEUE_BYTES: usize = 4 << 20;
/// More than the kernel puts in one datagram.
pub(super) const DATAGRAM_BYTES: usize = 64 << 10;

/// A socket in the calling thread's namespace.
pub fn open() -> Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::NETFILTER),
    )?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(Duration::from_secs(10)))?;
    Ok(socket)
}

/// As a request, with these further flags.
pub(super) fn encode(message: impl Into<NetlinkMessage<NetfilterMessage>>, flags: u16) -> Vec<u8> {
    let mut message = message.into();
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// What the payload of an acknowledgement says, or that of a dump's end.
pub(super) fn outcome(payload: &[u8]) -> io::Result<()> {
    match payload.first_chunk().copied().map(i32::from_ne_bytes) {
        Some(0) => Ok(()),
        Some(code) => Err(io::Error::from_raw_os_error(-code)),
        None => Err(io::Error::other("netfilter's answer is cut short")),
    }
}

/// Returns the last message that came before the acknowledgement, if any did.
fn request(
    socket: &OwnedFd,
    message: NetlinkMessage<NetfilterMessage>,
) -> Result<Option<NetfilterMessageInner>> {
    let (mut bytes, mut last) = (encode(message, NLM_F_ACK), None);
    rustix::net::send(socket, &bytes, SendFlags::empty())?;
    bytes.resize(8192, 0);
    // Logged packets may get in before the answer.
    for _ in 0..1000 {
        let (length, _) = rustix::net::recv(socket, &mut bytes[..], RecvFlags::empty())?;
        match NetlinkMessage::<NetfilterMessage>::deserialize(&bytes[..length])?.payload {
            NetlinkPayload::Error(answer) if answer.code.is_none() => return Ok(last),
            NetlinkPayload::Error(answer) => return Err(answer.to_io().into()),
            NetlinkPayload::InnerMessage(message) => last = Some(message.inner),
            _ => {}
        }
    }
    bail!("netfilter did not answer")
}

/// Goes up by one with each commit to the ruleset of the socket's namespace.
pub fn generation(socket: &OwnedFd) -> Result<u32> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let ask = NetfilterMessage::new(header, NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }));
    let Some(NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(answer))) = request(socket, ask.into())?
    else {
        bail!("nftables did not give its generation");
    };
    let id = answer
        .attributes
        .into_iter()
        .find_map(|attribute| if let GenAttribute::Id(id) = attribute { Some(id) } else { None });
    id.context("nftables did not give its generation")
}

/// A socket that receives each packet that the rules log. Opening it needs root; reading does not.
pub fn packet_log() -> Result<OwnedFd> {
    let settings =
        vec![ConfigCmd::Bind.into(), ConfigMode::new_packet(LOGGED_BYTES).into(), ConfigNla::QThresh(1)];
    let socket = open()?;
    request(&socket, config_request(NetfilterProtoFamily::Unspec, LOG_GROUP, settings))
        .context("cannot open netfilter's packet log")?;
    sockopt::set_socket_recv_buffer_size_force(&socket, LOG_QUEUE_BYTES).ok();
    Ok(socket)
}

/// Drops the tracked connections that have this mark.
pub fn forget_connections(socket: &OwnedFd, mark: u32) -> Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let delete = ConntrackMessage::Delete(vec![ConntrackAttribute::CtaMark(mark)]);
    request(socket, NetfilterMessage::new(header, delete).into())
        .map(drop)
        .context("cannot clear tracked connections")
}
