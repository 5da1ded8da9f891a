//! Releases idle memory, from `trim` or from a thread. Lower layers only raise a flag to wake it.
//!
//! A round does not allocate, so it works the same in a heap that is full.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::arena;
use crate::attach::{self, Cause};
use crate::global::{Global, ROUND_MS};
use crate::os::{UPKEEP, notice, thread};
use crate::registrar::reentry;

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
    loop {
        UPKEEP.wait();
        loop {
            // A device that panics has printed why, and costs the one registration that it was ending.
            let has_trimmed = UPKEEP.pause(Duration::from_millis(ROUND_MS), || {
                _ = catch_unwind(AssertUnwindSafe(|| trim(global)))
            });
            if has_trimmed {
                continue;
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| round(global)));
            let is_more_to_come = outcome.unwrap_or(true);
            if !is_more_to_come {
                break;
            }
        }
    }
}

/// Releases what has not been needed for a while. Returns whether a later round may find more.
pub(crate) fn round(global: &'static Global) -> bool {
    // In this order, a registration that ends has its pages dropped in the same round.
    arena::maintain() | attach::withdraw(Cause::Age) | global.maintain()
}

/// Releases all that may go.
pub(crate) fn trim(global: &'static Global) {
    // Inside a device's call, nothing may wait for a device.
    if !reentry::is_in_device() {
        arena::release_all_idle(global, true);
    }
}
