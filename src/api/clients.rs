//! What is on file about each client's certificate, in `api.tls_dir`. `holdfast context` writes it, and the agent reads it
//! for each connection, so a change needs no restart.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use base::{Lane, files};
use cluster::control_plane::spiffe::Holder;
use model::confinement::Confinement;
use serde::{Deserialize, Serialize};

use super::issuing::CONFINED;

/// A client's id is the start of the digest of its key.
pub const ID_DIGITS: usize = 12;
/// How long a connection may outlast a change of its client's file.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

static LOOKS: Lane = Lane::new(2);

#[derive(Serialize, Deserialize)]
pub struct Client {
    pub key_digest: String,
    pub expires_unix_seconds: u64,
    /// Where `context` put its files.
    pub dir: Option<String>,
    pub confinement: Option<Confinement>,
    pub is_revoked: bool,
}

impl Client {
    /// With every right.
    pub fn of(holder: &Holder) -> Self {
        let expires_unix_seconds = holder.expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self {
            key_digest: holder.key_digest.clone(),
            expires_unix_seconds,
            dir: None,
            confinement: None,
            is_revoked: false,
        }
    }
}

/// What the holder of a valid certificate gets.
#[derive(PartialEq)]
pub enum Rights {
    All,
    Confined(Confinement),
    None(&'static str),
}

fn rights(holder: &Holder, on_file: Option<Client>) -> Rights {
    match on_file {
        Some(Client { is_revoked: true, .. }) => Rights::None("this client's certificate has been revoked"),
        Some(Client { confinement: Some(confinement), .. }) => Rights::Confined(confinement),
        _ if holder.name.as_deref() == Some(CONFINED) => Rights::None(
            "this client's certificate is confined, and its terms are not in this node's api.tls_dir",
        ),
        _ => Rights::All,
    }
}

#[derive(Clone)]
pub struct Clients(PathBuf);

impl Clients {
    pub fn within(tls_dir: &Path) -> Self {
        Self(tls_dir.join("clients"))
    }

    fn file(&self, key_digest: &str) -> PathBuf {
        self.0.join(format!("{key_digest}.json"))
    }

    /// A certificate may have no file: it is older than these files, or from an authority of the operator's.
    pub fn get(&self, key_digest: &str) -> Result<Option<Client>> {
        let file = self.file(key_digest);
        if file.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(None);
        }
        let client = serde_json::from_str(&files::read_text(&file)?);
        client.map(Some).with_context(|| format!("{} is damaged", file.display()))
    }

    pub fn put(&self, client: &Client) -> Result<()> {
        files::make_dir(&self.0)?;
        files::replace_durably(&self.file(&client.key_digest), serde_json::to_string_pretty(client)? + "\n")
    }

    /// One for each file.
    pub fn all(&self) -> Result<Vec<Result<Client>>> {
        let entries = match self.0.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {}", self.0.display()))?,
        };
        let names = entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        let digests = names.iter().filter_map(|name| name.to_str()?.strip_suffix(".json"));
        Ok(digests.filter_map(|digest| self.get(digest).transpose()).collect())
    }

    async fn look_up(&self, holder: &Holder) -> Result<Rights> {
        let (clients, digest) = (self.clone(), holder.key_digest.clone());
        LOOKS.run(move || clients.get(&digest)).await.map(|on_file| rights(holder, on_file))
    }

    pub async fn rights_of(&self, holder: &Holder) -> Rights {
        self.look_up(holder).await.unwrap_or_else(|error| {
            tracing::warn!("refusing a client: {error:#}");
            Rights::None("the node cannot read this client's terms; its log says why")
        })
    }

    /// The agent's own want of descriptors is no change.
    pub async fn until_changed(&self, holder: &Holder, rights: &Rights) {
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            match self.look_up(holder).await {
                Ok(now) if now == *rights => {}
                Err(error) if host::shortage::may_explain(&error) => {}
                _ => {
                    let id = &holder.key_digest;
                    return tracing::info!(
                        "closing a connection of the client {id:.ID_DIGITS$}, whose rights have changed"
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_opens_whole() {
        let stored = include_str!("../../tests/golden/client.json");
        let client: Client = serde_json::from_str(stored).unwrap();
        let again = serde_json::to_value(&client).unwrap();
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(stored).unwrap());
        assert_eq!(
            client.confinement.unwrap().widest_policy.unwrap().to_string(),
            "api.example.com, db.example.com:5432"
        );
    }
}
