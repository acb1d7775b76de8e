//! The file calls. They act as root, and what they make belongs to the workload's user.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
    },
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::{
    codec::Bytes,
    defaults::Defaults,
    protocol::{CHUNK_BYTES, Call, Entry, Kind, Message, malformed},
    refusal::{EEXIST, EINVAL, EISDIR, EXDEV, Explain, Result, refuse},
};

/// So that opening a FIFO does not wait for its other end.
const O_NONBLOCK: i32 = 0o4000;

pub struct Files<'a> {
    pub defaults: &'a Defaults,
    pub channel: &'a mut File,
}

fn describe(path: &Path) -> Result<Entry> {
    Ok(describe_as(path, path, &path.symlink_metadata().on("find", path)?))
}

/// `name` is what the entry is to be called.
pub fn describe_as(path: &Path, name: &Path, found: &Metadata) -> Entry {
    let kind = match found.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Directory,
        kind if kind.is_symlink() => Kind::Symlink,
        _ => Kind::Other,
    };
    let target = found.is_symlink().then(|| fs::read_link(path).ok()).flatten().unwrap_or_default();
    let bytes = |path: &Path| Bytes(path.as_os_str().as_bytes().into());
    let mtime_ns = found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec());
    Entry {
        path: bytes(name),
        kind,
        size: found.len(),
        mode: found.mode() & 0o7777,
        mtime_ns,
        target: bytes(&target),
    }
}

pub fn names_in(dir: &Path) -> Result<Vec<std::ffi::OsString>> {
    let listed = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = listed.on("list", dir)?;
    names.sort();
    Ok(names)
}

fn time(ns: i64) -> SystemTime {
    let distance = Duration::from_nanos(ns.unsigned_abs());
    if ns < 0 { UNIX_EPOCH - distance } else { UNIX_EPOCH + distance }
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)).on("change the mode of", path)
}

pub fn open_regular(path: &Path, options: &mut fs::OpenOptions) -> Result<File> {
    match path.metadata() {
        Ok(found) if found.is_dir() => refuse(EISDIR, format!("{path:?} is a directory")),
        Ok(found) if !found.is_file() => refuse(EISDIR, format!("{path:?} is not a regular file")),
        _ => options.custom_flags(O_NONBLOCK).open(path).on("open", path),
    }
}

