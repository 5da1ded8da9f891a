//! `RdmaHeap`: the global pool as a `GlobalAlloc`.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::{self, NonNull};

use crate::global::{self, Global};
use crate::os::notice;
use crate::pool::Class;
use crate::settings::Settings;
use crate::start;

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

    /// `extern "C"` tells the compiler that this does not unwind, so that it can be a tail call.
    #[cold]
    #[inline(never)]
    extern "C" fn alloc_slow(size: usize, align: usize, zeroed: bool, heap: &Self) -> *mut u8 {
        // SAFETY: the two came from a layout.
        let layout = unsafe { Layout::from_size_align_unchecked(size, align) };
        let global = start::with(&heap.settings)
            .inspect_err(|failure| notice::once!(Other, "there is no heap: {failure}"));
        global
            .ok()
            .and_then(|global| global.alloc_or_report(layout, zeroed))
            .map_or(ptr::null_mut(), NonNull::as_ptr)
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
        // SAFETY: the caller's promise.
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
        let stays = match (Class::of(old.size(), old.align()), Class::of(size, old.align())) {
            // SAFETY: the block is an extent, and the caller has no more use for what is cut off.
            (None, None) => Global::get()
                .is_some_and(|global| unsafe { global.resize_large(block.addr(), old.size(), size) }),
            (from, to) => from == to,
        };
        if stays {
            return block;
        }
        // SAFETY: the caller promises that this is a layout, and its size not zero.
        let moved = unsafe { self.alloc(Layout::from_size_align_unchecked(size, old.align())) };
        if !moved.is_null() {
            // SAFETY: both blocks are live and this long, and the caller gives up the old one.
            unsafe {
                ptr::copy_nonoverlapping(block, moved, old.size().min(size));
                self.dealloc(block, old);
            }
        }
        moved
    }
}
