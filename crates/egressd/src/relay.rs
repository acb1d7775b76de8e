//! Moving bytes between a sandbox and a server, so that each sees what it would without us.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::Pin,
    sync::Mutex,
    time::{Duration, Instant},
};

use base::lock;
use futures_util::FutureExt;
use rustix::net::{SendFlags, Shutdown, sockopt};
use tokio::{
    io::Interest,
    net::{TcpSocket, TcpStream},
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{gate::Gate, intake, splice, ties::Tie, tuning};

/// How long a last answer has to get through, once the connection is lost or refused.
const GRACE: Duration = Duration::from_secs(3);
/// A buffer grows only as it is read from, so a connection that has moved less is still narrow.
const BULK_BYTES: u64 = 256 << 10;
/// A connection that lasts this long gets its keep-alives, however little it has carried.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// A connection that egressd has made.
pub struct Server {
    pub stream: TcpStream,
    is_near: bool,
}

/// The caller has something to send, which then carries the handshake's last acknowledgement too.
pub async fn connect(to: SocketAddr) -> io::Result<Server> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    tuning::delay_acknowledgements(&socket)?;
    let began = Instant::now();
    let stream = socket.connect(to).await?;
    Ok(Server { stream, is_near: began.elapsed() < tuning::NEAR_TIME })
}

pub async fn write_all(to: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    write_with(to, bytes, SendFlags::empty()).await
}

async fn write_with(to: &TcpStream, mut bytes: &[u8], flags: SendFlags) -> io::Result<()> {
    while !bytes.is_empty() {
        to.writable().await?;
        bytes = &bytes[write_some(to, bytes, flags)?..];
    }
    Ok(())
}

fn write_some(to: &TcpStream, bytes: &[u8], flags: SendFlags) -> io::Result<usize> {
    to.try_io(Interest::WRITABLE, || Ok(rustix::net::send(to, bytes, flags | SendFlags::NOSIGNAL)?))
        .or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

pub fn finish(to: &TcpStream) -> io::Result<()> {
    Ok(rustix::net::shutdown(to, Shutdown::Write)?)
}

/// Makes closing the socket send a reset, so that a failure does not pass for an orderly end.
pub fn reset(stream: &TcpStream) {
    sockopt::set_socket_linger(stream, Some(Duration::ZERO)).ok();
}

/// Reads on for a moment. Closing with bytes unread would send a reset, which can destroy our last
/// words before the client has seen them.
pub async fn linger(from: &TcpStream) {
    let discard = async {
        while intake::look(from, usize::MAX, |bytes| (bytes.len(), !bytes.is_empty())).await.unwrap_or(false)
        {
        }
    };
    timeout(GRACE, discard).await.ok();
}

/// Says `last_words` to a client that has no server.
pub async fn turn_away(client: &TcpStream, last_words: &[u8]) -> io::Result<()> {
    timeout(GRACE, write_all(client, last_words)).await??;
    finish(client)?;
    linger(client).await;
    Ok(())
}

pub async fn falls_idle(limit: Duration, last_active: impl Fn() -> Instant) {
    while let Some(left) = limit.checked_sub(last_active().elapsed()) {
        sleep(left).await;
    }
}

/// One connection's two directions, which share a clock: either keeps both alive.
pub struct Relay<'a> {
    gate: &'a Gate,
    tie: &'a Tie,
    client: &'a TcpStream,
    server: &'a TcpStream,
    is_near: bool,
    meter: Mutex<Meter>,
}

struct Meter {
    last_active: Instant,
    is_settled: bool,
    received: u64,
    /// Bytes that have been passed on, and are still in the server's socket.
    untaken: usize,
    wide: Option<OwnedSemaphorePermit>,
}

/// One direction.
#[derive(Clone, Copy)]
pub struct Pipe<'a> {
    relay: &'a Relay<'a>,
    pub from: &'a TcpStream,
    to: &'a TcpStream,
}

impl<'a> Relay<'a> {
    pub fn new(
        gate: &'a Gate,
        tie: &'a Tie,
        client: &'a TcpStream,
        Server { stream: server, is_near }: &'a Server,
    ) -> io::Result<Self> {
        tuning::keep_urgent_bytes_in_line(server)?;
        Ok(Self {
            gate,
            tie,
            client,
            server,
            is_near: *is_near,
            meter: Mutex::new(Meter {
                last_active: Instant::now(),
                is_settled: false,
                received: 0,
                untaken: 0,
                wide: None,
            }),
        })
    }

    pub fn outward(&self) -> Pipe<'_> {
        Pipe { relay: self, from: self.client, to: self.server }
    }

    pub fn inward(&self) -> Pipe<'_> {
        Pipe { relay: self, from: self.server, to: self.client }
    }

    /// Runs both directions until both end, one fails, or the connection falls idle. They come pinned, or
    /// each future that wraps them would have room for another copy.
    pub async fn run(
        &self,
        outward: Pin<&mut impl Future<Output = io::Result<()>>>,
        inward: Pin<&mut impl Future<Output = io::Result<()>>>,
    ) -> io::Result<()> {
        let answered = CancellationToken::new();
        let inward = async { inward.await.map(|()| answered.cancel()) };
        // A server may answer and close before it has read everything, and that answer must arrive.
        let outward = async {
            let Err(error) = outward.await else { return Ok(()) };
            finish(self.server).ok();
            let ((), answered) = tokio::join!(linger(self.client), timeout(GRACE, answered.cancelled()));
            answered.map_err(|_| error)
        };
        // Neither direction notices this while both wait on the server.
        let client_is_gone = async {
            self.client.ready(Interest::ERROR).await.ok();
            sleep(GRACE).await;
        };
        let falls_idle = async {
            sleep(SETTLING_TIME).await;
            self.outward().settle().ok();
            falls_idle(self.gate.settings.idle_timeout, || lock(&self.meter).last_active).await;
        };
        let result = tokio::select! {
            result = async { tokio::try_join!(outward, inward) } => result.map(drop),
            () = client_is_gone => Err(ErrorKind::ConnectionReset.into()),
            () = falls_idle => Err(ErrorKind::TimedOut.into()),
        };
        result.inspect_err(|_| [self.client, self.server].into_iter().for_each(reset))
    }
}

