//! A name's other ports, and the node's. Nothing in these connections names a host, so they are
//! judged by the names that the sandbox got their address for.

use std::{io, pin::pin, time::Instant};

use base::lock;
use model::policy::{Denial, Judge, Protocol, Route};
use tokio::net::TcpStream;

use crate::{
    call::Call,
    relay::{self, Relay},
};

pub const PROTOCOL: &str = "tcp";

pub async fn serve(call: Call, client: TcpStream) -> io::Result<()> {
    let name = name_for(&call).await;
    if let Err(mut refusal) = call.check(&name, false).await {
        if matches!(refusal.denial, Denial::NameNotAllowed) {
            refusal.denial = Denial::NoRule;
        }
        call.refuse(refusal);
        relay::reset(&client);
        return Ok(());
    }
    let server = call.dial(&name).await.inspect_err(|_| relay::reset(&client))?;
    let relay = Relay::new(&call.gate, &call.tie, &client, &server)?;
    // The server may be the first to speak, and waits for the end of the handshake.
    relay.outward().settle()?;
    let (outward, inward) = (relay.outward(), relay.inward());
    relay.run(pin!(outward.copy_rest()), pin!(inward.copy_rest())).await
}

/// One that is allowed if there is one, else any that the address was given for, else none.
async fn name_for(call: &Call) -> String {
    let (to, port) = (call.destination.ip(), call.destination.port());
    let allowed = || {
        let names: Vec<_> = lock(&call.gate.tenant.grants).names(to, Instant::now()).cloned().collect();
        names.into_iter().find(|name| call.gate.judge(|judge| judge.named(name, to, port)).is_ok())
    };
    let exact_names = |judge: Judge<'_>| -> Vec<String> {
        let goes_by_name = judge.packet(to, Some((Protocol::Tcp, port))) == Route::ByAddress;
        let rules = judge.policy.names().filter(|named| goes_by_name && named.ports.contains(&port));
        rules.filter_map(|named| named.domain.exact().map(String::from)).collect()
    };
    let mut untried = call.gate.judge(exact_names).into_iter();
    loop {
        if let Some(name) = allowed() {
            return name;
        }
        match untried.next() {
            Some(name) if call.look_up(&name).await.is_ok() => {}
            _ => return lock(&call.gate.tenant.grants).name_of(to).unwrap_or_default(),
        }
    }
}
