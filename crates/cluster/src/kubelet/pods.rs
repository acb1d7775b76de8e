//! The pods that hold slots: each has an owner and a socket of its own, for as long as it lives.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base::{Lane, files, lock};
use model::{confinement::Confinement, owner::Owner, policy::Policy};
use node::Node;
use tokio_util::sync::DropGuard;

use super::{
    calls, slots,
    tenancy::{self, Tenancy},
};

pub const SOCKET_NAME: &str = "agent.sock";
/// The kubelet lists a pod's slots only once it has the agent's answer.
const LISTING_TIME: Duration = Duration::from_secs(10);
/// A kubelet that has just started lists no pods until the API server has told it of them.
const KUBELET_START_TIME: Duration = Duration::from_secs(30);

static FILES: Lane = Lane::new(1);

/// Serves the API to one confined client on a socket at this path, until the guard is dropped. It may block.
pub type Door = Arc<dyn Fn(Confinement, &Path) -> Result<DropGuard> + Send + Sync>;

struct Tenant {
    tenancy: Tenancy,
    began: Instant,
    _open: DropGuard,
}

/// Its methods that are not async block.
pub struct Pods {
    node: Arc<Node>,
    widest_policy: Option<Policy>,
    door: Door,
    tenants: Mutex<BTreeMap<Owner, Tenant>>,
}

impl Pods {
    /// With those that an earlier agent left.
    pub async fn adopt(node: Arc<Node>, widest_policy: Option<Policy>, door: Door) -> Result<Arc<Self>> {
        let adopt = move || {
            let pods = Self { node, widest_policy, door, tenants: Mutex::default() };
            let stored = tenancy::load(&pods.stored_in()).context("cannot read which pods hold slots")?;
            stored.into_iter().try_for_each(|tenancy| pods.open(tenancy))?;
            Ok(Arc::new(pods))
        };
        FILES.run(adopt).await
    }

    pub fn tenancies(&self) -> Vec<Tenancy> {
        lock(&self.tenants).values().map(|tenant| tenant.tenancy.clone()).collect()
    }

    fn stored_in(&self) -> PathBuf {
        self.node.machine.layout.pods()
    }

    /// Only root may enter this, so the sockets in it can be open to any user of their containers.
    fn sockets_dir(&self) -> PathBuf {
        self.node.config.socket.with_file_name("pods")
    }

    /// The container mounts the directory, and not the socket, which each agent makes anew.
    fn open(&self, tenancy: Tenancy) -> Result<()> {
        let (owner, quota) = (tenancy.owner.clone(), slots::quota(&self.node.config, tenancy.slots.len()));
        let dir = self.sockets_dir().join(owner.as_str());
        files::make_dir(&dir)?;
        fs::set_permissions(&dir, PermissionsExt::from_mode(0o755))?;
        let terms = Confinement { owner: owner.clone(), quota, widest_policy: self.widest_policy.clone() };
        let _open = (self.door)(terms, &dir.join(SOCKET_NAME))?;
        lock(&self.tenants).insert(owner, Tenant { tenancy, began: Instant::now(), _open });
        Ok(())
    }

    fn close(&self, tenancy: &Tenancy) -> Result<()> {
        let Tenancy { owner, pod, .. } = tenancy;
        files::remove(&tenancy::file(&self.stored_in(), owner))?;
        lock(&self.tenants).remove(owner);
        let pod = pod.as_deref().unwrap_or("of no known name");
        tracing::info!(owner = owner.as_str(), "the pod {pod} has ended, and with it all that {owner} owns");
        files::remove(&self.sockets_dir().join(owner.as_str()))
    }

    /// Returns the directory for the container to mount. Whoever had one of these slots before has ended.
    pub async fn admit(self: &Arc<Self>, slots: BTreeSet<String>) -> Result<PathBuf> {
        let pods = self.clone();
        let admit = move || {
            let mut before = pods.tenancies();
            before.retain(|earlier| !earlier.slots.is_disjoint(&slots));
            before.iter().try_for_each(|earlier| pods.close(earlier))?;
            let tenancy = Tenancy { owner: Owner::for_a_new_pod(), slots, pod: None };
            let dir = pods.sockets_dir().join(tenancy.owner.as_str());
            tenancy.store(&pods.stored_in())?;
            pods.open(tenancy).map(|()| (dir, !before.is_empty()))
        };
        let (dir, has_replaced) = FILES.run(admit).await?;
        // Their memory is the new pod's now. What fails here is tried again, and told, by the next sweep.
        if has_replaced {
            self.sweep().await.ok();
        }
        Ok(dir)
    }

    /// Ends what pods without a tenancy own.
    pub async fn sweep(self: &Arc<Self>) -> Result<()> {
        let pods = self.clone();
        self.node.disown(move |owner| owner.is_a_pod() && !lock(&pods.tenants).contains_key(owner)).await
    }

    /// Asks the kubelet who has the slots, and returns whether any pod has ended.
    pub async fn review(self: &Arc<Self>, resource: &str) -> Result<bool> {
        let (pods, asked) = (self.clone(), Instant::now());
        let holders = calls::holders(&self.node.config.kubernetes.kubelet_dir, resource).await?;
        let review = move || {
            let mut has_any_ended = false;
            let tenants: Vec<_> =
                lock(&pods.tenants).values().map(|one| (one.tenancy.clone(), one.began)).collect();
            for (tenancy, began) in tenants.into_iter().filter(|(_, began)| *began < asked) {
                match tenancy.slots.iter().find_map(|slot| holders.get(slot)) {
                    Some(pod) if tenancy.pod.is_none() => pods.name(tenancy, pod)?,
                    Some(_) => {}
                    None if tenancy.pod.is_none() && asked - began < LISTING_TIME => {}
                    None if pods.may_still_live(&tenancy)? => {}
                    None => has_any_ended |= pods.close(&tenancy).map(|()| true)?,
                }
            }
            Ok(has_any_ended)
        };
        FILES.run(review).await
    }

    fn name(&self, tenancy: Tenancy, pod: &str) -> Result<()> {
        let tenancy = Tenancy { pod: Some(pod.into()), ..tenancy };
        tenancy.store(&self.stored_in())?;
        let (owner, slots) = (tenancy.owner.as_str(), tenancy.slots.len());
        tracing::info!(owner, slots, "the pod {pod} is the client {owner}");
        if let Some(tenant) = lock(&self.tenants).get_mut(&tenancy.owner) {
            tenant.tenancy = tenancy;
        }
        Ok(())
    }

    /// A kubelet that cannot reach its API server leaves containers running, and lists none of them.
    fn may_still_live(&self, tenancy: &Tenancy) -> Result<bool> {
        let socket = self.node.config.kubernetes.kubelet_dir.join(calls::POD_RESOURCES);
        let is_starting = socket.metadata()?.modified()?.elapsed().is_ok_and(|age| age < KUBELET_START_TIME);
        Ok(is_starting || host::containers::any_mounts(tenancy.owner.as_str())?)
    }
}
