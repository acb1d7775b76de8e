//! The runsc binary: which one it is, and how it is called.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail};
use base::{Fault, files, lock, text};
use host::{process, tool};
use model::capability::RuntimeIdentity;
use sha2::{Digest, Sha256};

const INSTALL: &str = "install gVisor's runsc (`make deps` does), or set runsc to its path";
/// Several times what an inspection takes on a healthy machine.
const PEEK_TIME: Duration = Duration::from_secs(1);
/// An inspection runs the binary twice, each time with a limit.
const INSPECTION_TIME: Duration = tool::QUICK.saturating_mul(3);
/// The self-tests that follow one another share one failed inspection.
const RETRY_GAP: Duration = Duration::from_secs(4);

/// Releases since August 2026 keep the sentry itself, and other programs, in this directory beside runsc.
pub const SIDECARS: &str = "gvisor-bin";

/// Builds of runsc from before August 2024 take a file in /proc/sys/net as the mark of the host's
/// network namespace, and newer kernels show that file in every namespace. The check keeps runsc
/// from stripping the host's addresses; the agent has made it already, by the namespace's inode.
pub(super) const MISTAKEN_FOR_THE_HOST: &str = "root network namespace";

/// In the warning that runsc gives for [`process::refuse_barrier_registration`].
const BARRIER_WARNING: &str = "membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) failed";

/// For a runsc that fails on an arm64 kernel with large pages, since its own errors do not name them.
pub(super) fn page_size_advice() -> Option<String> {
    advice_for_pages_of(procfs::page_size() >> 10)
}

fn advice_for_pages_of(kib: u64) -> Option<String> {
    (kib != 4).then(|| {
        format!(
            "boot a kernel with 4 KiB pages; this one's have {kib} KiB, and gVisor runs on 4 KiB or, in recent releases, 64 KiB"
        )
    })
}

/// What runsc said, as one line, without what we made it say, and without a stack trace.
pub(super) fn summary(said: &str) -> String {
    let said =
        said.split_once("goroutine ").map_or(said, |(before, _)| before.trim_end_matches([':', ' ', '\n']));
    text::one_line(
        &said.split_inclusive('\n').filter(|line| !line.contains(BARRIER_WARNING)).collect::<String>(),
    )
}

#[derive(Debug)]
pub struct Runsc {
    pub path: PathBuf,
    pub version: String,
    /// For every sandbox; `--root` and `--network` are added for each.
    pub flags: Vec<String>,
    pub identity: RuntimeIdentity,
    /// It registers for `membarrier` each time that it starts, and its platform has no use for that.
    pub registers_needlessly: bool,
    /// It can be told to honour set-id bits.
    pub knows_suid: bool,
    /// It can be told to break the connections that it cannot save.
    pub knows_disconnect: bool,
    /// It has failed with [`MISTAKEN_FOR_THE_HOST`].
    needs_hidden_sysctls: AtomicBool,
}

impl Runsc {
    /// `None` if its version has no date in it, as that of a build from source.
    pub fn age(&self) -> Option<Duration> {
        release_day(&self.version)?.elapsed().ok()
    }

    /// The same for two builds only if they can restore each other's checkpoints.
    pub fn digest(&self) -> String {
        tagged(
            Sha256::new()
                .chain_update(&self.identity.binary_digest)
                .chain_update(&self.identity.config_digest),
        )
    }

    pub fn needs_hidden_sysctls(&self) -> bool {
        self.needs_hidden_sysctls.load(Ordering::Relaxed)
    }

    pub(super) fn note_hidden_sysctls(&self) {
        self.needs_hidden_sysctls.store(true, Ordering::Relaxed);
    }
}

type Inspection = Result<Arc<Runsc>, Fault>;

/// An inspection on a thread of its own, since a runsc that hangs must hold nothing else up.
struct Inspecting {
    /// Of the binary and its sidecars.
    stamps: Vec<[u64; 5]>,
    began: Instant,
    result: Mutex<Option<(Inspection, Instant)>>,
    done: Condvar,
}

