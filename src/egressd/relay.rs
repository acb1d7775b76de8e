//! Moving bytes between a sandbox and a server.

use std::{
    io,
    sync::Mutex,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use crate::host::lock;

/// A ClientHello or an HTTP head must be complete within this size and this time.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const HEAD_TIME: Duration = Duration::from_secs(10);
/// With no byte in either direction. Generous, for long polls and slow model replies.
const IDLE_TIME: Duration = Duration::from_secs(3600);
const BUFFER_BYTES: usize = 32 << 10;

pub type Reader = BufReader<OwnedReadHalf>;
pub type Writer = OwnedWriteHalf;

pub fn split(stream: TcpStream) -> (Reader, Writer) {
    let (reader, writer) = stream.into_split();
    (BufReader::with_capacity(BUFFER_BYTES, reader), writer)
}

/// One connection's two directions, which share a clock: either keeps both alive.
pub struct Relay {
    last_active: Mutex<Instant>,
}

impl Relay {
    pub fn new() -> Self {
        Self { last_active: Mutex::new(Instant::now()) }
    }

    /// Runs both directions until both end, one fails, or the connection falls idle.
    pub async fn run(
        &self,
        outward: impl Future<Output = io::Result<()>>,
        inward: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let idle = async {
            loop {
                let quiet = lock(&self.last_active).elapsed();
                let Some(left) = IDLE_TIME.checked_sub(quiet) else { return };
                tokio::time::sleep(left).await;
            }
        };
        tokio::select! {
            result = async { tokio::try_join!(outward, inward) } => result.map(drop),
            () = idle => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    pub async fn send(&self, to: &mut Writer, bytes: &[u8]) -> io::Result<()> {
        *lock(&self.last_active) = Instant::now();
        to.write_all(bytes).await
    }

    /// Copies up to `limit` bytes, and returns how many were missing at the end of the stream.
    pub async fn copy(&self, from: &mut Reader, to: &mut Writer, mut limit: u64) -> io::Result<u64> {
        while limit > 0 {
            let bytes = from.fill_buf().await?;
            let length = bytes.len().min(usize::try_from(limit).unwrap_or(usize::MAX));
            if length == 0 {
                break;
            }
            self.send(to, &bytes[..length]).await?;
            from.consume(length);
            limit -= length as u64;
        }
        Ok(limit)
    }

    /// Copies to the end of the stream, and passes that end on.
    pub async fn copy_rest(&self, from: &mut Reader, to: &mut Writer) -> io::Result<()> {
        self.copy(from, to, u64::MAX).await?;
        to.shutdown().await
    }
}

/// Reads on for a moment after a refusal. Closing with bytes unread would send a reset, which
/// can destroy the refusal before the client has seen it.
pub async fn linger(from: &mut Reader) {
    tokio::time::timeout(Duration::from_secs(2), tokio::io::copy_buf(from, &mut tokio::io::sink()))
        .await
        .ok();
}

pub async fn refuse(mut from: Reader, mut to: Writer, refusal: &[u8]) -> io::Result<()> {
    to.write_all(refusal).await?;
    to.shutdown().await?;
    linger(&mut from).await;
    Ok(())
}
