//! Tests of many busy threads: their caches keep within the [budget](super::budget), they share no lock for large
//! blocks but spread over [lanes](super::lanes), and their memory comes back.
//!
//! They are here, and not in `tests/`, because they ask which pool a block is in.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::RwLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use rdma_heap_test_support::{KIB, MIB, Random, alone, eventually, in_fork, resident};

use super::Global;
use crate::pool::Thrift;
use crate::testing::TestDevice;
use crate::{Attachment, Limits, RdmaHeap};

static HEAP: RdmaHeap = RdmaHeap::new();

/// The bytes in blocks, from the call of `alloc` to the return of `dealloc`, and the most that they have been.
static LIVE: AtomicUsize = AtomicUsize::new(0);
static MOST_LIVE: AtomicUsize = AtomicUsize::new(0);

type Nic = Option<Attachment<TestDevice>>;
type Sizes = fn(&mut Random) -> usize;

const SMALL: Sizes = |random| 16 + random.below(32 * KIB - 16);
/// Each power of two up to 1 MiB is as likely as the next.
const MIXED: Sizes = |random| {
    let least = 16 << random.below(16);
    least + random.below(least)
};
const MEDIUM: Sizes = |random| 33 * KIB + random.below(990 * KIB);
const LARGE: Sizes = |random| MIB + random.below(2 * MIB);
const VERY_LARGE: Sizes = |random| MIB + random.below(7 * MIB);

/// It has its own address in its first word, and in the first of each MiB.
struct Block(usize, Layout);

impl Block {
    fn new(size: usize, nic: &Nic) -> Self {
        let layout = Layout::from_size_align(size, 8).unwrap();
        MOST_LIVE.fetch_max(LIVE.fetch_add(size, Relaxed) + size, Relaxed);
        // SAFETY: no test asks for an empty block.
        let start = unsafe { HEAP.alloc(layout) };
        assert!(!start.is_null());
        let block = Self(start.expose_provenance(), layout);
        // SAFETY: the words are aligned, and in the block.
        block.stamps().for_each(|stamp| unsafe { stamp.write(block.0) });
        if let Some(nic) = nic {
            // SAFETY: the block is ours, and nothing reads the slice.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(start.cast::<std::mem::MaybeUninit<u8>>(), size) };
            nic.device().check_sink(&nic.locate_mut(bytes).unwrap()).unwrap();
        }
        block
    }

    fn stamps(&self) -> impl Iterator<Item = *mut usize> {
        (self.0..self.0 + self.1.size() - 7).step_by(MIB).map(std::ptr::with_exposed_provenance_mut)
    }

