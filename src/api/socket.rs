//! The local socket, and those of pods. Whoever can use the first can read any file as an image, so it is for root alone.

use std::{
    fs,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use axum::Router;
use tokio_util::sync::CancellationToken;

use super::{
    connection::{self, ACCEPT_PAUSE},
    connection_limit::Slots,
};

/// Each command takes one, so this many can be at work in each of a pod's sandboxes.
const CONNECTIONS_FOR_A_SLOT: usize = 32;

/// Removes its file when it is dropped, and the directory if it made that.
pub struct Socket {
    path: PathBuf,
    listener: UnixListener,
    made_dir: Option<PathBuf>,
    /// For a pod's socket, which any user of that pod may use: how many connections it takes.
    pods_share: Option<usize>,
}

impl Socket {
    /// Fails if something other than a dead agent's socket is at `path`.
    pub fn check_free(path: &Path) -> Result<()> {
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        ensure!(
            found.file_type().is_socket(),
            "{} exists and is not a socket; set socket to another path",
            path.display()
        );
        ensure!(
            UnixStream::connect(path).is_err(),
            "another agent is listening on {}; stop it, or set another socket",
            path.display()
        );
        Ok(())
    }

    pub fn bind(path: &Path) -> Result<Self> {
        Self::check_free(path)?;
        let made_dir = path.parent().filter(|dir| !dir.exists()).map(Path::to_owned);
        let bind = || {
            made_dir.as_ref().map(fs::create_dir_all).transpose()?;
            fs::remove_file(path).ok();
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { path: path.into(), listener, made_dir, pods_share: None })
    }

    /// The directories above `path` keep the host's users out.
    pub(super) fn bind_for_a_pod(path: &Path, slots: usize) -> Result<Self> {
        let mut socket = Self::bind(path)?;
        socket.pods_share = Some(slots.saturating_mul(CONNECTIONS_FOR_A_SLOT));
        fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
        Ok(socket)
    }

    /// The file's mode keeps others out; the peer's id is checked in case someone widens it. Dropping this ends
    /// a pod's connections.
    pub(super) async fn serve(&self, routes: Router) -> Result<()> {
        let listener = tokio::net::UnixListener::from_std(self.listener.try_clone()?)?;
        let (mut slots, closed) = (Slots::default(), CancellationToken::new());
        let _closing = self.pods_share.map(|_| closed.clone().drop_guard());
        loop {
            match listener.accept().await {
                Ok((stream, _))
                    if self.pods_share.is_some() || stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) =>
                {
                    let attend =
                        connection::attend_local(stream, routes.clone(), slots.take(self.pods_share).await);
                    tokio::spawn(closed.clone().run_until_cancelled_owned(attend));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
        self.made_dir.as_ref().map(fs::remove_dir);
    }
}
