//! `Snapshots`.

use std::{cmp::Reverse, io, sync::Arc, time::Duration};

use anyhow::Result;
use base::{Lane, text::printable};
use futures_util::{StreamExt, stream};
use guest::protocol::CHUNK_BYTES;
use image::{
    DockerConfig,
    snapshots::{Export, Stored},
};
use model::{image::Reference, name::check_name, owner};
use node::{Node, snapshots::Order};
use runtime::Machine;
use tokio::{
    io::{AsyncWriteExt, DuplexStream},
    runtime::Handle,
    time::timeout,
};
use tokio_util::{io::ReaderStream, sync::CancellationToken};
use tonic::{Request, Response, Status};
use wire::pb::{agent as pb, agent::snapshots_server::Snapshots};

use super::{Api, CALLS, Replies, Reply, errors::failed};

/// Each compresses a whole image, and has it on the disk until it has been sent.
static EXPORTS: Lane = Lane::new(4);

/// For a client to take the next part of an export, whose turn it holds meanwhile.
const READING_TIME: Duration = Duration::from_secs(300);

struct Patient(DuplexStream);

impl io::Write for Patient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Handle::current().block_on(async { timeout(READING_TIME, self.0.write(bytes)).await })?
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks, briefly.
fn describe(machine: &Machine, name: Option<String>, stored: &Stored) -> pb::Snapshot {
    let (snapshots, told) =
        (&machine.images.snapshots, |error: anyhow::Error| printable(&format!("{error:#}")));
    let plain = pb::Snapshot {
        id: stored.id.clone(),
        name,
        size_bytes: stored.bytes(),
        owner: stored.owner().map(ToString::to_string),
        ..Default::default()
    };
    let snapshot = match stored.snapshot() {
        Ok(snapshot) => snapshot,
        Err(error) => return pb::Snapshot { damage: Some(told(error)), ..plain },
    };
    let layers = snapshot.image.as_ref().map_or(&[][..], |image| &image.layers);
    // One that has no name loses its memory once its copies run.
    let checkpoint =
        snapshot.checkpoint.as_ref().filter(|_| plain.name.is_some() || stored.memory_dir().exists());
    let not_restorable = checkpoint.and_then(|checkpoint| {
        let is_bound_here = |here| checkpoint.binding.check(&here).map_err(anyhow::Error::msg);
        stored.glance(true).and_then(|()| machine.binding()).and_then(is_bound_here).err()
    });
    pb::Snapshot {
        has_memory: checkpoint.is_some(),
        created_unix_millis: snapshot.created_ms,
        sandbox: snapshot.sandbox.clone(),
        parent: snapshot.parent.clone(),
        layers: layers.len().try_into().unwrap_or(u32::MAX),
        damage: layers.iter().try_for_each(|id| snapshots.find(id)?.glance(false)).err().map(told),
        not_restorable: not_restorable.map(told),
        ..plain
    }
}

/// Blocks.
fn export(node: &Node, id: &str, cancelled: &CancellationToken) -> Result<Export> {
    node.machine.images.export(id, &|bytes| node.images.make_room(bytes), cancelled)
}

impl Api {
    /// Every call finds its snapshot here, by the caller's name for it or by its id.
    pub(super) async fn snapshot_id(&self, name: String) -> Result<String, Status> {
        let (machine, viewer) = (self.node.machine.clone(), self.owner().cloned());
        let find = move || Ok(machine.images.snapshots.find_for(viewer.as_ref(), &name)?.id.clone());
        CALLS.run(find).await.map_err(failed)
    }
}

#[tonic::async_trait]
impl Snapshots for Api {
    type ListSnapshotsStream = Replies<pb::Snapshot>;
    type ExportSnapshotStream = Replies<pb::ExportSnapshotResponse>;

    async fn create_snapshot(&self, request: Request<pb::CreateSnapshotRequest>) -> Reply<pb::Snapshot> {
        let pb::CreateSnapshotRequest { sandbox, name, with_memory, stop, replace, allow_secrets } =
            request.into_inner();
        check_name(&name).map_err(Status::invalid_argument)?;
        let (sandbox, machine) = (self.named_run(&sandbox)?, self.node.machine.clone());
        let doing =
            format!("cannot {} {}", if with_memory { "checkpoint" } else { "commit" }, sandbox.record().id);
        let maker = self.confinement.clone();
        let order = Order { name: Some(name.clone()), replace, with_memory, allow_secrets, stop, maker };
        let stored =
            self.node.snapshot(sandbox, order).await.map_err(|error| failed(error.context(doing)))?;
        Ok(Response::new(CALLS.run(move || describe(&machine, Some(name), &stored)).await))
    }

