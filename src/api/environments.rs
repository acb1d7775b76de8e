//! `EnvironmentControl`.

use std::{path::Path, sync::Arc};

use base::{
    Lane, random,
    text::{clip, printable, quoted, suggest},
};
use host::clock;
use image::{DockerConfig, Hold, Requester};
use model::{
    config::{TEMPLATE_PREFIX, Template},
    dialect::Dialect,
    image::{Image, Reference},
    owner,
    sandbox::Environment,
    snapshot,
};
use tonic::{Request, Status};
use wire::pb::{environment as pb, environment::environment_control_server::EnvironmentControl};

use super::{
    Api, CALLS, Reply, check_labels,
    dialects::{Speaker, reply},
    errors::{failed, internal},
    pages,
};

/// Each takes a thread, even while it only waits for another import of the same image.
static IMPORTS: Lane = Lane::new(64);

impl Api {
    pub(super) fn template(&self, name: &str) -> Result<&Template, Status> {
        let templates = &self.node.config.templates;
        templates.get(name).ok_or_else(|| {
            let known: Vec<_> = templates.keys().map(String::as_str).collect();
            let advice = if known.is_empty() {
                "this node's configuration has no [templates.NAME]".into()
            } else {
                suggest(name, &known)
            };
            Status::not_found(format!("there is no template {}; {advice}", quoted(name)))
        })
    }

    /// If the client goes away the import is called off, unless it is to `outlive` the call. The
    /// SDK gives a call 30 s, and a large image must be there when it tries again.
    pub(super) async fn import(
        &self,
        text: &str,
        outlive: bool,
        credentials: Option<Arc<DockerConfig>>,
    ) -> Result<(Image, Hold), Status> {
        let about = format!("image {}", printable(&clip(text, 300)));
        if self.is_remote() && Reference::names_a_path(text) {
            return Err(Status::permission_denied(format!(
                "{about}: the node's own files can be named on root's local socket only; use a registry or a template"
            )));
        }
        let template =
            text.trim().strip_prefix(TEMPLATE_PREFIX).map(|name| self.template(name)).transpose()?;
        let (given, text) = (text, template.map_or(text, |template| &template.image));
        let named = text.to_owned();
        let reference = CALLS
            .run(move || Reference::parse(&named, Path::exists))
            .await
            .map_err(|cause| Status::invalid_argument(format!("{about}: {cause}")))?;
        // A template's snapshot is the operator's, who shares it in that way.
        let reference = match reference {
            Reference::Snapshot(name) if template.is_none() => match self.snapshot_id(name).await {
                Ok(id) => Reference::Snapshot(id),
                Err(unknown) => {
                    return Err(Status::new(unknown.code(), format!("{about}: {}", unknown.message())));
                }
            },
            other => other,
        };
        self.warmed_up().await?;
        let requester = Requester { credentials, is_confined: self.owner().is_some() };
        let format = self.node.image_format();

        let (node, text, progress) =
            (self.node.clone(), text.to_owned(), self.node.machine.images.begin(text));
        let _call_off = (!outlive).then(|| progress.cancelled.clone().drop_guard());
        let importing =
            IMPORTS.run(move || node.images.import(&text, &reference, format, &progress, &requester));
        let imported = self.stopping.run_until_cancelled(importing).await;
        match imported.ok_or_else(|| Status::unavailable("the agent is shutting down"))? {
            Err(error) => Err(self.with_a_prefix_in_mind(given, failed(error.context(about))).await),
            Ok(imported) => Ok(imported),
        }
    }

    /// For a `name` that was not found, and may be a snapshot's or a template's without its prefix.
    pub(super) async fn with_a_prefix_in_mind(&self, name: &str, status: Status) -> Status {
        let is_a_snapshot = self.snapshot_id(name.into()).await.is_ok();
        let prefix =
            is_a_snapshot.then_some(snapshot::PREFIX).or(self.template(name).ok().map(|_| TEMPLATE_PREFIX));
        match prefix {
            Some(prefix) => {
                Status::new(status.code(), format!("{}. Did you mean {prefix}{name}?", status.message()))
            }
            None => status,
        }
    }

