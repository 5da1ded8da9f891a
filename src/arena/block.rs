//! An arena's block with a single owner, and what is asked for to get one.

use std::alloc::Layout;
use std::ptr::NonNull;

use super::store::Store;
use crate::error::{Error, ErrorKind};
use crate::pool::{CLASSES, Class};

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
    /// Its class's index, or one past the last for a large block. With a byte here, moving a buffer would read words that
    /// were just written in parts, which stalls the CPU for longer than the allocation takes.
    class: usize,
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
    /// The block is out of this store in this class, and has no other owner. `store` came from
    /// the store's `Arc`.
    #[inline(always)]
    pub(super) unsafe fn new(store: NonNull<Store>, address: usize, class: Option<Class>) -> Self {
        // SAFETY: the heap is not at address 0.
        let start = unsafe { NonNull::new_unchecked(crate::os::memory::pointer(address)) };
        Self { start, class: class.map_or(CLASSES, Class::index), store }
    }

    /// Takes over a block that `Tables::identify` found, whose owner is an arena.
    ///
    /// # Safety
    /// The block is live, and has no other owner.
    pub(crate) unsafe fn from_identified(address: usize, class: Option<Class>, owner: NonNull<()>) -> Self {
        // SAFETY: an arena gives the pointer from its store's `Arc` as the owner of its blocks.
        unsafe { Self::new(owner.cast(), address, class) }
    }

    /// `None` for a large block.
    #[inline(always)]
    pub(super) fn class(&self) -> Option<Class> {
        Class::new(self.class)
    }

    /// The bytes that it really has.
    pub(super) fn size(&self) -> usize {
        self.store().size_of(self.start.addr().get(), self.class())
    }

    /// Sets its first `len` bytes to zero, without making a very large block resident.
    pub(super) fn zero(&mut self, len: usize) {
        let (start, len) = (self.start.addr().get(), len.min(self.size()));
        // SAFETY: the bytes are in this block, which is ours.
        unsafe { self.store().pool().tables.zero(start..start + len, len) };
    }

    /// Gives up the block without freeing it.
    pub(crate) fn into_raw(self) -> NonNull<u8> {
        std::mem::ManuallyDrop::new(self).start
    }

    #[inline(always)]
    pub(super) fn store(&self) -> &Store {
        // SAFETY: the list of arenas keeps the store for as long as any block is out, and this one is.
        unsafe { self.store.as_ref() }
    }

    /// Whether this thread's cache shows that the block was in truth freed already.
    pub(crate) fn just_freed(&self) -> bool {
        let (store, address) = (self.store(), self.start.addr().get());
        match &store.resting {
            Some(resting) => resting.just_freed(address, self.class()),
            None => self.class().is_some_and(|class| store.shards.just_freed(class, address)),
        }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let address = self.start.addr().get();
        // SAFETY: the block is the pool's and ours to give. The store is not touched again once a shard has it.
        if !self.class().is_some_and(|class| unsafe { self.store().shards.push(class, address) }) {
            // SAFETY: the block is still out, so the store is alive; and it is ours to give.
            unsafe { Store::free(self.store, address, self.class()) };
        }
    }
}
