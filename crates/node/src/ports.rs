//! Connections into a sandbox. Each is a session of its helper, which dials the sandbox's loopback, so
//! none needs a route, and the egress policy has no part in them.

use std::{io, net::TcpListener, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use guest::protocol::{Message, feature};
use model::sandbox::ports::Forward;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::sleep};
use tokio_util::io::ReaderStream;

use crate::{
    Sandbox,
    session::{Session, SessionError},
};

/// After a failure to accept, which is most likely for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Between two tries for a port that something else took while the agent was down.
const BIND_PAUSE: Duration = Duration::from_secs(2);

/// What a server sends. An empty piece says that it will send no more, and an error that the connection broke.
pub type Pieces<E> = BoxStream<'static, Result<Vec<u8>, E>>;

impl Sandbox {
    /// `request` is `Dial` or `Listen`.
    pub async fn open_port(self: &Arc<Self>, request: &Message) -> Result<Session, SessionError> {
        let mut session = self.open_session(false).await?;
        if !session.has(feature::PORTS) {
            let cause =
                "an older holdfast started this sandbox, so it can have no forwarded ports and no tunnels"
                    .into();
            return Err(SessionError::Refused { errno: 0, cause });
        }
        session.tell(request).await?;
        session.replies.expect(Message::Started).await.map(|()| session)
    }

    /// The result ends when both sides have finished. To drop it ends the connection.
    pub async fn connect(
        self: &Arc<Self>,
        port: u16,
        mut input: Pieces<io::Error>,
    ) -> Result<Pieces<SessionError>, SessionError> {
        let Session { replies, mut requests, side } = self.open_port(&Message::Dial { port }).await?;
        // If the helper takes no more, its replies say why.
        let client_broke_off = async move {
            while let Some(piece) = input.next().await {
                let Ok(piece) = piece else { return };
                requests.send_data(&piece).await.ok();
            }
            requests.send(&Message::Done).await.ok();
            std::future::pending::<()>().await;
            drop(side);
        };
        let pieces = stream::try_unfold(
            (replies, client_broke_off.boxed(), false),
            async |(mut replies, mut broke_off, has_finished)| {
                let message = tokio::select! {
                    message = replies.next() => message?,
                    () = &mut broke_off => return Ok(None),
                };
                Ok(match message {
                    Message::Data { bytes } if !has_finished && !bytes.0.is_empty() => {
                        Some((bytes.0, (replies, broke_off, false)))
                    }
                    Message::Done if !has_finished => Some((Vec::new(), (replies, broke_off, true))),
                    _ => None,
                })
            },
        );
        Ok(pieces.boxed())
    }
}

pub fn bind(forward: &mut Forward) -> anyhow::Result<TcpListener> {
    let listener =
        TcpListener::bind(forward.from).with_context(|| format!("cannot listen on {}", forward.from))?;
    forward.from = listener.local_addr()?;
    Ok(listener.set_nonblocking(true).map(|()| listener)?)
}

/// Joins a client to what `connect` makes of its bytes. The client gets a reset if that fails or breaks.
pub async fn carry<E, F>(client: TcpStream, connect: impl FnOnce(Pieces<io::Error>) -> F) -> Result<(), E>
where
    F: Future<Output = Result<Pieces<E>, E>>,
{
    client.set_nodelay(true).ok();
    let (reader, mut writer) = client.into_split();
    let carried = async {
        let mut pieces =
            connect(ReaderStream::with_capacity(reader, 32 << 10).map(|piece| piece.map(Vec::from)).boxed())
                .await?;
        while let Some(piece) = pieces.next().await.transpose()? {
            let written =
                if piece.is_empty() { writer.shutdown().await } else { writer.write_all(&piece).await };
            if written.is_err() {
                break;
            }
        }
        Ok(())
    };
    let result = carried.await;
    if result.is_err() {
        rustix::net::sockopt::set_socket_linger(writer.as_ref(), Some(Duration::ZERO)).ok();
        writer.forget();
    }
    result
}

/// Calls `attend` with each client, on a task of its own. Never returns, but for a listener that cannot be used.
pub async fn accept<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    attend: impl Fn(TcpStream) -> F,
) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(attend(client))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// Serves a sandbox's published ports until it ends. Those that have no listener yet are bound here.
pub fn publish(sandbox: &Arc<Sandbox>, listeners: Vec<TcpListener>) {
    let (record, mut listeners) = (sandbox.record(), listeners.into_iter());
    for forward in record.spec.request.published.iter().filter(|_| record.ending().is_none()) {
        let (sandbox, forward, listener) = (sandbox.clone(), *forward, listeners.next());
        tokio::spawn(async move {
            tokio::select! {
                _ = sandbox.ended() => {}
                _ = serve(&sandbox, forward, listener) => {}
            }
        });
    }
}

async fn serve(
    sandbox: &Arc<Sandbox>,
    mut forward: Forward,
    mut listener: Option<TcpListener>,
) -> io::Result<()> {
    let mut is_told = false;
    let listener = loop {
        match listener.take().map_or_else(|| bind(&mut forward), Ok) {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut is_told, true) => {
                tracing::warn!("{}: {error:#}; the agent keeps trying", sandbox.record().title());
            }
            Err(_) => sleep(BIND_PAUSE).await,
        }
    };
    let attend = |client| {
        let sandbox = sandbox.clone();
        carry(client, move |input| async move { sandbox.connect(forward.to, input).await })
    };
    accept(listener, attend).await
}
