//! A GPU's memory on `Verbs`, with the stand-ins for both CUDA and libibverbs. A peer's bytes must reach the GPU.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use rdma_heap::cuda::Gpu;
use rdma_heap::internal::cuda::{Way, try_registering};
use rdma_heap::{Access, Arena, Attachment, Descriptor, DeviceMemory, ErrorKind, RegistrationCache, Verbs};
use rdma_heap_device_tests::load_verbs_stand_in;
use rdma_heap_device_tests::stand_in::{State, call};
use rdma_heap_test_support::{Fresh, MIB, alone, assert_error, is_fresh};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

const IBV_ACCESS_REMOTE_WRITE: c_uint = 2;

/// Runs `test` in a process of its own, with GPU 0's context current, but no `Gpu` opened.
#[track_caller]
fn with_nic(process: Fresh, test: impl FnOnce(Attachment)) {
    process.run(|| {
        load_verbs_stand_in();
        let mut context = 0usize;
        cuda(c"cuInit", [0; 4]);
        cuda(c"cuDevicePrimaryCtxRetain", [(&raw mut context).expose_provenance(), 0, 0, 0]);
        cuda(c"cuCtxSetCurrent", [context, 0, 0, 0]);
        // With the memory of a GPU, the first option must reach the kernel, and the second must not.
        let device = Verbs::open("nic_2")
            .and_then(Verbs::with_relaxed_ordering)
            .and_then(Verbs::with_on_demand_paging);
        test(rdma_heap::attach_lazily(device.unwrap()).unwrap());
    });
}

fn with_habit(habit: &str) -> Fresh {
    alone().env("VERBS_STAND_IN", habit)
}

#[track_caller]
fn cuda(name: &std::ffi::CStr, arguments: [usize; 4]) {
    // SAFETY: each caller gives the arguments of the function that it names.
    assert_eq!(unsafe { call(name, arguments) }, 0);
}

fn malloc(len: usize) -> usize {
    let mut address = 0usize;
    cuda(c"cuMemAlloc_v2", [(&raw mut address).expose_provenance(), len, 0, 0]);
    address
}

fn live_regions() -> c_int {
    // SAFETY: that is the variable's type.
    unsafe { load_verbs_stand_in().symbol::<&AtomicI32>(c"live_regions") }.load(SeqCst)
}

/// Has the NIC write `bytes` with a key, and says whether it could.
fn write(key: u32, address: u64, bytes: &[u8], access: c_uint) -> bool {
    // SAFETY: that is the function's type. It gives null, or room for this many bytes.
    unsafe {
        let reach: extern "C" fn(u32, u64, usize, c_uint) -> *mut u8 = load_verbs_stand_in().symbol(c"reach");
        let place = ptr::NonNull::new(reach(key, address, bytes.len(), access));
        place.map(|place| place.as_ptr().copy_from(bytes.as_ptr(), bytes.len())).is_some()
    }
}

fn peer_writes(target: Descriptor, bytes: &[u8]) -> bool {
    write(target.rkey, target.address, bytes, IBV_ACCESS_REMOTE_WRITE)
}

/// The four bytes that the GPU has at an address.
fn on_gpu(address: u64) -> [u8; 4] {
    let mut bytes = [0; 4];
    cuda(c"cuMemcpyDtoHAsync_v2", [bytes.as_mut_ptr().expose_provenance(), address as usize, 4, 0]);
    bytes
}

