//! A thread's cache, and what happens when one of its stacks runs empty or full.
//!
//! A stack deepens each time it fails, up to a cap in bytes. But a few cached blocks, scattered by a
//! program that frees in random order, could each keep a huge page resident. So a thread that sees
//! the program shrinking *sheds*: it empties its cache and the depot, and frees straight to the slabs
//! for as long as that keeps emptying them.

use std::marker::PhantomData;

use super::Global;
use super::stacks::Stacks;
use crate::os::{Relaxed8, RelaxedUsize, Zeroable};
use crate::pool::{Class, ExtentCache, Fit};
use crate::size::MIB;

/// Shedding ends after this many frees in a row that empty no slab.
const SHEDDING_PATIENCE: u8 = 64;

/// A new thread begins by shedding this many frees. They are of blocks that its parent made, and
/// using those again would have the two threads writing to the same cache lines.
const FIRST_FREES: u8 = 8;

/// In a heap no larger than this, scattered blocks cannot hold enough to be worth shedding for.
const SMALL_HEAP: usize = 64 * MIB;

#[repr(C)]
pub(super) struct Cache {
    pub(super) stacks: Stacks,
    extents: ExtentCache,
    /// Non-zero while extents are not kept.
    extents_closed: Relaxed8,
    /// Counts down to the end of shedding.
    shedding: Relaxed8,
    /// The last of the global flush requests that it has obeyed.
    flushes: RelaxedUsize,
    /// Its shard of the depot.
    home: RelaxedUsize,
    pub(super) older: RelaxedUsize,
    pub(super) next_vacant: RelaxedUsize,
}

// SAFETY: every field is `Zeroable`.
unsafe impl Zeroable for Cache {}

impl Cache {
    /// Readies a new cache, which follows `older` in the list of all.
    pub(super) fn begin(&self, older_address: usize, older: Option<&Self>) {
        Class::all().for_each(|class| self.stacks.reset(class));
        self.shedding.set(FIRST_FREES);
        self.older.set(older_address);
        self.home.set(older.map_or(0, |older| older.home.get() + 1));
    }

    pub(super) fn bytes(&self) -> usize {
        self.extents.bytes() + Class::all().map(|class| self.stacks.len(class) * class.size()).sum::<usize>()
    }
}

/// A cache in the hands of its own thread.
#[derive(Clone, Copy)]
pub(super) struct ThreadCache {
    cache: &'static Cache,
    global: &'static Global,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl ThreadCache {
    /// # Safety
    /// The cache is the calling thread's.
    pub(super) unsafe fn new(cache: &'static Cache, global: &'static Global) -> Self {
        Self { cache, global, stays_on_its_thread: PhantomData }
    }

    fn edit(self, class: Class, change: impl FnOnce(&mut [usize], usize) -> usize) {
        // SAFETY: the stacks are this thread's, and neither the depot nor the slabs allocate.
        unsafe { self.cache.stacks.edit(class, change) }
    }

    /// Returns one block, and stocks the stack with more. `None` means that the pool must grow.
    pub(super) fn refill(self, class: Class) -> Option<usize> {
        self.obey_flushes();
        self.cache.stacks.deepen(class);
        self.edit(class, |slots, len| {
            let half = slots.len() / 2;
            let Some(room) = slots.get_mut(..half).filter(|_| len == 0) else { return len };
            match self.global.depot.take(self.cache.home.get(), class, room) {
                0 => {
                    let taken = self.global.pool.take_blocks(class, room).len();
                    room.copy_within(half - taken.., 0);
                    taken
                }
                taken => taken,
            }
        });
        // SAFETY: the stacks are this thread's.
        unsafe { self.cache.stacks.tops.pop(class) }.map(usize::from)
    }

