//! Each promise that `docs/gpu.md` makes about a GPU's own memory and about streams. The NIC is a `TestDevice`.

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use cudarc::driver::sys::CUpointer_attribute::{
    CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
};
use cudarc::driver::sys::{self, CUresult::CUDA_SUCCESS};
use rdma_heap::cuda::{self, Gpu};
use rdma_heap::internal::torch;
use rdma_heap::testing::TestDevice;
use rdma_heap::{
    Access, Arena, Attachment, ErrorKind, GpuArena, Keys, RegistrationCache, attach, attach_lazily,
};
use rdma_heap_test_support::{KIB, MIB, Random, assert_error, eventually, in_fork};

use crate::driver::{Lane, attribute, free, malloc, map_page, remap_page, reserve, with_context};

#[track_caller]
fn with_gpu(test: impl FnOnce(Gpu)) {
    with_context(|| test(Gpu::open(0).unwrap()));
}

/// It registers nothing of the heap, and no key comes twice.
fn nic() -> Attachment<TestDevice> {
    attach_lazily(TestDevice::new().with_unique_keys()).unwrap()
}

fn arena(gpu: &Gpu, size: usize) -> GpuArena {
    Arena::builder().reserve(size).build_on(gpu).unwrap()
}

fn is_allocated(address: u64) -> bool {
    attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address).is_ok()
}

fn key(cache: &RegistrationCache<TestDevice>, address: u64, len: usize) -> Keys {
    // SAFETY: the tests keep the memory while the guard lives, and nothing is posted.
    let held =
        unsafe { cache.register_raw(ptr::without_provenance(address as usize), len, Access::LOCAL_WRITE) };
    let held = held.unwrap();
    cache.attachment().device().check_source(&held.source()).unwrap();
    held.key()
}

#[test]
fn buffers_of_any_size_never_overlap_and_all_the_room_comes_back() {
    [Access::LOCAL_WRITE, Access::REMOTE_READ].into_iter().for_each(churn_an_arena_with);
}

fn churn_an_arena_with(access: Access) {
    with_gpu(|gpu| {
        let (nic, mut random, mut live) = (nic(), Random(1), Vec::new());
        let arena = Arena::builder().reserve(63 * MIB).expose(&nic, access).build_on(&gpu).unwrap();
        let (mut lane, mut refusals) = (Lane::on(0), 0);
        assert_eq!(arena.size(), 64 * MIB);
        for round in 0..2000 {
            let (len, align) = (random.size(23), 1 << random.below(22));
            match arena.alloc_aligned(len, align) {
                Ok(buffer) => {
                    let offset = (buffer.address() - arena.address()) as usize;
                    assert!(offset + len <= arena.size() && buffer.address().is_multiple_of(align as u64));
                    for end in [0, len - 1] {
                        lane.memory = buffer.address() + end as u64;
                        assert_eq!(lane.upload(&[round as u8]), CUDA_SUCCESS);
                    }
                    live.push((buffer, round as u8));
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::ArenaFull, "{error}");
                    refusals += 1;
                    live.sort_by_key(|it| it.0.address());
                    assert!(
                        live.windows(2)
                            .all(|it| it[0].0.address() + it[0].0.len() as u64 <= it[1].0.address())
                    );
                    random.shuffle(&mut live);
                    for (buffer, mark) in live.split_off(live.len() / 2) {
                        let mut seen = [0];
                        lane.memory = buffer.address() + buffer.len() as u64 - 1;
                        lane.download(&mut seen);
                        assert_eq!(seen, [mark]);
                    }
                }
            }
        }
        drop(live);
        let stats = arena.stats();
        assert!(refusals > 5 && (stats.in_use.current, stats.refusals) == (0, refusals), "{stats:?}");
        assert_eq!(arena.alloc(64 * MIB).unwrap().address(), arena.address());
    });
}

