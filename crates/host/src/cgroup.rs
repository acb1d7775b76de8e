//! cgroup v2 groups. A v1 hierarchy is never written.
//!
//! ```text
//! <root>/sandboxes/<id>   capped together at allocatable memory
//! <root>/self-tests/<id>  paid for by the system reserve
//! <root>/system           shims and egressd
//! ```

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use base::{Fault, files};
use cgroups_rs::fs::{
    Cgroup, MaxValue, cpu::CpuController, hierarchies::V2, memory::MemController, pid::PidController,
};
use model::cgroup::{Limits, MemoryEvents};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::facts;

const MOUNT: &str = "/sys/fs/cgroup";
const CPU_PERIOD_MICROS: u64 = 100_000;

fn is_v2() -> bool {
    statfs(MOUNT).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

/// Whether the kernel offers `controller` on cgroup v2 at all.
pub fn kernel_offers(controller: &str) -> bool {
    is_v2() && Group(PathBuf::new()).offers(controller)
}

/// The likeliest reason that the agent's groups lack `controller`.
pub fn why_missing(controller: &str) -> Fault {
    let grub = |edit: &str| {
        format!("{edit} GRUB_CMDLINE_LINUX in /etc/default/grub, then: sudo update-grub && sudo reboot")
    };
    if !is_v2() {
        let has = |name: &str| Path::new(MOUNT).join(name).join("cgroup.procs").exists();
        let seen = match (has("unified"), has("memory") || has(controller)) {
            (true, _) => {
                format!("cgroups are in hybrid mode, which keeps the {controller} controller on cgroup v1")
            }
            (false, true) => "this machine uses cgroup v1 only".into(),
            (false, false) => {
                return Fault::new(
                    format!("cgroup v2 is not mounted at {MOUNT}"),
                    format!("sudo mount -t cgroup2 none {MOUNT}"),
                );
            }
        };
        return Fault::new(seen, grub("put systemd.unified_cgroup_hierarchy=1 in"));
    }
    if kernel_offers(controller) {
        return Fault::new(
            format!("the {controller} controller is not passed down to the agent's cgroup"),
            "run the agent from the shipped systemd units, whose holder has Delegate=yes",
        );
    }
    let arguments = procfs::cmdline().unwrap_or_default();
    match arguments
        .iter()
        .map(|word| word.trim())
        .find(|word| word.starts_with("cgroup_disable=") && word.contains(controller))
    {
        Some(word) => Fault::new(
            format!("cgroup v2 has no {controller} controller: the kernel was booted with {word}"),
            grub(&format!("remove {word} from")),
        ),
        None => Fault::new(
            format!("cgroup v2 has no {controller} controller: {MOUNT}/cgroup.controllers does not list it"),
            "boot a kernel that has it; in a container, use the host's cgroup namespace",
        ),
    }
}

/// The agent's part of the hierarchy.
#[derive(Debug, Clone)]
pub struct Tree {
    /// A holder unit's group, or the top of the hierarchy. Not ours to make or remove.
    parent: Group,
    root: Group,
}

impl Tree {
    /// `None` on a machine without cgroup v2.
    pub fn locate(delegated: Option<&Path>, instance: &str) -> Option<Self> {
        let parent = Group(delegated.map(Path::to_owned).unwrap_or_default());
        is_v2().then(|| Self { root: parent.child(&format!("holdfast-{instance}")), parent })
    }

    pub fn sandboxes(&self) -> Group {
        self.root.child("sandboxes")
    }

    pub fn self_tests(&self) -> Group {
        self.root.child("self-tests")
    }

    pub fn system(&self) -> Group {
        self.root.child("system")
    }

    /// The tightest memory limit that is set on the root or above it.
    pub fn inherited_memory_limit(&self) -> Option<u64> {
        self.root
            .0
            .ancestors()
            .filter_map(|path| Group(path.into()).read("memory.max").ok()?.parse().ok())
            .min()
    }

    /// Makes whatever is missing. cgroups-rs is not used for this: it would write to every
    /// level above a delegated root, and discard the errors.
    pub fn prepare(&self, allocatable_memory: u64) -> Result<()> {
        if !self.parent.exists() {
            let seen = format!("the configured cgroup, {}, does not exist", self.parent.path().display());
            bail!(Fault::new(seen, "sudo systemctl start holdfast-cgroup"));
        }
        self.parent.share_controllers()?;
        for group in [&self.root, &self.sandboxes(), &self.self_tests()] {
            group.create()?;
            group.share_controllers()?;
        }
        self.system().create()?;
        // Ten times the sandboxes', so that busy ones cannot make a test run out of time. Without
        // the cpu controller there is no such file, and a late test only withholds its proof.
        self.self_tests().write("cpu.weight", "1000").ok();
        if self.root.offers("memory") {
            // Not with `limit`, whose group kill would take every sandbox for the excess of one.
            self.sandboxes().write("memory.max", &allocatable_memory.to_string())?;
            if self.sandboxes().accounts_for_swap()? {
                self.sandboxes().write("memory.swap.max", "0")?;
            }
        }
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        self.root.remove()
    }
}

/// Moves this process into a leaf of its own group. A group that holds a process cannot give
/// controllers to its children.
pub fn step_into_leaf() -> Result<()> {
    let own = Process::myself()?.cgroups()?.0.into_iter().find(|group| group.hierarchy == 0);
    let Some(own) = own.filter(|_| is_v2()) else { return Ok(()) };
    let leaf = Group(own.pathname.trim_start_matches('/').into()).child("holder");
    leaf.create()?;
    leaf.write("cgroup.procs", "0")
}

/// A group, by its path below the mount.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group(pub PathBuf);

impl Group {
    pub fn path(&self) -> PathBuf {
        Path::new(MOUNT).join(&self.0)
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn children(&self) -> Vec<Self> {
        let dirs = files::children(&self.path()).into_iter().filter(|path| path.is_dir());
        dirs.filter_map(|dir| Some(Self(self.0.join(dir.file_name()?)))).collect()
    }

    pub fn exists(&self) -> bool {
        self.path().is_dir()
    }

    /// Whether this group's limits for `controller` can be set.
    pub fn offers(&self, controller: &str) -> bool {
        self.read("cgroup.controllers").is_ok_and(|list| list.split(' ').any(|name| name == controller))
    }

    fn read(&self, file: &str) -> Result<String> {
        Ok(files::read(&self.path().join(file))?.trim().to_owned())
    }

    fn write(&self, file: &str, value: &str) -> Result<()> {
        files::write(&self.path().join(file), value)
    }

    pub fn create(&self) -> Result<()> {
        std::fs::create_dir_all(self.path())
            .with_context(|| format!("cannot create {}", self.path().display()))
    }

    fn share_controllers(&self) -> Result<()> {
        let shared = self.read("cgroup.subtree_control")?;
        for name in ["memory", "pids", "cpu"] {
            if self.offers(name) && !shared.split(' ').any(|other| other == name) {
                let written = self.write("cgroup.subtree_control", &format!("+{name}"));
                // A real-time task anywhere makes the kernel refuse cpu. Only CPU limits are lost.
                if name != "cpu" {
                    written?;
                }
            }
        }
        Ok(())
    }

    fn handle(&self) -> Cgroup {
        Cgroup::load(Box::new(V2::new()), &self.0)
    }

    /// Sets the limits and reads them back.
    pub fn limit(&self, limits: Limits) -> Result<()> {
        let group = self.handle();
        if let Some(bytes) = limits.memory_bytes {
            let memory: &MemController = group.controller_of().context("there is no memory controller")?;
            memory.set_limit(bytes.try_into()?).context("cannot set memory.max")?;
        }
        if self.offers("memory") {
            // Without a group kill, gVisor can lose one process to the OOM killer and exit with 0.
            self.write("memory.oom.group", "1")?;
        }
        if limits.memory_bytes.is_some() && self.accounts_for_swap()? {
            self.write("memory.swap.max", "0")?;
        }
        if let Some(milli) = limits.cpu_milli {
            let cpu: &CpuController = group.controller_of().context("there is no cpu controller")?;
            cpu.set_cfs_quota_and_period(Some(quota(milli).try_into()?), Some(CPU_PERIOD_MICROS))
                .context("cannot set cpu.max")?;
            // Otherwise many small, busy groups would each claim as much of a full CPU as a large one.
            self.write("cpu.weight", &(milli / 10).clamp(1, 100).to_string())?;
        }
        if let Some(tasks) = limits.tasks {
            let pids: &PidController = group.controller_of().context("there is no pids controller")?;
            pids.set_pid_max(MaxValue::Value(tasks.try_into()?)).context("cannot set pids.max")?;
        }
        self.verify(limits)
    }

    /// False if the kernel cannot limit swap and there is none to limit.
    fn accounts_for_swap(&self) -> Result<bool> {
        let accounted = self.path().join("memory.swap.max").exists();
        if !accounted && facts::memory()?.swap_total > 0 {
            bail!(Fault::new(
                "this machine has swap, but the kernel cannot limit it",
                "sudo swapoff -a, or boot with swapaccount=1"
            ));
        }
        Ok(accounted)
    }

    pub fn verify(&self, limits: Limits) -> Result<()> {
        let mut expected = Vec::new();
        if let Some(bytes) = limits.memory_bytes {
            // The kernel rounds down to whole pages.
            expected.push(("memory.max", (bytes - bytes % procfs::page_size()).to_string()));
            expected.push(("memory.oom.group", "1".into()));
            expected.extend(self.accounts_for_swap()?.then(|| ("memory.swap.max", "0".into())));
        }
        expected.extend(limits.cpu_milli.map(|_| ("cpu.max", cpu_max(limits.cpu_milli))));
        expected.extend(limits.tasks.map(|tasks| ("pids.max", tasks.to_string())));
        for (file, value) in expected {
            let found = self.read(file)?;
            ensure!(found == value, "{}/{file} reads {found}, not {value}", self.path().display());
        }
        Ok(())
    }

    /// Fails if a process that is still running is in any other group.
    pub fn verify_member(&self, pid: i32) -> Result<()> {
        let Ok(process) = Process::new(pid) else { return Ok(()) };
        let Ok(groups) = process.cgroups() else { return Ok(()) };
        let path = groups
            .0
            .into_iter()
            .find(|group| group.hierarchy == 0)
            .map(|group| group.pathname)
            .unwrap_or_default();
        if Path::new(&path) != Path::new("/").join(&self.0) && process.is_alive() {
            bail!(Fault::new(
                format!(
                    "runsc process {pid} is in the cgroup {path}, outside the sandbox's, where no limit reaches it"
                ),
                "set runsc to the real binary, not to a wrapper that changes its cgroup",
            ));
        }
        Ok(())
    }

    pub fn memory_in_use(&self) -> Option<u64> {
        self.read("memory.current").ok()?.parse().ok()
    }

    /// Linux has it from 5.19.
    pub fn peak_memory(&self) -> Option<u64> {
        self.read("memory.peak").ok()?.parse().ok()
    }

    pub fn cpu_micros(&self) -> Option<u64> {
        counter(&self.read("cpu.stat").ok()?, "usage_usec ")
    }

    pub fn memory_events(&self) -> MemoryEvents {
        let events = self.read("memory.events").unwrap_or_default();
        let count = |name| counter(&events, name).unwrap_or(0);
        MemoryEvents { over_limit: count("oom "), killed: count("oom_kill ") }
    }

    /// Kills what is left in the group and its children, and removes them.
    pub fn remove(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            match std::fs::remove_dir(self.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                Err(error) if error.kind() == ErrorKind::ResourceBusy && started.elapsed().as_secs() < 10 => {
                }
                other => return other.with_context(|| format!("cannot remove {}", self.path().display())),
            }
            self.handle().kill().ok();
            self.children().iter().try_for_each(Self::remove)?;
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn counter(lines: &str, name: &str) -> Option<u64> {
    lines.lines().find_map(|line| line.strip_prefix(name)?.parse().ok())
}

/// As the file of that name has it.
pub fn cpu_max(cpu_milli: Option<u64>) -> String {
    format!(
        "{} {CPU_PERIOD_MICROS}",
        cpu_milli.map_or_else(|| "max".into(), |milli| quota(milli).to_string())
    )
}

fn quota(cpu_milli: u64) -> u64 {
    cpu_milli.saturating_mul(CPU_PERIOD_MICROS / 1000)
}
