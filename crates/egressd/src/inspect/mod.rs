//! The connections whose requests egressd reads: those to a name that has request rules or injected headers.
//!
//! Each has one connection to its server, in the same version of HTTP. The server is verified before
//! the client's handshake is answered, and bodies are passed on as they come.

mod request;
mod socket;
mod upstream;

use std::{io, sync::Arc, time::Duration};

use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response, StatusCode, Version,
    body::Incoming,
    header::{CONTENT_TYPE, EXPECT, HeaderValue},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use model::policy::{Denial, HTTPS_PORT};
use socket::{Connection, Socket};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};
use tokio_rustls::LazyConfigAcceptor;
use upstream::{BUFFER_BYTES, Body, H2, HTTP1, Upstream};

use crate::{
    call::{Call, Refusal},
    intake::{Held, MAX_HEAD_BYTES},
    log::Attempt,
    relay,
    tenant::Terms,
    ties::Claim,
};

/// For the client's handshake, and for its next request on HTTP/1. Servers commonly wait this long.
const PATIENCE: Duration = Duration::from_secs(60);
/// For the body of a refused request. To close with it unread would destroy the refusal.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const MAX_STREAMS: u32 = 100;

/// Among the sandbox's inspected connections.
pub type Place = OwnedSemaphorePermit;

/// Checks a connection's name, and gives it a place if it is to be inspected.
pub async fn admit(call: &Call, name: &str) -> Result<Option<Place>, Refusal> {
    let full = |_| Refusal { host: Some(name.into()), denial: Denial::TooMuchDecrypted };
    let place =
        call.inspects(name).then(|| call.gate.tenant.decrypted_connections.clone().try_acquire_owned());
    let place = place.transpose().map_err(full)?;
    call.check(name, place.is_some()).await.map(|()| place)
}

/// `taken` is the hello or the first head, which has `host` in it.
pub async fn serve(
    call: Call,
    client: TcpStream,
    host: String,
    taken: Held,
    _place: Place,
) -> io::Result<()> {
    let terms = call.gate.tenant.terms();
    if call.destination.port() == HTTPS_PORT && terms.keys.is_none() {
        relay::reset(&client);
        return Ok(());
    }
    let connection = Connection::new(call);
    let client = Socket::new(client, taken, connection.clone());
    let served = async {
        let result = attend(&connection, client, host, &terms).await;
        connection.tasks_ended().await;
        result.map_err(io::Error::other)
    };
    let mut served = std::pin::pin!(served);
    let _end_of_its_tasks = connection.call.tie.cut.drop_guard_ref();
    tokio::select! {
        result = &mut served => result,
        () = connection.falls_idle() => Err(io::ErrorKind::TimedOut.into()),
    }
}

async fn attend(connection: &Connection, client: Socket, host: String, terms: &Terms) -> anyhow::Result<()> {
    let (name, connection) = (connection.call.full_name(&host), connection.clone());
    let Some((keys, authorities)) =
        terms.keys.as_ref().filter(|_| connection.call.destination.port() == HTTPS_PORT)
    else {
        let upstream = Upstream::new(connection.clone(), name.clone(), None);
        return Inspector { connection, host, name, upstream }.answer(client, false).await;
    };
    let handshake = LazyConfigAcceptor::new(Default::default(), client).await?;
    let offers: Vec<_> = handshake.client_hello().alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
    let mut upstream = Upstream::new(connection.clone(), name.clone(), Some(authorities.clone()));
    let is_h2 = upstream.agree(&offers).await;
    let mut config = keys.server_for(&name)?;
    config.alpn_protocols = vec![if is_h2 { H2 } else { HTTP1 }.to_vec()];
    let client = timeout(PATIENCE, handshake.into_stream(config.into())).await??;
    Inspector { connection, host, name, upstream }.answer(client, is_h2).await
}

struct Inspector {
    connection: Connection,
    /// As the client has it, and as the policy does.
    host: String,
    name: String,
    upstream: Upstream,
}

