//! An entry's owner, mode, time and extended attributes.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
};

use anyhow::{Context, Result, bail};
use rustix::{
    fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags},
    io::Errno,
};

use crate::headers::Pax;

/// Of an extended attribute in a tar header.
pub const PAX_PREFIX: &str = "SCHILY.xattr.";

/// Other names could give orders to the host's overlayfs or its security module.
fn is_kept(name: &[u8]) -> bool {
    name.starts_with(b"user.") || name == b"security.capability"
}

/// The kernel's limit on one value, and on the list of names.
const MAX_BYTES: usize = 64 << 10;

fn kept_names(at: &Path) -> Vec<Vec<u8>> {
    let mut names = Vec::with_capacity(MAX_BYTES);
    rustix::fs::llistxattr(at, rustix::buffer::spare_capacity(&mut names)).ok();
    names.split(|byte| *byte == 0).filter(|name| is_kept(name)).map(Vec::from).collect()
}

/// For a directory that a layer lists again, whose attributes it thereby replaces.
pub fn clear(at: &Path) -> Result<()> {
    Ok(kept_names(at).iter().try_for_each(|name| rustix::fs::lremovexattr(at, &name[..]))?)
}

/// The names and values of those that are kept.
pub fn extended(at: &Path) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let read = |name: Vec<u8>| {
        let mut value = Vec::with_capacity(MAX_BYTES);
        rustix::fs::lgetxattr(at, &name[..], rustix::buffer::spare_capacity(&mut value))?;
        Ok((name, value))
    };
    kept_names(at).into_iter().map(read).collect()
}

/// `found` describes `from`, and `to` is a new entry of the same kind.
pub fn copy(from: &Path, found: &fs::Metadata, to: &Path) -> Result<()> {
    let mode = (!found.is_symlink()).then(|| found.mode());
    apply(to, (found.uid(), found.gid()), mode, extended(from)?, (found.mtime(), found.mtime_nsec()))
}

pub fn set(at: &Path, header: &tar::Header, pax: &Pax) -> Result<()> {
    let id = |key, plain: std::io::Result<u64>| {
        u32::try_from(pax.number(key).or(plain.ok()).unwrap_or(0)).context("its owner's id is out of range")
    };
    let owner = (id("uid", header.uid())?, id("gid", header.gid())?);
    let mode = (!header.entry_type().is_symlink()).then(|| header.mode()).transpose()?;
    let named = |(key, value): &(Vec<u8>, Vec<u8>)| {
        Some((key.strip_prefix(PAX_PREFIX.as_bytes()).filter(|name| is_kept(name))?.into(), value.clone()))
    };
    let whole_seconds = || (header.mtime().unwrap_or(0).cast_signed(), 0);
    apply(
        at,
        owner,
        mode,
        pax.0.iter().filter_map(named).collect(),
        pax.time("mtime").unwrap_or_else(whole_seconds),
    )
}

fn apply(
    at: &Path,
    (uid, gid): (u32, u32),
    mode: Option<u32>,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
    (tv_sec, tv_nsec): (i64, i64),
) -> Result<()> {
    // First the owner, since changing it clears the set-id bits and file capabilities.
    lchown(at, Some(uid), Some(gid))?;
    mode.map(|mode| fs::set_permissions(at, PermissionsExt::from_mode(mode & 0o7777))).transpose()?;
    for (name, value) in extended {
        match rustix::fs::lsetxattr(at, &name[..], &value, XattrFlags::empty()) {
            Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
            Err(error) => bail!("cannot set one of its extended attributes: {error}"),
        }
    }
    set_time(at, Timespec { tv_sec, tv_nsec })
}

pub fn set_time(at: &Path, time: Timespec) -> Result<()> {
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, at, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
