//! Controlled DNS. Every packet that a sandbox sends to port 53, at any address, comes here.

use std::{
    fmt::Write,
    io,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RData, Record, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{TEST_ZONE, gate::Gate, upstream};
use crate::{
    host::{lock, network::plan::DNS_PORT},
    policy::{Lookup, Policy},
};

/// A question with all the options that clients send is a few hundred bytes.
pub const MAX_QUERY_BYTES: usize = 2048;
/// The size that is not fragmented on any ordinary path.
const MAX_UDP_BYTES: u16 = 1232;
const TCP_IDLE_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub(super) async fn serve_tcp(gate: Gate, mut stream: TcpStream) -> io::Result<()> {
    loop {
        let query = timeout(TCP_IDLE_TIME, read_framed(&mut stream, MAX_QUERY_BYTES)).await??;
        let reply = match gate.tenant.admit_query() {
            Some(_permit) => answer(&gate, &query, Transport::Tcp).await,
            None => too_many(&query),
        };
        let reply = framed(&reply.ok_or(io::ErrorKind::InvalidData)?);
        timeout(TCP_IDLE_TIME, stream.write_all(&reply)).await??;
    }
}

/// The reply to one query; `None` if it is not a query at all.
pub(super) async fn answer(gate: &Gate, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let query = parse_query(query)?;
    let reply = match &query.queries[..] {
        _ if query.metadata.op_code != OpCode::Query => reply_to(&query, ResponseCode::NotImp),
        [question] if question.query_class == DNSClass::IN => {
            let (code, answers, authorities) = resolve(gate, &question.name, question.query_type).await;
            let mut reply = reply_to(&query, code);
            (reply.answers, reply.authorities) = (answers, authorities);
            reply
        }
        [_] => reply_to(&query, ResponseCode::NotImp),
        _ => reply_to(&query, ResponseCode::FormErr),
    };
    let bytes = reply.to_vec().ok()?;
    if transport == Transport::Udp && bytes.len() > query.max_payload().min(MAX_UDP_BYTES).into() {
        return reply.truncate().to_vec().ok();
    }
    Some(bytes)
}

/// The reply to a query that is over the sandbox's allowance.
pub(super) fn too_many(query: &[u8]) -> Option<Vec<u8>> {
    reply_to(&parse_query(query)?, ResponseCode::Refused).to_vec().ok()
}

/// Applies the policy, asks upstream if it allows that, and remembers the addresses given.
/// Returns the code, the answers and the authority records.
pub(super) async fn resolve(
    gate: &Gate,
    name: &Name,
    kind: RecordType,
) -> (ResponseCode, Vec<Record>, Vec<Record>) {
    let empty = |code| (code, Vec::new(), Vec::new());
    let (port, text) = (&gate.tenant.port, plain(name));
    let strict = matches!(port.policy, Policy::Strict { .. });
    match (port.policy.lookup(&text), kind) {
        (Lookup::NoSuchName, _) => return empty(ResponseCode::NXDomain),
        (Lookup::Refuse, _) | (_, RecordType::AXFR | RecordType::IXFR) => {
            return empty(ResponseCode::Refused);
        }
        // These offer HTTP/3 and encrypted hellos, and neither can be inspected.
        (_, RecordType::HTTPS | RecordType::SVCB) if strict => return empty(ResponseCode::NoError),
        (Lookup::Resolve, _) => {}
    }

    let target = [(gate.settings.target, DNS_PORT).into()];
    let in_test_zone =
        port.sees_target && text.strip_suffix(TEST_ZONE).is_some_and(|rest| rest.ends_with('.'));
    let servers = if in_test_zone { &target[..] } else { &gate.settings.upstream_dns };
    let Some(reply) = upstream::ask(servers, name, kind).await else { return empty(ResponseCode::ServFail) };

    let chain = alias_chain(name, &reply.answers);
    if chain.iter().any(|alias| port.policy.lookup(&plain(alias)) == Lookup::Refuse) {
        return empty(ResponseCode::Refused);
    }
    if strict {
        // Granted to the name that was asked for; the aliases on the way are not thereby allowed.
        let mut grants = lock(&gate.tenant.grants);
        for record in reply.answers.iter().filter(|record| chain.contains(&&record.name)) {
            if let Some(address) = record.data.ip_addr() {
                grants.add(&text, address, Duration::from_secs(record.ttl.into()), Instant::now());
            }
        }
    }
    (reply.metadata.response_code, reply.answers, reply.authorities)
}

/// `name`, and each name that it is an alias of in turn.
fn alias_chain<'a>(name: &'a Name, answers: &'a [Record]) -> Vec<&'a Name> {
    let next = |alias: &&'a Name| {
        answers.iter().find_map(|record| match &record.data {
            RData::CNAME(target) if record.name == **alias => Some(&target.0),
            _ => None,
        })
    };
    // A loop in the chain ends at the bound.
    std::iter::successors(Some(name), next).take(answers.len().min(64) + 1).collect()
}

/// A name as policies match it. Unusual bytes are escaped, so that a dot inside a label cannot
/// pass for a boundary between two.
pub fn plain(name: &Name) -> String {
    let mut text = String::new();
    for label in name.iter() {
        if !text.is_empty() {
            text.push('.');
        }
        for byte in label.iter().map(u8::to_ascii_lowercase) {
            if byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_' {
                text.push(byte.into());
            } else {
                write!(text, "\\{byte:03}").ok();
            }
        }
    }
    text
}

pub fn parse_query(bytes: &[u8]) -> Option<Message> {
    Message::from_vec(bytes).ok().filter(|message| message.metadata.message_type == MessageType::Query)
}

pub fn question(id: u16, query: Query) -> Message {
    let mut message = Message::new(id, MessageType::Query, OpCode::Query);
    message.metadata.recursion_desired = true;
    message.add_query(query);
    message
}

pub fn reply_to(query: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::error_msg(query.metadata.id, query.metadata.op_code, code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.queries.extend(query.queries.first().cloned());
    reply.edns = query.edns.as_ref().map(|_| edns());
    reply
}

pub(super) fn edns() -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_UDP_BYTES);
    edns
}

/// A message as TCP carries it.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap_or(u16::MAX).to_be_bytes(), message].concat()
}

pub(super) async fn read_framed(stream: &mut TcpStream, max_bytes: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > max_bytes {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await.map(|_| message)
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::rdata::CNAME;

    use super::*;

    #[test]
    fn a_dot_inside_a_label_is_no_boundary() {
        let name = Name::from_labels([&b"X.API"[..], b"test"]).unwrap();
        assert_eq!(plain(&name), "x\\046api.test");
    }

    #[test]
    fn an_alias_loop_ends() {
        let [a, b] = ["a.test.", "b.test."].map(|name| Name::from_ascii(name).unwrap());
        let alias =
            |from: &Name, to: &Name| Record::from_rdata(from.clone(), 1, RData::CNAME(CNAME(to.clone())));
        assert_eq!(alias_chain(&a, &[alias(&b, &a), alias(&a, &b)]), [&a, &b, &a]);
    }
}
