//! Reading the files that hold secrets. No flag takes a value, which would show in the list of processes.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base::encoding;
use model::sandbox::MAX_SECRET_BYTES;

/// A pipe will do, as from `<(vault read …)`.
pub fn read(flag: &str, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("{flag}: cannot read {}", path.display()))?;
    ensure!(bytes.len() <= MAX_SECRET_BYTES, "{flag}: {} is over the limit of 1 MiB", path.display());
    Ok(bytes)
}

/// After any editor.
pub fn read_text(flag: &str, path: &Path) -> Result<String> {
    let text = encoding::decode(&read(flag, path)?).ok();
    text.with_context(|| {
        format!("{flag}: {} is not UTF-8; only --secret-file takes other bytes", path.display())
    })
}

/// As `$(cat FILE)` would have it.
pub fn for_a_variable(text: &str) -> &str {
    text.trim_end_matches(['\r', '\n'])
}

/// One line is a token, and loses its ending. More are a file, such as an SSH key, which is no good without it.
pub fn for_any_use(text: &str) -> &str {
    Some(for_a_variable(text)).filter(|line| !line.contains('\n')).unwrap_or(text)
}

/// `NAME` for this shell's variable, or `NAME=@FILE` for as much of that file as `keep` gives.
pub fn named_value(flag: &str, text: &str, keep: fn(&str) -> &str) -> Result<(String, String)> {
    let Some((name, source)) = text.split_once('=') else {
        ensure!(!text.starts_with('@'), "{flag}: give the value a name, as in NAME={text}");
        return std::env::var(text).map(|value| (text.into(), value)).map_err(|_| {
            anyhow!("{flag}: {text} is not set here; use `sudo --preserve-env={text}`, or write {text}=@FILE")
        });
    };
    let Some(path) = source.strip_prefix('@') else {
        bail!("{flag}: a value on the command line is no secret; write {name} alone, or {name}=@FILE");
    };
    Ok((name.into(), keep(&read_text(flag, path.as_ref())?).into()))
}
