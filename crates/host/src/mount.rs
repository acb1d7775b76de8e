//! Overlays, and filesystems in files.

use std::{
    ffi::OsString,
    fs::File,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base::{Fault, files};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
};
use rustix::{
    fs::CWD,
    mount::{
        FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountFlags, MoveMountFlags, fsconfig_create,
        fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, fspick, mount_remount,
        move_mount,
    },
};

pub use crate::short_names::MAX_NAMES as MAX_LOWERS;
use crate::{short_names, sys, tool};

/// Nothing in an image or written by a sandbox may act as a device or raise privileges here.
const HARMLESS: MsFlags = MsFlags::MS_NODEV.union(MsFlags::MS_NOSUID).union(MsFlags::MS_NOATIME);

fn no_driver(kind: &str) -> Fault {
    Fault::new(
        format!("the kernel has no {kind} filesystem"),
        format!(
            "sudo modprobe {kind}; on Ubuntu, first: sudo apt-get install linux-modules-extra-$(uname -r)"
        ),
    )
}

/// An overlay that is attached nowhere, and so ends with this value unless it is attached.
pub struct Overlay(OwnedFd);

impl Overlay {
    /// `lowers` go from top to bottom. `writable` gets the `upper` and `work` directories.
    pub fn new(lowers: &[PathBuf], writable: Option<&Path>) -> Result<Self> {
        // By descriptor, because overlayfs gives colons and commas in a path a meaning.
        let open = |path: &Path| File::open(path).with_context(|| format!("cannot open {}", path.display()));
        let name = |dir: &File| files::path_of(dir).display().to_string();
        let made = |path: &Path| files::make_dir(path).and_then(|()| open(path));
        let writable = writable
            .map(|dir| anyhow::Ok((made(&dir.join("upper"))?, made(&dir.join("work"))?)))
            .transpose()?;
        let lowers = lowers.iter().map(|path| open(path)).collect::<Result<Vec<_>>>()?;

        let context = match fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC) {
            Err(rustix::io::Errno::NODEV) => bail!(no_driver("overlay")),
            other => other.context("cannot start an overlay")?,
        };
        let mounted = |lowers: &str| {
            fsconfig_set_string(&context, "source", "holdfast")?;
            fsconfig_set_string(&context, "lowerdir", lowers)?;
            // A directory of the image can then be renamed, and a file's owner changed without a copy of its data.
            fsconfig_set_string(&context, "redirect_dir", "on")?;
            fsconfig_set_string(&context, "metacopy", "on")?;
            if let Some((upper, work)) = &writable {
                // The root is then one device, with one number for each file.
                fsconfig_set_string(&context, "xino", "on")?;
                // Otherwise a write would part an image's hard links on the disk, while gVisor takes them for one file.
                fsconfig_set_string(&context, "index", "on")?;
                fsconfig_set_string(&context, "upperdir", name(upper))?;
                fsconfig_set_string(&context, "workdir", name(work))?;
                // Otherwise each unmount would sync the whole filesystem that holds the upper.
                fsconfig_set_flag(&context, "volatile")?;
            }
            Ok(detached(&context)?)
        };
        let lowers: Vec<_> = lowers.iter().map(files::path_of).collect();
        Ok(Self(short_names::with_list(&lowers, mounted).context("the kernel refuses to mount an overlay")?))
    }

    pub fn root(&self) -> PathBuf {
        files::path_of(&self.0)
    }

    pub fn attach(self, target: &Path) -> Result<()> {
        files::make_dir(target)?;
        move_mount(self.0.as_fd(), "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .with_context(|| format!("cannot attach an overlay at {}", target.display()))
    }
}

fn detached(context: &OwnedFd) -> rustix::io::Result<OwnedFd> {
    fsconfig_create(context)?;
    let harmless = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
    fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, harmless)
}

/// An ext4 file that is being filled. It is attached nowhere, so it ends with this value, or with the agent.
pub struct Draft(OwnedFd);

