//! Taking the digest of what is written.

use std::io::{self, Write};

use sha2::{Digest, Sha256};

pub fn digest_of(document: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(document)))
}

pub struct Digesting<W> {
    to: W,
    hasher: Sha256,
    bytes: u64,
}

impl<W> Digesting<W> {
    pub fn new(to: W) -> Self {
        Self { to, hasher: Sha256::new(), bytes: 0 }
    }

    /// With the SHA-256 in hexadecimal, and the length.
    pub fn finish(self) -> (W, String, u64) {
        (self.to, hex::encode(self.hasher.finalize()), self.bytes)
    }
}

impl<W: Write> Write for Digesting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.to.write(bytes)?;
        self.hasher.update(&bytes[..length]);
        self.bytes += length as u64;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}
