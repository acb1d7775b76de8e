//! What a run leaves for its client at its end: the SDK's declared outputs and its snapshot of the root. Pure.

use std::path::{Component, Path, PathBuf};

use base::{quantity::MIB, text::quoted};
use serde::{Deserialize, Serialize};

/// The contract's limits.
const MAX_OUTPUTS: usize = 16;
const MAX_MEDIA_TYPE_BYTES: usize = 128;
pub const MAX_FILE_BYTES: u64 = 64 * MIB;
pub const MAX_TOTAL_BYTES: u64 = 256 * MIB;

/// The discriminants are the wire's numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    File = 1,
    Tar = 2,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    pub path: String,
    pub format: Format,
    pub media_type: String,
}

/// What became of one that was declared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sealed {
    Available { bytes: u64, sha256: String },
    Missing,
    Rejected(String),
    Failed(String),
}

/// What became of the snapshot that a run asked for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RootSnapshot {
    Ready { environment_id: String, reference: String, digest: String },
    Failed(String),
}

impl Declared {
    pub fn new(path: &str, format: Format, media_type: String) -> Result<Self, String> {
        let clean: PathBuf = Path::new(path).components().collect();
        let goes_up = clean.components().any(|part| part == Component::ParentDir);
        if !clean.is_absolute()
            || clean.parent().is_none()
            || goes_up
            || path.contains('\0')
            || path.len() > 4096
        {
            return Err(format!(
                "the output {} must be an absolute path below /, with no .. in it",
                quoted(path)
            ));
        }
        let essence = media_type.split(';').next().unwrap_or_default().trim_end();
        let is_token = |word: &str| {
            !word.is_empty()
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$&^_.+-".contains(&byte))
        };
        let is_valid =
            essence.split_once('/').is_some_and(|(kind, subtype)| is_token(kind) && is_token(subtype))
                && media_type.len() <= MAX_MEDIA_TYPE_BYTES
                && !media_type.contains(char::is_control);
        if !is_valid && !media_type.is_empty() {
            return Err(format!(
                "{} is not a media type of up to {MAX_MEDIA_TYPE_BYTES} bytes",
                quoted(&media_type)
            ));
        }
        Ok(Self { path: clean.to_string_lossy().into(), format, media_type })
    }
}

/// In the order of their paths.
pub fn sorted(mut outputs: Vec<Declared>) -> Result<Vec<Declared>, String> {
    if outputs.len() > MAX_OUTPUTS {
        return Err(format!("a run may declare at most {MAX_OUTPUTS} outputs"));
    }
    outputs.sort_by(|a, b| a.path.cmp(&b.path));
    match outputs.array_windows().find(|[a, b]| a.path == b.path) {
        Some([twice, _]) => Err(format!("the output {} is declared twice", quoted(&twice.path))),
        None => Ok(outputs),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_cleaned_before_they_are_compared() {
        let declare = |path: &str, media_type: &str| Declared::new(path, Format::File, media_type.into());
        let twice = ["/a/b", "//a/./b/"].map(|path| declare(path, "text/plain; charset=utf-8").unwrap());
        assert!(sorted(twice.into()).unwrap_err().contains("twice"));
        assert!(["", "a", "/", "/.", "/a/../b"].iter().all(|path| declare(path, "").is_err()));
        assert!(["text", "a/b c", "a/b;\n"].iter().all(|media_type| declare("/a", media_type).is_err()));
    }
}
