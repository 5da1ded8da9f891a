//! What `librdma_heap_malloc.so` needs of this library. It may call these from inside `malloc`.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use crate::ledger::{self, Origin};
use crate::{counters, loader, settings};

/// A block of more than this is not in a slab, and so can get views.
pub const LARGEST_SMALL: usize = 32 << 10;

/// [`expose_heap`](crate::expose_heap), for a heap that is no global allocator's.
///
/// # Safety
/// The job's other ranks touch only what MPI tells them to. The key of one message lets them read and write its whole
/// region.
pub unsafe fn expose_local_memory() {
    settings::expose_heap();
}

/// The definition of `name` in the next library that has one, even if that was opened with `RTLD_LOCAL`.
pub fn next_definition(name: &CStr) -> Option<NonNull<c_void>> {
    loader::Library::next_with(name)?.symbol(name)
}

/// Whether the library is to serve nothing.
pub fn is_observing() -> bool {
    settings::is_observing()
}

/// From now on the report is told of each large block that `malloc` would have served, which may be none.
pub fn begin_tracking() {
    ledger::begin_tracking_malloc();
}

/// Takes note of a large block of the next allocator's.
pub fn note_block(block: *mut c_void, size: usize) {
    ledger::note_block(Origin::Malloc, block.addr(), size);
}

/// Takes note that a block of the next allocator's is about to be freed.
pub fn forget_block(block: *mut c_void) {
    ledger::forget_block(Origin::Malloc, block.addr());
}

/// Counts a block that the heap has served, if it is large and a report is asked for.
#[inline]
pub fn count_block(size: usize) {
    if size > LARGEST_SMALL && settings::is_accounting() {
        counters::MALLOC_BLOCKS.count();
    }
}