    /// Frees a block whose stack is full.
    ///
    /// # Safety
    /// The block is the global pool's, of this class, and unused.
    pub(super) unsafe fn overflow(self, class: Class, block: usize) {
        self.obey_flushes();
        let stacks = &self.cache.stacks;
        let mut is_sparse = false;
        if stacks.depth(class) != 0 {
            is_sparse = self.pass_on(class, stacks.len(class).div_ceil(2));
        } else if self.cache.shedding.get() == 0 {
            stacks.deepen(class);
        }
        // SAFETY: the stacks are this thread's.
        if !unsafe { stacks.tops.push(class, block) } {
            // SAFETY: the caller's promise.
            let emptied = unsafe { self.global.pool.give_blocks(class, &[block]) } != 0;
            self.cache.shedding.set(if emptied {
                SHEDDING_PATIENCE
            } else {
                self.cache.shedding.get().saturating_sub(1)
            });
        }
        self.settle(is_sparse);
    }

    /// Moves the oldest `count` blocks to the depot or else the slabs. Returns whether they emptied
    /// far more memory than their own, which shows that the slabs are all but unused.
    fn pass_on(self, class: Class, count: usize) -> bool {
        let (mut wanted, mut emptied) = (false, 0);
        self.edit(class, |slots, len| {
            wanted = self.global.depot.put(self.cache.home.get(), class, &slots[..count]);
            if !wanted {
                // SAFETY: the stacks hold only free blocks of the global pool.
                emptied = unsafe { self.global.pool.give_blocks(class, &slots[..count]) };
            }
            slots.copy_within(count..len, 0);
            len - count
        });
        if wanted {
            self.cache.stacks.deepen(class);
        }
        emptied >= 2
            && emptied * class.slab_size() >= 4 * count * class.size()
            && self.global.pool.held() > SMALL_HEAP
    }

    #[inline]
    pub(super) fn take_extent(self, fit: Fit) -> Option<usize> {
        self.cache.extents_closed.set(0);
        self.cache.extents.take(fit)
    }

    /// # Safety
    /// The extent is the global pool's, of this length, and unused.
    #[inline]
    pub(super) unsafe fn give_extent(self, address: usize, units: usize) {
        self.obey_flushes();
        // SAFETY: the caller's promise, and the cache holds only such extents.
        let give = |address| unsafe { self.global.pool.give_extent(address) };
        if self.cache.extents_closed.get() != 0 || !self.cache.extents.put(address, units, give) {
            give(address);
        }
        self.settle(false);
    }

    /// Whether the block is among the last few that this thread freed.
    pub(super) fn just_freed(self, class: Class, block: usize) -> bool {
        let mut found = false;
        self.edit(class, |slots, len| {
            found = slots[len.saturating_sub(8)..len].contains(&block);
            len
        });
        found
    }

    pub(super) fn holds_extent(self, address: usize, units: usize) -> bool {
        self.cache.extents.holds(address, units)
    }

    #[inline]
    pub(super) fn settle(self, is_sparse: bool) {
        if self.global.pool.settle(true) | is_sparse {
            self.shed();
        }
    }

    #[cold]
    fn shed(self) {
        self.flush();
        self.global.drain_depot();
        self.cache.shedding.set(SHEDDING_PATIENCE);
        self.cache.extents_closed.set(1);
        self.global.pool.settle(true);
    }

    #[inline]
    fn obey_flushes(self) {
        if self.cache.flushes.get() != self.global.flushes.get() {
            self.cache.flushes.set(self.global.flushes.get());
            self.flush();
        }
    }

    /// Gives everything back to the pool.
    #[cold]
    pub(super) fn flush(self) {
        for class in Class::all().filter(|&class| self.cache.stacks.depth(class) != 0) {
            self.edit(class, |slots, len| {
                // SAFETY: the stacks hold only free blocks of the global pool.
                unsafe { self.global.pool.give_blocks(class, &slots[..len]) };
                0
            });
            self.cache.stacks.reset(class);
        }
        // SAFETY: the cache holds only free extents of the global pool.
        self.cache.extents.drain(|address| unsafe { self.global.pool.give_extent(address) });
    }

    /// Empties the cache for its next thread.
    pub(super) fn retire(self) -> &'static Cache {
        self.flush();
        self.cache.shedding.set(FIRST_FREES);
        self.global.pool.settle(true);
        self.cache
    }
}
