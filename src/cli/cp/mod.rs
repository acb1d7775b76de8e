//! `holdfast cp`, with the rules of `docker cp`.

mod pack;
mod unpack;

use std::{
    io::{self, BufWriter, Write},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base::blocking;
use futures_util::{StreamExt, TryStreamExt, stream};
use guest::protocol::CHUNK_BYTES;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Code, Request, Status};
use wire::{
    copy::Options,
    pb::{
        file::SandboxFileKind,
        sandbox::{
            DownloadArchiveRequest, StatFileRequest, UploadArchiveOpen, UploadArchiveRequest,
            upload_archive_request::Payload,
        },
    },
};

use super::{
    client::{Client, answer, explain},
    sandbox,
};

#[derive(clap::Args)]
#[command(
    after_help = "If DEST is a directory, SOURCE is copied into it; end SOURCE in /. to copy only its contents. \
A path in a sandbox is taken from its root. For the local side, - is a tar stream on standard input or output."
)]
pub struct Arguments {
    /// Keep the files' owners. Otherwise they go to the workload's user, or to you; a tar stream always keeps them
    #[arg(short, long)]
    archive: bool,
    /// If SOURCE is a link, copy what it leads to
    #[arg(short = 'L', long)]
    follow_link: bool,
    /// Accepted out of Docker habit: no progress is shown
    #[arg(short = 'q', long = "quiet", hide = true)]
    _quiet: bool,
    /// ID:PATH, or a local path
    source: String,
    /// A local path, or ID:PATH
    #[arg(value_name = "DEST")]
    destination: String,
}

/// A local path that has a colon is told apart by a slash before it, as in ./a:b.
fn in_a_sandbox(text: &str) -> Result<Option<(&str, String)>> {
    let Some((id, path)) = text.split_once(':').filter(|(id, _)| !id.is_empty() && !id.contains('/')) else {
        return Ok(None);
    };
    ensure!(!path.is_empty(), "{id}: must be followed by a path");
    Ok(Some((id, format!("/{}", path.trim_start_matches('/')))))
}

/// Where the copy's top goes.
fn landing(source: &str, is_dir: bool, destination: &str, is_a_dir_there: bool) -> Result<PathBuf> {
    let wants_contents = source == "." || source.ends_with("/.");
    match Path::new(source).file_name().filter(|_| is_a_dir_there && !wants_contents) {
        Some(name) => Ok(Path::new(destination).join(name)),
        // The root has no name to be copied under.
        None if is_a_dir_there => Ok(destination.into()),
        None if !is_dir && destination.ends_with('/') => bail!("there is no directory {destination}"),
        None => Ok(destination.into()),
    }
}

fn with<T>(options: Options, message: T) -> Request<T> {
    let mut request = Request::new(message);
    options.write(request.metadata_mut());
    request
}

pub async fn run(Arguments { archive, follow_link, source, destination, .. }: Arguments) -> Result<u8> {
    let options = Options {
        keep_links: true,
        is_exact: true,
        follow: follow_link,
        is_named: false,
        keep_owners: archive,
    };
    match (in_a_sandbox(&source)?, in_a_sandbox(&destination)?) {
        (Some((id, path)), None) => download(id, &path, &destination, options).await,
        (None, Some((id, path))) => upload(&source, id, &path, options).await,
        (Some(_), Some(_)) => {
            bail!("to copy between sandboxes, use a pipe: holdfast cp A:PATH - | holdfast cp - B:DIR")
        }
        (None, None) => bail!("exactly one of the two must be in a sandbox, written ID:PATH"),
    }
    .map(|()| 0)
}

/// Fails if the sandbox's files cannot be reached. Whatever else is wrong with the path, the copy itself reports.
async fn is_a_dir_in(client: &Client, id: &str, path: &str, follow: bool) -> Result<bool, Status> {
    let stat = async |path: String| {
        client.sandboxes().stat_file(StatFileRequest { allocation_id: id.into(), path }).await
    };
    match stat(if follow { format!("{path}/.") } else { path.into() }).await {
        Ok(found) => {
            Ok(found.get_ref().info.as_ref().is_some_and(|info| info.kind() == SandboxFileKind::Directory))
        }
        // A sandbox that is unknown or has ended gives the same codes, but has no root either.
        Err(status) if [Code::NotFound, Code::FailedPrecondition].contains(&status.code()) => {
            stat("/".into()).await.map(|_| false)
        }
        Err(status) => Err(status),
    }
}

