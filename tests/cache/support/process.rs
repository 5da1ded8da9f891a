//! The kinds of fresh process that the cache's tests run in.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use rdma_heap::RdmaHeap;
use rdma_heap_test_support::{Fresh, NOBODY, fail_on_this_thread};

/// What the process is like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    /// Its global allocator is `malloc`, so a `Vec` is foreign.
    Malloc,
    /// Its global allocator is the heap.
    Heap,
    /// Like `Malloc`, with no privilege, and at most 8 MiB to pin.
    OrdinaryUser,
    /// Like `Malloc`, with userfaultfd forbidden, as in Docker.
    Seccomp,
}

struct Either;

#[global_allocator]
static ALLOCATOR: Either = Either;

fn chosen() -> &'static dyn GlobalAlloc {
    static HEAP: RdmaHeap = RdmaHeap::new();
    static CHOICE: AtomicU8 = AtomicU8::new(0);
    if CHOICE.load(Relaxed) == 0 {
        // SAFETY: the name is terminated, and nothing changes the environment.
        let is_heap = !unsafe { libc::getenv(c"CACHE_TEST_ON_HEAP".as_ptr()) }.is_null();
        CHOICE.store(1 + u8::from(is_heap), Relaxed);
    }
    if CHOICE.load(Relaxed) == 2 { &HEAP } else { &System }
}

// SAFETY: every call of a process goes to the same allocator.
unsafe impl GlobalAlloc for Either {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, as `alloc` requires of our caller too.
        unsafe { chosen().alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: our caller got the block from `alloc` with this layout, and so from the same allocator.
        unsafe { chosen().dealloc(block, layout) }
    }
}

pub fn alone(body: impl FnOnce()) {
    alone_in(&[Setup::Malloc], |_| body());
}

/// Runs the calling test again for each setup, in a new process that goes on into `body`.
pub fn alone_in(setups: &[Setup], body: impl FnOnce(Setup)) {
    // All of a user's rings share one memlock limit.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // Each process runs it only once.
    let mut body = Some(body);
    for &setup in setups {
        let mut fresh = Fresh::new().case(setup).set("INITIAL", "2M");
        if setup == Setup::Heap {
            fresh = fresh.env("CACHE_TEST_ON_HEAP", "1");
        }
        fresh.run(|| {
            enter(setup);
            body.take().unwrap()(setup);
        });
    }
}

/// Turns a deadlock into a failure.
pub fn extend_deadline() {
    // SAFETY: takes no pointer.
    unsafe { libc::alarm(600) };
}

fn enter(setup: Setup) {
    let memlock = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
    extend_deadline();
    // SAFETY: plain system calls.
    unsafe {
        if setup == Setup::OrdinaryUser {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &memlock);
            assert!(libc::geteuid() != 0 || libc::setgid(NOBODY) | libc::setuid(NOBODY) == 0);
            // Changing user has taken `/proc/self` away.
            libc::prctl(libc::PR_SET_DUMPABLE, 1usize);
        }
    }
    if setup == Setup::Seccomp {
        fail_on_this_thread(libc::SYS_userfaultfd, None, libc::EPERM);
    }
}
