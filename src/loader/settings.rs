//! The agent's settings, from the loader's variables.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use model::config::{self, Config};

use super::{cloud, paths};

const PROXY_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy"];

#[derive(Debug)]
pub struct Settings {
    variables: BTreeMap<String, String>,
    /// The content of each, by its name in the generation's `files/`.
    pub files: BTreeMap<String, String>,
    pub config: Config,
}

impl Settings {
    /// Fails on whatever the agent would refuse in them, or in the host's own configuration file.
    pub fn gather(given: impl Fn(&str) -> Option<String>, kubeconfig: Option<PathBuf>) -> Result<Self> {
        let (mut variables, mut files) = (cloud::variables(&given), BTreeMap::new());
        variables.extend(
            kubeconfig.map(|file| ("HOLDFAST_KUBERNETES_KUBECONFIG".into(), file.display().to_string())),
        );
        for name in config::variables().chain(PROXY_VARIABLES.map(String::from)) {
            let inline = name.strip_suffix("_FILE").and_then(|stem| Some((stem, given(stem)?)));
            let value = match inline {
                Some((stem, content)) => {
                    ensure!(given(&name).is_none(), "{stem} and {name} are both set; keep one");
                    let file = stem.trim_start_matches("HOLDFAST_").to_lowercase();
                    let path = paths::current().join("files").join(&file);
                    files.insert(file, content);
                    Some(path.display().to_string())
                }
                None => given(&name),
            };
            variables.extend(value.map(|value| (name, value.trim().to_owned())));
        }
        let config =
            Config::load_with(None, |name| variables.get(name).cloned()).context("nothing was changed")?;
        // Said outright, so that nothing else on the host can move it to where the loader does not look.
        variables.insert("HOLDFAST_SOCKET".into(), config.socket.display().to_string());
        Ok(Self { variables, files, config })
    }

    /// For a unit's `EnvironmentFile=`.
    pub fn environment_file(&self) -> String {
        let escape = |c: char| if "\\\"`$".contains(c) { format!("\\{c}") } else { c.into() };
        let line = |(name, value): (&String, &String)| {
            format!("{name}=\"{}\"\n", value.chars().map(escape).collect::<String>())
        };
        self.variables.iter().map(line).collect()
    }
}
