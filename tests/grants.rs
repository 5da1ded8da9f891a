//! Grants on a pretend device, by registration and by window. The guest's tests have the real transfers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{mem, ptr::NonNull};

use bytes::{Bytes, BytesMut};
use rdma_heap::testing::{Fault, TestDevice};
use rdma_heap::{
    Access, Arena, Attachment, Descriptor, ErrorKind, Grant, Grantable, Limits, RdmaHeap, RegistrationCache,
    attach, trim,
};
use rdma_heap_test_support::{MIB, alone, assert_mentions, in_fork};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const READ: Access = Access::REMOTE_READ;
const WRITE: Access = Access::REMOTE_WRITE;

fn attached_with(change: impl FnOnce(&mut Limits)) -> (TestDevice, Attachment<TestDevice>) {
    let mut limits = Limits::new();
    change(&mut limits);
    let device = TestDevice::new().with_limits(limits);
    (device.clone(), attach(device).unwrap())
}

/// Runs `body` in a process of its own for each way of granting.
fn both_ways(body: impl Fn(TestDevice, Attachment<TestDevice>)) {
    for has_windows in [false, true] {
        alone().case(has_windows).run(|| {
            let (device, nic) = attached_with(|limits| limits.has_windows = has_windows);
            body(device, nic);
        });
    }
}

/// A buffer that notes being dropped, and checks that no peer can reach it by then.
struct Watched {
    bytes: Vec<u8>,
    device: TestDevice,
    is_dropped: Arc<AtomicBool>,
}

fn watched(device: &TestDevice) -> (Watched, Arc<AtomicBool>) {
    let is_dropped = Arc::new(AtomicBool::new(false));
    (Watched { bytes: vec![1; 100], device: device.clone(), is_dropped: is_dropped.clone() }, is_dropped)
}

// SAFETY: the bytes are the `Vec`'s.
unsafe impl Grantable for Watched {
    fn memory(&self) -> NonNull<[u8]> {
        self.bytes.memory()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let keys = [self.device.live(), self.device.windows()].concat();
        assert!(!keys.iter().any(|key| key.access.is_remote()), "dropped while peers had access");
        self.is_dropped.store(true, SeqCst);
    }
}

#[test]
fn a_key_opens_only_its_bytes_with_only_its_rights_and_only_until_revoked() {
    both_ways(|device, nic| {
        let (before, mut values) = (device.registrations(), Vec::with_capacity(500));
        values.extend(0..100u32);
        let address = values.as_ptr() as u64;
        let grant = nic.grant(values, READ).unwrap();
        let remote = grant.descriptor();
        assert_eq!((remote.address, remote.length), (address, 400));
        assert_eq!(device.registrations() - before, u64::from(!grant.is_window()));
        assert_eq!(grant.is_window(), device.windows().len() == 1);

        device.check_remote(&remote, READ).unwrap();
        assert!(matches!(device.check_remote(&remote, WRITE), Err(Fault::AccessDenied(_))));
        for address in [address - 1, address + 1] {
            let shifted = device.check_remote(&Descriptor { address, ..remote }, READ);
            assert!(matches!(shifted, Err(Fault::OutOfBounds(_))));
        }
        assert!(grant.revoke().unwrap().into_iter().eq(0..100));
        assert_eq!(device.check_remote(&remote, READ), Err(Fault::UnknownKey));
    });
}

#[test]
fn access_ends_before_the_buffer_is_dropped_even_on_another_thread() {
    both_ways(|device, nic| {
        let (buffer, is_dropped) = watched(&device);
        let grant = nic.grant(buffer, READ).unwrap();
        drop(nic);
        device.check_remote(&grant.descriptor(), READ).unwrap();
        std::thread::spawn(|| drop(grant)).join().unwrap();
        assert!(is_dropped.load(SeqCst) && device.live().is_empty());
    });
}

#[test]
fn a_key_that_cannot_be_ended_keeps_its_buffer_for_ever() {
    both_ways(|device, nic| {
        let ((revoked, first), (dropped, second)) = (watched(&device), watched(&device));
        let (revoked, dropped) = (nic.grant(revoked, READ).unwrap(), nic.grant(dropped, READ).unwrap());
        device.fail_deregistrations(2, libc::EIO);
        let error = revoked.revoke().err().unwrap();
        assert_eq!(error.raw_os_error(), Some(libc::EIO));
        assert_mentions(&error, &["refused", "never freed"]);
        drop(dropped);
        assert!(!first.load(SeqCst) && !second.load(SeqCst));
        assert_eq!(nic.detach().unwrap_err().kind(), ErrorKind::Device);
    });
}

#[test]
fn the_memory_of_a_forgotten_grant_is_never_used_again() {
    both_ways(|device, nic| {
        let grant = nic.grant(vec![0u8; 100 * MIB], WRITE).unwrap();
        let remote = grant.descriptor();
        mem::forget(grant);
        drop(nic);
        trim();
        let next = Vec::<u8>::with_capacity(100 * MIB);
        assert!((next.as_ptr() as u64).abs_diff(remote.address) >= remote.length);
        device.check_remote(&remote, WRITE).unwrap();
    });
}

