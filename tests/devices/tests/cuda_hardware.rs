//! The CUDA device on whatever `libcuda.so.1` is installed. On a machine with a GPU:
//!
//! ```sh
//! cargo test -p rdma-heap-device-tests --test cuda_hardware -- --ignored
//! ```

use std::ptr::{self, NonNull};

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL, CUmemorytype::CU_MEMORYTYPE_HOST};
use rdma_heap::cuda::Gpu;
use rdma_heap::{Access, Device, RdmaHeap, attach};
use rdma_heap_test_support::MIB;

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

fn is_pinned(data: *const u8) -> bool {
    let (mut attribute, mut value) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    // SAFETY: there is one attribute, and room for its value.
    unsafe {
        sys::cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut value).cast(), data.addr() as u64)
    }
    .result()
    .unwrap();
    value == CU_MEMORYTYPE_HOST as u32
}

#[test]
#[ignore = "needs a GPU"]
fn a_vec_is_pinned_copied_and_unpinned() {
    const LEN: usize = 256 * MIB;
    let (context, gpu) = (Gpu::open(0).unwrap(), attach(Gpu::open(0).unwrap()).unwrap());
    let sent: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0u8; LEN];
    // SAFETY: the context is retained, each range is allocated, and we wait for the copies.
    unsafe {
        result::ctx::set_current(context.raw_context().cast()).unwrap();
        assert!(!is_pinned(sent.as_ptr()));
        assert!(is_pinned(gpu.locate(&sent).unwrap().as_ptr()));
        assert!(is_pinned(gpu.locate_mut(&mut received).unwrap().as_mut_ptr()));

        let device = result::malloc_sync(LEN).unwrap();
        result::memcpy_htod_async(device, &sent, ptr::null_mut()).unwrap();
        result::memcpy_dtoh_async(&mut received, device, ptr::null_mut()).unwrap();
        result::ctx::synchronize().unwrap();
        assert!(sent == received);

        let managed = result::malloc_managed(MIB, CU_MEM_ATTACH_GLOBAL).unwrap();
        for (address, phrase) in [
            (device as usize, "CUDA device memory"),
            (managed as usize, "CUDA managed memory"),
            (sent.as_ptr().addr(), "pinned already"),
        ] {
            let memory = ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), MIB);
            let error = context.register(NonNull::new(memory).unwrap(), Access::LOCAL_WRITE).unwrap_err();
            assert!(error.to_string().contains(phrase), "{error}");
        }
    }
    // The first region and both others go, on a thread that has no context.
    std::thread::spawn(|| gpu.detach().unwrap()).join().unwrap();
    assert!(!is_pinned(sent.as_ptr()) && !is_pinned(received.as_ptr()));
}
