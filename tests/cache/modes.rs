//! Where memory cannot be watched, the cache works all the same, and says why.

use std::os::fd::{FromRawFd, OwnedFd};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, CacheMode, RegistrationCache, Unwatchable};

use crate::support::*;

#[track_caller]
fn assert_unwatched(cache: &RegistrationCache<TestDevice>, data: &[u8], reason: Unwatchable) {
    let before = cache.stats().unwatchable;
    assert!(!is_hit(cache, data) && !is_hit(cache, data));
    let stats = cache.stats();
    assert_eq!((stats.unwatchable - before, stats.last_unwatchable, stats.entries), (2, Some(reason), 0));
}

#[test]
fn a_refused_userfaultfd_is_named_in_the_statistics() {
    alone(|| {
        let refusals = [
            (libc::EPERM, Unwatchable::Forbidden),
            (libc::ENOSYS, Unwatchable::Forbidden),
            (libc::EINVAL, Unwatchable::OldKernel),
            (libc::EMFILE, Unwatchable::NoResources),
        ];
        // The filter that was added last gives the answer.
        for (errno, reason) in refusals {
            fail_on_this_thread(libc::SYS_userfaultfd, None, errno);
            let (cache, _) = cache_with(watching(), TestDevice::new());
            assert_eq!(cache.stats().mode, CacheMode::Unwatched(reason));
            assert_unwatched(&cache, &Pages::new(1), reason);
        }
    });
}

#[test]
fn a_kernel_whose_probe_lies_is_found_out_at_the_start() {
    alone(|| {
        for answer in [libc::EINVAL, libc::EAGAIN] {
            fail_on_this_thread(libc::SYS_ioctl, Some(libc::_IOWR::<[u64; 4]>(0xAA, 0x07) as u32), answer);
            let (cache, _) = cache_with(watching(), TestDevice::new());
            assert_eq!(cache.stats().mode, CacheMode::Unwatched(Unwatchable::OldKernel));
        }
    });
}

#[test]
fn a_cache_that_is_told_not_to_watch_does_not() {
    alone(|| {
        let (cache, _) = cache_with(watching().watch(false), TestDevice::new());
        let pages = Pages::new(1);
        assert_unwatched(&cache, &pages, Unwatchable::Disabled);
        assert!(!is_watched(pages.as_ptr()));
    });
}

#[test]
fn a_device_that_goes_by_address_gets_exact_registrations_that_nothing_shares() {
    alone(|| {
        let mut limits = rdma_heap::Limits::new();
        limits.keyed = false;
        let (cache, device) = cache_with(watching(), TestDevice::new().with_limits(limits));
        let pages = Pages::new(1);
        assert_eq!(cache.stats().mode, CacheMode::Unwatched(Unwatchable::UnkeyedDevice));
        // SAFETY: the pages outlive the guards.
        let held =
            [(); 2].map(|()| unsafe { cache.register_raw(pages.at(0), 100, Access::LOCAL_READ) }.unwrap());
        assert_eq!(Vec::from_iter(device.live()[1..].iter().map(|it| it.len)), [100, 100]);
        drop(held);
        assert_eq!(device.live().len(), 1);
        // Nothing could end a borrowed guard that was forgotten.
        assert_eq!(cache.register(&pages).unwrap_err().kind(), rdma_heap::ErrorKind::InvalidInput);
    });
}

#[test]
fn only_private_anonymous_memory_is_kept() {
    static CONSTANT: [u8; 64] = [1; 64];
    alone(|| {
        for kernel_has_procmap_query in [true, false] {
            if !kernel_has_procmap_query {
                fail_on_this_thread(
                    libc::SYS_ioctl,
                    Some(libc::_IOWR::<[u64; 13]>(b'f'.into(), 17) as u32),
                    libc::ENOTTY,
                );
            }
            let ((cache, _), mut pages, stack) = (cache(), Pages::new(3), [0u8; 64]);
            assert_unwatched(&cache, &CONSTANT, Unwatchable::FileMapping);
            pages.map_over(1..2, libc::MAP_SHARED);
            assert_unwatched(&cache, &pages, Unwatchable::SharedMapping);
            // A GPU's memory looks like this fence: anonymous, with no rights.
            // SAFETY: it stays mapped, and the device does not touch it.
            drop(unsafe { cache.register_raw(pages.at(3), 8, Access::LOCAL_READ) }.unwrap());
            assert_eq!(cache.stats().last_unwatchable, Some(Unwatchable::DeviceMemory));
            for data in [pages.part(2..3), &stack] {
                assert!(!is_hit(&cache, data) && is_hit(&cache, data));
            }
        }
    });
}

#[test]
fn a_buffer_across_several_mappings_is_watched_in_all_of_them() {
    alone(|| {
        let ((cache, _), mut pages) = (cache(), Pages::new(3));
        pages.advise(1..2, libc::MADV_DONTDUMP);
        assert!(!is_hit(&cache, &pages) && is_hit(&cache, &pages));
        pages.advise(2..3, libc::MADV_DONTNEED);
        assert!(!is_hit(&cache, &pages));
    });
}

#[test]
fn memory_that_the_program_watches_itself_is_left_to_it() {
    alone(|| {
        let ((cache, _), pages) = (cache(), Pages::new(1));
        let (mut api, mut register) = ([0xAA, 0, 0u64], [pages.at(0) as u64, page() as u64, 2, 0]);
        // SAFETY: each request gets its words, and the new descriptor is ours.
        let _theirs = unsafe {
            let theirs = libc::syscall(libc::SYS_userfaultfd, 1) as i32;
            assert_eq!(libc::ioctl(theirs, libc::_IOWR::<[u64; 3]>(0xAA, 0x3F), &mut api), 0);
            assert_eq!(libc::ioctl(theirs, libc::_IOWR::<[u64; 4]>(0xAA, 0x00), &mut register), 0);
            OwnedFd::from_raw_fd(theirs)
        };
        assert_unwatched(&cache, &pages, Unwatchable::WatchedByAnother);
    });
}

#[test]
fn the_statistics_serialise() {
    alone_in(&[Setup::Seccomp], |_| {
        let (cache, _) = cache_with(watching(), TestDevice::new());
        assert!(!is_hit(&cache, &[0; 8]));
        let json = serde_json::to_value(cache.stats()).unwrap();
        assert_eq!((&json["mode"]["unwatched"], &json["misses"]), (&"forbidden".into(), &1.into()));
        assert!(cache.stats().mode.to_string().contains("seccomp"));
    });
}