#[test]
fn a_peers_bytes_reach_the_gpu_whatever_watches_the_heap() {
    let profiles = std::env::temp_dir().join(format!("rdma-heap-gpu-{}", std::process::id()));
    for process in [with_habit("relaxed only"), alone().set("CHECK", "1"), alone().set("PROFILE", &profiles)]
    {
        with_nic(process, |nic| {
            let gpu = Gpu::open(0).unwrap();
            let arena =
                Arena::builder().reserve(1 << 30).expose(&nic, Access::REMOTE_WRITE).build_on(&gpu).unwrap();
            for _reused in 0..2 {
                for buffer in [100, 528_384, 700 * MIB].map(|len| arena.alloc(len).unwrap()) {
                    let end = buffer.descriptor(&nic).unwrap().slice(buffer.len() as u64 - 4, 4).unwrap();
                    assert!(peer_writes(end, b"ping") && on_gpu(end.address) == *b"ping");
                }
            }
            assert_eq!((live_regions(), rdma_heap::stats().devices[0].registered.current), (1, 0));
            let whole = arena.descriptor(&nic).unwrap();
            drop(arena);
            assert_eq!((peer_writes(whole, b"late"), State::DeviceBytes.get()), (false, 0));
        });
    }
    if !is_fresh() {
        std::fs::remove_dir_all(profiles).unwrap();
    }
}

#[test]
fn a_grant_opens_one_buffer_until_it_is_revoked() {
    with_nic(alone(), |nic| {
        let arena = Arena::builder().reserve(2 * MIB).build_on(&Gpu::open(0).unwrap()).unwrap();
        let _neighbour = arena.alloc(10_000).unwrap();
        let grant = nic.grant(arena.alloc(4).unwrap(), Access::REMOTE_WRITE).unwrap();
        let target = grant.descriptor();
        assert!(peer_writes(target, b"ping") && !peer_writes(target, b"pings"));
        let buffer = grant.revoke().unwrap();
        assert!(!peer_writes(target, b"late") && on_gpu(buffer.address()) == *b"ping");
    });
}

#[test]
fn the_cache_reaches_what_is_at_an_address_now_with_no_gpu_opened() {
    // On demand, the first try by address would be accepted, so this NIC pins.
    with_nic(alone(), |_| {
        let nic = rdma_heap::attach_lazily(Verbs::open("nic_2").unwrap()).unwrap();
        let (cache, first) = (RegistrationCache::new(&nic).unwrap(), malloc(MIB));
        for round in 0..4u32 {
            for _hit in 0..2 {
                let inside = ptr::without_provenance(first + 5000);
                // SAFETY: the memory is kept while the guard lives.
                let held = unsafe { cache.register_raw(inside, 9000, Access::LOCAL_WRITE) }.unwrap();
                assert!(write(held.key().lkey, first as u64 + 13_000, &round.to_le_bytes(), 1));
                assert_eq!(on_gpu(first as u64 + 13_000), round.to_le_bytes());
            }
            cuda(c"cuMemFree_v2", [first, 0, 0, 0]);
            assert_eq!(malloc(MIB), first);
        }
        assert_eq!((live_regions(), cache.stats().hits), (1, 3));
    });
}

#[test]
fn each_way_is_tried_and_a_refusal_names_both() {
    let cases = [
        ("", false, Ok(Way::DmaBuf)),
        ("peermem", false, Ok(Way::Address)),
        ("peermem", true, Ok(Way::Address)),
        ("no dma-buf", false, Err("by dma-buf (Operation not supported")),
        ("", true, Err("by dma-buf (its driver made none)")),
    ];
    for (habit, driver_lacks_it, expected) in cases {
        with_nic(with_habit(habit).case((habit, driver_lacks_it)), |nic| {
            let (_habit, gpu) = (State::NoDmaBuf.set(driver_lacks_it.into()), Gpu::open(0).unwrap());
            let built =
                Arena::builder().reserve(MIB).expose(&nic, Access::REMOTE_READ).build_on(&gpu).map(drop);
            assert_eq!(try_registering(&gpu, nic.device()).ok(), expected.ok());
            match expected {
                Ok(_) => built.unwrap(),
                Err(why) => {
                    assert_error(built, ErrorKind::Unsupported, &[why, "(Bad address", "nvidia-peermem"])
                }
            }
            assert_eq!((live_regions(), State::DeviceBytes.get()), (0, 0));
        });
    }
}

