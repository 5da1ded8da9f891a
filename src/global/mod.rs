//! The process's one general-purpose heap: per-thread caches over one pool.
//!
//! Nothing here calls a device, panics, or allocates from itself.

mod cache;
mod depot;
mod growth;
mod stacks;
mod threads;

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::os::fork::{self, Phase};
use crate::os::{Lock, RelaxedUsize, limits, memory};
use crate::pool::{Class, Fit, Pool, Shape, Tables, UNIT};
use crate::settings::Settings;
use crate::space::{Failure, Region, Space};
use depot::Depot;
use threads::Threads;

/// What the side tables name as the owner of the global pool's blocks.
pub(crate) const OWNER: usize = 1;

const MOST_DEPOT_SHARDS: usize = 16;

static GLOBAL: OnceLock<Global> = OnceLock::new();

pub(crate) struct Global {
    pub(crate) settings: Settings,
    pub(crate) pool: Pool,
    /// The region that is never released.
    pub(crate) first: OnceLock<&'static Region>,
    depot: Depot,
    threads: Threads,
    /// Goes up to ask every thread to empty its cache.
    flushes: RelaxedUsize,
    last_failure: Lock<Option<Failure>>,
}

/// A block from the calling thread's cache, if one is at hand.
#[inline(always)]
pub(crate) fn alloc_cached(layout: Layout) -> Option<NonNull<u8>> {
    let class = Class::of(layout.size(), layout.align())?;
    // SAFETY: they are this thread's stacks, or a sentinel.
    unsafe { threads::tops().pop(class) }.map(NonNull::with_exposed_provenance)
}

/// # Safety
/// The block came from the global pool for this layout, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free(block: *mut u8, layout: Layout) {
    match Class::of(layout.size(), layout.align()) {
        // SAFETY: the caller's promise.
        Some(class) => unsafe { free_small(block.expose_provenance(), class) },
        // SAFETY: the caller's promise.
        None => unsafe { free_large(block.expose_provenance(), layout.size()) },
    }
}

/// # Safety
/// The block is the global pool's, of this class, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free_small(block: usize, class: Class) {
    // SAFETY: they are this thread's stacks, or a sentinel.
    if !unsafe { threads::tops().push(class, block) } {
        // SAFETY: the caller's promise.
        unsafe { overflow(block, class) };
    }
}

/// `extern "C"` tells the compiler that the slow paths do not unwind, so that they can be tail calls.
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn overflow(block: usize, class: Class) {
    let Some(global) = Global::get() else { return };
    match Threads::current(global) {
        // SAFETY: the caller's promise.
        Some(cache) => unsafe { cache.overflow(class, block) },
        None => {
            // SAFETY: the caller's promise.
            unsafe { global.pool.give_blocks(class, &[block]) };
            global.pool.settle(true);
        }
    }
}

/// # Safety
/// The block is an extent of the global pool that was taken for `size` bytes, and is unused.
#[inline(never)]
pub(crate) unsafe extern "C" fn free_large(block: usize, size: usize) {
    let Some(global) = Global::get() else { return };
    match Threads::current(global) {
        // SAFETY: the caller's promise.
        Some(cache) => unsafe { cache.give_extent(block, Fit::units_for(size)) },
        None => {
            // SAFETY: the caller's promise.
            unsafe { global.pool.give_extent(block) };
            global.pool.settle(true);
        }
    }
}

