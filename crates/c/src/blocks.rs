//! Allocating and freeing, as `malloc` and its family do.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use rdma_heap::Size;
use rdma_heap::internal::blocks;
use rdma_heap::internal::malloc::{Fast, PLACE_FOR_C};
use rdma_heap::internal::views;
use rdma_heap::raw::{self, Misuse};

use crate::boundary::{self, Failure, keeping_errno, status};

/// The alignment that every block has.
pub const RDMA_HEAP_MIN_ALIGN: usize = 16;

/// The largest alignment that a block may ask for: 4 GiB.
pub const RDMA_HEAP_MAX_ALIGN: usize = 4294967296;

/// Checks a C caller's size and alignment.
#[inline]
pub(crate) fn layout(size: usize, align: usize) -> Result<Layout, Failure> {
    if align != 0 && !align.is_power_of_two() || align > RDMA_HEAP_MAX_ALIGN {
        let message = format_args!("an alignment must be 0, or a power of two up to 4 GiB, not {align}.");
        return Err(Failure::invalid(message));
    }
    Layout::from_size_align(size, align.max(RDMA_HEAP_MIN_ALIGN)).map_err(|_| {
        let message = format_args!("no block can have {}. Was the size negative?", Size(size));
        Failure::new(libc::ENOMEM, message)
    })
}

/// A block of at least `size` bytes, at a multiple of `align`, which is a power of two or 0 for 16.
/// A size of 0 gets a block of its own.
///
/// Fails with `ENOMEM`, or `EINVAL` for a bad alignment.
#[unsafe(no_mangle)]
#[unsafe(link_section = "rdma_heap_calls")]
pub extern "C" fn rdma_heap_alloc(size: usize, align: usize) -> *mut c_void {
    let fast = Fast::at(&PLACE_FOR_C).filter(|_| align & align.wrapping_sub(1) == 0);
    match fast.and_then(|fast| fast.alloc(size, align.max(1))) {
        Some(block) => block.as_ptr().cast(),
        None => alloc_slowly(size, align),
    }
}

/// All but the fast path that the `malloc` library has. `extern "C"` lets it be a tail call.
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
extern "C" fn alloc_slowly(size: usize, align: usize) -> *mut c_void {
    let is_usual = align.is_power_of_two() || align == 0;
    match is_usual.then(|| Fast::get().alloc(size, align.max(1))).flatten() {
        Some(block) => block.as_ptr().cast(),
        None => boundary::block(|| Ok(raw::alloc(layout(size, align)?, false)?)),
    }
}

/// Like `rdma_heap_alloc`, with the `size` bytes set to zero.
#[unsafe(no_mangle)]
#[unsafe(link_section = "rdma_heap_calls")]
pub extern "C" fn rdma_heap_alloc_zeroed(size: usize, align: usize) -> *mut c_void {
    boundary::block(|| Ok(raw::alloc(layout(size, align)?, true)?))
}

/// Gives a block a new size and alignment, and keeps its bytes. An arena's block stays in its arena.
/// NULL gets a new block, and a size of 0 does not free. After a failure the block is as it was.
///
/// # Safety
/// After a success, use only the returned pointer.
#[unsafe(no_mangle)]
#[unsafe(link_section = "rdma_heap_calls")]
pub unsafe extern "C" fn rdma_heap_realloc(block: *mut c_void, size: usize, align: usize) -> *mut c_void {
    let Some(block) = NonNull::new(block) else { return rdma_heap_alloc(size, align) };
    // SAFETY: the block may move, and after a success the caller uses only the new pointer. One that is no block is
    // refused.
    boundary::block(|| Ok(unsafe { raw::realloc(block.cast(), layout(size, align)?) }?))
}

/// Frees a block of the heap or of an arena, and leaves `errno` alone. NULL is ignored. Any other
/// pointer that is not a block, or that this thread has just freed, gets one line on standard error,
/// and changes nothing. `RDMA_HEAP_CHECK=1` catches a later second free too.
///
/// # Safety
/// Nothing uses the block afterwards, nor does a transfer that is still posted.
#[unsafe(no_mangle)]
#[unsafe(link_section = "rdma_heap_calls")]
pub unsafe extern "C" fn rdma_heap_free(block: *mut c_void) {
    // SAFETY: nothing uses the block again, not even a posted transfer.
    if !Fast::at(&PLACE_FOR_C).is_some_and(|fast| unsafe { fast.free_checked(block.cast()) }) {
        // SAFETY: the cache has not taken it, so it is still ours to give.
        unsafe { free_slowly(block) };
    }
}

/// # Safety
/// As for `rdma_heap_free`.
#[inline(never)]
#[unsafe(link_section = "rdma_heap_calls")]
unsafe extern "C" fn free_slowly(block: *mut c_void) {
    // SAFETY: nothing uses the block again.
    if !block.is_null() && !unsafe { Fast::get().free_checked(block.cast()) } {
        keeping_errno(|| {
            // SAFETY: nothing uses the block again, not even a posted transfer. A pointer that is no block is refused.
            if let Err(misuse) = unsafe { raw::free(block.cast()) } {
                refuse_free(block, misuse);
            }
        });
    }
}

/// Reports a bad free, on standard error and as the thread's last error.
#[cold]
fn refuse_free(block: *mut c_void, misuse: Misuse) {
    blocks::expect_live(block.cast());
    let message = format_args!("rdma_heap_free: {block:p} {misuse}. Nothing was freed.");
    views::notice(message);
    Failure::invalid(message);
}

/// The bytes that a block really has, all of which may be used. 0 if it is not the start of a block.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_usable_size(block: *const c_void) -> usize {
    let refuse = |misuse| Failure::invalid(format_args!("{block:p} {misuse}."));
    boundary::guarded(|| raw::usable_size(block.cast()).map_err(refuse)).unwrap_or(0)
}

/// 1 if copying this block to a new one, and freeing it, would help sparse memory to go, and otherwise 0.
/// A cache that has evicted most of its values should pass over the rest, and move those that this names.
/// Any pointer may be asked about, and it never blocks. `rdma_heap_realloc` does not do the move.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_should_move(block: *const c_void) -> c_int {
    rdma_heap::should_move(block).into()
}

/// Gives back now all the idle memory that may go, deregistering it first.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_trim() {
    keeping_errno(rdma_heap::trim);
}

/// The heap's first address, a multiple of `rdma_heap_size`. NULL if the kernel gave no addresses.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_base() -> *mut c_void {
    boundary::guarded(|| Ok(rdma_heap::base().cast())).unwrap_or_default()
}

/// The span of addresses that the heap has reserved, a power of two.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_size() -> usize {
    boundary::guarded(|| Ok(rdma_heap::size())).unwrap_or_default()
}

/// Fails with `EINVAL` if one of the heap's environment variables could not be honoured.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_check_settings() -> c_int {
    status(|| Ok(rdma_heap::check_settings()?))
}
