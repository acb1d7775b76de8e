//! The agent's side: starts egressd, and keeps it in step with the network.

use std::{
    collections::BTreeSet,
    fs::File,
    net::{TcpListener, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    process::Stdio,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base::{Fault, channel, files, lock, text};
use base64::{Engine, prelude::BASE64_STANDARD};
use host::{
    cgroup::Group,
    facts,
    layout::Layout,
    network::{Network, Wiring, any_address, netfilter},
    pem, process, shortage, tool,
};
use model::{
    config,
    network::{self, Attachment},
    policy::DNS_PORT,
};
use rustls::pki_types::CertificateDer;

use crate::{
    control::{FIRST_FEATURES, Introduction, LIVE_POLICIES, Request, Settings, Status, VERSION},
    keys::Keys,
    log,
};

/// An egressd that takes longer than this to answer is replaced.
const PATIENCE: Duration = Duration::from_secs(5);

/// systemd has to set up its confinement first, which is slow on an emulated machine.
const START_TIME: Duration = Duration::from_secs(30);

/// Room for many times the burst that the gateway allows one sandbox.
const QUERY_QUEUE_BYTES: usize = 4 << 20;

/// Gets the keys of a sandbox that has some.
pub type Recall = Box<dyn Fn(&Attachment) -> Result<Keys> + Send + Sync>;

pub struct Supervisor {
    layout: Layout,
    network: Arc<Network>,
    config: config::Network,
    cgroup: Option<Group>,
    /// What the running egressd was last told; `None` if it may know nothing. Held across each
    /// exchange, so that a restart misses no sandbox.
    told: Mutex<Option<Settings>>,
    /// Held while one is being replaced, so that its successor is not taken for one that hangs.
    replacing: Mutex<()>,
    /// When [`Self::keep_alive`] last asked, and with what result.
    last_seen: Mutex<Option<(Instant, Result<(), String>)>>,
    outdated: Mutex<Option<i32>>,
    recall: Recall,
    /// The serials of the ports whose keys could not be had. They are asked for again.
    lacking_keys: Mutex<BTreeSet<u32>>,
}

impl Supervisor {
    pub fn new(
        layout: &Layout,
        network: Arc<Network>,
        config: config::Network,
        cgroup: Option<Group>,
        recall: Recall,
    ) -> Self {
        Self {
            layout: layout.clone(),
            network,
            config,
            cgroup,
            told: Mutex::new(None),
            replacing: Mutex::default(),
            last_seen: Mutex::default(),
            outdated: Mutex::default(),
            recall,
            lacking_keys: Mutex::default(),
        }
    }

    fn socket(&self) -> PathBuf {
        self.layout.network().join("egressd.sock")
    }

    fn log(&self) -> PathBuf {
        self.layout.network().join("egressd.log")
    }

    fn call(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Status> {
        channel::call(&self.socket(), VERSION, request, fds, PATIENCE).map(|(status, _)| status).with_context(
            || match text::one_line(&files::read(&self.log()).unwrap_or_default()).as_str() {
                "" => "egressd".to_owned(),
                complaint => format!("egressd (which logged: {complaint})"),
            },
        )
    }

    /// How many attempts it has denied, and how many allowed, if it says so at once.
    pub fn verdicts(&self) -> Option<[u64; 2]> {
        const BRIEF_TIME: Duration = Duration::from_secs(1);
        channel::call::<Status>(&self.socket(), VERSION, &Request::Ping, &[], BRIEF_TIME).ok()?.0.verdicts
    }

    /// Makes sure that egressd runs, and knows every sandbox and the host's present resolvers.
    pub fn ensure(&self) -> Result<()> {
        let wiring = self.network.wiring()?;
        let mut told = lock(&self.told);
        let gateway = wiring.gateway.id()?;
        let answer = match self.call(&Request::Ping, &[]) {
            // One that the agent is unable to ask may be well, and could not be replaced either.
            Err(error) if shortage::may_explain(&error) => return Err(error),
            answer => answer.ok(),
        };
        let fresh = !answer.as_ref().is_some_and(|status| {
            (status.gateway, status.uid) == (Some(gateway), self.config.egressd_uid)
                && FIRST_FEATURES.iter().all(|name| status.features.has(name))
                && (status.features.has(LIVE_POLICIES) || self.may_keep_an_older_one())
        });
        let _replacing = fresh.then(|| lock(&self.replacing));
        if fresh {
            if told.take().is_some() {
                tracing::warn!("egressd stopped answering; starting another");
            }
            // With a unit, the question itself starts one.
            let awaits_its_user = answer.is_some_and(|status| status.uid == 0)
                && self.socket().read_link().ok() == self.config.egressd_socket;
            if !awaits_its_user {
                self.stop()?;
            }
            self.spawn()?;
        } else if told.is_none() {
            *lock(&self.outdated) = process::running_another_program(self.recognizer());
        }

        let settings = self.settings(&wiring);
        let previous = told.take();
        if previous.as_ref() != Some(&settings) {
            self.call(&Request::Configure(settings.clone().into()), &[])?;
        }
        let (mut ports, lacking) = (self.network.ports(), std::mem::take(&mut *lock(&self.lacking_keys)));
        if previous.is_none() {
            self.call(&Request::Keep { serials: ports.iter().map(|port| port.serial).collect() }, &[])?;
        } else {
            ports.retain(|port| lacking.contains(&port.serial));
        }
        if ports.iter().any(|port| port.sandbox.is_some() && port.policy.decrypts()) {
            self.trust().unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        for port in &ports {
            let keys = (port.sandbox.is_some() && port.policy.decrypts()).then(|| (self.recall)(port).ok());
            lock(&self.lacking_keys).extend(matches!(keys, Some(None)).then_some(port.serial));
            self.introduce(port, keys.flatten(), false)?;
        }
        if fresh {
            let sockets = wiring.gateway.enter(listeners).context("cannot listen in the gateway")?;
            self.call(&Request::Listen { gateway }, &sockets.each_ref().map(AsFd::as_fd))?;
        }
        *told = Some(settings);
        Ok(())
    }

    /// To replace it would cut the connections that go through it.
    fn may_keep_an_older_one(&self) -> bool {
        let relies_on_it = |port: &Attachment| port.sandbox.is_some() && port.policy.names().next().is_some();
        self.config.upstream_proxy.is_none() && self.network.ports().iter().any(relies_on_it)
    }

    /// Fails if egressd is too old for a change of policy, or for a rule that the wire cannot express.
    pub fn check_current(&self) -> Result<()> {
        // One that does not answer is about to be replaced.
        let is_older = self.call(&Request::Ping, &[]).is_ok_and(|status| !status.features.has(LIVE_POLICIES));
        let kill = self
            .outdated()
            .map(|pid| format!("; to replace it now, which cuts their connections: sudo kill -9 {pid}"));
        let mend = format!(
            "it is replaced when the sandboxes with domain rules have ended{}",
            kill.unwrap_or_default()
        );
        anyhow::ensure!(!is_older, Fault::new("egressd is from before the last upgrade", mend));
        Ok(())
    }

    /// Read afresh, so that a change to them needs no restart.
    pub fn authorities(&self) -> Result<Vec<CertificateDer<'static>>> {
        pem::system_authorities(self.config.extra_ca_file.as_deref()).context("network.extra_ca_file")
    }

    fn trust(&self) -> Result<()> {
        let authorities = self.authorities()?.iter().map(|one| BASE64_STANDARD.encode(one)).collect();
        self.call(&Request::Trust { authorities }, &[]).map(drop)
    }

    /// [`Self::ensure`] for the checks of all sandboxes, which share one answer a second.
    pub fn keep_alive(&self) -> Result<()> {
        let mut last_seen = lock(&self.last_seen);
        last_seen.take_if(|(at, _)| at.elapsed() >= Duration::from_secs(1));
        let (_, result) = last_seen.get_or_insert_with(|| {
            let result = self.revive().map_err(|error| format!("{error:#}"));
            (Instant::now(), result)
        });
        result.clone().map_err(anyhow::Error::msg)
    }

    /// While egressd is well, this takes no lock that a slow `nft` may be holding.
    fn revive(&self) -> Result<()> {
        let asked = Instant::now();
        // One that listens has been told everything.
        if self.call(&Request::Ping, &[]).is_ok_and(|status| status.gateway.is_some()) {
            return Ok(());
        }
        // One that hangs is not waited for a second time, here or by another caller.
        if asked.elapsed() >= PATIENCE
            && let Ok(_nobody_is_replacing_it) = self.replacing.try_lock()
        {
            self.stop()?;
        }
        self.ensure()
    }

    fn settings(&self, wiring: &Wiring) -> Settings {
        let config = &self.config;
        Settings {
            upstream_dns: if config.upstream_dns.is_empty() {
                facts::resolvers()
            } else {
                config.upstream_dns.clone()
            },
            target: wiring.target_address,
            site: self.network.site(),
            refuse_encrypted_hello: config.refuse_encrypted_hello,
            idle_timeout: config.idle_timeout,
            max_buffered: config.max_buffered,
            max_connections: config.max_connections,
            max_queries_per_second: config.max_dns_queries_per_second,
            max_decrypted_connections: config.max_decrypted_connections,
            search_list: self.network.search_list(),
            proxy: config.upstream_proxy.clone(),
            proxy_by_name: config.upstream_proxy_by_name,
        }
    }

    fn spawn(&self) -> Result<()> {
        *lock(&self.outdated) = None;
        if let Some(unit) = &self.config.egressd_socket {
            files::remove(&self.socket())?;
            // The link tells the next agent where this egressd is, whatever its own settings.
            std::os::unix::fs::symlink(unit, self.socket()).context("cannot link to egressd's socket")?;
            let started = channel::call::<Status>(
                unit,
                VERSION,
                &Request::Become { uid: self.config.egressd_uid },
                &[],
                START_TIME,
            );
            return started.map(drop).map_err(|error| {
                let mend = "see `journalctl -u holdfast-egressd`, and then: sudo systemctl restart holdfast-egressd.socket";
                Fault::new(format!("egressd's unit does not answer at {}: {error:#}", unit.display()), mend).into()
            });
        }
        let mut command = tool::own_command("egressd");
        command.arg(self.socket()).arg(self.config.egressd_uid.to_string());
        command
            .stdin(channel::listen(&self.socket())?)
            .stdout(Stdio::null())
            .stderr(File::create(self.log())?);
        process::spawn_daemon(command, self.cgroup.as_ref().filter(|group| group.exists())).context("egressd")
    }

    /// egressd can open no file of its own, so it is given the log's. Traffic does not depend on them.
    fn introduce(&self, port: &Attachment, keys: Option<Keys>, is_change: bool) -> Result<()> {
        let opened = port.sandbox.iter().map(|id| log::open(&self.layout.egress_log(id)));
        let files: Vec<File> = opened
            .filter_map(|files| files.inspect_err(|error| tracing::warn!("{error:#}")).ok())
            .flatten()
            .collect();
        let request = Request::Add(Introduction { port: port.clone(), keys, is_change }.into());
        self.call(&request, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>()).map(drop)
    }

    /// For a port that egressd knows, it returns once all that the policy denies has been cut.
    pub fn add(&self, port: &Attachment, keys: Option<&Keys>) -> Result<()> {
        let add = || {
            let _in_step = lock(&self.told);
            if keys.is_some() && port.sandbox.is_some() {
                self.trust()?;
            }
            self.introduce(port, keys.cloned(), port.revision > 0)
        };
        add().or_else(|_| self.ensure().and_then(|()| add()))
    }

    /// Closes the sandbox's connections, completes its log and forgets its DNS answers.
    pub fn remove(&self, port: &Attachment) {
        let mut told = lock(&self.told);
        if self.call(&Request::Remove { serial: port.serial }, &[]).is_err() {
            *told = None;
        }
    }

    /// Tells our egressd by its command line, whether the agent or systemd has started it.
    fn recognizer(&self) -> impl Fn(&[String]) -> bool {
        let sockets =
            [Some(self.socket()), self.socket().read_link().ok(), self.config.egressd_socket.clone()];
        move |arguments| matches!(arguments, [_, role, path, ..] if role == "egressd" && sockets.contains(&Some(path.into())))
    }

    /// The process id of an egressd that an earlier agent started from another program than this one.
    pub fn outdated(&self) -> Option<i32> {
        *lock(&self.outdated)
    }

    pub fn stop(&self) -> Result<()> {
        process::kill_strays(self.recognizer())?;
        *lock(&self.outdated) = None;
        files::remove(&self.socket())?;
        files::remove(&self.log())
    }
}

fn listeners() -> Result<[OwnedFd; 5]> {
    let any = any_address();
    let tcp = |port: u16| -> Result<OwnedFd> {
        let listener = TcpListener::bind((any, port))?;
        rustix::net::listen(&listener, 4096)?;
        Ok(listener.into())
    };
    let udp = UdpSocket::bind((any, DNS_PORT))?;
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&udp, QUERY_QUEUE_BYTES).ok();
    Ok([
        udp.into(),
        tcp(DNS_PORT)?,
        tcp(network::HTTP_PORT)?,
        tcp(network::TLS_PORT)?,
        netfilter::packet_log()?,
    ])
}
