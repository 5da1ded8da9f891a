//! Support for the tests that `scripts/checks/guest` runs, one at a time and as root, in the guest of
//! `scripts/rdma-vm`. Anywhere else they fail.

mod fresh;
pub mod header;
pub mod kernel;
mod rig;
#[path = "../../../tests/support/seccomp.rs"]
mod seccomp;
#[path = "../../../examples/support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use fresh::Fresh;
pub use rig::{Rig, assert_denied, assert_error};
pub use seccomp::fail_on_this_thread;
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

/// Runs `child` in a forked process, which then exits as a C program would, and checks that all went well.
#[track_caller]
pub fn in_child(child: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the child never returns into the test harness.
    unsafe {
        match libc::fork() {
            -1 => panic!("fork: {}", std::io::Error::last_os_error()),
            0 => libc::exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into()),
            id => libc::waitpid(id, &mut status, 0),
        };
    }
    assert_eq!(status, 0, "the child's wait status");
}

/// Runs `work` while `threads` others allocate, write, check and free blocks of many sizes.
pub fn while_threads_allocate(threads: u64, work: impl FnOnce()) {
    let done = AtomicBool::new(false);
    let allocate = |seed: u64| {
        let mut held: [Vec<u8>; 16] = Default::default();
        for turn in (0..).take_while(|_| !done.load(Relaxed)) {
            let block = &mut held[turn % held.len()];
            assert!(is_pattern(seed, block));
            *block = Vec::with_capacity(1 << (turn % 21));
            block.extend(pattern(seed, block.capacity().min(64)));
            // The guest has two slow CPUs, and the work needs its share of them.
            if turn % 32 == 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    };
    std::thread::scope(|scope| {
        (0..threads).for_each(|seed| _ = scope.spawn(move || allocate(seed)));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        done.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}
