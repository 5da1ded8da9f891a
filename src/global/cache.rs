//! A thread's cache, and what happens when one of its stacks runs empty or full.
//!
//! A stack deepens each time it fails, up to a cap in bytes. A cache holds only blocks of grains that were
//! open when they were freed, and a sweep empties it when any are closed.

use std::marker::PhantomData;
use std::ptr;

use super::budget::Loan;
use super::gate::{Busy, Gate};
use super::lanes::Trips;
use super::outbox::Outbox;
use super::repeats::Repeats;
use super::stacks::Stacks;
use super::{Global, Home};
use crate::os::numa::Binding;
use crate::os::{Relaxed8, Relaxed64, RelaxedUsize, UPKEEP, Zeroable};
use crate::pool::{Class, ExtentCache, Fit, Shape, UNIT};
use crate::space::GRAIN;
use crate::watch::Mode;

/// A new thread frees this many blocks straight to their slabs. Its parent made them, and using them again
/// would have the two threads writing to the same cache lines.
const FIRST_FREES: u8 = 8;

/// While the zone's alarm is set, one in this many frees looks at the clock.
const FREES_PER_TICK: u8 = 16;

/// On a machine with several nodes, a thread looks at its binding when this many requests have missed its
/// stacks, and at each one of a grain or more. It also does at each of its first, since threads are bound early.
const MISSES_PER_LOOK: usize = 64;

/// The parts of a cache that count in its capacity only once they are used.
#[derive(Clone, Copy)]
enum Part {
    Repeats = 1,
    Outbox = 2,
}

#[repr(C)]
pub(super) struct Cache {
    pub(super) stacks: Stacks,
    pub(super) gate: Gate,
    extents: ExtentCache,
    repeats: Repeats,
    /// The bytes that it may hold at its present depths, and what that was when it was last swept.
    capacity: RelaxedUsize,
    lost: RelaxedUsize,
    /// See [`Loan::claimed`].
    claimed: RelaxedUsize,
    /// The part of its capacity that is for `extents`. A thread that only frees has none.
    extent_room: RelaxedUsize,
    /// A bit for each [`Part`] that its capacity counts.
    parts: Relaxed8,
    first_frees_left: Relaxed8,
    frees: Relaxed8,
    thrifty_misses: Relaxed8,
    /// Caches are numbered as they are made. This chooses its shard of a depot, and its lane.
    shard: RelaxedUsize,
    pub(super) trips: Trips,
    /// The number of its home, the digest of the binding that chose that, and the requests that have missed.
    home: Relaxed8,
    binding: Relaxed64,
    misses: RelaxedUsize,
    /// Its thread's `Id`, or 0 while it is vacant.
    pub(super) thread: Relaxed64,
    pub(super) older: RelaxedUsize,
    pub(super) next_vacant: RelaxedUsize,
    outbox: Outbox,
}

// SAFETY: every field is `Zeroable`.
unsafe impl Zeroable for Cache {}

impl Cache {
    /// Readies a new cache, which follows `older` in the list of all.
    pub(super) fn follow(&self, older_address: usize, older: Option<&Self>) {
        self.older.set(older_address);
        self.shard.set(older.map_or(0, |older| older.shard.get() + 1));
    }

    pub(super) fn begin_thread(&self) {
        self.first_frees_left.set(FIRST_FREES);
        self.lost.set(0);
        self.misses.set(0);
    }

    pub(super) fn shard(&self) -> usize {
        self.shard.get()
    }

    fn uses(&self, part: Part) -> bool {
        self.parts.get() & part as u8 != 0
    }

    pub(super) fn bytes(&self) -> usize {
        let in_stacks: usize = Class::all().map(|class| self.stacks.len(class) * class.size()).sum();
        in_stacks + self.extents.bytes() + self.repeats.bytes() + self.outbox.bytes()
    }

    pub(super) fn close(&self) {
        self.gate.shut(|| self.stacks.close());
    }

    pub(super) fn loan(&self) -> Loan {
        Loan { capacity: self.capacity.get(), claimed: self.claimed.get() }
    }

    /// Gives everything back to the pool.
    ///
    /// # Safety
    /// The cache is closed, and the caller has its gate's lock. Its thread is the caller, is gone, or has been
    /// kept out as [`Gate::sweep_if_shut`] does.
    pub(super) unsafe fn empty(&self, global: &Global) {
        // Its thread may have deepened a stack just as it was being closed.
        self.stacks.close();
        // SAFETY: a cache holds only free blocks of the homes.
        let give_blocks = |class, blocks: &[usize]| unsafe { global.give_blocks(class, blocks) };
        // SAFETY: a cache holds only free extents of the homes.
        let give_extent = |address| unsafe { global.give_extent(address) };
        // SAFETY: the stacks are closed, and the caller keeps their thread out.
        unsafe { self.stacks.take_all(give_blocks) };
        Class::all().for_each(|class| self.outbox.take(class, |blocks| give_blocks(class, blocks)));
        self.extents.drain(give_extent);
        self.repeats.drain(give_extent);
        let loan = self.loan();
        self.parts.set(0);
        self.extent_room.set(0);
        if loan.capacity != 0 {
            self.capacity.set(0);
            self.claimed.set(0);
            self.lost.set(loan.capacity);
            global.budget.repay(loan);
        }
    }

