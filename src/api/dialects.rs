//! The layer between a client's dialect and the services, which know only the node's own messages.

use std::sync::{Arc, Mutex};

use axum::{
    body::{Body, Bytes},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use base::lock;
use http_body_util::BodyExt;
use hyper::{header::USER_AGENT, http::uri::Authority};
use model::dialect::{Candidates, Dialect};
use prost_reflect::{MessageDescriptor, MethodDescriptor};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use wire::dialects;

use super::errors::OrStatus;

/// What tonic takes in one of these calls.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Before each message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// Whose requests describe something to be made, so that no field may be passed over, or differ between dialects.
const READ_WHOLE: [&str; 8] = [
    "CreateEnvironment",
    "CreateRun",
    "CreateSandbox",
    "CheckAdmission",
    "CreateAllocation",
    "ForkSandbox",
    "SetEgressPolicy",
    "ListTunnelSessions",
];

/// What one connection has shown of itself.
#[derive(Default)]
pub struct Peer {
    candidates: Mutex<Candidates>,
    pub closed: CancellationToken,
}

impl Peer {
    fn note(&self, sign: Candidates) -> Candidates {
        let mut candidates = lock(&self.candidates);
        *candidates = candidates.after(sign);
        *candidates
    }
}

/// Who made one call, as far as that is known.
#[derive(Clone, Default)]
pub struct Speaker {
    pub peer: Arc<Peer>,
    candidates: Candidates,
    assumed: Dialect,
    /// The host, and perhaps the port, that it has called.
    pub authority: Option<Authority>,
}

impl Speaker {
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    pub fn dialect_for(&self, made: Dialect) -> Dialect {
        self.candidates.choose(made, self.assumed)
    }

    /// Whether it has shown that it speaks this dialect and no other.
    pub fn speaks(&self, dialect: Dialect) -> bool {
        self.candidates.iter().eq([dialect])
    }

    pub fn is_known(&self) -> bool {
        self.candidates.is_settled()
    }
}

/// The dialects that a reply's environments or runs were made in, in order.
#[derive(Clone)]
struct MadeIn(Vec<Dialect>);

/// Each message of a stream has the same `made`.
pub fn reply<T>(message: T, made: impl IntoIterator<Item = Dialect>) -> tonic::Response<T> {
    let mut response = tonic::Response::new(message);
    response.extensions_mut().insert(MadeIn(made.into_iter().collect()));
    response
}

pub async fn translate(State(assumed): State<Dialect>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let (request, speaker) = match read(request, assumed).await {
        Ok(read) => read,
        Err(refusal) => return refusal.into_http(),
    };
    let response = next.run(request).await;
    let made = response.extensions().get::<MadeIn>().map_or(&[][..], |made| &made.0);
    let dialects: Vec<_> = made.iter().map(|made| speaker.dialect_for(*made)).collect();
    let needs_it = dialects.iter().any(|dialect| *dialect != Dialect::A);
    let Some(own) = needs_it.then(|| method(uri.path())).flatten().map(|method| method.output()) else {
        return response;
    };
    let write = move |data: Bytes| write(&own, &data, &dialects).map_or(data, Bytes::from);
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&write))))
}

pub fn method(path: &str) -> Option<MethodDescriptor> {
    let (service, name) = path.strip_prefix('/')?.split_once('/')?;
    let service = dialects::own_descriptors().get_service_by_name(service)?;
    service.methods().find(|method| method.name() == name)
}

/// What a call shows before its message is read.
fn outward_sign(request: &Request, assumed: Dialect) -> Candidates {
    let user_agent = request.headers().get(USER_AGENT).and_then(|value| value.to_str().ok());
    match (user_agent.and_then(Dialect::of_user_agent), request.uri().path()) {
        (Some(named), _) => [named].into_iter().collect(),
        // Such a client speaks whatever it is told here.
        (_, path) if path.starts_with("/grpc.reflection.") => [assumed].into_iter().collect(),
        (_, path) if path.contains("SealedOutput") => [Dialect::B, Dialect::C].into_iter().collect(),
        _ => Candidates::default(),
    }
}

async fn read(request: Request, assumed: Dialect) -> Result<(Request, Speaker), Status> {
    let peer: Arc<Peer> = request.extensions().get().cloned().unwrap_or_default();
    let mut sign = outward_sign(&request, assumed);
    let (mut parts, mut body) = request.into_parts();
    let is_read_whole = parts.uri.path().rsplit_once('/').is_some_and(|(_, name)| READ_WHOLE.contains(&name));
    if let Some(method) = is_read_whole.then(|| method(parts.uri.path())).flatten() {
        let too_large = |_| Status::out_of_range("the request broke off, or is over the limit of 4 MiB");
        let bytes = axum::body::to_bytes(body, PREFIX_BYTES + MAX_REQUEST_BYTES).await.map_err(too_large)?;
        body = match split_message(&bytes) {
            Some((message, _)) => {
                let reading = dialects::read_request(&method.input(), message, sign).or_status()?;
                sign = reading.sign;
                framed(&reading.own.inspect_err(|_| _ = peer.note(sign)).or_status()?).into()
            }
            // tonic says what is wrong with it.
            None => bytes.into(),
        };
        parts.headers.remove(hyper::header::CONTENT_LENGTH);
    }
    let speaker =
        Speaker { candidates: peer.note(sign), peer, assumed, authority: parts.uri.authority().cloned() };
    parts.extensions.insert(speaker.clone());
    Ok((Request::from_parts(parts, body), speaker))
}

/// tonic hands over whole messages, and sometimes several at once.
fn write(own: &MessageDescriptor, mut data: &[u8], dialects: &[Dialect]) -> Option<Vec<u8>> {
    let mut written = Vec::new();
    while !data.is_empty() {
        let (message, rest) = split_message(data)?;
        written.extend(framed(&dialects::write_reply(own, message, dialects)?));
        data = rest;
    }
    Some(written)
}

/// The first message, if it is whole and not compressed, and what follows it.
fn split_message(data: &[u8]) -> Option<(&[u8], &[u8])> {
    let ([0, length @ ..], rest) = data.split_first_chunk::<PREFIX_BYTES>()? else { return None };
    rest.split_at_checked(u32::from_be_bytes(*length) as usize)
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes(), message].concat()
}
