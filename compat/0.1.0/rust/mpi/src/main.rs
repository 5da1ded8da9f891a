//! A program that is set up as the manual says can expose its heap.

#![allow(deprecated, reason = "a deprecated item still works")]

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

fn main() {
    let expose_heap: unsafe fn() -> std::io::Result<()> = rdma_heap_mpi::expose_heap;
    // SAFETY: there is no peer to be given a key.
    unsafe { expose_heap() }.unwrap();
    assert!(rdma_heap::offset_of(vec![7u8; 1 << 20].as_ptr()).is_some());
}
