//! What the loader keeps on the host.
//!
//! ```text
//! /opt/holdfast/releases/ID/      programs, their libraries and the units, as the image has them
//!               generations/ID/   links into one release, with one set of settings
//!               current           the generation that systemd runs
//!               good              the last one that passed its trial
//! ```
//!
//! Nothing is changed once it has its name. The units are links through `current`, so one rename
//! changes programs, units and settings together.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base::{files, random};
use host::process;
use sha2::{Digest, Sha256};

use super::{
    container::Container,
    paths::{ROOT, current, path, releases},
    settings::Settings,
};

/// All that loaders put in the root. Each comes before those that it refers to.
const CONTENTS: [&str; 7] = ["good", "current", "generations", "releases", "kubernetes", "cloud", "salt"];

/// Makes or changes a link in one step, which a power cut will not undo.
pub fn point(link: &Path, at: &Path) -> Result<()> {
    let (draft, dir) = (link.with_added_extension("new"), link.parent().unwrap_or(link));
    files::remove(&draft)?;
    let make = || {
        fs::create_dir_all(dir)?;
        symlink(at, &draft)?;
        fs::rename(&draft, link)?;
        File::open(dir)?.sync_all()
    };
    make().with_context(|| format!("cannot make the link {}", link.display()))
}

/// Unless `dir` is there, has `fill` make it under another name, and then gives it its own.
fn make_whole(dir: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if dir.exists() {
        return Ok(());
    }
    let draft = dir.with_added_extension("new");
    let make = || {
        files::remove(&draft)?;
        fs::create_dir_all(&draft)?;
        fill(&draft)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(&draft, dir)?;
        anyhow::Ok(File::open(dir.parent().unwrap_or(dir))?.sync_all()?)
    };
    make()
        .inspect_err(|_| drop(files::remove(&draft)))
        .with_context(|| format!("cannot install {}", dir.display()))
}

/// Renames it first, so that half of a release is never taken for a whole one.
fn discard(entry: &Path) -> Result<()> {
    let doomed = entry.with_added_extension("old");
    files::remove(if fs::rename(entry, &doomed).is_ok() { &doomed } else { entry })
}

fn copy_into(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, copy) = (entry.file_type()?, to.join(entry.file_name()));
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, &copy)?;
            continue;
        }
        if kind.is_dir() {
            fs::create_dir(&copy)?;
            copy_into(&entry.path(), &copy)?;
        } else {
            fs::copy(entry.path(), &copy)?;
        }
        File::open(&copy)?.sync_all()?;
        // The cached pages would be charged to the loader's small cgroup, for as long as the agent uses them.
        for file in [entry.path(), copy] {
            rustix::fs::fadvise(File::open(file)?, 0, None, rustix::fs::Advice::DontNeed).ok();
        }
    }
    Ok(())
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Generation(PathBuf);

impl Generation {
    /// The file that says why it failed its trial, if it has.
    pub fn verdict(&self) -> PathBuf {
        self.0.with_added_extension("failed")
    }

    pub fn environment(&self) -> PathBuf {
        self.0.join("environment")
    }

    fn release(&self) -> Option<PathBuf> {
        Some(fs::read_link(self.0.join("bin")).ok()?.parent()?.into())
    }
}

impl std::fmt::Display for Generation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        write!(f, "release {} with settings {}", name(&self.release().unwrap_or_default()), name(&self.0))
    }
}

/// The right to change it, which one loader has at a time.
pub struct Installation {
    _lock: File,
}

impl Installation {
    pub fn claim(patience: Duration) -> Result<Self> {
        let began = Instant::now();
        loop {
            let lock = fs::create_dir_all(ROOT).and_then(|()| File::open(ROOT));
            let lock = lock.with_context(|| format!("cannot create {ROOT} on the host"))?;
            // The loader before may have removed the directory since it was opened.
            if lock.try_lock().is_ok() && lock.metadata().is_ok_and(|dir| dir.nlink() > 0) {
                return Ok(Self { _lock: lock });
            }
            ensure!(began.elapsed() < patience, "another loader is still changing {ROOT}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    pub fn claim_if_present(patience: Duration) -> Result<Option<Self>> {
        Path::new(ROOT).exists().then(|| Self::claim(patience)).transpose()
    }

    /// Puts the container's release and its settings on the host, where nothing uses them yet.
    pub fn add(&self, container: &Container, settings: &Settings) -> Result<Generation> {
        let release = &container.release;
        make_whole(release, |draft| copy_into(&container.seen_from_outside(release), draft))?;
        // Anyone can read a generation's name, so it must not let them test guesses at a secret.
        if !path("salt").exists() {
            files::replace_durably(&path("salt"), hex::encode(random::bytes::<16>()))?;
        }
        let environment = settings.environment_file();
        let all = serde_json::to_vec(&(files::read(&path("salt"))?, release, &environment, &settings.files))?;
        let dir = path("generations").join(hex::encode(&Sha256::digest(all)[..6]));
        make_whole(&dir, |draft| {
            ["bin", "systemd"].iter().try_for_each(|part| symlink(release.join(part), draft.join(part)))?;
            symlink(&settings.config.socket, draft.join("socket"))?;
            files::replace_durably(&draft.join("environment"), environment)?;
            let secrets = draft.join("files");
            fs::create_dir(&secrets)
                .and_then(|()| fs::set_permissions(&secrets, PermissionsExt::from_mode(0o700)))?;
            settings
                .files
                .iter()
                .try_for_each(|(name, text)| files::replace_durably(&secrets.join(name), text))
        })?;
        Ok(Generation(dir))
    }

    fn linked(&self, name: &str) -> Option<Generation> {
        fs::read_link(path(name)).ok().filter(|dir| dir.exists()).map(Generation)
    }

    pub fn current(&self) -> Option<Generation> {
        self.linked("current")
    }

    pub fn good(&self) -> Option<Generation> {
        self.linked("good")
    }

    pub fn make_current(&self, generation: &Generation) -> Result<()> {
        point(&current(), &generation.0)
    }

    pub fn make_good(&self, generation: &Generation) -> Result<()> {
        point(&path("good"), &generation.0).and_then(|()| files::remove(&generation.verdict()))
    }

    /// Removes the other generations, and the releases that nothing runs from. A sandbox's shim
    /// thus keeps its release, and with it the runsc that it will call.
    pub fn prune(&self, wanted: &Generation) -> Result<()> {
        let kept: Vec<_> =
            [self.current(), self.good(), Some(wanted.clone())].into_iter().flatten().collect();
        let mut in_use = process::programs()?;
        in_use.extend(kept.iter().filter_map(Generation::release));
        let mut generations = files::children(&path("generations"));
        generations.retain(|entry| !kept.iter().any(|one| one.0 == *entry || one.verdict() == *entry));
        let mut releases = files::children(&releases());
        releases.retain(|dir| !in_use.iter().any(|file| file.starts_with(dir)));
        generations.iter().chain(&releases).try_for_each(|entry| discard(entry))
    }

    /// Only what loaders make is removed, since an operator may have put state_dir in here.
    pub fn remove(self) -> Result<()> {
        for name in CONTENTS {
            files::remove(&path(name).with_added_extension("new"))?;
            files::remove(&path(name).with_added_extension("old"))?;
            discard(&path(name))?;
        }
        fs::remove_dir(ROOT).ok();
        Ok(())
    }
}
