//! Port 443: read the name in the ClientHello, then pass everything on untouched, unless that name is to be inspected.

pub mod hello;

use std::{io, pin::pin};

use model::policy::Denial;
use tokio::net::TcpStream;

use crate::{
    call::{Call, Refusal},
    inspect::{self, Place},
    intake::{self, FIRST_SILENCE, Held},
    relay::{self, Relay},
};

/// A fatal `access_denied` alert, which clients report in words.
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub async fn serve(call: Call, client: TcpStream) -> io::Result<()> {
    let records = intake::gather(&client, &call.gate.tenant, hello::Records::default(), FIRST_SILENCE);
    let Some(records) = records.await? else { return Ok(()) };
    let (name, records) = match admit(&call, records).await {
        Ok((name, records, None)) => (name, records),
        Ok((name, records, Some(place))) => {
            return Box::pin(inspect::serve(call, client, name, records, place)).await;
        }
        Err(refusal) => {
            call.refuse(refusal);
            return relay::turn_away(&client, &ACCESS_DENIED).await;
        }
    };
    let server = call.dial(&name).await.inspect_err(|_| relay::reset(&client))?;
    let relay = Relay::new(&call.gate, &call.tie, &client, &server)?;
    let outward = pin!(async {
        relay.outward().send(&records.bytes).await?;
        drop(records);
        relay.outward().copy_rest().await
    });
    let inward = relay.inward();
    relay.run(outward, pin!(inward.copy_rest())).await
}

async fn admit(call: &Call, records: Result<Held, Denial>) -> Result<(String, Held, Option<Place>), Refusal> {
    let records = records?;
    let hello = hello::read(&records.bytes)?;
    let name = hello.name.ok_or(Denial::NoName)?;
    if hello.may_hide_a_name && call.gate.settings.refuse_encrypted_hello {
        return Err(Refusal { host: Some(name), denial: Denial::EncryptedHello });
    }
    inspect::admit(call, &name).await.map(|place| (name, records, place))
}

/// The first bytes that a real TLS client sends to `name`.
pub fn client_hello(name: &str) -> anyhow::Result<Vec<u8>> {
    let config = host::crypto::client(rustls::RootCertStore::empty().into())?;
    let mut bytes = Vec::new();
    rustls::ClientConnection::new(config.into(), name.to_owned().try_into()?)?.write_tls(&mut bytes)?;
    Ok(bytes)
}
