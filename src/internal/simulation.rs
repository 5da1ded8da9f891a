//! An injected clock, so that tests of what happens over seconds take no time and come out the same each time.

use std::sync::atomic::Ordering::Relaxed;

use crate::global::{Global, ROUND_MS};
use crate::os::{UPKEEP, clock};
use crate::{start, upkeep};

/// Stops the heap's clock. With `plays_upkeep`, no upkeep thread starts, and [`advance`] makes its rounds.
///
/// # Panics
/// If that thread has started already.
pub fn begin(plays_upkeep: bool) {
    start::heap().expect("there is a heap");
    // On a whole second, so that rounds fall at the same moments of every run.
    clock::INJECTED.store(clock::millis().next_multiple_of(1000), Relaxed);
    assert!(!UPKEEP.set_running(plays_upkeep), "upkeep has started, on the real clock");
}

/// Moves the clock on, with a round wherever the upkeep thread would have made one.
pub fn advance(milliseconds: u64) {
    let global = Global::get().expect("`begin` has been called");
    let (mut now, end) = (clock::millis(), clock::millis() + milliseconds);
    while now < end {
        now = end.min((now / ROUND_MS + 1) * ROUND_MS);
        clock::INJECTED.store(now, Relaxed);
        if now.is_multiple_of(ROUND_MS) && UPKEEP.is_running() && UPKEEP.is_raised() {
            UPKEEP.lower();
            if upkeep::round(global) {
                UPKEEP.raise();
            }
        }
    }
}

/// The bytes of the heap in grains that hold a block or still have their pages, whether or not those were touched.
pub fn bytes_with_pages() -> usize {
    let zones = Global::get().into_iter().flat_map(|global| global.zones.all());
    zones.map(|zone| zone.lock().grains_with_pages() * crate::space::GRAIN).sum()
}

/// Gives this thread the shard that it might have come to, had it run at the same time as others.
pub fn run_beside_others(thread: usize) {
    let shards = Global::get().map_or(1, |global| global.shard_list.per_pool);
    crate::pool::Shards::choose((thread % shards) as u8);
}
