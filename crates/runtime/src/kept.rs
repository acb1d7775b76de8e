//! Reading the files that are kept of an ended sandbox. All of this blocks.
//!
//! Only the file that holds its writable layer stays. Each call mounts that anew, under an overlay
//! that is attached nowhere, and starts the helper shut into it. The mounts end with that process.

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
};

use anyhow::{Context, Result};
use base::{files, random};
use host::{
    jail::{Jail, JailedDir},
    mount::{self, Overlay},
    process, tool,
};
use model::sandbox::Record;

use crate::{Machine, root::Root};

/// For the names in a directory, and those of a tree's hard links.
const READER_BYTES: u64 = 256 << 20;

impl Machine {
    /// With the upper by itself.
    pub(crate) fn open_kept_files(&self, record: &Record) -> Result<(Overlay, JailedDir)> {
        let (lowers, point) = (self.lowers(record)?, self.layout.scratch().join(random::id()));
        let opened =
            mount::ext4_read_only(&Root::within(&self.shim(&record.id).0).disk, &point).and_then(|()| {
                let upper = [point.join("upper")];
                Ok((Overlay::new(&[&upper, &lowers[..]].concat(), None)?, Jail::open(&upper[0])?.top()?))
            });
        mount::unmount(&point).and_then(|()| files::remove(&point))?;
        opened.context("cannot open its kept files")
    }

    /// `socket` is the helper's end of the session.
    pub fn read_kept_files(&self, record: &Record, socket: UnixStream) -> Result<()> {
        let (overlay, _) = self.open_kept_files(record)?;
        let mut helper = tool::bare_command(self.helper_layer()?.join(guest::PATH.trim_start_matches('/')));
        helper
            .arg(guest::kept::ARGUMENT)
            .arg(record.spec.working_dir(record.image()))
            .current_dir(overlay.root());
        helper.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).stderr(Stdio::null());
        process::limit_child_memory(&mut helper, READER_BYTES);
        process::spawn_daemon(helper, None)
    }
}