impl Draft {
    pub fn open(image: &Path) -> Result<Self> {
        let (device, _held) = attach_loop(image, true)?;
        let mounted = || {
            let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_set_string(&context, "source", device)?;
            ["noinit_itable", "nobarrier"]
                .into_iter()
                .try_for_each(|flag| fsconfig_set_flag(&context, flag))?;
            detached(&context)
        };
        Ok(Self(mounted().with_context(|| format!("cannot mount {} as ext4", image.display()))?))
    }

    pub fn root(&self) -> PathBuf {
        files::path_of(&self.0)
    }

    /// After this, the file has all that was written and changes no more, whoever still holds the mount.
    pub fn finish(self) -> Result<()> {
        rustix::fs::syncfs(File::open(self.root())?)?;
        let freeze = || {
            let context = fspick(&self.0, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
            fsconfig_set_flag(&context, "ro").and_then(|()| fsconfig_reconfigure(&context))
        };
        once_closed(freeze)
    }
}

/// For a step that fails while a file is open for writing. A child that another thread is starting has ours open until its exec.
fn once_closed(step: impl Fn() -> rustix::io::Result<()>) -> Result<()> {
    for _ in 0..2500 {
        match step() {
            Err(rustix::io::Errno::BUSY) => std::thread::sleep(std::time::Duration::from_millis(2)),
            done => return Ok(done?),
        }
    }
    bail!("its files stay open for writing")
}

pub fn erofs(image: &Path, target: &Path) -> Result<()> {
    mount_file(image, target, "erofs", MsFlags::MS_RDONLY, "")
}

pub fn ext4(image: &Path, target: &Path) -> Result<()> {
    mount_file(image, target, "ext4", MsFlags::empty(), "noinit_itable,nobarrier")
}

pub fn ext4_read_only(image: &Path, target: &Path) -> Result<()> {
    mount_file(image, target, "ext4", MsFlags::MS_RDONLY, "")
}

fn mount_file(image: &Path, target: &Path, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    files::make_dir(target)?;
    let (device, _held) = attach_loop(image, !flags.contains(MsFlags::MS_RDONLY))?;
    match mount(Some(device.as_str()), target, Some(kind), flags | HARMLESS, Some(options)) {
        Err(Errno::ENODEV) => bail!(no_driver(kind)),
        other => other.with_context(|| format!("cannot mount {} as {kind}", image.display())),
    }
}

/// The device frees itself when the returned file is closed, unless it has been mounted by then.
fn attach_loop(image: &Path, is_writable: bool) -> Result<(String, File)> {
    const CONTROL: &str = "/dev/loop-control";
    let backing = File::options().read(true).write(is_writable).open(image);
    let backing = &backing.with_context(|| format!("cannot open {}", image.display()))?;
    if !Path::new(CONTROL).exists() {
        tool::load_module("loop");
    }
    let control = File::open(CONTROL)
        .map_err(|error| Fault::new(format!("cannot open {CONTROL}: {error}"), "sudo modprobe loop"))?;
    // Someone else can take a free device before we do.
    for _ in 0..100 {
        let path =
            format!("/dev/loop{}", sys::free_loop_device(&control).context("there is no free loop device")?);
        let device = File::options()
            .read(true)
            .write(true)
            .open(&path)
            .with_context(|| format!("cannot open {path}"))?;
        match sys::configure_loop_device(&device, backing) {
            Err(Errno::EBUSY) => std::thread::sleep(std::time::Duration::from_millis(1)),
            other => return other.with_context(|| format!("cannot set up {path}")).map(|()| (path, device)),
        }
    }
    bail!("other programs kept taking every free loop device")
}

pub fn tmpfs(target: &Path, bytes: u64) -> Result<()> {
    files::make_dir(target)?;
    mount(Some("holdfast"), target, Some("tmpfs"), HARMLESS, Some(format!("size={bytes},mode=700").as_str()))
        .with_context(|| format!("cannot mount a tmpfs at {}", target.display()))
}

/// What is mounted below `source`, now or later, is not shown.
pub fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    files::make_dir(target)?;
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .and_then(|()| mount(None::<&str>, target, None::<&str>, MsFlags::MS_PRIVATE, None::<&str>))
        .with_context(|| format!("cannot mount {} at {}", source.display(), target.display()))?;
    make_read_only(target)
}

