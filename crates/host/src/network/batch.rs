//! One commit to nftables, by netlink.

use std::{io, os::fd::OwnedFd};

use anyhow::Result;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NetlinkBuffer};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily, NetfilterSubsystem, nftables::NfTablesMessage,
    none::ControlMessage,
};
use rustix::net::{RecvFlags, SendFlags, sockopt};

use super::netfilter::{self, DATAGRAM_BYTES};

pub struct Batch(Vec<u8>);

fn bracket(which: ControlMessage) -> Vec<u8> {
    let subsystem = u8::from(NetfilterSubsystem::NfTables).into();
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
    netfilter::encode(NetfilterMessage::new(header, which), 0)
}

impl Batch {
    pub fn new() -> Self {
        Self(bracket(ControlMessage::BatchBegin))
    }

    /// What is there already is left as it is, and a rule goes to the end of its chain.
    pub fn add(&mut self, family: NetfilterProtoFamily, message: NfTablesMessage) {
        self.push(family, message, NLM_F_CREATE | NLM_F_APPEND);
    }

    pub fn delete(&mut self, family: NetfilterProtoFamily, message: NfTablesMessage) {
        self.push(family, message, 0);
    }

    fn push(&mut self, family: NetfilterProtoFamily, message: NfTablesMessage, flags: u16) {
        self.0.extend(netfilter::encode(
            NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message),
            flags,
        ));
    }

    /// All of it takes effect, or none.
    pub fn commit(mut self, socket: &OwnedFd) -> Result<()> {
        self.0.extend(bracket(ControlMessage::BatchEnd));
        if sockopt::socket_send_buffer_size(socket)? < 2 * self.0.len() {
            sockopt::set_socket_send_buffer_size_force(socket, self.0.len())?;
        }
        rustix::net::send(socket, &self.0, SendFlags::empty())?;
        // The kernel has answered by now, and only with failures. All are read, since the socket serves again.
        let (mut datagram, mut outcome) = (vec![0; DATAGRAM_BYTES], Ok(()));
        loop {
            let failure = match rustix::net::recv(socket, &mut datagram[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => refusal(&datagram[..length]),
                Err(rustix::io::Errno::AGAIN) => return Ok(outcome?),
                // There were more than it has room for.
                Err(errno @ rustix::io::Errno::NOBUFS) => errno.into(),
                Err(errno) => return Err(errno.into()),
            };
            outcome = outcome.and(Err(failure));
        }
    }
}

fn refusal(datagram: &[u8]) -> io::Error {
    let answer = NetlinkBuffer::new_checked(datagram).map_err(io::Error::other);
    answer
        .and_then(|answer| netfilter::outcome(answer.payload()))
        .err()
        .unwrap_or(io::ErrorKind::InvalidData.into())
}
