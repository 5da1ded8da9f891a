//! Allocating without waiting for room.
//!
//! It tries this thread's cache, the memory that is ready, and growth, in that order. It refuses only after
//! taking back what other threads have cached.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use super::block::Block;
use super::growth::Effort;
use super::resting::Resting;
use super::store::Store;
use crate::error::{Error, ErrorKind};
use crate::pool::{Class, Fit, Large, Placing, Want};
use crate::watch::{self, Mode};

impl Store {
    #[inline(always)]
    pub(super) fn alloc(self: &Arc<Self>, layout: Layout) -> Result<Block, Error> {
        self.take_cached(layout).map_or_else(|| self.alloc_slow(layout), Ok)
    }

    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    fn alloc_slow(self: &Arc<Self>, layout: Layout) -> Result<Block, Error> {
        if let Some(block) = self.take_or_grow(layout, Effort::Register)? {
            return Ok(block);
        }
        let _pressure = self.press();
        match self.grow_and_take(layout, Effort::Register) {
            Ok(Some(block)) => {
                self.share_what_is_left(layout);
                Ok(block)
            }
            Ok(None) => Err(self.refuse(ErrorKind::ArenaFull, layout)),
            Err(error) => {
                self.count_refusal();
                Err(error)
            }
        }
    }

    /// Takes a block, growing the arena if need be, but leaves other threads' caches alone.
    #[inline]
    pub(super) fn take_or_grow(
        self: &Arc<Self>,
        layout: Layout,
        effort: Effort,
    ) -> Result<Option<Block>, Error> {
        let mut block = self.take(layout, Placing::Tidy);
        if block.is_none() {
            self.check_possible(layout)?;
            // A failure to grow is met again, and reported, once the caches have been emptied.
            block = self.grow_and_take(layout, effort).unwrap_or(None);
        }
        if block.is_some() {
            self.share_what_is_left(layout);
        }
        Ok(block)
    }

    /// Grows the arena until it can take a block. `None` means that the limit is in the way.
    pub(super) fn grow_and_take(
        self: &Arc<Self>,
        layout: Layout,
        effort: Effort,
    ) -> Result<Option<Block>, Error> {
        self.grow(layout, effort, |placing| self.take(layout, placing))
    }

    /// Gives an owner to a block that this file has just taken from the shards or the pool.
    #[inline(always)]
    fn block(self: &Arc<Self>, address: usize, class: Option<Class>) -> Block {
        // SAFETY: the block has just been taken, so it has no other owner. The pointer is the `Arc`'s, and so is
        // not null.
        unsafe { Block::new(NonNull::new_unchecked(Arc::as_ptr(self).cast_mut()), address, class) }
    }

    /// Takes a small block from this thread's shard: one uncontended lock, and a pop.
    #[inline(always)]
    pub(super) fn take_cached(self: &Arc<Self>, layout: Layout) -> Option<Block> {
        let class = Class::of(layout.size(), layout.align())?;
        self.shards.pop(class).map(|address| self.block(address, Some(class)))
    }

    /// Takes from the memory that is ready, unless the arena has [stopped](Self::check_usable).
    #[inline]
    pub(super) fn take(self: &Arc<Self>, layout: Layout, placing: Placing) -> Option<Block> {
        self.check_usable().ok()?;
        let mut block = match &self.resting {
            Some(resting) => self.take_oldest_first(resting, layout, placing),
            None => self.take_ready(layout, placing),
        }?;
        if watch::is_on() {
            self.note_allocated(block.start.addr().get(), layout.size(), block.size());
        }
        // Checked again: after a revocation the block may have been freed as plain memory, and so be uninitialised.
        if self.revocation.has_begun() {
            drop(block);
            return None;
        }
        if self.resting.is_some() && (block.class().is_some() || Mode::Uncached.is_on()) {
            block.zero(usize::MAX);
        }
        Some(block)
    }

    /// Takes memory that is open and unused, and then what has rested longest, before it opens any more.
    fn take_oldest_first(
        self: &Arc<Self>,
        resting: &Resting,
        layout: Layout,
        placing: Placing,
    ) -> Option<Block> {
        // A size goes round in the slabs that it has, or a few lasting buffers could keep a slab each.
        if let Some(class) = self.class_for(layout)
            && let Some(address) = self.pool().take_block(class, None).or_else(|| resting.take(class))
        {
            return Some(self.block(address, Some(class)));
        }
        for count in (0..usize::BITS).map(|doublings| 1 << doublings) {
            if let Some(block) = self.take_ready(layout, Placing::Open) {
                return Some(block);
            }
            if !resting.release_oldest(self.pool(), count) {
                break;
            }
        }
        self.take_ready(layout, placing)
    }

    /// Takes a block of a slab, or else an extent. Where no slab fits, a small block gets an extent too.
    #[inline]
    fn take_ready(self: &Arc<Self>, layout: Layout, placing: Placing) -> Option<Block> {
        if let Some(class) = self.class_for(layout) {
            if let Some(address) = self.shards.take_small(class, placing, || self.may_cache()) {
                return Some(self.block(address, Some(class)));
            }
            if placing != Placing::Anywhere && self.pool().shares().allows(Fit::slab(class)) {
                return None;
            }
        }
        let fit = self.plan.fit(layout);
        let extent = self.shards.take_extent(&Want::new(fit, placing), || self.may_cache())?;
        // A sanitizer must hear of the block before it sees it being zeroed.
        let zeros = if self.resting.is_some() && !Mode::Uncached.is_on() { fit.bytes() } else { 0 };
        // SAFETY: the extent has just been taken from this pool, for these units.
        Some(self.block(
            unsafe { self.pool().hand_out(&Large { extent, units: fit.units, lead: 0 }, zeros) },
            None,
        ))
    }

    /// Wakes any waiters, after a block was taken other than by one of them. That may have opened a slab, or made
    /// more ready than it needed.
    #[inline]
    pub(super) fn share_what_is_left(&self, layout: Layout) {
        if self.waiters.is_pressed() {
            self.wake(layout.pad_to_align().size());
        }
    }

    #[cold]
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    fn note_allocated(&self, address: usize, size: usize, usable: usize) {
        watch::allocated(&self.quarantine, address, size, usable);
        if watch::is_due(size) {
            watch::sample(address, size);
        }
    }
}

impl Block {
    /// Another block from the same arena.
    pub(crate) fn sibling(&self, layout: Layout) -> Result<Self, Error> {
        // SAFETY: the pointer came from the store's `Arc`, and the store lives while this block is out.
        unsafe { Store::share(self.store) }.alloc(layout)
    }
}
