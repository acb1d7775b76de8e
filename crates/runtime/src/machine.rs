//! Making one sandbox on the host, and unmaking it. All of this blocks.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use base::{Fault, files, lock};
use egressd::Supervisor;
use host::{
    blanks::Blanks,
    cgroup::{Group, Tree},
    clock, facts,
    layout::Layout,
    mount::{self, Overlay},
    network::{Netns, Network},
    process, shortage,
};
use image::{Images, names::Names};
use model::{
    cgroup::Limits,
    config::Config,
    network::Attachment,
    policy::Policy,
    sandbox::{
        BootFault, Ending, Exit, Kind, Processes, Record,
        lease::Lease,
        mounts::{self, Source},
    },
};

use crate::{
    Budget, bundle, output,
    root::{self, Root},
    runsc::{self, Runtime},
    shim::{self, Launch, Restore, Shim},
};

/// A self-test ends within this time even if the agent dies; the contract allows 60 s in all.
const SELF_TEST_LEASE: Duration = Duration::from_secs(50);
/// Many times what a boot takes on a healthy machine.
const SLOW_BOOT_TIME: Duration = Duration::from_secs(10);
const RESTORE_SIDECARS: &str = "put the gvisor-bin/ of the same release beside runsc, readable by all; \
    holdfast's install-runsc script does that";
const SEE_THE_KERNEL: &str = "remove that cause; `sudo dmesg` may say more about it";

/// The parts of the host that sandboxes are made from.
pub struct Machine {
    pub config: Arc<Config>,
    pub layout: Layout,
    pub runtime: Runtime,
    pub images: Images,
    pub network: Arc<Network>,
    pub egressd: Supervisor,
    pub cgroups: Option<Tree>,
    /// Written at the first boot, since the disk may take nothing when the agent starts.
    helper_layer: Mutex<Option<PathBuf>>,
    blanks: Blanks,
}

impl Machine {
    /// `ports` are those of the sandboxes that an earlier agent left.
    pub fn new(config: Arc<Config>, layout: Layout, names: Arc<dyn Names>, ports: Vec<Attachment>) -> Self {
        let cgroups = Tree::locate(config.cgroup.as_deref(), &layout.instance);
        let network = Arc::new(Network::new(&layout, config.network.clone(), ports));
        let sandboxes = layout.clone();
        let recall = move |port: &Attachment| {
            let shim = Shim(sandboxes.sandbox(port.sandbox.as_deref().context("it is no sandbox's")?));
            shim.recall(port.revision)?.context("its shim has no keys")
        };
        Self {
            runtime: Runtime::new(config.runsc.clone(), config.runsc_platform.clone()),
            images: Images::new(layout.clone(), config.clone(), names),
            egressd: Supervisor::new(
                &layout,
                network.clone(),
                config.network.clone(),
                cgroups.as_ref().map(Tree::system),
                Box::new(recall),
            ),
            helper_layer: Mutex::default(),
            blanks: Blanks::default(),
            network,
            cgroups,
            layout,
            config,
        }
    }

    pub(crate) fn helper_layer(&self) -> Result<PathBuf> {
        let mut layer = lock(&self.helper_layer);
        let installed = layer.take().map_or_else(|| root::install_helper(&self.layout.helpers()), Ok)?;
        Ok(layer.insert(installed).clone())
    }

    pub fn has_controller(&self, name: &str) -> bool {
        self.cgroups.as_ref().is_some_and(|tree| tree.sandboxes().offers(name))
    }

    pub fn budget(&self) -> Result<Budget> {
        Budget::measure(
            &self.config.capacity,
            &self.layout.root,
            self.cgroups.as_ref().filter(|_| self.has_controller("memory")),
        )
    }

    pub fn prepare_cgroups(&self) -> Result<()> {
        let Some(tree) = &self.cgroups else { return Ok(()) };
        tree.prepare(
            Budget::measure(&self.config.capacity, &self.layout.root, Some(tree))?.allocatable.memory_bytes,
        )
    }

    pub fn shim(&self, id: &str) -> Shim {
        Shim(self.layout.sandbox(id))
    }

