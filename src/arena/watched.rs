//! An arena's paths while a mode of [`watch`] is on. Its shards then stay shut, so every block comes this way.
//!
//! Its quarantine never costs anyone a buffer: it is emptied when the arena is pressed, and stays so meanwhile.

use super::store::Store;
use crate::watch::{self, QUARANTINE};

impl Store {
    #[cold]
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) fn note_allocated(&self, address: usize, size: usize, usable: usize) {
        watch::allocated(&self.quarantine, address, size, usable);
        if watch::is_due(size) {
            watch::sample(address, size);
        }
    }

    /// Notes a free, and returns whether the block has gone into quarantine.
    ///
    /// # Safety
    /// The block is out of this store with this size, and unused.
    #[cold]
    pub(super) unsafe fn note_freed(&self, address: usize, usable: usize) -> bool {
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
