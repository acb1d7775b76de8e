//! All that admission and the lifecycle need of the machine.

use std::{sync::Arc, time::Duration};

use base::Fault;
use futures_util::stream::BoxStream;
use model::{
    capability::{Snapshot, admission::Refusal},
    sandbox::{Ending, Payload, Processes, Record},
};
use runtime::{Budget, shim::Features};

use crate::{
    allocations::AllocationRequest,
    lifecycle::{Audit, Contact},
};

/// What a request is judged by. It is measured before the request is queued, so that admission
/// itself waits for nothing.
pub struct Facts {
    pub snapshot: Snapshot,
    pub budget: Budget,
    /// Why the node can take no sandbox at all.
    pub obstacle: Option<Refusal>,
    /// The cgroup controllers that sandboxes cannot have, each with the reason.
    pub missing_controllers: Vec<(&'static str, Fault)>,
    /// Whether runsc can honour set-id bits.
    pub knows_suid: bool,
    /// Whether a new link gets IPv6, and its MTU.
    pub link: (bool, u32),
    pub boot_id: String,
}

/// A connection to a shim that has answered.
pub struct Watch {
    pub features: Features,
    /// An item for each time that there is new output. It ends when the connection does.
    pub output: BoxStream<'static, ()>,
}

/// No method may hold up the async threads. The lifecycle's effects say when each is called.
#[async_trait::async_trait]
pub trait Host: Send + Sync + 'static {
    /// The time since boot, and the milliseconds since the epoch.
    fn now(&self) -> (Duration, u64);
    fn new_id(&self) -> String;
    /// `is_urgent` does not wait behind users' requests.
    async fn facts(&self, is_urgent: bool) -> anyhow::Result<Result<Facts, Refusal>>;
    /// Removes unused images until `bytes` are free, if that can be done.
    async fn make_room(&self, bytes: u64);

    /// Nothing is left of a new record that fails here.
    async fn enrol(&self, record: Record, is_new: bool) -> Result<Record, Fault>;
    async fn store(&self, record: Arc<Record>) -> Result<(), Fault>;
    async fn forget(&self, record: Arc<Record>) -> Result<(), Fault>;

    /// Nothing of the image has run when this returns.
    async fn boot(
        &self,
        record: Arc<Record>,
        request: Option<Arc<AllocationRequest>>,
    ) -> Result<Processes, Fault>;
    /// Gives a pooled sandbox the policy and the lease of the record that has claimed it.
    async fn assign(&self, record: Arc<Record>, request: Option<Arc<AllocationRequest>>)
    -> Result<(), Fault>;
    async fn verify(&self, record: Arc<Record>, processes: Processes, was_pooled: bool) -> Result<(), Fault>;
    /// Its timeout holds from before the workload runs.
    async fn start(&self, record: Arc<Record>, payload: Payload) -> Result<(), Fault>;

    async fn contact(&self, record: Arc<Record>) -> (Contact, Option<Watch>);
    async fn audit(&self, record: Arc<Record>, shim_pid: Option<i32>) -> Audit;
    async fn signal(&self, record: Arc<Record>, signal: i32) -> Result<(), Fault>;

    async fn kill(&self, record: Arc<Record>);
    /// Leaves no process of the sandbox, and says how it ended. `failure` is why it did not start.
    async fn end(&self, record: Arc<Record>, failure: Option<Fault>) -> Result<Ending, Fault>;
    async fn release(&self, record: Arc<Record>) -> Result<(), Fault>;
    async fn discard(&self, record: Arc<Record>);
}
