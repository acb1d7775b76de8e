//! Reading HTTP/1 heads: whom a request is for, and where each message ends. Pure.
//!
//! Bytes are passed on as they came, so anything that a server might read differently from us is
//! refused.

use httparse::{EMPTY_HEADER, Header, ParserConfig, Status};
use model::policy::{
    Denial::{self, Malformed},
    host_name,
};

use crate::{call::Refusal, intake::Delimiter};

const NOT_HTTP: Denial = Malformed("it is not HTTP");
/// Those that may come before `chunked`.
const CODINGS: [&str; 5] = ["gzip", "x-gzip", "deflate", "compress", "x-compress"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    Length(u64),
    Chunked,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    /// In lower case, with no port and no trailing dot.
    pub host: String,
    pub body: Body,
    pub is_head: bool,
    /// It asks to leave HTTP, which happens only if the server agrees.
    pub upgrade: bool,
}

pub fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// A head: the lines up to an empty one.
#[derive(Default)]
pub struct Lines {
    at: usize,
    line_start: usize,
    /// Other protocols are refused within their first line, and not left to time out.
    in_request_line: bool,
}

impl Lines {
    pub fn request() -> Self {
        Self { in_request_line: true, ..Self::default() }
    }
}

impl Delimiter for Lines {
    fn end(&mut self, bytes: &[u8]) -> Result<Option<usize>, Denial> {
        while let Some(byte) = bytes.get(self.at) {
            let line = &bytes[self.line_start..self.at];
            self.at += 1;
            match byte {
                b'\n' if self.in_request_line && !line.windows(6).any(|part| part == b" HTTP/") => {
                    return Err(NOT_HTTP);
                }
                b'\n' if matches!(line, b"" | b"\r") => return Ok(Some(self.at)),
                b'\n' => (self.line_start, self.in_request_line) = (self.at, false),
                _ if self.in_request_line && byte.is_ascii_control() && *byte != b'\r' => {
                    return Err(NOT_HTTP);
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Servers skip empty lines before a request.
    fn padding(&self, bytes: &[u8]) -> usize {
        bytes.iter().take_while(|byte| self.in_request_line && b"\r\n".contains(byte)).count()
    }
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

fn values<'a>(headers: &'a [Header<'_>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

/// The comma-separated items of every header called `name`, in lower case.
fn items(headers: &[Header<'_>], name: &str) -> Vec<String> {
    let items = values(headers, name).flat_map(|value| value.split(|byte| *byte == b','));
    items.map(|item| String::from_utf8_lossy(item.trim_ascii()).to_ascii_lowercase()).collect()
}

fn content_length(items: &[String]) -> Option<u64> {
    let first = items.first().filter(|first| first.bytes().all(|byte| byte.is_ascii_digit()))?;
    // Some servers keep it in a signed number, or in a float.
    items.iter().all(|item| item == first).then(|| first.parse().ok().filter(|length| *length < 1 << 52))?
}

/// `bytes` is what [`Lines`] has delimited, and becomes what to send to the server.
pub fn request(bytes: &mut Vec<u8>) -> Result<Request, Refusal> {
    let mut headers = vec![EMPTY_HEADER; lines(bytes).count()];
    let mut parsed = httparse::Request::new(&mut headers);
    if parsed.parse(bytes) != Ok(Status::Complete(bytes.len())) {
        return Err(Malformed("its head is not as RFC 9112 has it").into());
    }
    let host = host(&parsed)?;
    let body = match (lines(bytes).all(|line| line.ends_with(b"\r\n")), body(&parsed)) {
        (true, Ok(body)) => body,
        (false, _) => {
            return Err(Refusal { host: Some(host), denial: Malformed("a line does not end in CRLF") });
        }
        (_, Err(denial)) => return Err(Refusal { host: Some(host), denial }),
    };

    // After such an upgrade, further requests could name any host unseen. An upgrade is only an
    // offer, so leaving it out keeps the exchange in HTTP/1.1.
    let (offers, is_head) = (items(parsed.headers, "upgrade"), parsed.method == Some("HEAD"));
    let hides_requests =
        offers.iter().any(|offer| ["h2", "http", "tls"].iter().any(|start| offer.starts_with(start)));
    if hides_requests {
        let is_offer = |line: &[u8]| line.get(..8).is_some_and(|name| name.eq_ignore_ascii_case(b"upgrade:"));
        *bytes = lines(bytes).filter(|line| !is_offer(line)).collect::<Vec<_>>().concat();
    }
    Ok(Request { host, body, is_head, upgrade: !offers.is_empty() && !hides_requests })
}

fn host(request: &httparse::Request<'_, '_>) -> Result<String, Refusal> {
    let in_header = match values(request.headers, "host").collect::<Vec<_>>()[..] {
        [] => None,
        [host] => Some(authority_host(host)?),
        _ => return Err(Malformed("it has more than one Host").into()),
    };
    let refuse = |why| Refusal { host: in_header.clone(), denial: Malformed(why) };
    if request.method.is_some_and(|method| method.eq_ignore_ascii_case("CONNECT")) {
        return Err(refuse("CONNECT would open a tunnel to another host"));
    }
    if request.method.is_some_and(|method| method.eq_ignore_ascii_case("HEAD") && method != "HEAD") {
        return Err(refuse("servers differ on whether its method is HEAD"));
    }
    let target = request.path.unwrap_or_default();
    let in_target =
        match target.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http://")) {
            Some((_, rest)) => {
                Some(authority_host(rest.split(['/', '?']).next().unwrap_or_default().as_bytes())?)
            }
            None if target.starts_with('/') || target == "*" => None,
            None => return Err(refuse("its target is neither a path nor an http URL")),
        };
    if in_header.is_some() && in_target.is_some() && in_header != in_target {
        return Err(refuse("its URL and its Host name different hosts"));
    }
    Ok(in_header.or(in_target).ok_or(Denial::NoName)?)
}

fn body(request: &httparse::Request<'_, '_>) -> Result<Body, Denial> {
    let is_one_line = values(request.headers, "transfer-encoding").count() == 1;
    match (&items(request.headers, "transfer-encoding")[..], &items(request.headers, "content-length")[..]) {
        ([], []) => Ok(Body::Length(0)),
        ([], lengths) => {
            content_length(lengths).map(Body::Length).ok_or(Malformed("its Content-Length is not one number"))
        }
        ([inner @ .., last], [])
            if last == "chunked"
                && inner.iter().all(|coding| CODINGS.contains(&coding.as_str()))
                && is_one_line
                && request.version == Some(1) =>
        {
            Ok(Body::Chunked)
        }
        _ => Err(Malformed("its Transfer-Encoding does not end in chunked, or comes with a Content-Length")),
    }
}

/// The host of `HOST[:PORT]`. An IPv6 address keeps its brackets.
pub fn authority_host(authority: &[u8]) -> Result<String, Denial> {
    let digits = authority.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let host = authority[..authority.len() - digits].strip_suffix(b":").unwrap_or(authority);
    let address = || {
        str::from_utf8(host.strip_prefix(b"[")?.strip_suffix(b"]")?).ok()?.parse::<std::net::Ipv6Addr>().ok()
    };
    host_name(host)
        .or_else(|| Some(format!("[{}]", address()?)))
        .ok_or(Malformed("its host is not a domain name"))
}

/// The status and body of a response; `None` if it lasts until the server closes, or cannot be read.
pub fn response(bytes: &[u8], to_head: bool) -> Option<(u16, Body)> {
    let mut headers = vec![EMPTY_HEADER; lines(bytes).count()];
    let mut parsed = httparse::Response::new(&mut headers);
    let mut lenient = ParserConfig::default();
    lenient.allow_obsolete_multiline_headers_in_responses(true).ignore_invalid_headers_in_responses(true);
    lenient
        .allow_spaces_after_header_name_in_responses(true)
        .allow_multiple_spaces_in_response_status_delimiters(true);
    lenient.parse_response(&mut parsed, bytes).ok().filter(Status::is_complete)?;
    let status = parsed.code?;
    let body = match items(parsed.headers, "transfer-encoding").last() {
        _ if to_head || matches!(status, 100..200 | 204 | 304) => Body::Length(0),
        Some(last) => (last == "chunked").then_some(Body::Chunked)?,
        None => Body::Length(content_length(&items(parsed.headers, "content-length"))?),
    };
    Some((status, body))
}

/// The length of the response that `bytes` begin with, if they have its head and that is final and gives the length.
pub fn response_length(bytes: &[u8], to_head: bool) -> Option<u64> {
    let end = Lines::default().end(bytes).ok()??;
    match response(&bytes[..end], to_head)? {
        (200.., Body::Length(length)) => Some(end as u64 + length),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(head: &str) -> Vec<u8> {
        format!("{}\r\n\r\n", head.replace('|', "\r\n")).into_bytes()
    }

    fn parse(head: &str) -> Result<Request, Refusal> {
        request(&mut bytes(head))
    }

    #[test]
    fn ordinary_requests() {
        for (head, body) in [
            ("GET / HTTP/1.1|Host: API.test.:80", Body::Length(0)),
            ("GET http://api.test/x HTTP/1.0", Body::Length(0)),
            ("PUT /x HTTP/1.1|host: api.test|Content-Length: 12", Body::Length(12)),
            ("PUT /x HTTP/1.1|Host: api.test|Transfer-Encoding: Chunked", Body::Chunked),
            ("PUT /x HTTP/1.1|Host: api.test:|Transfer-Encoding: gzip, chunked", Body::Chunked),
            (&format!("OPTIONS * HTTP/1.1{}|Host: api.test", "|A: b".repeat(5000)), Body::Length(0)),
        ] {
            assert_eq!(
                parse(head).map(|request| (request.host, request.body)),
                Ok(("api.test".into(), body)),
                "{head}"
            );
        }
    }

    #[test]
    fn what_a_server_might_read_otherwise_is_refused() {
        for head in [
            "GET / HTTP/1.0",
            "GET / HTTP/1.1|Host: api.test|Host: other.test",
            "GET / HTTP/1.1|Host: api.test, other.test",
            "GET / HTTP/1.1|Host: api.test| other.test",
            "GET / HTTP/1.1|Host : other.test|Host: api.test",
            "GET / HTTP/1.1|Host: api.test:1@other.test",
            "GET / HTTP/1.1|X: y\nHost: api.test",
            "GET http://other.test/ HTTP/1.1|Host: api.test",
            "GET https://other.test/ HTTP/1.1|Host: api.test",
            "CONNECT other.test:443 HTTP/1.1|Host: api.test",
            "PUT / HTTP/1.1|Host: api.test|Content-Length: 1|Content-Length: 2",
            "PUT / HTTP/1.1|Host: api.test|Content-Length: +1",
            "PUT / HTTP/1.1|Host: api.test|Content-Length: 1|Transfer-Encoding: chunked",
            "PUT / HTTP/1.0|Host: api.test|Transfer-Encoding: chunked",
            "PUT / HTTP/1.1|Host: api.test|Transfer-Encoding: chunked, chunked",
            "PUT / HTTP/1.1|Host: api.test|Transfer-Encoding: gzip|Transfer-Encoding: chunked",
            "PUT / HTTP/1.1|Host: api.test|Transfer-Encoding: identity",
            "PUT / HTTP/1.1|Host: api.test|Content-Length: 9223372036854775808",
            "head / HTTP/1.1|Host: api.test",
            "PRI * HTTP/2.0",
        ] {
            assert!(parse(head).is_err(), "{head}");
        }
    }

    #[test]
    fn only_upgrades_that_hide_no_requests_are_passed_on() {
        assert!(parse("GET / HTTP/1.1|Host: a|Upgrade: websocket").unwrap().upgrade);
        let mut head = bytes("GET / HTTP/1.1|Upgrade: h2c|Host: a");
        assert!(!request(&mut head).unwrap().upgrade);
        assert_eq!(head, bytes("GET / HTTP/1.1|Host: a"));
    }

    #[test]
    fn other_protocols_are_refused_without_waiting_for_an_empty_line() {
        for start in [&b"SSH-2.0-OpenSSH\r\n"[..], b"\x16\x03"] {
            assert_eq!(Lines::request().end(start), Err(NOT_HTTP));
        }
    }

    #[test]
    fn a_responses_length_is_known_only_from_a_whole_final_head_that_gives_it() {
        let sized = bytes("HTTP/1.1 200 OK|Content-Length: 5");
        let head = sized.len() as u64;
        assert_eq!(
            [false, true].map(|to_head| response_length(&sized, to_head)),
            [Some(head + 5), Some(head)]
        );
        assert_eq!(response_length(&[&sized[..], b"12345 and more"].concat(), false), Some(head + 5));
        assert!((0..sized.len()).all(|cut| response_length(&sized[..cut], false).is_none()));
        for other in ["HTTP/1.1 101 x", "HTTP/1.0 200 OK", "HTTP/1.1 200 OK|Transfer-Encoding: chunked"] {
            assert_eq!(response_length(&bytes(other), false), None);
        }
    }

    #[test]
    fn response_framing() {
        let sized = bytes("HTTP/1.1 200 OK|X: a| b|Content-Length : 5");
        assert_eq!(
            [false, true].map(|to_head| response(&sized, to_head).unwrap().1),
            [Body::Length(5), Body::Length(0)]
        );
        assert_eq!(response(&bytes("HTTP/1.1 304 x|Content-Length: 5"), false), Some((304, Body::Length(0))));
        assert_eq!(response(&bytes("HTTP/1.0 200 OK"), false), None);
    }
}
