//! A sandbox's root: an overlay of the guest helper and the image, with an upper on a filesystem
//! of its own. That filesystem's size bounds bytes, inodes, copy-ups and whiteouts alike.

use std::{
    fs,
    io::ErrorKind,
    net::Ipv4Addr,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use base::{files, quantity::MIB, text::quoted};
use host::{
    blanks::Blanks,
    cgroup, disk,
    jail::Jail,
    mount::{self, Overlay},
};
use model::sandbox::Record;
use sha2::{Digest, Sha256};

const HELPER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
/// Where programs look for a container's limits.
pub const LIMITS: &str = "/sys/fs/cgroup";
/// What each root is given anew, from its top.
pub const FURNISHED: [&str; 5] = ["etc/resolv.conf", "etc/hosts", "etc/hostname", "etc/mtab", ".dockerenv"];

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, PermissionsExt::from_mode(mode))
        .with_context(|| format!("cannot set the mode of {}", path.display()))
}

/// The layer that holds the helper. Each build has its own, since running sandboxes keep theirs.
pub fn install_helper(helpers: &Path) -> Result<PathBuf> {
    let layer = helpers.join(hex::encode(&Sha256::digest(HELPER)[..8]));
    let program = layer.join(guest::PATH.trim_start_matches('/'));
    let dir = program.parent().unwrap_or(&layer);
    if !fs::read(&program).is_ok_and(|found| found == HELPER) {
        files::make_dir(dir)?;
        files::replace(&program, HELPER)?;
    }
    [&layer, dir, &program].into_iter().try_for_each(|path| set_mode(path, 0o755))?;
    Ok(layer)
}

pub struct Root {
    pub merged: PathBuf,
    pub writable: PathBuf,
    pub disk: PathBuf,
}

impl Root {
    pub fn within(dir: &Path) -> Self {
        Self { merged: dir.join("rootfs"), writable: dir.join("writable"), disk: dir.join("writable.ext4") }
    }

    /// What the sandbox finds at [`LIMITS`]. It is beside the upper, and so within the storage limit.
    pub fn limits(&self) -> PathBuf {
        self.writable.join("limits")
    }

    /// Plain files with the names of cgroup v2's, since the host's own are not for untrusted code to read.
    fn state_limits(&self, record: &Record) -> Result<()> {
        let (dir, limits) = (self.limits(), record.spec.request.limits);
        files::make_dir(&dir).and_then(|()| set_mode(&dir, 0o555))?;
        for (name, value) in [
            ("cgroup.controllers", "cpu memory pids".into()),
            ("memory.max", limits.memory_bytes.map_or_else(|| "max".into(), |bytes| bytes.to_string())),
            ("memory.swap.max", "0".into()),
            ("cpu.max", cgroup::cpu_max(limits.cpu_milli)),
            ("pids.max", record.spec.pids_limit.to_string()),
        ] {
            files::write(&dir.join(name), format!("{value}\n"))
                .and_then(|()| set_mode(&dir.join(name), 0o444))?;
        }
        Ok(())
    }

    /// `image` has its layers from the top down, and gives the root directory its owner and mode.
    pub fn build(
        &self,
        record: &Record,
        blanks: &Blanks,
        helper: Option<PathBuf>,
        image: &[PathBuf],
        resolv_conf: &str,
    ) -> Result<()> {
        let lowers = [helper.as_slice(), image].concat();
        match record.spec.storage_limit {
            Some(limit) => {
                blanks.make(&self.disk, limit)?;
                mount::ext4(&self.disk, &self.writable)?;
            }
            // A read-only root still needs room for the few files below.
            None => mount::tmpfs(&self.writable, MIB)?,
        }
        Overlay::new(&lowers, Some(&self.writable))?.attach(&self.merged)?;
        if let Some(top) = image.first().or(helper.as_ref()).map(fs::metadata).transpose()? {
            chown(&self.merged, Some(top.uid()), Some(top.gid()))?;
            set_mode(&self.merged, top.mode() & 0o7777)?;
        }
        self.state_limits(record)?;
        self.furnish(record, resolv_conf)
            .context("cannot prepare the image's /etc, /tmp and mount points")?;
        if record.spec.request.read_only { mount::make_read_only(&self.merged) } else { Ok(()) }
    }