impl Global {
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        GLOBAL.get()
    }

    /// Makes the heap, if this is the first call to succeed. The first call's settings hold.
    #[cold]
    pub(crate) fn start(settings: &Settings) -> Result<&'static Self, Failure> {
        static SETTINGS: OnceLock<Settings> = OnceLock::new();
        static TABLES: OnceLock<Tables> = OnceLock::new();
        static STARTING: Lock<()> = Lock::new(());
        fork::watch(fork::Layer::Global, |phase| {
            phase.hold_and(&STARTING, |()| _ = Self::get().map(|it| it.around_fork(phase)))
        });
        let _starting = STARTING.lock();
        if let Some(global) = Self::get() {
            return Ok(global);
        }
        let settings = *SETTINGS.get_or_init(|| settings.resolve());
        let tables = match TABLES.get() {
            Some(tables) => tables,
            None => Tables::new(None, settings.base, settings.limit)
                .map(|tables| TABLES.get_or_init(|| tables))?,
        };
        let depot = Depot::new(limits::cpus().min(MOST_DEPOT_SHARDS)).map_err(Failure::SideTables)?;
        Ok(GLOBAL.get_or_init(|| Self {
            settings,
            pool: Pool::new(tables, usize::MAX),
            first: OnceLock::new(),
            depot,
            threads: Threads::new(),
            flushes: RelaxedUsize::default(),
            last_failure: Lock::new(None),
        }))
    }

    pub(crate) fn space(&self) -> &'static Space {
        &self.pool.tables.space
    }

    /// The slow path of allocation. The size is not zero.
    #[inline]
    pub(crate) fn alloc(&'static self, layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Failure> {
        let cache = Threads::current(self);
        let (address, is_zero) = match Class::of(layout.size(), layout.align()) {
            Some(class) => {
                let take = || match cache {
                    Some(cache) => cache.refill(class),
                    None => self.pool.take_blocks(class, &mut [0]).first().copied(),
                };
                (take().map_or_else(|| self.grow_for(Fit::slab(class), take), Ok)?, false)
            }
            None => {
                let fit = Fit::block(layout);
                let take = || match zeroed {
                    true => self.pool.take_zeroed_extent(fit, layout.size()),
                    false => self.pool.take_extent(fit),
                };
                match cache.and_then(|cache| cache.take_extent(fit)) {
                    Some(address) => (address, false),
                    None => (take().map_or_else(|| self.grow_for(fit, take), Ok)?, zeroed),
                }
            }
        };
        // SAFETY: the heap is not at address 0.
        let block = unsafe { NonNull::new_unchecked(memory::pointer(address)) };
        if zeroed && !is_zero {
            // SAFETY: the block is ours, and at least this long.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        Ok(block)
    }

    /// As `alloc`, for callers that can return nothing but null.
    #[inline]
    pub(crate) fn alloc_or_report(&'static self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        self.alloc(layout, zeroed).inspect_err(|&failure| self.report(layout.size(), failure)).ok()
    }

    /// Makes a large block right for `new` bytes where it is, if it can.
    ///
    /// # Safety
    /// The block is an extent of the global pool that was taken for `old` bytes, and nothing uses
    /// what would be cut off.
    pub(crate) unsafe fn resize_large(&'static self, block: usize, old: usize, new: usize) -> bool {
        let units = Fit::units_for(new);
        // SAFETY: the caller's promise.
        let resize = || unsafe { self.pool.resize_extent(block, units) };
        // Below a grain, a copy costs less than the system calls of growing.
        let worth_growing = new > crate::space::GRAIN;
        let resized = units == Fit::units_for(old)
            || resize()
            || worth_growing && self.grow_behind(block, units) && resize();
        if new < old {
            self.pool.settle(true);
        }
        resized
    }

    /// Whether the calling thread's cache shows that a block which looks live was just freed.
    pub(crate) fn just_freed(&'static self, block: usize, shape: Shape) -> bool {
        Threads::existing(self).is_some_and(|cache| match shape {
            Shape::Small(class) => cache.just_freed(class, block),
            Shape::Large(_) => cache.holds_extent(block, shape.size() / UNIT),
        })
    }

    pub(crate) fn drain_depot(&self) {
        // SAFETY: the depot holds only free blocks of this pool.
        self.depot.drain(|class, blocks| _ = unsafe { self.pool.give_blocks(class, blocks) });
    }

    /// The bytes in blocks that the program has. Takes no lock.
    pub(crate) fn in_use(&self) -> usize {
        self.pool.handed_out().saturating_sub(self.depot.bytes() + self.threads.bytes())
    }

    fn around_fork(&self, phase: Phase) {
        phase.hold(&self.pool.reshaping);
        phase.hold(&self.last_failure);
        self.threads.around_fork(phase);
        self.depot.around_fork(phase);
        self.pool.around_fork(phase);
        self.pool.tables.around_fork(phase);
    }
}
