//! A session that is opened ahead of its call. Starting its process is half of what a short command costs.
//!
//! One is opened when a call ends, since calls come in runs, and is closed if no other follows.

use std::{
    io::ErrorKind,
    os::{fd::AsFd, unix::net},
    time::Duration,
};

use anyhow::Result;
use base::{Lane, channel::adopt_socket};
use runtime::shim::Shim;
use rustix::net::{RecvFlags, recv};
use tokio::{
    io::AsyncRead,
    net::UnixStream,
    sync::{Mutex, oneshot},
};

const LIFE: Duration = Duration::from_secs(30);
/// For the helper to close its end of a session that is over.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// Under this, the four threads of one that waits would be missed.
pub(super) const MIN_PIDS_LIMIT: u32 = 128;

/// The agent's ends of a session's two sockets.
pub(super) type Sockets = (UnixStream, UnixStream);

pub(super) async fn open(shim: Shim, calls: &Lane, to_workload: bool) -> Result<Sockets> {
    calls
        .run(move || {
            let ((main, their_main), (side, their_side)) =
                (net::UnixStream::pair()?, net::UnixStream::pair()?);
            shim.open_session([their_main.as_fd(), their_side.as_fd()], to_workload)?;
            Ok((adopt_socket(main)?, adopt_socket(side)?))
        })
        .await
}

/// The agent has shut its own end already.
pub(super) async fn until_closed(mut socket: impl AsyncRead + Unpin) {
    tokio::time::timeout(CLOSING_TIME, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok();
}

/// With what tells its keeper that it has been taken.
type Waiting = (Sockets, oneshot::Sender<()>);

#[derive(Default)]
pub(super) struct Standby(Mutex<Option<Waiting>>);

impl Standby {
    /// Not one that has spoken or closed: its process did not start, or has been killed.
    pub async fn take(&self) -> Option<Sockets> {
        let ((main, side), _taken) = self.0.lock().await.take()?;
        let heard = recv(&main, &mut [0], RecvFlags::PEEK);
        heard.is_err_and(|error| error.kind() == ErrorKind::WouldBlock).then_some((main, side))
    }

    /// Returns once the helper has closed its end too.
    pub async fn close(&self) {
        if let Some((main, _)) = self.take().await {
            let (replies, _) = main.into_split();
            until_closed(replies).await;
        }
    }

    /// Unless there is one already, or `leave` gives nothing to hold while it is opened. Returns when it has been taken or closed.
    pub async fn keep<T>(
        &self,
        shim: Shim,
        calls: &Lane,
        leave: impl FnOnce() -> Option<T>,
        until: impl Future,
    ) {
        let (mut slot, (taken, mut when_taken)) = (self.0.lock().await, oneshot::channel());
        let Some(leave) = slot.is_none().then(leave).flatten() else { return };
        *slot = open(shim, calls, false).await.ok().map(|sockets| (sockets, taken));
        drop((slot, leave));
        tokio::select! {
            _ = &mut when_taken => return,
            _ = tokio::time::timeout(LIFE, until) => {}
        }
        drop(when_taken);
        self.0.lock().await.take_if(|(_, taken)| taken.is_closed());
    }
}
