//! The stored secrets: one file each, whose values are encrypted under a key that is kept elsewhere. All of this blocks.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, anyhow};
use base::{files, lock, random, text::quoted};
use host::clock;
use image::DockerConfig;
use model::{
    confinement,
    owner::{self, Owner},
    secret::{self, DOCKER_CONFIG_KEY, Secret},
};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

/// The contract's limit, on the values as JSON.
const MAX_BYTES: usize = 64 << 10;
/// A list reads every one.
const MAX_SECRETS: usize = 1024;

pub type Values = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unknown(String),
    #[error("this {0} has {1} secrets, which is the limit; delete some")]
    Full(&'static str, usize),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

type Result<T> = std::result::Result<T, SecretError>;

#[derive(Serialize, Deserialize)]
struct Sealed {
    #[serde(flatten)]
    secret: Secret,
    nonce: [u8; 12],
    /// The values as JSON, under AES-256-GCM, in hexadecimal.
    values: String,
}

pub struct Secrets {
    dir: PathBuf,
    key_file: PathBuf,
    creating: Mutex<()>,
}

/// So that one secret's values cannot be passed off as another's.
fn bound_to(secret: &Secret) -> Aad<String> {
    Aad::from(format!("{}/{}", owner::full_name(&secret.id, secret.owner.as_ref()), secret.namespace))
}

fn unknown(id: &str) -> SecretError {
    SecretError::Unknown(format!("there is no secret {}", quoted(id)))
}

fn check(values: &Values, is_docker_config: bool) -> std::result::Result<(), String> {
    if values.is_empty() || !values.keys().all(|key| secret::is_word(key)) {
        return Err("a secret needs at least one key, and a key is 1 to 253 letters, digits and - _ .".into());
    }
    match values.get(DOCKER_CONFIG_KEY).filter(|_| values.len() == 1) {
        _ if !is_docker_config => Ok(()),
        Some(json) => DockerConfig::parse(json.as_bytes())
            .map(drop)
            .map_err(|error| format!("{DOCKER_CONFIG_KEY}: {error}")),
        None => Err(format!("a registry login has the one key {DOCKER_CONFIG_KEY}")),
    }
}

impl Secrets {
    pub fn new(dir: PathBuf, key_file: PathBuf) -> Self {
        Self { dir, key_file, creating: Mutex::default() }
    }

    fn key(&self) -> anyhow::Result<LessSafeKey> {
        let text = files::read_text(&self.key_file).context("secrets.key_file")?;
        let key = hex::decode(text.trim()).ok().and_then(|bytes| UnboundKey::new(&AES_256_GCM, &bytes).ok());
        let wrong =
            || format!("secrets.key_file, {}, must hold 64 hexadecimal digits", self.key_file.display());
        key.map(LessSafeKey::new).with_context(wrong)
    }

    /// A key that has gone is not replaced while secrets need it, since it may yet be put back.
    fn make_key(&self, is_needed: bool) -> anyhow::Result<()> {
        let (home, state_dir) =
            (self.key_file.parent().unwrap_or(Path::new("/")), self.dir.parent().unwrap_or(&self.dir));
        files::make_dir(home)?;
        let place = self.key_file.canonicalize().or_else(|_| home.canonicalize())?;
        anyhow::ensure!(
            !place.starts_with(state_dir),
            "secrets.key_file must be outside state_dir, which holds what it protects"
        );
        if self.key_file.exists() {
            return Ok(());
        }
        anyhow::ensure!(
            !is_needed,
            "secrets.key_file, {}, is gone; put it back, or delete the secrets that it protected",
            self.key_file.display()
        );
        files::replace_durably(&self.key_file, hex::encode(random::bytes::<32>()) + "\n")
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        let path = self.dir.join(format!("{id}.json"));
        let is_there = secret::is_word(id)
            && !path
                .metadata()
                .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename));
        is_there.then_some(path).ok_or_else(|| unknown(id))
    }

    /// Another's is as unknown as one that is not there, and so is one whose owner cannot be read.
    fn read(&self, viewer: Option<&Owner>, id: &str) -> Result<Sealed> {
        let sealed = serde_json::from_str(&files::read(&self.path(id)?)?)
            .ok()
            .filter(|sealed: &Sealed| sealed.secret.id == id);
        if !owner::sees(viewer, sealed.as_ref().and_then(|sealed| sealed.secret.owner.as_ref())) {
            return Err(unknown(id));
        }
        Ok(sealed.with_context(|| {
            format!("the file of the secret {id} is damaged; delete the secret, and make it again")
        })?)
    }

    fn ids(&self) -> Vec<String> {
        let name = |path: &PathBuf| Some(path.file_name()?.to_str()?.strip_suffix(".json")?.to_owned());
        files::children(&self.dir).iter().filter_map(name).collect()
    }

    pub fn create(
        &self,
        owner: Option<&Owner>,
        namespace: &str,
        is_docker_config: bool,
        values: &Values,
        labels: BTreeMap<String, String>,
    ) -> Result<Secret> {
        let mut bytes = serde_json::to_vec(values).map_err(anyhow::Error::from)?;
        if bytes.len() > MAX_BYTES {
            return Err(SecretError::Invalid(
                "a secret's keys and values are over the limit of 64 KiB".into(),
            ));
        }
        check(values, is_docker_config).map_err(SecretError::Invalid)?;
        let _turn = lock(&self.creating);
        let count = self.ids().len();
        if count >= MAX_SECRETS {
            return Err(SecretError::Full("node", MAX_SECRETS));
        }
        if owner.is_some() && self.all(owner).len() >= confinement::MAX_SECRETS {
            return Err(SecretError::Full("client", confinement::MAX_SECRETS));
        }
        self.make_key(count > 0)?;
        let secret = Secret {
            id: format!("sec-{}", uuid::Builder::from_random_bytes(random::bytes()).into_uuid()),
            namespace: secret::namespace(namespace).into(),
            is_docker_config,
            keys: values.keys().cloned().collect(),
            labels,
            created_ms: clock::unix_millis(),
            owner: owner.cloned(),
        };
        let nonce = random::bytes();
        let sealed = self.key()?.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            bound_to(&secret),
            &mut bytes,
        );
        sealed.map_err(|_| anyhow!("it could not be encrypted"))?;
        let sealed = Sealed { secret, nonce, values: hex::encode(bytes) };
        files::make_dir(&self.dir)?;
        let json = serde_json::to_vec(&sealed).map_err(anyhow::Error::from)?;
        files::replace_durably(&self.dir.join(format!("{}.json", sealed.secret.id)), json)?;
        Ok(sealed.secret)
    }

    pub fn get(&self, viewer: Option<&Owner>, id: &str) -> Result<Secret> {
        self.read(viewer, id).map(|sealed| sealed.secret)
    }

    /// One whose file is damaged has only its id, by which the operator can delete it.
    fn describe(&self, viewer: Option<&Owner>, id: &str) -> Result<Secret> {
        match self.get(viewer, id) {
            Err(SecretError::Failed(_)) if viewer.is_none() => {
                Ok(Secret { id: id.into(), ..Secret::default() })
            }
            found => found,
        }
    }

    pub fn all(&self, viewer: Option<&Owner>) -> Vec<Secret> {
        self.ids().iter().filter_map(|id| self.describe(viewer, id).ok()).collect()
    }

    pub fn delete(&self, viewer: Option<&Owner>, id: &str) -> Result<Secret> {
        let (path, secret) = (self.path(id)?, self.describe(viewer, id)?);
        files::remove(&path).and_then(|()| files::sync_dir(&self.dir))?;
        Ok(secret)
    }

    /// For a sandbox or a pull in `namespace`. No call returns them.
    pub fn open(&self, viewer: Option<&Owner>, id: &str, namespace: &str) -> Result<(Secret, Values)> {
        let Sealed { secret, nonce, values } = self.read(viewer, id)?;
        let namespace = secret::namespace(namespace);
        if secret.namespace != namespace {
            return Err(SecretError::Unknown(format!(
                "there is no secret {id} in the namespace {}",
                quoted(namespace)
            )));
        }
        let mut bytes = hex::decode(values).unwrap_or_default();
        let opened =
            self.key()?.open_in_place(Nonce::assume_unique_for_key(nonce), bound_to(&secret), &mut bytes);
        let values = opened.ok().and_then(|json| serde_json::from_slice(json).ok());
        let wrong = || {
            format!(
                "the secret {id} is damaged, or was stored under another key than that in secrets.key_file"
            )
        };
        Ok((secret, values.with_context(wrong)?))
    }

    pub fn value(&self, viewer: Option<&Owner>, id: &str, key: &str, namespace: &str) -> Result<String> {
        let value = self.open(viewer, id, namespace)?.1.remove(key);
        value.ok_or_else(|| SecretError::Unknown(format!("the secret {id} has no key {}", quoted(key))))
    }

    pub fn login(&self, viewer: Option<&Owner>, id: &str, namespace: &str) -> Result<DockerConfig> {
        let (secret, values) = self.open(viewer, id, namespace)?;
        let json = values.get(DOCKER_CONFIG_KEY).filter(|_| secret.is_docker_config);
        let json =
            json.ok_or_else(|| SecretError::Invalid(format!("the secret {id} is not a registry login")))?;
        Ok(DockerConfig::parse(json.as_bytes())?)
    }
}
