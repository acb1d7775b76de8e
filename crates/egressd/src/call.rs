//! Whether a connection that claims a name may reach its address; and if so, reaching it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use base::lock;
use hickory_proto::rr::{Name, RecordType};
use model::policy::{Denial, HTTPS_PORT, Verdict, address};

use crate::{
    dns::{self, lookup},
    gate::Gate,
    log::{Attempt, Failure},
    proxy, race,
    relay::{self, Server},
    ties::{Claim, Tie},
};

const CONNECT_TIME: Duration = Duration::from_secs(30);
const MAX_ADDRESSES_TRIED: usize = 4;

/// A denial, with the host that was asked for if that could be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub host: Option<String>,
    pub denial: Denial,
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self { host: None, denial }
    }
}

/// One connection from a sandbox.
pub struct Call {
    pub gate: Gate,
    /// Where it was going before the gateway redirected it.
    pub destination: SocketAddr,
    pub protocol: &'static str,
    pub tie: Arc<Tie>,
}

impl Call {
    /// Whether this name's requests are to be read, on this port.
    pub fn inspects(&self, name: &str) -> bool {
        let (name, terms) = (self.full_name(name), self.gate.tenant.terms());
        let rules = terms.port.policy.extended();
        if self.destination.port() == HTTPS_PORT {
            rules.decrypts(&name)
        } else {
            rules.limits_requests(&name)
        }
    }

    pub fn attempt(&self, name: Option<&str>, address: IpAddr) -> Attempt {
        let (name, port) = (name.map(str::to_owned), Some(self.destination.port()));
        Attempt { protocol: self.protocol.into(), name, address: Some(address), port, request: None }
    }

    fn note(&self, name: Option<&str>, address: IpAddr, verdict: &Verdict) {
        self.gate.note(self.attempt(name, address), verdict);
    }

    /// Logs a refusal, and returns the sentence that tells the client.
    pub fn refuse(&self, Refusal { host, denial }: Refusal) -> String {
        let what = host.as_ref().map_or_else(|| "a request".into(), |host| format!("a request for {host}"));
        let sentence =
            format!("holdfast denied {what} at {} ({}): {denial}\n", self.destination, denial.code());
        self.note(host.as_deref(), self.destination.ip(), &Err(denial));
        sentence
    }

    /// The sentence that tells the client that [`Self::dial`] has failed.
    pub fn unreachable(&self, host: &str, error: &io::Error) -> String {
        format!("holdfast allowed {host}, but cannot connect to it at {}: {error}\n", self.destination)
    }

    /// A short name stands for the first of the search list's that the policy allows at this address.
    pub fn full_name(&self, name: &str) -> String {
        if name.contains('.') {
            return name.into();
        }
        let is_allowed = |name: &String| self.gate.judge(|judge| judge.lookup(name)).is_ok();
        let domains = self.gate.settings.search_list.iter();
        let candidates = domains.map(|domain| format!("{name}.{domain}")).filter(is_allowed);
        let best = candidates.chain([name.into()]).min_by_key(|name| !self.is_address_of(name));
        best.unwrap_or_default()
    }

    pub fn is_address_of(&self, name: &str) -> bool {
        lock(&self.gate.tenant.grants).covers(name, self.destination.ip(), Instant::now())
    }

    /// The client may have its answer from before a restart of egressd, or from a hosts file.
    pub async fn look_up(&self, name: &str) -> Result<(), Denial> {
        let Ok(name) = Name::from_ascii(format!("{name}.")) else { return Ok(()) };
        let _permit = self.gate.tenant.admit_query().ok_or(Denial::TooManyQueries)?;
        let kind = if self.destination.is_ipv4() { RecordType::A } else { RecordType::AAAA };
        // Boxed, or every connection would carry room for a lookup.
        Box::pin(lookup::resolve(&self.gate, &dns::Question::new(&name, kind))).await.ok();
        Ok(())
    }

