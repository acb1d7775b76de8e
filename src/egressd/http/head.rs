//! Reading HTTP/1 heads: whom a request is for, and where each message ends. Pure.
//!
//! Bytes are passed on as they came, so anything that a server might read differently from us is
//! refused.

use httparse::{EMPTY_HEADER, Header, Status};

use crate::egressd::gate::Denial::{self, Malformed};

const MAX_HEADERS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    /// In lower case, with no port and no trailing dot.
    pub host: String,
    pub body: Body,
    pub is_head: bool,
    /// It asks to leave HTTP, which happens only if the server agrees.
    pub upgrade: bool,
    /// What to send to the server.
    pub bytes: Vec<u8>,
}

/// The comma-separated items of every header called `name`, in lower case.
fn items(headers: &[Header<'_>], name: &str) -> Vec<String> {
    let values = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    let items = values.flat_map(|header| header.value.split(|byte| *byte == b','));
    items.map(|item| String::from_utf8_lossy(item.trim_ascii()).to_ascii_lowercase()).collect()
}

fn content_length(items: &[String]) -> Option<u64> {
    let first = items.first().filter(|first| first.bytes().all(|byte| byte.is_ascii_digit()))?;
    items.iter().all(|item| item == first).then(|| first.parse().ok())?
}

/// `bytes` is one whole head, with its empty last line.
pub fn request(bytes: &[u8]) -> Result<Request, Denial> {
    let lines = || bytes.split_inclusive(|byte| *byte == b'\n');
    if !ends_lines_in_crlf(bytes) {
        return Err(Malformed("a line does not end in CRLF"));
    }
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    if parsed.parse(bytes) != Ok(Status::Complete(bytes.len())) {
        return Err(Malformed("it is not HTTP/1"));
    }
    let (method, target) = (parsed.method.unwrap_or_default(), parsed.path.unwrap_or_default());
    if method.eq_ignore_ascii_case("CONNECT") {
        return Err(Malformed("CONNECT would open a tunnel to another host"));
    }

    let host = match &items(parsed.headers, "host")[..] {
        [] => None,
        [host] => Some(host_name(host)?),
        _ => return Err(Malformed("it has more than one Host")),
    };
    let in_target = match target.to_ascii_lowercase().strip_prefix("http://") {
        Some(rest) => Some(host_name(rest.split(['/', '?']).next().unwrap_or_default())?),
        None if target.starts_with('/') || target == "*" => None,
        None => return Err(Malformed("its target is neither a path nor an http URL")),
    };
    if host.is_some() && in_target.is_some() && host != in_target {
        return Err(Malformed("its URL and its Host name different hosts"));
    }

    let body =
        match (&items(parsed.headers, "transfer-encoding")[..], &items(parsed.headers, "content-length")[..])
        {
            ([], []) => Body::Length(0),
            ([], lengths) => Body::Length(
                content_length(lengths).ok_or(Malformed("its Content-Length is not one number"))?,
            ),
            ([only], []) if only == "chunked" && parsed.version == Some(1) => Body::Chunked,
            _ => {
                return Err(Malformed(
                    "its Transfer-Encoding is not plain chunked, or comes with a Content-Length",
                ));
            }
        };

    // In cleartext HTTP/2 or in-band TLS, further requests could name any host unseen. An upgrade
    // is only an offer, so leaving it out keeps the exchange in HTTP/1.1.
    let offers = items(parsed.headers, "upgrade");
    let hides_requests =
        offers.iter().any(|offer| ["h2", "http", "tls"].iter().any(|start| offer.starts_with(start)));
    let is_offer = |line: &[u8]| line.get(..8).is_some_and(|name| name.eq_ignore_ascii_case(b"upgrade:"));
    Ok(Request {
        host: host.or(in_target).ok_or(Denial::NoName)?,
        body,
        is_head: method == "HEAD",
        upgrade: !offers.is_empty() && !hides_requests,
        bytes: lines().filter(|line| !(hides_requests && is_offer(line))).collect::<Vec<_>>().concat(),
    })
}

fn host_name(authority: &str) -> Result<String, Denial> {
    let (name, port) = authority.split_once(':').unwrap_or((authority, ""));
    let name = name.strip_suffix('.').unwrap_or(name);
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    if name.len() > 253 || !name.split('.').all(is_label) || !port.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Malformed("its host is not a domain name"));
    }
    Ok(name.to_owned())
}

