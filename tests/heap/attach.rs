use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Attachment, ErrorKind, Limits, RemoteKey, attach, attach_exposed, stats, trim};
use rdma_heap_test_support::*;

fn attached() -> (TestDevice, Attachment<TestDevice>) {
    let device = TestDevice::new();
    (device.clone(), attach(device).unwrap())
}

#[test]
fn a_preallocated_heap_is_registered_once() {
    alone().set("INITIAL", "128M").set("LIMIT", "128M").run(|| {
        let ((device, nic), mut random) = (attached(), Random(1));
        for _ in 0..2000 {
            let mut message = vec![0u32; random.size(20)];
            device.check_source(&nic.locate(&message).unwrap()).unwrap();
            device.check_sink(&nic.try_locate_mut(&mut message).unwrap()).unwrap();
        }
        assert_eq!((device.registrations(), device.live()[0].access), (1, Access::LOCAL_WRITE));
    });
}

#[test]
fn growing_to_a_gigabyte_takes_few_registrations() {
    for (initial, size) in [("64M", 20 * KIB), ("2M", 20 * KIB), ("2M", 3 * MIB)] {
        alone().set("INITIAL", initial).case(size).run(|| {
            let mut limits = Limits::new();
            limits.pins = false;
            let nic = attach(TestDevice::new().with_limits(limits)).unwrap();
            let mut blocks: Vec<Vec<u8>> = Vec::with_capacity(GIB / size);
            for _ in 0..GIB / size {
                blocks.push(Vec::with_capacity(size));
                nic.device()
                    .check_sink(&nic.locate_mut(blocks.last_mut().unwrap().spare_capacity_mut()).unwrap())
                    .unwrap();
            }
            assert!(nic.device().registrations() <= 40, "{}", nic.device().registrations());
        });
    }
}

#[test]
fn every_look_up_has_the_right_key_or_a_defined_answer() {
    static STATIC: [u8; 8] = [1; 8];
    alone().run(|| {
        let ((device, nic), data) = (attached(), vec![1u64; 1000]);
        let middle = nic.locate(&data[500..501]).unwrap();
        assert_eq!((middle.as_ptr(), middle.len()), (data[500..].as_ptr().cast(), 8));
        device.check_source(&middle).unwrap();
        for foreign in [&std::hint::black_box([0u8; 8]), &STATIC] {
            let error = nic.locate(foreign).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NotInHeap);
            assert_mentions(&error, &["8 bytes", "RegistrationCache"]);
        }
        assert!(
            nic.locate(&Vec::<u8>::new()).unwrap().is_empty() && nic.locate(&[(); 9]).unwrap().is_empty()
        );

        // Two adjacent regions, so that a range over the end of the first is mapped all the way.
        let next = vec![1u8; 64 * MIB];
        let first = device.live()[0];
        assert_eq!(nic.locate(&next).unwrap().addr(), first.address + first.len as u64);
        // SAFETY: the bytes are mapped, and are not read.
        let straddling = unsafe {
            std::slice::from_raw_parts(next.as_ptr().wrapping_sub(8).cast::<std::mem::MaybeUninit<u8>>(), 9)
        };
        assert_mentions(&nic.locate(straddling).unwrap_err(), &["past the end"]);
        assert_eq!(nic.locate(&straddling[..8]).unwrap().key(), first.keys);
    });
}

#[test]
fn locate_in_a_registered_region_makes_no_system_call() {
    let prepare = || {
        let (nic, large) = (attached().1, vec![1u8; 70 * MIB]);
        nic.locate(&large).unwrap();
        (nic, large)
    };
    alone().run(|| {
        assert_no_system_call(prepare, |(nic, large)| {
            assert_eq!(nic.locate(&large[9..]).unwrap().len(), 70 * MIB - 9)
        })
    });
}

