//! Connecting by way of `network.upstream_proxy`.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use model::config::Proxy;
use tokio::sync::Mutex;

use crate::{
    intake::{self, Delimiter, Held},
    race,
    relay::{self, Server},
    tenant::Tenant,
};

/// The C library's resolver blocks a thread, so it is asked seldom, and by one connection at a time.
const LOOKUP_LIFE: Duration = Duration::from_secs(30);

async fn addresses(proxy: &Proxy) -> io::Result<Vec<SocketAddr>> {
    static KNOWN: Mutex<Option<(String, Instant, Vec<SocketAddr>)>> = Mutex::const_new(None);
    let mut known = KNOWN.lock().await;
    if let Some((.., found)) =
        known.as_ref().filter(|(of, at, _)| *of == proxy.address && at.elapsed() < LOOKUP_LIFE)
    {
        return Ok(found.clone());
    }
    let found = tokio::net::lookup_host(&proxy.address).await?.collect();
    Ok(known.insert((proxy.address.clone(), Instant::now(), found)).2.clone())
}

struct Reply;

impl Delimiter for Reply {
    fn end(&mut self, bytes: &[u8]) -> Result<Option<usize>, model::policy::Denial> {
        Ok(bytes.windows(4).position(|four| four == b"\r\n\r\n").map(|at| at + 4))
    }
}

/// `target` is `HOST:PORT`, and has been checked. No byte of the server's is taken.
pub async fn connect(proxy: &Proxy, target: &str, tenant: &Tenant) -> io::Result<Server> {
    let tunnel = async {
        let attempts = addresses(proxy).await?.into_iter().map(relay::connect).collect();
        let server = race::first_success(attempts, race::CONNECT_HEAD_START).await?;
        let login = proxy
            .login
            .as_ref()
            .map(|login| format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login)));
        let request =
            format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", login.unwrap_or_default());
        relay::write_all(&server.stream, request.as_bytes()).await?;
        let mut reply = Held::default();
        intake::gather_into(&mut reply, &server.stream, tenant, Reply).await?.map_err(io::Error::other)?;
        let status = reply
            .bytes
            .split(|byte| *byte == b' ')
            .nth(1)
            .and_then(|code| hyper::StatusCode::from_bytes(code).ok());
        match status.ok_or_else(|| io::Error::other("its answer is not HTTP"))? {
            status if status.is_success() => Ok(server),
            status => Err(io::Error::other(format!("it answers CONNECT with {status}"))),
        }
    };
    tunnel.await.map_err(|error: io::Error| io::Error::other(format!("network.upstream_proxy: {error}")))
}
