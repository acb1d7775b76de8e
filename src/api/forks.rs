//! Starting copies of a sandbox or a checkpoint: all of them, or none.

use std::time::Duration;

use base::random;
use futures_util::future::{join_all, try_join_all};
use host::clock;
use model::{
    config::TEMPLATE_PREFIX,
    policy::HeaderValues,
    sandbox::{EndReason, Ending, Environment, Request},
    snapshot::PREFIX,
};
use node::{Placed, snapshots};
use tonic::Status;
use wire::{
    labels::{self, Labels},
    pb::agent::ForkSandboxRequest,
    policy,
};

use super::{
    Api, CALLS, check_labels,
    errors::{OrStatus, failed},
};

impl Api {
    pub(super) async fn fork(&self, request: ForkSandboxRequest) -> Result<Vec<String>, Status> {
        let ForkSandboxRequest { id, count, config, labels: given, allow_secrets, header_values } = request;
        let (count, most) = (count.max(1) as usize, self.node.config.capacity.max_sandboxes);
        let config = config.unwrap_or_default();
        let has_policy = policy::is_given(config.network.as_ref(), &given);
        let names_a_secret = !(config.secret_env.is_empty() && config.secret_files.is_empty());
        let wanted = Request { restore: Some(true), ..self.request(Some(config), &given, false).await? };
        if names_a_secret || !wanted.published.is_empty() {
            return Err(Status::invalid_argument(
                "a copy can be given no secret variable, no secret file and no published port",
            ));
        }
        self.check_room_for_copies(count)?;
        if count > most {
            return Err(Status::resource_exhausted(format!(
                "this node holds {most} sandboxes at most, by capacity.max_sandboxes"
            )));
        }
        if count > 1 && wanted.name.is_some() {
            return Err(Status::invalid_argument("several copies cannot have one name; give them a label"));
        }

        let is_an_image = [PREFIX, TEMPLATE_PREFIX].iter().any(|prefix| id.starts_with(prefix));
        let source = match (!is_an_image).then(|| self.named_run(&id)).transpose() {
            Err(unknown) => return Err(self.with_a_prefix_in_mind(&id, unknown).await),
            Ok(source) => source,
        };
        let (namespace, mut labels) = match source.as_ref().map(|source| source.record()) {
            Some(record) => (record.namespace.clone(), record.labels.clone()),
            None => (String::new(), Labels::new()),
        };
        labels.retain(|name, _| !name.starts_with(labels::PREFIX));
        labels.extend(given);
        check_labels(&namespace, &labels)?;
        let (record, machine) = (source.as_ref().map(|source| source.record()), self.node.machine.clone());
        let inherited = CALLS.run(move || record.map(|record| machine.header_values(&record)).transpose());
        let inherited = inherited.await.map_err(failed)?.unwrap_or_default();
        let order = snapshots::Order {
            with_memory: true,
            allow_secrets,
            maker: self.confinement.clone(),
            ..Default::default()
        };
        let checkpoint = match source {
            Some(source) => Some(
                self.node
                    .snapshot(source, order)
                    .await
                    .map_err(|error| failed(error.context(format!("cannot fork {id}"))))?,
            ),
            None => None,
        };
        let reference = checkpoint.as_ref().map_or(id, |checkpoint| format!("{PREFIX}{}", checkpoint.id));
        let (image, _hold) = self.import(&reference, false, None).await?;
        let environment = Environment {
            id: format!("env-{}", random::id()),
            namespace: namespace.clone(),
            labels: Labels::new(),
            login: None,
            owner: self.owner().cloned(),
            template: reference.strip_prefix(TEMPLATE_PREFIX).map(String::from),
            reference,
            read_only: false,
            image,
            created_ms: clock::unix_millis(),
            dialect: Default::default(),
        };

        let copy = async || {
            let place = self.node.admission.take_place().or_status()?;
            let (mut order, _) = self.order(environment.clone(), wanted.clone(), has_policy).await?;
            (order.namespace, order.labels) = (namespace.clone(), labels.clone());
            let policy = &order.spec.request.policy;
            let values = self.header_values(policy, &namespace, HeaderValues(header_values.clone())).await?;
            order.handover.header_values =
                values.complete(&policy.extended().headers, &inherited).map_err(Status::invalid_argument)?;
            self.node.create(place, order).await.or_status()
        };
        all_or_none(join_all((0..count).map(|_| copy())).await).await
    }

    /// Before a checkpoint is taken for nothing. Admission has the last word.
    fn check_room_for_copies(&self, count: usize) -> Result<(), Status> {
        let Some(confinement) = &self.confinement else { return Ok(()) };
        let (own, most) = (self.node.sandboxes.seen_by(self.owner()), confinement.quota.sandboxes);
        let left = most.saturating_sub(own.iter().filter(|one| one.record().ending().is_none()).count());
        if count <= left {
            return Ok(());
        }
        Err(Status::resource_exhausted(format!(
            "the count is {count}, and this client has {left} left of its quota of {most} at a time"
        )))
    }
}

async fn started(copy: &Placed) -> Result<(), Status> {
    match copy.sandbox().started().await.ending() {
        Some(ending @ Ending { exit_code: None, .. }) => {
            Err(Status::failed_precondition(format!("a copy did not start: {}", ending.explanation())))
        }
        _ => Ok(()),
    }
}

/// A refusal comes only once the other copies have given their room back, so that a smaller fork can follow at once.
async fn all_or_none(admitted: Vec<Result<Placed, Status>>) -> Result<Vec<String>, Status> {
    let refusal = admitted.iter().find_map(|one| one.as_ref().err().cloned());
    let copies: Vec<Placed> = admitted.into_iter().flatten().collect();
    let failure = match refusal {
        None => try_join_all(copies.iter().map(started)).await.err(),
        refusal => refusal,
    };
    let Some(failure) = failure else {
        return Ok(copies.into_iter().map(|copy| copy.keep().record().id.clone()).collect());
    };
    join_all(copies.iter().map(|copy| copy.sandbox().stop(Duration::ZERO, EndReason::ClosedByClient))).await;
    Err(failure)
}
