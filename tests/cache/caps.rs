//! What is kept, what goes first, and what happens when the device is full.

use rdma_heap::testing::TestDevice;
use rdma_heap::{ErrorKind, Limits};

use crate::support::*;

#[test]
fn the_least_recently_used_entry_goes_first() {
    alone(|| {
        for caps in [watching().max_entries(3), watching().max_bytes(3 * page())] {
            let ((cache, _), pages) = (cache_with(caps, TestDevice::new()), Pages::new(5));
            let hit = |index| is_hit(&cache, pages.part(index..index + 1));
            assert_eq!([0, 1, 2, 2, 0, 1].map(hit), [false, false, false, true, true, true]);
            assert_eq!([3, 0, 4, 0, 3, 4, 1].map(hit), [false, true, false, true, true, true, false]);
            assert_eq!((cache.stats().evictions, cache.stats().entries), (3, 3));
        }
    });
}

#[test]
fn held_entries_survive_the_caps_and_a_flush_and_go_over_neither_afterwards() {
    alone(|| {
        let (cache, device) = cache_with(watching().max_entries(100), TestDevice::new());
        let pages = Pages::new(300);
        let held: Vec<_> = pages.chunks(page()).map(|page| cache.register(page).unwrap()).collect();
        cache.flush();
        held.iter().for_each(|held| device.check_source(&held.source()).unwrap());
        assert_eq!(cache.stats().held, 300);
        drop(held);
        assert_eq!((cache.stats().held, device.live().len()), (0, 1 + 100));
        cache.flush();
        assert_eq!((cache.stats().bytes, device.live().len()), (0, 1));
    });
}

#[test]
fn a_buffer_larger_than_the_cap_works_and_evicts_nothing() {
    alone(|| {
        let (cache, _) = cache_with(watching().max_bytes(2 * page()), TestDevice::new());
        let (small, large) = (Pages::new(1), Pages::new(3));
        assert_eq!(
            [&small, &large, &large, &small].map(|pages| is_hit(&cache, pages)),
            [false, false, false, true]
        );
    });
}

#[test]
fn a_hundred_thousand_different_buffers_level_off() {
    alone(|| {
        let ((cache, device), pages) = (cache(), Pages::new(200_000));
        let before = mappings();
        pages.chunks(2 * page()).for_each(|pair| assert!(!is_hit(&cache, &pair[..1])));
        assert_eq!(device.live().len(), 1 + cache.stats().max_entries);
        assert!(mappings() < before + 10);
    });
}

#[test]
fn the_default_caps_leave_room_under_the_limits_of_the_user_and_the_device() {
    alone_in(&[Setup::OrdinaryUser], |_| {
        let mut limits = Limits::new();
        limits.max_registrations = 2048;
        let stats = cache_with(watching(), TestDevice::new().with_limits(limits)).0.stats();
        assert!(stats.max_entries == 512 && stats.max_bytes <= 2 * MIB, "{stats:?}");
    });
}

#[test]
fn a_full_device_costs_the_oldest_idle_entries_and_no_held_one() {
    alone(|| {
        let mut limits = Limits::new();
        limits.max_registrations = 1 + 4;
        for device in
            [TestDevice::new().with_max_bytes(2 * MIB + 4 * page()), TestDevice::new().with_limits(limits)]
        {
            let (cache, device) = cache_with(watching().max_entries(99), device);
            let pages = Pages::new(9);
            let one = |index| pages.part(index..index + 1);
            let first = cache.register(one(0)).unwrap();
            assert_eq!(
                [1, 2, 3, 4, 2, 3].map(|index| is_hit(&cache, one(index))),
                [false, false, false, false, true, true]
            );
            let rest = [5, 6, 7].map(|index| cache.register(one(index)).unwrap());
            assert_eq!(cache.register(one(8)).unwrap_err().raw_os_error(), Some(libc::ENOMEM));
            rest.iter().chain([&first]).for_each(|held| device.check_source(&held.source()).unwrap());
        }
    });
}

#[test]
fn at_the_real_memlock_limit_idle_and_unmapped_entries_make_way() {
    alone_in(&[Setup::OrdinaryUser], |_| {
        let cache = watching().max_bytes(64 * MIB).build(&Pins::new().nic).unwrap();
        let count = MIB / page();
        let idle: Vec<_> = (0..12).map(|_| Pages::new(count)).collect();
        idle.iter().for_each(|pages| drop(cache.register(pages).unwrap()));
        assert_ne!(cache.stats().evictions, 0);
        // Two of these do not fit, so each must wait until the reaper has unpinned the last.
        (0..50).for_each(|_| drop(cache.register(&Pages::new(7 * count / 2)).unwrap()));
        assert_eq!(cache.register(&Pages::new(9 * count)).unwrap_err().kind(), ErrorKind::Memlock);
    });
}
