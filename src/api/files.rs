//! One file call, made by the helper. The agent never resolves a sandbox's path.

use std::time::Duration;

use base::{quantity::format_bytes, text::quoted};
use guest::protocol::{CHUNK_BYTES, Call, Entry, Kind, Message};
use node::session::{Session, SessionError};
use tonic::Status;
use wire::{
    pb::file::{SandboxFileInfo, SandboxFileKind},
    signed,
};

use super::{
    Api,
    errors::{IntoStatus, OrStatus},
};

/// Of a request, of a file that is read in one piece, and of a listing.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// Copying or removing a large tree gives no sign of life until it is done.
const CALL_TIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Answer {
    pub entries: Vec<SandboxFileInfo>,
    pub data: Vec<u8>,
}

pub fn check_path(path: &str) -> Result<(), Status> {
    if path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(Status::invalid_argument(format!(
            "{} is not a path: it must have 1 to 4096 bytes and no NUL",
            quoted(path)
        )));
    }
    Ok(())
}

fn info(entry: Entry) -> SandboxFileInfo {
    let kind = match entry.kind {
        Kind::File => SandboxFileKind::File,
        Kind::Directory => SandboxFileKind::Directory,
        Kind::Symlink => SandboxFileKind::Symlink,
        Kind::Other | Kind::HardLink | Kind::Fifo => SandboxFileKind::Other,
    };
    let path = String::from_utf8_lossy(&entry.path.0).into_owned();
    SandboxFileInfo {
        path,
        kind: kind.into(),
        size: signed(entry.size),
        mode: entry.mode & 0o7777,
        mtime_ns: entry.mtime_ns,
    }
}

impl Api {
    pub(super) async fn open_files(&self, id: &str, path: &str) -> Result<Session, Status> {
        check_path(path)?;
        self.sandbox(id)?.open_files(&self.node.machine).await.or_status()
    }

    pub(super) async fn begin_call(&self, id: &str, path: String, call: Call) -> Result<Session, Status> {
        let mut session = self.open_files(id, &path).await?;
        session.tell(&Message::Call { path, call }).await.or_status()?;
        Ok(session)
    }

    pub(super) async fn call(&self, id: &str, path: String, call: Call) -> Result<Answer, Status> {
        finish(self.begin_call(id, path, call).await?).await
    }

    pub(super) async fn write(
        &self,
        id: &str,
        path: String,
        parents: bool,
        data: &[u8],
    ) -> Result<(), Status> {
        let mut session = self.begin_call(id, path, Call::Write { parents }).await?;
        for message in data.chunks(CHUNK_BYTES).map(Message::data).chain([Message::Done]) {
            session.tell(&message).await.or_status()?;
        }
        finish(session).await.map(drop)
    }
}

pub async fn finish(mut session: Session) -> Result<Answer, Status> {
    let collect = async {
        let (mut answer, mut bytes) = (Answer::default(), 0);
        while bytes <= MAX_MESSAGE_BYTES {
            match session.replies.next().await.or_status()? {
                Message::Done => return Ok(answer),
                Message::Data { bytes: data } => {
                    bytes += data.0.len().max(1);
                    answer.data.extend(data.0);
                }
                Message::Entry { entry } => {
                    let info = info(entry);
                    bytes += size_of::<SandboxFileInfo>() + info.path.len();
                    answer.entries.push(info);
                }
                _ => return Err(SessionError::Broken.into_status()),
            }
        }
        let limit = format_bytes(MAX_MESSAGE_BYTES as u64);
        Err(Status::resource_exhausted(format!(
            "it is over the limit of {limit} for one reply; download it as an archive"
        )))
    };
    tokio::time::timeout(CALL_TIME, collect).await.map_err(|_| SessionError::Silent(CALL_TIME)).or_status()?
}
