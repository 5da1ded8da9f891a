//! Getting blocks back to an arena's pool: one at a time, or all that are cached.
//!
//! While anyone is short of memory the arena is *pressed*: no cache keeps a block, so every free reaches the pool.

use std::ptr::NonNull;

use super::store::Store;
use super::waiters::Waiter;
use crate::pool::{Class, Large};
use crate::watch;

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
        let large = || store.pool().tables.large_at(address);
        let size = class.map_or_else(|| large().as_ref().map_or(0, Large::size), Class::size);
        // SAFETY: the block is this store's and unused.
        if watch::is_on() && unsafe { store.note_freed(address, size) } {
            return;
        }
        // SAFETY: the block is this pool's and unused, and goes to just one of these.
        unsafe {
            match (&store.resting, class) {
                (Some(resting), _) => resting.add(store.pool(), address, class, size),
                (None, Some(class)) => store.shards.give_small(class, address, || store.may_cache()),
                (None, None) => store.shards.give_large(address, || store.may_cache()),
            }
        }
        store.after_free(size);
    }

    /// Takes back what threads have cached, and keeps them from caching more while the result lives.
    pub(super) fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        self.shards.empty();
        self.release_quarantined(0);
        waiter
    }
}
