//! A lock between a cache's thread and its sweepers, which costs the thread two plain stores.
//!
//! The thread raises `is_busy` and then looks at `is_open`. A sweeper lowers `is_open`, calls
//! [`barrier::heavy`], and then looks at `is_busy`. So at least one of them sees the other. A thread that
//! finds the gate shut takes the real lock to open it.

use crate::os::fork::Phase;
use crate::os::sync::back_off;
use crate::os::{RelaxedUsize, SpinLock, Zeroable, barrier};

/// Shut when zeroed.
pub(super) struct Gate {
    is_open: RelaxedUsize,
    is_busy: RelaxedUsize,
    lock: SpinLock<()>,
}

// SAFETY: atomic integers, and a lock that is free at zero.
unsafe impl Zeroable for Gate {}

/// The thread is at work in its cache.
pub(super) struct Busy<'a>(&'a Gate);

impl Drop for Busy<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: the sweeper that waited for us sees the work.
        self.0.is_busy.publish(0);
    }
}

impl Gate {
    /// For the cache's thread. If the gate is shut, calls `reopen` under the lock.
    #[inline]
    pub(super) fn enter(&self, reopen: impl FnOnce()) -> Busy<'_> {
        self.is_busy.set(1);
        barrier::light();
        if self.is_open.get() == 0 {
            self.open(reopen);
        }
        Busy(self)
    }

    #[cold]
    fn open(&self, reopen: impl FnOnce()) {
        self.is_busy.publish(0);
        self.while_open(reopen, || self.is_busy.set(1));
    }

    /// For the cache's thread, when it is not busy. Calls `work` under the lock, after `reopen` if the gate was shut.
    pub(super) fn while_open(&self, reopen: impl FnOnce(), work: impl FnOnce()) {
        let _lock = self.lock.lock();
        if !self.is_open() {
            reopen();
            self.is_open.set(1);
        }
        work();
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.get() != 0
    }

    /// Shuts the gate, and calls `close` under the lock.
    pub(super) fn shut(&self, close: impl FnOnce()) {
        let _lock = self.lock.lock();
        self.is_open.set(0);
        close();
    }

    /// Calls `sweep` with the thread kept out, unless it has opened the gate again. One sweeper at a time
    /// shuts gates, and calls this after a heavy barrier.
    pub(super) fn sweep_if_shut(&self, sweep: impl FnOnce()) {
        let _lock = self.lock.lock();
        if !self.is_open() {
            let mut attempt = 0;
            // Acquire: pairs with the drop of `Busy`.
            while self.is_busy.observe() != 0 {
                back_off(&mut attempt);
            }
            sweep();
        }
    }

    /// For a thread that has vanished. Returns whether it was at work.
    pub(super) fn forget_thread(&self) -> bool {
        let was_busy = self.is_busy.get() != 0;
        self.is_busy.set(0);
        was_busy
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.lock);
    }
}
