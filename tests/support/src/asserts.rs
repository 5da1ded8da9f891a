//! Checks of messages, and of things that take time.

use std::fmt::Display;
use std::time::{Duration, Instant};

use rdma_heap::{Error, ErrorKind};

/// Checks that `text` has each of `phrases`.
#[track_caller]
pub fn assert_mentions(text: &dyn Display, phrases: &[&str]) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in: {text}");
    }
}

/// Checks that `result` is an error of this kind, whose message has each of `phrases`.
#[track_caller]
pub fn assert_error<T>(result: Result<T, Error>, kind: ErrorKind, phrases: &[&str]) {
    let Err(error) = result else { panic!("it worked, but should have failed with {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error, phrases);
}

/// Waits for something that must happen, however loaded the machine is.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    // The guest's CPU is emulated.
    let timeout = Duration::from_secs(if std::env::var_os("RDMA_VM").is_some() { 120 } else { 30 });
    let (start, mut pause) = (Instant::now(), Duration::from_micros(200));
    while !holds() {
        assert!(start.elapsed() < timeout, "not within {timeout:?}: {what}\n{}", rdma_heap::stats());
        std::thread::sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(10));
    }
}