    /// Gives a port a namespace at `path`, with egressd ready for it before its link is.
    pub fn connect(&self, port: &Attachment, path: &std::path::Path) -> Result<Netns> {
        let namespace = self.network.lay(port, path)?;
        self.open(port).map(|()| namespace)
    }

    fn open(&self, port: &Attachment) -> Result<()> {
        self.egressd.add(port, None)?;
        self.network.open(port)
    }

    pub fn disconnect(&self, port: &Attachment, path: &std::path::Path) -> Result<()> {
        self.egressd.remove(port);
        self.network.detach(port, path)
    }

    /// Names a new sandbox's cgroup and reserves its address. Nothing is made yet.
    pub fn place(&self, record: &mut Record) -> Result<()> {
        let is_self_test = record.kind == Kind::SelfTest;
        let parent =
            self.cgroups.as_ref().map(|tree| if is_self_test { tree.self_tests() } else { tree.sandboxes() });
        record.cgroup = parent.filter(Group::exists).map(|parent| parent.child(&record.id).0);
        if record.spec.has_link() {
            let sees_target = is_self_test || self.config.network.expose_test_target;
            let (policy, log) =
                (record.spec.request.policy.clone(), (!is_self_test).then(|| record.id.clone()));
            record.port = Some(self.network.reserve(policy, sees_target, log)?);
        }
        Ok(())
    }

    /// Undoes [`Self::place`].
    pub fn discard(&self, record: &Record) {
        if let Some(port) = &record.port {
            self.network.unreserve(port);
            self.egressd.remove(port);
        }
    }

    /// Makes everything and boots gVisor. Nothing of the image has run when this returns.
    pub fn boot(&self, record: &Record, lease: &dyn Fn() -> Lease) -> Result<Processes> {
        let runsc = self.runtime.current()?;
        let shim = self.shim(&record.id);
        let (dir, root, netns) = (&shim.0, Root::within(&shim.0), shim.netns());
        let restore = record.restored_from().map(|id| self.restorable(id)).transpose()?;
        files::make_dir(dir)?;
        if let Some(group) = &group_of(record) {
            group.create()?;
            group.limit(limits(record, group))?;
        }
        let (network, name_servers) = match &record.port {
            Some(_) => ("--network=sandbox", vec![self.network.gateway_address().into()]),
            None if record.spec.request.host_network => {
                ("--network=host", facts::resolvers().iter().map(SocketAddr::ip).collect())
            }
            None => ("--network=none", vec![Ipv4Addr::LOCALHOST.into()]),
        };
        let mut resolv_conf: String =
            name_servers.iter().map(|server: &IpAddr| format!("nameserver {server}\n")).collect();
        let search_list = if record.spec.request.policy == Policy::DenyAll {
            Vec::new()
        } else {
            self.network.search_list()
        };
        resolv_conf.extend((!search_list.is_empty()).then(|| format!("search {}\n", search_list.join(" "))));
        let sources: Vec<_> = mounts::views(dir, record.mounts.len()).collect();

        let request = &record.spec.request;
        let further_flags = [
            Some(network),
            (!request.read_only && self.runtime.splits_hard_links(&runsc)).then_some("--file-access=shared"),
            request.setup.allow_new_privileges.then_some("--allow-suid"),
            // Older builds would refuse a checkpoint for any connection, and leave that connection hanging.
            (record.port.is_some() && runsc.knows_disconnect).then_some("--net-disconnect-ok"),
        ];
        let launch = || Launch {
            id: record.id.clone(),
            runsc: runsc.path.clone(),
            flags: runsc
                .flags
                .iter()
                .cloned()
                .chain(further_flags.into_iter().flatten().map(String::from))
                .collect(),
            runsc_digest: Some(runsc.digest()),
            restore: restore.clone(),
            cgroup: group_of(record),
            own_cgroup: self.cgroups.as_ref().map(Tree::system).filter(Group::exists),
            hide_sysctls: record.port.is_some() && runsc.needs_hidden_sysctls(),
            refuse_barriers: runsc.registers_needlessly,
            memory_bytes: request.limits.memory_bytes,
            cpus: request.limits.cpu_milli.and_then(|milli| milli.div_ceil(1000).try_into().ok()),
            is_pooled: record.is_pooled(),
            max_output_bytes: self.config.sandbox.max_output,
            lease_deadline: if record.kind == Kind::SelfTest {
                Some(clock::uptime() + SELF_TEST_LEASE)
            } else {
                lease().0
            },
        };
        let first = launch();
        // The shim gets ready while the rest is made.
        process::side_by_side(
            || self.mount(record, &root, &sources, &resolv_conf),
            || {
                shim.spawn(&first)?;
                record.port.as_ref().map(|port| self.network.lay(port, &netns)).transpose().map(drop)
            },
        )
        .map_err(|error| {
            // runsc has not run yet, so a self-test must not send the operator to it.
            if record.kind == Kind::SelfTest {
                Fault::from_error(&error, SEE_THE_KERNEL).into()
            } else {
                error
            }
        })?;
        files::write(
            &dir.join("config.json"),
            serde_json::to_vec(&bundle::configuration(record, &root, &netns, &sources)?)?,
        )?;
        shim.boot()?;
        // While gVisor boots. It needs the link's addresses, and sends nothing yet.
        record.port.as_ref().map(|port| self.open(port)).transpose()?;
        let status = shim.await_boot(SLOW_BOOT_TIME).or_else(|_| {
            if !first.hide_sysctls && shim.undo_boot_that_met(BootFault::HostNamespace)? {
                runsc.note_hidden_sysctls();
                shim.spawn(&launch()).and_then(|()| shim.boot())?;
            } else if record.kind != Kind::SelfTest && !shim.exit().is_some_and(|exit| exit.was_killed) {
                self.runtime.suspect();
            }
            shim.await_boot(shim::BOOT_TIME)
        })?;
        Ok(Processes {
            shim: status.shim_pid,
            gvisor: status.sandbox_pid.context("its shim named no process")?,
        })
    }

