//! Environments and runs on the wire.

use model::{
    config::Config,
    sandbox::{Diagnostic, Ending, Environment, Phase, Record},
};

use crate::{
    execution,
    pb::{common::WorkloadDiagnosticCode, environment as env, run as pb},
    signed, timestamp,
};

pub fn environment(environment: &Environment) -> env::Environment {
    let (image, defaults) = (&environment.image, &environment.image.defaults);
    let source = env::EnvironmentImageSource {
        r#ref: environment.reference.clone(),
        rootfs_readonly: environment.read_only,
        registry_credential_id: environment.login.clone().unwrap_or_default(),
    };
    env::Environment {
        id: environment.id.clone(),
        namespace: environment.namespace.clone(),
        spec: Some(env::EnvironmentSpec {
            namespace: environment.namespace.clone(),
            image: Some(source),
            template_id: environment.template.clone().unwrap_or_default(),
            ..Default::default()
        }),
        resolved_spec: Some(env::ResolvedEnvironmentSpec {
            rootfs_readonly: environment.read_only,
            image_default_argv: [&defaults.entrypoint[..], &defaults.cmd].concat(),
            default_cwd: defaults.cwd.clone(),
            default_env: defaults.env.clone(),
            image_descriptor: Some(env::OciImageDescriptor {
                digest: image.digest.clone(),
                ..Default::default()
            }),
            ..Default::default()
        }),
        labels: environment.labels.clone(),
        created_at: Some(timestamp(environment.created_ms)),
    }
}

pub fn status(record: &Record) -> pb::RunStatus {
    match &record.phase {
        Phase::Starting => pb::RunStatus::Starting,
        Phase::Active => pb::RunStatus::Running,
        Phase::Stopped(ending) => match ending.diagnostic {
            None => pb::RunStatus::Succeeded,
            Some(Diagnostic::OperatorForceTerminated) => pb::RunStatus::Cancelled,
            Some(_) => pb::RunStatus::Failed,
        },
    }
}

pub fn run(record: &Record, config: &Config) -> pb::Run {
    let (ending, environment) = (record.ending(), record.environment().map(environment).unwrap_or_default());
    pb::Run {
        id: record.id.clone(),
        allocation_id: record.allocation_id().into(),
        namespace: record.namespace.clone(),
        environment_id: environment.id,
        status: status(record).into(),
        config: Some(execution::encode(&record.spec.request).0),
        labels: crate::labels::of(record),
        version: signed(record.version),
        created_at: Some(timestamp(record.created_ms)),
        updated_at: Some(timestamp(record.updated_ms)),
        exit_code: ending.and_then(|ending| ending.exit_code),
        message: ending.map(Ending::explanation).unwrap_or_default(),
        diagnostic_code: diagnostic_code(ending),
        capability_conditions: (record.phase != Phase::Starting)
            .then(|| crate::capability::conditions(record)),
        node_id: config.node_id.clone(),
        environment_spec: environment.spec,
        resolved_environment_spec: environment.resolved_spec,
        output_expires_at: output_expiry(record, config),
        rootfs_snapshot: crate::outputs::snapshot(record),
    }
}

pub fn output_expiry(record: &Record, config: &Config) -> Option<prost_types::Timestamp> {
    let kept_ms =
        u64::try_from(record.keep_output().unwrap_or(config.retention.time).as_millis()).unwrap_or(0);
    record.ending().map(|_| timestamp(record.updated_ms + kept_ms))
}

pub fn diagnostic_code(ending: Option<&Ending>) -> i32 {
    ending.and_then(|ending| ending.diagnostic).map_or(0, |code| code as i32)
}

/// The short name of a run's diagnostic code, such as `MEMORY_LIMIT_EXCEEDED`.
pub fn diagnostic_name(run: &pb::Run) -> Option<&'static str> {
    let code = Some(run.diagnostic_code()).filter(|code| *code != WorkloadDiagnosticCode::Unspecified)?;
    code.as_str_name().strip_prefix("WORKLOAD_DIAGNOSTIC_CODE_")
}
