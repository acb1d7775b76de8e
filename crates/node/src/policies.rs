//! What a policy needs of the node, and changing that of a running sandbox.
//!
//! A change is recorded, then put in force, and then answered. An agent that dies in between leaves only what
//! one of the two policies allows, and its successor puts the recorded one in force.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use base::{Fault, Lane};
use egressd::Keys;
use guest::protocol::feature;
use host::network::FOREIGN_CHANGE;
use model::{
    capability::{Feature, Key, Platform, admission::Refusal},
    network::Attachment,
    policy::{HeaderValues, Policy},
    sandbox::{Phase, Record},
};
use runtime::{egress::TRUST_TIME, shim};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{Node, Sandbox, lifecycle::Event};

/// Each runs nft, or waits for egressd or a shim.
static CHANGES: Lane = Lane::new(8);
/// These wait for a sandbox, which may be slow on purpose.
static INSTALLS: Lane = Lane::new(16);
/// For the change before this one.
const TURN_TIME: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
    #[error("the policy is recorded but not in force yet, and the agent keeps trying: {0:#}")]
    Unfinished(anyhow::Error),
}

type Result<T> = std::result::Result<T, PolicyError>;

impl Node {
    /// What the rules that the wire cannot express need, at admission and at a change.
    pub async fn check_rules(&self, policy: &Policy) -> std::result::Result<(), Refusal> {
        let rules = policy.extended();
        if let Some(port) =
            rules.node_ports.iter().find(|port| !self.config.network.node_ports.contains(port))
        {
            let fault =
                Fault::new("network.node_ports does not list it", "add it there, and restart the agent");
            return Err(Refusal::lacking(
                format!("port {port} open to sandboxes"),
                "--allow-node-port",
                &fault,
            ));
        }
        if !rules.is_empty() {
            self.check_egressd("such a rule").await?;
        }
        if policy.decrypts() {
            self.require(Feature::Inspection, "a request rule or an injected header").await?;
        }
        Ok(())
    }

    async fn check_egressd(&self, wanted_for: &'static str) -> std::result::Result<(), Refusal> {
        let machine = self.machine.clone();
        let checked = CHANGES.run(move || machine.egressd.check_current()).await;
        checked.map_err(|error| {
            Refusal::lacking("a current egressd".into(), wanted_for, &Fault::from_error(&error, ""))
        })
    }

    async fn check_change(&self, sandbox: &Sandbox, before: &Record, after: &Record) -> Result<()> {
        let (old, new, refuse) =
            (&before.spec.request.policy, &after.spec.request.policy, |why| Err(anyhow!("{why}").into()));
        let Some(port) = before.port.clone() else {
            return refuse(if before.spec.request.host_network {
                "it is on the host's network, where no egress policy can hold"
            } else {
                "it was started deny-all, and so has no link; start one that is to be opened later with --allow-domain none.invalid"
            });
        };
        if before.allocation().is_some() && !new.is_within(old) {
            return refuse("its policy is its control plane's, and can only be narrowed here");
        }
        let (ledger, machine) = (self.ledger.clone(), self.machine.clone());
        let (snapshot, is_vouched) =
            CHANGES.run(move || (ledger.refresh(&machine), machine.network.vouches_for(&port))).await;
        for needed in after.egress_capability().into_iter().chain([Platform::NetworkBridge]).map(Key::from) {
            let found = snapshot.get(needed.clone()).ok_or(Refusal::Warming)?;
            if !found.is_available() {
                let (name, explanation) = (needed.to_string(), found.explanation());
                return Err(Refusal::Capability { name, wanted_for: "this policy", explanation }.into());
            }
        }
        if after.egress_capability().is_some() && is_vouched? != Some(true) {
            return Err(anyhow!("{FOREIGN_CHANGE} while it ran, so no policy can be vouched for").into());
        }
        self.check_egressd("a change of policy").await?;
        self.check_rules(new).await?;
        if new.decrypts() {
            let features = sandbox.features().await;
            if !(features.has(shim::HOLDS_KEYS) && features.has(feature::TRUST)) {
                return refuse(
                    "an older holdfast started it, so it can have no request rules and no injected headers",
                );
            }
        }
        Ok(())
    }

