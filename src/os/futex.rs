//! Sleeping on a word.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` holds `expected`. May return for no reason.
pub(super) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    _ = futex::wait(word, Flags::PRIVATE, expected, timeout.as_ref());
}

/// Wakes up to this many of the threads that sleep on `word`.
pub(super) fn wake(word: &AtomicU32, threads: i32) {
    _ = futex::wake(word, Flags::PRIVATE, threads as u32);
}
