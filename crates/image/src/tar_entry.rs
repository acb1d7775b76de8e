//! Writing one entry of a tar stream, for the agent and the command line alike.

use std::{
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use tar::{Builder, EntryType, Header};

/// A header's own room for a path, and for a link's target.
const NAME_BYTES: usize = 100;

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
    /// The builder's own way with links would tidy a target such as `a/./b`. Its way with a long path fails
    /// if that does not start as UTF-8.
    pub fn append(&self, to: &mut Builder<impl Write>, data: impl Read) -> io::Result<()> {
        let target = self.fit(to, EntryType::GNULongLink, self.target)?;
        let path = self.path.as_os_str().as_bytes();
        let start = self.fit(to, EntryType::GNULongName, path)?;
        let mut header = self.header();
        header.set_link_name_literal(target)?;
        if start == path {
            return to.append_data(&mut header, self.path, data);
        }
        header.as_old_mut().name.copy_from_slice(start);
        header.set_cksum();
        to.append(&header, data)
    }

    /// As much of `name` as a header has room for. One that is longer gets a record of its own first.
    fn fit<'n>(&self, to: &mut Builder<impl Write>, kind: EntryType, name: &'n [u8]) -> io::Result<&'n [u8]> {
        let (start, rest) = name.split_at(name.len().min(NAME_BYTES));
        if !rest.is_empty() {
            let mut long = Self { kind, size: name.len() as u64 + 1, ..*self }.header();
            to.append_data(&mut long, "@LongLink", name.chain(&[0][..]))?;
        }
        Ok(start)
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

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn a_name_of_any_length_and_any_bytes_is_read_back() {
        for (start, length) in [&b"a"[..], b"\xff", b"..\xff"]
            .into_iter()
            .flat_map(|start| [99, 100, 101, 255].map(|length| (start, length)))
        {
            let (name, mut tar) =
                ([start, &vec![b'n'; length - start.len()]].concat(), Builder::new(Vec::new()));
            let path = Path::new(OsStr::from_bytes(&name));
            let entry = TarEntry {
                path,
                kind: EntryType::Symlink,
                mode: 0,
                owner: (0, 0),
                mtime: 0,
                size: 0,
                target: &name,
            };
            entry.append(&mut tar, io::empty()).unwrap();
            let mut archive = tar::Archive::new(io::Cursor::new(tar.into_inner().unwrap()));
            let read = archive.entries().unwrap().next().unwrap().unwrap();
            assert_eq!((&*read.path_bytes(), &*read.link_name_bytes().unwrap()), (&*name, &*name));
        }
    }
}
