//! Freeing, and what follows it: letting zones drain, waking waiters, and closing an arena that nobody uses any more.
//!
//! While anyone is short of memory the arena is *pressed*: no cache keeps a block, so every free reaches the pool. No
//! lock of the arena is held on the way in, since a waker or a device may run.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::list;
use super::resting::MOST_RESTING;
use super::store::Store;
use super::waiters::Waiter;
use crate::attach::{self, Cause};
use crate::os::{UPKEEP, thread};
use crate::pool::{Class, Large, Urgency};
use crate::watch::{self, QUARANTINE};

impl Store {
    /// Frees a block that this thread's cache did not simply take.
    ///
    /// # Safety
    /// The block is out of this store in this class, and unused. The pointer came from its `Arc`.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) unsafe fn free(store: NonNull<Self>, address: usize, class: Option<Class>) {
        // SAFETY: the block keeps the store alive, and that is not touched again once a shard has the block. So threads
        // do not all write to the store's count of references.
        if class.is_none() && unsafe { store.as_ref().shards.try_keep_large(address) } {
            return;
        }
        // SAFETY: the block keeps the store alive until it is given, and this reference does after.
        let store = unsafe { Self::share(store) };
        let size = store.size_of(address, class);
        // SAFETY: the block is this store's and unused.
        if watch::is_on() && unsafe { store.note_freed(address, size) } {
            return;
        }
        let is_small = || store.plan.limit <= MOST_RESTING || !store.has_grown();
        // SAFETY: the block is this pool's and unused, and goes to just one of these.
        unsafe {
            match (&store.resting, class) {
                (Some(resting), _) => resting.add(store.pool(), address, class, size, is_small()),
                (None, Some(class)) => store.shards.give_small(class, address, || store.may_cache()),
                (None, None) => store.shards.give_large(address, || store.may_cache()),
            }
        }
        store.after_free(size);
    }

    /// The bytes that one of its blocks really has.
    #[inline]
    pub(super) fn size_of(&self, address: usize, class: Option<Class>) -> usize {
        class
            .map_or_else(|| self.pool().tables.large_at(address).as_ref().map_or(0, Large::size), Class::size)
    }

    /// Takes back what threads have cached, and keeps them from caching more while the result lives.
    pub(super) fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        self.shards.empty();
        self.release_quarantined(0);
        waiter
    }

    /// Does what is due once a block of this size has gone back to a cache or to the pool.
    #[inline]
    fn after_free(&self, size: usize) {
        UPKEEP.restart_after_fork();
        self.settle_zones();
        if self.rests_too_much() && !UPKEEP.is_raised() {
            UPKEEP.raise();
        }
        self.global.settle();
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
        shares.repay();
        drop(shares);
        if let Some(own) = self.own.get() {
            own.close();
            attach::withdraw(Cause::Closing(own));
            own.release(Urgency::All);
        }
        let needs_trim = || !thread::is_ours() && (!UPKEEP.is_running() || attach::has_a_gpu());
        if let Some(host) = self.host.filter(|host| host.has_grown() && needs_trim()) {
            // Nothing else would give back what the host grew by for a guest.
            attach::withdraw(Cause::TrimZone(host));
            host.release(Urgency::All);
        }
        list::remove(self);
    }

    /// Notes a free, and returns whether the block has gone into quarantine. That never costs anyone a buffer: it is
    /// emptied when the arena is pressed, and stays so meanwhile.
    ///
    /// # Safety
    /// The block is out of this store with this size, and unused.
    #[cold]
    unsafe fn note_freed(&self, address: usize, usable: usize) -> bool {
        // A parent's buffers may be shared with it, or hidden from this child.
        let may_wait = || !self.waiters.is_pressed() && self.process.is_current();
        // SAFETY: the block has `usable` bytes that nothing uses any more, so they may be overwritten.
        let is_kept = unsafe { watch::freed(&self.quarantine, address, usable, may_wait) };
        if is_kept {
            self.release_quarantined(QUARANTINE.min(self.plan.limit / 4));
        }
        is_kept
    }

    /// Gives the pool all but the last `keep` bytes of the quarantine.
    pub(super) fn release_quarantined(&self, keep: usize) {
        for address in self.quarantine.take_all_but(keep) {
            let Ok(found) = self.pool().tables.identify(address) else { continue };
            // SAFETY: the quarantine held a free block of this pool.
            unsafe { self.pool().give_block(address, found.class) };
            // A child does this inside its fork handler, where no waker may run.
            if self.process.is_current() {
                self.after_free(found.size);
            }
        }
    }
}
