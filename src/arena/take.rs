//! Taking a block from the memory that an arena has ready. Nothing here maps memory or calls a device.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use super::block::Block;
use super::resting::Resting;
use super::store::Store;
use crate::pool::{Class, Fit, Large, Placing, UNIT, Want};
use crate::watch::{self, Mode};

impl Store {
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

    /// The class whose slabs serve a layout. Blocks of a page or more lose little as extents, and a slab of
    /// them could fill a small arena.
    #[inline]
    fn class_for(&self, layout: Layout) -> Option<Class> {
        let suits_slab = |class: &Class| class.size() < UNIT || class.slab_size() <= self.plan.limit / 16;
        Class::of(layout.size(), layout.align()).filter(suits_slab)
    }

    /// The extent that a layout needs next: a slab, or else one of its own. `None` if the limit allows neither.
    pub(super) fn want_for(&self, layout: Layout, placing: Placing) -> Option<Want> {
        let slab = self.class_for(layout).map(|class| Want::slab(class, placing));
        let shares = self.pool().shares();
        slab.into_iter().chain([Want::new(Fit::block(layout), placing)]).find(|want| shares.allows(want.fit))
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
        if self.resting.is_some() && (block.class.is_some() || Mode::Uncached.is_on()) {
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
        let fit = Fit::block(layout);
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
}
