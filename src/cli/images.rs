//! `holdfast images`.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Result;
use base::{
    quantity::format_bytes,
    text::{clip, printable},
};
use serde::Serialize;
use wire::pb::{
    agent::{
        CachedImage, GetImportProgressResponse, ListImagesRequest, PruneImagesRequest, RemoveImageRequest,
        RemovedImage,
    },
    environment::DeleteEnvironmentRequest,
};

use super::{
    client::{Client, answer},
    run, terminal,
};
use crate::status::Import;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Args)]
pub struct Pull {
    /// In any form that `holdfast run` takes
    image: String,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Fetch an image into the cache, and print its digest
    Pull(Pull),
    /// Remove images that no sandbox runs on
    #[command(alias = "remove")]
    Rm {
        /// Also delete the environments that API clients have made from them
        #[arg(short, long)]
        force: bool,
        /// Each image's name, its digest, or the start of its id
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
    /// Remove every image that nothing uses
    Prune,
}

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    id: String,
    names: Vec<String>,
    format: String,
    size_bytes: u64,
    shared_bytes: u64,
    last_used_at: String,
    sandboxes: Vec<String>,
    environments: Vec<String>,
    snapshots: Vec<String>,
    #[serde(skip)]
    used: String,
}

fn use_of(image: &CachedImage, idle: Duration) -> String {
    let (warm, kept) = (image.warm_count, image.kept_count);
    let running = (image.sandboxes.len() as u64).saturating_sub(warm).saturating_sub(kept);
    let counts = [(running, "running"), (warm, "warm"), (kept, "kept")].into_iter();
    let users: Vec<_> =
        counts.filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}")).collect();
    match (users.len(), image.environments.len() + image.snapshots.len()) {
        (0, 0) => format!("{} ago", terminal::age(idle.as_secs())),
        (0, _) => "held".into(),
        _ => users.join(", "),
    }
}

fn rows(images: Vec<CachedImage>) -> Vec<Row> {
    let row = |image: CachedImage| {
        let last_used = UNIX_EPOCH + Duration::from_secs(image.last_used_unix_seconds.into());
        let last_used_at = humantime::format_rfc3339_seconds(last_used).to_string();
        let used = use_of(&image, last_used.elapsed().unwrap_or_default());
        let CachedImage {
            id,
            names,
            format,
            size_bytes,
            shared_bytes,
            sandboxes,
            environments,
            snapshots,
            ..
        } = image;
        Row {
            id,
            names,
            format,
            size_bytes,
            shared_bytes,
            last_used_at,
            sandboxes,
            environments,
            snapshots,
            used,
        }
    };
    images.into_iter().map(row).collect()
}

pub async fn list(client: &Client) -> Result<Vec<Row>> {
    Ok(rows(answer(client.agent().list_images(ListImagesRequest {})).await?.images))
}

pub async fn pull(Pull { image }: Pull) -> Result<u8> {
    let client = Client::connect().await?;
    let environment = run::fetch_image(&client, &image, false).await?;
    answer(
        client.environments().delete_environment(DeleteEnvironmentRequest { environment_id: environment.id }),
    )
    .await?;
    let resolved = environment.resolved_spec.and_then(|spec| spec.image_descriptor);
    terminal::print(&printable(&resolved.unwrap_or_default().digest)).map(|()| 0)
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    let client = Client::connect().await?;
    match arguments.command {
        None => {
            let listed = answer(client.agent().list_images(ListImagesRequest {})).await?;
            let rows = rows(listed.images);
            terminal::print(&if arguments.json {
                serde_json::to_string_pretty(&rows)?
            } else {
                table(&rows, listed.imports)
            })?;
        }
        Some(Command::Pull(which)) => return pull(which).await,
        Some(Command::Prune) => {
            match answer(client.agent().prune_images(PruneImagesRequest {})).await?.removed {
                none if none.is_empty() => terminal::print("No image is unused.")?,
                removed => announce(&removed)?,
            }
        }
        Some(Command::Rm { force, images }) => {
            let mut code = 0;
            for image in images {
                match answer(
                    client.agent().remove_image(RemoveImageRequest { image: run::anchored(&image), force }),
                )
                .await
                {
                    Ok(reply) => announce(&reply.removed)?,
                    Err(error) => {
                        terminal::complain(&error.to_string());
                        code = 1;
                    }
                }
            }
            return Ok(code);
        }
    }
    Ok(0)
}

fn announce(removed: &[RemovedImage]) -> Result<()> {
    removed.iter().try_for_each(|one| {
        terminal::print(&format!("removed {:.12} ({})", one.id, format_bytes(one.size_bytes)))
    })
}

fn table(rows: &[Row], imports: BTreeMap<String, GetImportProgressResponse>) -> String {
    let heading = ["ID", "SIZE", "SHARED", "LAST USED", "NAME"].map(String::from);
    let lines = rows.iter().flat_map(|row| {
        let names = if row.names.is_empty() { vec!["-".into()] } else { row.names.clone() };
        names.into_iter().map(move |name| {
            [
                format!("{:.12}", row.id),
                format_bytes(row.size_bytes),
                format_bytes(row.shared_bytes),
                row.used.clone(),
                clip(&printable(&name), 200),
            ]
        })
    });
    let imports =
        imports.into_iter().map(|(image, GetImportProgressResponse { step, done_bytes, total_bytes })| {
            let import = Import { image, step, done_bytes, total_bytes };
            [
                "-".into(),
                "-".into(),
                "-".into(),
                format!("importing: {}", import.progress()),
                clip(&printable(&import.image), 200),
            ]
        });
    terminal::table(&[heading].into_iter().chain(imports).chain(lines).collect::<Vec<_>>())
}