#[test]
fn an_arena_of_equal_blocks_wastes_less_than_one() {
    with_gpu(|gpu| {
        let arena = Arena::builder().reserve(8 * MIB).block_size(528_000).build_on(&gpu).unwrap();
        let blocks = Vec::from_iter((0..).map_while(|index| arena.alloc(index * 30_000).ok()));
        let offsets = blocks.iter().map(|it| it.address() - arena.address());
        assert!(offsets.eq((0..15).map(|number| number * 528_384)));
        assert_error(arena.alloc(528_001), ErrorKind::InvalidInput, &["blocks are 528000"]);
        assert_error(arena.alloc_aligned(1, 8192), ErrorKind::InvalidInput, &["blocks are 528000"]);
    });
}

#[test]
fn an_arena_is_registered_once_on_each_nic_and_goes_with_its_last_buffer() {
    with_gpu(|gpu| {
        let (named, other) = (nic(), nic());
        let arena =
            Arena::builder().reserve(8 * MIB).expose(&named, Access::REMOTE_READ).build_on(&gpu).unwrap();
        assert_eq!([&named, &other].map(|it| it.device().registrations()), [1, 0]);
        assert_eq!(attribute(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, arena.address()), Ok(1));
        let (mut buffers, cache) =
            ([100, MIB].map(|len| arena.alloc(len).unwrap()), RegistrationCache::new(&other));
        for buffer in &mut buffers {
            let descriptor = buffer.descriptor(&named).unwrap();
            named.device().check_remote(&descriptor, Access::REMOTE_READ).unwrap();
            assert!(named.device().check_remote(&descriptor, Access::REMOTE_WRITE).is_err());
            assert_error(buffer.descriptor(&other), ErrorKind::NotRegistered, &["no right"]);
            let (cached, len) = (key(cache.as_ref().unwrap(), buffer.address(), 100), buffer.len());
            let sink = buffer.sink(&other, 10..).unwrap();
            assert_eq!(
                (other.device().check_sink(&sink), sink.len(), sink.key()),
                (Ok(()), len - 10, cached)
            );
            assert_error(buffer.source(&other, ..=len), ErrorKind::InvalidInput, &["not inside"]);
        }
        assert_eq!([&named, &other].map(|it| it.device().registrations()), [1, 1]);
        assert!(!other.device().live()[0].access.is_remote());

        let (address, detached) = (arena.address(), other.device().clone());
        drop((cache, arena));
        other.detach().unwrap();
        assert_eq!((detached.live().len(), named.device().live().len(), is_allocated(address)), (0, 1, true));
        drop(buffers);
        assert_eq!((named.device().live().len(), is_allocated(address)), (0, false));
    });
}

#[test]
fn peers_never_see_what_the_process_left_in_freed_memory() {
    with_gpu(|gpu| {
        let (nic, lane, mut bytes) = (nic(), Lane::new(4 * MIB), vec![7; 4 * MIB]);
        assert_eq!(lane.upload(&bytes), CUDA_SUCCESS);
        free(lane.memory);
        let arena =
            Arena::builder().reserve(4 * MIB).expose(&nic, Access::REMOTE_READ).build_on(&gpu).unwrap();
        Lane::on(arena.address()).download(&mut bytes);
        assert!(bytes.iter().all(|&byte| byte == 0));
    });
}

#[test]
fn an_exposed_buffer_is_reused_last_and_shows_nothing_of_its_last_owner() {
    with_gpu(|gpu| {
        let (nic, mut lane, mut bytes) = (nic(), Lane::on(0), vec![0; 100 * 4096]);
        let arena =
            Arena::builder().reserve(2 * MIB).expose(&nic, Access::REMOTE_READ).build_on(&gpu).unwrap();
        for round in 0..12 {
            let buffer = arena.alloc(bytes.len() - 100).unwrap();
            assert_eq!(buffer.address() - arena.address(), round % 5 * bytes.len() as u64);
            lane.memory = buffer.address();
            lane.download(&mut bytes);
            assert!(bytes.iter().all(|&byte| byte == 0), "round {round}");
            lane.round_trip(&mut bytes);
        }
        assert_eq!(lane.capturing(|| drop(arena.alloc(2 * MIB).unwrap())), CUDA_SUCCESS);
    });
}

