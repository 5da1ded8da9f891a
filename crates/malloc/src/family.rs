//! The C functions, with glibc's answers at their edges.
//!
//! Those that glibc builds on `realloc` and `free` call whichever the process has bound, as glibc's do. A program
//! that defines its own then never has its blocks brought to us.

use std::ffi::{CStr, c_int, c_void};

use crate::blocks::{self, MIN_ALIGN};
use crate::linking::{bound, page_size};
use crate::{errno, next, start};

#[unsafe(no_mangle)]
pub(crate) extern "C" fn malloc(size: usize) -> *mut c_void {
    blocks::alloc(size, 1)
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    count.checked_mul(size).map_or_else(|| errno::no_block(libc::ENOMEM), blocks::alloc_zeroed)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the program gives the block up.
    unsafe { blocks::free(block) }
}

/// Frees with the `free` that the process has bound.
///
/// # Safety
/// The block is null or came from the process's `malloc`, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn bound_free(block: *mut c_void) {
    let free = bound!(free: unsafe extern "C" fn(*mut c_void));
    // SAFETY: the caller gives the block up.
    unsafe { free(block) }
}

/// The size is ignored. The slab map gives it for one load, and is right even when the program is not.
#[unsafe(no_mangle)]
unsafe extern "C" fn free_sized(block: *mut c_void, _size: usize) {
    // SAFETY: the program gives the block up.
    unsafe { bound_free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free_aligned_sized(block: *mut c_void, _align: usize, _size: usize) {
    // SAFETY: the program gives the block up.
    unsafe { bound_free(block) }
}

/// Programs that were linked before glibc 2.26 may call it.
#[unsafe(no_mangle)]
unsafe extern "C" fn cfree(block: *mut c_void) {
    // SAFETY: the program gives the block up.
    unsafe { bound_free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the block is the program's, which uses only the result after a success.
    unsafe { blocks::realloc(block, size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn reallocarray(block: *mut c_void, count: usize, size: usize) -> *mut c_void {
    let Some(size) = count.checked_mul(size) else { return errno::no_block(libc::ENOMEM) };
    let realloc = bound!(realloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void);
    // SAFETY: the block is the program's, which uses only the result after a success.
    unsafe { realloc(block, size) }
}

/// Allocates, with an alignment that is not a power of two rounded up to one.
#[inline(always)]
fn alloc_rounding(align: usize, size: usize) -> *mut c_void {
    match align.max(MIN_ALIGN).checked_next_power_of_two() {
        Some(align) => blocks::alloc(size, align),
        None => errno::no_block(libc::EINVAL),
    }
}

#[unsafe(no_mangle)]
extern "C" fn memalign(align: usize, size: usize) -> *mut c_void {
    alloc_rounding(align, size)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut c_void {
    if !start::is_ready() {
        // SAFETY: it takes no pointer.
        return next::tracked(unsafe { next::aligned_alloc(align, size) }, size);
    }
    if !align.is_power_of_two() && glibc_refuses_odd_alignments() {
        return errno::no_block(libc::EINVAL);
    }
    alloc_rounding(align, size)
}

/// Before 2.38, `aligned_alloc` was another name for `memalign`, and programs that run there may rely on it.
#[cold]
fn glibc_refuses_odd_alignments() -> bool {
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_str().unwrap_or_default();
    version.split('.').map(|part| part.parse().unwrap_or(0)).ge([2u32, 38])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(result: *mut *mut c_void, align: usize, size: usize) -> c_int {
    if !start::is_ready() {
        // SAFETY: the program passes a place for a pointer, which a success fills.
        unsafe {
            let errno = next::posix_memalign(result, align, size);
            next::tracked(if errno == 0 { result.read() } else { std::ptr::null_mut() }, size);
            return errno;
        }
    }
    if !align.is_power_of_two() || align < size_of::<*mut c_void>() {
        return libc::EINVAL;
    }
    let block = blocks::alloc(size, align);
    if block.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the program passes a place for a pointer.
    unsafe { result.write(block) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn valloc(size: usize) -> *mut c_void {
    if !start::is_ready() {
        // SAFETY: it takes no pointer.
        return next::tracked(unsafe { next::valloc(size) }, size);
    }
    alloc_rounding(page_size(), size)
}

#[unsafe(no_mangle)]
extern "C" fn pvalloc(size: usize) -> *mut c_void {
    if !start::is_ready() {
        // SAFETY: it takes no pointer.
        return next::tracked(unsafe { next::pvalloc(size) }, size);
    }
    match size.checked_next_multiple_of(page_size()) {
        Some(size) => alloc_rounding(page_size(), size),
        None => errno::no_block(libc::ENOMEM),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(block: *mut c_void) -> usize {
    // SAFETY: the program passes null or a live block.
    unsafe { blocks::usable_size(block) }
}
