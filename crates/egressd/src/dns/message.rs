//! Reading and writing DNS messages. Pure.

use std::{fmt::Write, net::IpAddr, time::Duration};

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RData, Record, RecordType, rdata::opt::EdnsOption},
    serialize::binary::{BinEncodable, BinEncoder},
};
use model::policy::Denial;

/// The size that is not fragmented on any ordinary path.
const MAX_UDP_BYTES: u16 = 1232;
const MAX_ALIASES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

/// All of a query that goes upstream. Its id, options, extra records and the case of its name stay here.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Question {
    pub name: Name,
    pub kind: RecordType,
    wants_signatures: bool,
    checking_disabled: bool,
}

impl Question {
    pub fn new(name: &Name, kind: RecordType) -> Self {
        Self { name: name.to_lowercase(), kind, wants_signatures: false, checking_disabled: false }
    }

    pub fn of(query: &Message) -> Result<Self, ResponseCode> {
        match &query.queries[..] {
            _ if query.metadata.op_code != OpCode::Query => Err(ResponseCode::NotImp),
            _ if query.version() > 0 => Err(ResponseCode::BADVERS),
            [question] if question.query_class == DNSClass::IN => Ok(Self {
                wants_signatures: wants_signatures(query),
                checking_disabled: query.metadata.checking_disabled,
                ..Self::new(&question.name, question.query_type)
            }),
            [_] => Err(ResponseCode::NotImp),
            _ => Err(ResponseCode::FormErr),
        }
    }

    pub fn query(&self, id: u16) -> Message {
        let mut query = question(id, Query::query(self.name.clone(), self.kind));
        query.metadata.checking_disabled = self.checking_disabled;
        query.set_edns(edns(self.wants_signatures));
        query
    }
}

fn wants_signatures(query: &Message) -> bool {
    query.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok)
}

fn edns(wants_signatures: bool) -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_UDP_BYTES).set_dnssec_ok(wants_signatures);
    edns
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
    reply.metadata.checking_disabled = query.metadata.checking_disabled;
    reply.metadata.recursion_available = true;
    reply.queries.extend(query.queries.first().cloned());
    reply.edns = query.edns.as_ref().map(|_| edns(wants_signatures(query)));
    reply
}

/// For bytes that have a query's header and nothing else that can be read.
pub fn format_error(bytes: &[u8]) -> Option<Vec<u8>> {
    let [high, low, flags, ..] = *bytes.first_chunk::<12>()?;
    let reply = Message::error_msg(u16::from_be_bytes([high, low]), OpCode::Query, ResponseCode::FormErr);
    (flags & 0x80 == 0).then(|| reply.to_vec().ok())?
}

/// With the reason as an extended error (RFC 8914), which `dig` shows.
pub fn refusal(query: &Message, denial: &Denial) -> Message {
    const EXTENDED_ERROR: u16 = 15;
    const BLOCKED: [u8; 2] = [0, 15];
    // Unlike REFUSED, NXDOMAIN lets every resolver go on through its search list.
    let code = if matches!(denial, Denial::NameNotAllowed | Denial::NodeAddress) {
        ResponseCode::NXDomain
    } else {
        ResponseCode::Refused
    };
    let mut reply = reply_to(query, code);
    if let Some(edns) = &mut reply.edns {
        let reason = base::text::clip(&format!("holdfast: {denial}"), 160);
        edns.options_mut()
            .insert(EdnsOption::Unknown(EXTENDED_ERROR, [&BLOCKED, reason.as_bytes()].concat()));
    }
    reply
}

/// What does not fit is left out and flagged. The rest stays, for resolvers that never retry over TCP.
pub fn encode(reply: &Message, query: &Message, transport: Transport) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_max_size(if transport == Transport::Udp {
        query.max_payload().min(MAX_UDP_BYTES)
    } else {
        u16::MAX
    });
    reply.emit(&mut encoder).ok()?;
    // A record that did not fit may have left its first bytes.
    encoder.trim();
    Some(bytes)
}

/// A message as TCP carries it.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap_or(u16::MAX).to_be_bytes(), message].concat()
}

fn target(record: &Record) -> Option<&Name> {
    if let RData::CNAME(target) = &record.data { Some(&target.0) } else { None }
}

/// Every name that an alias among `answers` leads to.
pub fn aliases(answers: &[Record]) -> impl Iterator<Item = &Name> {
    answers.iter().filter_map(target)
}

/// The addresses of `name`, through any aliases, with their TTLs.
pub fn addresses<'a>(name: &'a Name, answers: &'a [Record]) -> impl Iterator<Item = (IpAddr, Duration)> {
    let links: Vec<(&Name, &Name)> =
        answers.iter().filter_map(|record| Some((&record.name, target(record)?))).take(MAX_ALIASES).collect();
    let next = |alias: &&'a Name| links.iter().find(|(from, _)| from == alias).map(|(_, to)| *to);
    // A loop in the chain ends at the bound.
    let last = std::iter::successors(Some(name), next).take(links.len() + 1).last().unwrap_or(name);
    let own = answers.iter().filter(move |record| record.name == *last);
    own.filter_map(|record| Some((record.data.ip_addr()?, Duration::from_secs(record.ttl.into()))))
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

#[cfg(test)]
mod tests {
    use hickory_proto::rr::rdata::CNAME;

    use super::*;

    #[test]
    fn an_unknown_version_of_edns_gets_badvers() {
        let mut query = Question::new(&Name::root(), RecordType::A).query(1);
        query.edns.as_mut().unwrap().set_version(1);
        let query = parse_query(&query.to_vec().unwrap()).unwrap();
        let reply = reply_to(&query, Question::of(&query).unwrap_err()).to_vec().unwrap();
        assert_eq!(u16::from(Message::from_vec(&reply).unwrap().metadata.response_code), 16);
    }

    #[test]
    fn a_dot_inside_a_label_is_no_boundary() {
        let name = Name::from_labels([&b"X.API"[..], b"test"]).unwrap();
        assert_eq!(plain(&name), "x\\046api.test");
    }

    #[test]
    fn only_the_end_of_the_chain_gives_addresses_and_a_loop_ends() {
        let [a, b, c] = ["a.test.", "b.test.", "c.test."].map(|name| Name::from_ascii(name).unwrap());
        let alias =
            |from: &Name, to: &Name| Record::from_rdata(from.clone(), 1, RData::CNAME(CNAME(to.clone())));
        let address = |of: &Name, last| {
            Record::from_rdata(of.clone(), 1, RData::A(std::net::Ipv4Addr::new(192, 0, 2, last).into()))
        };
        let found = |answers: &[Record]| {
            addresses(&a, answers).map(|(address, _)| address.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(found(&[address(&b, 1), address(&c, 2), alias(&a, &b)]), ["192.0.2.1"]);
        assert!(found(&[alias(&b, &a), alias(&a, &b), address(&c, 2)]).is_empty());
    }
}
