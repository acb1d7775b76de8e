//! Asking the real resolvers.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use hickory_proto::{
    op::{Message, MessageType, Query, ResponseCode},
    rr::{Name, RecordType},
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::dns;
use crate::host::facts;

/// Short enough that two dead servers still leave time within a client's usual five seconds.
const SERVER_TIME: Duration = Duration::from_secs(2);

/// Tries each server in turn. The query is built afresh, so only the name and the type come
/// from the sandbox.
pub async fn ask(servers: &[SocketAddr], name: &Name, kind: RecordType) -> Option<Message> {
    let mut query =
        dns::question(u16::from_ne_bytes(facts::random()), Query::query(name.to_lowercase(), kind));
    query.set_edns(dns::edns());
    for server in servers {
        if let Ok(Ok(reply)) = timeout(SERVER_TIME, exchange(*server, &query)).await
            && matches!(reply.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain)
        {
            return Some(reply);
        }
    }
    None
}

async fn exchange(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let answers_it = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|reply| {
            reply.metadata.id == query.metadata.id
                && reply.metadata.message_type == MessageType::Response
                && reply.queries == query.queries
        })
    };
    // A socket for each query gives each a random port, which is what makes forgery hard.
    let any: std::net::IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut buffer = vec![0; 4096];
    loop {
        let length = socket.recv(&mut buffer).await?;
        match answers_it(&buffer[..length]) {
            Some(reply) if reply.metadata.truncation => break,
            Some(reply) => return Ok(reply),
            None => {}
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&dns::framed(&bytes)).await?;
    answers_it(&dns::read_framed(&mut stream, usize::MAX).await?)
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}
