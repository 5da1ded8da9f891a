//! Each promise that `docs/gpu.md` makes about pinned memory, with the driver as the witness of what is pinned.

use std::hint::black_box;
use std::mem::forget;
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::sys::{self, CUresult::CUDA_SUCCESS};
use cudarc::driver::{CudaContext, result};
use memmap2::MmapMut;
use rdma_heap::cuda::Gpu;
use rdma_heap::testing::TestDevice;
use rdma_heap::{
    Access, Arena, Attachment, Error, ErrorKind, Pages, RegistrationCache, attach, attach_lazily,
};
use rdma_heap_test_support::{KIB, MIB, Random, assert_error, in_fork};

use crate::driver::{Lane, is_pinned, pins_read_only_memory, with_context};

fn open() -> Gpu {
    Gpu::open(0).unwrap()
}

#[track_caller]
fn with_gpu(test: impl FnOnce(Attachment<Gpu>)) {
    with_context(|| test(attach(open()).unwrap()));
}

fn arena() -> Arena {
    Arena::builder().build().unwrap()
}

#[test]
fn safe_cudarc_code_copies_the_right_bytes_beside_pinned_arenas() {
    with_gpu(|gpu| {
        let (stream, arena) = (CudaContext::new(0).unwrap().default_stream(), arena());
        for (round, words) in (1..=60u32).zip([100, 20_000, 1 << 20].into_iter().cycle()) {
            let _neighbour = arena.alloc(4 * words).unwrap();
            let sent = vec![round; words];
            _ = gpu.locate(&sent);
            let on_gpu = stream.clone_htod(&sent).unwrap();
            drop(sent);
            let _in_its_place = black_box(vec![0u32; words]);
            let received = stream.clone_dtoh(&on_gpu).unwrap();
            assert!(received.iter().rev().all(|&word| word == round), "round {round}");
        }
    });
}

#[test]
fn no_ordinary_block_is_pinned_whatever_the_program_asks() {
    with_context(|| {
        let earlier = arena();
        let guest = earlier.alloc_zeroed(4096).unwrap();
        let (gpu, later) = (attach(open()).unwrap(), Arena::builder().reserve(MIB).build().unwrap());
        let blocks = [64, 4096, 100 * KIB, 3 * MIB, 100 * MIB].map(|len| {
            (vec![0u8; len], earlier.alloc_zeroed(len).unwrap(), later.alloc_zeroed(len).unwrap())
        });
        assert_error(gpu.reserve(MIB), ErrorKind::NotRegistered, &["only arenas"]);
        assert!(is_pinned(guest.as_ptr()) && gpu.locate(&guest).is_ok());
        for (block, _, _) in &blocks {
            assert_error(gpu.locate(block), ErrorKind::NotRegistered, &["only arenas", "RegistrationCache"]);
        }
        for (block, guest, buffer) in &blocks {
            assert_eq!([block, &guest[..], buffer].map(|it| is_pinned(it.as_ptr())), [false, true, true]);
        }
    });
}

#[test]
fn an_arenas_buffers_are_pinned_whole_with_no_call() {
    with_gpu(|gpu| {
        let (lane, arena, mut random) = (Lane::new(24 * MIB), arena(), Random(1));
        let mut buffers = Vec::new();
        for _ in 0..60 {
            let most = [KIB, 100 * KIB, 3 * MIB, 24 * MIB][random.below(4)];
            let mut buffer = arena.alloc_zeroed(1 + random.below(most)).unwrap();
            assert!(is_pinned(buffer.as_ptr()) && gpu.try_locate(&buffer).is_ok());
            lane.round_trip(&mut buffer);
            buffers.push(buffer);
            if random.below(3) == 0 {
                buffers.swap_remove(random.below(buffers.len()));
            }
        }
        assert_eq!(lane.defers_copies_of(&mut arena.alloc_zeroed(MIB).unwrap()), [true; 2]);
    });
}

#[test]
fn an_earlier_arena_with_memory_of_its_own_is_pinned_by_the_attach() {
    with_context(|| {
        let mut buffer = Arena::builder().pages(Pages::Auto).build().unwrap().alloc_zeroed(MIB).unwrap();
        let _gpu = attach(open()).unwrap();
        assert!(is_pinned(buffer.as_ptr()));
        Lane::new(MIB).round_trip(&mut buffer);
    });
}

#[test]
fn a_shared_arena_is_pinned() {
    with_gpu(|_gpu| {
        let buffer = Arena::builder().limit(8 * MIB).shared().build().unwrap().alloc_zeroed(MIB).unwrap();
        assert!(is_pinned(buffer.as_ptr()));
    });
}

