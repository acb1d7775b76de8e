//! What a confined client's calls are held to. Each finds its objects through [`Api::owner`].

use model::{
    confinement::Confinement,
    owner::Owner,
    policy::Policy,
    sandbox::{Environment, Request, Spec},
};
use node::image_cache::MAX_ENVIRONMENTS;
use tonic::Status;

use super::{
    Api, CALLS,
    errors::{failed, internal},
};

impl Api {
    /// Whose objects the caller sees, and whose its new ones are. `None` sees all.
    pub(super) fn owner(&self) -> Option<&Owner> {
        self.confinement.as_ref().map(|confinement| &confinement.owner)
    }

    /// For a call that tells of other clients' work, or changes the node.
    pub(super) fn for_the_operator(&self) -> Result<(), Status> {
        let refusal =
            "this is about the whole node, and a confined client may use only what it has made itself";
        self.owner().map_or(Ok(()), |_| Err(Status::permission_denied(refusal)))
    }

    /// Before anything else is filled in.
    pub(super) fn confine(&self, request: &mut Request, has_policy: bool) -> Result<(), Status> {
        let Some(confinement) = &self.confinement else { return Ok(()) };
        if let Some(widest) = confinement.widest_policy.as_ref().filter(|_| !has_policy) {
            request.policy = widest.clone();
        }
        Confinement::check_reach(request).map_err(Status::permission_denied)
    }

    /// Once a template and a checkpoint have had their say.
    pub(super) fn bound(&self, request: &mut Request) -> Result<(), Status> {
        self.confinement.iter().for_each(|confinement| confinement.quota.limit(request));
        self.check_policy(&request.policy)
    }

    pub(super) fn check_policy(&self, policy: &Policy) -> Result<(), Status> {
        self.confinement
            .iter()
            .try_for_each(|one| one.check_policy(policy))
            .map_err(Status::permission_denied)
    }

    pub(super) async fn check_room_for_an_environment(&self) -> Result<(), Status> {
        let (store, confinement) = (self.node.store.clone(), self.confinement.clone());
        let full = move || {
            if let Some(Confinement { owner, quota, .. }) = confinement.as_deref() {
                let own =
                    store.all::<Environment>()?.into_iter().filter(|one| one.owner.as_ref() == Some(owner));
                if own.count() >= quota.environments() {
                    return Ok(Some(format!("this client has {}", quota.environments())));
                }
            }
            Ok((store.count::<Environment>()? >= MAX_ENVIRONMENTS)
                .then(|| format!("this node has {MAX_ENVIRONMENTS}")))
        };
        CALLS.run(full).await.map_err(internal)?.map_or(Ok(()), |who: String| {
            Err(Status::resource_exhausted(format!("{who} environments, which is the limit; delete some")))
        })
    }

    /// A run's root becomes a snapshot when its client may be gone, so the room for all of it is asked for now.
    pub(super) async fn check_room_for_results(&self, spec: &Spec) -> Result<(), Status> {
        let Some(confinement) = self.confinement.clone().filter(|_| spec.request.wants_snapshot) else {
            return Ok(());
        };
        self.check_room_for_an_environment().await?;
        let Some(most) = confinement.quota.snapshot_bytes else { return Ok(()) };
        let (machine, bytes) = (self.node.machine.clone(), spec.storage_limit.unwrap_or(0));
        let check = move || machine.images.snapshots.check_owners_quota(&confinement.owner, bytes, most);
        CALLS
            .run(check)
            .await
            .map_err(|error| failed(anyhow::Error::from(error).context("its root's snapshot")))
    }
}
