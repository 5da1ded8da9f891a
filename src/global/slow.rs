//! Allocating and freeing what a thread's stacks could not: a small block that has missed, and every large one.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::ThreadCache;
use super::home::Home;
use super::threads::Threads;
use super::{Global, stagger};
use crate::os::{Essential, memory};
use crate::pool::{Class, Fit, Large, Placing, UNIT, Want, report_double_free};
use crate::space::Failure;
use crate::watch::{self, Mode};

/// `extern "C"` tells the compiler that the slow paths do not unwind, so that they can be tail calls.
///
/// # Safety
/// The block is the global pool's, of this class, and nothing uses it any more.
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
#[unsafe(link_section = "rdma_heap_calls")]
pub(super) unsafe extern "C" fn free_small(block: usize, class: Class) {
    let Some(global) = Global::get() else { return };
    // SAFETY: the caller gives the block up.
    if watch::is_on() && unsafe { global.free_watched(block, class.size()) } {
        return;
    }
    let cache = Threads::current(global);
    match cache.filter(|_| !global.tables.is_draining(block)) {
        // SAFETY: the block is free, and being in an open grain, it is not one of the essentials.
        Some(cache) => unsafe { cache.overflow(global.home_of(block), class, block) },
        // SAFETY: the block is free, and goes to the pool that it came from.
        None => unsafe { global.pool_of(block).give_blocks(class, &[block]) },
    }
    global.after_slow_call(cache);
}

/// # Safety
/// The block is a large one of the global pool's that was taken for `size` bytes, and is unused.
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
pub(crate) unsafe extern "C" fn free_large(block: usize, size: usize) {
    let Some(global) = Global::get() else { return };
    // SAFETY: the caller gives the block up.
    if watch::is_on() && unsafe { global.free_watched(block, size.next_multiple_of(UNIT)) } {
        return;
    }
    let Some(zone) = global.tables.zone_at(block) else { return report_double_free(block) };
    if std::ptr::eq(zone, global.essential_zone) {
        // SAFETY: the block is free, and goes to the pool that it came from.
        unsafe { global.essentials.give_large(block) };
    } else {
        let shards = &global.home_numbered(zone.label.get()).shards;
        // SAFETY: the block is free, and goes to the home that it came from, by one call or the other.
        unsafe {
            if !shards.try_keep_large(block) {
                shards.give_large(block, may_cache);
            }
        }
    }
    global.after_slow_call(Threads::existing(global));
}

fn may_cache() -> bool {
    !Mode::Uncached.is_on()
}

impl Global {
    /// The slow path of allocation. The size is not zero.
    #[inline]
    pub(crate) fn alloc(&'static self, layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Failure> {
        if watch::is_on() { self.alloc_watched(layout, zeroed) } else { self.alloc_unwatched(layout, zeroed) }
    }

    #[inline(always)]
    pub(super) fn alloc_unwatched(
        &'static self,
        layout: Layout,
        zeroed: bool,
    ) -> Result<NonNull<u8>, Failure> {
        let cache = Threads::current(self);
        let address = match Class::of(layout.size(), layout.align()) {
            Some(class) => self.alloc_small(cache, class, layout, zeroed)?,
            None => {
                let home = cache.map_or(&self.main, |cache| cache.home_for_request(layout.size()));
                let taken = self.take_large(home, layout, zeroed);
                self.after_slow_call(cache);
                taken.or_else(|failure| self.take_elsewhere(home, layout, zeroed, failure))?
            }
        };
        // SAFETY: the heap is not at address 0.
        Ok(unsafe { NonNull::new_unchecked(memory::pointer(address)) })
    }

