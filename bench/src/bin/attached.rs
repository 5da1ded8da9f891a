//! The workloads, on this crate with a device attached. Its pins are io_uring's, which are real.

use rdma_heap::{attach, io_uring::Ring};

#[global_allocator]
static ALLOCATOR: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

fn main() {
    let ring = attach(Ring::new(io_uring::IoUring::new(8).unwrap()).unwrap()).unwrap();
    match std::env::args().nth(1).as_deref() {
        Some("stalls") => {
            rdma_heap_bench::stalls::print(|value| _ = std::hint::black_box(ring.try_locate(value)))
        }
        _ => rdma_heap_bench::main(),
    }
}
