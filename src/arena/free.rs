//! Getting blocks back to an arena's pool: one at a time, or all that are cached.
//!
//! While anyone is short of memory the arena is *pressed*: no cache keeps a block, so every free reaches the pool.

use std::ptr::NonNull;

use super::store::Store;
use super::waiters::Waiter;
use crate::pool::Shape;
use crate::watch;

impl Store {
    /// Frees a block that this thread's cache did not simply take.
    ///
    /// # Safety
    /// The block is out of this store with this shape, and unused. The pointer came from its `Arc`.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) unsafe fn free(store: NonNull<Self>, address: usize, shape: Shape) {
        // SAFETY: the block keeps the store alive until it is given, and this reference does after.
        let store = unsafe { Self::share(store) };
        // SAFETY: the block is this store's and unused.
        if watch::is_on() && unsafe { store.note_freed(address, shape) } {
            return;
        }
        let may_keep = !watch::is_on() && !store.pool.tables.is_draining(address);
        // SAFETY: the block is this pool's and unused, and the shards cache for this pool.
        unsafe { store.shards.give(&store.pool, address, shape, may_keep, || store.waiters.is_pressed()) };
        store.after_free(shape);
    }

    /// Takes back what threads have cached, and keeps them from caching more while the result lives.
    pub(super) fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        // SAFETY: the shards cache for this pool.
        unsafe { self.shards.drain(&self.pool) };
        self.release_quarantined(0);
        waiter
    }
}
