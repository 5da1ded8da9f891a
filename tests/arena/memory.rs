use std::sync::Barrier;
use std::time::Duration;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, Buffer, attach, stats, trim};
use rdma_heap_test_support::*;

fn burst(arena: &Arena, count: usize, size: usize) -> Vec<Buffer> {
    (0..count).map(|_| arena.alloc_zeroed(size).unwrap()).collect()
}

#[test]
fn a_burst_freed_in_any_order_by_threads_that_then_idle_goes_back() {
    for attached in [false, true] {
        alone().case(attached).run(|| {
            let _nic = attached.then(|| attach(TestDevice::new()).unwrap());
            let (arena, barrier, before) = (Arena::builder().build().unwrap(), Barrier::new(5), resident());
            let mut buffers = burst(&arena, 57_500, 8000);
            assert!(arena.stats().held.peak as f64 <= 1.10 * 57_500.0 * 8000.0, "{:?}", arena.stats());
            Random(1).shuffle(&mut buffers);
            let barrier = &*Box::leak(Box::new(barrier));
            for _ in 0..4 {
                let share = buffers.split_off(buffers.len() - 57_500 / 4);
                std::thread::spawn(move || {
                    drop(share);
                    barrier.wait();
                    barrier.wait();
                });
            }
            drop(buffers);
            barrier.wait();
            eventually("the burst goes back", || {
                resident() <= before + 8 * MIB && arena.stats().held.current == 0
            });
        });
    }
}

#[test]
fn a_burst_that_repeats_is_not_registered_again() {
    alone().set("INITIAL", "2M").run(|| {
        let (nic, arena) = (attach(TestDevice::new()).unwrap(), Arena::builder().build().unwrap());
        let burst = || Vec::from_iter((0..5000).map(|_| arena.alloc(8000).unwrap()));
        drop(burst());
        let made = nic.device().registrations();
        for _ in 0..30 {
            std::thread::sleep(Duration::from_millis(100));
            burst()
                .iter_mut()
                .for_each(|buffer| assert!(nic.try_locate_mut(buffer.spare_capacity_mut()).is_ok()));
        }
        assert_eq!(nic.device().registrations(), made);
    });
}

#[test]
fn local_arenas_share_the_first_regions_registration() {
    alone().set("LIMIT", "64M").run(|| {
        let nic = attach(TestDevice::new()).unwrap();
        let arenas = [Arena::builder().reserve(8 * MIB).build().unwrap(), Arena::builder().build().unwrap()];
        for buffer in arenas.iter().flat_map(|arena| burst(arena, 2000, 8000)).collect::<Vec<_>>() {
            nic.device().check_source(&nic.try_locate(&buffer).unwrap()).unwrap();
        }
        assert_eq!(nic.device().registrations(), 1);
    });
}

#[test]
fn a_reserve_is_registered_up_front_on_present_and_future_devices_and_stays() {
    alone().run(|| {
        let early = attach(TestDevice::new()).unwrap();
        let arena = Arena::builder().reserve(100 * MIB).build().unwrap();
        let late = attach(TestDevice::new()).unwrap();
        drop(arena.alloc(150 * MIB).unwrap());
        trim();
        assert_eq!(arena.stats().held.current, 100 * MIB);
        assert_eq!([&early, &late].map(|nic| nic.device().registered_bytes()), [164 * MIB; 2]);
        drop(arena);
        assert_eq!([&early, &late].map(|nic| nic.device().registered_bytes()), [64 * MIB; 2]);
    });
}

#[test]
fn an_arenas_memory_goes_with_its_last_buffer() {
    alone().set("INITIAL", "2M").set("UPKEEP", "0").run(|| {
        for round in 0..200 {
            let arena = Arena::builder().reserve(round % 3 * MIB).build().unwrap();
            let buffers =
                [16, 8000, 100 * KIB, 3 * MIB].map(|size| arena.alloc_copy(&vec![3; size]).unwrap());
            std::thread::scope(|scope| {
                scope.spawn(|| drop(arena));
                buffers
                    .into_iter()
                    .for_each(|buffer| _ = scope.spawn(move || assert_eq!(buffer.last(), Some(&3))));
            });
            assert!(stats().arenas.is_empty());
            assert_eq!(stats().committed.current, 2 * MIB);
        }
    });
}

#[test]
fn a_device_near_its_limit_gets_a_smaller_region_and_then_an_error() {
    alone().set("INITIAL", "2M").run(|| {
        let nic = attach(TestDevice::new().with_max_bytes(200 * MIB)).unwrap();
        let arena = Arena::builder().build().unwrap();
        let buffers = crate::fill(&arena, MIB);
        assert_eq!((buffers.len(), arena.stats().held.current), (200, 200 * MIB));
        assert_eq!(arena.alloc(MIB).unwrap_err().raw_os_error(), Some(libc::ENOMEM));
        assert_eq!(nic.device().registered_bytes(), 200 * MIB);
    });
}

#[test]
fn scraps_of_a_fragmented_first_region_are_not_borrowed_one_by_one() {
    use std::alloc::Layout;

    use rdma_heap::raw;
    alone().run(|| {
        let blocks = [(); 2000].map(|()| raw::alloc(Layout::new::<[u8; 40 * KIB]>(), false).unwrap());
        // SAFETY: the blocks are ours.
        blocks.iter().step_by(2).for_each(|block| unsafe { raw::free(block.as_ptr()) }.unwrap());
        let arena = Arena::builder().build().unwrap();
        let _buffers = burst(&arena, 10_000, 64);
        assert!(arena.stats().held.current <= 2 * MIB, "{:?}", arena.stats());
    });
}

#[test]
fn growth_for_a_task_that_was_cancelled_goes_back() {
    alone().set("INITIAL", "2M").run(|| {
        let arena = Arena::builder().build().unwrap();
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        _ = std::pin::pin!(arena.alloc_async(32 * MIB)).poll(&mut context);
        eventually("it grows, and shrinks", || {
            stats().committed.peak > 32 * MIB && stats().committed.current == 2 * MIB
        });
    });
}
