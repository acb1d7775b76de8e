//! Carrying a tunnel's connections between the sandbox's helper and the client. All that the helper sends is only passed on.

use std::{sync::Arc, time::Duration};

use base::lock;
use guest::protocol::{ALL_STREAMS, Bytes, CHUNK_BYTES, Message};
use host::clock;
use node::session::{Replies, Session, SessionError};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tonic::{Status, Streaming};
use wire::pb::{
    relay::{Pong, StreamClose, StreamData, StreamOpen, TunnelFrame, tunnel_frame::Payload},
    tunnel::{
        TunnelSessionEventReasonCode as Reason, TunnelSessionEventType as Kind, TunnelSessionStatus as Stage,
    },
};

use super::tunnel::{Peer, Tunnel};

/// A connection waits this long for a client, as the contract has it.
const PEER_TIME: Duration = Duration::from_secs(30);
/// Before the helper is asked to listen again.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// In each direction. Beyond that, the sender waits.
pub const QUEUED_FRAMES: usize = 8;

fn frame(payload: Payload) -> Result<TunnelFrame, Status> {
    Ok(TunnelFrame { payload: Some(payload) })
}

impl Tunnel {
    pub async fn listen(&self) -> Result<Session, SessionError> {
        let session = self.sandbox.open_port(&Message::Listen { port: self.terms().port }).await?;
        self.note(Kind::NodeStatus, Reason::NodeRunning, Some(Stage::Running), "");
        Ok(session)
    }

    /// Until it is revoked, expires, or loses its sandbox.
    pub async fn run(&self, mut first: Option<Session>) {
        let carried = async {
            loop {
                let session = match first.take() {
                    Some(session) => Ok(session),
                    None => self.listen().await,
                };
                let error = match session {
                    Ok(session) => self.carry(session).await,
                    Err(error) => error,
                };
                self.peer.send_replace(None).inspect(|peer| peer.replaced.cancel());
                self.note(Kind::NodeStatus, Reason::NodeDegraded, Some(Stage::Degraded), &error.to_string());
                sleep(RETRY_PAUSE).await;
            }
        };
        let expired = async {
            let mut terms = self.terms.subscribe();
            loop {
                let left = terms.borrow_and_update().expires_ms.saturating_sub(clock::unix_millis());
                if timeout(Duration::from_millis(left), terms.changed()).await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.ended.cancelled() => {}
            _ = self.sandbox.ended() => self.note(Kind::Revoked, Reason::AllocationEnded, Some(Stage::Revoked), "its sandbox has ended"),
            () = expired => self.note(Kind::Expired, Reason::SessionExpired, Some(Stage::Expired), "it was not renewed"),
            () = carried => {}
        }
        self.peer.send_replace(None);
    }

    async fn carry(&self, Session { mut replies, mut requests, side: _side }: Session) -> SessionError {
        let (inward, mut queued) = mpsc::channel(QUEUED_FRAMES);
        *lock(&self.inward) = Some(inward);
        let written = async {
            while let Some(message) = queued.recv().await {
                requests.send(&message).await.ok();
            }
            SessionError::Broken
        };
        tokio::select! {
            error = written => error,
            error = self.outward(&mut replies) => error,
        }
    }

    async fn outward(&self, replies: &mut Replies) -> SessionError {
        let mut peers = self.peer.subscribe();
        loop {
            let (stream_id, payload) = match replies.next().await {
                Ok(Message::Accepted { stream: stream_id }) => {
                    timeout(PEER_TIME, peers.wait_for(Option::is_some)).await.ok();
                    (stream_id, Payload::StreamOpen(StreamOpen { stream_id }))
                }
                Ok(Message::StreamData { stream: stream_id, bytes }) => {
                    lock(&self.bytes)[1] += bytes.0.len() as u64;
                    (stream_id, Payload::StreamData(StreamData { stream_id, data: bytes.0 }))
                }
                Ok(Message::StreamEnd { stream: stream_id }) => {
                    (stream_id, Payload::StreamClose(StreamClose { stream_id, error: String::new() }))
                }
                Ok(_) => return SessionError::Broken,
                Err(error) => return error,
            };
            let peer = peers.borrow().clone();
            let sent = async {
                peer.as_ref()?
                    .replaced
                    .run_until_cancelled(peer.as_ref()?.frames.send(frame(payload)))
                    .await?
                    .ok()
            };
            if sent.await.is_none() {
                self.tell_the_helper(Message::StreamEnd { stream: stream_id }).await;
            }
        }
    }

    async fn tell_the_helper(&self, message: Message) {
        let Some(inward) = lock(&self.inward).clone() else { return };
        inward.send(message).await.ok();
    }

    /// One client's call. The connections that it had end with it.
    pub async fn attend(self: Arc<Self>, mut frames: Streaming<TunnelFrame>, peer: Peer) {
        if let Some(before) = self.peer.send_replace(None) {
            before.replaced.cancel();
            self.ended
                .run_until_cancelled(self.tell_the_helper(Message::StreamEnd { stream: ALL_STREAMS }))
                .await;
        }
        self.peer.send_replace(Some(peer.clone())).inspect(|crossed| crossed.replaced.cancel());
        self.note(Kind::ClientConnected, Reason::ClientConnected, None, "");
        let inward = async {
            while let Ok(Some(TunnelFrame { payload })) = frames.message().await {
                match payload {
                    Some(Payload::StreamData(StreamData { stream_id, data })) => {
                        lock(&self.bytes)[0] += data.len() as u64;
                        for piece in data.chunks(CHUNK_BYTES) {
                            self.tell_the_helper(Message::StreamData {
                                stream: stream_id,
                                bytes: Bytes(piece.into()),
                            })
                            .await;
                        }
                    }
                    Some(Payload::StreamClose(close)) => {
                        self.tell_the_helper(Message::StreamEnd { stream: close.stream_id }).await
                    }
                    // If the queue is full, the client has frames enough to show that this side is alive.
                    Some(Payload::Ping(ping)) => {
                        drop(peer.frames.try_send(frame(Payload::Pong(Pong { id: ping.id }))))
                    }
                    _ => {}
                }
            }
        };
        tokio::select! {
            biased;
            () = self.ended.cancelled() => return drop(peer.frames.try_send(Err(Status::permission_denied("the tunnel has ended")))),
            () = peer.replaced.cancelled() => return,
            () = peer.frames.closed() => {}
            () = inward => {}
        }
        let is_still_it = |current: &mut Peer| current.frames.same_channel(&peer.frames);
        if self.peer.send_if_modified(|current| current.take_if(is_still_it).is_some()) {
            self.note(Kind::ClientDisconnected, Reason::ClientDisconnected, None, "");
            self.ended
                .run_until_cancelled(self.tell_the_helper(Message::StreamEnd { stream: ALL_STREAMS }))
                .await;
        }
    }
}
