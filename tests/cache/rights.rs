//! What a key covers and allows, and for how long.

use std::mem;

use rdma_heap::testing::{Fault, TestDevice};
use rdma_heap::{Access, ErrorKind, Limits, RawGuard, RegistrationCache};

use crate::support::*;

fn expose<'a>(cache: &'a RegistrationCache<TestDevice>, data: &'a [u8]) -> RawGuard<'a, TestDevice> {
    // SAFETY: the guard borrows the bytes, no test forgets it, and there is no peer.
    unsafe { cache.register_raw(data.as_ptr(), data.len(), Access::REMOTE_READ) }.unwrap()
}

#[test]
fn any_part_of_an_entry_is_a_hit_and_nothing_beyond_it() {
    alone(|| {
        let ((cache, _), pages) = (cache(), Pages::new(40));
        assert!(!is_hit(&cache, &pages[page() + 100..34 * page() - 100]));
        (1..34).for_each(|index| assert!(is_hit(&cache, pages.part(index..index + 1))));
        assert!(is_hit(&cache, pages.part(1..34)));
        assert!(!is_hit(&cache, &pages[page() - 1..page() + 1]));
        assert!(!is_hit(&cache, &pages[34 * page() - 1..34 * page() + 1]));
        // An entry that covers others takes their place.
        assert!(!is_hit(&cache, &pages));
        let stats = cache.stats();
        assert_eq!((stats.hits, stats.misses, stats.entries, stats.bytes), (34, 4, 1, pages.len()));
    });
}

#[test]
fn an_entry_for_reading_never_serves_a_write() {
    alone(|| {
        let ((cache, device), mut pages) = (cache(), Pages::new(1));
        assert!(!is_hit(&cache, &pages));
        assert_eq!(device.live()[1].access, Access::LOCAL_READ);
        device.check_sink(&cache.register_mut(&mut pages).unwrap().sink()).unwrap();
        assert!(is_hit(&cache, &pages));
        assert_eq!((cache.stats().misses, cache.stats().entries), (2, 1));
    });
}

#[test]
fn local_access_to_the_heap_costs_no_registration_and_no_watch() {
    alone_in(&[Setup::Heap], |_| {
        let ((cache, device), mut data) = (cache(), vec![7u8; 5000]);
        device.check_sink(&cache.register_mut(&mut data).unwrap().sink()).unwrap();
        assert!(is_hit(&cache, &cache.adopt(data).unwrap()));
        // A new region is registered whole, once.
        let large = vec![7u8; 8 * MIB];
        assert!(!is_hit(&cache, &large[..1]) && is_hit(&cache, &large));
        assert_eq!((cache.stats().misses, cache.stats().entries), (0, 0));
        assert!(!is_watched(large.as_ptr()));
    });
}

#[test]
fn in_a_region_that_cannot_be_pinned_only_the_callers_bytes_are() {
    alone_in(&[Setup::Heap], |_| {
        let (cache, device) = cache_with(watching(), TestDevice::new().with_max_bytes(3 * MIB));
        let large = vec![7u8; 8 * MIB];
        let held = cache.register(&large[10..5000]).unwrap();
        device.check_source(&held.source()).unwrap();
        assert_eq!(device.live()[1].len, 4990);
        drop(held);
        assert!(device.live().len() == 1 && !is_watched(large.as_ptr()));
    });
}

#[test]
fn remote_rights_are_exact_and_end_with_the_guard() {
    alone_in(&[Setup::Malloc, Setup::Heap], |_| {
        let ((cache, device), mut data) = (cache(), vec![0u8; 9000]);
        drop(cache.register_mut(&mut data).unwrap());
        let readable = expose(&cache, &data[100..200]);
        let target = readable.descriptor().unwrap();
        device.check_remote(&target, Access::REMOTE_READ).unwrap();
        assert!(matches!(device.check_remote(&target, Access::REMOTE_WRITE), Err(Fault::AccessDenied(_))));
        let granted = *device.live().last().unwrap();
        assert_eq!((granted.address, granted.len), (target.address, 100));
        // No other caller is handed that rkey.
        assert_ne!(cache.register(&data[100..200]).unwrap().source().key(), granted.keys);
        assert_ne!(expose(&cache, &data[100..200]).source().key(), granted.keys);
        drop(readable);
        assert_eq!(device.check_remote(&target, Access::REMOTE_READ), Err(Fault::UnknownKey));

        // SAFETY: there is no peer.
        let writable =
            unsafe { cache.register_raw(data.as_mut_ptr(), data.len(), Access::REMOTE_WRITE) }.unwrap();
        let target = writable.descriptor().unwrap();
        device.check_remote(&target, Access::REMOTE_WRITE).unwrap();
        writable.release().unwrap();
        assert_eq!(device.check_remote(&target, Access::REMOTE_WRITE), Err(Fault::UnknownKey));
    });
}

