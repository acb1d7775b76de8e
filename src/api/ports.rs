//! Published ports, and the connections that clients forward.

use std::{io, net::TcpListener};

use futures_util::{StreamExt, TryStreamExt, stream};
use model::sandbox::ports::Forward;
use tokio::time::timeout;
use tonic::{Status, Streaming};
use wire::pb::agent::{ForwardPortRequest, ForwardPortResponse};

use super::{
    Api, Replies,
    errors::{IntoStatus, OrStatus, failed},
};

/// Below this, only root may listen, and other programs rely on that.
const FIRST_FREE_PORT: u16 = 1024;

impl Api {
    /// Before the sandbox is made, so that a port that is taken is a refusal. A port 0 is filled in.
    pub(super) fn listen(&self, published: &mut [Forward]) -> Result<Vec<TcpListener>, Status> {
        let of_the_node = &self.node.config.network.node_ports;
        let listen = |forward: &mut Forward| {
            let (address, port) = (forward.from.ip(), forward.from.port());
            let is_harmless = address.is_loopback()
                && !(1..FIRST_FREE_PORT).contains(&port)
                && !of_the_node.contains(&port);
            if self.is_remote() && !is_harmless {
                return Err(Status::permission_denied(
                    "a remote client may publish only on the node's loopback, from port 1024 on and not on network.node_ports; ForwardPort needs no port of the node's",
                ));
            }
            node::ports::bind(forward).map_err(failed)
        };
        published.iter_mut().map(listen).collect()
    }

    pub(super) async fn forward(
        &self,
        mut requests: Streaming<ForwardPortRequest>,
    ) -> Result<Replies<ForwardPortResponse>, Status> {
        let first = timeout(node::session::ANSWER_TIME, requests.message()).await.unwrap_or(Ok(None))?;
        let ForwardPortRequest { id, port, data } = first.unwrap_or_default();
        let port = u16::try_from(port).ok().filter(|port| *port > 0);
        let port = port.ok_or_else(|| {
            Status::invalid_argument("the first message must name a sandbox, and a port from 1 to 65535")
        })?;
        let input =
            stream::iter([Ok(data)]).chain(requests.map_ok(|request| request.data).map_err(io::Error::other));
        let pieces = self.named_run(&id)?.connect(port, input.boxed()).await.or_status()?;
        Ok(pieces.map_ok(|data| ForwardPortResponse { data }).map_err(IntoStatus::into_status).boxed())
    }
}
