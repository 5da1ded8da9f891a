use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rdma_heap::internal::simulation;
use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, ArenaView, ErrorKind, ExposedArena, ExposedBuffer, Pages, attach};
use rdma_heap_test_support::*;

fn shared(limit: usize) -> (ExposedArena, File) {
    let arena = Arena::builder().limit(limit).shared().build().unwrap();
    let file = arena.fd().unwrap().try_clone_to_owned().unwrap().into();
    (arena, file)
}

/// The kernel's count of the bytes that have a page.
fn resident_in(file: &File) -> usize {
    file.metadata().unwrap().blocks() as usize * 512
}

fn filled(arena: &ExposedArena, byte: u8, len: usize) -> ExposedBuffer {
    arena.alloc_copy(&vec![byte; len]).unwrap()
}

/// Reads the file, and so none of the arena's mappings.
fn is_in_file(file: &File, buffer: &ExposedBuffer, byte: u8) -> bool {
    let mut bytes = vec![!byte; buffer.len()];
    file.read_exact_at(&mut bytes, buffer.file_offset().unwrap() as u64).unwrap();
    bytes == vec![byte; buffer.len()]
}

#[test]
fn every_buffer_is_at_its_offset_as_the_arena_grows_and_drains() {
    alone().run(|| {
        let (nic, mut random, mut held) = (attach(TestDevice::new()).unwrap(), Random(1), Vec::new());
        let [(arena, file), (_neighbour, _)] = [(); 2].map(|()| shared(128 * MIB));
        let (private, mut others) = (Arena::builder().pages(Pages::Base).build().unwrap(), Vec::new());
        for round in 1..=12 {
            held.extend((0..40).map(|_| (round, filled(&arena, round, random.size(22)))));
            others.push(private.alloc(20 * MIB).unwrap());
            random.shuffle(&mut held);
            held.truncate(if round % 4 == 0 { 3 } else { 30 });
            rdma_heap::trim();
            for (byte, buffer) in &held {
                assert!(is_in_file(&file, buffer, *byte));
                nic.device().check_source(&buffer.source(&nic, ..).unwrap()).unwrap();
            }
        }
        let aligned = arena.alloc_aligned(1, 64 * MIB).unwrap();
        let (offset, size) = (aligned.file_offset().unwrap(), file.metadata().unwrap().len() as usize);
        let addresses = aligned.as_ptr().addr() - offset..aligned.as_ptr().addr() - offset + size;
        assert!(offset % (64 * MIB) == 0 && others.iter().all(|it| !addresses.contains(&it.as_ptr().addr())));
    });
}

#[test]
fn the_file_keeps_its_pages_for_a_worker_that_has_pinned_them() {
    for upkeep in [false, true] {
        alone().run(|| {
            simulation::begin(upkeep);
            let nic = attach(TestDevice::new()).unwrap();
            let (arena, file) = shared(128 * MIB);
            assert_eq!(file.metadata().unwrap().len(), 128 * MIB as u64);
            drop(Vec::from_iter((0..64).map(|_| filled(&arena, 0xEE, 2 * MIB))));
            simulation::advance(5000);
            rdma_heap::trim();
            assert_eq!((resident_in(&file), nic.device().registered_bytes()), (128 * MIB, 64 * MIB));

            // Zeroing this would drop its pages anywhere else.
            let whole = arena.alloc(128 * MIB).unwrap();
            assert!(resident_in(&file) == 128 * MIB && is_in_file(&file, &whole, 0));
        });
    }
}

#[test]
fn a_file_is_as_long_as_its_limit_and_can_be_filled() {
    for limit in [4 * KIB, 100 * KIB, 3 * MIB + 4 * KIB] {
        let (arena, file) = shared(limit);
        assert_eq!(file.metadata().unwrap().len(), limit as u64);
        drop(filled(&arena, 1, 4 * KIB));
        assert!(is_in_file(&file, &filled(&arena, 2, limit), 2));
    }
}

