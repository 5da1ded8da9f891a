//! The process's one general-purpose heap: per-thread caches over one pool, or a few. See [`home`].
//!
//! Nothing here calls a device, panics, or allocates from itself.

mod budget;
mod cache;
#[cfg(test)]
mod crowds;
mod depot;
mod gate;
mod growth;
mod home;
mod lanes;
mod outbox;
mod repeats;
mod settle;
mod stacks;
mod sweep;
mod threads;
pub(crate) mod unsized_calls;
mod watched;

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use crate::os::fork::{self, Phase};
use crate::os::{Essential, Lock, barrier, limits, memory};
use crate::pool::{self, Class, Fit, Policy, Pool, Purpose, Shape, Tables, Thrift, Want, Zone};
use crate::settings::{Pages, Settings};
use crate::space::{Failure, GRAIN, PageSource, Space};
use crate::watch::{self, Mode, Quarantine};
use budget::Budget;
use cache::ThreadCache;
use depot::Depot;
use home::{Home, Nodes};
use lanes::Lanes;
use threads::Threads;

/// Under a memlock limit this low, one grain that stays pinned for a stray block is a large share of it.
const TIGHT_MEMLOCK: usize = 16 * GRAIN;

const MOST_DEPOT_SHARDS: usize = 16;

const LARGEST_ROOMY: usize = GRAIN / 4;

static GLOBAL: OnceLock<Global> = OnceLock::new();

pub(crate) struct Global {
    pub(crate) settings: Settings,
    pub(crate) tables: &'static Tables,
    pub(crate) main: Home,
    nodes: Nodes,
    lanes: Lanes,
    pub(crate) first: OnceLock<FirstRegion>,
    /// For this crate's own allocations when the heap is at its limit. See [`Essential`]. A profile's small
    /// samples are here too.
    essentials: Pool,
    essential_zone: &'static Zone,
    /// Whether those samples stay in the pool instead.
    samples_in_place: AtomicBool,
    quarantine: Quarantine,
    threads: Threads,
    budget: Budget,
    sweeping: Lock<()>,
    last_failure: Lock<Option<Failure>>,
}

/// The memory that is never released.
pub(crate) struct FirstRegion {
    pub(crate) range: Range<usize>,
    pub(crate) pages: Pages,
}

/// A block from the calling thread's cache, if one is at hand.
#[inline(always)]
pub(crate) fn alloc_cached(layout: Layout) -> Option<NonNull<u8>> {
    let class = Class::of(layout.size(), layout.align())?;
    // SAFETY: they are this thread's stacks, or ones that are never opened.
    let block = unsafe { threads::stacks().pop(class, layout.size()) }?;
    // SAFETY: a stack holds addresses in the heap, which is not at 0.
    Some(unsafe { NonNull::new_unchecked(memory::pointer(block)) })
}

/// # Safety
/// The block came from the global pool for this layout, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free(block: *mut u8, layout: Layout) {
    match Class::of(layout.size(), layout.align()) {
        // SAFETY: the same layout gave the block this class.
        Some(class) => unsafe { free_small(block.expose_provenance(), class) },
        // SAFETY: the same layout gave the block an extent.
        None => unsafe { free_large(block.expose_provenance(), layout.size()) },
    }
}

/// # Safety
/// The block is the global pool's, of this class, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free_small(block: usize, class: Class) {
    let stacks = threads::stacks();
    // SAFETY: they are this thread's stacks, or ones that are never opened.
    if !watched::push_if_cacheable(block, stacks.tag.get(), || unsafe { stacks.push(class, block) }) {
        // SAFETY: the stack did not take the block, so it is still ours to give.
        unsafe { free_small_slowly(block, class) };
    }
}

/// `extern "C"` tells the compiler that the slow paths do not unwind, so that they can be tail calls.
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
#[unsafe(link_section = "rdma_heap_calls")]
unsafe extern "C" fn free_small_slowly(block: usize, class: Class) {
    let Some(global) = Global::get() else { return };
    if !watch::is_on()
        && let Some(cache) = Threads::existing(global)
        // SAFETY: the caller gives the block up.
        && unsafe { cache.push_past_alarm(class, block) }
    {
        return;
    }
    // SAFETY: the stack did not take the block, so it is still ours to give.
    unsafe { free_small_to_pool(global, block, class) }
}

