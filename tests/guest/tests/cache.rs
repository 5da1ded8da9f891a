//! The registration cache on Soft-RoCE, with the bytes compared at the receiver and the registrations
//! counted by the kernel. The global allocator is `malloc`, so every `Vec` here is foreign.

use std::alloc::Layout;
use std::fs::{self, File};
use std::os::fd::FromRawFd;
use std::{ptr, slice, thread};

use memmap2::{Mmap, MmapMut};
use rdma_heap::{Access, CacheMode, ErrorKind, RegistrationCache, Unwatchable};
use rdma_heap_guest_tests::*;
use rdma_heap_test_support::*;

struct Rig {
    cache: RegistrationCache,
    link: Loopback,
    inbox: rdma_heap::Adopted<MmapMut>,
    port: Port,
}

impl Rig {
    fn expose_briefly(&self, data: &[u8]) {
        // SAFETY: the bytes outlive the guard, and no peer is told of them.
        let guard = unsafe { self.cache.register_raw(data.as_ptr(), data.len(), Access::REMOTE_READ) };
        guard.unwrap().release().unwrap();
    }

    fn new() -> Self {
        Self::with(RegistrationCache::builder())
    }

    fn with(builder: rdma_heap::CacheBuilder) -> Self {
        let port = port("rxe0");
        let cache = builder.build(&rdma_heap::attach(port.verbs().unwrap()).unwrap()).unwrap();
        assert_eq!(cache.stats().mode, CacheMode::Watching);
        let inbox = cache.adopt_mut(MmapMut::map_anon(64 << 10).unwrap()).unwrap();
        Self { link: port.loopback().unwrap(), cache, inbox, port }
    }

    /// Checks that the receiver gets exactly `message`.
    #[track_caller]
    fn send(&mut self, message: &[u8]) {
        let held = self.cache.register(message).unwrap();
        // SAFETY: any bytes are valid bytes.
        let len = unsafe {
            self.link.send(held.source(), self.cache.register_mut(&mut self.inbox).unwrap().sink())
        };
        assert!(self.inbox[..len.unwrap()] == *message, "the wrong bytes arrived");
    }

    #[track_caller]
    fn fill_and_send(&mut self, memory: &mut [u8], seed: u64) {
        memory.copy_from_slice(&pattern(seed, memory.len()));
        self.send(memory);
    }
}

fn small_heap() -> Fresh {
    fresh().set("INITIAL", "2M")
}

#[test]
fn a_thousand_sends_from_one_malloc_buffer_make_one_registration() {
    small_heap().user(8 * MIB).run(|| {
        let mut rig = Rig::new();
        // SAFETY: it is zeroed, and never freed.
        let buffer = unsafe { slice::from_raw_parts_mut(libc::calloc(1000, 1).cast(), 1000) };
        let before = kernel::registrations();
        (0..1000).for_each(|seed| rig.fill_and_send(buffer, seed));
        assert_eq!(kernel::registrations() - before, 1);
    });
}

fn level_off(buffers: usize) {
    small_heap().run(|| {
        let mut rig = Rig::new();
        let (mut pages, cache) = (Pages::new(buffers), rig.cache.clone());
        let kept = pattern(0, 100);
        let held = cache.register(&kept).unwrap();
        let levels = || (kernel::pinned(), fs::read_to_string("/proc/self/maps").unwrap().lines().count());
        let (pinned, mappings) = levels();
        for (index, buffer) in pages.chunks_mut(page()).enumerate() {
            if index % 250 == 0 {
                rig.fill_and_send(buffer, index as u64);
                let (now, most) = (levels(), cache.stats().max_entries);
                assert!(now.0 <= pinned + most * page() && now.1 <= mappings + 8, "{now:?} at {index}");
                assert!(cache.stats().entries <= most + 1);
            } else {
                drop(cache.register(buffer).unwrap());
            }
        }
        // SAFETY: any bytes are valid bytes.
        unsafe { rig.link.send(held.source(), cache.register_mut(&mut rig.inbox).unwrap().sink()) }.unwrap();
        assert_eq!(rig.inbox[..100], kept);
    });
}

#[test]
fn different_buffers_level_off_and_a_held_one_stays() {
    level_off(4000);
}