#[test]
fn a_child_that_ran_no_fork_handler_cannot_allocate_over_its_parents_buffers() {
    alone().set("UPKEEP", "0").run(|| {
        let (arena, file) = shared(8 * MIB);
        let (mut buffer, mut status) = (Some(filled(&arena, 7, MIB)), -1);
        // SAFETY: the harness's other thread is asleep, and the child ends with `_exit`.
        let child = unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } as i32;
        if child == 0 {
            drop(buffer.take());
            let is_refused = arena.alloc(8 * MIB).is_err_and(|error| error.kind() == ErrorKind::Forked);
            drop(arena);
            // SAFETY: takes no pointer.
            unsafe { libc::_exit((!is_refused).into()) };
        }
        // SAFETY: writes one `int`.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert!(is_in_file(&file, &buffer.unwrap(), 7));
    });
}

#[test]
fn an_arena_that_has_gone_leaves_no_descriptor_or_address_taken() {
    alone().run(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (before, builder) = (descriptors(), Arena::builder().fixed(GIB, 4 * MIB));
        let arena = builder.clone().name("a\0b".repeat(100)).shared().build().unwrap();
        let (file, buffer) = (File::from(arena.read_only_fd().unwrap()), filled(&arena, 1, 4 * MIB));
        assert_eq!((buffer.file_offset().unwrap(), file.metadata().unwrap().len()), (0, 4 * MIB as u64));
        assert_mentions(&builder.clone().shared().build().unwrap_err(), &["in use"]);
        drop(arena);
        assert!(is_in_file(&file, &buffer, 1));
        drop(buffer);
        assert_eq!(descriptors(), before + 1);
        builder.build().unwrap().alloc_zeroed(4 * MIB).unwrap();
    });
}

#[test]
fn a_forked_child_cannot_allocate_and_its_frees_leave_the_parents_bytes() {
    alone().run(|| {
        let (arena, file) = shared(64 * MIB);
        let buffers = [64, MIB, 20 * MIB].map(|len| filled(&arena, 7, len));
        // The child would find this one resting.
        drop(arena.alloc(64).unwrap());
        let mut inherited = Some((arena, buffers));
        let status = in_fork(|| {
            let (arena, mut buffers) = inherited.take().unwrap();
            for len in [64, MIB, 30 * MIB] {
                assert_eq!(arena.alloc(len).unwrap_err().kind(), ErrorKind::Forked);
                assert_eq!(
                    arena.alloc_timeout(len, Duration::from_secs(50)).unwrap_err().kind(),
                    ErrorKind::Forked
                );
            }
            buffers[0].copy_in(0, &[8; 64]).unwrap();
            drop((arena, buffers));
            rdma_heap::trim();

            let (own, own_file) = shared(8 * MIB);
            assert!(is_in_file(&own_file, &filled(&own, 9, MIB), 9));
        });
        let (arena, buffers) = inherited.unwrap();
        assert_eq!(status, 0);
        assert!(buffers.iter().zip([8, 7, 7]).all(|(buffer, byte)| is_in_file(&file, buffer, byte)));
        arena.alloc(64).unwrap();
    });
}

#[test]
fn a_holder_of_the_file_can_neither_resize_it_nor_disturb_the_allocator() {
    let (arena, file) = shared(4 * MIB);
    let (mut view, mut random, mut held) = (ArenaView::map(&file).unwrap(), Random(2), Vec::new());
    for len in [0, 4096, GIB as u64] {
        assert_eq!(file.set_len(len).unwrap_err().raw_os_error(), Some(libc::EPERM));
    }
    // SAFETY: takes no pointer.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_FUTURE_WRITE) }, -1);

    for byte in [0xFF, 0x01, 0x80] {
        held.extend((0..100).map(|_| arena.alloc(random.size(13)).unwrap()));
        random.shuffle(&mut held);
        held.truncate(50);
        view.copy_in(0, &vec![byte; view.size()]).unwrap();
        let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: no slice of the file is alive.
        assert_eq!(unsafe { libc::fallocate(file.as_raw_fd(), punch, 0, 64 << 10) }, 0);
        held.sort_by_key(ExposedBuffer::as_ptr);
        assert!(held.windows(2).all(|pair| pair[0].as_ptr().wrapping_add(pair[0].len()) <= pair[1].as_ptr()));
        held.iter_mut().for_each(|buffer| buffer.copy_in(0, &[1]).unwrap());
    }
    drop(held);
    assert_eq!(arena.stats().in_use.current, 0);
    arena.alloc(4 * MIB).expect("everything coalesces");
}

