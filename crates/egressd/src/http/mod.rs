//! Port 80: every request on a connection is checked before a byte of it goes out.
//!
//! Each direction runs on its own, so pipelining, early replies and 100-continue work. A short
//! queue tells the inward one what the next response answers.

pub mod chunks;
pub mod frames;
mod h2;
pub mod head;
mod responses;

use std::{io, pin::pin};

use chunks::Chunks;
use futures_util::FutureExt;
use head::{Body, Lines, Request};
use model::policy::Denial;
use responses::{forbidden, own_response};
use tokio::{
    net::TcpStream,
    sync::{mpsc, oneshot},
};

use crate::{
    call::{Call, Refusal},
    inspect,
    intake::{self, ANY_SILENCE, FIRST_SILENCE, GLANCE_BYTES, Held},
    relay::{self, Pipe, Relay},
    tuning,
};

/// Requests that may be waiting for their responses; the client is not read beyond that.
const PIPELINE_DEPTH: usize = 32;

/// A response that the client is waiting for.
struct Awaited {
    to_head: bool,
    /// Told if the server agrees to leave HTTP.
    upgraded: Option<oneshot::Sender<()>>,
    /// Our own answer, which takes the response's place if it comes before that has begun.
    refusal: oneshot::Receiver<String>,
}

pub async fn serve(call: Call, client: TcpStream) -> io::Result<()> {
    let head = intake::gather(&client, &call.gate.tenant, Lines::request(), FIRST_SILENCE);
    let Some(head) = head.await? else { return Ok(()) };
    if head.as_ref().is_ok_and(|head| head.bytes == frames::PREFACE_HEAD) {
        return Box::pin(h2::serve(&call, &client)).await;
    }
    // A connection that has said nothing yet does not pay for the state of one that has.
    Box::pin(serve_requests(call, client, head)).await
}

async fn serve_requests(call: Call, client: TcpStream, head: Result<Held, Denial>) -> io::Result<()> {
    let admitted = async {
        let mut head = head?;
        let first = head::request(&mut head.bytes)?;
        if first.body != Body::Length(0) {
            tuning::acknowledge(&client).ok();
        }
        inspect::admit(&call, &first.host).await.map(|place| (first, head, place))
    };
    let (first, head) = match admitted.await {
        Ok((first, head, None)) => (first, head),
        Ok((first, head, Some(place))) => {
            return Box::pin(inspect::serve(call, client, first.host, head, place)).await;
        }
        Err(refusal) => return relay::turn_away(&client, &forbidden(&call.refuse(refusal))).await,
    };
    let server = match call.dial(&first.host).await {
        Ok(server) => server,
        Err(error) => {
            let reply = own_response("502 Bad Gateway", &call.unreachable(&first.host, &error));
            return relay::turn_away(&client, &reply).await;
        }
    };
    let relay = Relay::new(&call.gate, &call.tie, &client, &server)?;
    let (expect, expected) = mpsc::channel(PIPELINE_DEPTH);
    let outward = pin!(outward(&call, relay.outward(), first, head, expect));
    relay.run(outward, pin!(inward(&call, relay.inward(), expected))).await
}

/// For a later request. `known` has been allowed on this connection, which is cut if that changes.
async fn admit(call: &Call, head: Result<Held, Denial>, known: &str) -> Result<(Request, Held), Refusal> {
    let mut head = head?;
    let request = head::request(&mut head.bytes)?;
    if known != request.host {
        call.check(&request.host, false).await?;
    }
    Ok((request, head))
}

