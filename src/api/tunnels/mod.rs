//! The node's tunnels.

pub mod relay;
pub mod tunnel;

use std::sync::{Arc, Mutex};

use base::{Lane, files, lock, text::quoted};
use model::owner::{self, Owner};
use node::{Node, session::Session};
use tonic::Status;
use tunnel::{ID_PREFIX, Tunnel};

use super::errors::internal;

static WRITES: Lane = Lane::new(2);
/// In one sandbox. Each is a process there.
const MAX_LIVE: usize = 16;
/// On the node, so that a client which closes late still finds its own.
const MAX_ENDED: usize = 1024;

/// The oldest first.
#[derive(Default)]
pub struct Tunnels(Mutex<Vec<Arc<Tunnel>>>);

impl Tunnels {
    /// With those that an earlier agent left. Their clients connect again by themselves.
    pub async fn adopt(node: &Arc<Node>) -> Arc<Self> {
        let (tunnels, node) = (Arc::<Self>::default(), node.clone());
        let found = WRITES.run(move || {
            let running =
                node.sandboxes.listed().into_iter().filter(|sandbox| sandbox.record().ending().is_none());
            let of = |sandbox: Arc<node::Sandbox>| {
                let dir = node.machine.layout.sandbox(&sandbox.record().id);
                let mut own = files::children(&dir);
                own.retain(|file| {
                    file.extension().is_none()
                        && file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(ID_PREFIX))
                });
                let terms =
                    own.into_iter().filter_map(|file| serde_json::from_str(&files::read(&file).ok()?).ok());
                terms.map(move |terms| Tunnel::new(sandbox.clone(), terms, dir.clone()))
            };
            running.flat_map(of).collect::<Vec<_>>()
        });
        for tunnel in found.await {
            lock(&tunnels.0).push(tunnel.clone());
            start(tunnel, None);
        }
        tunnels
    }

    /// A tunnel is its sandbox's owner's.
    pub(super) fn seen_by(&self, viewer: Option<&Owner>) -> Vec<Arc<Tunnel>> {
        lock(&self.0)
            .iter()
            .filter(|one| owner::sees(viewer, one.sandbox.record().owner()))
            .cloned()
            .collect()
    }

    pub(super) fn add(&self, tunnel: &Arc<Tunnel>) -> Result<(), Status> {
        let mut all = lock(&self.0);
        let beside =
            all.iter().filter(|one| Arc::ptr_eq(&one.sandbox, &tunnel.sandbox) && !one.ended.is_cancelled());
        let ports: Vec<_> = beside.map(|one| one.terms().port).collect();
        if ports.contains(&tunnel.terms().port) {
            return Err(Status::already_exists("the sandbox has a tunnel on that port"));
        }
        if ports.len() >= MAX_LIVE {
            return Err(Status::resource_exhausted(format!(
                "the sandbox has {MAX_LIVE} tunnels, which is the limit"
            )));
        }
        let ended: Vec<_> = (0..all.len()).filter(|at| all[*at].ended.is_cancelled()).collect();
        ended.iter().rev().skip(MAX_ENDED).for_each(|at| drop(all.remove(*at)));
        all.push(tunnel.clone());
        Ok(())
    }

    pub(super) fn find(&self, viewer: Option<&Owner>, id: &str) -> Result<Arc<Tunnel>, Status> {
        let found = self.seen_by(viewer).into_iter().find(|tunnel| tunnel.terms.borrow().id == id);
        found.ok_or_else(|| Status::not_found(format!("there is no tunnel {}", quoted(id))))
    }
}

pub(super) fn start(tunnel: Arc<Tunnel>, session: Option<Session>) {
    tokio::spawn(async move {
        tunnel.run(session).await;
        store(&tunnel).await.ok();
    });
}

pub(super) async fn store(tunnel: &Arc<Tunnel>) -> Result<(), Status> {
    let tunnel = tunnel.clone();
    WRITES.run(move || tunnel.store()).await.map_err(internal)
}
