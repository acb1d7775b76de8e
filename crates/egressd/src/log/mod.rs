//! The egress log: what each sandbox was allowed and denied, and why.
//!
//! egressd writes it, so it goes on while the agent is down, and the agent reads it as untrusted.
//! A sandbox has one file for each verdict, so that a busy download pushes no denial out.

mod entry;
mod journal;
pub mod ring;
pub mod suggest;

use std::{fs::File, path::Path};

use anyhow::{Context, Result};
use base::files;
pub use entry::{Attempt, Entry, Failure, POLICY};
pub use journal::{Journal, verdicts};
pub use ring::MAX_FILE_BYTES;

/// In the order of `usize::from(entry.allowed)`.
const FILES: [&str; 2] = ["denied", "allowed"];
pub const MAX_BYTES: u64 = 2 * MAX_FILE_BYTES;

/// Opens a sandbox's files for egressd, making them if need be.
pub fn open(dir: &Path) -> Result<[File; 2]> {
    files::make_dir(dir)?;
    let [denied, allowed] = FILES
        .map(|name| File::options().read(true).write(true).create(true).truncate(false).open(dir.join(name)));
    denied
        .and_then(|denied| Ok([denied, allowed?]))
        .with_context(|| format!("cannot open the log in {}", dir.display()))
}

/// How far one sandbox's log has been read.
#[derive(Default)]
pub struct Cursor([u64; 2]);

impl Cursor {
    /// The entries since the last call, oldest first. A sandbox with no link has none.
    pub fn read(&mut self, dir: &Path) -> Vec<Entry> {
        let opened = FILES
            .iter()
            .zip(&mut self.0)
            .filter_map(|(name, next)| Some((File::open(dir.join(name)).ok()?, next)));
        let mut entries: Vec<Entry> = opened.flat_map(|(file, next)| ring::read(&file, next)).collect();
        entries.sort_by_key(|entry| entry.unix_micros);
        entries
    }
}
