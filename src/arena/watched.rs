//! An arena's paths while a mode of [`watch`] is on. Its shards then stay shut, so every block comes this way.
//!
//! Its quarantine never costs anyone a buffer: it is emptied when the arena is pressed, and stays so meanwhile.

use super::store::Store;
use crate::pool::Shape;
use crate::watch::{self, QUARANTINE};

impl Store {
    #[cold]
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) fn note_allocated(&self, address: usize, size: usize, shape: Shape) {
        watch::allocated(&self.quarantine, address, size, shape.size());
        if watch::is_due(size) {
            watch::sample(address, size);
        }
    }

    /// Notes a free, and returns whether the block has gone into quarantine.
    ///
    /// # Safety
    /// The block is out of this store with this shape, and unused.
    #[cold]
    pub(super) unsafe fn note_freed(&self, address: usize, shape: Shape) -> bool {
        // A parent's buffers may be shared with it, or hidden from this child.
        let may_wait = || !self.waiters.is_pressed() && self.process.is_current();
        // SAFETY: the block has `shape.size()` bytes that nothing uses any more, so they may be overwritten.
        let is_kept = unsafe { watch::freed(&self.quarantine, address, shape.size(), may_wait) };
        if is_kept {
            self.release_quarantined(QUARANTINE.min(self.plan.limit / 4));
        }
        is_kept
    }

    /// Gives the pool all but the last `keep` bytes of the quarantine.
    pub(super) fn release_quarantined(&self, keep: usize) {
        for address in self.quarantine.take_all_but(keep) {
            let Ok((shape, _)) = self.pool.tables.identify(address) else { continue };
            // SAFETY: the quarantine held a free block of this pool, and the shards cache for this pool.
            unsafe { self.shards.give(&self.pool, address, shape, false, || true) };
            // A child does this inside its fork handler, where no waker may run.
            if self.process.is_current() {
                self.after_free(shape);
            }
        }
    }
}
