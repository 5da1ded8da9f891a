//! Counts how often each of the heap's locks is taken under a load of messages, which shows on few cores what would
//! queue on many. It needs the heap built with `--cfg count_locks`.
//!
//!     locks heap|arena LOAD...
//!
//! It prints the acquisitions for one message: of the busiest lock, and of all.

use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use workloads::messages::{Load, rate};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

struct Tally {
    lock: AtomicUsize,
    count: AtomicUsize,
}

/// A hash table by the lock's address. It is filled from inside the allocator, so it cannot allocate or lock.
static TALLIES: [Tally; SLOTS] =
    [const { Tally { lock: AtomicUsize::new(0), count: AtomicUsize::new(0) } }; SLOTS];
const SLOTS: usize = 65_521;

static IS_COUNTING: AtomicBool = AtomicBool::new(true);

// SAFETY: only the heap's `count` declares this name, with this signature.
#[unsafe(no_mangle)]
fn rdma_heap_count_lock(address: usize) {
    if IS_COUNTING.load(Relaxed) {
        let is_its_own = |tally: &&Tally| match tally.lock.compare_exchange(0, address, Relaxed, Relaxed) {
            Ok(_) => true,
            Err(owner) => owner == address,
        };
        match (0..SLOTS).map(|probe| &TALLIES[(address + probe) % SLOTS]).find(is_its_own) {
            Some(tally) => _ = tally.count.fetch_add(1, Relaxed),
            None => std::process::abort(),
        }
    }
}

/// Stops counting, and takes each lock's count.
fn take_counts() -> Vec<usize> {
    IS_COUNTING.store(false, Relaxed);
    TALLIES.iter().map(|tally| tally.count.swap(0, Relaxed)).collect()
}

fn count<B: Send>(load: &Load, make: impl Fn(usize) -> B + Sync) {
    assert!(take_counts().iter().any(|&count| count > 0), "the heap was built without --cfg count_locks");
    let barrier = Barrier::new(load.producers());
    let set_counting = |is_counting| {
        barrier.wait();
        IS_COUNTING.store(is_counting, Relaxed);
        barrier.wait();
    };
    let messages = load.run(make, |step| {
        rate(step, 4096, Duration::ZERO);
        set_counting(true);
        let messages: usize = (0..512).map(|_| step()).sum();
        set_counting(false);
        messages
    });
    let (counts, messages) = (take_counts(), messages.iter().sum::<usize>() as f64);
    let (busiest, all) = (*counts.iter().max().unwrap(), counts.iter().sum::<usize>());
    println!("{} {}", busiest as f64 / messages, all as f64 / messages);
}

fn main() {
    workloads::with_arguments(|words| match words {
        ["heap", load @ ..] => count(&Load::parse(load), ours::heap_messages()),
        ["arena", load @ ..] => count(&Load::parse(load), ours::arena_messages()),
        _ => panic!("{words:?} starts with neither heap nor arena"),
    });
}
