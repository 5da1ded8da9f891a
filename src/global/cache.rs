//! A thread's cache, and what happens when one of its stacks runs empty or full.
//!
//! A stack deepens each time it fails, as far as the budget allows. A cache holds only blocks of grains that were open
//! when they were freed, and a sweep empties it when any are closed.

use std::cell::Cell;
use std::marker::PhantomData;

use super::Global;
use super::gate::{Busy, Gate};
use super::home::Home;
use super::ticker::Ticker;
use crate::os::numa::Binding;
use crate::os::{Links, Listed, Relaxed8, Relaxed64, Zeroable};
use crate::pool::{Budget, Class, ClassMap, Placing, Stacks};
use crate::space::GRAIN;

/// A new thread frees this many blocks straight to their slabs. Its parent made them, and using them again
/// would have the two threads writing to the same cache lines.
const FIRST_FREES: u8 = 8;

/// On a machine with several nodes, a thread looks at its binding when this many requests have missed its
/// stacks, and at each one of a grain or more. It also does at each of its first, since threads are bound early.
const MISSES_PER_LOOK: usize = 64;

/// With no thread, and no room for anything, when zeroed. Only its own thread touches the cells.
#[repr(C)]
pub(super) struct Cache {
    /// Its home's, or an older one.
    pub(super) class_map: Cell<ClassMap>,
    pub(super) ticker: Ticker,
    pub(super) gate: Gate,
    /// Its thread has taken a slow path since the last round of maintenance.
    pub(super) is_used: Relaxed8,
    first_frees_left: Cell<u8>,
    /// The number of its home, the digest of the binding that chose that, and the requests that have missed.
    home: Cell<u8>,
    binding: Cell<u64>,
    misses: Cell<usize>,
    /// Its thread's `Id`, or 0 while it is vacant.
    pub(super) thread: Relaxed64,
    links: Links<Self>,
    pub(super) stacks: Stacks,
}

// SAFETY: every field is an integer, a null pointer or `Zeroable`.
unsafe impl Zeroable for Cache {}
// SAFETY: the cells are written only through a `ThreadCache` or by a fast path that has found room, so by the cache's own
// thread. The lock on the list of caches orders one such thread after another.
unsafe impl Sync for Cache {}

impl Listed for Cache {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Cache {
    /// Makes its thread's fast paths fail, until that thread opens it again.
    pub(super) fn close(&self, budget: &Budget) {
        self.gate.shut(|| self.stacks.close(budget));
    }

    /// Gives every block back to its slab.
    ///
    /// # Safety
    /// The cache is closed, and the caller has its gate's lock. Its thread is the caller, is gone, or has been
    /// kept out as [`Gate::sweep_if_shut`] does.
    pub(super) unsafe fn empty(&self, global: &Global) {
        // SAFETY: the stacks are closed, the caller keeps their thread out, and they hold only free blocks of the homes.
        unsafe { self.stacks.take_all(|class, blocks| global.give_blocks(class, blocks)) };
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
    #[inline(always)]
    pub(super) unsafe fn new(cache: &'static Cache, global: &'static Global) -> Self {
        Self { cache, global, stays_on_its_thread: PhantomData }
    }

    /// Forgets the last thread's home and depths. With those, this one would keep blocks that it frees for another node.
    pub(super) fn begin_thread(self) {
        self.move_to(&self.global.main);
        self.cache.binding.set(0);
        self.cache.gate.while_open(|| self.start_afresh(), || ());
        self.cache.first_frees_left.set(FIRST_FREES);
        self.cache.misses.set(0);
        self.cache.ticker.countdown.set(0);
    }

    /// What the gate calls, under its lock, before it opens.
    fn start_afresh(self) {
        self.cache.stacks.close(&self.global.tables.budget);
        // SAFETY: the gate is shut and locked, and this is the cache's own thread.
        unsafe { self.cache.empty(self.global) };
        self.cache.stacks.reset();
    }

    /// Keeps sweepers out while the result lives. Nothing may wait for a sweep or for growth meanwhile.
    #[inline]
    fn enter(self) -> Busy<'static> {
        self.cache.gate.enter(|| self.start_afresh())
    }