fn own_response(status: StatusCode, sentence: String) -> Response<Body> {
    let mut response = Response::new(Full::from(sentence).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

/// `held` lasts until the body has been passed on.
fn holding(body: Incoming, held: impl Send + 'static) -> Body {
    body.map_err(move |error| (error, &held).0).boxed_unsync()
}

impl Inspector {
    async fn answer(
        self,
        client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        is_h2: bool,
    ) -> anyhow::Result<()> {
        let (tasks, inspector, client) = (self.connection.clone(), Arc::new(self), TokioIo::new(client));
        let service = service_fn(move |request| inspector.clone().pass_on(request));
        if is_h2 {
            let mut server = http2::Builder::new(tasks);
            server.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES.try_into()?);
            server.initial_connection_window_size((4 * BUFFER_BYTES).try_into().ok());
            server
                .initial_stream_window_size(BUFFER_BYTES.try_into().ok())
                .max_send_buf_size(BUFFER_BYTES / 2);
            Ok(server.auto_date_header(false).serve_connection(client, service).await?)
        } else {
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(BUFFER_BYTES);
            server.auto_date_header(false).preserve_header_case(true);
            Ok(server.serve_connection(client, service).with_upgrades().await?)
        }
    }

    /// Judges a request, and makes it what the server is to get. The claim must be held while it is under way.
    fn admit(&self, request: &mut Request<Incoming>) -> Result<(Arc<Claim>, OwnedSemaphorePermit), String> {
        let call = &self.connection.call;
        let target = request.uri().path_and_query().map_or("", |target| target.as_str());
        let claim = Claim::Request {
            name: self.name.clone(),
            method: request.method().to_string(),
            target: target.into(),
        };
        let (claim, terms) = (call.tie.hold_for_now(claim), call.gate.tenant.terms());
        let place =
            call.gate.tenant.requests.clone().try_acquire_owned().map_err(|_| Denial::TooMuchDecrypted);
        let admitted = place.and_then(|place| {
            request::check(request, &self.host, call.destination.port(), &self.name, &terms)?;
            let grant = claim.verdict(terms.port.judge(&call.gate.settings.site))?;
            request::rewrite(request, call.destination.port(), &self.name, &terms).map(|()| (grant, place))
        });
        let (address, port) = (Some(call.destination.ip()), Some(call.destination.port()));
        let attempt = Attempt { address, port, ..claim.attempt(call.protocol) };
        let what = attempt.request.clone().unwrap_or_default();
        call.gate.note(attempt, &admitted.as_ref().map(|(grant, _)| grant.clone()).map_err(Clone::clone));
        let sentence = |denial: Denial| {
            format!("holdfast denied {what} at {} ({}): {denial}\n", self.name, denial.code())
        };
        admitted.map(|(_, place)| (claim, place)).map_err(sentence)
    }

    /// An error ends the client's connection, or its stream, as the server has ended ours.
    async fn pass_on(self: Arc<Self>, mut request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
        let under_way = match self.admit(&mut request) {
            Ok(under_way) => Arc::new(under_way),
            Err(sentence) => {
                if request.version() != Version::HTTP_2 && !request.headers().contains_key(EXPECT) {
                    let drain = async { while let Some(Ok(_)) = request.body_mut().frame().await {} };
                    timeout(DRAIN_TIME, drain).await.ok();
                }
                return Ok(own_response(StatusCode::FORBIDDEN, sentence));
            }
        };
        let client = hyper::upgrade::on(&mut request);
        let mut response =
            match self.upstream.send(request.map(|body| holding(body, under_way.clone()))).await {
                Ok(response) => response?,
                Err(sentence) => return Ok(own_response(StatusCode::BAD_GATEWAY, sentence)),
            };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let (server, under_way) = (hyper::upgrade::on(&mut response), under_way.clone());
            self.connection.spawn(async move {
                let (Ok(client), Ok(server)) = (client.await, server.await) else { return };
                tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                    .await
                    .ok();
                drop(under_way);
            });
        }
        Ok(response.map(|body| holding(body, under_way)))
    }
}
