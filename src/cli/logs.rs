//! `holdfast logs`.

use std::{collections::VecDeque, io::Write};

use anyhow::Result;
use base::blocking;
use tonic::Request;
use wire::{
    ATTACHED,
    pb::sandbox::{OutputStream, ReadOutputRequest, ReadOutputResponse},
};

use super::{
    client::{Client, Outage, explain, prompt_answer},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep printing until the sandbox ends
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last N lines, of stdout and stderr together
    #[arg(short = 'n', long, value_name = "N|all", value_parser = line_count, default_value = "all")]
    tail: usize,
    /// The sandbox's name, its id, or the start of that
    id: String,
}

const ALL: usize = usize::MAX;

fn line_count(text: &str) -> Result<usize, &'static str> {
    if text == "all" { Ok(ALL) } else { text.parse().map_err(|_| "it must be a number of lines, or all") }
}

pub async fn run(Arguments { follow, tail, id }: Arguments) -> Result<u8> {
    let client = Client::connect().await?;
    let mut request = ReadOutputRequest { allocation_id: id, cursor: String::new(), follow: false };
    if tail != ALL {
        let (mut messages, mut last) =
            (prompt_answer(client.sandboxes().read_output(request.clone())).await?, Tail::new(tail));
        while let Some(message) = messages.message().await.map_err(explain)? {
            request.cursor.clone_from(&message.next_cursor);
            last.push(message);
        }
        for message in last.finish() {
            show(message).await?;
        }
    }
    if tail == ALL || follow {
        copy_output(&client, ReadOutputRequest { follow, ..request }, false).await?;
    }
    Ok(0)
}

/// The end of an output. It holds no more than the node keeps.
struct Tail {
    wanted: usize,
    messages: VecDeque<ReadOutputResponse>,
    newlines: usize,
}

fn newlines(message: &ReadOutputResponse) -> impl Iterator<Item = usize> {
    message.data.iter().enumerate().filter(|(_, byte)| **byte == b'\n').map(|(at, _)| at)
}

impl Tail {
    fn new(wanted: usize) -> Self {
        Self { wanted, messages: VecDeque::new(), newlines: 0 }
    }

    fn push(&mut self, message: ReadOutputResponse) {
        self.newlines += newlines(&message).count();
        self.messages.extend(Some(message).filter(|message| !message.data.is_empty()));
        while let Some(first) =
            self.messages.pop_front_if(|first| self.newlines - newlines(first).count() > self.wanted)
        {
            self.newlines -= newlines(&first).count();
        }
    }

    fn finish(mut self) -> VecDeque<ReadOutputResponse> {
        let is_unfinished = self.messages.back().is_some_and(|last| !last.data.ends_with(b"\n"));
        let mut surplus = (self.newlines + usize::from(is_unfinished)).saturating_sub(self.wanted);
        while surplus > 0
            && let Some(mut first) = self.messages.pop_front()
        {
            let ends: Vec<usize> = newlines(&first).take(surplus).collect();
            surplus -= ends.len();
            if let Some(end) = ends.last().filter(|_| surplus == 0) {
                first.data.drain(..=*end);
                self.messages.push_front(ReadOutputResponse { truncated: false, ..first });
            }
        }
        self.messages
    }
}

/// Follows the output, and has the workload wait whenever this falls too far behind.
pub async fn attach(client: &Client, id: &str) -> Result<bool> {
    let request = ReadOutputRequest { allocation_id: id.into(), cursor: String::new(), follow: true };
    copy_output(client, request, true).await
}

/// The workload's two streams go to ours, byte for byte. Returns whether they were whole.
async fn copy_output(client: &Client, mut wanted: ReadOutputRequest, is_attached: bool) -> Result<bool> {
    let (mut is_whole, mut outage) = (true, Outage::default());
    loop {
        let copy = async {
            let mut request = Request::new(wanted.clone());
            if is_attached {
                request.metadata_mut().insert(ATTACHED, 1.into());
            }
            let mut messages = prompt_answer(client.sandboxes().read_output(request)).await?;
            outage.end();
            while let Some(message) = messages.message().await.map_err(explain)? {
                is_whole &= !message.truncated;
                wanted.cursor.clone_from(&message.next_cursor);
                show(message).await?;
            }
            anyhow::Ok(is_whole)
        };
        match copy.await {
            Err(error) => outage.sit_out(error).await?,
            copied => return copied,
        }
    }
}

async fn show(message: ReadOutputResponse) -> std::io::Result<()> {
    if message.truncated {
        terminal::complain("[output was cut here; the node keeps at most sandbox.max_output of it]");
    }
    write(message.stream(), message.data).await
}

/// Off this thread, which has signals and the connection to attend to while a reader is slow.
pub async fn write(stream: OutputStream, data: Vec<u8>) -> std::io::Result<()> {
    blocking(move || match stream {
        OutputStream::Stderr => std::io::stderr().write_all(&data),
        _ => std::io::stdout().write_all(&data).and_then(|()| std::io::stdout().flush()),
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn the_tail_is_the_same_however_the_output_was_cut(text in "[a\n]{0,30}", size in 1..9_usize, wanted in 0..6_usize) {
            let mut tail = Tail::new(wanted);
            text.as_bytes().chunks(size).for_each(|data| tail.push(ReadOutputResponse { data: data.into(), ..Default::default() }));
            let lines: Vec<&str> = text.split_inclusive('\n').collect();
            let found: Vec<u8> = tail.finish().into_iter().flat_map(|message| message.data).collect();
            assert_eq!(String::from_utf8(found).unwrap(), lines[lines.len().saturating_sub(wanted)..].concat());
        }
    }
}
