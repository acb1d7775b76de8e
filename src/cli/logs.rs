//! `holdfast logs`.

use std::io::Write;

use anyhow::Result;

use super::{
    client::{Client, explain, prompt_answer},
    terminal,
};
use crate::{
    host::blocking,
    wire::pb::sandbox::{OutputStream, ReadOutputRequest},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep printing until the sandbox ends
    #[arg(short, long)]
    follow: bool,
    /// The sandbox's id, or the start of it
    id: String,
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    copy_output(&Client::connect().await?, &arguments.id, arguments.follow).await.map(|()| 0)
}

/// The workload's two streams go to ours, byte for byte.
pub async fn copy_output(client: &Client, id: &str, follow: bool) -> Result<()> {
    let request = ReadOutputRequest { allocation_id: id.into(), cursor: String::new(), follow };
    let mut messages = prompt_answer(client.sandboxes().read_output(request)).await?;
    while let Some(message) = messages.message().await.map_err(explain)? {
        if message.truncated {
            terminal::complain("[output was cut here; the node keeps at most sandbox.max_output of it]");
        }
        // Off this thread, which has signals and the connection to attend to while a reader is slow.
        blocking(move || match message.stream() {
            OutputStream::Stderr => std::io::stderr().write_all(&message.data),
            _ => std::io::stdout().write_all(&message.data).and_then(|()| std::io::stdout().flush()),
        })
        .await?;
    }
    Ok(())
}
