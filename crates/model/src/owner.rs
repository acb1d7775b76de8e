//! Whose a sandbox, an environment, a snapshot or a secret is. Pure.
//!
//! `Option<&Owner>` stands both for an object's owner and for who is asking. `None` is the node's operator, which
//! is root and every certificate that is not confined.

use std::{fmt, str::FromStr};

use base::{random, text::quoted};
use serde::{Deserialize, Serialize};

const MAX_OWNER_BYTES: usize = 63;
const POD_PREFIX: &str = "pod-";
/// No name of a sandbox or a snapshot can hold it.
const MARK: char = '@';

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Owner(String);

impl Owner {
    pub fn for_a_new_pod() -> Self {
        Self(format!("{POD_PREFIX}{}", random::id()))
    }

    pub fn is_a_pod(&self) -> bool {
        self.0.strip_prefix(POD_PREFIX).is_some_and(random::is_id)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// For a name that an operator has chosen.
impl FromStr for Owner {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.'));
        let owner = Self(text.into());
        if !is_plain || text.len() > MAX_OWNER_BYTES {
            let form = "small letters, digits and - _ . that begin with a letter or a digit";
            return Err(format!("the owner {} must be 1 to {MAX_OWNER_BYTES} {form}", quoted(text)));
        }
        if owner.is_a_pod() { Err(format!("{text} has the form of a pod's owner")) } else { Ok(owner) }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether an object exists, as far as `viewer` can tell.
pub fn sees(viewer: Option<&Owner>, owner: Option<&Owner>) -> bool {
    viewer.is_none() || viewer == owner
}

/// Each owner has names of its own. To the operator they are `NAME@OWNER`.
pub fn full_name(name: &str, owner: Option<&Owner>) -> String {
    owner.map_or_else(|| name.into(), |owner| format!("{name}{MARK}{owner}"))
}

/// What `viewer` calls the object that has this full name, if it can see it.
pub fn own_name<'a>(full_name: &'a str, viewer: Option<&Owner>) -> Option<&'a str> {
    let Some(viewer) = viewer else { return Some(full_name) };
    full_name.strip_suffix(viewer.as_str())?.strip_suffix(MARK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_owners_names_are_never_anothers() {
        let [ci, nightly_ci] = ["ci", "nightly-ci"].map(|name| name.parse::<Owner>().unwrap());
        let name = full_name("base", Some(&nightly_ci));
        let seen = [None, Some(&nightly_ci), Some(&ci)].map(|viewer| own_name(&name, viewer));
        assert_eq!(seen, [Some("base@nightly-ci"), Some("base"), None]);
        assert_eq!(own_name("base-ci", Some(&ci)), None);
    }

    #[test]
    fn an_operator_cannot_choose_a_pods_owner_or_a_path() {
        for name in [Owner::for_a_new_pod().as_str(), "../x", "a@b", "", "CI", &"x".repeat(64)] {
            assert!(name.parse::<Owner>().is_err(), "{name}");
        }
        assert!("pod-runner".parse::<Owner>().is_ok_and(|owner| !owner.is_a_pod()));
    }
}
