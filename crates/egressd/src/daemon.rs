//! The egressd process: its control socket and its accept loops.

use std::{
    collections::HashMap,
    fs::File,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, Weak, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base::{blocking, channel, lock};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::FutureExt;
use host::process;
use model::policy::{DNS_PORT, Denial, Grant, HTTPS_PORT, Protocol, Route};
use rustix::net::{RecvFlags, sockopt};
use rustls::RootCertStore;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Handle,
};

use crate::{
    call::Call,
    control::{Introduction, Request, Settings, Status, VERSION},
    dns,
    gate::Gate,
    http,
    log::{self, Attempt, Journal},
    packets, plain, relay,
    tenant::{Tenant, Terms},
    tls, tuning,
};

/// After a failure to accept, which is most likely for want of descriptors.
const PAUSE: Duration = Duration::from_millis(50);
/// A stalled disk may cost a log its last entries, but must not make egressd look hung.
const LAST_WRITE_TIME: Duration = Duration::from_secs(1);
/// For the connections that a change of policy has cut to be closed. The agent waits a little longer.
const CUT_TIME: Duration = Duration::from_secs(3);
/// More than the kernel queues for us.
const MAX_PACKETS_AT_ONCE: usize = 16_384;

#[derive(Default)]
struct Registry {
    settings: Option<Arc<Settings>>,
    /// By each of its addresses.
    tenants: HashMap<IpAddr, Arc<Tenant>>,
    gateway: Option<u64>,
    authorities: Option<Arc<RootCertStore>>,
}

#[derive(Default)]
struct Daemon {
    /// Each takes connections from every listener, and keeps them to their end. To hand work from
    /// thread to thread would cost more than most connections do.
    workers: Vec<Handle>,
    registry: Mutex<Registry>,
    /// Held from the read of a packet until it is in its journal.
    packet_log: Mutex<Option<OwnedFd>>,
}

/// Serves until it is killed. Standard input is the listening control socket.
/// With no `uid`, it waits for the agent to name one.
pub fn run(uid: Option<u32>) -> Result<()> {
    process::limit_file_size(log::MAX_FILE_BYTES)?;
    let uid = uid.map_or_else(await_uid, |uid| process::drop_privileges(uid).map(|()| uid))?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let workers = (0..threads).map(|_| start_worker()).collect::<io::Result<_>>()?;
    let daemon = Arc::new(Daemon { workers, ..Daemon::default() });
    let _entered = daemon.workers.first().map(Handle::enter);
    for stream in channel::connections(&channel::inherited_listener()?) {
        // An error here is one agent's lost connection; it will ask again.
        channel::answer(&stream, VERSION, |request, fds| {
            daemon.obey(request, fds).map(|()| Status::new(lock(&daemon.registry).gateway, uid))
        })
        .ok();
    }
    Ok(())
}

fn start_worker() -> io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>())).map(|_| handle)
}

fn await_uid() -> Result<u32> {
    let (listener, mut became) = (channel::inherited_listener()?, None);
    for stream in channel::connections(&listener) {
        channel::answer(&stream, VERSION, |request, _| {
            let uid = match request {
                Request::Become { uid: uid @ 1.. } => uid,
                Request::Ping => return Ok(Status::new(None, 0)),
                _ => bail!("it has just been started"),
            };
            let dropped = process::drop_privileges(uid);
            let reply =
                dropped.as_ref().map(|()| Status::new(None, uid)).map_err(|error| anyhow!("{error:#}"));
            became = Some(dropped.map(|()| uid));
            reply
        })
        .ok();
        if let Some(became) = became {
            return became;
        }
    }
    bail!("its control socket has closed")
}

impl Daemon {
    fn obey(self: &Arc<Self>, request: Request, fds: Vec<OwnedFd>) -> Result<()> {
        match request {
            Request::Become { .. } => bail!("it has its user already"),
            Request::Ping => {}
            Request::Configure(settings) => lock(&self.registry).settings = Some(settings.into()),
            Request::Trust { authorities } => {
                let decoded = authorities.iter().filter_map(|one| BASE64_STANDARD.decode(one).ok());
                lock(&self.registry).authorities = Some(roots(decoded));
            }
            Request::Listen { gateway } => {
                ensure!(lock(&self.registry).gateway.is_none(), "it is listening already");
                self.listen(fds)?;
                lock(&self.registry).gateway = Some(gateway);
            }
            Request::Add(introduction) => self.add(*introduction, fds)?,
            Request::Remove { serial } => self.remove_where(|tenant| tenant.terms().port.serial == serial),
            Request::Keep { serials } => {
                self.remove_where(|tenant| !serials.contains(&tenant.terms().port.serial))
            }
        }
        Ok(())
    }

