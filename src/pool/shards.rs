//! A pool with its shards: at most one for each CPU, made as they are needed.
//!
//! Every thread begins on the first, and moves to the next when it finds its own locked. So threads that take turns
//! share one, and threads that run at once soon have one each. A thread waits for a shard only when the pool is
//! full. Otherwise, if the next is locked too, it goes to the pool.
//!
//! A large block is freed to the shard that has its grain. If that cannot keep it, the grain passes to the freeing
//! thread's own. So shards soon have no grain in common, and write to no cache line of each other's.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, fence};

use super::blocks::Large;
use super::class::Class;
use super::shard::{Locked, Shard};
use super::shard_list::{MOST_SHARDS, ShardList};
use super::source::Pool;
use super::want::{Placing, Want};
use crate::os::{Errno, Mapped, memory};

/// A thread that needs a batch looks for one in this many shards.
const NEIGHBOURS: usize = 8;

thread_local! {
    /// The number of this thread's shard, in every pool.
    static CHOICE: Cell<u8> = const { Cell::new(0) };
}

#[inline(always)]
fn choice() -> usize {
    usize::from(CHOICE.get()) % MOST_SHARDS
}

/// Each call that may open a shard takes `may_open`. Whoever makes that false and then calls [`empty`](Self::empty)
/// knows that the shards keep nothing until it is true again.
pub(crate) struct Shards {
    table: [AtomicPtr<Shard>; MOST_SHARDS],
    list: &'static ShardList,
    pub(crate) pool: Pool,
}

impl Shards {
    /// They are outside the heap, and never move.
    pub(crate) fn new(pool: Pool, list: &'static ShardList) -> Result<Mapped<Self>, Errno> {
        Mapped::new(Self { table: [const { AtomicPtr::new(ptr::null_mut()) }; _], list, pool })
    }