    fn alloc_small(
        &'static self,
        cache: Option<ThreadCache>,
        class: Class,
        layout: Layout,
        zeroed: bool,
    ) -> Result<usize, Failure> {
        // A profile keeps the countdown itself.
        match cache.filter(|_| !Mode::Profiling.is_on()) {
            Some(own) => self.after_call(own, own.cache.ticker.count_small(layout.size())),
            None => self.after_slow_call(cache),
        }
        let address = match cache.and_then(|cache| cache.pop(class)) {
            Some(address) => address,
            None => {
                let home = cache.map_or(&self.main, |cache| cache.home_for_request(layout.size()));
                let taken = self.take_small(home, cache, class);
                taken.or_else(|failure| self.take_elsewhere(home, layout, false, failure))?
            }
        };
        if zeroed {
            // SAFETY: the block is ours, and at least this long.
            unsafe { memory::pointer(address).write_bytes(0, layout.size()) };
        }
        Ok(address)
    }

    /// As `alloc`, for callers that can return nothing but null.
    #[inline]
    pub(crate) fn alloc_or_report(&'static self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        self.alloc(layout, zeroed).inspect_err(|&failure| self.report(layout.size(), failure)).ok()
    }

    /// Serves a request for which `full` could not grow. Memory of another node is better than none.
    #[cold]
    fn take_elsewhere(
        &'static self,
        full: &Home,
        layout: Layout,
        zeroed: bool,
        failure: Failure,
    ) -> Result<usize, Failure> {
        for home in self.homes().filter(|home| home.number != full.number) {
            let taken = match Class::of(layout.size(), layout.align()) {
                Some(class) => self.take_small(home, None, class),
                None => self.take_large(home, layout, zeroed),
            };
            if taken.is_ok() {
                return taken;
            }
        }
        let address =
            if Essential::is_active() { self.take_essential(layout)? } else { return Err(failure) };
        if zeroed {
            // SAFETY: the block is ours and new, and at least this long.
            unsafe { self.tables.zero(address..address + layout.size(), layout.size()) };
        }
        Ok(address)
    }

    #[inline]
    fn take_small(
        &'static self,
        home: &Home,
        cache: Option<ThreadCache>,
        class: Class,
    ) -> Result<usize, Failure> {
        let take = |placing| match cache {
            Some(cache) => cache.refill(home, class, placing),
            None => home.shards.pool.take_block(class, Some(placing)),
        };
        take(Placing::Tidy).map_or_else(|| self.grow_for(home, Fit::slab(class), take), Ok)
    }

    /// The extent for a large block.
    #[inline(always)]
    pub(super) fn fit_for(&self, layout: Layout) -> Fit {
        if self.is_measured_out.load(Relaxed) || !may_cache() {
            Fit::block(layout)
        } else {
            stagger::padded_fit(layout)
        }
    }

    #[inline(always)]
    fn take_large(&'static self, home: &Home, layout: Layout, zeroed: bool) -> Result<usize, Failure> {
        let want = Want::new(self.fit_for(layout), Placing::Tidy);
        let take = |placing| home.shards.take_extent(&Want { placing, ..want }, may_cache);
        let extent = match home.shards.take_extent(&want, may_cache) {
            Some(extent) => extent,
            None => self.grow_for(home, want.fit, take)?,
        };
        if !want.suits_a_shard() {
            home.zone.make_way_for(&extent);
        }
        // SAFETY: the extent has just been taken from this home, for this fit.
        Ok(unsafe { Self::hand_out(home, extent, want.fit, layout, zeroed) })
    }

    /// # Safety
    /// The extent has just been taken from this home, for `fit`, which holds `layout`.
    #[inline(always)]
    pub(super) unsafe fn hand_out(
        home: &Home,
        extent: Range<usize>,
        fit: Fit,
        layout: Layout,
        zeroed: bool,
    ) -> usize {
        // The checked mode works out a block's extent from its address and size.
        let lead = if may_cache() { stagger::lead(layout, extent.len()) } else { 0 };
        let block = Large { extent, units: fit.units, lead };
        debug_assert!(block.size() >= layout.size());
        // SAFETY: the caller's conditions are this function's.
        unsafe { home.shards.pool.hand_out(&block, if zeroed { layout.size() } else { 0 }) }
    }

    /// Whether the calling thread's caches show that a small block which looks live was just freed.
    #[inline]
    pub(crate) fn just_freed(&'static self, class: Class, block: usize) -> bool {
        Threads::existing(self).is_some_and(|cache| cache.just_freed(self.home_of(block), class, block))
    }
}