#[test]
fn a_view_stays_inside_its_file_and_its_rights() {
    let (arena, file) = shared(32 * KIB);
    let buffer = arena.alloc_zeroed(16).unwrap();
    let (offset, writer) = (buffer.file_offset().unwrap(), ArenaView::map(&file).unwrap());
    let mut reader = ArenaView::map(arena.read_only_fd().unwrap()).unwrap();
    writer.atomic_u64(offset + 8).unwrap().store(u64::MAX, Relaxed);
    assert_eq!(buffer.atomic_u64(8).unwrap().load(Relaxed), u64::MAX);
    // SAFETY: nothing writes meanwhile.
    assert_eq!(unsafe { reader.slice(offset + 7, 2) }.unwrap(), [0, 0xFF]);

    assert_eq!(reader.copy_in(offset, &[1]).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(reader.atomic_u64(offset).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert!(reader.copy_out(reader.size() - 1, &mut [0; 2]).is_err());
    // SAFETY: it is refused.
    assert!(unsafe { reader.slice(8, usize::MAX) }.is_err());
    let unsealed = File::open(std::env::current_exe().unwrap()).unwrap();
    assert_mentions(&ArenaView::map(unsealed).unwrap_err(), &["not sealed"]);
}

#[test]
fn a_file_with_no_gap_is_a_full_arena_and_a_free_makes_room() {
    let (arena, _file) = shared(32 * MIB);
    // Each keeps one grain of every four, so no 8 MiB are free in a row.
    let mut posts: Vec<_> = (0..4).map(|_| arena.alloc_aligned(MIB, 8 * MIB).unwrap()).collect();
    assert_eq!(arena.alloc(8 * MIB).unwrap_err().kind(), ErrorKind::ArenaFull);
    // The other tests decide where the file lies, and so which alignment it lacks.
    let start = posts[0].as_ptr().addr() - posts[0].file_offset().unwrap();
    assert_mentions(&arena.alloc_aligned(1, 2 << start.trailing_zeros()).unwrap_err(), &["can never hold"]);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| arena.alloc_timeout(8 * MIB, Duration::from_secs(60)));
        posts.truncate(1);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn sharing_gives_peers_nothing_and_a_revocation_does_not_unshare() {
    let (nic, builder) = (attach(TestDevice::new()).unwrap(), Arena::builder().limit(MIB));
    let only_shared = builder.clone().shared().build().unwrap().alloc(64).unwrap();
    assert_mentions(&only_shared.descriptor(&nic).unwrap_err(), &["no right", "expose"]);

    let both = builder.clone().shared().expose(&nic, Access::REMOTE_WRITE).build().unwrap();
    let buffer = both.alloc(64).unwrap();
    let descriptor = buffer.descriptor(&nic).unwrap();
    nic.device().check_remote(&descriptor, Access::REMOTE_WRITE).unwrap();
    both.revoke().unwrap();
    nic.device().check_remote(&descriptor, Access::REMOTE_WRITE).unwrap_err();
    buffer.into_buffer().expect_err("other processes can still write it");

    let only_exposed = builder.expose(&nic, Access::REMOTE_WRITE).build().unwrap();
    assert_mentions(&only_exposed.fd().unwrap_err(), &["shared"]);
    assert!(only_exposed.alloc(64).unwrap().file_offset().is_err());
}

#[test]
fn a_file_that_cannot_be_had_is_an_error_that_names_the_cause() {
    alone().run(|| {
        let build = |limit| Arena::builder().limit(limit).shared().build();
        assert_mentions(&Arena::builder().shared().build().unwrap_err(), &["no limit"]);
        assert_mentions(&build(usize::MAX - 1).unwrap_err(), &["Ask for less"]);
        let lower = |resource, most| {
            let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
            // SAFETY: reads one `rlimit`.
            assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
        };
        lower(libc::RLIMIT_FSIZE, 16 << 20);
        assert_mentions(&build(64 * MIB).unwrap_err(), &["64 MiB", "ulimit -f", "16 MiB"]);
        lower(libc::RLIMIT_NOFILE, 0);
        assert_mentions(&build(MIB).unwrap_err(), &["memfd_create", "ulimit -n"]);
    });
}
