//! A sandbox as holdfast's own API describes it.

use std::time::Duration;

use model::{
    config::Config,
    sandbox::{Record, Usage},
};

use crate::pb::agent as pb;

/// What is known of a sandbox beside its record.
pub struct Present {
    pub uptime: Duration,
    pub idle_time: Duration,
    pub usage: Option<Usage>,
    pub is_paused: bool,
}

pub fn describe(record: &Record, present: &Present, config: &Config) -> pb::SandboxDescription {
    let (spec, is_live) = (&record.spec, record.ending().is_none());
    let time_left = record.deadline().filter(|_| is_live).map(|at| at.saturating_sub(present.uptime));
    pb::SandboxDescription {
        run: Some(crate::run::run(record, config)),
        name: spec.request.name.clone(),
        end_reason: record
            .ending()
            .and_then(|ending| ending.reason)
            .map(|reason| <&str>::from(reason).into()),
        hostname: record.hostname().into(),
        address: record.port.as_ref().map(|port| port.address.to_string()),
        storage_limit_bytes: spec.storage_limit,
        pids_limit: spec.pids_limit,
        timeout_seconds: spec.lifetime.timeout.map(|time| time.as_secs()),
        seconds_left: time_left.map(|time| time.as_secs()),
        idle_timeout_seconds: spec.lifetime.idle_timeout.map(|time| time.as_secs()),
        idle_seconds: is_live.then_some(present.idle_time.as_secs()),
        ended_unix_millis: record.ending().map(|ending| ending.ended_ms.unwrap_or(record.updated_ms)),
        is_paused: present.is_paused,
        owner: record.owner().map(ToString::to_string),
        has_files: record.has_files(),
        usage: present.usage.map(usage),
    }
}

fn usage(Usage { cpu_micros, memory_bytes, peak_memory_bytes, storage, traffic }: Usage) -> pb::SandboxUsage {
    pb::SandboxUsage {
        cpu_micros,
        memory_bytes,
        peak_memory_bytes,
        storage_bytes: storage.map(|storage| storage.bytes),
        files: storage.map(|storage| storage.files),
        max_files: storage.map(|storage| storage.max_files),
        ran_out_of: storage.and_then(|storage| storage.ran_out_of).map(|what| <&str>::from(what).into()),
        received_bytes: traffic.map(|traffic| traffic.received_bytes),
        sent_bytes: traffic.map(|traffic| traffic.sent_bytes),
    }
}
