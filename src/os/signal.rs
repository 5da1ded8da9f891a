//! The flag by which any layer asks the upkeep thread to look around, without knowing of it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::futex;

pub(crate) static UPKEEP: Signal = Signal {
    state: AtomicU32::new(LOWERED),
    heard: AtomicBool::new(false),
    was_lost: AtomicBool::new(false),
    start: OnceLock::new(),
    urged: AtomicU32::new(0),
    served: AtomicU32::new(0),
};

const LOWERED: u32 = 0;
const RAISED: u32 = 1;
const ASLEEP: u32 = 2;

pub(crate) struct Signal {
    state: AtomicU32,
    heard: AtomicBool,
    /// The listener was left behind in the parent of this forked process.
    was_lost: AtomicBool,
    start: OnceLock<fn()>,
    /// Counts the requests that cannot wait, and those that have been met.
    urged: AtomicU32,
    served: AtomicU32,
}

impl Signal {
    /// Call it after, or under the same lock as, the change that the listener should see.
    pub(crate) fn raise(&self) {
        // Release: the listener that takes this signal sees what came before it.
        if self.state.swap(RAISED, Release) == ASLEEP {
            futex::wake(&self.state, 1);
        }
    }

    /// Sleeps until the signal is raised, and lowers it.
    pub(crate) fn wait(&self) {
        while self.state.compare_exchange(LOWERED, ASLEEP, Relaxed, Relaxed) != Err(RAISED) {
            futex::wait(&self.state, ASLEEP, None);
        }
        self.state.swap(LOWERED, AcqRel);
    }

    /// Asks the listener, if there is one, to release all that it can now, and waits for that. The
    /// wait has a bound, since the listener may need a lock that the caller holds.
    pub(crate) fn urge(&self, patience: Duration) {
        if self.is_heard() {
            let ticket = self.urged.fetch_add(1, Release).wrapping_add(1);
            futex::wake(&self.urged, 1);
            self.raise();
            wait_until(&self.served, patience, |served| served.wrapping_sub(ticket) as i32 >= 0);
        }
    }

    /// Sleeps for `time`, unless it is urged. Then it calls `serve` at once, and returns `true`.
    pub(crate) fn pause(&self, time: Duration, serve: impl FnOnce()) -> bool {
        let served = self.served.load(Relaxed);
        let Some(urged) = wait_until(&self.urged, time, |urged| urged != served) else { return false };
        serve();
        self.served.store(urged, Release);
        futex::wake(&self.served, i32::MAX);
        true
    }

    /// Whether a thread listens. If none does, slow paths must tidy up for themselves.
    pub(crate) fn is_heard(&self) -> bool {
        self.heard.load(Relaxed)
    }

    /// Returns the earlier value.
    pub(crate) fn set_heard(&self, heard: bool) -> bool {
        self.heard.swap(heard, Relaxed)
    }

    /// Says how a forked child gets a listener of its own.
    pub(crate) fn set_starter(&self, start: fn()) {
        self.start.get_or_init(|| start);
    }

    /// In a forked child.
    pub(super) fn forget_listener(&self) {
        if self.set_heard(false) {
            self.was_lost.store(true, Relaxed);
        }
        self.state.store(RAISED, Relaxed);
    }

    /// Gives a forked child the listener that its parent had. It starts a thread, so it is not for the
    /// allocator. Nor is it for a fork handler: a child that is about to `exec` or `unshare` wants none.
    #[inline]
    pub(crate) fn restore_listener(&self) {
        if self.was_lost.load(Relaxed)
            && self.was_lost.swap(false, Relaxed)
            && let Some(start) = self.start.get()
        {
            start();
        }
    }
}

fn wait_until(word: &AtomicU32, patience: Duration, is_done: impl Fn(u32) -> bool) -> Option<u32> {
    let start = Instant::now();
    loop {
        match word.load(Acquire) {
            value if is_done(value) => return Some(value),
            value => futex::wait(word, value, Some(patience.checked_sub(start.elapsed())?)),
        }
    }
}
