//! `holdfast port-forward`.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use model::sandbox::ports::Forward;
use node::ports::{self, Pieces};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use wire::pb::{agent::ForwardPortRequest, run::RunStatus};

use super::{
    client::{Client, NoAgent, answer, explain},
    run::watch_until,
    sandbox, terminal,
};

#[derive(clap::Args)]
#[command(
    after_help = "It runs until it is interrupted or the sandbox ends. It works under every egress policy, deny-all included."
)]
pub struct Arguments {
    /// The sandbox's name, its id, or the start of that
    id: String,
    /// A port here, on loopback unless ADDRESS is given, and the sandbox's. With :PORT, any free one is taken here
    #[arg(required = true, value_name = "[ADDRESS:]PORT:PORT")]
    ports: Vec<Forward>,
}

/// Each has a connection to the agent of its own, so that a slow one holds up no other.
async fn connect(
    id: Arc<str>,
    port: u16,
    mut input: Pieces<std::io::Error>,
) -> Result<Pieces<anyhow::Error>> {
    let first = ForwardPortRequest { id: id.to_string(), port: port.into(), data: Vec::new() };
    let (sender, requests) = mpsc::channel(1);
    sender.send(first).await?;
    tokio::spawn(async move {
        let passed_on = async {
            while let Some(Ok(data)) = input.next().await {
                sender.send(ForwardPortRequest { data, ..Default::default() }).await.ok();
            }
        };
        tokio::select! {
            () = passed_on => {}
            () = sender.closed() => {}
        }
    });
    let replies =
        answer(Client::connect().await?.own_sandboxes().forward_port(ReceiverStream::new(requests))).await?;
    Ok(replies.map_ok(|reply| reply.data).map_err(explain).boxed())
}

/// It waits out a restart of the agent.
async fn ended(id: &str) {
    loop {
        let watched = async {
            watch_until(&Client::connect().await?, id, |status| {
                ![RunStatus::Starting, RunStatus::Running].contains(&status)
            })
            .await
        };
        if !watched.await.is_err_and(|error| error.is::<NoAgent>()) {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}

pub async fn run(Arguments { id, mut ports }: Arguments) -> Result<u8> {
    let described = sandbox::describe_one(&Client::connect().await?, &id, false).await?;
    if described.ended_unix_millis.is_some() {
        bail!("the sandbox {id} has ended");
    }
    let id: Arc<str> = described.run.unwrap_or_default().id.into();
    let listeners = ports.iter_mut().map(ports::bind).collect::<Result<Vec<_>>>()?;
    ports.iter().try_for_each(|Forward { from, to }| terminal::print(&format!("{from} -> {to}")))?;
    let served = listeners.into_iter().zip(&ports).map(|(listener, &Forward { to, .. })| {
        let id = id.clone();
        ports::accept(listener, move |client| {
            let id = id.clone();
            async move {
                let carried = ports::carry(client, |input| connect(id, to, input)).await;
                carried.unwrap_or_else(|error| terminal::complain(&format!("{error:#}")));
            }
        })
    });
    tokio::select! {
        served = try_join_all(served) => served.map(drop)?,
        () = ended(&id) => terminal::complain("the sandbox has ended"),
    }
    Ok(0)
}
