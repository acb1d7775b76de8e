//! From a request for a sandbox to the order that admission judges.

use std::{path::Path, sync::Arc};

use base::text::quoted;
use image::{DockerConfig, Hold};
use model::{
    sandbox::{
        self, Amounts, Environment, Spec,
        mounts::{Mount, Source},
    },
    snapshot::Checkpoint,
};
use node::Order;
use runtime::host_dirs::allowed_host_dir;
use tonic::Status;
use wire::{
    execution::{self, Labels},
    pb::common::ExecutionConfig,
    policy,
};

use super::{Api, CALLS, errors::failed};

impl Api {
    pub(super) async fn spec(
        &self,
        config: Option<ExecutionConfig>,
        labels: &Labels,
        read_only: bool,
        secret_paths: Vec<String>,
    ) -> Result<Spec, Status> {
        let has_policy = policy::is_given(config.as_ref().and_then(|config| config.network.as_ref()), labels);
        let mut request = self.request(config, labels, read_only).await?;
        self.confine(&mut request, has_policy)?;
        self.bound(&mut request)?;
        Spec::new(sandbox::Request { secret_paths, ..request }, &self.node.config.sandbox)
            .map_err(Status::invalid_argument)
    }

    pub(super) async fn request(
        &self,
        config: Option<ExecutionConfig>,
        labels: &Labels,
        read_only: bool,
    ) -> Result<sandbox::Request, Status> {
        let (config, node) = (config.unwrap_or_default(), &self.node.config);
        if let Some(placement) =
            config.placement.as_ref().filter(|placement| !placement.node_selector.is_empty())
        {
            let node = self.node.clone();
            let own = CALLS.run(move || node.labels()).await;
            if let Some((name, value)) =
                placement.node_selector.iter().find(|(name, value)| own.get(*name) != Some(value))
            {
                let label = quoted(&format!("{name}={value}"));
                return Err(Status::failed_precondition(format!(
                    "this node does not have the label {label}"
                )));
            }
        }
        let request = execution::decode(config, labels, read_only).map_err(Status::invalid_argument)?;
        if request.host_network && !node.sandbox.allow_host_network {
            return Err(Status::permission_denied(
                "host networking is off on this node; sandbox.allow_host_network turns it on",
            ));
        }
        Ok(request)
    }

    /// With what its template or its checkpoint supplies, and holds on what it mounts.
    pub(super) async fn order(
        &self,
        mut environment: Environment,
        mut request: sandbox::Request,
        has_policy: bool,
    ) -> Result<(Order, Vec<Hold>), Status> {
        let config = &self.node.config;
        environment.owner = self.owner().cloned();
        self.confine(&mut request, has_policy)?;
        if let Some(template) = environment.template.as_ref().map(|name| self.template(name)).transpose()? {
            let storage_bytes = template.ephemeral_storage.filter(|_| !request.read_only);
            request.limits = request.limits.or(Amounts { storage_bytes, ..template.into() });
        }
        let mut checkpoint = self.checkpoint_of(&environment).await?;
        if checkpoint.is_none() && request.restore == Some(true) {
            return Err(Status::failed_precondition(format!(
                "{} has no memory to go on from; `holdfast checkpoint` saves that, and `holdfast run` starts from files alone",
                quoted(&environment.reference)
            )));
        }
        // Giving a command must not be enough to open the network.
        let afresh = checkpoint.take_if(|_| !request.restore.unwrap_or(request.argv.is_empty()));
        if let Some(source) = afresh.filter(|_| !has_policy) {
            request.policy = source.request.policy;
        }
        let mut defaults = config.sandbox.clone();
        if let Some(checkpoint) = &checkpoint {
            request = checkpoint.request_for(request, has_policy).map_err(Status::invalid_argument)?;
            defaults.default_pids_limit = checkpoint.pids_limit;
        }
        self.bound(&mut request)?;
        let mut order =
            Order::for_user(Spec::new(request, &defaults).map_err(Status::invalid_argument)?, environment);
        order.quota = self.confinement.as_ref().map(|confinement| confinement.quota);
        self.check_room_for_results(&order.spec).await?;
        let Some(checkpoint) = checkpoint else {
            let environment = order.environment().filter(|_| !order.spec.request.mounts.is_empty());
            let login = environment.map(|one| (one.login.clone(), one.namespace.clone())).unwrap_or_default();
            let login = self.login(login.0, login.1).await?;
            return self.fetch_mounts(&mut order, false, login).await.map(|holds| (order, holds));
        };
        // Its processes have files open in the very images that it had, whatever their tags mean by now.
        for Mount { target, source } in checkpoint.mounts {
            let source = if let Source::Host(dir) = &source { self.host_dir(dir).await? } else { source };
            order.mounts.push(Mount { target, source });
        }
        Ok((order, Vec::new()))
    }

    async fn checkpoint_of(&self, environment: &Environment) -> Result<Option<Checkpoint>, Status> {
        let Some(id) = environment.image.layers.first().cloned() else { return Ok(None) };
        let machine = self.node.machine.clone();
        CALLS
            .run(move || Ok(machine.images.snapshots.find(&id)?.snapshot()?.checkpoint.clone()))
            .await
            .map_err(failed)
    }

    async fn host_dir(&self, dir: &Path) -> Result<Source, Status> {
        let (dir, config) = (dir.to_owned(), self.node.config.clone());
        CALLS
            .run(move || allowed_host_dir(&dir, &config))
            .await
            .map(Source::Host)
            .map_err(Status::permission_denied)
    }

    /// Finds what the order mounts. The rest is as for [`Self::import`].
    pub(super) async fn fetch_mounts(
        &self,
        order: &mut Order,
        outlive: bool,
        credentials: Option<Arc<DockerConfig>>,
    ) -> Result<Vec<Hold>, Status> {
        self.warmed_up().await?;
        let mut holds = Vec::new();
        for wanted in &order.spec.request.mounts {
            let source = match wanted.host_dir() {
                Some(dir) => self.host_dir(dir).await?,
                None => {
                    let (image, hold) = self.import(&wanted.image, outlive, credentials.clone()).await?;
                    holds.push(hold);
                    Source::Image(image)
                }
            };
            order.mounts.push(Mount { target: wanted.target.clone(), source });
        }
        Ok(holds)
    }
}