#[test]
fn what_cannot_be_built_or_allocated_is_explained_and_costs_nothing() {
    with_gpu(|gpu| {
        let (nic, two) = (nic(), || Arena::builder().reserve(2 * MIB));
        assert_error(Arena::builder().build_on(&gpu), ErrorKind::InvalidInput, &["a reserve"]);
        assert_error(two().limit(4 * MIB).build_on(&gpu), ErrorKind::InvalidInput, &["does not grow"]);
        assert_error(two().shared().build_on(&gpu), ErrorKind::InvalidInput, &["the host's"]);
        assert_error(two().reserve(1 << 40).build_on(&gpu), ErrorKind::OutOfMemory, &["1 TiB", "is free"]);

        let first = arena(&gpu, 2 * MIB).address();
        nic.device().fail_registrations(1, libc::EIO);
        assert!(two().expose(&nic, Access::REMOTE_READ).build_on(&gpu).is_err() && !is_allocated(first));

        let arena = arena(&gpu, 2 * MIB);
        for (len, align) in [(2 * MIB + 1, 1), (usize::MAX, 1), (1, 3), (1, 0), (1, 1 << 63)] {
            assert_error(arena.alloc_aligned(len, align), ErrorKind::InvalidInput, &["never"]);
        }
        let _all = arena.alloc(2 * MIB).unwrap();
        assert_error(arena.alloc(0), ErrorKind::ArenaFull, &["take 2 MiB of its 2 MiB"]);
        assert_error(arena.alloc_timeout(1, Duration::from_millis(1)), ErrorKind::TimedOut, &[]);
    });
}

#[test]
fn memory_that_a_nic_will_not_let_go_of_is_never_freed() {
    with_gpu(|gpu| {
        let nic = nic();
        let arena = Arena::builder().reserve(MIB).expose(&nic, Access::REMOTE_WRITE).build_on(&gpu).unwrap();
        let address = arena.address();
        nic.device().fail_deregistrations(1, libc::EBUSY);
        drop(arena);
        assert!(is_allocated(address));
    });
}

#[test]
fn a_free_waits_for_its_own_stream_and_the_caller_does_not() {
    with_gpu(|gpu| {
        let (arena, busy, idle) = (arena(&gpu, 2 * MIB), Lane::on(0), Lane::on(0));
        let [first, second] = [MIB; 2].map(|len| arena.alloc(len).unwrap());
        let (addresses, held) = ([first.address(), second.address()], busy.hold());
        // SAFETY: the streams are never destroyed.
        unsafe {
            gpu.free_after(first, busy.stream.cast()).unwrap();
            gpu.free_after(second, idle.stream.cast()).unwrap();
        }
        let reused = arena.alloc_timeout(MIB, Duration::from_secs(30)).unwrap();
        assert_error(arena.alloc(MIB), ErrorKind::ArenaFull, &["streams"]);
        assert_eq!(
            (reused.address(), gpu.pending_frees(), held.swap(true, SeqCst)),
            (addresses[1], 1, false)
        );
        busy.wait();
        assert_eq!((arena.alloc(MIB).unwrap().address(), gpu.pending_frees()), (addresses[0], 0));
    });
}

#[test]
fn a_pinned_buffer_is_not_reused_under_a_copy() {
    with_gpu(|gpu| {
        let _pins = attach(gpu.clone()).unwrap();
        let (arena, lane) = (Arena::builder().limit(4 * MIB).build().unwrap(), Lane::new(4 * MIB));
        let (batch, held) = (arena.alloc_copy(&vec![1; 4 * MIB]).unwrap(), lane.hold());
        // SAFETY: the stream is never destroyed, and the buffer stays until the copy is over.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(lane.memory, batch.as_ptr().cast(), batch.len(), lane.stream)
                .result()
                .unwrap();
            gpu.free_after(batch, lane.stream.cast()).unwrap();
        }
        assert_error(arena.alloc_zeroed(4 * MIB), ErrorKind::ArenaFull, &[]);
        held.store(true, SeqCst);
        cuda::synchronize_all().unwrap();
        // Only the heap's own thread can free it now.
        let mut next = arena.alloc_timeout(4 * MIB, Duration::from_secs(30)).unwrap();
        next.extend_from_slice(&vec![2; 4 * MIB]).unwrap();
        lane.download(&mut next);
        assert!(next.iter().all(|&byte| byte == 1));
    });
}

