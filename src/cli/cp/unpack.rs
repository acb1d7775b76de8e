//! A tar stream as a local tree. What comes out of a sandbox is written by root, and is not trusted.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base::{files, random};
use guest::{protocol::CHUNK_BYTES, sparse::Sparse};
use host::jail::Jail;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use tar::{Entry, EntryType};

use crate::cli::terminal::invoker;

/// Those that wait to be finished are held in memory, and a sandbox could send them without end.
const MAX_DIRECTORY_BYTES: usize = 256 << 20;

/// What is set on an entry once it has been made.
#[derive(Clone, Copy)]
struct Attributes {
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
    mtime: i64,
}

impl Attributes {
    fn of(entry: &Entry<'_, impl Read>, keep_owners: bool) -> Result<Self> {
        let header = entry.header();
        let owner = if keep_owners {
            Some((header.uid()?.try_into()?, header.gid()?.try_into()?))
        } else {
            invoker()
        };
        // A set-id program of a sandbox's making must not appear on the node.
        let allowed = if header.entry_type().is_dir() { 0o7777 } else { 0o1777 };
        let mode = (!header.entry_type().is_symlink()).then_some(header.mode()? & allowed);
        Ok(Self { owner, mode, mtime: header.mtime()?.cast_signed() })
    }

    fn set(self, at: &Path) -> Result<()> {
        self.owner.map(|(uid, gid)| lchown(at, Some(uid), Some(gid))).transpose()?;
        self.mode.map(|mode| fs::set_permissions(at, Permissions::from_mode(mode))).transpose()?;
        let time = Timespec { tv_sec: self.mtime, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(CWD, at, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// The first entry becomes `top`. Nothing is written outside it, whatever links the archive has.
pub fn unpack(tar: impl Read, top: &Path, keep_owners: bool) -> Result<()> {
    let mut archive = tar::Archive::new(tar);
    let (mut entries, unwritable) =
        (archive.entries()?, |path: &Path| format!("cannot write {}", path.display()));
    let mut first =
        entries.next().context("the source is a socket or a device, which cannot be copied")??;
    let attributes = Attributes::of(&first, keep_owners)?;
    if !first.header().entry_type().is_dir() {
        return put_alone(top, &mut first, attributes).with_context(|| unwritable(top));
    }
    let is_new = !top.is_dir() && put(top, &mut first, attributes, None).with_context(|| unwritable(top))?;

    // New directories are finished last, since each entry changes its directory's time.
    let (jail, mut directories, mut held) = (Jail::open(top)?, Vec::<(PathBuf, Attributes)>::new(), 0);
    for entry in entries {
        let mut entry = entry?;
        let (name, attributes) = (entry.path()?.into_owned(), Attributes::of(&entry, keep_owners)?);
        let made = within(&jail, &name, |at| put(at, &mut entry, attributes, Some(&jail)));
        if made.with_context(|| unwritable(&top.join(&name)))? {
            held += size_of::<(PathBuf, Attributes)>() + name.as_os_str().len();
            ensure!(
                held <= MAX_DIRECTORY_BYTES,
                "it has too many directories; copy it as a tar stream, to -"
            );
            directories.push((name, attributes));
        }
    }
    for (name, attributes) in directories.into_iter().rev() {
        // By descriptor, since a later entry may have made a part of its path a link.
        let dir = jail.dir(&name).with_context(|| unwritable(&top.join(&name)))?;
        attributes.set(&dir.join(".")).with_context(|| unwritable(&top.join(&name)))?;
    }
    if is_new { attributes.set(top).with_context(|| unwritable(top)) } else { Ok(()) }
}

fn within<T>(jail: &Jail, name: &Path, act: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let (parent, last) = name.parent().zip(name.file_name()).context("the archive has a second top")?;
    let dir = jail.dir(parent)?;
    act(&dir.join(last))
}

/// As cp does, a file is written through a link or to a device that the user has named.
fn put_alone(at: &Path, entry: &mut Entry<'_, impl Read>, attributes: Attributes) -> Result<()> {
    if !entry.header().entry_type().is_file() || !at.symlink_metadata().is_ok_and(|there| !there.is_file()) {
        return put(at, entry, attributes, None).map(drop);
    }
    ensure!(io::copy(entry, &mut File::create(at)?)? == entry.size(), "it was cut short");
    Ok(())
}

/// Returns whether it has made a directory, which is yet to be given its attributes.
fn put(
    at: &Path,
    entry: &mut Entry<'_, impl Read>,
    attributes: Attributes,
    jail: Option<&Jail>,
) -> Result<bool> {
    let kind = entry.header().entry_type();
    match at.symlink_metadata() {
        Ok(there) if there.is_dir() => {
            return kind.is_dir().then_some(false).context("a directory is in the way");
        }
        Ok(_) if kind.is_dir() => bail!("a file or a link is in the way"),
        Ok(_) if at.is_dir() && !kind.is_symlink() => bail!("a link to a directory is in the way"),
        _ if kind.is_file() => return put_file(at, entry, attributes).map(|()| false),
        _ => files::remove(at)?,
    }
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match kind {
        EntryType::Directory => return Ok(fs::create_dir(at).map(|()| true)?),
        EntryType::Link => {
            let jail = jail.context("it is a link to nothing")?;
            return within(jail, &target, |first| Ok(fs::hard_link(first, at).map(|()| false)?));
        }
        EntryType::Symlink => symlink(target, at)?,
        EntryType::Fifo => rustix::fs::mknodat(CWD, at, FileType::Fifo, Mode::empty(), 0)?,
        _ => bail!("it is of a kind that is not copied"),
    }
    attributes.set(at).map(|()| false)
}

/// What is `at` stays until the new file is whole.
fn put_file(at: &Path, entry: &mut Entry<'_, impl Read>, attributes: Attributes) -> Result<()> {
    let draft = &at.with_file_name(format!(".holdfast-{}", random::id()));
    let file = File::options().write(true).create_new(true).mode(0o600).open(draft)?;
    let placed =
        fill(&file, entry).and_then(|()| attributes.set(draft)).and_then(|()| Ok(fs::rename(draft, at)?));
    placed.inspect_err(|_| drop(fs::remove_file(draft)))
}

fn fill(file: &File, entry: &mut Entry<'_, impl Read>) -> Result<()> {
    // Whole chunks, so that blocks of zeros are seen where the file has them.
    let mut chunk = Vec::new();
    let mut written = 0;
    while let length @ 1.. = entry.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? {
        Sparse(file).write_all(&chunk)?;
        written += length as u64;
        chunk.clear();
    }
    ensure!(written == entry.size(), "it was cut short");
    Ok(file.set_len(written)?)
}
