//! Several kinds of device on one heap, and libfabric's verbs provider.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::{IoUring, opcode, squeue::Entry, types::Fd};
use rdma_heap::io_uring::Ring;
use rdma_heap::{
    Access, Arena, Error, ErrorKind, RdmaHeap, RegistrationCache, Settings, attach, attach_lazily,
};
use rdma_heap_device_tests::fabric::{Side, ffi::*};
use rdma_heap_guest_tests::{fresh, is_pattern, kernel, pattern, port};
use rdma_heap_test_support::{MIB, assert_error, eventually};

const HEAP_SIZE: usize = 16 * MIB;
const LEN: usize = MIB;
const NO_CACHE: (&str, &str) = ("FI_MR_CACHE_MAX_COUNT", "0");

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::with(Settings::new().initial(HEAP_SIZE));

/// A libfabric domain on `rxe0`.
fn verbs(provider: &str) -> Arc<Side> {
    kernel::assert_in_guest();
    Side::open(provider, "192.0.2.1", FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
}

fn refused_for_its_cache(side: &Arc<Side>) {
    let error = attach(side.device().unwrap()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains(NO_CACHE.0), "{error}");
    // SAFETY: there is no peer.
    attach(unsafe { side.device().unwrap().with_implied_rights() }).unwrap();

    // These rights are all that the cache adds, but their key would outlive a revoke.
    let (nic, rights) =
        (attach_lazily(side.device().unwrap()).unwrap(), Access::REMOTE_READ | Access::REMOTE_WRITE);
    let grant = Error::from(nic.grant(vec![0u8; 4096], rights).map(drop).unwrap_err());
    let arena = Arena::builder().expose(&nic, rights).build().unwrap();
    arena.alloc(4096).unwrap().descriptor(&nic).unwrap();
    for error in [grant, arena.revoke().unwrap_err()] {
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(NO_CACHE.0), "{error}");
    }
}