async fn outward(
    call: &Call,
    pipe: Pipe<'_>,
    mut request: Request,
    mut head: Held,
    expect: mpsc::Sender<Awaited>,
) -> io::Result<()> {
    // If responses can no longer be told apart, nobody takes these; requests are checked all the same.
    let announce = async |to_head, upgraded| {
        let (refuse, refusal) = oneshot::channel();
        expect.send(Awaited { to_head, upgraded, refusal }).await.ok();
        refuse
    };
    let mut may_be_the_only_one = request.body == Body::Length(0);
    let (refuse, refusal) = loop {
        let (upgraded, when_upgraded) = oneshot::channel();
        let refuse = announce(request.is_head, request.upgrade.then_some(upgraded)).await;
        pipe.send_unsettled(&std::mem::take(&mut head).bytes).await?;
        if !std::mem::take(&mut may_be_the_only_one) {
            pipe.settle()?;
        }
        if let Err(denial) = copy_body(pipe, request.body).await? {
            break (refuse, Refusal { host: Some(request.host), denial });
        }
        if request.upgrade && when_upgraded.await.is_ok() {
            return pipe.copy_rest().await;
        }
        let next = intake::gather(pipe.from, &call.gate.tenant, Lines::request(), ANY_SILENCE);
        let Some(next) = next.await? else { return pipe.finish() };
        match admit(call, next, &request.host).await {
            Ok(admitted) => (request, head) = admitted,
            Err(refusal) => {
                let (refuse, answer) = oneshot::channel();
                refuse.send(call.refuse(refusal)).ok();
                // It is sent in its turn, after the responses to earlier requests.
                expect.send(Awaited { to_head: false, upgraded: None, refusal: answer }).await.ok();
                expect.closed().await;
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        }
    };
    refuse.send(call.refuse(refusal)).ok();
    // The inward direction runs before the server can answer the end of the stream.
    tokio::task::yield_now().await;
    Err(io::ErrorKind::PermissionDenied.into())
}

async fn inward(call: &Call, pipe: Pipe<'_>, mut expected: mpsc::Receiver<Awaited>) -> io::Result<()> {
    'responses: loop {
        let awaited = tokio::select! {
            biased;
            awaited = expected.recv() => awaited,
            // The server closed an idle connection, or is saying why it will.
            more = intake::has_more(pipe.from) => if more? { None } else { return pipe.finish() },
        };
        let Some(Awaited { to_head, upgraded, refusal }) = awaited else { break };
        let mut refusal = refusal.fuse();
        loop {
            let glance = |bytes: &[u8]| (0, (head::response_length(bytes, to_head), bytes.len() as u64));
            let (length, waiting) = tokio::select! {
                biased;
                Ok(sentence) = &mut refusal => return pipe.send(&forbidden(&sentence)).await.and_then(|()| pipe.finish()),
                seen = intake::look(pipe.from, GLANCE_BYTES, glance) => seen?,
            };
            if length.is_none_or(|length| length > waiting) {
                pipe.settle()?;
            } else if expected.is_empty() && pipe.ends_after(waiting) {
                return pipe.copy_last().await;
            }
            if let Some(length) = length {
                pipe.copy(length).await?;
                break;
            }
            let mut head = Held::default();
            let whole =
                intake::gather_into(&mut head, pipe.from, &call.gate.tenant, Lines::default()).await?.is_ok();
            let response = whole.then(|| head::response(&head.bytes, to_head)).flatten();
            pipe.send(&head.bytes).await?;
            drop(head);
            match response {
                Some((101, _)) => {
                    upgraded.map(|upgraded| upgraded.send(()));
                    break 'responses;
                }
                Some((100..200, _)) => {}
                Some((_, body)) if copy_body(pipe, body).await?.is_ok() => break,
                // What the server sends is not judged, so whatever cannot be framed passes as it is.
                _ => break 'responses,
            }
        }
    }
    drop(expected);
    pipe.settle()?;
    pipe.copy_rest().await
}

/// After a denial, the first bad byte is the next to be read. A body that is cut short is the
/// business of whoever receives it, so that ends as the stream did.
async fn copy_body(pipe: Pipe<'_>, body: Body) -> io::Result<Result<(), Denial>> {
    let Body::Length(length) = body else {
        let mut chunks = Chunks::default();
        while !chunks.is_complete() {
            match intake::look(pipe.from, GLANCE_BYTES, |bytes| {
                (0, (!bytes.is_empty()).then(|| chunks.scan(bytes)))
            })
            .await?
            {
                Some(Ok(length)) => pipe.copy(length).await?,
                Some(Err(denial)) => return Ok(Err(denial)),
                None => break,
            }
        }
        return Ok(Ok(()));
    };
    pipe.copy(length).await.map(Ok)
}