    /// Drops what a vanished thread had, since it may have been half-way through moving it.
    pub(super) fn forget_blocks(&self) {
        self.stacks.forget();
        self.extents.forget();
        self.repeats.drain(drop);
        self.outbox.forget();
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

    fn borrow(self, _: &Busy<'_>, loan: Loan) {
        if loan.capacity != 0 {
            self.cache.capacity.set(self.cache.capacity.get() + loan.capacity);
            self.cache.claimed.set(self.cache.claimed.get() + loan.claimed);
            self.global.budget.borrow(loan);
        }
    }

    #[inline]
    fn deepen(self, busy: &Busy<'_>, class: Class) {
        let capacity = self.cache.stacks.deepen(class, self.global.budget.thrift());
        self.borrow(busy, Loan { capacity, claimed: capacity });
    }

    #[inline]
    fn begin_using(self, busy: &Busy<'_>, part: Part, capacity: usize) {
        if !self.cache.uses(part) {
            self.cache.parts.set(self.cache.parts.get() | part as u8);
            self.borrow(busy, Loan { capacity, claimed: 0 });
        }
    }

    #[inline]
    fn home(self) -> &'static Home {
        self.global.home_numbered(self.cache.home.get())
    }

    #[inline]
    fn is_at_home(self, block: usize) -> bool {
        !self.global.nodes.have_homes() || ptr::eq(self.global.home_of(block), self.home())
    }

    /// Whether an extent is of this thread's home, or of one of its lanes that is in use.
    #[inline]
    fn is_in_a_lane_of_ours(self, extent: usize) -> bool {
        self.global.has_one_home() || {
            let home = self.global.home_of(extent);
            home.parent == self.cache.home.get() && self.global.lanes.is_in_use(home.lane)
        }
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
        let misses = self.cache.misses.get();
        self.cache.misses.set(misses.wrapping_add(1));
        if !self.global.nodes.are_used() {
            self.move_to(&self.global.main);
        } else if misses < MISSES_PER_LOOK || misses.is_multiple_of(MISSES_PER_LOOK) || size >= GRAIN {
            let binding = Binding::current();
            if binding.digest() != self.cache.binding.get() {
                // First, since making a home may allocate by way of another library's hook.
                self.cache.binding.set(binding.digest());
                self.move_to(self.global.home_for(&binding));
                // The home may be new, and its thread may never free by the slow path.
                self.global.share_alarms();
            }
        }
    }