    #[inline(always)]
    fn get(&self, number: usize) -> Option<&'static Shard> {
        // SAFETY: shards are never unmapped. Acquire: pairs with `make`.
        unsafe { self.table[number].load(Acquire).as_ref() }
    }

    fn all(&self) -> impl Iterator<Item = &'static Shard> {
        (0..self.list.per_pool).filter_map(|number| self.get(number))
    }

    #[cold]
    fn make(&self, number: usize) -> Option<&'static Shard> {
        let shard = self.list.take()?;
        let new = ptr::from_ref(shard).cast_mut();
        if self.table[number].compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).is_err() {
            self.list.roster.vacate(shard);
        }
        self.get(number)
    }

    /// This thread's shard, if it has been made and is not locked.
    #[inline(always)]
    fn try_lock(&self) -> Option<Locked<'_>> {
        self.get(choice())?.try_lock()
    }

    /// Any shard, on the same terms.
    #[inline(always)]
    fn try_lock_numbered(&self, number: usize) -> Option<Locked<'_>> {
        if number == choice() { self.try_lock() } else { self.get(number % MOST_SHARDS)?.visit() }
    }

    /// This thread's shard or the next, opened.
    fn open(&self, may_open: impl Fn() -> bool) -> Option<Locked<'_>> {
        for _ in 0..2 {
            let shard = self.get(choice()).or_else(|| may_open().then(|| self.make(choice()))?)?;
            if let Some(mut shard) = shard.enter() {
                // SAFETY: the shard serves no other pool, this one never moves, and `drop` empties the shard.
                return unsafe { shard.open(&self.pool, &may_open) }.then_some(shard);
            }
            CHOICE.set(((choice() + 1) % self.list.per_pool) as u8);
        }
        None
    }

    /// The fast path for an arena's small block: one uncontended lock, and a pop.
    #[inline(always)]
    pub(crate) fn pop(&self, class: Class) -> Option<usize> {
        self.get(choice())?.pop(class)
    }

    /// The fast path for freeing one. Once it returns `true`, the pool may be gone.
    ///
    /// # Safety
    /// The block is the pool's, of this class, and unused.
    #[inline(always)]
    pub(crate) unsafe fn push(&self, class: Class, block: usize) -> bool {
        !self.pool.tables.is_draining(block)
            && self.get(choice()).is_some_and(|shard| shard.push(class, block))
    }

    /// Takes one small block, and stocks this thread's shard with more.
    pub(crate) fn take_small(
        &self,
        class: Class,
        placing: Placing,
        may_open: impl Fn() -> bool,
    ) -> Option<usize> {
        match self.open(may_open) {
            Some(mut shard) => shard.take_small(class, placing),
            None => self.pool.take_block(class, Some(placing)),
        }
    }

    /// # Safety
    /// The block is the pool's, of this class, and unused.
    pub(crate) unsafe fn give_small(&self, class: Class, block: usize, may_open: impl Fn() -> bool) {
        match (!self.pool.tables.is_draining(block)).then(|| self.open(may_open)).flatten() {
            // SAFETY: the caller gives up the block, and the shard is this pool's.
            Some(mut shard) => unsafe { shard.give_small(class, block) },
            // SAFETY: the caller gives up the block.
            None => unsafe { self.pool.give_blocks(class, &[block]) },
        }
    }

    /// Fills `out` from its start for a thread's stack, with what other threads have spilt or else from the slabs.
    /// Returns how far.
    pub(crate) fn take_batch(&self, class: Class, out: &mut [usize], placing: Placing) -> usize {
        let is_stocked = |&number: &usize| self.get(number).is_some_and(|shard| shard.len(class) != 0);
        let near = (0..NEIGHBOURS).map(|step| choice() ^ step);
        let mut stocked = near.filter(is_stocked).filter_map(|number| self.try_lock_numbered(number));
        let taken =
            stocked.find_map(|mut shard| Some(shard.take_batch(class, out)).filter(|&count| count != 0));
        taken.unwrap_or_else(|| self.pool.take_blocks(class, out, Some(placing)))
    }

    /// Takes what a thread's stack has spilt.
    ///
    /// # Safety
    /// The blocks are the pool's, of this class, and unused.
    pub(crate) unsafe fn give_batch(&self, class: Class, blocks: &[usize]) {
        // SAFETY: the caller gives up the blocks, and the shard is this pool's.
        if !self.open(|| true).is_some_and(|mut shard| unsafe { shard.keep_batch(class, blocks) }) {
            // SAFETY: no shard has kept them.
            unsafe { self.pool.give_blocks(class, blocks) };
        }
    }

    /// Takes the extent for a large block, which the caller then [hands out](Pool::hand_out).
    #[inline(always)]
    pub(crate) fn take_extent(&self, want: &Want, may_open: impl Fn() -> bool) -> Option<Range<usize>> {
        if want.suits_a_shard()
            && let Some(extent) = self.try_lock().and_then(|mut shard| shard.cut(want))
        {
            return Some(extent);
        }
        self.take_extent_slowly(want, may_open)
    }

    #[inline(never)]
    fn take_extent_slowly(&self, want: &Want, may_open: impl Fn() -> bool) -> Option<Range<usize>> {
        if !want.suits_a_shard() {
            // Together with the pieces, what is free may be long enough.
            self.try_lock().iter_mut().for_each(|shard| shard.give_back_pieces(0));
        } else if want.room == 0
            && !self.pool.tables.is_cramped.load(Relaxed)
            && let Some(mut shard) = self.open(may_open)
        {
            let in_open_memory = Want::new(want.fit, Placing::Open);
            if let Some(extent) = shard.cut(want).or_else(|| shard.take_and_borrow(&in_open_memory, choice()))
            {
                return Some(extent);
            }
            // The pieces may join the scraps into something long enough, so that no more need be opened.
            if self.pool.is_in_scraps() {
                shard.give_back_pieces(0);
                self.give_back_pieces();
            }
            return shard.take_and_borrow(want, choice());
        }
        self.pool.take_extent(want)
    }

    /// The fast path for freeing a large block. Once it returns `true`, the pool may be gone.
    ///
    /// # Safety
    /// If it is a live block, it is the pool's, and unused.
    #[inline(always)]
    pub(crate) unsafe fn try_keep_large(&self, address: usize) -> bool {
        let Some(block) = self.pool.tables.large_at(address).filter(|it| self.pool.tables.may_keep(it))
        else {
            return false;
        };
        let shard = self.try_lock_numbered(self.pool.tables.shard_for(&block));
        // SAFETY: the caller gives up the block, and the shard is this pool's.
        shard.is_some_and(|mut shard| unsafe { shard.try_keep(block) }.is_ok())
    }

    /// # Safety
    /// If it is a live block, it is the pool's, and unused.
    pub(crate) unsafe fn give_large(&self, address: usize, may_open: impl Fn() -> bool) {
        let block = self.pool.tables.large_at(address).filter(|it| self.pool.tables.may_keep(it));
        let keep = |block: Large| {
            let Some(mut shard) = self.open(may_open) else { return false };
            self.pool.tables.note_shard(block.extent.clone(), choice());
            // SAFETY: the caller gives up the block, and the shard is this pool's.
            unsafe { shard.keep(block) }.is_ok()
        };
        if !block.is_some_and(keep) {
            // SAFETY: no shard has kept it.
            unsafe { self.pool.give_large(address) };
        }
    }

    /// Whether this thread's shard shows that a small block which looks live was just freed.
    pub(crate) fn just_freed(&self, class: Class, block: usize) -> bool {
        self.try_lock().is_some_and(|shard| shard.was_just_given(class, block))
    }

    /// Gives the pool the pieces of every shard that is not in use at this moment.
    pub(crate) fn give_back_pieces(&self) {
        self.all().filter_map(Shard::visit).for_each(|mut shard| shard.give_back_pieces(0));
    }

    /// Lets the zone have the units after a block that should grow, if this thread's shard has them.
    pub(crate) fn make_room_after(&self, extent: &Range<usize>) {
        if let Some(mut shard) = self.try_lock() {
            shard.give_back_piece_after(extent.end);
        }
    }

    /// Empties and shuts every shard.
    pub(crate) fn empty(&self) {
        // Pairs with the fence in `Locked::open`.
        fence(SeqCst);
        self.all().for_each(|shard| shard.lock().empty());
    }

    /// The bytes in blocks that the pool has handed out, less what the shards hold. It takes no lock.
    pub(crate) fn handed_out(&self) -> usize {
        self.pool.handed_out().saturating_sub(self.all().map(Shard::bytes).sum())
    }

    /// The shards' pieces, after checking them and the pool.
    #[cfg(test)]
    pub(super) fn checked_pieces(&self) -> Vec<Range<usize>> {
        self.pool.check();
        self.all().flat_map(|shard| shard.lock().checked_pieces()).collect()
    }

    /// Moves this thread to a shard.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn choose(number: u8) {
        CHOICE.set(number);
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.empty();
        for shard in self.all() {
            // SAFETY: the stacks are closed and empty, and no thread can reach them through this pool any more.
            unsafe { memory::discard_whole_pages(shard.slots()) };
            self.list.roster.vacate(shard);
        }
    }
}
