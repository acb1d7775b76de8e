//! Where things are in the state directory, and the lock on it.

use std::{
    fs::{File, TryLockError},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::{files, mount};

/// Long enough for a predecessor that is on its way out.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Layout {
    pub root: PathBuf,
    /// Six digits, from the path, in the name of every link, table and cgroup that this agent
    /// makes on the host. Agents with different state directories therefore never meet.
    pub instance: String,
}

impl Layout {
    /// Creates the directory and locks it for as long as the returned file is open.
    pub fn claim(state_dir: &Path) -> Result<(Self, File)> {
        ensure!(
            !state_dir.exists() || state_dir.is_dir(),
            "state_dir {} is not a directory",
            state_dir.display()
        );
        files::make_dir(state_dir)?;
        let root =
            state_dir.canonicalize().with_context(|| format!("cannot resolve {}", state_dir.display()))?;
        let lock = File::open(&root).with_context(|| format!("cannot open {}", root.display()))?;
        let started = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(50));
                }
                Err(TryLockError::WouldBlock) => {
                    bail!("another agent is using {}; stop it, or set another state_dir", root.display())
                }
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", root.display()),
            }
        }
        let instance = hex::encode(&Sha256::digest(root.as_os_str().as_bytes())[..3]);
        let layout = Self { root, instance };
        layout.refuse_a_foreign_directory()?;
        for dir in [layout.sandboxes(), layout.images(), layout.scratch(), layout.network(), layout.helpers()]
        {
            files::make_dir(&dir)?;
        }
        Ok((layout, lock))
    }

    /// The agent deletes what it does not recognize in its own subdirectories, so it must be
    /// sure that they are its own.
    fn refuse_a_foreign_directory(&self) -> Result<()> {
        let marker = self.root.join(".holdfast");
        if marker.exists() {
            return Ok(());
        }
        let ours = [
            self.sandboxes(),
            self.images(),
            self.scratch(),
            self.network(),
            self.helpers(),
            self.database(),
        ];
        if let Some(taken) = ours.iter().find(|path| path.exists()) {
            bail!(
                "{} exists and was not made by holdfast; set state_dir to an empty directory",
                taken.display()
            );
        }
        files::write(&marker, "")
    }

    pub fn database(&self) -> PathBuf {
        self.root.join("holdfast.db")
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.root.join("sandboxes")
    }

    pub fn egress_log(&self, sandbox: &str) -> PathBuf {
        self.sandboxes().join(sandbox).join("egress")
    }

    pub fn images(&self) -> PathBuf {
        self.root.join("images")
    }

    /// Emptied at each start and stop: imports under way, and the probes' files.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("scratch")
    }

    pub fn clear_scratch(&self) -> Result<()> {
        files::children(&self.scratch())
            .iter()
            .try_for_each(|path| mount::unmount(path).and_then(|()| files::remove(path)))
    }

    pub fn network(&self) -> PathBuf {
        self.root.join("network")
    }

    pub fn helpers(&self) -> PathBuf {
        self.root.join("helpers")
    }
}
