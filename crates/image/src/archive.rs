//! A tar file as a source. Its members are read in place.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use base::text::quoted;

use crate::{
    allowance::Allowance,
    headers::Metered,
    layer::{decompress, is_compressed},
    source::{Source, Stream, open_regular},
    unpack::confine,
};

/// An archive of one image has a few members for each layer.
const MAX_MEMBERS: usize = 20_000;

const PIECE_BYTES: u64 = 4 << 20;

enum Member {
    Data {
        offset: u64,
        size: u64,
    },
    /// Older `docker save` stores a repeated layer as a link.
    Link(PathBuf),
}

pub struct Archive {
    file: File,
    members: HashMap<PathBuf, Member>,
}

impl Archive {
    /// An archive that is compressed as a whole is first expanded, within `allowance`.
    pub fn open(path: &Path, scratch: &Path, mut allowance: Allowance<'_>) -> Result<Self> {
        let mut file = open_regular(path)?;
        let mut reader = BufReader::new(&file);
        if is_compressed(&mut reader)? {
            let mut expanded = tempfile::tempfile_in(scratch)?;
            let mut content = decompress(reader)?;
            loop {
                let piece = io::copy(&mut content.by_ref().take(PIECE_BYTES), &mut expanded);
                match piece.context("cannot decompress it")? {
                    0 => break,
                    bytes => allowance.charge(bytes)?,
                }
            }
            drop(content);
            file = expanded;
        }
        file.rewind()?;
        let members = index(&file).context("it is not a readable tar archive")?;
        Ok(Self { file, members })
    }

    /// A member's offset and its size.
    pub fn find(&self, path: &str) -> Option<(u64, u64)> {
        let linked = |member: &&Member| {
            if let Member::Link(target) = member { self.members.get(target) } else { None }
        };
        let found = std::iter::successors(self.members.get(&confine(path.as_ref())), linked).take(8).last();
        if let Member::Data { offset, size } = found? { Some((*offset, *size)) } else { None }
    }
}

fn index(file: &File) -> Result<HashMap<PathBuf, Member>> {
    let (reader, meter) = Metered::new(file);
    let mut archive = tar::Archive::new(reader);
    let mut members = HashMap::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        meter.expect_header();
        let path = confine(&entry.path()?);
        let member = match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                Member::Link(confine(&path.join("..").join(target)))
            }
            Some(target) => Member::Link(confine(&target)),
            None => Member::Data { offset: entry.raw_file_position(), size: entry.size() },
        };
        ensure!(
            members.len() < MAX_MEMBERS && path.as_os_str().len() < 4096,
            "it has too many members, or an overlong name"
        );
        members.insert(path, member);
    }
    Ok(members)
}

impl Source for Archive {
    /// All members share the file's position, so each is to be read before the next is opened.
    fn file(&self, path: &str) -> Result<Stream<'_>> {
        let (offset, size) =
            self.find(path).with_context(|| format!("the archive has no {}", quoted(path)))?;
        (&self.file).seek(SeekFrom::Start(offset))?;
        Ok(Box::new((&self.file).take(size)))
    }
}
