//! The agent's end of one command or file call in a sandbox.
//!
//! The helper shares the sandbox with untrusted code, so whatever comes from it is bounded, and is
//! only ever passed on to the client. Dropping a session makes the helper kill what it started.

use std::{io, os::unix::net::UnixStream, sync::Arc, time::Duration};

use base::{
    Lane,
    channel::adopt_socket,
    text::{clip, printable},
};
use futures_util::FutureExt;
use guest::protocol::{CHUNK_BYTES, Message, Workload, feature};
use nix::libc;
use runtime::{
    Machine,
    shim::{self, Features},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::unix::{OwnedReadHalf, OwnedWriteHalf},
    sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::{
    Sandbox, Visit,
    sandbox::MAX_SESSIONS,
    standby::{self, Sockets},
};

/// A chunk of data, or an entry with two long paths.
const MAX_REPLY_BYTES: usize = CHUNK_BYTES + 64;
/// For the helper to answer, in a sandbox that may be short of CPU.
pub const ANSWER_TIME: Duration = Duration::from_secs(60);
/// For the agent to notice that a sandbox has ended.
const ENDING_TIME: Duration = Duration::from_secs(3);

/// Each mounts two filesystems.
static KEPT_FILES: Lane = Lane::new(2);
/// On the whole node. Each is a process of the node's own, with a loop device.
static READERS: Semaphore = Semaphore::const_new(32);

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error("the sandbox is not running: {0}")]
    NotRunning(String),
    #[error("the sandbox is paused; `holdfast unpause` lets it go on")]
    Paused,
    #[error(
        "the sandbox has {MAX_SESSIONS} commands, file calls and forwarded connections under way, which is the limit"
    )]
    Busy,
    #[error("{cause}")]
    Refused { errno: i32, cause: String },
    /// A refusal for which the command's program is at fault.
    #[error("{cause}")]
    CannotRun { errno: i32, cause: String },
    #[error("the sandbox's helper gave no answer in {} s", .0.as_secs())]
    Silent(Duration),
    #[error("the sandbox's helper was killed or broke off; the sandbox may be at its limit on processes")]
    Broken,
}

impl SessionError {
    pub fn means_absent(&self) -> bool {
        matches!(self, Self::Refused { errno: libc::ENOENT | libc::ENOTDIR, .. })
    }
}

type Result<T> = std::result::Result<T, SessionError>;

/// What a session holds of its sandbox.
type Place = (OwnedSemaphorePermit, Visit, OwnedRwLockReadGuard<()>);

pub struct Session {
    pub replies: Replies,
    pub requests: Requests,
    /// For what must not wait behind data.
    pub side: Requests,
}

pub struct Replies {
    /// Present until this is dropped.
    socket: Option<(BufReader<OwnedReadHalf>, OwnedRwLockReadGuard<()>)>,
    sandbox: Arc<Sandbox>,
    to_workload: bool,
    features: Features,
    /// The helper went without reading all that it was sent.
    left_unread: bool,
    _place: (OwnedSemaphorePermit, Visit),
    _reader: Option<SemaphorePermit<'static>>,
}

impl Drop for Replies {
    fn drop(&mut self) {
        let sandbox = self.sandbox.clone();
        let record = sandbox.record();
        let Some((socket, gate)) = self.socket.take().filter(|_| record.ending().is_none()) else { return };
        tokio::spawn(async move { (standby::until_closed(socket).await, gate) }.map(drop));
        if !self.to_workload && record.spec.pids_limit >= standby::MIN_PIDS_LIMIT {
            tokio::spawn(async move {
                let leave = || sandbox.gate.try_read().ok().filter(|_| !sandbox.is_paused());
                sandbox.standby.keep(sandbox.shim.clone(), &sandbox.shim_calls, leave, sandbox.ended()).await
            });
        }
    }
}

pub struct Requests(OwnedWriteHalf);

