//! What must hold for any bytes from a sandbox. The targets in `fuzz/` call these, and so do the
//! property tests below.
#![allow(clippy::unwrap_used, reason = "a panic is how these fail")]

use base::document::Node;
use hickory_proto::op::{Message, ResponseCode};
use model::policy::{self, Denial, Judge, Policy, Site};

use crate::{
    dns::{Question, Transport, message},
    http::{
        chunks::Chunks,
        frames::{self, Frame, Requests},
        head::{self, Lines},
    },
    intake::Delimiter,
    log::{Entry, ring, suggest},
    packets::Packet,
    tls::hello,
};

/// Where the unit ends, having checked that this is the same at every split point, and byte by byte.
fn delimit<D: Delimiter>(new: impl Fn() -> D, bytes: &[u8]) -> Option<&[u8]> {
    let fed = |ends: &mut dyn Iterator<Item = usize>| {
        let mut unit = new();
        ends.map(|end| unit.end(&bytes[..end])).find(|end| *end != Ok(None)).unwrap_or(Ok(None))
    };
    let whole = new().end(bytes);
    assert_eq!(fed(&mut (0..=bytes.len())), whole);
    // The fuzzer has many inputs to try, so it gets a sample of the splits.
    let stride = if cfg!(fuzzing) { bytes.len() / 8 + 1 } else { 1 };
    (0..bytes.len())
        .step_by(stride)
        .for_each(|at| assert_eq!(fed(&mut [at, bytes.len()].into_iter()), whole));
    whole.ok()?.map(|end| &bytes[..end])
}

fn assert_is_plain(name: &str) {
    assert!(
        name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_.[:]\\".contains(&b)),
        "{name:?}"
    );
}

/// Where rustls finds a name too, it is the same.
pub fn tls_hello(bytes: &[u8]) -> Option<String> {
    let mut records = delimit(hello::Records::default, bytes)?;
    let name = hello::read(records).ok()?.name?;
    assert_is_plain(&name);
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut records).is_ok_and(|read| read > 0) {
        match acceptor.accept() {
            Ok(Some(accepted)) => {
                assert!(
                    accepted
                        .client_hello()
                        .server_name()
                        .is_none_or(|theirs| theirs.trim_end_matches('.') == name)
                );
                break;
            }
            Ok(None) => {}
            Err(_) => break,
        }
    }
    Some(name)
}

/// How many bytes pass when they come `step` at a time, and whether the body is then complete or bad.
pub fn follow_chunks(bytes: &[u8], step: usize) -> (u64, Option<bool>) {
    let (mut chunks, mut passed) = (Chunks::default(), 0_u64);
    while !chunks.is_complete() {
        let Some(rest) = bytes.get(passed.try_into().unwrap()..).filter(|rest| !rest.is_empty()) else {
            return (passed, None);
        };
        match chunks.scan(&rest[..step.min(rest.len())]) {
            Ok(length) => passed += length,
            Err(_) => return (passed, Some(false)),
        }
    }
    (passed, Some(true))
}

/// What is sent on reads as the same request.
pub fn http1(bytes: &[u8]) -> Option<String> {
    let whole = follow_chunks(bytes, usize::MAX);
    (1..16).for_each(|step| assert_eq!(follow_chunks(bytes, step), whole));
    delimit(Lines::default, bytes).map(|head| head::response(head, false));
    let mut sent = delimit(Lines::request, bytes)?.to_vec();
    let request = head::request(&mut sent)
        .inspect_err(|refusal| refusal.host.iter().for_each(|host| assert_is_plain(host)))
        .ok()?;
    assert_is_plain(&request.host);
    assert_eq!(Lines::request().end(&sent), Ok(Some(sent.len())));
    assert_eq!(head::request(&mut sent).as_ref(), Ok(&request));
    Some(request.host)
}

pub fn http2(mut bytes: &[u8]) -> Vec<String> {
    let (mut requests, mut hosts) = (Requests::default(), Vec::new());
    while let Some(unit) = delimit(frames::Unit::default, bytes) {
        bytes = &bytes[unit.len()..];
        if Frame::at(unit).unwrap().kind == frames::HEADERS {
            let Ok(host) = requests.host(unit) else { break };
            hosts.extend(host.inspect(|host| assert_is_plain(host)));
        }
    }
    hosts
}

