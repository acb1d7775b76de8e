//! Trees as tar streams. The helper sends and takes plain entries, so an archive that a client
//! gets is well formed, and leads nowhere outside its directory, whatever the sandbox does.

use std::{
    cell::Cell,
    ffi::OsStr,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use base::{
    blocking,
    text::{one_line, quoted},
};
use futures_util::{StreamExt, stream};
use guest::protocol::{Bytes, CHUNK_BYTES, Call, Entry, Kind, Message, feature};
use image::headers::Metered;
use node::session::{ANSWER_TIME, Session, SessionError};
use tar::EntryType;
use tokio::{runtime::Handle, sync::Semaphore};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Status, Streaming};
use wire::{
    copy::Options,
    pb::{
        file::{SandboxArchiveFormat, SandboxArchiveSymlinkPolicy},
        sandbox as pb,
        sandbox::upload_archive_request::Payload,
    },
};

use super::{
    Api, Replies,
    errors::{IntoStatus, OrStatus},
    files,
};
use image::tar_entry::TarEntry;

const BLOCK: u64 = 512;
const NANOS: i64 = 1_000_000_000;

/// The tar reader blocks, so each upload takes a thread.
static UPLOADS: Semaphore = Semaphore::const_new(64);

fn check_options(format: i32, symlink_policy: i32) -> Result<(), Status> {
    let are_known = SandboxArchiveFormat::try_from(format).is_ok()
        && SandboxArchiveSymlinkPolicy::try_from(symlink_policy).is_ok();
    are_known
        .then_some(())
        .ok_or_else(|| Status::invalid_argument("the only format is TAR, and the only symlink policy REJECT"))
}

/// `name` with no `.` in it, if it is relative and never goes up.
fn within(name: &[u8]) -> Option<PathBuf> {
    let parts = Path::new(OsStr::from_bytes(name)).components().filter(|part| *part != Component::CurDir);
    let is_text = !name.contains(&0) && name.len() <= 4096;
    parts
        .map(|part| matches!(part, Component::Normal(_)).then_some(part))
        .collect::<Option<_>>()
        .filter(|_| is_text)
}

fn shown(name: &[u8]) -> String {
    quoted(&String::from_utf8_lossy(name))
}

impl Api {
    pub(super) async fn download(
        &self,
        request: pb::DownloadArchiveRequest,
        options: Options,
    ) -> Result<Replies<pb::DownloadArchiveResponse>, Status> {
        check_options(request.format, request.symlink_policy)?;
        let path = request.path;
        let mut session = self.open_files(&request.allocation_id, &path).await?;
        let is_exact = options.is_exact && session.has(feature::EXACT_COPIES);
        let call = if is_exact { Call::Export { follow: options.follow } } else { Call::Download };
        let name = Path::new(&path).file_name().filter(|_| options.is_named && !path.ends_with("/."));
        let (top, tar) = (name.map(PathBuf::from).unwrap_or_default(), tar::Builder::new(Vec::new()));
        session.tell(&Message::Call { path, call }).await.or_status()?;
        let packer = Packer { session, options, top, is_first: true, owner: (0, 0), file: None, tar };
        let chunks = stream::try_unfold(Some(packer), |packer| async {
            let Some(mut packer) = packer else { return Ok(None) };
            let mut goes_on = true;
            while goes_on && packer.tar.get_ref().len() < CHUNK_BYTES {
                goes_on = packer.step().await?;
            }
            let chunk = std::mem::take(packer.tar.get_mut());
            Ok(Some((pb::DownloadArchiveResponse { chunk }, goes_on.then_some(packer))))
        });
        Ok(chunks.boxed())
    }

