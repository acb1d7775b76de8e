//! `holdfast egress`.

mod check;
mod log;

use anyhow::Result;
use serde::Serialize;

use super::{
    client::{Client, prompt_answer},
    terminal,
};
use crate::wire::pb::agent::SuggestEgressPolicyRequest;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what sandboxes were allowed and denied, and why
    Log(log::Arguments),
    /// Say what a policy would do with a destination. Needs no agent, and sends nothing
    Check(Box<check::Arguments>),
    /// Print a sandbox's policy with the rules that its denials call for, as a policy file
    Suggest {
        /// The sandbox's id, or the start of it
        id: String,
    },
}

pub async fn run(command: Command) -> Result<u8> {
    match command {
        Command::Log(arguments) => log::run(arguments).await,
        Command::Check(arguments) => check::run(&arguments),
        Command::Suggest { id } => {
            let mut agent = Client::connect().await?.agent();
            let suggestion =
                prompt_answer(agent.suggest_egress_policy(SuggestEgressPolicyRequest { id })).await?;
            terminal::print(suggestion.toml.trim_end()).map(|()| 0)
        }
    }
}

/// What `log` and `check` both print. Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
struct Decision {
    protocol: String,
    name: Option<String>,
    address: Option<String>,
    port: Option<u32>,
    /// `allow` or `deny`.
    verdict: &'static str,
    rule: Option<String>,
    code: Option<String>,
    reason: Option<String>,
}

impl Decision {
    fn why(&self) -> String {
        match (&self.rule, &self.code, &self.reason) {
            (Some(rule), ..) => format!("by the rule {rule}"),
            (_, Some(code), Some(reason)) => format!("{code}: {reason}"),
            (.., Some(reason)) => reason.clone(),
            _ => "the policy allows all that it does not forbid".into(),
        }
    }
}

fn verdict_word(allowed: bool) -> &'static str {
    if allowed { "allow" } else { "deny" }
}