    /// A header that has no value among `values` keeps the one that it has. Returns a warning, if there is one.
    /// Once the change is recorded, it goes on even if the caller goes away.
    pub async fn change_policy(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        policy: Policy,
        values: HeaderValues,
    ) -> Result<Option<String>> {
        let turn = timeout(TURN_TIME, sandbox.changing_policy.clone().lock_owned()).await;
        let turn = turn.map_err(|_| {
            anyhow!("an earlier change of its policy is not in force yet; see the agent's log")
        })?;
        let (visit, before) = (sandbox.visits.begin(), sandbox.started().await);
        if before.phase != Phase::Active {
            return Err(anyhow!("the sandbox {} has ended", before.id).into());
        }
        if before.port.is_none() && policy == before.spec.request.policy {
            return Ok(None);
        }
        let mut after = (*before).clone();
        after.change_policy(policy.clone());
        self.check_change(&sandbox, &before, &after).await?;
        let Some(port) = after.port else { return Ok(None) };
        let keys = self.keys_for(&before, &port, values).await?;
        let warning = match keys.as_ref().filter(|_| policy.decrypts()) {
            Some(keys) => {
                self.install(&sandbox, keys, [before.spec.request.policy.clone(), policy]).await.err()
            }
            None => None,
        };
        let (node, (answer, answered)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            node.complete(&sandbox, port, keys, answer).await;
            drop((turn, visit));
        });
        answered.await.map_err(|_| anyhow!("the agent is shutting down"))??;
        Ok(warning.map(|error| {
            format!(
                "{error:#}, so its programs may refuse the decrypted names; set the policy again to mend that"
            )
        }))
    }

    /// The shim has both the old and the new from here on, since either policy may be the one that a crash leaves.
    async fn keys_for(
        &self,
        before: &Arc<Record>,
        port: &Attachment,
        values: HeaderValues,
    ) -> Result<Option<Keys>> {
        let (machine, before, port) = (self.machine.clone(), before.clone(), port.clone());
        let prepare = move || {
            let headers = &port.policy.extended().headers;
            if !port.policy.decrypts() {
                values.complete(headers, &HeaderValues::default()).map_err(PolicyError::Invalid)?;
                // A shim that hangs must not keep a policy from being narrowed.
                let mut keys = before
                    .spec
                    .request
                    .policy
                    .decrypts()
                    .then(|| machine.keys(&before).ok())
                    .flatten()
                    .flatten();
                keys.iter_mut().for_each(|keys| keys.header_values.0.clear());
                return Ok(keys);
            }
            machine.egressd.authorities()?;
            let mut keys = machine.keys(&before)?.map_or_else(|| Keys::new(&before.id), Ok)?;
            keys.header_values =
                values.complete(headers, &keys.header_values).map_err(PolicyError::Invalid)?;
            machine.shim(&before.id).hold(port.revision, &keys, 0)?;
            Ok(Some(keys))
        };
        CHANGES.run(prepare).await
    }

    async fn install(&self, sandbox: &Sandbox, keys: &Keys, policies: [Policy; 2]) -> anyhow::Result<()> {
        let gate = timeout(TRUST_TIME, sandbox.gate.clone().read_owned())
            .await
            .ok()
            .filter(|_| !sandbox.is_paused());
        let gate = gate.ok_or_else(|| anyhow!("its trust store was not brought up to date: it is paused"))?;
        let (machine, keys, id) = (self.machine.clone(), keys.clone(), sandbox.record().id.clone());
        INSTALLS
            .run(move || (machine.install(&id, machine.trust(&keys, &policies.each_ref())?), gate).0)
            .await
    }

    async fn complete(
        &self,
        sandbox: &Sandbox,
        port: Attachment,
        keys: Option<Keys>,
        answer: oneshot::Sender<Result<()>>,
    ) {
        let stored = sandbox.write(Some(Event::ChangePolicy(port.policy.clone()))).await;
        let (title, mut answer) = (sandbox.record().title(), Some(answer));
        let mut tell = |outcome| drop(answer.take().map(|answer| answer.send(outcome)));
        while sandbox.record().ending().is_none() && sandbox.record().port.as_ref() == Some(&port) {
            let (machine, port, keys, shim) =
                (self.machine.clone(), port.clone(), keys.clone(), sandbox.shim.clone());
            let is_stored = stored.is_ok();
            let enforce = move || {
                machine.enforce(&port, keys.as_ref())?;
                keys.filter(|_| is_stored).map(|keys| shim.hold(port.revision, &keys, port.revision));
                anyhow::Ok(port.policy.summary())
            };
            match CHANGES.run(enforce).await {
                Ok(summary) => {
                    tracing::info!(sandbox = sandbox.record().id, "{title} has a new policy: {summary}");
                    let unstored = |fault| {
                        anyhow!("the policy is in force, but a restart of the agent may undo it: {fault}")
                            .into()
                    };
                    return tell(stored.map_err(unstored));
                }
                Err(error) => {
                    tracing::warn!(
                        sandbox = sandbox.record().id,
                        "{title}: its new policy is not in force yet: {error:#}"
                    );
                    tell(Err(PolicyError::Unfinished(error)));
                }
            }
            sleep(RETRY_PAUSE).await;
        }
        tell(Err(anyhow!("the sandbox has ended").into()));
    }
}
