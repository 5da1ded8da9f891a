//! `RdmaHeap`: the global pool as a `GlobalAlloc`.
//!
//! What is inlined into the program is only the use of the thread's cache. All else is a call, and nothing unwinds.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::{self, NonNull};

use crate::global::Global;
use crate::global::fast::{self, Fast};
use crate::os::notice;
use crate::pool::Class;
use crate::settings::Settings;
use crate::{start, watch};

/// The heap, as a global allocator. Any `Vec`, `Box` or `String` can then go on the wire.
///
/// ```
/// #[global_allocator]
/// static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
///
/// fn main() {
///     let data = vec![7u8; 1 << 20];
///     assert!(rdma_heap::offset_of(data.as_ptr()).is_some());
/// }
/// ```
///
/// There is one heap in a process, however many of these values there are, and the settings of the
/// first to be used hold. It needs no NIC, and never calls one.
#[derive(Debug, Default)]
pub struct RdmaHeap {
    settings: Settings,
}

impl RdmaHeap {
    /// The heap with default settings, which `RDMA_HEAP_*` variables override.
    pub const fn new() -> Self {
        Self::with(Settings::new())
    }

    /// The heap with these settings, which `RDMA_HEAP_*` variables override.
    pub const fn with(settings: Settings) -> Self {
        Self { settings }
    }

    /// Allocates what the thread's cache could not, and starts the heap if need be. Null if there is no memory.
    ///
    /// `extern "C"` tells the compiler that this does not unwind, so that it can be a tail call.
    #[cold]
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    extern "C" fn alloc_slow(size: usize, align: usize, zeroed: bool, heap: &Self) -> *mut u8 {
        // SAFETY: every caller passes the size and the alignment of one valid layout.
        let layout = unsafe { Layout::from_size_align_unchecked(size, align) };
        match start::with(&heap.settings) {
            Ok(global) => global.alloc_or_report(layout, zeroed).map_or(ptr::null_mut(), NonNull::as_ptr),
            Err(failure) => {
                notice::once!(Other, "there is no heap: {failure}");
                ptr::null_mut()
            }
        }
    }

    /// Resizes a block that is large, or will be. Null if there is no memory.
    ///
    /// # Safety
    /// As for `GlobalAlloc::realloc`.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    unsafe fn realloc_slow(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        let Some((global, block)) = Global::get().zip(NonNull::new(block)) else { return ptr::null_mut() };
        watch::expect_live(block.addr().get());
        // SAFETY: the block is live with the layout `old`, and after a success the caller uses only the result.
        let moved = unsafe { global.realloc(block, Class::of(old.size(), old.align()), old.size(), new) };
        moved
            .inspect_err(|&failure| global.report(new.size(), failure))
            .map_or(ptr::null_mut(), NonNull::as_ptr)
    }
}

// SAFETY: a block is aligned and as large as its layout, and is no one else's until it is freed.
// Nothing on these paths unwinds.
unsafe impl GlobalAlloc for RdmaHeap {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match Fast::get().alloc(layout.size(), layout.align()) {
            Some(block) => block.as_ptr(),
            None => Self::alloc_slow(layout.size(), layout.align(), false, self),
        }
    }

    #[inline(always)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `GlobalAlloc` requires that the block came from this heap with this layout, and is not used again.
        unsafe { fast::free(block, layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        match Fast::get().alloc(layout.size(), layout.align()) {
            Some(block) => {
                // SAFETY: the block is ours, and at least this long.
                unsafe { block.write_bytes(0, layout.size()) };
                block.as_ptr()
            }
            None => Self::alloc_slow(layout.size(), layout.align(), true, self),
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires that `size`, rounded up to this alignment, does not overflow.
        let new = unsafe { Layout::from_size_align_unchecked(size, old.align()) };
        let (Some(from), Some(to)) = (Class::of(old.size(), old.align()), Class::of(size, old.align()))
        else {
            // SAFETY: the caller's conditions are this function's.
            return unsafe { Self::realloc_slow(block, old, new) };
        };
        if from == to {
            watch::expect_live(block.addr());
            return block;
        }
        // SAFETY: `GlobalAlloc` requires that `size` is not zero.
        let moved = unsafe { self.alloc(new) };
        if !moved.is_null() {
            // SAFETY: both blocks are live and this long, and the caller gives up the old one.
            unsafe {
                moved.copy_from_nonoverlapping(block, old.size().min(size));
                fast::free_small(block.expose_provenance(), from);
            }
        }
        moved
    }
}