/// Follows the configured binary as it is replaced. It is hashed again only when the file changes.
pub struct Runtime {
    configured: PathBuf,
    platform: Option<String>,
    last: Mutex<Option<Arc<Inspecting>>>,
    is_suspect: AtomicBool,
    /// The last build that lost a write through a hard link. A new inspection of the same build must not forget that.
    splitting: Mutex<Option<RuntimeIdentity>>,
}

impl Runtime {
    pub fn new(configured: PathBuf, platform: Option<String>) -> Self {
        let (last, is_suspect, splitting) = Default::default();
        Self { configured, platform, last, is_suspect, splitting }
    }

    /// Whether it keeps a size and a cache for each name of a file, and so must ask the host each time.
    pub fn splits_hard_links(&self, runsc: &Runsc) -> bool {
        lock(&self.splitting).as_ref() == Some(&runsc.identity)
    }

    /// Returns whether that is news.
    pub fn note_split_hard_links(&self) -> bool {
        let identity = self.identity();
        lock(&self.splitting).replace(identity.clone()) != Some(identity)
    }

    /// Waits for the inspection of a new binary.
    pub fn current(&self) -> Inspection {
        self.inspected_within(INSPECTION_TIME)
    }

    /// A binary that is slow to answer counts as unusable until it has.
    pub fn peek(&self) -> Inspection {
        self.inspected_within(PEEK_TIME)
    }

    fn inspected_within(&self, limit: Duration) -> Inspection {
        let missing = || Fault::new(format!("{} is not installed", self.configured.display()), INSTALL);
        let path = tool::find(&self.configured).ok_or_else(missing)?;
        let programs = [path.clone()].into_iter().chain(sidecars(&path));
        let inspecting = self.inspecting(
            &path,
            programs.filter_map(|file| file.metadata().ok().as_ref().map(files::stamp)).collect(),
        );
        let left = limit.saturating_sub(inspecting.began.elapsed());
        let waited =
            inspecting.done.wait_timeout_while(lock(&inspecting.result), left, |result| result.is_none());
        let result = waited.unwrap_or_else(PoisonError::into_inner).0.clone();
        let silent = || {
            let seen =
                format!("{} has not answered for {} s", path.display(), inspecting.began.elapsed().as_secs());
            Err(Fault::new(seen, "see whether `runsc --version` hangs; if so, install runsc again"))
        };
        result.map_or_else(silent, |(inspection, _)| inspection)
    }

    fn inspecting(&self, path: &Path, stamps: Vec<[u64; 5]>) -> Arc<Inspecting> {
        let mut last = lock(&self.last);
        last.take_if(|last| last.stamps != stamps);
        let begin = || {
            let inspecting = Arc::new(Inspecting {
                stamps,
                began: Instant::now(),
                result: Mutex::default(),
                done: Condvar::new(),
            });
            let (shared, path, platform) = (inspecting.clone(), path.to_owned(), self.platform.clone());
            tokio::task::spawn_blocking(move || {
                let inspection = Self::inspect(&path, platform).map(Arc::new).map_err(|error| {
                    Fault::from_error(&error, page_size_advice().as_deref().unwrap_or(INSTALL))
                });
                *lock(&shared.result) = Some((inspection, Instant::now()));
                shared.done.notify_all();
            });
            inspecting
        };
        last.get_or_insert_with(begin).clone()
    }

    /// Forgets a failed inspection, whose cause may have passed with no change to the file.
    pub fn retry(&self) {
        lock(&self.last)
            .take_if(|last| matches!(&*lock(&last.result), Some((Err(_), at)) if at.elapsed() >= RETRY_GAP));
    }

    /// A user's sandbox has failed to boot, or is slow to. Only a self-test can tell whose fault that is.
    pub fn suspect(&self) {
        self.is_suspect.store(true, Ordering::Relaxed);
    }