    pub(super) async fn upload(
        &self,
        mut requests: Streaming<pb::UploadArchiveRequest>,
        mut options: Options,
    ) -> Result<(), Status> {
        let first = tokio::time::timeout(ANSWER_TIME, requests.message()).await.unwrap_or(Ok(None))?;
        let Some(Payload::Open(open)) = first.and_then(|first| first.payload) else {
            return Err(Status::invalid_argument("the first message must be an open"));
        };
        check_options(open.format, open.symlink_policy)?;
        let turn = UPLOADS.acquire().await;
        let mut session = self.open_files(&open.allocation_id, &open.path).await?;
        options.is_exact &= open.overwrite && !open.create_parents && session.has(feature::EXACT_COPIES);
        let call = match options.is_exact {
            true => Call::Import { follow: options.follow },
            false => Call::Upload { parents: open.create_parents, overwrite: open.overwrite },
        };
        session.tell(&Message::Call { path: open.path, call }).await.or_status()?;
        let chunks =
            Box::pin(tokio_stream::StreamExt::timeout(requests, ANSWER_TIME)).map(|request| match request {
                Ok(Ok(pb::UploadArchiveRequest { payload: Some(Payload::Chunk(chunk)) })) => {
                    Ok(io::Cursor::new(chunk))
                }
                Ok(Ok(_)) => Err(io::Error::other("only the first message may be an open")),
                Ok(Err(status)) => Err(io::Error::other(status.message().to_owned())),
                Err(_) => Err(io::Error::other("nothing more of it came for a minute")),
            });
        let unpacked = blocking(move || {
            let (tar, _turn) = (SyncIoBridge::new(StreamReader::new(chunks)), turn);
            let tell = |message| Handle::current().block_on(session.tell(&message)).or_status();
            unpack(tar, options, tell).map(|()| session)
        });
        files::finish(unpacked.await?).await.map(drop)
    }
}

fn unpack(
    tar: impl Read,
    Options { keep_links, is_exact, keep_owners, .. }: Options,
    mut tell: impl FnMut(Message) -> Result<(), Status>,
) -> Result<(), Status> {
    let unreadable = |error: &dyn std::fmt::Display| {
        Status::invalid_argument(format!(
            "the archive is not a readable tar stream, or is compressed: {}",
            one_line(&error.to_string())
        ))
    };
    let has_run_out = Cell::new(false);
    let (reader, meter) = Metered::new(tar.chain(NotingEnd(&has_run_out)));
    let (mut archive, mut buffer) = (tar::Archive::new(reader), vec![0; CHUNK_BYTES]);
    let mut last_owner = None;
    for member in archive.entries().map_err(|error| unreadable(&error))? {
        let mut member = member.map_err(|error| unreadable(&error))?;
        let pax = meter.take_header().map_err(|error| unreadable(&error))?;
        let name = pax.get("path").map_or_else(|| member.path_bytes().into_owned(), Vec::from);
        let target = pax
            .get("linkpath")
            .map(Vec::from)
            .or(member.link_name_bytes().map(Vec::from))
            .unwrap_or_default();
        let refuse = |why: &str| Status::invalid_argument(format!("the archive's {} {why}", shown(&name)));
        let confined = |name: &[u8]| {
            let path = within(name).ok_or_else(|| refuse("leads outside the directory"))?;
            Ok::<_, Status>(Bytes(path.as_os_str().as_bytes().into()))
        };
        let header = member.header();
        let (kind, target) = match header.entry_type() {
            EntryType::XGlobalHeader => (None, Bytes::default()),
            EntryType::Regular if image::sparse::size(&pax).is_some() => {
                return Err(refuse("is a sparse file in PAX form; pack it without --sparse"));
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                (Some(Kind::File), Bytes::default())
            }
            EntryType::Directory => (Some(Kind::Directory), Bytes::default()),
            EntryType::Fifo if is_exact => (Some(Kind::Fifo), Bytes::default()),
            EntryType::Link => (Some(Kind::HardLink), confined(&target)?),
            EntryType::Symlink if keep_links && target.len() <= 4096 => (Some(Kind::Symlink), Bytes(target)),
            EntryType::Symlink => return Err(refuse("is a symbolic link, which the policy REJECT refuses")),
            _ => return Err(refuse("is not a file or a directory")),
        };
        let (seconds, nanos) = pax.time("mtime").unwrap_or((header.mtime().unwrap_or(0).cast_signed(), 0));
        let (mode, mtime_ns) =
            (header.mode().unwrap_or(0o644), seconds.saturating_mul(NANOS).saturating_add(nanos));
        let mut left = if kind == Some(Kind::File) { member.size() } else { 0 };
        if let Some(kind) = kind {
            if is_exact && keep_owners {
                let id = |key, plain: io::Result<u64>| {
                    u32::try_from(pax.number(key).or(plain.ok()).unwrap_or(0)).ok()
                };
                let owner = id("uid", header.uid()).zip(id("gid", header.gid()));
                let (uid, gid) = owner.ok_or_else(|| refuse("has an owner whose id is out of range"))?;
                if last_owner.replace((uid, gid)) != Some((uid, gid)) {
                    tell(Message::Owner { uid, gid })?;
                }
            }
            tell(Message::Entry {
                entry: Entry { path: confined(&name)?, kind, size: left, mode, mtime_ns, target },
            })?;
        }
        while left > 0 {
            let piece = &mut buffer[..usize::try_from(left).unwrap_or(usize::MAX).min(CHUNK_BYTES)];
            member.read_exact(piece).map_err(|error| unreadable(&error))?;
            left -= piece.len() as u64;
            tell(Message::data(piece))?;
        }
        io::copy(&mut member, &mut io::sink()).map_err(|error| unreadable(&error))?;
        meter.expect_header();
    }
    // As the stream of a program that failed between two entries, or before the first.
    if is_exact && has_run_out.get() {
        return Err(Status::invalid_argument(
            "the archive is empty or was cut short: it lacks tar's closing block",
        ));
    }
    tell(Message::Done)
}

