//! Changing a sandbox's policy, and finding the values of a policy's headers.

use base::text::quoted;
use model::policy::{HeaderValues, Policy, Source};
use tonic::Status;
use wire::{
    pb::{
        agent::{SetEgressPolicyRequest, SetEgressPolicyResponse},
        common::NetworkMode,
    },
    policy,
};

use super::{Api, errors::OrStatus};

impl Api {
    /// `given`, with those that the policy takes from stored secrets.
    pub(super) async fn header_values(
        &self,
        policy: &Policy,
        namespace: &str,
        mut given: HeaderValues,
    ) -> Result<HeaderValues, Status> {
        for rule in &policy.extended().headers {
            match rule.source.clone() {
                Source::Given => {}
                Source::File(_) => {
                    let advice = "give its value in header_values, or write secret:ID/KEY";
                    return Err(Status::invalid_argument(format!(
                        "the agent reads no file for the header {}; {advice}",
                        rule.key()
                    )));
                }
                Source::Secret(secret) => {
                    let namespace = namespace.to_owned();
                    let held = self
                        .with_secrets(move |secrets, owner| {
                            secrets.value(owner, &secret.id, &secret.key, &namespace)
                        })
                        .await?;
                    given.0.insert(rule.key(), rule.value(&held));
                }
            }
        }
        Ok(given)
    }

    pub(super) async fn set_policy(
        &self,
        request: SetEgressPolicyRequest,
    ) -> Result<SetEgressPolicyResponse, Status> {
        let SetEgressPolicyRequest { id, network, labels, header_values } = request;
        if let Some(label) = labels.keys().find(|label| !policy::LABELS.contains(&label.as_str())) {
            return Err(Status::invalid_argument(format!(
                "{} is not a label that holds egress rules",
                quoted(label)
            )));
        }
        if !policy::is_given(network.as_ref(), &labels) {
            return Err(Status::invalid_argument(
                "there is no policy; the mode DEFAULT asks for unrestricted egress",
            ));
        }
        let network = network.unwrap_or_default();
        if network.mode() == NetworkMode::Host {
            return Err(Status::invalid_argument("a running sandbox cannot be moved to the host's network"));
        }
        let (policy, sandbox) =
            (policy::decode(network, &labels).map_err(Status::invalid_argument)?, self.named_run(&id)?);
        self.check_policy(&policy)?;
        self.warmed_up().await?;
        let record = sandbox.record();
        let values = self.header_values(&policy, &record.namespace, HeaderValues(header_values)).await?;
        let warning = self.node.change_policy(sandbox, policy, values).await.or_status()?;
        Ok(SetEgressPolicyResponse { id: record.id.clone(), warning })
    }
}
