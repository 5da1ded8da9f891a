//! Allocating without waiting for room.
//!
//! It tries this thread's cache, the memory that is ready, and growth, in that order. It refuses only after
//! taking back what other threads have cached.

use std::alloc::Layout;
use std::sync::Arc;

use super::block::Block;
use super::growth::Effort;
use super::store::Store;
use crate::error::{Error, ErrorKind};
use crate::pool::Placing;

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
}

impl Block {
    /// Another block from the same arena.
    pub(crate) fn sibling(&self, layout: Layout) -> Result<Self, Error> {
        // SAFETY: the pointer came from the store's `Arc`, and the store lives while this block is out.
        unsafe { Store::share(self.store) }.alloc(layout)
    }
}
