//! Sleeping on a word.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// Sleeps while `word` holds `expected`. May return for no reason.
pub(super) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    let timeout =
        timeout.map(|it| libc::timespec { tv_sec: it.as_secs() as i64, tv_nsec: it.subsec_nanos().into() });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel only reads the word and the timeout.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, expected, timeout) };
}

/// Wakes up to this many of the threads that sleep on `word`.
pub(super) fn wake(word: &AtomicU32, threads: i32) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel uses the address as a name, and does not touch it.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, threads) };
}