struct NotingEnd<'a>(&'a Cell<bool>);

impl Read for NotingEnd<'_> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.set(true);
        Ok(0)
    }
}

struct Packer {
    session: Session,
    options: Options,
    /// What a directory's entries are put below.
    top: PathBuf,
    is_first: bool,
    owner: (u32, u32),
    /// The size of the file whose data is coming, and how much of it has.
    file: Option<(u64, u64)>,
    tar: tar::Builder<Vec<u8>>,
}

impl Packer {
    /// Takes one message. Returns whether more follow.
    async fn step(&mut self) -> Result<bool, Status> {
        match (self.session.replies.next_within(ANSWER_TIME).await.or_status()?, self.file) {
            (Message::Entry { entry }, None) => self.begin(entry)?,
            (Message::Owner { uid, gid }, None) => {
                // An entry must follow, or a stream of these would never fill a chunk.
                let Message::Entry { entry } =
                    self.session.replies.next_within(ANSWER_TIME).await.or_status()?
                else {
                    return Err(SessionError::Broken.into_status());
                };
                self.owner = (uid, gid);
                self.begin(entry)?;
            }
            (Message::Data { bytes }, Some((size, had)))
                if (1..=size - had).contains(&(bytes.0.len() as u64)) =>
            {
                let has = had + bytes.0.len() as u64;
                let padding = if has == size { size.wrapping_neg() % BLOCK } else { 0 };
                self.tar.get_mut().extend(bytes.0.into_iter().chain((0..padding).map(|_| 0)));
                self.file = (has < size).then_some((size, has));
            }
            (Message::Done, None) => return self.tar.finish().map(|()| false).map_err(Status::from),
            _ => return Err(SessionError::Broken.into_status()),
        }
        Ok(true)
    }

    fn begin(&mut self, entry: Entry) -> Result<(), Status> {
        // Anything but a directory comes under its own name already.
        if std::mem::take(&mut self.is_first) && entry.kind != Kind::Directory {
            self.top.clear();
        }
        let place = |name: &Bytes| {
            let path: PathBuf =
                self.top.iter().chain(&within(&name.0).ok_or(SessionError::Broken).or_status()?).collect();
            Ok::<_, Status>(if path.as_os_str().is_empty() { ".".into() } else { path })
        };
        let (kind, target) = match entry.kind {
            Kind::File => (EntryType::Regular, Vec::new()),
            Kind::Directory => (EntryType::Directory, Vec::new()),
            Kind::Symlink if self.options.keep_links => (EntryType::Symlink, entry.target.0),
            Kind::Symlink => {
                return Err(Status::failed_precondition(format!(
                    "{} is a symbolic link, which the policy REJECT refuses",
                    shown(&entry.path.0)
                )));
            }
            Kind::HardLink if self.options.is_exact => {
                (EntryType::Link, place(&entry.target)?.as_os_str().as_bytes().into())
            }
            Kind::Fifo if self.options.is_exact => (EntryType::Fifo, Vec::new()),
            // Sockets and devices have no content.
            Kind::Other | Kind::HardLink | Kind::Fifo => return Ok(()),
        };
        let (path, size) = (&place(&entry.path)?, if entry.kind == Kind::File { entry.size } else { 0 });
        self.file = (size > 0).then_some((size, 0));
        let (mode, owner, mtime) = (entry.mode, self.owner, entry.mtime_ns / NANOS);
        // With no data, the builder writes the header alone.
        let written = TarEntry { path, kind, mode, owner, mtime, size, target: &target }
            .append(&mut self.tar, io::empty());
        written.map_err(|_| SessionError::Broken.into_status())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_stays_within_its_directory() {
        assert_eq!(super::within(b"./a//b/."), Some("a/b".into()));
        assert_eq!([&b"/a"[..], b"a/../b", b"..", b"a\0"].map(super::within), [const { None }; 4]);
    }
}
