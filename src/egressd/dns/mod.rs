//! Controlled DNS. Every packet that a sandbox sends to port 53, at any address, comes here.

mod cache;
pub mod message;
mod recent;
pub(super) mod udp;
mod upstream;

use std::{
    io,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{Record, RecordType},
};
pub use message::{Question, Transport, framed, parse_query, question, reply_to};
pub use recent::Recent;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
pub use upstream::Resolver;

use super::{
    TEST_ZONE,
    gate::{Call, Gate},
    intake,
    log::{Attempt, Entry, Failure},
};
use crate::{
    host::lock,
    policy::{Denial, Policy, verdict::DNS_PORT},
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
    let verdict = lookup.and_then(|()| gate.judge().lookup(&name));
    let attempt = Attempt { protocol: "dns".into(), name: Some(name), address: None, port: Some(DNS_PORT) };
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
    if transport == Transport::Udp && is_repeatable {
        lock(&gate.tenant.recent).put(sent, &bytes, Entry::new(0, attempt, &verdict), Instant::now());
    }
    Some(bytes)
}

/// Asks upstream if the policy allows that, and remembers the addresses given.
pub(super) async fn resolve(gate: &Gate, question: &Question) -> Result<Message, Denial> {
    let empty = |code| Ok(Message::error_msg(0, hickory_proto::op::OpCode::Query, code));
    let (Gate { tenant, settings }, name) = (gate, message::plain(&question.name));
    gate.judge().lookup(&name)?;
    let strict = matches!(tenant.port.policy, Policy::Strict { .. });
    match question.kind {
        RecordType::AXFR | RecordType::IXFR => return empty(ResponseCode::Refused),
        // These offer HTTP/3 and encrypted hellos, and neither can be inspected.
        RecordType::HTTPS | RecordType::SVCB if strict => return empty(ResponseCode::NoError),
        _ => {}
    }
    let answer =
        if tenant.port.sees_target && name.strip_suffix(TEST_ZONE).is_some_and(|rest| rest.ends_with('.')) {
            Resolver::default().ask(&[(settings.target, DNS_PORT).into()], question).await
        } else {
            tenant.resolver.ask(&settings.upstream_dns, question).await
        };
    let Some(answer) = answer else { return empty(ResponseCode::ServFail) };

    // A strict policy allows the name that was asked for, wherever its aliases lead.
    if !strict {
        message::aliases(&answer.answers)
            .try_for_each(|alias| gate.judge().lookup(&message::plain(alias)).map(drop))?;
    }
    let mut grants = lock(&tenant.grants);
    for (address, ttl) in message::addresses(&question.name, &answer.answers) {
        grants.add(&name, address, ttl, Instant::now());
    }
    Ok(answer)
}

async fn read_framed(stream: &mut (impl AsyncRead + Unpin), max_bytes: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > max_bytes {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await.map(|_| message)
}
