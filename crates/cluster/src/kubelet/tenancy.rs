//! One container's hold on slots, and its file. The kubelet does not ask again after a restart, so the file must last.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;
use base::files;
use model::owner::Owner;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Tenancy {
    pub owner: Owner,
    pub slots: BTreeSet<String>,
    /// `NAMESPACE/NAME`. The kubelet tells it only after it has given the slots out.
    pub pod: Option<String>,
}

pub fn file(dir: &Path, owner: &Owner) -> PathBuf {
    dir.join(format!("{owner}.json"))
}

impl Tenancy {
    pub fn store(&self, dir: &Path) -> Result<()> {
        files::make_dir(dir)?;
        files::replace_durably(&file(dir, &self.owner), serde_json::to_vec(self)?)
    }
}

/// It fails on a file that cannot be read, since a pod with no tenancy loses its sandboxes.
pub fn load(dir: &Path) -> Result<Vec<Tenancy>> {
    files::make_dir(dir)?;
    let mut all = Vec::new();
    for entry in dir.read_dir()? {
        let path = entry?.path();
        let read = serde_json::from_slice::<Tenancy>(&std::fs::read(&path)?).ok();
        match read.filter(|one| one.owner.is_a_pod() && path == file(dir, &one.owner)) {
            Some(tenancy) => all.push(tenancy),
            None => {
                tracing::warn!("removing {}, which describes no pod", path.display());
                files::remove(&path)?;
            }
        }
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_opens() {
        let stored = r#"{"owner":"pod-0123456789ab","slots":["slot-0","slot-3"],"pod":"jobs/rollout-0"}"#;
        let tenancy: Tenancy = serde_json::from_str(stored).unwrap();
        assert!(tenancy.owner.is_a_pod() && tenancy.slots.len() == 2 && tenancy.pod.is_some());
    }
}
