//! `TunnelControl` and `TunnelRelay`. The node is its own relay, on the listener that the client has called.

use std::{ops::Range, time::Duration};

use base::random;
use futures_util::StreamExt;
use host::{clock, facts};
use model::{config::DEFAULT_SOCKET, sandbox::Phase};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use wire::pb::{
    relay::{TunnelFrame, tunnel_frame::Payload, tunnel_relay_server::TunnelRelay},
    tunnel::{
        self as pb, TunnelSessionEventReasonCode as Reason, TunnelSessionEventType as Kind,
        TunnelSessionStatus as Stage, tunnel_control_server::TunnelControl,
    },
};

use super::{
    Api, Caller, Replies, Reply,
    dialects::{Speaker, reply},
    errors::OrStatus,
    tunnels::{
        relay, start, store,
        tunnel::{self, ID_PREFIX, MAX_EVENTS, Peer, Terms, Tunnel},
    },
};

/// These four are the contract's.
const RANDOM_PORTS: Range<u16> = 20_000..60_000;
const DEFAULT_TTL: Duration = Duration::from_secs(30 * 60);
const OPEN_TIME: Duration = Duration::from_secs(10);
const DEFAULT_EVENTS: usize = 50;

fn expiry(ttl: Option<impl TryInto<Duration>>) -> u64 {
    let ttl = ttl
        .and_then(|ttl| ttl.try_into().ok())
        .filter(|ttl: &Duration| !ttl.is_zero())
        .unwrap_or(DEFAULT_TTL);
    clock::unix_millis() + ttl.as_secs().clamp(60, 24 * 3600) * 1000
}

fn event_limit(wanted: i32) -> usize {
    usize::try_from(wanted).ok().filter(|limit| *limit > 0).unwrap_or(DEFAULT_EVENTS).min(MAX_EVENTS)
}

impl Api {
    fn session(&self, tunnel: &Tunnel, speaker: &Speaker) -> pb::TunnelSession {
        let config = &self.node.config;
        let called =
            speaker.authority.as_ref().filter(|called| called.port().is_some()).map(ToString::to_string);
        let relay = match (&self.caller, config.api.listen) {
            (Caller::Pod, _) => format!("unix:{DEFAULT_SOCKET}"),
            (Caller::Client, Some(listener)) => called.unwrap_or_else(|| facts::reachable_at(listener)),
            _ => format!("unix:{}", config.socket.display()),
        };
        tunnel.describe(&config.node_id, &relay)
    }

    /// `wrap` is given the session, and may add up to [`MAX_EVENTS`] events.
    fn about<T>(
        &self,
        tunnel: &Tunnel,
        speaker: &Speaker,
        wrap: impl FnOnce(Option<pb::TunnelSession>) -> T,
    ) -> Reply<T> {
        Ok(reply(
            wrap(Some(self.session(tunnel, speaker))),
            [tunnel.sandbox.record().dialect(); 1 + MAX_EVENTS],
        ))
    }
}

#[tonic::async_trait]
impl TunnelControl for Api {
    async fn create_tunnel_session(
        &self,
        request: Request<pb::CreateTunnelSessionRequest>,
    ) -> Reply<pb::CreateTunnelSessionResponse> {
        let (speaker, wanted) = (Speaker::of(&request), request.into_inner());
        let at_random = || {
            RANDOM_PORTS.start + u16::from_ne_bytes(random::bytes()) % (RANDOM_PORTS.end - RANDOM_PORTS.start)
        };
        let port = wanted
            .remote_port
            .map_or_else(|| Some(at_random()), |port| u16::try_from(port).ok().filter(|port| *port > 0));
        let port = port.ok_or_else(|| Status::invalid_argument("remote_port must be from 1 to 65535"))?;
        let sandbox = self.named_run(&wanted.allocation_id)?;
        let record = sandbox.started().await;
        if record.phase != Phase::Active {
            return Err(Status::failed_precondition("the sandbox is not running"));
        }
        let client_token = hex::encode(random::bytes::<32>());
        let terms = Terms {
            id: format!("{ID_PREFIX}{}", random::id()),
            port,
            token_digest: tunnel::digest(&client_token),
            created_ms: clock::unix_millis(),
            expires_ms: expiry(wanted.ttl),
        };
        let tunnel = Tunnel::new(sandbox, terms, self.node.machine.layout.sandbox(&record.id));
        self.tunnels.add(&tunnel)?;
        // Also if the caller goes away, since nobody would then have its token.
        let unless_started = tunnel.ended.clone().drop_guard();
        let opened = async { tokio::try_join!(async { tunnel.listen().await.or_status() }, store(&tunnel)) };
        let (session, ()) = opened.await.inspect_err(|refusal| {
            tunnel.note(Kind::NodeStatus, Reason::NodeFailed, Some(Stage::Failed), refusal.message());
            start(tunnel.clone(), None);
        })?;
        unless_started.disarm();
        start(tunnel.clone(), Some(session));
        self.about(&tunnel, &speaker, |session| pb::CreateTunnelSessionResponse { session, client_token })
    }

