//! `errno`, which only a failure may change. The heap's own system calls often fail on purpose.

use std::ffi::{c_int, c_void};

pub(crate) fn set(errno: c_int) {
    // SAFETY: `__errno_location` gives this thread's own `errno`, which is always there to write.
    unsafe { libc::__errno_location().write(errno) };
}

/// Calls `call`, and puts `errno` back afterwards.
#[inline]
pub(crate) fn preserved<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: takes nothing.
    let place = unsafe { libc::__errno_location() };
    // SAFETY: `place` is this thread's `errno`, which lives as long as the thread.
    let before = unsafe { place.read() };
    let result = call();
    // SAFETY: this is still the same thread, so `place` is still its `errno`.
    unsafe { place.write(before) };
    result
}

/// Sets `errno` and gives null, which is how a call that returns a block fails.
#[cold]
pub(crate) fn no_block(errno: c_int) -> *mut c_void {
    set(errno);
    std::ptr::null_mut()
}
