//! An arena's block with a single owner, and what is asked for to get one.

use std::alloc::Layout;
use std::ptr::NonNull;

use super::store::Store;
use crate::error::{Error, ErrorKind};
use crate::pool::{self, Shape};

/// A size and an alignment that a pool can be asked for.
#[inline]
pub(super) fn layout(size: usize, align: usize) -> Result<Layout, Error> {
    #[cold]
    fn refuse(size: usize, align: usize) -> Error {
        let problem = if align.is_power_of_two() {
            "that is too large"
        } else {
            "the alignment must be a power of two"
        };
        Error::new(
            ErrorKind::InvalidInput,
            format_args!("cannot allocate {size} bytes aligned to {align}: {problem}."),
        )
    }
    Layout::from_size_align(size.max(1), align).map_err(|_| refuse(size, align))
}

/// Frees its block when dropped. The arena's store lives as long as any of its blocks is out.
pub struct Block {
    pub(super) start: NonNull<u8>,
    pub(super) shape: Shape,
    pub(super) store: NonNull<Store>,
}

// SAFETY: it owns its bytes, and the store is `Sync`.
unsafe impl Send for Block {}
// SAFETY: through `&Block`, threads reach only its address and the store, which is `Sync`.
unsafe impl Sync for Block {}

impl Block {
    /// Becomes the owner of a block.
    ///
    /// # Safety
    /// The block is out of this store with this shape, and has no other owner. `store` came from
    /// the store's `Arc`.
    #[inline(always)]
    pub(super) unsafe fn new(store: NonNull<Store>, address: usize, shape: Shape) -> Self {
        // SAFETY: the heap is not at address 0.
        let start = unsafe { NonNull::new_unchecked(crate::os::memory::pointer(address)) };
        Self { start, shape, store }
    }

    /// Takes over a block that `Tables::identify` found, whose owner is an arena.
    ///
    /// # Safety
    /// The block is live, and has no other owner.
    pub(crate) unsafe fn from_identified(address: usize, shape: Shape, owner: NonNull<()>) -> Self {
        // SAFETY: an arena gives the pointer from its store's `Arc` as the owner of its blocks.
        unsafe { Self::new(owner.cast(), address, shape) }
    }

    /// Sets its first `len` bytes to zero, without making a very large block resident.
    pub(super) fn zero(&mut self, len: usize) {
        let start = self.start.addr().get();
        // SAFETY: the bytes are in this block, which is ours.
        unsafe { self.store().pool.tables.zero(start..start + len.min(self.shape.size()), len) };
    }

    /// Gives up the block without freeing it.
    pub(crate) fn into_raw(self) -> NonNull<u8> {
        std::mem::ManuallyDrop::new(self).start
    }

    pub(super) fn store(&self) -> &Store {
        // SAFETY: the list of arenas keeps the store for as long as any block is out, and this one is.
        unsafe { self.store.as_ref() }
    }

    /// Whether this thread's cache shows that the block was in truth freed already.
    pub(crate) fn just_freed(&self) -> bool {
        self.store().shards.holds(self.start.addr().get(), self.shape)
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let address = self.start.addr().get();
        if let Shape::Small(class) = self.shape
            && pool::may_cache(address, 0)
            && self.store().shards.home().push(class, address)
        {
            return;
        }
        // SAFETY: the block is still out, so the store is alive; and it is ours to give.
        unsafe { Store::free(self.store, address, self.shape) };
    }
}
