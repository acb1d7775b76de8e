//! What the launcher must grant, named as the fields that grant it.

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::{Result, bail, ensure};
use base::files;
use rustix::thread::CapabilitySet;

/// The kernel gives the first pid namespace this inode.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

fn namespace(process: &str, kind: &str) -> Option<u64> {
    Path::new(&format!("/proc/{process}/ns/{kind}")).metadata().ok().map(|file| file.ino())
}

/// What has started the loader, as far as its variables tell.
#[derive(Clone, Copy)]
enum Launcher {
    /// It makes a pod of a Daemon, and leaves the Daemon's `runtime` out.
    AlienOnKubernetes,
    Kubelet,
    Other,
}

impl Launcher {
    fn of(given: impl Fn(&str) -> Option<String>) -> Self {
        // Alien names its backend to every Daemon, and the kubelet names the API server to every pod.
        if given("ALIEN_DEPLOYMENT_TYPE").as_deref() == Some("kubernetes") {
            Self::AlienOnKubernetes
        } else if given("KUBERNETES_SERVICE_HOST").is_some() {
            Self::Kubelet
        } else {
            Self::Other
        }
    }

    fn advice(self, of_a_daemon: &[&str], of_a_pod: &[&str]) -> String {
        let (of_a_daemon, of_a_pod) = (of_a_daemon.join(" and "), of_a_pod.join(" and "));
        match self {
            Self::AlienOnKubernetes => "Alien's Kubernetes backend ignores a Daemon's `runtime`, so no setting of the \
                Daemon can grant them. Remove the Daemon, and install the Helm chart deploy/helm/holdfast in this cluster"
                .into(),
            Self::Kubelet => format!("In the pod's spec, set {of_a_pod}"),
            Self::Other => format!("In the Daemon, set {of_a_daemon} (in a pod, {of_a_pod})"),
        }
    }
}

pub fn require(given: impl Fn(&str) -> Option<String>) -> Result<()> {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT | CapabilitySet::SYS_PTRACE;
    let is_root = nix::unistd::geteuid().is_root();
    // Another user has no capability in effect, whatever the container was granted.
    let is_privileged =
        needed.iter().all(|one| rustix::thread::capability_is_in_bounding_set(one) == Ok(true));
    let sees_systemd = files::read(Path::new("/proc/1/comm")).is_ok_and(|name| name.trim() == "systemd");
    let sees_the_host = sees_systemd || namespace("self", "pid") == Some(FIRST_PID_NAMESPACE);
    // PID 1's namespaces can be seen only with all the other rights.
    let of_the_host = namespace("1", "net").filter(|_| sees_the_host);
    let is_kept_out = is_root && sees_the_host && of_the_host.is_none();
    let rights = [
        (is_root, r#"runtime.user to "0:0""#, "securityContext.runAsUser: 0"),
        (is_privileged && !is_kept_out, "runtime.privileged to true", "securityContext.privileged: true"),
        (sees_the_host, r#"runtime.pidNamespace to "host""#, "hostPID: true"),
        (
            of_the_host.is_none() || of_the_host == namespace("self", "net"),
            r#"runtime.networkMode to "host""#,
            "hostNetwork: true",
        ),
    ];
    let (fields, in_a_pod): (Vec<_>, Vec<_>) =
        rights.into_iter().filter(|(has, ..)| !has).map(|(_, field, in_a_pod)| (field, in_a_pod)).unzip();
    if !fields.is_empty() {
        bail!("the loader lacks rights on the host. {}", Launcher::of(given).advice(&fields, &in_a_pod));
    }
    ensure!(
        sees_systemd,
        "this host's PID 1 is not systemd, which the loader needs; run `holdfast serve` under what it has"
    );
    Ok(())
}
