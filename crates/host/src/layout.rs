//! Where things are in the state directory, and the lock on it.

use std::{
    fs::{File, TryLockError},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use base::{
    Fault, files,
    quantity::{MIB, format_bytes},
    random,
};
use sha2::{Digest, Sha256};

use crate::{disk, facts, mount};

/// Long enough for a predecessor that is on its way out.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// With less than this free, a record or an exit code may not fit.
const FULL_BYTES: u64 = 8 * MIB;
const PROBE_PREFIX: &str = "probe-";
const MARKER: &str = ".holdfast";

/// A state directory for `holdfast probe`, inside the real one.
pub fn probe_dir(state_dir: &Path) -> PathBuf {
    state_dir.join(format!("{PROBE_PREFIX}{}", random::id()))
}

/// The key and the certificate of a node that enrols.
pub fn identity_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("identity")
}

/// Whether an agent is using it now.
pub fn is_claimed(state_dir: &Path) -> bool {
    File::open(state_dir).is_ok_and(|dir| dir.try_lock().is_err())
}

/// Whether `dir` is that of a probe that was killed.
pub fn is_abandoned_probe(dir: &Path) -> bool {
    let id = dir.file_name().and_then(|name| name.to_str()?.strip_prefix(PROBE_PREFIX));
    id.is_some_and(random::is_id)
        && dir.join(MARKER).exists()
        && File::open(dir).is_ok_and(|dir| dir.try_lock().is_ok())
}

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
        layout.forget_the_last_boot().unwrap_or_else(|error| tracing::warn!("{error:#}"));
        Ok((layout, lock))
    }

    /// What is in `network/` speaks of the kernel, such as which switches the agent has turned on.
    fn forget_the_last_boot(&self) -> Result<()> {
        let (file, now) = (self.network().join("boot"), facts::boot_id()?);
        match files::read(&file) {
            Ok(then) if then == now => return Ok(()),
            Ok(_) => files::children(&self.network())
                .iter()
                .filter(|path| **path != file)
                .try_for_each(|path| files::remove(path))?,
            Err(_) => {}
        }
        files::replace(&file, now)
    }

    /// Root may still write to a disk that is full for others, but no promise can rest on that.
    pub fn check_disk(&self) -> Result<(), Fault> {
        let root = self.root.display();
        let usage =
            disk::usage(&self.root).map_err(|error| Fault::from_error(&error, "put state_dir back"))?;
        if usage.is_read_only {
            let mend = "look for disk errors in `sudo dmesg`, and then mount it read-write again";
            return Err(Fault::new(format!("{root} is read-only"), mend));
        }
        let seen = match usage.free_bytes {
            _ if usage.is_out_of_inodes => format!("the disk of {root} is full: it has run out of inodes"),
            free @ ..FULL_BYTES => format!("the disk of {root} is full, with {} free", format_bytes(free)),
            _ => return Ok(()),
        };
        Err(Fault::new(
            seen,
            "free some space on it; `holdfast images prune` removes the images that nothing uses",
        ))
    }

    /// The agent deletes what it does not recognize in its own subdirectories, so it must be
    /// sure that they are its own.
    fn refuse_a_foreign_directory(&self) -> Result<()> {
        let marker = self.root.join(MARKER);
        if marker.exists() {
            return Ok(());
        }
        let ours = [
            self.sandboxes(),
            self.images(),
            self.scratch(),
            self.network(),
            self.helpers(),
            self.snapshots(),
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

    pub fn sandbox(&self, id: &str) -> PathBuf {
        self.sandboxes().join(id)
    }

    /// The node is draining while this file exists.
    pub fn drain_marker(&self) -> PathBuf {
        self.root.join("draining")
    }

    /// It stands in for the sandbox's row when the database is damaged.
    pub fn record_copy(&self, sandbox: &str) -> PathBuf {
        self.sandbox(sandbox).join("record.json")
    }

    pub fn egress_log(&self, sandbox: &str) -> PathBuf {
        self.sandbox(sandbox).join("egress")
    }

    pub fn images(&self) -> PathBuf {
        self.root.join("images")
    }

    pub fn secrets(&self) -> PathBuf {
        self.root.join("secrets")
    }

    /// The slots that the kubelet has given to pods.
    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    /// Emptied at each start and stop: imports under way, and the probes' files.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("scratch")
    }

    pub fn clear_scratch(&self) -> Result<()> {
        mount::empty(&self.scratch())
    }

    pub fn network(&self) -> PathBuf {
        self.root.join("network")
    }

    pub fn helpers(&self) -> PathBuf {
        self.root.join("helpers")
    }
}
