//! `holdfast egress`.

mod check;
mod decision;
mod log;
mod set;

use anyhow::Result;
use wire::pb::agent::SuggestEgressPolicyRequest;

use super::{
    client::{Client, prompt_answer},
    terminal,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replace a running sandbox's policy, and cut the connections that the new one denies
    Set(Box<set::Arguments>),
    /// Show what sandboxes were allowed and denied, and why
    Log(log::Arguments),
    /// Say what a policy would do with a destination. Needs no agent, and sends nothing
    Check(Box<check::Arguments>),
    /// Print a sandbox's policy with the rules that its denials call for, as a policy file
    Suggest {
        /// The sandbox's name, its id, or the start of that
        id: String,
    },
}

pub async fn run(command: Command) -> Result<u8> {
    match command {
        Command::Set(arguments) => set::run(*arguments).await,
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
