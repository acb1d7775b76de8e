//! The connection to the real server, which is made again if the server closes it.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use rustls::RootCertStore;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::Mutex,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::socket::{Connection, Socket};
use crate::{intake::Held, log::Failure, tuning};

pub const H2: &[u8] = b"h2";
pub const HTTP1: &[u8] = b"http/1.1";
/// For each direction of each side. It also bounds a head in HTTP/1.
pub const BUFFER_BYTES: usize = 64 << 10;
/// What an HTTP/2 server may send ahead, on one stream and on all. Each download is limited to this in a round trip.
const STREAM_WINDOW_BYTES: u32 = 512 << 10;
const WINDOW_BYTES: u32 = 2 * STREAM_WINDOW_BYTES;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;
type Sent = BoxFuture<'static, Result<Response<Incoming>, TrySendError<Request<Body>>>>;

enum Sender {
    Http1(http1::SendRequest<Body>),
    H2(http2::SendRequest<Body>),
}

impl Sender {
    /// If the connection has closed, the request comes back in the error.
    async fn send(&mut self, request: Request<Body>) -> Sent {
        match self {
            Self::Http1(sender) => {
                sender.ready().await.ok();
                sender.try_send_request(request).boxed()
            }
            Self::H2(sender) => sender.try_send_request(request).boxed(),
        }
    }
}

pub struct Upstream {
    connection: Connection,
    name: String,
    /// Absent for plain HTTP.
    authorities: Option<Arc<RootCertStore>>,
    is_h2: bool,
    /// A failure is the sentence for the next request's client.
    sender: Mutex<Option<Result<Sender, String>>>,
}

impl Upstream {
    pub fn new(connection: Connection, name: String, authorities: Option<Arc<RootCertStore>>) -> Self {
        Self { connection, name, authorities, is_h2: false, sender: Mutex::default() }
    }

    /// Connects with the client's own offers, and returns whether the version is HTTP/2.
    pub async fn agree(&mut self, offers: &[Vec<u8>]) -> bool {
        let known = [H2, HTTP1].map(<[u8]>::to_vec).into_iter().filter(|one| offers.contains(one));
        let sender = self.connect(known.collect()).await;
        self.is_h2 = sender.as_ref().map_or(offers == [H2], |sender| matches!(sender, Sender::H2(_)));
        *self.sender.get_mut() = Some(sender);
        self.is_h2
    }

    /// Fails with a sentence for the client if the server cannot be reached or verified.
    pub async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<hyper::Result<Response<Incoming>>, String> {
        let mut may_try_again = true;
        loop {
            let mut kept = self.sender.lock().await;
            let mut sender = match kept.take() {
                Some(Ok(Sender::Http1(sender))) if !sender.is_closed() => Sender::Http1(sender),
                Some(Ok(Sender::H2(sender))) if !sender.is_closed() => Sender::H2(sender),
                Some(Err(sentence)) => return Err(sentence),
                _ => self.connect(vec![if self.is_h2 { H2 } else { HTTP1 }.to_vec()]).await?,
            };
            let sent = sender.send(request).await;
            *kept = Some(Ok(sender));
            drop(kept);
            let mut failure = match sent.await {
                Ok(response) => return Ok(Ok(response)),
                Err(failure) => failure,
            };
            match failure.take_message().filter(|_| std::mem::take(&mut may_try_again)) {
                Some(unsent) => request = unsent,
                None => return Ok(Err(failure.into_error())),
            }
        }
    }

    async fn connect(&self, offers: Vec<Vec<u8>>) -> Result<Sender, String> {
        let (call, name) = (&self.connection.call, &self.name);
        let unreachable = |error| call.unreachable(name, &error);
        let stream = call.dial(name).await.map_err(unreachable)?.stream;
        tuning::settle(&stream).map_err(unreachable)?;
        let socket = Socket::new(stream, Held::default(), self.connection.clone());
        let Some(authorities) = self.authorities.clone() else {
            return self.speak(socket, false).await.map_err(unreachable);
        };
        let stream = self.verify(socket, authorities, offers).await.map_err(|error| {
            let failure = Failure::ServerNotVerified(format!("{error:#}"));
            call.gate.begin(call.attempt(Some(name), call.destination.ip()), &failure).failed(&failure);
            format!("holdfast allowed {name}, but {failure}\n")
        })?;
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(H2);
        let (reader, writer) = tokio::io::split(stream);
        self.speak(tokio::io::join(Lenient(reader), writer), is_h2).await.map_err(unreachable)
    }

    async fn verify(
        &self,
        socket: Socket,
        authorities: Arc<RootCertStore>,
        offers: Vec<Vec<u8>>,
    ) -> anyhow::Result<TlsStream<Socket>> {
        let mut config = host::crypto::client(authorities)?;
        (config.alpn_protocols, config.resumption) = (offers, rustls::client::Resumption::disabled());
        let handshake = TlsConnector::from(Arc::new(config)).connect(self.name.clone().try_into()?, socket);
        Ok(timeout(HANDSHAKE_TIME, handshake).await??)
    }

    async fn speak(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        is_h2: bool,
    ) -> io::Result<Sender> {
        if is_h2 {
            let mut client = http2::Builder::new(self.connection.clone());
            client
                .initial_stream_window_size(STREAM_WINDOW_BYTES)
                .initial_connection_window_size(WINDOW_BYTES);
            client
                .max_send_buf_size(BUFFER_BYTES / 2)
                .max_header_list_size(BUFFER_BYTES.try_into().unwrap_or(u32::MAX));
            let (sender, driver) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
            self.connection.spawn(driver);
            Ok(Sender::H2(sender))
        } else {
            let mut client = http1::Builder::new();
            client.max_buf_size(BUFFER_BYTES).preserve_header_case(true);
            client
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true);
            let (sender, driver) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
            self.connection.spawn(driver.with_upgrades());
            Ok(Sender::Http1(sender))
        }
    }
}

/// Many servers end a reply by closing with no `close_notify`, and clients accept that. A reply that
/// has a length or chunks is still known to be cut short.
struct Lenient<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Lenient<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.0).poll_read(context, buffer);
        read.map(|read| {
            read.or_else(|error| if error.kind() == ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) })
        })
    }
}
