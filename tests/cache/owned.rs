//! Guards that own their buffers.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use memmap2::MmapMut;
use rdma_heap::Arena;

use crate::support::*;

#[test]
fn an_owned_guard_outlives_its_cache_and_every_other_owner_of_its_bytes() {
    alone(|| {
        let (cache, device) = cache();
        let bytes = Bytes::from_owner(MmapMut::map_anon(MIB).unwrap());
        let held = cache.register_owned(bytes.slice(100..200)).unwrap();
        drop((cache, bytes));
        let sender = std::thread::spawn(move || {
            device.check_source(&held.source()).unwrap();
            assert_eq!((held.source().as_ptr(), &held[..]), (held.as_ptr(), &[0; 100][..]));
            assert_eq!(held.into_inner().len(), 100);
            device.live()
        });
        assert_eq!(sender.join().unwrap(), []);
    });
}

#[test]
fn slices_of_one_buffer_share_an_entry_and_the_heap_needs_none() {
    alone(|| {
        let (cache, device) = cache();
        let (bytes, arena) =
            (Bytes::from_owner(MmapMut::map_anon(MIB).unwrap()), Arena::builder().build().unwrap());
        let buffer = arena.alloc_zeroed(64).unwrap();
        drop(cache.register_owned(bytes.clone()).unwrap());
        let before = device.registrations();
        for start in (0..MIB - 5000).step_by(4999) {
            device
                .check_source(&cache.register_owned(bytes.slice(start..start + 5000)).unwrap().source())
                .unwrap();
        }
        device.check_source(&cache.register_owned(buffer.share()).unwrap().source()).unwrap();
        assert_eq!(device.registrations(), before);
    });
}

#[test]
fn memory_that_cannot_be_watched_is_shared_only_while_an_owner_is_held() {
    alone(|| {
        let (cache, device) = cache_with(watching().watch(false), Default::default());
        let values = Arc::<[u8]>::from([1; 1000]);
        let (first, second) = (cache.register_owned(values.clone()), cache.register_owned(values.clone()));
        assert_eq!(device.live().len(), 2);
        drop(first);
        device.check_source(&second.unwrap().source()).unwrap();
        assert!(!is_hit(&cache, &values));
    });
}

#[test]
fn a_sink_guard_can_be_written_and_a_refusal_gives_the_buffer_back() {
    alone(|| {
        let (cache, device) = cache();
        device.fail_registrations(1, libc::EIO);
        let refused = cache.register_owned_mut(BytesMut::zeroed(64)).unwrap_err();
        assert_eq!(refused.error.raw_os_error(), Some(libc::EIO));
        let mut held = cache.register_owned_mut(refused.buffer).unwrap();
        device.check_sink(&held.sink()).unwrap();
        held[63] = 9;
        assert_eq!(held.into_inner()[62..], [0, 9]);
    });
}
