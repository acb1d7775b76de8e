//! Names for many directories that fit in one mount option.
//!
//! `fsconfig` takes 255 bytes for a value, and only from Linux 6.8 can an overlay's lowers be given one at a time.

use std::{os::fd::OwnedFd, path::PathBuf};

use anyhow::Result;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::process::side_by_side;

const MAX_VALUE_BYTES: usize = 255;
/// How many directories always fit.
pub const MAX_NAMES: usize = 88;

fn numbers(count: usize) -> String {
    (0..count).map(|number| number.to_string()).collect::<Vec<_>>().join(":")
}

/// Calls `mount` with a list of `paths`, which are absolute and have no colon. The list is good only during that call.
pub fn with_list(paths: &[PathBuf], mount: impl FnOnce(&str) -> Result<OwnedFd> + Send) -> Result<OwnedFd> {
    let plain = paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(":");
    if plain.len() <= MAX_VALUE_BYTES {
        return mount(&plain);
    }
    // It is attached nowhere, so nothing is left of it, whatever happens.
    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let links = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    for (number, path) in paths.iter().enumerate() {
        rustix::fs::symlinkat(path, &links, number.to_string())?;
    }
    let on_its_own_thread = || {
        // No other thread's working directory changes with it.
        unshare(CloneFlags::CLONE_FS)?;
        rustix::process::fchdir(&links)?;
        mount(&numbers(paths.len()))
    };
    side_by_side(|| Ok(()), on_its_own_thread)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn as_many_names_fit_as_are_promised() {
        assert!(numbers(MAX_NAMES).len() <= MAX_VALUE_BYTES);
    }
}
