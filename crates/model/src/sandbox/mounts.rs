//! Further images and host directories in a sandbox's tree. All are read-only, so none is a way
//! around the storage limit.

use std::path::{Component, Path, PathBuf};

use base::text::quoted;
use guest::RESERVED;
use serde::{Deserialize, Serialize};

use crate::image::Image;

pub const MAX_TARGETS: usize = 32;
pub const HOST_PREFIX: &str = "host:";

/// As it was asked for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    /// An image in any form, or `host:DIR`.
    pub image: String,
    pub target: String,
}

impl Wanted {
    pub fn host_dir(&self) -> Option<&Path> {
        self.image.strip_prefix(HOST_PREFIX).filter(|dir| dir.starts_with('/')).map(Path::new)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Image(Image),
    Host(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub target: String,
    pub source: Source,
}

impl Mount {
    pub fn image(&self) -> Option<&Image> {
        if let Source::Image(image) = &self.source { Some(image) } else { None }
    }
}

/// Where each of a sandbox's mounts is bound read-only on the host. gVisor's own "ro" is not
/// enough: it lets `open` with O_TRUNC empty a file before it refuses the write.
pub fn views(dir: &Path, count: usize) -> impl Iterator<Item = PathBuf> + use<> {
    let dir = dir.to_owned();
    (0..count).map(move |number| dir.join(format!("mount{number}")))
}

/// No two may overlap: one would hide the other, or need a directory in a read-only mount.
pub(super) fn check_targets(mounts: &[Wanted], secret_paths: &[String]) -> Result<(), String> {
    let targets: Vec<&String> = mounts.iter().map(|mount| &mount.target).chain(secret_paths).collect();
    if targets.len() > MAX_TARGETS {
        return Err(format!("a sandbox may have at most {MAX_TARGETS} mounts and secret files"));
    }
    for (at, text) in targets.iter().enumerate() {
        let path = Path::new(text);
        let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        if !is_plain || text.len() > 1024 || text.contains('\0') {
            return Err(format!("{} must be an absolute path with no .. in it", quoted(text)));
        }
        let mut taken = RESERVED.into_iter().chain(targets[..at].iter().map(|earlier| earlier.as_str()));
        if let Some(other) = taken.find(|other| path.starts_with(other) || Path::new(other).starts_with(path))
        {
            return Err(format!("nothing can be put at {}, which overlaps {}", quoted(text), quoted(other)));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn targets_are_absolute_and_apart() {
        let check = |paths: &[&str]| {
            super::check_targets(&[], &paths.iter().map(|path| path.to_string()).collect::<Vec<_>>())
        };
        assert_eq!(check(&["/data", "/data2/", "/device"]), Ok(()));
        for wrong in
            [&["data"][..], &["/"], &["/a/../proc"], &["/dev/shm"], &["/a", "/a/b"], &["/a/b", "//a/."]]
        {
            assert!(check(wrong).is_err(), "{wrong:?}");
        }
    }
}
