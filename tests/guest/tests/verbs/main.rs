//! The heap on a real verbs device, with the kernel as the witness.
//!
//! Each test has a fresh process, and so a fresh heap.

mod arenas;
mod checked;
mod dma_buf;
mod follow;
mod fork;
mod header;
mod memlock;
mod nodes;
mod pages;
mod posting;
mod registrations;
mod soak;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

/// A heap that is one region of `size` for good.
fn preallocated(size: &str) -> rdma_heap_test_support::Fresh {
    rdma_heap_guest_tests::fresh().set("INITIAL", size).set("LIMIT", size)
}
