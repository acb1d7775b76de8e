//! Keeps clients' connections from taking the descriptors that the agent needs for its sandboxes.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use base::lock;
use host::shortage;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// Each holds buffers too, however many descriptors there are.
const MAX_CONNECTIONS: usize = 4096;
/// A new client has this long to make its first call, and one that is at work its next.
const LEAST_IDLE_TIME: Duration = Duration::from_millis(250);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// One connection.
pub struct Slot {
    /// How many calls it has under way, and when that last changed.
    calls: Mutex<(usize, Instant)>,
    pub evicted: CancellationToken,
}

/// Held until the last byte of a call's reply.
pub struct Call(Arc<Slot>);

impl Slot {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { calls: Mutex::new((0, Instant::now())), evicted: CancellationToken::new() })
    }

    pub fn begin_call(self: &Arc<Self>) -> Call {
        lock(&self.calls).0 += 1;
        Call(self.clone())
    }

    fn idle_time(&self) -> Duration {
        let (calls, since) = *lock(&self.calls);
        if calls == 0 { since.elapsed() } else { Duration::ZERO }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = lock(&self.0.calls);
        *calls = (calls.0 - 1, Instant::now());
    }
}

#[derive(Default)]
pub struct Slots(Vec<Weak<Slot>>);

impl Slots {
    /// Connections get a quarter of the agent's descriptors, and `most` at most. Past that, the one that has been idle
    /// longest is closed; a gRPC client connects again by itself. If none is idle, this waits.
    pub async fn take(&mut self, most: Option<usize>) -> Arc<Slot> {
        let most = most.unwrap_or(MAX_CONNECTIONS).min(MAX_CONNECTIONS);
        self.take_within(|| most.min(shortage::descriptor_limit() / 4).max(1)).await
    }

    async fn take_within(&mut self, limit: impl Fn() -> usize) -> Arc<Slot> {
        loop {
            self.0.retain(|slot| slot.upgrade().is_some_and(|slot| !slot.evicted.is_cancelled()));
            if self.0.len() < limit() {
                let slot = Slot::new();
                self.0.push(Arc::downgrade(&slot));
                return slot;
            }
            let idlest = self.0.iter().filter_map(Weak::upgrade).max_by_key(|slot| slot.idle_time());
            match idlest.filter(|slot| slot.idle_time() >= LEAST_IDLE_TIME) {
                Some(slot) => slot.evicted.cancel(),
                None => sleep(LOOK_INTERVAL).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_connection_with_no_call_makes_way() {
        let mut slots = Slots::default();
        let (busy, idle) = (slots.take_within(|| 2).await, slots.take_within(|| 2).await);
        let call = busy.begin_call();
        let third = slots.take_within(|| 2).await;
        assert!(idle.evicted.is_cancelled() && !busy.evicted.is_cancelled());
        let _other_call = third.begin_call();
        assert!(tokio::time::timeout(Duration::from_secs(60), slots.take_within(|| 2)).await.is_err());
        drop(call);
        slots.take_within(|| 2).await;
        assert!(busy.evicted.is_cancelled() && !third.evicted.is_cancelled());
    }
}