    async fn list_snapshots(
        &self,
        request: Request<pb::ListSnapshotsRequest>,
    ) -> Reply<Self::ListSnapshotsStream> {
        let (machine, all, viewer) =
            (self.node.machine.clone(), request.get_ref().all, self.owner().cloned());
        let list = move || -> Vec<_> {
            let is_a_users =
                |stored: &Arc<Stored>| !stored.snapshot().is_ok_and(|snapshot| snapshot.image.is_none());
            let chosen = machine
                .images
                .snapshots
                .all()
                .into_iter()
                .filter(|(name, one)| name.is_some() || (all && is_a_users(one)));
            let seen = |(name, stored): (Option<String>, Arc<Stored>)| {
                let name = match name {
                    Some(name) => Some(owner::own_name(&name, viewer.as_ref())?.to_owned()),
                    None => owner::sees(viewer.as_ref(), stored.owner()).then_some(None)?,
                };
                Some(describe(&machine, name, &stored))
            };
            chosen.filter_map(seen).collect()
        };
        let mut listed = CALLS.run(list).await;
        listed.sort_by_key(|snapshot| Reverse(snapshot.created_unix_millis));
        Ok(Response::new(stream::iter(listed).map(Ok).boxed()))
    }

    async fn remove_snapshot(
        &self,
        request: Request<pb::RemoveSnapshotRequest>,
    ) -> Reply<pb::RemoveSnapshotResponse> {
        let (node, id) = (self.node.clone(), self.snapshot_id(request.into_inner().name).await?);
        node.sandboxes.catch_up().await;
        let remove = move || {
            node.machine.images.snapshots.unname(&id).inspect(|_| drop(node.images.collect_snapshots()))
        };
        Ok(Response::new(pb::RemoveSnapshotResponse { id: CALLS.run(remove).await.map_err(failed)? }))
    }

    async fn export_snapshot(
        &self,
        request: Request<pb::ExportSnapshotRequest>,
    ) -> Reply<Self::ExportSnapshotStream> {
        let id = self.snapshot_id(request.into_inner().name).await?;
        let (node, cancelled) = (self.node.clone(), self.stopping.child_token());
        let (_call_off, (writer, reader)) =
            (cancelled.clone().drop_guard(), tokio::io::duplex(4 * CHUNK_BYTES));
        let (ready, when_ready) = tokio::sync::oneshot::channel();
        // One turn covers both, since the file takes its room until it has been sent.
        let sending = tokio::spawn(EXPORTS.run(move || {
            let export = export(&node, &id, &cancelled)?;
            ready.send(()).ok();
            export.write_archive(Patient(writer))
        }));
        when_ready.await.ok();
        let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES)
            .map(|chunk| Ok(pb::ExportSnapshotResponse { chunk: chunk?.into() }));
        let failure =
            stream::once(sending).filter_map(async |sent| sent.ok()?.err().map(|error| Err(failed(error))));
        Ok(Response::new(chunks.chain(failure).boxed()))
    }

    async fn push_snapshot(
        &self,
        request: Request<pb::PushSnapshotRequest>,
    ) -> Reply<pb::PushSnapshotResponse> {
        let pb::PushSnapshotRequest { name, reference, docker_config } = request.into_inner();
        let target = match Reference::parse(&reference, |_| true).map_err(Status::invalid_argument)? {
            Reference::Registry(target) if target.digest().is_none() => target,
            _ => {
                return Err(Status::invalid_argument(
                    "push to REGISTRY/REPOSITORY[:TAG]; `snapshots export` writes a file",
                ));
            }
        };
        let credentials = DockerConfig::parse(&docker_config)
            .map_err(|error| Status::invalid_argument(format!("docker_config: {error}")))?;
        let id = self.snapshot_id(name).await?;
        let (node, is_local, cancelled) = (self.node.clone(), !self.is_remote(), self.stopping.child_token());
        let _call_off = cancelled.clone().drop_guard();
        let push = move || {
            let export = export(&node, &id, &cancelled)?;
            let pushed =
                node.machine.images.push(&export, &target, (Some(&credentials), is_local), &cancelled);
            pushed
                .map(|()| export.digest())
                .map_err(|error| error.context(format!("cannot push to {}", target.whole())))
        };
        Ok(Response::new(pb::PushSnapshotResponse { digest: EXPORTS.run(push).await.map_err(failed)? }))
    }
}