pub fn make_read_only(target: &Path) -> Result<()> {
    let flags =
        MountFlags::BIND | MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOATIME;
    once_closed(|| mount_remount(target, flags, ""))
        .with_context(|| format!("cannot make {} read-only", target.display()))
}

/// Unmounts whatever is mounted at `target`, if anything is.
pub fn unmount(target: &Path) -> Result<()> {
    while unmount_topmost(target)? {}
    Ok(())
}

/// Whether anything was mounted there.
fn unmount_topmost(target: &Path) -> Result<bool> {
    match umount2(target, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        Ok(()) => Ok(true),
        Err(Errno::EINVAL | Errno::ENOENT | Errno::ENOTDIR) => Ok(false),
        Err(error) => bail!("cannot unmount {}: {error}", target.display()),
    }
}

/// Unmounts all that is mounted inside `dir`, whoever mounted it, unless a mount on `dir` or above covers it.
fn unmount_inside(dir: &Path) -> Result<()> {
    let mut points = points_below(dir)?;
    // Outer ones go first, since they may cover others. A point is listed once for each mount on it.
    points.sort();
    for point in points.iter().filter(|point| *point != dir && is_mounted(point)) {
        // Otherwise an unmount below a recursive bind would be passed on to the bind's source.
        mount(None::<&str>, point, None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).ok();
        unmount_topmost(point)?;
    }
    Ok(())
}

/// Succeeds only if no mount is left on or inside `dir`, so that all its files are its own.
pub fn unmount_all(dir: &Path) -> Result<()> {
    unmount_inside(dir)?;
    let name = dir.display();
    let mend = format!("unmount what covers it; `findmnt --target {name}` shows that");
    ensure!(points_below(dir)?.is_empty(), Fault::new(format!("something is mounted over {name}"), mend));
    Ok(())
}

/// For a mount of our own, in which others may have mounted more.
pub fn unmount_with_contents(target: &Path) -> Result<()> {
    unmount_inside(target).and_then(|()| unmount(target))
}

/// Removes `dir`, and no file of what is mounted inside it. Fails if something is mounted on it.
pub fn remove_dir(dir: &Path) -> Result<()> {
    unmount_all(dir).and_then(|()| files::remove(dir))
}

/// Removes all that is in `dir`, and no file of what was mounted there.
pub fn empty(dir: &Path) -> Result<()> {
    unmount_inside(dir)?;
    files::children(dir).iter().try_for_each(|path| files::remove(path))
}

pub fn is_mounted(target: &Path) -> bool {
    use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};
    statx(CWD, target, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Unlike [`is_mounted`], this also sees mounts that another has covered.
pub fn points_below(dir: &Path) -> Result<Vec<PathBuf>> {
    let table = std::fs::read("/proc/self/mountinfo").context("cannot list the mounts")?;
    let points =
        table.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    Ok(points.map(unescape).filter(|point| point.starts_with(dir)).collect())
}

/// The kernel writes a space, a tab, a newline and a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// Each loop device that is in use, with the file behind it, deleted or not.
pub fn loop_devices() -> Vec<(PathBuf, PathBuf)> {
    let describe = |block: PathBuf| {
        let file = files::read(&block.join("loop/backing_file")).ok()?;
        let file = file.trim_end_matches('\n').trim_end_matches(" (deleted)");
        Some((Path::new("/dev").join(block.file_name()?), file.into()))
    };
    files::children("/sys/block".as_ref()).into_iter().filter_map(describe).collect()
}

/// The devices that `file` is behind go once their last user has.
pub fn free_loop_devices(file: &Path) -> Result<()> {
    for (path, _) in loop_devices().into_iter().filter(|(_, behind)| behind == file) {
        // While it is open, it cannot be freed and given to someone else.
        let Ok(device) = File::open(&path) else { continue };
        if loop_devices().contains(&(path.clone(), file.into())) {
            sys::clear_loop_device(&device).with_context(|| format!("cannot detach {}", path.display()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_may_hold_spaces_and_backslashes() {
        assert_eq!(super::unescape(br"/a\040b\134040"), std::path::Path::new(r"/a b\040"));
    }
}