    pub(super) async fn environment(&self, id: String) -> Result<Environment, Status> {
        let (store, missing) =
            (self.node.store.clone(), Status::not_found(format!("there is no environment {}", quoted(&id))));
        let found = CALLS.run(move || store.get::<Environment>(&id)).await.map_err(internal)?;
        found.filter(|one| owner::sees(self.owner(), one.owner.as_ref())).ok_or(missing)
    }
}

#[tonic::async_trait]
impl EnvironmentControl for Api {
    async fn create_environment(
        &self,
        request: Request<pb::CreateEnvironmentRequest>,
    ) -> Reply<pb::CreateEnvironmentResponse> {
        let dialect = Speaker::of(&request).dialect_for(Dialect::A);
        let has_deadline = request.metadata().contains_key("grpc-timeout");
        let pb::CreateEnvironmentRequest { spec, labels } = request.into_inner();
        let spec = spec.unwrap_or_default();
        let mut source = spec.image.unwrap_or_default();
        if !spec.template_version.is_empty() {
            return Err(Status::not_found(
                "this node's templates have no versions; leave template_version out",
            ));
        }
        if !spec.template_id.is_empty() {
            if !source.r#ref.is_empty() {
                return Err(Status::invalid_argument("name a template or an image, and not both"));
            }
            source.r#ref = format!("{TEMPLATE_PREFIX}{}", spec.template_id);
        }
        check_labels(&spec.namespace, &labels)?;
        self.check_room_for_an_environment().await?;
        let login = Some(source.registry_credential_id).filter(|id| !id.is_empty());
        let credentials = self.login(login.clone(), spec.namespace.clone()).await?;
        let (image, _hold) = self.import(&source.r#ref, has_deadline, credentials).await?;

        let environment = Environment {
            id: format!("env-{}", random::id()),
            namespace: spec.namespace,
            labels,
            login,
            template: source.r#ref.trim().strip_prefix(TEMPLATE_PREFIX).map(String::from),
            reference: source.r#ref,
            read_only: source.rootfs_readonly,
            image,
            created_ms: clock::unix_millis(),
            dialect,
            owner: self.owner().cloned(),
        };
        let (store, told) = (self.node.store.clone(), wire::run::environment(&environment));
        CALLS.run(move || store.put(&environment)).await.map_err(internal)?;
        Ok(reply(pb::CreateEnvironmentResponse { environment: Some(told) }, [dialect]))
    }

    async fn get_environment(
        &self,
        request: Request<pb::GetEnvironmentRequest>,
    ) -> Reply<pb::GetEnvironmentResponse> {
        let environment = self.environment(request.into_inner().environment_id).await?;
        let told = wire::run::environment(&environment);
        Ok(reply(pb::GetEnvironmentResponse { environment: Some(told) }, [environment.dialect]))
    }

    async fn list_environments(
        &self,
        request: Request<pb::ListEnvironmentsRequest>,
    ) -> Reply<pb::ListEnvironmentsResponse> {
        let (filter, store) = (request.into_inner().filter.unwrap_or_default(), self.node.store.clone());
        let mut all = CALLS.run(move || store.all::<Environment>()).await.map_err(internal)?;
        all.retain(|one| owner::sees(self.owner(), one.owner.as_ref()));
        all.retain(|one| pages::matches(&filter.namespace, &filter.labels, &one.namespace, &one.labels));
        let (environments, next_cursor) = pages::page(
            &mut all,
            &filter.cursor,
            filter.page_size,
            |one| (one.created_ms, &one.id),
            wire::run::environment,
        )?;
        Ok(reply(
            pb::ListEnvironmentsResponse { environments, next_cursor },
            all.iter().map(|one| one.dialect),
        ))
    }

    async fn delete_environment(
        &self,
        request: Request<pb::DeleteEnvironmentRequest>,
    ) -> Reply<pb::DeleteEnvironmentResponse> {
        let environment = self.environment(request.into_inner().environment_id).await?;
        let (store, told) = (self.node.store.clone(), wire::run::environment(&environment));
        let Environment { id, dialect, .. } = environment;
        CALLS.run(move || store.delete::<Environment>(&id)).await.map_err(internal)?;
        self.unclaimed.note_deleted(&told.id);
        Ok(reply(pb::DeleteEnvironmentResponse { environment: Some(told) }, [dialect]))
    }
}