/// To replace /bin, where that is a link, would take away all that is reached through it.
pub fn keep_link_to_dir(path: &Path) -> Result<()> {
    if path.is_symlink() && path.is_dir() {
        return refuse(EISDIR, format!("{path:?} is a link to a directory, and is not replaced"));
    }
    Ok(())
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

impl Files<'_> {
    /// Any but the calls on whole trees.
    pub fn call(&mut self, path: &Path, call: Call) -> Result<()> {
        match call {
            Call::Stat => self.send(describe(path)?),
            Call::List => {
                // One that has gone since the listing is left out.
                let entries = names_in(path)?.into_iter().map(|name| path.join(name));
                entries.filter_map(|path| describe(&path).ok()).try_for_each(|entry| self.send(entry))
            }
            Call::Read => self.send_content(open_regular(path, File::options().read(true))?, path).map(drop),
            Call::Write { parents } => self.write(path, parents),
            Call::Mkdir { parents: true } => self.make_dirs(path),
            Call::Mkdir { parents: false } => self.make_dir(path),
            Call::Remove { recursive, force } => match path.symlink_metadata() {
                Err(error) if force && error.kind() == ErrorKind::NotFound => Ok(()),
                _ => remove(path, recursive),
            },
            Call::Copy { to, recursive, overwrite } => {
                let to = &self.defaults.cwd.join(to);
                if !check_pair(path, to, overwrite)?.is_dir() || recursive {
                    return self.copy(path, to, false);
                }
                refuse(EISDIR, format!("{path:?} is a directory, and the copy is not recursive"))
            }
            Call::Move { to, overwrite } => {
                let to = &self.defaults.cwd.join(to);
                if !check_pair(path, to, overwrite)?.is_symlink() {
                    keep_link_to_dir(to)?;
                }
                match fs::rename(path, to) {
                    // Between mounts.
                    Err(error) if error.raw_os_error() == Some(EXDEV) => {
                        to.symlink_metadata().map_or(Ok(()), |_| remove(to, false))?;
                        self.copy(path, to, true).and_then(|()| remove(path, true))
                    }
                    renamed => renamed.while_trying(format_args!("move {path:?} to {to:?}")),
                }
            }
            Call::Chmod { mode, recursive } => chmod(path, mode, recursive),
            Call::Touch { create, mtime_ns } => {
                if create && path.symlink_metadata().is_err() {
                    File::create_new(path).on("create", path).and_then(|_| self.give(path))?;
                }
                let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path);
                file.and_then(|file| file.set_modified(mtime_ns.map_or_else(SystemTime::now, time)))
                    .on("touch", path)
            }
            Call::Upload { .. } | Call::Import { .. } | Call::Download | Call::Export { .. } => {
                Err(malformed().into())
            }
        }
    }

    pub fn send(&mut self, entry: Entry) -> Result<()> {
        Ok(Message::Entry { entry }.write(self.channel)?)
    }

    /// Returns how much there was.
    pub fn send_content(&mut self, mut file: impl Read, path: &Path) -> Result<u64> {
        let (mut buffer, mut sent) = (vec![0; CHUNK_BYTES], 0);
        while let length @ 1.. = file.read(&mut buffer).on("read", path)? {
            Message::data(&buffer[..length]).write(self.channel)?;
            sent += length as u64;
        }
        Ok(sent)
    }

    pub fn give(&self, path: &Path) -> Result<()> {
        match self.defaults.owner {
            (0, 0) => Ok(()),
            (uid, gid) => lchown(path, Some(uid), Some(gid)).on("set the owner of", path),
        }
    }

    pub fn make_dir(&self, path: &Path) -> Result<()> {
        fs::create_dir(path).on("create", path).and_then(|()| self.give(path))
    }

    pub fn make_dirs(&self, path: &Path) -> Result<()> {
        let missing: Vec<&Path> = path.ancestors().take_while(|dir| !dir.is_dir()).collect();
        // Another call may be making the same.
        missing.into_iter().rev().try_for_each(|dir| {
            self.make_dir(dir).or_else(|refusal| dir.is_dir().then_some(()).ok_or(refusal))
        })
    }

    /// In place, so that the file keeps its mode, its owner and its other names.
    fn write(&mut self, path: &Path, parents: bool) -> Result<()> {
        path.parent().filter(|_| parents).map(|parent| self.make_dirs(parent)).transpose()?;
        let is_new = path.symlink_metadata().is_err();
        let mut file = open_regular(path, File::options().write(true).create(true).truncate(true))?;
        if is_new {
            self.give(path)?;
        }
        loop {
            match Message::read(self.channel)? {
                Message::Data { bytes } => file.write_all(&bytes.0).on("write", path)?,
                Message::Done => return Ok(()),
                _ => return Err(malformed().into()),
            }
        }
    }

    /// Into a directory that is there, it merges. `is_move` keeps owners and times.
    fn copy(&self, from: &Path, to: &Path, is_move: bool) -> Result<()> {
        let found = from.symlink_metadata().on("find", from)?;
        let in_the_way = to.symlink_metadata().ok();
        if !found.is_symlink() {
            keep_link_to_dir(to)?;
        }
        if found.is_dir() {
            if !in_the_way.is_some_and(|there| there.is_dir()) {
                fs::create_dir(to).on("create", to)?;
            }
            names_in(from)?
                .iter()
                .try_for_each(|name| self.copy(&from.join(name), &to.join(name), is_move))?;
        } else {
            let source =
                (!found.is_symlink()).then(|| open_regular(from, File::options().read(true))).transpose()?;
            in_the_way.map(|_| fs::remove_file(to).on("replace", to)).transpose()?;
            match source {
                Some(mut source) => {
                    File::create_new(to).and_then(|mut copy| std::io::copy(&mut source, &mut copy).map(drop))
                }
                None => fs::read_link(from).and_then(|target| symlink(target, to)),
            }
            .on("write", to)?;
        }
        if is_move {
            lchown(to, Some(found.uid()), Some(found.gid())).on("set the owner of", to)
        } else {
            self.give(to)
        }?;
        if is_move && !found.is_symlink() {
            File::open(to).and_then(|file| file.set_modified(found.modified()?)).on("touch", to)?;
        }
        if found.is_symlink() { Ok(()) } else { set_mode(to, found.mode()) }
    }
}

/// Refuses what would destroy the source or never end. Returns what the source is.
fn check_pair(from: &Path, to: &Path, overwrite: bool) -> Result<Metadata> {
    let source = from.symlink_metadata().on("find", from)?;
    let there = to.symlink_metadata().ok();
    if there.is_some() && !overwrite {
        return refuse(EEXIST, format!("{to:?} exists"));
    }
    let real_parent = to.parent().and_then(|parent| parent.canonicalize().ok()).unwrap_or_default();
    let mut around = there.into_iter().chain(real_parent.ancestors().filter_map(|dir| dir.metadata().ok()));
    if around.any(|other| is_same(&source, &other)) {
        return refuse(EINVAL, format!("{to:?} is {from:?} itself, or is inside it"));
    }
    Ok(source)
}

fn remove(path: &Path, recursive: bool) -> Result<()> {
    let found = path.symlink_metadata().on("remove", path)?;
    if Path::new("/").metadata().is_ok_and(|root| is_same(&root, &found)) {
        return refuse(EINVAL, "the root cannot be removed".into());
    }
    match (found.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
    .on("remove", path)
}

/// Links below `path` are not followed.
fn chmod(path: &Path, mode: u32, recursive: bool) -> Result<()> {
    set_mode(path, mode)?;
    if recursive && path.is_dir() {
        let below = names_in(path)?.into_iter().map(|name| path.join(name));
        below.filter(|path| !path.is_symlink()).try_for_each(|path| chmod(&path, mode, true))?;
    }
    Ok(())
}
