//! The rules of a strict policy that Axern's wire cannot express.

use serde::{Deserialize, Serialize};

use super::{DomainRule, HeaderRule, NameRule, RequestRule};

/// Each is a constraint in the sandbox's authority, which every TLS client there reads.
pub(super) const MAX_DECRYPTED_NAMES: usize = 64;
pub(super) const MAX_HEADERS: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extended {
    /// In a policy, those with a port, and those that a request rule narrows. Whatever knows nothing
    /// of these rules therefore sees a narrower policy, and never a wider one.
    pub domains: Vec<NameRule>,
    /// The allowed names that may have private addresses.
    pub private: Vec<DomainRule>,
    pub node_ports: Vec<u16>,
    pub requests: Vec<RequestRule>,
    pub headers: Vec<HeaderRule>,
}

pub(super) static NONE: Extended = Extended {
    domains: Vec::new(),
    private: Vec::new(),
    node_ports: Vec::new(),
    requests: Vec::new(),
    headers: Vec::new(),
};

impl Extended {
    pub fn len(&self) -> usize {
        self.domains.len()
            + self.private.len()
            + self.node_ports.len()
            + self.requests.len()
            + self.headers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Those whose requests egressd reads, each once.
    pub fn decrypted(&self) -> Vec<&DomainRule> {
        let requests = self.requests.iter().map(|rule| &rule.domain);
        let mut names: Vec<_> = requests.chain(self.headers.iter().map(|rule| &rule.domain)).collect();
        names.sort();
        names.dedup();
        names
    }

    pub fn decrypts(&self, name: &str) -> bool {
        self.limits_requests(name) || self.headers_for(name).next().is_some()
    }

    pub fn limits_requests(&self, name: &str) -> bool {
        self.requests.iter().any(|rule| rule.domain.matches(name))
    }

    pub fn headers_for(&self, name: &str) -> impl Iterator<Item = &HeaderRule> {
        self.headers.iter().filter(move |rule| rule.domain.matches(name))
    }
}