#[test]
fn a_small_bar1_is_named() {
    with_nic(with_habit("small BAR1"), |nic| {
        let builder = Arena::builder().reserve(512 * MIB).expose(&nic, Access::REMOTE_READ);
        assert_error(builder.build_on(&Gpu::open(0).unwrap()), ErrorKind::Device, &["512 MiB", "BAR1"]);
    });
}

#[test]
fn any_vendors_memory_is_checked_and_then_used_at_its_offset() {
    with_nic(alone(), |nic| {
        let (whole, owner) = (malloc(4 * MIB), Arc::new(()));
        let describe = |address: usize, len, offset: usize| {
            let mut file: c_int = -1;
            // SAFETY: that is the function's type, and it gives a new descriptor. The memory is never freed.
            unsafe {
                let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
                let export: extern "C" fn(&mut c_int, usize, usize, c_int, u64) -> c_int =
                    std::mem::transmute(libc::dlsym(library, c"cuMemGetHandleForAddressRange".as_ptr()));
                assert_eq!(export(&mut file, whole, 4 * MIB, 1, 0), 0);
                let file = <File as std::os::fd::FromRawFd>::from_raw_fd(file);
                DeviceMemory::new(address, len, Some((file.into(), offset as u64)), owner.clone())
            }
        };
        let wrong = [
            (0, MIB, 0, "null"),
            (whole, 0, 0, "above 0"),
            (usize::MAX - 4095, MIB, 0, "length"),
            (whole + 1, MIB, 0, "multiples"),
            (whole, MIB, 100, "multiples"),
            (whole, 4 * MIB, MIB, "has only 4 MiB"),
            (rdma_heap::base().addr(), MIB, 0, "the heap's"),
        ];
        for (address, len, offset, why) in wrong {
            assert_error(describe(address, len, offset), ErrorKind::InvalidInput, &[why]);
        }
        let (builder, gpu) = (Arena::builder().expose(&nic, Access::REMOTE_WRITE), Gpu::open(0).unwrap());
        let middle = || describe(whole + MIB, 2 * MIB, MIB).unwrap();
        assert_error(builder.clone().build_over(middle()), ErrorKind::InvalidInput, &["cleared_by"]);
        // SAFETY: the arena asks only for bytes of its own.
        let arena =
            builder.build_over(middle().cleared_by(move |at, len| unsafe { gpu.zero(at, len) })).unwrap();
        let again = Arena::builder().build_over(describe(whole, 2 * MIB, 0).unwrap());
        assert_error(again, ErrorKind::InvalidInput, &["another arena's"]);
        let buffer = arena.alloc(4).unwrap();
        assert!(
            peer_writes(buffer.descriptor(&nic).unwrap(), b"ping")
                && on_gpu((whole + MIB) as u64) == *b"ping"
        );
        drop(arena);
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(buffer);
        assert_eq!((Arc::strong_count(&owner), live_regions()), (1, 0));
    });
}

#[test]
fn a_free_can_wait_for_another_gpus_stream_and_leaves_no_event() {
    with_nic(alone(), |_| {
        let (second, mut stream, buffer) = (Gpu::open(1).unwrap(), 0usize, Arc::new(()));
        extern "C" fn work(_: usize) {}
        cuda(c"cuStreamCreate", [(&raw mut stream).expose_provenance(), 0, 0, 0]);
        cuda(c"cuLaunchHostFunc", [stream, work as extern "C" fn(usize) as usize, 0, 0]);
        // SAFETY: the stream is never destroyed.
        unsafe { second.free_after(buffer.clone(), ptr::without_provenance_mut(stream)) }.unwrap();
        assert_eq!((second.pending_frees(), Arc::strong_count(&buffer)), (1, 2));
        cuda(c"cuStreamSynchronize", [stream, 0, 0, 0]);
        assert_eq!((second.pending_frees(), Arc::strong_count(&buffer), State::Events.get()), (0, 1, 0));
    });
}