    fn move_to(self, home: &Home) {
        if home.number != self.cache.home.get() {
            // It is emptied as it is next entered.
            self.cache.close();
            self.cache.home.set(home.number);
            self.cache.stacks.tag.set(home.tag);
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
    pub(super) fn refill(self, home: &Home, class: Class, tidy: bool) -> Option<usize> {
        let (busy, mut block) = (self.enter(), None);
        self.claim_what_was_lost(&busy);
        self.deepen(&busy, class);
        self.edit(&busy, class, |slots, mut len| {
            let half = (slots.len() / 2).max(1);
            if len == 0 {
                len = home.depot.take(self.cache.shard.get(), class, &mut slots[..half]);
            }
            if len == 0 {
                len = home.pool.take_blocks(class, &mut slots[..half], tidy).len();
                slots.copy_within(half - len..half, 0);
            }
            block = slots[..len].last().copied();
            len.saturating_sub(1)
        });
        block
    }

    /// Caches a block as the fast path would have, but for its zone's alarm. Returns whether it did, which it does
    /// not if this free is one that should look at the clock.
    ///
    /// # Safety
    /// The block is the global pool's, of this class, and unused.
    #[inline]
    pub(super) unsafe fn push_past_alarm(self, class: Class, block: usize) -> bool {
        let frees = self.cache.frees.get().wrapping_add(1);
        if frees.is_multiple_of(FREES_PER_TICK)
            || self.global.tables.is_draining(block)
            || !self.is_at_home(block)
        {
            return false;
        }
        self.cache.frees.set(frees);
        // SAFETY: the stacks are this thread's.
        unsafe { self.cache.stacks.push(class, block) }
    }

    /// Frees a block that the fast path would not take.
    ///
    /// # Safety
    /// The block is the global pool's, of this class, and unused.
    pub(super) unsafe fn overflow(self, class: Class, block: usize) {
        let (busy, stacks) = (self.enter(), &self.cache.stacks);
        if !self.is_at_home(block) {
            // SAFETY: the caller gives the block up.
            return unsafe { self.send_home(&busy, class, block) };
        }
        if stacks.depth(class) == 0 {
            if let Some(left) = self.cache.first_frees_left.get().checked_sub(1) {
                self.cache.first_frees_left.set(left);
                // SAFETY: the caller gives the block up.
                return unsafe { self.global.give_blocks(class, &[block]) };
            }
            self.deepen(&busy, class);
        }
        let mut is_wanted_elsewhere = false;
        self.edit(&busy, class, |slots, mut len| {
            if len == slots.len() {
                let older = &slots[..len.div_ceil(2)];
                is_wanted_elsewhere = self.home().depot.put(self.cache.shard.get(), class, older);
                if !is_wanted_elsewhere {
                    // SAFETY: the stacks hold only free blocks of the global pool.
                    unsafe { self.global.give_blocks(class, older) };
                }
                slots.copy_within(len.div_ceil(2).., 0);
                len /= 2;
            }
            slots[len] = block;
            len + 1
        });
        if is_wanted_elsewhere {
            self.deepen(&busy, class);
        }
    }

    /// # Safety
    /// The block is another home's, of this class, and unused.
    unsafe fn send_home(self, busy: &Busy<'_>, class: Class, block: usize) {
        self.begin_using(busy, Part::Outbox, Outbox::CAP);
        let send = |home: &Home, blocks: &[usize]| {
            if !home.depot.put(self.cache.shard.get(), class, blocks) {
                // SAFETY: the outbox holds only free blocks, and these are of this home.
                unsafe { home.pool.give_blocks(class, blocks) };
            }
        };
        self.cache.outbox.put(class, block, |blocks| self.global.by_home(blocks, send));
    }

    /// So much must come back from a thread that falls idle. Without upkeep that takes an alarm, which slows every
    /// free, and is worth it only in a crowd.
    #[inline]
    fn keeps_repeats_of(self, units: usize) -> bool {
        Repeats::suits(units) && (UPKEEP.is_running() || self.global.lanes.was_crowded())
    }

    fn evict(self) -> impl Fn(usize) {
        // SAFETY: it is called only with what the cache held, which is free extents of the homes.
        move |address| unsafe { self.global.give_extent(address) }
    }

    /// Whether an extent of this length goes to `extents`. If not, it may be a repeat.
    #[inline]
    fn has_room_for(self, units: usize) -> bool {
        ExtentCache::suits(units) && units * UNIT <= self.global.budget.thrift().extent_room()
    }

    #[inline]
    pub(super) fn take_extent(self, fit: Fit) -> Option<usize> {
        let may_repeat = self.keeps_repeats_of(fit.units) && fit.align == 1;
        if !ExtentCache::suits(fit.units) && !may_repeat {
            return None;
        }
        let busy = self.enter();
        self.claim_what_was_lost(&busy);
        if ExtentCache::suits(fit.units) {
            // Even if this one does not fit, so that the budget sees what less thrift would cost.
            self.claim_extent_room(&busy);
        }
        if self.has_room_for(fit.units) {
            self.cache.extents.take(fit)
        } else if may_repeat {
            self.cache.repeats.take(fit.units, self.evict())
        } else {
            None
        }
    }

    #[inline]
    fn claim_extent_room(self, busy: &Busy<'_>) {
        let room = self.global.budget.thrift().extent_room();
        if let Some(capacity @ 1..) = room.checked_sub(self.cache.extent_room.get()) {
            self.cache.extent_room.set(room);
            self.borrow(busy, Loan { capacity, claimed: capacity });
        }
    }

    /// Returns whether it kept the extent.
    ///
    /// # Safety
    /// The extent is one of the homes', of this length, and unused.
    #[inline]
    pub(super) unsafe fn keep_extent(self, address: usize, units: usize) -> bool {
        if self.has_room_for(units) && self.is_in_a_lane_of_ours(address) {
            let _busy = self.enter();
            self.cache.extents.put(address, units, self.cache.extent_room.get(), self.evict())
        } else if self.keeps_repeats_of(units) && self.is_in_a_lane_of_ours(address) {
            let busy = self.enter();
            let is_kept = self.cache.repeats.put(address, units);
            if is_kept {
                self.begin_using(&busy, Part::Repeats, Repeats::CAP);
                self.global.watch_repeats();
            }
            is_kept
        } else {
            false
        }
    }

    /// Whether this free is one that should look at the clock.
    #[inline]
    pub(super) fn counts_to_a_tick(self) -> bool {
        self.cache.frees.set(self.cache.frees.get().wrapping_add(1));
        self.cache.frees.get().is_multiple_of(FREES_PER_TICK)
    }

    /// Whether this miss is one that should ask if thrift is still needed.
    #[inline]
    pub(super) fn counts_to_a_review(self) -> bool {
        self.cache.thrifty_misses.set(self.cache.thrifty_misses.get().wrapping_add(1));
        self.cache.thrifty_misses.get() == 0
    }

    /// Whether the block is among the last few that this thread freed.
    #[inline]
    pub(super) fn just_freed(self, block: usize, shape: Shape) -> bool {
        let (busy, mut found) = (self.enter(), false);
        match shape {
            Shape::Small(class) => self.edit(&busy, class, |slots, len| {
                found = slots[len.saturating_sub(8)..len].contains(&block)
                    || self.cache.outbox.holds(class, block);
                len
            }),
            Shape::Large(_) => {
                found =
                    self.cache.extents.holds(block, shape.size() / UNIT) || self.cache.repeats.holds(block)
            }
        }
        found
    }
}
