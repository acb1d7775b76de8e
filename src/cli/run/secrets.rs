//! The secrets of `holdfast run`.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use base::text::quoted;
use model::secret::{PREFIX, SecretKey};
use wire::pb::{
    agent::CreateSandboxRequest,
    common::{ExecutionConfig, SecretEnvVar, SecretFile},
};

use crate::cli::secret_files;

#[derive(clap::Args)]
#[command(next_help_heading = "Secrets")]
pub struct SecretFlags {
    /// Set a variable that is never stored: to this shell's NAME, to what FILE holds, or with NAME=secret:ID/KEY to a stored secret
    #[arg(long, value_name = "NAME[=@FILE]")]
    secret_env: Vec<String>,
    /// Give it a file that is kept in memory only. FILE may be secret:ID/KEY [default PATH: /run/secrets/ and FILE's name]
    #[arg(long, value_name = "FILE[:PATH]")]
    secret_file: Vec<String>,
}

fn stored(flag: &str, source: &str) -> Result<Option<SecretKey>> {
    source.starts_with(PREFIX).then(|| source.parse().map_err(|cause| anyhow!("{flag}: {cause}"))).transpose()
}

impl SecretFlags {
    /// Those that are stored are named in `config`, and the values of the others are in the result.
    pub fn read(&self, config: &mut ExecutionConfig) -> Result<CreateSandboxRequest> {
        let mut given = CreateSandboxRequest::default();
        for text in &self.secret_env {
            let (name, source) = text.split_once('=').unwrap_or((text, ""));
            match stored("--secret-env", source)? {
                Some(SecretKey { id, key }) => config.secret_env.push(SecretEnvVar {
                    name: name.into(),
                    secret_id: id,
                    key,
                    optional: false,
                }),
                None if source.starts_with("sec-") && source.contains('/') => {
                    bail!("--secret-env: for a stored secret, write {name}={PREFIX}ID/KEY")
                }
                None => given.secret_env.extend([secret_files::named_value(
                    "--secret-env",
                    text,
                    secret_files::for_a_variable,
                )?]),
            }
        }
        for text in &self.secret_file {
            let (source, path) = match text.rsplit_once(":/") {
                Some((source, rest)) => (source, format!("/{rest}")),
                None => (
                    text.as_str(),
                    format!("/run/secrets/{}", Path::new(text).file_name().unwrap_or_default().display()),
                ),
            };
            // A file may have such a name too.
            if let Some(SecretKey { id, key }) =
                (!Path::new(source).exists()).then(|| stored("--secret-file", source)).transpose()?.flatten()
            {
                config.secret_files.push(SecretFile { path, secret_id: id, key, ..Default::default() });
                continue;
            }
            let content = secret_files::read("--secret-file", source.as_ref())?;
            ensure!(
                given.secret_files.insert(path.clone(), content).is_none(),
                "--secret-file: two files would be {}",
                quoted(&path)
            );
        }
        Ok(given)
    }
}
