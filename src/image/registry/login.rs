//! Credentials from Docker's config.json. No error here repeats a value from it.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use serde::Deserialize;

use crate::{config::canonical_registry, host::tool, image::source::open_regular, input::text::quoted};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The name under which Docker keeps the Hub's credentials.
const HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub enum Login {
    Password(String, String),
    /// To be exchanged at the token service.
    Refresh(String),
    /// To be sent as it is.
    Token(String),
}

/// It has no `Debug`, so it cannot be logged.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DockerConfig {
    auths: Option<BTreeMap<String, Entry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

/// Where Docker would look, unless another file is configured.
pub fn file(configured: Option<&Path>) -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    // systemd gives a system service no HOME.
    let home = || variable("HOME").unwrap_or_else(|| "/root".into()).join(".docker");
    configured
        .map_or_else(|| variable("DOCKER_CONFIG").unwrap_or_else(home).join("config.json"), Path::to_owned)
}

/// Reads the file anew, so that a login takes effect with no restart.
pub fn find(host: &str, configured: Option<&Path>) -> Result<Option<Login>> {
    let path = file(configured);
    if configured.is_none() && !path.exists() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    open_regular(&path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    let found = DockerConfig::parse(&bytes).and_then(|config| {
        let by_helper = config.helper(host).map(|helper| ask(helper, host)).transpose()?.flatten();
        by_helper.map_or_else(|| config.stored(host), |login| Ok(Some(login)))
    });
    found.with_context(|| path.display().to_string())
}

/// The value for `host` in a table whose keys may be URLs.
fn entry<'a, T>(table: &'a Option<BTreeMap<String, T>>, host: &str) -> Option<&'a T> {
    let (table, wanted) = (table.as_ref()?, canonical_registry(host));
    let is_it = |key: &str| {
        let bare = key.split_once("://").map_or(key, |(_, rest)| rest);
        canonical_registry(bare.split('/').next().unwrap_or(bare)) == wanted
    };
    table.get(host).or_else(|| table.iter().find(|(key, _)| is_it(key)).map(|(_, value)| value))
}

impl DockerConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_end() {
            [] => Ok(Self::default()),
            json => serde_json::from_slice(json).map_err(|error| {
                anyhow!(
                    "it is not a Docker config.json: see line {}, column {}",
                    error.line(),
                    error.column()
                )
            }),
        }
    }

    fn helper(&self, host: &str) -> Option<&str> {
        entry(&self.cred_helpers, host)
            .or(self.creds_store.as_ref())
            .map(String::as_str)
            .filter(|name| !name.is_empty())
    }

    /// What the document itself holds. No helper that it names is run.
    pub(super) fn stored(&self, host: &str) -> Result<Option<Login>> {
        let Some(entry) = entry(&self.auths, host) else { return Ok(None) };
        let given = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        let decode = |auth: String| {
            let pair = String::from_utf8(STANDARD_PAD_INDIFFERENT.decode(auth.trim()).ok()?).ok()?;
            // `echo user:password | base64` leaves a newline in it.
            let (user, password) = pair.trim_end_matches(['\r', '\n']).split_once(':')?;
            Some((user.to_owned(), password.to_owned()))
        };
        let encoded = given(&entry.auth).map(|auth| {
            decode(auth).with_context(|| format!("the auth of {host} is not USER:PASSWORD in base64"))
        });
        let password = encoded.transpose()?.or(given(&entry.username).zip(given(&entry.password)));
        Ok(given(&entry.registrytoken)
            .map(Login::Token)
            .or(given(&entry.identitytoken).map(Login::Refresh))
            .or(password.map(|(user, password)| Login::Password(user, password))))
    }
}

/// A helper gets the agent's environment, where a cloud's helper looks for its own settings.
fn ask(helper: &str, host: &str) -> Result<Option<Login>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }

    ensure!(!helper.contains('/'), "{} is not the name of a credential helper", quoted(helper));
    let name = format!("docker-credential-{helper}");
    let program = tool::find(name.as_ref()).with_context(|| format!("{} is not installed", quoted(&name)))?;
    let server = if host == super::DOCKER_HUB { HUB_KEY } else { host };
    let (status, output) = tool::capture(Command::new(program).arg("get"), server, tool::QUICK)?;
    if !status.success() {
        ensure!(output.contains("credentials not found"), "{name} failed ({status})");
        return Ok(None);
    }
    // Its warnings are mixed in with the answer.
    let mut answers = output.match_indices('{').filter_map(|(at, _)| {
        serde_json::Deserializer::from_str(&output[at..]).into_iter::<Answer>().next()?.ok()
    });
    Ok(match answers.next().with_context(|| format!("{name} gave no credentials"))? {
        Answer { secret, .. } if secret.is_empty() => None,
        Answer { username, secret } if username == "<token>" => Some(Login::Refresh(secret)),
        Answer { username, secret } => Some(Login::Password(username, secret)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(json: &str, host: &str) -> Result<Option<Login>, String> {
        DockerConfig::parse(json.as_bytes()).and_then(|config| config.stored(host)).map_err(|e| e.to_string())
    }

    #[test]
    fn credentials_go_to_their_own_host_only() {
        let json = r#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "dTpwOnEK"},
            "example.com:5000": {"username": "a", "password": "b"},
            "https://Azure.example.com": {"auth": "MDA6", "identitytoken": "t"},
            "empty.example.com": {}}}"#;
        let password = |user: &str, password: &str| Ok(Some(Login::Password(user.into(), password.into())));
        assert_eq!(stored(json, "docker.io"), password("u", "p:q"));
        assert_eq!(stored(json, "example.com:5000"), password("a", "b"));
        assert_eq!(stored(json, "azure.example.com"), Ok(Some(Login::Refresh("t".into()))));
        for other in ["example.com", "example.com:500", "empty.example.com", "docker.io.example.com"] {
            assert_eq!(stored(json, other), Ok(None), "{other}");
        }
    }

    #[test]
    fn an_error_repeats_no_value() {
        for json in [r#"{"auths": {"h": "hunter2"}}"#, r#"{"auths": {"h": {"auth": "hunter2!"}}}"#] {
            assert!(!stored(json, "h").unwrap_err().contains("hunter2"));
        }
    }
}
