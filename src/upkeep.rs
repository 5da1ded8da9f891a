//! Releases idle memory, from `trim` or from a thread. Lower layers only raise a flag to wake it.
//!
//! A round does not allocate, so it works the same in a heap that is full.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::arena;
use crate::attach::{self, Cause};
use crate::global::Global;
use crate::os::{UPKEEP, clock, notice, thread};
use crate::pool::Urgency;

const ROUND: Duration = Duration::from_millis(250);

/// A sweep interrupts every running thread for a moment, so upkeep makes one only this often.
const SWEEP_INTERVAL_MS: u64 = 1000;

/// Starts the thread, unless it runs already or is turned off.
pub(crate) fn start() {
    let Some(global) = Global::get().filter(|global| global.settings.upkeep) else { return };
    UPKEEP.set_starter(start);
    let was_running = UPKEEP.set_running(true);
    if was_running {
        return;
    }
    if let Err(error) = thread::spawn("rdma-heap", move || run(global)) {
        UPKEEP.set_running(false);
        notice::once!(
            Other,
            "the upkeep thread did not start ({error}), so registered memory goes back only on `trim`. Check `ulimit -u`."
        );
    }
}

/// The thread: it sleeps until the flag is raised, and then makes rounds until one finds nothing left to wait for.
fn run(global: &'static Global) {
    let mut last_sweep = 0;
    loop {
        UPKEEP.wait();
        loop {
            // A device that panics has printed why, and costs the one registration that it was ending.
            let has_trimmed = UPKEEP.pause(ROUND, || _ = catch_unwind(AssertUnwindSafe(|| trim(global))));
            if has_trimmed {
                continue;
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| round(global, &mut last_sweep)));
            let is_more_to_come = outcome.unwrap_or(true);
            if !is_more_to_come {
                break;
            }
        }
    }
}

/// Releases what has not been needed for a while. Returns whether a later round may find more.
fn round(global: &'static Global, last_sweep: &mut u64) -> bool {
    arena::empty_all_caches();
    let mut is_more_to_come = global.caches_may_hold_memory();
    if is_more_to_come && clock::millis() >= *last_sweep + SWEEP_INTERVAL_MS {
        *last_sweep = clock::millis();
        global.sweep();
    }
    global.drain_depot();
    global.settle_now();
    global.settle();

    is_more_to_come |= attach::withdraw(Cause::Age);
    for zone in global.tables.zones.all() {
        if !zone.take_call_for_upkeep() {
            continue;
        }
        // The call may have come after its registrations were looked at.
        is_more_to_come = true;
        if zone.release(Urgency::Stale) {
            zone.call_upkeep();
        }
    }
    is_more_to_come
}

/// Releases all that may go.
pub(crate) fn trim(global: &'static Global) {
    // Inside a device's call, nothing may wait for a device.
    if attach::is_in_device() {
        return;
    }
    arena::give_up_freed_blocks();
    global.give_up_freed_blocks();
    attach::withdraw(Cause::Trim);
    for zone in global.tables.zones.all() {
        zone.release(Urgency::All);
    }
}
