//! `SecretControl`, and the stored secrets that a request names.

use std::sync::Arc;

use base::text::quoted;
use guest::protocol::{Bytes, SecretFile};
use image::DockerConfig;
use model::{
    owner::Owner,
    sandbox::{DEFAULT_SECRET_MODE, Handover},
    secret::Secret,
};
use node::secrets::{SecretError, Secrets};
use tonic::{Code, Request, Response, Status};
use wire::{
    labels::{Labels, OWNER},
    pb::{common::ExecutionConfig, secret as pb, secret::secret_control_server::SecretControl},
};

use super::{Api, CALLS, Reply, check_labels, errors::OrStatus, pages};

/// In one request. Each is read from the disk.
const MAX_REFERENCES: usize = 256;

fn kind(secret: &Secret) -> pb::SecretType {
    if secret.is_docker_config { pb::SecretType::DockerConfigJson } else { pb::SecretType::Opaque }
}

/// The contract has no field for an owner.
fn labels(secret: &Secret) -> Labels {
    let owner = secret.owner.iter().map(|owner| (OWNER.into(), owner.to_string()));
    secret.labels.clone().into_iter().chain(owner).collect()
}

fn on_the_wire(secret: &Secret) -> pb::Secret {
    pb::Secret {
        id: secret.id.clone(),
        namespace: secret.namespace.clone(),
        r#type: kind(secret).into(),
        data_keys: secret.keys.clone(),
        labels: labels(secret),
        created_at: Some(wire::timestamp(secret.created_ms)),
    }
}

impl Api {
    pub(super) async fn with_secrets<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Secrets, Option<&Owner>) -> Result<T, SecretError> + Send + 'static,
    ) -> Result<T, Status> {
        let (node, owner) = (self.node.clone(), self.owner().cloned());
        CALLS.run(move || work(&node.secrets, owner.as_ref())).await.or_status()
    }

    pub(super) async fn login(
        &self,
        id: Option<String>,
        namespace: String,
    ) -> Result<Option<Arc<DockerConfig>>, Status> {
        let Some(id) = id else { return Ok(None) };
        self.with_secrets(move |secrets, owner| secrets.login(owner, &id, &namespace))
            .await
            .map(|login| Some(login.into()))
    }

    /// `None` if it is missing and may be.
    async fn secret_value(
        &self,
        id: &str,
        key: &str,
        namespace: &str,
        is_optional: bool,
    ) -> Result<Option<String>, Status> {
        if id.is_empty() || key.is_empty() {
            return Err(Status::invalid_argument("a secret variable or file needs a secret_id and a key"));
        }
        let [id, key, namespace] = [id, key, namespace].map(String::from);
        match self.with_secrets(move |secrets, owner| secrets.value(owner, &id, &key, &namespace)).await {
            Err(missing) if is_optional && missing.code() == Code::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// Adds the variables and the files that `config` names by id.
    pub(super) async fn hand_over_secrets(
        &self,
        config: &ExecutionConfig,
        namespace: &str,
        paths: &mut Vec<String>,
        handover: &mut Handover,
    ) -> Result<(), Status> {
        let invalid = |why: String| Err(Status::invalid_argument(why));
        if config.secret_env.len() + config.secret_files.len() > MAX_REFERENCES {
            return invalid(format!(
                "a request may name at most {MAX_REFERENCES} secret variables and files"
            ));
        }
        for variable in &config.secret_env {
            let value =
                self.secret_value(&variable.secret_id, &variable.key, namespace, variable.optional).await?;
            if value.and_then(|value| handover.secret_env.insert(variable.name.clone(), value)).is_some() {
                return invalid(format!("the secret variable {} is given twice", quoted(&variable.name)));
            }
        }
        for file in &config.secret_files {
            if file.mode & !0o555 != 0 {
                return invalid(format!(
                    "the mode of the secret file {} must be within 0555",
                    quoted(&file.path)
                ));
            }
            let mode = if file.mode == 0 { DEFAULT_SECRET_MODE } else { file.mode };
            if let Some(value) =
                self.secret_value(&file.secret_id, &file.key, namespace, file.optional).await?
            {
                paths.push(file.path.clone());
                handover.secret_files.push(SecretFile { mode, content: Bytes(value.into()) });
            }
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl SecretControl for Api {
    async fn create_secret(
        &self,
        request: Request<pb::CreateSecretRequest>,
    ) -> Reply<pb::CreateSecretResponse> {
        let is_docker_config = match request.get_ref().r#type() {
            pb::SecretType::Unspecified => {
                return Err(Status::invalid_argument("a secret's type must be OPAQUE or DOCKER_CONFIG_JSON"));
            }
            kind => kind == pb::SecretType::DockerConfigJson,
        };
        let pb::CreateSecretRequest { namespace, string_data, labels, .. } = request.into_inner();
        check_labels(&namespace, &labels)?;
        let secret = self
            .with_secrets(move |secrets, owner| {
                secrets.create(owner, &namespace, is_docker_config, &string_data, labels)
            })
            .await?;
        Ok(Response::new(pb::CreateSecretResponse { secret: Some(on_the_wire(&secret)) }))
    }

    async fn get_secret(&self, request: Request<pb::GetSecretRequest>) -> Reply<pb::GetSecretResponse> {
        let secret =
            self.with_secrets(move |secrets, owner| secrets.get(owner, &request.get_ref().secret_id)).await?;
        Ok(Response::new(pb::GetSecretResponse { secret: Some(on_the_wire(&secret)) }))
    }

    async fn list_secrets(&self, request: Request<pb::ListSecretsRequest>) -> Reply<pb::ListSecretsResponse> {
        let (filter, mut all) = (
            request.into_inner().filter.unwrap_or_default(),
            self.with_secrets(|secrets, owner| Ok(secrets.all(owner))).await?,
        );
        all.retain(|one| {
            pages::matches(&filter.namespace, &filter.labels, &one.namespace, &labels(one))
                && [pb::SecretType::Unspecified, kind(one)].contains(&filter.r#type())
        });
        let (secrets, next_cursor) = pages::page(
            &mut all,
            &filter.cursor,
            filter.page_size,
            |one| (one.created_ms, &one.id),
            on_the_wire,
        )?;
        Ok(Response::new(pb::ListSecretsResponse { secrets, next_cursor }))
    }

    async fn delete_secret(
        &self,
        request: Request<pb::DeleteSecretRequest>,
    ) -> Reply<pb::DeleteSecretResponse> {
        let secret = self
            .with_secrets(move |secrets, owner| secrets.delete(owner, &request.get_ref().secret_id))
            .await?;
        Ok(Response::new(pb::DeleteSecretResponse { secret: Some(on_the_wire(&secret)) }))
    }
}
