//! Taking, resizing and freeing blocks: a fast path with no call in it, and a tail call for all else.
//!
//! The slow paths are `extern "C"`, which tells the compiler that they do not unwind. Their section keeps them
//! out of the stacks of a heap profile.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use rdma_heap::internal::malloc::{self as heap, Fast, StaticPlace};
use rdma_heap::internal::views;
use rdma_heap::raw::{self, Misuse};

use crate::{errno, next, start};

/// What `malloc` promises.
pub(crate) const MIN_ALIGN: usize = 16;

pub(crate) static PLACE: StaticPlace = StaticPlace::new();

#[inline(always)]
fn alloc_cached(size: usize, align: usize) -> Option<NonNull<u8>> {
    Fast::at(&PLACE)?.alloc(size, align)
}

/// A block, or null with `errno` set. `align` is a power of two, and anything less than [`MIN_ALIGN`] gets that.
#[inline(always)]
pub(crate) fn alloc(size: usize, align: usize) -> *mut c_void {
    match alloc_cached(size, align) {
        Some(block) => block.as_ptr().cast(),
        None => alloc_slowly(size, align, false),
    }
}

#[inline(always)]
pub(crate) fn alloc_zeroed(size: usize) -> *mut c_void {
    match alloc_cached(size, 1) {
        // SAFETY: the block is ours, and at least this long.
        Some(block) => unsafe { libc::memset(block.as_ptr().cast(), 0, size) },
        None => alloc_slowly(size, 1, true),
    }
}

/// Allocates what the thread's cache could not: from the heap, or from the next allocator while there is none.
#[cold]
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
extern "C" fn alloc_slowly(size: usize, align: usize, zeroed: bool) -> *mut c_void {
    if !start::is_ready() {
        // SAFETY: none of them takes a pointer.
        return unsafe {
            match (zeroed, align <= MIN_ALIGN) {
                (true, _) => next::calloc(1, size),
                (false, true) => next::malloc(size),
                (false, false) => next::memalign(align, size),
            }
        };
    }
    // A size of zero gets a block of its own.
    if size == 0 {
        return if zeroed { alloc_zeroed(1) } else { alloc(1, align) };
    }
    rdma_heap_mpi::for_malloc::count_block(size);
    let layout = Layout::from_size_align(size, align.max(MIN_ALIGN)).ok();
    or_no_memory(layout.and_then(|layout| errno::preserved(|| heap::alloc(layout, zeroed))))
}

fn or_no_memory(block: Option<NonNull<u8>>) -> *mut c_void {
    block.map_or_else(|| errno::no_block(libc::ENOMEM), |block| block.as_ptr().cast())
}

/// Frees a block, whichever allocator it came from. Null is ignored.
///
/// # Safety
/// If it is a live block of any allocator's, it is the caller's, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free(block: *mut c_void) {
    // SAFETY: the caller gives the block up.
    if !Fast::at(&PLACE).is_some_and(|fast| unsafe { fast.free(block.cast()) }) {
        // SAFETY: the cache has not taken it, so it is still ours to give.
        unsafe { free_slowly(block) };
    }
}

/// Frees what the thread's cache would not take, and reports one that is in the heap but is no live block.
///
/// # Safety
/// If it is a live block of any allocator's, it is the caller's, and nothing uses it any more.
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
unsafe extern "C" fn free_slowly(block: *mut c_void) {
    if block.is_null() {
        return;
    }
    // SAFETY: the caller gives the block up.
    errno::preserved(|| match unsafe { raw::free(block.cast()) } {
        Ok(()) => {}
        // SAFETY: a block that is not ours is the next allocator's.
        Err(Misuse::Foreign) => unsafe { next::free(block) },
        Err(misuse) => views::notice(format_args!("free: {block:p} {misuse}. Nothing was freed.")),
    });
}

/// Resizes a block, whichever allocator it came from.
///
/// # Safety
/// If it is a live block of any allocator's, it is the caller's, who uses only the result after a success.
#[inline(always)]
pub(crate) unsafe fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    if block.is_null() {
        return alloc(size, 1);
    }
    if let Some(old) = Fast::at(&PLACE).and_then(|fast| fast.size_of(block.cast())) {
        if size <= old && size >= old / 2 {
            return block;
        }
        if let Some(moved) = alloc_cached(size, 1) {
            // SAFETY: both blocks are live and this long, and the caller gives up the old one.
            unsafe {
                moved.as_ptr().copy_from_nonoverlapping(block.cast(), old.min(size));
                free(block);
            }
            return moved.as_ptr().cast();
        }
    }
    // SAFETY: the block is still the caller's and unchanged, and the caller uses only the result after a success.
    unsafe { realloc_slowly(block, size) }
}

/// Resizes a block that the thread's cache could not.
///
/// # Safety
/// If it is a live block of any allocator's, it is the caller's, who uses only the result after a success.
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
unsafe extern "C" fn realloc_slowly(block: *mut c_void, size: usize) -> *mut c_void {
    let Some(pointer) = NonNull::new(block.cast()).filter(|_| size != 0) else {
        // SAFETY: a size of zero gives the block up, as in glibc, so the caller does not use it again.
        unsafe { free(block) };
        return ptr::null_mut();
    };
    let Ok(layout) = Layout::from_size_align(size, MIN_ALIGN) else { return errno::no_block(libc::ENOMEM) };
    // SAFETY: the block is the caller's.
    match errno::preserved(|| unsafe { heap::realloc(pointer, layout) }) {
        Ok(moved) => or_no_memory(moved),
        // SAFETY: a block that is not ours is the next allocator's.
        Err(Misuse::Foreign) => unsafe { next::realloc(block, size) },
        Err(misuse) => {
            views::notice(format_args!("realloc: {block:p} {misuse}. Nothing was changed."));
            errno::no_block(libc::EINVAL)
        }
    }
}

/// The bytes that a block really has, or 0 if it is no block.
///
/// # Safety
/// It is null, or in the heap, or a live block of the next allocator's.
pub(crate) unsafe fn usable_size(block: *mut c_void) -> usize {
    match raw::usable_size(block.cast()) {
        // SAFETY: a block that is not ours is the next allocator's.
        Err(Misuse::Foreign) if !block.is_null() => unsafe { next::usable_size(block) },
        size => size.unwrap_or(0),
    }
}
