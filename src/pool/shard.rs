//! A shard: a cache over one pool, under a lock that is seldom contended. It holds small blocks in [stacks](Stacks), and
//! [pieces](Pieces) from which it cuts large ones.
//!
//! Both grow each time that they fail, as far as the budget allows. An emptied shard is *shut*: it keeps nothing until
//! a slow path opens it again. Whatever moves between a shard and its pool does so under the shard's lock, so it is never
//! out of the reach of someone who is short of memory.

use std::ops::Range;
use std::ptr::NonNull;

use super::blocks::Large;
use super::class::{Class, UNIT};
use super::pieces::Pieces;
use super::source::Pool;
use super::stacks::Stacks;
use super::want::{Placing, Want};
use crate::os::fork::Phase;
use crate::os::sync::{Ordering::SeqCst, fence};
use crate::os::{Links, Relaxed8, RelaxedUsize, SpinGuard, SpinLock, Zeroable, if_unlocked, lock_soon};
use crate::size::MIB;

/// The most units that its pieces may have, and that it is lent at once.
const MOST_ROOM: usize = 64 * MIB / UNIT;
const MOST_LENT: usize = 16 * MIB / UNIT;

/// A shard that only frees has room for about this many units.
const BATCH: usize = 8 * MIB / UNIT;

/// Shut when zeroed. It is written only under its lock, and what is outside that may be read as a hint.
#[repr(C)]
pub(super) struct Shard {
    held: SpinLock<Held>,
    is_open: Relaxed8,
    /// It has been used since the last round of maintenance.
    is_used: Relaxed8,
    /// Another shard's thread has come for its lock, since one of its own last found that held.
    was_visited: Relaxed8,
    /// The units that its pieces have, and that the budget has granted for them.
    units: RelaxedUsize,
    room: RelaxedUsize,
    pub(super) links: Links<Self>,
    stacks: Stacks,
}

struct Held {
    /// What it caches for, while it is open.
    pool: Option<NonNull<Pool>>,
    pieces: Pieces,
    /// It has been asked for a large block since its pieces last overflowed.
    has_cut: bool,
}

// SAFETY: a pool is `Sync`.
unsafe impl Send for Held {}
// SAFETY: a null pointer, integers and `false`.
unsafe impl Zeroable for Held {}
// SAFETY: every field is `Zeroable`.
unsafe impl Zeroable for Shard {}

/// A shard in the hands of one thread.
pub(super) struct Locked<'a> {
    shard: &'a Shard,
    held: SpinGuard<'a, Held>,
}

impl Shard {
    /// Readies a new shard. No other has this number.
    pub(super) fn begin(&self, number: u32) {
        self.held.lock().pieces = Pieces::new(number);
    }

    /// A free block, if the shard has one and is not locked.
    #[inline(always)]
    pub(super) fn pop(&self, class: Class) -> Option<usize> {
        // SAFETY: the holder of the lock owns the stacks.
        if_unlocked(&self.held, |_| unsafe { self.stacks.pop(class) })
    }

    /// Keeps a free block if the shard has room and is not locked, and returns whether it did.
    #[inline(always)]
    pub(super) fn push(&self, class: Class, block: usize) -> bool {
        // SAFETY: the holder of the lock owns the stacks.
        if_unlocked(&self.held, |_| unsafe { self.stacks.push(class, block) }.then_some(())).is_some()
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        Some(Locked { held: self.held.try_lock()?, shard: self })
    }

    /// As `try_lock`, for a thread of another shard's. Those of this one do not move away for it.
    pub(super) fn visit(&self) -> Option<Locked<'_>> {
        self.was_visited.set(1);
        self.try_lock()
    }

    /// As `try_lock`, but it gives a visitor a moment to leave.
    pub(super) fn enter(&self) -> Option<Locked<'_>> {
        self.try_lock().or_else(|| {
            let has_visitor = self.was_visited.get() != 0;
            self.was_visited.set(0);
            let held = has_visitor.then(|| lock_soon(&self.held))??;
            Some(Locked { held, shard: self })
        })
    }

    /// As [`visit`](Self::visit), but it waits.
    pub(super) fn lock(&self) -> Locked<'_> {
        self.was_visited.set(1);
        Locked { held: self.held.lock(), shard: self }
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.get() != 0
    }

    /// Whether it has been used since this was last asked. A fast path for a small block does not count.
    pub(super) fn take_use(&self) -> bool {
        let is_used = self.is_used.get() != 0;
        self.is_used.set(0);
        is_used
    }

    pub(super) fn len(&self, class: Class) -> usize {
        self.stacks.len(class)
    }

    pub(super) fn bytes(&self) -> usize {
        self.stacks.bytes() + self.units.get() * UNIT
    }

    pub(super) fn capacity(&self) -> usize {
        self.stacks.capacity() + self.room.get() * UNIT
    }

    /// See [`Stacks::slots`].
    pub(super) fn slots(&self) -> Range<usize> {
        self.stacks.slots()
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.held);
    }
}

