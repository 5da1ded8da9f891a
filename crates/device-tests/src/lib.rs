//! Support for the tests that `scripts/checks/devices` runs.

pub mod fabric;
mod native;
pub mod stand_in;

use std::sync::{Mutex, OnceLock, PoisonError};

use rdma_heap::{Error, ErrorKind};

/// 2^20 bytes.
pub const MIB: usize = 1 << 20;

/// Keeps other tests waiting, since all of them share one heap and its regions.
pub fn turn() -> impl Drop {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Loads `verbs.c` under libibverbs' name, so that it is what this process gets when it asks for that.
pub fn load_verbs_stand_in() {
    static LOADED: OnceLock<native::Native> = OnceLock::new();
    let flags = ["-D_GNU_SOURCE", "-Wl,-soname,libibverbs.so.1"];
    LOADED.get_or_init(|| native::Native::compile("verbs", include_str!("verbs.c"), &flags));
}

/// Asserts that `result` is an error of this kind, whose message has each phrase.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, phrases: &[&str]) {
    let error = result.err().expect("it should have been refused");
    assert!(error.kind() == kind && phrases.iter().all(|it| error.to_string().contains(it)), "{error:?}");
}