#[test]
fn a_shared_or_constrained_buffer_is_never_writable_and_a_written_one_never_readable() {
    fn is_writable<B: Grantable>(nic: &Attachment<TestDevice>, buffer: B) -> bool {
        let buffer = nic.grant(buffer, READ).unwrap();
        assert!(buffer.get().is_some() && buffer.descriptor().length == 8);
        let mut buffer = buffer.revoke().unwrap();
        for access in [WRITE, Access::REMOTE_ATOMIC, READ | Access::LOCAL_WRITE] {
            buffer = match nic.grant(buffer, access) {
                Ok(grant) => {
                    assert!(grant.get().is_none());
                    grant.revoke().unwrap()
                }
                Err(refused) => {
                    assert_mentions(&refused, &["may only be read"]);
                    assert!(refused.buffer.memory().len() == 8 && access == WRITE);
                    return false;
                }
            }
        }
        true
    }
    both_ways(|_, nic| {
        let arena = Arena::builder().build().unwrap();
        let buffer = || arena.alloc_zeroed(8).unwrap();
        assert!(is_writable(&nic, vec![0.5f64]) && is_writable(&nic, Box::<[u8]>::from([0; 8])));
        assert!(is_writable(&nic, buffer()) && is_writable(&nic, arena.alloc_typed::<u32>(2).unwrap()));
        assert!(is_writable(&nic, BytesMut::zeroed(8)));
        assert!(is_writable(&nic, memmap2::MmapMut::map_anon(8).unwrap()));
        assert!(!is_writable(&nic, Bytes::from_static(b"constant")) && !is_writable(&nic, buffer().share()));
        assert!(!is_writable(&nic, Arc::new(vec![0u8; 8])) && !is_writable(&nic, Arc::<[u16]>::from([0; 4])));
        assert!(!is_writable(&nic, String::from("its text")));
    });
}

#[test]
fn a_refusal_gives_the_buffer_back() {
    alone().run(|| {
        let (device, nic) = attached_with(|_| ());
        let refused = nic.grant(vec![7u8; 9], Access::LOCAL_WRITE).unwrap_err();
        assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
        device.fail_registrations(1, libc::EIO);
        let refused = nic.grant(refused.buffer, READ).unwrap_err();
        assert_eq!(refused.error.raw_os_error(), Some(libc::EIO));
        let refused = attached_with(|limits| limits.keyed = false).1.grant(refused.buffer, READ).unwrap_err();
        assert_eq!((refused.error.kind(), refused.buffer), (ErrorKind::Unsupported, vec![7; 9]));

        let before = device.registrations();
        assert_eq!(nic.grant(Vec::<u8>::new(), WRITE).unwrap().descriptor().length, 0);
        assert_eq!(device.registrations(), before);
    });
}

#[test]
fn a_full_device_gives_up_idle_registrations_for_a_grant() {
    alone().run(|| {
        let (_, nic) = attached_with(|limits| limits.max_registrations = 2);
        nic.locate(&vec![0u8; 100 * MIB]).unwrap();
        let _first = nic.grant(vec![0u8; 64], READ).unwrap();
        assert_eq!(nic.grant(vec![0u8; 64], READ).unwrap_err().error.raw_os_error(), Some(libc::ENOMEM));
    });
}

#[test]
fn the_registration_under_a_window_outlasts_it_and_then_goes() {
    alone().run(|| {
        let (device, nic) = attached_with(|limits| limits.has_windows = true);
        let grant = nic.grant(vec![0u8; 100 * MIB], WRITE).unwrap();
        trim();
        assert!(grant.is_window() && device.live().len() == 2);
        drop(grant);
        trim();
        assert_eq!((device.live().len(), rdma_heap::stats().notices), (1, vec![]));
    });
}

#[test]
fn memory_that_can_have_no_window_is_registered() {
    alone().run(|| {
        let (device, nic) = attached_with(|limits| limits.has_windows = true);
        let foreign = nic.grant(Bytes::from_static(b"constant"), READ).unwrap();
        // The heap's own registration of this block is refused.
        device.fail_registrations(1, libc::ENOMEM);
        let unregistered = nic.grant(vec![0u8; 100 * MIB], READ).unwrap();
        assert!(!foreign.is_window() && !unregistered.is_window());
        device.check_remote(&foreign.descriptor(), READ).unwrap();
        device.check_remote(&unregistered.descriptor(), READ).unwrap();
    });
}

#[test]
fn a_forked_child_neither_makes_nor_ends_a_key() {
    both_ways(|device, nic| {
        let mut grants: Vec<Grant<_, _>> = (0..2).map(|_| nic.grant(vec![0u8; 8], READ).unwrap()).collect();
        let remotes: Vec<_> = grants.iter().map(Grant::descriptor).collect();
        let status = in_fork(|| {
            assert_eq!(nic.grant(vec![0u8; 8], READ).unwrap_err().error.kind(), ErrorKind::Forked);
            assert_eq!(grants.pop().unwrap().revoke().unwrap_err().kind(), ErrorKind::Forked);
            grants.clear();
            remotes.iter().for_each(|remote| device.check_remote(remote, READ).unwrap());
        });
        assert_eq!(status, 0);
    });
}

#[test]
fn detaching_under_a_cache_does_not_pass_for_having_shut_peers_out() {
    alone().run(|| {
        let (device, nic) = attached_with(|_| ());
        let cache = RegistrationCache::new(&nic).unwrap();
        assert_eq!(nic.clone().detach().unwrap_err().kind(), ErrorKind::InvalidInput);
        let arena = Arena::builder().expose(&nic, WRITE).build().unwrap();
        let mailbox = arena.alloc_zeroed(64).unwrap();
        let remote = mailbox.descriptor(&nic).unwrap();

        assert_mentions(
            &nic.detach().unwrap_err(),
            &["other handles: 1", "keys that peers can use: 1", "cache"],
        );
        device.check_remote(&remote, WRITE).unwrap();

        let last = cache.attachment().clone();
        drop(cache);
        last.detach().unwrap();
        assert_eq!(device.check_remote(&remote, WRITE), Err(Fault::UnknownKey));
    });
}
