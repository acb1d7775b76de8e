//! Port 80: every request on a connection is checked before a byte of it goes out.
//!
//! Each direction runs on its own, so pipelining, early replies and 100-continue work. A short
//! queue tells the inward one what the next response answers.

mod head;

use std::{io, net::SocketAddr};

use head::{Body, Request};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{
    gate::{Denial, Gate, dial},
    relay::{self, HEAD_TIME, MAX_HEAD_BYTES, Reader, Relay, Writer},
};

/// Requests that may be waiting for their responses; the client is not read beyond that.
const PIPELINE_DEPTH: usize = 32;

enum Awaited {
    /// `upgraded` is told if the server agrees to leave HTTP.
    Response { to_head: bool, upgraded: Option<oneshot::Sender<()>> },
    /// Sent in its turn, after the responses to earlier requests.
    Refusal(Denial),
}

struct Connection {
    gate: Gate,
    destination: SocketAddr,
    relay: Relay,
}

pub async fn serve(gate: Gate, client: TcpStream, destination: SocketAddr) -> io::Result<()> {
    let connection = Connection { gate, destination, relay: Relay::new() };
    let (mut from_client, to_client) = relay::split(client);
    let first = match connection.next_request(&mut from_client).await? {
        Ok(request) => request,
        Err(denial) => return relay::refuse(from_client, to_client, &forbidden(&denial)).await,
    };
    let (from_server, to_server) = match dial(destination).await {
        Ok(server) => relay::split(server),
        Err(error) => {
            let reply = own_response(
                "502 Bad Gateway",
                &format!("cannot connect to {} at {destination}: {error}", first.host),
            );
            return relay::refuse(from_client, to_client, &reply).await;
        }
    };
    let (expect, expected) = mpsc::channel(PIPELINE_DEPTH);
    let outward = connection.outward(first, from_client, to_server, expect);
    connection.relay.run(outward, connection.inward(from_server, to_client, expected)).await
}

impl Connection {
    async fn next_request(&self, from: &mut Reader) -> io::Result<Result<Request, Denial>> {
        let bytes = timeout(HEAD_TIME, read_head(from)).await??;
        if bytes.len() >= MAX_HEAD_BYTES {
            return Ok(Err(Denial::Malformed("its head is over the limit of 64 KiB")));
        }
        Ok(match head::request(&bytes) {
            Ok(request) => self.gate.check(&request.host, self.destination).await.map(|()| request),
            Err(denial) => Err(denial),
        })
    }

    async fn outward(
        &self,
        mut request: Request,
        mut from: Reader,
        mut to: Writer,
        expect: mpsc::Sender<Awaited>,
    ) -> io::Result<()> {
        loop {
            let (upgraded, when_upgraded) = oneshot::channel();
            let awaited =
                Awaited::Response { to_head: request.is_head, upgraded: request.upgrade.then_some(upgraded) };
            if expect.send(awaited).await.is_err() {
                return Ok(());
            }
            let sent = async {
                self.relay.send(&mut to, &request.bytes).await?;
                self.copy_body(request.body, &mut from, &mut to).await
            };
            if sent.await.is_err() {
                // The server may have answered early and closed; its answer must still get through.
                to.shutdown().await.ok();
                relay::linger(&mut from).await;
                return Ok(());
            }
            if request.upgrade && when_upgraded.await.is_ok() {
                return self.relay.copy_rest(&mut from, &mut to).await;
            }
            if from.fill_buf().await?.is_empty() {
                return to.shutdown().await;
            }
            match self.next_request(&mut from).await? {
                Ok(next) => request = next,
                Err(denial) => {
                    expect.send(Awaited::Refusal(denial)).await.ok();
                    expect.closed().await;
                    relay::linger(&mut from).await;
                    return Ok(());
                }
            }
        }
    }

    async fn inward(
        &self,
        mut from: Reader,
        mut to: Writer,
        mut expected: mpsc::Receiver<Awaited>,
    ) -> io::Result<()> {
        'responses: loop {
            let awaited = tokio::select! {
                biased;
                awaited = expected.recv() => awaited,
                // The server closed an idle connection, or is saying why it will.
                _ = from.fill_buf() => None,
            };
            let (to_head, upgraded) = match awaited {
                Some(Awaited::Response { to_head, upgraded }) => (to_head, upgraded),
                Some(Awaited::Refusal(denial)) => {
                    self.relay.send(&mut to, &forbidden(&denial)).await?;
                    return to.shutdown().await;
                }
                None => break,
            };
            loop {
                let bytes = read_head(&mut from).await?;
                self.relay.send(&mut to, &bytes).await?;
                match head::response(&bytes, to_head) {
                    (101, _) => {
                        upgraded.map(|upgraded| upgraded.send(()));
                        break 'responses;
                    }
                    (100..200, _) => {}
                    (_, Body::UntilClose) => break 'responses,
                    (_, body) => break self.copy_body(body, &mut from, &mut to).await?,
                }
            }
        }
        drop(expected);
        self.relay.copy_rest(&mut from, &mut to).await
    }

    async fn copy_body(&self, body: Body, from: &mut Reader, to: &mut Writer) -> io::Result<()> {
        let broken = || io::Error::from(io::ErrorKind::InvalidData);
        match body {
            Body::Length(length) if self.relay.copy(from, to, length).await? > 0 => Err(broken()),
            Body::Length(_) => Ok(()),
            Body::UntilClose => self.relay.copy_rest(from, to).await,
            Body::Chunked => loop {
                let line = read_line(from, MAX_HEAD_BYTES).await?;
                let size = head::chunk_size(&line).ok_or_else(broken)?;
                self.relay.send(to, &line).await?;
                if size == 0 {
                    return self.copy_trailers(from, to).await;
                }
                if self.relay.copy(from, to, size).await? > 0 || read_line(from, 2).await? != b"\r\n" {
                    return Err(broken());
                }
                self.relay.send(to, b"\r\n").await?;
            },
        }
    }

    async fn copy_trailers(&self, from: &mut Reader, to: &mut Writer) -> io::Result<()> {
        let bytes = read_block(from, Vec::new()).await?;
        if !head::are_trailers(&bytes) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.relay.send(to, &bytes).await
    }
}

async fn read_line(from: &mut Reader, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(max_bytes as u64).read_until(b'\n', &mut line).await.map(|_| line)
}

/// A start line and headers. One empty line before them is dropped, as servers do.
async fn read_head(from: &mut Reader) -> io::Result<Vec<u8>> {
    let mut start = read_line(from, MAX_HEAD_BYTES).await?;
    if start == b"\r\n" {
        start = read_line(from, MAX_HEAD_BYTES).await?;
    }
    read_block(from, start).await
}

/// Adds lines to `block` up to an empty one, the size limit or the end of the stream.
async fn read_block(from: &mut Reader, mut block: Vec<u8>) -> io::Result<Vec<u8>> {
    loop {
        let line = read_line(from, MAX_HEAD_BYTES - block.len()).await?;
        block.extend(&line);
        if matches!(&line[..], b"" | b"\n" | b"\r\n") {
            return Ok(block);
        }
    }
}

fn forbidden(denial: &Denial) -> Vec<u8> {
    own_response("403 Forbidden", &denial.to_string())
}

fn own_response(status: &str, reason: &str) -> Vec<u8> {
    let body = format!("holdfast: {reason}\n");
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    format!("{head}\r\n\r\n{body}").into_bytes()
}
