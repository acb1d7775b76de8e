//! What a confined client may have, and may ask for. Pure.

use base::{
    document::{InputError, Node},
    quantity::{format_bytes, format_cpu},
};
use serde::{Deserialize, Serialize};

use crate::{
    owner::Owner,
    policy::{self, Policy},
    sandbox::{Amounts, Record, Request, Spec},
};

/// Beyond one for each sandbox, as the SDK makes them. With this, no client can fill the node's table alone.
const SPARE_ENVIRONMENTS: usize = 64;
pub const MAX_SECRETS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// At one time.
    pub sandboxes: usize,
    /// Of those sandboxes together. Kept files count as storage too.
    pub limits: Amounts,
    pub snapshot_bytes: Option<u64>,
}

impl Quota {
    pub fn environments(&self) -> usize {
        self.sandboxes.saturating_add(SPARE_ENVIRONMENTS)
    }

    /// The limits of a sandbox that names none.
    pub fn share(&self) -> Amounts {
        let part = |total: Option<u64>| total?.checked_div(self.sandboxes as u64);
        let Amounts { cpu_milli, memory_bytes, storage_bytes } = self.limits;
        Amounts {
            cpu_milli: part(cpu_milli),
            memory_bytes: part(memory_bytes),
            storage_bytes: part(storage_bytes),
        }
    }

    /// What is not limited could not be counted, so each of the quota's kinds gets a limit.
    pub fn limit(&self, request: &mut Request) {
        let (share, asked) = (self.share(), request.requests);
        let at_least = |share: Option<u64>, asked: Option<u64>| Some(share?.max(asked.unwrap_or(0)));
        request.limits = request.limits.or(Amounts {
            cpu_milli: at_least(share.cpu_milli, asked.cpu_milli),
            memory_bytes: at_least(share.memory_bytes, asked.memory_bytes),
            storage_bytes: at_least(share.storage_bytes, asked.storage_bytes).filter(|_| !request.read_only),
        });
    }

    /// Whether `wanted` fits beside the owner's other sandboxes.
    pub fn admit(
        &self,
        wanted: &Spec,
        others: &[&Record],
        holds_room: impl Fn(&Record) -> bool,
    ) -> Result<(), String> {
        let running = || others.iter().filter(|record| holds_room(record));
        if running().count() >= self.sandboxes {
            return Err(format!(
                "this client's quota is {} at a time, and that many are running; stop one",
                if self.sandboxes == 1 {
                    "1 sandbox".into()
                } else {
                    format!("{} sandboxes", self.sandboxes)
                }
            ));
        }
        let sum = |amounts: Vec<Option<u64>>| amounts.into_iter().flatten().fold(0, u64::saturating_add);
        let stored = others.iter().filter(|record| holds_room(record) || record.has_files());
        let limits = |record: &&Record| record.spec.request.limits;
        let [cpu, memory, storage] = [
            running().map(|record| limits(record).cpu_milli).collect(),
            running().map(|record| limits(record).memory_bytes).collect(),
            stored.map(|record| record.spec.storage_limit).collect(),
        ]
        .map(sum);
        let (most, asked) = (self.limits, wanted.request.limits);
        fits("CPU", asked.cpu_milli, cpu, most.cpu_milli, format_cpu)?;
        fits("memory", asked.memory_bytes, memory, most.memory_bytes, format_bytes)?;
        fits("ephemeral storage", wanted.storage_limit, storage, most.storage_bytes, format_bytes)
    }
}

fn fits(
    what: &str,
    wanted: Option<u64>,
    used: u64,
    most: Option<u64>,
    show: fn(u64) -> String,
) -> Result<(), String> {
    match wanted.zip(most) {
        Some((wanted, most)) if used.saturating_add(wanted) > most => {
            let [wanted, left, most] = [wanted, most.saturating_sub(used), most].map(show);
            Err(format!(
                "the {what} limit is {wanted}, and this client has {left} left of its quota of {most}; ask for less, or remove a sandbox"
            ))
        }
        _ => Ok(()),
    }
}

/// The terms of one confined client.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    pub owner: Owner,
    pub quota: Quota,
    /// It is also the policy of a sandbox that is given none.
    pub widest_policy: Option<Policy>,
}

impl Confinement {
    /// Whatever the node's settings allow others, nothing of the host's is for a confined client.
    pub fn check_reach(request: &Request) -> Result<(), &'static str> {
        if request.host_network {
            Err("a confined client cannot use the host's network")
        } else if request.mounts.iter().any(|mount| mount.host_dir().is_some()) {
            Err("a confined client cannot mount the node's directories")
        } else if !request.published.is_empty() {
            Err(
                "a confined client cannot publish a port on the node; `port-forward` and ForwardPort need none",
            )
        } else {
            Ok(())
        }
    }

    pub fn check_policy(&self, policy: &Policy) -> Result<(), String> {
        match &self.widest_policy {
            Some(widest) if !policy.is_within(widest) => Err(format!(
                "the egress policy allows more than this client's widest one, which is: {}. A sandbox with no policy gets that one",
                base::text::clip(&widest.to_string(), 1024)
            )),
            _ => Ok(()),
        }
    }
}

/// From a policy file. It can have no headers, since there would be nobody to give their values.
pub fn widest_policy(file: &Node) -> Result<Policy, InputError> {
    let policy = Some(policy::file::read(file)?).filter(|policy| policy.extended().headers.is_empty());
    policy.ok_or_else(|| file.error("a widest policy can inject no header; each client gives its own"))
}

#[cfg(test)]
mod tests {
    use base::quantity::MIB;

    use super::*;

    #[test]
    fn a_request_gets_its_share_of_each_kind_that_it_leaves_open() {
        let limits =
            Amounts { cpu_milli: None, memory_bytes: Some(400 * MIB), storage_bytes: Some(80 * MIB) };
        let limited = |mut request: Request| {
            Quota { sandboxes: 4, limits, snapshot_bytes: None }.limit(&mut request);
            [request.limits.cpu_milli, request.limits.memory_bytes, request.limits.storage_bytes]
        };
        let memory = Amounts { memory_bytes: Some(300 * MIB), ..Amounts::default() };
        assert_eq!(limited(Request::default()), [None, Some(100 * MIB), Some(20 * MIB)]);
        assert_eq!(limited(Request { limits: memory, ..Request::default() })[1], Some(300 * MIB));
        assert_eq!(limited(Request { requests: memory, ..Request::default() })[1], Some(300 * MIB));
        assert_eq!(limited(Request { read_only: true, ..Request::default() })[2], None);
    }
}
