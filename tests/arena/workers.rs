//! A stable arena and other processes: what `fork` copies, and a worker's own keys.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
use rdma_heap::io_uring::Ring;
use rdma_heap::{Access, ArenaView, ErrorKind, attach, attach_lazily};
use rdma_heap_test_support::*;

use crate::{device, stable};

#[test]
fn a_child_gets_no_copy_of_a_pinned_tier_that_is_shared_or_hidden() {
    alone().with_defaults().run(|| {
        let ring = IoUring::new(1).unwrap();
        let _disk = attach(Ring::new(&ring).unwrap()).unwrap();
        // As much as an ordinary user may pin, beside other tests.
        let shared = stable(2 * MIB).shared().build().unwrap();
        let hidden = stable(2 * MIB).hide_from_children().build().unwrap();
        let (mut value, secret) = (shared.alloc(1).unwrap(), hidden.alloc_copy(b"parent's").unwrap());
        let before = resident();
        let status = in_fork(|| {
            assert!(resident() + 3 * MIB / 2 < before, "{} of {before}", resident());
            assert_eq!(hidden.alloc(1).unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(device(|_| ()).device().registered_bytes(), 0);
            value.copy_in(0, b"c").unwrap();
            drop(secret);
        });
        let mut seen = [0];
        value.copy_out(0, &mut seen).unwrap();
        assert_eq!((status, &seen), (0, b"c"));
    });
}

#[test]
fn a_worker_pins_its_own_view_and_the_owner_sees_what_its_ring_wrote() {
    alone().with_defaults().run(|| {
        let tier = stable(2 * MIB).shared().build().unwrap();
        let (_first, block) = (tier.alloc(MIB).unwrap(), tier.alloc_copy(&[7; 8192]).unwrap());
        let status = in_fork(|| {
            let mut ring = IoUring::new(1).unwrap();
            let disk = attach_lazily(Ring::new(&ring).unwrap()).unwrap();
            let view =
                ArenaView::map(tier.fd().unwrap()).unwrap().register(&disk, Access::LOCAL_WRITE).unwrap();
            let (offset, zeros) = (block.file_offset().unwrap(), std::fs::File::open("/dev/zero").unwrap());
            let sink = view.sink(offset..offset + 4096).unwrap();
            let request = ReadFixed::new(Fd(zeros.as_raw_fd()), sink.as_mut_ptr(), 4096, sink.key());
            // SAFETY: the view lives until the read is over.
            unsafe { ring.submission().push(&request.build()) }.unwrap();
            ring.submit_and_wait(1).unwrap();
            assert_eq!(ring.completion().next().unwrap().result(), 4096);
        });
        let mut seen = [1; 2];
        block.copy_out(4095, &mut seen).unwrap();
        assert_eq!((status, seen), (0, [0, 7]));
    });
}

#[test]
fn a_view_has_a_key_for_a_buffer_that_straddles_its_pieces_and_only_the_rights_it_was_given() {
    alone().with_defaults().run(|| {
        let (tier, mut random) = (stable(20 * MIB).shared().build().unwrap(), Random(4));
        let nic = device(|limits| limits.max_len = 8 * MIB);
        let map = || ArenaView::map(tier.read_only_fd().unwrap()).unwrap();
        assert_error(map().register(&nic, Access::REMOTE_WRITE), ErrorKind::PermissionDenied, &["read-only"]);
        let local = map().register(&nic, Access::LOCAL_READ).unwrap();
        assert_error(local.descriptor(..1), ErrorKind::NotRegistered, &["no right"]);
        assert_error(local.sink(..1), ErrorKind::PermissionDenied, &["LOCAL_WRITE"]);
        drop(local);

        let before = nic.device().live().len();
        let view = map().register(&nic, Access::REMOTE_READ).unwrap();
        assert_eq!(nic.device().live().len(), before + 3);
        for _ in 0..2000 {
            let start = random.below(16 * MIB);
            let range = start..start + random.size(22);
            nic.device().check_source(&view.source(range.clone()).unwrap()).unwrap();
            nic.device().check_remote(&view.descriptor(range).unwrap(), Access::REMOTE_READ).unwrap();
        }
        assert!(view.source(20 * MIB..).unwrap().is_empty() && view.source(..=20 * MIB).is_err());
        assert!(nic.device().live().len() <= before + 3 + 2 * 3);
        drop(view);
        assert_eq!(nic.device().live().len(), before);
    });
}

#[test]
fn a_file_that_has_taken_the_number_of_an_arenas_is_neither_mapped_nor_closed() {
    alone().run(|| {
        let arena = rdma_heap::Arena::builder().limit(64 * MIB).shared().build().unwrap();
        let (number, other) = (arena.fd().unwrap().as_raw_fd(), stable(2 * MIB).shared().build().unwrap());
        // SAFETY: it takes no pointer. It does what `close_range` and a later `open` would.
        assert_eq!(unsafe { libc::dup2(other.fd().unwrap().as_raw_fd(), number) }, number);
        assert_mentions(&arena.alloc(MIB).unwrap_err(), &["closed a shared arena's file"]);
        assert_mentions(&arena.read_only_fd().unwrap_err(), &["closed a shared arena's file"]);
        drop(arena);
        assert!(std::fs::exists(format!("/proc/self/fd/{number}")).unwrap());
    });
}

#[test]
fn an_empty_file_is_refused_before_a_device_is_asked_to_register_it() {
    // SAFETY: the name is terminated, and the descriptor is new, so nothing else owns it.
    let file = unsafe { OwnedFd::from_raw_fd(libc::memfd_create(c"".as_ptr(), libc::MFD_ALLOW_SEALING)) };
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) }, 0);
    alone().with_defaults().run(|| {
        let view = ArenaView::map(&file).and_then(|view| view.register(&device(|_| ()), Access::LOCAL_READ));
        assert_error(view, ErrorKind::InvalidInput, &["not a shared arena's", "empty"]);
    });
}

#[test]
fn a_shared_tier_of_an_odd_size_has_all_of_its_reserve_in_its_file() {
    alone().with_defaults().run(|| {
        let nic = device(|_| ());
        for size in [4 * MIB + 100, 5_000_000, 3 * MIB] {
            let tier = stable(size).shared().build().unwrap();
            let (view, ranges) = (ArenaView::map(tier.fd().unwrap()).unwrap(), tier.ranges().unwrap());
            assert_eq!(ranges[0].len(), view.size());
            ranges[0].key(&nic).unwrap();
            tier.alloc(size / (64 * KIB) * (64 * KIB)).unwrap();
        }
    });
}
