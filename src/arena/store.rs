//! What an arena's handles and buffers share, and the slow paths of allocating and freeing.
//!
//! Buffers do not count references. The list of arenas holds one for them all, and lets go once the
//! last handle has gone and the pool is empty.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::block::Block;
use super::growth::{Background, Plan};
use super::roster;
use super::shards::Shards;
use super::waiters::{Waiter, Waiters};
use crate::attach::Session;
use crate::error::{Error, ErrorKind};
use crate::gauge::Gauge;
use crate::global::Global;
use crate::os::fork::Phase;
use crate::os::{Lock, Mapped, RelaxedUsize, limits};
use crate::pool::{Class, Fit, Patience, Pool, Shape, UNIT};
use crate::size::Size;
use crate::space::Failure;

const MOST_SHARDS: usize = 64;

pub(crate) struct Store {
    pub(super) shards: Shards,
    pub(super) waiters: Waiters,
    pub(super) plan: Plan,
    pub(super) global: &'static Global,
    /// Outside the heap, like all that the allocator relies on.
    pub(super) pool: Mapped<Pool>,
    /// The reserve, as it was rounded.
    pub(super) reserved: RelaxedUsize,
    pub(super) background: Lock<Background>,
    pub(super) held: Gauge,
    pub(super) refusals: AtomicU64,
    handles: AtomicUsize,
}

/// A reference that keeps the arena open.
pub(super) struct Handle(Arc<Store>);

impl Handle {
    pub(super) fn new(global: &'static Global, plan: Plan) -> Result<Self, Error> {
        let store = Arc::new(Store {
            shards: Shards::new((4 * limits::cpus()).min(MOST_SHARDS)).map_err(Failure::SideTables)?,
            waiters: Waiters::default(),
            pool: Mapped::new(Pool::new(global.pool.tables, plan.limit)).map_err(Failure::SideTables)?,
            reserved: RelaxedUsize::default(),
            plan,
            global,
            background: Lock::default(),
            held: Gauge::new(),
            refusals: AtomicU64::new(0),
            handles: AtomicUsize::new(1),
        });
        if store.plan.fixed.is_some() {
            // With no caches, an offset depends on the sequence of calls and not on their threads.
            std::mem::forget(store.waiters.press());
        }
        roster::enrol(store.clone());
        Ok(Self(store))
    }
}

impl std::ops::Deref for Handle {
    type Target = Arc<Store>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Store> {
        &self.0
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // AcqRel: the last to go sees every block that the others took.
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            // From now on every free reaches the pool, and the last of them finds it empty.
            std::mem::forget(self.press());
            self.finish_if_unused();
        }
    }
}