impl<'a> Locked<'a> {
    #[inline(always)]
    fn pool(&self) -> Option<&'a Pool> {
        // SAFETY: whoever opened the shard empties it, which takes the lock, before the pool goes.
        self.held.pool.map(|pool| unsafe { pool.as_ref() })
    }

    /// Opens the shard if `may_open`, and returns whether it is open. That is asked under the lock: then whoever forbids
    /// it and goes on to empty the shards either is seen here, or finds this one.
    ///
    /// # Safety
    /// If it is open, it is so for this pool. The caller has it emptied before the pool moves or goes.
    #[inline]
    pub(super) unsafe fn open(&mut self, pool: &Pool, may_open: impl FnOnce() -> bool) -> bool {
        debug_assert!(self.pool().is_none_or(|open| std::ptr::eq(open, pool)));
        if self.held.pool.is_none() {
            // Pairs with the fence in `Shards::empty`, for a shard so new that the other thread has not seen it.
            fence(SeqCst);
            if !may_open() {
                return false;
            }
            self.held.pool = Some(pool.into());
            self.shard.is_open.set(1);
        }
        self.shard.is_used.set(1);
        true
    }

    fn deepen(&self, pool: &Pool, class: Class) -> bool {
        // SAFETY: we hold the lock, and the stacks of an open shard have been reset since they were last closed.
        unsafe { self.shard.stacks.deepen(class, &pool.tables.budget, self.shard.room.get() * UNIT) }
    }

    /// Takes a block, and stocks an open shard with more.
    pub(super) fn take_small(&mut self, class: Class, placing: Placing) -> Option<usize> {
        let pool = self.pool()?;
        if self.shard.len(class) == 0 {
            self.deepen(pool, class);
        }
        // SAFETY: we hold the lock, and the pool does not use the stacks.
        unsafe { self.shard.stacks.refill(class, |out| pool.take_blocks(class, out, Some(placing))) }
    }

    /// Keeps a block in an open shard, making room for it.
    ///
    /// # Safety
    /// The block is its pool's, of this class, and unused.
    pub(super) unsafe fn give_small(&mut self, class: Class, block: usize) {
        let Some(pool) = self.pool() else { return debug_assert!(false, "a shut shard was given a block") };
        if self.shard.len(class) == self.shard.stacks.depth(class) {
            self.deepen(pool, class);
        }
        // SAFETY: we hold the lock, and the stacks have only free blocks of the pool.
        unsafe { self.shard.stacks.overflow(class, block, |older| pool.give_blocks(class, older)) };
    }

    /// Fills `out` from its start with the blocks that it has, and returns how far.
    pub(super) fn take_batch(&mut self, class: Class, out: &mut [usize]) -> usize {
        // SAFETY: we hold the lock.
        unsafe { self.shard.stacks.pop_batch(class, out) }
    }

    /// Keeps all of `blocks`, or none. Returns which.
    ///
    /// # Safety
    /// The blocks are its pool's, of this class, and unused.
    pub(super) unsafe fn keep_batch(&mut self, class: Class, blocks: &[usize]) -> bool {
        let Some(pool) = self.pool() else { return false };
        while self.shard.len(class) + blocks.len() > self.shard.stacks.depth(class) {
            if !self.deepen(pool, class) {
                return false;
            }
        }
        // SAFETY: we hold the lock.
        unsafe { self.shard.stacks.push_batch(class, blocks) };
        true
    }

    pub(super) fn was_just_given(&self, class: Class, block: usize) -> bool {
        self.shard.stacks.was_just_given(class, block)
    }

    /// Makes a change to the pieces of an open shard.
    #[inline(always)]
    fn edit<T>(&mut self, change: impl FnOnce(&mut Pieces, &Pool) -> T) -> Option<T> {
        let pool = self.pool()?;
        let result = change(&mut self.held.pieces, pool);
        self.shard.units.set(self.held.pieces.units());
        self.shard.is_used.set(1);
        Some(result)
    }

    /// Cuts an extent from its pieces.
    #[inline(always)]
    pub(super) fn cut(&mut self, want: &Want) -> Option<Range<usize>> {
        self.held.has_cut = true;
        self.edit(|pieces, pool| pieces.cut(pool, want))?
    }

    /// Asks the budget for more room, after a block of `units` has not been served.
    fn widen(&self, pool: &Pool, units: usize) {
        let more = (2 * units).min(MOST_ROOM - self.shard.room.get());
        if more != 0 && pool.tables.budget.grant(self.shard.capacity(), more * UNIT) {
            self.shard.room.set(self.shard.room.get() + more);
        }
    }

    /// Gives the budget all but this much room.
    fn narrow(&mut self, pool: &Pool, room: usize) {
        self.give_back_pieces(room);
        pool.tables.budget.repay((self.shard.room.get() - room) * UNIT);
        self.shard.room.set(room);
    }

    /// Takes an extent from the pool for an open shard, which borrows what follows it. `number` is its place in the pool.
    pub(super) fn take_and_borrow(&mut self, want: &Want, number: usize) -> Option<Range<usize>> {
        let pool = self.pool()?;
        let unfilled = (self.shard.room.get() / 2).saturating_sub(self.held.pieces.units() / 2);
        // A pool that has little borrows little, so that it looks no larger than it is.
        let most = unfilled.min(MOST_LENT).min(pool.taken() / UNIT / 4);
        // Blocks of one size then leave no scraps.
        let taken = pool.take(want, most - most % want.fit.units)?;
        self.widen(pool, want.fit.units);
        pool.tables.note_shard(taken.extent.start..taken.lent.end, number);
        if !taken.lent.is_empty() {
            self.edit(|pieces, pool| pieces.add(pool, taken.lent));
        }
        Some(taken.extent)
    }

    /// Keeps a block that may be kept, if there is room for it. Otherwise returns it.
    ///
    /// # Safety
    /// If the shard is open, the block is its pool's, and unused.
    #[inline(always)]
    pub(super) unsafe fn try_keep(&mut self, block: Large) -> Result<(), Large> {
        if self.held.pieces.units() + block.units > self.shard.room.get() {
            return Err(block);
        }
        self.edit(|pieces, pool| pieces.add_block(pool, block));
        Ok(())
    }

    /// As `try_keep` for an open shard, but it makes room, unless the block is too large for that.
    ///
    /// # Safety
    /// The block is its pool's, and unused.
    pub(super) unsafe fn keep(&mut self, block: Large) -> Result<(), Large> {
        let Some(pool) = self.pool() else { return Err(block) };
        // SAFETY: the caller's conditions are this function's.
        let Err(block) = (unsafe { self.try_keep(block) }) else { return Ok(()) };
        if pool.tables.budget.is_overdrawn_by(self.shard.capacity()) {
            self.empty();
            return Err(block);
        }
        // A shard that only frees needs room for no more than a batch. Its pieces would hide that the heap is shrinking.
        let has_cut = std::mem::take(&mut self.held.has_cut);
        if has_cut || self.shard.room.get() < BATCH {
            self.widen(pool, block.units);
        } else {
            self.narrow(pool, (self.shard.room.get() / 2).max(BATCH));
        }
        let room = self.shard.room.get();
        // One that also cuts would soon want back what it gave, and would get it from among other shards' grains.
        let enough = if has_cut { room - room / 8 } else { room / 2 };
        if let Some(kept) = room.checked_sub(block.units).filter(|&most| most < self.held.pieces.units()) {
            self.give_back_pieces(kept.min(enough));
        }
        // SAFETY: the caller's conditions are this function's.
        unsafe { self.try_keep(block) }
    }

    /// Gives the pool all but `kept` units of its pieces.
    pub(super) fn give_back_pieces(&mut self, kept: usize) {
        self.edit(|pieces, pool| pieces.give_back(pool, kept));
    }

    /// Gives the pool the piece that follows a block which ends on `end`, if it has that.
    pub(super) fn give_back_piece_after(&mut self, end: usize) {
        self.edit(|pieces, pool| pieces.give_back_after(pool, end));
    }

    /// Gives everything back, and shuts the shard.
    pub(super) fn empty(&mut self) {
        let Some(pool) = self.pool() else { return };
        self.narrow(pool, 0);
        self.shard.stacks.close(&pool.tables.budget);
        // SAFETY: we hold the lock, and the stacks have only free blocks of the pool.
        unsafe { self.shard.stacks.take_all(|class, blocks| pool.give_blocks(class, blocks)) };
        self.shard.stacks.reset();
        self.shard.is_open.set(0);
        self.held.pool = None;
    }

    #[cfg(test)]
    pub(super) fn checked_pieces(&self) -> Vec<Range<usize>> {
        assert!(
            self.held.pieces.units() == self.shard.units.get()
                && self.shard.units.get() <= self.shard.room.get()
        );
        self.pool().map_or(Vec::new(), |pool| self.held.pieces.checked_extents(pool.tables))
    }
}
