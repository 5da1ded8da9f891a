//! `errno`, which only a failure may change. The heap's own system calls often fail on purpose.

use std::ffi::{c_int, c_void};

pub(crate) fn set(errno: c_int) {
    // SAFETY: every thread has one.
    unsafe { libc::__errno_location().write(errno) };
}

/// Calls `call`, and puts `errno` back afterwards.
#[inline]
pub(crate) fn kept<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: takes nothing.
    let place = unsafe { libc::__errno_location() };
    // SAFETY: it is this thread's, and lives as long.
    let before = unsafe { place.read() };
    let result = call();
    // SAFETY: this is still the same thread.
    unsafe { place.write(before) };
    result
}

/// How a call that returns a block fails.
#[cold]
pub(crate) fn no_block(errno: c_int) -> *mut c_void {
    set(errno);
    std::ptr::null_mut()
}
