//! The CUDA device, where a test needs the stand-in's counts, its faults or its second GPU. `gpu/` has the rest.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::thread;

use memmap2::MmapMut;
use rdma_heap::cuda::{Gpu, Pinned};
use rdma_heap::{Access, Attachment, Device, Error, ErrorKind, RdmaHeap, Settings, attach};
use rdma_heap_device_tests::stand_in::{State, call};
use rdma_heap_device_tests::turn;
use rdma_heap_test_support::{MIB, assert_error};

const FIRST_REGION: usize = 16 * MIB;

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::with(Settings::new().initial(FIRST_REGION).upkeep(false));

fn for_whole_heap(ordinal: usize) -> Gpu {
    // SAFETY: these tests wait for each of their copies.
    unsafe { Gpu::open(ordinal).unwrap().with_whole_heap() }
}

/// Attaches GPU 0 to the whole heap, and checks that the test leaves nothing pinned and no context retained.
fn with_gpu(test: impl FnOnce(&Attachment<Gpu>)) {
    let _turn = turn();
    assert_eq!(State::PinnedBytes.get(), 0);
    let gpu = attach(for_whole_heap(0)).unwrap();
    assert_eq!(State::PinnedBytes.get(), FIRST_REGION);
    // Releasing the last reference would unpin whatever had been forgotten.
    let context = Gpu::open(0).unwrap();
    test(&gpu);
    gpu.detach().unwrap();
    assert_eq!(State::PinnedBytes.get(), 0);
    drop(context);
    assert_eq!([State::Retained0, State::Retained1].map(State::get), [0, 0]);
    rdma_heap::trim();
}

fn make_current(gpu: &Gpu) {
    // SAFETY: it takes a context.
    assert_eq!(unsafe { call(c"cuCtxSetCurrent", [gpu.raw_context().addr(), 0, 0, 0]) }, 0);
}

fn allocate(function: &CStr, len: usize) -> usize {
    let mut address = 0;
    // SAFETY: it takes a place for the address, a length, and perhaps flags.
    assert_eq!(unsafe { call(function, [(&raw mut address).expose_provenance(), len, 1, 0]) }, 0);
    address
}

/// Copies `data` to the current GPU and back, and says whether both copies went straight to pinned memory.
fn copies_directly(data: &mut [u8]) -> bool {
    let (device, before) = (allocate(c"cuMemAlloc_v2", data.len()), State::DirectCopies.get());
    // SAFETY: each takes a destination, a source, a length and a stream.
    unsafe {
        data.fill(7);
        assert_eq!(
            call(c"cuMemcpyHtoDAsync_v2", [device, data.as_ptr().expose_provenance(), data.len(), 0]),
            0
        );
        assert_eq!(call(c"cuCtxSynchronize", [0; 4]), 0);
        data.fill(0);
        assert_eq!(
            call(c"cuMemcpyDtoHAsync_v2", [data.as_mut_ptr().expose_provenance(), device, data.len(), 0]),
            0
        );
        assert_eq!(call(c"cuMemFree_v2", [device, 0, 0, 0]), 0);
    }
    assert!(data.iter().all(|&byte| byte == 7));
    State::DirectCopies.get() == before + 2
}

fn register(gpu: &Gpu, memory: &[u8], access: Access) -> Result<Pinned, Error> {
    // SAFETY: the stand-in touches no memory that it refuses, and the tests keep the rest mapped.
    let registered = unsafe { gpu.register(NonNull::from(memory), access) };
    registered.map(|((), pinned)| pinned).map_err(|error| error.downcast().unwrap())
}

#[test]
fn no_copy_spans_two_registrations_as_the_heap_grows() {
    with_gpu(|gpu| {
        make_current(gpu.device());
        let before = State::Registrations.get();
        let mut blocks: Vec<_> = (1..=40).map(|n| vec![0u8; n * 100_003]).collect();
        assert!(!copies_directly(&mut blocks[39]), "a later region is pinned by its first locate");
        for block in &mut blocks {
            gpu.locate(block).unwrap();
            // Growing in place must stop at the end of a pinned region.
            block.resize(block.len() * 3 / 2, 0);
            gpu.locate(block).unwrap();
            assert!(copies_directly(block));
        }
        assert_eq!(rdma_heap::stats().devices[0].registered.current, State::PinnedBytes.get());
        assert!((2..20).contains(&(State::Registrations.get() - before)));
    });
}

#[test]
fn a_thread_needs_no_context_and_keeps_the_one_that_it_has() {
    with_gpu(|gpu| {
        let (data, other) = (vec![0u8; 2 * FIRST_REGION], Gpu::open(1).unwrap());
        make_current(&other);
        gpu.locate(&data).unwrap();
        let mut current = 0usize;
        // SAFETY: it takes a place for the context.
        unsafe { call(c"cuCtxGetCurrent", [(&raw mut current).expose_provenance(), 0, 0, 0]) };
        assert_eq!(current, other.raw_context().addr());

        drop(data);
        thread::spawn(rdma_heap::trim).join().unwrap();
        assert_eq!(State::PinnedBytes.get(), FIRST_REGION);
    });
}

#[test]
fn a_second_gpu_shares_the_first_ones_pins() {
    with_gpu(|_| {
        let (before, second) = (State::Registrations.get(), Gpu::open(1).unwrap());
        let _shared = attach(for_whole_heap(1)).unwrap();
        make_current(&second);
        assert!(copies_directly(&mut vec![0; 4096]));
        assert_eq!(State::Registrations.get(), before);
    });
}

#[test]
fn a_driver_out_of_memory_is_not_blamed_on_memlock() {
    with_gpu(|gpu| {
        let (data, limit) = (vec![0u8; 2 * FIRST_REGION], State::PinLimit.set(FIRST_REGION));
        assert_error(gpu.locate(&data), ErrorKind::OutOfMemory, &["cuda:0", "CUDA_ERROR_OUT_OF_MEMORY"]);
        drop(limit);
        gpu.locate(&data).unwrap();
    });
}

#[test]
fn read_only_memory_is_pinned_where_the_gpu_can() {
    with_gpu(|gpu| {
        let (gpu, writable) = (gpu.device(), MmapMut::map_anon(MIB).unwrap());
        let constant = MmapMut::map_anon(MIB).unwrap().make_read_only().unwrap();
        // SAFETY: it came from this device.
        let undo = |pinned| unsafe { gpu.deregister(pinned) }.unwrap();
        undo(register(gpu, &constant, Access::LOCAL_READ).unwrap());
        assert_error(register(gpu, &constant, Access::LOCAL_WRITE), ErrorKind::InvalidInput, &["writable"]);

        let _older = State::NoReadOnly.set(1);
        undo(register(gpu, &writable, Access::LOCAL_READ).unwrap());
        assert_error(register(gpu, &constant, Access::LOCAL_READ), ErrorKind::InvalidInput, &["READ_ONLY"]);
    });
}
