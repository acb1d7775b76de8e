//! Controlled DNS. Every packet that a sandbox sends to port 53, at any address, comes here.

mod cache;
pub mod lookup;
pub mod message;
mod recent;
pub mod udp;
mod upstream;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use base::lock;
use hickory_proto::{op::ResponseCode, rr::Record};
use lookup::resolve;
pub use message::{Question, Transport, framed, parse_query, question, reply_to};
use model::policy::Denial;
pub use recent::Recent;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};
pub use upstream::Resolver;
use upstream::read_framed;

use crate::{
    call::Call,
    gate::Gate,
    intake,
    log::{Entry, Failure},
    ties::Claim,
};

/// A question with all the options that clients send is a few hundred bytes.
pub const MAX_QUERY_BYTES: usize = 2048;
const TCP_IDLE_TIME: Duration = Duration::from_secs(10);

pub(super) async fn serve_tcp(Call { gate, .. }: Call, mut stream: TcpStream) -> io::Result<()> {
    loop {
        let query = timeout(TCP_IDLE_TIME, read_framed(&mut stream, MAX_QUERY_BYTES)).await??;
        let permit = gate.tenant.admit_query();
        let reply = answer(&gate, &query, Transport::Tcp, permit.is_some()).await;
        let reply = framed(&reply.ok_or(io::ErrorKind::InvalidData)?);
        let _charge = intake::charge(&gate.tenant, reply.len()).map_err(io::Error::other)?;
        drop(permit);
        timeout(TCP_IDLE_TIME, stream.write_all(&reply)).await??;
    }
}

/// The reply to one query, which is within the sandbox's allowance or not; `None` if it is not a query at all.
pub(super) async fn answer(
    gate: &Gate,
    sent: &[u8],
    transport: Transport,
    is_admitted: bool,
) -> Option<Vec<u8>> {
    let Some(query) = parse_query(sent) else { return message::format_error(sent) };
    let question = match Question::of(&query) {
        Ok(question) => question,
        Err(code) => return reply_to(&query, code).to_vec().ok(),
    };
    let (name, lookup) =
        (message::plain(&question.name), if is_admitted { Ok(()) } else { Err(Denial::TooManyQueries) });
    let terms = gate.tenant.terms();
    let verdict = lookup.and_then(|()| gate.judge(|judge| judge.lookup(&name)));
    let attempt = Claim::Lookup(name).attempt("dns");
    let under_way = gate.begin(attempt.clone(), &Failure::ResolverFailed);
    let answered = match &verdict {
        Ok(_) => resolve(gate, &question).await,
        Err(denial) => Err(denial.clone()),
    };
    match answered.as_ref().map(|answer| answer.metadata.response_code) {
        Ok(ResponseCode::ServFail) => under_way.failed(&Failure::ResolverFailed),
        Ok(ResponseCode::NXDomain) => under_way.failed(&Failure::NoSuchName),
        Ok(_) => under_way.decided(&verdict),
        Err(denial) => under_way.decided(&Err(denial.clone())),
    }
    let reply = match answered {
        Ok(answer) => {
            let mut reply = reply_to(&query, answer.metadata.response_code);
            (reply.answers, reply.authorities) = (answer.answers, answer.authorities);
            reply
        }
        Err(denial) => message::refusal(&query, &denial),
    };
    let bytes = message::encode(&reply, &query, transport)?;
    let lasts = |record: &Record| Duration::from_secs(record.ttl.into()) > recent::LIFE;
    let is_repeatable = reply.metadata.response_code == ResponseCode::NoError
        && reply.answers.iter().any(|record| record.record_type() == question.kind)
        && reply.answers.iter().all(lasts);
    let mut recent = lock(&gate.tenant.recent);
    if transport == Transport::Udp && is_repeatable && Arc::ptr_eq(&terms, &gate.tenant.terms()) {
        recent.put(sent, &bytes, Entry::new(0, attempt, &verdict), Instant::now());
    }
    Some(bytes)
}