    pub fn take_suspicion(&self) -> bool {
        self.is_suspect.swap(false, Ordering::Relaxed)
    }

    /// Evidence is due even with no usable runsc; it is then the digest of nothing.
    pub fn identity(&self) -> RuntimeIdentity {
        let nothing =
            || RuntimeIdentity { binary_digest: tagged(Sha256::new()), config_digest: tagged(Sha256::new()) };
        self.peek().map_or_else(|_| nothing(), |runsc| runsc.identity.clone())
    }

    fn inspect(path: &Path, platform: Option<String>) -> Result<Runsc> {
        let binary_digest = hash_file(path).with_context(|| format!("cannot read {}", path.display()))?;
        let ask = |command: &mut Command| tool::capture(command, "", tool::QUICK).map(|(_, text)| text);
        let mut asking = tool::bare_command(path);
        process::refuse_barrier_registration(asking.arg("--version"));
        let (about, listing) = (ask(&mut asking)?, ask(tool::bare_command(path).arg("flags"))?);
        let registers_needlessly = about.contains(BARRIER_WARNING) && platform.as_deref() != Some("kvm");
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
        // By default it mounts a namespace for later gofers to share, and no sandbox here has a later one.
        flags.extend(knows("gofer-network-namespace").then(|| "--gofer-network-namespace=new".to_owned()));
        flags.extend(platform.map(|platform| format!("--platform={platform}")));

        // The listing holds every default, so with our flags it is the effective configuration.
        let mut configuration = Sha256::new().chain_update(&listing).chain_update(flags.join("\n"));
        for sidecar in sidecars(path) {
            configuration
                .update(hash_file(&sidecar).with_context(|| format!("cannot read {}", sidecar.display()))?);
        }
        let config_digest = tagged(configuration);
        let version = about.lines().find_map(|line| line.strip_prefix("runsc version"));
        let version = text::one_line(version.unwrap_or_default());
        let identity = RuntimeIdentity { binary_digest, config_digest };
        Ok(Runsc {
            path: path.into(),
            version,
            flags,
            identity,
            registers_needlessly,
            knows_suid: knows("allow-suid"),
            knows_disconnect: knows("net-disconnect-ok"),
            needs_hidden_sysctls: AtomicBool::new(false),
        })
    }
}

/// gVisor's releases are named like `release-20260817.0`, and Debian's builds like `0.0~20240729.0`.
fn release_day(version: &str) -> Option<SystemTime> {
    let mut words = version.split(|c: char| !c.is_ascii_alphanumeric());
    words.find_map(|word| {
        let (year, month, day) = (word.get(..4)?, word.get(4..6)?, word.get(6..)?);
        humantime::parse_rfc3339(&format!("{year}-{month}-{day}T00:00:00Z")).ok()
    })
}

fn sidecars(runsc: &Path) -> Vec<PathBuf> {
    let mut found =
        runsc.canonicalize().map(|real| files::children(&real.with_file_name(SIDECARS))).unwrap_or_default();
    found.retain(|file| file.is_file());
    found.sort();
    found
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

#[cfg(test)]
mod tests {
    #[test]
    fn only_large_pages_are_blamed() {
        assert_eq!(super::advice_for_pages_of(4), None);
        assert!(super::advice_for_pages_of(16).unwrap().contains("this one's have 16 KiB"));
    }

    #[test]
    fn the_day_of_a_release_is_read_from_each_way_of_naming_it() {
        let day = |version| super::release_day(version).map(|day| humantime::format_rfc3339(day).to_string());
        assert_eq!(day("release-20260817.0-70-gd53e01b47280").unwrap(), "2026-08-17T00:00:00Z");
        assert_eq!(day("0.0~20240729.0").unwrap(), "2024-07-29T00:00:00Z");
        assert_eq!(
            ["VERSION_MISSING", "go-79e94b173005", "20261399", "é0240729", ""].map(day),
            [const { None }; 5]
        );
    }
}
