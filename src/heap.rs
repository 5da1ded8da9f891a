//! `RdmaHeap`: the global pool as a `GlobalAlloc`.
//!
//! What is inlined into the program is only the use of the thread's cache. All else is a call, and nothing unwinds.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::{self, NonNull};

use crate::global::{self, Global};
use crate::os::{memory, notice};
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

    /// Finds the place for a block whose new size is large: `block` itself if it can be resized there, and otherwise
    /// a new block, to which the caller moves the contents.
    ///
    /// # Safety
    /// `block` is a live block of this heap with the layout `old`. The caller has no use for its bytes past the new
    /// size.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    unsafe fn place_large(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        let Some(global) = Global::get() else { return ptr::null_mut() };
        watch::expect_live(block.addr());
        let was_large = Class::of(old.size(), old.align()).is_none();
        // SAFETY: the block is an extent, and the caller has no more use for what is cut off.
        if was_large && unsafe { global.resize_large(block.addr(), old.size(), new.size()) } {
            return block;
        }
        // What has grown once is likely to again.
        let roomy = global.take_roomy(new);
        roomy.map_or_else(|| Self::alloc_slow(new.size(), new.align(), false, self), memory::pointer)
    }
}

// SAFETY: a block is aligned and as large as its layout, and is no one else's until it is freed.
// Nothing on these paths unwinds.
unsafe impl GlobalAlloc for RdmaHeap {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match global::alloc_cached(layout) {
            Some(block) => block.as_ptr(),
            None => Self::alloc_slow(layout.size(), layout.align(), false, self),
        }
    }

    #[inline(always)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `GlobalAlloc` requires that the block came from this heap with this layout, and is not used again.
        unsafe { global::free(block, layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        match global::alloc_cached(layout) {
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
        let moved = match (Class::of(old.size(), old.align()), Class::of(size, old.align())) {
            (from, to @ Some(_)) if from == to => {
                watch::expect_live(block.addr());
                block
            }
            // SAFETY: `GlobalAlloc` requires that `size` is not zero.
            (_, Some(_)) => unsafe { self.alloc(new) },
            // SAFETY: `GlobalAlloc` requires that the block is live with the layout `old`, and lets its end be cut
            // off.
            (_, None) => unsafe { self.place_large(block, old, new) },
        };
        if !moved.is_null() && moved != block {
            // SAFETY: both blocks are live and this long, and the caller gives up the old one.
            unsafe {
                global::move_contents(block, moved, old.size().min(size));
                self.dealloc(block, old);
            }
        }
        moved
    }
}
