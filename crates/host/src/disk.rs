//! Disks: how full they are, and making filesystems in files.

use std::{fs::File, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FallocateFlags, StatVfsMountFlags, StatxFlags};

use crate::{sys, tool};

/// Enough for the largest image allowed on a slow disk.
const EROFS_TIME: Duration = Duration::from_secs(30 * 60);
/// mkfs.erofs holds the whole tree in memory, at about 4.6 KiB for each entry.
pub const MAX_EROFS_ENTRIES: u64 = 25_000;
/// What a program that packs an image may allocate. The largest tree takes two thirds of it, and the agent beside it stays within 256 MiB.
const PACKING_BYTES: u64 = 176 << 20;
/// What the smallest file with any content takes, so that blocks and inodes run out together. Their tables take 6% of the disk.
pub const BYTES_PER_INODE: u64 = 4096;

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub free_bytes: u64,
    /// Zero on a filesystem that has no fixed number of them.
    pub total_inodes: u64,
    pub free_inodes: u64,
    pub is_out_of_inodes: bool,
    pub is_read_only: bool,
}

pub fn usage(path: &Path) -> Result<Usage> {
    let found = rustix::fs::statvfs(path).with_context(|| format!("cannot measure {}", path.display()))?;
    Ok(Usage {
        total_bytes: found.f_blocks.saturating_mul(found.f_frsize),
        free_bytes: found.f_bavail.saturating_mul(found.f_frsize),
        used_bytes: found.f_blocks.saturating_sub(found.f_bfree).saturating_mul(found.f_frsize),
        total_inodes: found.f_files,
        free_inodes: found.f_favail,
        // A sandbox takes about 30.
        is_out_of_inodes: found.f_files > 0 && found.f_favail < 64,
        is_read_only: found.f_flag.contains(StatVfsMountFlags::RDONLY),
    })
}

/// Tells the mount that holds `path` from any other on this boot.
pub fn mount_identity(path: &Path) -> String {
    rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).map_or_else(
        |_| "unknown".into(),
        |found| format!("dev={}:{},mount={}", found.stx_dev_major, found.stx_dev_minor, found.stx_mnt_id),
    )
}

/// The type of the filesystem that holds `path`, as `mount` would name it.
pub fn filesystem_type(path: &Path) -> Option<String> {
    let id = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?.stx_mnt_id;
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    mounts.into_iter().find(|mount| u64::try_from(mount.mnt_id) == Ok(id)).map(|mount| mount.fs_type)
}

/// Makes `image` an ext4 filesystem of `size` bytes, all of them set aside on the disk: ext4
/// spreads even a little data over the whole of it.
pub fn make_ext4(image: &Path, size: u64) -> Result<()> {
    make_file(image, size, |_| format_ext4(image))
}

pub(crate) fn make_file(image: &Path, size: u64, format: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let file = File::create_new(image).with_context(|| format!("cannot create {}", image.display()))?;
    file.set_len(size).with_context(|| format!("cannot size {}", image.display()))?;
    format(&file)?;
    // After mkfs, which may punch holes to zero its tables.
    reserve(&file, size).with_context(|| format!("cannot reserve {size} bytes for {}", image.display()))
}

pub(crate) fn format_ext4(image: &Path) -> Result<()> {
    let mut mkfs = tool::command("mkfs.ext4", "e2fsprogs")?;
    mkfs.args(["-q", "-F", "-m0", "-b4096", "-I256", &format!("-i{BYTES_PER_INODE}")])
        .args([
            "-O",
            "^has_journal,^resize_inode,sparse_super2",
            "-E",
            "nodiscard,lazy_itable_init=1,num_backup_sb=0",
        ])
        .arg(image);
    tool::run(&mut mkfs, "", tool::QUICK).map(drop)
}

/// Fills the holes in a file's first `size` bytes, and changes none of its content.
pub fn reserve(file: &File, size: u64) -> rustix::io::Result<()> {
    rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size)
}

pub fn make_erofs(tree: &Path, image: &Path) -> Result<()> {
    let mut mkfs = tool::command("mkfs.erofs", "erofs-utils")?;
    pack(mkfs.arg("--quiet").args([image, tree]))
}

/// Copies a tree with its owners, modes, links and attributes.
pub fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    let mut cp = tool::command("cp", "coreutils")?;
    pack(cp.args(["-aT", "--"]).args([from, to]))
}

fn pack(command: &mut Command) -> Result<()> {
    sys::limit_child_memory(command, PACKING_BYTES);
    tool::run(command, "", EROFS_TIME).map(drop)
}
