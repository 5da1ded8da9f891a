//! The two symbols of PyTorch's pluggable allocator. `librdma_heap.so` has them too, but for a heap of its own.

use std::ffi::{c_int, c_void};

use rdma_heap::internal::torch;

#[unsafe(no_mangle)]
extern "C" fn rdma_heap_python_alloc(size: usize, device: c_int, _stream: *mut c_void) -> *mut c_void {
    torch::alloc(size, device)
}

/// # Safety
/// The stream is alive.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_heap_python_free(
    block: *mut c_void,
    _size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe { torch::free(block, device, stream) }
}