    /// `name` comes from the Host header or the SNI, in lower case with no trailing dot. If it is allowed,
    /// the connection relies on that from now on.
    pub async fn check(&self, name: &str, is_inspected: bool) -> Result<(), Refusal> {
        let name = &self.full_name(name);
        let (verdict, host) =
            (self.verdict(name, is_inspected).await, Some(name.clone()).filter(|name| !name.is_empty()));
        if verdict.is_ok() {
            self.note(host.as_deref(), self.destination.ip(), &verdict);
        }
        verdict.map(drop).map_err(|denial| Refusal { host, denial })
    }

    async fn verdict(&self, name: &str, is_inspected: bool) -> Verdict {
        let to = self.destination;
        let claim =
            |is_its_address| Claim::Connection { name: name.into(), to, is_its_address, is_inspected };
        let mut is_its_address = self.is_address_of(name);
        if !is_its_address {
            match self.gate.judge(|judge| claim(false).verdict(judge)) {
                Err(Denial::NameNotAllowed) if name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() => {
                    return Err(Denial::NoName);
                }
                Err(Denial::WrongAddress) => self.look_up(name).await?,
                verdict => drop(verdict?),
            }
            is_its_address = self.is_address_of(name);
        }
        let claim = self.tie.hold_for_now(claim(is_its_address));
        self.gate.judge(|judge| claim.verdict(judge)).inspect(|_| self.tie.hold((*claim).clone()))
    }

    /// The client's own connection has succeeded, so it will not go on to the name's other
    /// addresses as it would have. That is done here for it, under the same rules.
    pub async fn dial(&self, name: &str) -> io::Result<Server> {
        let (name, first, port) = (&self.full_name(name), self.destination.ip(), self.destination.port());
        let mut others = lock(&self.gate.tenant.grants).addresses(name, Instant::now());
        others.retain(|other| *other != first);
        // Often a whole family is out of reach, so the other one gets the second try.
        if let Some(at) = others.iter().position(|other| other.is_ipv4() != first.is_ipv4()) {
            others[..=at].rotate_right(1);
        }
        others.retain(|other| other.is_ipv4() || self.gate.tenant.terms().port.ipv6);
        others.retain(|other| self.gate.judge(|judge| judge.named(name, *other, port)).is_ok());
        let addresses = [first].into_iter().chain(others).take(MAX_ADDRESSES_TRIED);
        let attempts = addresses.map(|to| self.reach(name, (to, port).into())).collect();
        let attempt = self.attempt(Some(name.as_str()).filter(|name| !name.is_empty()), first);
        let under_way = self.gate.begin(attempt, &Failure::Unreachable("no answer".into()));
        let result =
            tokio::time::timeout(CONNECT_TIME, race::first_success(attempts, race::CONNECT_HEAD_START))
                .await?;
        match &result {
            Ok(_) => under_way.succeeded(),
            Err(error) => under_way.failed(&Failure::Unreachable(error.to_string())),
        }
        result
    }

    async fn reach(&self, name: &str, to: SocketAddr) -> io::Result<Server> {
        let Gate { settings, tenant } = &self.gate;
        // The connection's own claim says whether it may go uninspected.
        let claim = Claim::Connection { name: name.into(), to, is_its_address: true, is_inspected: true };
        let held = (to != self.destination).then(|| self.tie.hold_for_now(claim));
        if let Some(claim) = &held {
            let verdict = self.gate.judge(|judge| claim.verdict(judge));
            self.note(Some(name), to.ip(), &verdict);
            verdict.map_err(io::Error::other)?;
        }
        let is_direct =
            address::is_private(to.ip()) || settings.site.own.iter().any(|own| own.contains(&to.ip()));
        let server = match &settings.proxy {
            _ if settings.site.gateway.contains(&to.ip()) => {
                relay::connect((Ipv4Addr::LOCALHOST, to.port()).into()).await
            }
            Some(proxy) if !is_direct => {
                let by_name = settings.proxy_by_name && !name.is_empty() && self.is_address_of(name);
                let target = if by_name { format!("{name}:{}", to.port()) } else { to.to_string() };
                Box::pin(proxy::connect(proxy, &target, tenant)).await
            }
            _ => relay::connect(to).await,
        };
        server.inspect(|_| held.into_iter().for_each(|claim| self.tie.hold((*claim).clone())))
    }
}