    fn add(&self, Introduction { port, keys, is_change }: Introduction, fds: Vec<OwnedFd>) -> Result<()> {
        let is_its_predecessor =
            |known: &Terms| known.port.address == port.address && known.port.serial != port.serial;
        self.remove_where(|tenant| is_its_predecessor(&tenant.terms()));
        let mut registry = lock(&self.registry);
        let settings = registry.settings.clone().context("it has not been configured")?;
        let known = registry.tenants.get(&port.address.into()).cloned();
        let before = known.as_ref().map(|tenant| tenant.terms());
        let with_authorities = keys.and_then(|keys| {
            let own = keys.test_authority.clone().map(|one| roots([one]));
            Some((keys, own.or(registry.authorities.clone())?))
        });
        // An agent that has just started may be unable to get them from the shim.
        let kept =
            before.as_ref().filter(|before| before.port == port).and_then(|before| before.keys.clone());
        let terms = Arc::new(Terms { keys: with_authorities.or(kept), port });
        let tenant = known.unwrap_or_else(|| {
            let journal = <[OwnedFd; 2]>::try_from(fds).ok().map(|fds| Journal::new(fds.map(File::from)));
            Arc::new(Tenant::new(terms.clone(), journal, &settings))
        });
        registry.tenants.extend(terms.port.addresses().map(|address| (address, tenant.clone())));
        drop(registry);
        tenant.set_terms(terms.clone());
        let is_news = is_change || before.is_some_and(|before| before.port.revision != terms.port.revision);
        enforce(&Gate { tenant, settings }, &terms, is_news)
    }

    fn remove_where(&self, gone: impl Fn(&Tenant) -> bool) {
        self.read_packets(MAX_PACKETS_AT_ONCE);
        let removed: Vec<_> = lock(&self.registry).tenants.extract_if(|_, tenant| gone(tenant)).collect();
        removed.iter().for_each(|(_, tenant)| tenant.gone.cancel());
        let journals: Vec<_> = removed.iter().filter_map(|(_, tenant)| tenant.journal.clone()).collect();
        if !journals.is_empty() {
            let written = async {
                // Each task holds its tenant, and may log as it is cancelled.
                let holders = |tenant: &Arc<Tenant>| tenant.terms().port.addresses().count();
                while removed.iter().any(|(_, tenant)| Arc::strong_count(tenant) > holders(tenant)) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                blocking(move || journals.iter().for_each(|journal| journal.flush())).await;
            };
            Handle::current().block_on(tokio::time::timeout(LAST_WRITE_TIME, written)).ok();
        }
    }

    /// The bridge lets no sandbox use another's address, so the source says who is asking.
    fn gate_for(&self, source: IpAddr) -> Option<Gate> {
        let registry = lock(&self.registry);
        Some(Gate {
            tenant: registry.tenants.get(&source.to_canonical())?.clone(),
            settings: registry.settings.clone()?,
        })
    }

