//! The far side of the egress tests: servers in a namespace of the agent's own, reached through
//! the gateway and the host like any outside address. What arrives here decides those tests.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use base::lock;
use egressd::{Keys, dns};
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record, RecordType},
};
use host::network::{Wiring, any_address};
use model::{
    network::twin,
    policy::{DNS_PORT, HTTPS_PORT},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
    task::JoinSet,
};
use tokio_rustls::LazyConfigAcceptor;

/// The tests' policies grant the first of these, and not the second.
pub const OPEN_PORT: u16 = 7000;
pub const OTHER_PORT: u16 = 7001;
/// A name with this label resolves to an address that is not the target's.
pub const ELSEWHERE: &str = "elsewhere";
/// A name with this label is served with real TLS, by [`Target::authority`].
pub const SECURE: &str = "secure";
/// With this one too, its certificate is from an authority that nobody trusts.
pub const IMPOSTOR: &str = "impostor";
pub const GREETING: &str = "hello from holdfast's test target\n";

const MAX_CONNECTIONS: usize = 64;
const READ_BYTES: usize = 2048;

/// For each token that a test is waiting for, the ports that it has arrived on.
type Arrivals = Arc<Mutex<HashMap<String, Vec<u16>>>>;

#[derive(Default)]
pub struct Target {
    arrivals: Arrivals,
    pub authority: Arc<Mutex<Option<Keys>>>,
    /// The namespace being served, and the tasks that do so.
    servers: Mutex<Option<(u64, JoinSet<()>)>>,
}

impl Target {
    pub fn serve(&self, wiring: &Wiring) -> Result<()> {
        let (mut servers, id) = (lock(&self.servers), wiring.target.id()?);
        if servers.as_ref().is_some_and(|(served, _)| *served == id) {
            return Ok(());
        }
        let (address, mut tasks) = (wiring.target_address, JoinSet::new());
        let listen = || {
            let any = any_address();
            for port in [DNS_PORT, 80, 443, OPEN_PORT, OTHER_PORT] {
                let (tcp, udp) = (TcpListener::bind((any, port))?, UdpSocket::bind((any, port))?);
                tcp.set_nonblocking(true).and(udp.set_nonblocking(true))?;
                let server = Server {
                    address,
                    port,
                    arrivals: self.arrivals.clone(),
                    authority: self.authority.clone(),
                };
                tasks.spawn(server.clone().accept(tcp.try_into()?));
                tasks.spawn(server.receive(udp.try_into()?));
            }
            Ok(())
        };
        wiring.target.enter(listen).context("cannot start the test target")?;
        *servers = Some((id, tasks));
        Ok(())
    }

    pub fn expect(&self, token: &str) {
        lock(&self.arrivals).insert(token.into(), Vec::new());
    }

    /// The ports on which `token` has arrived. It is no longer looked for after this.
    pub fn collect(&self, token: &str) -> Vec<u16> {
        lock(&self.arrivals).remove(token).unwrap_or_default()
    }
}

fn mentions(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[derive(Clone)]
struct Server {
    address: Ipv4Addr,
    port: u16,
    arrivals: Arrivals,
    authority: Arc<Mutex<Option<Keys>>>,
}

impl Server {
    fn note(&self, bytes: &[u8]) {
        for (token, ports) in lock(&self.arrivals).iter_mut() {
            if mentions(bytes, token) && !ports.contains(&self.port) {
                ports.push(self.port);
            }
        }
    }

    /// Whatever a client sends, it gets the same HTTP response.
    async fn accept(self, listener: tokio::net::TcpListener) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let server = self.clone();
            tokio::spawn(tokio::time::timeout(Duration::from_secs(5), async move {
                let _permit = permit;
                server.attend(stream).await
            }));
        }
    }

    async fn attend(&self, stream: TcpStream) -> Result<()> {
        let mut first = [0; READ_BYTES];
        stream.peek(&mut first).await?;
        if self.port != HTTPS_PORT || !mentions(&first, &format!(".{SECURE}.")) {
            return self.greet(stream).await;
        }
        let handshake = LazyConfigAcceptor::new(Default::default(), stream).await?;
        let name = handshake.client_hello().server_name().unwrap_or_default().to_owned();
        let own = lock(&self.authority).clone().filter(|_| !name.starts_with(IMPOSTOR));
        let config = own.map_or_else(|| Keys::new(IMPOSTOR), Ok)?.server_for(&name)?;
        self.greet(handshake.into_stream(config.into()).await?).await
    }

    async fn greet(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let mut request = [0; READ_BYTES];
        let length = stream.read(&mut request).await?;
        self.note(&request[..length]);
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close", GREETING.len());
        stream.write_all(format!("{head}\r\n\r\n{GREETING}").as_bytes()).await?;
        Ok(stream.flush().await?)
    }

    async fn receive(self, socket: tokio::net::UdpSocket) {
        let mut buffer = [0; READ_BYTES];
        loop {
            let Ok((length, source)) = socket.recv_from(&mut buffer).await else { continue };
            self.note(&buffer[..length]);
            let reply =
                if self.port == DNS_PORT { self.resolve(&buffer[..length]) } else { Some(GREETING.into()) };
            reply.and_then(|reply| socket.try_send_to(&reply, source).ok());
        }
    }

    fn resolve(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = dns::parse_query(query)?;
        let (question, mut reply) = (query.queries.first()?, dns::reply_to(&query, ResponseCode::NoError));
        let elsewhere = question.name.iter().any(|label| label == ELSEWHERE.as_bytes());
        let address = Ipv4Addr::from_bits(self.address.to_bits() + u32::from(elsewhere));
        let data = match question.query_type {
            RecordType::A => Some(RData::A(address.into())),
            RecordType::AAAA => Some(RData::AAAA(twin(address).addr().into())),
            _ => None,
        };
        reply.add_answers(data.map(|data| Record::from_rdata(question.name.clone(), 1, data)));
        reply.to_vec().ok()
    }
}