/// The rest of [`free_small_slowly`], apart so that the first part needs no stack frame.
///
/// # Safety
/// The block is the global pool's, of this class, and nothing uses it any more.
#[inline(never)]
#[allow(improper_ctypes_definitions)]
#[unsafe(link_section = "rdma_heap_calls")]
unsafe extern "C" fn free_small_to_pool(global: &'static Global, block: usize, class: Class) {
    // SAFETY: the caller gives the block up.
    if watch::is_on() && unsafe { global.free_watched(block, class.size()) } {
        return;
    }
    let cache = Threads::current(global);
    match cache.filter(|_| !global.tables.is_draining(block)) {
        // SAFETY: the block is free, and being in an open grain, it is not one of the essentials.
        Some(cache) => unsafe { cache.overflow(class, block) },
        // SAFETY: the block is free, and goes to the pool that it came from.
        None => unsafe { global.pool_of(block).give_blocks(class, &[block]) },
    }
    global.after_free(cache);
}

/// # Safety
/// The block is an extent of the global pool that was taken for `size` bytes, and is unused.
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
pub(crate) unsafe extern "C" fn free_large(block: usize, size: usize) {
    let Some(global) = Global::get() else { return };
    // SAFETY: the caller gives the block up.
    if watch::is_on() && unsafe { global.free_watched(block, Fit::units_for(size) * pool::UNIT) } {
        return;
    }
    let cache = Threads::current(global);
    // SAFETY: the block is free, and being in an open grain, it is not one of the essentials.
    let keep = |cache: ThreadCache| unsafe { cache.keep_extent(block, Fit::units_for(size)) };
    if global.tables.is_draining(block) || !cache.is_some_and(keep) {
        // SAFETY: the block is free, and goes to the pool that it came from.
        unsafe { global.pool_of(block).give_extent(block) };
    }
    global.after_free(cache);
}

