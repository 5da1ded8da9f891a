//! Releases idle memory, from `trim` or from a thread. Lower layers only raise a flag to wake it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::arena;
use crate::attach::Session;
use crate::global::Global;
use crate::os::{UPKEEP, notice, thread};
use crate::pool::Patience;

/// A span goes after three whole rounds empty: late enough that a burst which comes back within a
/// second finds it still registered.
const ROUND: Duration = Duration::from_millis(340);

/// Starts the thread, unless it runs already or is turned off.
pub(crate) fn start(global: &'static Global) {
    if global.settings.upkeep
        && !UPKEEP.set_heard(true)
        && let Err(error) = thread::spawn("rdma-heap", move || run(global))
    {
        UPKEEP.set_heard(false);
        notice::once!(
            Other,
            "the upkeep thread did not start ({error}), so registered memory goes back only on `trim`. Check `ulimit -u`."
        );
    }
}

fn run(global: &'static Global) {
    // A device that panics has printed why, and costs the one region that it was releasing.
    let round = |patience| catch_unwind(AssertUnwindSafe(|| round(global, patience))).unwrap_or(true);
    loop {
        UPKEEP.wait();
        while UPKEEP.pause(ROUND, || _ = round(Patience::None)) || round(Patience::Stale) {}
    }
}

/// Returns whether anything is left that a later round would release.
pub(crate) fn round(global: &'static Global, patience: Patience) -> bool {
    // Inside a device's call there is nothing safe to release.
    if Session::enter().is_err() {
        return true;
    }
    // Arenas first: what they repay to the first region can then be purged.
    let again = arena::tend_all(patience);
    let session = Session::join();
    if patience == Patience::Stale {
        global.drain_depot();
    } else {
        global.flush_caches();
    }
    session.release_empty(global, &global.pool, patience);
    session.release_orphans(global);
    drop(session);
    global.pool.purge(patience) | again
}
