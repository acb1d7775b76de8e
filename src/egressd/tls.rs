//! Port 443: read the name in the ClientHello, then pass everything on untouched.

use std::{io, net::SocketAddr};

use rustls::server::Acceptor;
use tokio::{io::AsyncBufReadExt, net::TcpStream, time::timeout};

use super::{
    gate::{Denial, Gate, dial},
    relay::{self, HEAD_TIME, MAX_HEAD_BYTES, Reader, Relay},
};

/// A fatal `access_denied` alert, which clients report in words.
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub async fn serve(gate: Gate, client: TcpStream, destination: SocketAddr) -> io::Result<()> {
    let (mut from_client, mut to_client) = relay::split(client);
    let mut hello = Hello::default();
    let verdict = match timeout(HEAD_TIME, read_name(&mut from_client, &mut hello)).await?? {
        Ok(name) => gate.check(&name, destination).await,
        Err(denial) => Err(denial),
    };
    if verdict.is_err() {
        return relay::refuse(from_client, to_client, &ACCESS_DENIED).await;
    }
    let (mut from_server, mut to_server) = relay::split(dial(destination).await?);
    let relay = Relay::new();
    relay.send(&mut to_server, &hello.bytes).await?;
    drop(hello);
    relay
        .run(
            relay.copy_rest(&mut from_client, &mut to_server),
            relay.copy_rest(&mut from_server, &mut to_client),
        )
        .await
}

async fn read_name(from: &mut Reader, hello: &mut Hello) -> io::Result<Result<String, Denial>> {
    loop {
        let bytes = from.fill_buf().await?;
        let length = bytes.len();
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let name = hello.feed(bytes).transpose();
        from.consume(length);
        if let Some(name) = name {
            return Ok(name);
        }
    }
}

/// A ClientHello that arrives in any number of segments and records. Pure.
#[derive(Default)]
struct Hello {
    acceptor: Acceptor,
    /// Everything fed so far, to be replayed to the server.
    bytes: Vec<u8>,
}

impl Hello {
    /// The server's name, or `None` if more bytes are needed.
    fn feed(&mut self, mut bytes: &[u8]) -> Result<Option<String>, Denial> {
        const NOT_TLS: Denial = Denial::Malformed("it is not a TLS ClientHello of at most 64 KiB");
        self.bytes.extend(bytes);
        while !bytes.is_empty() {
            self.acceptor.read_tls(&mut bytes).ok().filter(|read| *read > 0).ok_or(NOT_TLS)?;
            if let Some(accepted) = self.acceptor.accept().map_err(|_| NOT_TLS)? {
                let name = accepted
                    .client_hello()
                    .server_name()
                    .map(|name| name.trim_end_matches('.').to_lowercase());
                return name.map(Some).ok_or(Denial::NoName);
            }
        }
        if self.bytes.len() > MAX_HEAD_BYTES { Err(NOT_TLS) } else { Ok(None) }
    }
}

/// The first bytes that a real TLS client sends to `name`.
pub fn client_hello(name: &str) -> anyhow::Result<Vec<u8>> {
    let config = rustls::ClientConfig::builder_with_provider(crate::crypto::provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let mut bytes = Vec::new();
    rustls::ClientConnection::new(config.into(), name.to_owned().try_into()?)?.write_tls(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_is_found_at_every_split_point() {
        let bytes = client_hello("API.test").unwrap();
        for at in 0..bytes.len() {
            let mut hello = Hello::default();
            assert_eq!(hello.feed(&bytes[..at]), Ok(None));
            assert_eq!(hello.feed(&bytes[at..]), Ok(Some("api.test".into())));
            assert_eq!(hello.bytes, bytes);
        }
    }

    #[test]
    fn a_hello_without_a_name_and_other_protocols_are_denied() {
        assert_eq!(Hello::default().feed(&client_hello("192.0.2.1").unwrap()), Err(Denial::NoName));
        assert!(matches!(Hello::default().feed(b"SSH-2.0-OpenSSH\r\n"), Err(Denial::Malformed(_))));
    }
}