#[test]
fn a_free_that_waits_disturbs_no_capture_and_is_refused_inside_one() {
    with_gpu(|gpu| {
        let (arena, busy, captured) = (arena(&gpu, 2 * MIB), Lane::on(0), Lane::on(0));
        let held = busy.hold();
        // SAFETY: the streams are never destroyed.
        let ended = captured.capturing(|| unsafe {
            gpu.free_after(arena.alloc(KIB).unwrap(), busy.stream.cast()).unwrap();
            assert_eq!(gpu.pending_frees(), 1);
            let refused = gpu.free_after(arena.alloc(100).unwrap(), captured.stream.cast()).unwrap_err();
            assert_eq!((refused.error.kind(), refused.buffer.len()), (ErrorKind::InvalidInput, 100));
        });
        held.store(true, SeqCst);
        assert_eq!(ended, CUDA_SUCCESS);
    });
}

#[test]
fn no_thread_of_ours_gives_memory_back_to_the_driver() {
    with_gpu(|gpu| {
        let (lane, buffer) = (Lane::on(0), Arc::new(arena(&gpu, 2 * MIB).alloc(1).unwrap()));
        let (address, (sender, dropped), held) = (buffer.address(), mpsc::channel::<()>(), lane.hold());
        // SAFETY: the stream is never destroyed.
        unsafe { gpu.free_after((buffer, sender), lane.stream.cast()) }.unwrap();
        held.store(true, SeqCst);
        lane.wait();
        assert_eq!(dropped.recv_timeout(Duration::from_secs(30)), Err(mpsc::RecvTimeoutError::Disconnected));
        assert!(is_allocated(address));
        rdma_heap::trim();
        assert!(!is_allocated(address));
    });
}

#[test]
fn a_forked_child_gets_errors_and_leaves_its_parents_memory_alone() {
    with_gpu(|gpu| {
        let (nic, arena) = (nic(), arena(&gpu, 2 * MIB));
        let buffer = arena.alloc(100).unwrap();
        let in_child = || {
            assert_error(arena.alloc(1), ErrorKind::Forked, &[]);
            assert_error(buffer.source(&nic, ..), ErrorKind::Forked, &[]);
            // SAFETY: it is the default stream. The child has copies of its own, which it uses no more.
            unsafe {
                assert_eq!(gpu.free_after((), ptr::null_mut()).unwrap_err().error.kind(), ErrorKind::Forked);
                drop((ptr::read(&buffer), ptr::read(&arena)));
            }
            rdma_heap::trim();
        };
        assert_eq!(in_fork(in_child), 0);
        Lane::on(buffer.address()).round_trip(&mut [0; 100]);
    });
}

#[test]
fn the_cache_keeps_a_gpus_buffer_but_no_key_outlives_a_free_or_a_remap() {
    with_gpu(|_| {
        let nic = nic();
        let (cache, mapped) =
            (RegistrationCache::builder().max_bytes(1 << 30).build(&nic).unwrap(), reserve(2 * MIB));
        map_page(mapped);
        let reallocate = |address| {
            free(address);
            assert_eq!(malloc(2 * MIB), address);
        };
        for (address, replace) in [(malloc(2 * MIB), reallocate as fn(u64)), (mapped, remap_page)] {
            let before = key(&cache, address, 2 * MIB);
            assert_eq!([key(&cache, address, 2 * MIB), key(&cache, address + 1000, 10)], [before; 2]);
            replace(address);
            assert_ne!(key(&cache, address + 1000, 10), before);
            assert!(nic.device().live().iter().all(|it| it.keys != before));
        }
        let stats = cache.stats();
        assert_eq!((stats.hits, stats.misses, stats.invalidations, stats.held), (4, 4, 2, 0));
        cache.flush();
        assert_eq!(nic.device().live().len(), 0);
    });
}

