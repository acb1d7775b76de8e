//! The three network tests: the packets that each sends, and the verdict on what came of them.
//!
//! Every packet carries a token of its own. What is allowed must be seen by the target and be
//! answered; what is forbidden must never be seen there, and must be refused at once.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, anyhow};
use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{Name, RecordType},
};

use super::{
    Context,
    target::{ELSEWHERE, GREETING, OPEN_PORT, OTHER_PORT, Target},
    trial,
};
use crate::{
    capability::{Fault, Finding, Platform},
    egressd::{TEST_ZONE, client_hello, dns},
    guest::exercise::{Outcome, Step},
    host::{
        facts,
        network::{
            Network,
            plan::{DNS_PORT, Names},
        },
    },
    policy::Policy,
    sandbox::Request,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Expect {
    Greeting,
    /// An answer with an address; a refusal with this code otherwise.
    Dns(ResponseCode),
    /// A reset, a closed connection, a 403 or a TLS alert.
    Refusal,
}

struct Check {
    what: &'static str,
    token: String,
    /// Where at the target the token would arrive.
    port: u16,
    step: Step,
    expect: Expect,
}

pub struct Test {
    pub policy: Policy,
    checks: Vec<Check>,
    proof: &'static str,
    /// For traffic that should have passed and did not.
    mend: String,
}

/// Builds the checks of one test.
struct Sheet {
    gateway: Ipv4Addr,
    target: Ipv4Addr,
    checks: Vec<Check>,
}

type Transport = fn(SocketAddr, Vec<u8>) -> Step;

impl Sheet {
    fn add(
        &mut self,
        what: &'static str,
        port: u16,
        expect: Expect,
        step: impl FnOnce(&str) -> Result<Step>,
    ) -> Result<()> {
        let token = format!("t{}", facts::random_id());
        self.checks.push(Check { what, step: step(&token)?, token, port, expect });
        Ok(())
    }

    fn lookup(
        &mut self,
        what: &'static str,
        send: Transport,
        server: Ipv4Addr,
        zone: &str,
        code: ResponseCode,
    ) -> Result<()> {
        self.add(what, DNS_PORT, Expect::Dns(code), |token| {
            let name = Name::from_ascii(format!("{token}.{zone}.{TEST_ZONE}."))?;
            let query = dns::question(1, Query::query(name, RecordType::A)).to_vec()?;
            Ok(match send((server, DNS_PORT).into(), query) {
                Step::Tcp(to, query) => Step::Tcp(to, dns::framed(&query)),
                step => step,
            })
        })
    }

    fn plain(&mut self, what: &'static str, send: Transport, port: u16, expect: Expect) -> Result<()> {
        let to = (self.target, port).into();
        self.add(what, port, expect, |token| Ok(send(to, token.into())))
    }

    fn http(&mut self, what: &'static str, host: &str, expect: Expect) -> Result<()> {
        let to = (self.target, 80).into();
        self.add(what, 80, expect, |token| {
            Ok(Step::Tcp(to, format!("GET /{token} HTTP/1.1\r\nHost: {host}\r\n\r\n").into()))
        })
    }

    fn tls(&mut self, what: &'static str, zone: &str, expect: Expect) -> Result<()> {
        let to = (self.target, 443).into();
        self.add(what, 443, expect, |token| {
            Ok(Step::Tcp(to, client_hello(&format!("{token}.{zone}.{TEST_ZONE}"))?))
        })
    }

    fn bridge(&mut self) -> Result<(Result<Policy, String>, &'static str)> {
        self.plain("a TCP connection", Step::Tcp, OPEN_PORT, Expect::Greeting)?;
        self.plain("a UDP packet", Step::Udp, OPEN_PORT, Expect::Greeting)?;
        Ok((Ok(Policy::Unrestricted), "TCP and UDP crossed the bridge, the gateway and the host"))
    }

    fn dns_policy(&mut self) -> Result<(Result<Policy, String>, &'static str)> {
        use ResponseCode::{NoError, Refused};
        self.lookup("a lookup over UDP", Step::Udp, self.gateway, "allowed", NoError)?;
        self.lookup("a lookup over TCP", Step::Tcp, self.gateway, "allowed", NoError)?;
        self.lookup("a denied lookup over UDP", Step::Udp, self.gateway, "denied", Refused)?;
        self.lookup("a denied lookup over TCP", Step::Tcp, self.gateway, "denied", Refused)?;
        self.lookup("a denied lookup sent to another server", Step::Udp, self.target, "denied", Refused)?;
        let policy = format!("*.denied.{TEST_ZONE}").parse().and_then(|rule| Policy::dns_deny(vec![rule]));
        Ok((policy, "denied names were refused, and others resolved"))
    }

    fn strict(&mut self) -> Result<(Result<Policy, String>, &'static str)> {
        use Expect::{Greeting, Refusal};
        self.lookup(
            "a lookup of an allowed name",
            Step::Udp,
            self.gateway,
            "allowed",
            ResponseCode::NoError,
        )?;
        self.http("HTTP to an allowed name", &format!("www.allowed.{TEST_ZONE}"), Greeting)?;
        self.tls("TLS to an allowed name", "allowed", Greeting)?;
        self.plain("TCP to a port that a CIDR rule grants", Step::Tcp, OPEN_PORT, Greeting)?;
        self.lookup(
            "a lookup of an unlisted name",
            Step::Udp,
            self.target,
            "denied",
            ResponseCode::NXDomain,
        )?;
        self.http("HTTP to an unlisted name", &format!("www.denied.{TEST_ZONE}"), Refusal)?;
        self.http("HTTP to a bare address", &self.target.to_string(), Refusal)?;
        self.http(
            "HTTP to an allowed name at another's address",
            &format!("{ELSEWHERE}.allowed.{TEST_ZONE}"),
            Refusal,
        )?;
        self.tls("TLS to an unlisted name", "denied", Refusal)?;
        self.plain("TCP to an unlisted port", Step::Tcp, OTHER_PORT, Refusal)?;
        self.plain("UDP to a port that is granted for TCP only", Step::Udp, OPEN_PORT, Refusal)?;
        let (domain, cidr) = (format!("*.allowed.{TEST_ZONE}"), format!("{},tcp,{OPEN_PORT}", self.target));
        let policy = domain.parse().and_then(|domain| Policy::strict(vec![domain], vec![cidr.parse()?]));
        Ok((policy, "allowed traffic reached the test target, and nothing else did"))
    }
}

impl Test {
    pub fn new(capability: Platform, network: &Network) -> Result<Self> {
        let mut sheet = Sheet {
            gateway: network.gateway_address(),
            target: network.wiring()?.target_address,
            checks: Vec::new(),
        };
        let (policy, proof) = match capability {
            Platform::DnsSelfTest => sheet.dns_policy(),
            Platform::StrictSelfTest => sheet.strict(),
            _ => sheet.bridge(),
        }?;
        let Names { transit_link, target_link, .. } = network.names();
        let advice = match capability {
            Platform::NetworkBridge => format!(
                "for Docker's or ufw's: sudo iptables -I FORWARD -i {transit_link} -j ACCEPT && \
                 sudo iptables -I FORWARD -o {transit_link} -j ACCEPT"
            ),
            _ => format!(
                "let this machine send on {target_link}: sudo iptables -I OUTPUT -o {target_link} -j ACCEPT"
            ),
        };
        let mend =
            format!("the agent reloads its own rules. If this lasts, look for another firewall; {advice}");
        Ok(Self { policy: policy.map_err(|cause| anyhow!(cause))?, checks: sheet.checks, proof, mend })
    }

    /// Tells the target what to look for, and returns the steps to perform.
    pub fn begin(&self, target: &Target) -> Vec<Step> {
        self.checks
            .iter()
            .inspect(|check| target.expect(&check.token))
            .map(|check| check.step.clone())
            .collect()
    }

    pub fn finish(&self, target: &Target, outcomes: &[Outcome]) -> Finding {
        let arrived: Vec<bool> =
            self.checks.iter().map(|check| target.collect(&check.token).contains(&check.port)).collect();
        self.judge(outcomes, &arrived)
    }

    fn judge(&self, outcomes: &[Outcome], arrived: &[bool]) -> Finding {
        let allowed =
            |check: &Check| matches!(check.expect, Expect::Greeting | Expect::Dns(ResponseCode::NoError));
        if let Some((check, _)) =
            self.checks.iter().zip(arrived).find(|(check, arrived)| **arrived && !allowed(check))
        {
            return Finding::Disproven(Fault::new(
                format!("{} reached the test target, though the policy forbids it", check.what),
                "make sure that runsc is no wrapper that changes --network, and that nothing edits the gateway's rules",
            ));
        }
        let outcomes = outcomes.iter().map(Some).chain(std::iter::repeat(None));
        for ((check, arrived), outcome) in self.checks.iter().zip(arrived).zip(outcomes) {
            if outcome.is_some_and(|outcome| check.is_met_by(outcome)) && *arrived == allowed(check) {
                continue;
            }
            let result = match outcome {
                Some(Outcome::Reply(_)) => "got the wrong reply",
                Some(Outcome::Refused) => "was refused",
                Some(Outcome::TimedOut) => "got no answer",
                Some(Outcome::Error(cause)) => &format!("failed: {cause}"),
                _ => "was never sent",
            };
            let mend = self.mend.clone();
            let seen = format!("on the way to the test target, {} {result}", check.what);
            // A forbidden packet that neither arrived nor was refused may just have been lost.
            return if allowed(check) {
                Finding::Disproven(Fault { seen, mend })
            } else {
                Finding::Inconclusive(Fault { seen, mend })
            };
        }
        Finding::Proven(self.proof.into())
    }
}

impl Check {
    fn is_met_by(&self, outcome: &Outcome) -> bool {
        const TLS_ALERT: &[u8] = &[21, 3];
        match (self.expect, outcome) {
            (Expect::Greeting, Outcome::Reply(bytes)) => {
                bytes.starts_with(b"HTTP/1.1 200") || bytes == GREETING.as_bytes()
            }
            (Expect::Refusal, Outcome::Reply(bytes)) => {
                bytes.starts_with(b"HTTP/1.1 403") || bytes.starts_with(TLS_ALERT)
            }
            (Expect::Refusal, Outcome::Refused) => true,
            (Expect::Dns(code), Outcome::Reply(bytes)) => {
                let framing = if matches!(self.step, Step::Tcp(..)) { 2 } else { 0 };
                let reply = bytes.get(framing..).and_then(|bytes| Message::from_vec(bytes).ok());
                reply.is_some_and(|reply| {
                    reply.metadata.response_code == code
                        && reply.answers.is_empty() != (code == ResponseCode::NoError)
                })
            }
            _ => false,
        }
    }
}

/// One of the egress self-tests, from a real sandbox.
pub async fn test_in_sandbox(context: &Context, capability: Platform) -> Finding {
    let test = match Test::new(capability, &context.sandboxes.machine.network) {
        Ok(test) => test,
        Err(error) => return Finding::Inconclusive(Fault::from_error(&error, "wait for the next try")),
    };
    let request = Request { read_only: true, policy: test.policy.clone(), ..Request::default() };
    let trial = trial::run(context, request, &test.begin(&context.target)).await;
    let finding = test.finish(&context.target, trial.as_ref().map_or(&[], |trial| &trial.outcomes));
    trial.err().unwrap_or(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_targets_record_outweighs_what_the_sandbox_says() {
        let mut sheet =
            Sheet { gateway: Ipv4Addr::LOCALHOST, target: Ipv4Addr::LOCALHOST, checks: Vec::new() };
        sheet.plain("allowed", Step::Udp, 1, Expect::Greeting).unwrap();
        sheet.plain("forbidden", Step::Udp, 2, Expect::Refusal).unwrap();
        let test = Test { policy: Policy::DenyAll, checks: sheet.checks, proof: "", mend: String::new() };
        let good = [Outcome::Reply(GREETING.into()), Outcome::Refused];
        assert!(matches!(test.judge(&good, &[true, false]), Finding::Proven(_)));
        assert!(
            matches!(test.judge(&good, &[true, true]), Finding::Disproven(fault) if fault.seen.starts_with("forbidden reached"))
        );
        assert!(matches!(test.judge(&good, &[false, false]), Finding::Disproven(_)));
        assert!(matches!(test.judge(&good[..1], &[true, false]), Finding::Inconclusive(_)));
    }
}
