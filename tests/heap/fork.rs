use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, ErrorKind, attach};
use rdma_heap_test_support::*;

#[test]
fn a_thousand_forks_while_eight_threads_allocate() {
    alone().run(|| {
        let device = TestDevice::new();
        let (nic, arena) =
            (attach(device.clone()).unwrap(), Arena::builder().limit(64 * MIB).build().unwrap());
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            for mut random in (0..8).map(Random) {
                let (done, arena, nic) = (&done, &arena, &nic);
                scope.spawn(move || {
                    while !done.load(Relaxed) {
                        let blocks: Vec<_> =
                            (0..300).map(|_| Vec::<u8>::with_capacity(random.size(20))).collect();
                        let _buffers: Vec<_> =
                            (0..40).map(|_| arena.alloc(random.size(17)).unwrap()).collect();
                        nic.locate(&blocks.iter().map(Vec::capacity).collect::<Vec<_>>()).unwrap();
                        std::thread::yield_now();
                    }
                });
            }
            let child = || {
                black_box((0..23).map(|bits| Vec::<u8>::with_capacity(1 << bits)).collect::<Vec<_>>());
                black_box((arena.alloc(100).unwrap(), arena.alloc(100 * KIB).unwrap(), rdma_heap::stats()));
            };
            let failure = (0..1000).map(|_| in_fork(child)).find(|&status| status != 0);
            done.store(true, Relaxed);
            assert_eq!(failure, None);
        });
        device.check_source(&nic.locate(&vec![1u8; 100]).unwrap()).unwrap();
    });
}

#[test]
fn a_child_gets_errors_from_its_parents_attachment_and_never_calls_its_device() {
    alone().run(|| {
        let device = TestDevice::new();
        let (nic, large) = (attach(device.clone()).unwrap(), vec![1u8; 100 * MIB]);
        nic.locate(&large).unwrap();
        let child = move || {
            assert_eq!(nic.locate(&large).unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(nic.try_locate(&vec![1u8; 10]).unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(nic.reserve(MIB).unwrap_err().kind(), ErrorKind::Forked);
            drop((large, nic));
            rdma_heap::trim();
            assert_eq!(
                (device.registrations(), device.deregistrations(), rdma_heap::stats().committed.current),
                (2, 0, 64 * MIB)
            );

            let own = attach(TestDevice::new()).unwrap();
            own.locate(&vec![1u8; 100 * MIB]).unwrap();
            eventually("the child's own upkeep releases the region", || own.device().deregistrations() == 1);
        };
        assert_eq!(in_fork(child), 0);
    });
}

#[test]
fn what_the_program_hid_from_children_stays_hidden() {
    alone().run(|| {
        let (block, foreign) = (Hidden::in_block(), Hidden::in_mapping());
        let nic = attach(TestDevice::new()).unwrap();
        let cache = rdma_heap::RegistrationCache::new(&nic).unwrap();
        for memory in [block, foreign] {
            let _held = cache.register(memory.bytes()).unwrap();
            assert_eq!(memory.in_child(), Hidden::ONLY_THE_MIDDLE);
        }
    });
}

/// What a handler of another library's does. It is installed before the heap's own, and so runs while the
/// forking thread holds every lock.
static HANDLER: std::sync::Mutex<Option<(Arena, usize)>> = std::sync::Mutex::new(None);

extern "C" fn allocating_handler() {
    if let Some((arena, calls)) = &mut *HANDLER.lock().unwrap() {
        *calls += 1;
        drop(black_box(Vec::from_iter((0..27).map(|bits| Vec::<u8>::with_capacity((1 << bits) + *calls)))));
        drop(black_box(vec![vec![1u8; 3000]; 500]));
        drop((arena.alloc(100).unwrap(), arena.alloc((3 + *calls % 70) * MIB).unwrap()));
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_THE_HEAP: extern "C" fn() = {
    extern "C" fn install() {
        let handler = Some(allocating_handler as unsafe extern "C" fn());
        // SAFETY: the handler takes nothing.
        unsafe { libc::pthread_atfork(handler, handler, handler) };
    }
    install
};

#[test]
fn older_fork_handlers_may_allocate_in_all_three_phases() {
    alone().run(|| {
        let mut limits = rdma_heap::Limits::new();
        limits.pins = false;
        let (nic, is_done) = (attach(TestDevice::new().with_limits(limits)).unwrap(), AtomicBool::new(false));
        *HANDLER.lock().unwrap() = Some((Arena::builder().build().unwrap(), 0));
        // SAFETY: the call takes no pointer. It ends a test that hangs.
        unsafe { libc::alarm(60) };
        std::thread::scope(|scope| {
            for mut random in (0..3).map(Random) {
                let is_done = &is_done;
                scope.spawn(move || {
                    while !is_done.load(Relaxed) {
                        black_box(Vec::from_iter(
                            (0..300).map(|_| Vec::<u8>::with_capacity(random.size(20))),
                        ));
                    }
                });
            }
            let in_child = || assert_eq!(nic.locate(&vec![1u8; 9]).unwrap_err().kind(), ErrorKind::Forked);
            let failure = (0..100).map(|_| in_fork(in_child)).find(|&status| status != 0);
            is_done.store(true, Relaxed);
            assert_eq!(failure, None);
        });
        assert_eq!(HANDLER.lock().unwrap().as_ref().unwrap().1, 200);
    });
}

#[test]
fn a_child_gives_a_burst_back_as_its_parent_would() {
    for burst_is_in in ["arena", "heap", "parent"] {
        alone().case(burst_is_in).run(|| {
            let (arena, before) = (Arena::builder().build().unwrap(), resident());
            let burst = || Vec::from_iter((0..4000).map(|_| arena.alloc_copy(&[1; 70_000]).unwrap()));
            let inherited = (burst_is_in == "parent").then(burst);
            let child = || {
                assert_eq!(status("Threads:"), 1, "a child that is about to exec wants no thread");
                match burst_is_in {
                    "heap" => drop(black_box(vec![vec![1u8; 70_000]; 4000])),
                    _ => drop(inherited.unwrap_or_else(burst)),
                }
                let idle_budget = if burst_is_in == "heap" { 72 * MIB } else { 0 };
                eventually("the burst goes", || resident() <= before + idle_budget + 8 * MIB);
            };
            assert_eq!(in_fork(child), 0);
        });
    }
}