    /// Call it outside the gate. It takes the gate's lock, since it would otherwise undo a sweeper's closing.
    #[inline]
    fn deepen(self, class: Class) {
        let (stacks, budget) = (&self.cache.stacks, &self.global.tables.budget);
        if !self.cache.gate.is_open() || !stacks.is_deepest(class) {
            // SAFETY: they are this thread's stacks, and under the lock of an open gate, nobody closes them.
            let deepen = || _ = unsafe { stacks.deepen(class, budget, 0) };
            self.cache.gate.while_open(|| self.start_afresh(), deepen);
        }
    }

    #[inline]
    fn home(self) -> &'static Home {
        self.global.home_numbered(self.cache.home.get())
    }

    /// The home that should serve a request which has missed the stacks.
    #[inline]
    pub(super) fn home_for_request(self, size: usize) -> &'static Home {
        if self.global.nodes.are_used() || self.cache.home.get() != 0 {
            self.follow_binding(size);
        }
        self.home()
    }

    #[inline(never)]
    fn follow_binding(self, size: usize) {
        let misses = self.cache.misses.replace(self.cache.misses.get().wrapping_add(1));
        if !self.global.nodes.are_used() {
            self.move_to(&self.global.main);
        } else if misses < MISSES_PER_LOOK || misses.is_multiple_of(MISSES_PER_LOOK) || size >= GRAIN {
            let binding = Binding::current();
            // It is noted first, since making a home may allocate by way of another library's hook.
            if self.cache.binding.replace(binding.digest()) != binding.digest() {
                self.move_to(self.global.home_for(&binding));
            }
        }
    }

    fn move_to(self, home: &Home) {
        if self.cache.home.replace(home.number) != home.number {
            // It is emptied as it is next entered.
            self.cache.close(&self.global.tables.budget);
            self.cache.class_map.set(ClassMap::EMPTY);
        }
    }

    #[inline]
    pub(super) fn pop(self, class: Class) -> Option<usize> {
        // SAFETY: they are this thread's stacks.
        unsafe { self.cache.stacks.pop(class) }
    }

    /// Returns one block, and stocks the stack with more. `None` means that the pool must grow.
    pub(super) fn refill(self, home: &Home, class: Class, placing: Placing) -> Option<usize> {
        self.deepen(class);
        let _busy = self.enter();
        // SAFETY: they are this thread's stacks, the gate keeps sweepers out, and the shards do not allocate.
        unsafe { self.cache.stacks.refill(class, |out| home.shards.take_batch(class, out, placing)) }
    }

    /// Frees a block that the fast path would not take.
    ///
    /// # Safety
    /// The block is of this class, is in an open grain of `home`, and is unused.
    pub(super) unsafe fn overflow(self, home: &Home, class: Class, block: usize) {
        let stacks = &self.cache.stacks;
        if home.number != self.cache.home.get() {
            // SAFETY: the caller gives the block up, and it goes to its own home.
            return unsafe { home.shards.give_small(class, block, || true) };
        }
        if let Some(class_map) = home.zone.class_map_after(self.cache.class_map.get()) {
            self.cache.class_map.set(class_map);
        }
        // SAFETY: they are this thread's stacks.
        if unsafe { stacks.push(class, block) } {
            return;
        }
        if let Some(left) =
            self.cache.first_frees_left.get().checked_sub(1).filter(|_| stacks.depth(class) == 0)
        {
            self.cache.first_frees_left.set(left);
            // SAFETY: the caller gives the block up, and it goes to its own home.
            return unsafe { home.shards.pool.give_blocks(class, &[block]) };
        }
        self.deepen(class);
        let _busy = self.enter();
        // SAFETY: the stacks hold only free blocks of the homes, and each run goes to its own.
        let give = |home: &Home, run: &[usize]| unsafe { home.shards.give_batch(class, run) };
        let spill = |older: &[usize]| self.global.by_home(older, give);
        // SAFETY: they are this thread's stacks, the gate keeps sweepers out, and the shards do not allocate.
        unsafe { stacks.overflow(class, block, spill) };
    }

    /// Whether the block is among the last few of its class that this thread freed.
    #[inline]
    pub(super) fn just_freed(self, home: &Home, class: Class, block: usize) -> bool {
        // A thread that the budget has refused any depth frees to its shard, as do all for another home's blocks.
        let is_in_shard = || home.number != self.cache.home.get() || self.cache.stacks.depth(class) == 0;
        self.cache.stacks.was_just_given(class, block)
            || is_in_shard() && home.shards.just_freed(class, block)
    }
}
