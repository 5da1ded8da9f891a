//! The flag by which any layer wakes the upkeep thread, without knowing of it.
//!
//! No call to [`UpkeepFlag::raise`] is lost: the thread makes a round that begins after it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::futex;

pub(crate) static UPKEEP: UpkeepFlag = UpkeepFlag {
    state: AtomicU32::new(LOWERED),
    is_running: AtomicBool::new(false),
    was_left_in_parent: AtomicBool::new(false),
    start: OnceLock::new(),
    trims_asked: AtomicU32::new(0),
    trims_done: AtomicU32::new(0),
};

const LOWERED: u32 = 0;
const RAISED: u32 = 1;
const ASLEEP: u32 = 2;

pub(crate) struct UpkeepFlag {
    state: AtomicU32,
    /// Relaxed, as is the next: they guard no data, and a stale answer costs only some tidying.
    is_running: AtomicBool,
    /// The thread was left behind in the parent of this forked process.
    was_left_in_parent: AtomicBool,
    /// Starts the thread. It belongs to a higher layer, which sets it.
    start: OnceLock<fn()>,
    /// Counts the requests that cannot wait, and those that have been met.
    trims_asked: AtomicU32,
    trims_done: AtomicU32,
}

impl UpkeepFlag {
    /// Wakes the thread. Call it after, or under the same lock as, the change that the thread should see.
    pub(crate) fn raise(&self) {
        // Release: the thread that lowers the flag sees what came before it.
        if self.state.swap(RAISED, Release) == ASLEEP {
            futex::wake(&self.state, 1);
        }
    }

    /// Whether a round is due. Relaxed: it is only a hint.
    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.state.load(Relaxed) == RAISED
    }

    /// For whoever is about to make a round.
    pub(crate) fn lower(&self) {
        // Acquire: pairs with `raise`. It reads and writes, so that it sees every call up to the moment of lowering.
        _ = self.state.compare_exchange(RAISED, LOWERED, AcqRel, Relaxed);
    }

    /// Sleeps until the flag is raised, and lowers it.
    pub(crate) fn wait(&self) {
        // Relaxed: this only decides whether to sleep.
        while self.state.compare_exchange(LOWERED, ASLEEP, Relaxed, Relaxed) != Err(RAISED) {
            futex::wait(&self.state, ASLEEP, None);
        }
        self.lower();
    }

    /// Asks the thread, if there is one, to release all that it can now, and waits for that. The wait has a bound,
    /// since the thread may need a lock that the caller holds.
    pub(crate) fn trim_and_wait(&self, timeout: Duration) {
        if self.is_running() {
            // Release: the trim sees what the caller has freed.
            let ticket = self.trims_asked.fetch_add(1, Release).wrapping_add(1);
            futex::wake(&self.trims_asked, 1);
            self.raise();
            wait_until(&self.trims_done, timeout, |done| done.wrapping_sub(ticket) as i32 >= 0);
        }
    }

    /// Sleeps for `time`, and returns `false`. If a trim is asked for meanwhile, it calls `trim` at once, and returns
    /// `true`.
    pub(crate) fn pause(&self, time: Duration, trim: impl FnOnce()) -> bool {
        // Relaxed: only this thread writes it.
        let done = self.trims_done.load(Relaxed);
        let Some(asked) = wait_until(&self.trims_asked, time, |asked| asked != done) else {
            return false;
        };
        trim();
        // Release: those who asked see the memory released.
        self.trims_done.store(asked, Release);
        futex::wake(&self.trims_done, i32::MAX);
        true
    }

    /// Whether there is an upkeep thread. If not, slow paths must release memory themselves.
    pub(crate) fn is_running(&self) -> bool {
        self.is_running.load(Relaxed)
    }

    /// Records whether there is an upkeep thread, and returns the earlier value.
    pub(crate) fn set_running(&self, is_running: bool) -> bool {
        self.is_running.swap(is_running, Relaxed)
    }

    /// Says how a forked child starts a thread of its own.
    pub(crate) fn set_starter(&self, start: fn()) {
        self.start.get_or_init(|| start);
    }

    /// Records, in a forked child, that the thread has not come along.
    pub(super) fn forget_thread(&self) {
        if self.set_running(false) {
            self.was_left_in_parent.store(true, Relaxed);
        }
        self.state.store(RAISED, Relaxed);
    }

    /// Gives a forked child a thread, if its parent had one. It starts a thread, so it is not for the allocator. Nor
    /// is it for a fork handler: a child that is about to `exec` or `unshare` wants none.
    #[inline]
    pub(crate) fn restart_after_fork(&self) {
        if self.was_left_in_parent.load(Relaxed)
            && self.was_left_in_parent.swap(false, Relaxed)
            && let Some(start) = self.start.get()
        {
            start();
        }
    }
}

/// Sleeps until `word` has a value that `is_done` accepts, and returns that. `None` after `timeout`.
fn wait_until(word: &AtomicU32, timeout: Duration, is_done: impl Fn(u32) -> bool) -> Option<u32> {
    let start = Instant::now();
    loop {
        // Acquire: pairs with the Release of whoever changes either count.
        match word.load(Acquire) {
            value if is_done(value) => return Some(value),
            value => futex::wait(word, value, Some(timeout.checked_sub(start.elapsed())?)),
        }
    }
}
