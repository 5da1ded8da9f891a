//! Keeping `pthread_cancel` out of the allocator.
//!
//! A thread with a cancellation pending unwinds from the next `open`, `read`, `write` or sleep that it makes through
//! libc. `malloc` must not be such a point, since its callers and we may hold locks.

use std::ffi::c_int;

const DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// Runs `calls` with cancellation put off.
pub(crate) fn put_off<T>(calls: impl FnOnce() -> T) -> T {
    let mut before = 0;
    // SAFETY: it writes one integer, and changes only the calling thread.
    unsafe { pthread_setcancelstate(DISABLE, &mut before) };
    let result = calls();
    // SAFETY: it writes one integer, and the state is one that it gave. A deferred cancellation stays pending.
    unsafe { pthread_setcancelstate(before, &mut 0) };
    result
}