/// The status and body of a response. One that we cannot frame lasts until the server closes.
pub fn response(bytes: &[u8], to_head: bool) -> (u16, Body) {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut headers);
    let (Ok(Status::Complete(_)), Some(status)) = (parsed.parse(bytes), parsed.code) else {
        return (0, Body::UntilClose);
    };
    let body = match items(parsed.headers, "transfer-encoding").last() {
        _ if to_head || matches!(status, 100..200 | 204 | 304) => Body::Length(0),
        Some(last) if last == "chunked" => Body::Chunked,
        Some(_) => Body::UntilClose,
        None => {
            content_length(&items(parsed.headers, "content-length")).map_or(Body::UntilClose, Body::Length)
        }
    };
    (status, body)
}

/// The size that a chunk's first line gives.
pub fn chunk_size(line: &[u8]) -> Option<u64> {
    let text = line.strip_suffix(b"\r\n").filter(|text| !text.contains(&b'\r'))?;
    let digits = text.split(|byte| *byte == b';').next()?.trim_ascii_end();
    digits
        .iter()
        .all(u8::is_ascii_hexdigit)
        .then(|| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok())?
}

/// Whether `bytes` is exactly the fields that may follow the last chunk, and their empty line.
pub fn are_trailers(bytes: &[u8]) -> bool {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let parsed = httparse::parse_headers(bytes, &mut headers);
    ends_lines_in_crlf(bytes) && matches!(parsed, Ok(Status::Complete((length, _))) if length == bytes.len())
}

fn ends_lines_in_crlf(bytes: &[u8]) -> bool {
    bytes.split_inclusive(|byte| *byte == b'\n').all(|line| line.ends_with(b"\r\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(head: &str) -> Result<Request, Denial> {
        request(format!("{}\r\n\r\n", head.replace('|', "\r\n")).as_bytes())
    }

    #[test]
    fn ordinary_requests() {
        for (head, body) in [
            ("GET / HTTP/1.1|Host: API.test.:80", Body::Length(0)),
            ("GET http://api.test/x HTTP/1.0", Body::Length(0)),
            ("PUT /x HTTP/1.1|host: api.test|Content-Length: 12", Body::Length(12)),
            ("PUT /x HTTP/1.1|Host: api.test|Transfer-Encoding: Chunked", Body::Chunked),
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
            "PRI * HTTP/2.0",
        ] {
            assert!(parse(head).is_err(), "{head}");
        }
    }

    #[test]
    fn only_upgrades_that_hide_no_requests_are_passed_on() {
        assert!(parse("GET / HTTP/1.1|Host: a|Upgrade: websocket").unwrap().upgrade);
        assert_eq!(parse("GET / HTTP/1.1|Upgrade: h2c|Host: a"), parse("GET / HTTP/1.1|Host: a"));
    }

    #[test]
    fn response_framing() {
        let sized = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n";
        assert_eq!([response(sized, false).1, response(sized, true).1], [Body::Length(5), Body::Length(0)]);
        assert_eq!(response(b"HTTP/1.1 304 x\r\nContent-Length: 5\r\n\r\n", false), (304, Body::Length(0)));
        assert_eq!(response(b"HTTP/1.0 200 OK\r\n\r\n", false), (200, Body::UntilClose));
    }

    #[test]
    fn chunk_sizes() {
        let lines: [&[u8]; 6] =
            [b"1F\r\n", b"0;a=b\r\n", b"+1\r\n", b"1\n", b"\r\n", b"10000000000000000\r\n"];
        assert_eq!(lines.map(chunk_size), [Some(31), Some(0), None, None, None, None]);
    }
}