    fn home(&self) -> usize {
        global().home_of(self.0).number.into()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` wrote the words.
        assert!(self.stamps().all(|stamp| unsafe { stamp.read() } == self.0), "two blocks overlap");
        // SAFETY: it came from this heap with this layout.
        unsafe { HEAP.dealloc(std::ptr::with_exposed_provenance_mut(self.0), self.1) };
        LIVE.fetch_sub(self.1.size(), Relaxed);
    }
}

fn global() -> &'static Global {
    crate::start::heap().unwrap()
}

/// An ordinary user's memlock limit forbids lanes, and shrinks the first region. These tests pin nothing, so they overrule it.
fn overrule_memlock() {
    crate::os::limits::IGNORES_MEMLOCK.store(true, Relaxed);
}

/// A device that faults nothing in, in a process that has this many CPUs for all that the heap knows.
fn nic_on(cpus: usize) -> Nic {
    global().lanes.cpus.store(cpus, Relaxed);
    let mut limits = Limits::new();
    limits.pins = false;
    Some(crate::attach(TestDevice::new().with_limits(limits)).unwrap())
}

/// Threads that each replace random ones of their blocks.
struct Crowd<'a> {
    threads: usize,
    blocks: usize,
    sizes: Sizes,
    nic: &'a Nic,
}

/// The blocks that each home has served since they were last asked about.
struct Served([AtomicUsize; 8]);

impl Served {
    /// The busiest home's share of the next many blocks.
    fn busiest_share(&self) -> f64 {
        self.0.iter().for_each(|count| count.store(0, Relaxed));
        let counts = || self.0.iter().map(|count| count.load(Relaxed));
        eventually("they make progress", || counts().sum::<usize>() > 50_000);
        counts().max().unwrap() as f64 / counts().sum::<usize>() as f64
    }
}

impl Crowd<'_> {
    /// Has them work for as long as `meanwhile` takes, and returns their last blocks.
    fn run(&self, meanwhile: impl FnOnce(&Served)) -> Vec<Block> {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let (is_done, served) = (&AtomicBool::new(false), &Served(<_>::default()));
        let work = |mut random: Random| {
            let mut blocks = Vec::new();
            while !is_done.load(Relaxed) {
                if blocks.len() == self.blocks {
                    blocks.swap_remove(random.below(self.blocks));
                }
                let block = Block::new((self.sizes)(&mut random), self.nic);
                served.0[block.home()].fetch_add(1, Relaxed);
                blocks.push(block);
            }
            blocks
        };
        std::thread::scope(|scope| {
            let stop = Stop(is_done);
            let threads =
                Vec::from_iter((1..=self.threads as u64).map(|seed| scope.spawn(move || work(Random(seed)))));
            meanwhile(served);
            drop(stop);
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        })
    }
}

fn spreads(served: &Served, share: f64) {
    eventually("no one lock has most of the work", || served.busiest_share() <= share);
}

fn is_within_the_promise(nic: &Nic, baseline: usize, live: usize) -> bool {
    let held =
        nic.as_ref().map_or(resident().saturating_sub(baseline), |nic| nic.device().registered_bytes());
    held <= global().first_region().unwrap().range.len() + live * 3 / 2 + 16 * MIB
}

/// Goes on with traffic that stays on the fast path, until the promise holds.
fn settles(nic: &Nic, baseline: usize, live: usize) {
    eventually("memory comes back", || {
        (0..100).for_each(|_| drop(Block::new(100, nic)));
        is_within_the_promise(nic, baseline, live)
    });
}

#[test]
fn the_caches_of_many_busy_threads_keep_within_the_promise_and_grow_again_when_they_have_gone() {
    let check = |blocks, sizes, nic: &Nic| {
        let baseline = resident();
        Crowd { threads: 64, blocks, sizes, nic }.run(|_| {
            eventually("all have begun", || global().threads.all().count() >= 64);
            eventually("their caches are thrifty", || global().budget.thrift() != Thrift::NONE);
            std::thread::sleep(Duration::from_secs(1));
            eventually("the promise holds for a whole second", || {
                (0..10).all(|_| {
                    std::thread::sleep(Duration::from_millis(100));
                    is_within_the_promise(nic, baseline, MOST_LIVE.load(Relaxed))
                })
            });
        });
        eventually("one thread has all its room", || {
            (0..1000).for_each(|_| drop(Block::new(100 * KIB, nic)));
            global().budget.thrift() == Thrift::NONE
        });
    };
    for (name, blocks, sizes) in [("small", 32, SMALL), ("mixed", 16, MIXED), ("medium", 1, MEDIUM)] {
        alone().with_defaults().with_memlock(8 * MIB).case(name).run(|| check(blocks, sizes, &None));
        alone().with_defaults().case((name, "attached")).run(|| {
            overrule_memlock();
            check(blocks, sizes, &nic_on(2));
        });
    }
}

#[test]
fn thrift_is_steady_under_steady_traffic_and_ends_when_the_crowd_falls_idle() {
    const LARGEST_CACHED: Sizes = |_| MIB;
    for (name, blocks, sizes) in [("small", 32, SMALL), ("one size", 1, LARGEST_CACHED)] {
        alone().with_defaults().case(name).run(|| {
            static PAUSE: RwLock<()> = RwLock::new(());
            overrule_memlock();
            for mut random in (1..=32).map(Random) {
                std::thread::spawn(move || {
                    loop {
                        let _working = PAUSE.read();
                        drop(Vec::from_iter((0..blocks).map(|_| Block::new(sizes(&mut random), &None))));
                    }
                });
            }
            let thrift = || global().budget.thrift();
            eventually("thrift stays the same for 4 s", || {
                let first = thrift();
                let stays = |_| {
                    std::thread::sleep(Duration::from_millis(10));
                    thrift() == first
                };
                (0..400).all(stays) && first != Thrift::NONE
            });
            let _paused = PAUSE.write();
            eventually("the one busy thread has all its room", || {
                (0..1000).for_each(|_| drop(Block::new(100 * KIB, &None)));
                thrift() == Thrift::NONE
            });
        });
    }
}

#[test]
fn a_thrifty_thread_still_keeps_the_sizes_that_it_repeats() {
    alone().with_defaults().run(|| {
        let nic = &nic_on(2);
        Crowd { threads: 64, blocks: 16, sizes: SMALL, nic }.run(|_| {
            eventually("room is short", || global().budget.thrift().extent_room() < 512 * KIB);
            let cache = super::Threads::current(global()).unwrap().cache;
            eventually("both blocks are kept", || {
                drop([512 * KIB, MIB].map(|size| Block::new(size, nic)));
                cache.bytes() >= 512 * KIB + MIB && global().budget.thrift().extent_room() < 512 * KIB
            });
        });
    });
}

#[test]
fn a_crowd_spreads_over_lanes_which_empty_when_it_has_gone() {
    for (name, blocks, sizes) in [("medium", 64, MEDIUM), ("large", 24, LARGE)] {
        for is_attached in [false, true] {
            alone().with_defaults().case((name, is_attached)).run(|| {
                overrule_memlock();
                let (nic, baseline) = (&if is_attached { nic_on(64) } else { None }, resident());
                let mut left = Crowd { threads: 16, blocks, sizes, nic }.run(|served| spreads(served, 0.4));
                Random(1).shuffle(&mut left);
                left.truncate(left.len() / 20);
                settles_once_replaced(nic, baseline, &mut left);
            });
        }
    }
}

fn settles_once_replaced(nic: &Nic, baseline: usize, survivors: &mut [Block]) {
    let replace = |block: &mut Block| *block = Block::new(block.1.size(), nic);
    survivors.iter_mut().for_each(replace);
    settles(nic, baseline, survivors.iter().map(|block| block.1.size()).sum());
    eventually("the lanes empty", || {
        survivors.iter_mut().for_each(replace);
        global().homes().all(|home| home.lane == 0 || home.pool.taken() == 0)
    });
}

#[test]
fn a_crowd_keeps_within_the_promise_while_it_works() {
    let medium = [(1, MEDIUM, 512 * KIB, 1.0), (64, MEDIUM, 512 * KIB, 0.4)];
    let large = [(24, LARGE, 2 * MIB, 0.4), (12, VERY_LARGE, 9 * MIB / 2, 0.7)];
    for (blocks, sizes, mean, share) in medium.into_iter().chain(large) {
        alone().with_defaults().case((blocks, mean)).run(|| {
            overrule_memlock();
            let nic = &nic_on(64);
            Crowd { threads: 16, blocks, sizes, nic }.run(|served| {
                spreads(served, share);
                eventually("the traffic takes no registration for a second", || {
                    let before = crate::stats().registrations_made;
                    std::thread::sleep(Duration::from_secs(1));
                    crate::stats().registrations_made == before
                });
                settles(nic, 0, 16 * blocks * mean);
            });
        });
    }
}

#[test]
fn one_busy_thread_and_heaps_that_must_stay_in_one_piece_have_no_lanes() {
    let stays_whole = |threads, nic: &Nic| {
        Crowd { threads, blocks: 64, sizes: MEDIUM, nic }.run(|_| std::thread::sleep(Duration::from_secs(1)));
        assert!(global().has_one_home());
    };
    alone().with_defaults().case("one thread").run(|| stays_whole(1, &None));
    alone().case("preallocated").run(|| stays_whole(8, &None));
    alone().with_defaults().set("LIMIT", "2G").run(|| stays_whole(8, &None));
    alone().with_defaults().with_memlock(8 * MIB).run(|| stays_whole(8, &None));
    alone().with_defaults().case("few CPUs").run(|| stays_whole(8, &nic_on(4)));
    alone().with_defaults().case("reserved").run(|| {
        overrule_memlock();
        let nic = nic_on(64);
        nic.as_ref().unwrap().reserve(MIB).unwrap();
        stays_whole(8, &nic);
    });
}

#[test]
fn with_no_upkeep_a_crowd_keeps_repeats_and_gives_them_back_when_it_idles() {
    alone().with_defaults().run(|| {
        static PAUSE: RwLock<()> = RwLock::new(());
        const WORKERS: usize = 16;
        let baseline = resident();
        for _ in 0..WORKERS {
            std::thread::spawn(|| {
                loop {
                    let _working = PAUSE.read();
                    drop(Block::new(12 * MIB, &None));
                }
            });
        }
        eventually("they are a crowd", || global().lanes.was_crowded());
        let mut paused = None;
        eventually("they stop sweeping each other, and most keep their block", || {
            let pause = PAUSE.write();
            let with_room = global().threads.all().filter(|cache| cache.loan().capacity >= 12 * MIB).count();
            let cached: usize = global().threads.all().map(super::cache::Cache::bytes).sum();
            paused = (with_room == WORKERS && cached >= 96 * MIB).then_some(pause);
            paused.is_some()
        });
        settles(&None, baseline, 0);
    });
}

#[test]
fn a_child_that_is_forked_from_a_crowd_can_allocate_and_the_counts_stay_right() {
    alone().with_defaults().run(|| {
        overrule_memlock();
        let crowd = Crowd { threads: 4, blocks: 64, sizes: MEDIUM, nic: &None };
        drop(crowd.run(|served| {
            spreads(served, 0.7);
            for _ in 0..10 {
                assert_eq!(in_fork(|| (1..200).for_each(|step| drop(Block::new(step * 40 * KIB, &None)))), 0);
            }
        }));
        crate::trim();
        let in_use = crate::stats().in_use;
        assert!(in_use.current < MIB && (128 * MIB..256 * MIB).contains(&in_use.peak), "{in_use:?}");
    });
}

#[test]
fn what_a_crowd_has_freed_does_not_count_towards_a_later_peak() {
    alone().with_defaults().run(|| {
        overrule_memlock();
        drop(Crowd { threads: 16, blocks: 64, sizes: MEDIUM, nic: &None }.run(|served| spreads(served, 0.4)));
        crate::trim();
        drop(Block::new(1024 * MIB, &None));
        let peak = crate::stats().in_use.peak;
        assert!((1024 * MIB..1060 * MIB).contains(&peak), "{} MiB", peak / MIB);
    });
}

/// Either would break the order in which `fork` takes the locks.
#[test]
fn no_lane_is_made_by_a_hook_on_mmap_or_by_a_fork_handler() {
    fn makes_a_lane() -> bool {
        global().lane_of(&global().main, 1).lane == 1
    }
    extern "C" fn before_fork() {
        assert!(crate::os::fork::is_under_way() && !makes_a_lane());
    }
    alone().with_defaults().run(|| {
        // SAFETY: the handler takes nothing. It is installed before the heap's, and so runs after it.
        unsafe { libc::pthread_atfork(Some(before_fork), None, None) };
        let reshaping = global().main.zone.reshape();
        assert!(!makes_a_lane());
        drop(reshaping);
        assert_eq!(in_fork(|| ()), 0);
        assert!(makes_a_lane());
    });
}