impl Store {
    /// # Safety
    /// The pointer came from the store's `Arc`, and the store is alive.
    pub(super) unsafe fn share(store: NonNull<Self>) -> Arc<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Arc::increment_strong_count(store.as_ptr());
            Arc::from_raw(store.as_ptr())
        }
    }

    #[inline(always)]
    fn block(self: &Arc<Self>, address: usize, shape: Shape) -> Block {
        // SAFETY: each caller has just taken the block, and an `Arc` is never null.
        unsafe { Block::new(NonNull::new_unchecked(Arc::as_ptr(self).cast_mut()), address, shape) }
    }

    /// One uncontended lock, and a pop.
    #[inline(always)]
    pub(super) fn take_cached(self: &Arc<Self>, layout: Layout) -> Option<Block> {
        let class = Class::of(layout.size(), layout.align())?;
        self.shards.pop(class).map(|address| self.block(address, Shape::Small(class)))
    }

    #[inline(always)]
    pub(super) fn alloc(self: &Arc<Self>, layout: Layout) -> Result<Block, Error> {
        self.take_cached(layout).map_or_else(|| self.alloc_slow(layout), Ok)
    }

    #[inline(never)]
    fn alloc_slow(self: &Arc<Self>, layout: Layout) -> Result<Block, Error> {
        if let Some(block) = self.take_or_grow(layout)? {
            return Ok(block);
        }
        let _pressure = self.press();
        match self.last_look(layout) {
            Look::Found(block) => Some(block),
            Look::MustGrow => self.grow_and_take(layout).inspect_err(|_| self.count_refusal())?,
            Look::Full => None,
        }
        .ok_or_else(|| self.refuse(ErrorKind::ArenaFull, layout))
    }

    /// What can be done without disturbing other threads' caches.
    pub(super) fn take_or_grow(self: &Arc<Self>, layout: Layout) -> Result<Option<Block>, Error> {
        if let Some(block) = self.take(layout) {
            return Ok(Some(block));
        }
        self.check_possible(layout)?;
        // A failure to grow is met again, and reported, once the caches have been emptied.
        Ok(self.has_room(Fit::block(layout), 0).then(|| self.grow_and_take(layout).ok()).flatten().flatten())
    }

    /// Takes from the memory that the arena has. Where no slab fits, a small block gets an extent.
    pub(super) fn take(self: &Arc<Self>, layout: Layout) -> Option<Block> {
        // Blocks of a page or more lose little as extents, and a slab of them could fill a small arena.
        let suits_slab = |class: &Class| class.size() < UNIT || class.slab_size() <= self.plan.limit / 16;
        if let Some(class) = Class::of(layout.size(), layout.align()).filter(suits_slab)
            && let Some(address) = self.shards.refill(&self.pool, class, || self.waiters.is_pressed())
        {
            return Some(self.block(address, Shape::Small(class)));
        }
        let fit = Fit::block(layout);
        let address = self.shards.take_extent(fit).or_else(|| self.pool.take_extent(fit))?;
        Some(self.block(address, Shape::Large(fit.units as u32)))
    }

    /// Takes back what threads have cached, and keeps them from caching more while the result lives.
    pub(super) fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        self.drain();
        waiter
    }

    fn drain(&self) {
        // SAFETY: the shards cache for this pool.
        unsafe { self.shards.drain(&self.pool) };
    }

    /// The caller is pressing.
    pub(super) fn last_look(self: &Arc<Self>, layout: Layout) -> Look {
        let _no_purge = self.pool.reshaping.lock();
        // Asked first, so that memory which another thread adds meanwhile is either found or expected.
        let could_grow = || self.has_room(Fit::block(layout), self.pool.releasable());
        let could_grow_before = could_grow();
        match self.take(layout) {
            Some(block) => Look::Found(block),
            None if could_grow_before || could_grow() => Look::MustGrow,
            None => Look::Full,
        }
    }

    /// Refuses what no amount of freeing would make room for.
    pub(super) fn check_possible(&self, layout: Layout) -> Result<(), Error> {
        let (fit, plan) = (Fit::block(layout), &self.plan);
        let largest = self.largest_block();
        if fit.bytes() <= largest && plan.fixed.is_none_or(|fixed| fit.align_bytes() <= fixed.size) {
            return Ok(());
        }
        self.count_refusal();
        let text = format_args!(
            "arena {:?} can never hold a block of {} aligned to {} ({} once rounded): its limit and reserve leave at \
             most {} in one piece. Raise its limit.",
            plan.name,
            Size(layout.size()),
            layout.align(),
            Size(fit.bytes()),
            Size(largest)
        );
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    pub(super) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    pub(super) fn refuse(&self, kind: ErrorKind, layout: Layout) -> Error {
        self.count_refusal();
        let Plan { name, limit, .. } = &self.plan;
        Error::arena_full(kind, name.clone(), layout.size(), self.in_use(), self.pool.taken(), *limit)
    }

    /// # Safety
    /// The block is out of this store with this shape, and unused. The pointer came from its `Arc`.
    #[inline(never)]
    pub(super) unsafe fn free(store: NonNull<Self>, address: usize, shape: Shape) {
        // SAFETY: the block keeps the store alive until it is given, and this reference does after.
        let store = unsafe { Self::share(store) };
        // SAFETY: the caller's promise.
        unsafe { store.shards.give(&store.pool, address, shape, || store.waiters.is_pressed()) };
        store.pool.settle(false);
        if store.waiters.is_pressed() {
            store.waiters.wake();
            store.finish_if_unused();
        }
    }

    /// The last handle and the last block each call this, after their own change. The pool's lock
    /// makes sure that one of them sees both changes, and if both do, the second finds nothing left.
    fn finish_if_unused(&self) {
        if self.handles.load(Relaxed) == 0 && self.pool.is_empty() {
            Session::join().release_empty(self.global, &self.pool, Patience::Closing);
            roster::strike(self);
        }
    }

    /// One round of upkeep. Returns whether another is needed.
    pub(super) fn tend(&self, patience: Patience) -> bool {
        self.drain();
        Session::join().release_empty(self.global, &self.pool, patience);
        self.held.set(self.pool.held());
        let again = self.pool.purge(patience);
        // The last handle or buffer may have gone while the purge had extents out.
        self.finish_if_unused();
        again
    }

    pub(super) fn in_use(&self) -> usize {
        self.pool.handed_out().saturating_sub(self.shards.bytes())
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold_and(&self.background, |background| background.is_running &= !phase.is_child());
        self.waiters.around_fork(phase);
        phase.hold(&self.pool.reshaping);
        self.shards.around_fork(phase);
        self.pool.around_fork(phase);
    }
}

pub(super) enum Look {
    Found(Block),
    MustGrow,
    Full,
}