#[test]
fn memory_is_unpinned_only_in_a_call_of_the_programs() {
    with_gpu(|gpu| {
        let (kept, dropped) = (arena(), arena());
        let [idle, closed] = [&kept, &dropped].map(|arena| arena.alloc(64 * MIB).unwrap().as_ptr());
        // Far longer than a NIC's idle registration lasts.
        thread::sleep(Duration::from_secs(4));
        assert_eq!([idle, closed].map(is_pinned), [true, true]);
        drop(dropped);
        assert_eq!([idle, closed].map(is_pinned), [true, false]);
        rdma_heap::trim();
        assert!(!is_pinned(idle));
        let live = kept.alloc(MIB).unwrap();
        gpu.detach().unwrap();
        assert!(!is_pinned(live.as_ptr()));
    });
}

#[test]
fn a_guard_pins_exactly_its_bytes_for_as_long_as_it_lives() {
    with_gpu(|gpu| {
        let (lane, cache) = (Lane::new(MIB), RegistrationCache::new(&gpu).unwrap());
        let mut blocks = Vec::from_iter((0..20).map(|_| vec![0u8; 1000]));
        let mut held = cache.register_owned_mut(blocks.remove(10)).unwrap();
        assert_eq!(lane.defers_copies_of(&mut held), [true; 2]);
        for neighbour in &mut blocks {
            assert!(!is_pinned(neighbour.as_ptr()));
            lane.round_trip(neighbour);
        }
        assert!(!is_pinned(held.into_inner().as_ptr()));

        let mut adopted = cache.adopt_mut(MmapMut::map_anon(MIB).unwrap()).unwrap();
        assert!(is_pinned(adopted.as_ptr()));
        lane.round_trip(&mut adopted);
        assert!(!is_pinned(adopted.give_back().as_ptr()));
    });
}

#[test]
fn a_forgotten_guard_leaves_no_reusable_memory_pinned() {
    with_gpu(|gpu| {
        let (cache, mut block) = (RegistrationCache::new(&gpu).unwrap(), vec![0u8; MIB]);
        let mut adopted = cache.adopt_mut(MmapMut::map_anon(MIB).unwrap()).unwrap();
        for memory in [&mut block[..], &mut MmapMut::map_anon(MIB).unwrap(), &mut adopted, &mut [0; 100]] {
            assert_error(cache.register(memory).map(forget), ErrorKind::InvalidInput, &["register_owned"]);
            assert_error(cache.register_mut(memory).map(forget), ErrorKind::InvalidInput, &["adopt"]);
        }
        assert!(!is_pinned(block.as_ptr()) && !is_pinned(adopted.give_back().as_ptr()));
        forget(cache.register(&arena().alloc_zeroed(MIB).unwrap()).unwrap());

        // An owner that is forgotten takes its memory with it.
        forget(cache.register_owned(block).unwrap());
        assert!((0..50).map(|_| vec![0u8; MIB]).all(|later| !is_pinned(later.as_ptr())));
    });
}

/// Registers some bytes and lets them go again.
fn try_register(cache: &RegistrationCache<impl rdma_heap::Device>, bytes: *const [u8]) -> Result<(), Error> {
    // SAFETY: the tests keep the memory, and nothing is posted.
    unsafe { cache.register_raw(bytes.cast(), bytes.len(), Access::LOCAL_READ) }.map(drop)
}

#[test]
fn a_range_that_overlaps_a_held_one_is_explained() {
    with_gpu(|gpu| {
        let (cache, foreign) = (RegistrationCache::new(&gpu).unwrap(), MmapMut::map_anon(MIB).unwrap());
        // SAFETY: the mapping outlives the guard.
        let _held = unsafe { cache.register_raw(&foreign[1000], 4000, Access::LOCAL_WRITE) }.unwrap();
        for range in [0..2000, 2000..3000, 4000..6000] {
            assert_error(try_register(&cache, &foreign[range]), ErrorKind::InvalidInput, &["pinned already"]);
        }
        try_register(&cache, &foreign[5000..]).unwrap();
    });
}

#[test]
fn read_only_memory_is_pinned_or_the_error_names_the_flag() {
    with_gpu(|gpu| {
        let constant = MmapMut::map_anon(MIB).unwrap().make_read_only().unwrap();
        let adopted = RegistrationCache::new(&gpu).unwrap().adopt(constant).map_err(Error::from);
        if pins_read_only_memory() {
            assert!(is_pinned(adopted.as_ref().unwrap().as_ptr()));
        } else {
            assert_error(adopted, ErrorKind::InvalidInput, &["READ_ONLY"]);
        }
    });
}

