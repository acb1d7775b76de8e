//! The OCI runtime configuration. Pure.
//!
//! It starts the guest helper and nothing else. The workload's command and environment go to the
//! helper later, once the limits have been verified.

use std::path::{Path, PathBuf};

use anyhow::Result;
use base::quantity::MIB;
use model::sandbox::Record;
use oci_spec::runtime::{
    Capabilities, Capability, Linux, LinuxCapabilitiesBuilder, LinuxNamespaceBuilder, LinuxNamespaceType,
    Mount, MountBuilder, PosixRlimitBuilder, PosixRlimitType, ProcessBuilder, RootBuilder, Spec, SpecBuilder,
};

use crate::root::{self, Root};

/// Of /dev/shm by default, and of /tmp when the root is read-only.
const TMPFS_BYTES: u64 = 64 * MIB;
const OPEN_FILES: u64 = 65_536;
/// What systemd gives a service, and so Docker a container.
const LOCKED_BYTES: u64 = 8 * MIB;
/// gVisor's own figure is zero, which tells a program that it can queue none.
const PENDING_SIGNALS: u64 = 65_536;
/// Docker's default set, less NET_RAW. They count inside gVisor only.
const CAPABILITIES: [Capability; 13] = [
    Capability::AuditWrite,
    Capability::Chown,
    Capability::DacOverride,
    Capability::Fowner,
    Capability::Fsetid,
    Capability::Kill,
    Capability::Mknod,
    Capability::NetBindService,
    Capability::Setfcap,
    Capability::Setgid,
    Capability::Setpcap,
    Capability::Setuid,
    Capability::SysChroot,
];

/// `sources` has the directory behind each of the record's mounts.
pub fn configuration(record: &Record, root: &Root, netns: &Path, sources: &[PathBuf]) -> Result<Spec> {
    let (read_only, setup) = (record.spec.request.read_only, &record.spec.request.setup);
    // The helper needs it for the workload's namespace, and does not pass it on.
    let for_the_helper = setup.no_init.then_some(Capability::SysAdmin);
    let granted = || CAPABILITIES.into_iter().chain(for_the_helper).collect::<Capabilities>();
    let arguments = [guest::PATH].into_iter().chain(setup.no_init.then_some(guest::NO_INIT));
    let capabilities = LinuxCapabilitiesBuilder::default()
        .bounding(granted())
        .effective(granted())
        .permitted(granted())
        .inheritable(Capabilities::new())
        .ambient(Capabilities::new());
    let limit = |kind, value: u64| PosixRlimitBuilder::default().typ(kind).soft(value).hard(value).build();
    let process = ProcessBuilder::default()
        .args(arguments.map(String::from).collect::<Vec<_>>())
        .env([format!("HOSTNAME={}", record.hostname())])
        .cwd("/")
        .capabilities(capabilities.build()?)
        .rlimits([
            limit(PosixRlimitType::RlimitNofile, OPEN_FILES)?,
            limit(PosixRlimitType::RlimitMemlock, LOCKED_BYTES)?,
            limit(PosixRlimitType::RlimitSigpending, PENDING_SIGNALS)?,
            limit(PosixRlimitType::RlimitNproc, record.spec.pids_limit.into())?,
        ])
        .no_new_privileges(!setup.allow_new_privileges);

    let namespace = |kind| LinuxNamespaceBuilder::default().typ(kind);
    let network = namespace(LinuxNamespaceType::Network);
    let network = if record.port.is_some() { network.path(netns) } else { network }.build()?;
    let mut namespaces = if record.spec.request.host_network { Vec::new() } else { vec![network] };
    for kind in
        [LinuxNamespaceType::Pid, LinuxNamespaceType::Ipc, LinuxNamespaceType::Uts, LinuxNamespaceType::Mount]
    {
        namespaces.push(namespace(kind).build()?);
    }
    // The crate's defaults include device rules and masked paths, which mean nothing to gVisor.
    let mut linux = Linux::default();
    linux
        .set_resources(None)
        .set_masked_paths(None)
        .set_readonly_paths(None)
        .set_namespaces(Some(namespaces));

    let mut mounts = vec![
        system("/proc", "proc", &["nosuid", "nodev", "noexec"])?,
        system("/sys", "sysfs", &["ro", "nosuid", "nodev", "noexec"])?,
        system("/dev", "tmpfs", &["nosuid", "mode=755"])?,
        system("/dev/pts", "devpts", &["nosuid", "noexec"])?,
        tmpfs("/dev/shm", setup.shm_bytes.unwrap_or(TMPFS_BYTES))?,
        read_only_bind(&root.limits(), root::LIMITS, &["noexec"])?,
    ];
    mounts.extend(read_only.then(|| tmpfs("/tmp", TMPFS_BYTES)).transpose()?);
    if !record.spec.request.secret_paths.is_empty() {
        mounts.push(tmpfs(guest::SECRETS, TMPFS_BYTES)?);
    }
    for (mount, source) in record.mounts.iter().zip(sources) {
        mounts.push(read_only_bind(source, &mount.target, &[])?);
    }
    Ok(SpecBuilder::default()
        .hostname(record.hostname())
        .root(RootBuilder::default().path(&root.merged).readonly(read_only).build()?)
        .process(process.build()?)
        .mounts(mounts)
        .linux(linux)
        .build()?)
}

fn system(at: &str, kind: &str, options: &[&str]) -> Result<Mount> {
    let options: Vec<String> = options.iter().map(ToString::to_string).collect();
    Ok(MountBuilder::default().destination(at).typ(kind).source(kind).options(options).build()?)
}

fn read_only_bind(source: &Path, at: &str, further: &[&str]) -> Result<Mount> {
    let options: Vec<String> =
        ["bind", "ro", "nosuid", "nodev"].iter().chain(further).map(ToString::to_string).collect();
    Ok(MountBuilder::default().destination(at).typ("bind").source(source).options(options).build()?)
}

fn tmpfs(at: &str, bytes: u64) -> Result<Mount> {
    system(at, "tmpfs", &["nosuid", "nodev", "mode=1777", &format!("size={bytes}")])
}
