//! `holdfast egress set`.

use anyhow::{Result, ensure};
use model::policy::{HeaderValues, Policy};
use wire::pb::{
    agent::SetEgressPolicyRequest,
    common::{NetworkMode, NetworkSpec},
};

use crate::cli::{
    client::{Client, answer},
    policy_flags::PolicyFlags,
    terminal,
};

#[derive(clap::Args)]
#[command(
    mut_arg("deny_all", |flag| flag.help("Let nothing out")),
    after_help = "The flags are the whole new policy; none of the old one stays. --inject-header NAME:HEADER with no value keeps the value that the header has."
)]
pub struct Arguments {
    /// The sandbox's name, its id, or the start of that
    id: String,
    /// Lift the policy, as if it had been started with none
    #[arg(long, help_heading = "Egress")]
    unrestricted: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub async fn run(Arguments { id, unrestricted, policy }: Arguments) -> Result<u8> {
    let (policy, HeaderValues(header_values)) = policy.read()?;
    ensure!(
        unrestricted || policy != Policy::Unrestricted,
        "give the new policy, with flags such as --allow-domain, --deny-all or --policy"
    );
    ensure!(!unrestricted || policy == Policy::Unrestricted, "--unrestricted cannot be combined with a rule");
    let network =
        NetworkSpec { mode: NetworkMode::Default.into(), egress_policy: wire::policy::encode(&policy) };
    let request = SetEgressPolicyRequest {
        id,
        network: Some(network),
        labels: wire::policy::labels(&policy),
        header_values,
    };
    let changed = answer(Client::connect().await?.own_sandboxes().set_egress_policy(request)).await?;
    changed.warning.inspect(|warning| terminal::complain(&format!("warning: {warning}")));
    terminal::print(&changed.id).map(|()| 0)
}
