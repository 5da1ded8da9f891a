//! Support for the tests that `scripts/checks/guest` runs, one at a time and as root, in the guest of
//! `scripts/rdma-vm`. Anywhere else they fail.

pub mod kernel;
mod rig;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rdma_heap_test_support::{Fresh, is_fresh, run_forked};
pub use rig::{Rig, assert_denied};
pub use verbs_examples::{Failed, Link, Loopback, Port, Result, is_pattern, pattern};

/// A fresh process, as root and with this one's variables. It can read the kernel's counts even as another user.
pub fn fresh() -> Fresh {
    if !is_fresh() {
        kernel::start_counting();
    }
    Fresh::new()
}

/// Opens one of the guest's two devices, `rxe0` or `rxe1`.
pub fn port(name: &str) -> Port {
    kernel::assert_in_guest();
    Port::open(Some(name), None).unwrap()
}

/// Runs `child` in a forked process, which then exits as a C program would, and checks that all went well.
#[track_caller]
pub fn in_child(child: impl FnOnce()) {
    let with_exit_handlers = || {
        child();
        // SAFETY: the forked process has no other thread that could be exiting too.
        unsafe { libc::exit(0) }
    };
    assert_eq!(run_forked(with_exit_handlers, || ()), 0, "the child's wait status");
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
