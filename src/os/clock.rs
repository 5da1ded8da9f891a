//! A clock that is cheap enough to read under a lock. It moves in steps of a few milliseconds.

/// The time, once a test has taken charge of it, and until then 0. Relaxed: the test orders its own threads.
#[cfg(feature = "testing")]
pub(crate) static INJECTED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

/// Milliseconds since some moment in the past.
pub(crate) fn millis() -> u64 {
    #[cfg(feature = "testing")]
    if let injected @ 1.. = INJECTED.load(std::sync::atomic::Ordering::Relaxed) {
        return injected;
    }
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}
