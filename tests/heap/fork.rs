use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, ErrorKind, attach};

use crate::support::*;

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
                (device.registrations(), device.deregistrations(), rdma_heap::stats().regions),
                (2, 0, 1)
            );

            let own = attach(TestDevice::new()).unwrap();
            own.locate(&vec![1u8; 100 * MIB]).unwrap();
            eventually("the child's own upkeep releases the region", || own.device().deregistrations() == 1);
        };
        assert_eq!(in_fork(child), 0);
    });
}

#[test]
fn pages_that_another_library_hid_from_children_are_there_in_the_child() {
    alone().run(|| {
        let data = vec![5u8; 4 * MIB];
        let page = data.as_ptr().map_addr(|address| address.next_multiple_of(64 * KIB));
        // SAFETY: changes no byte. This is what libibverbs does after `ibv_fork_init`.
        assert_eq!(unsafe { libc::madvise(page.cast_mut().cast(), MIB, libc::MADV_DONTFORK) }, 0);
        assert_eq!(in_fork(|| assert!(data.iter().all(|&byte| byte == 5))), 0);
    });
}
