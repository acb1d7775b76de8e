//! A request for a sandbox on the wire. Whatever arrives is validated anew.

use base::text::quoted;
use model::{
    capability::{Extension, MAX_EXTENSIONS},
    policy::{CidrRule, DomainRule, Policy, PortRange, Protocol},
    sandbox::{Amounts, Request, mounts::Wanted},
};

pub use crate::labels::Labels;
use crate::{
    capability::extension,
    labels, outputs,
    pb::{
        capability::ExtensionCapabilityRequirement, common as pb,
        common::network_egress_policy::Policy as Kind,
    },
    signed,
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
            egress_policy: encode_policy(&request.policy),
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

fn encode_policy(policy: &Policy) -> Option<pb::NetworkEgressPolicy> {
    let names = |domains: &[DomainRule]| domains.iter().map(DomainRule::to_string).collect();
    let rule = |rule: &CidrRule| pb::CidrEgressRule {
        cidr: rule.net.to_string(),
        protocol: if rule.protocol == Protocol::Tcp {
            pb::EgressProtocol::Tcp
        } else {
            pb::EgressProtocol::Udp
        }
        .into(),
        ports: rule
            .ports
            .iter()
            .map(|ports| pb::PortRange { start: ports.start.into(), end: ports.end.into() })
            .collect(),
    };
    let kind = match policy {
        Policy::Unrestricted => return None,
        Policy::DenyAll => Kind::Strict(pb::StrictEgressPolicy::default()),
        Policy::Strict { domains, cidrs } => Kind::Strict(pb::StrictEgressPolicy {
            allowed_domains: names(domains),
            allowed_cidrs: cidrs.iter().map(rule).collect(),
        }),
        Policy::DnsDeny { domains } => Kind::DnsDeny(pb::DnsDenyPolicy { denied_domains: names(domains) }),
    };
    Some(pb::NetworkEgressPolicy { policy: Some(kind) })
}

/// Whether it says anything of the network. The mode DEFAULT with no policy asks for unrestricted egress.
pub fn has_policy(config: &pb::ExecutionConfig) -> bool {
    config.network.as_ref().is_some_and(|network| *network != pb::NetworkSpec::default())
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
        policy: decode_network(config.network.unwrap_or_default())?,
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

fn decode_network(network: pb::NetworkSpec) -> Result<Policy, String> {
    let domains =
        |names: Vec<String>| names.iter().map(|name| name.parse()).collect::<Result<Vec<DomainRule>, _>>();
    let policy = match network.egress_policy.map(|policy| policy.policy) {
        None => None,
        // It may be a kind from a later version of the contract, so it cannot mean "unrestricted".
        Some(None) => return Err("the egress policy is neither strict nor dns_deny".into()),
        Some(Some(Kind::DnsDeny(deny))) => Some(Policy::dns_deny(domains(deny.denied_domains)?)?),
        Some(Some(Kind::Strict(strict))) => {
            let cidrs = strict.allowed_cidrs.iter().map(decode_cidr).collect::<Result<_, _>>()?;
            Some(Policy::strict(domains(strict.allowed_domains)?, cidrs)?)
        }
    };
    match (pb::NetworkMode::try_from(network.mode), policy) {
        (Ok(pb::NetworkMode::Unspecified | pb::NetworkMode::Default | pb::NetworkMode::Host), policy) => {
            Ok(policy.unwrap_or(Policy::Unrestricted))
        }
        (Ok(pb::NetworkMode::Isolated), None | Some(Policy::DenyAll)) => Ok(Policy::DenyAll),
        (Ok(pb::NetworkMode::Isolated), _) => {
            Err("an isolated network cannot have a policy that allows anything".into())
        }
        _ => Err(format!("network mode {} is not available", network.mode)),
    }
}

fn decode_cidr(rule: &pb::CidrEgressRule) -> Result<CidrRule, String> {
    let protocol = match rule.protocol() {
        pb::EgressProtocol::Tcp => Protocol::Tcp,
        pb::EgressProtocol::Udp => Protocol::Udp,
        pb::EgressProtocol::Unspecified => {
            return Err(format!("the rule for {} needs TCP or UDP", quoted(&rule.cidr)));
        }
    };
    let ports = rule
        .ports
        .iter()
        .map(|ports| PortRange::new(ports.start, if ports.end == 0 { ports.start } else { ports.end }));
    CidrRule::new(&rule.cidr, protocol, ports.collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use model::sandbox::{Lifetime, Setup};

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

    #[test]
    fn what_is_not_understood_does_not_become_unrestricted() {
        assert!(decode_network(pb::NetworkSpec { mode: 99, egress_policy: None }).is_err());
        assert!(
            decode_network(pb::NetworkSpec { mode: 0, egress_policy: Some(Default::default()) }).is_err()
        );
        assert_eq!(decode_network(pb::NetworkSpec { mode: 2, egress_policy: None }), Ok(Policy::DenyAll));
    }
}
