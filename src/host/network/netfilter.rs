//! Netfilter's own netlink: the log of the gateway's verdicts, and its table of connections.

use std::{os::fd::OwnedFd, time::Duration};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage},
    nflog::{ConfigCmd, ConfigMode, ConfigNla, config_request},
};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};

use super::rules::LOG_GROUP;

/// Enough for the headers up to the ports.
const LOGGED_BYTES: u32 = 128;
const LOG_QUEUE_BYTES: usize = 4 << 20;

/// Sends one request from the calling thread's namespace, and returns the socket.
fn request(mut message: NetlinkMessage<NetfilterMessage>) -> Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::NETFILTER),
    )?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(Duration::from_secs(10)))?;
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    rustix::net::send(&socket, &bytes, SendFlags::empty())?;
    bytes.resize(8192, 0);
    // A logged packet may get in before the answer.
    for _ in 0..1000 {
        let (length, _) = rustix::net::recv(&socket, &mut bytes[..], RecvFlags::empty())?;
        if let NetlinkPayload::Error(answer) =
            NetlinkMessage::<NetfilterMessage>::deserialize(&bytes[..length])?.payload
        {
            return if answer.code.is_none() { Ok(socket) } else { Err(answer.to_io().into()) };
        }
    }
    bail!("netfilter did not answer")
}

/// A socket that receives each packet that the rules log. Opening it needs root; reading does not.
pub fn packet_log() -> Result<OwnedFd> {
    let settings =
        vec![ConfigCmd::Bind.into(), ConfigMode::new_packet(LOGGED_BYTES).into(), ConfigNla::QThresh(1)];
    let socket = request(config_request(NetfilterProtoFamily::Unspec, LOG_GROUP, settings))
        .context("cannot open netfilter's packet log")?;
    sockopt::set_socket_recv_buffer_size_force(&socket, LOG_QUEUE_BYTES).ok();
    Ok(socket)
}

/// Drops the tracked connections that have this mark.
pub fn forget_connections(mark: u32) -> Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let delete = ConntrackMessage::Delete(vec![ConntrackAttribute::CtaMark(mark)]);
    request(NetfilterMessage::new(header, delete).into())
        .map(drop)
        .context("cannot clear tracked connections")
}
