//! Each thread's last message, in a buffer from `malloc` that its first failure takes.
//!
//! It is not in thread-local storage. The `malloc` library's must be static, and under `LD_AUDIT` the loader has too
//! little of that to spare. The key's destructor is `free`, so a thread's exit runs no code that `dlclose` could remove.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fmt;
use std::io::Write;
use std::ptr::NonNull;
use std::sync::OnceLock;

const SIZE: usize = 2048;
const LOST: &CStr =
    c"the call failed, and there was no memory or pthread key for its message. See its errno.";

static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();

thread_local! {
    static HAS_FAILED: Cell<bool> = const { Cell::new(false) };
}

fn buffer() -> Option<NonNull<[u8; SIZE]>> {
    // SAFETY: the key is never deleted.
    NonNull::new(unsafe { libc::pthread_getspecific((*KEY.get()?)?) }.cast())
}

fn new_buffer() -> Option<NonNull<[u8; SIZE]>> {
    let mut key = 0;
    // SAFETY: it writes one key, whose values all come from `malloc`.
    let make = || (unsafe { libc::pthread_key_create(&mut key, Some(libc::free)) } == 0).then_some(key);
    let key = (*KEY.get_or_init(make))?;
    // SAFETY: the key is never deleted. The new block goes to it, or else is freed.
    unsafe {
        let block = NonNull::new(libc::malloc(SIZE))?;
        if libc::pthread_setspecific(key, block.as_ptr()) != 0 {
            libc::free(block.as_ptr());
        }
    }
    buffer()
}

/// A terminated string, which lasts until this thread's next failure.
pub(crate) fn get() -> *const c_char {
    let otherwise = if HAS_FAILED.get() { LOST } else { c"" };
    buffer().map_or(otherwise.as_ptr(), |text| text.as_ptr().cast_const().cast())
}

pub(crate) fn set(message: &dyn fmt::Display) {
    // Formatted elsewhere first: the message may quote a string that points into the last one.
    let mut text = [0; SIZE];
    _ = write!(&mut text[..SIZE - 1], "{message}");
    HAS_FAILED.set(true);
    // That `malloc` may be the heap's, and the message may be that the heap is full.
    if let Some(buffer) = buffer().or_else(|| rdma_heap::internal::past_the_limit(new_buffer)) {
        // SAFETY: it has that size, only this thread has it, and Rust keeps no reference into it.
        unsafe { buffer.write(text) };
    }
}