#[test]
fn the_cache_keeps_nothing_that_it_cannot_check_or_that_peers_can_reach() {
    with_gpu(|_| {
        let (nic, start, plain) = (nic(), reserve(4 * MIB), malloc(MIB));
        let cache = RegistrationCache::builder().max_bytes(1 << 30).watch(true).build(&nic).unwrap();
        [start, start + 2 * MIB as u64].into_iter().for_each(map_page);
        assert_ne!(key(&cache, start + 100, 2 * MIB), key(&cache, start + 100, 2 * MIB));
        // SAFETY: the memory is never freed, and there is no peer.
        drop(
            unsafe { cache.register_raw(ptr::without_provenance(plain as usize), MIB, Access::REMOTE_WRITE) }
                .unwrap(),
        );
        key(&RegistrationCache::builder().watch(false).build(&nic).unwrap(), plain, MIB);
        assert_eq!((nic.device().registrations(), nic.device().live().len()), (4, 0));
        assert_eq!(attribute(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, plain), Ok(1));
    });
}

#[test]
fn the_cache_keeps_no_more_of_a_gpu_than_its_cap() {
    with_gpu(|_| {
        let nic = nic();
        let cache = RegistrationCache::builder().max_bytes(5 * MIB).build(&nic).unwrap();
        for len in [2 * MIB, 2 * MIB, 2 * MIB, 6 * MIB] {
            key(&cache, malloc(len), len);
        }
        assert_eq!(nic.device().registered_bytes(), 4 * MIB);
    });
}

#[test]
fn pytorchs_calls_wait_for_room_that_a_stream_is_about_to_give() {
    with_gpu(|gpu| {
        assert!(torch::alloc(MIB, 0).is_null());
        let (arena, lane) = (arena(&gpu, 2 * MIB), Lane::on(0));
        torch::serve(&arena, || ()).unwrap();
        let tensor = torch::alloc(2 * MIB, 0);
        assert_eq!((tensor.addr() as u64, torch::alloc(1, 0)), (arena.address(), ptr::null_mut()));
        let held = lane.hold();
        for _twice in 0..2 {
            // SAFETY: the stream is never destroyed.
            unsafe { torch::free(tensor, 0, lane.stream.cast()) };
        }
        let refusals = arena.stats().refusals;
        let next = std::thread::spawn(|| torch::alloc(2 * MIB, 0).addr());
        eventually("it has found no room", || arena.stats().refusals > refusals || held.load(SeqCst));
        held.store(true, SeqCst);
        lane.wait();
        assert_eq!(next.join().unwrap(), tensor.addr());
    });
}

#[test]
fn no_thread_of_ours_unpins_an_arena() {
    with_gpu(|gpu| {
        let (_pins, lane) = (attach(gpu.clone()).unwrap(), Lane::on(0));
        let buffer = Arena::builder().limit(4 * MIB).build().unwrap().alloc(MIB).unwrap();
        let (start, (sender, dropped), held) = (buffer.as_ptr(), mpsc::channel::<()>(), lane.hold());
        // SAFETY: the stream is never destroyed.
        unsafe { gpu.free_after((buffer, sender), lane.stream.cast()) }.unwrap();
        held.store(true, SeqCst);
        lane.wait();
        assert_eq!(dropped.recv_timeout(Duration::from_secs(30)), Err(mpsc::RecvTimeoutError::Disconnected));
        assert!(crate::driver::is_pinned(start));
        rdma_heap::trim();
        assert!(!crate::driver::is_pinned(start));
    });
}
