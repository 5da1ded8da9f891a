//! Support for the tests that `scripts/checks/guest` runs, one at a time and as root, in the guest of
//! `scripts/rdma-vm`. Anywhere else they fail.

mod fresh;
pub mod kernel;
#[path = "../../../examples/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

pub use fresh::Fresh;
pub use support::{Failed, Link, Loopback, PATIENCE, Port, Result, is_pattern, pattern};

/// 2^20 bytes.
pub const MIB: usize = 1 << 20;

/// Opens one of the guest's two devices, `rxe0` or `rxe1`.
pub fn port(name: &str) -> Port {
    kernel::assert_in_guest();
    Port::open(Some(name), None).unwrap()
}

/// Waits for something that another thread or the kernel will bring about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