#[test]
#[ignore = "takes minutes on an emulated CPU"]
fn so_do_a_hundred_thousand() {
    level_off(100_000);
}

#[test]
fn at_the_memlock_limit_idle_entries_go_and_the_send_works() {
    small_heap().user(8 * MIB).run(|| {
        let mut rig = Rig::with(RegistrationCache::builder().max_bytes(usize::MAX));
        let mut buffers: Vec<_> = (0..20).map(|_| Pages::new(MIB / page())).collect();
        for (seed, buffer) in (0..).zip(&mut buffers) {
            drop(rig.cache.register(buffer).unwrap());
            rig.fill_and_send(&mut buffer[..1000], seed);
        }
        assert!(rig.cache.stats().evictions >= 14);
        let error = rig.cache.register(&Pages::new(8 * MIB / page())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memlock);
    });
}

#[test]
fn constants_and_read_only_files_can_be_sent_but_not_received_into() {
    static CONSTANT: [u8; 26] = *b"abcdefghijklmnopqrstuvwxyz";
    small_heap().run(|| {
        let mut rig = Rig::new();
        // SAFETY: nothing can write the file of a running program.
        let file = unsafe { Mmap::map(&File::open("/proc/self/exe").unwrap()) }.unwrap();
        // Anonymous memory is the kind whose entry for reading is still there when the write is asked for.
        let sealed = MmapMut::map_anon(page()).unwrap().make_read_only().unwrap();
        for memory in [&CONSTANT, &file[100..5000], &sealed] {
            rig.send(memory);
            // SAFETY: it stays mapped.
            let refused =
                unsafe { rig.cache.register_raw(memory.as_ptr(), memory.len(), Access::LOCAL_WRITE) };
            let error = refused.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains("read-only"),
                "{error}"
            );
        }
        assert_eq!(rig.cache.stats().last_unwatchable, Some(Unwatchable::SharedMapping));
    });
}

#[test]
fn after_the_pages_change_the_peer_gets_the_new_bytes() {
    small_heap().user(8 * MIB).run(|| {
        let mut rig = Rig::new();
        for (way, elsewhere) in Pages::LOSSES.iter().flat_map(|way| [(way, false), (way, true)]) {
            let (mut pages, before) = (Pages::new(2), kernel::registrations());
            // Registered before its first touch, when a read would find the shared page of zeros.
            rig.send(pages.part(0..1));
            rig.fill_and_send(&mut pages[..page()], 1);
            if elsewhere {
                thread::scope(|scope| scope.spawn(|| way(&mut pages)).join().unwrap());
            } else {
                way(&mut pages);
            }
            rig.fill_and_send(&mut pages[..page()], 2);
            assert_eq!(kernel::registrations() - before, 2);
        }
        // A thread's `malloc` leaves the break alone, and the main thread is asleep.
        for seed in 0..3 {
            // SAFETY: the bytes are ours until the break goes back.
            unsafe {
                let grown = libc::sbrk(3 * page() as isize).cast::<u8>();
                rig.fill_and_send(slice::from_raw_parts_mut(grown.add(page()), page()), seed);
                libc::sbrk(-3 * page() as isize);
            }
        }
    });
}

#[test]
fn freed_memory_is_unpinned_with_no_further_call() {
    small_heap().run(|| {
        let (rig, pages) = (Rig::new(), Pages::new(256));
        let before = kernel::pinned();
        drop(rig.cache.register(&pages).unwrap());
        assert_eq!(kernel::pinned(), before + pages.len());
        drop(pages);
        eventually("the pages were unpinned", || kernel::pinned() == before);
    });
}

#[test]
fn a_peer_reaches_exactly_the_exposed_bytes_and_only_while_the_guard_lives() {
    small_heap().run(|| {
        let (rig, mut target, message) = (Rig::new(), vec![0u8; 300], pattern(1, 100));
        let source = rig.cache.register(&message).unwrap();
        // SAFETY: any bytes are valid bytes, and the target is not in use during a write that succeeds.
        let write = |remote| unsafe { rig.port.loopback().unwrap().write(source.source(), remote) };
        // SAFETY: the peer may write any bytes, and the target is not read until the guard has gone.
        let exposed =
            unsafe { rig.cache.register_raw(target[100..].as_mut_ptr(), 100, Access::REMOTE_WRITE) }.unwrap();
        let remote = exposed.descriptor().unwrap();
        write(remote).unwrap();
        for address in [remote.address - 1, remote.address + 1] {
            write(rdma_heap::Descriptor { address, ..remote }).unwrap_err();
        }
        drop(exposed);
        assert_eq!(target, [&[0; 100], &message[..], &[0; 100]].concat());
        write(remote).unwrap_err();
    });
}