/// Copies from a block that is about to be freed.
///
/// # Safety
/// Both are live blocks of the caller's with at least `len` bytes, and `from` is not read again.
#[inline(always)]
pub(crate) unsafe fn move_contents(from: *mut u8, to: *mut u8, len: usize) {
    match Global::get().filter(|_| len > GRAIN) {
        // SAFETY: two live blocks are apart, and the caller is done with the first.
        Some(global) => unsafe { global.tables.move_contents(from.addr(), to.addr(), len) },
        // SAFETY: two live blocks are apart.
        None => unsafe { to.copy_from_nonoverlapping(from, len) },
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
        fork::watch(fork::Layer::Zones, |phase| {
            phase.hold(&STARTING);
            if let Some(global) = Self::get() {
                global.tables.hold_outer_locks(phase);
            }
        });
        fork::watch(fork::Layer::Global, |phase| {
            if let Some(global) = Self::get() {
                global.around_fork(phase);
            }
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
        let cpus = limits::cpus();
        let depot = Depot::new(cpus.min(MOST_DEPOT_SHARDS)).map_err(Failure::SideTables)?;
        let is_preallocated = settings.initial.is_some();
        let is_tight = limits::memlock().is_some_and(|limit| limit.soft <= TIGHT_MEMLOCK);
        // A second zone would cost such a heap its one registration, or a good part of its limit or page pool.
        let is_bounded = settings.limit.is_some() || settings.pages.hugetlb_size().is_some();
        let is_one_piece = is_preallocated || is_bounded || is_tight;
        let source = PageSource { pages: settings.pages, numa_node: settings.numa_node, is_limited: true };
        let policy = Policy::new(Purpose::Local, source);
        let zone = Zone::create(
            tables,
            Policy {
                registers_whole: is_preallocated,
                sets_aside: !is_preallocated,
                keeps_large_apart: is_tight,
                ..policy
            },
        )?;
        let source = PageSource { pages: Pages::Base, numa_node: None, is_limited: false };
        let essential_zone = Zone::create(tables, Policy { source, is_uncached: true, ..policy })?;
        barrier::prepare();
        watch::start(&settings, tables.space.base()..tables.space.base() + tables.space.size());
        Ok(GLOBAL.get_or_init(|| Self {
            settings,
            tables,
            main: Home::new(zone, depot, 0),
            nodes: Nodes::new(!is_one_piece && settings.numa_node.is_none()),
            lanes: Lanes::new(!is_one_piece, cpus),
            first: OnceLock::new(),
            essentials: Pool::in_zone(essential_zone),
            essential_zone,
            samples_in_place: is_one_piece.into(),
            quarantine: Quarantine::default(),
            threads: Threads::new(),
            budget: Budget::default(),
            sweeping: Lock::new(()),
            last_failure: Lock::new(None),
        }))
    }

    pub(crate) fn space(&self) -> &'static Space {
        &self.tables.space
    }

    #[inline]
    fn is_essential(&self, block: usize) -> bool {
        self.tables.zone_at(block).is_some_and(|zone| std::ptr::eq(zone, self.essential_zone))
    }

    /// The pool of a live block of the global allocator's.
    #[inline]
    fn pool_of(&self, block: usize) -> &Pool {
        if self.is_essential(block) { &self.essentials } else { &self.home_of(block).pool }
    }

    /// The slow path of allocation. The size is not zero.
    #[inline]
    pub(crate) fn alloc(&'static self, layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Failure> {
        if watch::is_on() { self.alloc_watched(layout, zeroed) } else { self.alloc_unwatched(layout, zeroed) }
    }

    #[inline(always)]
    fn alloc_unwatched(&'static self, layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Failure> {
        let cache = Threads::current(self);
        let home = cache.map_or(&self.main, |cache| cache.home_for_request(layout.size()));
        let (address, is_zero) = match self.take(home, cache, layout, zeroed) {
            Ok(taken) => taken,
            Err(failure) => self.take_elsewhere(home, layout, zeroed, failure)?,
        };
        if self.budget.is_exceeded() {
            self.sweep_if_due();
            self.settle();
        } else if self.budget.thrift() != Thrift::NONE && cache.is_some_and(ThreadCache::counts_to_a_review) {
            self.ease_budget_if_due();
        }
        // SAFETY: the heap is not at address 0.
        let block = unsafe { NonNull::new_unchecked(memory::pointer(address)) };
        if zeroed && !is_zero {
            // SAFETY: the block is ours, and at least this long.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        Ok(block)
    }

    /// Returns the address, and whether the block is zero.
    #[inline(always)]
    fn take(
        &'static self,
        home: &'static Home,
        cache: Option<ThreadCache>,
        layout: Layout,
        zeroed: bool,
    ) -> Result<(usize, bool), Failure> {
        match Class::of(layout.size(), layout.align()) {
            Some(class) => Ok((self.take_small(home, cache, class)?, false)),
            None => self.take_large(home, cache, layout, zeroed),
        }
    }

    /// Serves a request for which `full` could not grow. Memory of another node is better than none.
    #[cold]
    fn take_elsewhere(
        &'static self,
        full: &Home,
        layout: Layout,
        zeroed: bool,
        failure: Failure,
    ) -> Result<(usize, bool), Failure> {
        for home in self.slab_homes().filter(|home| home.number != full.number) {
            if let Ok(taken) = self.take(home, None, layout, zeroed) {
                return Ok(taken);
            }
        }
        if Essential::is_active() { Ok((self.take_essential(layout)?, false)) } else { Err(failure) }
    }

    #[inline]
    fn take_small(
        &'static self,
        home: &Home,
        cache: Option<ThreadCache>,
        class: Class,
    ) -> Result<usize, Failure> {
        let take = |tidy| match cache {
            Some(cache) => cache.refill(home, class, tidy),
            None => home.pool.take_blocks(class, &mut [0], tidy).first().copied(),
        };
        take(true).map_or_else(|| self.grow_for(home, Fit::slab(class), take), Ok)
    }

    #[inline]
    fn take_large(
        &'static self,
        home: &'static Home,
        cache: Option<ThreadCache>,
        layout: Layout,
        zeroed: bool,
    ) -> Result<(usize, bool), Failure> {
        let fit = Fit::block(layout);
        if let Some(address) = cache.and_then(|cache| cache.take_extent(fit)) {
            return Ok((address, false));
        }
        let lane = cache.map_or(home, |cache| self.lane_for(home, cache.cache, fit));
        let take = |home: &Home, tidy| {
            let want = Want::new(fit, tidy);
            if zeroed {
                home.pool.take_zeroed_extent(&want, layout.size())
            } else {
                home.pool.take_extent(&want)
            }
        };
        if let Some(address) = take(lane, true) {
            return Ok((address, zeroed));
        }
        let mut taken = self.grow_for(lane, fit, |tidy| take(lane, tidy));
        if taken.is_err() && lane.lane != 0 {
            taken = self.grow_for(home, fit, |tidy| take(home, tidy));
        }
        Ok((taken?, zeroed))
    }

    /// As `alloc`, for callers that can return nothing but null.
    #[inline]
    pub(crate) fn alloc_or_report(&'static self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        let result = self.alloc(layout, zeroed);
        if let Err(failure) = result {
            self.report(layout.size(), failure);
        }
        result.ok()
    }

    /// A large block for one that has outgrown its place, where it could double twice, if there is such room.
    /// Beyond a size, the only such room is memory that was never used, and taking that costs more than copying.
    pub(crate) fn take_roomy(&'static self, layout: Layout) -> Option<usize> {
        if layout.size() > LARGEST_ROOMY || Mode::Uncached.is_on() {
            return None;
        }
        let fit = Fit::block(layout);
        let lane = |own: ThreadCache| self.lane_for(own.home_for_request(layout.size()), own.cache, fit);
        let home = Threads::existing(self).map_or(&self.main, lane);
        let block = home.pool.take_extent(&Want { room: 4, ..Want::new(fit, true) })?;
        Self::sample_afresh(block, layout.size());
        Some(block)
    }

    /// Makes a large block right for `new` bytes where it is, if it can.
    ///
    /// # Safety
    /// The block is an extent of the global pool that was taken for `old` bytes, and nothing uses what would
    /// be cut off.
    pub(crate) unsafe fn resize_large(&'static self, block: usize, old: usize, new: usize) -> bool {
        let units = Fit::units_for(new);
        if units == Fit::units_for(old) {
            return true;
        }
        if Mode::Uncached.is_on() || self.is_essential(block) {
            return false;
        }
        let home = self.home_of(block);
        // SAFETY: the block is this pool's, and the caller has no use for what is cut off.
        let resize = || unsafe { home.pool.resize_extent(block, units) };
        // Below a grain, a copy costs less than the system calls of growing.
        let is_resized =
            resize() || new > GRAIN && home.zone.grow_behind(block, units, self.step(home)) && resize();
        if is_resized {
            Self::sample_afresh(block, new);
        }
        if new < old {
            self.settle();
        }
        is_resized
    }

    pub(crate) fn zones(&self) -> impl Iterator<Item = &'static Zone> {
        self.homes().map(|home| home.zone)
    }

    /// Whether the calling thread's cache shows that a block which looks live was just freed.
    #[inline]
    pub(crate) fn just_freed(&'static self, block: usize, shape: Shape) -> bool {
        Threads::existing(self).is_some_and(|cache| cache.just_freed(block, shape))
    }

    /// The bytes in blocks that the program has. Takes no lock.
    pub(crate) fn in_use(&self) -> usize {
        let in_depots: usize = self.homes().map(|home| home.depot.bytes()).sum();
        let in_caches: usize = self.threads.all().map(cache::Cache::bytes).sum();
        let handed_out: usize = self.homes().map(|home| home.pool.handed_out()).sum();
        handed_out.saturating_sub(in_depots + in_caches) + self.essentials.handed_out()
    }

    fn around_fork(&'static self, phase: Phase) {
        phase.hold(&self.last_failure);
        phase.hold(&self.sweeping);
        self.threads.around_fork(phase);
        self.nodes.around_fork(phase);
        self.homes().for_each(|home| home.depot.around_fork(phase));
        self.homes().for_each(|home| home.pool.around_fork(phase));
        self.essentials.around_fork(phase);
        self.tables.hold_inner_locks(phase);
        watch::around_fork(phase);
        if phase.is_child() {
            self.threads.forget_others(self);
        }
    }
}
