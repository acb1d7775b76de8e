//! Telling whether a snapshot's file is still what was written. The checksum is against faults of the disk and
//! slips of the hand: whoever could forge a file here could forge its seal too.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, ensure};
use model::snapshot::Seal;
use rustix::fs::{FallocateFlags, fallocate};

const PIECE_BYTES: usize = 64 << 10;
static ZEROS: [u8; PIECE_BYTES] = [0; PIECE_BYTES];

/// Gives its runs of zeros back to the disk, and returns once all of it is there.
pub fn seal(path: &Path) -> Result<Seal> {
    let sealed = || {
        let file = File::options().read(true).write(true).open(path)?;
        // Where that cannot be done, the zeros only take room.
        let punch = |start, length| {
            _ = fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, length)
        };
        let seal = read(&file, punch)?;
        file.sync_all().map(|()| seal)
    };
    sealed().with_context(|| format!("cannot finish {}", path.display()))
}

pub fn verify(path: &Path, sealed: Seal) -> Result<()> {
    let found = File::open(path).and_then(|file| read(&file, |_, _| {}));
    let found = found.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(found == sealed, "{} is not what was written", path.display());
    Ok(())
}

/// `on_zeros` is given the start and the length of each run of them.
fn read(file: &File, on_zeros: impl Fn(u64, u64)) -> std::io::Result<Seal> {
    let (length, mut hasher, mut buffer) =
        (file.metadata()?.len(), crc32fast::Hasher::new(), vec![0; PIECE_BYTES]);
    let (mut bytes, mut data_end) = (0, 0);
    let zeros_up_to = |start: u64, end: u64| (start < end).then(|| on_zeros(start, end - start));
    for start in (0..length).step_by(PIECE_BYTES) {
        let piece =
            &mut buffer[..usize::try_from(length - start).map_or(PIECE_BYTES, |left| left.min(PIECE_BYTES))];
        file.read_exact_at(piece, start)?;
        if *piece != ZEROS[..piece.len()] {
            zeros_up_to(data_end, start);
            hasher.update(&start.to_le_bytes());
            hasher.update(piece);
            (bytes, data_end) = (bytes + piece.len() as u64, start + piece.len() as u64);
        }
    }
    zeros_up_to(data_end, length);
    Ok(Seal { length, bytes, checksum: hasher.finalize() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_is_noticed_in_data_and_in_a_hole() {
        for place in [1, 3 * PIECE_BYTES as u64, 1 << 20] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().write_all_at(b"data", 0).and(file.as_file().set_len(1 << 20)).unwrap();
            let sealed = seal(file.path()).unwrap();
            assert_eq!((sealed.bytes, verify(file.path(), sealed).is_ok()), (PIECE_BYTES as u64, true));
            file.as_file().write_all_at(b"x", place).unwrap();
            assert!(verify(file.path(), sealed).is_err());
        }
    }
}
