//! The two clocks.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::time::{ClockId, clock_gettime};

use crate::capability::Now;

/// Time since boot, suspension included. The same in every process, and never stepped.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// Both clocks, a fixed distance apart until the wall clock is stepped. That keeps the time of an
/// observation the same from one snapshot to the next.
pub fn now() -> Now {
    const STEP: Duration = Duration::from_millis(100);
    static BOOTED_AT: Mutex<SystemTime> = Mutex::new(UNIX_EPOCH);

    let mut booted_at = super::lock(&BOOTED_AT);
    let (uptime, wall) = (uptime(), SystemTime::now());
    if !wall.duration_since(*booted_at + uptime).is_ok_and(|behind| behind < STEP) {
        // A little behind, so that the gap between the two reads never puts us in the future.
        *booted_at = wall.checked_sub(uptime + Duration::from_millis(1)).unwrap_or(UNIX_EPOCH);
    }
    Now { wall: *booted_at + uptime, uptime }
}

pub fn unix_millis() -> u64 {
    unix_micros() / 1000
}

pub fn unix_micros() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_micros().try_into().unwrap_or(u64::MAX))
}
