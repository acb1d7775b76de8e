//! The egressd process: its control socket and its accept loops.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr, SocketAddrV4},
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::{getsockopt, sockopt::OriginalDst};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::{
    control::{Request, Settings, Standing, VERSION},
    dns,
    gate::Gate,
    http,
    tenant::Tenant,
    tls,
};
use crate::host::{channel, lock, process};

#[derive(Default)]
struct Registry {
    settings: Option<Arc<Settings>>,
    tenants: HashMap<IpAddr, Arc<Tenant>>,
    gateway: Option<u64>,
}

#[derive(Clone, Default)]
struct Daemon(Arc<Mutex<Registry>>);

/// Serves until it is killed. Standard input is the listening control socket.
pub fn run(uid: u32) -> Result<()> {
    process::drop_privileges(uid)?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let _entered = runtime.enter();
    let daemon = Daemon::default();
    for stream in channel::inherited_listener()?.incoming() {
        // An error here is one agent's lost connection; it will ask again.
        let Ok(stream) = stream.inspect_err(|_| std::thread::sleep(Duration::from_millis(50))) else {
            continue;
        };
        channel::answer(&stream, VERSION, |request, fds| {
            daemon.obey(request, fds).map(|gateway| Standing { gateway, uid })
        })
        .ok();
    }
    Ok(())
}

impl Registry {
    fn remove_where(&mut self, gone: impl Fn(&Tenant) -> bool) {
        self.tenants.extract_if(|_, tenant| gone(tenant)).for_each(|(_, tenant)| tenant.gone.cancel());
    }
}

impl Daemon {
    fn obey(&self, request: Request, fds: Vec<OwnedFd>) -> Result<Option<u64>> {
        let mut registry = lock(&self.0);
        match request {
            Request::Ping => {}
            Request::Configure(settings) => registry.settings = Some(Arc::new(settings)),
            Request::Listen { gateway } => {
                ensure!(registry.gateway.is_none(), "it is listening already");
                self.listen(fds)?;
                registry.gateway = Some(gateway);
            }
            Request::Add(port) => {
                let settings = registry.settings.clone().context("it has not been configured")?;
                registry.remove_where(|tenant| tenant.port.address == port.address && tenant.port != port);
                registry
                    .tenants
                    .entry(port.address.into())
                    .or_insert_with(|| Arc::new(Tenant::new(port, &settings)));
            }
            Request::Remove { serial } => registry.remove_where(|tenant| tenant.port.serial == serial),
            Request::Keep { serials } => {
                registry.remove_where(|tenant| !serials.contains(&tenant.port.serial))
            }
        }
        Ok(registry.gateway)
    }

    /// The bridge lets no sandbox use another's address, so the source says who is asking.
    fn gate_for(&self, source: SocketAddr) -> Option<Gate> {
        let registry = lock(&self.0);
        Some(Gate {
            tenant: registry.tenants.get(&source.ip())?.clone(),
            settings: registry.settings.clone()?,
        })
    }

    fn listen(&self, fds: Vec<OwnedFd>) -> Result<()> {
        fds.iter().try_for_each(|fd| rustix::io::ioctl_fionbio(fd, true))?;
        let [udp, dns, http, tls] =
            <[OwnedFd; 4]>::try_from(fds).map_err(|_| anyhow!("it needs four sockets"))?;
        let tcp = |fd: OwnedFd| TcpListener::from_std(fd.into());
        tokio::spawn(self.clone().receive(Arc::new(UdpSocket::from_std(udp.into())?)));
        tokio::spawn(self.clone().accept(tcp(dns)?, |gate, stream, _| dns::serve_tcp(gate, stream)));
        tokio::spawn(self.clone().accept(tcp(http)?, http::serve));
        tokio::spawn(self.clone().accept(tcp(tls)?, tls::serve));
        Ok(())
    }

    async fn accept<F>(self, listener: TcpListener, serve: fn(Gate, TcpStream, SocketAddr) -> F)
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        loop {
            let Ok((stream, source)) = listener.accept().await else {
                // Out of descriptors, most likely. Connections that end will free some.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (Some(gate), Some(destination)) = (self.gate_for(source), original_destination(&stream))
            else {
                continue;
            };
            let Ok(permit) = gate.tenant.connections.clone().try_acquire_owned() else { continue };
            stream.set_nodelay(true).ok();
            let gone = gate.tenant.gone.clone();
            tokio::spawn(async move {
                gone.run_until_cancelled(serve(gate, stream, destination)).await;
                drop(permit);
            });
        }
    }

    async fn receive(self, socket: Arc<UdpSocket>) {
        let mut buffer = vec![0; dns::MAX_QUERY_BYTES];
        loop {
            let Ok((length, source)) = socket.recv_from(&mut buffer).await else { continue };
            let Some(gate) = self.gate_for(source) else { continue };
            let query = buffer[..length].to_vec();
            let Some(permit) = gate.tenant.admit_query() else {
                dns::too_many(&query).and_then(|reply| socket.try_send_to(&reply, source).ok());
                continue;
            };
            let socket = socket.clone();
            tokio::spawn(async move {
                let reply = gate
                    .tenant
                    .gone
                    .run_until_cancelled(dns::answer(&gate, &query, dns::Transport::Udp))
                    .await;
                reply.flatten().and_then(|reply| socket.try_send_to(&reply, source).ok());
                drop(permit);
            });
        }
    }
}

/// Where the sandbox was connecting to before the gateway redirected it.
fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let raw = getsockopt(stream, OriginalDst).ok()?;
    Some(SocketAddrV4::new(u32::from_be(raw.sin_addr.s_addr).into(), u16::from_be(raw.sin_port)).into())
}
