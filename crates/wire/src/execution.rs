//! A request for a sandbox on the wire. Whatever arrives is validated anew.

use model::{
    capability::{Extension, MAX_EXTENSIONS},
    sandbox::{Amounts, Request, mounts::Wanted},
};

pub use crate::labels::Labels;
use crate::{
    capability::extension,
    labels, outputs,
    pb::{capability::ExtensionCapabilityRequirement, common as pb},
    policy, signed,
};

pub fn encode(request: &Request) -> (pb::ExecutionConfig, Labels) {
    let amounts = |amounts: Amounts| pb::ResourceQuantity {
        cpu_milli: amounts.cpu_milli.map_or(0, signed),
        memory_bytes: amounts.memory_bytes.map_or(0, signed),
        ephemeral_storage_bytes: amounts.storage_bytes.map_or(0, signed),
    };
    let required = |own| ExtensionCapabilityRequirement { capability: Some(extension(own)) };
    let config = pb::ExecutionConfig {
        argv: request.argv.clone(),
        env: request.env.clone(),
        cwd: request.cwd.clone(),
        resources: Some(pb::ResourceSpec {
            requests: Some(amounts(request.requests)),
            limits: Some(amounts(request.limits)),
        }),
        network: Some(pb::NetworkSpec {
            egress_policy: policy::encode(&request.policy),
            mode: if request.host_network { pb::NetworkMode::Host } else { pb::NetworkMode::Unspecified }
                .into(),
        }),
        image_mounts: request
            .mounts
            .iter()
            .map(|Wanted { image, target }| pb::ImageMount {
                image: image.clone(),
                target: target.clone(),
                readonly: true,
            })
            .collect(),
        extension_capability_requirements: request.extensions.iter().map(required).collect(),
        declared_outputs: request.outputs.iter().map(outputs::encode).collect(),
        rootfs_snapshot: request.wants_snapshot.then(Default::default),
        ..Default::default()
    };
    (config, labels::encode(request))
}

pub fn decode(config: pb::ExecutionConfig, labels: &Labels, read_only: bool) -> Result<Request, String> {
    if config.extension_capability_requirements.len() > MAX_EXTENSIONS {
        return Err(format!("a request may require at most {MAX_EXTENSIONS} extensions"));
    }
    let resources = config.resources.unwrap_or_default();
    let extensions = config
        .extension_capability_requirements
        .into_iter()
        .map(|required| required.capability.unwrap_or_default());
    let mut request = Request {
        argv: config.argv,
        env: config.env,
        cwd: config.cwd,
        read_only,
        requests: decode_amounts(resources.requests)?,
        limits: decode_amounts(resources.limits)?,
        host_network: config.network.as_ref().is_some_and(|network| network.mode() == pb::NetworkMode::Host),
        mounts: config
            .image_mounts
            .into_iter()
            .map(|mount| Wanted { image: mount.image.trim().into(), target: mount.target })
            .collect(),
        policy: policy::decode(config.network.unwrap_or_default(), labels)?,
        extensions: extensions
            .map(|wanted| Extension::new(&wanted.name, &wanted.value))
            .collect::<Result<_, _>>()?,
        outputs: outputs::decode(config.declared_outputs)?,
        wants_snapshot: config.rootfs_snapshot.is_some(),
        ..Request::default()
    };
    labels::apply(labels, &mut request).map(|()| request)
}

fn decode_amounts(quantity: Option<pb::ResourceQuantity>) -> Result<Amounts, String> {
    let quantity = quantity.unwrap_or_default();
    let amount = |name: &str, value: i64| {
        u64::try_from(value)
            .map(|value| (value > 0).then_some(value))
            .map_err(|_| format!("{name} is negative"))
    };
    Ok(Amounts {
        cpu_milli: amount("cpu_milli", quantity.cpu_milli)?,
        memory_bytes: amount("memory_bytes", quantity.memory_bytes)?,
        storage_bytes: amount("ephemeral_storage_bytes", quantity.ephemeral_storage_bytes)?,
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use model::{
        policy::Policy,
        sandbox::{Lifetime, Setup},
    };

    use super::*;

    #[test]
    fn a_request_survives_the_wire_under_every_kind_of_policy() {
        let domains = || vec!["*.api.test".parse().unwrap()];
        let strict = Policy::strict(domains(), vec!["192.0.2.0/24,udp,1-9".parse().unwrap()]).unwrap();
        for policy in [Policy::Unrestricted, Policy::DenyAll, strict, Policy::dns_deny(domains()).unwrap()] {
            let request = Request {
                user: "app".into(),
                keep_entrypoint: true,
                pids_limit: Some(9),
                name: Some("job".into()),
                lifetime: Lifetime {
                    timeout: Some(Duration::from_secs(90)),
                    idle_timeout: Some(Duration::ZERO),
                },
                setup: Setup {
                    hostname: Some("box".into()),
                    hosts: vec!["a.test:192.0.2.1".parse().unwrap(), "b:2001:db8::1".parse().unwrap()],
                    shm_bytes: Some(5000),
                    no_init: true,
                    allow_new_privileges: true,
                },
                published: vec!["8080:80".parse().unwrap(), "[::1]::81".parse().unwrap()],
                keep_files: true,
                restore: Some(false),
                remove: true,
                limits: Amounts { cpu_milli: Some(1), memory_bytes: Some(2), storage_bytes: Some(3) },
                extensions: vec!["example.com/a=b".parse().unwrap()],
                policy,
                ..Request::default()
            };
            let (config, labels) = encode(&request);
            assert_eq!(decode(config, &labels, false), Ok(request));
        }
    }
}