    /// Fails unless this machine can restore the snapshot with this id.
    pub fn restorable(&self, id: &str) -> Result<Restore> {
        let (stored, title) = (self.images.snapshots.find(id)?, self.images.snapshots.title(id));
        let checkpoint = stored.snapshot()?.checkpoint.as_ref();
        let checkpoint = checkpoint
            .with_context(|| format!("the snapshot {title} has files only, and no memory to restore"))?;
        checkpoint.binding.check(&self.binding()?).map_err(|cause| {
            anyhow::anyhow!("the snapshot {title} cannot be restored: {cause}. Its files still serve a run that is given a command")
        })?;
        Ok(Restore { memory: stored.memory_dir(), helper_features: checkpoint.helper_features.clone() })
    }

    /// The directories below its upper, from the top down, without the helper's.
    pub(crate) fn lowers(&self, record: &Record) -> Result<Vec<PathBuf>> {
        record
            .image()
            .map_or_else(|| self.images.snapshots.mount(record.layers()), |image| self.images.mount(image))
    }

    /// The root, and at `views` what is to be mounted in it.
    fn mount(&self, record: &Record, root: &Root, views: &[PathBuf], resolv_conf: &str) -> Result<()> {
        // A checkpoint has the helper that its processes run.
        let helper = record.restored_from().is_none().then(|| self.helper_layer()).transpose()?;
        root.build(record, &self.blanks, helper, &self.lowers(record)?, resolv_conf)?;
        for (mount, view) in record.mounts.iter().zip(views) {
            match &mount.source {
                Source::Image(image) => match &self.images.mount(image)?[..] {
                    [only] => mount::bind_read_only(only, view),
                    lowers => Overlay::new(lowers, None)?.attach(view),
                },
                Source::Host(dir) => mount::bind_read_only(dir, view),
            }?;
        }
        Ok(())
    }

    /// Gives a pooled sandbox the policy and the lease of the `record` that has claimed it.
    pub fn assign(&self, record: &Record, lease: &dyn Fn() -> Lease) -> Result<()> {
        record.port.as_ref().map(|port| self.enforce(port, None)).transpose()?;
        lease().0.map_or(Ok(()), |deadline| self.shim(&record.id).begin_lease(deadline))
    }

