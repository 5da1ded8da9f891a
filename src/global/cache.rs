//! A thread's cache, and what happens when one of its stacks runs empty or full.
//!
//! A stack deepens each time it fails, up to a cap in bytes. A cache holds only blocks of grains that were
//! open when they were freed, and a sweep empties it when any are closed.

use std::marker::PhantomData;

use super::Global;
use super::gate::{Busy, Gate};
use super::stacks::Stacks;
use crate::os::{Relaxed8, Relaxed64, RelaxedUsize, Zeroable};
use crate::pool::{Class, ExtentCache, Fit, Shape, UNIT};
use crate::watch::Mode;

/// A new thread frees this many blocks straight to their slabs. Its parent made them, and using them again
/// would have the two threads writing to the same cache lines.
const FIRST_FREES: u8 = 8;

/// While the zone's alarm is set, one in this many frees looks at the clock.
const FREES_PER_TICK: u8 = 16;

#[repr(C)]
pub(super) struct Cache {
    pub(super) stacks: Stacks,
    pub(super) gate: Gate,
    extents: ExtentCache,
    /// The bytes that it may hold at its present depths, and what that was when it was last swept.
    capacity: RelaxedUsize,
    lost: RelaxedUsize,
    /// Non-zero once its capacity counts the extents.
    keeps_extents: Relaxed8,
    first_frees_left: Relaxed8,
    frees: Relaxed8,
    /// Its shard of the depot.
    home: RelaxedUsize,
    /// Its thread's `Id`, or 0 while it is vacant.
    pub(super) thread: Relaxed64,
    pub(super) older: RelaxedUsize,
    pub(super) next_vacant: RelaxedUsize,
}

// SAFETY: every field is `Zeroable`.
unsafe impl Zeroable for Cache {}

impl Cache {
    /// Readies a new cache, which follows `older` in the list of all.
    pub(super) fn follow(&self, older_address: usize, older: Option<&Self>) {
        self.older.set(older_address);
        self.home.set(older.map_or(0, |older| older.home.get() + 1));
    }

    pub(super) fn begin_thread(&self) {
        self.first_frees_left.set(FIRST_FREES);
        self.lost.set(0);
    }

    pub(super) fn bytes(&self) -> usize {
        self.extents.bytes() + Class::all().map(|class| self.stacks.len(class) * class.size()).sum::<usize>()
    }

    pub(super) fn close(&self) {
        self.gate.shut(|| self.stacks.close());
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity.get()
    }

    /// Gives everything back to the pool.
    ///
    /// # Safety
    /// The cache is closed, and the caller has its gate's lock. Its thread is the caller, is gone, or has been
    /// kept out as [`Gate::sweep_if_shut`] does.
    pub(super) unsafe fn empty(&self, global: &Global) {
        // Its thread may have deepened a stack just as it was being closed.
        self.stacks.close();
        // SAFETY: the stacks hold only free blocks of the global pool, and the caller keeps their thread out.
        unsafe { self.stacks.take_all(|class, blocks| global.pool.give_blocks(class, blocks)) };
        // SAFETY: the cache holds only free extents of the global pool.
        self.extents.drain(|address| unsafe { global.pool.give_extent(address) });
        self.keeps_extents.set(0);
        let capacity = self.capacity.get();
        if capacity != 0 {
            self.capacity.set(0);
            self.lost.set(capacity);
            global.budget.repay(capacity);
        }
    }

    /// Drops what a vanished thread had, since it may have been half-way through moving it.
    pub(super) fn forget_blocks(&self) {
        self.stacks.forget();
        self.extents.forget();
    }
}

/// A cache in the hands of its own thread.
#[derive(Clone, Copy)]
pub(super) struct ThreadCache {
    pub(super) cache: &'static Cache,
    global: &'static Global,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl ThreadCache {
    /// # Safety
    /// The cache is the calling thread's.
    pub(super) unsafe fn new(cache: &'static Cache, global: &'static Global) -> Self {
        Self { cache, global, stays_on_its_thread: PhantomData }
    }

