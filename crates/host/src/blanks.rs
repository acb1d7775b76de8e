//! Empty ext4 filesystems, of which mkfs makes only the first of each size. The others are copies of its few blocks.

use std::{
    collections::VecDeque,
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use base::lock;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::disk;

const MAX_SIZES: usize = 8;
/// What mkfs writes for a root of about 90 GiB. One that takes more is made by mkfs each time.
const MAX_BYTES: u64 = 512 << 10;

/// What mkfs has written, and where.
type Extents = Vec<(u64, Vec<u8>)>;

/// By size, the latest first.
#[derive(Default)]
pub struct Blanks(Mutex<VecDeque<(u64, Arc<Extents>)>>);

impl Blanks {
    /// As [`disk::make_ext4`]. The copies share a UUID, so none may be a lower layer beside another.
    pub fn make(&self, image: &Path, size: u64) -> Result<()> {
        let known = lock(&self.0).iter().find(|(of, _)| *of == size).map(|(_, extents)| extents.clone());
        disk::make_file(image, size, |file| {
            if let Some(extents) = known {
                let written = extents.iter().try_for_each(|(at, bytes)| file.write_all_at(bytes, *at));
                return written.with_context(|| format!("cannot write {}", image.display()));
            }
            disk::format_ext4(image)?;
            if let Some(extents) = extents(file) {
                let mut known = lock(&self.0);
                known.retain(|(of, _)| *of != size);
                known.push_front((size, extents.into()));
                known.truncate(MAX_SIZES);
            }
            Ok(())
        })
    }
}

/// `None` unless all of them could be read, within [`MAX_BYTES`].
fn extents(file: &File) -> Option<Extents> {
    let (mut extents, mut end, mut left) = (Vec::new(), 0, MAX_BYTES);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Some(extents),
            start => start.ok()?,
        };
        end = seek(file, SeekFrom::Hole(start)).ok()?;
        left = left.checked_sub(end - start)?;
        let mut bytes = vec![0; (end - start).try_into().ok()?];
        file.read_exact_at(&mut bytes, start).ok()?;
        if bytes.iter().any(|byte| *byte != 0) {
            extents.push((start, bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_of_a_size_is_the_first_byte_for_byte_and_as_fully_reserved() {
        use std::os::unix::fs::MetadataExt;
        let (dir, blanks) = (tempfile::tempdir().unwrap(), Blanks::default());
        let make = |name: &str, size: u64| {
            let image = dir.path().join(name);
            blanks.make(&image, size).unwrap();
            assert!(image.metadata().unwrap().blocks() * 512 >= size);
            std::fs::read(image).unwrap()
        };
        let (first, other) = (make("first", 16 << 20), make("other", 20 << 20));
        // mkfs would have given it a UUID of its own.
        assert!(make("second", 16 << 20) == first && make("another", 20 << 20) == other);
        (0..MAX_SIZES as u64).for_each(|n| drop(make(&n.to_string(), (4 + n) << 20)));
        assert!(make("forgotten", 16 << 20) != first);
    }
}
