//! Writing a new file so that its runs of zeros become holes. A tar stream does not say where they were.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom, Write},
};

/// The smallest hole that filesystems have.
const BLOCK: [u8; 4096] = [0; 4096];

/// A hole at the end is there only after the file's length has been set.
pub struct Sparse<'a>(pub &'a File);

impl Write for Sparse<'_> {
    /// Takes the first run of blocks that are all zeros, or of which none is.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_hole = bytes.starts_with(&BLOCK);
        let run = bytes.chunks(BLOCK.len()).take_while(|block| (*block == BLOCK) == is_hole);
        let length = run.map(<[u8]>::len).sum();
        if !is_hole {
            return self.0.write(&bytes[..length]);
        }
        self.0.seek(SeekFrom::Current((length as u64).cast_signed())).map(|_| length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