fn complete(ring: &mut IoUring, request: Entry) -> i32 {
    // SAFETY: the request is over when we return.
    unsafe { ring.submission().push(&request) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    ring.completion().next().unwrap().result()
}

#[test]
fn one_vec_moves_through_io_uring_verbs_and_libfabric_with_no_copy() {
    fresh().run(|| {
        let (port, mut ring) = (port("rxe0"), IoUring::new(2).unwrap());
        let [near, far] = [(); 2].map(|()| Side::open("tcp", "127.0.0.1", 0));
        let (pairs, before, pinned) = (port.loopback().unwrap(), kernel::registrations(), kernel::pinned());
        let (nic, disk) =
            (attach(port.verbs().unwrap()).unwrap(), attach(Ring::new(&ring).unwrap()).unwrap());
        let [here, there] = [&near, &far].map(|side| attach(side.device().unwrap()).unwrap());
        std::fs::write("/tmp/from", pattern(8, LEN)).unwrap();
        let (from, to) = (File::open("/tmp/from").unwrap(), File::create("/tmp/to").unwrap());

        // Each device in turn carries the bytes on to the next third, and the CPU writes none of them.
        let mut data = vec![0u8; 3 * LEN];
        let [first, second, third] = data.get_disjoint_mut([0..LEN, LEN..2 * LEN, 2 * LEN..3 * LEN]).unwrap();
        let sink = disk.locate_mut(first).unwrap();
        let read = opcode::ReadFixed::new(Fd(from.as_raw_fd()), sink.as_mut_ptr(), LEN as u32, sink.key());
        assert_eq!(complete(&mut ring, read.build()), LEN as i32);
        // SAFETY: any bytes are valid.
        unsafe { pairs.send(nic.locate(first).unwrap(), nic.locate_mut(second).unwrap()) }.unwrap();
        assert!(near.send(here.locate(second).unwrap(), &far, there.locate_mut(third).unwrap()));
        let source = disk.locate(third).unwrap();
        let write = opcode::WriteFixed::new(Fd(to.as_raw_fd()), source.as_ptr(), LEN as u32, source.key());
        assert_eq!(complete(&mut ring, write.build()), LEN as i32);

        assert!(data.chunks(LEN).all(|part| is_pattern(8, part)));
        assert_eq!(std::fs::read("/tmp/to").unwrap(), data[..LEN]);
        assert_eq!((kernel::registrations() - before, kernel::pinned() - pinned), (1, 2 * HEAP_SIZE));
        let devices = rdma_heap::stats().devices;
        assert_eq!(devices.iter().map(|device| device.registrations_made).collect::<Vec<_>>(), [1; 4]);
    });
}

#[test]
fn the_verbs_provider_registers_each_region_once_and_lets_it_go() {
    fresh().env(NO_CACHE.0, NO_CACHE.1).run(|| {
        let device = verbs("verbs").device().unwrap();
        let (before, pinned) = (kernel::registrations(), kernel::pinned());
        let fabric = attach(device).unwrap();
        for len in [1, 4096, MIB] {
            assert!(!fabric.locate(&vec![0u8; len]).unwrap().key().desc().is_null());
        }
        assert_eq!((kernel::registrations() - before, kernel::pinned() - pinned), (1, HEAP_SIZE));

        let arena = Arena::builder().expose(&fabric, Access::REMOTE_WRITE).build().unwrap();
        let buffer = arena.alloc(4096).unwrap();
        assert_eq!(buffer.descriptor(&fabric).unwrap().address, buffer.as_ptr().addr() as u64);
        assert_eq!(kernel::registrations() - before, 2);
        drop((buffer, arena));
        fabric.detach().unwrap();
        assert_eq!(kernel::pinned(), pinned);
    });
}

/// Soft-RoCE passes for iWARP with libibverbs, whose one record of the device both libfabric and the heap go by.
#[test]
fn iwarp_does_not_open_receive_buffers_unasked() {
    fresh().env(NO_CACHE.0, NO_CACHE.1).run(|| {
        let (side, nic) = (verbs("verbs"), rdma_heap::Verbs::open("rxe0").unwrap());
        const IBV_TRANSPORT_IWARP: i32 = 1;
        // SAFETY: an `ibv_context` begins with its device, whose `transport_type` follows two pointers and an `int`.
        // No other thread is reading it.
        unsafe { nic.raw_context().cast::<*mut i32>().read().add(5).write(IBV_TRANSPORT_IWARP) };
        assert_error(attach(side.device().unwrap()), ErrorKind::Unsupported, &["let peers write", "iWARP"]);

        let fabric = attach_lazily(side.device().unwrap()).unwrap();
        RegistrationCache::new(&fabric).unwrap().register(b"only sent").unwrap().release().unwrap();
        Arena::builder().expose(&fabric, Access::REMOTE_WRITE).build().unwrap().alloc(64).unwrap();
        // SAFETY: there is no peer.
        attach(unsafe { side.device().unwrap().with_implied_rights() }).unwrap();
    });
}

#[test]
fn the_verbs_providers_cache_does_not_open_the_heap_unasked() {
    fresh().run(|| ["verbs", "verbs;ofi_rxm"].map(verbs).iter().for_each(refused_for_its_cache));
}

#[test]
fn a_full_cache_is_not_taken_for_none() {
    fresh().env("FI_MR_CACHE_MAX_SIZE", "1").run(|| refused_for_its_cache(&verbs("verbs")));
}

#[test]
fn a_cache_that_was_turned_off_too_late_is_found() {
    fresh().run(|| {
        let side = verbs("verbs");
        // SAFETY: no other thread of this process reads the environment.
        unsafe { std::env::set_var(NO_CACHE.0, NO_CACHE.1) };
        refused_for_its_cache(&side);
    });
}

#[test]
fn dropping_a_ring_does_not_wait_for_its_requests() {
    fresh().run(|| {
        let (mut ring, (reader, mut writer)) = (IoUring::new(2).unwrap(), std::io::pipe().unwrap());
        let (device, pinned) = (Ring::new(&ring).unwrap(), kernel::pinned());
        let (disk, data) = (attach(device).unwrap(), vec![0u8; 8].leak());
        let sink = disk.locate_mut(data).unwrap();
        let read = opcode::ReadFixed::new(Fd(reader.as_raw_fd()), sink.as_mut_ptr(), 8, sink.key());
        // SAFETY: the buffer is never freed, and not read until the request is over.
        unsafe { ring.submission().push(&read.build()) }.unwrap();
        ring.submit().unwrap();

        let detaching = std::thread::spawn(|| disk.detach().unwrap());
        eventually("the ring is detached", || detaching.is_finished());
        writer.write_all(b"12345678").unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(data, b"12345678");
        eventually("the memory is unpinned", || kernel::pinned() == pinned);
    });
}

#[test]
fn too_low_a_memlock_limit_is_explained_through_libfabric_and_io_uring() {
    fresh().env(NO_CACHE.0, NO_CACHE.1).user(8 * MIB).run(|| {
        let ring = Ring::new(IoUring::new(2).unwrap()).unwrap();
        for error in [attach(verbs("verbs").device().unwrap()).unwrap_err(), attach(ring).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Memlock, "{error}");
        }
    });
}
