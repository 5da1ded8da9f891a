//! Keys, limits and the kinds of errors.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Buffer, ErrorKind, RegistrationCache, attach};
use released_api::traits::Outside;

use crate::{MIB, alone};

#[test]
fn a_preallocated_heap_is_one_registration() {
    alone(&[("INITIAL", "64M"), ("LIMIT", "64M")], || {
        let device = TestDevice::new();
        let nic = attach(device.clone()).unwrap();
        let arena = Arena::builder().build().unwrap();
        for size in [1, 100, 4096, 40_000, 3 * MIB].repeat(20) {
            let mut data = vec![7u8; size];
            device.check_source(&nic.try_locate(&data[size / 2..]).unwrap()).unwrap();
            device.check_sink(&nic.locate_mut(&mut data).unwrap()).unwrap();
            device.check_source(&nic.locate(&arena.alloc_copy(&data).unwrap()).unwrap()).unwrap();
        }
        assert_eq!(device.registrations(), 1);
    });
}

#[test]
fn keys_stay_valid_as_the_heap_grows_and_a_burst_goes_back() {
    alone(&[("INITIAL", "4M")], || {
        let device = TestDevice::new();
        let nic = attach(device.clone()).unwrap();
        let kept = vec![1u8; 1000];
        let source = nic.locate(&kept).unwrap();
        let burst: Vec<_> = (0..32).map(|_| vec![2u8; 2 * MIB]).collect();
        for data in &burst {
            device.check_source(&nic.locate(data).unwrap()).unwrap();
        }
        let peak = device.registered_bytes();
        drop(burst);
        rdma_heap::trim();
        assert!(device.registered_bytes() < peak / 2);
        device.check_source(&source).unwrap();
    });
}

#[test]
fn an_outside_device_gets_its_keys_and_its_registrations_back() {
    alone(&[], || {
        let nic = attach(Outside::default()).unwrap();
        let live = nic.device().0.clone();
        let data = vec![0u32; 1000];
        let source = nic.locate(&data).unwrap();
        assert_eq!((source.addr(), source.len()), (data.as_ptr() as u64, 4000));
        assert!(source.key().start <= source.addr() && source.addr() + 4000 <= source.key().end);
        assert!(live.load(SeqCst) > 0);
        nic.detach().unwrap();
        assert_eq!(live.load(SeqCst), 0);
    });
}

#[test]
fn foreign_memory_is_refused_by_locate_and_served_by_the_cache() {
    alone(&[], || {
        let device = TestDevice::new();
        let nic = attach(device.clone()).unwrap();
        let foreign = memmap2::MmapMut::map_anon(MIB).unwrap();
        assert_eq!(nic.locate(&foreign).unwrap_err().kind(), ErrorKind::NotInHeap);
        let cache = RegistrationCache::new(&nic).unwrap();
        device.check_source(&cache.register(&foreign).unwrap().source()).unwrap();

        let exposed = cache.expose(&foreign).unwrap();
        let descriptor = exposed.source().descriptor();
        device.check_remote(&descriptor, Access::REMOTE_READ).unwrap();
        exposed.release().unwrap();
        device.check_remote(&descriptor, Access::REMOTE_READ).unwrap_err();

        let adopted = cache.adopt(foreign).unwrap();
        let before = device.registrations();
        device.check_source(&cache.register(&adopted[4096..8192]).unwrap().source()).unwrap();
        assert_eq!(device.registrations(), before);
    });
}

#[test]
fn an_arena_keeps_its_limit_and_its_buffers_outlive_it() {
    alone(&[], || {
        let arena = Arena::builder().limit(4 * MIB).build().unwrap();
        let held = arena.alloc(3 * MIB).unwrap();
        assert_eq!(arena.alloc(2 * MIB).unwrap_err().kind(), ErrorKind::ArenaFull);
        let late = arena.alloc_timeout(2 * MIB, Duration::from_millis(10));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(arena.stats().refusals, 2);
        drop(held);
        let mut buffer = arena.alloc(2 * MIB).unwrap();
        assert!(buffer.is_empty() && buffer.capacity() >= 2 * MIB);
        buffer.extend_from_slice(b"hello").unwrap();
        drop(arena);
        // SAFETY: the number came from `into_wr_id`, and is used once.
        assert_eq!(&unsafe { Buffer::from_wr_id(buffer.into_wr_id()) }[..], b"hello");
    });
}

#[test]
fn peers_reach_only_what_was_exposed() {
    alone(&[], || {
        let device = TestDevice::new();
        let nic = attach(device.clone()).unwrap();
        let arena = Arena::builder().expose(&nic, Access::REMOTE_READ).build().unwrap();
        let mailbox = arena.alloc_zeroed(4096).unwrap();
        let descriptor = mailbox.descriptor(&nic).unwrap();
        device.check_remote(&descriptor, Access::REMOTE_READ).unwrap();
        device.check_remote(&descriptor, Access::REMOTE_WRITE).unwrap_err();

        let secret = vec![7u8; 4096];
        let mut private = nic.locate(&secret).unwrap().descriptor();
        device.check_remote(&private, Access::REMOTE_READ).unwrap_err();
        private.rkey = descriptor.rkey;
        device.check_remote(&private, Access::REMOTE_READ).unwrap_err();
    });
}

#[test]
fn a_fixed_arena_is_at_its_offset() {
    alone(&[], || {
        let arena = Arena::builder().fixed(1024 * MIB, 8 * MIB).build().unwrap();
        let offset = rdma_heap::offset_of(arena.alloc(100).unwrap().as_ptr()).unwrap();
        assert!((1024 * MIB..1032 * MIB).contains(&offset));
        assert!(rdma_heap::size().is_power_of_two());
        assert_eq!(rdma_heap::base().addr() % rdma_heap::size(), 0);
    });
}

#[test]
fn a_refusal_keeps_its_errno_and_leaves_nothing_registered() {
    alone(&[], || {
        const EIO: i32 = 5;
        let device = TestDevice::new();
        device.fail_registrations(usize::MAX, EIO);
        let error = attach(device.clone()).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Device, Some(EIO)));
        assert!(device.live().is_empty());
    });
}
