//! FILESTORE_OVERLAYFS_UPPER and ROOTFS_LOWER_EROFS, on the filesystem that holds the state.

use std::{
    fs::File,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context as _, Result, ensure};
use base::{Fault, files, random};
use host::{
    disk,
    mount::{self, Overlay},
};
use model::capability::{Finding, Platform};
use rustix::fs::{XattrFlags, setxattr};

use super::provider::{Context, HEALTH_INTERVAL, Provider, finding};

/// Any moment long past, since the epoch.
const FILE_TIME: Duration = Duration::from_secs(1_000_000_000);

#[derive(Default)]
pub struct Filestore {
    /// What the mounted EROFS image holds. It stays mounted, since each mount is logged by the kernel.
    erofs_content: Option<String>,
}

impl Provider for Filestore {
    fn round(&mut self, context: &Context) -> Duration {
        let layout = &context.machine.layout;
        let scratch = layout.scratch();
        // Whatever a probe could still do there, no sandbox would get either.
        if let Err(fault) = context.archive.check() {
            for capability in [Platform::OverlayUpper, Platform::ErofsLower] {
                context.ledger.observe(capability, || Finding::Disproven(fault.clone()));
            }
            return HEALTH_INTERVAL;
        }
        context.ledger.observe(Platform::OverlayUpper, || {
            let result = overlay_upper(&scratch.join("overlay")).with_context(|| {
                let kind =
                    disk::filesystem_type(&layout.root).unwrap_or_else(|| "an unknown filesystem".into());
                format!("on {} ({kind})", layout.root.display())
            });
            finding(result, "put state_dir on a writable ext4, or XFS with ftype=1, that has free space")
        });
        context.ledger.observe(Platform::ErofsLower, || {
            let result = self.erofs_lower(&scratch).inspect_err(|_| self.erofs_content = None);
            finding(
                result,
                "check that state_dir is writable, and that the kernel has loop devices and EROFS",
            )
        });
        HEALTH_INTERVAL
    }
}

/// Runs `probe` with an empty `dir`, and removes that afterwards.
fn in_fresh(dir: &Path, probe: impl FnOnce() -> Result<()>) -> Result<()> {
    files::remove(dir)?;
    files::make_dir(dir)?;
    probe().and(files::remove(dir))
}

fn overlay_upper(dir: &Path) -> Result<String> {
    in_fresh(dir, || {
        let lower = dir.join("lower");
        files::make_dir(&lower.join("tree"))?;
        ["tree/file", "changed"].into_iter().try_for_each(|name| files::write(&lower.join(name), "old"))?;
        let overlay = Overlay::new(std::slice::from_ref(&lower), Some(dir))?;
        let root = overlay.root();
        files::write(&root.join("changed"), "new")?;
        // Where directory entries have no type, whiteouts show through and this fails.
        files::remove(&root.join("tree"))?;
        ensure!(files::children(&root) == [root.join("changed")], "a deleted directory is still listed");
        let contents = [files::read(&root.join("changed"))?, files::read(&lower.join("changed"))?];
        ensure!(contents == ["new", "old"], "a write did not go to the upper alone");
        Ok(())
    })?;
    Ok("wrote and deleted through an overlay in the state directory".into())
}

impl Filestore {
    fn erofs_lower(&mut self, scratch: &Path) -> Result<String> {
        let (dir, image, mounted) =
            (scratch.join("erofs-work"), scratch.join("probe.erofs"), scratch.join("erofs"));
        let content = match &self.erofs_content {
            Some(content) => content,
            None => {
                let content = random::id().repeat(1000);
                mount::unmount(&mounted)?;
                files::remove(&image)?;
                in_fresh(&dir, || {
                    files::write(&dir.join("file"), &content)?;
                    File::open(dir.join("file"))?.set_modified(UNIX_EPOCH + FILE_TIME)?;
                    files::make_dir(&dir.join("opaque"))?;
                    setxattr(dir.join("opaque"), "trusted.overlay.opaque", b"y", XattrFlags::empty())?;
                    disk::make_erofs(&dir, &image)
                })?;
                mount::erofs(&image, &mounted)?;
                self.erofs_content.insert(content)
            }
        };
        // Two lowers and no upper, so that this says nothing about the filestore as an upper.
        in_fresh(&dir, || {
            files::make_dir(&dir.join("opaque/deleted"))?;
            let overlay = Overlay::new(&[mounted.clone(), dir.clone()], None)?;
            let unmarked = Fault::new(
                "a directory that an EROFS layer replaces shows through it",
                "use a kernel with CONFIG_EROFS_FS_XATTR; until then images are kept as directories",
            );
            ensure!(!overlay.root().join("opaque/deleted").exists(), unmarked);
            ensure!(
                files::read(&overlay.root().join("file"))? == *content,
                "a file in an EROFS image read back wrong"
            );
            // Python would find its bytecode stale, and make would build everything again.
            let undated = Fault::new(
                "this mkfs.erofs does not keep files' times",
                "install erofs-utils 1.5 or later; until then images are kept as directories",
            );
            ensure!(overlay.root().join("file").metadata()?.modified()? == UNIX_EPOCH + FILE_TIME, undated);
            Ok(())
        })?;
        Ok("read an EROFS image as the lower of an overlay".into())
    }
}
