//! Deciding on one request. Only the admission task admits, so no two requests get the same room.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use base::lock;
use model::{
    capability::admission::{self, Refusal, Room},
    config::Config,
    confinement::Quota,
    image::Format,
    owner::Owner,
    sandbox::{Kind, Payload, Record, Spec},
};
use tokio::sync::oneshot;

use super::{
    order::{CreateError, Order},
    room::{self, Shortfall},
};
use crate::{
    allocations::AllocationRequest,
    driver::{Admitted, Drivers},
    facilities::Facts,
    lifecycle::Answer,
    pool::{self, Basis, Miss},
    registry::among,
    sandbox::{Command, Handoff, Sandbox},
};

/// A sandbox whose caller has yet to be told of it. A user's is stopped and forgotten if this is
/// dropped, since nobody would know its id. An allocation's id is the caller's own.
pub struct Placed {
    sandbox: Arc<Sandbox>,
    is_guarded: bool,
}

impl Placed {
    pub(super) fn unguarded(sandbox: Arc<Sandbox>) -> Self {
        Self { sandbox, is_guarded: false }
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    pub fn keep(mut self) -> Arc<Sandbox> {
        self.is_guarded = false;
        self.sandbox.clone()
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        if self.is_guarded {
            self.sandbox.abandoned.cancel();
        }
    }
}

pub enum Decision {
    /// With its driver's answer, which comes once the record has been written.
    Admitted(Placed, oneshot::Receiver<Answer>),
    /// An earlier request for the same allocation was given this sandbox.
    Repeated(Arc<Sandbox>),
    Short(Shortfall),
    /// It is short only of what these still hold, which have ended.
    Early(CreateError, Vec<Arc<Sandbox>>),
}

pub struct Decider {
    pub config: Arc<Config>,
    pub drivers: Arc<Drivers>,
    pub is_draining: AtomicBool,
}

impl Decider {
    /// The warm pool gives way to any work, so its share counts as free.
    fn judge(&self, spec: &Spec, format: Option<Format>, facts: &Facts) -> Result<Room, Shortfall> {
        self.judge_beside(spec, format, facts, Record::is_pooled)
    }

    /// As [`Self::judge`] will once `releasing` have been cleaned up.
    pub fn judge_after(
        &self,
        releasing: &[Arc<Sandbox>],
        spec: &Spec,
        format: Option<Format>,
        facts: &Facts,
    ) -> Result<Room, Shortfall> {
        let is_going = among(releasing);
        self.judge_beside(spec, format, facts, |record| record.is_pooled() || is_going(record))
    }

    fn judge_beside(
        &self,
        spec: &Spec,
        format: Option<Format>,
        facts: &Facts,
        gives_way: impl Fn(&Record) -> bool,
    ) -> Result<Room, Shortfall> {
        if self.is_draining.load(Ordering::SeqCst) {
            return Err(Refusal::Draining.into());
        }
        let room = room::room(&self.config, &facts.budget, &self.drivers.registry.charged(), gives_way);
        room::judge(spec, format, facts, &room).map(|()| room)
    }

    /// The sandbox that an earlier request made, if `request` repeats that one.
    pub fn repeated(&self, request: &AllocationRequest) -> Result<Option<Arc<Sandbox>>, CreateError> {
        let registry = &self.drivers.registry;
        let Some(sandbox) = registry.admitted_for(&request.id) else {
            return if registry.allocations.is_spent(&request.id) {
                Err(CreateError::Spent)
            } else {
                Ok(None)
            };
        };
        let same_secrets = lock(&sandbox.request)
            .as_ref()
            .is_none_or(|first| first.secrets_digest == request.secrets_digest);
        match sandbox.charged().allocation() {
            Some(first) if first.deleted => Err(CreateError::Spent),
            Some(first) if first.fingerprint == request.fingerprint && same_secrets => Ok(Some(sandbox)),
            _ => Err(CreateError::Conflict),
        }
    }

