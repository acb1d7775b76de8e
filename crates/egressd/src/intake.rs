//! Reading from a socket, and holding as little as possible.
//!
//! Bytes are looked at where they are, in the kernel, and taken only once they have been dealt
//! with. A connection therefore owns no buffer, except while a head or a hello is coming in.

use std::{cell::RefCell, io, time::Duration};

use model::policy::Denial;
use rustix::net::{RecvFlags, recv};
use tokio::{io::Interest, net::TcpStream, sync::OwnedSemaphorePermit, time::timeout};

use crate::{tenant::Tenant, tuning};

/// A ClientHello or an HTTP head must be complete within this size and this time of its first byte.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
const HEAD_TIME: Duration = Duration::from_secs(10);
/// Browsers connect before they have a request. Servers commonly wait this long for one.
pub const FIRST_SILENCE: Duration = Duration::from_secs(60);
/// Between units, only the connection's idle timeout applies.
pub const ANY_SILENCE: Duration = Duration::MAX;
/// How much is looked at in one go, when only the start is likely to be wanted.
pub const GLANCE_BYTES: usize = 4 << 10;
const SCRATCH_BYTES: usize = 128 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_BYTES]);
}

/// Shows `read` up to `limit` waiting bytes, or none at the end of the stream. It says how many of
/// them to take.
pub async fn look<T>(
    from: &TcpStream,
    limit: usize,
    mut read: impl FnMut(&[u8]) -> (usize, T),
) -> io::Result<T> {
    let mut once = |scratch: &mut Vec<u8>| {
        let (length, _) = recv(from, &mut scratch[..limit.min(SCRATCH_BYTES)], RecvFlags::PEEK)?;
        let (taken, result) = read(&scratch[..length]);
        take(from, &mut scratch[..taken]).map(|()| result)
    };
    tokio::task::coop::consume_budget().await;
    from.async_io(Interest::READABLE, || SCRATCH.with_borrow_mut(&mut once)).await
}

/// Takes bytes that [`look`] has shown and left.
pub fn discard(from: &TcpStream, length: usize) -> io::Result<()> {
    SCRATCH.with_borrow_mut(|scratch| take(from, &mut scratch[..length]))
}

/// As many bytes as `room` has. On TCP this flag discards them without copying.
fn take(from: &TcpStream, mut room: &mut [u8]) -> io::Result<()> {
    while !room.is_empty() {
        let taken = recv(from, &mut *room, RecvFlags::TRUNC).ok().filter(|(_, taken)| *taken > 0);
        room = &mut room[taken.ok_or(io::ErrorKind::ConnectionReset)?.1..];
    }
    Ok(())
}

/// Waits for a byte, and leaves it. False at the end of the stream.
pub async fn has_more(from: &TcpStream) -> io::Result<bool> {
    look(from, 1, |bytes| (0, !bytes.is_empty())).await
}

/// Finds the end of one unit of a protocol. Pure.
pub trait Delimiter {
    /// `bytes` is all that has come so far, and only grows from call to call. Returns the unit's
    /// length once that much is there.
    fn end(&mut self, bytes: &[u8]) -> Result<Option<usize>, Denial>;

    /// How many of these bytes, which come before the unit has begun, are to be dropped.
    fn padding(&self, _bytes: &[u8]) -> usize {
        0
    }
}

/// Bytes in memory, charged to a sandbox until they are dropped.
#[derive(Default)]
pub struct Held {
    pub bytes: Vec<u8>,
    charge: Option<OwnedSemaphorePermit>,
}

impl Held {
    fn append(&mut self, more: &[u8], tenant: &Tenant) -> Result<(), Denial> {
        self.bytes.extend(more);
        let paid = self.charge.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let charge = charge(tenant, self.bytes.capacity().saturating_sub(paid))?;
        match &mut self.charge {
            Some(paid) => paid.merge(charge),
            none => *none = Some(charge),
        }
        Ok(())
    }
}

pub fn charge(tenant: &Tenant, bytes: usize) -> Result<OwnedSemaphorePermit, Denial> {
    let permit = tenant.buffers.clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
    permit.map_err(|_| Denial::TooMuchBuffered)
}

/// Takes what is waiting of one unit into `held`, and no byte beyond it. `None` while more is to come.
async fn take_some(
    held: &mut Held,
    from: &TcpStream,
    tenant: &Tenant,
    unit: &mut impl Delimiter,
) -> io::Result<Option<Result<(), Denial>>> {
    let had = held.bytes.len();
    if had >= MAX_HEAD_BYTES {
        return Ok(Some(Err(Denial::Malformed("its head or hello is over the limit of 64 KiB"))));
    }
    let found = look(from, GLANCE_BYTES.min(MAX_HEAD_BYTES - had), |bytes| {
        if bytes.is_empty() {
            return (0, Err(Denial::Malformed("it ends in the middle of a head or hello")));
        }
        if had == 0
            && let padding @ 1.. = unit.padding(bytes)
        {
            return (padding, Ok(None));
        }
        let end = held.append(bytes, tenant).and_then(|()| unit.end(&held.bytes));
        if let Ok(Some(end)) = end {
            held.bytes.truncate(end);
        }
        (held.bytes.len().saturating_sub(had), end)
    });
    Ok(found.await?.transpose().map(|outcome| outcome.map(drop)))
}

/// Takes one unit into `held`, and no byte beyond it. After a denial, `held` has all that was taken.
pub async fn gather_into(
    held: &mut Held,
    from: &TcpStream,
    tenant: &Tenant,
    mut unit: impl Delimiter,
) -> io::Result<Result<(), Denial>> {
    loop {
        if let Some(outcome) = take_some(held, from, tenant, &mut unit).await? {
            return Ok(outcome);
        }
    }
}

/// One unit from a sandbox, which has `silence` to begin it. `None` if the stream ends instead.
pub async fn gather(
    from: &TcpStream,
    tenant: &Tenant,
    mut unit: impl Delimiter,
    silence: Duration,
) -> io::Result<Option<Result<Held, Denial>>> {
    let mut held = Held::default();
    let begin = async {
        loop {
            let outcome = take_some(&mut held, from, tenant, &mut unit).await?;
            if outcome.is_some() || !held.bytes.is_empty() {
                return io::Result::Ok(outcome);
            }
        }
    };
    let outcome = match timeout(silence, begin).await?? {
        Some(_) if held.bytes.is_empty() => return Ok(None),
        Some(outcome) => outcome,
        None => {
            tuning::acknowledge(from)?;
            let late = Denial::Malformed("its head or hello took over the limit of 10 s");
            timeout(HEAD_TIME, gather_into(&mut held, from, tenant, unit)).await.unwrap_or(Ok(Err(late)))?
        }
    };
    Ok(Some(outcome.map(|()| held)))
}

/// A unit of a known length.
pub struct Exactly(pub usize);

impl Delimiter for Exactly {
    fn end(&mut self, bytes: &[u8]) -> Result<Option<usize>, Denial> {
        Ok((bytes.len() >= self.0).then_some(self.0))
    }
}