impl Sandbox {
    /// With `to_workload`, it is for the workload's own input. Waits for a sandbox that is starting.
    pub async fn open_session(self: &Arc<Self>, to_workload: bool) -> Result<Session> {
        let place = self.take_place().await?;
        // The boot has a time limit of its own.
        self.started().await;
        let features = self.features().await;
        self.why_not_running().map_or(Ok(()), Err)?;
        if self.is_paused() {
            return Err(SessionError::Paused);
        }
        if !features.has(feature::SESSIONS) {
            return Err(SessionError::Refused {
                errno: 0,
                cause: "it takes no commands or file calls".into(),
            });
        }
        let waiting = if to_workload { None } else { self.standby.take().await };
        let opened = match waiting {
            Some(sockets) => Ok(sockets),
            None => standby::open(self.shim.clone(), &self.shim_calls, to_workload).await,
        };
        match opened {
            Ok(sockets) => Ok(self.session(sockets, to_workload, features, place)),
            Err(error) => {
                Err(self.explain(SessionError::Refused { errno: 0, cause: format!("{error:#}") }).await)
            }
        }
    }

    /// For a file call, which may also read the kept files of a sandbox that has ended.
    pub async fn open_files(self: &Arc<Self>, machine: &Arc<Machine>) -> Result<Session> {
        let opened = self.open_session(false).await;
        let (record, machine) = (self.record(), machine.clone());
        if opened.is_ok() || !record.has_files() {
            return opened;
        }
        let turn =
            timeout(ANSWER_TIME, READERS.acquire()).await.map_err(|_| SessionError::Silent(ANSWER_TIME))?;
        let place = self.take_place().await?;
        let sockets = KEPT_FILES.run(move || {
            let ((main, theirs), (side, _)) = (UnixStream::pair()?, UnixStream::pair()?);
            machine.read_kept_files(&record, theirs)?;
            anyhow::Ok((adopt_socket(main)?, adopt_socket(side)?))
        });
        let sockets =
            sockets.await.map_err(|error| SessionError::Refused { errno: 0, cause: format!("{error:#}") })?;
        let mut session = self.session(sockets, false, Features::of(feature::ALL), place);
        session.replies._reader = turn.ok();
        Ok(session)
    }

    /// It waits for a checkpoint, which has a time limit of its own.
    async fn take_place(&self) -> Result<Place> {
        let permit = self.sessions.clone().try_acquire_owned().map_err(|_| SessionError::Busy)?;
        Ok((permit, self.visits.begin(), self.gate.clone().read_owned().await))
    }

    fn session(
        self: &Arc<Self>,
        (main, side): Sockets,
        to_workload: bool,
        features: Features,
        (permit, visit, gate): Place,
    ) -> Session {
        let ((replies, requests), sandbox) = (main.into_split(), self.clone());
        let socket = Some((BufReader::new(replies), gate));
        Session {
            replies: Replies {
                socket,
                sandbox,
                to_workload,
                features,
                left_unread: false,
                _place: (permit, visit),
                _reader: None,
            },
            requests: Requests(requests),
            side: Requests(side.into_split().1),
        }
    }

    /// Of its shim and its helper. Until the shim says, only what every release has is relied on.
    pub(crate) async fn features(&self) -> Features {
        let mut features = self.features.subscribe();
        tokio::select! {
            _ = timeout(ENDING_TIME, features.wait_for(Option::is_some)) => {}
            _ = self.ended() => {}
        }
        self.features.borrow().clone().unwrap_or_else(shim::first_features)
    }

    fn why_not_running(&self) -> Option<SessionError> {
        let record = self.record();
        let ending = record.ending()?;
        Some(SessionError::NotRunning(match ending.diagnostic {
            Some(diagnostic) => format!("{}: {}", <&str>::from(diagnostic), ending.explanation()),
            None => "its workload has finished".into(),
        }))
    }

    /// A session that breaks most often does so because its sandbox has ended.
    async fn explain(&self, otherwise: SessionError) -> SessionError {
        timeout(ENDING_TIME, self.ended()).await.ok();
        // The reason is known only when its processes are gone, which is slow on a machine that is short of memory.
        if self.record().ending().is_none() {
            timeout(ANSWER_TIME, self.settled()).await.ok();
        }
        self.why_not_running().unwrap_or(otherwise)
    }
}

