//! The sockets and the tasks of one inspected connection, which end together.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Instant,
};

use base::lock;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::task::TaskTracker;

use crate::{call::Call, intake::Held, relay};

#[derive(Clone)]
pub struct Connection {
    pub call: Arc<Call>,
    tasks: TaskTracker,
    last_active: Arc<Mutex<Instant>>,
}

impl Connection {
    pub fn new(call: Call) -> Self {
        Self {
            call: Arc::new(call),
            tasks: TaskTracker::new(),
            last_active: Arc::new(Mutex::new(Instant::now())),
        }
    }

    pub fn spawn(&self, work: impl Future + Send + 'static) {
        let call = self.call.clone();
        self.tasks.spawn(async move { drop(call.tie.cut.run_until_cancelled(work).await) });
    }

    pub async fn tasks_ended(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub async fn falls_idle(&self) {
        relay::falls_idle(self.call.gate.settings.idle_timeout, || *lock(&self.last_active)).await;
    }
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Connection {
    fn execute(&self, work: F) {
        self.spawn(work);
    }
}

pub struct Socket {
    stream: TcpStream,
    /// What was read of it before it was known to be inspected.
    taken: Held,
    connection: Connection,
}

impl Socket {
    pub fn new(stream: TcpStream, taken: Held, connection: Connection) -> Self {
        Self { stream, taken, connection }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let Call { gate, tie, .. } = &*self.connection.call;
        if gate.has_cut(tie) {
            relay::reset(&self.stream);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.taken.bytes.is_empty() {
            self.taken = Held::default();
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        let length = buffer.remaining().min(self.taken.bytes.len());
        buffer.put_slice(self.taken.bytes.drain(..length).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        *lock(&self.connection.last_active) = Instant::now();
        Pin::new(&mut self.stream).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
