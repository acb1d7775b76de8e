//! `holdfast commit`, `checkpoint` and `snapshots`.

use std::{
    io::{self, IsTerminal, Write},
    os::unix::fs::fchown,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use base::{
    quantity::format_bytes,
    text::{clip, printable},
};
use futures_util::TryStreamExt;
use model::snapshot::PREFIX;
use serde::Serialize;
use wire::pb::agent::{
    CreateSnapshotRequest, ExportSnapshotRequest, ListSnapshotsRequest, PushSnapshotRequest,
    RemoveSnapshotRequest, Snapshot,
};

use super::{
    client::{Client, answer, explain},
    control, terminal,
};

#[derive(clap::Args)]
pub struct Commit {
    /// Take the name from a snapshot that has it
    #[arg(short, long)]
    force: bool,
    /// The sandbox's name, its id, or the start of that
    #[arg(value_name = "ID")]
    sandbox: String,
    /// The snapshot's name
    #[arg(value_parser = name)]
    name: String,
}

#[derive(clap::Args)]
pub struct Checkpoint {
    /// End the sandbox where it is, once the checkpoint has been stored
    #[arg(long)]
    stop: bool,
    /// Go ahead though the sandbox has secret variables, which its memory then takes to the disk
    #[arg(long)]
    allow_secrets: bool,
    #[command(flatten)]
    commit: Commit,
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(flatten)]
    list: List,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Args)]
struct List {
    /// Include those that have no name, and stay only while something uses them
    #[arg(short, long)]
    all: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(hide = true, alias = "list")]
    Ls(List),
    /// Remove snapshots. Sandboxes and snapshots that were made from them go on working
    #[command(alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "NAME", value_parser = name)]
        names: Vec<String>,
    },
    /// Write a snapshot's files as an OCI image, which `run oci-archive:FILE` takes on any node
    Export {
        #[arg(value_parser = name)]
        name: String,
        /// The tar file to write [default: standard output]
        file: Option<PathBuf>,
        #[arg(short, long, conflicts_with = "file", hide = true)]
        output: Option<PathBuf>,
    },
    /// Send a snapshot's files to a registry as an OCI image, with the node's login, and print its digest
    Push {
        #[arg(value_parser = name)]
        name: String,
        /// REGISTRY/REPOSITORY[:TAG]
        reference: String,
    },
}

/// With or without the prefix that `run` needs.
fn name(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.strip_prefix(PREFIX).unwrap_or(text).into())
}

impl From<Commit> for CreateSnapshotRequest {
    fn from(Commit { force, sandbox, name }: Commit) -> Self {
        Self { sandbox, name, replace: force, ..Self::default() }
    }
}

impl From<Checkpoint> for CreateSnapshotRequest {
    fn from(Checkpoint { stop, allow_secrets, commit }: Checkpoint) -> Self {
        Self { with_memory: true, stop, allow_secrets, ..commit.into() }
    }
}

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    id: String,
    name: Option<String>,
    kind: &'static str,
    size_bytes: u64,
    created_at: String,
    sandbox: String,
    parent: String,
    layers: u32,
    damage: Option<String>,
    not_restorable: Option<String>,
    owner: Option<String>,
    #[serde(skip)]
    age: Duration,
}

impl From<Snapshot> for Row {
    fn from(snapshot: Snapshot) -> Self {
        let Snapshot {
            id,
            name,
            has_memory,
            size_bytes,
            created_unix_millis,
            sandbox,
            parent,
            layers,
            damage,
            not_restorable,
            owner,
        } = snapshot;
        let created_at = wire::timestamp(created_unix_millis).to_string();
        let age = (UNIX_EPOCH + Duration::from_millis(created_unix_millis)).elapsed().unwrap_or_default();
        let kind = if has_memory { "checkpoint" } else { "commit" };
        Self {
            id,
            name,
            kind,
            size_bytes,
            created_at,
            sandbox,
            parent,
            layers,
            damage,
            not_restorable,
            owner,
            age,
        }
    }
}

pub async fn create(request: CreateSnapshotRequest) -> Result<u8> {
    let image = format!("{PREFIX}{}", request.name);
    answer(Client::connect().await?.snapshots().create_snapshot(request)).await?;
    terminal::print(&image).map(|()| 0)
}

pub async fn run(Arguments { list, command }: Arguments) -> Result<u8> {
    let client = Client::connect().await?;
    match command.unwrap_or(Command::Ls(list)) {
        Command::Ls(List { all, json }) => {
            let listed = answer(client.snapshots().list_snapshots(ListSnapshotsRequest { all })).await?;
            let rows: Vec<Row> = listed.map_ok(Row::from).try_collect().await.map_err(explain)?;
            terminal::print(&if json { serde_json::to_string_pretty(&rows)? } else { table(&rows) })?;
        }
        Command::Rm { names } => {
            let remove = async |name: String| {
                answer(client.snapshots().remove_snapshot(RemoveSnapshotRequest { name: name.clone() }))
                    .await
                    .map(|_| name)
            };
            return control::each(names, remove).await;
        }
        Command::Export { name, file, output } => match file.or(output).filter(|file| file != "-") {
            Some(file) => export_to(&client, name, &file).await?,
            None => {
                ensure!(!io::stdout().is_terminal(), "this writes a tar stream; name a file, or redirect it");
                export(&client, name, &mut io::stdout().lock()).await?;
            }
        },
        Command::Push { name, reference } => {
            let request = PushSnapshotRequest { name, reference, ..Default::default() };
            terminal::print(&answer(client.snapshots().push_snapshot(request)).await?.digest)?;
        }
    }
    Ok(0)
}

async fn export(client: &Client, name: String, to: &mut impl Write) -> Result<()> {
    let mut chunks = answer(client.snapshots().export_snapshot(ExportSnapshotRequest { name })).await?;
    while let Some(message) = chunks.message().await.map_err(explain)? {
        to.write_all(&message.chunk)?;
    }
    Ok(to.flush()?)
}

/// A file that is there stays as it is unless the export succeeds.
async fn export_to(client: &Client, name: String, file: &Path) -> Result<()> {
    let cannot = || format!("cannot write {}", file.display());
    // A device or a pipe is not to be replaced.
    if file.metadata().is_ok_and(|found| !found.is_file()) {
        return export(client, name, &mut std::fs::File::create(file).with_context(cannot)?).await;
    }
    let mut draft = tempfile::NamedTempFile::new_in(std::path::absolute(file)?.with_file_name(""))
        .with_context(cannot)?;
    export(client, name, &mut draft).await?;
    terminal::invoker().map(|(uid, gid)| fchown(draft.as_file(), Some(uid), Some(gid)));
    draft.persist(file).map(drop).with_context(cannot)
}

fn table(rows: &[Row]) -> String {
    let heading = ["NAME", "KIND", "SIZE", "AGE", "FROM", "STATE"].map(String::from);
    let lines = rows.iter().map(|row| {
        let state = match (&row.damage, &row.not_restorable) {
            (Some(damage), _) => format!("damaged: {damage}"),
            (_, Some(cause)) => format!("files only: {cause}"),
            _ => "ready".into(),
        };
        let name = printable(row.name.as_ref().unwrap_or(&row.id));
        [
            name,
            row.kind.into(),
            format_bytes(row.size_bytes),
            terminal::age(row.age.as_secs()),
            clip(&printable(&row.parent), 48),
            state,
        ]
    });
    terminal::table(&[heading].into_iter().chain(lines).collect::<Vec<_>>())
}