#[test]
fn try_locate_never_registers_and_reserve_does_ahead_of_time() {
    alone().run(|| {
        let ((device, nic), large) = (attached(), vec![0u8; 100 * MIB]);
        assert_eq!(nic.try_locate(&large).unwrap_err().kind(), ErrorKind::NotRegistered);
        assert_eq!(device.registrations(), 1);
        nic.reserve(150 * MIB).unwrap();
        // Upkeep has had time to release it when it has released this.
        nic.locate(&vec![0u8; 160 * MIB]).unwrap();
        eventually("an empty region goes", || device.deregistrations() == 1);
        let (made, later) = (device.registrations(), vec![0u8; 150 * MIB]);
        assert!(
            nic.try_locate(&large).is_ok()
                && nic.try_locate(&later).is_ok()
                && device.registrations() == made
        );
        assert!(nic.reserve(usize::MAX).is_err() && nic.reserve(1 << 50).is_err());
    });
}

#[test]
fn an_empty_registered_region_goes_back_and_its_key_with_it() {
    for upkeep in ["0", "1"] {
        alone().set("UPKEEP", upkeep).run(|| {
            let (device, nic) = attached();
            let before = resident();
            nic.locate(&vec![1u8; 200 * MIB]).unwrap();
            if upkeep == "0" {
                assert!(resident() >= before + 200 * MIB, "pinned pages were dropped");
                trim();
            }
            eventually("the region goes", || resident() <= before + 4 * MIB);
            assert_eq!((device.deregistrations(), stats().committed.current), (1, 64 * MIB));
            let again = vec![1u8; 200 * MIB];
            device.check_source(&nic.locate(&again).unwrap()).unwrap();
            assert_eq!(device.registrations(), 3);
        });
    }
}

#[test]
fn pages_under_a_registration_stay_until_it_ends() {
    alone().run(|| {
        let before = resident();
        let (_, nic) = attached();
        drop(std::hint::black_box(vec![1u8; 50 * MIB]));
        trim();
        assert!(resident() >= 50 * MIB, "pinned pages were dropped");
        nic.detach().unwrap();
        eventually("the pages that it had pinned go", || resident() <= before + 6 * MIB);
    });
}

#[test]
fn a_few_survivors_of_a_burst_do_not_get_its_whole_region_pinned() {
    alone().run(|| {
        let mut blocks: Vec<_> = (0..900).map(|_| Vec::<u8>::with_capacity(MIB + 1)).collect();
        let mut survivors = [blocks.swap_remove(899), blocks.swap_remove(400)];
        drop(blocks);
        let (device, nic) = attached();
        for survivor in &mut survivors {
            device.check_sink(&nic.locate_mut(survivor.spare_capacity_mut()).unwrap()).unwrap();
        }
        assert!(device.registered_bytes() < 200 * MIB, "{}", stats());
        drop(survivors);
        trim();
        assert_eq!(stats().committed.current, 64 * MIB);
    });
}

