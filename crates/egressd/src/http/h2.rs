//! Cleartext HTTP/2 with prior knowledge, as gRPC clients speak it. Each request is checked.
//!
//! Some clients wait for the server's settings before they name a host, and nothing may go out
//! before that. So they get empty settings from us, and the server's later; the acknowledgement of
//! ours is the one frame that is not passed on.

use std::{io, pin::pin, time::Duration};

use base::blocking;
use futures_util::FutureExt;
use model::policy::Denial;
use tokio::{net::TcpStream, sync::oneshot};

use super::frames::{self, DATA, END_STREAM, Frame, HEADER_BYTES, HEADERS, Requests, SETTINGS, Unit};
use crate::{
    call::{Call, Refusal},
    intake::{self, ANY_SILENCE, Exactly, FIRST_SILENCE, Held},
    relay::{self, Pipe, Relay},
};

/// Clients send their settings, a window and a few priorities.
const MAX_FRAMES_BEFORE_A_REQUEST: usize = 32;

struct Client<'a> {
    call: &'a Call,
    socket: &'a TcpStream,
    requests: Requests,
    /// The last host that was allowed.
    host: Option<String>,
    owes_us_an_ack: bool,
}

enum Next {
    Pass(Frame, Held),
    /// What to tell the client before the connection ends.
    Refuse(Vec<u8>),
    End,
}

/// The first half of the preface has been taken.
pub async fn serve(call: &Call, socket: &TcpStream) -> io::Result<()> {
    let tenant = &call.gate.tenant;
    let mut client = Client { call, socket, requests: Requests::default(), host: None, owes_us_an_ack: true };
    relay::write_all(socket, &frames::frame(SETTINGS, 0, 0, &[])).await?;
    let rest = intake::gather(socket, tenant, Exactly(frames::PREFACE_REST.len()), FIRST_SILENCE);
    let Some(rest) = rest.await? else { return Ok(()) };
    let preface = rest.and_then(|rest| {
        (rest.bytes == frames::PREFACE_REST).then_some(()).ok_or(Denial::Malformed("it is not HTTP/2"))
    });
    let _table = match preface.and_then(|()| intake::charge(tenant, frames::MAX_TABLE_BYTES)) {
        Ok(charge) => charge,
        Err(denial) => return relay::turn_away(socket, &client.refuse(0, denial.into())).await,
    };

    let mut early = Vec::new();
    let (stream, host) = loop {
        let last_words = match client.next(FIRST_SILENCE).await? {
            Next::Pass(frame, unit) if frame.kind != DATA && early.len() < MAX_FRAMES_BEFORE_A_REQUEST => {
                early.push(unit);
                let Some(host) = client.host.clone() else { continue };
                break (frame.stream, host);
            }
            Next::Pass(..) => client.refuse(0, Denial::NoName.into()),
            Next::Refuse(last_words) => last_words,
            Next::End => return Ok(()),
        };
        return relay::turn_away(socket, &last_words).await;
    };
    let server = match call.dial(&host).await {
        Ok(server) => server,
        Err(error) => {
            let last_words = frames::last_words(stream, b"502", &call.unreachable(&host, &error));
            return relay::turn_away(socket, &last_words).await;
        }
    };
    let relay = Relay::new(&call.gate, &call.tie, socket, &server)?;
    let (refuse, refusal) = oneshot::channel();
    relay
        .run(pin!(client.outward(relay.outward(), early, refuse)), pin!(inward(relay.inward(), refusal)))
        .await
}

impl Client<'_> {
    fn refuse(&self, stream: u32, refusal: Refusal) -> Vec<u8> {
        frames::last_words(stream, b"403", &self.call.refuse(refusal))
    }

    async fn next(&mut self, silence: Duration) -> io::Result<Next> {
        loop {
            let unit =
                match intake::gather(self.socket, &self.call.gate.tenant, Unit::default(), silence).await? {
                    Some(Ok(unit)) => unit,
                    Some(Err(denial)) => return Ok(Next::Refuse(self.refuse(0, denial.into()))),
                    None => return Ok(Next::End),
                };
            let frame = Frame::at(&unit.bytes).ok_or(io::ErrorKind::InvalidData)?;
            return Ok(match frame.kind {
                SETTINGS if frame.flags & END_STREAM != 0 && std::mem::take(&mut self.owes_us_an_ack) => {
                    continue;
                }
                HEADERS => match self.admit(unit).await {
                    Ok(unit) => Next::Pass(frame, unit),
                    Err(refusal) => Next::Refuse(self.refuse(frame.stream, refusal)),
                },
                _ => Next::Pass(frame, unit),
            });
        }
    }

    async fn admit(&mut self, unit: Held) -> Result<Held, Refusal> {
        // A block that is made to be slow takes the decoder a good part of a second.
        let (turn, mut requests) = (
            self.call.gate.tenant.slow_work.clone().acquire_owned().await,
            std::mem::take(&mut self.requests),
        );
        let (host, requests, unit) = blocking(move || {
            let _turn = turn;
            (requests.host(&unit.bytes), requests, unit)
        })
        .await;
        self.requests = requests;
        if let Some(host) = host?.filter(|host| self.host.as_ref() != Some(host)) {
            self.call.check(&host, false).await?;
            self.host = Some(host);
        }
        Ok(unit)
    }

    async fn outward(
        mut self,
        pipe: Pipe<'_>,
        early: Vec<Held>,
        refuse: oneshot::Sender<Vec<u8>>,
    ) -> io::Result<()> {
        pipe.send(&[frames::PREFACE_HEAD, frames::PREFACE_REST].concat()).await?;
        for unit in early {
            pipe.send(&unit.bytes).await?;
        }
        loop {
            match self.next(ANY_SILENCE).await? {
                Next::Pass(frame, unit) => {
                    pipe.send(&unit.bytes).await?;
                    drop(unit);
                    pipe.copy(if frame.kind == DATA { frame.length as u64 } else { 0 }).await?;
                }
                // The server has missed a block that later ones may refer to, so the connection ends.
                Next::Refuse(last_words) => {
                    refuse.send(last_words).ok();
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                Next::End => return pipe.finish(),
            }
        }
    }
}

/// Follows the server's frames only to find a place between two for a refusal.
async fn inward(pipe: Pipe<'_>, refusal: oneshot::Receiver<Vec<u8>>) -> io::Result<()> {
    let (mut refusal, mut in_block) = (refusal.fuse(), false);
    loop {
        tokio::select! {
            biased;
            Ok(last_words) = &mut refusal, if !in_block => return pipe.send(&last_words).await.and_then(|()| pipe.finish()),
            more = intake::has_more(pipe.from) => if !more? { return pipe.finish() },
        }
        let mut header = Vec::new();
        while header.len() < HEADER_BYTES {
            let wanted = HEADER_BYTES - header.len();
            let take = |bytes: &[u8]| {
                header.extend(bytes);
                (bytes.len(), bytes.is_empty())
            };
            if intake::look(pipe.from, wanted, take).await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let frame = Frame::at(&header).ok_or(io::ErrorKind::InvalidData)?;
        in_block = frame.leaves_a_block_open();
        pipe.send(&header).await?;
        pipe.copy(frame.length as u64).await?;
    }
}
