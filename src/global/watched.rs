//! The global pool's paths while a mode of [`watch`] is on.
//!
//! A profile must count every allocation, but see only the frees of its samples. So it sets the
//! [countdown](super::ticker), and a small sample comes from the essentials, whose frees no cache takes. That would cost
//! a heap with a set size its one registration, or its limit. There a sample stays in the pool, and the frees around it
//! take the slow path.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::Global;
use super::threads::Threads;
use crate::os::memory;
use crate::pool::{Class, Fit};
use crate::space::Failure;
use crate::watch::{self, Mode, QUARANTINE, sampler};

impl Global {
    /// Takes the place of the slow path of allocation.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) fn alloc_watched(&'static self, layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Failure> {
        let (size, class) = (layout.size(), Class::of(layout.size(), layout.align()));
        // A sanitizer must hear of the block before it sees it being zeroed.
        let zeroes_last = zeroed && (class.is_some() || Mode::Uncached.is_on());
        let block = self.take_and_sample(layout, class, zeroed && !zeroes_last)?;
        let address = block.addr().get();
        let usable = class.map_or_else(|| Fit::block(layout).bytes(), Class::size);
        watch::allocated(&self.quarantine, address, size, usable);
        if zeroes_last {
            // SAFETY: the block is ours and new, and at least this long.
            unsafe { self.tables.zero(address..address + size, size) };
        }
        Ok(block)
    }

    #[inline(always)]
    fn take_and_sample(
        &'static self,
        layout: Layout,
        class: Option<Class>,
        zeroed: bool,
    ) -> Result<NonNull<u8>, Failure> {
        let is_due = match Threads::current(self).filter(|_| class.is_some()) {
            Some(own) => {
                let (left, is_due) = sampler::count_down(own.cache.ticker.countdown.get(), layout.size());
                own.cache.ticker.countdown.set(left);
                is_due
            }
            None => watch::is_due(layout.size()),
        };
        let hides_from_caches = is_due && class.is_some() && !Mode::Uncached.is_on();
        let goes_apart = hides_from_caches && !self.is_measured_out.load(Relaxed);
        let apart = if goes_apart { self.take_apart(layout) } else { None };
        let block = match apart {
            Some(block) => block,
            None => self.alloc_unwatched(layout, zeroed)?,
        };
        if hides_from_caches && apart.is_none() {
            self.home_of(block.addr().get()).zone.lock().hide_from_stacks(block.addr().get());
        }
        if is_due {
            watch::sample(block.addr().get(), layout.size());
        }
        Ok(block)
    }

    /// A small block whose free will take the slow path. `None` if there is no memory, or if this is another
    /// library's `mmap` hook, allocating while this thread grows the essentials.
    fn take_apart(&self, layout: Layout) -> Option<NonNull<u8>> {
        thread_local! {
            static IS_TAKING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
        }
        if IS_TAKING.replace(true) {
            return None;
        }
        let taken = self.take_essential(layout);
        IS_TAKING.set(false);
        NonNull::new(memory::pointer(taken.ok()?))
    }

    /// Notes a free, and returns whether the block has gone into quarantine.
    ///
    /// # Safety
    /// If it is a live block, nothing uses it any more.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) unsafe fn free_watched(&'static self, block: usize, usable: usize) -> bool {
        // SAFETY: the caller gives the block up.
        let is_kept = unsafe { watch::freed(&self.quarantine, block, usable, || true) };
        if is_kept {
            self.release_quarantined(QUARANTINE);
        }
        is_kept
    }

    /// Gives the pool all but the last `keep` bytes of the quarantine.
    pub(super) fn release_quarantined(&'static self, keep: usize) {
        let mut any = false;
        for block in self.quarantine.take_all_but(keep) {
            let class = self.tables.identify(block).ok().and_then(|found| found.class);
            // SAFETY: the block is free, and goes to the pool that it came from, which refuses one that it does not know.
            unsafe { self.pool_of(block).give_block(block, class) };
            any = true;
        }
        if any {
            self.settle();
        }
    }

    /// For the profile, a large block that has been placed or resized for `size` bytes is a new one.
    #[inline]
    pub(super) fn sample_afresh(block: usize, size: usize) {
        if Mode::Profiling.is_on() {
            watch::unsample(block);
            if watch::is_due(size) {
                watch::sample(block, size);
            }
        }
    }

    /// Whether the block is in memory that is being left to empty. A sample's never is.
    #[inline]
    pub(crate) fn should_move(&self, address: usize) -> bool {
        self.tables.is_draining(address) && !self.is_essential(address)
    }
}