/// The name that is judged is the name that goes upstream, and every reply fits and can be read.
pub fn dns(bytes: &[u8]) {
    let Some(query) = message::parse_query(bytes) else { return drop(message::format_error(bytes)) };
    let Ok(question) = Question::of(&query) else { return };
    let name = message::plain(&question.name);
    assert_is_plain(&name);
    let sent = Message::from_vec(&question.query(0).to_vec().unwrap()).unwrap();
    assert_eq!(message::plain(&sent.queries[0].name), name);
    message::addresses(&question.name, &query.answers).count();
    let refusal =
        message::encode(&message::refusal(&query, &Denial::NameNotAllowed), &query, Transport::Udp).unwrap();
    assert!(refusal.len() <= 512);
    assert_eq!(Message::from_vec(&refusal).unwrap().metadata.response_code, ResponseCode::NXDomain);
}

/// Whatever a packet or a log file holds, the suggestion is a valid policy with no wildcard.
pub fn log(bytes: &[u8]) {
    let judge = Judge { policy: &Policy::Unrestricted, site: &Site::default(), sees_target: false };
    let packet = Packet::parse(bytes, String::new())
        .map(|packet| Entry::new(0, packet.attempt(None), &packet.verdict(judge)));
    let mut file =
        std::fs::File::from(rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    for line in bytes.split(|byte| *byte == b'\n') {
        std::io::Write::write_all(&mut file, &[line, &[b' '; ring::SLOT_BYTES]].concat()[..ring::SLOT_BYTES])
            .unwrap();
    }
    let entries: Vec<Entry> = ring::read(&file, &mut 0).into_iter().chain(packet).collect();
    let text = suggest::policy_file(
        &Policy::Unrestricted,
        &entries,
        &suggest::Surroundings { site: judge.site, search_list: &[] },
    );
    if let Policy::Strict { domains, .. } = policy::file::read(&Node::parse("p", &text).unwrap()).unwrap() {
        domains.iter().for_each(|rule| assert_is_plain(&rule.to_string()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::{Index, select},
        test_runner::RngSeed,
    };

    use super::*;

    fn damaged(mut bytes: Vec<u8>, edits: &[(Index, u8)]) -> Vec<u8> {
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_hello_reads_the_same_at_every_split(padding in 0..1800_usize, record_bytes in 1..2000_usize, edits in vec(any::<(Index, u8)>(), 1..3)) {
            let bytes = hello::tests::hello(&[(21, vec![0; padding]), hello::tests::sni(&["API.test"])], record_bytes);
            assert_eq!(tls_hello(&[&bytes[..], b"early data"].concat()).unwrap(), "api.test");
            tls_hello(&damaged(bytes, &edits));
            tls_hello(&damaged(crate::client_hello("api.test").unwrap(), &edits));
        }

        #[test]
        fn a_request_reads_the_same_at_every_split(
            fields in vec(select(&["X: y", "Upgrade: h2c", "Upgrade: websocket", "Content-Length: 3", "Accept:"][..]), 0..5),
            edits in vec((any::<Index>(), select(&b"\r\n :,;0aF\0"[..])), 1..3),
        ) {
            let fields: String = fields.iter().map(|field| format!("{field}\r\n")).collect();
            let bytes = format!("PUT /a HTTP/1.1\r\n{fields}Host: API.test\r\n\r\nabc").into_bytes();
            assert_eq!(http1(&bytes).unwrap(), "api.test");
            http1(&damaged(bytes, &edits));
            http1(&damaged(b"3;x=y\r\nabc\r\n10\r\n0123456789abcdef\r\n0\r\nA: b\r\n\r\n".into(), &edits));
        }

        #[test]
        fn http2_reads_the_same_at_every_split(hosts in vec("[a-c]{1,3}\\.test", 1..5), edits in vec(any::<(Index, u8)>(), 1..3)) {
            let mut encoder = loona_hpack::Encoder::new();
            let requests = hosts.iter().zip((1..).step_by(2)).map(|(host, stream)| frames::tests::headers(&mut encoder, stream, &[(":authority", host)]));
            let bytes = requests.collect::<Vec<_>>().join(&frames::frame(frames::SETTINGS, 0, 0, &[0; 6])[..]);
            assert_eq!(http2(&bytes), hosts);
            http2(&damaged(bytes, &edits));
        }

        #[test]
        fn damaged_queries_and_logs_keep_the_promises(edits in vec(any::<(Index, u8)>(), 0..3)) {
            let name = hickory_proto::rr::Name::from_ascii("API.test.").unwrap();
            dns(&damaged(Question::new(&name, 1.into()).query(1).to_vec().unwrap(), &edits));
            log(&damaged(br#"{"n":0,"protocol":"dns","name":"a.test","code":"NAME_NOT_ALLOWED","why":"x"}"#.into(), &edits));
        }
    }
}
