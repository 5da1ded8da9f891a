//! Transfers of every kind of memory stay in flight while the heap changes around them.
//!
//! Every byte is checked on arrival, and what the kernel holds for the process must level off.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::{Access, Arena, RawGuard, RegistrationCache};
use rdma_heap_guest_tests::*;
use rdma_heap_test_support::*;

const IN_FLIGHT: usize = 12;
const MESSAGES_IN_A_PHASE: u64 = 300;

/// Memory of any kind, with its key. The guard comes first, so that it is dropped first.
struct Held<'a> {
    guard: RawGuard<'a>,
    bytes: Box<dyn DerefMut<Target = [u8]>>,
}

struct World {
    rig: Rig,
    cache: RegistrationCache,
    arena: Mutex<Arena>,
}

impl World {
    fn memory(&self, kind: u64, len: usize) -> Held<'_> {
        let mut bytes: Box<dyn DerefMut<Target = [u8]>> = match kind % 4 {
            0 => Box::new(vec![0; len]),
            // Spare capacity makes regions come and go, with few bytes to carry.
            1 => {
                let mut roomy = Vec::with_capacity(len + 3 * MIB);
                roomy.resize(len, 0);
                Box::new(roomy)
            }
            2 => Box::new(self.arena.lock().unwrap().alloc_zeroed(len).unwrap()),
            _ => Box::new(memmap2::MmapMut::map_anon(len).unwrap()),
        };
        // SAFETY: the bytes do not move, and outlive the guard.
        let guard = unsafe { self.cache.register_raw(bytes.as_mut_ptr(), len, Access::LOCAL_WRITE) };
        Held { guard: guard.unwrap(), bytes }
    }

    fn stream(&self, seeds: std::ops::Range<u64>) {
        let (wire, mut posted) = (&self.rig.wire, VecDeque::new());
        let complete = |(seed, _source, sink): (u64, Held<'_>, Held<'_>)| {
            assert_eq!([wire.near.wait().unwrap().wr_id(), wire.far.wait().unwrap().wr_id()], [seed; 2]);
            assert!(is_pattern(seed, sink.bytes.deref()), "message {seed} arrived damaged");
        };
        for seed in seeds {
            let len = 1 + (seed as usize).wrapping_mul(2_654_435_761) % (64 << (seed % 11));
            let (mut source, mut sink) = (self.memory(seed, len), self.memory(seed / 4, len));
            source.bytes.copy_from_slice(&pattern(seed, len));
            // SAFETY: both are bytes, and `posted` keeps them untouched until the transfer is over.
            unsafe {
                wire.far.receive(sink.guard.sink(), seed).unwrap();
                wire.near.send(source.guard.source(), seed).unwrap();
            }
            posted.push_back((seed, source, sink));
            posted.drain(..posted.len().saturating_sub(IN_FLIGHT)).for_each(complete);
        }
        posted.into_iter().for_each(complete);
    }

    /// Gives the pinned bytes, live registrations, mappings and descriptors that are left afterwards.
    fn phase(&self, number: u64) -> [usize; 4] {
        let done = AtomicBool::new(false);
        let (cache, arena) = (&self.cache, &self.arena);
        let upheaval = |turn: u64| match turn % 6 {
            0 => *arena.lock().unwrap() = Arena::builder().build().unwrap(),
            1 => cache.flush(),
            2 => in_child(|| assert!(is_pattern(turn, &pattern(turn, 100_000)))),
            3 => Rig::new("rxe1").carry(turn, 5000),
            _ => rdma_heap::trim(),
        };
        let turns = std::thread::scope(|scope| {
            let turns = scope.spawn(|| {
                let mut turns = 0;
                while turns < 6 || !done.load(Relaxed) {
                    upheaval(turns);
                    std::thread::sleep(Duration::from_millis(30));
                    turns += 1;
                }
                turns
            });
            let first = number * MESSAGES_IN_A_PHASE;
            let stream = || while_threads_allocate(2, || self.stream(first..first + MESSAGES_IN_A_PHASE));
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(stream));
            done.store(true, Relaxed);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            turns.join().unwrap()
        });
        upheaval(0);
        cache.flush();
        rdma_heap::trim();
        let left = [
            kernel::pinned(),
            (kernel::registrations() - kernel::deregistrations()) as usize,
            std::fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            std::fs::read_dir("/proc/self/fd").unwrap().count(),
        ];
        println!("{turns} upheavals left [pinned, registrations, mappings, descriptors] {left:?}");
        left
    }
}

#[test]
fn transfers_in_flight_survive_trims_forks_and_other_devices() {
    fresh().set("INITIAL", "8M").run(|| {
        let rig = Rig::new("rxe0");
        let cache = RegistrationCache::new(&rig.nic).unwrap();
        let world = World { rig, cache, arena: Mutex::new(Arena::builder().build().unwrap()) };
        let [first, _, last] = [0, 1, 2].map(|number| world.phase(number));
        // A long-lived allocation of the test's own may keep a region.
        let slack = [8 * MIB, 1, 20, 0];
        assert!((0..4).all(|figure| last[figure] <= first[figure] + slack[figure]));
    });
}