#[test]
fn kept_remote_rights_serve_only_the_same_request_and_never_the_heap() {
    alone_in(&[Setup::Heap], |_| {
        // SAFETY: there is no peer.
        let (cache, device) = cache_with(unsafe { watching().keep_remote() }, TestDevice::new());
        let (mut pages, ours) = (Pages::new(1), vec![0u8; 100]);
        let key = |data: &[u8]| expose(&cache, data).source().key();
        let kept = key(&pages[8..72]);
        assert_eq!(key(&pages[8..72]), kept);
        assert_ne!(key(&pages[8..71]), kept);
        assert_ne!(cache.register(&pages[8..72]).unwrap().source().key(), kept);
        assert_ne!(key(&ours), key(&ours));
        pages.unmap_and_map(0..1);
        eventually("the rights ended with the pages", || device.live().len() == 1);
    });
}

#[test]
fn a_refusal_to_end_remote_rights_reaches_the_caller() {
    alone(|| {
        let ((cache, device), data) = (cache(), [0u8; 8]);
        let exposed = expose(&cache, &data);
        device.fail_deregistrations(1, libc::EBUSY);
        assert_eq!(exposed.release().unwrap_err().raw_os_error(), Some(libc::EBUSY));
    });
}

#[test]
fn receiving_into_a_constant_is_a_clear_error() {
    static CONSTANT: [u8; 64] = [1; 64];
    alone(|| {
        let cache = watching().build(&Pins::new().nic).unwrap();
        // SAFETY: it is mapped for ever.
        let error = unsafe { cache.register_raw(CONSTANT.as_ptr(), 64, Access::LOCAL_WRITE) }.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("read-only"),
            "{error}"
        );
    });
}

#[test]
fn impossible_ranges_are_refused_and_empty_ones_cost_nothing() {
    alone(|| {
        let (cache, device) = cache();
        // SAFETY: nothing is registered.
        let raw = |address, len| unsafe {
            cache.register_raw(std::ptr::without_provenance(address), len, Access::LOCAL_READ)
        };
        for (address, len) in [(0, 1), (4096, usize::MAX), (usize::MAX, 1)] {
            assert_eq!(raw(address, len).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let heap = rdma_heap::base().addr();
        for (address, len) in [(heap, 1), (heap - 1, 2)] {
            assert_eq!(raw(address, len).unwrap_err().kind(), ErrorKind::NotInHeap);
        }
        assert!(
            raw(0, 0).unwrap().source().is_empty() && cache.register(&[(); 9]).unwrap().source().is_empty()
        );
        assert!(cache.adopt(Vec::<u8>::new()).unwrap().is_empty());
        assert_eq!(device.registrations(), 1);
    });
}

#[test]
fn rounding_to_pages_never_passes_the_devices_limit() {
    alone(|| {
        let mut limits = Limits::new();
        limits.max_len = 2 * MIB;
        let (cache, _) = cache_with(watching(), TestDevice::new().with_limits(limits));
        let data = vec![0u8; 2 * MIB + 1];
        assert!(!is_hit(&cache, &data[1..]) && is_hit(&cache, &data[1..]));
        assert_eq!(cache.register(&data).unwrap_err().kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn an_owned_guard_outlives_its_cache_and_moves_between_threads() {
    alone(|| {
        let ((cache, device), pages) = (cache(), Pages::new(1));
        // SAFETY: the pages outlive the guard.
        let guard = unsafe { cache.register_raw(pages.as_ptr(), 8, Access::LOCAL_WRITE) }.unwrap();
        let mut guard: RawGuard<'static, _> = guard.into_owned();
        drop(cache);
        device.check_sink(&guard.sink()).unwrap();
        std::thread::spawn(|| drop(guard)).join().unwrap();
        assert_eq!(device.live(), []);
    });
}

#[test]
fn a_guard_with_local_rights_has_no_descriptor() {
    alone_in(&[Setup::Malloc, Setup::Heap], |_| {
        let ((cache, _), data) = (cache(), vec![0u8; 100]);
        let _beside = expose(&cache, &data);
        for access in [Access::LOCAL_READ, Access::LOCAL_WRITE] {
            // SAFETY: the bytes outlive the guard, and nothing is posted.
            let local = unsafe { cache.register_raw(data.as_ptr(), data.len(), access) }.unwrap();
            assert_eq!(local.descriptor().unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(expose(&cache, &[]).descriptor().unwrap().length, 0);
    });
}

#[test]
fn no_guard_that_safe_code_can_forget_lets_peers_in() {
    alone_in(&[Setup::Malloc, Setup::Heap], |_| {
        for pins in [true, false] {
            let mut limits = Limits::new();
            limits.pins = pins;
            let (cache, device) = cache_with(watching(), TestDevice::new().with_limits(limits));
            let (mut data, mut pages) = (vec![0u8; 3000], Pages::new(1));
            for bytes in [&mut data[..], &mut pages] {
                mem::forget(cache.register(bytes).unwrap());
                mem::forget(cache.register_mut(bytes).unwrap());
            }
            mem::forget(cache.register_owned_mut(data).unwrap());
            mem::forget(cache.adopt_mut(memmap2::MmapMut::map_anon(8).unwrap()).unwrap());
            assert!(device.live().len() > 2 && device.live().iter().all(|it| !it.access.is_remote()));
        }
    });
}
