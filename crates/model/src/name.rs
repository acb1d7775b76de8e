//! The names of sandboxes, snapshots and templates.

use base::{random, text::quoted};

const MAX_NAME_BYTES: usize = 128;

/// It must not be taken for an id, a flag, or the start of a path in `cp`.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || name.len() > MAX_NAME_BYTES {
        let form = "letters, digits and - _ . that begin with a letter or a digit";
        return Err(format!("the name {} must be 1 to {MAX_NAME_BYTES} {form}", quoted(name)));
    }
    if random::is_id(name) { Err(format!("the name {name} has the form of an id")) } else { Ok(()) }
}