    async fn get_tunnel_session(
        &self,
        request: Request<pb::GetTunnelSessionRequest>,
    ) -> Reply<pb::GetTunnelSessionResponse> {
        let tunnel = self.tunnels.find(self.owner(), &request.get_ref().session_id)?;
        self.about(&tunnel, &Speaker::of(&request), |session| pb::GetTunnelSessionResponse { session })
    }

    async fn list_tunnel_sessions(
        &self,
        request: Request<pb::ListTunnelSessionsRequest>,
    ) -> Reply<pb::ListTunnelSessionsResponse> {
        let (speaker, wanted, mut all) =
            (Speaker::of(&request), request.into_inner(), self.tunnels.seen_by(self.owner()));
        all.retain(|tunnel| {
            let record = tunnel.sandbox.record();
            ["", record.allocation_id()].contains(&&*wanted.allocation_id)
                && ["", &record.namespace].contains(&&*wanted.namespace)
                && self.is_this_node(&wanted.node_id)
                && (wanted.include_terminal || !tunnel.ended.is_cancelled())
        });
        let sessions = all.iter().map(|tunnel| self.session(tunnel, &speaker)).collect();
        Ok(reply(
            pb::ListTunnelSessionsResponse { sessions },
            all.iter().map(|tunnel| tunnel.sandbox.record().dialect()),
        ))
    }

    async fn list_tunnel_session_events(
        &self,
        request: Request<pb::ListTunnelSessionEventsRequest>,
    ) -> Reply<pb::ListTunnelSessionEventsResponse> {
        let pb::ListTunnelSessionEventsRequest { session_id, limit } = request.into_inner();
        Ok(Response::new(pb::ListTunnelSessionEventsResponse {
            events: self.tunnels.find(self.owner(), &session_id)?.events(event_limit(limit)),
        }))
    }

    async fn inspect_tunnel_session(
        &self,
        request: Request<pb::InspectTunnelSessionRequest>,
    ) -> Reply<pb::InspectTunnelSessionResponse> {
        let tunnel = self.tunnels.find(self.owner(), &request.get_ref().session_id)?;
        let events = tunnel.events(event_limit(request.get_ref().event_limit));
        self.about(&tunnel, &Speaker::of(&request), |session| pb::InspectTunnelSessionResponse {
            session,
            events,
        })
    }

    async fn revoke_tunnel_session(
        &self,
        request: Request<pb::RevokeTunnelSessionRequest>,
    ) -> Reply<pb::RevokeTunnelSessionResponse> {
        let tunnel = self.tunnels.find(self.owner(), &request.get_ref().session_id)?;
        tunnel.note(Kind::Revoked, Reason::ManualRevoke, Some(Stage::Revoked), &request.get_ref().reason);
        store(&tunnel).await?;
        self.about(&tunnel, &Speaker::of(&request), |session| pb::RevokeTunnelSessionResponse { session })
    }

    async fn renew_tunnel_session(
        &self,
        request: Request<pb::RenewTunnelSessionRequest>,
    ) -> Reply<pb::RenewTunnelSessionResponse> {
        let (speaker, wanted) = (Speaker::of(&request), request.into_inner());
        let tunnel = self.tunnels.find(self.owner(), &wanted.session_id)?;
        tunnel.check_token(&wanted.client_token)?;
        if tunnel.ended.is_cancelled() {
            return Err(Status::failed_precondition("the tunnel has ended"));
        }
        tunnel.terms.send_modify(|terms| terms.expires_ms = expiry(wanted.ttl));
        tunnel.note(Kind::Renewed, Reason::SessionRenewed, None, "");
        store(&tunnel).await?;
        self.about(&tunnel, &speaker, |session| pb::RenewTunnelSessionResponse { session })
    }
}

#[tonic::async_trait]
impl TunnelRelay for Api {
    type ConnectPeerStream = Replies<TunnelFrame>;

    async fn connect_peer(&self, request: Request<Streaming<TunnelFrame>>) -> Reply<Self::ConnectPeerStream> {
        let mut frames = request.into_inner();
        let first = timeout(OPEN_TIME, frames.message()).await.unwrap_or(Ok(None))?;
        let Some(Payload::PeerOpen(open)) = first.and_then(|frame| frame.payload) else {
            return Err(Status::invalid_argument("the first frame must be a peer_open, within 10 s"));
        };
        let tunnel = self.tunnels.find(self.owner(), &open.session_id)?;
        tunnel.check_token(&open.token)?;
        if open.peer_kind() != pb::TunnelPeerKind::Client || tunnel.ended.is_cancelled() {
            return Err(Status::permission_denied(
                "only a client may connect, and only to a tunnel that has not ended",
            ));
        }
        let (sender, replies) = mpsc::channel(relay::QUEUED_FRAMES);
        tokio::spawn(tunnel.attend(frames, Peer { frames: sender, replaced: Default::default() }));
        Ok(Response::new(ReceiverStream::new(replies).boxed()))
    }
}