#[test]
fn no_cache_takes_managed_memory_and_a_gpu_pins_no_device_memory() {
    with_gpu(|gpu| {
        let nic = attach(TestDevice::new()).unwrap();
        let caches = (RegistrationCache::new(&gpu).unwrap(), RegistrationCache::new(&nic).unwrap());
        // SAFETY: nothing reads it.
        let managed = unsafe { result::malloc_managed(MIB, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) };
        let [device, managed] = [Lane::new(MIB).memory, managed.unwrap()]
            .map(|address| ptr::slice_from_raw_parts(ptr::without_provenance(address as usize + 100), 100));
        assert_error(try_register(&caches.0, device), ErrorKind::Unsupported, &["device memory"]);
        assert_error(try_register(&caches.0, managed), ErrorKind::InvalidInput, &["managed memory"]);
        assert_error(try_register(&caches.1, managed), ErrorKind::InvalidInput, &["managed memory"]);
    });
}

#[test]
fn the_whole_heap_is_pinned_for_whoever_asks_by_name() {
    with_context(|| {
        // SAFETY: this test waits for each of its copies.
        let gpu = attach(unsafe { open().with_whole_heap() }).unwrap();
        let (lane, small, mut large) = (Lane::new(256 * MIB), vec![0u8; 100], vec![0u8; 256 * MIB]);
        assert_eq!([&small, &large].map(|it| is_pinned(it.as_ptr())), [true, false]);
        gpu.locate(&large).unwrap();
        assert!(is_pinned(large.as_ptr()));
        lane.round_trip(&mut large);
    });
}

#[test]
fn a_second_attach_shares_the_first_or_is_refused() {
    with_gpu(|_first| {
        let buffer = arena().alloc_zeroed(MIB).unwrap();
        assert!(attach(open()).unwrap().try_locate(&buffer).is_ok());
        assert_error(attach_lazily(open()), ErrorKind::InvalidInput, &["other options"]);
        // SAFETY: this test makes no copy.
        assert_error(
            attach(unsafe { open().with_whole_heap() }),
            ErrorKind::InvalidInput,
            &["other options"],
        );
        assert!(is_pinned(buffer.as_ptr()));
    });
}

#[test]
fn a_thread_needs_no_context_and_is_left_with_none() {
    with_gpu(|gpu| {
        let work = || {
            let buffer = arena().alloc(MIB).unwrap();
            assert!(is_pinned(buffer.as_ptr()));
            gpu.detach().unwrap();
            assert!(!is_pinned(buffer.as_ptr()));
            assert_eq!(result::ctx::get_current().unwrap(), None);
        };
        thread::spawn(work).join().unwrap();
    });
}

#[test]
fn pinning_and_unpinning_leave_a_graph_capture_alone() {
    with_gpu(|_gpu| {
        let ended = Lane::new(MIB).capturing(|| {
            let (arena, made) = (arena(), rdma_heap::stats().devices[0].registered.peak);
            drop((arena.alloc(8 * MIB).unwrap(), arena));
            let registered = rdma_heap::stats().devices[0].registered;
            assert!(registered.peak > made && registered.current == 0);
        });
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: it swaps one value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
        assert_eq!((ended, mode), (CUDA_SUCCESS, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
    });
}

#[test]
fn a_reset_gpu_detaches_cleanly() {
    with_gpu(|gpu| {
        let _buffer = arena().alloc(MIB).unwrap();
        // SAFETY: nothing of the context's is used afterwards.
        unsafe { sys::cuDevicePrimaryCtxReset_v2(result::device::get(0).unwrap()) }.result().unwrap();
        gpu.detach().unwrap();
    });
}

#[test]
fn a_forked_child_reads_the_buffers_and_is_told_that_cuda_is_its_parents() {
    with_gpu(|_gpu| {
        let (lane, inherited, mut buffer) = (Lane::new(MIB), open(), arena().alloc_copy(&[7; MIB]).unwrap());
        let status = in_fork(|| {
            assert!(buffer.iter().all(|&byte| byte == 7));
            assert_error(Gpu::open(0), ErrorKind::Forked, &[]);
            assert_error(attach(inherited).and_then(|_| arena().alloc(MIB)), ErrorKind::Forked, &[]);
        });
        assert_eq!(status, 0);
        // A round trip alone would pass if the GPU had kept pages that the parent no longer sees.
        let mut seen = vec![0; MIB];
        buffer.fill(8);
        assert_eq!(lane.upload(&buffer), CUDA_SUCCESS);
        lane.download(&mut seen);
        assert!(seen == *buffer);
    });
}
