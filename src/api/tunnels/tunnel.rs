//! What is known of one tunnel. Its terms are in its sandbox's directory, so that it outlives the agent.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use base::{files, lock};
use host::clock;
use node::Sandbox;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use wire::pb::{
    relay::TunnelFrame,
    tunnel::{
        self as pb, TunnelSessionEventReasonCode as Reason, TunnelSessionEventType as Kind,
        TunnelSessionStatus as Stage,
    },
};

pub const ID_PREFIX: &str = "tun-";
/// The most that the contract lets a client ask for.
pub const MAX_EVENTS: usize = 500;

#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub id: String,
    pub port: u16,
    pub token_digest: String,
    pub created_ms: u64,
    pub expires_ms: u64,
}

pub fn digest(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

/// A client's call of `ConnectPeer`.
#[derive(Clone)]
pub struct Peer {
    pub frames: mpsc::Sender<Result<TunnelFrame, Status>>,
    pub replaced: CancellationToken,
}

pub struct Tunnel {
    pub sandbox: Arc<Sandbox>,
    pub terms: watch::Sender<Terms>,
    pub peer: watch::Sender<Option<Peer>>,
    /// To the helper, while it listens.
    pub inward: Mutex<Option<mpsc::Sender<guest::protocol::Message>>>,
    /// Into the sandbox, and out of it.
    pub bytes: Mutex<[u64; 2]>,
    pub ended: CancellationToken,
    pub file: PathBuf,
    storing: Mutex<()>,
    /// The newest first. Each has the stage that it left.
    events: Mutex<VecDeque<pb::TunnelSessionEvent>>,
}

impl Tunnel {
    pub fn new(sandbox: Arc<Sandbox>, terms: Terms, dir: PathBuf) -> Arc<Self> {
        let (peer, inward, bytes, ended, events, storing) = Default::default();
        let file = dir.join(&terms.id);
        let tunnel = Self {
            sandbox,
            terms: watch::Sender::new(terms),
            peer,
            inward,
            bytes,
            ended,
            file,
            events,
            storing,
        };
        tunnel.note(Kind::Created, Reason::SessionCreated, Some(Stage::Pending), "");
        Arc::new(tunnel)
    }

    pub fn terms(&self) -> Terms {
        self.terms.borrow().clone()
    }

    /// Blocks.
    pub fn store(&self) -> anyhow::Result<()> {
        let _turn = lock(&self.storing);
        if self.ended.is_cancelled() {
            files::remove(&self.file)
        } else {
            files::replace(&self.file, serde_json::to_vec(&self.terms())?)
        }
    }

    pub fn check_token(&self, token: &str) -> Result<(), Status> {
        let is_right = digest(token) == self.terms.borrow().token_digest;
        is_right.then_some(()).ok_or_else(|| Status::permission_denied("that is not this tunnel's token"))
    }

    /// Nothing follows the event that ends it.
    pub fn note(&self, kind: Kind, reason_code: Reason, stage: Option<Stage>, reason: &str) {
        let (mut events, terms, [bytes_in, bytes_out]) =
            (lock(&self.events), self.terms(), lock(&self.bytes).map(wire::signed));
        if self.ended.is_cancelled() {
            return;
        }
        let (last_id, last_stage) =
            events.front().map(|last| (last.event_id, last.status())).unwrap_or_default();
        let is_of_the_client = matches!(kind, Kind::ClientConnected | Kind::ClientDisconnected);
        events.push_front(pb::TunnelSessionEvent {
            event_id: last_id + 1,
            session_id: terms.id,
            event_type: kind.into(),
            status: stage.unwrap_or(last_stage).into(),
            reason: base::text::clip(reason, 256),
            bound_addr: format!("127.0.0.1:{}", terms.port),
            created_at: Some(wire::timestamp(clock::unix_millis())),
            reason_code: reason_code.into(),
            relay_id: String::new(),
            peer_kind: if is_of_the_client {
                pb::TunnelPeerKind::Client
            } else {
                pb::TunnelPeerKind::Unspecified
            }
            .into(),
            bytes_in,
            bytes_out,
        });
        events.truncate(MAX_EVENTS);
        if matches!(stage, Some(Stage::Revoked | Stage::Expired | Stage::Failed)) {
            self.ended.cancel();
        }
    }

    pub fn events(&self, limit: usize) -> Vec<pb::TunnelSessionEvent> {
        lock(&self.events).iter().take(limit).cloned().collect()
    }

    pub fn describe(&self, node_id: &str, relay: &str) -> pb::TunnelSession {
        let (events, terms, record) = (lock(&self.events), self.terms(), self.sandbox.record());
        let last = events.front().cloned().unwrap_or_default();
        let when =
            |is_it: fn(&pb::TunnelSessionEvent) -> bool| events.iter().find(|event| is_it(event))?.created_at;
        let [bytes_in, bytes_out] = lock(&self.bytes).map(wire::signed);
        pb::TunnelSession {
            session_id: terms.id,
            allocation_id: record.allocation_id().into(),
            node_id: node_id.into(),
            remote_port: terms.port.into(),
            client_edge_target: relay.into(),
            status: last.status,
            reason: last.reason,
            bound_addr: last.bound_addr,
            created_at: Some(wire::timestamp(terms.created_ms)),
            updated_at: last.created_at,
            expires_at: Some(wire::timestamp(terms.expires_ms)),
            ready_at: when(|event| event.reason_code() == Reason::NodeRunning),
            last_peer_event_at: when(|event| event.peer_kind() == pb::TunnelPeerKind::Client),
            bytes_in,
            bytes_out,
            namespace: record.namespace.clone(),
            ..Default::default()
        }
    }
}