impl Replies {
    async fn read(&mut self) -> io::Result<Message> {
        let (socket, _) = self.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let length = socket.read_u32_le().await? as usize;
        let mut body =
            vec![
                0;
                Some(length).filter(|length| *length <= MAX_REPLY_BYTES).ok_or(io::ErrorKind::InvalidData)?
            ];
        socket.read_exact(&mut body).await?;
        Message::parse(&body)
    }

    /// Waits for as long as it takes. A refusal is an error.
    pub async fn next(&mut self) -> Result<Message> {
        match self.read().await {
            Ok(Message::Refused { errno, cause }) => {
                Err(SessionError::Refused { errno, cause: printable(&clip(&cause, 1024)) })
            }
            Ok(Message::CannotRun { errno, cause }) => {
                Err(SessionError::CannotRun { errno, cause: printable(&clip(&cause, 1024)) })
            }
            Ok(message) => Ok(message),
            Err(error) => {
                self.left_unread |= error.kind() == io::ErrorKind::ConnectionReset;
                Err(self.sandbox.explain(SessionError::Broken).await)
            }
        }
    }

    pub async fn next_within(&mut self, limit: Duration) -> Result<Message> {
        timeout(limit, self.next()).await.map_err(|_| SessionError::Silent(limit))?
    }

    pub async fn expect(&mut self, wanted: Message) -> Result<()> {
        if self.next_within(ANSWER_TIME).await? == wanted { Ok(()) } else { Err(SessionError::Broken) }
    }
}

impl Requests {
    /// Waits for as long as the helper does not read. If it fails, the replies say why.
    pub async fn send(&mut self, message: &Message) -> io::Result<()> {
        self.0.write_all(&message.frame()?).await
    }

    pub async fn send_data(&mut self, data: &[u8]) -> io::Result<()> {
        for chunk in data.chunks(CHUNK_BYTES) {
            self.send(&Message::data(chunk)).await?;
        }
        Ok(())
    }
}

impl Session {
    /// Whether its helper has this feature.
    pub fn has(&self, feature: &str) -> bool {
        self.replies.features.has(feature)
    }

    /// The command goes on by itself. The next reply is an exit code of zero.
    pub async fn detach(&mut self, workload: Workload) -> Result<()> {
        if !self.has(feature::DETACH) {
            let cause = "an older holdfast started this sandbox, so it cannot detach a command".into();
            return Err(SessionError::Refused { errno: 0, cause });
        }
        self.tell(&Message::Detach { workload }).await?;
        self.replies.expect(Message::Started).await
    }

    /// The helper reports a start after it has made it, and the command may end the sandbox in between.
    /// So a command that the helper has read counts as started, and its first reply is that ending.
    pub async fn start(&mut self, workload: Workload) -> Result<()> {
        let (says_why, names_a_user) =
            (self.replies.features.has(feature::CANNOT_RUN), !workload.user.is_empty());
        self.tell(&if says_why { Message::Execute { workload } } else { Message::Start { workload } })
            .await?;
        match self.replies.expect(Message::Started).await {
            Err(SessionError::NotRunning(_)) if !self.replies.left_unread => Ok(()),
            Err(SessionError::Refused { errno, cause })
                if !says_why && blames_the_program(errno, names_a_user) =>
            {
                Err(SessionError::CannotRun { errno, cause })
            }
            answer => answer,
        }
    }

    /// For a message that the helper is to take at once.
    pub async fn tell(&mut self, message: &Message) -> Result<()> {
        match timeout(ANSWER_TIME, self.requests.send(message)).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => {
                Err(self.replies.next_within(ANSWER_TIME).await.err().unwrap_or(SessionError::Broken))
            }
            Err(_) => Err(SessionError::Silent(ANSWER_TIME)),
        }
    }
}

/// For a helper that gives only a number. It gives ENOENT for an unknown user too.
fn blames_the_program(errno: i32, names_a_user: bool) -> bool {
    matches!(errno, libc::EACCES | libc::EPERM | libc::ENOEXEC | libc::EISDIR)
        || (errno == libc::ENOENT && !names_a_user)
}
