//! The secrets of `holdfast run`. No flag takes a value, which would show in the list of processes.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base::{encoding, text::quoted};
use model::sandbox::MAX_SECRET_BYTES;

#[derive(clap::Args)]
#[command(next_help_heading = "Secrets")]
pub struct SecretFlags {
    /// Set a variable that is never stored: to this shell's NAME, or to what FILE holds
    #[arg(long, value_name = "NAME[=@FILE]")]
    secret_env: Vec<String>,
    /// Give it a file that is kept in memory only [default PATH: /run/secrets/ and FILE's name]
    #[arg(long, value_name = "FILE[:PATH]")]
    secret_file: Vec<String>,
}

/// A pipe will do, as from `<(vault read …)`.
pub(super) fn read(flag: &str, path: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("{flag}: cannot read {path}"))?;
    ensure!(bytes.len() <= MAX_SECRET_BYTES, "{flag}: {path} is over the limit of 1 MiB");
    Ok(bytes)
}

impl SecretFlags {
    pub fn variables(&self) -> Result<BTreeMap<String, String>> {
        let variable = |text: &String| {
            match text.split_once('=') {
            None => std::env::var(text).map(|value| (text.clone(), value)).map_err(|_| {
                anyhow!("--secret-env: {text} is not set here; use `sudo --preserve-env={text}`, or write {text}=@FILE")
            }),
            Some((name, source)) => {
                let Some(path) = source.strip_prefix('@') else {
                    bail!("--secret-env: a value on the command line is no secret; write {name} alone, or {name}=@FILE");
                };
                let value = encoding::decode(&read("--secret-env", path)?).ok();
                let value = value.with_context(|| format!("--secret-env: {path} is not UTF-8; pass it with --secret-file"))?;
                // As `$(cat FILE)` would have it, after any editor.
                Ok((name.into(), value.trim_end_matches(['\r', '\n']).into()))
            }
        }
        };
        self.secret_env.iter().map(variable).collect()
    }

    /// By their paths in the sandbox.
    pub fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let mut files = BTreeMap::new();
        for text in &self.secret_file {
            let (source, path) = match text.rsplit_once(":/") {
                Some((source, rest)) => (source, format!("/{rest}")),
                None => (
                    text.as_str(),
                    format!("/run/secrets/{}", Path::new(text).file_name().unwrap_or_default().display()),
                ),
            };
            let content = read("--secret-file", source)?;
            ensure!(
                files.insert(path.clone(), content).is_none(),
                "--secret-file: two files would be {}",
                quoted(&path)
            );
        }
        Ok(files)
    }
}