impl Drop for Relay<'_> {
    fn drop(&mut self) {
        // To close with bytes unread would send a reset.
        intake::discard(self.server, lock(&self.meter).untaken).ok();
        // What the kernel still holds of a connection that is cut must not go out.
        if self.gate.has_cut(self.tie) {
            [self.client, self.server].into_iter().for_each(reset);
        }
    }
}

impl Pipe<'_> {
    fn count(&self, bytes: usize) {
        let Relay { gate, server, meter, .. } = self.relay;
        let mut meter = lock(meter);
        meter.last_active = Instant::now();
        if self.is_inward() && meter.received < BULK_BYTES {
            meter.received += bytes as u64;
            if meter.received >= BULK_BYTES {
                meter.wide = gate.tenant.wide_connections.clone().try_acquire_owned().ok();
                let resized = match meter.wide {
                    Some(_) if self.relay.is_near => tuning::widen(self.to).and(tuning::fit_near(server)),
                    Some(_) => tuning::widen(self.to),
                    None => tuning::narrow(server),
                };
                resized.ok();
            }
        }
        if self.is_inward() && meter.wide.is_some() {
            tuning::rein_in(server);
        }
    }

    /// Gives the server's socket its options, which one short request and its response can do without.
    pub fn settle(&self) -> io::Result<()> {
        let was_settled = std::mem::replace(&mut lock(&self.relay.meter).is_settled, true);
        if was_settled { Ok(()) } else { tuning::settle(self.relay.server) }
    }

    pub async fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.send_unsettled(bytes).await?;
        self.settle()
    }

    /// For a first request that may be the only one. The caller settles if there turns out to be more.
    pub async fn send_unsettled(&self, bytes: &[u8]) -> io::Result<()> {
        self.count(bytes.len());
        write_with(self.to, bytes, self.flags()).await
    }

    fn is_inward(&self) -> bool {
        std::ptr::eq(self.from, self.relay.server)
    }

    fn is_ending(&self) -> bool {
        let known = self.is_inward().then(|| self.from.ready(Interest::READABLE).now_or_never()?.ok());
        known.flatten().is_some_and(|ready| ready.is_read_closed() && !ready.is_error())
    }

    /// Once the server has closed, all that it sent goes on at once, and the end can share its last packet.
    fn flags(&self) -> SendFlags {
        if self.is_ending() { SendFlags::MORE } else { SendFlags::empty() }
    }

    /// How many bytes of a download went without being copied.
    async fn splice(&self, limit: usize) -> io::Result<usize> {
        let is_wide = self.is_inward() && lock(&self.relay.meter).wide.is_some();
        if !is_wide || limit <= intake::GLANCE_BYTES {
            return Ok(0);
        }
        match splice::pass_on(self.from, self.to, limit).await? {
            0 if intake::has_more(self.from).await? => splice::pass_on(self.from, self.to, limit).await,
            moved => Ok(moved),
        }
    }

    /// Passes on up to `limit` bytes; `None` at the end of the stream.
    async fn step(&self, limit: usize) -> io::Result<Option<usize>> {
        self.to.writable().await?;
        if let moved @ 1.. = self.splice(limit).await? {
            return Ok(Some(moved));
        }
        let copied = intake::look(self.from, limit, |bytes| {
            let written = (!bytes.is_empty()).then(|| write_some(self.to, bytes, self.flags())).transpose();
            (*written.as_ref().ok().and_then(Option::as_ref).unwrap_or(&0), written)
        });
        copied.await?
    }

    /// Copies `limit` bytes, or fewer if the stream ends.
    pub async fn copy(&self, mut limit: u64) -> io::Result<()> {
        while limit > 0 {
            let Some(written) = self.step(limit.try_into().unwrap_or(usize::MAX)).await? else { break };
            self.count(written);
            limit -= written as u64;
            if written >= intake::MAX_HEAD_BYTES / 2 {
                // A download must not keep other sandboxes' requests waiting for the thread.
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    /// Whether the server has closed, and `length` bytes are all that is left of its stream.
    pub fn ends_after(&self, length: u64) -> bool {
        self.is_ending() && rustix::io::ioctl_fionread(self.from) == Ok(length)
    }

    /// Passes on those bytes, which must fit a glance, and the end. They are taken only when the relay is
    /// dropped, because to take them now would send an acknowledgement that our own end can carry.
    pub async fn copy_last(&self) -> io::Result<()> {
        let copied = intake::look(self.from, intake::GLANCE_BYTES, |bytes| {
            // An error comes again in the ordinary copy.
            let written = write_some(self.to, bytes, SendFlags::MORE).unwrap_or(0);
            if written == bytes.len() { (0, Some(written)) } else { (written, None) }
        });
        let Some(whole) = copied.await? else { return self.copy_rest().await };
        self.count(whole);
        lock(&self.relay.meter).untaken = whole;
        self.finish()
    }

    /// Copies to the end of the stream, and passes that end on.
    pub async fn copy_rest(&self) -> io::Result<()> {
        self.copy(u64::MAX).await?;
        self.finish()
    }

    pub fn finish(&self) -> io::Result<()> {
        finish(self.to)
            .or_else(|error| if error.kind() == ErrorKind::NotConnected { Ok(()) } else { Err(error) })
    }
}
