//! The runsc binary: which one it is, and how it is called.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

use crate::{
    capability::{Fault, RuntimeIdentity},
    host::{files, lock, tool},
};

const INSTALL: &str = "install gVisor's runsc (`make deps` does), or set runsc to its path";

#[derive(Debug)]
pub struct Runsc {
    pub path: PathBuf,
    pub version: String,
    /// For every sandbox; `--root` and `--network` are added for each.
    pub flags: Vec<String>,
    pub identity: RuntimeIdentity,
    /// It has shown the fault that [`super::shim`] works around.
    needs_hidden_sysctls: AtomicBool,
}

impl Runsc {
    pub fn needs_hidden_sysctls(&self) -> bool {
        self.needs_hidden_sysctls.load(Ordering::Relaxed)
    }

    pub(super) fn note_hidden_sysctls(&self) {
        self.needs_hidden_sysctls.store(true, Ordering::Relaxed);
    }
}

type Inspection = Result<Arc<Runsc>, Fault>;

/// Follows the configured binary as it is replaced. It is hashed again only when the file changes.
pub struct Runtime {
    configured: PathBuf,
    platform: Option<String>,
    last: Mutex<Option<([u64; 5], Inspection)>>,
}

impl Runtime {
    pub fn new(configured: PathBuf, platform: Option<String>) -> Self {
        Self { configured, platform, last: Mutex::default() }
    }

    pub fn current(&self) -> Inspection {
        let missing = || Fault::new(format!("{} is not installed", self.configured.display()), INSTALL);
        let path = tool::find(&self.configured).ok_or_else(missing)?;
        let stamp = files::stamp(&path.metadata().map_err(|_| missing())?);
        let mut last = lock(&self.last);
        if let Some((_, inspection)) = last.as_ref().filter(|(known, _)| *known == stamp) {
            return inspection.clone();
        }
        let inspection =
            self.inspect(&path).map(Arc::new).map_err(|error| Fault::from_error(&error, INSTALL));
        *last = Some((stamp, inspection.clone()));
        inspection
    }

    /// Forgets a failed inspection, whose cause may have passed with no change to the file.
    pub fn retry(&self) {
        lock(&self.last).take_if(|(_, inspection)| inspection.is_err());
    }

    /// Evidence is due even with no usable runsc; it is then the digest of nothing.
    pub fn identity(&self) -> RuntimeIdentity {
        let nothing =
            || RuntimeIdentity { binary_digest: tagged(Sha256::new()), config_digest: tagged(Sha256::new()) };
        self.current().map_or_else(|_| nothing(), |runsc| runsc.identity.clone())
    }

    fn inspect(&self, path: &Path) -> Result<Runsc> {
        let binary_digest = hash_file(path).with_context(|| format!("cannot read {}", path.display()))?;
        let ask = |argument: &str| {
            tool::capture(tool::bare_command(path).arg(argument), "", tool::QUICK).map(|(_, text)| text)
        };
        let (version, listing) = (ask("--version")?, ask("flags")?);
        // Versions say little across distributions, so the binary is asked what it can do.
        let knows = |flag: &str| {
            listing.lines().any(|line| {
                line.split_whitespace().next().is_some_and(|word| word.trim_start_matches('-') == flag)
            })
        };
        if !knows("ignore-cgroups") {
            bail!(
                "{} is not a runsc that holdfast can drive: `runsc flags` does not list -ignore-cgroups",
                path.display()
            );
        }
        // The agent makes the cgroup and the overlay itself, where it can check them.
        let mut flags = vec!["--ignore-cgroups".to_owned()];
        flags.extend(knows("overlay2").then(|| "--overlay2=none".to_owned()));
        flags.extend(self.platform.as_ref().map(|platform| format!("--platform={platform}")));

        // The listing holds every default, so with our flags it is the effective configuration.
        let config_digest = tagged(Sha256::new().chain_update(&listing).chain_update(flags.join("\n")));
        let version =
            tool::one_line(version.lines().next().unwrap_or_default().trim_start_matches("runsc version"));
        let identity = RuntimeIdentity { binary_digest, config_digest };
        Ok(Runsc {
            path: path.into(),
            version,
            flags,
            identity,
            needs_hidden_sysctls: AtomicBool::new(false),
        })
    }
}

fn hash_file(path: &Path) -> std::io::Result<String> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 64 << 10]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(tagged(hasher)),
            length => hasher.update(&buffer[..length]),
        }
    }
}

fn tagged(hasher: Sha256) -> String {
    format!("sha256:{}", hex::encode(hasher.finalize()))
}
