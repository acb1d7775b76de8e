//! The only code that touches cgroups, mounts, loop devices, netlink and namespaces.
//!
//! Everything here blocks, so async code calls it through [`blocking`]. An error that has a
//! known remedy carries a [`Fault`](crate::capability::Fault) in its chain.

pub mod cgroup;
pub mod channel;
pub mod clock;
pub mod disk;
pub mod facts;
pub mod files;
pub mod fingerprint;
pub mod hardware;
pub mod jail;
pub mod kvm;
pub mod layout;
pub mod mount;
pub mod network;
pub mod pem;
pub mod process;
pub mod proxy;
mod sys;
pub mod tool;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs blocking work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Locks a mutex whether or not a thread panicked under it: one bug must not wedge the node.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
