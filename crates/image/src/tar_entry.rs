//! Writing one entry of a tar stream, for the agent and the command line alike.

use std::{
    io::{self, Read, Write},
    path::Path,
};

use tar::{Builder, EntryType, Header};

/// A header's own room for a link's target.
const TARGET_BYTES: usize = 100;

pub struct TarEntry<'a> {
    pub path: &'a Path,
    pub kind: EntryType,
    pub mode: u32,
    pub owner: (u32, u32),
    /// In seconds. One before 1970 is written as zero.
    pub mtime: i64,
    pub size: u64,
    pub target: &'a [u8],
}

impl TarEntry<'_> {
    /// The builder's own way with links would tidy a target such as `a/./b`.
    pub fn append(&self, to: &mut Builder<impl Write>, data: impl Read) -> io::Result<()> {
        let (short, rest) = self.target.split_at(self.target.len().min(TARGET_BYTES));
        if !rest.is_empty() {
            let size = self.target.len() as u64 + 1;
            let mut long = Self { kind: EntryType::GNULongLink, size, ..*self }.header();
            to.append_data(&mut long, "@LongLink", self.target.chain(&[0][..]))?;
        }
        let mut header = self.header();
        header.set_link_name_literal(short)?;
        to.append_data(&mut header, self.path, data)
    }

    fn header(&self) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(self.kind);
        header.set_mode(self.mode & 0o7777);
        header.set_uid(self.owner.0.into());
        header.set_gid(self.owner.1.into());
        header.set_mtime(self.mtime.try_into().unwrap_or(0));
        header.set_size(self.size);
        header
    }
}