    /// Keeps sweepers out while the result lives. Nothing may wait for a sweep or for growth meanwhile.
    #[inline]
    fn enter(self) -> Busy<'static> {
        self.cache.gate.enter(|| {
            // SAFETY: the gate is shut and locked, and this is the cache's own thread.
            unsafe { self.cache.empty(self.global) };
            self.cache.stacks.open();
            if Mode::Profiling.is_on() {
                self.cache.stacks.divert();
            }
        })
    }

    #[inline]
    fn edit(self, _: &Busy<'_>, class: Class, change: impl FnOnce(&mut [usize], usize) -> usize) {
        // SAFETY: the stacks are this thread's, the gate keeps sweepers out, and neither the depot nor the
        // slabs allocate.
        unsafe { self.cache.stacks.edit(class, change) }
    }

    fn add_capacity(self, _: &Busy<'_>, bytes: usize) {
        if bytes != 0 {
            self.cache.capacity.set(self.cache.capacity.get() + bytes);
            self.global.budget.borrow(bytes);
        }
    }

    /// A thread that allocates again after a sweep was not idle, and the budget should have room for it.
    #[inline]
    fn claim_what_was_lost(self, _: &Busy<'_>) {
        let lost = self.cache.lost.get();
        if lost != 0 {
            self.cache.lost.set(0);
            self.global.budget.make_room_again(lost);
        }
    }

    /// Returns one block, and stocks the stack with more. `None` means that the pool must grow.
    pub(super) fn refill(self, class: Class, tidy: bool) -> Option<usize> {
        let (busy, mut block) = (self.enter(), None);
        self.claim_what_was_lost(&busy);
        self.add_capacity(&busy, self.cache.stacks.deepen(class));
        self.edit(&busy, class, |slots, mut len| {
            let half = slots.len() / 2;
            if len == 0 {
                len = self.global.depot.take(self.cache.home.get(), class, &mut slots[..half]);
            }
            if len == 0 {
                len = self.global.pool.take_blocks(class, &mut slots[..half], tidy).len();
                slots.copy_within(half - len..half, 0);
            }
            block = slots[..len].last().copied();
            len.saturating_sub(1)
        });
        block
    }

    /// Frees a block that the fast path would not take.
    ///
    /// # Safety
    /// The block is the global pool's, of this class, and unused.
    pub(super) unsafe fn overflow(self, class: Class, block: usize) {
        let (busy, stacks) = (self.enter(), &self.cache.stacks);
        if stacks.depth(class) == 0 {
            if let Some(left) = self.cache.first_frees_left.get().checked_sub(1) {
                self.cache.first_frees_left.set(left);
                // SAFETY: the caller gives the block up.
                return unsafe { self.global.pool.give_blocks(class, &[block]) };
            }
            self.add_capacity(&busy, stacks.deepen(class));
        }
        let mut is_wanted_elsewhere = false;
        self.edit(&busy, class, |slots, mut len| {
            if len == slots.len() {
                let older = &slots[..len.div_ceil(2)];
                is_wanted_elsewhere = self.global.depot.put(self.cache.home.get(), class, older);
                if !is_wanted_elsewhere {
                    // SAFETY: the stacks hold only free blocks of the global pool.
                    unsafe { self.global.pool.give_blocks(class, older) };
                }
                slots.copy_within(len.div_ceil(2).., 0);
                len /= 2;
            }
            slots[len] = block;
            len + 1
        });
        if is_wanted_elsewhere {
            self.add_capacity(&busy, stacks.deepen(class));
        }
    }

    #[inline]
    pub(super) fn take_extent(self, fit: Fit) -> Option<usize> {
        if !ExtentCache::suits(fit.units) {
            return None;
        }
        let busy = self.enter();
        self.claim_what_was_lost(&busy);
        // A thread that only frees has no use for them.
        if self.cache.keeps_extents.get() == 0 {
            self.cache.keeps_extents.set(1);
            self.add_capacity(&busy, ExtentCache::CAP);
        }
        self.cache.extents.take(fit)
    }

    /// Returns whether it kept the extent.
    ///
    /// # Safety
    /// The extent is the global pool's, of this length, and unused.
    #[inline]
    pub(super) unsafe fn keep_extent(self, address: usize, units: usize) -> bool {
        if !ExtentCache::suits(units) {
            return false;
        }
        let _busy = self.enter();
        // SAFETY: the cache holds only free extents of the global pool.
        let give = |address| unsafe { self.global.pool.give_extent(address) };
        self.cache.keeps_extents.get() != 0 && self.cache.extents.put(address, units, give)
    }

    /// Whether this free is one that should look at the clock.
    #[inline]
    pub(super) fn counts_to_a_tick(self) -> bool {
        self.cache.frees.set(self.cache.frees.get().wrapping_add(1));
        self.cache.frees.get().is_multiple_of(FREES_PER_TICK)
    }

    /// Whether the block is among the last few that this thread freed.
    #[inline]
    pub(super) fn just_freed(self, block: usize, shape: Shape) -> bool {
        let (busy, mut found) = (self.enter(), false);
        match shape {
            Shape::Small(class) => self.edit(&busy, class, |slots, len| {
                found = slots[len.saturating_sub(8)..len].contains(&block);
                len
            }),
            Shape::Large(_) => found = self.cache.extents.holds(block, shape.size() / UNIT),
        }
        found
    }
}