#[test]
fn after_ibv_fork_init_parts_of_an_untouched_mapping_leave_it_in_one_piece() {
    const PAGES: usize = 200;
    let pieces = |memory: &[u8]| {
        let (maps, range) = (fs::read_to_string("/proc/self/maps").unwrap(), memory.as_ptr_range());
        let starts = maps.lines().map(|line| usize::from_str_radix(line.split_once('-').unwrap().0, 16));
        1 + starts
            .flatten()
            .filter(|start| (range.start.addr() + 1..range.end.addr()).contains(start))
            .count()
    };
    small_heap().env("RDMAV_FORK_SAFE", "1").run(|| {
        let mut rig = Rig::new();
        let (kept, exposed, only_read) = (Pages::new(PAGES), Pages::new(PAGES), Pages::new(PAGES));
        assert!(only_read.iter().step_by(page()).all(|byte| *std::hint::black_box(byte) == 0));
        // In memory, because the kernel never merges mappings of the files that the guest shares.
        // SAFETY: the name is terminated, and the new descriptor is ours.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"untouched".as_ptr(), 0)) };
        file.set_len((PAGES * page()) as u64).unwrap();
        // SAFETY: nothing else has the file.
        let file = unsafe { memmap2::MmapOptions::new().map_copy_read_only(&file) }.unwrap();
        for index in (1..PAGES).step_by(4) {
            let part = index * page()..(index + 1) * page();
            for memory in [&kept[..], &only_read, &file] {
                rig.send(&memory[part.clone()]);
            }
            rig.expose_briefly(&exposed[part]);
        }
        let all = [&kept[..], &exposed, &only_read, &file];
        assert_eq!(all.map(pieces), [1; 4]);
        let read_all = || {
            for page in all.iter().flat_map(|it| it.chunks(page())) {
                // SAFETY: the pointer is that of a slice which is not empty.
                unsafe { page.as_ptr().read_volatile() };
            }
        };
        let status = run_forked(read_all, || ());
        assert_eq!(status, 0, "a child lost some of them");
    });
}

#[test]
fn after_ibv_fork_init_parts_of_huge_pages_work_and_children_keep_their_memory() {
    parts_of_huge_pages_after_fork_init(false);
}

#[test]
fn children_keep_a_huge_page_that_libibverbs_hid_whole() {
    parts_of_huge_pages_after_fork_init(true);
}

fn parts_of_huge_pages_after_fork_init(knows_huge_pages: bool) {
    let variable = if knows_huge_pages { "RDMAV_HUGEPAGES_SAFE" } else { "RDMAV_FORK_SAFE" };
    small_heap().env("RDMAV_FORK_SAFE", "1").env(variable, "1").run(|| {
        let (mut rig, layout) = (Rig::new(), Layout::from_size_align(2 * MIB, 1).unwrap());
        // SAFETY: a new mapping is zeroed, and this one is never freed.
        let huge = unsafe {
            slice::from_raw_parts_mut(
                ptr::NonNull::new(hugepage_rs::alloc(layout)).unwrap().as_ptr(),
                2 * MIB,
            )
        };
        let before = kernel::registrations();
        (0..3).for_each(|seed| rig.fill_and_send(&mut huge[5000..9000], seed));
        assert_eq!(kernel::registrations() - before, 1);
        rig.expose_briefly(&huge[5000..9000]);

        let mut cached = vec![0; 100];
        rig.fill_and_send(&mut cached, 7);
        let check = || assert!(is_pattern(7, &cached) && is_pattern(2, &huge[5000..9000]));
        assert_eq!(run_forked(check, || ()), 0);
        rig.fill_and_send(&mut cached, 8);
    });
}
