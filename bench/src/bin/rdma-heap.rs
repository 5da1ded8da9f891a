//! The workloads, on this crate.

#[global_allocator]
static ALLOCATOR: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

fn main() {
    rdma_heap_bench::main();
}