async fn download(id: &str, path: &str, destination: &str, options: Options) -> Result<()> {
    let client = Client::connect().await?;
    let is_dir = match is_a_dir_in(&client, id, path, options.follow).await {
        Err(status) if status.code() == Code::FailedPrecondition && has_ended(&client, id).await => {
            bail!("{}. Files are kept after the end only with `holdfast run --keep-files`", status.message())
        }
        found => found.map_err(explain)?,
    };
    let top = (destination != "-")
        .then(|| landing(path, is_dir, destination, Path::new(destination).is_dir()))
        .transpose()?;
    let request =
        DownloadArchiveRequest { allocation_id: id.into(), path: path.into(), ..Default::default() };
    let request = with(Options { is_named: top.is_none(), ..options }, request);
    let chunks = client.sandboxes().download_archive(request).await.map_err(explain)?.into_inner();
    let chunks = chunks
        .map_ok(|message| io::Cursor::new(message.chunk))
        .map_err(|status| io::Error::other(explain(status).to_string()));
    let mut tar = SyncIoBridge::new(StreamReader::new(chunks));
    blocking(move || match top {
        Some(top) => unpack::unpack(tar, &top, options.keep_owners),
        None => Ok(io::copy(&mut tar, &mut io::stdout().lock()).and_then(|_| io::stdout().flush())?),
    })
    .await
}

async fn has_ended(client: &Client, id: &str) -> bool {
    sandbox::describe_one(client, id, false).await.is_ok_and(|one| one.end_reason.is_some() && !one.has_files)
}

struct Chunks(mpsc::Sender<Payload>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Payload::Chunk(bytes.into()))
            .map(|()| bytes.len())
            .map_err(|_| io::Error::other("the upload has ended"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn upload(source: &str, id: &str, path: &str, mut options: Options) -> Result<()> {
    let client = Client::connect().await?;
    let is_a_dir_there = is_a_dir_in(&client, id, path, true).await.map_err(explain)?;
    // The directory to unpack into, and what to pack under which name.
    let (into, packing) = if source == "-" {
        (options.keep_owners, options.follow) = (true, false);
        (PathBuf::from(path), None)
    } else {
        let unreadable = || format!("cannot read {source}");
        let real = if options.follow {
            Path::new(source).canonicalize().with_context(unreadable)?
        } else {
            source.into()
        };
        let kind = real.symlink_metadata().with_context(unreadable)?.file_type();
        let (is_dir, is_special) =
            (kind.is_dir(), kind.is_socket() || kind.is_char_device() || kind.is_block_device());
        ensure!(!is_special, "{source} is a socket or a device, which cannot be copied");
        let top = landing(source, is_dir, path, is_a_dir_there)?;
        // A link that is named as the destination is followed.
        options.follow = !is_dir && !is_a_dir_there;
        match top
            .parent()
            .zip(top.file_name())
            .filter(|_| !(is_dir && is_a_dir_there && top == Path::new(path)))
        {
            Some((parent, name)) => (parent.to_owned(), Some((real, PathBuf::from(name)))),
            None => (top, Some((real, ".".into()))),
        }
    };
    // A tar stream's directory is made, but a slip in any other path is not to succeed.
    if packing.is_some() && !is_a_dir_there {
        let into = into.display().to_string();
        ensure!(
            is_a_dir_in(&client, id, &into, true).await.map_err(explain)?,
            "there is no directory {into}"
        );
    }
    let open = UploadArchiveOpen {
        allocation_id: id.into(),
        path: into.display().to_string(),
        overwrite: true,
        ..Default::default()
    };
    let (chunks, queued) = mpsc::channel(4);
    // If the packing fails, the call must be cut off and not ended, or the agent would take a part for the whole.
    let (finished, packed) = tokio::sync::oneshot::channel::<()>();
    let pack = blocking(move || {
        let mut tar = BufWriter::with_capacity(CHUNK_BYTES, Chunks(chunks));
        match packing {
            Some((source, name)) => pack::pack(&source, &name, &mut tar)?,
            None => drop(io::copy(&mut io::stdin().lock(), &mut tar)?),
        }
        tar.flush()?;
        anyhow::Ok(finished.send(()))
    });
    let end = stream::once(async {
        if packed.await.is_err() {
            std::future::pending().await
        }
    })
    .filter_map(async |()| None);
    let requests = stream::iter([Payload::Open(open)]).chain(ReceiverStream::new(queued)).chain(end);
    let mut sandboxes = client.sandboxes();
    let call = answer(sandboxes.upload_archive(with(
        options,
        requests.map(|payload| UploadArchiveRequest { payload: Some(payload) }),
    )));
    // The agent's refusal is the better explanation of a packing that it has cut short.
    let pack = async {
        let failure =
            pack.await.err().filter(|error| !error.root_cause().to_string().contains("the upload has ended"));
        match failure {
            Some(error) => error,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        called = call => called.map(drop),
        error = pack => Err(error),
    }
}
