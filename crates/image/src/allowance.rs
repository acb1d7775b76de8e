//! What an image may still add to the disk.

use base::quantity::{MIB, format_bytes};
use model::config;
use serde::{Deserialize, Serialize};

/// How much is written between two looks at the disk, which others are filling too.
const STRIDE_BYTES: u64 = 8 * MIB;
/// What even an empty file or a directory takes.
const ENTRY_BYTES: u64 = 4096;
/// What an entry with long names adds to a tar stream, beyond its content.
const HEADER_BYTES: u64 = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OverLimit(String);

/// Whether the disk has this many bytes to spare, if need be after unused images have gone.
pub type HasRoom<'a> = &'a (dyn Fn(u64) -> bool + Sync);

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Amount {
    pub bytes: u64,
    pub entries: u64,
}

pub struct Allowance<'a> {
    limits: &'a config::Images,
    has_room: HasRoom<'a>,
    /// The image's layers that are stored already. They count against its limits, and need no room.
    stored: Amount,
    bytes: u64,
    entries: u64,
    /// The use of the disk up to which there was room at the last look.
    cleared: u64,
}

impl<'a> Allowance<'a> {
    pub fn new(limits: &'a config::Images, has_room: HasRoom<'a>) -> Self {
        Self { limits, has_room, stored: Amount::default(), bytes: 0, entries: 0, cleared: 0 }
    }

    pub fn on_top_of(mut self, stored: Amount) -> Result<Self, OverLimit> {
        self.stored = stored;
        self.check_limits().map(|()| self)
    }

    pub fn total(&self) -> Amount {
        let Amount { bytes, entries } = self.stored;
        Amount { bytes: bytes.saturating_add(self.bytes), entries: entries.saturating_add(self.entries) }
    }

    /// A bound on a layer that is read and not unpacked.
    pub fn longest_tar(&self) -> u64 {
        self.limits.max_unpacked_size.saturating_add(self.limits.max_entries.saturating_mul(HEADER_BYTES))
    }

    fn check_limits(&self) -> Result<(), OverLimit> {
        let Amount { bytes, entries } = self.total();
        let config::Images { max_entries, max_unpacked_size, .. } = self.limits;
        if entries > *max_entries {
            return Err(OverLimit(format!(
                "it has more than {max_entries} entries, the limit images.max_entries"
            )));
        }
        if bytes > *max_unpacked_size {
            let limit = format_bytes(*max_unpacked_size);
            return Err(OverLimit(format!(
                "it unpacks to more than {limit}, the limit images.max_unpacked_size"
            )));
        }
        Ok(())
    }

    /// Before an entry of this size is written.
    pub fn charge(&mut self, bytes: u64) -> Result<(), OverLimit> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(bytes));
        self.check_limits()?;
        let used = self.bytes.saturating_add(self.entries * ENTRY_BYTES);
        if used > self.cleared {
            self.cleared = used.saturating_add(STRIDE_BYTES);
            // The packed copy of all of it will lie beside the tree for a moment.
            if !(self.has_room)(self.bytes.saturating_add(bytes).saturating_add(2 * STRIDE_BYTES)) {
                return Err(OverLimit(format!(
                    "it unpacks to at least {}, and the disk of state_dir has no room for twice that",
                    format_bytes(used)
                )));
            }
        }
        Ok(())
    }
}
