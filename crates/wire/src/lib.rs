//! The protobuf messages, and their translation to and from the agent's own types.

pub mod allocation;
pub mod capability;
pub mod copy;
pub mod description;
pub mod dialects;
pub mod execution;
pub mod labels;
pub mod outputs;
pub mod policy;
pub mod run;

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use prost_reflect::DynamicMessage;

#[allow(clippy::all, clippy::pedantic, dead_code)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/protos.rs"));
}

pub mod pb {
    pub use super::generated::{
        axern::{
            common::file::v1 as file,
            control::{
                admin::v1 as admin, capability::v1 as capability, common::v1 as common,
                environment::v1 as environment, run::v1 as run, secret::v1 as secret, tunnel::v1 as tunnel,
            },
            node::sandbox::v1 as sandbox,
            private::{control::node::v1 as node, node::lifecycle::v1 as lifecycle},
            tunnel::v1 as relay,
        },
        holdfast::agent::v1 as agent,
        v1 as pod_resources, v1beta1 as device_plugin,
    };
}

/// A message in proto3's JSON mapping. `name` is its full name.
pub fn to_json(name: &str, message: &impl prost::Message) -> Result<serde_json::Value> {
    let descriptor = dialects::own_descriptors().get_message_by_name(name).context("unknown message type")?;
    Ok(serde_json::to_value(DynamicMessage::decode(descriptor, &message.encode_to_vec()[..])?)?)
}

/// Metadata on ReadOutput: the workload is to wait for this reader, so that it misses nothing.
pub const ATTACHED: &str = "holdfast-attached";

/// Metadata on the archive calls: symbolic links are carried, which the wire has no policy for.
pub const KEEP_LINKS: &str = "holdfast-keep-links";

/// Metadata on Process and Exec: the command is left to run, and the call ends as soon as it has started.
pub const DETACHED: &str = "holdfast-detached";

/// Metadata on the status of a command that did not start: its program is at fault.
pub const CANNOT_RUN: &str = "holdfast-cannot-run";

/// Counts and sizes are signed on the wire.
pub fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub fn timestamp(unix_ms: u64) -> prost_types::Timestamp {
    (UNIX_EPOCH + Duration::from_millis(unix_ms)).into()
}
