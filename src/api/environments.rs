//! `EnvironmentControl`.

use std::path::Path;

use tonic::{Request, Response, Status};

use super::{Api, Reply, check_labels, internal};
use crate::{
    capability::Platform,
    host::{blocking, clock, facts},
    image::{Format, Reference},
    input::text::{clip, printable, quoted},
    sandbox::Environment,
    wire::{
        self,
        pb::environment::{self as pb, environment_control_server::EnvironmentControl},
    },
};

impl Api {
    pub(super) async fn environment(&self, id: String) -> Result<Environment, Status> {
        let (store, missing) =
            (self.node.store.clone(), Status::not_found(format!("there is no environment {}", quoted(&id))));
        blocking(move || store.get(&id)).await.map_err(internal)?.ok_or(missing)
    }
}

#[tonic::async_trait]
impl EnvironmentControl for Api {
    async fn create_environment(
        &self,
        request: Request<pb::CreateEnvironmentRequest>,
    ) -> Reply<pb::CreateEnvironmentResponse> {
        let pb::CreateEnvironmentRequest { spec, labels } = request.into_inner();
        let spec = spec.unwrap_or_default();
        let source = spec.image.unwrap_or_default();
        if !spec.template_id.is_empty() || !source.registry_credential_id.is_empty() {
            return Err(Status::unimplemented(
                "this node has no templates or stored registry credentials; name a public or local image",
            ));
        }
        check_labels(&spec.namespace, &labels)?;
        let about = format!("image {}", printable(&clip(&source.r#ref, 300)));
        let reference = Reference::parse(&source.r#ref, Path::exists)
            .map_err(|cause| Status::invalid_argument(format!("{about}: {cause}")))?;

        self.warmed_up().await?;
        let format = if self.node.book.snapshot().has(Platform::ErofsLower) {
            Format::Erofs
        } else {
            Format::Directory
        };
        let (node, progress) = (self.node.clone(), self.node.sandboxes.machine.images.begin(&source.r#ref));
        let text = source.r#ref.clone();
        // If the client goes away, this future is dropped, and the import with it.
        let _call_off = progress.cancelled.clone().drop_guard();
        let importing = blocking(move || node.sandboxes.import(&text, &reference, format, &progress));
        let imported = self
            .stopping
            .run_until_cancelled(importing)
            .await
            .ok_or_else(|| Status::unavailable("the agent is shutting down"))?;
        let (image, _hold) = imported.map_err(|error| {
            Status::failed_precondition(format!("{about}: {}", printable(&format!("{error:#}"))))
        })?;

        let environment = Environment {
            id: format!("env-{}", facts::random_id()),
            namespace: spec.namespace,
            labels,
            reference: source.r#ref,
            read_only: source.rootfs_readonly,
            image,
            created_ms: clock::unix_millis(),
        };
        let (store, reply) = (self.node.store.clone(), wire::run::environment(&environment));
        blocking(move || store.put(&environment)).await.map_err(internal)?;
        Ok(Response::new(pb::CreateEnvironmentResponse { environment: Some(reply) }))
    }

    async fn get_environment(
        &self,
        request: Request<pb::GetEnvironmentRequest>,
    ) -> Reply<pb::GetEnvironmentResponse> {
        let environment = self.environment(request.into_inner().environment_id).await?;
        Ok(Response::new(pb::GetEnvironmentResponse {
            environment: Some(wire::run::environment(&environment)),
        }))
    }

    async fn delete_environment(
        &self,
        request: Request<pb::DeleteEnvironmentRequest>,
    ) -> Reply<pb::DeleteEnvironmentResponse> {
        let environment = self.environment(request.into_inner().environment_id).await?;
        let (store, reply) = (self.node.store.clone(), wire::run::environment(&environment));
        blocking(move || store.delete::<Environment>(&environment.id)).await.map_err(internal)?;
        Ok(Response::new(pb::DeleteEnvironmentResponse { environment: Some(reply) }))
    }
}