    /// What a new allocation must pass beyond what any sandbox must.
    fn check_allocation(&self, request: &AllocationRequest) -> Result<(), CreateError> {
        if lock(&request.lease).has_expired(self.drivers.host.now().0) {
            return Err(CreateError::Lapsed);
        }
        let (link, all) = (&self.config.control_plane, self.drivers.registry.all());
        let owing = all.iter().filter(|sandbox| {
            let is_unrecorded =
                sandbox.unrecorded.borrow().as_ref().is_some_and(|one| one.allocation().is_some());
            is_unrecorded || sandbox.record().owes_a_report(link)
        });
        if link.endpoint.is_some() && owing.count() >= link.max_unreported {
            return Err(CreateError::Backlog(link.max_unreported));
        }
        Ok(())
    }

    /// Against the other sandboxes of the same owner: its name, and that owner's quota. `releasing` still count for that.
    pub fn check_owner(
        &self,
        spec: &Spec,
        owner: Option<&Owner>,
        quota: Option<&Quota>,
        releasing: &[Arc<Sandbox>],
    ) -> Result<(), CreateError> {
        if spec.request.name.is_none() && quota.is_none() {
            return Ok(());
        }
        let all: Vec<_> = self.drivers.registry.all().iter().map(|sandbox| sandbox.charged()).collect();
        let own: Vec<&Record> =
            all.iter().map(Arc::as_ref).filter(|record| record.owner() == owner).collect();
        if let Some(name) = &spec.request.name
            && let Some(holder) = own.iter().find(|record| record.holds_name(name))
        {
            return Err(CreateError::NameTaken { name: name.clone(), id: holder.id.clone() });
        }
        let is_going = among(releasing);
        let holds_room = |record: &Record| record.ending().is_none() || is_going(record);
        quota.map_or(Ok(()), |quota| quota.admit(spec, &own, holds_room).map_err(CreateError::OverQuota))
    }

    pub fn decide(
        &self,
        order: &Order,
        payload: Option<Payload>,
        facts: &Facts,
    ) -> Result<Decision, CreateError> {
        let (host, request) = (&self.drivers.host, order.request.clone());
        if self.drivers.closing.is_cancelled() {
            return Err(CreateError::Closed);
        }
        if let Some(request) = &request {
            if let Some(sandbox) = self.repeated(request)? {
                return Ok(Decision::Repeated(sandbox));
            }
            self.check_allocation(request)?;
        }
        let owner = order.environment().and_then(|environment| environment.owner.as_ref());
        // Before the judgement, during which a clean-up may finish.
        let releasing = self.drivers.registry.releasing();
        if let Err(refusal) = self.check_owner(&order.spec, owner, order.quota.as_ref(), &releasing) {
            self.check_owner(&order.spec, owner, order.quota.as_ref(), &[])?;
            return if releasing.is_empty() { Err(refusal) } else { Ok(Decision::Early(refusal, releasing)) };
        }
        let mut record = order.record(host.new_id(), &facts.boot_id, host.now().1);
        let format = record.image().map(|image| image.format);
        let mut is_in_the_way = false;
        let judged = match record.kind {
            // A self-test is what earns a capability, so it is not held to the snapshot, and the reserve pays for it.
            Kind::SelfTest => Ok(()),
            Kind::Pool(_) => self.judge_beside(&order.spec, format, facts, |_| false).map(drop),
            Kind::User(_) | Kind::Allocation(..) => {
                let later = self.judge_after(&releasing, &order.spec, format, facts);
                match (self.judge(&order.spec, format, facts), later) {
                    (Err(shortfall), Ok(_)) if !releasing.is_empty() => {
                        return Ok(Decision::Early(shortfall.refusal.into(), releasing));
                    }
                    // Its root is no smaller for those that are about to go.
                    (now, later) => now.map(|now| {
                        record.spec.fit_storage(later.unwrap_or(now).free_disk_bytes);
                        is_in_the_way = record.spec.storage_limit > Some(now.free_disk_bytes);
                    }),
                }
            }
        };
        if let Err(shortfall) = judged {
            return Ok(Decision::Short(shortfall));
        }

        let ((answer, answered), is_guarded) = (oneshot::channel(), matches!(record.kind, Kind::User(_)));
        let (handoff, basis) = (Handoff { payload, answer }, Basis::new(&facts.snapshot, facts.link));
        let pooled = record.is_listed().then(|| self.find_pooled(&record, &basis)).flatten();
        let sandbox = match pooled {
            Some(pooled) => {
                self.claim(&pooled, record, handoff, request);
                self.shed_pool(facts);
                pooled
            }
            None => {
                let mut displaced =
                    if record.is_listed() { self.give_way(&record.spec, facts) } else { Vec::new() };
                displaced.extend(releasing.into_iter().filter(|_| is_in_the_way));
                let basis = record.is_pooled().then_some(basis);
                self.drivers.begin(Admitted { record, handoff, request, basis, displaced })
            }
        };
        Ok(Decision::Admitted(Placed { sandbox, is_guarded }, answered))
    }

