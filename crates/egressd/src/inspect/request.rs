//! What is refused in an inspected request whatever its path, and what is changed in it. Pure.

use hyper::{
    Method, Request, Uri, Version,
    header::{HOST, HeaderName, HeaderValue, UPGRADE},
    http::uri::Authority,
};
use model::policy::{
    Denial::{self, Malformed},
    HTTPS_PORT, host_name,
    path::without_needless_escapes,
};

use crate::tenant::Terms;

/// Frameworks take these for the request's true method or path.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

/// `host` is what the client has opened the connection for, and `name` what the policy calls that.
pub fn check<B>(
    request: &Request<B>,
    host: &str,
    port: u16,
    name: &str,
    terms: &Terms,
) -> Result<(), Denial> {
    let (rules, headers) = (terms.port.policy.extended(), request.headers());
    let in_header = headers.get_all(HOST).iter().map(|value| Authority::try_from(value.as_bytes()).ok());
    let named: Vec<_> = in_header.chain(request.uri().authority().cloned().map(Some)).collect();
    let is_ours = |named: &Authority| {
        let bare = named.as_str().strip_suffix(&format!(":{port}")).unwrap_or(named.as_str());
        host_name(bare.as_bytes()).is_some_and(|named| named == host)
    };
    let scheme = if port == HTTPS_PORT { "https" } else { "http" };
    if request.method().as_str().eq_ignore_ascii_case("CONNECT") {
        Err(Malformed("CONNECT would open a tunnel to another host"))
    } else if named.is_empty() {
        Err(Denial::NoName)
    } else if !named.iter().all(|named| named.as_ref().is_some_and(is_ours))
        || request.uri().scheme_str().is_some_and(|given| given != scheme)
    {
        Err(Denial::WrongHost)
    } else if rules.limits_requests(name) && OVERRIDES.iter().any(|header| headers.contains_key(*header)) {
        Err(Malformed("a header of it overrides its method or its path"))
    } else if rules.headers_for(name).next().is_some()
        && ["TRACE", "TRACK"].iter().any(|echo| request.method().as_str().eq_ignore_ascii_case(echo))
    {
        Err(Malformed("the answer to TRACE would show the injected header"))
    } else {
        Ok(())
    }
}

/// For a request that is allowed.
pub fn rewrite<B>(request: &mut Request<B>, port: u16, name: &str, terms: &Terms) -> Result<(), Denial> {
    let rules = terms.port.policy.extended();
    // After any other upgrade, further requests could pass unseen.
    let is_websocket = |offer: &HeaderValue| offer.as_bytes().eq_ignore_ascii_case(b"websocket");
    if request.method() != Method::GET || !request.headers().get_all(UPGRADE).iter().all(is_websocket) {
        request.headers_mut().remove(UPGRADE);
    }
    if rules.limits_requests(name) {
        let mut parts = request.uri().clone().into_parts();
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        parts.path_and_query = (without_needless_escapes(request.uri().path()) + &query).parse().ok();
        *request.uri_mut() = Uri::from_parts(parts).map_err(|_| Malformed("its target is not a path"))?;
    }
    // An HTTP/1 server that finds no Host may choose a site of its own.
    if let Some(host) = request.uri().authority().filter(|_| request.version() != Version::HTTP_2) {
        let host = HeaderValue::from_str(host.as_str()).map_err(|_| Denial::WrongHost)?;
        request.headers_mut().insert(HOST, host);
    }
    for rule in rules.headers_for(name).filter(|_| port == HTTPS_PORT) {
        let value = terms.keys.as_ref().and_then(|(keys, _)| keys.header_values.0.get(&rule.key()));
        let header = HeaderName::try_from(&rule.header).ok().zip(value.and_then(|value| value.parse().ok()));
        let (header, mut value): (_, HeaderValue) = header.ok_or(Denial::NotInspected)?;
        // It then stays out of HPACK's table, whose sizes a client could probe it by.
        value.set_sensitive(true);
        request.headers_mut().insert(header, value);
    }
    Ok(())
}
