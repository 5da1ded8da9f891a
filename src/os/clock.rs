//! A clock that is cheap enough to read under a lock.

/// Whole seconds since some moment in the past.
pub(crate) fn seconds() -> usize {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as usize
}