    fn listen(self: &Arc<Self>, fds: Vec<OwnedFd>) -> Result<()> {
        fds.iter().try_for_each(|fd| rustix::io::ioctl_fionbio(fd, true))?;
        let [udp, dns, http, tls, packets] =
            <[OwnedFd; 5]>::try_from(fds).map_err(|_| anyhow!("it needs five sockets"))?;
        for listener in [&dns, &http, &tls] {
            tuning::tune(listener).and_then(|()| tuning::narrow(listener))?;
            tuning::unpace(listener);
        }
        tuning::delay_acknowledgements(&http)?;
        for worker in &self.workers {
            let _entered = worker.enter();
            for listener in [&dns, &http, &tls] {
                worker.spawn(self.clone().accept(TcpListener::from_std(listener.try_clone()?.into())?));
            }
        }
        let daemon = self.clone();
        tokio::task::spawn_blocking(move || dns::udp::serve(udp.into(), |source| daemon.gate_for(source)));
        *lock(&self.packet_log) = Some(packets.try_clone()?);
        let daemon = self.clone();
        tokio::task::spawn_blocking(move || {
            while process::first_ready(&[packets.as_fd()], None).is_some() {
                daemon.read_packets(64);
            }
        });
        Ok(())
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((stream, source)) = listener.accept().await else {
                tokio::time::sleep(PAUSE).await;
                continue;
            };
            let (Some(gate), Some(destination)) =
                (self.gate_for(source.ip()), original_destination(&stream, source))
            else {
                continue;
            };
            let route =
                gate.judge(|judge| judge.packet(destination.ip(), Some((Protocol::Tcp, destination.port()))));
            let protocol = match destination.port() {
                _ if route == Route::ToNode => plain::PROTOCOL,
                DNS_PORT => "dns",
                80 => "http",
                HTTPS_PORT => "tls",
                _ => plain::PROTOCOL,
            };
            let (tenant, tie) = (gate.tenant.clone(), gate.tenant.tie(protocol));
            let call = Call { gate, destination, protocol, tie: tie.clone() };
            let Ok(permit) = tenant.connections.clone().try_acquire_owned() else {
                call.refuse(Denial::TooManyConnections.into());
                relay::reset(&stream);
                continue;
            };
            if tuning::keep_urgent_bytes_in_line(&stream).is_ok() {
                let served = match protocol {
                    "dns" => dns::serve_tcp(call, stream).boxed(),
                    "http" => http::serve(call, stream).boxed(),
                    "tls" => tls::serve(call, stream).boxed(),
                    _ => plain::serve(call, stream).boxed(),
                };
                tokio::spawn(async move {
                    tie.cut.run_until_cancelled(served).await;
                    drop((permit, tenant));
                });
            }
        }
    }

    fn read_packets(&self, at_most: usize) {
        let Some(socket) = &*lock(&self.packet_log) else { return };
        let mut buffer = [0; 4096];
        for _ in 0..at_most {
            let length = match rustix::net::recv(socket, &mut buffer, RecvFlags::empty()) {
                Ok((length, _)) => length,
                // The queue overflowed once; what is in it is good.
                Err(rustix::io::Errno::NOBUFS) => continue,
                Err(_) => return,
            };
            for packet in packets::read(&buffer[..length]) {
                if let Some(gate) = self.gate_for(packet.source) {
                    let name = lock(&gate.tenant.grants).name_of(packet.destination);
                    gate.note(packet.attempt(name), &gate.judge(|judge| packet.verdict(judge)));
                }
            }
        }
    }
}

fn roots(certificates: impl IntoIterator<Item = Vec<u8>>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.into_iter().map(Into::into));
    Arc::new(roots)
}

/// Logs a sandbox's policy if it `is_news`, and returns once nothing that it denies is under way.
fn enforce(gate: &Gate, terms: &Terms, is_news: bool) -> Result<()> {
    let (tenant, revision) = (&gate.tenant, terms.port.revision);
    if is_news && tenant.logged_revision.swap(revision, Ordering::SeqCst) != revision {
        let summary = format!("change {revision}, to {}", terms.port.policy.summary());
        gate.note(Attempt { protocol: log::POLICY.into(), ..Attempt::default() }, &Ok(Grant::Rule(summary)));
    }
    let cut =
        gate.judge(|judge| tenant.ties.cut_denied(judge, |attempt, denial| gate.note(attempt, &Err(denial))));
    let journal = tenant.journal.clone().filter(|_| is_news);
    let closed = async {
        while cut.iter().any(|tie| Weak::strong_count(tie) > 0) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    Handle::current().block_on(async {
        tokio::time::timeout(CUT_TIME, closed).await.context("a connection that is denied has not closed")?;
        if let Some(journal) = journal {
            tokio::time::timeout(LAST_WRITE_TIME, blocking(move || journal.flush())).await.ok();
        }
        Ok(())
    })
}

/// Where the sandbox was connecting to before the gateway redirected it.
fn original_destination(stream: &TcpStream, source: SocketAddr) -> Option<SocketAddr> {
    match source.ip().to_canonical() {
        IpAddr::V4(_) => sockopt::ip_original_dst(stream).ok().map(Into::into),
        IpAddr::V6(_) => sockopt::ipv6_original_dst(stream).ok().map(Into::into),
    }
}