    fn find_pooled(&self, wanted: &Record, basis: &Basis) -> Option<Arc<Sandbox>> {
        let mut ready = self.drivers.registry.pooled();
        ready.retain(|sandbox| sandbox.is_ready_in_pool());
        ready.sort_by_key(|sandbox| sandbox.record().created_ms);
        for sandbox in ready.iter().filter(|sandbox| pool::difference(&sandbox.record(), wanted).is_none()) {
            if sandbox.basis.as_ref() == Some(basis) {
                return Some(sandbox.clone());
            }
            sandbox.dismissed.cancel();
        }
        // That of the pool which comes nearest. Another image's says nothing of a template whose own pools are empty.
        let template = wanted.environment().and_then(|one| self.config.templates.get(one.template.as_ref()?));
        let has_pools = template.is_some_and(|template| template.warm + template.warm_deny_all > 0);
        let miss = ready.iter().filter_map(|one| pool::difference(&one.record(), wanted)).max();
        let miss = miss.filter(|miss| *miss != Miss::Image || !has_pools);
        self.drivers.registry.counters.note_miss(miss.unwrap_or(Miss::NoneReady));
        None
    }

    /// If its driver cannot be told, the request gets no answer, and is admitted anew.
    fn claim(
        &self,
        pooled: &Sandbox,
        record: Record,
        handoff: Handoff,
        request: Option<Arc<AllocationRequest>>,
    ) {
        *lock(&pooled.request) = request;
        pooled
            .unrecorded
            .send_replace(Some(Arc::new(Record { id: pooled.record().id.clone(), ..record.clone() })));
        if pooled.commands.try_send(Command::Claim(Box::new(record), handoff)).is_err() {
            pooled.dismissed.cancel();
            pooled.unrecorded.send_replace(None);
        }
    }

    /// Dismisses pooled sandboxes until the room that is left `is_enough`, and returns them. Those
    /// that are going already come first, and then the newest.
    fn dismiss_until(&self, facts: &Facts, is_enough: impl Fn(&Room) -> bool) -> Vec<Arc<Sandbox>> {
        let (mut pooled, mut going) = (self.drivers.registry.pooled(), Vec::<Arc<Sandbox>>::new());
        pooled.sort_by_key(|sandbox| (sandbox.dismissed.is_cancelled(), sandbox.record().created_ms));
        while let Some(sandbox) = pooled.pop() {
            let gives_way = |record: &Record| going.iter().any(|sandbox| sandbox.record().id == record.id);
            if is_enough(&room::room(
                &self.config,
                &facts.budget,
                &self.drivers.registry.charged(),
                gives_way,
            )) {
                break;
            }
            sandbox.dismissed.cancel();
            going.push(sandbox);
        }
        going
    }

    fn give_way(&self, spec: &Spec, facts: &Facts) -> Vec<Arc<Sandbox>> {
        self.dismiss_until(facts, |room| {
            spec.storage_limit.unwrap_or(0) <= room.free_disk_bytes
                && admission::admit(&[], spec.charge, &facts.snapshot, room).is_ok()
        })
    }

    /// A claim may ask for more memory than its pooled sandbox was charged.
    fn shed_pool(&self, facts: &Facts) {
        self.dismiss_until(facts, |room| room.committed.memory_bytes <= room.allocatable.memory_bytes);
    }

    pub fn dismiss_pool(&self, pool: Option<&str>) {
        let registry = &self.drivers.registry;
        pool.map_or_else(|| registry.pooled(), |pool| registry.pooled_in(pool))
            .iter()
            .for_each(|sandbox| sandbox.dismissed.cancel());
    }
}