    /// Ends the sandbox's processes, and says how it ended. `failure` is why it did not start, and
    /// `was_killed` whether the agent has killed it. Fails only if the agent is unable to look.
    pub fn end(&self, record: &Record, failure: Option<Fault>, was_killed: bool) -> Result<Ending, Fault> {
        shortage::check()?;
        let exit = self.shim(&record.id).end(&record.id);
        let (memory, boot_id) = (group_of(record).as_ref().map(Group::memory_events), facts::boot_id().ok());
        let output_bytes = self.kept(record).iter().map(|dir| output::size(dir)).sum();
        let usage = self.lasting_usage(record);
        // Whoever hears of the end finds its connections closed, its egress log complete, and its images' last use final.
        record.port.iter().for_each(|port| self.egressd.remove(port));
        record.images().for_each(|image| _ = self.images.cache.note_use(image));
        let has_files = record.spec.request.keep_files && Root::within(&self.shim(&record.id).0).flush();
        shortage::check()?;
        let exit = exit.unwrap_or_else(|error| {
            tracing::error!(sandbox = record.id, "sandbox {}: {error:#}", record.id);
            None
        });
        let lacks_sidecars = exit.as_ref().is_some_and(|exit| exit.boot_fault == Some(BootFault::Sidecars));
        let exit = exit.map(|exit| Exit { was_killed: exit.was_killed || was_killed, ..exit });
        let ending = record.judge(exit, memory.unwrap_or_default(), usage, failure, boot_id.as_deref());
        let mend = match ending.mend {
            _ if lacks_sidecars => RESTORE_SIDECARS.into(),
            // A user's sandbox has many other reasons to fail.
            none if none.is_empty() && record.kind == Kind::SelfTest => {
                runsc::page_size_advice().unwrap_or(none)
            }
            known => known,
        };
        Ok(Ending { mend, output_bytes, has_files, ..ending })
    }

    /// What stays of a sandbox until its retention ends.
    fn kept(&self, record: &Record) -> Vec<PathBuf> {
        let shim = self.shim(&record.id);
        let always =
            [shim.output_dir(), self.layout.egress_log(&record.id), self.layout.record_copy(&record.id)];
        let sealed =
            record.ending().filter(|ending| !ending.outputs.is_empty()).map(|_| self.outputs_dir(&record.id));
        always
            .into_iter()
            .chain(sealed)
            .chain(record.has_files().then(|| Root::within(&shim.0).disk))
            .collect()
    }

    /// Removes all but what is kept. Safe to repeat, and on a sandbox that was made only in part.
    pub fn release(&self, record: &Record) -> Result<()> {
        // A directory that cannot be listed would pass for an empty one.
        shortage::check()?;
        let shim = self.shim(&record.id);
        shim.end(&record.id)?;
        group_of(record).as_ref().map(Group::remove).transpose()?;
        record.port.as_ref().map(|port| self.disconnect(port, &shim.netns())).transpose()?;
        mount::unmount_all(&shim.0)?;
        files::children(&shim.0)
            .iter()
            .filter(|path| !self.kept(record).contains(path))
            .try_for_each(|path| files::remove(path))
    }

    /// Removes what sandboxes share. Each step is tried, and the first failure is returned.
    pub fn dismantle(&self) -> Result<()> {
        let steps = [
            self.egressd.stop(),
            self.network.remove(),
            self.images.cache.unmount_all(),
            self.images.snapshots.unmount_all(),
            self.cgroups.as_ref().map_or(Ok(()), Tree::remove),
            mount::empty(&self.layout.helpers()),
        ];
        steps.into_iter().collect()
    }
}

pub(crate) fn limits(record: &Record, group: &Group) -> Limits {
    record.spec.cgroup_limits(group.offers("pids"))
}

pub(crate) fn group_of(record: &Record) -> Option<Group> {
    record.cgroup.clone().map(Group)
}