    /// Nothing of the image has run yet, but its links are already not to be trusted.
    fn furnish(&self, record: &Record, resolv_conf: &str) -> Result<()> {
        let root = Jail::open(&self.merged)?;
        ["proc", LIMITS.trim_start_matches('/'), "dev"]
            .into_iter()
            .try_for_each(|point| root.make_dirs(point.as_ref()).map(drop))?;
        if root.dir("tmp".as_ref()).is_err() {
            root.make_dirs("tmp".as_ref())?.file().set_permissions(PermissionsExt::from_mode(0o1777))?;
        }
        // A restored sandbox has its mounts already, and its helper would not remove this.
        if record.restored_from().is_none() {
            root.make_dirs(guest::TMP_PLACEHOLDER.as_ref())?;
        }
        // One that cannot be made is the workload's to miss.
        let volumes = record.image().into_iter().flat_map(|image| &image.defaults.volumes);
        volumes.for_each(|volume| drop(root.make_dirs(volume.trim_start_matches('/').as_ref())));

        // The helper, which makes it for the workload's user, could not do so here.
        if record.spec.request.read_only {
            root.make_dirs(record.spec.working_dir(record.image()).trim_start_matches('/').as_ref()).ok();
        }

        for mount in &record.mounts {
            root.make_dirs(mount.target.trim_start_matches('/').as_ref())
                .with_context(|| quoted(&mount.target))?;
        }
        for (number, path) in record.spec.request.secret_paths.iter().map(Path::new).enumerate() {
            root.make_dirs(guest::SECRETS.as_ref())?;
            let (dir, name) = path.parent().zip(path.file_name()).context("a secret's path names no file")?;
            let dir = root.make_dirs(dir.strip_prefix("/")?)?;
            files::remove(&dir.join(name))?;
            symlink(format!("{}/{number}", guest::SECRETS), dir.join(name))?;
        }

        let (hostname, etc) = (record.hostname(), root.make_dirs("etc".as_ref())?);
        let own_address = record.port.as_ref().map_or(Ipv4Addr::LOCALHOST, |port| port.address);
        let top = root.top()?;
        for (path, mode, content) in [
            (etc.join("resolv.conf"), 0o644, resolv_conf.to_owned()),
            (etc.join("hosts"), 0o644, record.spec.request.setup.hosts_file(hostname, own_address)),
            (etc.join("hostname"), 0o644, format!("{hostname}\n")),
            // Programs tell by this that they are in a container, and then leave services and devices alone.
            (top.join(".dockerenv"), 0o755, String::new()),
        ] {
            files::remove(&path)?;
            let mut file = fs::File::create_new(path)?;
            std::io::Write::write_all(&mut file, content.as_bytes())?;
            file.set_permissions(PermissionsExt::from_mode(mode))?;
        }
        files::remove(&etc.join("mtab"))?;
        Ok(symlink("/proc/mounts", etc.join("mtab"))?)
    }

    /// What is opened stays whole, even if the sandbox is cleaned up meanwhile.
    pub fn open(&self) -> Result<Jail> {
        let root = Jail::open(&self.merged)?;
        ensure!(mount::is_mounted(&self.merged), "its root is gone");
        Ok(root)
    }

    /// An overlay reports the size of its upper, so this checks the whole chain.
    pub fn verify(&self, limit: u64) -> Result<()> {
        ensure!(
            mount::is_mounted(&self.merged),
            "its root is no longer mounted at {}",
            self.merged.display()
        );
        let size = disk::usage(&self.merged)?.total_bytes;
        ensure!(size <= limit, "the root can take {size} bytes, over the limit of {limit}");
        match fs::File::options().write(true).open(&self.disk) {
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
                bail!("the disk that its root is on has been remounted read-only")
            }
            opened => opened.map(drop).with_context(|| format!("cannot open {}", self.disk.display())),
        }
    }

    /// Whether all that the sandbox wrote is now in the file, for a later mount to find.
    pub fn flush(&self) -> bool {
        // With its root full, the other names of a changed file keep the image's content.
        self.open().and_then(|root| image::tree::settle(&root.top()?, &self.writable)).ok();
        let sync = |dir: fs::File| rustix::fs::syncfs(dir).is_ok();
        mount::is_mounted(&self.writable) && fs::File::open(&self.writable).is_ok_and(sync)
    }

    /// fstrim gives a root's unused blocks back to the disk. This takes them again, if
    /// `free_bytes` says that there is room.
    pub fn keep_reserved(&self, free_bytes: impl FnOnce() -> u64) -> Result<()> {
        let file = fs::File::options().write(true).open(&self.disk)?;
        let found = file.metadata()?;
        let lacking = found.len().saturating_sub(found.blocks() * 512);
        if lacking > 0 && lacking <= free_bytes() {
            disk::reserve(&file, found.len())?;
        }
        Ok(())
    }
}
