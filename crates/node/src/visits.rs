//! The calls under way in one sandbox, from which its idle time follows.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

#[derive(Clone, Copy)]
struct Calls {
    under_way: usize,
    last_ended: Instant,
}

#[derive(Clone)]
pub struct Visits(watch::Sender<Calls>);

/// The sandbox is not idle while this lives.
pub struct Visit(Visits);

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.0.send_modify(|calls| {
            *calls = Calls { under_way: calls.under_way - 1, last_ended: Instant::now() }
        });
    }
}

impl Visits {
    /// The idle time begins now. A new agent therefore does not count the time in which nobody could call.
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(Calls { under_way: 0, last_ended: Instant::now() }))
    }

    pub fn begin(&self) -> Visit {
        self.0.send_modify(|calls| calls.under_way += 1);
        Visit(self.clone())
    }

    /// `None` during a call.
    pub fn idle_time(&self) -> Option<Duration> {
        let calls = *self.0.borrow();
        (calls.under_way == 0).then(|| calls.last_ended.elapsed())
    }

    /// Returns once there has been no call for `time`.
    pub(crate) async fn idle_for(&self, time: Duration) {
        let mut changes = self.0.subscribe();
        loop {
            let calls = *changes.borrow_and_update();
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = sleep_until(calls.last_ended + time), if calls.under_way == 0 => return,
            }
        }
    }
}
