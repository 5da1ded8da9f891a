//! What follows a free: letting zones drain, waking waiters, and closing an arena that nobody uses any more.
//!
//! No lock of the arena is held on the way in, since a waker or a device may run.

use std::sync::atomic::Ordering::Relaxed;

use super::list;
use super::store::Store;
use crate::attach::{self, Cause};
use crate::os::UPKEEP;
use crate::pool::{Class, Urgency};

impl Store {
    /// Does what is due once a block of this size has gone back to a cache or to the pool.
    #[inline]
    pub(super) fn after_free(&self, size: usize) {
        UPKEEP.restart_after_fork();
        self.settle();
        if self.waiters.is_pressed() {
            self.wake(size);
            self.finish_if_unused();
        }
    }

    /// Tells the waiters that there may be room, and perhaps a free block for `size` bytes in a slab.
    pub(super) fn wake(&self, size: usize) {
        self.changes.fetch_add(1, Relaxed);
        self.waiters.wake(Class::of(size, 1).map(Class::size));
    }

    /// Lets the zones drain and release what they should, and the caches follow.
    fn settle(&self) {
        if let Some(own) = self.own.get() {
            own.settle();
            self.follow_drains();
        }
        if self.rests_too_much() && !UPKEEP.is_raised() {
            UPKEEP.raise();
        }
        self.global.settle();
    }

    /// Gives back all of the arena's memory, if it has no handle and no block left.
    ///
    /// The last handle and the last block each call this, after their own change. The lock on the shares makes
    /// sure that one of them sees both changes. It may run more than once, and at the same time: each run
    /// returns only when no device reaches the arena's memory any more.
    pub(super) fn finish_if_unused(&self) {
        if !self.is_closing() {
            return;
        }
        self.release_all_resting();
        let mut shares = self.pool().shares();
        if !shares.is_empty() {
            return;
        }
        let host = shares.host;
        shares.repay();
        drop(shares);
        if let Some(own) = self.own.get() {
            own.close();
            attach::withdraw(Cause::Closing(own));
            own.release(Urgency::All);
        }
        if let Some(host) = host.filter(|host| host.has_grown() && !UPKEEP.is_running()) {
            // Nothing else would give back what the global zone grew by for a guest.
            attach::withdraw(Cause::TrimZone(host));
            host.release(Urgency::All);
        }
        list::remove(self);
    }
}
