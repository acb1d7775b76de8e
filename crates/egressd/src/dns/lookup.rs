//! Resolving a name under a sandbox's policy.

use std::{net::IpAddr, time::Instant};

use base::lock;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use model::policy::{DNS_PORT, Denial, Policy, Site};

use super::{Question, Resolver, message};
use crate::{TEST_ZONE, gate::Gate, ties::Claim};

/// Asks upstream if the policy allows that, and remembers the addresses given.
pub async fn resolve(gate: &Gate, question: &Question) -> Result<Message, Denial> {
    let empty = |code| Ok(Message::error_msg(0, hickory_proto::op::OpCode::Query, code));
    let (Gate { tenant, settings }, name) = (gate, message::plain(&question.name));
    let tie = tenant.tie("dns");
    tie.hold(Claim::Lookup(name.clone()));
    let terms = tenant.terms();
    let judge = terms.port.judge(&settings.site);
    judge.lookup(&name)?;
    let strict = matches!(judge.policy, Policy::Strict { .. });
    match question.kind {
        _ if judge.names_the_node(&name) => return Ok(of_the_node(question, judge.site)),
        RecordType::AXFR | RecordType::IXFR => return empty(ResponseCode::Refused),
        // These offer HTTP/3 and encrypted hellos, and neither can be inspected.
        RecordType::HTTPS | RecordType::SVCB if strict => return empty(ResponseCode::NoError),
        _ => {}
    }
    let asked = async {
        if judge.sees_target && name.strip_suffix(TEST_ZONE).is_some_and(|rest| rest.ends_with('.')) {
            Resolver::default().ask(&[(settings.target, DNS_PORT).into()], question).await
        } else {
            tenant.resolver.ask(&settings.upstream_dns, question).await
        }
    };
    let answer = tie.cut.run_until_cancelled(asked).await.flatten();
    let Some(answer) = answer else { return empty(ResponseCode::ServFail) };

    // A strict policy allows the name that was asked for, wherever its aliases lead.
    if !strict {
        message::aliases(&answer.answers)
            .try_for_each(|alias| judge.lookup(&message::plain(alias)).map(drop))?;
    }
    let mut grants = lock(&tenant.grants);
    for (address, ttl) in message::addresses(&question.name, &answer.answers) {
        grants.add(&name, address, ttl, Instant::now());
    }
    Ok(answer)
}

/// Only over IPv4, as the node's loopback is dialled.
fn of_the_node(question: &Question, site: &Site) -> Message {
    let mut answer = question.query(0).into_response();
    if let (RecordType::A, Some(IpAddr::V4(gateway))) = (question.kind, site.gateway.first()) {
        answer.add_answer(Record::from_rdata(question.name.clone(), 60, RData::A((*gateway).into())));
    }
    answer
}
