//! A local arena as the allocator of a collection.

use std::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator, Layout};

use super::block::Block;
use super::handle::Arena;
use crate::pool::{Found, Owner};

/// ```
/// let arena = rdma_heap::Arena::builder().build()?;
/// let mut samples = allocator_api2::vec::Vec::new_in(arena.clone());
/// samples.extend([1.0f32, 2.0]);
/// assert!(arena.stats().in_use.current > 0);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
// SAFETY: a block stays valid until it is deallocated, whatever becomes of the handles, and every
// clone is the same arena.
unsafe impl Allocator for Arena {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let start = match layout.size() {
            0 => NonNull::new(ptr::without_provenance_mut(layout.align())),
            _ => self.alloc_block(layout, None).ok().map(Block::into_raw),
        };
        Ok(NonNull::slice_from_raw_parts(start.ok_or(AllocError)?, layout.size()))
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        let address = block.as_ptr().expose_provenance();
        // The layout does not tell the class: near its limit, an arena gives a small block an extent.
        if layout.size() != 0
            && let Ok(Found { class, owner: Owner::Arena(owner), .. }) =
                self.store.pool().tables.identify(address)
        {
            // SAFETY: the block came from `allocate`, which gave up its owner, and the caller uses it no more.
            drop(unsafe { Block::from_identified(address, class, owner) });
        }
    }
}
