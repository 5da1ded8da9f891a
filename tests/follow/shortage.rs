//! When pinning fails, what is idle goes first. And a heap that is full aborts nobody.

use rdma_heap::io_uring::Ring;
use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, Attachment, ErrorKind, RegistrationCache, attach, stats, trim};
use rdma_heap_test_support::*;

/// Real pins, under the limit that most distributions give a user.
fn as_an_ordinary_user(body: impl FnOnce(Attachment<Ring>)) {
    // io_uring counts all of a user's processes together.
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    alone().with_defaults().with_memlock(8 << 20).run(|| {
        let nic = attach(Ring::new(io_uring::IoUring::new(2).unwrap()).unwrap()).unwrap();
        body(nic.clone());
        nic.detach().unwrap();
    });
}

#[test]
fn an_ordinary_user_locates_in_a_large_heap_until_the_limit_and_is_then_told_of_the_cache() {
    as_an_ordinary_user(|nic| {
        let values = vec![vec![1u8; 4000]; 15_000];
        nic.locate(&values[10_000]).unwrap();
        let refusal = values.iter().find_map(|value| nic.locate(value).err()).unwrap();
        assert_eq!(refusal.kind(), ErrorKind::Memlock);
        assert_mentions(&refusal, &["limit is 8 MiB", "RegistrationCache", "one value at a time"]);
    });
}

#[test]
fn an_ordinary_user_sends_every_value_through_the_cache() {
    as_an_ordinary_user(|nic| {
        let (cache, mut random) = (RegistrationCache::new(&nic).unwrap(), Random(1));
        let values = Vec::from_iter((0..1000).map(|_| vec![1u8; random.size(21)]));
        let huge = vec![1u8; 50 * MIB];
        for value in values.iter().map(|value| &value[..]).chain(huge.chunks(MIB)) {
            assert_eq!(cache.register(value).unwrap().source().len(), value.len());
        }
    });
}

#[test]
fn an_ordinary_user_locates_one_buffer_after_another_and_a_slice_of_a_huge_one() {
    as_an_ordinary_user(|nic| {
        for size in [3 * MIB, 3 * MIB + 5, MIB, 4 * MIB, 2 * MIB, 4 * MIB] {
            nic.locate(&vec![1u8; size]).unwrap();
        }
        let huge = vec![0u8; 500 * MIB];
        nic.locate(&huge[123 * MIB..][..5000]).unwrap();
        assert!(resident() < 50 * MIB, "a registration that could not succeed faulted the block in");
    });
}

#[test]
fn whatever_is_idle_makes_way_for_whoever_needs_the_device() {
    for idler in ["heap", "arena", "idle thread", "cache"] {
        for wanter in ["locate", "arena", "cache", "reserve"] {
            alone().with_defaults().set("UPKEEP", "0").case((idler, wanter)).run(|| {
                let first = stats().committed.current;
                let nic = attach(TestDevice::new().with_max_bytes(first + 40 * MIB)).unwrap();
                let cache = || RegistrationCache::builder().watch(true).max_bytes(GIB).build(&nic).unwrap();
                let (idle_cache, idle_arena) = (cache(), Arena::builder().build().unwrap());
                // After the cache, whose table would otherwise be a live block among the burst's.
                let _filler = vec![0u8; first.saturating_sub(8 * MIB)];
                let foreign = [(); 2].map(|()| memmap2::MmapMut::map_anon(30 * MIB).unwrap());
                let burst = |nic: &Attachment<TestDevice>| {
                    let blocks = Vec::from_iter((0..300).map(|_| vec![0u8; 100 * KIB]));
                    blocks.iter().for_each(|block| drop(nic.locate(block).map(drop)));
                };
                let (_keep_waiting, wait) = std::sync::mpsc::channel::<()>();
                match idler {
                    "heap" => burst(&nic),
                    "arena" => drop(Vec::from_iter((0..3500).map(|_| idle_arena.alloc(8000).unwrap()))),
                    "cache" => drop(idle_cache.register(&foreign[0][..]).unwrap()),
                    _ => {
                        let (nic, (done, is_done)) = (nic.clone(), std::sync::mpsc::channel());
                        std::thread::spawn(move || (burst(&nic), done.send(()), wait.recv()));
                        is_done.recv().unwrap();
                    }
                }
                assert!(nic.device().registered_bytes() >= first + 24 * MIB);
                match wanter {
                    "locate" => nic.locate(&vec![0u8; 30 * MIB]).map(drop).unwrap(),
                    "arena" => drop(Arena::builder().build().unwrap().alloc(30 * MIB).unwrap()),
                    "cache" => drop(cache().register(&foreign[1][..]).unwrap()),
                    _ => nic.reserve(30 * MIB).unwrap(),
                }
            });
        }
    }
}

#[test]
fn nothing_of_ours_aborts_in_a_heap_that_is_full() {
    let errors = alone().set("INITIAL", "8M").set("LIMIT", "24M").run(|| {
        let (nic, small) =
            (attach(TestDevice::new()).unwrap(), Arena::builder().limit(64 * KIB).build().unwrap());
        let (cache, foreign) =
            (RegistrationCache::new(&nic).unwrap(), memmap2::MmapMut::map_anon(MIB).unwrap());
        let (held, mut all) = (small.alloc(64 * KIB).unwrap(), Vec::with_capacity(200_000));
        for size in (4..21).rev().flat_map(|bits| [7, 6, 5, 4].map(|quarters| quarters << bits >> 2)) {
            all.extend(std::iter::from_fn(|| {
                let mut block = Vec::<u8>::new();
                block.try_reserve_exact(size).ok().map(|()| block)
            }));
        }

        // No assertion here may allocate, so the outcomes are looked at afterwards.
        let far =
            all.iter_mut().position(|block| nic.try_locate_mut(block.spare_capacity_mut()).is_err()).unwrap();
        nic.device().fail_registrations(1, libc::EIO);
        let outcomes = [
            nic.locate_mut(all[far].spare_capacity_mut()).is_err(),
            nic.locate_mut(all[far].spare_capacity_mut()).is_ok(),
            cache.register(&foreign[..]).is_ok(),
            small.alloc(MIB).is_err(),
            small.alloc_timeout(100, std::time::Duration::from_millis(1)).is_err(),
            Arena::builder().build().is_ok_and(|arena| arena.alloc(100).is_err()),
            attach(Quiet).is_ok(),
            stats().in_use.current > 20 * MIB,
        ];
        drop((foreign, held));
        trim();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        drop(all);
        assert_eq!(outcomes, [true; 8]);
        eventually("what passed the limit goes back", || (trim(), stats().committed.current <= 12 * MIB).1);
    });
    assert!(errors.is_none_or(|errors| errors.contains("RDMA_HEAP_LIMIT")));

    struct Quiet;
    impl rdma_heap::Device for Quiet {
        type Key = ();
        type Registration = Box<u64>;
        fn name(&self) -> &str {
            "quiet"
        }
        unsafe fn register(
            &self,
            _: std::ptr::NonNull<[u8]>,
            _: rdma_heap::Access,
        ) -> std::io::Result<((), Box<u64>)> {
            Ok(((), Box::new(1)))
        }
        unsafe fn deregister(&self, _: Box<u64>) -> std::io::Result<()> {
            Ok(())
        }
    }
}