#[test]
fn devices_attach_and_detach_while_threads_allocate_and_locate() {
    alone().set("INITIAL", "4M").run(|| {
        let ((device, nic), done) = (attached(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for mut random in (0..4).map(Random) {
                let (device, nic, done) = (&device, &nic, &done);
                scope.spawn(move || {
                    while !done.load(Relaxed) {
                        let blocks: Vec<_> = (0..8).map(|_| vec![0u8; random.size(22)]).collect();
                        blocks
                            .iter()
                            .for_each(|block| device.check_source(&nic.locate(block).unwrap()).unwrap());
                    }
                });
            }
            let passing = scope.spawn(|| {
                for _ in 0..100 {
                    let ((device, nic), block) = (attached(), vec![1u8; 3 * MIB]);
                    device.check_source(&nic.locate(&block).unwrap()).unwrap();
                    nic.reserve(MIB).unwrap();
                    drop(nic);
                    assert!(device.live().is_empty());
                    trim();
                }
            });
            let outcome = passing.join();
            done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}

#[test]
fn only_the_last_handle_deregisters() {
    alone().run(|| {
        let (device, nic) = attached();
        let clone = nic.clone();
        assert_error(nic.detach(), ErrorKind::InvalidInput, &["other handles: 1"]);
        device.check_source(&clone.locate(&vec![1u8; 9]).unwrap()).unwrap();
        drop(clone);
        assert!(device.live().is_empty() && stats().devices.is_empty());
    });
}

#[test]
fn a_block_larger_than_the_device_takes_is_an_error_with_both_numbers() {
    alone().run(|| {
        let mut limits = Limits::new();
        limits.max_len = 32 * MIB;
        let nic = attach(TestDevice::named("small0").with_limits(limits)).unwrap();
        assert_eq!((nic.device().registrations(), nic.device().registered_bytes()), (2, 64 * MIB));
        let error = nic.locate(&vec![0u8; 64 * MIB - 8 * KIB]).unwrap_err();
        assert_mentions(&error, &["small0", "67108864", "33554432", "a slice at a time"]);
        assert_eq!(nic.device().registrations(), 2);
    });
}

#[test]
fn remote_rights_over_the_heap_are_given_only_when_asked_for() {
    alone().run(|| {
        // SAFETY: the test device has no peers.
        let (closed, open) =
            (attached().1, unsafe { attach_exposed(TestDevice::new(), Access::REMOTE_READ) }.unwrap());
        let data = vec![1u8; 100];
        let peer = |nic: &Attachment<TestDevice>, access| {
            let source = nic.locate(&data).unwrap();
            nic.device().check_remote(&source.key().describe(source.addr(), 100), access)
        };
        assert!(peer(&closed, Access::REMOTE_READ).is_err());
        assert!(peer(&open, Access::REMOTE_READ).is_ok() && peer(&open, Access::REMOTE_WRITE).is_err());
    });
}

#[test]
fn freeing_memory_after_a_refused_registration_lets_the_next_succeed() {
    alone().set("INITIAL", "4M").run(|| {
        let nic = attach(TestDevice::new().with_max_bytes(40 * MIB)).unwrap();
        let mut blocks = vec![vec![0u8; 3 * MIB]; 50];
        let refused = blocks.iter().position(|block| nic.locate(block).is_err()).unwrap();
        assert!((10..=13).contains(&refused), "{refused}");
        blocks.drain(..refused);
        nic.device().check_source(&nic.locate(&blocks[0]).unwrap()).unwrap();
    });
}

#[test]
fn pages_freed_under_a_passing_pin_go_back_when_it_ends() {
    alone().run(|| {
        let cache = rdma_heap::RegistrationCache::new(&attach(TestDevice::new()).unwrap()).unwrap();
        let (before, block) = (resident(), vec![1u8; 100 * MIB]);
        // SAFETY: not quite, since the block goes first. The test device never touches it.
        let guard = unsafe { cache.register_raw(block.as_ptr(), block.len(), Access::REMOTE_READ) }.unwrap();
        drop(block);
        trim();
        assert!(resident() > before + 80 * MIB, "pinned pages were dropped");
        // Long enough for upkeep to find nothing that it may do, and go to sleep.
        std::thread::sleep(std::time::Duration::from_secs(1));
        drop(guard);
        eventually("the pages go", || resident() <= before + 16 * MIB);
    });
}

#[test]
fn a_large_heap_is_faulted_in_by_several_threads() {
    let faults = |whose| {
        // SAFETY: the struct is plain integers.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: it writes only the struct.
        assert_eq!(unsafe { libc::getrusage(whose, &mut usage) }, 0);
        usage.ru_minflt as usize
    };
    alone().set("INITIAL", "512M").set("PAGES", "base").run(|| {
        let before = (faults(libc::RUSAGE_THREAD), faults(libc::RUSAGE_SELF));
        let _nic = attached();
        let (here, all) = (faults(libc::RUSAGE_THREAD) - before.0, faults(libc::RUSAGE_SELF) - before.1);
        assert!(resident() >= 512 * MIB);
        let several_cores = std::thread::available_parallelism().unwrap().get() > 1;
        assert_eq!(here < all * 3 / 4, several_cores, "this thread took {here} of {all} faults");
    });
}
