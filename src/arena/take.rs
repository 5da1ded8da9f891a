//! Taking a block from the memory that an arena has ready. Nothing here maps memory or calls a device.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use super::block::Block;
use super::store::Store;
use crate::pool::{Class, Fit, Shape, UNIT, Want};
use crate::watch;

impl Store {
    /// Gives an owner to a block that this file has just taken from the shards or the pool.
    #[inline(always)]
    fn block(self: &Arc<Self>, address: usize, shape: Shape) -> Block {
        // SAFETY: the block has just been taken, so it has no other owner. The pointer is the `Arc`'s, and so is
        // not null.
        unsafe { Block::new(NonNull::new_unchecked(Arc::as_ptr(self).cast_mut()), address, shape) }
    }

    /// Takes a block from this thread's cache: one uncontended lock, and a pop.
    #[inline(always)]
    pub(super) fn take_cached(self: &Arc<Self>, layout: Layout) -> Option<Block> {
        let class = Class::of(layout.size(), layout.align())?;
        self.shards.home().pop(class).map(|address| self.block(address, Shape::Small(class)))
    }

    /// The class whose slabs serve a layout. Blocks of a page or more lose little as extents, and a slab of
    /// them could fill a small arena.
    fn class_for(&self, layout: Layout) -> Option<Class> {
        let suits_slab = |class: &Class| class.size() < UNIT || class.slab_size() <= self.plan.limit / 16;
        Class::of(layout.size(), layout.align()).filter(suits_slab)
    }

    /// The extent that a layout needs next: a slab, or else one of its own. `None` if the limit allows neither.
    pub(super) fn fit_for(&self, layout: Layout) -> Option<Fit> {
        let fits = self.class_for(layout).map(Fit::slab).into_iter().chain([Fit::block(layout)]);
        let shares = self.pool.shares();
        fits.into_iter().find(|&fit| shares.allows(fit))
    }

    /// Takes from the memory that is ready, unless the arena has [stopped](Self::check_usable).
    pub(super) fn take(self: &Arc<Self>, layout: Layout, tidy: bool) -> Option<Block> {
        self.check_usable().ok()?;
        let block = self.take_ready(layout, tidy)?;
        if watch::is_on() {
            self.note_allocated(block.start.addr().get(), layout.size(), block.shape);
        }
        // Checked again: after a revocation the block may have been freed as plain memory, and so be uninitialised.
        if self.revocation.has_begun() {
            drop(block);
            return None;
        }
        Some(block)
    }

    /// Takes a block of a slab, or else an extent. Where no slab fits, an untidy small block gets an extent too.
    fn take_ready(self: &Arc<Self>, layout: Layout, tidy: bool) -> Option<Block> {
        if let Some(class) = self.class_for(layout) {
            let stays_shut = || self.waiters.is_pressed() || watch::is_on();
            if let Some(address) = self.shards.refill(&self.pool, class, tidy, stays_shut) {
                return Some(self.block(address, Shape::Small(class)));
            }
            if tidy && self.pool.shares().allows(Fit::slab(class)) {
                return None;
            }
        }
        let fit = Fit::block(layout);
        let address =
            self.shards.take_extent(fit).or_else(|| self.pool.take_extent(&Want::new(fit, tidy)))?;
        Some(self.block(address, Shape::Large(fit.units as u32)))
    }

    /// Wakes any waiters, after a block was taken other than by one of them. That may have opened a slab, or made
    /// more ready than it needed.
    pub(super) fn share_what_is_left(&self, layout: Layout) {
        if self.waiters.is_pressed() {
            self.wake(layout.pad_to_align().size());
        }
    }
}
