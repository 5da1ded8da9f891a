//! Support for the tests of libfabric, CUDA and the stand-ins.

pub mod fabric;
pub mod stand_in;

use std::sync::{Mutex, OnceLock, PoisonError};

use rdma_heap_test_support::Native;

/// Keeps other tests waiting, since all of them share one heap and its regions.
pub fn turn() -> impl Drop {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Loads `verbs.c` under libibverbs' name, so that it is what this process gets when it asks for that.
pub fn load_verbs_stand_in() -> &'static Native {
    static LOADED: OnceLock<Native> = OnceLock::new();
    let flags = ["-D_GNU_SOURCE", "-Wl,-soname,libibverbs.so.1"];
    LOADED.get_or_init(|| Native::compile("verbs", include_str!("verbs.c"), &flags))
}
